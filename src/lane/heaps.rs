//! What a lane's claim guards.

use std::ops::Range;

use crate::arena::Shortage;
use crate::block::{BlockHeap, BlockId, BlockStack, OwnedBlock, Records};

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
}

#[repr(C)]
pub(crate) struct Heaps {
    /// Remote frees that have been taken off their list, and not yet looked at.
    backlog: BlockStack,
    /// Freed blocks that other streams or graphs may be using. A miss moves them to the quarantine.
    tracked: BlockStack,
    /// How many buffers have come back, not counting those that are still in the backlog.
    returned: u64,
    small_bytes: u64,
    /// The size of the blocks that are not free.
    used_bytes: u64,
    by_class: [BlockHeap; 2],
}

impl Heaps {
    pub(super) fn new(records: &Records, small_bytes: u64) -> Self {
        let (backlog, tracked, returned, used_bytes) = Default::default();
        let by_class = Class::BOTH.map(|_| BlockHeap::new(records));
        Self { backlog, tracked, returned, used_bytes, small_bytes, by_class }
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
        let block = self.heap_mut(self.class_of(bytes)).allocate(bytes, align, hole)?;
        self.used_bytes += bytes;
        Ok(block)
    }

    /// Frees a block that nothing but the lane's own stream may still be using.
    #[inline]
    pub(crate) fn merge(&mut self, records: &Records, block: OwnedBlock) {
        let bytes = records.get(block.id()).bytes();
        self.free(block, bytes);
    }

    #[inline(always)]
    fn free(&mut self, block: OwnedBlock, bytes: u64) {
        self.used_bytes -= bytes;
        self.heap_mut(self.class_of(bytes)).free(block);
    }

    /// Gives up a block that is not free, and returns its range.
    pub(crate) fn remove(&mut self, records: &Records, block: OwnedBlock) -> Range<u64> {
        let bytes = records.get(block.id()).bytes();
        self.used_bytes -= bytes;
        self.heap_mut(self.class_of(bytes)).remove_owned(block)
    }

    /// Takes back the block, of `bytes`, of a buffer that only the lane's stream has used.
    #[inline(always)]
    pub(super) fn take_back_untracked(&mut self, block: OwnedBlock, bytes: u64) {
        self.returned += 1;
        self.free(block, bytes);
    }

    /// Takes back the block of any buffer.
    #[inline]
    pub(super) fn take_back(&mut self, records: &Records, block: OwnedBlock) {
        self.returned += 1;
        if records.get(block.id()).is_tracked() {
            records.table().uses(block.id()).note_quarantined();
            self.tracked.push(records, block);
        } else {
            self.merge(records, block);
        }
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

    pub(crate) fn take_tracked(&mut self) -> BlockStack {
        std::mem::take(&mut self.tracked)
    }

    /// The freed blocks that the pool has yet to take into its quarantine.
    #[cfg(feature = "sim")]
    pub(crate) fn tracked(&self) -> &BlockStack {
        &self.tracked
    }
}
