//! A heap whose nodes are the pool's block records.

use std::ops::Range;

use arrayvec::ArrayVec;

use super::{ALIGN, BlockId, OwnedBlock, Records};
use crate::arena::{Binned, Heap, Joins, Nodes, Shortage};

/// The most blocks that are handled under one hold of a lane's claim, so that nobody waits long for it.
pub(crate) const SLICE: usize = if cfg!(loom) { 2 } else { 64 };

/// How far a walk over a heap's blocks has got.
#[derive(Default)]
pub(crate) struct Walk {
    address: u64,
    /// The records that the last slice passed. The next goes on from one that is still in the heap.
    passed: ArrayVec<u32, SLICE>,
    /// The heap's `returns` at the last slice.
    returns: u64,
}

/// A free block and its addresses.
pub(crate) type Hole = (BlockId, Range<u64>);

/// It keeps some spare records, so that splitting a block seldom touches the pool's list.
#[repr(C)]
pub(crate) struct BlockHeap {
    records: Records,
    heap: Heap,
    /// How many spare records it has ever given back.
    returns: u64,
    is_small: bool,
}

impl BlockHeap {
    pub(crate) fn new(records: &Records, is_small: bool) -> Self {
        Self { records: records.clone(), heap: Heap::new(), returns: 0, is_small }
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

    /// Allocates `range`, out of the free block `hole`.
    pub(crate) fn allocate_at(
        &mut self,
        hole: BlockId,
        range: &Range<u64>,
    ) -> Result<OwnedBlock, Shortage> {
        self.stock(Heap::RANGE_SPARES, true);
        let bytes = range.end - range.start;
        let index = self.heap.allocate_at(self.records.indexed(), hole.0, range.start, bytes);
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
            self.records.get(BlockId(index)).set_in_small_heap(self.is_small);
            self.heap.give_spare(nodes, index);
        }
    }

    /// Gives all its spare records back. Only the holder of the pool's lock does this, so that a
    /// record which it has seen in this heap is still this heap's when it returns for it.
    pub(crate) fn return_spares(&mut self) {
        while let Some(index) = self.heap.take_spare(self.records.indexed()) {
            self.records.table().return_index(index);
            self.returns += 1;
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

    fn hole(&self, index: u32) -> Hole {
        (BlockId(index), self.records.get(BlockId(index)).range())
    }

    /// The free end of the heap, which may be empty.
    pub(crate) fn tail(&self) -> Option<Hole> {
        self.heap.tail().map(|index| self.hole(index))
    }

    /// The other free blocks, the largest first, down to within 3% below `least_bytes`. Each comes
    /// with the place from which a later call can go on.
    pub(crate) fn largest_first(
        &self,
        least_bytes: u64,
        from: Option<Binned>,
    ) -> impl Iterator<Item = (Binned, Hole)> {
        let found = self.heap.largest_first(self.records.indexed(), least_bytes, from);
        found.map(|it| (it, self.hole(it.index)))
    }

    /// The free end or the largest other free block, whichever is larger.
    pub(crate) fn largest_hole(&self, least_bytes: u64) -> Option<Hole> {
        let largest = self.largest_first(least_bytes, None).next().map(|(_, hole)| hole);
        self.tail().into_iter().chain(largest).max_by_key(|(_, range)| range.end - range.start)
    }

    /// The records of the gaps between its addresses. They change only under the pool's lock.
    pub(crate) fn gaps(&self, from: Option<BlockId>) -> impl Iterator<Item = BlockId> {
        self.heap.gaps_from(self.records.indexed(), from.map(|gap| gap.0)).map(BlockId)
    }

    /// The free blocks that touch a gap or a block of this heap, but for the tail.
    pub(crate) fn free_beside(&self, block: BlockId) -> impl Iterator<Item = Hole> {
        Heap::free_beside(self.records.indexed(), block.0).map(|index| self.hole(index))
    }

    /// Shows `see` the next slice of its blocks, in address order, and says whether there are more.
    /// The ranges of one walk never overlap, however the heap changes between slices.
    ///
    /// Unless the caller has the pool's lock, a record that the walk has passed may have gone to another
    /// heap since the last slice, and must not be read. The walk then ends early. A heap gives records back
    /// only when it is empty, or when the pool has run out of them.
    pub(crate) fn walk(&self, walk: &mut Walk, mut see: impl FnMut(BlockId, Range<u64>)) -> bool {
        let nodes = self.records.indexed();
        if std::mem::replace(&mut walk.returns, self.returns) != self.returns
            && !walk.passed.is_empty()
        {
            return false;
        }
        let mut indices = self.heap.nodes_from(nodes, &walk.passed, walk.address);
        walk.passed.clear();
        for index in indices.by_ref().take(SLICE) {
            let node = nodes.node(index);
            if node.end() > walk.address.max(node.start()) && (node.is_free() || node.is_used()) {
                see(BlockId(index), node.start().max(walk.address)..node.end());
            }
            walk.address = walk.address.max(node.end());
            walk.passed.push(index);
        }
        indices.next().is_some()
    }

    /// The size of some free block that is within 3% of the largest.
    #[inline]
    pub(crate) fn roughly_largest_bytes(&self) -> u64 {
        self.heap.roughly_largest_bytes(self.records.indexed())
    }

    /// The size of the largest free block. Among more than 32 of nearly that size, it may be 3% low.
    pub(crate) fn largest_free_bytes(&self) -> u64 {
        self.heap.largest_of_first(self.records.indexed(), 32)
    }
}
