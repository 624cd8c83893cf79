//! Child pools, with their floors, budgets and callbacks.

use std::ffi::{CStr, c_void};
use std::mem::MaybeUninit;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError, Weak};

use super::handle::{call, required, with_allocator};
use super::{AnyAllocator, ChildConfig, PoolHandle, Status};
use crate::{Allocator, BorrowStream, Result};

/// The way from a child's recall handler to its handle.
///
/// The lock is held while the callback runs, and while a reference is released. So once the last release has
/// returned, the callback is not running and never runs again, and the caller may free its `user` data.
#[derive(Default)]
pub(super) struct Recalls(Mutex<Weak<PoolHandle>>);

impl Recalls {
    pub(super) fn lock(&self) -> MutexGuard<'_, Weak<PoolHandle>> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

/// Makes a pool that shares `parent`'s memory. It can always have its floor, and up to its budget it borrows
/// what the family has free. The floors of a pool's children must fit in that pool, and their budgets need not.
///
/// The child has one reference, holds one to `parent`, and takes its other settings from `parent`. A null
/// `config` means the defaults. After a failure `*child` is null, and `parent`'s last error has the cause.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn cupool_create_child(
    parent: *const PoolHandle,
    child: Option<&mut MaybeUninit<*mut PoolHandle>>,
    config: Option<&ChildConfig>,
) -> Status {
    let child = child.map(|child| child.write(std::ptr::null_mut()));
    // SAFETY: the parent is null or live.
    call(unsafe { parent.as_ref() }, |any| {
        let child = required(child, "`child` is null")?;
        let (config, recalls) = (&config.copied().unwrap_or_default(), Arc::default());
        // SAFETY: the caller vouches for the name and the callback.
        let mut handle = PoolHandle::new(unsafe {
            match any {
                AnyAllocator::Cuda(it) => AnyAllocator::Cuda(open(it, config, &recalls)?),
                AnyAllocator::Host(it) => AnyAllocator::Host(open(it, config, &recalls)?),
            }
        });
        // SAFETY: every handle is made from an `Arc`, and the caller has a reference.
        handle.parent = Some(unsafe {
            Arc::increment_strong_count(parent);
            Arc::from_raw(parent)
        });
        handle.recalls = config.on_recall.map(|_| recalls.clone());
        let handle = Arc::new(handle);
        *recalls.lock() = Arc::downgrade(&handle);
        *child = Arc::into_raw(handle).cast_mut();
        Ok(())
    })
}

/// # Safety
/// `config.name` is null or a string. Any thread may call `config.on_recall` with `config.user`, for as long
/// as `recalls` leads to a handle.
unsafe fn open<D: BorrowStream>(
    parent: &Allocator<D>,
    config: &ChildConfig,
    recalls: &Arc<Recalls>,
) -> Result<Allocator<D>> {
    // SAFETY: the caller's promise.
    let name = (!config.name.is_null()).then(|| unsafe { CStr::from_ptr(config.name) });
    let budget_bytes = match config.budget_bytes {
        0 => parent.pool().stats().budget_bytes,
        bytes => bytes as u64,
    };
    // A closure with a pointer in it could not pass between threads.
    let (recalls, user) = (recalls.clone(), config.user.expose_provenance());
    parent.child(&name.unwrap_or(c"child").to_string_lossy(), budget_bytes, |builder| {
        let builder = builder.floor(config.floor_bytes as u64).recall_order(config.recall_order);
        let Some(callback) = config.on_recall else { return builder };
        builder.on_recall(move |recall| {
            let running = recalls.lock();
            let user = std::ptr::with_exposed_provenance_mut::<c_void>(user);
            // SAFETY: the caller's promise, and `child` keeps the handle alive.
            running.upgrade().is_some_and(|child| unsafe {
                callback(user, Arc::as_ptr(&child).cast_mut(), recall.bytes as usize) != 0
            })
        })
    })
}

/// Changes a child's floor. A higher one takes memory from the family, as an allocation would. It gives
/// `CUPOOL_ERROR_INVALID_ARGUMENT` above the child's budget, and `CUPOOL_ERROR_OUT_OF_MEMORY` if the family has
/// too little. The floor is then as it was.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn cupool_set_floor(child: Option<&PoolHandle>, bytes: usize) -> Status {
    call(child, |any| Ok(with_allocator!(any, |it| it.pool().set_floor(bytes as u64))?))
}

/// Changes a child's budget, and lowers its floor to that if need be. It gives `CUPOOL_ERROR_INVALID_ARGUMENT`
/// for zero, below what the child has in use, and above the budget of the family's root. Nothing then changes.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn cupool_set_budget(child: Option<&PoolHandle>, bytes: usize) -> Status {
    call(child, |any| Ok(with_allocator!(any, |it| it.pool().set_budget(bytes as u64))?))
}
