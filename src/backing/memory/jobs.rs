//! Staging and finishing the pool's [`Job`], under its lock.

use std::ops::Range;

use super::Memory;
use crate::backing::resources::Resource;
use crate::backing::{Job, Page, Presence};
use crate::driver::{Driver, Scope};
use crate::error::{Error, Failure};
use crate::stream::{Fence, FenceContext};

/// New pages side by side.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Growth {
    pub(crate) at: u64,
    pub(crate) bytes: u64,
    /// So many of the first bytes are in pages of `large_page_bytes`, of which the last may be shorter.
    /// The rest are in the pool's ordinary pages.
    pub(crate) large_bytes: u64,
    pub(crate) large_page_bytes: u64,
}

impl Growth {
    /// Growth by ordinary pages only.
    pub(crate) fn ordinary(at: u64, bytes: u64) -> Self {
        Self { at, bytes, large_bytes: 0, large_page_bytes: 1 }
    }
}

impl Memory {
    /// Fails while another thread is running the job. The budget's room and the table of pages are
    /// then about to change.
    pub(crate) fn check_no_job(&self) -> Result<(), Failure> {
        if self.job.is_some() { Ok(()) } else { Err(Failure::Paging) }
    }

    fn job_mut(&mut self) -> Result<&mut Job, Failure> {
        self.job.as_mut().ok_or(Failure::Paging)
    }

    pub(crate) fn has_staged(&self) -> bool {
        self.job.as_ref().is_some_and(|job| !job.pages.is_empty())
    }

    /// Stages new pages. They will be unowned memory.
    pub(crate) fn stage_growth(
        &mut self,
        scope: &Scope<impl Driver>,
        Growth { at, bytes, large_bytes, large_page_bytes }: Growth,
    ) -> Result<(), Failure> {
        self.check_no_job()?;
        // An earlier job at this address may have failed to undo its mappings.
        self.release_resources(scope)?;
        let page_bytes = self.setup.page_bytes;
        let count =
            large_bytes.div_ceil(large_page_bytes) + (bytes - large_bytes).div_ceil(page_bytes);
        self.check_entries(count as usize)?;
        assert!(!self.has_staged() && self.pages.is_vacant(at..at + bytes));
        self.has_regrown |= self.budget.is_frozen();
        self.job_mut()?.add_new(at..at + large_bytes, large_page_bytes);
        self.job_mut()?.add_new(at + large_bytes..at + bytes, page_bytes);
        Ok(())
    }

    /// Stages the release of the pages in `range`, which is unowned and finished with. Until the job has
    /// run, the budget has room that the driver cannot yet give.
    pub(super) fn stage_release<D: Driver>(
        &mut self,
        (scope, streams): FenceContext<D>,
        range: &Range<u64>,
    ) -> Result<(), Failure> {
        self.check_no_job()?;
        assert!(self.unowned.covers(range, |fence| streams.has_passed(fence)));
        let extent = Page::extent(self.pages.inside(range));
        streams.arrivals().finish(scope, &extent)?;
        // The driver frees a page only once its last mapping has gone.
        // SAFETY: the pages are unowned and finished with, as has just been checked.
        unsafe { self.views.unmap_pages(scope.driver(), |it| extent.contains(&it.source))? };
        self.absent_bytes -= self.absent_sizes(&extent).sum::<u64>();
        self.unowned.remove(&extent);
        self.budget.shrink(extent.end - extent.start);
        let job = self.job.as_mut().expect("that has been checked");
        assert_eq!(job.pages.len(), job.old_count, "old pages come before new ones");
        job.pages.extend(self.pages.remove(&extent));
        job.old_count = job.pages.len();
        Ok(())
    }

    /// Stages the replacement of the large pages in `range` with ordinary ones, at the same addresses.
    /// The range is whole pages, which are unowned and finished with.
    pub(crate) fn stage_split<D: Driver>(
        &mut self,
        context: FenceContext<D>,
        range: Range<u64>,
    ) -> Result<(), Failure> {
        let page_bytes = self.setup.page_bytes;
        let count = (range.end - range.start).div_ceil(page_bytes) as usize;
        self.check_entries(count - self.pages.inside(&range).len())?;
        self.stage_release(context, &range)?;
        self.job_mut().map(|job| job.add_new(range, page_bytes))
    }

    /// Takes out the job, if any pages have been staged. It must come back to `finish_job`.
    pub(crate) fn take_job(&mut self) -> Option<Job> {
        let job = self.job.take_if(|job| !job.pages.is_empty())?;
        let (mapper, obtainable_bytes) = (self.mapper, self.budget.obtainable_bytes());
        Some(Job { mapper, obtainable_bytes, result: Ok(()), ..job })
    }

    /// Takes in what a job has left, however far it got. If the driver had too little memory, the
    /// result is `Ok`, and the budget knows how much the driver has.
    pub(crate) fn finish_job(&mut self, mut job: Job) -> Result<(), Error> {
        let (old, new) = job.pages.split_at(job.old_count);
        self.budget.set_obtainable(job.obtainable_bytes);
        for (pages, is_new) in [(old, false), (new, true)] {
            let is_even = self.pages.is_even();
            let is_one_run = |one: &Page, next: &Page| {
                one.is_followed_by(next) && (!is_even || one.bytes == next.bytes)
            };
            pages.chunk_by(is_one_run).for_each(|run| self.take_in(run, is_new));
        }
        let result = job.result;
        job.pages.clear();
        self.job = Some(Job { old_count: 0, ..job });
        Ok(result?)
    }

    /// Takes in a run of a job's pages, which touch and have one presence.
    fn take_in(&mut self, run: &[Page], is_new: bool) {
        let range = Page::extent(run);
        let bytes = range.end - range.start;
        match run[0].presence {
            Presence::Absent if is_new => {}
            Presence::Absent => self.budget.count_trim(bytes),
            Presence::Present => {
                if is_new {
                    self.budget.grow(bytes)
                } else {
                    self.budget.keep(bytes)
                }
                self.pages.insert(run);
                self.add_unowned(range, Fence::PASSED, None);
            }
            Presence::Unmapped | Presence::Closed => {
                self.budget.keep(bytes);
                self.resources.extend(run.iter().copied().map(Resource::page));
            }
        }
    }

    /// Runs the staged job under the lock, for a pool that no other thread can reach.
    pub(crate) fn run_job(&mut self, scope: &Scope<impl Driver>) -> Result<(), Error> {
        self.take_job().map_or(Ok(()), |mut job| {
            job.run(scope.driver(), self.setup.traits.backing);
            self.finish_job(job)
        })
    }
}
