//! Giving a pool's memory back while its addresses stay.

use std::ffi::c_void;
use std::mem::MaybeUninit;

use super::handle::{call, required, with_allocator};
use super::{AnyAllocator, CUPOOL_DISCARD, PoolHandle, Status, StreamHandle};
use crate::{Error, Keep, Result};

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

/// Like `cupool_sleep`, with the contents in a backup that the pool pins itself, and keeps until
/// `cupool_drop_backup` or its last release. Later sleeps copy out only what has changed.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn cupool_sleep_to_backup(pool: Option<&PoolHandle>) -> Status {
    // SAFETY: the caller queues no work on the pool's memory until it is awake.
    call(pool, |any| with_allocator!(any, |it| unsafe { it.sleep(Keep::Backup) }).map(drop))
}

/// Pins the pool's backup now, large enough for what is in use, so that the first sleep or switch need not.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn cupool_keep_backup(pool: Option<&PoolHandle>) -> Status {
    call(pool, |any| with_allocator!(any, |it| it.keep_backup()))
}

/// Gives the backup's pinned memory back, if the pool has one. A sleeping pool gives `CUPOOL_ERROR_ASLEEP`.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn cupool_drop_backup(pool: Option<&PoolHandle>) -> Status {
    call(pool, |any| with_allocator!(any, |it| it.drop_backup()))
}

/// Takes new memory for a sleeping pool's addresses, and returns once the contents are back. After a
/// failure, such as `CUPOOL_ERROR_OUT_OF_MEMORY` on a full device, the pool is still asleep, has lost
/// nothing, and can be woken later. A pool that is awake stays so.
///
/// After `cupool_begin_wake` or `cupool_begin_switch`, it finishes that wake.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn cupool_wake(pool: Option<&PoolHandle>) -> Status {
    call(pool, |any| with_allocator!(any, |it| it.wake()))
}

/// Like `cupool_wake`, but returns once the copies are queued. New allocations can be used at once. Until
/// `cupool_wake` has finished the wake, a stream may use an older one only after `cupool_wait_for_contents`,
/// and the memory that was given to `cupool_sleep` is still the pool's. While a graph holds memory of the pool,
/// this call waits for the copies.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn cupool_begin_wake(pool: Option<&PoolHandle>) -> Status {
    call(pool, |any| with_allocator!(any, |it| it.begin_wake()))
}

/// Has `stream` wait on the GPU until the contents of one allocation are back. It does nothing once the wake
/// has been finished, and gives `CUPOOL_ERROR_ASLEEP` before it has begun. Null is ignored.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn cupool_wait_for_contents(
    pool: Option<&PoolHandle>,
    address: *mut c_void,
    stream: StreamHandle,
) -> Status {
    let (address, stream) = (address as u64, stream as u64);
    // SAFETY: the caller keeps the stream alive.
    call(pool, |any| with_allocator!(any, |it| unsafe { it.wait_for_contents(address, stream) }))
}

/// Puts `pool` to sleep as `cupool_sleep_to_backup` does, and wakes `next`, with copies both ways at once.
/// `flags` is zero or `CUPOOL_DISCARD`. `pool` may be asleep already. An error is recorded on `pool`.
///
/// If the two are children of one parent, `pool` gives up only the memory that `next` needs. Otherwise neither
/// may have a parent, and it gives up all. A failure may leave `pool` asleep, but loses nothing that was to be
/// kept, and the call can be made again.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn cupool_switch(
    pool: Option<&PoolHandle>,
    next: Option<&PoolHandle>,
    flags: u32,
) -> Status {
    // SAFETY: the caller queues no work on the pool's memory until it is awake.
    call(pool, |any| unsafe { switch(any, next, flags, true) })
}

/// Like `cupool_switch`, but returns once the copies are queued, and leaves `next` as `cupool_begin_wake` does.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn cupool_begin_switch(
    pool: Option<&PoolHandle>,
    next: Option<&PoolHandle>,
    flags: u32,
) -> Status {
    // SAFETY: the caller queues no work on the pool's memory until it is awake.
    call(pool, |any| unsafe { switch(any, next, flags, false) })
}

/// # Safety
/// No work uses the memory of `pool` until it is awake.
unsafe fn switch(
    pool: &AnyAllocator,
    next: Option<&PoolHandle>,
    flags: u32,
    blocks: bool,
) -> Result {
    match (pool, required(next, "`next` is null")?.allocator()) {
        // SAFETY: the caller's promise.
        (AnyAllocator::Cuda(pool), AnyAllocator::Cuda(next)) => unsafe {
            pool.switch_to(next, is_kept(flags)?, blocks)
        },
        _ => Err(Error::Invalid("only device memory can sleep, so host memory cannot switch")),
    }
}

/// Puts a pool and all its descendants to sleep, with their contents in memory that the library pins. `flags`
/// is zero or `CUPOOL_DISCARD`.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn cupool_sleep_family(pool: Option<&PoolHandle>, flags: u32) -> Status {
    call(pool, |any| {
        // SAFETY: the caller queues no work on the pools' memory until they are awake.
        with_allocator!(any, |it| unsafe { it.sleep_family(is_kept(flags)?) }).map(drop)
    })
}

/// Wakes `pool` and what `cupool_sleep_family` put to sleep, and returns once their contents are back. The
/// pinned memory goes back to the system, but for the backups that some of them keep.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn cupool_wake_family(pool: Option<&PoolHandle>) -> Status {
    call(pool, |any| with_allocator!(any, |it| it.wake_family()))
}

fn is_kept(flags: u32) -> Result<bool> {
    match flags {
        0 | CUPOOL_DISCARD => Ok(flags == 0),
        _ => Err(Error::Invalid("`flags` has a bit that this version does not know")),
    }
}
