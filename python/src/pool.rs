//! A pool with the rules of PyTorch's and CuPy's own allocators.

use std::mem::ManuallyDrop;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Mutex, MutexGuard, TryLockError};

use cupool::driver::RawStream;
use cupool::{Backing, Buffer, Lane, MIB, Pool};
use cupool_capi::ffi::{Statistics, Status};
use cupool_capi::{Error, Result, Settings, entered};
use rustc_hash::FxHashMap;

use crate::device::{Activity, Device, activity_of};
use crate::graphs::{Filter, GraphPoolId, Graphs};
use crate::lanes::{Key, Lanes, Name};
use crate::proxy::{Capturing, Proxy, ProxyDriver, lock};
use crate::quarantine::{Block, Quarantine};

/// The alignment of every address, as with the frameworks' own allocators. Textures need it.
pub const ALIGN: u64 = 512;

/// Some freed memory that a framework's own allocator would reuse needs a wait for the device here.
/// The pool makes that wait at a miss, if there is more of it than this and than there are live bytes.
const STRANDED_BYTES: u64 = 256 * MIB;

struct Allocation<D: Device> {
    block: Block<D>,
    requested_bytes: u64,
    key: Key,
    proxy: RawStream,
    /// What its reuse must wait for: streams by their ids, and `None` for the device.
    users: Vec<Option<u64>>,
    /// Whether one of them may be a stream of another device.
    may_have_travelled: bool,
    /// Whether another stream of a capture in its own graph pool uses it.
    is_forked: bool,
}

struct State<D: Device> {
    live: FxHashMap<u64, Allocation<D>>,
    lanes: Lanes<D>,
    quarantine: Quarantine<D>,
    graphs: Graphs,
    /// The figures of live allocations. To the inner pool, quarantined blocks are live too.
    figures: Statistics,
    /// Freed blocks that two streams of a capture use. Its graph pool gets them when it has ended.
    forked: Vec<Allocation<D>>,
    /// What captures outside any graph pool have freed since the last wait.
    scratch_bytes: u64,
    /// The number of waits that `catch_up` has acted on.
    waits: u64,
}

/// A pool for a program that was written for PyTorch's or CuPy's allocator.
///
/// A freed block is reused at once on the stream that allocated it. It goes to another stream, or
/// back to the driver, only after a wait for the whole device. The pool calls the driver on a stream
/// only during a call that is given that stream, so the caller may destroy streams as it likes.
///
/// Any number of threads may use it. They take turns, as with those allocators.
pub struct FrameworkPool<D: Device> {
    state: ManuallyDrop<Mutex<State<D>>>,
    pool: ManuallyDrop<Pool<ProxyDriver<D>>>,
    /// Addresses that were freed while another thread held `state`.
    late_frees: Mutex<Vec<u64>>,
    /// Set after each push there. It is Relaxed: a free that must be seen happens before its reader.
    has_late_frees: AtomicBool,
    may_wait_early: bool,
    /// Whether the host may write a block as soon as it has it, which pinned and managed memory allow.
    hands_out_idle: bool,
}

impl<D: Device> FrameworkPool<D> {
    /// Builds a pool on `device`.
    pub fn new(device: D, settings: &Settings) -> Result<Self> {
        let capacities = settings.capacities;
        let neighbours = entered(&device, || device.neighbours()).map_err(cupool::Error::from)?;
        let mut builder = settings.builder(ProxyDriver::new(device));
        // The frameworks copy with `cudaMemcpyAsync`, which cannot take mapped pages to a GPU that is
        // not a peer.
        if settings.backing.is_none() && neighbours.strangers != 0 {
            builder = builder.backing(Backing::Plain);
        }
        // Captures have lanes of their own, and each graph keeps those that it was captured on.
        let blocks = capacities.blocks()?;
        let lanes = (2 * (capacities.streams + capacities.graphs)).min(1 << 16);
        builder = builder.blocks(blocks).lanes(lanes).graphs(capacities.graphs);
        let pool = builder.take_from_lanes(true).host_access(false).thrifty(false).build()?;
        let state = State {
            live: FxHashMap::default(),
            lanes: Lanes::new(capacities.streams),
            quarantine: Quarantine::new(),
            graphs: Graphs::default(),
            figures: Statistics::default(),
            forked: Vec::new(),
            scratch_bytes: 0,
            waits: 0,
        };
        Ok(Self {
            state: ManuallyDrop::new(Mutex::new(state)),
            late_frees: Mutex::default(),
            has_late_frees: AtomicBool::new(false),
            may_wait_early: settings.may_steal,
            hands_out_idle: matches!(pool.backing(), Backing::Pinned | Backing::Managed),
            pool: ManuallyDrop::new(pool),
        })
    }

