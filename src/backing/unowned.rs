//! Mapped memory that no lane owns.
//!
//! All memory that changes hands goes by way of this list, with its fence. So a step that fails
//! halfway loses nothing.

use std::ops::Range;

use crate::error::{Error, reserved_vec};
use crate::stream::Fence;

/// Unowned bytes, with the fence behind their last use.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Run {
    pub(crate) start: u64,
    pub(crate) end: u64,
    pub(crate) fence: Fence,
    /// The number of the lane that it came from.
    pub(crate) origin: Option<u32>,
}

/// Runs in address order. Touching runs are one, unless their fences, origins or segments differ.
pub(crate) struct Unowned {
    runs: Vec<Run>,
}

/// The entries that one step of a miss can add without checking again.
const HEADROOM: usize = 4;

impl Unowned {
    pub(super) fn new(capacity: usize) -> Result<Self, Error> {
        Ok(Self { runs: reserved_vec(capacity + HEADROOM)? })
    }

    pub(crate) fn runs(&self) -> &[Run] {
        &self.runs
    }

    pub(crate) fn largest_bytes(&self) -> u64 {
        self.runs.iter().map(|run| run.end - run.start).max().unwrap_or(0)
    }

    pub(crate) fn has_room(&self) -> bool {
        self.has_room_for(0)
    }

    pub(crate) fn has_room_for(&self, more: usize) -> bool {
        self.runs.len() + more + HEADROOM <= self.runs.capacity()
    }

    /// Whether there are so many runs that holes are better left in a heap. Each miss reads every
    /// run, and a heap finds a hole in constant time.
    pub(crate) fn is_crowded(&self) -> bool {
        self.runs.len() >= 256 || !self.has_room()
    }

    fn positions(&self, range: &Range<u64>) -> Range<usize> {
        self.runs.partition_point(|run| run.end <= range.start)
            ..self.runs.partition_point(|run| run.start < range.end)
    }

    /// The runs that overlap `range`.
    pub(crate) fn within(&self, range: &Range<u64>) -> &[Run] {
        self.runs.get(self.positions(range)).unwrap_or_default()
    }

    /// Whether all of `range` is here, with fences that `has_passed`.
    pub(crate) fn covers(&self, range: &Range<u64>, has_passed: impl Fn(Fence) -> bool) -> bool {
        let extend =
            |end, run: &Run| (run.start <= end && has_passed(run.fence)).then_some(run.end);
        self.within(range).iter().try_fold(range.start, extend).is_some_and(|end| end >= range.end)
    }

    /// `joins` says whether a block may span an address.
    pub(super) fn insert(
        &mut self,
        range: Range<u64>,
        fence: Fence,
        origin: Option<u32>,
        joins: impl Fn(u64) -> bool,
    ) {
        debug_assert!(!range.is_empty() && self.within(&range).is_empty());
        let position = self.positions(&range).start;

        self.runs.insert(position, Run { start: range.start, end: range.end, fence, origin });
        for upper in [position + 1, position] {
            if upper > 0 && upper < self.runs.len() {
                let next = self.runs[upper];
                if absorb(&mut self.runs[upper - 1], &next, &joins) {
                    self.runs.remove(upper);
                }
            }
        }
    }

    /// Forgets whatever is unowned in `range`.
    pub(super) fn remove(&mut self, range: &Range<u64>) {
        let (Some(&first), Some(&last)) = (self.within(range).first(), self.within(range).last())
        else {
            return;
        };
        let positions = self.positions(range);
        self.runs.drain(positions.clone());
        for rest in [Run { start: range.end, ..last }, Run { end: range.start, ..first }] {
            if rest.start < rest.end {
                self.runs.insert(positions.start, rest);
            }
        }
    }

    pub(super) fn remove_if(&mut self, mut is_gone: impl FnMut(&Run) -> bool) {
        self.runs.retain(|run| !is_gone(run));
    }

    /// Clears the fences that have passed, and joins the runs that they kept apart. A crowded list
    /// forgets their origins too.
    pub(super) fn clear_fences(
        &mut self,
        has_passed: impl Fn(Fence) -> bool,
        joins: impl Fn(u64) -> bool,
    ) {
        let is_crowded = self.is_crowded();
        for run in self.runs.iter_mut().filter(|run| has_passed(run.fence)) {
            (run.fence, run.origin) = (Fence::PASSED, run.origin.filter(|_| !is_crowded));
        }
        self.runs.dedup_by(|next, run| absorb(run, next, &joins));
    }
}

/// Extends `run` over `next` if they can be one. Of two fences on one stream, the later covers both.
fn absorb(run: &mut Run, next: &Run, joins: &impl Fn(u64) -> bool) -> bool {
    let alike = (run.origin, run.fence.stream) == (next.origin, next.fence.stream)
        && (run.fence == Fence::PASSED) == (next.fence == Fence::PASSED);
    let can_join = run.end == next.start && alike && joins(run.end);
    if can_join {
        run.end = next.end;
        run.fence.tick = run.fence.tick.max(next.fence.tick);
    }
    can_join
}
