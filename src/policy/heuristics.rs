//! The policy's optional rules, which a benchmark switches off one at a time.

/// A rule that trades memory against misses. The pool is correct without any of them, and
/// `cupool-bench heuristics` shows what each one earns.
#[doc(hidden)]
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Heuristic {
    /// A miss takes other lanes' free memory before the pool grows.
    Sweep,
    /// A pool with no budget uses views instead of growing far past what it has needed.
    Ceiling,
    /// A lane whose turn begins gets all the memory that the other lanes have left.
    TakeOver,
    Returning,
    Calm,
    /// A sweep leaves the other lanes a little free memory.
    Allowance,
    /// A lane whose thread allocates at the same time as another thread keeps its memory.
    Concurrency,
    /// An idle view that lacks a few pages gets others in their place.
    Mending,
    /// A large request takes a small heap's memory only as the last resort.
    SmallHeap,
    /// A heap is lengthened if its freed blocks are fenced in short batches.
    Pace,
    ManyViews,
    Top,
    Sharing,
}

impl Heuristic {
    /// Every heuristic.
    pub const ALL: [Self; 13] = [
        Self::Sweep,
        Self::Ceiling,
        Self::TakeOver,
        Self::Returning,
        Self::Calm,
        Self::Allowance,
        Self::Concurrency,
        Self::Mending,
        Self::SmallHeap,
        Self::Pace,
        Self::ManyViews,
        Self::Top,
        Self::Sharing,
    ];
}

/// The heuristics that a pool follows. By default it follows all of them.
#[derive(Clone, Copy, Default)]
pub(crate) struct Heuristics {
    switched_off: u32,
}

impl Heuristics {
    pub(crate) fn has(self, heuristic: Heuristic) -> bool {
        self.switched_off & (1 << heuristic as u32) == 0
    }

    pub(crate) fn without(self, heuristic: Heuristic) -> Self {
        Self { switched_off: self.switched_off | 1 << heuristic as u32 }
    }
}
