//! How lanes share memory: which lanes a sweep takes from, how much it leaves, and who takes over.
//!
//! Streams that serve requests one after another need one request's memory between them. So before
//! the pool grows, a lane that misses *sweeps* the other lanes: their free memory becomes unowned. A
//! lane's *turn* is the run of allocations that it makes from one time that it is swept to the next.
//!
//! Sharing costs a miss at each turn, and that is worth it only for a long turn. For example, take four
//! lanes that each need 1 GiB at their peak:
//!
//! - If each serves a whole request of 240 allocations in its turn, they share. The pool holds about
//!   1 GiB, and one allocation in 240 misses.
//! - If one thread moves to another lane at every other allocation, sharing would make half of the
//!   allocations miss. After four such turns each lane [keeps](Activity::is_keeper) its memory. The pool
//!   holds up to 4 GiB, and stops missing.
//! - If four threads allocate at the same time, each lane keeps its memory from the first overlap on.

use super::{Demand, Heuristic, Load, Reach, Tuning};
use crate::lane::Class;

/// A turn of so many allocations is long, since its one miss is under 1% of them.
const LONG_TURN: u64 = 128;
/// A shorter turn counts as long if it was a whole request: one that made four allocations or more, and
/// has left its lane with 128 steps (256 MiB) free. The GPU's work on 256 MiB takes far longer than a miss.
const REQUEST_ALLOCATIONS: u64 = 4;
const REQUEST_STEPS: u64 = 128;
/// Lanes that are empty between their turns would each keep a copy of the same peak. So they may keep
/// their memory only if there are at most so many of them.
const MOST_COPIES: usize = 8;
/// The short turns in a row after which a lane keeps its memory.
const SHORT_TURNS: u32 = 4;

/// A lane keeps its memory while it has credit, and every sweep costs it some. See [`Activity::note_sweep`].
const FULL_CREDIT: u64 = 64;
const IDLE_COST: u64 = 8;

/// What a sweep sees of a lane.
pub(crate) struct LaneState {
    /// The lane's count of all its allocations so far.
    pub(crate) allocations: u64,
    /// What its heaps own, and how much of that is free.
    pub(crate) heap_bytes: u64,
    pub(crate) free_bytes: u64,
    /// How many open lanes have ever missed, this one included.
    pub(crate) lanes: usize,
    /// Whether the pool has spent its budget, and has needed views.
    pub(crate) is_pool_tight: bool,
}

/// What the lanes have done since the last sweep.
#[derive(Clone, Copy)]
pub(crate) struct Traffic {
    /// How many allocations each other lane has made, on average.
    pub(crate) mean_allocations: u64,
    /// Whether some lane other than the recipient has allocated, or is in a miss now.
    pub(crate) are_others_at_work: bool,
}

impl LaneState {
    fn is_empty(&self) -> bool {
        self.free_bytes >= self.heap_bytes / 4 * 3
    }

    /// Whether the lane must share however short its turns are. In a tight pool, memory that a lane keeps
    /// only makes the other lanes map more views.
    fn must_share(&self) -> bool {
        self.is_pool_tight || (self.is_empty() && self.lanes > MOST_COPIES)
    }
}

/// What the misses so far have shown about one lane.
#[derive(Clone, Copy, Default)]
pub(crate) struct Activity {
    largest_miss_bytes: u64,
    /// The lane's count of allocations at the start of the last sweep, and at the end of its last turn.
    at_sweep: u64,
    at_turn_end: u64,
    short_turns: u32,
    credit: u64,
    pub(crate) load: Load,
}

impl Activity {
    pub(crate) fn note_miss(&mut self, bytes: u64, tuning: Tuning) {
        if tuning.class_of(bytes) == Class::Large && self.main_class(tuning) == Class::Small {
            // What the lane did with small blocks is no reason to keep large ones.
            (self.short_turns, self.credit) = (0, 0);
        }
        self.largest_miss_bytes = self.largest_miss_bytes.max(bytes);
    }

