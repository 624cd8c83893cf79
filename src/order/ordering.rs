//! Ordering a stream's use of a block after the block's earlier uses.

use super::contents::await_block;
use crate::block::{Access, BlockId, End, Flags, Intent};
use crate::capture;
use crate::driver::{Capture, Driver, Place, Scope, StreamRef};
use crate::error::Error;
use crate::pool::Lane;
use crate::stream::{StreamSet, User, Waiter};

/// The stream of one operation, such as a launch or a copy. However many buffers the operation
/// takes, the stream is checked for capture once, and waits for another stream of a pool once.
pub(crate) struct Target<'a, D: Driver> {
    stream: &'a D::Stream,
    /// The answers to the quick check and to the full one, once they have been asked for.
    is_eager: Option<bool>,
    capture: Option<Capture>,
    /// The address of the pool that it last waited in, and the streams that it waited for.
    waited: (usize, StreamSet),
}

impl<'a, D: Driver> Target<'a, D> {
    #[inline]
    pub(crate) fn new(stream: &'a D::Stream) -> Self {
        Self { stream, is_eager: None, capture: None, waited: (0, StreamSet::EMPTY) }
    }

    pub(crate) fn stream(&self) -> &'a D::Stream {
        self.stream
    }

    #[inline]
    pub(super) fn is_eager(&mut self, driver: &D) -> bool {
        *self.is_eager.get_or_insert_with(|| driver.is_eager(self.stream))
    }

    /// Makes calls in the stream's own context, in a mode that spares other streams' captures.
    pub(crate) fn call<R>(
        &self,
        driver: &D,
        calls: impl FnOnce(&Scope<D>, StreamRef) -> Result<R, Error>,
    ) -> Result<R, Error> {
        let (stream, place) = StreamRef::locate(driver, self.stream);
        let other_context = (place != Place::Here).then(|| driver.for_stream(self.stream));
        calls(&Scope::enter(other_context.as_ref().unwrap_or(driver))?, stream)
    }

    /// Whether work queued on the stream now runs, or goes into a graph.
    #[inline]
    pub(crate) fn capture(&mut self, driver: &D) -> Result<Capture, Error> {
        match (self.is_eager(driver), self.capture) {
            (false, Some(capture)) => Ok(capture),
            (true, _) => Ok(Capture::None),
            (false, None) => Ok(*self
                .capture
                .insert(self.call(driver, |scope, stream| Ok(scope.capture(stream)?))?)),
        }
    }
}

/// As [`order`], for one address. Returns whether the caller must synchronise the stream once its
/// work is queued.
#[inline(always)]
pub(crate) fn order_once<D: Driver>(
    lane: Lane<D>,
    block: BlockId,
    stream: &D::Stream,
    intent: Intent,
) -> Result<bool, Error> {
    let record = lane.core().records().get(block);
    if intent.may_go_unrecorded()
        && lane.is_home(stream)
        && !record.is_tracked()
        && lane.driver().is_eager(stream)
    {
        record.note_eager_use();
        return Ok(false);
    }
    order_slowly(lane, block, stream, intent)
}

#[inline(never)]
fn order_slowly<D: Driver>(
    lane: Lane<D>,
    block: BlockId,
    stream: &D::Stream,
    intent: Intent,
) -> Result<bool, Error> {
    order_tracked(lane, block, &mut Target::new(stream), intent).map(|it| it == Some(User::Unknown))
}

/// Orders a stream after a block's conflicting uses, and records the use. Returns what the stream is
/// known as, unless the use needs no record or is in a capture.
#[inline]
pub(super) fn order<D: Driver>(
    lane: Lane<D>,
    block: BlockId,
    target: &mut Target<D>,
    intent: Intent,
) -> Result<Option<User>, Error> {
    let record = lane.core().records().get(block);
    if intent.may_go_unrecorded()
        && lane.is_home(target.stream)
        && !record.is_tracked()
        && target.is_eager(lane.driver())
    {
        record.note_eager_use();
        return Ok(None);
    }
    order_tracked(lane, block, target, intent)
}

