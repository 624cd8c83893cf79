//! A pool with the rules of PyTorch's and CuPy's own allocators: its lock, and its interface.

use std::mem::ManuallyDrop;
use std::ops::Range;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering};
use std::sync::{Arc, Mutex, MutexGuard, TryLockError};

use cupool::driver::{RawPage, entered};
use cupool::{Backing, Driver, DriverError, Pool};
use cupool_capi::ffi::{Statistics, Status};
use cupool_capi::{Budget, Error, Result, Settings};

use crate::blocks::{Blocks, Met, raw};
use crate::checkpoint::{self, Checkpoint};
use crate::device::Device;
use crate::lanes::Name;
use crate::ledger::{Gauges, Observer, Reset, Usage};
use crate::private::{Borrowed, PrivateId, PrivatePool, Source};
use crate::proxy::{ProxyDriver, lock};
use crate::routes::Filter;
use crate::segments::{self, Routed};
use crate::sleep;
use crate::snapshot::{self, Piece};

type Guard<'a, D> = MutexGuard<'a, Blocks<D>>;

/// A pool for a program that was written for PyTorch's or CuPy's allocator.
///
/// A freed block is reused at once on the stream that allocated it. It goes to another stream, or
/// back to the driver, only after a wait for the whole device. The pool calls the driver on a stream
/// only during a call that is given that stream, so the caller may destroy streams as it likes.
///
/// Any number of threads may use it. They take turns, as with those allocators.
pub struct FrameworkPool<D: Device> {
    blocks: ManuallyDrop<Mutex<Blocks<D>>>,
    pool: ManuallyDrop<Pool<ProxyDriver<D>>>,
    /// Addresses that were freed while another thread held `blocks`.
    late_frees: Mutex<Vec<u64>>,
    /// Set after each push there. It is Relaxed: a free that must be seen happens before its reader.
    has_late_frees: AtomicBool,
    /// The bits of the share of the device that it may hold. It is Relaxed, and written under the lock.
    fraction: AtomicU64,
    device_bytes: u64,
    has_budget: bool,
    initial_bytes: u64,
}

impl<D: Device> FrameworkPool<D> {
    /// Builds a pool on `device`.
    pub fn new(
        device: D,
        settings: &Settings,
        observer: Option<Arc<dyn Observer>>,
    ) -> Result<Self> {
        let capacities = settings.capacities;
        let neighbours = entered(&device, || device.neighbours()).map_err(cupool::Error::from)?;
        let mut builder = settings.builder(ProxyDriver::new(device));
        // The frameworks copy with `cudaMemcpyAsync`, which cannot take mapped pages to a GPU that is
        // not a peer.
        if settings.backing.is_none() && neighbours.strangers != 0 {
            builder = builder.backing(Backing::Plain);
        }
        // Captures have lanes of their own, and each graph keeps those that it was captured on.
        let lanes = (2 * (capacities.streams + capacities.graphs + 1)).min(1 << 16);
        builder = builder.blocks(capacities.blocks()?).lanes(lanes).graphs(capacities.graphs);
        let pool = builder.take_from_lanes(true).host_access(false).thrifty(false).build()?;
        let mut blocks = Blocks::new(pool.clone(), settings)?;
        blocks.ledger.observer = observer;
        Ok(Self {
            blocks: ManuallyDrop::new(Mutex::new(blocks)),
            late_frees: Mutex::default(),
            has_late_frees: AtomicBool::new(false),
            fraction: AtomicU64::new(1f64.to_bits()),
            device_bytes: memory(&pool)?.1,
            has_budget: !matches!(settings.budget, Budget::Device),
            initial_bytes: settings.initial_bytes,
            pool: ManuallyDrop::new(pool),
        })
    }

    /// Its device.
    pub fn device(&self) -> &D {
        &self.pool.driver().device
    }

    /// Whether this process is a fork of the one that built it.
    #[inline]
    pub fn is_forked(&self) -> bool {
        self.pool.is_forked()
    }

