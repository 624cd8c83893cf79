//! What is asked for, and on what terms.

use crate::MIB;
use crate::backing::{Budget, PageTable, Supply};
use crate::block::ALIGN;
use crate::lane::Class;

/// How far a map of free memory reaches, from the cheapest to make to the dearest.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Reach {
    /// The recipient's own heap, and unowned memory that needs no wait.
    Near,
    /// Also the large free blocks of other lanes that need no wait.
    Surplus,
    /// Every free byte that needs no wait.
    Finished,
    /// Also what the recipient's stream would have to wait for.
    Busy,
    /// Every free byte on which no stream has work, as the driver or another pool needs it.
    Idle,
}

impl Reach {
    /// Whether a map leaves nothing out for being small, or for being in a lane that is in use.
    pub(crate) fn is_exhaustive(self) -> bool {
        !matches!(self, Self::Near | Self::Surplus)
    }

    /// The smallest free block that a map lists.
    pub(crate) fn least_bytes(self, sizes: Sizes) -> u64 {
        if self.is_exhaustive() { 1 } else { sizes.step_bytes }
    }

    /// Whether a lane's two heaps keep out of each other's memory. They do while the budget has
    /// room, unless the small one has become large.
    pub(crate) fn keeps_heaps_apart(self, small_heap_bytes: u64, budget: &Budget) -> bool {
        !self.is_exhaustive() && small_heap_bytes < (budget.reserved_bytes() / 16).max(32 * MIB)
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Goal {
    /// A free block in one of a lane's heaps.
    Hole(Class),
    /// Pages at this address, where a growable block ends.
    Pages { at: u64 },
    /// A run of the pool's memory, for a child of a fixed pool.
    Run,
    /// Unspent budget, for a child or a dedicated block.
    Budget,
}

/// A request, and how far its search has got.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Request {
    pub(crate) goal: Goal,
    pub(crate) bytes: u64,
    pub(crate) align: u64,
    pub(crate) reach: Reach,
    /// Whether to try other lanes' surplus before growth.
    pub(crate) steals_first: bool,
    /// Whether it is for a scratch lane. A graph has the addresses of such a lane's free blocks, so
    /// their pages never move.
    pub(crate) is_scratch: bool,
    /// Whether the heap should only extend itself. A group's graphs share scratch best in one run.
    pub(crate) is_contiguous: bool,
    /// Whether to give up as soon as the request would cost another lane anything.
    pub(crate) is_optional: bool,
    /// Whether large free pages have yet to be given back, to be replaced with small ones.
    pub(crate) may_shrink: bool,
}

impl Request {
    pub(crate) fn new(goal: Goal, bytes: u64) -> Self {
        let reach =
            if matches!(goal, Goal::Run | Goal::Budget) { Reach::Idle } else { Reach::Near };

        Self {
            goal,
            bytes,
            align: ALIGN,
            reach,
            steals_first: false,
            is_scratch: false,
            is_contiguous: false,
            is_optional: false,
            may_shrink: true,
        }
    }

    pub(crate) fn hole(bytes: u64, align: u64, sizes: Sizes) -> Self {
        Self { align, steals_first: true, ..Self::new(Goal::Hole(sizes.class_of(bytes)), bytes) }
    }

    pub(super) fn optional(self) -> Self {
        Self { is_optional: true, steals_first: false, ..self }
    }

    /// Where a search that began with this request goes on, when a plan made at `reach` has failed.
    pub(crate) fn after_failure(self, reach: Reach) -> Self {
        match reach {
            Reach::Surplus => Self { steals_first: false, ..self },
            _ if self.reach == Reach::Idle || self.is_optional => self,
            _ => Self { reach: Reach::Finished, ..self },
        }
    }

    /// Where the block would end, in a hole that begins at `start`.
    pub(super) fn end_from(&self, start: u64) -> u64 {
        start.next_multiple_of(self.align).saturating_add(self.bytes)
    }
}

/// The sizes that a pool works in.
#[derive(Clone, Copy)]
pub(crate) struct Sizes {
    /// The least that a lane is given at a time, while there is room.
    pub(crate) step_bytes: u64,
    /// The largest page that growth makes.
    pub(crate) page_bytes: u64,
    /// Whether the pool may go over to smaller pages.
    pub(crate) adapts_pages: bool,
}

impl Sizes {
    /// Blocks under this size go to a lane's small heap.
    pub(crate) fn small_bytes(self) -> u64 {
        self.step_bytes / 2
    }

    pub(crate) fn class_of(self, bytes: u64) -> Class {
        Class::of(bytes, self.small_bytes())
    }
}

/// All that a plan depends on, besides the request and the map.
pub(crate) struct Terms<'a> {
    pub(crate) sizes: Sizes,
    pub(crate) budget: &'a Budget,
    pub(crate) pages: &'a PageTable,
    pub(crate) supply: Supply,
    /// The size of new pages now.
    pub(crate) new_page_bytes: u64,
    /// Whether the recipient's stream may be made to wait for another.
    pub(crate) can_wait: bool,
    /// In a pool with no budget: the most that it has had to hold at once.
    pub(crate) most_needed_bytes: Option<u64>,
}
