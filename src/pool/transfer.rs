//! Memory changing hands: from a lane or the quarantine to the unowned list, and from there to a heap.
//!
//! This is where reuse across streams is made safe. Each piece is checked again, whatever the map says.

use std::ops::Range;

use arrayvec::ArrayVec;

use super::free_map::Recipient;
use super::lane_table::LaneTable;
use super::lanes::{edit, fence_behind};
use super::{Core, Locked, Role, State, views};
use crate::arena::Shortage;
use crate::backing::{Memory, Rest, Run};
use crate::block::{BlockId, Flags};
use crate::driver::Driver;
use crate::error::Error;
use crate::lane::{Class, LaneId};
use crate::policy::{Piece, Source};
use crate::stream::{Fence, FenceContext, Progress, Tick};

pub(super) fn overlap(one: &Range<u64>, other: &Range<u64>) -> Range<u64> {
    one.start.max(other.start)..one.end.min(other.end)
}

/// Takes memory for one recipient, and remembers where it came from.
pub(super) struct Transfer<'a> {
    recipient: Recipient<'a>,
    may_wait: bool,
    /// Fences that the recipient's stream has been put behind, which cover all earlier ones of their streams.
    waited: ArrayVec<Fence, 8>,
    /// Whether memory has come from another open lane.
    has_stolen: bool,
}

impl<'a> Transfer<'a> {
    pub(super) fn new(recipient: Recipient<'a>, may_wait: bool) -> Self {
        Self { recipient, may_wait, waited: ArrayVec::new(), has_stolen: false }
    }

