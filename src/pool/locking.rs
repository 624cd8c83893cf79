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

use std::time::Instant;

use super::{Event, Locked, Report, Shared, State};
use crate::backing::{Changes, Job};
use crate::driver::{Driver, Scope};
use crate::error::{Error, Failure};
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

    /// As `locked`, for an attempt that may need jobs, and whose failure the caller can act on.
    pub(crate) fn attempt<R>(
        &self,
        mut attempt: impl FnMut(&mut Locked<D>) -> Result<R, Failure>,
    ) -> Result<R, Failure> {
        self.locked_with_jobs(|pool| match attempt(pool) {
            Err(Failure::Paging) => None,
            result => Some(Ok(result)),
        })?
    }

    /// As `locked`, for an attempt that gives `None` if it must be repeated after a job. A job that the last
    /// attempt has staged is run too.
    fn locked_with_jobs<R>(
        &self,
        mut attempt: impl FnMut(&mut Locked<D>) -> Option<Result<R, Error>>,
    ) -> Result<R, Error> {
        self.check_not_forked()?;
        let started = self.start_timing();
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
        let Changes { trimmed_bytes, grown_bytes, moved_pages, moved_bytes, .. } = total;
        let events = [
            (trimmed_bytes > 0).then_some(Event::Trimmed { bytes: trimmed_bytes }),
            (grown_bytes > 0).then_some(Event::Grew { bytes: grown_bytes }),
            (moved_bytes > 0).then_some(Event::Moved { pages: moved_pages, bytes: moved_bytes }),
        ];
        self.report(events.into_iter().flatten(), started);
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

    /// The time, if a handler will want to know how long an event took.
    pub(crate) fn start_timing(&self) -> Option<Instant> {
        self.config.has_event_handler.then(Instant::now)
    }

    /// Tells the caller's handler of events. No lock may be held.
    pub(crate) fn report(&self, events: impl IntoIterator<Item = Event>, started: Option<Instant>) {
        let (pool, mut duration) = (self.config.name.as_str(), None);
        for event in events {
            let handler = || self.config.owner.upgrade()?.handlers.on_report.clone();
            if let Some((started, handler)) = started.zip(handler()) {
                let duration = *duration.get_or_insert_with(|| started.elapsed());
                handler(&Report { pool, event, duration });
            }
        }
    }
}
