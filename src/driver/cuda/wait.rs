//! Waiting for the whole device without spoiling a capture.
//!
//! `cuCtxSynchronize` invalidates every capture in its context. Freeing an allocation does not, and
//! waits just as long, since the driver cannot know which kernels use the memory. But NVIDIA says only
//! that a free "may" wait. So the first wait checks it: a host function keeps a new stream busy
//! during the free, and that stream must be idle when the free returns. If neither device memory nor
//! pinned memory passes, the wait is `cuCtxSynchronize` after all.
//!
//! A free that waits does so for everybody's work. That is why the check is part of the first wait,
//! and not of building a pool.

use std::ffi::c_void;
use std::sync::OnceLock;
use std::time::Duration;

use super::Cuda;
use super::api::call;
use crate::driver::{Backing, Driver, DriverResult, RawEvent, RawStream};

/// How long the stream is kept busy in each round of the check. A free that does not wait passes a
/// round only if something else delays it for so long, and it would have to pass them all.
const BUSY_MILLISECONDS: [usize; 3] = [2, 4, 8];

/// The kinds of memory to free, in order. Pinned memory also serves when the card is full.
const KINDS: [Backing; 2] = [Backing::Plain, Backing::Pinned];

/// For each of the `KINDS`, whether its free waits, once that has been checked.
#[derive(Default)]
pub(super) struct FreesThatWait([OnceLock<bool>; 2]);

unsafe extern "system" fn linger(milliseconds: *mut c_void) {
    std::thread::sleep(Duration::from_millis(milliseconds.addr() as u64));
}

/// The caller of each method has entered the context.
impl Cuda {
    pub(super) fn wait_for_all_work(&self) -> DriverResult {
        let by_free = KINDS.into_iter().zip(&self.0.frees_that_wait.0).any(|(kind, waits)| {
            match waits.get() {
                Some(&waits) => waits && self.free_after(kind, || Ok(())).is_ok(),
                // A check that passes has waited. One that cannot be made is tried again next time.
                None => self.check_free(kind).is_ok_and(|has_waited| {
                    _ = waits.set(has_waited);
                    has_waited
                }),
            }
        });
        // SAFETY: the call takes no arguments.
        if by_free { Ok(()) } else { unsafe { call!(self, cuCtxSynchronize()) } }
    }

    /// Makes a small allocation, and frees it right after `prepare`.
    fn free_after(&self, kind: Backing, prepare: impl FnOnce() -> DriverResult) -> DriverResult {
        // SAFETY: these kinds ignore the stream, and nothing uses the new segment.
        unsafe {
            let address = self.allocate(kind, 256, RawStream::LEGACY)?;
            prepare().and(self.free(kind, address, RawStream::LEGACY))
        }
    }

    /// Whether freeing this kind of memory waits for work that has nothing to do with that memory.
    fn check_free(&self, kind: Backing) -> DriverResult<bool> {
        let stream = self.create_stream()?;
        // SAFETY: the stream and the event are new, and may be destroyed with work still queued.
        unsafe {
            let checked = self.create_event().and_then(|event| {
                let checked = self.passes_each_round(kind, stream, event);
                _ = self.destroy_event(event);
                checked
            });
            _ = self.destroy_stream(stream);
            checked
        }
    }

    /// # Safety
    /// The stream and the event are live, and the caller's own.
    unsafe fn passes_each_round(
        &self,
        kind: Backing,
        stream: RawStream,
        event: RawEvent,
    ) -> DriverResult<bool> {
        for milliseconds in BUSY_MILLISECONDS {
            // SAFETY: the caller's promise, and `linger` takes its pointer as a number.
            let is_idle = unsafe {
                self.free_after(kind, || {
                    call!(self, cuLaunchHostFunc(stream.0 as _, linger, milliseconds as _))?;
                    self.record_event(event, stream)
                })?;
                self.query_event(event)?
            };
            if !is_idle {
                return Ok(false);
            }
        }
        Ok(true)
    }
}
