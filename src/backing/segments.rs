//! The driver's calls for segments.

use super::Traits;
use crate::driver::{Driver, DriverResult, Scope, StreamRef};

/// A new segment, which for stream-ordered memory is valid in the order of `stream`.
pub(super) fn allocate(
    scope: &Scope<impl Driver>,
    traits: Traits,
    bytes: u64,
    stream: StreamRef,
) -> DriverResult<u64> {
    // SAFETY: the stream is alive.
    unsafe { scope.driver().allocate(traits.backing, bytes, stream.raw()) }
}

/// Makes a new segment ready for every stream. `stream` is the one that it was allocated on.
pub(super) fn settle(
    scope: &Scope<impl Driver>,
    traits: Traits,
    address: u64,
    bytes: u64,
    stream: StreamRef,
) -> DriverResult {
    if traits.migrates {
        // SAFETY: the stream is alive, and the driver checks the range. This is only a hint, which
        // some systems refuse.
        _ = unsafe { scope.driver().prefetch(address, bytes, false, stream.raw()) };
    }
    if traits.needs_stream() { scope.synchronize_stream(stream) } else { Ok(()) }
}

/// # Safety
/// The segment came from [`allocate`], and no buffer and no queued work uses it.
pub(super) unsafe fn free(
    scope: &Scope<impl Driver>,
    traits: Traits,
    address: u64,
    stream: StreamRef,
) -> DriverResult {
    // SAFETY: the caller's promise, and the stream is alive.
    unsafe { scope.driver().free(traits.backing, address, stream.raw())? };
    if traits.is_stream_ordered {
        // The driver's pool releases at a synchronisation. The segment is gone either way.
        _ = scope.synchronize_stream(stream);
    }
    Ok(())
}