    pub(crate) fn has_missed(&self) -> bool {
        self.largest_miss_bytes > 0
    }

    /// The heap that decides whether the lane is a keeper: the large one, unless the lane has only small blocks.
    fn main_class(&self, tuning: Tuning) -> Class {
        tuning.class_of(self.largest_miss_bytes)
    }

    /// Whether sweeps leave the lane's memory alone.
    pub(crate) fn is_keeper(&self) -> bool {
        self.credit > 0
    }

    /// Whether it is a keeper because its turns are short.
    pub(crate) fn alternates(&self) -> bool {
        self.is_keeper() && self.short_turns >= SHORT_TURNS
    }

    /// How a sweep treats the lane's heap of this class.
    pub(crate) fn weight(&self, class: Class, demand: &Demand, tuning: Tuning) -> Weight {
        let heavy_bytes = (demand.peak_bytes() / 64).max(tuning.slack_bytes() / 2);
        match class {
            Class::Small => Weight::Small,
            Class::Large if !self.is_keeper() && self.largest_miss_bytes > heavy_bytes => {
                Weight::Heavy
            }
            Class::Large => Weight::Light,
        }
    }

    /// The take-over rule: whether the lane begins each turn with all the memory that the others have left.
    ///
    /// Its heap then places the turn's blocks just as the last lane's heap did, for one miss a turn.
    /// But the next sweep puts all that memory behind one fence, used or not. On a busy stream the
    /// whole of it would then count as in flight, and the pool would grow by as much at every turn.
    /// A lane whose last two turns were short may be about to become a keeper, and must not keep it all.
    pub(crate) fn takes_over(&self, demand: &Demand, tuning: Tuning) -> bool {
        tuning.heuristics.has(Heuristic::TakeOver)
            && self.weight(Class::Large, demand, tuning) == Weight::Heavy
            && demand.are_streams_idle()
            && self.short_turns < SHORT_TURNS / 2
    }

    /// How many allocations the lane has made since the last sweep, given its count of all so far.
    pub(crate) fn since_sweep(&self, allocations: u64) -> u64 {
        allocations - self.at_sweep
    }

    /// A sweep begins, for this lane or for another.
    ///
    /// A keeper is not swept, so only this shows whether it still needs its memory:
    ///
    /// | the keeper | stops being one |
    /// |---|---|
    /// | was concurrent | after 64 sweeps with no new overlap |
    /// | was concurrent, and only the recipient is still allocating | after 8 sweeps |
    /// | alternates, and is idle | once each other lane has had a long turn |
    /// | alternates, and makes a few allocations between other lanes' misses | once it [must share](LaneState::must_share) |
    ///
    /// Eight sweeps are too few while several lanes are at work. Sixteen growing lanes make that many while
    /// one thread is descheduled or waits for a page, and that thread's lane would have to grow all over again.
    pub(crate) fn note_sweep(&mut self, lane: &LaneState, traffic: Traffic, is_recipient: bool) {
        let allocations = lane.allocations;
        let cost = match (self.since_sweep(allocations), self.alternates()) {
            (_, true) if !is_recipient && lane.must_share() => {
                self.short_turns = 0;
                FULL_CREDIT
            }
            (1..LONG_TURN, true) if !is_recipient => {
                self.credit = FULL_CREDIT;
                0
            }
            (0, true) => (traffic.mean_allocations * FULL_CREDIT / LONG_TURN).max(1),
            (0, false) if !traffic.are_others_at_work => IDLE_COST,
            _ => 1,
        };
        (self.at_sweep, self.credit) = (allocations, self.credit.saturating_sub(cost));
    }

