//! One heap over one range, with its arguments checked.

use core::ops::Range;

use super::node::MAX_NODES;
use super::{Heap, Joins, MAX_BYTES, Node, Shortage};

/// An allocator for one range of offsets, with no `std`, no `alloc` and no access to the memory.
///
/// It needs four nodes, and at most two more for each live block.
///
/// ```
/// use cupool::arena::{Arena, Node};
///
/// let mut nodes = [const { Node::new() }; 16];
/// let mut arena = Arena::new(&mut nodes, 0..4096).unwrap();
/// let block = arena.allocate(100, 64).unwrap();
/// assert_eq!(block.range(), 0..100);
/// arena.free(block).unwrap();
/// assert_eq!(arena.largest_free_bytes(), 4096);
/// ```
#[derive(Debug)]
pub struct Arena<'a> {
    heap: Heap,
    nodes: &'a mut [Node],
}

/// An allocation from an [`Arena`]. It is not `Clone`, so it cannot be freed twice.
#[derive(Debug, PartialEq, Eq)]
#[must_use = "the range stays allocated until the block is freed"]
pub struct Block {
    /// The address of the arena's nodes, which tells arenas apart.
    arena: usize,
    index: u32,
    range: Range<u64>,
}

impl Block {
    /// The offsets that it covers.
    pub fn range(&self) -> Range<u64> {
        self.range.clone()
    }
}

impl<'a> Arena<'a> {
    /// An arena over `range`.
    ///
    /// # Errors
    /// If the range is empty, or there are fewer than three nodes.
    pub fn new(nodes: &'a mut [Node], range: Range<u64>) -> Result<Self, Shortage> {
        let mut heap = Heap::new();
        for index in (0..nodes.len().min(MAX_NODES as usize) as u32).rev() {
            heap.give_spare(nodes, index);
        }
        heap.add(nodes, range, Joins::BOTH)?;
        Ok(Self { heap, nodes })
    }

    /// Allocates `bytes` at a multiple of `align`, in constant time.
    ///
    /// # Errors
    /// [`Shortage::Bytes`] also for a size of zero or past [`MAX_BYTES`], and for an alignment
    /// that is not a power of two.
    pub fn allocate(&mut self, bytes: u64, align: u64) -> Result<Block, Shortage> {
        if !(1..=MAX_BYTES).contains(&bytes) || !align.is_power_of_two() {
            return Err(Shortage::Bytes);
        }
        let index = self.heap.allocate_aligned(self.nodes, bytes, align)?;
        let node = &self.nodes[index as usize];
        Ok(Block { arena: self.nodes.as_ptr().addr(), index, range: node.start()..node.end() })
    }

    /// Frees a block, in constant time.
    ///
    /// # Errors
    /// Hands back a block that is another arena's.
    pub fn free(&mut self, block: Block) -> Result<(), Block> {
        let is_live = |node: &Node| node.is_used() && (node.start()..node.end()) == block.range;
        if block.arena != self.nodes.as_ptr().addr()
            || !self.nodes.get(block.index as usize).is_some_and(is_live)
        {
            return Err(block);
        }
        self.heap.free(self.nodes, block.index);
        Ok(())
    }

    /// The size of the largest free block.
    pub fn largest_free_bytes(&self) -> u64 {
        self.heap.largest_free_bytes(self.nodes)
    }
}
