//! The free ranges of a private pool, for one stream and one class of size.

use std::collections::{BTreeMap, BTreeSet};
use std::ops::Range;

#[derive(Clone, Copy)]
struct Hole {
    end: u64,
    segment: u32,
}

/// Segments are numbered in the order of their making, and holes merge only within a segment.
///
/// Among holes of one size the oldest segment's comes first, whatever its address. Processes that make
/// the same requests then get the same offsets, which NCCL's symmetric memory relies on.
#[derive(Default)]
pub(crate) struct Holes {
    by_start: BTreeMap<u64, Hole>,
    /// Size, segment and start.
    by_size: BTreeSet<(u64, u32, u64)>,
}

impl Holes {
    fn insert(&mut self, Range { start, end }: Range<u64>, segment: u32) {
        if start < end {
            self.by_start.insert(start, Hole { end, segment });
            self.by_size.insert((end - start, segment, start));
        }
    }

    fn remove(&mut self, range: &Range<u64>, segment: u32) {
        self.by_start.remove(&range.start);
        self.by_size.remove(&(range.end - range.start, segment, range.start));
    }

    /// The hole that has `address`, and its segment.
    pub(crate) fn around(&self, address: u64) -> Option<(Range<u64>, u32)> {
        let (&start, hole) = self.by_start.range(..=address).next_back()?;
        (address < hole.end).then_some((start..hole.end, hole.segment))
    }

    /// The smallest hole of at least `bytes`.
    pub(crate) fn best_fit(&self, bytes: u64) -> Option<Range<u64>> {
        self.by_size.range((bytes, 0, 0)..).next().map(|&(bytes, _, start)| start..start + bytes)
    }

    /// Frees a range of `segment`.
    pub(crate) fn give(&mut self, mut range: Range<u64>, segment: u32) {
        for beside in [range.start - 1, range.end] {
            if let Some((hole, _)) = self.around(beside).filter(|(_, other)| *other == segment) {
                self.remove(&hole, segment);
                range = range.start.min(hole.start)..range.end.max(hole.end);
            }
        }
        self.insert(range, segment);
    }

    /// Takes a range if all of it is free, and returns its segment.
    pub(crate) fn take(&mut self, range: &Range<u64>) -> Option<u32> {
        let (hole, segment) = self.around(range.start).filter(|(hole, _)| range.end <= hole.end)?;
        self.remove(&hole, segment);
        self.insert(hole.start..range.start, segment);
        self.insert(range.end..hole.end, segment);
        Some(segment)
    }
}
