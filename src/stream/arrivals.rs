//! The copies that are still bringing a woken pool's contents back, by address.
//!
//! A wake queues its copies on one stream, and records an event behind each step of them. Work on a buffer
//! needs only the last of the events behind that buffer's bytes. For example:
//!
//! ```text
//! addresses   | layer 0 |  layer 1  | layer 2 |  free  |
//! event       |    0    |   1   |      2      |
//! ```
//!
//! A kernel on layer 0 waits for event 0, one on layer 1 or 2 for event 2, and one on the free memory for nothing.

use std::ops::Range;

use crate::driver::{Driver, Event, Scope, SharedEvent, StreamRef};
use crate::error::Error;
use crate::sync::{AtomicBool, Mutex, Ordering, lock, pause};

pub(crate) const ALL_ADDRESSES: Range<u64> = 0..u64::MAX;

/// The addresses that each of one wake's events stands behind.
#[derive(Default)]
pub(crate) struct Schedule {
    event_count: usize,
    /// Each range has the position of its event. The ranges are in order, and do not overlap.
    ranges: Vec<(Range<u64>, usize)>,
}

impl Schedule {
    pub(crate) fn is_empty(&self) -> bool {
        self.event_count == 0
    }

    /// Adds an event that is later than all the others, and stands behind the copies to `ranges`. Returns the
    /// position at which the caller must [record](Arrivals::record) that event.
    pub(crate) fn add(&mut self, ranges: impl Iterator<Item = Range<u64>>) -> usize {
        let position = self.event_count;
        self.event_count += 1;
        ranges.for_each(|range| self.insert(range, position));
        position
    }

    /// Has `remap`, which is a second mapping of the pages at `source`, wait as `source` does.
    pub(crate) fn add_remap(&mut self, remap: Range<u64>, source: &Range<u64>) {
        if let Some(position) = self.last_for(source) {
            self.insert(remap, position);
        }
    }

    fn insert(&mut self, range: Range<u64>, position: usize) {
        let place = self.ranges.partition_point(|(it, _)| it.start < range.start);
        self.ranges.insert(place, (range, position));
    }

    fn last_for(&self, range: &Range<u64>) -> Option<usize> {
        let later = &self.ranges[self.ranges.partition_point(|(it, _)| it.end <= range.start)..];
        later.iter().take_while(|(it, _)| it.start < range.end).map(|&(_, position)| position).max()
    }
}

struct Books<D: Driver> {
    schedule: Schedule,
    /// The number of calls of `replace`.
    number: u64,
    /// The events behind the steps of the pool's last sleep or wake. Each sleep and wake records them again, and they
    /// last as long as the pool, so that a call which meets a dead driver has none to destroy.
    events: Vec<SharedEvent<D>>,
}

/// The schedule of a wake that has not been finished yet. Its lock is taken last of all.
pub(crate) struct Arrivals<D: Driver> {
    is_pending: AtomicBool,
    books: Mutex<Books<D>>,
}

impl<D: Driver> Arrivals<D> {
    pub(super) fn new() -> Self {
        let books = Books { schedule: Schedule::default(), number: 0, events: Vec::new() };
        Self { is_pending: AtomicBool::new(false), books: Mutex::new(books) }
    }

    /// Records the event at `position` on the pool's own stream. There must be no schedule, and the positions count up
    /// from zero.
    pub(crate) fn record(
        &self,
        scope: &Scope<D>,
        position: usize,
        stream: StreamRef,
    ) -> Result<(), Error> {
        let Books { schedule, events, .. } = &mut *lock(&self.books);
        assert!(schedule.is_empty(), "a wake still needs the events");
        if position == events.len() {
            events.push(SharedEvent::new(scope)?);
        }
        Ok(scope.record_event(events[position].event(), stream)?)
    }

    /// Whether the copies before the event at `position` have finished.
    pub(crate) fn has_passed(&self, scope: &Scope<D>, position: usize) -> Result<bool, Error> {
        Ok(scope.query_event(lock(&self.books).events[position].event())?)
    }

    /// Whether there is a schedule. Its copies may have finished.
    #[inline(always)]
    pub(crate) fn is_pending(&self) -> bool {
        // Acquire: pairs with `replace`, so a thread that finds no schedule is behind the wait for the last copy.
        self.is_pending.load(Ordering::Acquire)
    }

    /// Tells one schedule from the next.
    pub(crate) fn number(&self) -> u64 {
        lock(&self.books).number
    }

    /// The old schedule's copies must have finished.
    pub(crate) fn replace(&self, new: Schedule) {
        let Books { schedule, number, .. } = &mut *lock(&self.books);
        // Release: pairs with `is_pending`.
        self.is_pending.store(!new.is_empty(), Ordering::Release);
        (*schedule, *number) = (new, *number + 1);
    }

    /// Hands `wait` the event behind the copies to `range`, if there are any.
    pub(crate) fn follow<R>(
        &self,
        range: &Range<u64>,
        wait: impl FnOnce(&Event) -> Result<R, Error>,
    ) -> Result<Option<R>, Error> {
        if !self.is_pending() {
            return Ok(None);
        }
        let Books { schedule, events, .. } = &*lock(&self.books);
        schedule.last_for(range).map(|position| wait(events[position].event())).transpose()
    }

    pub(crate) fn has_arrived(&self, scope: &Scope<D>, range: &Range<u64>) -> Result<bool, Error> {
        Ok(self.follow(range, |event| Ok(scope.query_event(event)?))?.unwrap_or(true))
    }

    /// Blocks until no copy to `range` is left.
    pub(crate) fn finish(&self, scope: &Scope<D>, range: &Range<u64>) -> Result<(), Error> {
        let mut round = 0;
        while !self.has_arrived(scope, range)? {
            pause(round);
            round += 1;
        }
        Ok(())
    }
}
