//! What a miss works with, and how far its search has got.

use super::rivals::Rivals;
use crate::backing::Run;
use crate::driver::Driver;
use crate::error::Error;
use crate::gather::{Recipient, Sweep};
use crate::lane::{Class, LaneId};
use crate::policy::{Demand, FreeMap, Layout, Reach, Request};
use crate::pool::{Bookmark, Holdings, Lane, Locked, Shared, State};
use crate::reclaim::Reclaimer;

/// The parts of a locked pool that it takes to find memory.
pub(crate) struct Miss<'a, D: Driver> {
    pub(super) holdings: Holdings<'a, D>,
    pub(super) reclaimer: Reclaimer<'a>,
    pub(super) demand: &'a mut Demand,
    pub(super) bookmark: &'a mut Option<Bookmark>,
    /// These two are only storage. Each step fills them afresh.
    pub(super) map: &'a mut FreeMap,
    pub(super) layout: &'a mut Layout,
}

impl<'a, D: Driver> Miss<'a, D> {
    /// Begins a miss, unless the pool is asleep.
    pub(crate) fn begin(pool: &'a mut Locked<D>) -> Result<Self, Error> {
        pool.shared.check_awake().map(|()| Self::of(pool))
    }

    pub(crate) fn of(pool: &'a mut Locked<D>) -> Self {
        let State { memory, lanes, graphs, guards, sleep, demand, map, layout, .. } =
            &mut *pool.state;
        let holdings = Holdings { shared: pool.shared, scope: pool.scope, memory, lanes };
        let reclaimer = Reclaimer::new(graphs, guards, sleep);
        Self { holdings, reclaimer, demand, bookmark: pool.bookmark, map, layout }
    }

    /// Takes back a lane's own freed blocks, and what closed lanes and destroyed graphs have left.
    pub(super) fn reclaim_for(&mut self, lane: LaneId) -> Result<(), Error> {
        self.reclaimer.reclaim(&mut self.holdings)?;
        self.reclaimer.collect_one(&mut self.holdings, lane)
    }

    /// Counts a miss for a lane, unless this attempt goes on with one after a job.
    pub(super) fn count(&self, lane: Lane<D>) {
        if self.bookmark.is_none() {
            lane.counters().count_miss();
        }
    }

    /// Ends a lane's miss, whether or not it has found memory.
    pub(super) fn finish(&mut self, lane: Lane<D>) {
        let changes = self.holdings.memory.budget().changes();
        lane.counters().count_driver_work(changes.growths, changes.moved_pages);
        self.restore_reservation(lane);
    }

    /// A search that fails midway can leave some of a lane's own memory unowned. This takes as much back.
    fn restore_reservation(&mut self, lane: Lane<D>) {
        let (streams, id) = (&self.holdings.shared.streams, lane.id());
        let is_safe =
            |run: &&Run| streams.has_passed(run.fence) || run.fence.stream == lane.stream_id();
        loop {
            let Holdings { memory, lanes, .. } = &self.holdings;
            let short_bytes = lanes.reservation_bytes(id).saturating_sub(lanes.heap_bytes(id));
            let runs = if short_bytes > 0 { memory.unowned().runs() } else { &[] };
            let Some(run) = runs.iter().find(is_safe) else { return };
            let range = run.start..run.end.min(run.start + short_bytes);
            if self.holdings.grant((id, Class::Large), &range).is_err() {
                return;
            }
        }
    }
}

/// One request's progress through a miss.
pub(super) struct Search<'a, D: Driver> {
    /// Who has asked for the memory.
    pub(super) asker: Recipient<'a>,
    /// Who will get the memory. That is the asker, unless the memory is to leave the pool's heaps.
    pub(super) recipient: Recipient<'a>,
    /// The request as it was made, and as the policy has widened it since.
    pub(super) first: Request,
    pub(super) request: Request,
    pub(super) sweep: Sweep,
    pub(super) rivals: Rivals<'a, D>,
    /// How many plans have failed with no other lane to blame.
    pub(super) failed_plans: u32,
    /// How often it has given memory back to make room, also before its jobs.
    pub(super) releases: u32,
    /// Whether the search has made a map yet. This is false again after a job, since lanes may have freed blocks.
    pub(super) has_looked: bool,
    /// Whether the last plan has taken memory that another open lane had.
    pub(super) has_stolen: bool,
}

impl<'a, D: Driver> Search<'a, D> {
    pub(super) fn new(shared: &'a Shared<D>, asker: Recipient<'a>, first: Request) -> Self {
        let recipient = if first.reach == Reach::Idle { Recipient::OUTSIDER } else { asker };
        let (sweep, rivals) = (Sweep::default(), Rivals::new(shared, recipient));
        Self {
            asker,
            recipient,
            first,
            request: first,
            sweep,
            rivals,
            failed_plans: 0,
            releases: 0,
            has_looked: false,
            has_stolen: false,
        }
    }
}

/// What came of one attempt.
pub(super) enum Outcome<R> {
    Done(R),
    /// The search goes on with this request.
    Next(Request),
    /// The map was stale, or the driver gave less than was planned.
    Failed,
    /// The policy has no plan that could serve.
    Refused,
}

impl<R> Outcome<R> {
    /// Goes on from what an attempt has found, if it has found anything.
    pub(super) fn and_then<S, E>(
        self,
        next: impl FnOnce(R) -> Result<Outcome<S>, E>,
    ) -> Result<Outcome<S>, E> {
        Ok(match self {
            Self::Done(found) => next(found)?,
            Self::Next(request) => Outcome::Next(request),
            Self::Failed => Outcome::Failed,
            Self::Refused => Outcome::Refused,
        })
    }
}
