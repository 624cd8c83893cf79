//! What a bare stream handle means to each driver.

use std::ptr::null_mut;
use std::sync::Arc;

use cupool::cudarc::driver::sys;
use cupool::driver::{RawStream, entered};
#[cfg(feature = "sim")]
use cupool::sim::{Sim, SimStream};
use cupool::{Cuda, Driver, DriverError, Host, HostStream};

use crate::{Error, Result};

/// A driver whose streams can be named by a bare handle.
pub trait BorrowStream: Driver {
    /// Wraps `handle` without taking ownership.
    ///
    /// # Safety
    /// The handle is a stream of this context, and stays valid while the result is used.
    unsafe fn borrow(&self, handle: u64) -> Arc<Self::Stream>;

    /// Whether another context of the same device is current, such as a green one. A default
    /// stream's handle then names a queue of that context.
    fn is_under_another_context(&self) -> bool {
        false
    }
}

/// Checks that the pool can record events on a created stream, as it can on those of its own context
/// and of a green one.
///
/// # Safety
/// The stream is alive.
pub(crate) unsafe fn check_fenceable<D: Driver>(driver: &D, stream: RawStream) -> Result {
    if driver.capabilities().synchronous {
        return Ok(());
    }
    // SAFETY: the caller's promise, and the event is made and destroyed here.
    let recorded = entered(driver, || unsafe {
        let event = driver.create_event()?;
        driver.record_event(event, stream).and(driver.destroy_event(event))
    });
    recorded.map_err(|error| match error.code {
        DriverError::INVALID_HANDLE => Error::Invalid(
            "the stream is of another device or context: have a stream of the pool's wait for it, and name that one",
        ),
        _ => cupool::Error::from(error).into(),
    })
}

impl BorrowStream for Cuda {
    unsafe fn borrow(&self, handle: u64) -> Arc<Self::Stream> {
        // SAFETY: the caller's promise.
        unsafe { self.context().wrap_borrowed_stream(handle as _) }
    }

    #[inline]
    fn is_under_another_context(&self) -> bool {
        let (ours, mut context, mut device) = (self.context(), null_mut(), -1);
        // SAFETY: the calls write only the locals, and after a failure leave them as they are.
        unsafe {
            sys::cuCtxGetCurrent(&mut context);
            if context == ours.cu_ctx() {
                return false;
            }
            sys::cuCtxGetDevice(&mut device);
        }
        device == ours.cu_device()
    }
}

impl BorrowStream for Host {
    unsafe fn borrow(&self, _: u64) -> Arc<HostStream> {
        Arc::new(HostStream)
    }
}

#[cfg(feature = "sim")]
impl BorrowStream for Sim {
    unsafe fn borrow(&self, handle: u64) -> Arc<SimStream> {
        self.borrow_stream(RawStream(handle))
    }

    fn is_under_another_context(&self) -> bool {
        self.current().is_some_and(|it| it.ordinal() == self.ordinal() && !it.is_same_context(self))
    }
}
