//! Giving a pool's pages back to the driver while its buffers and graphs keep their addresses.
//!
//! The copies and the waits run with no lock held, so each direction takes several holds of the pool's
//! lock, and for a child of its parent's too. A [`Change`] keeps other threads' changes out meanwhile.

use std::ops::Range;

use super::recall::{self, EVERYTHING};
use super::tie::with_child;
use super::unseen::refuse_unseen_work;
use crate::KIB;
use crate::backing::{Checking, Page, Supply};
use crate::driver::{Driver, DriverResult, RawStream, Scope};
use crate::error::{Error, Failure};
use crate::lane::Class;
use crate::miss::{self, Miss};
use crate::pool::{Contents, Handle, Holdings, Keep, Locked, Share, Shared, State};
use crate::reclaim::Reclaimer;
use crate::sync::pause;

/// A smaller hole is copied with its neighbours, which takes less time than one more call.
const LEAST_HOLE_BYTES: u64 = 256 * KIB;

/// A pool that is falling asleep or waking. Dropping it leaves the pool asleep if it has contents to
/// restore, and awake if not.
pub(crate) struct Change<'a, D: Driver> {
    pool: &'a Handle<D>,
    contents: Option<Contents>,
}

impl<D: Driver> Drop for Change<'_, D> {
    fn drop(&mut self) {
        _ = self.pool.with_state(|state| {
            set_asleep(self.pool, state, self.contents.is_some());
            state.sleep.is_surveyed = self.contents.is_some();
            state.sleep.contents = self.contents.take();
        });
    }
}

fn set_asleep<D: Driver>(shared: &Shared<D>, state: &State<D>, is_asleep: bool) {
    shared.cores().iter().for_each(|core| core.set_asleep(is_asleep));
    // This comes second, so that a thread which finds the pool awake can use every buffer.
    shared.set_asleep(is_asleep);
    state.lanes.open_lanes().for_each(|lane| shared.core(lane).enter_slow_path());
}

const BUSY: Error = Error::Invalid("another call is putting the pool to sleep, or waking it");

/// Puts a pool to sleep, and returns the bytes that the driver got back. `keep` is asked for so many
/// bytes of pinned memory, with no lock held.
///
/// # Safety
/// That memory must be the pool's to use, for as long as what comes with it lives. Unless the sleep
/// `is_checked`, the caller rules out the work that [`refuse_unseen_work`] looks for.
pub(crate) unsafe fn sleep<D: Driver>(
    pool: &Handle<D>,
    keep: Option<impl FnOnce(u64) -> Result<Keep, Error>>,
    is_checked: bool,
) -> Result<u64, Error> {
    let config = &pool.config;
    if config.memory.traits.supply != Supply::Pages
        || config.is_host_visible
        || config.checking == Checking::PassThrough
    {
        return Err(Error::Invalid(
            "only a pool of a GPU's `Backing::Virtual` pages can give them back and keep their addresses",
        ));
    }
    let check = |pool: &mut Locked<D>| {
        let (mut holdings, graphs) = Holdings::with_graphs(pool);
        if is_checked { refuse_unseen_work(&mut holdings, graphs) } else { Ok(()) }
    };
    let mut released_bytes = 0;
    if let Some(Share { parent, number }) = pool.share()?.filter(|_| pool.is_share_open())
        && parent.with_state(|state| state.children.get(number).excess_bytes())? > 0
    {
        pool.locked(check)?;
        released_bytes = match shed_excess(&parent, pool) {
            Ok(bytes) => bytes,
            Err(Failure::Error(error)) => return Err(error),
            // A full table only leaves the child a larger share.
            Err(_) => 0,
        };
    }
    pool.locked_between_jobs(|pool| {
        if let Err(asleep) = pool.shared.check_awake() {
            return Err(if pool.state.sleep.contents.is_some() { asleep } else { BUSY });
        }
        check(pool).map(|()| set_asleep(pool.shared, pool.state, true))
    })?;
    let mut change = Change { pool, contents: None };
    await_work(pool)?;
    // A copy that was under way on another thread may have added a graph since the first check.
    let mut contents = pool.locked(|pool| {
        check(pool)?;
        let (mut holdings, mut reclaimer) = Reclaimer::of(pool);
        reclaimer.reclaim_all(&mut holdings).map(|()| survey(pool.shared, pool.state))
    })?;
    let used_bytes = contents.used.iter().map(|range| range.end - range.start).sum();
    contents.keep = keep.filter(|_| used_bytes > 0).map(|keep| keep(used_bytes)).transpose()?;
    if contents.keep.is_some() {
        // SAFETY: the pages stay mapped, nothing else uses them, and the caller's promise covers `kept`.
        let copied = transfer(pool, &mut contents, |driver, stream, address, bytes, kept| unsafe {
            kept.map_or(Ok(()), |kept| driver.copy(kept, address, bytes, stream))
        });
        if let Err(error) = copied {
            // No use may begin under copies that are still running, so the pool then stays asleep.
            contents.is_in_place = true;
            change.contents = contents.busy.is_some().then_some(contents);
            return Err(error);
        }
    }
    change.contents = Some(contents);
    Ok(released_bytes + change.evict()?)
}

