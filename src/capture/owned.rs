//! Capturing and launching a graph that the pool owns.
//!
//! Pools share nothing, yet a graph may use buffers of several. So the capture carries its list of
//! participants as a mark that the driver keeps. A pool that meets the capture reads the mark, and enrols.
//!
//! A capture reuses the blocks that it frees, and cannot know which of its buffers will outlive it.
//! One that does may lie where the graph, or another of its group, writes a temporary. The body is
//! then run again, and the buffers that lasted the first time get memory that nothing else uses.

use std::sync::Arc;

use crate::block::{BlockId, Flags, GraphId};
use crate::driver::{
    Capture, Capturing, Driver, DriverResult, Executable, Place, Scope, SharedEvent, StreamRef,
    Touch,
};
use crate::error::Error;
use crate::graph::{GraphGroup, Graphs, HeldRanges, Kind, Owned, ScratchOwner};
use crate::pool::{Handle, Holdings, Lane, Locked};
use crate::reclaim::{drain, forget_graphs};
use crate::stream::{ALL_ADDRESSES, StreamId, User, Waiter};
use crate::sync::{Mutex, lock};

/// One pool whose memory a graph uses. Dropping it tells the pool that the graph is destroyed.
struct Participant<D: Driver> {
    pool: Handle<D>,
    graph: GraphId,
}

impl<D: Driver> Drop for Participant<D> {
    fn drop(&mut self) {
        if self.pool.check_not_forked().is_ok() {
            self.pool.launches().destroy(self.graph);
        }
    }
}

/// The pools that a capture has met.
pub(super) struct Participants<D: Driver> {
    /// The event behind the graph's last launch. Its pools need it until that launch has finished,
    /// which may be after the graph is gone.
    event: Arc<SharedEvent<D>>,
    /// What outlived the first run, if this is the second.
    earlier: Vec<Lasting<D>>,
    /// Taken after a pool's lock.
    pools: Mutex<Vec<Participant<D>>>,
}

impl<D: Driver> Participants<D> {
    /// Those of the capture that the waiter is in, if a lane of a pool with this driver is running it.
    pub(super) fn of(scope: &Scope<D>, waiter: &Waiter<D>) -> Result<Option<Arc<Self>>, Error> {
        Ok(waiter
            .call(scope, |scope, stream| scope.capture_mark(stream))?
            .and_then(|mark| mark.downcast().ok()))
    }
}

/// Adds the graph of the capture `id` to this pool.
pub(super) fn enrol<D: Driver>(
    holdings: &mut Holdings<D>,
    graphs: &mut Graphs,
    participants: &Participants<D>,
    id: u64,
    group: Option<GraphGroup>,
) -> Result<GraphId, Error> {
    forget_graphs(holdings, graphs)?;
    let shared = holdings.shared;
    let earlier = participants.earlier.iter().filter(|it| it.pool.pointer() == shared.pointer());
    let lasting = earlier.flat_map(|it| &it.blocks).map(|&(place, _)| place).collect();
    let graph = graphs.add(id, Kind::Owned(Owned::new(lasting)), |_| Ok(()))?;
    shared.launches().add(graph, graphs.join_group(graph, group), participants.event.clone());
    lock(&participants.pools).push(Participant { pool: shared.keep(), graph });
    // From here on the pool sees each allocation of the capture, so two runs count alike.
    shared.count_owned_captures(1);
    holdings.lanes.open_lanes().for_each(|lane| shared.core(lane).enter_slow_path());
    Ok(graph)
}

/// The buffers of one pool that outlived a run.
pub(crate) struct Lasting<D: Driver> {
    pool: Handle<D>,
    graph: GraphId,
    owner: Option<ScratchOwner>,
    /// Each one's place in the order of allocation, and its block.
    blocks: Vec<(u32, BlockId)>,
    any_on_scratch: bool,
}

