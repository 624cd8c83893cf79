//! A pool with the rules of PyTorch's and CuPy's own allocators: its lock, and its interface.

mod figures;
mod limits;
mod miss;
mod private;
mod sleep;
mod wait;

use std::mem::ManuallyDrop;
use std::ops::Range;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering};
use std::sync::{Arc, Condvar, Mutex, MutexGuard, TryLockError};

use cupool::driver::{Neighbours, entered};
use cupool::{Backing, Builder, Driver, MIB, Pool};
use cupool_capi::{Budget, Error, Result, Settings};

pub(crate) use self::limits::check_fraction;
use self::miss::Request;
pub(crate) use self::miss::is_exhaustion;
use self::sleep::behind_wake;
use self::wait::Purpose;
use crate::blocks::{Blocks, Recorded, raw};
use crate::device::Device;
use crate::lanes::Name;
use crate::ledger::Observer;
use crate::mappings::Mappings;
use crate::private::{Lender, PrivateId, PrivatePool, Source};
use crate::proxy::{ProxyDriver, lock};
use crate::segments;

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
    /// The budget, if the caller has set one.
    budget_bytes: Option<u64>,
    initial_bytes: u64,
    /// Where private pools get their segments, unless that is the inner pool.
    cuda_malloc: Option<Lender>,
    /// Held by the one thread that is waiting for the device. It comes before `blocks`.
    waiting: Mutex<()>,
    /// Held by a switch from or to this pool, the only call that locks two pools. It comes before `waiting`.
    switching: Mutex<()>,
    /// Signalled, with `blocks`, when `Blocks::returning` falls.
    has_returned: Condvar,
}

/// What PyTorch adds to a request.
#[derive(Clone, Copy)]
pub struct FromPytorch<'a> {
    /// Whether an ordinary tensor must have plain memory, because expandable segments are turned off.
    pub wants_plain: bool,
    /// Frees what PyTorch can. It is called before the pool looks for more memory, with no lock held.
    pub relieve: &'a dyn Fn(),
}

impl<D: Device> FrameworkPool<D> {
    /// Builds a pool on `device` for CuPy, or for callers with plain addresses. They turn on peer access
    /// without telling the pool, so its memory is open to every peer.
    pub fn new(
        device: D,
        settings: &Settings,
        observer: Option<Arc<dyn Observer>>,
    ) -> Result<Self> {
        let has_strangers = neighbours(&device)?.strangers != 0;
        let mut builder = settings.builder(ProxyDriver::new(device));
        // CuPy copies with `cudaMemcpyAsync`, which cannot take mapped pages to a GPU that is not a peer.
        if settings.backing.is_none() && has_strangers {
            builder = builder.backing(Backing::Plain);
        }
        let pool = Self::build(builder, settings, observer, None)?;
        pool.open_to_all_peers().map(|()| pool)
    }

    /// Builds a pool on `device` for PyTorch, whose private pools take their segments from `cuda_malloc`.
    /// A peer can reach its pages only after [`open_to`](Self::open_to).
    pub fn for_pytorch(
        device: D,
        settings: &Settings,
        observer: Option<Arc<dyn Observer>>,
        cuda_malloc: Arc<dyn Source>,
    ) -> Result<Self> {
        let unit_bytes = device.capabilities().page_bytes;
        // PyTorch's handle for a shared tensor has one page size.
        let mut builder = settings.builder(ProxyDriver::new(device)).even_pages(true);
        if let (true, Budget::Bytes(bytes), Some(unit_bytes)) =
            (settings.is_fixed, settings.budget, unit_bytes)
        {
            builder = builder.page_size(dividing_page_bytes(bytes, unit_bytes));
        }
        // A fixed pool asks the driver for nothing more, and `cudaMalloc` has no managed memory.
        let may_borrow = !settings.is_fixed && settings.backing != Some(Backing::Managed);
        let lender = may_borrow.then_some(Lender { source: cuda_malloc, is_budgeted: true });
        Self::build(builder, settings, observer, lender)
    }