/// Gives up a child's free memory above its floor, for good. A wake needs the whole share that the child
/// fell asleep with, and the family may have only the floor to give. Returns the bytes that the driver got.
fn shed_excess<D: Driver>(parent: &Handle<D>, pool: &Handle<D>) -> Result<u64, Failure> {
    pool.streams.wait_for_device(&Scope::enter(&pool.driver)?)?;
    recall::gather(pool, EVERYTHING)?;
    // Releasing comes first, so that a growing parent gets credit, and the card gets the pages.
    let released_bytes = recall::release(pool, u64::MAX)?;
    recall::recall(parent, pool, EVERYTHING).map(|_| released_bytes)
}

/// Blocks until no work can touch the memory of a pool that refuses all new uses.
fn await_work<D: Driver>(pool: &Handle<D>) -> Result<(), Error> {
    let (scope, mut round) = (Scope::enter(&pool.driver)?, 0);
    // A graph may have been launched in another context, which a wait for the device leaves out.
    while pool.cores().iter().any(|core| core.has_workers())
        || pool.launches().is_any_running(&scope)?
    {
        pause(round);
        round += 1;
    }
    pool.streams.wait_for_device(&scope)
}

fn survey<D: Driver>(shared: &Shared<D>, state: &mut State<D>) -> Contents {
    state.sleep.is_surveyed = true;
    let memory = &state.memory;
    let runs = memory.pages().all().chunk_by(|one, next| one.range().end == next.range().start);
    let ranges: Vec<_> = runs.flat_map(|run| memory.own_parts(Page::extent(run))).collect();
    let mut holes: Vec<_> = memory.unowned().runs().iter().map(|run| run.start..run.end).collect();
    for core in shared.cores() {
        let heaps = core.heaps();
        for heap in Class::BOTH.map(|class| heaps.heap(class)) {
            let binned = heap.largest_first(LEAST_HOLE_BYTES, None).map(|(_, hole)| hole);
            holes.extend(heap.tail().into_iter().chain(binned).map(|(_, range)| range));
        }
    }
    let used = without(ranges.clone(), holes);
    Contents { used, ranges, keep: None, busy: None, is_in_place: false }
}

/// What is left of `ranges`, which are in order, once `holes` are cut out.
fn without(ranges: Vec<Range<u64>>, mut holes: Vec<Range<u64>>) -> Vec<Range<u64>> {
    holes.retain(|hole| !hole.is_empty());
    holes.sort_by_key(|hole| hole.start);
    let mut left = Vec::new();
    for mut range in ranges {
        let first = holes.partition_point(|hole| hole.end <= range.start);
        for hole in holes[first..].iter().take_while(|hole| hole.start < range.end) {
            left.push(range.start..hole.start);
            range.start = hole.end;
        }
        left.push(range);
    }
    left.retain(|range| !range.is_empty());
    left
}

/// Has `queue` queue work on each used range, given its address, its size and its place in `keep`.
/// Then waits for that work.
fn transfer<D: Driver>(
    pool: &Handle<D>,
    contents: &mut Contents,
    queue: impl Fn(&D, RawStream, u64, u64, Option<u64>) -> DriverResult,
) -> Result<(), Error> {
    let stream = pool.locked(|pool| pool.state.memory.open_own_stream(pool.scope))?;
    let (_scope, mut kept) = (Scope::enter(&pool.driver)?, contents.keep.as_ref().map(|it| it.0));
    contents.busy = Some(stream);
    let queued = contents.used.iter().try_for_each(|range| {
        let (bytes, place) = (range.end - range.start, kept);
        kept = kept.map(|address| address + bytes);
        queue(&pool.driver, stream, range.start, bytes, place)
    });
    queued.map_err(Error::from).and(contents.finish(&pool.driver))
}

