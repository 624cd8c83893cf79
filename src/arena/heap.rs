//! Allocating and freeing in constant time.

use core::iter;

use super::bins::{Bins, Found, bin_of};
use super::list::NIL;
use super::node::{Nodes, SPARE, USED, is_nil};

/// What a heap lacked. Nothing has changed.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
// As wide as an index, so that a result of either stays in two registers.
#[repr(u32)]
pub enum Shortage {
    /// A free block large enough.
    Bytes,
    /// A spare node to record a split.
    Nodes,
}

/// A two-level segregated fit (TLSF) heap over address ranges, with exact splits and immediate
/// merging. It has one owner, and uses no atomics.
///
/// Its nodes form one list in address order, in which gaps stand for what it does not own:
///
/// ```text
/// gap | used | free | used | gap | used | tail | gap
/// ```
///
/// No two free blocks touch. The tail is the free end of the range added last, and may be empty.
/// It is used only when no other block fits, so its size has no say in where a block goes: a
/// workload that made the heap grow fits in it when run again.
///
/// Indices must be ones that this heap returned, with the same `nodes` each time. A wrong one may
/// panic or confuse the heap. [`Arena`](super::Arena) is the simpler, checked form.
#[derive(Debug)]
#[repr(C)]
pub struct Heap {
    pub(super) tail: u32,
    spares: u32,
    pub(super) gaps: u32,
    pub(super) owned_bytes: u64,
    pub(super) bins: Bins,
}

impl Heap {
    /// A heap with no addresses and no nodes.
    pub const fn new() -> Self {
        Self { tail: NIL, spares: NIL, gaps: NIL, owned_bytes: 0, bins: Bins::new() }
    }

    /// The bytes that it owns, free or used.
    pub fn owned_bytes(&self) -> u64 {
        self.owned_bytes
    }

    /// Gives it a node to use.
    #[inline(always)]
    pub fn give_spare(&mut self, nodes: &(impl Nodes + ?Sized), index: u32) {
        let node = nodes.node(index);
        node.state.set(SPARE);
        node.next.set(self.spares);
        self.spares = index;
    }

    /// Takes back a node that it is not using.
    #[inline(always)]
    pub fn take_spare(&mut self, nodes: &(impl Nodes + ?Sized)) -> Option<u32> {
        let index = self.spares;
        (!is_nil(index)).then(|| {
            self.spares = nodes.node(index).next.get();
            index
        })
    }

    /// Whether it has at least `count` spare nodes.
    pub fn has_spares(&self, nodes: &(impl Nodes + ?Sized), count: usize) -> bool {
        chain(nodes, self.spares).take(count).count() == count
    }

    /// Allocates `bytes`, which is not zero, and returns the block's node. Constant time.
    /// Blocks keep any alignment that all ranges and sizes share.
    #[inline(always)]
    pub fn allocate(&mut self, nodes: &(impl Nodes + ?Sized), bytes: u64) -> Result<u32, Shortage> {
        debug_assert!(bytes > 0);
        // Each arm gets its own copy of the split, with only the steps that its kind of block needs.
        match self.find(nodes, bytes, |index| nodes.node(index).bytes() >= bytes, bytes) {
            Some(found @ Found::Newest(_)) => self.take_front(nodes, found, bytes),
            Some(found @ Found::Linked(..)) => self.take_front(nodes, found, bytes),
            Some(found @ Found::Tail(_)) => self.take_front(nodes, found, bytes),
            None => Err(Shortage::Bytes),
        }
    }

    /// As [`allocate`](Self::allocate), at a multiple of `align`, a power of two.
    pub fn allocate_aligned(
        &mut self,
        nodes: &(impl Nodes + ?Sized),
        bytes: u64,
        align: u64,
    ) -> Result<u32, Shortage> {
        let fits = |index| padding(nodes, index, bytes, align).is_some();
        let found = self.find(nodes, bytes, fits, bytes.saturating_add(align - 1));
        self.allocate_from(nodes, found.ok_or(Shortage::Bytes)?.index(), bytes, align)
    }

