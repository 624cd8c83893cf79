//! What the policy is asked, on what terms, and what it answers.

use std::ops::{Range, RangeInclusive};

use super::{Demand, Heuristic, Tuning};
use crate::backing::{Budget, Growth, PageTable, Supply, Views};
use crate::block::ALIGN;
use crate::graph::ScratchOwner;
use crate::lane::Class;

/// Which free memory a map shows. A search starts with the cheapest map, and widens its reach until
/// some plan serves.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Reach {
    /// The recipient's own heap, and unowned memory that needs no wait.
    Near,
    /// The same, after a sweep of the lanes that have much surplus.
    Surplus,
    /// The same, after a sweep that leaves the other lanes only a little in all.
    AllSurplus,
    /// The unowned memory on which no stream has work, once the recipient's own large holes have been
    /// added to it. A pool of segments gives this back when it is past its ceiling.
    Outgrown,
    /// Every free byte that needs no wait.
    Finished,
    /// Also what the recipient's stream would have to wait for.
    Busy,
    /// Every free byte on which no stream has work, as the driver or another pool needs it.
    Idle,
}

impl Reach {
    /// Whether the memory is to leave the pool, so that even the recipient's own work must have finished.
    pub(crate) fn is_for_release(self) -> bool {
        matches!(self, Self::Outgrown | Self::Idle)
    }

    /// Whether a map looks into every lane, and at blocks of any size.
    pub(crate) fn is_exhaustive(self) -> bool {
        matches!(self, Self::Finished | Self::Busy | Self::Idle)
    }
}

/// How many of a heap's holes, or of a queue's blocks, a first map lists at least.
const FIRST_DEPTH: u64 = if cfg!(any(loom, fuzzing)) { 2 } else { 64 };

/// How a lease is cut out of the free memory.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Cut {
    /// One run of exactly the request's size.
    Bytes,
    /// One run of whole pages.
    Pages,
    /// The first run of whole pages, of several that add up to the request.
    Scattered,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Goal {
    /// A free block in one of a lane's heaps.
    Hole(Class),
    /// Pages at this address, where a growable block ends.
    Pages { at: u64 },
    /// Pages for one chunk of a resizable slab, whose last page is `beside`.
    Chunk { beside: Option<u64> },
    /// Memory to lease to a child.
    Lease(Cut),
    /// A run that stays free, for later requests.
    Headroom,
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
    /// Whether a take-over may still serve it. A search has at most one.
    pub(crate) may_take_over: bool,
    /// Whether it is the first large request of a lane's turn. Such a request tries a take-over first,
    /// and the lane's own holes second.
    pub(crate) begins_turn: bool,
    /// Whether a view may serve it while the budget still has room.
    pub(crate) spares_growth: bool,
    /// The graph or group whose scratch lane it is for.
    pub(crate) scratch: Option<ScratchOwner>,
    /// Whether the heap should only extend itself. A group's graphs share scratch best in one run.
    pub(crate) is_contiguous: bool,
    /// Whether to give up as soon as the request would cost another lane anything.
    pub(crate) is_optional: bool,
    /// Whether its block should lie on large pages. See `large.rs`.
    pub(crate) wants_large_pages: bool,
    /// Whether the pool has grown for its block.
    pub(crate) has_grown: bool,
    /// False once a split has been impossible, as it is while work is queued on its pages.
    pub(crate) may_split: bool,
}

impl Request {
    pub(crate) fn new(goal: Goal, bytes: u64) -> Self {
        let is_for_lane = matches!(goal, Goal::Hole(_) | Goal::Pages { .. });
        let reach = if is_for_lane { Reach::Near } else { Reach::Idle };
        Self {
            goal,
            bytes,
            align: ALIGN,
            reach,
            steals_first: false,
            depth: 1,
            may_take_over: true,
            begins_turn: false,
            spares_growth: false,
            scratch: None,
            is_contiguous: false,
            is_optional: false,
            wants_large_pages: false,
            has_grown: false,
            may_split: true,
        }
    }

    pub(crate) fn hole(bytes: u64, align: u64, tuning: Tuning) -> Self {
        Self { align, steals_first: true, ..Self::new(Goal::Hole(tuning.class_of(bytes)), bytes) }
    }

    /// The same request as the first of a lane's turn, which starts with a sweep.
    pub(crate) fn beginning_a_turn(self) -> Self {
        Self { begins_turn: true, reach: Reach::Surplus, ..self }
    }

    /// The same request as any other of the turn.
    pub(super) fn within_a_turn(self) -> Self {
        if self.begins_turn {
            Self { begins_turn: false, reach: Reach::Near, ..self }
        } else {
            self
        }
    }

    pub(super) fn optional(self) -> Self {
        Self { is_optional: true, steals_first: false, ..self }
    }

    /// The smallest free block that a map lists. A smaller one can hold neither a page nor the request,
    /// and is listed only if it touches other free memory.
    pub(crate) fn least_bytes(&self, tuning: Tuning, budget: &Budget) -> u64 {
        match self.goal {
            _ if !self.reach.is_exhaustive() => tuning.step_bytes,
            Goal::Hole(_) | Goal::Lease(_) | Goal::Headroom => self.bytes.min(budget.unit_bytes()),
            Goal::Pages { .. } | Goal::Chunk { .. } | Goal::Budget => budget.unit_bytes(),
        }
    }

