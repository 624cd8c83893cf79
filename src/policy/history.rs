//! What the past says about the next miss: when memory is worth the misses that it saves.

use super::{Reach, Request, Sizes};
use crate::block::ALIGN;
use crate::lane::Batch;

/// What a pool has needed, and how its streams behave.
#[derive(Default)]
pub(crate) struct Demand {
    /// The most that has been live, in flight or asked for at one miss.
    most_needed_bytes: u64,
    /// How many more looks must find the streams idle, for the pool to count as calm.
    unrest: u32,
    /// How many more misses must do without foreign memory, for the lanes to count as having their own.
    sharing: u32,
    /// Where the last growth for the large blocks of lanes that take turns ended.
    top: Option<u64>,
}

/// The looks after which a busy stream is forgotten, and the misses after which a shared hole is.
const MEMORY: u32 = 64;

impl Demand {
    pub(crate) fn note_needed(&mut self, bytes: u64) {
        self.most_needed_bytes = self.most_needed_bytes.max(bytes);
    }

    /// A trim has left the pool with `bytes`.
    pub(crate) fn note_trim(&mut self, bytes: u64) {
        self.most_needed_bytes = self.most_needed_bytes.min(bytes);
    }

    /// Notes whether other streams had finished with all the unowned memory.
    pub(crate) fn note_look(&mut self, was_idle: bool) {
        self.unrest = if was_idle { self.unrest.saturating_sub(1) } else { MEMORY };
    }

    /// Notes a miss that unowned memory has served.
    pub(crate) fn note_take(&mut self, is_foreign: bool) {
        self.sharing = if is_foreign { MEMORY } else { self.sharing.saturating_sub(1) };
    }

    pub(crate) fn note_growth(&mut self, end: u64) {
        self.top = Some(end);
    }

    pub(crate) fn top(&self) -> Option<u64> {
        self.top
    }

    pub(crate) fn is_sharing(&self) -> bool {
        self.sharing > 0
    }

    pub(crate) fn is_calm(&self) -> bool {
        self.unrest == 0
    }

    /// How far a pool with no budget grows for want of a hole. Past this it uses views. Each use of
    /// one is a miss, so a lane that `has_many_views` may grow further.
    pub(crate) fn ceiling_bytes(&self, has_many_views: bool, sizes: Sizes) -> u64 {
        let tenths = if has_many_views { 13 } else { 11 };
        self.most_needed_bytes / 10 * tenths + sizes.slack_bytes()
    }
}

/// The kinds of heap that a sweep treats differently.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Weight {
    /// The large heap of a lane that carries the pool's load.
    Heavy,
    /// The large heap of a lane whose requests are a small part of the pool.
    Light,
    Small,
}

impl Weight {
    /// The smallest hole that a sweep takes. Any that stayed behind in a heavy heap would change
    /// where blocks go from pass to pass, and no view would serve twice.
    pub(crate) fn least_bytes(self, sizes: Sizes) -> u64 {
        if self == Self::Heavy { 1 } else { sizes.step_bytes }
    }
}

/// The surplus that one sweep leaves the other lanes, in all, for each weight.
pub(crate) struct Allowance {
    bytes: [u64; 3],
    /// The part of it that a wider sweep would not leave.
    early_bytes: [u64; 3],
}

impl Allowance {
    /// A sweep is what starts a fence ageing, so it must come well before the `ready_bytes` of
    /// unowned memory run out. But a light lane's memory is not worth the misses, until the pool
    /// would have to grow.
    pub(crate) fn new(reach: Reach, demand: &Demand, ready_bytes: u64, sizes: Sizes) -> Self {
        let early_bytes = match reach {
            Reach::Surplus => [ready_bytes / 2, demand.most_needed_bytes / 16, 0],
            _ => [0; 3],
        };
        let [heavy, light, _] = early_bytes;
        Self { bytes: [heavy, light + sizes.slack_bytes(), sizes.slack_bytes()], early_bytes }
    }

    /// Says whether a heap may keep its surplus of `bytes`.
    pub(crate) fn spend(&mut self, weight: Weight, bytes: u64) -> bool {
        let left_bytes = &mut self.bytes[weight as usize];
        left_bytes.checked_sub(bytes).inspect(|&left| *left_bytes = left).is_some()
    }