#[inline(never)]
fn order_tracked<D: Driver>(
    lane: Lane<D>,
    block: BlockId,
    target: &mut Target<D>,
    intent: Intent,
) -> Result<Option<User>, Error> {
    if block == BlockId::EMPTY {
        return Ok(None);
    }
    lane.check_awake()?;
    let (shared, home) = (lane.core().pool(), lane.stream_id());
    let (stream, place) = StreamRef::locate(&shared.driver, target.stream);
    shared.check_reach(place)?;
    await_block(shared, block, target.stream)?;
    let other_context = (place != Place::Here).then(|| shared.driver.for_stream(target.stream));
    let user = if other_context.is_some() {
        User::Unknown
    } else {
        shared.streams.identify(target.stream, stream.raw(), home)
    };
    let (waiter, is_at_home) =
        (Waiter { stream, user, other_context: other_context.as_ref() }, user == User::Known(home));
    let (record, uses) = (lane.core().records().get(block), shared.blocks.uses(block));
    if !record.is_tracked()
        && is_at_home
        && intent.may_go_unrecorded()
        && shared.config.reuses_in_stream_order()
        && target.is_eager(&shared.driver)
    {
        record.note_eager_use();
        return Ok(None);
    }
    track(lane, block, intent.is_whole);
    if !is_at_home {
        uses.insert(Flags::OTHER_STREAM);
    }
    match target.capture(&shared.driver)? {
        Capture::None => check_eager_use(lane, block, &waiter, intent)?,
        Capture::Active(id) => {
            return shared
                .locked(|pool| capture::note_use(pool, block, &waiter, id, intent))
                .map(|()| None);
        }
        Capture::Blocked => return Err(Error::Capturing),
    }
    let (pool, conflicts) = (shared.pointer().addr().get(), uses.conflicts(intent.access, user));
    let waited = if target.waited.0 == pool { target.waited.1 } else { StreamSet::EMPTY };
    let end_of = |stream| uses.end_of(stream, intent.access.unwrap_or(Access::Read));
    let whole =
        shared.streams.put_behind(&shared.driver, &waiter, conflicts.without(waited), end_of)?;
    target.waited = (pool, waited | whole);
    if let Some(access) = intent.access.filter(|&access| uses.conflicts_with_owned(access)) {
        let mut launches = shared.launches();
        launches.put_behind(&shared.driver, &waiter, block, access)?;
        if intent.end != End::Seen {
            launches.note_use(block, access, user);
        }
    }
    record.note_eager_use();
    uses.note(intent, user);
    // A write of the whole block by its lane's stream has come after all other uses, so they can be forgotten.
    let is_whole_write = intent.is_whole && intent.access == Some(Access::Write);
    if is_at_home
        && is_whole_write
        && uses.has_only_streams()
        && shared.config.reuses_in_stream_order()
    {
        shared.blocks.untrack(block);
        return Ok(None);
    }
    Ok(Some(user))
}

/// Keeps a block's uses from now on. Unless the borrow `is_whole`, no later one may be able to end the
/// writes so far, so they end here.
#[inline]
pub(crate) fn track<D: Driver>(lane: Lane<D>, block: BlockId, is_whole: bool) {
    let (shared, record) = (lane.core().pool(), lane.core().records().get(block));
    if !record.is_tracked() {
        // Its lane's stream may have work queued on these bytes, from this buffer or the last.
        if shared.config.reuses_in_stream_order() {
            shared
                .blocks
                .uses(block)
                .begin_on(lane.stream_id(), (!is_whole).then(|| shared.streams.now()));
        }
        record.set_tracked(true);
    }
}

/// Refuses a use outside a capture that the pool could not make safe.
fn check_eager_use<D: Driver>(
    lane: Lane<D>,
    block: BlockId,
    waiter: &Waiter<D>,
    intent: Intent,
) -> Result<(), Error> {
    if waiter.user == User::Unknown && intent.end == End::Unseen {
        return Err(waiter.other_context.map_or(Error::UnknownStream, |_| {
            Error::Invalid(
                "the pool cannot follow a raw address on a stream of another context or device: use `Launch` or a copy, whose end it sees",
            )
        }));
    }
    let uses = lane.pool().blocks.uses(block);
    if intent.access == Some(Access::Write) && uses.has(Flags::ON_SCRATCH) {
        if lane.pool().locked(|pool| capture::is_scratch_in_use(pool, lane.id(), block))? {
            return Err(Error::Invalid(
                "this buffer was allocated during a capture, on memory that the graph uses as scratch, so a replay would overwrite it: allocate a graph's inputs before the capture, or capture with `Lane::capture`",
            ));
        }
        uses.remove(Flags::ON_SCRATCH);
    }
    Ok(())
}
