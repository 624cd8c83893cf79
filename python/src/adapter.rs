//! The pools behind PyTorch's tensors, one for each device that it has used.

use std::ffi::c_int;
use std::hash::{BuildHasher, RandomState};
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, LazyLock, Mutex, OnceLock};

use cupool::cudarc::driver::sys;
use cupool::{Backing, Cuda};
use cupool_capi::{Budget, Error, Result, Settings, open_device};
use rustc_hash::{FxBuildHasher, FxHashMap};

use crate::device::check;
use crate::ffi::AnyPool;
use crate::ledger::{Event, Observer};
use crate::pool::check_fraction;
use crate::proxy::lock;
use crate::sharing::Imports;
use crate::{FrameworkPool, Source};

/// PyTorch's deleters have no context argument, so this is the native library's only static. It is
/// never dropped: tensors are freed up to the very end of a process, and the driver then takes all back.
pub(crate) static ADAPTER: Adapter = Adapter {
    plans: Mutex::new(Plans {
        settings: None,
        fractions: [1.0; MAX_DEVICES],
        peers: [0; MAX_DEVICES],
    }),
    runtime: OnceLock::new(),
    devices: [const { OnceLock::new() }; MAX_DEVICES],
    drivers: [const { OnceLock::new() }; MAX_DEVICES],
    first_device: OnceLock::new(),
    elsewhere: OnceLock::new(),
    see: OnceLock::new(),
    is_watched: AtomicBool::new(false),
    nonce: LazyLock::new(|| RandomState::new().hash_one(())),
    imports: Mutex::new(Imports::new()),
};

/// PyTorch's device index is an `int8_t`.
pub(crate) const MAX_DEVICES: usize = 128;

/// Takes a device's event.
pub(crate) type See = extern "C" fn(c_int, &Event);

/// The functions that only PyTorch's side of the allocator can supply.
#[derive(Clone, Copy)]
#[repr(C)]
pub(crate) struct Runtime {
    /// `cudaMalloc` on a device, which gives zero if it fails, and `cudaFree`.
    allocate: extern "C" fn(c_int, u64) -> u64,
    free: extern "C" fn(c_int, u64),
    /// Whether expandable segments are turned off.
    wants_plain: extern "C" fn() -> bool,
}

struct CudaMalloc(Runtime, c_int);

impl Source for CudaMalloc {
    fn allocate(&self, bytes: u64) -> Option<u64> {
        Some((self.0.allocate)(self.1, bytes)).filter(|&address| address != 0)
    }

    fn free(&self, address: u64) {
        (self.0.free)(self.1, address);
    }
}

/// What each device's pool is to have. A pool takes a context on its device, so PyTorch's settings for
/// a device wait here until the process uses it.
struct Plans {
    settings: Option<Settings>,
    fractions: [f64; MAX_DEVICES],
    /// The ordinals of the devices that may reach each device's memory, as bits.
    peers: [u64; MAX_DEVICES],
}

impl Plans {
    fn settings(&self) -> Result<&Settings> {
        self.settings.as_ref().ok_or(NOT_INSTALLED)
    }
}

const NOT_INSTALLED: Error = Error::Invalid("call cupool.torch.install() first");

pub(crate) struct Adapter {
    /// Its lock is held while a pool is made, and comes before that of `imports`.
    plans: Mutex<Plans>,
    pub(crate) runtime: OnceLock<Runtime>,
    devices: [OnceLock<Arc<AnyPool>>; MAX_DEVICES],
    /// A process that only receives tensors has these and no pools, which might take memory at once.
    drivers: [OnceLock<Cuda>; MAX_DEVICES],
    /// A free names no device. Most processes use one, so only the blocks of later ones are listed.
    first_device: OnceLock<c_int>,
    elsewhere: OnceLock<Mutex<FxHashMap<u64, c_int>>>,
    see: OnceLock<See>,
    /// It is Relaxed: an event that must be seen happens after the store, and `see` orders itself.
    is_watched: AtomicBool,
    /// Tells this process from a later one with the same id, in the tensors that it sends.
    pub(crate) nonce: LazyLock<u64>,
    pub(crate) imports: Mutex<Imports>,
}

