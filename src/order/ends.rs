//! Where a use of a block ends: operations whose end the pool sees, marks, and readiness.
//!
//! An end is only a tick. It spares a later wait nothing unless an event stands close behind it,
//! and recording that event is what a mark adds.

use super::contents::addresses_of;
use super::ordering::{Target, order, track};
use crate::block::{Access, BlockId, End, Intent};
use crate::driver::{Driver, Place, Scope, StreamRef};
use crate::error::Error;
use crate::pool::{Lane, Shared};
use crate::stream::{Awaited, Fence, StreamId, Tick, User};
use crate::sync::Occupant;

/// A use of a block by work that the pool queues itself, as in a copy or a launch. The pool cannot
/// fall asleep while it lives.
#[must_use = "the work must be followed by `end`"]
pub(crate) struct Use<'a, D: Driver> {
    lane: Lane<'a, D>,
    block: BlockId,
    intent: Intent,
    /// Its stream, unless the use needs no record or is in a capture.
    user: Option<User>,
    _awake: Occupant<'a>,
}

impl<'a, D: Driver> Use<'a, D> {
    /// Orders the target after the block's conflicting uses.
    #[inline]
    pub(crate) fn begin(
        lane: Lane<'a, D>,
        block: BlockId,
        target: &mut Target<D>,
        access: Access,
        is_whole: bool,
    ) -> Result<Self, Error> {
        let _awake = lane.core().stay_awake()?;
        let intent = Intent { access: Some(access), is_whole, end: End::Seen };
        Ok(Self { user: order(lane, block, target, intent)?, lane, block, intent, _awake })
    }

    /// The driver of its pool, if that does not know its stream. `end` then needs the stream's context.
    pub(crate) fn stranger(&self) -> Option<&'a D> {
        (self.user == Some(User::Unknown)).then(|| self.lane.core().driver())
    }

    /// Notes that the work is queued. The host waits for it if the pool cannot follow its stream.
    /// The context was `entered` before the work, so that this cannot fail for want of it.
    #[inline]
    pub(crate) fn end(
        mut self,
        target: &Target<D>,
        entered: Option<&Scope<D>>,
    ) -> Result<(), Error> {
        if self.user.take_if(|user| *user == User::Unknown).is_none() {
            return Ok(());
        }
        let (shared, scope) =
            (self.lane.pool(), entered.expect("an unknown stream's context has been entered"));
        let (stream, place) = StreamRef::locate(&shared.driver, target.stream());
        let relayed = (place != Place::Here).then(|| relay(self.lane, scope, stream));
        let Some(Ok(end)) = relayed else { return Ok(scope.synchronize_stream(stream)?) };
        shared.blocks.uses(self.block).note(self.intent, User::Known(end.stream));
        self.note_end(end);
        Ok(())
    }

    fn note_end(&self, end: Fence) {
        let (shared, access) = (self.lane.pool(), self.intent.access.unwrap_or(Access::Write));
        let uses = shared.blocks.uses(self.block);
        uses.add(access, end.stream, Some(end.tick));
        if uses.conflicts_with_owned(access) {
            shared.launches().note_end(self.block, access, end);
        }
    }
}

/// A use on a known stream ends here, so that it does even after a panic in the middle of its work.
impl<D: Driver> Drop for Use<'_, D> {
    #[inline]
    fn drop(&mut self) {
        if let Some(stream) = self.user.and_then(User::fenced_by) {
            self.note_end(self.lane.pool().streams.fence(stream));
        }
    }
}