    /// Allocates at the first aligned address of the free block `index`. Constant time.
    pub fn allocate_from(
        &mut self,
        nodes: &(impl Nodes + ?Sized),
        index: u32,
        bytes: u64,
        align: u64,
    ) -> Result<u32, Shortage> {
        let padding = padding(nodes, index, bytes, align).ok_or(Shortage::Bytes)?;
        self.allocate_at(nodes, index, nodes.node(index).start() + padding, bytes)
    }

    /// Allocates `bytes`, which is not zero, at `start` in the free block `index`. What is left
    /// above keeps that index. Constant time.
    pub fn allocate_at(
        &mut self,
        nodes: &(impl Nodes + ?Sized),
        index: u32,
        start: u64,
        bytes: u64,
    ) -> Result<u32, Shortage> {
        let node = nodes.node(index);
        let fits = node.is_free() && node.end().checked_sub(start).is_some_and(|it| it >= bytes);
        let padding = start.checked_sub(node.start()).filter(|_| fits).ok_or(Shortage::Bytes)?;
        let found = || Found::of(index, nodes.node(index).state.get());
        if padding == 0 {
            return self.take_front(nodes, found(), bytes);
        }
        if !self.has_spares(nodes, 2) {
            return Err(Shortage::Nodes);
        }
        let front = self.take_front(nodes, found(), padding)?;
        let block = self.take_front(nodes, found(), bytes);
        self.free(nodes, front);
        block
    }

    /// A block that `fits`. Every block larger than `sure_bytes` does.
    #[inline(always)]
    fn find(
        &self,
        nodes: &(impl Nodes + ?Sized),
        bytes: u64,
        fits: impl Fn(u32) -> bool,
        sure_bytes: u64,
    ) -> Option<Found> {
        if let found @ Some(_) = self.bins.find_in(nodes, bin_of(bytes), &fits) {
            return found;
        }
        match self.bins.first_above(bin_of(sure_bytes)) {
            None => (self.tail != NIL && fits(self.tail)).then_some(Found::Tail(self.tail)),
            found => found,
        }
    }

    /// Marks the first `bytes` of a free block as used. What is left keeps the block's node.
    #[inline(always)]
    fn take_front(
        &mut self,
        nodes: &(impl Nodes + ?Sized),
        found: Found,
        bytes: u64,
    ) -> Result<u32, Shortage> {
        let (index, node) = (found.index(), nodes.node(found.index()));
        let left_bytes = node.bytes() - bytes;
        if left_bytes == 0 && !matches!(found, Found::Tail(_)) {
            if let Found::Linked(_, bin) = found {
                self.bins.unlink(nodes, index, bin)
            } else {
                self.bins.remove_newest()
            }
            node.state.set(USED);
            return Ok(index);
        }
        let (front, start) = (self.take_spare(nodes).ok_or(Shortage::Nodes)?, node.start());
        nodes.node(front).set_range(start, bytes);
        nodes.node(front).state.set(USED);
        join(nodes, node.before.get(), front);
        join(nodes, front, index);
        node.set_range(start + bytes, left_bytes);
        match found {
            Found::Newest(_) => self.bins.resize_newest(left_bytes),
            Found::Linked(_, bin) => {
                self.bins.unlink(nodes, index, bin);
                self.bins.insert(nodes, index, left_bytes);
            }
            Found::Tail(_) => {}
        }
        Ok(front)
    }

