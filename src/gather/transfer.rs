//! Memory changing hands: from a lane or its quarantine to the unowned list, behind any waits that it needs.
//!
//! This is where reuse across streams is made safe. Each piece is checked again, whatever the map says.

use std::ops::Range;

use arrayvec::ArrayVec;

use super::Recipient;
use crate::arena::Shortage;
use crate::backing::{Rest, overlap};
use crate::block::BlockId;
use crate::driver::Driver;
use crate::error::{Error, Failure, Table};
use crate::lane::{Class, LaneId};
use crate::policy::{FreeMap, Piece, Source};
use crate::pool::{Holdings, Role};
use crate::stream::{Fence, Progress, Tick};

/// Takes memory for one recipient, and remembers where it came from.
pub(crate) struct Transfer<'t, 'a, D: Driver> {
    pub(crate) holdings: &'t mut Holdings<'a, D>,
    pub(crate) map: &'t mut FreeMap,
    pub(super) recipient: Recipient<'a>,
    may_wait: bool,
    /// Fences that the recipient's stream has been put behind, which cover all earlier ones of their streams.
    waited: ArrayVec<Fence, 8>,
    /// Whether memory has come from another open lane.
    has_stolen: bool,
}

impl<'t, 'a, D: Driver> Transfer<'t, 'a, D> {
    /// If it `may_wait`, it takes busy memory too, and makes the recipient's stream wait for it.
    pub(crate) fn new(
        holdings: &'t mut Holdings<'a, D>,
        map: &'t mut FreeMap,
        recipient: Recipient<'a>,
        may_wait: bool,
    ) -> Self {
        Self { holdings, map, recipient, may_wait, waited: ArrayVec::new(), has_stolen: false }
    }

    pub(crate) fn has_stolen(&self) -> bool {
        self.has_stolen
    }

    /// Puts the recipient's stream behind a fence, if need be and if it may wait. Says whether it is now behind.
    fn pass(&mut self, fence: Fence) -> Result<bool, Error> {
        let (scope, streams) = self.holdings.fence_context();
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
    pub(crate) fn secure(&mut self, range: &Range<u64>, keeps_own: bool) -> Result<bool, Failure> {
        if !self.map.covers(range) {
            return Ok(false);
        }
        for position in self.map.positions(range) {
            let Piece { range: whole, source } = self.map.pieces()[position].clone();
            let part = overlap(range, &whole);
            self.holdings.memory.check_runs()?;
            let is_taken = match (source, self.recipient.heap()) {
                _ if part.is_empty() => true,
                (Source::Own(block), Some(heap)) if !keeps_own => {
                    // A graph's scratch memory is never unowned, since a failure would leave it so.
                    !matches!(self.holdings.lanes.role(heap.0), Some(Role::Scratch(_)))
                        && self.steal_free(heap, block, part)?
                }
                (Source::Unowned { .. } | Source::Own(_), _) => true,
                (Source::Heap { lane, class, block, .. }, _) => {
                    self.steal_free((lane, class), block, part)?
                }
                // It is taken whole, so this piece may have come with an earlier one.
                (Source::Quarantine { lane, block, tick }, _) => {
                    self.holdings.memory.unowned().covers(&part, |_| true)
                        || self.steal_quarantined(lane, block, tick)?
                }
            };
            if !is_taken {
                return Ok(false);
            }
        }
        for position in 0..self.holdings.memory.unowned().within(range).len() {
            if !self.pass(self.holdings.memory.unowned().within(range)[position].fence)? {
                return Ok(false);
            }
        }
        Ok(true)
    }

    fn steal_free(
        &mut self,
        (lane, class): (LaneId, Class),
        block: BlockId,
        part: Range<u64>,
    ) -> Result<bool, Failure> {
        let holdings = &mut *self.holdings;
        match holdings.edit(lane, |heaps| heaps.heap_mut(class).remove_free(block, part.clone())) {
            Err(Shortage::Bytes) => return Ok(false),
            Err(Shortage::Nodes) => return Err(Failure::Full(Table::Blocks)),
            // The fence is made only now, so that it is later than the last use of the bytes.
            Ok(()) => {
                let fence = holdings.fence_behind(lane);
                holdings.memory.add_unowned(part, fence, Some(lane.0))
            }
        }
        self.note_steal(lane);
        Ok(true)
    }

    /// Has the recipient's stream wait for a block's users, and makes all of the block unowned.
    fn steal_quarantined(
        &mut self,
        lane: LaneId,
        block: BlockId,
        tick: Tick,
    ) -> Result<bool, Failure> {
        let shared = self.holdings.shared;
        let (core, uses) = (shared.core(lane), shared.blocks.uses(block));
        let heaps = core.heaps();
        let Some(own) =
            self.recipient.stream.filter(|_| uses.queued().is_some_and(|it| it.1 == tick))
        else {
            return Ok(false);
        };
        let (users, parts) = (
            uses.streams() | self.holdings.lanes.stream(lane),
            core.records().parts(block).count(),
        );
        drop(heaps);
        if !self.holdings.memory.unowned().has_room_for(parts) {
            return Err(Failure::Full(Table::Blocks));
        }
        for stream in shared.streams.members(users) {
            if !self.pass(Fence { stream, tick })? {
                return Ok(false);
            }
        }
        let (fence, Holdings { memory, lanes, .. }) =
            (shared.streams.fence(own), &mut *self.holdings);
        // The lane may have freed it meanwhile. If it has the same tick, it has the same users.
        let taken = lanes.edit(core, |heaps| {
            let block = heaps.quarantine_mut().remove(core.records(), block, tick)?;
            core.count_released(&block);
            let take = |range| memory.add_unowned(range, fence, Some(lane.0));
            Some(heaps.remove(core.records(), block, take))
        });
        let Some(view) = taken else { return Ok(false) };
        if let Some(block) = view {
            self.holdings.end_view(lane, block, Rest::Idle(fence));
        }
        self.note_steal(lane);
        Ok(true)
    }

    fn note_steal(&mut self, victim: LaneId) {
        self.has_stolen |= self.holdings.lanes.role(victim) == Some(Role::Open)
            && Some(victim) != self.recipient.lane;
    }
}