    /// In a forked child the lock may be held for good, by a thread that did not come along.
    #[inline]
    fn lock(&self) -> Result<MutexGuard<'_, State<D>>> {
        if self.pool.is_forked() {
            return Err(cupool::Error::Forked.into());
        }
        Ok(self.update(lock(&self.state)))
    }

    /// Acts on what has happened since the lock was last taken. No earlier wait covers a late free.
    #[inline]
    fn update<'a>(&self, mut state: MutexGuard<'a, State<D>>) -> MutexGuard<'a, State<D>> {
        self.catch_up(&mut state);
        if self.has_late_frees.load(Ordering::Relaxed) {
            let mut late_frees = lock(&self.late_frees);
            self.has_late_frees.store(false, Ordering::Relaxed);
            late_frees.drain(..).for_each(|address| _ = self.remove(&mut state, address));
        }
        state
    }

    /// Acts on a wait that the inner pool has made. Nothing has been freed since.
    #[inline]
    fn catch_up(&self, state: &mut State<D>) {
        let waits = self.pool.driver().waits();
        if std::mem::replace(&mut state.waits, waits) != waits {
            state.quarantine.clear();
            (state.scratch_bytes, state.lanes.abandoned_bytes) = (0, 0);
        }
    }

    /// Waits for the device, after which every freed byte can go anywhere.
    fn wait(&self, state: &mut State<D>) -> Result {
        self.pool.driver().wait().map_err(cupool::Error::from)?;
        self.catch_up(state);
        state.graphs.await_released(&self.pool)
    }

    /// Finds out what a stream is doing, and takes the chance to fence it.
    ///
    /// # Safety
    /// The stream is alive.
    #[inline]
    unsafe fn meet(&self, state: &mut State<D>, stream: RawStream) -> Result<(Key, Option<u64>)> {
        let driver = self.pool.driver();
        // SAFETY: the caller's promise.
        Ok(match unsafe { activity_of(&driver.device, stream)? } {
            Activity::Eager(id) => {
                // SAFETY: the caller's promise, and the id is the stream's.
                unsafe { state.quarantine.fence(driver, stream, id) };
                (Key::Stream(id), None)
            }
            Activity::Unknown => (Key::Unknown, None),
            Activity::Capturing(id) => match state.graphs.group_of(stream, id) {
                Some(group) => (Key::Group(Name::of(stream), group), Some(id)),
                None => (Key::Capture(Name::of(stream), id), Some(id)),
            },
        })
    }

    /// Runs `action` on the lane of `key`, where the pool can reach `stream` if it is in a capture.
    #[inline]
    fn on_lane<T>(
        &self,
        lanes: &mut Lanes<D>,
        (key, capture): (Key, Option<u64>),
        stream: RawStream,
        action: impl FnOnce(&mut Lane<ProxyDriver<D>>) -> std::result::Result<T, cupool::Error>,
    ) -> Result<T> {
        let entry = lanes.find_or_open(&self.pool, key, stream)?;
        let Some(id) = capture else { return Ok(action(&mut entry.lane)?) };
        let capturing = Capturing { proxy: entry.proxy, stream, id };
        Ok(self.pool.driver().while_capturing(capturing, || action(&mut entry.lane))?)
    }

    /// Allocates for work queued on `stream` from now on. Zero bytes give address zero. If the stream
    /// is capturing, the graph holds the memory. Before it fails, it waits for the device.
    ///
    /// # Safety
    /// `stream` is a stream of the pool's device, or one of the default streams 0, 1 and 2, and is
    /// alive during the call.
    pub unsafe fn alloc(&self, bytes: usize, stream: u64) -> Result<u64> {
        if bytes == 0 {
            return Ok(0);
        }
        let (state, stream) = (&mut *self.lock()?, raw(stream));
        // SAFETY: the caller's promise.
        let met @ (key, _) = unsafe { self.meet(state, stream)? };
        state.quarantine.poll(&self.pool.driver().device);
        if self.has_stranded_too_much(state) && is_miss(&mut state.lanes, key, bytes) {
            state.lanes.wait_for_closed(self.pool.driver())?;
            self.catch_up(state);
        }
        let attempt = |lanes: &mut Lanes<D>| self.on_lane(lanes, met, stream, |it| take(it, bytes));
        let block = match attempt(&mut state.lanes) {
            Err(error) if is_shortage(&error) => {
                self.wait(state).and_then(|()| attempt(&mut state.lanes))
            }
            taken => taken,
        };
        let block = block.inspect_err(|_| state.figures.failures += 1)?;
        self.hand_out(state, block, key, bytes as u64)
    }

    #[inline]
    fn has_stranded_too_much(&self, state: &State<D>) -> bool {
        let bytes =
            state.quarantine.unfenced_bytes + state.lanes.abandoned_bytes + state.scratch_bytes;
        bytes > state.figures.allocated_bytes.max(STRANDED_BYTES) && self.may_wait_early
    }

    #[inline]
    fn hand_out(
        &self,
        state: &mut State<D>,
        block: Block<D>,
        key: Key,
        requested_bytes: u64,
    ) -> Result<u64> {
        let users = match key {
            Key::Unknown => vec![None],
            Key::Stream(id) if self.hands_out_idle => vec![Some(id)],
            _ => Vec::new(),
        };
        if key.is_captured() && self.hands_out_idle {
            // The host may fill it for the replays to read. A use outside keeps it from being scratch.
            block.declare(&Proxy { handle: RawStream::LEGACY, is_captured: false })?;
        }
        let (address, block) = with_address(block);
        let (figures, proxy) = (&mut state.figures, block.stream().handle);
        figures.allocations += 1;
        figures.requested_bytes += requested_bytes;
        figures.allocated_bytes += block.bytes();
        figures.peak_allocated_bytes = figures.peak_allocated_bytes.max(figures.allocated_bytes);
        let allocation = Allocation {
            block,
            requested_bytes,
            key,
            proxy,
            users,
            may_have_travelled: false,
            is_forked: false,
        };
        state.live.insert(address, allocation);
        Ok(address)
    }

    /// Frees an allocation, with no driver call. Zero is ignored, and in a forked child so is every
    /// address: the memory is the parent's.
    ///
    /// It never waits for the pool's lock: the holder may be waiting for the device, and the device for
    /// a host callback that frees. An unknown address is then not reported.
    pub fn free(&self, address: u64) -> Result {
        if address == 0 || self.pool.is_forked() {
            return Ok(());
        }
        let state = match self.state.try_lock() {
            Ok(state) => state,
            Err(TryLockError::Poisoned(poisoned)) => poisoned.into_inner(),
            Err(TryLockError::WouldBlock) => {
                let mut late_frees = lock(&self.late_frees);
                late_frees.push(address);
                self.has_late_frees.store(true, Ordering::Relaxed);
                return Ok(());
            }
        };
        self.remove(&mut self.update(state), address)
    }

    #[inline]
    fn remove(&self, state: &mut State<D>, address: u64) -> Result {
        let allocation = state.live.remove(&address).ok_or(Error::UnknownAddress(address))?;
        state.figures.frees += 1;
        state.figures.requested_bytes -= allocation.requested_bytes;
        state.figures.allocated_bytes -= allocation.block.bytes();
        self.give_back(state, allocation);
        Ok(())
    }

    /// Returns a freed block to its lane, or puts it where it must wait first.
    #[inline]
    fn give_back(&self, state: &mut State<D>, allocation: Allocation<D>) {
        if allocation.is_forked
            && allocation.key.group().is_some_and(|it| state.graphs.is_capturing(it))
        {
            return state.forked.push(allocation);
        }
        let Allocation { block, key, proxy, mut users, may_have_travelled, .. } = allocation;
        let driver = self.pool.driver();
        match state.lanes.get(key).filter(|entry| entry.proxy == proxy) {
            _ if key.is_captured() => {
                driver.mark_busy(proxy);
                // PyTorch too keeps a graph pool's memory until a shortage or `empty_cache`.
                state.scratch_bytes += if key.group().is_none() { block.bytes() } else { 0 };
            }
            Some(entry) => {
                if entry.busy_since.replace(state.waits) != Some(state.waits) {
                    driver.mark_busy(proxy);
                }
            }
            // Its proxy may stand for another stream by now.
            None => users = vec![None],
        }
        if may_have_travelled {
            driver.involve_other_devices();
        }
        if !users.is_empty() {
            state.quarantine.add(block, &users);
        }
    }

    /// Holds back the allocation's reuse until all that is queued on `stream` before its free has
    /// finished, or if `stream` is capturing, until the graph is gone. A block of that graph's own
    /// graph pool waits only for the capture's end. Says whether the address is a live allocation's.
    ///
    /// # Safety
    /// `stream` is alive during the call. It may be of any device.
    pub unsafe fn record_stream(&self, address: u64, stream: u64) -> Result<bool> {
        let (state, stream) = (&mut *self.lock()?, raw(stream));
        if !state.live.contains_key(&address) {
            return Ok(false);
        }
        let device = &self.pool.driver().device;
        let has_company = !device.others_in_use().map_err(cupool::Error::from)?.is_empty();
        // SAFETY: the caller's promise.
        let is_ours = !has_company || unsafe { device.surely_owns(stream) };
        // SAFETY: the caller's promise.
        let met @ (key, _) = unsafe { self.meet(state, stream)? };
        let allocation = state.live.get_mut(&address).expect("it was there under this lock");
        if key.group().is_some() && key.group() == allocation.key.group() {
            allocation.is_forked |= key != allocation.key;
        } else if key.is_captured() {
            let declare = |lane: &mut Lane<_>| allocation.block.declare(lane.stream());
            self.on_lane(&mut state.lanes, met, stream, declare)?;
        }
        let user = match key {
            _ if !is_ours => None,
            Key::Unknown => None,
            Key::Stream(id) if key != allocation.key => Some(id),
            _ => return Ok(true),
        };
        allocation.may_have_travelled |= !is_ours;
        if !allocation.users.contains(&user) {
            allocation.users.push(user);
        }
        Ok(true)
    }

    /// Closes a stream's lane now, and not only once others need it. The stream may be gone already.
    pub fn forget_stream(&self, stream: u64) -> Result {
        self.lock()?.lanes.forget(self.pool.driver(), Name::of(raw(stream)));
        Ok(())
    }

    /// Waits for the device, and gives free memory back to the driver down to `keep_bytes`.
    pub fn trim(&self, keep_bytes: u64) -> Result {
        let mut state = self.lock()?;
        self.wait(&mut state)?;
        Ok(self.pool.trim_to(keep_bytes).map(drop)?)
    }

    /// Says that the capture which is about to begin, and whose streams `filter` accepts, shares its
    /// scratch memory with the other graphs of `graph_pool`.
    ///
    /// # Safety
    /// The replays of those graphs never overlap.
    pub unsafe fn begin_capture(&self, graph_pool: GraphPoolId, filter: Filter) -> Result {
        self.change_graphs(|graphs| graphs.begin_capture(&self.pool, graph_pool, filter))
    }

    /// Ends [`begin_capture`](Self::begin_capture).
    pub fn end_capture(&self, graph_pool: GraphPoolId) -> Result {
        self.change_graphs(|graphs| graphs.end_capture(&self.pool, graph_pool))
    }

    /// Says that one graph of `graph_pool` is about to be destroyed.
    pub fn release_graph(&self, graph_pool: GraphPoolId) -> Result {
        if self.pool.is_forked() {
            return Ok(());
        }
        self.change_graphs(|graphs| {
            // A program may read a graph's output after freeing it, for as long as it has the graph.
            self.pool.driver().mark_all_busy();
            graphs.release(&self.pool, graph_pool)
        })
    }

    /// Makes a change, and lets go of what only the captures and graph pools that it ended had held.
    fn change_graphs(&self, change: impl FnOnce(&mut Graphs) -> Result) -> Result {
        let state = &mut *self.lock()?;
        change(&mut state.graphs)?;
        std::mem::take(&mut state.forked).into_iter().for_each(|it| self.give_back(state, it));
        for group in state.graphs.remove_unused() {
            state.lanes.forget_group(self.pool.driver(), group);
            self.pool.keep_group(group, false)?;
        }
        Ok(())
    }

    /// Its figures.
    pub fn stats(&self) -> Result<Statistics> {
        let state = self.lock()?;
        let (own, inner) = (state.figures, self.pool.stats());
        Ok(Statistics {
            budget_bytes: inner.budget_bytes,
            reserved_bytes: inner.reserved_bytes,
            pending_bytes: inner.pending_bytes
                + inner.allocated_bytes.saturating_sub(own.allocated_bytes),
            graph_bytes: inner.graph_bytes,
            peak_reserved_bytes: inner.peak_reserved_bytes,
            growths: inner.growths,
            ..own
        })
    }

    /// Lowers each peak to its present value.
    pub fn reset_peaks(&self) -> Result {
        let figures = &mut self.lock()?.figures;
        figures.peak_allocated_bytes = figures.allocated_bytes;
        self.pool.reset_peaks();
        Ok(())
    }

    /// See [`Pool::audit`].
    #[cfg(feature = "sim")]
    pub fn audit(&self) {
        self.pool.audit();
    }

    /// A readable account of the pool and its streams.
    pub fn dump(&self) -> Result<String> {
        let state = self.lock()?;
        Ok(format!("{:#}{}", self.pool.dump()?, state.lanes.legend()))
    }
}

