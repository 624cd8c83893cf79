//! Launching kernels on buffers.

use arrayvec::ArrayVec;
use cudarc::driver::{
    CudaFunction, CudaSlice, CudaStream, CudaView, CudaViewMut, DevicePtr, DevicePtrMut,
    DeviceRepr, DeviceSlice, LaunchConfig, SyncOnDrop,
};

use super::{Buffer, Extent, Growable, HostBuffer, SharedBuffer, View, ViewMut};
use crate::driver::{Argument, Launcher, MAX_ARGUMENTS, Scope};
use crate::order::{Target, Use};
use crate::{Access, Cuda, Error};

enum Entry<'a, D: Launcher> {
    Value(Argument),
    Pooled(Extent<'a, u8, D>, Access),
    /// Dropping the guard records cudarc's event behind the launch.
    Cudarc(Argument, #[allow(dead_code, reason = "it is only dropped")] SyncOnDrop<'a>),
}

/// A kernel launch. It names the stream once, and borrows its buffers until the launch, so the pool
/// sees every use. `&buffer` is read and `&mut buffer` is written. It makes one capture check however
/// many buffers it takes, and from cudarc 0.19.10 on no host allocation. It also takes cudarc's slices and views.
///
/// [`Lane::launch_builder`](crate::Lane::launch_builder) makes one for any device, the simulated one too.
///
/// ```no_run
/// use cupool::cudarc::driver::{CudaFunction, LaunchConfig};
/// use cupool::{Buffer, Error, Lane, Launch};
///
/// fn scale(lane: &Lane, kernel: &CudaFunction, x: &Buffer<f32>) -> Result<Buffer<f32>, Error> {
///     let (mut y, len) = (lane.alloc(x.len())?, x.len() as u32);
///     let config = LaunchConfig::for_num_elems(len);
///     // SAFETY: the kernel takes `(float *y, const float *x, unsigned len)` and stays in bounds.
///     unsafe { Launch::new(lane.stream(), kernel).arg(&mut y).arg(x).arg(&len).launch(config)? };
///     Ok(y)
/// }
/// ```
///
/// cudarc's own builder does not show its stream to an argument, so it takes no buffer:
///
/// ```compile_fail,E0277
/// use cupool::cudarc::driver::{CudaFunction, CudaStream, PushKernelArg};
///
/// fn launch(stream: &CudaStream, kernel: &CudaFunction, x: &cupool::Buffer<f32>) {
///     stream.launch_builder(kernel).arg(x);
/// }
/// ```
#[must_use = "nothing runs until `launch`"]
pub struct Launch<'a, D: Launcher = Cuda> {
    stream: &'a D::Stream,
    kernel: &'a D::Kernel,
    entries: ArrayVec<Entry<'a, D>, MAX_ARGUMENTS>,
    has_overflowed: bool,
}

/// What [`Launch::arg`] takes: a reference to a plain value, or a buffer or view.
///
/// `Kind` only keeps cudarc's slices apart from plain values, and is inferred.
pub trait KernelArg<'a, D: Launcher = Cuda, Kind = ()> {
    /// Adds this to a launch's arguments.
    fn push_to(self, launch: &mut Launch<'a, D>);
}

impl<'a> Launch<'a> {
    /// A launch of `kernel` on `stream`, with no arguments yet.
    pub fn new(stream: &'a CudaStream, kernel: &'a CudaFunction) -> Self {
        Self::on(stream, kernel)
    }
}

impl<'a, D: Launcher> Launch<'a, D> {
    pub(crate) fn on(stream: &'a D::Stream, kernel: &'a D::Kernel) -> Self {
        Self { stream, kernel, entries: ArrayVec::new(), has_overflowed: false }
    }

    /// Adds the next argument, of at most 128.
    pub fn arg<Kind>(&mut self, argument: impl KernelArg<'a, D, Kind>) -> &mut Self {
        argument.push_to(self);
        self
    }

    fn push(&mut self, entry: Entry<'a, D>) {
        self.has_overflowed |= self.entries.try_push(entry).is_err();
    }

    /// Orders the stream after its arguments' earlier uses, and launches. On a stream of the pool's
    /// context that has no lane, it then waits for the kernel.
    ///
    /// # Safety
    /// The arguments must be the kernel's, in number and type. The kernel must stay within its
    /// buffers, write only those that are borrowed mutably, and leave valid values in them.
    pub unsafe fn launch(&mut self, config: LaunchConfig) -> Result<(), Error> {
        // SAFETY: the caller's promise.
        unsafe { self.queue(config, false) }
    }