/// A fence behind all that a stream of another context has queued. Such a stream can have no lane, so
/// the pool's relay stream waits for it, and stands in for it. `scope` is the stream's.
#[cold]
fn relay<D: Driver>(lane: Lane<D>, scope: &Scope<D>, stream: StreamRef) -> Result<Fence, Error> {
    let shared = lane.pool();
    let relay = match shared.streams.relay() {
        Some(relay) => relay,
        None => shared.locked(|pool| pool.shared.streams.open_relay(pool.scope))?,
    };
    let event = scope.create_event()?;
    let carried = scope
        .record_event(&event, stream)
        .map_err(Error::from)
        .and_then(|()| shared.streams.carry(&Scope::enter(&shared.driver)?, relay, &event));
    let mut event = Some(event);
    if scope.destroy_event(&mut event).is_err() {
        shared.with_state(|state| state.stray_events.push((scope.driver().clone(), event)))?;
    }
    let home = carried.and_then(|()| Scope::enter(&shared.driver))?;
    let end = shared.streams.fence(relay);
    shared.streams.mark(&home, relay).map(|()| end)
}

/// Records an event behind a stream's uses of a block. If the caller `is_alone` with the block, its
/// open uses on that stream end here too.
pub(crate) fn mark<D: Driver>(
    lane: Lane<D>,
    block: BlockId,
    target: &mut Target<D>,
    is_alone: bool,
) -> Result<(), Error> {
    let shared = lane.pool();
    shared.check_not_forked()?;
    let (stream, place) = StreamRef::locate(&shared.driver, target.stream());
    if block == BlockId::EMPTY || place != Place::Here || !target.is_eager(&shared.driver) {
        return Ok(());
    }
    // Only the legacy stream stands for a per-thread one with no lane, and an event there would hold up others.
    let user = shared.streams.identify(target.stream(), stream.raw(), lane.stream_id());
    let Some(stream) = user.known() else { return Ok(()) };
    track(lane, block, is_alone);
    if is_alone {
        shared.blocks.uses(block).close(Access::Write, stream, shared.streams.now());
    }
    shared.streams.mark(&Scope::enter(&shared.driver)?, stream)
}

/// Ends the open uses of a block, on all streams, that conflict with `access`. The caller's borrow
/// allows it that access to the whole block, so they are all queued.
pub(crate) fn close_conflicts<D: Driver>(shared: &Shared<D>, block: BlockId, access: Access) {
    let (uses, now) = (shared.blocks.uses(block), shared.streams.now());
    shared.streams.members(uses.streams()).for_each(|stream| uses.close(access, stream, now));
}

/// Whether the uses of a block that conflict with `access` have finished. It waits for nothing, and
/// says no if another thread is in its way.
pub(crate) fn is_ready<D: Driver>(
    lane: Lane<D>,
    block: BlockId,
    access: Access,
    is_whole: bool,
) -> Result<bool, Error> {
    let (shared, uses) = (lane.pool(), lane.pool().blocks.uses(block));
    shared.check_not_forked()?;
    if block == BlockId::EMPTY {
        return Ok(true);
    }
    track(lane, block, is_whole);
    // A stream that is never idle reaches only a tick that stays the same from call to call.
    if is_whole {
        close_conflicts(shared, block, access);
    }
    let arrivals = shared.streams.arrivals();
    let mut is_ready = !arrivals.is_pending()
        || arrivals.has_arrived(&Scope::enter(&shared.driver)?, &addresses_of(shared, block))?;
    for stream in shared.streams.members(uses.conflicts(Some(access), User::Unknown)) {
        is_ready &= has_finished(shared, stream, uses.end_of(stream, access))?;
    }
    if is_ready && uses.conflicts_with_owned(access) {
        let Some(mut launches) = shared.try_launches() else { return Ok(false) };
        return launches
            .may_be_running(&Scope::enter(&shared.driver)?, block, access)
            .map(|it| !it);
    }
    Ok(is_ready)
}

/// Whether a stream has finished its work from before `end`. It waits for nothing.
pub(crate) fn has_finished<D: Driver>(
    shared: &Shared<D>,
    stream: StreamId,
    end: Tick,
) -> Result<bool, Error> {
    let fence = shared.streams.fence_at(stream, end);
    if !shared.streams.has_passed(fence) {
        shared.streams.try_poll(&Scope::enter(&shared.driver)?, Awaited::from(fence))?;
    }
    Ok(shared.streams.has_passed(fence))
}