impl<D: Device> Drop for FrameworkPool<D> {
    /// In a forked child, or if the device cannot be waited for, the memory stays with the process.
    fn drop(&mut self) {
        let Ok(mut state) = self.lock() else { return };
        if self.wait(&mut state).or_else(|_| self.wait(&mut state)).is_err() {
            return;
        }
        _ = state.quarantine.destroy_events(&self.pool.driver().device);
        drop(state);
        // SAFETY: neither is used again. The pool goes last, and finds no work in flight.
        unsafe {
            ManuallyDrop::drop(&mut self.state);
            ManuallyDrop::drop(&mut self.pool);
        }
    }
}

/// Whether a request is likely to need more memory than its lane has. A capture that is under way
/// reuses what it has freed.
#[cold]
fn is_miss<D: Device>(lanes: &mut Lanes<D>, key: Key, bytes: usize) -> bool {
    lanes.get(key).is_none_or(|it| !key.is_captured() && it.lane.try_alloc::<u8>(bytes).is_err())
}

fn raw(stream: u64) -> RawStream {
    RawStream(stream.max(RawStream::LEGACY.0))
}

/// Whether a wait for the device may cure the error.
fn is_shortage(error: &Error) -> bool {
    is_exhaustion(error.status()) || error.status() == Status::CupoolErrorCapacity
}

pub(crate) fn is_exhaustion(status: Status) -> bool {
    matches!(status, Status::CupoolErrorOutOfMemory | Status::CupoolErrorPending)
}

/// Allocates at a multiple of [`ALIGN`]. With every size such a multiple, the first try nearly always
/// is one, and unlike an aligned search it can use a hole of just that size.
#[inline]
fn take<D: Device>(
    lane: &mut Lane<ProxyDriver<D>>,
    bytes: usize,
) -> std::result::Result<Block<D>, cupool::Error> {
    let bytes = bytes.checked_next_multiple_of(ALIGN as usize).unwrap_or(bytes);
    let (address, block) = with_address(lane.alloc(bytes)?);
    if address.is_multiple_of(ALIGN) {
        return Ok(block);
    }
    drop(block);
    lane.alloc_aligned(bytes, ALIGN)
}

/// A block's address, with no use recorded: the framework orders its uses itself.
#[inline]
fn with_address<D: Device>(block: Block<D>) -> (u64, Block<D>) {
    let raw = block.into_raw();
    // SAFETY: it was given up on the line above.
    (raw.address(), unsafe { Buffer::from_raw(raw) })
}
