//! Putting one lane's memory on the map: the largest holes of its heaps and the oldest blocks of its
//! quarantine, as far as the request needs. The lane's claim is held for one slice of them at a time.

use arrayvec::ArrayVec;

use crate::block::{ALIGN, BlockId, Flags, Hole, SLICE};
use crate::driver::Driver;
use crate::error::Error;
use crate::lane::{Class, Heaps};
use crate::policy::{FreeMap, Request, Source};
use crate::pool::Core;
use crate::stream::{Fence, StreamId};
use crate::sync::Claimed;

pub(super) struct Listing<'a, 'm, D: Driver> {
    pub(super) core: &'a Core<D>,
    pub(super) map: &'m mut FreeMap,
    pub(super) request: &'a Request,
    /// The heap that the memory is being found for, if it is one of this lane's.
    pub(super) own: Option<Class>,
    /// A free block of this size is listed for its own sake, and a smaller one only as a neighbour.
    pub(super) least_bytes: u64,
    /// What may still be taken from the lane.
    pub(super) spare_bytes: u64,
}

impl<'a, D: Driver> Listing<'a, '_, D> {
    fn add_hole(&mut self, class: Class, (block, range): Hole) {
        let bytes = (range.end - range.start).min(self.spare_bytes / ALIGN * ALIGN);
        if self.own == Some(class) {
            self.map.add(range, Source::Own(block));
        } else if bytes > 0 {
            self.map.add(
                range.end - bytes..range.end,
                Source::Heap { lane: self.core.id(), class, block },
            );
            self.spare_bytes -= bytes;
        }
    }

    /// Lists a heap's free end, and its largest holes.
    pub(super) fn add_largest(
        &mut self,
        mut heaps: Claimed<'a, Heaps>,
        class: Class,
    ) -> Claimed<'a, Heaps> {
        let (mut from, mut blocks, mut bytes) = (None, 0, 0);
        heaps.heap(class).tail().into_iter().for_each(|tail| self.add_hole(class, tail));
        loop {
            let mut holes = heaps.heap(class).largest_first(self.least_bytes, from);
            for (_, (block, range)) in holes.by_ref().take(SLICE) {
                (blocks, bytes) = (blocks + 1, bytes + (range.end - range.start));
                if range.end - range.start >= self.least_bytes {
                    self.add_hole(class, (block, range));
                }
            }
            from = { holes }.next().map(|(place, _)| place);
            if from.is_none() {
                return heaps;
            } else if self.request.has_listed_enough(blocks, bytes) {
                self.map.note_partial();
                return heaps;
            }
            heaps = self.core.claim_again(heaps);
        }
    }

    /// Lists the small holes at the edges of a heap's addresses. With what lies beyond, they may make a page.
    pub(super) fn add_edges(
        &mut self,
        mut heaps: Claimed<'a, Heaps>,
        class: Class,
    ) -> Claimed<'a, Heaps> {
        let mut from = None;
        loop {
            let mut gaps = heaps.heap(class).gaps(from);
            for hole in gaps.by_ref().take(SLICE).flat_map(|gap| heaps.heap(class).free_beside(gap))
            {
                if hole.1.end - hole.1.start < self.least_bytes {
                    self.add_hole(class, hole);
                }
            }
            from = { gaps }.next().filter(|_| self.request.reach.is_exhaustive());
            if from.is_none() {
                return heaps;
            }
            heaps = self.core.claim_again(heaps);
        }
    }

    /// Lists the oldest blocks of a queue in the quarantine, whose lane's stream is `home`. Returns
    /// the size of those that are out of reach.
    pub(super) fn add_queue(
        &mut self,
        bit: usize,
        home: StreamId,
        is_within_reach: impl Fn(Fence) -> Result<bool, Error>,
    ) -> Result<u64, Error> {
        let (shared, records, lane) = (self.core.pool(), self.core.records(), self.core.id());
        let (mut from, mut blocks, mut bytes, mut left_out_bytes) = (None, 0, 0, 0);
        loop {
            let heaps = self.core.heaps();
            let mut queue = heaps.quarantine().queue(records, bit, from);
            let see = |block| {
                let uses = shared.blocks.uses(block);
                // A block that only the pool can free has no users that could be waited for.
                let users = (!uses.has(Flags::NEEDS_LOCK)).then(|| uses.streams() | home);
                Some((block, uses.queued()?.1, users, records.get(block).bytes()))
            };
            let slice: ArrayVec<_, SLICE> = queue.by_ref().take(SLICE).filter_map(see).collect();
            from = queue.next();
            drop(heaps);
            for (block, tick, users, block_bytes) in slice {
                (blocks, bytes) = (blocks + 1, bytes + block_bytes);
                let mut is_listed = users.is_some();
                for stream in shared.streams.members(users.unwrap_or_default()) {
                    is_listed = is_listed && is_within_reach(Fence { stream, tick })?;
                }
                let heaps = self.core.heaps();
                if !is_listed {
                    left_out_bytes += block_bytes;
                } else if shared.blocks.uses(block).queued().is_some_and(|it| it.1 == tick) {
                    self.add_quarantined(&heaps, block, Source::Quarantine { lane, block, tick });
                }
            }
            if from.is_none() {
                return Ok(left_out_bytes);
            } else if self.request.has_listed_enough(blocks, bytes) {
                self.map.note_partial();
                return Ok(left_out_bytes);
            }
        }
    }

    /// Lists a block in quarantine, or its parts, with the holes beside it.
    fn add_quarantined(&mut self, heaps: &Heaps, block: BlockId, source: Source) {
        let records = self.core.records();
        let is_view = records.table().uses(block).has(Flags::VIEW);
        let class = Class::holding(records.get(block));
        for part in records.parts(block).chain((!is_view).then_some(block)) {
            self.map.add(records.get(part).range(), source);
            heaps.heap(class).free_beside(part).for_each(|hole| self.add_hole(class, hole));
        }
    }
}