impl<D: Driver> Lasting<D> {
    fn of(pool: &mut Locked<D>, graph: GraphId) -> Self {
        let allocations = pool
            .state
            .graphs
            .owned(graph)
            .map(std::mem::take)
            .unwrap_or_default()
            .into_allocations();
        let (table, owner) = (&pool.shared.blocks, pool.state.graphs.owner(graph));
        let blocks = still_live(pool, (graph, owner), (0..).zip(allocations));
        // They may carry values from launch to launch, and so never become temporaries.
        blocks.iter().for_each(|&(_, block)| table.record(block).note_eager_use());
        let any_on_scratch =
            blocks.iter().any(|&(_, block)| table.uses(block).has(Flags::ON_SCRATCH));
        Self { pool: pool.shared.keep(), graph, owner, blocks, any_on_scratch }
    }

    /// Whether a launch would overwrite any of them.
    pub(crate) fn any_on_scratch(&self) -> bool {
        self.any_on_scratch
    }
}

/// Those of these allocations of a graph's capture that have not been dropped.
fn still_live<D: Driver>(
    pool: &mut Locked<D>,
    (graph, owner): (GraphId, Option<ScratchOwner>),
    blocks: impl Iterator<Item = (u32, BlockId)>,
) -> Vec<(u32, BlockId)> {
    drain(&Holdings::with_graphs(pool).0, owner);
    let is_live = |&(place, block): &(u32, BlockId)| {
        let uses = pool.shared.blocks.uses(block);
        uses.place_in(graph) == Some(place) && !uses.has(Flags::QUARANTINED)
    };
    blocks.filter(is_live).collect()
}

/// One run of a capture's body. Dropping it, as a panic in the body does, ends the capture and
/// discards its graph.
pub(crate) struct CaptureAttempt<D: Driver> {
    /// `None` once the capture has ended.
    capturing: Option<Capturing<D>>,
    participants: Arc<Participants<D>>,
    pool: Handle<D>,
    stream: StreamId,
}

impl<D: Driver> CaptureAttempt<D> {
    pub(crate) fn begin(
        lane: Lane<D>,
        group: Option<GraphGroup>,
        earlier: Vec<Lasting<D>>,
    ) -> Result<Self, Error> {
        let (pool, stream) = (lane.core().pool(), lane.stream_id());
        let queue = StreamRef::locate(&pool.driver, lane.stream()).0;
        if queue == StreamRef::LEGACY {
            return Err(Error::Invalid(
                "neither the legacy default stream nor host memory can be captured: use a lane on a created stream",
            ));
        }
        let scope = Scope::enter(&pool.driver)?;
        if scope.is_capturing(queue)? {
            return Err(Error::Capturing);
        }
        let event = Arc::new(SharedEvent::new(&scope)?);
        let participants = Arc::new(Participants { event, earlier, pools: Mutex::new(Vec::new()) });
        let begin = || Ok(Capturing::begin(&scope, lane.stream(), participants.clone())?);
        let capturing = Some(pool.streams.begin_capture(&scope, stream, begin)?);
        let run = Self { capturing, participants, pool: pool.keep(), stream };
        let Capture::Active(id) = scope.capture(queue)? else { return Err(Error::Capturing) };
        pool.locked(|pool| {
            let (holdings, graphs) = &mut Holdings::with_graphs(pool);
            enrol(holdings, graphs, &run.participants, id, group)
        })?;
        Ok(run)
    }

    fn end(&mut self, transfers: Option<&mut Vec<Touch>>) -> Result<Executable<D>, Error> {
        let mut capturing = self.capturing.take().ok_or(Error::Capturing)?;
        lock(&self.participants.pools).iter().for_each(|it| it.pool.count_owned_captures(-1));
        self.pool.check_not_forked()?;
        self.pool.streams.end_capture(self.stream, || capturing.end(transfers))
    }