    /// Frees a block, merges it with free neighbours, and returns the result's node. Constant time.
    #[inline(always)]
    pub fn free(&mut self, nodes: &(impl Nodes + ?Sized), index: u32) -> u32 {
        let node = nodes.node(index);
        debug_assert!(node.is_used());
        let (before, after) = (node.before.get(), node.after.get());
        let (left, right) = (nodes.node(before), nodes.node(after));
        // The tail ends its range, so a free block in front is in a bin.
        if left.is_free() {
            self.bins.remove(nodes, before);
            self.absorb(nodes, index, before);
        }
        if !right.is_free() {
            self.bins.insert(nodes, index, node.bytes());
            return index;
        }
        let found = Found::of(after, right.state.get());
        self.absorb(nodes, after, index);
        match found {
            Found::Tail(_) => {}
            Found::Newest(_) => self.bins.resize_newest(right.bytes()),
            Found::Linked(_, bin) => {
                self.bins.unlink(nodes, after, bin);
                self.bins.insert(nodes, after, right.bytes());
            }
        }
        after
    }

    /// Extends the block `index` over the one in front of it, whose node becomes a spare.
    #[inline(always)]
    fn absorb(&mut self, nodes: &(impl Nodes + ?Sized), index: u32, front: u32) {
        let (node, front_node) = (nodes.node(index), nodes.node(front));
        node.set_range(front_node.start(), front_node.bytes() + node.bytes());
        join(nodes, front_node.before.get(), index);
        self.give_spare(nodes, front);
    }

    /// The tail, whatever its size, then every other free block of at least `min_bytes`.
    pub fn free_blocks<'a>(
        &'a self,
        nodes: &'a (impl Nodes + ?Sized),
        min_bytes: u64,
    ) -> impl Iterator<Item = u32> + 'a {
        let binned = (self.bins.blocks_from(nodes, bin_of(min_bytes)))
            .filter(move |&index| nodes.node(index).bytes() >= min_bytes);
        some(self.tail).into_iter().chain(binned)
    }

    /// The size of the largest free block.
    pub fn largest_free_bytes(&self, nodes: &(impl Nodes + ?Sized)) -> u64 {
        self.largest_of_first(nodes, usize::MAX)
    }

    /// The same, looking at no more than `count` blocks of the top bin, whose sizes are within 3%.
    pub(crate) fn largest_of_first(&self, nodes: &(impl Nodes + ?Sized), count: usize) -> u64 {
        let top = self.bins.blocks_from(nodes, self.bins.last()).take(count);
        top.chain(some(self.tail)).map(|index| nodes.node(index).bytes()).max().unwrap_or(0)
    }

    /// Every free and used block, in address order.
    pub fn blocks<'a>(&self, nodes: &'a (impl Nodes + ?Sized)) -> impl Iterator<Item = u32> + 'a {
        let first = chain(nodes, self.gaps).find(|&gap| nodes.node(gap).before.get() == NIL);
        iter::successors(first, |&index| some(nodes.node(index).after.get())).filter(|&index| {
            let node = nodes.node(index);
            node.is_used() || (node.is_free() && node.bytes() > 0)
        })
    }
}

impl Default for Heap {
    fn default() -> Self {
        Self::new()
    }
}

/// The bytes to skip in a free block to reach an aligned address, if `bytes` then fit.
fn padding(nodes: &(impl Nodes + ?Sized), index: u32, bytes: u64, align: u64) -> Option<u64> {
    let node = nodes.node(index);
    let padding = node.start().wrapping_neg() & (align - 1);
    (node.is_free() && bytes <= node.bytes().checked_sub(padding)?).then_some(padding)
}

/// Makes two nodes neighbours by address.
#[inline(always)]
pub(super) fn join(nodes: &(impl Nodes + ?Sized), before: u32, after: u32) {
    nodes.node(before).after.set(after);
    nodes.node(after).before.set(before);
}

pub(super) fn some(index: u32) -> Option<u32> {
    (index != NIL).then_some(index)
}

/// The nodes of a bin, the gaps or the spares.
pub(super) fn chain(nodes: &(impl Nodes + ?Sized), first: u32) -> impl Iterator<Item = u32> + '_ {
    iter::successors(some(first), |&index| some(nodes.node(index).next.get()))
}
