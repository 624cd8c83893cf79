//! Running work under the pool's lock, and running the jobs that it stages outside that lock.
//!
//! For example, thread A's miss must grow the pool by 8 GiB:
//!
//! | thread A | the pool's lock | other threads |
//! |---|---|---|
//! | stages the job, and ends its attempt with `Failure::Paging` | held by A | |
//! | runs the job | free | A miss that finds free memory is served. One that needs pages, or would be refused, waits for A's job. |
//! | finishes the job, and repeats its attempt | held by A | |
//!
//! The last two steps share one hold of the lock, so no other lane can take the pages that A has made.
//! Another lane can take the free memory that those pages were to lengthen, and A then goes on searching.

use super::{Event, Locked, Shared, State};
use crate::backing::{Changes, Job};
use crate::driver::{Driver, Scope};
use crate::error::Error;
use crate::sync::{Counted, MutexGuard, lock, yield_now};

/// A job that is out of its pool. If a driver panics, the drop still takes the job back.
struct Running<'a, D: Driver>(&'a Shared<D>, Option<Job>);

impl<D: Driver> Drop for Running<'_, D> {
    fn drop(&mut self) {
        if let Some(job) = self.1.take() {
            _ = self.0.with_state(|state| state.memory.finish_job(job));
        }
    }
}

impl<D: Driver> Counted<Shared<D>> {
    /// Runs `work`, which stages no job, under the lock. Then it tells the caller's handler what was done.
    pub(crate) fn locked<R>(
        &self,
        work: impl FnOnce(&mut Locked<D>) -> Result<R, Error>,
    ) -> Result<R, Error> {
        let mut work = Some(work);
        self.locked_with_jobs(|pool| work.take().map(|work| work(pool)))
    }

    /// As `locked`, once no other thread is running a job.
    pub(crate) fn locked_between_jobs<R>(
        &self,
        mut work: impl FnMut(&mut Locked<D>) -> Result<R, Error>,
    ) -> Result<R, Error> {
        self.locked_with_jobs(|pool| pool.state.memory.check_no_job().is_ok().then(|| work(pool)))
    }

    /// As `locked`, for an attempt that gives `None` if it must be repeated after a job. A job that the last
    /// attempt has staged is run too.
    pub(crate) fn locked_with_jobs<R>(
        &self,
        mut attempt: impl FnMut(&mut Locked<D>) -> Option<Result<R, Error>>,
    ) -> Result<R, Error> {
        self.check_not_forked()?;
        let (mut total, mut bookmark, mut result) = (Changes::default(), None, None);
        let (scope, mut state) = (Scope::enter(&self.driver)?, lock(&self.state));
        let result = loop {
            if result.is_none() {
                let (state, bookmark) = (&mut *state, &mut bookmark);
                result = attempt(&mut Locked { shared: self, scope: &scope, state, bookmark });
            }
            let job = state.memory.take_job();
            total.add(self.publish(&mut state));
            if let Some(job) = job {
                let finished;
                (state, finished) = self.run_job(state, job);
                result = finished.err().map(Err).or(result);
            } else if let Some(result) = result {
                break result;
            } else {
                drop(state);
                self.wait_for_job();
                state = lock(&self.state);
            }
        };
        drop((state, scope));
        self.report(total);
        result
    }

    /// Freezes the pool, once no other thread is running a job. It calls no driver.
    pub(crate) fn freeze(&self) -> Result<(), Error> {
        let freeze = |State { memory, .. }: &mut State<D>| {
            memory.check_no_job().map(|()| memory.budget_mut().set_frozen(true))
        };
        while self.with_state(freeze)?.is_err() {
            self.wait_for_job();
        }
        Ok(())
    }

    /// Waits for the job that another thread is running. The caller must not hold the pool's lock.
    fn wait_for_job(&self) {
        drop(lock(&self.job_running));
        // That thread has yet to take the pool's lock again, and to finish the job.
        yield_now();
    }

    /// Releases the pool's lock for as long as the job runs.
    fn run_job<'a>(
        &'a self,
        state: MutexGuard<'a, State<D>>,
        job: Job,
    ) -> (MutexGuard<'a, State<D>>, Result<(), Error>) {
        let mut running = Running(self, None);
        {
            let _signal = lock(&self.job_running);
            drop(state);
            running.1.insert(job).run(&self.driver, self.config.memory.traits.backing);
        }
        let mut state = lock(&self.state);
        let finished = running.1.take().map_or(Ok(()), |job| state.memory.finish_job(job));
        (state, finished)
    }

    fn report(
        &self,
        Changes { trimmed_bytes, grown_bytes, moved_pages, moved_bytes, .. }: Changes,
    ) {
        let events = [
            (trimmed_bytes, Event::Trimmed { bytes: trimmed_bytes }),
            (grown_bytes, Event::Grew { bytes: grown_bytes }),
            (moved_bytes, Event::Moved { pages: moved_pages, bytes: moved_bytes }),
        ];
        for (_, event) in events.into_iter().filter(|&(bytes, _)| bytes > 0) {
            if let Some(handler) = self.config.handlers.upgrade().and_then(|it| it.on_event.clone())
            {
                handler(event);
            }
        }
    }
}
