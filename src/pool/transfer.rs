//! Memory changing hands: from a lane or the quarantine to the unowned list, and from there to a heap.
//!
//! This is where reuse across streams is made safe. Each piece is checked again, whatever the map says.

use std::ops::Range;

use super::free_map::Recipient;
use super::lane_table::LaneTable;
use super::lanes::{edit, fence_behind};
use super::reclaim::{fences_of, leave_quarantine};
use super::{Core, Locked, Role, State};
use crate::arena::{Joins, Shortage};
use crate::backing::Memory;
use crate::block::BlockId;
use crate::driver::Driver;
use crate::error::Error;
use crate::lane::{Class, LaneId};
use crate::policy::{Piece, Source};
use crate::stream::{Fence, FenceContext, Progress};

fn overlap(one: &Range<u64>, other: &Range<u64>) -> Range<u64> {
    one.start.max(other.start)..one.end.min(other.end)
}

/// Takes memory for one recipient, and remembers where it came from.
pub(super) struct Transfer<'a> {
    recipient: Recipient<'a>,
    may_wait: bool,
    /// Whether memory has come from a heap of an open lane, and whether from another lane's.
    has_stolen: bool,
    has_stolen_elsewhere: bool,
}

impl<'a> Transfer<'a> {
    pub(super) fn new(recipient: Recipient<'a>, may_wait: bool) -> Self {
        Self { recipient, may_wait, has_stolen: false, has_stolen_elsewhere: false }
    }

    pub(super) fn recipient(&self) -> Recipient<'a> {
        self.recipient
    }

    pub(super) fn has_stolen(&self) -> bool {
        self.has_stolen
    }

    pub(super) fn has_stolen_elsewhere(&self) -> bool {
        self.has_stolen_elsewhere
    }

    /// Puts the recipient's stream behind a fence, if need be and if it may wait. Says whether it is now behind.
    pub(super) fn pass<D: Driver>(
        &self,
        (scope, streams): FenceContext<D>,
        fence: Fence,
    ) -> Result<bool, Error> {
        let waiter = self.recipient.queue.filter(|_| self.may_wait);
        let wait = |event: &_| waiter.map_or(Ok(()), |stream| Ok(scope.wait_event(stream, event)?));
        Ok(Some(fence.stream) == self.recipient.stream
            || match streams.follow(scope, fence, wait)? {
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
                    self.steal_free(pool, heap, block, part)?
                }
                (Source::Unowned | Source::Own(_), _) => true,
                (Source::Heap { lane, class, block, .. }, _) => {
                    self.steal_free(pool, (lane, class), block, part)?
                }
                (Source::Quarantine(block), _) => self.steal_quarantined(pool, block)?,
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
            Ok(()) => memory.add_unowned(part, fence_behind(shared, lanes.stream(lane))),
        }
        self.note_steal(lanes, lane);
        Ok(true)
    }

    /// Has the recipient's stream wait for a block's users, and makes all of the block unowned.
    fn steal_quarantined<D: Driver>(
        &mut self,
        pool: &mut Locked<D>,
        block: BlockId,
    ) -> Result<bool, Error> {
        let (shared, context) = (pool.shared, pool.fence_context());
        let State { lanes, memory, quarantine, .. } = &mut *pool.state;
        let Some((position, stream)) =
            quarantine.find(&shared.blocks, block).zip(self.recipient.stream)
        else {
            return Ok(false);
        };
        let entry = quarantine.at(position);
        for fence in fences_of(shared, entry) {
            if !self.pass(context, fence)? {
                return Ok(false);
            }
        }
        let (core, block) =
            (shared.core(entry.lane), leave_quarantine(shared, quarantine, position));
        let range = edit(core, lanes, |heaps| heaps.remove(core.records(), block));
        memory.add_unowned(range, shared.streams.fence(stream));
        self.note_steal(lanes, entry.lane);
        Ok(true)
    }

    fn note_steal(&mut self, lanes: &mut LaneTable, victim: LaneId) {
        if self.recipient.class.is_some() && lanes.role(victim) == Some(Role::Open) {
            lanes.history(victim).note_loss();
            self.has_stolen = true;
            self.has_stolen_elsewhere |= Some(victim) != self.recipient.lane;
        }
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
        let part = overlap(range, &(run.start..run.end));
        if part.start > run.start && part.end < run.end {
            memory.check_runs()?;
        }
        let joins = Joins {
            before: memory.pages().joins(part.start),
            after: memory.pages().joins(part.end),
        };
        let added = edit(core, lanes, |heaps| heaps.heap_mut(class).add(part.clone(), joins));
        block = Some(added.map_err(|_| core.pool().blocks.exhausted())?);
        memory.remove_unowned(&part);
    }
    Ok(block)
}
