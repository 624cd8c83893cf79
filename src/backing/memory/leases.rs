//! Mapped memory that passes between a parent and its child, with no driver call.
//!
//! A *lease* is a range of the parent's memory that the child has. The memory stays at its addresses, and
//! the entries of its pages or segments go along with it. A page with bytes on both sides is in both tables,
//! and each pool notes which of those bytes are *foreign* to it. For example, a parent with three pages of
//! 32 MiB leases 40 MiB:
//!
//! ```text
//! MiB               0         32      56  64        96
//! parent's table    |  page 0  |  page 1  |                foreign: 56 to 64    leased: 56 to 96
//! child's table                |  page 1  |  page 2  |     foreign: 32 to 56    borrowed: 56 to 96
//! ```
//!
//! A pool releases, evicts or remaps a page only if it has all of the page's bytes. So the child may do as it
//! likes with page 2, whose only entry it has, and neither pool can change page 1.

use std::ops::Range;

use super::Memory;
use crate::backing::{Page, Presence, bytes_in, overlap};
use crate::driver::{Driver, Scope};
use crate::error::{Error, Failure, Table};
use crate::stream::Fence;

impl Memory {
    /// Gets host memory for the books of leases, when the pool first has a parent or a child.
    pub(crate) fn reserve_for_family(&mut self) -> Result<(), Error> {
        let runs = self.setup.blocks as usize + 8;
        let mut sets = [&mut self.foreign, &mut self.borrowed, self.pages.leased_mut()].into_iter();
        sets.try_for_each(|set| set.reserve(runs))
    }

    /// The runs of the pool's own bytes, in order. Each lies on one segment, or on pages that are all alike.
    pub(crate) fn own_runs(&self) -> impl Iterator<Item = Range<u64>> {
        let is_one_run = |one: &Page, next: &Page| {
            self.pages.is_paged() && one.is_followed_by(next) && one.bytes == next.bytes
        };
        let runs = self.pages.all().chunk_by(is_one_run);
        runs.flat_map(|pages| self.foreign.gaps_in(Page::extent(pages)))
    }

    /// The parts of `range` that are not foreign.
    pub(crate) fn own_parts(&self, range: Range<u64>) -> impl Iterator<Item = Range<u64>> {
        self.foreign.gaps_in(range)
    }

    /// The parts of `range` that came from the parent.
    pub(crate) fn borrowed_parts(
        &self,
        range: Range<u64>,
    ) -> impl DoubleEndedIterator<Item = Range<u64>> {
        self.borrowed.within(&range)
    }

    /// Whether the two pools open their pages to the same devices.
    pub(crate) fn has_same_access(&self, other: &Self) -> bool {
        self.mapper == other.mapper
    }

    /// Whether any view has a mapping of a page with bytes in `range`.
    pub(crate) fn is_remapped(&self, range: &Range<u64>) -> bool {
        let extent = Page::extent(self.pages.overlapping(range));
        self.views.all_aliases().iter().any(|alias| extent.contains(&alias.source))
    }

    /// The pages of which the pool would have no byte left, if it gave up `range`.
    fn leaving(&self, range: &Range<u64>) -> Range<u64> {
        let touched = Page::extent(self.pages.overlapping(range));
        Page::extent(self.pages.inside(&overlap(&self.foreign.around(range), &touched)))
    }

    /// Unmaps from the pool's views the pages that would leave its table with `range`.
    ///
    /// # Panics
    /// Unless the range is unowned, and its fences `has_passed`.
    pub(crate) fn unmap_leaving(
        &mut self,
        scope: &Scope<impl Driver>,
        range: &Range<u64>,
        has_passed: impl Fn(Fence) -> bool,
    ) -> Result<(), Error> {
        assert!(self.unowned.covers(range, has_passed));
        let leaving = self.leaving(range);
        // SAFETY: the range is unowned and finished with. The rest of those pages left earlier, and memory
        // with work on it leaves only if no view maps its pages.
        Ok(unsafe { self.views.unmap_pages(scope.driver(), |it| leaving.contains(&it.source)) }?)
    }

    /// Fails unless both pools have the entries for `range` to pass from this one to the other.
    pub(crate) fn check_pass(&self, to: &Self, range: &Range<u64>) -> Result<(), Failure> {
        let has_room = |it: &Self| {
            [&it.foreign, &it.borrowed, it.pages.leased()].iter().all(|set| set.has_room())
        };
        if !(has_room(self) && has_room(to)) {
            return Err(Failure::Full(Table::Blocks));
        }
        self.check_runs()?;
        to.check_entries(self.pages.overlapping(range).len())
    }

    /// Passes some of the pool's bytes, which no lane has, to another pool as unowned memory behind `fence`.
    fn pass(&mut self, to: &mut Self, range: &Range<u64>, fence: Fence) {
        let (leaving, pages) = (self.leaving(range), self.pages.overlapping(range));
        assert!(pages.iter().all(|page| page.presence == Presence::Present));
        assert!(!self.is_remapped(&leaving), "a view shows a page that is leaving");
        // Only the first and the last page can have bytes that the other pool has already.
        let is_shared = |page: &Page| usize::from(to.pages.at(page.start).is_some());
        let new = &pages[pages.first().map_or(0, is_shared)..];
        let new = &new[..new.len() - new.last().map_or(0, is_shared)];
        to.pages.insert(new);
        to.foreign.insert(&Page::extent(new));
        to.foreign.remove(range);
        to.add_unowned(range.clone(), fence, None);

        self.unowned.remove(range);
        self.foreign.insert(range);
        self.foreign.remove(&leaving);
        self.pages.remove(&leaving).for_each(drop);
    }

    /// Leases `range` to a child, whose share grows by as much. `fence` is one of the child's.
    pub(crate) fn lease(&mut self, child: &mut Self, range: &Range<u64>, fence: Fence) {
        self.pass(child, range, fence);
        self.pages.leased_mut().insert(range);
        child.borrowed.insert(range);
        self.budget.lease(&mut child.budget, bytes_in(range));
    }

    /// Takes back borrowed memory from a child, whose share shrinks by as much. `fence` is one of this pool's.
    pub(crate) fn end_lease(&mut self, child: &mut Self, range: &Range<u64>, fence: Fence) {
        child.pass(self, range, fence);
        self.pages.leased_mut().remove(range);
        child.borrowed.remove(range);
        self.budget.end_lease(&mut child.budget, bytes_in(range));
    }

    /// Frees the addresses of the leases whose pages a child has given back to the driver.
    pub(crate) fn forget_released(&mut self, child: &mut Self) {
        // The pages of a job are in no table, and nor are those that the driver has refused to release.
        if child.check_no_job().is_err() || child.resources.iter().any(|it| it.block.is_none()) {
            return;
        }
        let (pages, leased) = (&child.pages, self.pages.leased_mut());
        child.borrowed.retain(|run| {
            let stays = !pages.is_vacant(run.clone());
            if !stays {
                leased.remove(run);
            }
            stays
        });
    }
}
