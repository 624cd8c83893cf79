//! Free blocks sorted by size: the two-level index of TLSF.

use core::num::NonZero;

use super::list::NIL;
use super::node::{NEWEST, Nodes, is_nil};

/// The largest request that a heap serves, and the most that one heap may own.
pub const MAX_BYTES: u64 = 1 << 47;

/// Each power of two splits into 2^5 bins, so the sizes in one bin differ by about 3% at most.
const STEP_BITS: u32 = 5;
pub(super) const BIN_COUNT: usize = 64 << STEP_BITS;
const WORDS: usize = BIN_COUNT / 64;
/// It counts as lower than every bin.
const NO_BIN: isize = -1;

/// The bin of a size: the place of its leading one, and then the five bits after that. It never
/// falls as the size rises.
#[inline(always)]
pub(super) fn bin_of(bytes: u64) -> usize {
    let place = bytes.checked_ilog2().unwrap_or(0);
    (u64::from(place) << STEP_BITS | bytes.rotate_right(place) >> (64 - STEP_BITS)) as usize
}

/// A free block, and where a search has found it.
#[derive(Clone, Copy)]
pub(super) enum Found {
    Newest(u32),
    /// In this bin.
    Linked(u32, usize),
    Tail(u32),
}

impl Found {
    /// Where the free block with this index and this state is.
    #[inline(always)]
    pub(super) fn of(index: u32, state: u32) -> Self {
        match state {
            bin if bin < NEWEST => Self::Linked(index, bin as usize),
            NEWEST => Self::Newest(index),
            _ => Self::Tail(index),
        }
    }

    pub(super) fn index(self) -> u32 {
        let (Self::Newest(index) | Self::Linked(index, _) | Self::Tail(index)) = self;
        index
    }
}

/// Each bin is a list with its latest block first.
///
/// The block that was inserted last counts as the first of its bin, but is linked in only when
/// another is inserted. Most blocks are split or merged again before that, and so cost no links.
#[derive(Debug)]
#[repr(C)]
pub(super) struct Bins {
    newest: u32,
    /// The bin of `newest`, or [`NO_BIN`] if every block is linked.
    newest_bin: isize,
    /// Bit `w` is set when `words[w]` is not zero.
    summary: u32,
    /// Bit `b % 64` of word `b / 64` is set when bin `b` holds a linked block.
    words: [u64; WORDS],
    heads: [u32; BIN_COUNT],
}

impl Bins {
    pub(super) const fn new() -> Self {
        Self {
            newest: NIL,
            newest_bin: NO_BIN,
            summary: 0,
            words: [0; WORDS],
            heads: [NIL; BIN_COUNT],
        }
    }

    /// The first bin above `bin` that holds a linked block.
    #[inline(always)]
    fn linked_above(&self, bin: usize) -> Option<usize> {
        let here = NonZero::new(self.words[bin / 64] & !1 << (bin % 64));
        let (word, bits) = match here {
            Some(bits) => (bin / 64, bits.get()),
            None => {
                let word = NonZero::new(self.summary & !1 << (bin / 64))?.trailing_zeros() as usize;
                (word, self.words[word])
            }
        };
        Some(word * 64 + NonZero::new(bits)?.trailing_zeros() as usize)
    }

    /// The first of the first two blocks of `bin` that `fits`.
    ///
    /// Tensor sizes repeat, and the textbook search, which starts one bin up, would pass over their
    /// exact fits.
    #[inline(always)]
    pub(super) fn find_in(
        &self,
        nodes: &(impl Nodes + ?Sized),
        bin: usize,
        fits: impl Fn(u32) -> bool,
    ) -> Option<Found> {
        let mut second = self.heads[bin];
        if self.newest_bin == bin as isize {
            if fits(self.newest) {
                return Some(Found::Newest(self.newest));
            }
        } else if is_nil(second) {
            return None;
        } else if fits(second) {
            return Some(Found::Linked(second, bin));
        } else {
            second = nodes.node(second).next.get();
        }
        (!is_nil(second) && fits(second)).then_some(Found::Linked(second, bin))
    }

    /// The first block of the first bin above `bin` that holds one.
    #[inline(always)]
    pub(super) fn first_above(&self, bin: usize) -> Option<Found> {
        match (self.linked_above(bin), self.newest_bin > bin as isize) {
            (Some(linked), true) if self.newest_bin <= linked as isize => {
                Some(Found::Newest(self.newest))
            }
            (Some(linked), _) => Some(Found::Linked(self.heads[linked], linked)),
            (None, true) => Some(Found::Newest(self.newest)),
            (None, false) => None,
        }
    }

