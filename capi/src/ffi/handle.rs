//! What a `cupool_pool *` points to, and the guard around every call.

use std::ffi::c_char;
use std::fmt::{self, Write};
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use cupool::{Cuda, Host};

use super::Status;
use super::family::Recalls;
use crate::{Allocator, Error, Result};

/// A pool. Any number of threads may use it at once.
pub struct PoolHandle {
    allocator: AnyAllocator,
    last_error: Mutex<Option<Error>>,
    /// A child's reference to its parent, which is therefore closed after it.
    pub(super) parent: Option<Arc<PoolHandle>>,
    /// Present for a child that has a callback.
    pub(super) recalls: Option<Arc<Recalls>>,
}

/// The allocator behind a pool's handle.
pub enum AnyAllocator {
    /// Device, managed or pinned memory.
    Cuda(Allocator<Cuda>),
    /// Ordinary host memory.
    Host(Allocator<Host>),
}

/// Evaluates `$body` with `$name` bound to the allocator, whichever its driver.
#[macro_export]
macro_rules! with_allocator {
    ($any:expr, |$name:ident| $body:expr) => {
        match $any {
            $crate::AnyAllocator::Cuda($name) => $body,
            $crate::AnyAllocator::Host($name) => $body,
        }
    };
}
pub(super) use with_allocator;

impl PoolHandle {
    pub(super) fn new(allocator: AnyAllocator) -> Self {
        Self { allocator, last_error: Mutex::new(None), parent: None, recalls: None }
    }

    /// Its allocator, for Rust callers that were given the handle.
    pub fn allocator(&self) -> &AnyAllocator {
        &self.allocator
    }

    /// Gives up one reference. The last one closes the pool, and then gives up its parent.
    pub(super) fn release(self: Arc<Self>) -> Result {
        // A running callback has a reference. Waiting for it keeps that one from being the last.
        let recalls = self.recalls.clone().filter(|_| !self.is_forked());
        let between_callbacks = recalls.as_deref().map(Recalls::lock);
        let Some(Self { allocator, parent, .. }) = Arc::into_inner(self) else { return Ok(()) };
        drop(between_callbacks);
        let closed = with_allocator!(allocator, |it| it.close());
        closed.and(parent.map_or(Ok(()), Self::release))
    }

    /// In a forked child any lock may be held for good, by a thread that did not come along.
    fn is_forked(&self) -> bool {
        with_allocator!(&self.allocator, |it| it.pool().is_forked())
    }

    pub(super) fn last_error(&self) -> Option<Error> {
        if self.is_forked() { Some(cupool::Error::Forked.into()) } else { *self.error_slot() }
    }

    fn error_slot(&self) -> MutexGuard<'_, Option<Error>> {
        self.last_error.lock().unwrap_or_else(PoisonError::into_inner)
    }

    #[cold]
    fn fail(&self, error: Error) -> Status {
        let status = error.status();
        if !self.is_forked() {
            *self.error_slot() = Some(error);
        }
        status
    }
}

/// Runs `body`, and turns a panic into an error.
pub fn contain<T>(body: impl FnOnce() -> Result<T>) -> Result<T> {
    catch_unwind(AssertUnwindSafe(body)).unwrap_or(Err(Error::Panicked))
}

/// Runs one call on `pool`, and keeps its error for `cupool_last_error`.
#[inline(always)]
pub(super) fn call(
    pool: Option<&PoolHandle>,
    body: impl FnOnce(&AnyAllocator) -> Result,
) -> Status {
    let Some(pool) = pool else { return Status::CupoolErrorInvalidArgument };
    // The error is stored from inside, so that success copies nothing of its size.
    let report = || body(&pool.allocator).map_or_else(|e| pool.fail(e), |()| Status::CupoolOk);
    catch_unwind(AssertUnwindSafe(report)).unwrap_or_else(|_| pool.fail(Error::Panicked))
}

/// Writes the error's text, if any, as `snprintf` would, never splitting a character, and returns its whole length.
///
/// # Safety
/// `buffer` is null or has room for `capacity` bytes.
pub unsafe fn write_text(
    error: Option<impl fmt::Display>,
    buffer: *mut c_char,
    capacity: usize,
) -> usize {
    let capacity = if buffer.is_null() { 0 } else { capacity };
    let mut writer = Truncating { buffer: buffer.cast(), capacity, length: 0 };
    // The writer never fails. An empty piece still ends the string.
    let _ = match error {
        Some(error) => write!(writer, "{error}"),
        None => writer.write_str(""),
    };
    writer.length
}

struct Truncating {
    /// Has room for `capacity` bytes.
    buffer: *mut u8,
    capacity: usize,
    /// Of all the text so far, written or not.
    length: usize,
}

impl Write for Truncating {
    fn write_str(&mut self, piece: &str) -> fmt::Result {
        if let Some(room) = self.capacity.checked_sub(self.length + 1) {
            let fits = (0..=room.min(piece.len())).rfind(|&end| piece.is_char_boundary(end));
            let fits = fits.unwrap_or(0);
            // SAFETY: `length + fits` is below `capacity`.
            unsafe {
                self.buffer.add(self.length).copy_from(piece.as_ptr(), fits);
                self.buffer.add(self.length + fits).write(0);
            }
        }
        self.length += piece.len();
        Ok(())
    }
}

/// An argument that may not be null.
#[inline(always)]
pub(super) fn required<T>(argument: Option<T>, complaint: &'static str) -> Result<T> {
    argument.ok_or(Error::Invalid(complaint))
}

#[cfg(test)]
mod tests {
    use std::mem::MaybeUninit;

    use cupool::{MIB, Pool};

    use super::*;
    use crate::Capacities;
    use crate::ffi::cupool_malloc;

    #[test]
    fn a_panic_stops_at_the_boundary_and_leaves_the_stream_usable() {
        let builder = Pool::host().budget(MIB).on_out_of_memory(|_| panic!("in the handler"));
        let allocator = Allocator::new(builder, Capacities::default()).unwrap();
        let pool = PoolHandle::new(AnyAllocator::Host(allocator));
        // SAFETY: the null stream is always alive.
        let malloc = |bytes| unsafe {
            cupool_malloc(
                Some(&pool),
                Some(&mut MaybeUninit::uninit()),
                bytes,
                std::ptr::null_mut(),
            )
        };
        assert_eq!(malloc(2 << 20), Status::CupoolErrorInternal);
        assert_eq!(pool.last_error(), Some(Error::Panicked));
        assert_eq!(malloc(1 << 20), Status::CupoolOk);
    }
}
