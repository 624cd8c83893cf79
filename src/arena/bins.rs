//! Free blocks sorted by size: the two-level index of TLSF.

use static_assertions::const_assert;

use super::list::NIL;
use super::node::{NEWEST, Nodes};

/// The largest request that a heap serves, and the most that one heap may own.
pub const MAX_BYTES: u64 = 1 << 47;

/// Each power of two splits into 2^5 bins, so the sizes in one bin differ by about 3% at most.
const STEP_BITS: u32 = 5;
const WORDS: usize = 32;
pub(super) const BIN_COUNT: usize = WORDS * 64;
/// The bin of empty blocks, which are never filed.
const NO_BIN: u32 = 0;

// The search looks one bin, and then one word, past the largest size.
const_assert!(bin_of(u64::MAX) as usize + 64 < BIN_COUNT);

/// The bin of a size. It never falls as the size rises.
#[inline(always)]
pub(super) const fn bin_of(bytes: u64) -> u32 {
    let shift = (bytes | 1 << STEP_BITS).ilog2() - STEP_BITS;
    (shift << STEP_BITS) + (bytes >> shift) as u32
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
    newest_bin: u32,
    /// Bit `w` is set when `words[w]` is not zero.
    summary: u64,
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

    #[inline(always)]
    fn linked_head(&self, bin: u32) -> u32 {
        self.heads[bin as usize % BIN_COUNT]
    }

    /// The first bin from `bin` upward that holds a linked block.
    #[inline(always)]
    fn linked_from(&self, bin: u32) -> Option<u32> {
        let word = bin / 64;
        let here = self.words[word as usize % WORDS] >> (bin % 64);
        if here != 0 {
            return Some(bin + here.trailing_zeros());
        }
        let above = self.summary >> word >> 1;
        if above == 0 {
            return None;
        }
        let word = word + 1 + above.trailing_zeros();
        Some(word * 64 + self.words[word as usize % WORDS].trailing_zeros())
    }

    /// The first of the first two blocks of `bin` that `fits`.
    ///
    /// Tensor sizes repeat, and the textbook search, which starts one bin up, would pass over their
    /// exact fits.
    #[inline(always)]
    pub(super) fn find_in(
        &self,
        nodes: &(impl Nodes + ?Sized),
        bin: u32,
        fits: impl Fn(u32) -> bool,
    ) -> Option<u32> {
        let mut second = self.linked_head(bin);
        if self.newest_bin == bin {
            if fits(self.newest) {
                return Some(self.newest);
            }
        } else if second == NIL {
            return None;
        } else if fits(second) {
            return Some(second);
        } else {
            second = nodes.node(second).next.get();
        }
        (second != NIL && fits(second)).then_some(second)
    }

    /// The first block of the first bin above `bin` that holds one.
    #[inline(always)]
    pub(super) fn first_above(&self, bin: u32) -> Option<u32> {
        let is_newest_above = self.newest_bin > bin;
        match self.linked_from(bin + 1) {
            Some(linked) if !is_newest_above || linked < self.newest_bin => {
                Some(self.linked_head(linked))
            }
            _ => is_newest_above.then_some(self.newest),
        }
    }

    /// The blocks of every bin from `bin` upward, in the order of the search.
    pub(super) fn blocks_from<'a>(
        &'a self,
        nodes: &'a (impl Nodes + ?Sized),
        bin: u32,
    ) -> impl Iterator<Item = u32> + 'a {
        core::iter::successors(self.first_above(bin.saturating_sub(1)), |&index| {
            let node = nodes.node(index);
            let (bin, next) = match node.state.get() {
                NEWEST => (self.newest_bin, self.linked_head(self.newest_bin)),
                bin => (bin, node.next.get()),
            };
            if next == NIL { self.first_above(bin) } else { Some(next) }
        })
    }

    /// The highest bin that holds a block, or zero.
    pub(super) fn last(&self) -> u32 {
        let linked =
            self.summary.checked_ilog2().map(|word| word * 64 + self.words[word as usize].ilog2());
        linked.unwrap_or(NO_BIN).max(self.newest_bin)
    }

    /// Files a block under its size, which is not zero. That marks it free.
    #[inline(always)]
    pub(super) fn insert(&mut self, nodes: &(impl Nodes + ?Sized), index: u32, bytes: u64) {
        if self.newest_bin != NO_BIN {
            self.link(nodes, self.newest, self.newest_bin);
        }
        nodes.node(index).state.set(NEWEST);
        (self.newest, self.newest_bin) = (index, bin_of(bytes));
    }

    #[inline(always)]
    fn link(&mut self, nodes: &(impl Nodes + ?Sized), index: u32, bin: u32) {
        let (node, bin) = (nodes.node(index), bin % BIN_COUNT as u32);
        let next = core::mem::replace(&mut self.heads[bin as usize], index);
        node.state.set(bin);
        node.previous.set(NIL);
        node.next.set(next);
        if next == NIL {
            self.words[bin as usize / 64] |= 1 << (bin % 64);
            self.summary |= 1 << (bin / 64);
        } else {
            nodes.node(next).previous.set(index);
        }
    }

    /// Takes a block out of its bin. The caller sets its state.
    #[inline(always)]
    pub(super) fn remove(&mut self, nodes: &(impl Nodes + ?Sized), index: u32) {
        let node = nodes.node(index);
        if node.state.get() == NEWEST {
            self.newest_bin = NO_BIN;
            return;
        }
        let (bin, previous, next) =
            (node.state.get() as usize % BIN_COUNT, node.previous.get(), node.next.get());
        if next != NIL {
            nodes.node(next).previous.set(previous);
        }
        if previous != NIL {
            nodes.node(previous).next.set(next);
            return;
        }
        self.heads[bin] = next;
        if next == NIL {
            self.words[bin / 64] ^= 1 << (bin % 64);
            if self.words[bin / 64] == 0 {
                self.summary ^= 1 << (bin / 64);
            }
        }
    }
}
