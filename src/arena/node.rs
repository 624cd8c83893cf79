//! The heap's record of one block.

use core::cell::Cell;

use super::bins::BIN_COUNT;
use super::list::NIL;

/// Free, and the first of its bin, though not yet linked there. Lower states are bin numbers.
pub(super) const NEWEST: u32 = BIN_COUNT as u32;
/// Free, and kept out of the bins so that it is used last.
pub(super) const TAIL: u32 = NEWEST + 1;
pub(super) const USED: u32 = TAIL + 1;
/// Addresses that the heap does not own.
pub(super) const GAP: u32 = TAIL + 2;
pub(super) const SPARE: u32 = TAIL + 3;

/// The most nodes that a heap's storage may have. Higher indices count as [`NIL`], which is quicker to test for.
pub(crate) const MAX_NODES: u32 = 1 << 31;

#[inline(always)]
pub(super) fn is_nil(index: u32) -> bool {
    index >= MAX_NODES
}

/// One block's bookkeeping. A heap links its nodes by index, and never touches the block itself.
#[derive(Debug)]
pub struct Node {
    pub(super) start: Cell<u64>,
    pub(super) bytes: Cell<u64>,
    /// Neighbours by address. Only a gap can lack one.
    pub(super) before: Cell<u32>,
    pub(super) after: Cell<u32>,
    /// Neighbours in a bin, or among the gaps. Spares, and the first of a bin, use `next` alone.
    pub(super) previous: Cell<u32>,
    pub(super) next: Cell<u32>,
    pub(super) state: Cell<u32>,
}

impl Node {
    /// A node that no heap has seen.
    pub const fn new() -> Self {
        Self {
            start: Cell::new(0),
            bytes: Cell::new(0),
            before: Cell::new(NIL),
            after: Cell::new(NIL),
            previous: Cell::new(NIL),
            next: Cell::new(NIL),
            state: Cell::new(SPARE),
        }
    }

    /// The block's first address.
    #[inline]
    pub fn start(&self) -> u64 {
        self.start.get()
    }

    /// The block's size.
    #[inline]
    pub fn bytes(&self) -> u64 {
        self.bytes.get()
    }

    /// The address after the block's last.
    #[inline]
    pub fn end(&self) -> u64 {
        self.start() + self.bytes()
    }

    /// Whether the block can be allocated.
    #[inline]
    pub fn is_free(&self) -> bool {
        self.state.get() <= TAIL
    }

    /// Whether the block is allocated.
    #[inline]
    pub fn is_used(&self) -> bool {
        self.state.get() == USED
    }

    #[inline]
    pub(crate) fn set_range(&self, start: u64, bytes: u64) {
        self.start.set(start);
        self.bytes.set(bytes);
    }
}

impl Default for Node {
    fn default() -> Self {
        Self::new()
    }
}

/// Storage for nodes. Several heaps may share it, each using only the nodes that it was given.
pub trait Nodes {
    /// The node with this index.
    fn node(&self, index: u32) -> &Node;
}

impl Nodes for [Node] {
    #[inline]
    fn node(&self, index: u32) -> &Node {
        &self[index as usize]
    }
}
