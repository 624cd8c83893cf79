//! Giving pages back to the driver while their addresses stay the pool's, and getting new ones.
//!
//! Each page and each mapping in a view has a presence of its own. So either direction can stop at
//! any error, and be run again or undone.

use std::ops::Range;

use super::Memory;
use crate::backing::{Page, Presence};
use crate::driver::{Driver, DriverResult, Scope};

impl Memory {
    /// The size of the pages that have been evicted. They count as reserved in the budget.
    pub(crate) fn absent_bytes(&self) -> u64 {
        self.absent_bytes
    }

    /// What the pool needs of its budget as it is: the memory that it has not evicted, and its children's shares.
    pub(crate) fn held_bytes(&self) -> u64 {
        self.budget.reserved_bytes() - self.absent_bytes + self.budget.lent_bytes()
    }

    /// The size of the evicted pages that lie wholly inside `range`.
    pub(crate) fn absent_bytes_in(&self, range: &Range<u64>) -> u64 {
        let pages = self.pages.inside(range).iter();
        pages.filter(|page| page.presence == Presence::Absent).map(Page::bytes).sum()
    }

    /// Unmaps and releases the pages that lie wholly inside `range`, in every view too.
    ///
    /// # Safety
    /// No queued work uses them, and none will until they have been restored.
    pub(crate) unsafe fn evict(
        &mut self,
        scope: &Scope<impl Driver>,
        range: &Range<u64>,
    ) -> DriverResult {
        let (driver, extent) = (scope.driver(), Page::extent(self.pages.inside(range)));
        // SAFETY: the caller's promise, and the tables say which mappings exist.
        unsafe {
            for alias in self.views.showing(&extent).filter(|it| it.presence != Presence::Absent) {
                driver.unmap(alias.start, alias.bytes)?;
                alias.presence = Presence::Absent;
            }
            for page in self.pages.inside_mut(range) {
                if page.presence != Presence::Absent {
                    page.give_back(driver)?;
                    self.absent_bytes += page.bytes;
                }
            }
        }
        Ok(())
    }

    /// Maps new pages in place of the evicted ones in `range`, and opens them.
    pub(crate) fn restore(
        &mut self,
        scope: &Scope<impl Driver>,
        range: &Range<u64>,
    ) -> DriverResult {
        let (driver, extent) = (scope.driver(), Page::extent(self.pages.inside(range)));
        for page in self.pages.inside_mut(range).iter_mut().filter(|it| !it.is_mapped()) {
            if page.presence == Presence::Absent {
                page.create(driver)?;
                self.absent_bytes -= page.bytes;
            }
            // SAFETY: the table keeps an evicted page's addresses for it.
            unsafe { page.map(driver)? };
        }
        self.mapper.open_pages(driver, self.pages.inside_mut(range))?;
        for alias in self.views.showing(&extent).filter(|it| it.presence == Presence::Absent) {
            let page = self.pages.at(alias.source).expect("a view shows only the pool's pages");
            // SAFETY: the page is the pool's, and the addresses are a view's and vacant.
            unsafe { driver.map(alias.start, alias.bytes, page.handle)? };
            alias.presence = Presence::Closed;
        }
        self.views.open_restored(|range| self.mapper.open(driver, range))
    }
}
