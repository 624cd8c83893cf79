//! What a lane's claim guards.

use std::ops::Range;

use super::Quarantine;
use crate::arena::Shortage;
use crate::block::{BlockHeap, BlockId, BlockStack, Flags, OwnedBlock, Record, Records, SLICE};

/// Small blocks have a heap of their own, so that they do not pin the holes between large ones.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Class {
    Large,
    Small,
}

impl Class {
    pub(crate) const BOTH: [Self; 2] = [Self::Large, Self::Small];

    /// Blocks under `small_bytes` are small.
    #[inline(always)]
    pub(crate) fn of(bytes: u64, small_bytes: u64) -> Self {
        if bytes < small_bytes { Self::Small } else { Self::Large }
    }

    /// The heap that a block is in. That is the heap for its size, unless `try_alloc` has used the other.
    #[inline(always)]
    pub(crate) fn holding(record: &Record) -> Self {
        if record.is_in_small_heap() { Self::Small } else { Self::Large }
    }

    pub(super) fn other(self) -> Self {
        if self == Self::Small { Self::Large } else { Self::Small }
    }
}

#[repr(C)]
pub(crate) struct Heaps {
    /// Remote frees that have been taken off their list, and not yet looked at.
    backlog: BlockStack,
    /// The records of views whose parts have been freed. The pool takes them at a miss.
    freed_views: BlockStack,
    /// How many buffers have come back, not counting those that are still in the backlog.
    returned: u64,
    small_bytes: u64,
    /// The size of the blocks that are not free.
    used_bytes: u64,
    by_class: [BlockHeap; 2],
    quarantine: Quarantine,
    /// See [`Heaps::note_turn_end`].
    allocations_to_watch: u32,
    /// The freed blocks that have large pages to themselves, and are kept out of the heap so that a miss
    /// can split those pages before other blocks come to share them.
    /// Only the lane's stream may still have work on them. They count as used until a miss takes them away.
    shelf: BlockStack,
}

impl Heaps {
    pub(super) fn new(records: &Records, small_bytes: u64) -> Self {
        let (backlog, freed_views, returned, used_bytes) = Default::default();
        let by_class = Class::BOTH.map(|class| BlockHeap::new(records, class == Class::Small));
        let quarantine = Quarantine::new();
        Self {
            backlog,
            freed_views,
            returned,
            used_bytes,
            small_bytes,
            by_class,
            quarantine,
            allocations_to_watch: 0,
            shelf: BlockStack::default(),
        }
    }

    #[inline(always)]
    pub(crate) fn class_of(&self, bytes: u64) -> Class {
        Class::of(bytes, self.small_bytes)
    }

    pub(crate) fn heap(&self, class: Class) -> &BlockHeap {
        &self.by_class[class as usize]
    }

    #[inline(always)]
    pub(crate) fn heap_mut(&mut self, class: Class) -> &mut BlockHeap {
        let [large, small] = &mut self.by_class;
        if class == Class::Small { small } else { large }
    }

    pub(crate) fn owned_bytes(&self) -> u64 {
        self.by_class.iter().map(BlockHeap::owned_bytes).sum()
    }

    pub(crate) fn used_bytes(&self) -> u64 {
        self.used_bytes
    }

    pub(crate) fn returned(&self) -> u64 {
        self.returned
    }

    /// Allocates in constant time, from the free block `hole` if one is named.
    #[inline(always)]
    pub(crate) fn allocate(
        &mut self,
        bytes: u64,
        align: u64,
        hole: Option<BlockId>,
    ) -> Result<OwnedBlock, Shortage> {
        self.allocate_in(self.class_of(bytes), bytes, align, hole)
    }

    #[inline(always)]
    pub(super) fn allocate_in(
        &mut self,
        class: Class,
        bytes: u64,
        align: u64,
        hole: Option<BlockId>,
    ) -> Result<OwnedBlock, Shortage> {
        let block = self.heap_mut(class).allocate(bytes, align, hole)?;
        self.used_bytes += bytes;
        Ok(block)
    }

