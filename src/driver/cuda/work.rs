//! Kernel launches and batches of copies.

use arrayvec::ArrayVec;
use cudarc::driver::result::{launch_cooperative_kernel, launch_kernel};
use cudarc::driver::{CudaFunction, CudaStream, LaunchConfig};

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
        LaunchConfig { grid_dim, block_dim, shared_mem_bytes }: LaunchConfig,
        is_cooperative: bool,
        arguments: &[Argument],
    ) -> DriverResult {
        let failed = |call| {
            move |error: cudarc::driver::DriverError| DriverError { call, code: error.0 as u32 }
        };
        let mut parameters: ArrayVec<_, MAX_ARGUMENTS> =
            arguments.iter().map(Argument::parameter).collect();
        stream.context().bind_to_thread().map_err(failed("an earlier call of cudarc's"))?;
        let (launch, call): (unsafe fn(_, _, _, _, _, &mut [_]) -> _, _) = match is_cooperative {
            true => (launch_cooperative_kernel, "cuLaunchCooperativeKernel"),
            false => (launch_kernel, "cuLaunchKernel"),
        };
        let (kernel, stream) = (kernel.cu_function(), stream.cu_stream());
        // SAFETY: the caller's promise, and each pointer is to a value that is still borrowed.
        unsafe { launch(kernel, grid_dim, block_dim, shared_mem_bytes, stream, &mut parameters) }
            .map_err(failed(call))
    }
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