    pub(super) fn recipient(&self) -> Recipient<'a> {
        self.recipient
    }

    pub(super) fn has_stolen(&self) -> bool {
        self.has_stolen
    }

    /// Puts the recipient's stream behind a fence, if need be and if it may wait. Says whether it is now behind.
    fn pass<D: Driver>(
        &mut self,
        (scope, streams): FenceContext<D>,
        fence: Fence,
    ) -> Result<bool, Error> {
        let covers = |waited: &Fence| waited.stream == fence.stream && waited.tick >= fence.tick;
        if Some(fence.stream) == self.recipient.stream || self.waited.iter().any(covers) {
            return Ok(true);
        }
        let waiter = self.recipient.queue.filter(|_| self.may_wait);
        let wait = |event: &_, tick: Tick| {
            let Some(stream) = waiter else { return Ok(()) };
            scope.wait_event(stream, event)?;
            self.waited.retain(|waited| waited.stream != fence.stream);
            _ = self.waited.try_push(Fence { tick: tick.max(fence.tick), ..fence });
            Ok(())
        };
        Ok(match streams.follow_to(scope, fence, wait)? {
            Progress::Finished => true,
            Progress::Queued => waiter.is_some(),
            Progress::Unfenceable => false,
        })
    }

    /// Makes the free memory in `range` unowned, and safe for the recipient's stream. With
    /// `keeps_own`, what its heap has stays there. Says whether all of it could be had.
    pub(super) fn secure<D: Driver>(
        &mut self,
        pool: &mut Locked<D>,
        range: &Range<u64>,
        keeps_own: bool,
    ) -> Result<bool, Error> {
        if !pool.state.map.covers(range) {
            return Ok(false);
        }
        for position in pool.state.map.positions(range) {
            let Piece { range: whole, source } = pool.state.map.pieces()[position].clone();
            let part = overlap(range, &whole);
            pool.state.memory.check_runs()?;
            let is_taken = match (source, self.recipient.lane.zip(self.recipient.class)) {
                _ if part.is_empty() => true,
                (Source::Own(block), Some(heap)) if !keeps_own => {
                    // A graph's scratch memory is never unowned, since a failure would leave it so.
                    !matches!(pool.state.lanes.role(heap.0), Some(Role::Scratch(_)))
                        && self.steal_free(pool, heap, block, part)?
                }
                (Source::Unowned { .. } | Source::Own(_), _) => true,
                (Source::Heap { lane, class, block, .. }, _) => {
                    self.steal_free(pool, (lane, class), block, part)?
                }
                // It is taken whole, so this piece may have come with an earlier one.
                (Source::Quarantine { lane, block, tick }, _) => {
                    pool.state.memory.unowned().covers(&part, |_| true)
                        || self.steal_quarantined(pool, lane, block, tick)?
                }
            };
            if !is_taken {
                return Ok(false);
            }
        }
        for run in pool.state.memory.unowned().within(range) {
            if !self.pass(pool.fence_context(), run.fence)? {
                return Ok(false);
            }
        }
        Ok(true)
    }

    fn steal_free<D: Driver>(
        &mut self,
        pool: &mut Locked<D>,
        (lane, class): (LaneId, Class),
        block: BlockId,
        part: Range<u64>,
    ) -> Result<bool, Error> {
        let (shared, State { lanes, memory, .. }) = (pool.shared, &mut *pool.state);
        match edit(shared.core(lane), lanes, |heaps| {
            heaps.heap_mut(class).remove_free(block, part.clone())
        }) {
            Err(Shortage::Bytes) => return Ok(false),
            Err(Shortage::Nodes) => return Err(shared.blocks.exhausted()),
            // The fence is made only now, so that it is later than the last use of the bytes.
            Ok(()) => {
                memory.add_unowned(part, fence_behind(shared, lanes.stream(lane)), Some(lane.0))
            }
        }
        self.note_steal(lanes, lane);
        Ok(true)
    }

    /// Has the recipient's stream wait for a block's users, and makes all of the block unowned.
    fn steal_quarantined<D: Driver>(
        &mut self,
        pool: &mut Locked<D>,
        lane: LaneId,
        block: BlockId,
        tick: Tick,
    ) -> Result<bool, Error> {
        let (shared, context, core) = (pool.shared, pool.fence_context(), pool.shared.core(lane));
        let (State { lanes, memory, .. }, uses) = (&mut *pool.state, shared.blocks.uses(block));
        let heaps = core.heaps();
        let Some(own) =
            self.recipient.stream.filter(|_| uses.queued().is_some_and(|it| it.1 == tick))
        else {
            return Ok(false);
        };
        let (users, parts) =
            (uses.streams() | lanes.stream(lane), core.records().parts(block).count());
        drop(heaps);
        if !memory.unowned().has_room_for(parts) {
            return Err(shared.blocks.exhausted());
        }
        for stream in shared.streams.members(users) {
            if !self.pass(context, Fence { stream, tick })? {
                return Ok(false);
            }
        }
        let fence = shared.streams.fence(own);
        // The lane may have freed it meanwhile. If it has the same tick, it has the same users.
        let taken = edit(core, lanes, |heaps| {
            let block = heaps.quarantine_mut().remove(core.records(), block, tick)?;
            let is_view = uses.has(Flags::VIEW);
            core.count_released(&block);
            shared.blocks.untrack(block.id());
            while let Some(range) = heaps.remove_part(core.records(), block.id()) {
                memory.add_unowned(range, fence, Some(lane.0));
            }
            if is_view {
                return Some(Some(block));
            }
            memory.add_unowned(heaps.remove(core.records(), block), fence, Some(lane.0));
            Some(None)
        });
        let Some(view) = taken else { return Ok(false) };
        if let Some(block) = view {
            views::end(shared, lanes, memory, lane, block, Rest::Idle(fence));
        }
        self.note_steal(lanes, lane);
        Ok(true)
    }

    fn note_steal(&mut self, lanes: &LaneTable, victim: LaneId) {
        self.has_stolen |=
            lanes.role(victim) == Some(Role::Open) && Some(victim) != self.recipient.lane;
    }
}

/// Gives a heap the unowned memory in `range`, which is safe for its stream. Returns the free block
/// that holds the last of it.
pub(super) fn grant<D: Driver>(
    core: &Core<D>,
    lanes: &mut LaneTable,
    memory: &mut Memory,
    range: &Range<u64>,
    class: Class,
) -> Result<Option<BlockId>, Error> {
    let mut block = None;
    while let Some(run) = memory.unowned().within(range).first() {
        // Runs that touch go in one piece, which takes fewer records.
        let touch = |one: &Run, next: &Run| one.end == next.start && memory.pages().joins(one.end);
        let runs = memory.unowned().within(range).chunk_by(touch).next().unwrap_or_default();
        let part = overlap(range, &(run.start..runs[runs.len() - 1].end));
        if part.start > run.start && part.end < run.end {
            memory.check_runs()?;
        }
        let joins = memory.pages().joins_of(&part);
        let added = edit(core, lanes, |heaps| heaps.heap_mut(class).add(part.clone(), joins));
        block = Some(added.map_err(|_| core.pool().blocks.exhausted())?);
        memory.remove_unowned(&part);
    }
    Ok(block)
}
