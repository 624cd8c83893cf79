//! Giving pages up while their addresses stay the pool's, and getting new ones.
//!
//! Each page and each mapping in a view has a presence of its own. So either direction can stop at
//! any error, and be run again or undone.

use std::ops::Range;

use super::Memory;
use crate::MIB;
use crate::backing::{Page, Presence, Ranges, bytes_in};
use crate::driver::{Driver, DriverResult, Scope};

/// A sleep and a wake go through the pages in steps of this size, so that the driver's calls for one step
/// overlap the copies of another. A step takes about a millisecond to copy.
const STEP_BYTES: u64 = 64 * MIB;

/// In a small family, steps are made smaller until its budget has this many.
const LEAST_STEPS: u64 = 4;

impl Memory {
    /// The size of the pages that have been evicted. They count as reserved in the budget.
    pub(crate) fn absent_bytes(&self) -> u64 {
        self.absent_bytes
    }

    /// What the pool needs of its budget as it is: the memory that it has not evicted, and its children's shares.
    pub(crate) fn held_bytes(&self) -> u64 {
        self.budget.reserved_bytes() - self.absent_bytes + self.budget.lent_bytes()
    }

    /// The sizes of the evicted pages that lie wholly inside `range`.
    pub(crate) fn absent_sizes(&self, range: &Range<u64>) -> impl Iterator<Item = u64> {
        let pages = self.pages.inside(range).iter();
        pages.filter(|page| page.presence == Presence::Absent).map(Page::bytes)
    }

    /// The pages inside `ranges` that the pool has not given up, in address order.
    fn resident(&self, ranges: &Ranges) -> impl DoubleEndedIterator<Item = &Page> {
        let pages = ranges.runs().iter().flat_map(|range| self.pages.inside(range));
        pages.filter(|page| page.presence != Presence::Absent)
    }

    pub(crate) fn resident_bytes(&self, ranges: &Ranges) -> u64 {
        self.resident(ranges).map(Page::bytes).sum()
    }

    /// The last resident pages inside `ranges`, as few as have `bytes` between them.
    pub(crate) fn last_resident(&self, ranges: &Ranges, mut bytes: u64) -> Ranges {
        let is_needed = |page: &&Page| {
            let lacking_bytes = bytes;
            bytes = bytes.saturating_sub(page.bytes);
            lacking_bytes > 0
        };
        self.resident(ranges).rev().take_while(is_needed).map(Page::range).collect()
    }

    /// Cuts the pages inside `ranges` into steps, each of which is a run of whole pages.
    pub(crate) fn steps(&self, ranges: &Ranges) -> Vec<Range<u64>> {
        let step_bytes = STEP_BYTES.min(self.setup.family_bytes / LEAST_STEPS);
        let mut steps = Vec::<Range<u64>>::new();
        for page in ranges.runs().iter().flat_map(|range| self.pages.inside(range)) {
            match steps.last_mut() {
                Some(step)
                    if step.end == page.start && bytes_in(step) + page.bytes <= step_bytes =>
                {
                    step.end += page.bytes
                }
                _ => steps.push(page.range()),
            }
        }
        steps
    }

    /// Unmaps the pages inside `step`, in every view too.
    ///
    /// # Safety
    /// No queued work uses them, and none will until they have been restored.
    pub(crate) unsafe fn unmap_step(
        &mut self,
        scope: &Scope<impl Driver>,
        step: &Range<u64>,
    ) -> DriverResult {
        let driver = scope.driver();
        // SAFETY: the caller's promise, and the tables say which mappings exist.
        unsafe {
            for alias in self.views.showing(step).filter(|it| it.presence != Presence::Absent) {
                driver.unmap(alias.start, alias.bytes)?;
                alias.presence = Presence::Absent;
            }
            self.pages.inside_mut(step).iter_mut().try_for_each(|page| page.unmap(driver))
        }
    }

