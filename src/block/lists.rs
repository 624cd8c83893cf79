//! Lists of blocks, linked through their records, so that freeing needs no storage.

use super::table::BlockLinks;
use super::{BlockId, OwnedBlock, Records};
use crate::arena::{Links, List, NIL};

/// A stack of blocks that has one owner.
#[must_use = "its blocks are lost unless they are freed"]
pub(crate) struct BlockStack(u32);

impl Default for BlockStack {
    fn default() -> Self {
        Self(NIL)
    }
}

impl BlockStack {
    #[inline(always)]
    pub(crate) fn is_empty(&self) -> bool {
        self.0 == NIL
    }

    #[inline]
    pub(crate) fn push(&mut self, records: &Records, block: OwnedBlock) {
        records.indexed().link(block.0.0).set(std::mem::replace(&mut self.0, block.0.0));
    }

    #[inline]
    pub(crate) fn pop(&mut self, records: &Records) -> Option<OwnedBlock> {
        let first = Some(self.0).filter(|&index| index != NIL)?;
        self.0 = records.indexed().link(first).get();
        Some(OwnedBlock(BlockId(first)))
    }

    #[cfg(feature = "sim")]
    pub(crate) fn ids(&self, records: &Records) -> impl Iterator<Item = BlockId> {
        let some = |index| (index != NIL).then_some(BlockId(index));
        std::iter::successors(some(self.0), move |id| some(records.indexed().link(id.0).get()))
    }
}

/// A lock-free stack of blocks, with one flag that changes in the same step as the stack is emptied.
#[derive(Default)]
pub(crate) struct BlockList(List);

impl BlockList {
    /// Whether it was empty a moment ago.
    #[inline(always)]
    pub(crate) fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    /// Returns the flag as it was at the instant of the push. Nothing is touched after that instant.
    #[inline]
    pub(crate) fn push(&self, links: BlockLinks, block: OwnedBlock) -> bool {
        self.0.push(links.indexed(), block.0.0)
    }

    pub(crate) fn take_all(&self, flag: bool) -> BlockStack {
        BlockStack(self.0.detach(flag))
    }
}
