//! Everything that a pool owns, and its one lock.

use std::sync::Arc;

use super::{Children, Config, LaneTable, Origin, Rank, Share, Sleep};
use crate::backing::{Budget, Changes, Checking, Guards, Manner, Memory};
use crate::block::{Blocks, Records};
use crate::driver::{self, Driver, ForkWatch, Place, Scope};
use crate::error::{Error, NO_HOST_MEMORY};
use crate::graph::{GraphGroup, Graphs, Launches};
use crate::lane::{Held, LaneCore, LaneId, LaneRef, OpenLane};
use crate::meter::{LaneCounters, PoolCounters};
use crate::policy::{Demand, FreeMap, Layout, Request};
use crate::stream::{Fence, StreamId, Streams};
use crate::sync::{AtomicBool, Counted, Kept, Mutex, MutexGuard, Ordering, Table, Word, lock};

/// One reference to a pool. Each `Pool`, `Lane`, `Graph` and child has one, and so has each buffer
/// of a closed lane.
pub(crate) type Handle<D> = Kept<Shared<D>>;
pub(crate) type Core<D> = LaneCore<D, Shared<D>>;
pub(crate) type Lane<'a, D> = LaneRef<'a, D, Shared<D>>;
pub(crate) type Open<D> = OpenLane<D, Shared<D>>;
pub(crate) type HeldBlock<D> = Held<D, Shared<D>>;

/// The parts that any thread may use.
pub(crate) struct Shared<D: Driver> {
    pub(crate) driver: D,
    pub(crate) config: Config,
    pub(crate) streams: Streams<D>,
    pub(crate) blocks: Arc<Blocks>,
    pub(crate) records: Records,
    pub(crate) counters: PoolCounters,
    pub(crate) cores: Table<Core<D>>,
    launches: Mutex<Launches<D>>,
    /// How many owned captures it takes part in. A stale value costs such a capture an error.
    owned_captures: Word,
    /// Its budget and its floor, which change under its own lock and its parent's.
    budget_bytes: Word,
    floor_bytes: Word,
    /// Copies of two facts about the memory, made each time that the lock is released.
    peers: Word,
    is_frozen: Word,
    /// Set under the lock, from the start of a sleep to the end of the wake.
    is_asleep: AtomicBool,
    /// Which threads have passed the pool's buffers to cudarc. See `sleep/unseen.rs`.
    pub(crate) cudarc_callers: Word,
    /// On host memory a copy runs on the caller's thread. This keeps apart those that no borrow does.
    pub(crate) host_work: Option<Mutex<()>>,
    /// For a driver that a fork does no harm, and that therefore does not notice one.
    fork: Option<ForkWatch>,
    /// Only the teardown locks this itself. Everything else goes through `locked` or `with_state`.
    pub(crate) state: Mutex<State<D>>,
    /// Held while a job runs, so that other threads have something to wait on. It guards no data.
    pub(super) job_running: Mutex<()>,
}

/// The parts that the pool's lock guards.
pub(crate) struct State<D: Driver> {
    pub(crate) memory: Memory,
    pub(crate) lanes: LaneTable,
    pub(crate) graphs: Graphs,
    pub(crate) children: Children<D>,
    pub(crate) guards: Guards,
    pub(crate) demand: Demand,
    pub(crate) map: FreeMap,
    pub(crate) layout: Layout,
    pub(crate) origin: Origin<D>,
    pub(crate) sleep: Sleep,
    /// Events of other contexts that the driver has refused to destroy, each with its context.
    pub(crate) stray_events: Vec<(D, Option<driver::Event>)>,
}

impl<D: Driver> State<D> {
    /// The pool's place in its parent, if it is a child.
    pub(crate) fn share(&self) -> Option<&Share<D>> {
        if let Origin::Parent(share) = &self.origin { Some(share) } else { None }
    }

    /// Gets host memory for the tables that only lanes use, before the first lane opens. Even an empty
    /// table costs a system call, and a page for the host allocator's header.
    pub(crate) fn reserve_for_lanes(&mut self, config: &Config) -> Result<(), Error> {
        self.lanes = LaneTable::new(config.capacities.lane_entries())?;
        self.layout = Layout::new(config.memory.pages as usize)?;
        self.graphs.reserve(config.capacities.graphs)?;
        self.memory.reserve_views()
    }

