//! The open lanes that can allocate memory from under a search.
//!
//! A map sees the lanes one after another, so it can miss memory that was free all along, now in one
//! lane and now in another. A search therefore watches these lanes, and pauses them if it must.

use crate::driver::Driver;
use crate::gather::Recipient;
use crate::pool::{Core, LaneTable, Shared};

/// Dropping it lets paused lanes go on.
pub(super) struct Rivals<'a, D: Driver> {
    shared: &'a Shared<D>,
    recipient: Recipient<'a>,
    /// Their allocations and rounds of their quarantines in all, when the watch began.
    allocations: Option<u64>,
    are_paused: bool,
}

impl<'a, D: Driver> Rivals<'a, D> {
    pub(super) fn new(shared: &'a Shared<D>, recipient: Recipient<'a>) -> Self {
        Self { shared, recipient, allocations: None, are_paused: false }
    }

    fn cores(&self, lanes: &LaneTable) -> impl Iterator<Item = &Core<D>> {
        let is_rival = |&lane: &_| {
            // A growable block may grow on one thread while its lane allocates on another.
            self.recipient.is_heap_of(lane)
                || (self.recipient.may_take_from(&self.shared.config, lanes, lane)
                    && lanes.spare_bytes(lane) > 0)
        };
        lanes.open_lanes().filter(is_rival).map(|lane| self.shared.core(lane))
    }

    /// Each count is read under its claim, so that a map sees every free that came before.
    fn count(&self, lanes: &LaneTable) -> u64 {
        let count = |core: &Core<D>| {
            let heaps = core.heaps();
            core.handed_out() + heaps.quarantine().own_rounds()
        };
        self.cores(lanes).map(count).sum()
    }

    /// Begins a watch, unless one is under way.
    pub(super) fn watch(&mut self, lanes: &LaneTable) {
        self.allocations = self.allocations.or_else(|| Some(self.count(lanes)));
    }

    /// Ends a watch.
    pub(super) fn have_allocated(&mut self, lanes: &LaneTable) -> bool {
        self.allocations.take().is_some_and(|before| before != self.count(lanes))
    }

    /// Sends the rivals' allocations to the pool's lock. A thread can still finish the allocation that it is in,
    /// and one that read the flag just too early, so the rivals outrun a search only a few more times.
    pub(super) fn pause(&mut self, lanes: &LaneTable) {
        self.are_paused = true;
        self.cores(lanes).for_each(|core| core.set_paused(true));
    }

    /// Ends any watch, and lets paused lanes go on.
    pub(super) fn resume(&mut self) {
        self.allocations = None;
        if std::mem::take(&mut self.are_paused) {
            self.shared.cores().iter().for_each(|core| core.set_paused(false));
        }
    }
}

impl<D: Driver> Drop for Rivals<'_, D> {
    fn drop(&mut self) {
        self.resume();
    }
}
