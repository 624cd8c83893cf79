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

    pub(super) fn chain(&self) -> &Chain {
        &self.0
    }

    /// Gives up this share for a chain, which must come back to `from_chain` and not be dropped. Its
    /// link is free to use, as long as no other share of the block is a chain at the same time.
    pub(super) fn into_chain(self) -> Chain {
        // SAFETY: this holder is not dropped, and its share keeps the others from dropping theirs.
        unsafe { ManuallyDrop::new(self).0.alias() }
    }

    /// # Safety
    /// The chain is of one block, and stands for a share that `into_chain` gave up.
    pub(super) unsafe fn from_chain(chain: Chain) -> Self {
        Self(ManuallyDrop::new(chain))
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
/// dropping it returns all its blocks together, lock-free.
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
    pub fn indices(&self) -> impl ExactSizeIterator<Item = u32> + Clone + '_ {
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
        let rest = self.split_off(1);
        std::mem::replace(self, rest).0.map(Block)
    }

    /// Keeps its first `len` blocks, and returns the rest, in time linear in `len`.
    pub fn split_off(&mut self, len: usize) -> Self {
        match &mut self.0 {
            Some(chain) if len > 0 => Self(chain.split_off(len)),
            _ => std::mem::take(self),
        }
    }

    /// Gives back all but its first `len` blocks, such as those of rejected draft tokens.
    pub fn truncate(&mut self, len: usize) {
        drop(self.split_off(len));
    }

    /// Whether it has any of these blocks, all of which exist in its slab.
    pub(super) fn has_any(&mut self, mut indices: impl Iterator<Item = u32>) -> bool {
        let Some(shares) = self.0.as_ref().map(|chain| &chain.ledger().shares) else {
            return false;
        };
        // A block that is not shared has no use for its count. Another thread's mark is on a block that
        // it is about to write, which is no block to copy from either. Relaxed: the marks guard no data.
        let set =
            |mark| self.indices().for_each(|it| shares[it as usize].store(mark, Ordering::Relaxed));
        set(u64::MAX);
        let found = indices.any(|it| shares[it as usize].load(Ordering::Relaxed) == u64::MAX);
        set(0);
        found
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
