//! What a pool's policy is tuned with: a few sizes, and rules that a benchmark switches off one at a time.

use crate::MIB;
use crate::lane::Class;

/// The driver holds up every thread's launches while it pins a segment, for about 2 ms at this size.
pub(crate) const PINNED_SEGMENT_BYTES: u64 = 64 * MIB;

/// The most ordinary pages that fit in one large page.
pub(super) const LARGE_PAGE: u64 = 16;

/// A rule that trades memory against misses. The pool is correct without any of them, and
/// `cupool-bench heuristics` shows what each one earns.
#[doc(hidden)]
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Heuristic {
    /// A miss takes other lanes' free memory before the pool grows.
    Sweep,
    /// A pool with no budget uses views, or gives segments back, instead of growing far past what it has needed.
    Ceiling,
    /// A lane whose turn begins gets all the memory that the other lanes have left.
    TakeOver,
    /// A sweep leaves the other lanes a little free memory.
    Allowance,
    /// A lane whose turns are short keeps its memory.
    ShortTurns,
    /// A lane whose thread allocates at the same time as another thread keeps its memory.
    Concurrency,
    /// An idle view that lacks a few pages gets others in their place.
    Mending,
    /// A large request takes a small heap's memory only as the last resort.
    SmallHeap,
    /// A heap is lengthened if its freed blocks are fenced in short batches.
    Pace,
    /// Blocks that a lane allocates one after another, with no free, come to get large pages.
    Loading,
}

impl Heuristic {
    /// Every heuristic.
    pub const ALL: [Self; 10] = [
        Self::Sweep,
        Self::Ceiling,
        Self::TakeOver,
        Self::Allowance,
        Self::ShortTurns,
        Self::Concurrency,
        Self::Mending,
        Self::SmallHeap,
        Self::Pace,
        Self::Loading,
    ];
}

/// The heuristics that a pool follows. By default it follows all of them.
#[derive(Clone, Copy)]
pub(crate) struct Heuristics {
    switched_off: u32,
}

impl Heuristics {
    pub(crate) const ALL: Self = Self { switched_off: 0 };

    pub(crate) fn has(self, heuristic: Heuristic) -> bool {
        self.switched_off & (1 << heuristic as u32) == 0
    }

    pub(crate) fn without(self, heuristic: Heuristic) -> Self {
        Self { switched_off: self.switched_off | 1 << heuristic as u32 }
    }
}

/// The sizes that a pool works in, and the heuristics that it follows.
#[derive(Clone, Copy)]
pub(crate) struct Tuning {
    /// The least that a lane is given at a time, while there is room. It is 2 MiB, or less in a
    /// pool of under 256 MiB.
    pub(crate) step_bytes: u64,
    /// The size of an ordinary page.
    pub(crate) page_bytes: u64,
    pub(crate) has_large_pages: bool,
    /// The size from which a block or a lane's load is *huge*: 4 GiB. See `large.rs`.
    pub(crate) huge_bytes: u64,
    /// A new segment is larger than this only if its first block needs that.
    pub(crate) most_segment_bytes: u64,
    pub(crate) heuristics: Heuristics,
}

impl Tuning {
    /// Blocks under this size go to a lane's small heap.
    pub(crate) fn small_bytes(self) -> u64 {
        self.step_bytes / 2
    }

    /// What a pool holds beyond its needs before it goes to any trouble about it: 32 MiB.
    pub(crate) fn slack_bytes(self) -> u64 {
        16 * self.step_bytes
    }

    pub(crate) fn largest_page_bytes(self) -> u64 {
        self.page_bytes * if self.has_large_pages { LARGE_PAGE } else { 1 }
    }

    pub(crate) fn class_of(self, bytes: u64) -> Class {
        Class::of(bytes, self.small_bytes())
    }
}
