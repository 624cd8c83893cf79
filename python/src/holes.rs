//! The free ranges of a private pool, for one stream and one class of size.

use std::collections::{BTreeMap, BTreeSet};
use std::ops::Range;

#[derive(Clone, Copy)]
struct Hole {
    end: u64,
    run: u32,
}

/// A *run* is segments that a block may span, and is known by the number of its first. Holes merge
/// only within a run.
///
/// Among holes of one size the oldest run's comes first, whatever its address. Processes that make
/// the same requests then get the same offsets, which NCCL's symmetric memory relies on.
#[derive(Default)]
pub(crate) struct Holes {
    by_start: BTreeMap<u64, Hole>,
    /// Size, run and start.
    by_size: BTreeSet<(u64, u32, u64)>,
}

impl Holes {
    fn insert(&mut self, Range { start, end }: Range<u64>, run: u32) {
        if start < end {
            self.by_start.insert(start, Hole { end, run });
            self.by_size.insert((end - start, run, start));
        }
    }

    fn remove(&mut self, range: &Range<u64>, run: u32) {
        self.by_start.remove(&range.start);
        self.by_size.remove(&(range.end - range.start, run, range.start));
    }

    /// The hole that has `address`, and its run.
    pub(crate) fn around(&self, address: u64) -> Option<(Range<u64>, u32)> {
        let (&start, hole) = self.by_start.range(..=address).next_back()?;
        (address < hole.end).then_some((start..hole.end, hole.run))
    }

    /// The smallest hole of at least `bytes`.
    pub(crate) fn best_fit(&self, bytes: u64) -> Option<Range<u64>> {
        self.by_size.range((bytes, 0, 0)..).next().map(|&(bytes, _, start)| start..start + bytes)
    }

    /// Frees a range of `run`.
    pub(crate) fn give(&mut self, mut range: Range<u64>, run: u32) {
        for beside in [range.start - 1, range.end] {
            if let Some((hole, _)) = self.around(beside).filter(|(_, other)| *other == run) {
                self.remove(&hole, run);
                range = range.start.min(hole.start)..range.end.max(hole.end);
            }
        }
        self.insert(range, run);
    }

    /// Takes a range if all of it is free, and returns its run.
    pub(crate) fn take(&mut self, range: &Range<u64>) -> Option<u32> {
        let (hole, run) = self.around(range.start).filter(|(hole, _)| range.end <= hole.end)?;
        self.remove(&hole, run);
        self.insert(hole.start..range.start, run);
        self.insert(range.end..hole.end, run);
        Some(run)
    }
}