    /// Makes `range`, of the large heap's free block `hole`, a part of a view.
    pub(crate) fn add_part(
        &mut self,
        records: &Records,
        view: BlockId,
        hole: BlockId,
        range: &Range<u64>,
    ) -> Result<(), Shortage> {
        records.push_part(view, self.heap_mut(Class::Large).allocate_at(hole, range)?);
        self.used_bytes += range.end - range.start;
        Ok(())
    }

    /// Frees a view's newest part, and returns its size.
    pub(crate) fn free_part(&mut self, records: &Records, view: BlockId) -> Option<u64> {
        let part = records.take_part(view, None)?;
        let bytes = records.get(part.id()).bytes();
        self.used_bytes -= bytes;
        self.heap_mut(Class::Large).free(part);
        Some(bytes)
    }

    /// Gives up the memory of the view's part that follows `previous`, or with `None` of its newest.
    pub(crate) fn remove_part(
        &mut self,
        records: &Records,
        view: BlockId,
        previous: Option<BlockId>,
    ) -> Option<Range<u64>> {
        let part = records.take_part(view, previous)?;
        self.used_bytes -= records.get(part.id()).bytes();
        Some(self.heap_mut(Class::Large).remove_owned(part))
    }

    /// Frees a block that nothing but the lane's own stream may still be using, and forgets its uses.
    #[inline]
    pub(crate) fn merge(&mut self, records: &Records, block: OwnedBlock) {
        let (record, uses) = (records.get(block.id()), records.table().uses(block.id()));
        let is_view = uses.has(Flags::VIEW);
        records.table().untrack(block.id());
        if record.is_on_large_pages() {
            self.shelve(records, block, if is_view { Flags::VIEW } else { Flags::NONE });
        } else if is_view {
            while self.free_part(records, block.id()).is_some() {}
            self.freed_views.push(records, block);
        } else {
            self.free(block, record, record.bytes());
        }
    }

    #[inline]
    fn shelve(&mut self, records: &Records, block: OwnedBlock, kind: Flags) {
        records.table().uses(block.id()).set_flags(kind | Flags::SHELVED);
        self.shelf.push(records, block);
    }

    /// Takes a block of exactly `bytes` off the shelf, for a new buffer.
    #[inline]
    pub(super) fn reuse_shelved(&mut self, records: &Records, bytes: u64) -> Option<OwnedBlock> {
        let uses = |block| records.table().uses(block);
        let suits = |block| records.get(block).bytes() == bytes && !uses(block).has(Flags::VIEW);
        let block = self.shelf.take_first(records, SLICE, suits)?;
        uses(block.id()).set_flags(Flags::NONE);
        Some(block)
    }

    /// Takes any block off the shelf. It is then an ordinary block or view, which the caller must free or remove.
    pub(crate) fn unshelve(&mut self, records: &Records) -> Option<OwnedBlock> {
        let block = self.shelf.pop(records)?;
        records.table().uses(block.id()).remove(Flags::SHELVED);
        records.get(block.id()).set_on_large_pages(false);
        Some(block)
    }

    /// Frees a slice of the shelved blocks into the heap, where other blocks will share their pages.
    pub(crate) fn merge_shelved(&mut self, records: &Records) {
        for _ in 0..SLICE {
            let Some(block) = self.unshelve(records) else { break };
            self.merge(records, block);
        }
    }

    pub(crate) fn shelf(&self) -> &BlockStack {
        &self.shelf
    }

    #[inline(always)]
    fn free(&mut self, block: OwnedBlock, record: &Record, bytes: u64) {
        self.used_bytes -= bytes;
        self.heap_mut(Class::holding(record)).free(block);
    }

