//! What the loom models of the tokens need in place of a slab.

use super::ledger::Owner;
use super::{Batch, Block};

/// A slab's free list with no pool or memory behind it, so that a model explores only the
/// tokens' own atomic steps.
pub struct Bare(Owner);

impl Bare {
    /// A list of `blocks` free blocks. `blocks` is not zero.
    pub fn new(blocks: u32) -> Self {
        Self(Owner::new(blocks))
    }

    /// As [`Slab::take`](super::Slab::take).
    pub fn take(&self) -> Option<Block> {
        self.0.take(1).map(Block)
    }

    /// As [`Slab::take_batch`](super::Slab::take_batch), where `len` is not zero.
    pub fn take_batch(&self, len: u32) -> Option<Batch> {
        self.0.take(len).map(|chain| Batch(Some(chain)))
    }

    /// As [`Slab::free_blocks`](super::Slab::free_blocks).
    pub fn free_blocks(&self) -> u32 {
        self.0.free_blocks()
    }
}
