//! Kernel launches and batches of copies.

use std::ffi::c_void;

use arrayvec::ArrayVec;
use cudarc::driver::result::{launch_cooperative_kernel, launch_kernel};
use cudarc::driver::sys::CUfunction;
use cudarc::driver::{
    CudaFunction, CudaStream, DeviceRepr, DriverError as CudarcError, LaunchConfig, PushKernelArg,
};

use super::Cuda;
use super::api::{CopyAttributes, CopyBatch, check};
use crate::driver::{
    Argument, DriverError, DriverResult, Launcher, MAX_ARGUMENTS, MAX_BATCH, RangeCopy, RawStream,
};

// SAFETY: it makes the calls that the trait names.
unsafe impl Launcher for Cuda {
    type Kernel = CudaFunction;

    unsafe fn launch(
        stream: &CudaStream,
        kernel: &CudaFunction,
        config: LaunchConfig,
        is_cooperative: bool,
        arguments: &[Argument],
    ) -> DriverResult {
        let failed = |call| move |error: CudarcError| DriverError { call, code: error.0 as u32 };
        stream.context().bind_to_thread().map_err(failed("an earlier call of cudarc's"))?;
        let call = if is_cooperative { "cuLaunchCooperativeKernel" } else { "cuLaunchKernel" };
        let parameters = arguments.iter().map(Argument::parameter);
        // SAFETY: the caller's promise, and each pointer is to a value that is still borrowed.
        unsafe {
            match kernel.cu_function().into() {
                Some(handle) => {
                    launch_by_handle(stream, handle, config, is_cooperative, parameters)
                }
                None => launch_by_builder(stream, kernel, config, is_cooperative, parameters),
            }
        }
        .map_err(failed(call))
    }
}

/// cudarc shows a kernel's handle only from 0.19.10 on. A type's own method goes before a trait's, so
/// this one is called only with the earlier releases.
#[allow(dead_code, reason = "whether it is used depends on cudarc's release")]
trait HiddenHandle {
    fn cu_function(&self) -> Option<CUfunction> {
        None
    }
}

impl HiddenHandle for CudaFunction {}

/// # Safety
/// As for `Launcher::launch`. Each parameter points to an argument's value.
unsafe fn launch_by_handle(
    stream: &CudaStream,
    kernel: CUfunction,
    LaunchConfig { grid_dim, block_dim, shared_mem_bytes }: LaunchConfig,
    is_cooperative: bool,
    parameters: impl Iterator<Item = *mut c_void>,
) -> Result<(), CudarcError> {
    let launch: unsafe fn(_, _, _, _, _, &mut [_]) -> _ =
        if is_cooperative { launch_cooperative_kernel } else { launch_kernel };
    let (stream, mut parameters) =
        (stream.cu_stream(), ArrayVec::<_, MAX_ARGUMENTS>::from_iter(parameters));
    // SAFETY: the caller's promise.
    unsafe { launch(kernel, grid_dim, block_dim, shared_mem_bytes, stream, &mut parameters) }
}

/// The same launch through cudarc's builder, which keeps its parameters in a host allocation.
///
/// # Safety
/// As for `launch_by_handle`.
unsafe fn launch_by_builder(
    stream: &CudaStream,
    kernel: &CudaFunction,
    config: LaunchConfig,
    is_cooperative: bool,
    parameters: impl Iterator<Item = *mut c_void>,
) -> Result<(), CudarcError> {
    /// The start of a value of any type. The builder passes on its address, and never reads it.
    struct Start;
    // SAFETY: it has no bytes.
    unsafe impl DeviceRepr for Start {}

    let mut builder = stream.launch_builder(kernel);
    // SAFETY: the caller's promise, and any pointer to a value is valid for a type of no size.
    unsafe {
        parameters.for_each(|parameter| _ = builder.arg(&*parameter.cast::<Start>()));
        if is_cooperative { builder.launch_cooperative(config) } else { builder.launch(config) }
    }
    .map(drop)
}

/// `cuMemcpyBatchAsync`, for copies that are valid in the order of their stream.
///
/// # Safety
/// As for `Driver::copy_batch`, on a created stream that is not capturing.
pub(super) unsafe fn copy_batch(
    call: CopyBatch,
    copies: &[RangeCopy],
    stream: RawStream,
) -> DriverResult {
    let column =
        |field: fn(&RangeCopy) -> u64| copies.iter().map(field).collect::<ArrayVec<_, MAX_BATCH>>();
    let (to, from, bytes) = (column(|it| it.to), column(|it| it.from), column(|it| it.bytes));
    let (attributes, count) = (CopyAttributes::IN_STREAM_ORDER, copies.len());
    // SAFETY: the caller's promise. The three arrays have `count` entries, and one set of attributes
    // covers them from the first on.
    let code = unsafe {
        call(
            to.as_ptr(),
            from.as_ptr(),
            bytes.as_ptr(),
            count,
            &attributes,
            &0,
            1,
            &mut 0,
            stream.0 as _,
        )
    };
    check("cuMemcpyBatchAsync", code)
}
