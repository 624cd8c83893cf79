//! A pool's memory and its lanes, and the moves of memory between a lane and the unowned list.

use std::ops::Range;
use std::sync::Arc;

use super::{Core, LaneTable, Locked, Role, Shared, State};
use crate::backing::{Memory, Rest, Run, bytes_in, outside, overlap};
use crate::block::{BlockId, OwnedBlock, SLICE};
use crate::driver::{Driver, Scope};
use crate::error::{Error, Failure, Table};
use crate::graph::Graphs;
use crate::lane::{Class, Heaps, LaneId};
use crate::policy::FreeMap;
use crate::stream::{Fence, FenceContext, StreamId};
use crate::sync::Counted;

/// Clearing a vacated lane's peaks means reading all lanes' counters, so a pool with more lanes than
/// this leaves them. Its own peaks, which add up its lanes', are upper bounds in any case.
const MOST_LANES_FOR_EXACT_PEAKS: usize = 64;

/// The part of a locked pool that says who has which memory.
pub(crate) struct Holdings<'a, D: Driver> {
    pub(crate) shared: &'a Counted<Shared<D>>,
    pub(crate) scope: &'a Scope<'a, D>,
    pub(crate) memory: &'a mut Memory,
    pub(crate) lanes: &'a mut LaneTable,
}

impl<'a, D: Driver> Holdings<'a, D> {
    /// Borrows the holdings of a pool, together with its graphs.
    pub(crate) fn with_graphs(pool: &'a mut Locked<D>) -> (Self, &'a mut Graphs) {
        let State { memory, lanes, graphs, .. } = &mut *pool.state;
        (Self { shared: pool.shared, scope: pool.scope, memory, lanes }, graphs)
    }

    /// The same, together with its map of free memory.
    pub(crate) fn with_map(pool: &'a mut Locked<D>) -> (Self, &'a mut FreeMap) {
        let State { memory, lanes, map, .. } = &mut *pool.state;
        (Self { shared: pool.shared, scope: pool.scope, memory, lanes }, map)
    }

