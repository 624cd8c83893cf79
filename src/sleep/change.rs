//! One call's hold on a pool that is falling asleep or waking.
//!
//! The copies and the waits run with no lock held, so each direction takes several holds of the pool's
//! lock, and for a child of its parent's too. A [`Change`] keeps other threads' changes out meanwhile.

use super::unseen::refuse_unseen_work;
use crate::KIB;
use crate::backing::{Checking, Memory, Page, Ranges, Supply};
use crate::block::Walk;
use crate::driver::{Driver, RawStream, Scope};
use crate::error::{Error, Failure};
use crate::family;
use crate::lane::Class;
use crate::pool::{Backup, Contents, Fate, Handle, Holdings, Locked, Share, Shared, State};
use crate::reclaim::Reclaimer;
use crate::stream::Schedule;
use crate::sync::pause;

/// A smaller hole is copied with its neighbours, which takes less time than one more call.
const LEAST_HOLE_BYTES: u64 = 256 * KIB;

const BUSY: Error = Error::Invalid("another call is putting the pool to sleep, or waking it");

/// A pool that is falling asleep or waking, with its contents and its backup.
pub(crate) struct Change<'a, D: Driver> {
    pub(super) pool: &'a Handle<D>,
    pub(super) contents: Contents,
    pub(super) backup: Backup,
}

/// The pool is awake afterwards if its contents are in place.
impl<D: Driver> Drop for Change<'_, D> {
    fn drop(&mut self) {
        let is_asleep = !self.is_in_place();
        let is_over = !is_asleep && !self.pool.streams.arrivals().is_pending();
        let _ended = is_over.then(|| self.backup.take_unless_lasting());
        let contents = std::mem::take(&mut self.contents);
        _ = self.pool.with_state(|state| {
            set_asleep(self.pool, state, is_asleep);
            state.sleep.is_surveyed = is_asleep;
            state.sleep.is_with_family &= is_asleep;
            state.sleep.contents = is_asleep.then_some(contents);
            std::mem::swap(&mut state.sleep.backup, &mut self.backup);
        });
    }
}

pub(super) fn set_asleep<D: Driver>(shared: &Shared<D>, state: &State<D>, is_asleep: bool) {
    for core in shared.cores() {
        core.set_loading(shared.streams.arrivals().is_pending());
        core.set_asleep(is_asleep);
    }
    // This comes second, so that a thread which finds the pool awake can use every buffer.
    shared.set_asleep(is_asleep);
    state.lanes.open_lanes().for_each(|lane| shared.core(lane).enter_slow_path());
}

pub(crate) fn check_can_sleep<D: Driver>(pool: &Shared<D>) -> Result<(), Error> {
    let config = &pool.config;
    let can_sleep = config.memory.traits.supply == Supply::Pages
        && !config.is_host_visible
        && config.checking != Checking::PassThrough;
    can_sleep.then_some(()).ok_or(Error::Invalid(
        "only a pool of a GPU's `Backing::Virtual` pages can give them back and keep their addresses",
    ))
}

impl<'a, D: Driver> Change<'a, D> {
    /// Takes hold of a pool that is asleep. The result is `None` for one that is awake.
    pub(crate) fn of_sleeper(pool: &'a Handle<D>) -> Result<Option<Self>, Error> {
        let taken = pool.with_state(|State { sleep, .. }| match sleep.contents.take() {
            Some(contents) => Ok(Some((contents, std::mem::take(&mut sleep.backup)))),
            None => pool.check_awake().map(|()| None).map_err(|_| BUSY),
        })??;
        Ok(taken.map(|(contents, backup)| Self { pool, contents, backup }))
    }

