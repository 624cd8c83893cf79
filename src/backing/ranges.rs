//! A set of addresses.

use std::ops::Range;

use crate::error::{Error, NO_HOST_MEMORY};

/// The addresses that two ranges have in common. The result may end before it starts.
pub(crate) fn overlap(one: &Range<u64>, other: &Range<u64>) -> Range<u64> {
    one.start.max(other.start)..one.end.min(other.end)
}

pub(crate) fn bytes_in(range: &Range<u64>) -> u64 {
    range.end.saturating_sub(range.start)
}

/// Runs of addresses, in order. No two runs touch.
#[derive(Default)]
pub(crate) struct Ranges(Vec<Range<u64>>);

impl FromIterator<Range<u64>> for Ranges {
    fn from_iter<I: IntoIterator<Item = Range<u64>>>(ranges: I) -> Self {
        let (mut ranges, mut set) = (Vec::from_iter(ranges), Self::default());
        ranges.sort_by_key(|range| range.start);
        ranges.iter().for_each(|range| set.insert(range));
        set
    }
}

impl Ranges {
    pub(crate) fn runs(&self) -> &[Range<u64>] {
        &self.0
    }

    pub(crate) fn bytes(&self) -> u64 {
        self.0.iter().map(bytes_in).sum()
    }

    /// The parts of `range` that are in the set, in order.
    pub(crate) fn within(
        &self,
        range: &Range<u64>,
    ) -> impl DoubleEndedIterator<Item = Range<u64>> + use<'_> {
        let range = range.clone();
        self.overlapping(&range).iter().map(move |run| overlap(run, &range))
    }

    pub(crate) fn without(&self, others: &Self) -> Self {
        Self(self.0.iter().flat_map(|run| others.gaps_in(run.clone())).collect())
    }

    /// Gets host memory for so many runs, unless the set has it already.
    pub(super) fn reserve(&mut self, runs: usize) -> Result<(), Error> {
        self.0.try_reserve_exact(runs.saturating_sub(self.0.len())).map_err(|_| NO_HOST_MEMORY)
    }

    /// Whether three more changes need no host memory. Each change adds at most one run.
    pub(super) fn has_room(&self) -> bool {
        self.0.len() + 3 <= self.0.capacity()
    }

    fn positions(&self, range: &Range<u64>) -> Range<usize> {
        let first = self.0.partition_point(|run| run.end <= range.start);
        first..self.0.partition_point(|run| run.start < range.end).max(first)
    }

    /// The runs that have any address in `range`.
    pub(crate) fn overlapping(&self, range: &Range<u64>) -> &[Range<u64>] {
        if range.is_empty() { &[] } else { &self.0[self.positions(range)] }
    }

    /// The first run that ends after this address.
    pub(super) fn after(&self, address: u64) -> Option<&Range<u64>> {
        self.overlapping(&(address..u64::MAX)).first()
    }

    /// `range`, lengthened by the runs that touch or overlap it.
    pub(super) fn around(&self, range: &Range<u64>) -> Range<u64> {
        let near = self.overlapping(&(range.start.saturating_sub(1)..range.end + 1));
        near.iter().fold(range.clone(), |all, run| all.start.min(run.start)..all.end.max(run.end))
    }

    pub(crate) fn insert(&mut self, range: &Range<u64>) {
        if !range.is_empty() {
            let run = self.around(range);
            let positions = self.positions(&run);
            self.0.drain(positions.clone());
            self.0.insert(positions.start, run);
        }
    }

    pub(crate) fn remove(&mut self, range: &Range<u64>) {
        let runs = self.overlapping(range);
        let Some((first, last)) = runs.first().zip(runs.last()) else { return };
        let (rests, positions) =
            ([range.end..last.end, first.start..range.start], self.positions(range));
        self.0.drain(positions.clone());
        for rest in rests.into_iter().filter(|rest| !rest.is_empty()) {
            self.0.insert(positions.start, rest);
        }
    }

    pub(super) fn retain(&mut self, keeps: impl FnMut(&Range<u64>) -> bool) {
        self.0.retain(keeps);
    }

    /// The parts of `range` that are not in the set, in order.
    pub(crate) fn gaps_in(&self, range: Range<u64>) -> impl Iterator<Item = Range<u64>> {
        let runs = self.overlapping(&range);
        let starts = std::iter::once(range.start).chain(runs.iter().map(|run| run.end));
        let ends = runs.iter().map(|run| run.start).chain([range.end]);
        starts.zip(ends).filter(|(start, end)| start < end).map(|(start, end)| start..end)
    }
}

/// The parts of `range` that lie above and below `hole`. Either may be empty.
pub(crate) fn outside(range: Range<u64>, hole: &Range<u64>) -> [Range<u64>; 2] {
    [overlap(&range, &(hole.end..u64::MAX)), overlap(&range, &(0..hole.start))]
}