    /// Ends the capture, and returns its graph and what has outlived it. If it `is_checked`, the graph's
    /// copies and fills may touch only what the graph holds.
    pub(crate) fn finish(
        mut self,
        is_checked: bool,
    ) -> Result<(OwnedGraph<D>, Vec<Lasting<D>>), Error> {
        let mut transfers = Vec::new();
        let executable = self.end(is_checked.then_some(&mut transfers))?;
        let mut pools = std::mem::take(&mut *lock(&self.participants.pools));
        pools.sort_by_key(|it| it.pool.pointer());
        let graph = OwnedGraph { executable, last_launch: self.participants.event.clone(), pools };
        let mut held = HeldRanges::default();
        for Participant { pool, graph } in &graph.pools {
            pool.with_state(|state| {
                state.graphs.owned(*graph).map(|it| held.take_from(&mut it.held))
            })?;
        }
        transfers.iter().try_for_each(|touch| held.check(touch))?;
        for Lasting { pool, graph, owner, blocks, .. } in &self.participants.earlier {
            if !pool
                .locked(|pool| Ok(still_live(pool, (*graph, *owner), blocks.iter().copied())))?
                .is_empty()
            {
                return Err(Error::Invalid(
                    "the capture's body had to run again, and a buffer from its first run is still alive: return such buffers from the body",
                ));
            }
        }
        let lasting =
            graph.pools.iter().map(|it| it.pool.locked(|pool| Ok(Lasting::of(pool, it.graph))));
        let lasting = lasting.collect::<Result<_, _>>()?;
        Ok((graph, lasting))
    }
}

impl<D: Driver> Drop for CaptureAttempt<D> {
    fn drop(&mut self) {
        _ = self.end(None);
    }
}

/// Its fields are dropped in order, so its pools hear of its end only once it is destroyed.
pub(crate) struct OwnedGraph<D: Driver> {
    executable: Executable<D>,
    last_launch: Arc<SharedEvent<D>>,
    /// In order of their pools' addresses, which is the order in which a launch locks them.
    pools: Vec<Participant<D>>,
}

impl<D: Driver> OwnedGraph<D> {
    pub(crate) fn pool_names(&self) -> Vec<&str> {
        self.pools.iter().map(|it| it.pool.config.name.as_str()).collect()
    }

    pub(crate) fn launch(&self, stream: &D::Stream) -> Result<(), Error> {
        let scope = Scope::enter(self.last_launch.driver())?;
        if scope.is_capturing(StreamRef::local(scope.driver(), stream)?)? {
            return Err(Error::Capturing);
        }
        Ok(self.launch_through(&self.pools, stream)??)
    }

    /// Orders the launch in each of these pools, and holds their records until it is queued. The
    /// inner result says whether a launch that reached the device got its event.
    fn launch_through(
        &self,
        pools: &[Participant<D>],
        object: &D::Stream,
    ) -> Result<DriverResult, Error> {
        let driver = self.last_launch.driver();
        let Some((Participant { pool, graph }, rest)) = pools.split_first() else {
            let (scope, stream) = (Scope::enter(driver)?, StreamRef::locate(driver, object).0);
            scope.launch_graph(&self.executable, stream)?;
            return Ok(scope.record_event(self.last_launch.event(), stream));
        };
        let (stream, place) = StreamRef::locate(&pool.driver, object);
        let find = || pool.streams.find(stream.raw()).filter(|_| place == Place::Here);
        let mut launches = pool.launches();
        pool.check_awake()?;
        let wait = |event: &_| Ok(Scope::enter(driver)?.wait_event(stream, event)?);
        pool.streams.arrivals().follow(&ALL_ADDRESSES, wait)?;
        let user = find().map_or(User::Unknown, User::Known);
        let waiter =
            Waiter { stream, user, other_context: (place != Place::Here).then_some(driver) };
        let earlier = launches.prepare(&pool.driver, &waiter, *graph)?;
        pool.streams
            .put_behind(&pool.driver, &waiter, earlier.streams(), |it| earlier.end_of(it))?;
        let launched = self.launch_through(rest, object)?;
        // The stream is looked up again. Only if it is retired after this does its last event cover
        // the launch, as whoever gets its timeline next relies on.
        launches.note_launch(*graph, find(), launched.is_ok());
        Ok(launched)
    }
}
