//! Giving memory back to the driver. After an error, nothing has been lost.

use std::ops::Range;

use super::{Manner, Memory};
use crate::backing::resources::{Kind, Resource};
use crate::backing::{Page, Presence, Supply, bytes_in, segments};
use crate::driver::{Driver, OwnStream, Scope};
use crate::error::{Error, Failure};
use crate::stream::FenceContext;

impl Memory {
    /// Gives the driver what is waiting to go back to it, and unmaps at most so many `pages` from views.
    pub(crate) fn release_due<D: Driver>(
        &mut self,
        context: FenceContext<D>,
        pages: usize,
    ) -> Result<(), Error> {
        if self.manner == Manner::Ready {
            return Ok(());
        }
        self.views.release_retired(context, pages)?;
        self.release_resources(context.0)
    }

    pub(super) fn release_resources(&mut self, scope: &Scope<impl Driver>) -> Result<(), Error> {
        while let Some(position) = self.resources.iter().position(|it| it.block.is_none()) {
            // SAFETY: no block has it, and a block gives it up only once its work has finished.
            unsafe { self.release_resource(scope, position)? };
        }
        Ok(())
    }

    /// Gives up the memory in `range`, which is unowned and finished with. Segments go back at once,
    /// and pages when the job has run.
    pub(crate) fn release<D: Driver>(
        &mut self,
        context @ (scope, streams): FenceContext<D>,
        range: Range<u64>,
    ) -> Result<(), Failure> {
        if self.setup.traits.supply == Supply::Pages {
            return self.stage_release(context, &range);
        }
        assert!(self.unowned.covers(&range, |fence| streams.has_passed(fence)));
        while let Some(&page) = self.pages.inside(&range).last() {
            // SAFETY: that has just been checked.
            unsafe { self.release_page(scope, page)? };
        }
        Ok(())
    }

    /// Releases everything, and passes each step to `attempt`. Says whether all went well. The child of a
    /// fixed pool keeps its leases, to hand them back.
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
                attempt(&mut || self.views.release_first(scope, usize::MAX).map(drop));
            }
            for position in (0..self.pages.all().len()).rev() {
                let page = self.pages.all()[position];
                attempt(
                    &mut || match self.stays_mapped(page) || self.pages.at(page.start).is_none() {
                        true => Ok(()),
                        false => self.release_page(scope, page),
                    },
                );
            }
            for position in (0..self.resources.len()).rev() {
                attempt(&mut || self.release_resource(scope, position));
            }
            for range in self.address_ranges().filter(|it| self.pages.is_vacant(it.clone())) {
                attempt(&mut || {
                    Ok(scope.driver().free_addresses(range.start, bytes_in(&range))?)
                });
            }
        }
        self.pages.all().iter().all(|&page| self.stays_mapped(page))
            && self.resources.is_empty()
            && (!self.setup.is_inside || self.views.all_aliases().is_empty())
    }

    /// Whether a page goes back to a fixed parent as it is, and not to the driver.
    fn stays_mapped(&self, page: Page) -> bool {
        self.setup.is_inside
            && page.presence == Presence::Present
            && self.borrowed_parts(page.range()).next().is_some()
    }

    pub(crate) fn take_own_stream(&mut self) -> Option<OwnStream> {
        self.own_stream.take()
    }

    /// Gives back a page or a segment of the table. After an error it is still there.
    ///
    /// # Safety
    /// No buffer and no queued work uses it, and no view has a mapping of it.
    unsafe fn release_page(&mut self, scope: &Scope<impl Driver>, page: Page) -> Result<(), Error> {
        let (traits, range) = (self.setup.traits, page.range());
        // SAFETY: the caller's promise, and the table lists only what is the pool's.
        unsafe {
            match traits.supply {
                Supply::Pages if page.presence == Presence::Absent => {
                    self.absent_bytes -= page.bytes
                }
                Supply::Pages => self.pages.inside_mut(&range)[0].give_back(scope.driver())?,
                Supply::Segments => segments::free(scope, traits, page.start, self.own_stream())?,
                Supply::Nothing => {}
            }
        }
        self.unowned.remove(&range);
        self.pages.remove(&range).for_each(drop);
        self.count_released(page.bytes);
        Ok(())
    }

    /// # Safety
    /// No buffer and no queued work uses the resource.
    unsafe fn release_resource(
        &mut self,
        scope: &Scope<impl Driver>,
        position: usize,
    ) -> Result<(), Error> {
        let Resource { address, bytes, .. } = self.resources[position];
        // SAFETY: the caller's promise, and the resource is the pool's.
        unsafe {
            match self.resources[position].kind {
                Kind::Segment(traits) => segments::free(scope, traits, address, self.own_stream())?,
                Kind::Page(ref mut page) => page.give_back(scope.driver())?,
            }
        }
        self.resources.swap_remove(position);
        self.count_released(bytes);
        Ok(())
    }

    fn count_released(&mut self, bytes: u64) {
        self.budget.shrink(bytes);
        self.budget.count_trim(bytes);
    }
}
