//! Versions, errors, figures and dumps.

use std::ffi::{CStr, c_char, c_int};
use std::mem::MaybeUninit;

use cupool::Stats;
use libc::FILE;

use super::handle::{call, required, with_allocator, write_text};
use super::{CUPOOL_VERSION, PoolHandle, Statistics, Status, StreamHandle};
use crate::{Error, Result};

/// The library's version, to compare with `CUPOOL_VERSION`.
#[unsafe(no_mangle)]
pub extern "C" fn cupool_version() -> u32 {
    CUPOOL_VERSION
}

/// A constant description of a status. Never null.
#[unsafe(no_mangle)]
pub extern "C" fn cupool_error_string(status: c_int) -> *const c_char {
    const BY_STATUS: [&CStr; Status::CupoolErrorNotReady as usize + 1] = [
        c"success",
        c"the CUDA driver failed or is missing",
        c"invalid argument",
        c"not a live allocation of this pool",
        c"out of memory",
        c"the memory is waiting for queued work",
        c"a fixed capacity is used up",
        c"forbidden by a stream capture or a live graph",
        c"the file could not be written",
        c"internal error",
        c"the pool is asleep",
        c"no memory is ready",
    ];
    BY_STATUS.get(status as usize).unwrap_or(&c"unknown status").as_ptr()
}

/// Writes the cause of the pool's latest failure, on any thread, and returns its length, as
/// `snprintf` does. It is empty if no call has failed.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn cupool_last_error(
    pool: Option<&PoolHandle>,
    message: *mut c_char,
    message_capacity: usize,
) -> usize {
    let error = pool.map_or(Some(Error::Invalid("`pool` is null")), PoolHandle::last_error);
    // SAFETY: the caller gave the buffer's capacity.
    unsafe { write_text(error, message, message_capacity) }
}

/// Reports the memory that the pool holds, and how much of it is free. What the children of a pool that
/// cannot grow have of its memory is not free.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn cupool_mem_info(
    pool: Option<&PoolHandle>,
    free_bytes: Option<&mut MaybeUninit<usize>>,
    total_bytes: Option<&mut MaybeUninit<usize>>,
) -> Status {
    call(pool, |any| {
        let stats = with_allocator!(any, |it| it.pool().reclaim().map(|()| it.pool().stats()))?;
        // Only a fixed pool counts its children's memory among its own reserved bytes.
        let is_fixed = with_allocator!(any, |it| it.pool().is_fixed());
        report_memory(stats, if is_fixed { stats.child_bytes } else { 0 }, free_bytes, total_bytes)
    })
}

/// Reports the part of the pool that `stream` holds, and how much of it is free.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn cupool_stream_mem_info(
    pool: Option<&PoolHandle>,
    stream: StreamHandle,
    free_bytes: Option<&mut MaybeUninit<usize>>,
    total_bytes: Option<&mut MaybeUninit<usize>>,
) -> Status {
    call(pool, |any| {
        with_allocator!(any, |it| it.pool().reclaim())?;
        let stats = with_allocator!(any, |it| {
            it.stream_stats(stream as u64).filter(|_| !it.pool().is_asleep())
        });
        report_memory(stats.unwrap_or_default(), 0, free_bytes, total_bytes)
    })
}

/// Reports how many more bytes the pool could serve: its free memory, its unspent budget as far as the device
/// has room, and what its family has free above the floors. They may be in pieces.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn cupool_available_bytes(
    pool: Option<&PoolHandle>,
    bytes: Option<&mut MaybeUninit<usize>>,
) -> Status {
    call(pool, |any| {
        let bytes = required(bytes, "`bytes` is null")?;
        bytes.write(with_allocator!(any, |it| it.pool().available_bytes())? as usize);
        Ok(())
    })
}

/// Reads the pool's figures.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn cupool_get_stats(
    pool: Option<&PoolHandle>,
    stats: Option<&mut MaybeUninit<Statistics>>,
) -> Status {
    call(pool, |any| {
        let now = with_allocator!(any, |it| it.pool().stats());
        required(stats, "`stats` is null")?.write(Statistics {
            budget_bytes: now.budget_bytes,
            reserved_bytes: now.reserved_bytes,
            allocated_bytes: now.allocated_bytes,
            requested_bytes: now.requested_bytes,
            pending_bytes: now.pending_bytes,
            graph_bytes: now.graph_bytes,
            peak_reserved_bytes: now.peak_reserved_bytes,
            peak_allocated_bytes: now.peak_allocated_bytes,
            allocations: now.allocations,
            frees: now.frees,
            growths: now.growths,
            failures: now.failures,
        });
        Ok(())
    })
}

/// Lowers each peak to its present value.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn cupool_reset_peaks(pool: Option<&PoolHandle>) -> Status {
    call(pool, |any| {
        with_allocator!(any, |it| it.pool().reset_peaks());
        Ok(())
    })
}

/// Writes the pool's figures to `file`, and then each block with its state and stream.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn cupool_dump(pool: Option<&PoolHandle>, file: *mut FILE) -> Status {
    call(pool, |any| {
        let file = required(std::ptr::NonNull::new(file), "`file` is null")?.as_ptr();
        let text = format!("{:#}", with_allocator!(any, |it| it.pool().dump())?);
        // SAFETY: the file is open, and the pointer and length are the string's.
        let is_written = unsafe {
            libc::fwrite(text.as_ptr().cast(), 1, text.len(), file) == text.len()
                && libc::fflush(file) == 0
        };
        is_written.then_some(()).ok_or(Error::Write)
    })
}

fn report_memory(
    stats: Stats,
    lent_bytes: u64,
    free_bytes: Option<&mut MaybeUninit<usize>>,
    total_bytes: Option<&mut MaybeUninit<usize>>,
) -> Result {
    let (free, total) =
        required(free_bytes.zip(total_bytes), "`free_bytes` or `total_bytes` is null")?;
    let held_bytes = stats.allocated_bytes + stats.pending_bytes + stats.graph_bytes + lent_bytes;
    free.write(stats.reserved_bytes.saturating_sub(held_bytes) as usize);
    total.write(stats.reserved_bytes as usize);
    Ok(())
}
