//! Unmapping a sleeping pool's pages step by step, for the driver or for a pool that is waking.

use std::collections::VecDeque;
use std::ops::Range;

use super::{Change, Source, settle};
use crate::backing::bytes_in;
use crate::driver::{Driver, RawStream, Scope, StreamRef};
use crate::error::Error;
use crate::pool::{Fate, Handle};
use crate::stream::ALL_ADDRESSES;
use crate::sync::pause;

/// How many steps may have their copies to the host queued at a time. The driver's calls that map pages wait behind
/// such copies. If all of them were queued at once, a switch could hardly load anything until the save was over.
const STEPS_AHEAD: usize = 2;

/// The pages that a pool is about to give up.
pub(crate) struct Eviction<'a, 'b, D: Driver> {
    change: &'a mut Change<'b, D>,
    /// The steps that are still mapped.
    steps: VecDeque<Range<u64>>,
    /// The pool's own stream, if anything has to be saved.
    stream: Option<RawStream>,
    /// One event for each step whose copies are queued, by its position in the pool's `Arrivals`. Those steps are at
    /// the front of `steps`.
    events: Range<usize>,
    /// The steps that are unmapped, and may have pages left.
    unmapped: Vec<Range<u64>>,
}

impl<'a, 'b, D: Driver> Eviction<'a, 'b, D> {
    /// Picks pages of at least `bytes`, or all, and plans the save unless an earlier call has. The pages at the
    /// highest addresses go first, so that a model keeps the layers that it needs first.
    pub(crate) fn new(
        change: &'a mut Change<'b, D>,
        source: Option<Source>,
        bytes: u64,
    ) -> Result<Self, Error> {
        let steps = change.pool.with_state(|state| {
            let (memory, contents) = (&state.memory, &change.contents);
            contents.steps(memory, &memory.last_resident(&contents.own, bytes))
        })?;
        if change.is_in_place() {
            change.plan_save(source)?;
        }
        change.backup.finish(&change.pool.driver)?;
        let must_save = change.contents.fate == Fate::Saved && change.backup.has_unsaved();
        let stream = must_save.then(|| change.open_stream()).transpose()?;
        Ok(Self { change, steps: steps.into(), stream, events: 0..0, unmapped: Vec::new() })
    }

    /// Evicts the pages that a failed wake had already mapped.
    pub(crate) fn undo_wake(change: &'a mut Change<'b, D>) -> Result<(), Error> {
        change.backup.finish(&change.pool.driver)?;
        let steps = change.pool.with_state(|it| it.memory.steps(&change.contents.evicted))?.into();
        Self { change, steps, stream: None, events: 0..0, unmapped: Vec::new() }.release_rest()
    }

    pub(crate) fn pool(&self) -> &'b Handle<D> {
        self.change.pool
    }

    /// The size of the pages that are still to be unmapped.
    fn mapped_bytes(&self) -> u64 {
        self.steps.iter().map(bytes_in).sum()
    }

    /// Queues the copies of the next steps, and waits for those of the first.
    fn save_next(&mut self, stream: RawStream) -> Result<(), Error> {
        let Change { pool, backup, .. } = &mut *self.change;
        let (scope, arrivals) = (Scope::enter(&pool.driver)?, pool.streams.arrivals());
        for step in self.steps.iter().take(STEPS_AHEAD).skip(self.events.len()) {
            // SAFETY: the pool is asleep, unmaps a step only after this call, and keeps its stream until its teardown.
            unsafe {
                backup.save(&scope, step, stream)?;
                arrivals.record(&scope, self.events.end, StreamRef::from_raw(stream))?;
            }
            self.events.end += 1;
        }
        let mut round = 0;
        while !arrivals.has_passed(&scope, self.events.start)? {
            pause(round);
            round += 1;
        }
        self.events.start += 1;
        Ok(())
    }

    /// Unmaps the next step, once it has been saved. Says whether there was one.
    fn unmap_next(&mut self) -> Result<bool, Error> {
        let (Some(step), pool) = (self.steps.front().cloned(), self.change.pool) else {
            return Ok(false);
        };
        self.stream.map_or(Ok(()), |stream| self.save_next(stream))?;
        self.steps.pop_front();
        self.change.contents.evicted.insert(&step);
        self.unmapped.push(step.clone());
        // SAFETY: the pool refuses every use. Its earlier work, and the copies of this step, have been waited for.
        pool.locked(|pool| Ok(unsafe { pool.state.memory.unmap_step(pool.scope, &step) }?))?;
        Ok(true)
    }

    fn release_unmapped(&mut self) -> Result<(), Error> {
        self.change.pool.locked(|pool| {
            let release = |step| pool.state.memory.release_step(pool.scope, &step);
            Ok(self.unmapped.drain(..).try_for_each(release)?)
        })
    }

    /// Makes room for a step of a pool that is waking. Pages of the sizes that the step needs pass straight to it. If
    /// the step needs any others, the rest are released, so that the two pools together never hold more
    /// memory than they do before or after the switch.
    pub(crate) fn supply(&mut self, to: &Handle<D>, step: &Range<u64>) -> Result<(), Error> {
        let (mut sizes, later_bytes) = to.with_state(|state| {
            let sizes = Vec::from_iter(state.memory.absent_sizes(step));
            let later_bytes = state.memory.absent_bytes() - sizes.iter().sum::<u64>();
            (sizes, later_bytes)
        })?;
        while self.mapped_bytes() > later_bytes && self.unmap_next()? {}
        let from = self.change.pool;
        if from.driver.makes_same_pages(&to.driver) {
            let pages = from.with_state(|state| {
                let take = |it| state.memory.take_pages(it, &mut sizes);
                let pages = self.unmapped.iter().flat_map(take).collect();
                self.unmapped
                    .retain(|it| state.memory.absent_sizes(it).sum::<u64>() < bytes_in(it));
                pages
            })?;
            to.with_state(|state| state.memory.adopt_pages(step, pages))?;
        }
        if sizes.is_empty() { Ok(()) } else { self.release_unmapped() }
    }

    /// Gives the driver all the steps that are left, and queues the copies of the pages that stay.
    pub(crate) fn release_rest(&mut self) -> Result<(), Error> {
        self.release_unmapped()?;
        while self.unmap_next()? {
            self.release_unmapped()?;
        }
        let Some(stream) = self.stream else { return Ok(()) };
        let scope = Scope::enter(&self.change.pool.driver)?;
        // SAFETY: as in `save_next`.
        unsafe { self.change.backup.save(&scope, &ALL_ADDRESSES, stream) }
    }
}

impl<D: Driver> Change<'_, D> {
    /// Saves the contents, and gives all the pages to the driver and the budget to the parent. Returns the pages' size.
    pub(crate) fn evict_all(&mut self, source: Option<Source>) -> Result<u64, Error> {
        let bytes = self.resident_bytes()?;
        let evicted = Eviction::new(self, source, bytes).and_then(|mut it| it.release_rest());
        let finished = evicted.and_then(|()| self.backup.finish(&self.pool.driver));
        settle(&[self]).and(finished).map(|()| bytes)
    }
}