    pub(crate) fn new_group(&mut self) -> GraphGroup {
        self.graphs.new_group()
    }
}

/// A pool whose lock this thread holds, with its context entered.
pub(crate) struct Locked<'a, D: Driver> {
    pub(crate) shared: &'a Counted<Shared<D>>,
    pub(crate) scope: &'a Scope<'a, D>,
    pub(crate) state: &'a mut State<D>,
    /// Where the caller's search had got to, if it has let go of the lock for a job.
    pub(crate) bookmark: &'a mut Option<Bookmark>,
}

/// What a search keeps while the lock is released.
#[derive(Clone, Copy)]
pub(crate) struct Bookmark {
    pub(crate) request: Request,
    pub(crate) releases: u32,
    pub(crate) has_stolen: bool,
}

impl<D: Driver> Shared<D> {
    pub(crate) fn create(
        driver: D,
        config: Config,
        (budget, peers): (Budget, u64),
        origin: Origin<D>,
    ) -> Result<Handle<D>, Error> {
        let (setup, capacities) = (config.memory, config.capacities);
        let state = State {
            memory: Memory::new(setup, budget, peers)?,
            lanes: LaneTable::new(0)?,
            graphs: Graphs::new(),
            children: Children::new(),
            guards: Guards::default(),
            demand: Demand::default(),
            map: FreeMap::new(4 * setup.blocks as usize + setup.pages as usize + 8)?,
            layout: Layout::new(0)?,
            origin,
            sleep: Sleep::default(),
            stray_events: Vec::new(),
        };
        let blocks = Arc::new(Blocks::new(setup.blocks)?);
        Ok(Kept::new(Self {
            streams: Streams::new(capacities.lanes, config.capture_gate.clone())?,
            records: Records::new(&blocks),
            blocks,
            counters: PoolCounters::default(),
            cores: Table::new(capacities.lane_entries()).ok_or(NO_HOST_MEMORY)?,
            launches: Mutex::new(Launches::new()),
            owned_captures: Word::default(),
            budget_bytes: Word::default(),
            floor_bytes: Word::default(),
            peers: Word::default(),
            is_frozen: Word::default(),
            is_asleep: AtomicBool::new(false),
            cudarc_callers: Word::default(),
            host_work: driver.capabilities().synchronous.then(|| Mutex::new(())),
            fork: driver.capabilities().synchronous.then(ForkWatch::new),
            state: Mutex::new(state),
            job_running: Mutex::new(()),
            driver,
            config,
        }))
    }

    pub(crate) fn cores(&self) -> &[Core<D>] {
        self.cores.entries()
    }

    pub(crate) fn core(&self, lane: LaneId) -> &Core<D> {
        &self.cores()[lane.0 as usize]
    }

    pub(crate) fn lane_counters(&self) -> impl Iterator<Item = &LaneCounters> {
        self.cores().iter().map(Core::counters)
    }

    /// Starts a lane's peaks afresh, once the pool's own peaks have taken them in.
    pub(crate) fn restart_peaks(&self, core: &Core<D>) {
        self.counters.keep_peaks(self.lane_counters());
        core.edit(|_| core.counters().reset_peaks());
    }

    /// The fence behind all that the lanes of a stream have freed so far.
    pub(crate) fn fence_behind(&self, stream: StreamId) -> Fence {
        if self.config.reuses_in_stream_order() {
            self.streams.fence(stream)
        } else {
            Fence::PASSED
        }
    }