    /// Whether a map leaves out a small heap of `heap_bytes`, other than the recipient's. A small heap
    /// that loses memory takes as much again at once, from the middle of some large hole. So its memory
    /// is the last resort, unless there is much of it.
    pub(crate) fn spares_small_heap(&self, heap_bytes: u64, tuning: Tuning) -> bool {
        tuning.heuristics.has(Heuristic::SmallHeap)
            && self.depth == 1
            && self.reach != Reach::Idle
            && heap_bytes <= tuning.slack_bytes()
    }

    /// Whether a map has gone far enough down one list of holes, or one queue, with so many blocks of so
    /// many bytes. A first map stops at 64 blocks, once those add up to twice the request. So a miss
    /// does not read the 100,000 holes of a large heap unless the first 64 have not served.
    pub(crate) fn has_listed_enough(&self, blocks: u64, bytes: u64) -> bool {
        blocks / FIRST_DEPTH >= self.depth && bytes / 2 / self.depth >= self.bytes
    }

    /// Where a search that began with this request goes on, when a plan made at `reach` has failed.
    pub(crate) fn after_failure(self, reach: Reach) -> Self {
        let afresh = self.within_a_turn();
        match reach {
            Reach::Surplus | Reach::AllSurplus => Self { steals_first: false, ..afresh },
            _ if self.reach == Reach::Idle || self.is_optional => afresh,
            _ => Self { reach: Reach::Finished, ..afresh },
        }
    }

    /// The request with which a search goes on after a job. The search does not sweep again or take over. A search
    /// that has been releasing idle memory goes back to looking for a hole, where the new room can serve it.
    pub(crate) fn after_job(self) -> Self {
        let reach = match (self.reach, self.goal) {
            (Reach::Surplus | Reach::AllSurplus, _) => Reach::Near,
            (Reach::Idle, Goal::Hole(_)) => Reach::Finished,
            (reach, _) => reach,
        };
        let steals_first = self.steals_first && self.reach == Reach::Near;
        Self { reach, steals_first, may_take_over: false, ..self }
    }

    /// Whether two requests differ only in how far their searches have got.
    pub(crate) fn is_for_same_block(&self, other: &Self) -> bool {
        (self.goal, self.bytes, self.scratch) == (other.goal, other.bytes, other.scratch)
    }

    /// Where the block would end, in a hole that begins at `start`.
    pub(super) fn end_from(&self, start: u64) -> u64 {
        start.next_multiple_of(self.align).saturating_add(self.bytes)
    }
}

/// All that a plan depends on, besides the request and the map.
pub(crate) struct Terms<'a> {
    pub(crate) tuning: Tuning,
    pub(crate) budget: &'a Budget,
    pub(crate) pages: &'a PageTable,
    pub(crate) views: &'a Views,
    pub(crate) supply: Supply,
    /// The retired views that cannot be unmapped yet. They are counted only for a request that `spares_growth`.
    pub(crate) busy_retired_views: usize,
    /// Whether pages may be mapped into views.
    pub(crate) may_map: bool,
    /// Whether the recipient's stream may be made to wait for another.
    pub(crate) can_wait: bool,
    pub(crate) demand: &'a Demand,
    /// Whether a pool of segments keeps to its ceiling. It does unless the caller has set a budget, or the
    /// recipient's stream is capturing.
    pub(crate) has_ceiling: bool,
    /// What [`Activity::takes_over`](super::Activity::takes_over) says of the recipient.
    pub(crate) may_take_over: bool,
    /// Whether there is another lane to sweep, and whether a wider sweep would take more.
    pub(crate) has_other_lanes: bool,
    pub(crate) has_more_surplus: bool,
}

/// The next step of a search.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) enum Plan {
    /// Take this range of free memory. It is empty if only budget was wanted.
    Take(Range<u64>),
    /// Take all the unowned memory that lanes have left, and let the heap place the block.
    TakeOver,
    /// Secure `anchor`, which is a span or is empty, make new pages after it, and look again.
    Extend {
        anchor: Range<u64>,
        growth: Growth,
    },
    /// Make new pages for a view to use, and look again.
    Grow(Growth),
    /// Replace these large pages with ordinary ones if their work has finished, and look again.
    Split(Range<u64>),
    /// Use the idle view at this position, as it is.
    Reuse(usize),
    /// Map free pages of these sizes into a view.
    Map {
        sizes: RangeInclusive<u64>,
    },
    /// Map free pages of these sizes at the end of a growable block, which is this address.
    Lengthen {
        at: u64,
        sizes: RangeInclusive<u64>,
    },
    /// Allocate a segment of `bytes`, or of `least_bytes` if the driver has no more.
    Segment {
        bytes: u64,
        least_bytes: u64,
    },
    /// Give back free memory until at most `level_bytes` are reserved, and look again.
    Release {
        level_bytes: u64,
    },
    /// Make another map, and go on with this request.
    Look(Request),
    /// Work has finished since an earlier map, so the search should begin again.
    StartOver,
    Refuse,
}

impl Plan {
    /// Whether it must wait while another thread's job is running.
    pub(crate) fn changes_pages(&self) -> bool {
        matches!(self, Self::Extend { .. } | Self::Grow(_) | Self::Split(_) | Self::Release { .. })
    }
}