    /// As [`launch`](Self::launch), for a kernel that synchronises its whole grid.
    ///
    /// # Safety
    /// As for [`launch`](Self::launch).
    pub unsafe fn launch_cooperative(&mut self, config: LaunchConfig) -> Result<(), Error> {
        // SAFETY: the caller's promise.
        unsafe { self.queue(config, true) }
    }

    /// # Safety
    /// As for `launch`.
    unsafe fn queue(&self, config: LaunchConfig, is_cooperative: bool) -> Result<(), Error> {
        if self.has_overflowed {
            return Err(Error::Invalid("a launch takes at most 128 arguments"));
        }
        let (mut arguments, mut uses) =
            (ArrayVec::<_, MAX_ARGUMENTS>::new(), ArrayVec::<_, MAX_ARGUMENTS>::new());
        let target = &mut Target::new(self.stream);
        for entry in &self.entries {
            arguments.push(match *entry {
                Entry::Value(ref argument) | Entry::Cudarc(ref argument, _) => argument.duplicate(),
                Entry::Pooled(extent, access) => {
                    uses.push(extent.begin_use(target, access)?);
                    Argument::of_memory(extent.address, extent.bytes(), access == Access::Write)
                }
            });
        }
        let stranger = uses.iter().find_map(Use::stranger);
        let mut launch = |scope: Option<&Scope<D>>| {
            // SAFETY: the caller's promise, and each value is still borrowed.
            let launched =
                unsafe { D::launch(self.stream, self.kernel, config, is_cooperative, &arguments) };
            uses.drain(..)
                .fold(launched.map_err(Error::from), |result, it| result.and(it.end(target, scope)))
        };
        match stranger {
            Some(driver) => target.call(driver, |scope, _| launch(Some(scope))),
            None => launch(None),
        }
    }
}

impl<D: Launcher> std::fmt::Debug for Launch<'_, D> {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("Launch").field("arguments", &self.entries.len()).finish_non_exhaustive()
    }
}

impl<'a, T: DeviceRepr, D: Launcher> KernelArg<'a, D> for &'a T {
    fn push_to(self, launch: &mut Launch<'a, D>) {
        launch.push(Entry::Value(Argument::of_value(self)));
    }
}

impl<'a, T, D: Launcher> KernelArg<'a, D> for View<'a, T, D> {
    fn push_to(self, launch: &mut Launch<'a, D>) {
        launch.push(Entry::Pooled(self.0.untyped(), Access::Read));
    }
}

impl<'a, T, D: Launcher> KernelArg<'a, D> for ViewMut<'a, T, D> {
    fn push_to(self, launch: &mut Launch<'a, D>) {
        launch.push(Entry::Pooled(self.into_extent().untyped(), Access::Write));
    }
}

macro_rules! kernel_arguments {
    ($view:ident: $($type:ty),*) => {$(
        impl<'a, T, D: Launcher> KernelArg<'a, D> for $type {
            fn push_to(self, launch: &mut Launch<'a, D>) {
                self.$view().push_to(launch);
            }
        }
    )*};
}

kernel_arguments!(as_view: &'a Buffer<T, D>, &'a Growable<T, D>, &'a HostBuffer<T, D>, &'a SharedBuffer<T, D>);
kernel_arguments!(as_view: &'a View<'_, T, D>, &'a ViewMut<'_, T, D>);
kernel_arguments!(as_view_mut: &'a mut Buffer<T, D>, &'a mut Growable<T, D>, &'a mut HostBuffer<T, D>);
kernel_arguments!(as_view_mut: &'a mut SharedBuffer<T, D>, &'a mut ViewMut<'_, T, D>);

macro_rules! cudarc_arguments {
    ($address:ident, $is_written:literal: $($type:ty),*) => {$(
        impl<'a, T> KernelArg<'a, Cuda, Cuda> for $type {
            fn push_to(self, launch: &mut Launch<'a>) {
                let bytes = DeviceSlice::num_bytes(&*self) as u64;
                let (address, guard) = self.$address(launch.stream);
                launch.push(Entry::Cudarc(Argument::of_memory(address, bytes, $is_written), guard));
            }
        }
    )*};
}

cudarc_arguments!(device_ptr, false: &'a CudaSlice<T>, &'a CudaView<'_, T>, &'a CudaViewMut<'_, T>);
cudarc_arguments!(device_ptr_mut, true: &'a mut CudaSlice<T>, &'a mut CudaViewMut<'_, T>);