    /// Gives up the memory of a block that is not free, and passes each range of it to `take`. A view's
    /// memory is that of its parts, and its own block is returned.
    pub(crate) fn remove(
        &mut self,
        records: &Records,
        block: OwnedBlock,
        mut take: impl FnMut(Range<u64>),
    ) -> Option<OwnedBlock> {
        let (id, record) = (block.id(), records.get(block.id()));
        let is_view = records.table().uses(id).has(Flags::VIEW);
        records.table().untrack(id);
        record.set_on_large_pages(false);
        while let Some(range) = self.remove_part(records, id, None) {
            take(range);
        }
        if is_view {
            return Some(block);
        }
        self.used_bytes -= record.bytes();
        take(self.heap_mut(Class::holding(record)).remove_owned(block));
        None
    }

    /// Takes back the block, of `bytes`, of a buffer that has no marks.
    #[inline(always)]
    pub(super) fn take_back_unmarked(&mut self, block: OwnedBlock, record: &Record, bytes: u64) {
        self.returned += 1;
        self.free(block, record, bytes);
    }

    /// Takes back the block of any buffer.
    #[inline]
    pub(super) fn take_back(&mut self, records: &Records, block: OwnedBlock) {
        self.returned += 1;
        let (record, uses) = (records.get(block.id()), || records.table().uses(block.id()));
        if record.is_unmarked() {
            self.free(block, record, record.bytes());
        } else if !record.is_tracked() {
            self.shelve(records, block, Flags::NONE);
        } else if uses().is_view_at_home() {
            self.merge(records, block);
        } else {
            uses().note_quarantined();
            self.put_in_quarantine(records, block);
        }
    }

    #[inline]
    pub(crate) fn put_in_quarantine(&mut self, records: &Records, block: OwnedBlock) {
        let class = Class::holding(records.get(block.id()));
        let hole_bytes = self.heap(class).roughly_largest_bytes();
        self.quarantine.add(records, block, class, hole_bytes);
    }

    pub(super) fn has_backlog(&self) -> bool {
        !self.backlog.is_empty()
    }

    /// Replaces an empty backlog.
    pub(super) fn set_backlog(&mut self, blocks: BlockStack) {
        debug_assert!(!self.has_backlog());
        self.backlog = blocks;
    }

    /// Takes back up to `limit` blocks of the backlog, and returns what is left of the limit.
    pub(super) fn drain_backlog(&mut self, records: &Records, mut limit: usize) -> usize {
        while limit > 0
            && let Some(block) = self.backlog.pop(records)
        {
            self.take_back(records, block);
            limit -= 1;
        }
        limit
    }

    /// Tops up the spare records of the heap for blocks of `bytes`. It is lock-free unless it `may_block`.
    pub(crate) fn stock(&mut self, bytes: u64, count: usize, may_block: bool) {
        self.heap_mut(self.class_of(bytes)).stock(count, may_block);
    }

    /// Gives back the records that no block needs.
    pub(crate) fn return_spares(&mut self) {
        self.by_class.iter_mut().for_each(BlockHeap::return_spares);
    }

    /// A sweep has taken this lane's free memory, and the lane will take over at its next turn. If
    /// one of the next 16 allocations is large, that allocation must miss. The lane then gets the
    /// memory back in one piece, instead of first filling the holes that have opened in its heap since.
    pub(crate) fn note_turn_end(&mut self) {
        self.allocations_to_watch = 16;
    }

    pub(super) fn is_between_turns(&self) -> bool {
        self.allocations_to_watch > 0
    }

    /// Counts an allocation of `bytes`, and says whether it begins a turn and so must miss.
    pub(super) fn begins_turn(&mut self, bytes: u64) -> bool {
        let is_large = self.class_of(bytes) == Class::Large;
        let left = std::mem::take(&mut self.allocations_to_watch);
        self.allocations_to_watch = if is_large { 0 } else { left.saturating_sub(1) };
        is_large && left > 0
    }

    pub(crate) fn quarantine(&self) -> &Quarantine {
        &self.quarantine
    }

    pub(crate) fn quarantine_mut(&mut self) -> &mut Quarantine {
        &mut self.quarantine
    }

    pub(crate) fn freed_views(&mut self) -> &mut BlockStack {
        &mut self.freed_views
    }
}