struct DeviceObserver(c_int);

impl Observer for DeviceObserver {
    fn is_watching(&self) -> bool {
        ADAPTER.is_watched.load(Ordering::Relaxed)
    }

    fn see(&self, event: &Event) {
        ADAPTER.see.get().inspect(|see| see(self.0, event));
    }
}

fn on_gpu(pool: &AnyPool) -> &FrameworkPool<Cuda> {
    let AnyPool::Cuda(pool) = pool else { unreachable!("`open` names a device") };
    pool
}

impl Adapter {
    /// Sets the settings of every pool, unless one has been made.
    pub(crate) fn configure(&self, settings: Settings) -> Result {
        let mut plans = lock(&self.plans);
        if self.first_device.get().is_some() {
            return Err(Error::Invalid("a device has its pool already, with the earlier settings"));
        }
        plans.settings = Some(settings);
        Ok(())
    }

    /// Whether the settings ask for mapped pages, which PyTorch calls expandable segments.
    pub(crate) fn maps_pages(&self) -> bool {
        lock(&self.plans).settings().is_ok_and(|settings| settings.backing.is_none())
    }

    pub(crate) fn set_fraction(&self, device: c_int, fraction: f64) -> Result {
        check_fraction(fraction)?;
        let mut plans = lock(&self.plans);
        self.existing(device)?.map_or(Ok(()), |pool| pool.set_fraction(fraction))?;
        plans.fractions[device as usize] = fraction;
        Ok(())
    }

    /// The share of a device that its pool may hold.
    pub(crate) fn fraction(&self, device: c_int) -> Result<f64> {
        if let Some(pool) = self.existing(device)? {
            return Ok(pool.fraction());
        }
        let plans = lock(&self.plans);
        let by_budget = match plans.settings()?.budget {
            Budget::Device => 1.0,
            Budget::Fraction(fraction) => fraction,
            Budget::Bytes(bytes) => {
                let mut total_bytes = 0;
                // SAFETY: PyTorch has initialised the driver, and the call writes only the local.
                let code = unsafe { sys::cuDeviceTotalMem_v2(&mut total_bytes, device) };
                check("cuDeviceTotalMem", code).map_err(cupool::Error::from)?;
                bytes as f64 / total_bytes as f64
            }
        };
        Ok(plans.fractions[device as usize].min(by_budget))
    }

    /// Lets `peer` reach the pages of `device`: its own and those that it has received, present and future.
    pub(crate) fn open_to_peer(&self, device: c_int, peer: c_int) -> Result {
        let bit = 1u64.checked_shl(peer as u32);
        let bit = bit.ok_or(Error::Invalid("peer access is limited to the first 64 devices"))?;
        let mut plans = lock(&self.plans);
        self.existing(device)?.map_or(Ok(()), |pool| pool.open_to(bit))?;
        lock(&self.imports).open_to(device as usize, bit).map_err(cupool::Error::from)?;
        plans.peers[device as usize] |= bit;
        Ok(())
    }

    /// Calls `action` with the bits of a device's peers, to which none is added meanwhile.
    pub(crate) fn with_peers<T>(&self, device: c_int, action: impl FnOnce(u64) -> T) -> T {
        let plans = lock(&self.plans);
        action(plans.peers[device as usize])
    }

    pub(crate) fn watch(&self, see: See, is_watched: bool) {
        self.see.get_or_init(|| see);
        self.is_watched.store(is_watched, Ordering::Relaxed);
    }

    /// The device's driver, opened on first use.
    pub(crate) fn driver(&self, device: c_int) -> Result<&Cuda> {
        let slot = self.slot(device).map(|_| &self.drivers[device as usize])?;
        if let Some(cuda) = slot.get() {
            return Ok(cuda);
        }
        let cuda = open_device(device as usize)?.with_shareable_pages()?;
        Ok(slot.get_or_init(|| cuda))
    }