    /// What it takes to ask about fences.
    pub(crate) fn fence_context(&self) -> FenceContext<'a, D> {
        (self.scope, &self.shared.streams)
    }

    /// Changes a lane's heaps under its claim.
    pub(crate) fn edit<R>(&mut self, lane: LaneId, change: impl FnOnce(&mut Heaps) -> R) -> R {
        self.lanes.edit(self.shared.core(lane), change)
    }

    /// Frees a block that nothing but its lane's stream may still be using.
    pub(crate) fn merge(&mut self, lane: LaneId, block: OwnedBlock) {
        let records = self.shared.core(lane).records();
        self.edit(lane, |heaps| heaps.merge(records, block));
    }

    /// The fence behind all that a lane has freed so far.
    pub(crate) fn fence_behind(&self, lane: LaneId) -> Fence {
        self.shared.fence_behind(self.lanes.stream(lane))
    }

    /// Makes a heap's free blocks of at least `least_bytes` unowned, the largest first, and at most a
    /// slice of them. `most_bytes` says how much of a hole of some size may go, which is its upper part.
    /// Returns their fence, if any went.
    pub(crate) fn disown(
        &mut self,
        (lane, class): (LaneId, Class),
        least_bytes: u64,
        mut most_bytes: impl FnMut(u64, &Memory) -> u64,
    ) -> Option<Fence> {
        let (Self { shared, memory, lanes, .. }, mut fence) = (self, None);
        let stream = lanes.stream(lane);
        lanes.edit(shared.core(lane), |heaps| {
            let heap = heaps.heap_mut(class);
            for _ in 0..SLICE {
                let Some((block, range)) = heap.largest_hole(least_bytes) else { break };
                let range = range.end - most_bytes(range.end - range.start, memory)..range.end;
                if range.end - range.start < least_bytes
                    || !memory.unowned().has_room()
                    || heap.remove_free(block, range.clone()).is_err()
                {
                    break;
                }
                // The fence is made under the claim, so that it is later than the last use of the bytes.
                let fence = *fence.get_or_insert_with(|| shared.fence_behind(stream));
                memory.add_unowned(range, fence, Some(lane.0));
            }
        });
        fence
    }

    /// Makes a lane's free blocks unowned. If that list is crowded, the holes between its blocks stay.
    pub(crate) fn strip(&mut self, lane: LaneId) {
        let is_empty = self.lanes.used_bytes(lane) == 0;
        let most_bytes = |bytes, memory: &Memory| {
            if is_empty || !memory.unowned().is_crowded() { bytes } else { 0 }
        };
        for class in Class::BOTH {
            while self.lanes.heap_bytes(lane) > self.lanes.used_bytes(lane)
                && self.disown((lane, class), 1, most_bytes).is_some()
            {}
        }
    }

    /// The smallest hole that a lane gives up with its surplus. A lane that has live blocks keeps its small holes.
    fn least_disowned_bytes(&self, lane: LaneId) -> u64 {
        if self.lanes.used_bytes(lane) == 0 { 1 } else { self.shared.config.tuning.small_bytes() }
    }

    /// Makes the large holes of all lanes unowned, apart from their reservations. The holes then keep one fence,
    /// which passes even on a stream that is never idle.
    pub(crate) fn disown_surplus(&mut self) {
        for position in self.lanes.positions() {
            let lane = self.lanes.ordinary()[position];
            let least_bytes = self.least_disowned_bytes(lane);
            let mut spare_bytes = self.lanes.spare_bytes(lane);
            let mut most_bytes = |bytes: u64, _: &Memory| {
                let bytes = bytes.min(spare_bytes);
                spare_bytes -= bytes;
                bytes
            };
            for class in Class::BOTH {
                while self.lanes.surplus_bytes(lane) > 0
                    && self.disown((lane, class), least_bytes, &mut most_bytes).is_some()
                {
                }
            }
        }
    }

    /// As `disown_surplus`, for the parts of the holes that lie outside `kept`.
    pub(crate) fn disown_surplus_outside(&mut self, kept: &Range<u64>) {
        for position in self.lanes.positions() {
            let lane = self.lanes.ordinary()[position];
            for class in Class::BOTH {
                while self.lanes.surplus_bytes(lane) > 0
                    && self.disown_one_outside((lane, class), kept)
                {}
            }
        }
    }

    /// Makes a part of one hole unowned, as far as the lane's reservation allows. Says whether it has.
    fn disown_one_outside(&mut self, (lane, class): (LaneId, Class), kept: &Range<u64>) -> bool {
        let least_bytes = self.least_disowned_bytes(lane);
        let Self { shared, memory, lanes, .. } = self;
        let (stream, spare_bytes) = (lanes.stream(lane), lanes.spare_bytes(lane));
        lanes.edit(shared.core(lane), |heaps| {
            let heap = heaps.heap_mut(class);
            let binned = heap.largest_first(least_bytes, None).map(|(_, hole)| hole);
            let tail = heap.tail().filter(|(_, hole)| bytes_in(hole) >= least_bytes);
            let mut parts = tail
                .into_iter()
                .chain(binned)
                .flat_map(|(block, hole)| outside(hole, kept).map(|part| (block, part)));
            let found = parts.find(|(_, part)| !part.is_empty());
            drop(parts);
            let Some((block, part)) = found else { return false };
            let part = part.end - bytes_in(&part).min(spare_bytes)..part.end;
            let is_removed = !part.is_empty()
                && memory.unowned().has_room()
                && heap.remove_free(block, part.clone()).is_ok();
            if is_removed {
                // The fence is made under the claim, so that it is later than the last use of the bytes.
                memory.add_unowned(part, shared.fence_behind(stream), Some(lane.0));
            }
            is_removed
        })
    }

    /// Empties a lane's shelf. The blocks become unowned, so that their large pages can be split before any
    /// heap gets them. They go straight into the heap if the lane must keep its memory, or the pool is frozen.
    pub(crate) fn clear_shelf(&mut self, lane: LaneId) {
        let (shared, stream) = (self.shared, self.lanes.stream(lane));
        let (core, records) = (shared.core(lane), shared.core(lane).records());
        let stays = self.lanes.reservation_bytes(lane) > 0 || self.memory.budget().is_frozen();
        // The lane may go on shelving meanwhile, and only what is there now is of interest.
        let count = core.heaps().shelf().ids(records).count();
        for _ in 0..count {
            let (Self { memory, lanes, .. }, mut removed) = (&mut *self, 0..0);
            let view = lanes.edit(core, |heaps| {
                let block = heaps.unshelve(records)?;
                if stays || !memory.unowned().has_room_for(records.parts(block.id()).count()) {
                    heaps.merge(records, block);
                    return None;
                }
                // The fence is made under the claim, so that it is later than the last use of the bytes.
                let fence = shared.fence_behind(stream);
                heaps.remove(records, block, |range| {
                    memory.add_unowned(range.clone(), fence, None);
                    removed = range;
                })
            });
            match view {
                Some(block) => self.end_view(lane, block, Rest::Idle(self.fence_behind(lane))),
                None => self.regain_edges(lane, removed),
            }
        }
    }

    /// Gives a lane back the ends of a block that it has just lost, as far as they share ordinary pages with
    /// the block's neighbours. Left unowned, those slivers would cut the heap into pieces that cannot merge.
    fn regain_edges(&mut self, lane: LaneId, Range { start, end }: Range<u64>) {
        let page_bytes = self.shared.config.tuning.page_bytes;
        let edges = [start..start.next_multiple_of(page_bytes), end - end % page_bytes..end];
        for edge in edges.iter().filter(|edge| !edge.is_empty()) {
            // A large page can be split only if all of it is unowned.
            let pages = self.memory.pages();
            if !pages.has_large(pages.overlapping(edge)) {
                // If there is no record for it, the sliver stays unowned.
                _ = self.grant((lane, Class::Large), edge);
            }
        }
    }

    /// Gives a heap the unowned memory in `range`, which must be safe for the lane's stream. Returns
    /// the free block that holds the last of that memory.
    pub(crate) fn grant(
        &mut self,
        (lane, class): (LaneId, Class),
        range: &Range<u64>,
    ) -> Result<Option<BlockId>, Failure> {
        let mut block = None;
        while let Some(run) = self.memory.unowned().within(range).first() {
            let (pages, runs) = (self.memory.pages(), self.memory.unowned().within(range));
            // Runs that touch go in one piece, which takes fewer records.
            let touch = |one: &Run, next: &Run| one.end == next.start && pages.joins(one.end);
            let runs = runs.chunk_by(touch).next().unwrap_or_default();
            let part = overlap(range, &(run.start..runs[runs.len() - 1].end));
            if part.start > run.start && part.end < run.end {
                self.memory.check_runs()?;
            }
            let joins = pages.joins_of(&part);
            let added = self.edit(lane, |heaps| heaps.heap_mut(class).add(part.clone(), joins));
            block = Some(added.map_err(|_| Failure::Full(Table::Blocks))?);
            self.memory.remove_unowned(&part);
        }
        Ok(block)
    }

    /// Gives up the block of a view, which has no parts any more.
    pub(crate) fn end_view(&mut self, lane: LaneId, block: OwnedBlock, rest: Rest) {
        let record = self.shared.blocks.record(block.id());
        if self.memory.views_mut().end(record.range().start, rest) {
            self.lanes.count_growable(lane, -record.bytes().cast_signed());
        }
        self.lanes.count_apart(lane, -1, 0);
        self.shared.blocks.return_apart(block);
    }

    /// Sets the addresses of a dedicated block, and counts their size as the lane's.
    pub(crate) fn set_dedicated_range(&mut self, lane: LaneId, block: BlockId, range: Range<u64>) {
        let blocks = &self.shared.blocks;
        let change = (range.end - range.start).wrapping_sub(blocks.record(block).bytes());
        let dedicated_bytes = self.lanes.count_apart(lane, 0, change.cast_signed());
        self.shared.core(lane).counters().set_dedicated_bytes(dedicated_bytes);
        blocks.set_range_apart(block, range);
    }

    /// Gives up a dedicated block that nothing uses. The next reclaim returns its memory to the driver.
    pub(crate) fn end_dedicated(&mut self, lane: LaneId, block: OwnedBlock) {
        self.memory.abandon(block.id());
        self.set_dedicated_range(lane, block.id(), 0..0);
        self.lanes.count_apart(lane, -1, 0);
        self.shared.blocks.untrack(block.id());
        self.shared.blocks.return_apart(block);
    }

    /// A lane with this role, which is not `Open`, on this stream.
    pub(crate) fn find_or_occupy(
        &mut self,
        role: Role,
        stream: &Arc<D::Stream>,
        id: StreamId,
    ) -> Result<LaneId, Error> {
        if let Some(lane) = self.lanes.find(role, id) {
            return Ok(lane);
        }
        let (shared, config) = (self.shared, &self.shared.config);
        let (small_bytes, recorder) = (config.tuning.small_bytes(), config.recorder.as_ref());
        let add = || Core::add(shared, &shared.driver, &shared.blocks, small_bytes, recorder);
        let full = Error::Capacity { setting: "lanes", capacity: config.capacities.lanes };
        let core = shared.core(self.lanes.take_vacant().or_else(add).ok_or(full)?);
        core.bind(Some((stream.clone(), id))).expect("a vacant lane has no buffer");
        core.set_exempt(config.reuses_in_stream_order().then_some(id));
        shared.streams.count_lanes(id, 1);
        self.lanes.occupy(core.id(), role, id, core.heaps().returned());
        core.counters().set_scratch(matches!(role, Role::Scratch(_)));
        Ok(core.id())
    }

    /// Makes a closed lane vacant if it has no memory and no buffer. Says whether it did.
    pub(crate) fn vacate_if_empty(&mut self, lane: LaneId) -> Result<bool, Error> {
        let (shared, core) = (self.shared, self.shared.core(lane));
        let unbound = self.lanes.has_no_memory(lane).then(|| core.bind(None).ok());
        let Some(object) = unbound.flatten() else { return Ok(false) };
        core.edit(Heaps::return_spares);
        if shared.cores().len() <= MOST_LANES_FOR_EXACT_PEAKS {
            shared.restart_peaks(core);
        }
        let stream = self.lanes.stream(lane);
        self.lanes.vacate(lane);
        shared.streams.count_lanes(stream, -1);
        // The pool may hold another object for this stream, so fence it while this one lives.
        let retired = shared.streams.retire(self.scope, stream, false);
        drop(object);
        retired.map(|_| true)
    }
}
