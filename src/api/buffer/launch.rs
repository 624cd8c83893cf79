//! Launching kernels on buffers.

use arrayvec::ArrayVec;
use cudarc::driver::{CudaFunction, CudaStream, DeviceRepr, LaunchConfig};

use super::{Buffer, Extent, Growable, HostBuffer, View, ViewMut};
use crate::pool::Target;
use crate::{Access, Cuda, Error};

/// The most arguments of one launch.
const MAX_ARGUMENTS: usize = 128;

enum Argument<'a> {
    /// The address of a borrowed value.
    Value(usize),
    Memory(Extent<'a, (), Cuda>, Access),
}

/// A kernel launch. It names the stream once, and borrows its buffers until the launch, so the pool
/// sees every use. `&buffer` is read and `&mut buffer` is written. It makes no host allocation,
/// and one capture check however many buffers it takes.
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
pub struct Launch<'a> {
    stream: &'a CudaStream,
    kernel: &'a CudaFunction,
    arguments: ArrayVec<Argument<'a>, MAX_ARGUMENTS>,
    has_overflowed: bool,
}

/// What [`Launch::arg`] takes: a reference to a plain value, or a buffer or view.
pub trait KernelArg<'a> {
    /// Adds this to a launch's arguments.
    fn push_to(self, launch: &mut Launch<'a>);
}

impl<'a> Launch<'a> {
    /// A launch of `kernel` on `stream`, with no arguments yet.
    pub fn new(stream: &'a CudaStream, kernel: &'a CudaFunction) -> Self {
        Self { stream, kernel, arguments: ArrayVec::new(), has_overflowed: false }
    }

    /// Adds the next argument, of at most 128.
    pub fn arg(&mut self, argument: impl KernelArg<'a>) -> &mut Self {
        argument.push_to(self);
        self
    }

    fn push(&mut self, argument: Argument<'a>) {
        self.has_overflowed |= self.arguments.try_push(argument).is_err();
    }

    /// Orders the stream after its arguments' earlier uses, and launches. On a stream that has no
    /// lane it then waits for the kernel.
    ///
    /// # Safety
    /// The arguments must be the kernel's, in number and type. The kernel must stay within its
    /// buffers, write only those that are borrowed mutably, and leave valid values in them.
    pub unsafe fn launch(&mut self, config: LaunchConfig) -> Result<(), Error> {
        if self.has_overflowed {
            return Err(Error::Invalid("a launch takes at most 128 arguments"));
        }
        let (mut pointers, mut unseen) = (ArrayVec::<_, MAX_ARGUMENTS>::new(), None);
        let mut target = Target::new(self.stream);
        for argument in &self.arguments {
            pointers.push(match argument {
                Argument::Value(address) => std::ptr::with_exposed_provenance_mut(*address),
                Argument::Memory(extent, access) => {
                    if extent.order(&mut target, *access)? {
                        unseen = Some(extent);
                    }
                    (&raw const extent.address).cast_mut().cast()
                }
            });
        }
        let failed = |call| {
            move |error: cudarc::driver::DriverError| crate::DriverError {
                call,
                code: error.0 as u32,
            }
        };
        let LaunchConfig { grid_dim, block_dim, shared_mem_bytes } = config;
        let (kernel, stream) = (self.kernel.cu_function(), self.stream.cu_stream());
        self.stream.context().bind_to_thread().map_err(failed("an earlier call of cudarc's"))?;
        // SAFETY: the caller's promise, and each pointer is to a value that is still borrowed.
        unsafe {
            cudarc::driver::result::launch_kernel(
                kernel,
                grid_dim,
                block_dim,
                shared_mem_bytes,
                stream,
                &mut pointers,
            )
        }
        .map_err(failed("cuLaunchKernel"))?;
        let Some(extent) = unseen else { return Ok(()) };
        target.call(extent.lane.driver(), |scope, stream| Ok(scope.synchronize_stream(stream)?))
    }
}

impl std::fmt::Debug for Launch<'_> {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("Launch").field("arguments", &self.arguments.len()).finish_non_exhaustive()
    }
}

impl<'a, T: DeviceRepr> KernelArg<'a> for &'a T {
    fn push_to(self, launch: &mut Launch<'a>) {
        launch.push(Argument::Value(std::ptr::from_ref(self).expose_provenance()));
    }
}

impl<'a, T> KernelArg<'a> for View<'a, T> {
    fn push_to(self, launch: &mut Launch<'a>) {
        launch.push(Argument::Memory(self.0.untyped(), Access::Read));
    }
}

impl<'a, T> KernelArg<'a> for ViewMut<'a, T> {
    fn push_to(self, launch: &mut Launch<'a>) {
        launch.push(Argument::Memory(self.into_extent().untyped(), Access::Write));
    }
}

macro_rules! kernel_arguments {
    ($view:ident: $($type:ty),*) => {$(
        impl<'a, T> KernelArg<'a> for $type {
            fn push_to(self, launch: &mut Launch<'a>) {
                self.$view().push_to(launch);
            }
        }
    )*};
}

kernel_arguments!(as_view: &'a Buffer<T>, &'a Growable<T>, &'a HostBuffer<T>, &'a View<'_, T>, &'a ViewMut<'_, T>);
kernel_arguments!(as_view_mut: &'a mut Buffer<T>, &'a mut Growable<T>, &'a mut HostBuffer<T>, &'a mut ViewMut<'_, T>);
