//! The last, costly remedies for a miss that failed only because freed memory is still busy.

use super::free_map::Recipient;
use super::lanes::strip;
use super::{Failure, Lane, Locked, Placement, State};
use crate::backing::Supply;
use crate::driver::Driver;
use crate::error::Error;
use crate::stream::Progress;

/// Makes an attempt for a lane, and one more if a remedy applies.
///
/// It waits for the whole device, if the lane's stream is capturing and cannot be fenced, or if a
/// stream was destroyed with no last event.
pub(super) fn with_rescue<D: Driver, R>(
    pool: &mut Locked<D>,
    lane: Lane<D>,
    placement: Placement,
    mut attempt: impl FnMut(&mut Locked<D>) -> Result<R, Failure>,
) -> Result<R, Failure> {
    pool.shared.check_awake()?;
    let result = attempt(pool);
    if !result.as_ref().is_err_and(Failure::is_unfinished) {
        return result;
    }
    let (recipient, is_exportable) =
        (Recipient::of(pool.scope, lane)?, placement == Placement::Exportable);
    let (traits, supply) = (pool.shared.config.memory.traits, pool.state.memory.supply());
    // Otherwise a stream may have its own freed memory as it is.
    let needs_it_idle = recipient.stream.is_none()
        || is_exportable
        || (supply == Supply::Segments && !traits.is_stream_ordered);
    let has_waited =
        (needs_it_idle && recipient.queue.is_none() && wait_for_capturing(pool, lane)?)
            || pool.shared.streams.wait_for_lost(pool.scope)?;
    if has_waited { attempt(pool) } else { result }
}

/// Waits for the device, if a lane's capturing stream can have no event. Its capture cannot end while
/// its caller waits for memory. Says whether it did.
fn wait_for_capturing<D: Driver>(pool: &mut Locked<D>, lane: Lane<D>) -> Result<bool, Error> {
    let (streams, own, State { lanes, memory, .. }) =
        (&pool.shared.streams, lane.stream_id(), &mut *pool.state);
    if streams.progress(pool.scope, streams.fence(own))? != Progress::Unfenceable {
        return Ok(false);
    }
    // A heap's free blocks are fenced anew at each look, but unowned memory keeps its fence.
    for position in lanes.positions() {
        let other = lanes.ordinary()[position];
        if lanes.stream(other) == own && lanes.reservation_bytes(other) == 0 {
            strip(pool.shared, lanes, memory, other);
        }
    }
    streams.wait_for_device(pool.scope).map(|()| true)
}
