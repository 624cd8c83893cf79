//! Allocating and freeing.

use std::ffi::c_void;
use std::mem::MaybeUninit;
use std::time::Duration;

use super::handle::{call, required, with_allocator};
use super::{PoolHandle, Status, StreamHandle};
use crate::{AnyAllocator, Result};

/// Runs one call that allocates, and writes its result to `address`. That is null after any failure.
#[inline(always)]
fn allocate(
    pool: Option<&PoolHandle>,
    address: Option<&mut MaybeUninit<*mut c_void>>,
    body: impl FnOnce(&AnyAllocator) -> Result<u64>,
) -> Status {
    let address = address.map(|address| address.write(std::ptr::null_mut()));
    call(pool, |any| {
        let address = required(address, "`address` is null")?;
        *address = body(any)? as _;
        Ok(())
    })
}

/// Allocates `bytes`, aligned to 256, for work queued on `stream` from now on. A stream not seen
/// before is registered. Managed, pinned and host memory is also ready for the host at once.
/// `*address` is null after a failure, and for zero bytes.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn cupool_malloc(
    pool: Option<&PoolHandle>,
    address: Option<&mut MaybeUninit<*mut c_void>>,
    bytes: usize,
    stream: StreamHandle,
) -> Status {
    allocate(pool, address, |any| {
        // SAFETY: the caller keeps the stream alive.
        with_allocator!(any, |it| unsafe { it.alloc(bytes, stream as u64) })
    })
}

/// Like `cupool_malloc`, but waits up to `timeout_ms` where that gives `CUPOOL_ERROR_PENDING`.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn cupool_malloc_wait(
    pool: Option<&PoolHandle>,
    address: Option<&mut MaybeUninit<*mut c_void>>,
    bytes: usize,
    stream: StreamHandle,
    timeout_ms: u32,
) -> Status {
    let (stream, timeout) = (stream as u64, Duration::from_millis(timeout_ms.into()));
    allocate(pool, address, |any| {
        // SAFETY: the caller keeps the stream alive.
        with_allocator!(any, |it| unsafe { it.alloc_wait(bytes, stream, timeout) })
    })
}

/// Like `cupool_malloc`, from memory that the pool or its family has mapped already. It never asks the driver
/// for memory and calls no `on_recall`. It gives `CUPOOL_ERROR_NOT_READY` where the pool would have to grow.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn cupool_malloc_ready(
    pool: Option<&PoolHandle>,
    address: Option<&mut MaybeUninit<*mut c_void>>,
    bytes: usize,
    stream: StreamHandle,
) -> Status {
    allocate(pool, address, |any| {
        // SAFETY: the caller keeps the stream alive.
        with_allocator!(any, |it| unsafe { it.alloc_ready(bytes, stream as u64) })
    })
}

/// Gets a free run of `bytes` into the pool, unless it has one, so that `cupool_malloc_ready` can serve as
/// much here or in a child. It is meant for a housekeeping thread.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn cupool_keep_ready(pool: Option<&PoolHandle>, bytes: usize) -> Status {
    call(pool, |any| Ok(with_allocator!(any, |it| it.pool().keep_ready(bytes as u64))?))
}

/// Frees an allocation, from any thread, with no driver call. Work already queued on its own
/// stream, and on those given to `cupool_record_stream`, may still use it. Null is ignored.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn cupool_free(pool: Option<&PoolHandle>, address: *mut c_void) -> Status {
    call(pool, |any| with_allocator!(any, |it| it.free(address as u64)))
}

/// `cupool_record_stream`, then `cupool_free`. After a failure the allocation is still live. A
/// sleeping pool has no work to wait for, and just frees it.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn cupool_free_on_stream(
    pool: Option<&PoolHandle>,
    address: *mut c_void,
    stream: StreamHandle,
) -> Status {
    let (address, stream) = (address as u64, stream as u64);
    // SAFETY: the caller keeps the stream alive.
    call(pool, |any| with_allocator!(any, |it| unsafe { it.free_on(address, stream) }))
}

/// Says that `stream` uses an allocation too, so that it is reused only after all the work queued
/// there before its free. If `stream` is capturing, the graph holds the memory for as long as it
/// exists. Ordering the streams against each other is the caller's job. Null is ignored.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn cupool_record_stream(
    pool: Option<&PoolHandle>,
    address: *mut c_void,
    stream: StreamHandle,
) -> Status {
    let (address, stream) = (address as u64, stream as u64);
    // SAFETY: the caller keeps the stream alive.
    call(pool, |any| with_allocator!(any, |it| unsafe { it.record_stream(address, stream) }))
}

/// Gives free memory back to the driver, until the pool holds `keep_bytes` or has no more to give.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn cupool_trim(pool: Option<&PoolHandle>, keep_bytes: usize) -> Status {
    call(pool, |any| {
        with_allocator!(any, |it| it.pool().trim_to(keep_bytes as u64))?;
        Ok(())
    })
}
