//! What is `Send` and `Sync`, and how large the handles are. Rustdoc has the compile-fail tests.

use cupool::sim::Sim;
use cupool::{
    Buffer, Error, Graph, Growable, Host, HostBuffer, Lane, Pool, RawBuffer, Recorder,
    SharedBuffer, Slab, View, ViewMut,
};
use static_assertions::{assert_eq_size, assert_impl_all, assert_not_impl_any};

assert_impl_all!(Pool: Clone, Send, Sync);
assert_impl_all!(Pool<Host>: Clone, Send, Sync);
assert_impl_all!(Pool<Sim>: Clone, Send, Sync);
assert_impl_all!(Lane: Clone, Send, Sync);
assert_impl_all!(Buffer<f32>: Send, Sync);
assert_impl_all!(SharedBuffer<f32>: Clone, Send, Sync);
assert_impl_all!(Growable<f32>: Send, Sync);
assert_impl_all!(HostBuffer<f32>: Send, Sync);
assert_impl_all!(View<'static, f32>: Copy, Send, Sync);
assert_impl_all!(ViewMut<'static, f32>: Send, Sync);
assert_impl_all!(Slab<f32>: Send, Sync);
assert_impl_all!(Graph: Send, Sync);
assert_impl_all!(Recorder: Send, Sync);
assert_impl_all!(Error: Copy, Send, Sync, std::error::Error);

assert_not_impl_any!(Graph: Clone);
assert_not_impl_any!(Buffer<f32>: Clone, std::ops::Deref, cupool::cudarc::driver::HostSlice<f32>);
assert_not_impl_any!(HostBuffer<f32>: Clone, std::ops::Deref);
assert_not_impl_any!(ViewMut<'static, f32>: Clone);
assert_not_impl_any!(View<'static, f32>: cupool::cudarc::driver::DevicePtrMut<f32>);
assert_not_impl_any!(Buffer<std::rc::Rc<u8>>: Send, Sync);

assert_eq_size!(Pool, Option<Pool>, [usize; 2]);
assert_eq_size!(Buffer<f32>, Option<Buffer<f32>>, RawBuffer, View<f32>, ViewMut<f32>, [u64; 4]);