    /// The blocks of every bin from `bin` upward, in the order of the search.
    pub(super) fn blocks_from<'a>(
        &'a self,
        nodes: &'a (impl Nodes + ?Sized),
        bin: usize,
    ) -> impl Iterator<Item = u32> + 'a {
        let first = self.find_in(nodes, bin, |_| true).or_else(|| self.first_above(bin));
        core::iter::successors(first.map(Found::index), |&index| {
            let node = nodes.node(index);
            let (bin, next) = match node.state.get() {
                NEWEST => (self.newest_bin as usize, self.heads[self.newest_bin as usize]),
                bin => (bin as usize, node.next.get()),
            };
            if next == NIL { self.first_above(bin).map(Found::index) } else { Some(next) }
        })
    }

    /// The highest bin that holds a block, or zero.
    #[inline]
    pub(super) fn last(&self) -> usize {
        let linked = self
            .summary
            .checked_ilog2()
            .map(|word| word as usize * 64 + self.words[word as usize].ilog2() as usize);
        linked.unwrap_or(0).max(self.newest_bin.max(0) as usize)
    }

    /// Files a block under its size, which marks it free.
    #[inline(always)]
    pub(super) fn insert(&mut self, nodes: &(impl Nodes + ?Sized), index: u32, bytes: u64) {
        if let bin @ ..BIN_COUNT = self.newest_bin as usize {
            self.link(nodes, self.newest, bin);
        }
        nodes.node(index).state.set(NEWEST);
        self.newest = index;
        self.resize_newest(bytes);
    }

    /// Notes a change in the size of the block that was inserted last.
    #[inline(always)]
    pub(super) fn resize_newest(&mut self, bytes: u64) {
        self.newest_bin = bin_of(bytes) as isize;
    }

    #[inline(always)]
    fn link(&mut self, nodes: &(impl Nodes + ?Sized), index: u32, bin: usize) {
        let (node, next) = (nodes.node(index), core::mem::replace(&mut self.heads[bin], index));
        node.state.set(bin as u32);
        node.next.set(next);
        if is_nil(next) {
            self.words[bin / 64] |= 1 << (bin % 64);
            self.summary |= 1 << (bin / 64);
        } else {
            nodes.node(next).previous.set(index);
        }
    }

    /// Takes a block out of its bin. The caller sets its state.
    #[inline(always)]
    pub(super) fn remove(&mut self, nodes: &(impl Nodes + ?Sized), index: u32) {
        match Found::of(index, nodes.node(index).state.get()) {
            Found::Linked(_, bin) => self.unlink(nodes, index, bin),
            _ => self.remove_newest(),
        }
    }

    #[inline(always)]
    pub(super) fn remove_newest(&mut self) {
        self.newest_bin = NO_BIN;
    }

    #[inline(always)]
    pub(super) fn unlink(&mut self, nodes: &(impl Nodes + ?Sized), index: u32, bin: usize) {
        let (node, next) = (nodes.node(index), nodes.node(index).next.get());
        if self.heads[bin] != index {
            nodes.node(node.previous.get()).next.set(next);
            if !is_nil(next) {
                nodes.node(next).previous.set(node.previous.get());
            }
            return;
        }
        self.heads[bin] = next;
        if is_nil(next) {
            self.words[bin / 64] &= !(1 << (bin % 64));
            if self.words[bin / 64] == 0 {
                self.summary &= !(1 << (bin / 64));
            }
        }
    }
}

#[cfg(feature = "std")]
impl Bins {
    /// The highest bin below `bin` that holds a block.
    pub(super) fn last_below(&self, bin: usize) -> Option<usize> {
        let last_in = |word: usize, bits: u64| Some(word * 64 + bits.checked_ilog2()? as usize);
        let linked = last_in(bin / 64, self.words[bin / 64] & !(!0 << (bin % 64))).or_else(|| {
            let word = (self.summary & !(!0 << (bin / 64))).checked_ilog2()? as usize;
            last_in(word, self.words[word])
        });
        linked.max(usize::try_from(self.newest_bin).ok().filter(|&newest| newest < bin))
    }

    /// The bin that holds a node, if any does.
    pub(super) fn bin_holding(&self, nodes: &impl Nodes, index: u32) -> Option<usize> {
        match nodes.node(index).state.get() {
            NEWEST => Some(self.newest_bin as usize),
            bin => (bin < NEWEST).then_some(bin as usize),
        }
    }

    /// The first linked block of a bin, or [`NIL`].
    pub(super) fn head(&self, bin: usize) -> u32 {
        self.heads[bin]
    }
}
