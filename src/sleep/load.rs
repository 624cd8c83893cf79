//! Mapping pages at a sleeping pool's addresses, and copying its contents back.

use std::ops::Range;

use super::Change;
use super::change::set_asleep;
use crate::backing::{Checking, Memory, bytes_in};
use crate::block::{Flags, Walk};
use crate::driver::{Driver, RawStream, Scope, StreamRef};
use crate::error::{Error, Failure};
use crate::lane::Class;
use crate::policy::suits_large_pages;
use crate::pool::{Fate, Handle, Holdings, State};
use crate::stream::{ALL_ADDRESSES, Schedule};

/// The copies of one wake.
pub(crate) struct Load<'a, 'b, D: Driver> {
    change: &'a mut Change<'b, D>,
    stream: RawStream,
    /// `None` if the wake waits for its copies itself.
    schedule: Option<Schedule>,
}

/// Gives large pages to the blocks that have been evicted from ordinary ones. A block that has lasted through a sleep
/// is likely to stay, and large pages make each later sleep and wake cheap: the driver takes twice as long to
/// move 2 MiB pages between two pools as to copy their contents.
fn enlarge_pages<D: Driver>(Holdings { shared, memory, lanes, .. }: Holdings<D>) {
    if memory.pages().is_even() || memory.budget().is_frozen() {
        return;
    }
    // A lane gives up the large pages of a freed block. A lane with a reservation must keep its memory, so it gets none.
    for &lane in lanes.ordinary().iter().filter(|&&lane| lanes.reservation_bytes(lane) == 0) {
        // A sleeping lane's frees are all remote, so under its claim a block that is not free stays so.
        let (heaps, mut walk) = (shared.core(lane).heaps(), Walk::default());
        let heap = heaps.heap(Class::Large);
        while heap.walk(&mut walk, |block, range| {
            if suits_large_pages(bytes_in(&range), shared.config.tuning)
                && !heap.is_free(block)
                && !shared.blocks.uses(block).has(Flags::PART | Flags::QUARANTINED)
                && memory.enlarge_absent(&range)
            {
                shared.blocks.record(block).note_large_pages();
            }
        }) {}
    }
}

impl<'a, 'b, D: Driver> Load<'a, 'b, D> {
    /// Begins a load, and returns it with the steps that need pages. Even a wake that `may_return_early` waits for
    /// its copies if the pool has a foreign graph or a checking mode, since the pool cannot make that work wait.
    pub(crate) fn new(
        change: &'a mut Change<'b, D>,
        may_return_early: bool,
    ) -> Result<(Self, Vec<Range<u64>>), Error> {
        change.backup.finish(&change.pool.driver)?;
        let (steps, has_unseen_work) = change.pool.locked(|pool| {
            enlarge_pages(Holdings::with_graphs(pool).0);
            let has_unseen_work =
                pool.state.graphs.has_foreign() || pool.shared.config.checking != Checking::Off;
            Ok((
                change.contents.steps(&pool.state.memory, &change.contents.evicted),
                has_unseen_work,
            ))
        })?;
        let schedule = (may_return_early && !has_unseen_work).then(Schedule::default);
        Ok((Self { stream: change.open_stream()?, change, schedule }, steps))
    }

    /// An attempt to map the pages of a step.
    pub(crate) fn restore(
        scope: &Scope<D>,
        memory: &mut Memory,
        step: &Range<u64>,
    ) -> Result<(), Failure> {
        let bytes = memory.absent_bytes();
        match memory.restore(scope, step) {
            Err(error) if Error::from(error).is_driver_out_of_memory() => {
                Err(Failure::device_is_full(bytes, bytes - memory.absent_bytes()))
            }
            restored => Ok(restored?),
        }
    }

    /// Queues the copies to the memory in use inside `range`, which is mapped.
    pub(crate) fn queue(&mut self, range: &Range<u64>) -> Result<(), Error> {
        let Change { pool, contents, backup, .. } = &*self.change;
        let (scope, driver, stream) = (Scope::enter(&pool.driver)?, &pool.driver, self.stream);
        for run in contents.used.within(range) {
            // SAFETY: the pages are mapped, nothing else uses them, and the backup stays until the stream is idle.
            unsafe {
                match contents.fate {
                    Fate::Discarded => driver.fill(run.start, bytes_in(&run), 0, stream)?,
                    _ => backup.places_of(&run).try_for_each(|(part, host)| {
                        driver.copy(part.start, host, bytes_in(&part), stream)
                    })?,
                }
            }
        }
        if let Some(schedule) = &mut self.schedule
            && !contents.used.overlapping(range).is_empty()
        {
            let position = schedule.add(contents.used.within(range));
            // SAFETY: the pool keeps its own stream until its teardown.
            let stream = unsafe { StreamRef::from_raw(stream) };
            pool.streams.arrivals().record(&scope, position, stream)?;
        }
        Ok(())
    }

    /// Ends a load whose steps have all been queued. The pool is awake once its change is dropped.
    pub(crate) fn end(mut self) -> Result<(), Error> {
        let (pool, is_discarded) = (self.change.pool, self.change.contents.fate == Fate::Discarded);
        if is_discarded {
            let stayed = self.change.contents.own.without(&self.change.contents.evicted);
            stayed.runs().iter().try_for_each(|range| self.queue(range))?;
        }
        let Self { change, stream, schedule } = self;
        match schedule.filter(|it| !it.is_empty()) {
            Some(mut schedule) => pool.with_state(|state| {
                for alias in state.memory.views().all_aliases() {
                    schedule.add_remap(alias.start..alias.end(), &alias.shown(alias.end()));
                }
                pool.streams.arrivals().replace(schedule);
            })?,
            None => change.backup.finish(&pool.driver)?,
        }
        if is_discarded && pool.config.checking == Checking::Guards {
            pool.locked(|pool| {
                let State { guards, memory, .. } = &mut *pool.state;
                let rewritten =
                    guards.rewrite((pool.scope, memory.own_stream()), &pool.shared.blocks);
                rewritten.inspect_err(|_| change.backup.busy = Some(stream))
            })?;
        }
        change.contents.fate = Fate::InPlace;
        Ok(())
    }
}

/// Waits for the copies of a wake that has returned early. The pool's buffers then take the warm path again.
pub(crate) fn finish_wake<D: Driver>(pool: &Handle<D>) -> Result<(), Error> {
    let arrivals = pool.streams.arrivals();
    if !arrivals.is_pending() {
        return Ok(());
    }
    let (scope, number) = (Scope::enter(&pool.driver)?, arrivals.number());
    arrivals.finish(&scope, &ALL_ADDRESSES).or_else(|_| pool.streams.wait_for_device(&scope))?;
    let ended = pool.with_state(|state| {
        // Another thread may have put the pool to sleep meanwhile, and may have begun another wake.
        (pool.check_awake().is_ok() && arrivals.number() == number).then(|| {
            arrivals.replace(Schedule::default());
            set_asleep(pool, state, false);
            state.sleep.backup.busy = None;
            state.sleep.backup.take_unless_lasting()
        })
    });
    ended.map(drop)
}
