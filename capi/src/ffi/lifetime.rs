//! Creating and releasing pools.

use std::ffi::c_char;
use std::mem::MaybeUninit;
use std::sync::Arc;

use cupool::Host;

use super::handle::{contain, required, write_text};
use super::{AnyAllocator, PoolHandle, Status, types::*};
use crate::{Allocator, Result, Settings};

/// Makes a pool with one reference. A null `config` means the defaults. After a failure `*pool` is
/// null and `message`, unless null, has the cause, cut to `message_capacity` bytes.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn cupool_create(
    pool: Option<&mut MaybeUninit<*mut PoolHandle>>,
    config: Option<&Config>,
    message: *mut c_char,
    message_capacity: usize,
) -> Status {
    let pool = pool.map(|pool| pool.write(std::ptr::null_mut()));
    let created = contain(|| {
        let pool = required(pool, "`pool` is null")?;
        // SAFETY: the name is null or a string.
        let allocator = unsafe { open(&config.copied().unwrap_or_default()) }?;
        *pool = Arc::into_raw(Arc::new(PoolHandle::new(allocator))).cast_mut();
        Ok(())
    });
    // SAFETY: the caller gave the buffer's capacity.
    unsafe { write_text(created.err(), message, message_capacity) };
    status_of(created)
}

/// Adds a reference.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn cupool_retain(pool: *const PoolHandle) -> Status {
    if pool.is_null() {
        return Status::CupoolErrorInvalidArgument;
    }
    // SAFETY: `cupool_create` made it from an `Arc`, and the caller has a reference.
    unsafe { Arc::increment_strong_count(pool) };
    Status::CupoolOk
}

/// Drops a reference. The last one frees what is still allocated, waits for the work queued on that
/// memory, and gives all of it back to the driver. The handle is then gone, even after an error.
/// For a child, any release first waits for a running `on_recall`.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn cupool_release(pool: *const PoolHandle) -> Status {
    if pool.is_null() {
        return Status::CupoolErrorInvalidArgument;
    }
    // SAFETY: `cupool_create` made it from an `Arc`, and the caller gives up a reference.
    let pool = unsafe { Arc::from_raw(pool) };
    status_of(contain(|| pool.release()))
}

fn status_of(result: Result) -> Status {
    result.map_or_else(|error| error.status(), |()| Status::CupoolOk)
}

/// # Safety
/// `config.name` is null or a string.
unsafe fn open(config: &Config) -> Result<AnyAllocator> {
    // SAFETY: the caller's promise.
    let settings = unsafe { Settings::read(config) }?;
    let capacities = settings.capacities;
    match settings.open_device()? {
        Some(cuda) => {
            let builder = settings.builder(cuda);
            let builder = if settings.is_shareable { builder.shareable() } else { builder };
            Allocator::new(builder, capacities).map(AnyAllocator::Cuda)
        }
        None => Allocator::new(settings.builder(Host), capacities).map(AnyAllocator::Host),
    }
}
