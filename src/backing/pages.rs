//! The pool's pages, and the addresses between them. Nothing here calls the driver.

use std::ops::Range;

use super::{Ranges, bytes_in};
use crate::arena::Joins;
use crate::driver::RawPage;
use crate::error::{Error, reserved_vec};

/// How much there is of a page, or of a view's mapping. A sleep and a job take it through these states.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Presence {
    Present,
    /// Nothing is mapped at its address, and a page's handle means nothing.
    Absent,
    /// A page that exists, and is not mapped.
    Unmapped,
    /// It is mapped, and has yet to be opened to the device.
    Closed,
}

/// A physical page at its own address, where it stays until it is released, or a segment.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Page {
    pub(super) start: u64,
    pub(super) bytes: u64,
    pub(super) handle: RawPage,
    pub(super) presence: Presence,
}

impl Page {
    /// A page with no handle, as a segment is.
    pub(crate) fn at(range: Range<u64>) -> Self {
        let (bytes, presence) = (range.end - range.start, Presence::Present);
        Self { start: range.start, bytes, handle: RawPage(0), presence }
    }

    /// Pages of `page_bytes` that cover `range`, and have yet to be created. The last may be smaller.
    pub(super) fn absent_over(range: Range<u64>, page_bytes: u64) -> impl Iterator<Item = Self> {
        range.clone().step_by(page_bytes as usize).map(move |start| Self {
            presence: Presence::Absent,
            ..Self::at(start..range.end.min(start + page_bytes))
        })
    }

    /// From the start of the first of these pages to the end of the last.
    pub(crate) fn extent(pages: &[Self]) -> Range<u64> {
        pages.first().map_or(0..0, |first| first.start..pages[pages.len() - 1].range().end)
    }

    /// Whether `next` starts where this page ends, and has the same presence.
    pub(super) fn is_followed_by(&self, next: &Self) -> bool {
        self.presence == next.presence && self.range().end == next.start
    }

    pub(super) fn is_mapped(&self) -> bool {
        matches!(self.presence, Presence::Present | Presence::Closed)
    }

    pub(crate) fn range(&self) -> Range<u64> {
        self.start..self.start + self.bytes
    }

    pub(crate) fn bytes(&self) -> u64 {
        self.bytes
    }
}

pub(crate) struct PageTable {
    /// In address order.
    pages: Vec<Page>,
    /// False for a backing of segments.
    is_paged: bool,
    /// The reserved addresses at which the pool makes new pages. Pages from its parent lie elsewhere.
    addresses: Range<u64>,
    /// The memory that children have. No new page may go there, though the table may have no page there.
    leased: Ranges,
    /// New pages go below this. It rises only when they must, so that addresses are reused.
    horizon: u64,
    /// The size of an ordinary page. Only a large page has more.
    page_bytes: u64,
    has_had_large: bool,
    is_even: bool,
}

impl PageTable {
    /// `page_bytes` is the size of an ordinary page, or `None` for a table of segments.
    pub(crate) fn new(
        capacity: usize,
        page_bytes: Option<u64>,
        is_even: bool,
    ) -> Result<Self, Error> {
        Ok(Self {
            pages: reserved_vec(capacity)?,
            is_paged: page_bytes.is_some(),
            addresses: 0..0,
            leased: Ranges::default(),
            horizon: 0,
            page_bytes: page_bytes.unwrap_or(0),
            has_had_large: false,
            is_even,
        })
    }

    pub(crate) fn is_paged(&self) -> bool {
        self.is_paged
    }

    pub(crate) fn leased(&self) -> &Ranges {
        &self.leased
    }

    pub(super) fn leased_mut(&mut self) -> &mut Ranges {
        &mut self.leased
    }

    /// Whether each block must lie on pages of one size.
    pub(crate) fn is_even(&self) -> bool {
        self.is_even
    }

    pub(crate) fn set_addresses(&mut self, addresses: Range<u64>, preferred_bytes: u64) {
        self.horizon = addresses.end.min(addresses.start + preferred_bytes);
        self.addresses = addresses;
    }

    pub(crate) fn addresses(&self) -> Range<u64> {
        self.addresses.clone()
    }

    /// The size of the range in which pages are placed.
    pub(crate) fn open_bytes(&self) -> u64 {
        self.horizon - self.addresses.start
    }

    pub(crate) fn all(&self) -> &[Page] {
        &self.pages
    }

    fn position(&self, address: u64) -> usize {
        self.pages.partition_point(|page| page.start < address)
    }

    fn positions_inside(&self, range: &Range<u64>) -> Range<usize> {
        self.position(range.start)..self.pages.partition_point(|page| page.range().end <= range.end)
    }

    /// The pages that lie wholly inside `range`.
    pub(crate) fn inside(&self, range: &Range<u64>) -> &[Page] {
        self.pages.get(self.positions_inside(range)).unwrap_or_default()
    }

    /// The pages that have any byte in `range`.
    pub(crate) fn overlapping(&self, range: &Range<u64>) -> &[Page] {
        let first = self.pages.partition_point(|page| page.range().end <= range.start);
        self.pages.get(first..self.position(range.end)).unwrap_or_default()
    }

