//! A heap whose nodes are the pool's block records.

use std::ops::Range;

use super::{ALIGN, BlockId, OwnedBlock, Records};
use crate::arena::{Heap, Joins, Nodes, Shortage};

/// It keeps some spare records, so that splitting a block seldom touches the pool's list.
#[repr(C)]
pub(crate) struct BlockHeap {
    records: Records,
    heap: Heap,
}

impl BlockHeap {
    pub(crate) fn new(records: &Records) -> Self {
        Self { records: records.clone(), heap: Heap::new() }
    }

    /// The bytes that it owns, free or not.
    pub(crate) fn owned_bytes(&self) -> u64 {
        self.heap.owned_bytes()
    }

    /// Allocates in constant time, from the free block `hole` if one is named.
    #[inline(always)]
    pub(crate) fn allocate(
        &mut self,
        bytes: u64,
        align: u64,
        hole: Option<BlockId>,
    ) -> Result<OwnedBlock, Shortage> {
        // A copy stays in a register, where the field would be read again after each store.
        let nodes = &{ *self.records.indexed() };
        let index = match hole {
            Some(hole) => self.heap.allocate_from(nodes, hole.0, bytes, align),
            None if align > ALIGN => self.heap.allocate_aligned(nodes, bytes, align),
            None => self.heap.allocate(nodes, bytes),
        };
        index.map(|index| OwnedBlock(BlockId(index)))
    }

    #[inline(always)]
    pub(crate) fn free(&mut self, block: OwnedBlock) {
        self.heap.free(&{ *self.records.indexed() }, block.0.0);
    }

    /// Tops up its spare records to `count`, as far as there are any. It is lock-free unless it `may_block`.
    pub(crate) fn stock(&mut self, count: usize, may_block: bool) {
        let (nodes, table) = (self.records.indexed(), self.records.table());
        while !self.heap.has_spares(nodes, count)
            && let Some(index) = table.take_index(may_block)
        {
            self.heap.give_spare(nodes, index);
        }
    }

    /// Gives all its spare records back. Only the holder of the pool's lock does this, so that a
    /// record which it has seen in this heap is still this heap's when it returns for it.
    pub(crate) fn return_spares(&mut self) {
        while let Some(index) = self.heap.take_spare(self.records.indexed()) {
            self.records.table().return_index(index);
        }
    }

    /// Takes ownership of `range`, and returns the free block that holds it.
    pub(crate) fn add(&mut self, range: Range<u64>, joins: Joins) -> Result<BlockId, Shortage> {
        self.stock(Heap::RANGE_SPARES, true);
        self.heap.add(self.records.indexed(), range, joins).map(BlockId)
    }

    /// Gives up part of a free block. [`Shortage::Bytes`] says that the block no longer holds it.
    pub(crate) fn remove_free(
        &mut self,
        block: BlockId,
        range: Range<u64>,
    ) -> Result<(), Shortage> {
        if !self.is_free(block) {
            return Err(Shortage::Bytes);
        }
        if range != self.records.get(block).range() {
            self.stock(Heap::RANGE_SPARES, true);
        }
        self.heap.remove(self.records.indexed(), block.0, range)
    }

    /// Gives up a block that is not free, and returns its range. This needs no spare record.
    pub(crate) fn remove_owned(&mut self, block: OwnedBlock) -> Range<u64> {
        let range = self.records.get(block.0).range();
        let removed = self.heap.remove(self.records.indexed(), block.0.0, range.clone());
        debug_assert_eq!(removed, Ok(()));
        range
    }

    pub(crate) fn is_free(&self, block: BlockId) -> bool {
        self.records.indexed().node(block.0).is_free()
    }

    /// The free end of the heap, whatever its size, then every other free block of at least `min_bytes`.
    pub(crate) fn free_blocks(
        &self,
        min_bytes: u64,
    ) -> impl Iterator<Item = (BlockId, Range<u64>)> {
        let ids = self.heap.free_blocks(self.records.indexed(), min_bytes).map(BlockId);
        ids.map(|id| (id, self.records.get(id).range()))
    }

    /// Every block, in address order.
    pub(crate) fn blocks(&self) -> impl Iterator<Item = BlockId> {
        self.heap.blocks(self.records.indexed()).map(BlockId)
    }

    /// The size of the largest free block. Among more than 32 of nearly that size, it may be 3% low.
    pub(crate) fn largest_free_bytes(&self) -> u64 {
        self.heap.largest_of_first(self.records.indexed(), 32)
    }
}