    /// Shuts out all uses of a pool that is awake, and waits for the earlier ones. Also returns the bytes of the
    /// free pages that the driver has got back.
    ///
    /// # Safety
    /// Unless the sleep `is_checked`, the caller rules out the work that [`refuse_unseen_work`] looks for.
    pub(crate) unsafe fn fall_asleep(
        pool: &'a Handle<D>,
        is_checked: bool,
    ) -> Result<(Self, u64), Error> {
        check_can_sleep(pool)?;
        let check = |pool: &mut Locked<D>| {
            let (mut holdings, graphs) = Holdings::with_graphs(pool);
            if is_checked { refuse_unseen_work(&mut holdings, graphs) } else { Ok(()) }
        };
        let mut released_bytes = 0;
        if let Some(Share { parent, number }) = pool.share()?.filter(|_| pool.is_share_open())
            && parent.with_state(|state| state.children.get(number).excess_bytes())? > 0
        {
            pool.locked(check)?;
            released_bytes = match family::shed_excess(&parent, pool) {
                Ok(bytes) => bytes,
                Err(Failure::Error(error)) => return Err(error),
                // A full table only leaves the child a larger share.
                Err(_) => 0,
            };
        }
        let backup = pool.locked_between_jobs(|pool| {
            if let Err(asleep) = pool.shared.check_awake() {
                return Err(if pool.state.sleep.contents.is_some() { asleep } else { BUSY });
            }
            check(pool)?;
            set_asleep(pool.shared, pool.state, true);
            Ok(std::mem::take(&mut pool.state.sleep.backup))
        })?;
        let mut change = Self { pool, contents: Contents::default(), backup };
        await_work(pool)?;
        // That wait has covered the copies of an earlier wake, if nobody had finished that wake.
        change.backup.busy = None;
        pool.streams.arrivals().replace(Schedule::default());
        // A copy that was under way on another thread may have added a graph since the first check.
        change.contents = pool.locked(|pool| {
            check(pool)?;
            let (mut holdings, mut reclaimer) = Reclaimer::of(pool);
            reclaimer.reclaim_all(&mut holdings)?;
            pool.state.sleep.is_surveyed = true;
            Ok(survey(pool.shared, &pool.state.memory))
        })?;
        Ok((change, released_bytes))
    }

    pub(crate) fn pool(&self) -> &'a Handle<D> {
        self.pool
    }

    /// Whether only the pages have the contents.
    pub(crate) fn is_in_place(&self) -> bool {
        self.contents.fate == Fate::InPlace
    }

    pub(crate) fn is_lent(&self) -> bool {
        self.backup.is_lent
    }

    /// Has the backup stay after the wake.
    pub(crate) fn keep_backup(&mut self) {
        self.backup.is_lasting = true;
    }

    /// The size of the pages that the pool could still give up.
    pub(crate) fn resident_bytes(&self) -> Result<u64, Error> {
        self.pool.with_state(|state| state.memory.resident_bytes(&self.contents.own))
    }

    /// The pool's own stream, which counts as busy from now on.
    pub(super) fn open_stream(&mut self) -> Result<RawStream, Error> {
        let stream = self.pool.locked(|pool| pool.state.memory.open_own_stream(pool.scope))?;
        Ok(*self.backup.busy.insert(stream))
    }
}

/// Gives the parent the budget that these sleeping siblings do not hold.
pub(crate) fn settle<D: Driver>(changes: &[&Change<D>]) -> Result<(), Error> {
    let sleepers = changes.iter().filter(|it| !it.is_in_place());
    family::settle(&Vec::from_iter(sleepers.map(|it| (&**it.pool, &it.contents))))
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

/// How much a sleep would have to keep now.
pub(crate) fn used_bytes<D: Driver>(pool: &Handle<D>) -> Result<u64, Error> {
    pool.locked(|pool| {
        let (mut holdings, mut reclaimer) = Reclaimer::of(pool);
        reclaimer.reclaim_all(&mut holdings)?;
        Ok(survey(pool.shared, &pool.state.memory).used.bytes())
    })
}

fn survey<D: Driver>(shared: &Shared<D>, memory: &Memory) -> Contents {
    let runs = memory.pages().all().chunk_by(|one, next| one.range().end == next.range().start);
    let own: Ranges = runs.flat_map(|run| memory.own_parts(Page::extent(run))).collect();
    let mut holes: Vec<_> = memory.unowned().runs().iter().map(|run| run.start..run.end).collect();
    let mut small = Ranges::default();
    for core in shared.cores() {
        let (mut heaps, mut walk) = (core.heaps(), Walk::default());
        while heaps.heap(Class::Small).walk(&mut walk, |_, range| small.insert(&range)) {
            heaps = core.claim_again(heaps);
        }
        for heap in Class::BOTH.map(|class| heaps.heap(class)) {
            let binned = heap.largest_first(LEAST_HOLE_BYTES, None).map(|(_, hole)| hole);
            holes.extend(heap.tail().into_iter().chain(binned).map(|(_, range)| range));
        }
    }
    Contents { used: own.without(&Ranges::from_iter(holes)), own, small, ..Contents::default() }
}
