//! The pools behind PyTorch's tensors, one for each device that it has used.

use std::ffi::c_int;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex, OnceLock};

use cupool::Cuda;
use cupool_capi::{Error, Result, Settings};
use rustc_hash::{FxBuildHasher, FxHashMap};

use crate::FrameworkPool;
use crate::ffi::AnyPool;
use crate::ledger::{Event, Observer};
use crate::proxy::lock;
use crate::sharing::Exporter;

/// PyTorch's deleters have no context argument, so this is the native library's only static. It is
/// never dropped: tensors are freed up to the very end of a process, and the driver then takes all back.
pub(crate) static ADAPTER: Adapter = Adapter {
    settings: Mutex::new(None),
    devices: [const { OnceLock::new() }; MAX_DEVICES],
    first_device: OnceLock::new(),
    elsewhere: OnceLock::new(),
    see: OnceLock::new(),
    is_watched: AtomicBool::new(false),
    exporter: Mutex::new(None),
};

/// PyTorch's device index is an `int8_t`.
pub(crate) const MAX_DEVICES: usize = 128;

/// Takes a device's event.
pub(crate) type See = extern "C" fn(c_int, &Event);

pub(crate) struct Adapter {
    /// Its lock is held while a pool is made.
    settings: Mutex<Option<Settings>>,
    devices: [OnceLock<Arc<AnyPool>>; MAX_DEVICES],
    /// A free names no device. Most processes use one, so only the blocks of later ones are listed.
    first_device: OnceLock<c_int>,
    elsewhere: OnceLock<Mutex<FxHashMap<u64, c_int>>>,
    see: OnceLock<See>,
    /// It is Relaxed: an event that must be seen happens after the store, and `see` orders itself.
    is_watched: AtomicBool,
    pub(crate) exporter: Mutex<Option<Exporter>>,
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
        let mut known = lock(&self.settings);
        if self.first_device.get().is_some() {
            return Err(Error::Invalid("a device has its pool already, with the earlier settings"));
        }
        *known = Some(settings);
        Ok(())
    }

    pub(crate) fn watch(&self, see: See, is_watched: bool) {
        self.see.get_or_init(|| see);
        self.is_watched.store(is_watched, Ordering::Relaxed);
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
        let (settings, slot) = (lock(&self.settings), self.slot(device)?);
        if let Some(pool) = slot.get() {
            return Ok(pool);
        }
        let mut settings =
            Option::clone(&settings).ok_or(Error::Invalid("call cupool.torch.install() first"))?;
        settings.device = Some(device as usize);
        let pool = AnyPool::open(&settings, Some(Arc::new(DeviceObserver(device))))?;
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
