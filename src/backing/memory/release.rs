//! Giving memory back to the driver. After an error, nothing has been lost.

use std::ops::Range;

use super::Memory;
use crate::backing::resources::{Kind, Resource};
use crate::backing::{Page, Presence, Supply, segments};
use crate::driver::{Driver, OwnStream, Scope};
use crate::error::Error;
use crate::stream::FenceContext;

impl Memory {
    /// Gives the driver what is waiting to go back to it, with at most so many `views`.
    pub(crate) fn release_due<D: Driver>(
        &mut self,
        context: FenceContext<D>,
        views: usize,
    ) -> Result<(), Error> {
        self.views.release_retired(context, views)?;
        self.release_resources(context.0)
    }

    pub(super) fn release_resources(&mut self, scope: &Scope<impl Driver>) -> Result<(), Error> {
        while let Some(position) = self.resources.iter().position(|it| it.block.is_none()) {
            // SAFETY: no block has it, and a block gives it up only once its work has finished.
            unsafe { self.release_resource(scope, position)? };
        }
        Ok(())
    }

    /// Releases the pages in `range`, which is unowned and finished with.
    pub(crate) fn release<D: Driver>(
        &mut self,
        (scope, streams): FenceContext<D>,
        range: Range<u64>,
    ) -> Result<(), Error> {
        assert!(self.unowned.covers(&range, |fence| streams.has_passed(fence)));
        let extent = Page::extent(self.pages.inside(&range));
        // SAFETY: that has just been checked.
        unsafe {
            // The driver frees a page only once its last mapping has gone.
            self.views.unmap_pages(scope.driver(), |alias| extent.contains(&alias.source))?;
            while let Some(&page) = self.pages.inside(&range).last() {
                self.release_page(scope, page)?;
            }
        }
        Ok(())
    }

    /// Releases everything, and passes each step to `attempt`. Says whether nothing is left.
    ///
    /// # Safety
    /// No buffer, queued work or graph uses any of it.
    pub(crate) unsafe fn release_all(
        &mut self,
        scope: &Scope<impl Driver>,
        mut attempt: impl FnMut(&mut dyn FnMut() -> Result<(), Error>),
    ) -> bool {
        // SAFETY: the caller's promise, and addresses are freed only once nothing is mapped in them.
        unsafe {
            for _ in 0..self.views.retire_all() {
                attempt(&mut || self.views.release_first(scope));
            }
            for position in (0..self.pages.all().len()).rev() {
                let page = self.pages.all()[position];
                attempt(&mut || match self.pages.is_vacant(page.range()) {
                    true => Ok(()),
                    false => self.release_page(scope, page),
                });
            }
            for position in (0..self.resources.len()).rev() {
                attempt(&mut || self.release_resource(scope, position));
            }
            let Range { start, end } = self.pages.addresses();
            if self.pages.all().is_empty() && start < end {
                attempt(&mut || Ok(scope.driver().free_addresses(start, end - start)?));
            }
        }
        self.budget.reserved_bytes() == 0
    }

    pub(crate) fn take_own_stream(&mut self) -> Option<OwnStream> {
        self.own_stream.take()
    }

    /// After an error the page is as it was, or is among the resources.
    ///
    /// # Safety
    /// No buffer and no queued work uses the page.
    pub(super) unsafe fn release_page(
        &mut self,
        scope: &Scope<impl Driver>,
        page: Page,
    ) -> Result<(), Error> {
        let (traits, is_absent) = (self.setup.traits, page.presence == Presence::Absent);
        // SAFETY: the caller's promise, and the table lists only what is the pool's.
        unsafe {
            match traits.supply {
                Supply::Pages if is_absent => self.absent_bytes -= page.bytes,
                Supply::Pages if !page.is_mapped() => {}
                Supply::Pages => scope.driver().unmap(page.start, page.bytes)?,
                Supply::Segments => segments::free(scope, traits, page.start, self.own_stream())?,
                Supply::Nothing => {}
            }
            self.unowned.remove(&page.range());
            self.pages.remove(page.start);
            if traits.supply == Supply::Pages && !is_absent {
                let released = scope.driver().release_page(page.handle);
                released.inspect_err(|_| {
                    self.resources.push(Resource::page(Page { start: 0, ..page }))
                })?;
            }
        }
        self.budget.shrink(page.bytes);
        Ok(())
    }

    /// # Safety
    /// No buffer and no queued work uses the resource.
    pub(super) unsafe fn release_resource(
        &mut self,
        scope: &Scope<impl Driver>,
        position: usize,
    ) -> Result<(), Error> {
        let resource @ Resource { address, bytes, .. } = self.resources[position];
        // SAFETY: the caller's promise, and the resource is the pool's.
        unsafe {
            match resource.kind {
                Kind::Segment(traits) => segments::free(scope, traits, address, self.own_stream())?,
                Kind::Page(handle) => {
                    if address != 0 {
                        scope.driver().unmap(address, bytes)?;
                        self.resources[position].address = 0;
                    }
                    scope.driver().release_page(handle)?;
                }
            }
        }
        self.budget.shrink(self.resources.swap_remove(position).bytes);
        Ok(())
    }
}
