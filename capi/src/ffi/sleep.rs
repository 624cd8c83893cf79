//! Giving a pool's memory back while its addresses stay.

use std::ffi::c_void;
use std::mem::MaybeUninit;

use super::handle::{call, with_allocator};
use super::{PoolHandle, Status};
use crate::Error;

/// Waits for the device, and gives all the pool's memory back to the driver. Its allocations and
/// graphs keep their addresses, and no work may use them until `cupool_wake` has succeeded.
///
/// The contents go to the `keep_bytes` of host memory at `keep`, which should be pinned, and is the
/// pool's until it is awake or gone. With null and zero they are discarded, and read as zeros later.
/// The pool's `reserved_bytes` are always enough. Too few give `CUPOOL_ERROR_INVALID_ARGUMENT`, leave
/// the pool awake, and set `*needed_bytes`, which is otherwise zero. `needed_bytes` may be null.
///
/// After `CUPOOL_ERROR_CUDA` the pool may be asleep all the same, so wake it before reusing `keep`.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn cupool_sleep(
    pool: Option<&PoolHandle>,
    keep: *mut c_void,
    keep_bytes: usize,
    needed_bytes: Option<&mut MaybeUninit<usize>>,
) -> Status {
    let needed = needed_bytes.map(|needed| needed.write(0));
    call(pool, |any| {
        let keep = match (keep as u64, keep_bytes as u64) {
            (0, 0) => None,
            (0, _) => return Err(Error::Invalid("`keep` is null, and `keep_bytes` is not zero")),
            (start, bytes) => Some(start..start.saturating_add(bytes)),
        };
        // SAFETY: the caller leaves that host memory to the pool until it is awake or gone.
        let slept = with_allocator!(any, |it| unsafe { it.sleep(keep) });
        if let (Err(Error::KeepTooSmall { needed_bytes, .. }), Some(needed)) = (slept, needed) {
            *needed = needed_bytes as usize;
        }
        slept.map(drop)
    })
}

/// Takes new memory for a sleeping pool's addresses, and returns once the contents are back. After a
/// failure, such as `CUPOOL_ERROR_OUT_OF_MEMORY` on a full device, the pool is still asleep, has lost
/// nothing, and can be woken later. A pool that is awake stays so.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn cupool_wake(pool: Option<&PoolHandle>) -> Status {
    call(pool, |any| with_allocator!(any, |it| it.wake()))
}