    /// This lane's thread and another have each been allocating at least `bytes` at the same time.
    /// A few small blocks say nothing about a lane's large heap, so they do not make it a keeper.
    pub(crate) fn note_overlap(&mut self, bytes: u64, tuning: Tuning) {
        let is_telling =
            tuning.class_of(bytes) == Class::Large || self.main_class(tuning) == Class::Small;
        if is_telling && tuning.heuristics.has(Heuristic::Concurrency) {
            (self.credit, self.short_turns) = (FULL_CREDIT, 0);
        }
    }

    /// A sweep is about to take from the lane's heap of this class. Says whether the lane keeps its
    /// memory instead, because its turns have been too short.
    pub(crate) fn end_turn(&mut self, class: Class, end: &LaneState, tuning: Tuning) -> bool {
        if class != self.main_class(tuning) || end.allocations == self.at_turn_end {
            return false;
        }
        let allocations =
            end.allocations - std::mem::replace(&mut self.at_turn_end, end.allocations);
        let is_request = allocations >= REQUEST_ALLOCATIONS
            && end.free_bytes >= REQUEST_STEPS * tuning.step_bytes;
        let is_long =
            allocations >= LONG_TURN || (is_request && end.is_empty()) || end.must_share();
        let is_short = !is_long && tuning.heuristics.has(Heuristic::ShortTurns);
        self.short_turns = if is_short { self.short_turns.saturating_add(1) } else { 0 };
        if self.short_turns >= SHORT_TURNS {
            self.credit = FULL_CREDIT;
        }
        self.is_keeper()
    }
}

/// The kinds of heap that a sweep treats differently.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Weight {
    /// The large heap of a lane whose requests are a large part of the pool. A sweep takes every hole.
    Heavy,
    /// The large heap of any other lane. Its memory is seldom worth the misses that taking it would cause.
    Light,
    Small,
}

impl Weight {
    /// The smallest hole that a sweep takes. A hole that stayed behind in a heavy heap would change
    /// where blocks go from pass to pass, and no view would serve twice.
    pub(crate) fn least_bytes(self, tuning: Tuning) -> u64 {
        if self == Self::Heavy { 1 } else { tuning.step_bytes }
    }
}

/// The free memory that one sweep leaves the other lanes, in all, for each weight.
///
/// A search may sweep twice. Its first sweep leaves more, and its second, which comes only if the pool
/// would otherwise grow, leaves 32 MiB for small heaps and 32 MiB for light ones. For example, in a pool
/// that has needed 16 GiB, a light lane with 500 MiB free passes the first sweep and not the second.
pub(crate) struct Allowance {
    left_bytes: [u64; 3],
    /// The part of the allowance that only a first sweep has.
    early_bytes: [u64; 3],
}

impl Allowance {
    /// Memory that is swept from a busy stream can be used only once its fence has passed. So a heavy
    /// lane is swept well before the `ready_bytes` of unowned memory run out.
    pub(crate) fn new(reach: Reach, demand: &Demand, ready_bytes: u64, tuning: Tuning) -> Self {
        if !tuning.heuristics.has(Heuristic::Allowance) {
            return Self { left_bytes: [0; 3], early_bytes: [0; 3] };
        }
        let early_bytes @ [heavy, light, _] = match reach {
            Reach::Surplus => [ready_bytes / 2, demand.peak_bytes() / 16, 0],
            _ => [0; 3],
        };
        Self {
            left_bytes: [heavy, light + tuning.slack_bytes(), tuning.slack_bytes()],
            early_bytes,
        }
    }

    /// Says whether a heap may keep its `bytes` of free memory.
    pub(crate) fn spend(&mut self, weight: Weight, bytes: u64) -> bool {
        let left_bytes = &mut self.left_bytes[weight as usize];
        left_bytes.checked_sub(bytes).inspect(|&left| *left_bytes = left).is_some()
    }

    /// Whether a second sweep would take any of what this one has left.
    pub(crate) fn would_widen(&self) -> bool {
        self.left_bytes.iter().zip(self.early_bytes).any(|(&left_bytes, early)| left_bytes < early)
    }
}