    /// Its lock is taken after the pool's, and before a stream's.
    pub(crate) fn launches(&self) -> MutexGuard<'_, Launches<D>> {
        lock(&self.launches)
    }

    pub(crate) fn try_launches(&self) -> Option<MutexGuard<'_, Launches<D>>> {
        self.launches.try_lock().ok()
    }

    pub(crate) fn check_awake(&self) -> Result<(), Error> {
        // Acquire: pairs with `set_asleep`, so a launch after a wake is behind the copy of the contents.
        if self.is_asleep.load(Ordering::Acquire) { Err(Error::Asleep) } else { Ok(()) }
    }

    pub(crate) fn set_asleep(&self, is_asleep: bool) {
        // Release: pairs with `check_awake`.
        self.is_asleep.store(is_asleep, Ordering::Release);
    }

    /// Whether the pool must see every allocation, on any lane.
    pub(crate) fn needs_slow_path(&self) -> bool {
        self.owned_captures.get() > 0
            || self.config.checking != Checking::Off
            || self.config.recorder.is_some()
            || self.check_awake().is_err()
    }

    pub(crate) fn count_owned_captures(&self, change: i64) {
        self.owned_captures.add(change.cast_unsigned());
    }

    pub(crate) fn budget_bytes(&self) -> u64 {
        self.budget_bytes.get()
    }

    pub(crate) fn floor_bytes(&self) -> u64 {
        self.floor_bytes.get()
    }

    pub(crate) fn set_bounds(&self, floor_bytes: u64, budget_bytes: u64) {
        self.floor_bytes.set(floor_bytes);
        self.budget_bytes.set(budget_bytes);
    }

    /// The pool's place in its parent, if it is a child. This takes the pool's lock.
    pub(crate) fn share(&self) -> Result<Option<Share<D>>, Error> {
        self.with_state(|state| state.share().cloned())
    }

    /// See [`Children::debtor_from`]. This takes the pool's lock.
    pub(crate) fn debtor_from(&self, rank: Rank) -> Result<Option<(Rank, Handle<D>)>, Error> {
        self.with_state(|state| state.children.debtor_from(rank))
    }

    /// Whether a child's share may change. One that is asleep, or has been frozen, keeps the share that it has.
    pub(crate) fn is_share_open(&self) -> bool {
        self.check_awake().is_ok() && (self.config.memory.is_inside || !self.is_frozen())
    }

    pub(crate) fn is_frozen(&self) -> bool {
        self.is_frozen.get() != 0
    }

    pub(crate) fn peers(&self) -> u64 {
        self.peers.get()
    }

    /// Fails unless a stream in that place can use the pool's memory.
    #[inline]
    pub(crate) fn check_reach(&self, place: Place) -> Result<(), Error> {
        let is_peer = |device| self.peers() & 1u64.checked_shl(device).unwrap_or(0) != 0;
        match place {
            Place::OtherDevice(device) if !self.config.is_host_visible && !is_peer(device) => {
                Err(Error::ForeignStream { device: Some(device) })
            }
            _ => Ok(()),
        }
    }

    /// A forked child must keep off the pool's locks, since their holders did not come along.
    #[inline]
    pub(crate) fn check_not_forked(&self) -> Result<(), Error> {
        let is_forked =
            self.fork.as_ref().is_some_and(ForkWatch::has_forked) || self.driver.forked();
        if is_forked { Err(Error::Forked) } else { Ok(()) }
    }

    /// Runs `work`, which stages no job, under the lock. No context is entered, and no handler is called.
    pub(crate) fn with_state<R>(&self, work: impl FnOnce(&mut State<D>) -> R) -> Result<R, Error> {
        self.check_not_forked()?;
        let mut state = lock(&self.state);
        let result = work(&mut state);
        self.publish(&mut state);
        Ok(result)
    }

    /// Ends one hold of the lock.
    pub(super) fn publish(&self, state: &mut State<D>) -> Changes {
        state.memory.set_manner(Manner::Usual);
        let (changes, memory) = (state.memory.budget_mut().take_changes(), &state.memory);
        self.peers.set(memory.peers());
        self.is_frozen.set(memory.budget().is_frozen().into());
        let (Changes { peak_reserved_bytes, growths, .. }, budget) = (changes, memory.budget());
        // A fixed pool still counts the memory that its children have as reserved.
        let reserved_bytes = budget.reserved_bytes() + state.children.inside_bytes();
        self.counters.set_reserved(
            (reserved_bytes - memory.absent_bytes(), memory.absent_bytes()),
            peak_reserved_bytes,
            growths,
            budget.lent_bytes(),
        );
        let (largest_bytes, pages) =
            (memory.unowned().largest_bytes(), memory.entries_used() as u64);
        self.counters.set_layout(largest_bytes, memory.pages().open_bytes(), pages);
        changes
    }
}
