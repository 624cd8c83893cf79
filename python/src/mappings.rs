//! Which memory lies at which addresses, as the pool's calls to the driver show it.

use std::collections::BTreeMap;
use std::ops::Range;
use std::os::fd::OwnedFd;

use cupool::driver::RawPage;
use rustc_hash::{FxHashMap, FxHashSet};

pub(crate) struct Page {
    pub(crate) handle: RawPage,
    /// The descriptor by which other processes take the page, once it has been exported. An open
    /// descriptor keeps the page's memory, so it is closed when the page is released.
    pub(crate) file: Option<OwnedFd>,
    /// Its own address, which is the first that it was mapped at. Any other is in a view.
    home: Option<u64>,
}

/// A page's mapping, or a segment.
#[derive(Clone, Copy)]
struct Mapping {
    bytes: u64,
    number: Option<u64>,
}

/// A page or segment that the pool has gained or lost.
pub(crate) struct Change {
    pub(crate) range: Range<u64>,
    pub(crate) is_gain: bool,
}

/// The pool knows each page by a number from here, since a host's pages have no handles of their own.
#[derive(Default)]
pub(crate) struct Mappings {
    pages: FxHashMap<u64, Page>,
    last_number: u64,
    by_address: BTreeMap<u64, Mapping>,
    changes: Vec<Change>,
    /// The end of each range of reserved addresses, by its start.
    pub(crate) reservations: BTreeMap<u64, u64>,
}

impl Mappings {
    pub(crate) fn add_page(&mut self, handle: RawPage) -> u64 {
        self.last_number += 1;
        self.pages.insert(self.last_number, Page { handle, file: None, home: None });
        self.last_number
    }

    pub(crate) fn remove_page(&mut self, number: u64) {
        self.pages.remove(&number);
    }

    pub(crate) fn handle(&self, number: u64) -> RawPage {
        self.pages[&number].handle
    }

    pub(crate) fn page_mut(&mut self, number: u64) -> &mut Page {
        self.pages.get_mut(&number).expect("a mapping keeps its page")
    }

    /// Notes a mapping of the page `number`, or a segment.
    pub(crate) fn insert(&mut self, address: u64, bytes: u64, number: Option<u64>) {
        if let Some(page) = number.and_then(|number| self.pages.get_mut(&number)) {
            page.home.get_or_insert(address);
        }
        self.by_address.insert(address, Mapping { bytes, number });
        self.note_change(address, true);
    }

    pub(crate) fn remove(&mut self, address: u64) {
        self.note_change(address, false);
        self.by_address.remove(&address);
    }

    fn note_change(&mut self, address: u64, is_gain: bool) {
        let mapping = self.by_address[&address];
        if self.home(address, mapping) == address {
            self.changes.push(Change { range: address..address + mapping.bytes, is_gain });
        }
    }

    fn home(&self, address: u64, mapping: Mapping) -> u64 {
        mapping.number.and_then(|number| self.pages[&number].home).unwrap_or(address)
    }

    pub(crate) fn take_changes(&mut self) -> Vec<Change> {
        std::mem::take(&mut self.changes)
    }

    /// The mappings and segments that overlap `range`, in address order.
    fn overlapping(&self, range: Range<u64>) -> impl Iterator<Item = (u64, Mapping)> {
        let before = self.by_address.range(..range.start).next_back();
        let before = before.filter(|(start, mapping)| *start + mapping.bytes > range.start);
        before.into_iter().chain(self.by_address.range(range)).map(|(&start, &it)| (start, it))
    }

    /// The addresses of each mapping of a page that overlaps `range`, with the page's number.
    pub(crate) fn pages(&self, range: Range<u64>) -> impl Iterator<Item = (Range<u64>, u64)> {
        self.overlapping(range)
            .filter_map(|(start, it)| Some((start..start + it.bytes, it.number?)))
    }

    /// The addresses of the segment that has `address`.
    pub(crate) fn segment(&self, address: u64) -> Option<Range<u64>> {
        let (start, mapping) = self.overlapping(address..address + 1).next()?;
        mapping.number.is_none().then_some(start..start + mapping.bytes)
    }

    /// Whether some page or segment lies under none of these blocks.
    pub(crate) fn has_any_outside(&self, blocks: impl Iterator<Item = Range<u64>>) -> bool {
        let home = |(start, mapping)| self.home(start, mapping);
        let used: FxHashSet<_> = blocks.flat_map(|it| self.overlapping(it)).map(home).collect();
        self.overlapping(0..u64::MAX).any(|it| !used.contains(&home(it)))
    }

    /// The bytes that a block in a view shows, at their own addresses. Any other block has none.
    pub(crate) fn parts(&self, block: Range<u64>) -> Vec<Range<u64>> {
        let part = |(&start, &mapping): (&u64, &Mapping)| {
            let home = self.home(start, mapping);
            (home != start).then(|| home..home + mapping.bytes.min(block.end - start))
        };
        let mut parts: Vec<_> = self.by_address.range(block.clone()).map_while(part).collect();
        parts.sort_unstable_by_key(|part| part.start);
        parts.dedup_by(|next, run| (run.end == next.start).then(|| run.end = next.end).is_some());
        parts
    }
}
