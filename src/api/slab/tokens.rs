//! The tokens that stand for a slab's blocks.

use std::fmt;
use std::mem::ManuallyDrop;

use super::ledger::Chain;
use crate::sync::{AtomicU64, Ordering, fence};

/// One block of a [`Slab`](super::Slab). Dropping it, on any thread, returns the block, lock-free.
///
/// It is not `Clone`, so a block cannot be returned twice:
///
/// ```compile_fail,E0382
/// fn twice(block: cupool::slab::Block) {
///     drop(block);
///     drop(block);
/// }
/// ```
#[must_use = "dropping a block returns it"]
pub struct Block(pub(super) Chain);

impl Block {
    /// Its place in the slab. Its elements start at `index * block_len`.
    #[inline]
    pub fn index(&self) -> u32 {
        self.0.first()
    }

    /// Makes it a token that can be cloned, as a cached prefix needs. Wait-free.
    pub fn share(self) -> SharedBlock {
        let shared = SharedBlock(ManuallyDrop::new(self.0));
        // Relaxed: no other thread has a token of this block.
        shared.shares().store(1, Ordering::Relaxed);
        shared
    }
}

/// A block with several holders. Dropping the last one returns it. Cloning is wait-free.
#[must_use = "dropping a block returns it"]
pub struct SharedBlock(ManuallyDrop<Chain>);

impl SharedBlock {
    /// Its place in the slab.
    #[inline]
    pub fn index(&self) -> u32 {
        self.0.first()
    }

    /// How many holders it had a moment ago.
    pub fn holders(&self) -> u64 {
        // Relaxed: only a hint.
        self.shares().load(Ordering::Relaxed)
    }

    /// Makes it a plain block again, to be written or lent.
    ///
    /// # Errors
    /// Hands it back if it has other holders.
    pub fn into_unique(self) -> Result<Block, Self> {
        // Acquire: pairs with the Release in `drop`, so the other holders' uses are over.
        if self.shares().load(Ordering::Acquire) != 1 {
            return Err(self);
        }
        // SAFETY: this was the only holder, and it is not dropped.
        Ok(Block(unsafe { ManuallyDrop::new(self).0.alias() }))
    }

    fn shares(&self) -> &AtomicU64 {
        &self.0.ledger().shares[self.index() as usize]
    }
}

impl Clone for SharedBlock {
    fn clone(&self) -> Self {
        // Relaxed: this holder keeps the count above zero.
        self.shares().fetch_add(1, Ordering::Relaxed);
        // SAFETY: only the last holder drops its chain.
        Self(ManuallyDrop::new(unsafe { self.0.alias() }))
    }
}

impl Drop for SharedBlock {
    fn drop(&mut self) {
        // Release: pairs with the fence of the last holder, and with `into_unique`.
        if self.shares().fetch_sub(1, Ordering::Release) == 1 {
            fence(Ordering::Acquire);
            // SAFETY: this is the last holder.
            unsafe { ManuallyDrop::drop(&mut self.0) }
        }
    }
}

/// A sequence of blocks of one slab, such as a request's block table. It uses no host memory, and
/// dropping it returns all its blocks in one lock-free step.
#[derive(Default)]
#[must_use = "dropping a batch returns its blocks"]
pub struct Batch(pub(super) Option<Chain>);

impl Batch {
    /// An empty batch, for blocks of any one slab.
    pub fn new() -> Self {
        Self(None)
    }

    /// How many blocks it has.
    pub fn len(&self) -> usize {
        self.0.as_ref().map_or(0, |chain| chain.len() as usize)
    }

    /// Whether it has no block.
    pub fn is_empty(&self) -> bool {
        self.0.is_none()
    }

    /// The blocks' places in the slab, in the batch's order.
    pub fn indices(&self) -> impl ExactSizeIterator<Item = u32> + '_ {
        let (links, mut next) = match &self.0 {
            Some(chain) => (&*chain.ledger().links, chain.first()),
            None => (&[][..], 0),
        };
        (0..self.len()).map(move |_| {
            let index = next;
            next = links[index as usize].get();
            index
        })
    }

    /// Adds a [`Block`] or another batch at the end, in constant time.
    ///
    /// # Errors
    /// Hands the blocks back if they are of another slab.
    pub fn append(&mut self, blocks: impl Into<Self>) -> Result<(), Self> {
        match (&mut self.0, blocks.into().0) {
            (Some(chain), Some(other)) => chain.append(other).map_err(|other| Self(Some(other))),
            (Some(_), None) => Ok(()),
            (None, other) => {
                self.0 = other;
                Ok(())
            }
        }
    }

    /// Takes out the first block, in constant time.
    pub fn pop_front(&mut self) -> Option<Block> {
        let (first, rest) = self.0.take()?.split_first();
        self.0 = rest;
        Some(Block(first))
    }
}

impl From<Block> for Batch {
    fn from(block: Block) -> Self {
        Self(Some(block.0))
    }
}

impl fmt::Debug for Block {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Block").field(&self.index()).finish()
    }
}

impl fmt::Debug for SharedBlock {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("SharedBlock").field(&self.index()).finish()
    }
}

impl fmt::Debug for Batch {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_list().entries(self.indices()).finish()
    }
}
