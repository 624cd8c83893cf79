//! Looking through a heap a little at a time. The heap may change between two looks, so each one
//! checks the place where the last one stopped.

use core::iter::successors;

use super::bins::{Found, bin_of};
use super::heap::{Heap, chain, some};
use super::list::NIL;
use super::node::{GAP, NEWEST, Nodes, SPARE, TAIL};

/// A free block, and the bin that it was seen in.
#[derive(Clone, Copy)]
pub(crate) struct Binned {
    pub(crate) index: u32,
    bin: usize,
}

impl Heap {
    pub(crate) fn tail(&self) -> Option<u32> {
        some(self.tail)
    }

    /// The size of the tail or of the first block of the top bin, whichever is larger.
    #[inline]
    pub(crate) fn roughly_largest_bytes(&self, nodes: &impl Nodes) -> u64 {
        let top = self.bins.find_in(nodes, self.bins.last(), |_| true).map(Found::index);
        let bytes = |index: Option<u32>| index.map_or(0, |index| nodes.node(index).bytes());
        bytes(top).max(bytes(self.tail()))
    }

    /// The free blocks but for the tail, from the top bin down to that of `least_bytes`. It goes on
    /// `from` a block, or from the next bin if that block has left its own.
    pub(crate) fn largest_first<'a>(
        &'a self,
        nodes: &'a impl Nodes,
        least_bytes: u64,
        from: Option<Binned>,
    ) -> impl Iterator<Item = Binned> + 'a {
        let first_in = |bin| {
            let found = self.bins.find_in(nodes, bin, |_| true);
            found.map(Found::index).map(|index| Binned { index, bin })
        };
        let below = move |bin| first_in(self.bins.last_below(bin)?);
        let first = match from {
            None => first_in(self.bins.last()),
            Some(it) if self.bins.bin_holding(nodes, it.index) == Some(it.bin) => from,
            Some(it) => below(it.bin),
        };
        let next = move |&Binned { index, bin }: &Binned| {
            let node = nodes.node(index);
            let next =
                if node.state.get() == NEWEST { self.bins.head(bin) } else { node.next.get() };
            some(next).map(|index| Binned { index, bin }).or_else(|| below(bin))
        };
        successors(first, next).take_while(move |it| it.bin >= bin_of(least_bytes))
    }

    /// The gaps, `from` one of them or from the first.
    pub(crate) fn gaps_from<'a>(
        &self,
        nodes: &'a impl Nodes,
        from: Option<u32>,
    ) -> impl Iterator<Item = u32> + 'a {
        chain(nodes, from.unwrap_or(self.gaps))
    }

    /// The free blocks that touch a node, but for the tail. One that lies between two gaps counts
    /// only for the gap in front of it.
    pub(crate) fn free_beside<'a>(
        nodes: &'a impl Nodes,
        index: u32,
    ) -> impl Iterator<Item = u32> + 'a {
        let (node, state) = (nodes.node(index), |index| nodes.node(index).state.get());
        let is_between_gaps = |&before: &u32| {
            state(index) == GAP && some(nodes.node(before).before.get()).map(state) == Some(GAP)
        };
        let before = some(node.before.get()).filter(|it| !is_between_gaps(it));
        before.into_iter().chain(some(node.after.get())).filter(move |&it| state(it) < TAIL)
    }

    /// The nodes in address order, gaps too. They begin at the last of `hints` that is still in the
    /// heap and starts at `address` or below, or else at the heap's beginning.
    pub(crate) fn nodes_from<'a, N: Nodes>(
        &self,
        nodes: &'a N,
        hints: &[u32],
        address: u64,
    ) -> impl Iterator<Item = u32> + use<'a, N> {
        let is_behind = |&index: &u32| {
            nodes.node(index).state.get() != SPARE && nodes.node(index).start() <= address
        };
        let first = (hints.iter().copied().rfind(is_behind))
            .or_else(|| chain(nodes, self.gaps).find(|&gap| nodes.node(gap).before.get() == NIL));
        successors(first, |&index| some(nodes.node(index).after.get()))
    }
}