impl<'a, D: Driver> Change<'a, D> {
    /// Begins to wake a pool, unless it is awake.
    pub(crate) fn wake(pool: &'a Handle<D>) -> Result<Option<Self>, Error> {
        let contents = pool.with_state(|state| match state.sleep.contents.take() {
            None if pool.check_awake().is_err() => Err(BUSY),
            contents => Ok(contents),
        })??;
        Ok(contents.map(|contents| Self { pool, contents: Some(contents) }))
    }

    fn ranges(&self) -> &[Range<u64>] {
        self.contents.as_ref().map_or(&[], |contents| &contents.ranges)
    }

    /// Gives the pool's pages to the driver, and its budget to its parent. Returns the pages' size.
    pub(crate) fn evict(&mut self) -> Result<u64, Error> {
        let Some(contents) = self.contents.as_mut().filter(|it| !it.is_in_place) else {
            return Ok(0);
        };
        contents.finish(&self.pool.driver)?;
        let evicted = self.pool.locked(|pool| {
            let memory = &mut pool.state.memory;
            // SAFETY: the pool refuses every use, and all earlier work has been waited for.
            self.ranges().iter().try_for_each(|it| unsafe { memory.evict(pool.scope, it) })?;
            Ok(memory.absent_bytes())
        });
        return_share(self.pool).and(evicted)
    }

    /// Maps new pages for the pool.
    pub(crate) fn restore(&self, pool: &mut Locked<D>) -> Result<(), Failure> {
        let memory = &mut pool.state.memory;
        let bytes = memory.absent_bytes();
        match self.ranges().iter().try_for_each(|range| memory.restore(pool.scope, range)) {
            Err(error) if Error::from(error).is_driver_out_of_memory() => {
                Err(Failure::device_is_full(bytes, bytes - memory.absent_bytes()))
            }
            restored => Ok(restored?),
        }
    }

    /// Fills the new pages, after which the pool is awake.
    pub(crate) fn refill(&mut self) -> Result<(), Error> {
        let Some(contents) = &mut self.contents else { return Ok(()) };
        contents.finish(&self.pool.driver)?;
        if contents.is_in_place {
            self.contents = None;
            return Ok(());
        }
        // SAFETY: the pages are mapped, nothing else uses them, and `keep` still holds its memory.
        transfer(self.pool, contents, |driver, stream, address, bytes, kept| unsafe {
            match kept {
                Some(kept) => driver.copy(address, kept, bytes, stream),
                None => driver.fill(address, bytes, 0, stream),
            }
        })?;
        let has_lost_guards =
            contents.keep.is_none() && self.pool.config.checking == Checking::Guards;
        self.pool.locked(|pool| {
            let State { guards, memory, .. } = &mut *pool.state;
            if has_lost_guards {
                let queue = (pool.scope, memory.own_stream());
                guards
                    .rewrite(queue, &pool.shared.blocks)
                    .inspect_err(|_| contents.busy = Some(queue.1.raw()))?;
            }
            Ok(())
        })?;
        self.contents = None;
        Ok(())
    }
}

/// Gives a sleeping child's parent all of the child's share but the memory that is still mapped, and the
/// shares of the child's own children. The child's own books keep the whole share, for the wake.
fn return_share<D: Driver>(pool: &Handle<D>) -> Result<(), Error> {
    let Some(Share { parent, number }) = pool.share()? else { return Ok(()) };
    parent.with_state(|State { memory, children, .. }| {
        let used_bytes = pool.with_state(|own| own.memory.held_bytes())?;
        memory.budget_mut().take_back(children.get(number).bytes - used_bytes);
        children.edit(number, |entry| entry.bytes = used_bytes);
        Ok(())
    })?
}

/// An attempt to make a waking child's share whole.
pub(crate) fn regain_share<D: Driver>(
    parent: &mut Locked<D>,
    child: &Handle<D>,
) -> Result<(), Failure> {
    with_child(parent, child, |tie| {
        let bytes = tie.child.state.memory.budget().share_bytes() - tie.entry().bytes;
        if bytes == 0 {
            return Ok(());
        }
        tie.parent.shared.check_awake()?;
        if !tie.is_inside() {
            tie.parent.state.memory.budget_mut().thaw(bytes);
        }
        miss::find_budget(&mut Miss::of(&mut tie.parent), bytes)?;
        tie.parent.state.memory.budget_mut().lend(bytes);
        tie.edit_entry(|entry| entry.bytes += bytes);
        Ok(())
    })
}