    /// Gives the driver the pages inside `step` that [`unmap_step`](Self::unmap_step) has unmapped.
    pub(crate) fn release_step(
        &mut self,
        scope: &Scope<impl Driver>,
        step: &Range<u64>,
    ) -> DriverResult {
        let pages = self.pages.inside_mut(step).iter_mut();
        for page in pages.filter(|page| page.presence == Presence::Unmapped) {
            // SAFETY: the page is mapped nowhere, since its mappings in views go before its own.
            unsafe { page.give_back(scope.driver())? };
            self.absent_bytes += page.bytes;
        }
        Ok(())
    }

    /// Takes the unmapped pages inside `step` whose sizes are among `sizes`, and strikes those sizes off. The pages
    /// must go to another pool's [`adopt_pages`](Self::adopt_pages).
    pub(crate) fn take_pages(&mut self, step: &Range<u64>, sizes: &mut Vec<u64>) -> Vec<Page> {
        let pages = self.pages.inside_mut(step).iter_mut();
        let take = |page: &mut Page| {
            sizes.swap_remove(sizes.iter().position(|&bytes| bytes == page.bytes)?);
            self.absent_bytes += page.bytes;
            Some(std::mem::replace(page, Page { presence: Presence::Absent, ..*page }))
        };
        pages.filter(|page| page.presence == Presence::Unmapped).filter_map(take).collect()
    }

    /// Puts another pool's pages in the place of evicted pages inside `step`, which have the same sizes.
    pub(crate) fn adopt_pages(&mut self, step: &Range<u64>, pages: Vec<Page>) {
        for Page { bytes, handle, .. } in pages {
            let fits = |it: &&mut Page| it.presence == Presence::Absent && it.bytes == bytes;
            let page = self.pages.inside_mut(step).iter_mut().find(fits);
            let page = page.expect("the sizes are those of evicted pages");
            (page.handle, page.presence) = (handle, Presence::Unmapped);
            self.absent_bytes -= bytes;
        }
    }

    /// Replaces the evicted pages inside `range` with as few large ones as will do, also evicted. Says whether
    /// that has changed any.
    pub(crate) fn enlarge_absent(&mut self, range: &Range<u64>) -> bool {
        let (pages, page_bytes) = (self.pages.inside(range), self.setup.largest_page_bytes);
        let extent = Page::extent(pages);
        // One mapping cannot span two reservations.
        let mut reservations = self.address_ranges().chain(self.borrowed_parts(extent.clone()));
        let is_in_one = reservations.any(|it| it.start <= extent.start && extent.end <= it.end);
        drop(reservations);
        let is_due = pages.len() as u64 > bytes_in(&extent).div_ceil(page_bytes)
            && self.absent_sizes(&extent).sum::<u64>() == bytes_in(&extent)
            && is_in_one
            && !self.is_remapped(&extent);
        if is_due {
            self.pages.remove(&extent).for_each(drop);
            self.pages.insert(&Vec::from_iter(Page::absent_over(extent, page_bytes)));
        }
        is_due
    }

    /// Maps pages in place of the evicted ones inside `step`, and opens them.
    pub(crate) fn restore(
        &mut self,
        scope: &Scope<impl Driver>,
        step: &Range<u64>,
    ) -> DriverResult {
        let driver = scope.driver();
        for page in self.pages.inside_mut(step).iter_mut().filter(|it| !it.is_mapped()) {
            if page.presence == Presence::Absent {
                page.create(driver)?;
                self.absent_bytes -= page.bytes;
            }
            // SAFETY: the table keeps an evicted page's addresses for it.
            unsafe { page.map(driver)? };
        }
        self.mapper.open_pages(driver, self.pages.inside_mut(step))?;
        for alias in self.views.showing(step).filter(|it| it.presence == Presence::Absent) {
            let page = self.pages.at(alias.source).expect("a view shows only the pool's pages");
            // SAFETY: the page is the pool's, and the addresses are a view's and vacant.
            unsafe { driver.map(alias.start, alias.bytes, page.handle)? };
            alias.presence = Presence::Closed;
        }
        self.views.open_restored(|range| self.mapper.open(driver, range))
    }
}
