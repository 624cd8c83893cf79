//! What is asked for, and on what terms.

use crate::backing::{Budget, PageTable, Supply, Views};
use crate::block::ALIGN;
use crate::graph::ScratchOwner;
use crate::lane::Class;

/// How far a map of free memory reaches, from the cheapest to make to the dearest.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Reach {
    /// The recipient's own heap, and unowned memory that needs no wait.
    Near,
    /// The same, after a sweep of the lanes that have much surplus.
    Surplus,
    /// The same, after a sweep that leaves the other lanes only a little in all.
    AllSurplus,
    /// Every free byte that needs no wait.
    Finished,
    /// Also what the recipient's stream would have to wait for.
    Busy,
    /// Every free byte on which no stream has work, as the driver or another pool needs it.
    Idle,
}

impl Reach {
    /// Whether a map looks into every lane, and at blocks of any size.
    pub(crate) fn is_exhaustive(self) -> bool {
        matches!(self, Self::Finished | Self::Busy | Self::Idle)
    }
}

/// How many of a heap's holes, or of a queue's blocks, a first map lists at least.
const FIRST_DEPTH: u64 = if cfg!(any(loom, fuzzing)) { 2 } else { 64 };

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
    /// How many times as far as at first a map goes down each list of blocks.
    pub(crate) depth: u64,
    /// Whether the lane has yet to be offered all that other lanes have left.
    pub(crate) may_take_over: bool,
    /// Whether the lane is beginning a turn, and should take over even if its own heap has a hole.
    pub(crate) is_returning: bool,
    /// Whether a view may serve it while the budget still has room.
    pub(crate) spares_growth: bool,
    /// The graph or group whose scratch lane it is for.
    pub(crate) scratch: Option<ScratchOwner>,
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
            depth: 1,
            may_take_over: true,
            is_returning: false,
            spares_growth: false,
            scratch: None,
            is_contiguous: false,
            is_optional: false,
            may_shrink: true,
        }
    }

    pub(crate) fn hole(bytes: u64, align: u64, sizes: Sizes) -> Self {
        Self { align, steals_first: true, ..Self::new(Goal::Hole(sizes.class_of(bytes)), bytes) }
    }

    pub(crate) fn returning(self, is_returning: bool) -> Self {
        if is_returning { Self { is_returning, reach: Reach::Surplus, ..self } } else { self }
    }

    pub(super) fn optional(self) -> Self {
        Self { is_optional: true, steals_first: false, ..self }
    }

    /// The smallest free block that a map lists for its own sake. It may hold a page, or the request.
    pub(crate) fn least_bytes(&self, sizes: Sizes, budget: &Budget) -> u64 {
        match self.goal {
            _ if !self.reach.is_exhaustive() => sizes.step_bytes,
            Goal::Hole(_) | Goal::Run => self.bytes.min(budget.unit_bytes()),
            Goal::Pages { .. } | Goal::Budget => budget.unit_bytes(),
        }
    }

    /// Whether a map leaves out another heap for small blocks, which has `heap_bytes`. Its memory
    /// is the last resort, unless there is much of it: what it loses, it takes again from the middle
    /// of some large hole.
    pub(crate) fn spares_small_heap(&self, heap_bytes: u64, sizes: Sizes) -> bool {
        self.depth == 1 && self.reach != Reach::Idle && heap_bytes <= sizes.slack_bytes()
    }

    /// Whether a map has gone far enough down one list, with so many blocks of so many bytes.
    pub(crate) fn has_listed_enough(&self, blocks: u64, bytes: u64) -> bool {
        blocks / FIRST_DEPTH >= self.depth && bytes / 2 / self.depth >= self.bytes
    }

    /// Where a search that began with this request goes on, when a plan made at `reach` has failed.
    pub(crate) fn after_failure(self, reach: Reach) -> Self {
        match reach {
            _ if self.is_returning => {
                Self { is_returning: false, reach: Reach::Near, ..self }.after_failure(reach)
            }
            Reach::Surplus | Reach::AllSurplus => Self { steals_first: false, ..self },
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

    /// What a pool holds beyond its needs before it goes to any trouble about it.
    pub(crate) fn slack_bytes(self) -> u64 {
        16 * self.step_bytes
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
    pub(crate) views: &'a Views,
    pub(crate) supply: Supply,
    /// Whether pages may be mapped into views.
    pub(crate) may_map: bool,
    /// The size of new pages now.
    pub(crate) new_page_bytes: u64,
    /// Whether the recipient's stream may be made to wait for another.
    pub(crate) can_wait: bool,
    /// The reserved bytes past which a view is better than growth.
    pub(crate) ceiling_bytes: u64,
    /// Where the last growth for large blocks ended, if the recipient takes turns with other lanes.
    pub(crate) top: Option<u64>,
    /// Whether the recipient is a lane that should get all that others have left, and not only what it asks for.
    pub(crate) may_take_over: bool,
    /// Whether memory has lately gone from one stream to another.
    pub(crate) is_sharing: bool,
    /// Whether there is another lane to sweep, and whether a wider sweep would take more.
    pub(crate) has_other_lanes: bool,
    pub(crate) has_more_surplus: bool,
}