    /// Whether any of these pages, which touch, is a large one. A pool that has large pages has none that
    /// is smaller than an ordinary one, so their number and their extent tell.
    pub(crate) fn has_large(&self, pages: &[Page]) -> bool {
        let extent = Page::extent(pages);
        self.is_paged && extent.end - extent.start > pages.len() as u64 * self.page_bytes
    }

    /// Whether it has ever had a large page.
    pub(crate) fn has_had_large(&self) -> bool {
        self.has_had_large
    }

    pub(super) fn inside_mut(&mut self, range: &Range<u64>) -> &mut [Page] {
        let positions = self.positions_inside(range);
        self.pages.get_mut(positions).unwrap_or_default()
    }

    /// Whether no sleep has left its trace on the pages inside `range`.
    pub(crate) fn is_present(&self, range: &Range<u64>) -> bool {
        self.inside(range).iter().all(|page| page.presence == Presence::Present)
    }

    /// The page that starts at this address.
    pub(super) fn at(&self, start: u64) -> Option<Page> {
        self.pages.get(self.position(start)).copied().filter(|page| page.start == start)
    }

    /// The page that ends at this address.
    pub(crate) fn ending_at(&self, end: u64) -> Option<Page> {
        self.pages[..self.position(end)].last().copied().filter(|page| page.range().end == end)
    }

    /// Where the run of touching pages ends that has this address.
    pub(crate) fn end_of_run(&self, address: u64) -> u64 {
        let pages = self.overlapping(&(address..u64::MAX));
        let run = pages.chunk_by(|one, next| one.range().end == next.start).next();
        run.map_or(address, |run| Page::extent(run).end)
    }

    /// The size of the pages that lie wholly inside `range`, all of which is mapped.
    pub(crate) fn whole_bytes(&self, range: &Range<u64>) -> u64 {
        let extent = Page::extent(self.inside(range));
        extent.end - extent.start
    }

    /// Whether one block may span this address. No block spans two segments, nor in an even pool two
    /// pages of different sizes.
    pub(crate) fn joins(&self, address: u64) -> bool {
        if !self.is_paged {
            return self.at(address).is_none();
        }
        let border = || self.ending_at(address).zip(self.at(address));
        !self.is_even || border().is_none_or(|(below, above)| below.bytes == above.bytes)
    }

    /// Whether a block may span either end of `range`.
    pub(crate) fn joins_of(&self, range: &Range<u64>) -> Joins {
        Joins { before: self.joins(range.start), after: self.joins(range.end) }
    }

    /// Adds pages that follow one another.
    pub(crate) fn insert(&mut self, pages: &[Page]) {
        let (Some(first), Some(last)) = (pages.first(), pages.last()) else { return };
        while self.addresses.contains(&last.start) && self.horizon < last.range().end {
            self.horizon = self.doubled(self.horizon);
        }
        self.has_had_large |= self.has_large(pages);
        let position = self.position(first.start);
        self.pages.extend_from_slice(pages);
        self.pages[position..].rotate_right(pages.len());
    }

    /// Takes out the pages that lie wholly inside `range`.
    pub(super) fn remove(&mut self, range: &Range<u64>) -> impl Iterator<Item = Page> {
        let Range { start, end } = self.positions_inside(range);
        self.pages.drain(start..end.max(start))
    }

    /// Whether neither the pool nor a child has anything mapped in `range`.
    pub(super) fn is_vacant(&self, range: Range<u64>) -> bool {
        self.overlapping(&range).is_empty() && self.leased.overlapping(&range).is_empty()
    }

    /// How many bytes can be mapped from `address` on.
    pub(crate) fn vacant_bytes(&self, address: u64) -> u64 {
        let position = self.position(address);
        let is_inside_page = position > 0 && self.pages[position - 1].range().end > address;
        if is_inside_page || !self.addresses.contains(&address) {
            return 0;
        }
        let next = self.pages.get(position).map_or(u64::MAX, |page| page.start);
        let next_lease = self.leased.after(address).map_or(u64::MAX, |run| run.start);
        next.min(next_lease).min(self.horizon).saturating_sub(address)
    }

    fn doubled(&self, horizon: u64) -> u64 {
        self.addresses.end.min(2 * horizon - self.addresses.start)
    }

    /// Where to start a new run of `bytes`, at a multiple of `align`. The middle of the largest
    /// vacancy leaves it room to grow, and the run before it too.
    pub(crate) fn new_site(&self, bytes: u64, align: u64) -> Option<u64> {
        let mut horizon = self.horizon;
        loop {
            let taken = self.inside(&self.addresses).iter().map(Page::range);
            let (mut start, mut largest) = (self.addresses.start, 0..0);
            for range in taken.chain(std::iter::once(horizon..horizon)) {
                if range.start.saturating_sub(start) > largest.end - largest.start {
                    let gaps = self.leased.gaps_in(start..range.start);
                    largest = gaps.fold(largest, |one, other| {
                        if bytes_in(&other) > bytes_in(&one) { other } else { one }
                    });
                }
                start = range.end;
            }
            let lowest = largest.start.checked_next_multiple_of(align)?;
            if let Some(slack) = largest.end.checked_sub(lowest.checked_add(bytes)?) {
                let is_first = largest.start == self.addresses.start;
                return Some(if is_first { lowest } else { lowest + slack / 2 / align * align });
            }
            if horizon == self.addresses.end {
                return None;
            }
            horizon = self.doubled(horizon);
        }
    }
}
