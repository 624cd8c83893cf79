//! Ordering the uses of parts of a slab's block: a stream that borrows some, and the end of a chunk.
//! The slab itself keeps track of that work.

use super::contents::await_block;
use super::ends::Use;
use super::ordering::{Target, track};
use crate::block::{Access, BlockId, Flags};
use crate::driver::{Driver, Scope, StreamRef};
use crate::error::Error;
use crate::pool::Lane;
use crate::stream::{Fence, Progress, StreamId, StreamSet, Tick, User, Waiter};

/// Enters the driver's context, unless a wait on `stream` would join or spoil a capture. Unlike `is_eager`,
/// this also refuses the legacy stream while a blocking stream is capturing.
fn enter_to_wait<'a, D: Driver>(driver: &'a D, stream: StreamRef) -> Result<Scope<'a, D>, Error> {
    let scope = Scope::enter(driver)?;
    if scope.is_capturing(stream)? { Err(Error::Capturing) } else { Ok(scope) }
}

/// Puts a stream behind all uses of the block so far, without ordering later ones after it.
pub(crate) fn lend_to_stream<D: Driver>(
    lane: Lane<D>,
    block: BlockId,
    object: &D::Stream,
) -> Result<StreamId, Error> {
    let (shared, home) = (lane.core().pool(), lane.stream_id());
    shared.check_not_forked()?;
    lane.check_awake()?;
    let stream = StreamRef::local(&shared.driver, object)?;
    let waiter = Waiter::local(stream, shared.streams.identify(object, stream.raw(), home));
    let (borrower, uses) =
        (waiter.user.fenced_by().ok_or(Error::UnknownStream)?, shared.blocks.uses(block));
    enter_to_wait(&shared.driver, stream)?;
    await_block(shared, block, object)?;
    track(lane, block, false);
    let earlier = uses.conflicts(Some(Access::Write), waiter.user);
    let end_of = |stream| uses.end_of(stream, Access::Write);
    shared.streams.put_behind(&shared.driver, &waiter, earlier, end_of)?;
    if uses.conflicts_with_owned(Access::Write) {
        shared.launches().put_behind(&shared.driver, &waiter, block, Access::Write)?;
    }
    Ok(borrower)
}

/// Puts the lane's stream, and so every later use of the block, behind a borrower's work up to `end`.
pub(crate) fn recall<D: Driver>(
    lane: Lane<D>,
    block: BlockId,
    borrower: StreamId,
    end: Tick,
) -> Result<(), Error> {
    let (shared, home) = (lane.core().pool(), &**lane.stream());
    shared.check_not_forked()?;
    if shared.streams.has_passed(shared.streams.fence_at(borrower, end)) {
        return Ok(());
    }
    let stream = StreamRef::locate(&shared.driver, home).0;
    let scope = enter_to_wait(&shared.driver, stream)?;
    let waiter = Waiter::local(stream, User::Unknown);
    shared.streams.put_behind(&shared.driver, &waiter, borrower.into(), |_| end)?;
    let target = &mut Target::new(home);
    Use::begin(lane, block, target, Access::Write, false)?.end(target, Some(&scope))
}

/// Has later uses of a block, and its reuse, wait for what these streams have queued so far.
pub(crate) fn add_borrowers<D: Driver>(lane: Lane<D>, block: BlockId, borrowers: StreamSet) {
    let (shared, uses) = (lane.core().pool(), lane.core().pool().blocks.uses(block));
    track(lane, block, false);
    let now = shared.streams.now();
    shared.streams.members(borrowers).for_each(|it| uses.add(Access::Write, it, Some(now)));
    uses.insert(Flags::OTHER_STREAM);
    shared.blocks.record(block).note_eager_use();
}

/// A fence behind all uses of a block so far, by streams and by graphs. None of those is held up: the pool's relay
/// stream waits for them. There is no fence while one of the streams can have no event, as during a capture.
pub(crate) fn fence_all_uses<D: Driver>(
    lane: Lane<D>,
    block: BlockId,
) -> Result<Option<Fence>, Error> {
    let (shared, streams) = (lane.core().pool(), &lane.core().pool().streams);
    // Only a host pool's slab has no relay stream.
    let Some(relay) = streams.relay() else { return Ok(Some(Fence::PASSED)) };
    let (scope, uses) = (&Scope::enter(&shared.driver)?, shared.blocks.uses(block));
    let carry = |event: &_| streams.carry(scope, relay, event);
    let users = uses.conflicts(Some(Access::Write), User::Unknown) | lane.stream_id();
    for stream in streams.members(users).filter(|&stream| stream != relay) {
        if streams.follow(scope, streams.fence(stream), carry)? == Progress::Unfenceable {
            return Ok(None);
        }
    }
    if uses.conflicts_with_owned(Access::Write) {
        shared.launches().follow(scope, block, carry)?;
    }
    Ok(Some(streams.fence(relay)))
}