    /// The pools made so far.
    pub(crate) fn pools(&self) -> impl Iterator<Item = &FrameworkPool<Cuda>> {
        self.devices.iter().filter_map(OnceLock::get).map(|pool| on_gpu(pool))
    }

    /// The device's pool, if it has been made. Making one takes a context on the device.
    pub(crate) fn existing(&self, device: c_int) -> Result<Option<&FrameworkPool<Cuda>>> {
        Ok(self.slot(device)?.get().map(|pool| on_gpu(pool)))
    }

    /// The device's pool, made on first use.
    #[inline]
    pub(crate) fn pool(&self, device: c_int) -> Result<&FrameworkPool<Cuda>> {
        self.shared(device).map(|pool| on_gpu(pool))
    }

    #[inline]
    pub(crate) fn shared(&self, device: c_int) -> Result<&Arc<AnyPool>> {
        self.slot(device)?.get().map_or_else(|| self.open(device), Ok)
    }

    #[inline]
    fn slot(&self, device: c_int) -> Result<&OnceLock<Arc<AnyPool>>> {
        let slot = usize::try_from(device).ok().and_then(|index| self.devices.get(index));
        slot.ok_or(Error::Invalid("no device has this index"))
    }

    #[cold]
    fn open(&self, device: c_int) -> Result<&Arc<AnyPool>> {
        let runtime = *self.runtime.get().ok_or(NOT_INSTALLED)?;
        // The first such call asks for the settings, so it must come before their lock.
        let wants_plain = (runtime.wants_plain)();
        let (plans, slot) = (lock(&self.plans), self.slot(device)?);
        if let Some(pool) = slot.get() {
            return Ok(pool);
        }
        let (mut settings, ordinal) = (plans.settings()?.clone(), device as usize);
        // A fixed pool takes all its memory now, so it cannot follow a later change of the setting.
        if settings.is_fixed && settings.backing.is_none() && wants_plain {
            settings.backing = Some(Backing::Plain);
        }
        let pool = FrameworkPool::for_pytorch(
            self.driver(device)?.clone(),
            &settings,
            Some(Arc::new(DeviceObserver(device))),
            Arc::new(CudaMalloc(runtime, device)),
        )?;
        pool.set_fraction(plans.fractions[ordinal])?;
        pool.open_to(plans.peers[ordinal])?;
        let pool = Arc::new(AnyPool::Cuda(pool));
        self.first_device.get_or_init(|| device);
        Ok(slot.get_or_init(|| pool))
    }

    /// Notes that a block of `device` has become live.
    #[inline]
    pub(crate) fn add(&self, device: c_int, address: u64) {
        if self.first_device.get() != Some(&device) {
            let elsewhere = || Mutex::new(FxHashMap::with_hasher(FxBuildHasher));
            lock(self.elsewhere.get_or_init(elsewhere)).insert(address, device);
        }
    }

    /// The device and pool that an address must be of, if it is live. One that `is_going` is forgotten.
    #[inline]
    pub(crate) fn owner(
        &self,
        address: u64,
        is_going: bool,
    ) -> Result<(c_int, &FrameworkPool<Cuda>)> {
        let first = *self.first_device.get().ok_or(Error::UnknownAddress(address))?;
        let pool = self.pool(first)?;
        // In a forked child the lock may be held for good, and every pool refuses alike.
        let Some(elsewhere) = self.elsewhere.get().filter(|_| !pool.is_forked()) else {
            return Ok((first, pool));
        };
        let mut elsewhere = lock(elsewhere);
        let device =
            if is_going { elsewhere.remove(&address) } else { elsewhere.get(&address).copied() };
        device.map_or(Ok((first, pool)), |device| Ok((device, self.pool(device)?)))
    }
}