    /// In a forked child the lock may be held for good, by a thread that did not come along.
    #[inline]
    fn lock(&self) -> Result<Guard<'_, D>> {
        if self.is_forked() {
            return Err(cupool::Error::Forked.into());
        }
        Ok(self.with_late_frees(lock(&self.blocks)))
    }

    #[inline]
    fn try_lock(&self) -> Option<Guard<'_, D>> {
        match self.blocks.try_lock() {
            Ok(blocks) => Some(self.with_late_frees(blocks)),
            Err(TryLockError::Poisoned(error)) => Some(self.with_late_frees(error.into_inner())),
            Err(TryLockError::WouldBlock) => None,
        }
    }

    #[inline]
    fn with_late_frees<'a>(&self, mut blocks: Guard<'a, D>) -> Guard<'a, D> {
        if self.has_late_frees.load(Ordering::Relaxed) {
            self.make_late_frees(&mut blocks);
        }
        blocks
    }

    #[cold]
    fn make_late_frees(&self, blocks: &mut Blocks<D>) {
        let mut late_frees = lock(&self.late_frees);
        self.has_late_frees.store(false, Ordering::Relaxed);
        let addresses = std::mem::take(&mut *late_frees);
        // A free may call the driver, and the next late one must not wait for that.
        drop(late_frees);
        addresses.into_iter().for_each(|address| _ = blocks.free(address));
    }

    /// Allocates for work queued on `stream` from now on. Zero bytes give address zero. If the stream
    /// is capturing, the graph holds the memory. Before it fails, it waits for the device.
    ///
    /// # Safety
    /// `stream` is a stream of the pool's device, or one of the default streams 0, 1 and 2, and is
    /// alive during the call.
    pub unsafe fn alloc(&self, bytes: usize, stream: u64) -> Result<u64> {
        // SAFETY: the caller's promise.
        unsafe { self.alloc_for(bytes, stream, None) }
    }

    /// As [`alloc`](Self::alloc), but for PyTorch, whose routes may send it to a private pool. Before
    /// it looks for more memory it calls `relieve`, with no lock held.
    ///
    /// # Safety
    /// As for `alloc`.
    pub unsafe fn alloc_routed(
        &self,
        bytes: usize,
        stream: u64,
        relieve: &dyn Fn(),
    ) -> Result<u64> {
        // SAFETY: the caller's promise.
        unsafe { self.alloc_for(bytes, stream, Some(relieve)) }
    }

    /// As [`alloc`](Self::alloc), but only if that needs no wait for a thread, the driver or the device.
    ///
    /// # Safety
    /// As for `alloc`.
    #[inline]
    pub unsafe fn try_alloc(&self, bytes: usize, stream: u64) -> Option<u64> {
        let mut blocks = (bytes > 0 && !self.is_forked()).then(|| self.try_lock())??;
        // SAFETY: the caller's promise.
        let met = unsafe { blocks.prepare(raw(stream)) }.ok()?;
        blocks.alloc_warm(met, bytes)
    }

    /// # Safety
    /// The stream is alive.
    #[inline]
    unsafe fn alloc_for(&self, bytes: usize, stream: u64, torch: Option<&dyn Fn()>) -> Result<u64> {
        if bytes == 0 {
            return Ok(0);
        }
        let mut blocks = self.lock()?;
        // SAFETY: the caller's promise.
        let met = unsafe { blocks.prepare(raw(stream))? };
        let route = match torch {
            // SAFETY: the caller's promise.
            Some(_) => unsafe { blocks.routes.find(self.device(), stream, met.capture())? },
            None => None,
        };
        let routed = |pool| Routed { pool, stream: Name::of(met.stream), requested_bytes: bytes };
        let warm = match route {
            None => blocks.alloc_warm(met, bytes),
            Some(pool) => segments::alloc(&mut blocks, routed(pool)),
        };
        warm.map_or_else(|| self.alloc_cold(blocks, met, bytes, route.map(routed), torch), Ok)
    }

    /// Looks for memory, and after a shortage gathers all that is free and looks again.
    #[cold]
    fn alloc_cold(
        &self,
        blocks: Guard<D>,
        met: Met,
        bytes: usize,
        routed: Option<Routed>,
        torch: Option<&dyn Fn()>,
    ) -> Result<u64> {
        let attempt = |mut blocks: Guard<'_, D>| match routed {
            None => blocks.alloc_cold(met, bytes),
            Some(request) => self.alloc_private(blocks, request),
        };
        drop(blocks);
        torch.inspect(|relieve| relieve());
        let mut result = self.lock().and_then(attempt);
        if result.as_ref().is_err_and(is_shortage) {
            let mut blocks = self.lock()?;
            blocks.ledger.usage.retries += 1;
            result = self.gather(blocks, Blocks::wait).and_then(|mut blocks| {
                // A caller's allocator can have only what this pool gives back to the driver.
                if routed.is_some_and(|it| {
                    blocks.private.get(&it.pool).is_some_and(PrivatePool::is_borrowing)
                }) {
                    blocks.calling(|it| it.pool.trim_to(self.initial_bytes))?;
                }
                attempt(blocks)
            });
        }
        result.or_else(|error| {
            let blocks = &mut *self.lock()?;
            if is_exhaustion(error.status()) {
                let may_resort = torch.is_some() && routed.is_none() && met.capture().is_none();
                let resort = || segments::alloc_last_resort(blocks, Name::of(met.stream), bytes);
                if let Some(address) = may_resort.then(resort).flatten() {
                    return Ok(address);
                }
                blocks.ledger.usage.exhaustions += 1;
            }
            blocks.ledger.failures += 1;
            Err(error)
        })
    }

    /// Allocates in a private pool, which may need a new segment.
    fn alloc_private(&self, mut blocks: Guard<D>, request: Routed) -> Result<u64> {
        blocks.check_awake()?;
        blocks.take_back_stranded()?;
        if let Some(address) = segments::alloc(&mut blocks, request) {
            return Ok(address);
        }
        let pool = segments::find(&mut blocks, request.pool)?;
        let (bytes, Some(source)) = (pool.segment_bytes(request.bytes()), pool.source.clone())
        else {
            segments::grow(&mut blocks, request)?;
            return Ok(segments::alloc(&mut blocks, request).expect("it has just got a hole"));
        };
        let reserved_bytes = blocks.ledger.usage.reserved_bytes.all.current as u64;
        drop(blocks);
        let address = (reserved_bytes.saturating_add(bytes) <= self.limit_bytes())
            .then(|| source.allocate(bytes));
        let refusal =
            DriverError { call: "a MemPool's allocator", code: DriverError::OUT_OF_MEMORY };
        let address = address.flatten().ok_or(cupool::Error::from(refusal))?;
        // If the pool has gone or fallen asleep meanwhile, this is dropped after the lock.
        let mut segment = Some(Borrowed { source, address });
        let blocks = &mut *self.lock()?;
        blocks.check_awake()?;
        segments::add_borrowed(blocks, request, &mut segment, bytes)?;
        self.apply_limit(blocks)?;
        Ok(segments::alloc(blocks, request).expect("it has just got a hole"))
    }

    /// Makes a `wait` for the device, and takes back what unused private pools have free.
    fn gather<'a>(
        &'a self,
        mut blocks: Guard<'a, D>,
        wait: fn(&mut Blocks<D>) -> Result,
    ) -> Result<Guard<'a, D>> {
        wait(&mut blocks)?;
        let released = segments::release_unused(&mut blocks);
        if released.is_empty() {
            return Ok(blocks);
        }
        drop(blocks);
        drop(released);
        self.lock().and_then(|blocks| self.apply_limit(&blocks).map(|()| blocks))
    }

    /// Frees an allocation. Zero is ignored, and in a forked child so is every address: the memory is
    /// the parent's. It calls the driver only on a lasting stream that was recorded.
    ///
    /// It never waits for the pool's lock: the holder may be waiting for the device, and the device for
    /// a host callback that frees. An unknown address is then not reported.
    #[inline]
    pub fn free(&self, address: u64) -> Result {
        if address == 0 || self.is_forked() {
            return Ok(());
        }
        if let Some(mut blocks) = self.try_lock() {
            return blocks.free(address);
        }
        let mut late_frees = lock(&self.late_frees);
        late_frees.push(address);
        self.has_late_frees.store(true, Ordering::Relaxed);
        Ok(())
    }

    /// Holds back the allocation's reuse until all that is queued on `stream` before its free has
    /// finished. If `stream` is capturing, that is until the graph is gone, but a capture with a
    /// route follows PyTorch: a block that is freed during it waits only for its end.
    ///
    /// # Safety
    /// `stream` is alive during the call, and may be of any device. If it `is_lasting`, it is of the
    /// pool's device and is never destroyed.
    pub unsafe fn record_stream(&self, address: u64, stream: u64, is_lasting: bool) -> Result {
        // SAFETY: the caller's promise.
        unsafe { self.lock()?.record(address, stream, is_lasting) }
    }

    /// Closes a stream's lane now, and not only once others need it. The stream may be gone already.
    pub fn forget_stream(&self, stream: u64) -> Result {
        self.lock()?.calling(|it| it.lanes.forget(it.pool.driver(), Name::of(raw(stream))));
        Ok(())
    }

    /// Waits for the device, and gives free memory back to the driver down to `keep_bytes`.
    pub fn trim(&self, keep_bytes: u64) -> Result {
        let mut blocks = self.gather(self.lock()?, Blocks::wait)?;
        Ok(blocks.calling(|it| it.pool.trim_to(keep_bytes)).map(drop)?)
    }

    /// PyTorch's `emptyCache`. For one private pool it leaves the streams their free memory.
    pub fn empty_cache(&self, pool: PrivateId) -> Result {
        if pool == PrivateId::NONE {
            return self.trim(self.initial_bytes);
        }
        let blocks = self.lock()?;
        if blocks.private.get(&pool).is_some_and(|it| it.uses == 0) {
            let mut blocks = self.gather(blocks, Blocks::wait_for_closed)?;
            blocks.calling(|it| it.pool.trim_to(self.initial_bytes))?;
        }
        Ok(())
    }

    /// Waits for every device in use, gives the pool's pages back to the driver, and returns their size.
    /// The contents go to `keep`, or are discarded. Segments from callers' allocators stay as they are.
    ///
    /// # Safety
    /// As for [`cupool_capi::sleep`].
    pub unsafe fn sleep(&self, keep: Option<Range<u64>>) -> Result<u64> {
        // SAFETY: the caller's promise.
        unsafe { sleep::sleep(&mut *self.lock()?, keep) }
    }

    /// As [`Pool::wake`].
    pub fn wake(&self) -> Result {
        let mut blocks = self.lock()?;
        if !self.is_asleep() {
            return Ok(());
        }
        sleep::wake(&mut blocks)?;
        let limit_bytes = self.own_limit_bytes(&blocks);
        drop(blocks);
        // The fraction may have been lowered meanwhile. The pool is awake even if this fails.
        if self.pool.stats().reserved_bytes > limit_bytes {
            _ = self.trim(limit_bytes);
        }
        Ok(())
    }

    /// Whether it is asleep, falling asleep or waking.
    pub fn is_asleep(&self) -> bool {
        self.pool.is_asleep()
    }

    /// What the fraction allows, for the pool and for callers' allocators together.
    fn limit_bytes(&self) -> u64 {
        match f64::from_bits(self.fraction.load(Ordering::Relaxed)) {
            1.0 => u64::MAX,
            fraction => (fraction * self.device_bytes as f64) as u64,
        }
    }

    fn own_limit_bytes(&self, blocks: &Blocks<D>) -> u64 {
        self.limit_bytes().saturating_sub(blocks.ledger.borrowed_bytes)
    }

    fn apply_limit(&self, blocks: &Blocks<D>) -> Result {
        Ok(self.pool.set_limit(self.own_limit_bytes(blocks))?)
    }

    /// Keeps the pool to a share of its device, within its budget. Free memory over that goes back.
    pub fn set_fraction(&self, fraction: f64) -> Result {
        if !(0.0..=1.0).contains(&fraction) {
            return Err(Error::Invalid("the memory fraction must be from 0 to 1"));
        }
        let (blocks, inner) = (self.lock()?, self.pool.stats());
        let reserved_bytes = inner.reserved_bytes + inner.sleeping_bytes;
        if self.pool.is_fixed() && reserved_bytes as f64 > fraction * self.device_bytes as f64 {
            return Err(Error::Invalid(
                "a pool with grow=False holds more than this fraction allows",
            ));
        }
        self.fraction.store(fraction.to_bits(), Ordering::Relaxed);
        self.apply_limit(&blocks)?;
        let limit_bytes = self.own_limit_bytes(&blocks);
        drop(blocks);
        if reserved_bytes > limit_bytes { self.trim(limit_bytes) } else { Ok(()) }
    }

    /// The share of its device that it may hold.
    pub fn fraction(&self) -> f64 {
        let fraction = f64::from_bits(self.fraction.load(Ordering::Relaxed));
        let by_budget = self.pool.stats().budget_bytes as f64 / self.device_bytes as f64;
        if self.has_budget { fraction.min(by_budget) } else { fraction }
    }

    /// About the largest request that would succeed.
    pub fn available_bytes(&self) -> Result<u64> {
        let it = self.stats()?;
        if self.is_asleep() {
            return Ok(0);
        }
        let room_bytes =
            it.budget_bytes.saturating_sub(it.reserved_bytes).min(memory(&self.pool)?.0);
        let inner = self.pool.stats();
        Ok(room_bytes
            + inner.reserved_bytes.saturating_sub(inner.allocated_bytes + inner.graph_bytes))
    }

    /// Adds a use to a private pool. If that makes the pool, its segments will come from `source`.
    pub fn retain_private(&self, id: PrivateId, source: Option<Arc<dyn Source>>) -> Result {
        segments::retain(&mut *self.lock()?, id, source.clone());
        Ok(())
    }

    /// Ends a use. Once it has none, a private pool loses its free segments at the next trim or shortage.
    pub fn release_private(&self, id: PrivateId) -> Result {
        self.with_private(id, |pool| pool.uses = pool.uses.saturating_sub(1))
    }

    /// How many uses a private pool has.
    pub fn private_uses(&self, id: PrivateId) -> Result<u32> {
        self.with_private(id, |pool| pool.uses)
    }

    fn with_private<T>(
        &self,
        id: PrivateId,
        action: impl FnOnce(&mut PrivatePool<D>) -> T,
    ) -> Result<T> {
        segments::find(&mut *self.lock()?, id).map(action)
    }

    /// Lets other allocations have a private pool's free memory when there is no other, or stops that.
    pub fn set_last_resort(&self, id: PrivateId, is_last_resort: bool) -> Result {
        self.with_private(id, |pool| pool.is_last_resort = is_last_resort)
    }

    /// Has each later block of a private pool take a whole segment.
    pub fn forbid_splits(&self, id: PrivateId) -> Result {
        self.with_private(id, |pool| pool.never_splits = true)
    }

    /// Adds a use to a private pool, and sends it the allocations that `filter` accepts.
    ///
    /// # Safety
    /// `stream` is the caller's current one, and is alive during the call.
    pub unsafe fn begin_route(&self, id: PrivateId, filter: Filter, stream: u64) -> Result {
        let blocks = &mut *self.lock()?;
        // SAFETY: the caller's promise.
        let met = unsafe { blocks.prepare(raw(stream))? };
        segments::retain(blocks, id, None);
        blocks.routes.begin(id, filter, stream, met.capture());
        Ok(())
    }

    /// Ends a route. Its use stays.
    pub fn end_route(&self, id: PrivateId) -> Result {
        self.lock()?.routes.end(id)
    }

    /// Notes which blocks of a private pool are live.
    pub fn checkpoint(&self, id: PrivateId) -> Result<Checkpoint> {
        checkpoint::take(&mut *self.lock()?, id)
    }

    /// Frees the live blocks of the checkpoint's pool, returns their addresses, and makes its own live.
    pub fn restore(&self, checkpoint: &Checkpoint) -> Result<Vec<u64>> {
        checkpoint::restore(&mut *self.lock()?, checkpoint)
    }

    /// The addresses of a live block.
    pub fn block(&self, address: u64) -> Result<Range<u64>> {
        self.lock()?.live.get(&address).map(|it| it.range()).ok_or(Error::UnknownAddress(address))
    }

    /// The addresses of a live block that another process is about to map. The pool cannot sleep until
    /// the block is freed.
    pub fn export(&self, address: u64) -> Result<Range<u64>> {
        let mut blocks = self.lock()?;
        blocks.check_awake()?;
        let allocation = blocks.live.get_mut(&address).ok_or(Error::UnknownAddress(address))?;
        allocation.hold().is_exported = true;
        Ok(allocation.range())
    }

    /// The addresses of the driver's or caller's segment that has `address`, unless a page has it.
    pub fn segment(&self, address: u64) -> Result<Option<Range<u64>>> {
        let blocks = self.lock()?;
        let mut private = blocks.private.values().flat_map(PrivatePool::segments);
        Ok(match self.pool.driver().mappings().find(address) {
            Some((range, page)) => page.is_none().then_some(range),
            None => private.find(|it| it.range.contains(&address)).map(|it| it.range.clone()),
        })
    }

    /// The addresses of the pool's page or segment that has `address`, and the page if it is one.
    /// That stays the pool's for the length of `action`.
    pub(crate) fn with_mapping<T>(
        &self,
        address: u64,
        action: impl FnOnce(Option<(Range<u64>, Option<RawPage>)>) -> T,
    ) -> T {
        let mappings = self.pool.driver().mappings();
        action(mappings.find(address))
    }

    /// Shows `see` every reserved byte. No event happens meanwhile.
    pub fn snapshot(&self, see: impl FnOnce(&[Piece])) -> Result {
        let blocks = self.lock()?;
        snapshot::pieces(&blocks).map(|pieces| see(&pieces))
    }

    /// Its figures in PyTorch's terms.
    pub fn usage(&self) -> Result<Usage> {
        Ok(self.lock()?.ledger.usage.within_reserved())
    }

    /// What each private pool holds.
    pub fn private_usage(&self) -> Result<Vec<(PrivateId, Gauges)>> {
        let held = |pool: &PrivatePool<D>| match self.is_asleep() && !pool.is_borrowing() {
            true => pool.reserved_bytes.emptied(),
            false => pool.reserved_bytes,
        };
        Ok(self.lock()?.private.iter().map(|(&id, pool)| (id, held(pool))).collect())
    }

    /// Its figures.
    pub fn stats(&self) -> Result<Statistics> {
        let blocks = self.lock()?;
        let (ledger, inner) = (&blocks.ledger, self.pool.stats());
        let (live, active) = (ledger.usage.allocated_bytes.all, ledger.usage.active_bytes.all);
        let private = blocks.private.values().map(|pool| pool.reserved_bytes.all.current as u64);
        Ok(Statistics {
            budget_bytes: inner.budget_bytes.min(self.own_limit_bytes(&blocks)),
            reserved_bytes: inner.reserved_bytes,
            allocated_bytes: live.current as u64,
            requested_bytes: ledger.live_requested_bytes,
            pending_bytes: inner.pending_bytes + (active.current - live.current) as u64,
            graph_bytes: inner.graph_bytes + private.sum::<u64>() - ledger.borrowed_bytes,
            peak_reserved_bytes: inner.peak_reserved_bytes,
            peak_allocated_bytes: live.peak as u64,
            allocations: ledger.allocations,
            frees: ledger.allocations - blocks.live.len() as u64,
            growths: inner.growths,
            failures: ledger.failures,
        })
    }

    /// The free pages that it has mapped into views, for requests that fitted no hole.
    pub fn page_moves(&self) -> u64 {
        self.pool.stats().page_moves
    }

    /// What a sleep has given back, and a wake needs again.
    pub fn sleeping_bytes(&self) -> u64 {
        self.pool.stats().sleeping_bytes
    }

    /// Starts its peaks, or the sums in its [`usage`](Self::usage), again from now.
    pub fn reset(&self, what: Reset) -> Result {
        let blocks = &mut *self.lock()?;
        blocks.ledger.reset(what);
        blocks.private.values_mut().for_each(|pool| pool.reserved_bytes.reset(what));
        if what == Reset::Peaks {
            self.pool.reset_peaks();
        }
        Ok(())
    }

    /// See [`Pool::audit`].
    #[cfg(feature = "sim")]
    pub fn audit(&self) {
        self.pool.audit();
    }

    /// A readable account of the pool and its streams.
    pub fn dump(&self) -> Result<String> {
        let blocks = self.lock()?;
        Ok(format!("{:#}{}", self.pool.dump()?, blocks.lanes.legend()))
    }
}

impl<D: Device> Drop for FrameworkPool<D> {
    /// In a forked child, or if the device cannot be waited for, the memory stays with the process.
    fn drop(&mut self) {
        let Ok(mut blocks) = self.lock() else { return };
        if blocks.wait().or_else(|_| blocks.wait()).is_err() {
            return;
        }
        _ = blocks.quarantine.destroy_events(self.device());
        drop(blocks);
        // SAFETY: neither is used again. The pool goes last, and finds no work in flight.
        unsafe {
            ManuallyDrop::drop(&mut self.blocks);
            ManuallyDrop::drop(&mut self.pool);
        }
    }
}

/// The device's free and total memory.
fn memory<D: Driver>(pool: &Pool<D>) -> Result<(u64, u64)> {
    let driver = pool.driver();
    Ok(entered(driver, || driver.memory(pool.backing())).map_err(cupool::Error::from)?)
}

/// Whether a wait for the device may cure the error.
fn is_shortage(error: &Error) -> bool {
    is_exhaustion(error.status()) || error.status() == Status::CupoolErrorCapacity
}

pub(crate) fn is_exhaustion(status: Status) -> bool {
    matches!(status, Status::CupoolErrorOutOfMemory | Status::CupoolErrorPending)
}
