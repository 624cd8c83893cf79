//! Lists of blocks, linked through their records, so that freeing needs no storage.

use super::table::BlockLinks;
use super::{BlockId, Flags, OwnedBlock, Records};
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

    /// Takes out the first block that `suits`, among the first `most`.
    #[inline]
    pub(crate) fn take_first(
        &mut self,
        records: &Records,
        most: usize,
        suits: impl Fn(BlockId) -> bool,
    ) -> Option<OwnedBlock> {
        let (link, mut before) = (|block: BlockId| records.indexed().link(block.0), None);
        for block in chain(records, some(self.0)).take(most) {
            if suits(block) {
                match before {
                    Some(before) => link(before).set(link(block).get()),
                    None => self.0 = link(block).get(),
                }
                return Some(OwnedBlock(block));
            }
            before = Some(block);
        }
        None
    }

    /// Moves all the blocks of `other` here.
    pub(crate) fn append(&mut self, records: &Records, mut other: Self) {
        while let Some(block) = other.pop(records) {
            self.push(records, block);
        }
    }

    pub(crate) fn ids<'a>(&self, records: &'a Records) -> impl Iterator<Item = BlockId> + use<'a> {
        chain(records, some(self.0))
    }
}

fn some(index: u32) -> Option<BlockId> {
    (index != NIL).then_some(BlockId(index))
}

/// A block, and those that follow it on its list.
fn chain(records: &Records, first: Option<BlockId>) -> impl Iterator<Item = BlockId> {
    std::iter::successors(first, move |id| some(records.indexed().link(id.0).get()))
}

/// A view's *parts* are the blocks of its lane's large heap whose bytes it shows. They are a stack
/// that hangs from its record, and belong to whoever has claimed that heap.
impl Records {
    fn first_part(&self, view: BlockId) -> Option<BlockId> {
        Some(self.table().uses(view).first_part()).filter(|&part| part != BlockId::EMPTY)
    }

    pub(crate) fn parts(&self, view: BlockId) -> impl Iterator<Item = BlockId> {
        chain(self, self.first_part(view))
    }

    pub(crate) fn push_part(&self, view: BlockId, part: OwnedBlock) {
        self.indexed().link(part.0.0).set(self.first_part(view).map_or(NIL, |first| first.0));
        self.table().uses(part.0).insert(Flags::PART);
        self.table().uses(view).set_first_part(part.0);
    }

    /// The part that follows `previous`, or with `None` the newest.
    pub(crate) fn part_after(&self, view: BlockId, previous: Option<BlockId>) -> Option<BlockId> {
        previous.map_or_else(|| self.first_part(view), |it| some(self.indexed().link(it.0).get()))
    }

    /// Takes out the part that follows `previous`, which is one of the view's, or with `None` the newest.
    pub(crate) fn take_part(&self, view: BlockId, previous: Option<BlockId>) -> Option<OwnedBlock> {
        let part = self.part_after(view, previous)?;
        let next = self.indexed().link(part.0).get();
        match previous {
            Some(previous) => self.indexed().link(previous.0).set(next),
            None => self.table().uses(view).set_first_part(some(next).unwrap_or(BlockId::EMPTY)),
        }
        self.table().uses(part).remove(Flags::PART);
        Some(OwnedBlock(part))
    }
}

/// A queue of blocks that has one owner. A block can leave from any place in it.
#[must_use = "its blocks are lost unless they are freed"]
pub(crate) struct BlockQueue {
    first: u32,
    last: u32,
}

impl BlockQueue {
    pub(crate) const EMPTY: Self = Self { first: NIL, last: NIL };

    #[inline]
    pub(crate) fn first(&self) -> Option<BlockId> {
        some(self.first)
    }

    /// Its blocks, `from` one of them or from the first.
    pub(crate) fn ids<'a>(
        &self,
        records: &'a Records,
        from: Option<BlockId>,
    ) -> impl Iterator<Item = BlockId> + use<'a> {
        chain(records, from.or(self.first()))
    }

    #[inline]
    fn join(&mut self, records: &Records, before: u32, after: u32) {
        match some(before) {
            Some(before) => records.indexed().link(before.0).set(after),
            None => self.first = after,
        }
        match some(after) {
            Some(after) => records.table().uses(after).set_previous(before),
            None => self.last = before,
        }
    }

    #[inline]
    pub(crate) fn push(&mut self, records: &Records, block: OwnedBlock, to_front: bool) {
        let (before, after) = if to_front { (NIL, self.first) } else { (self.last, NIL) };
        self.join(records, before, block.0.0);
        self.join(records, block.0.0, after);
    }

    /// Takes out a block that is in this queue.
    #[inline]
    pub(crate) fn remove(&mut self, records: &Records, block: BlockId) -> OwnedBlock {
        let before = records.table().uses(block).previous();
        assert!(
            block.0 == some(before).map_or(self.first, |it| records.indexed().link(it.0).get())
        );
        self.join(records, before, records.indexed().link(block.0).get());
        OwnedBlock(block)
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
