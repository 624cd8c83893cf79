//! What a lane's recent misses say about its next one: when memory is worth the misses that it saves.

use super::{Request, Sizes};
use crate::backing::Budget;
use crate::block::ALIGN;

/// The lane's allocations after which one steal is forgotten.
const ALLOCATIONS_PER_STEAL: u64 = 512;
/// The steals that any growth costs, and what doubling the pool costs on top.
const BASE_PRICE: u64 = 4;
const DOUBLING_PRICE: u64 = 64;
/// What a steal counts as while other threads are allocating, since they queue for the lock.
const CONTENDED_STEAL: u64 = 16;

/// The blocks that one look at the quarantine should bring back, for its driver calls to cost little.
const FULL_BATCH: u64 = 32;
/// The short batches in a row after which a heap is lengthened.
const SHORT_BATCHES: u32 = 16;

/// What a lane has put in quarantine since its last miss.
#[derive(Clone, Copy, Default)]
pub(crate) struct Batch {
    pub(crate) blocks: u64,
    pub(crate) bytes: u64,
}

#[derive(Clone, Copy, Default)]
pub(crate) struct History {
    /// Whether another lane has stolen from this one since this one last stole. Only then does its
    /// next steal count, because memory is going back and forth.
    was_stolen_from: bool,
    steals: u64,
    /// The lane's count of allocations, up to which `steals` has been aged.
    aged_to: u64,
    /// How much of its spare memory a search for surplus leaves alone.
    kept_bytes: u64,
    short_batches: u32,
}

fn price(bytes: u64, budget: &Budget) -> u64 {
    DOUBLING_PRICE * bytes / budget.reserved_bytes().max(bytes)
}

impl History {
    /// Whether the lane should grow by `bytes` instead of stealing. If so, this spends the steals that paid for it.
    ///
    /// A steal costs two misses if the other lane wants its memory back, and growth costs memory for
    /// good. So a lane that is stolen from goes on stealing until its recent steals add up to the price of
    /// the memory. Lanes in steady use end up with their own, and a load that moves is not paid for twice.
    pub(crate) fn pays_for_growth(
        &mut self,
        allocations: u64,
        bytes: u64,
        budget: &Budget,
    ) -> bool {
        let forgotten = (allocations - self.aged_to) / ALLOCATIONS_PER_STEAL;
        self.aged_to += forgotten * ALLOCATIONS_PER_STEAL;
        self.steals = self.steals.saturating_sub(forgotten);
        let is_paid =
            budget.room_bytes() >= bytes && self.steals >= BASE_PRICE + price(bytes, budget);
        if is_paid {
            self.steals -= price(bytes, budget);
        }
        is_paid
    }

    pub(crate) fn note_loss(&mut self) {
        self.was_stolen_from = true;
    }

    /// Notes a steal of surplus, after which the lane's heaps have `heap_bytes`.
    pub(crate) fn note_steal(&mut self, heap_bytes: u64, budget: &Budget, is_contended: bool) {
        self.kept_bytes = heap_bytes.min(budget.reserved_bytes() / 16);
        if std::mem::take(&mut self.was_stolen_from) {
            self.steals += if is_contended { CONTENDED_STEAL } else { 1 };
        }
    }

    /// What other lanes leave this one while they can grow: a light lane's memory is not worth the misses.
    pub(crate) fn kept_bytes(&self) -> u64 {
        self.kept_bytes
    }

    /// Notes a miss that the quarantine alone has served, and the batch that the lane put there.
    ///
    /// A lane whose frees all pass through the quarantine must miss to get them back. If many misses
    /// in a row each bring back only a few small blocks, its heap is too short. This then returns a
    /// request that lengthens it, so that misses become rarer.
    pub(crate) fn note_batch(&mut self, batch: Batch, sizes: Sizes) -> Option<Request> {
        let Batch { blocks, bytes } = batch;
        let most_bytes = FULL_BATCH / 2 * sizes.step_bytes;
        let is_short = (1..FULL_BATCH).contains(&blocks)
            && bytes <= blocks * sizes.step_bytes
            && bytes < most_bytes;
        self.short_batches = if is_short { self.short_batches % SHORT_BATCHES + 1 } else { 0 };
        let hole = Request::hole((2 * bytes).min(most_bytes), ALIGN, sizes).optional();
        (self.short_batches == SHORT_BATCHES).then_some(hole)
    }
}