    fn build(
        builder: Builder<ProxyDriver<D>>,
        settings: &Settings,
        observer: Option<Arc<dyn Observer>>,
        cuda_malloc: Option<Lender>,
    ) -> Result<Self> {
        let capacities = settings.capacities;
        // Captures have lanes of their own, and each graph keeps those that it was captured on.
        let lanes = (2 * (capacities.streams + capacities.graphs + 1)).min(1 << 16);
        let builder = builder.blocks(capacities.blocks()?).lanes(lanes).graphs(capacities.graphs);
        // A view's mappings can go only after a wait for the device, so a full table of them forces one.
        let builder = builder.pages(1 << 19);
        // The proxy driver opens the pages to peers.
        let builder = builder.open_to_peers(false).take_from_lanes(true);
        let pool = builder.host_access(false).thrifty(false).build()?;
        let mut blocks = Blocks::new(pool.clone(), settings)?;
        blocks.ledger.observer = observer;
        if cuda_malloc.is_some() && pool.backing() == Backing::Virtual {
            let for_plain_tensors = PrivatePool::new(PrivateId::NONE, cuda_malloc.clone());
            blocks.private.insert(PrivateId::NONE, for_plain_tensors);
        }
        let has_budget = !matches!(settings.budget, Budget::Device);
        Ok(Self {
            blocks: ManuallyDrop::new(Mutex::new(blocks)),
            late_frees: Mutex::default(),
            has_late_frees: AtomicBool::new(false),
            fraction: AtomicU64::new(1f64.to_bits()),
            device_bytes: memory(&pool)?.1,
            budget_bytes: has_budget.then(|| pool.stats().budget_bytes),
            initial_bytes: settings.initial_bytes,
            cuda_malloc,
            waiting: Mutex::default(),
            switching: Mutex::default(),
            has_returned: Condvar::new(),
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

    /// As [`alloc`](Self::alloc), but for PyTorch, whose routes may send it to a private pool.
    ///
    /// # Safety
    /// As for `alloc`.
    pub unsafe fn alloc_routed(
        &self,
        bytes: usize,
        stream: u64,
        torch: FromPytorch,
    ) -> Result<u64> {
        // SAFETY: the caller's promise.
        unsafe { self.alloc_for(bytes, stream, Some(torch)) }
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
        // Ordering a block behind a queued wake may block the host.
        if blocks.sleeper.waking().is_some() { None } else { blocks.alloc_warm(met, bytes) }
    }

    /// # Safety
    /// The stream is alive.
    #[inline]
    unsafe fn alloc_for(
        &self,
        bytes: usize,
        stream: u64,
        torch: Option<FromPytorch>,
    ) -> Result<u64> {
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
        // Only a growing pool of pages has a private pool for plain tensors.
        let is_plain =
            torch.is_some_and(|it| it.wants_plain) && blocks.private.contains_key(&PrivateId::NONE);
        let pool = route.or(is_plain.then_some(PrivateId::NONE));
        let request = Request { met, bytes, pool, is_from_pytorch: torch.is_some() };
        let warm = match pool {
            None => blocks.alloc_warm(met, bytes),
            Some(pool) => segments::alloc(&mut blocks, request.routed(pool)),
        };
        if let Some(address) = warm {
            // SAFETY: the caller's promise.
            return unsafe { behind_wake(&mut blocks, address, stream) };
        }
        drop(blocks);
        torch.inspect(|it| (it.relieve)());
        let address = self.miss(request)?;
        // SAFETY: the caller's promise.
        unsafe { behind_wake(&mut *self.lock()?, address, stream) }
    }

    /// Frees an allocation. Zero is ignored, and in a forked child so is every address: the memory is
    /// the parent's. It calls the driver only on a lasting stream that was recorded.
    ///
    /// It never waits for the pool's lock: the holder may be inside a driver call that waits for a host
    /// callback, which may be the caller. An unknown address is then not reported.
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
    /// The stream is alive during the call, and is as `stream` describes it. It may be of any device.
    pub unsafe fn record_stream(&self, address: u64, stream: Recorded) -> Result {
        // SAFETY: the caller's promise.
        unsafe { self.lock()?.record(address, stream) }
    }

    /// Closes a stream's lane now, and not only once others need it. The stream may be gone already.
    pub fn forget_stream(&self, stream: u64) -> Result {
        self.lock()?.calling(|it| it.lanes.forget(it.pool.driver(), Name::of(raw(stream))));
        Ok(())
    }

    /// Whether it is asleep, falling asleep or waking.
    pub fn is_asleep(&self) -> bool {
        self.pool.is_asleep()
    }

    /// Lets the devices whose ordinals are the bits of `peers` reach its pages, present and future.
    pub fn open_to(&self, peers: u64) -> Result {
        let _blocks = self.lock()?;
        Ok(self.pool.driver().open_to(peers).map_err(cupool::Error::from)?)
    }

    /// Lets every peer of its device reach its pages. CuPy turns on peer access without telling its allocator.
    pub fn open_to_all_peers(&self) -> Result {
        self.open_to(neighbours(self.device())?.peers)
    }

    /// The addresses of a live block.
    pub fn block(&self, address: u64) -> Result<Range<u64>> {
        self.lock()?.live.get(&address).map(|it| it.range()).ok_or(Error::UnknownAddress(address))
    }

    /// The addresses of the driver's or lender's segment that has `address`, unless a page has it.
    pub fn segment(&self, address: u64) -> Result<Option<Range<u64>>> {
        let blocks = self.lock()?;
        let lending = blocks.private.values().filter(|pool| pool.is_borrowing());
        let mut borrowed = lending.filter_map(|pool| Some(pool.segment_at(address)?.range.clone()));
        Ok(self.pool.driver().mappings().segment(address).or_else(|| borrowed.next()))
    }

    /// Shows `action` a live block's addresses and the pool's mappings, which do not change meanwhile.
    pub(crate) fn with_mappings<T>(
        &self,
        address: u64,
        action: impl FnOnce(Range<u64>, &mut Mappings) -> T,
    ) -> Result<T> {
        let blocks = self.lock()?;
        blocks.check_awake()?;
        let block = blocks.live.get(&address).ok_or(Error::UnknownAddress(address))?;
        Ok(action(block.range(), &mut self.pool.driver().mappings()))
    }
}

impl<D: Device> Drop for FrameworkPool<D> {
    /// In a forked child, or if the device cannot be waited for, the memory stays with the process.
    fn drop(&mut self) {
        let wait = || {
            self.after_wait(Purpose::GATHER, |blocks| {
                blocks.destroy_events();
                Ok(())
            })
        };
        if wait().or_else(|_| wait()).is_err() {
            return;
        }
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

fn neighbours(device: &impl Device) -> Result<Neighbours> {
    Ok(entered(device, || device.neighbours()).map_err(cupool::Error::from)?)
}

/// The largest page, up to 32 MiB, of which a fixed pool of `bytes` can be made with none left over.
fn dividing_page_bytes(bytes: u64, unit_bytes: u64) -> u64 {
    let (units, most_units) = (bytes.div_ceil(unit_bytes), 32 * MIB / unit_bytes);
    (1..=most_units).rev().find(|&it| units.is_multiple_of(it)).unwrap_or(1) * unit_bytes
}