    /// Whether a wider sweep would take any of what this one has left.
    pub(crate) fn would_widen(&self) -> bool {
        self.bytes.iter().zip(self.early_bytes).any(|(&left_bytes, early)| left_bytes < early)
    }
}

/// How a lane allocates.
///
/// It is *concurrent* if its thread allocates while another's does. Such a lane keeps its own memory,
/// since threads that passed it back and forth would queue for the pool's lock.
#[derive(Clone, Copy, Default)]
pub(crate) struct Activity {
    /// The lane's count of allocations at the last look.
    allocations: u64,
    /// It counts as concurrent until this has run down.
    credit: u32,
    /// The count of allocations by which its uses of views so far will have been rare.
    views_due: u64,
    largest_miss_bytes: u64,
}

/// A lane's credit once it has been seen to be concurrent. Each sweep costs it one, or more if the
/// lane has not allocated since the last.
const FULL_CREDIT: u32 = 64;
const IDLE_COST: u32 = 8;

/// Views are rare if a lane has one in so many allocations, which keeps them out of its 99.9th
/// percentile, apart from a burst of so many.
const ALLOCATIONS_PER_VIEW: u64 = 800;
const VIEWS_IN_A_BURST: u64 = 192;

impl Activity {
    pub(crate) fn note_miss(&mut self, bytes: u64) {
        self.largest_miss_bytes = self.largest_miss_bytes.max(bytes);
    }

    /// That of the lane's large heap.
    pub(crate) fn weight(&self, demand: &Demand, sizes: Sizes) -> Weight {
        let most_bytes = (demand.most_needed_bytes / 64).max(sizes.slack_bytes() / 2);
        if self.largest_miss_bytes > most_bytes { Weight::Heavy } else { Weight::Light }
    }

    pub(crate) fn note_view(&mut self, allocations: u64) {
        let most = allocations + 2 * VIEWS_IN_A_BURST * ALLOCATIONS_PER_VIEW;
        self.views_due = most.min(self.views_due.max(allocations) + ALLOCATIONS_PER_VIEW);
    }

    pub(crate) fn has_many_views(&self, allocations: u64) -> bool {
        self.views_due > allocations + VIEWS_IN_A_BURST * ALLOCATIONS_PER_VIEW
    }

    pub(crate) fn is_concurrent(&self) -> bool {
        self.credit > 0
    }

    /// The look before a miss's sweep.
    pub(crate) fn begin(&mut self, allocations: u64) {
        let is_idle = std::mem::replace(&mut self.allocations, allocations) == allocations;
        self.credit = self.credit.saturating_sub(if is_idle { IDLE_COST } else { 1 });
    }

    /// Whether the lane has allocated since `begin`.
    pub(crate) fn has_changed(&self, allocations: u64) -> bool {
        self.allocations != allocations
    }

    pub(crate) fn note_concurrent(&mut self) {
        self.credit = FULL_CREDIT;
    }
}

/// The blocks that one event should answer for, for the driver's calls to cost little.
const FULL_BATCH: u64 = 16;
/// The short batches in a row after which a heap is lengthened.
const SHORT_BATCHES: u64 = 16;

/// The size of the batches that a lane fences.
#[derive(Default)]
pub(crate) struct Pace {
    short_batches: u64,
    /// How many lengthenings in a row have added nothing. Each doubles the wait for the next.
    futile: u32,
}

impl Pace {
    /// If many batches in a row each have only a few small blocks, the lane's heap is too short.
    /// This then returns a request that lengthens it, so that it needs fewer events.
    pub(crate) fn note_batch(&mut self, batch: Batch, sizes: Sizes) -> Option<Request> {
        let Batch { blocks, bytes } = batch;
        let most_bytes = FULL_BATCH * sizes.step_bytes;
        let is_short = (1..FULL_BATCH).contains(&blocks) && bytes <= blocks * sizes.step_bytes;
        let patience = SHORT_BATCHES << self.futile;
        self.short_batches = if is_short { self.short_batches % patience + 1 } else { 0 };
        let hole = Request::hole((4 * bytes).min(most_bytes), ALIGN, sizes).optional();
        (self.short_batches == patience && 2 * bytes < most_bytes).then_some(hole)
    }

    pub(crate) fn note_lengthening(&mut self, has_added: bool) {
        *self =
            Self { short_batches: 0, futile: if has_added { 0 } else { 32.min(self.futile + 1) } };
    }
}
