//! Giving the pools' idle memory back to the driver, wherever the driver's own pool would give up its.

use std::ptr::null_mut;
use std::sync::Arc;

use cudarc::driver::sys::{self, CUdevice, CUmemoryPool, CUresult};
use cupool::driver::entered;
use cupool::{Backing, Driver, Error, MIB, Pool};

use crate::registry::{self, Source};
use crate::symbols::{Code, OUT_OF_MEMORY};

/// What the driver may need beyond a request's own size, for rounding and page tables.
const MARGIN_BYTES: u64 = 64 * MIB;

/// One source for each pool that can give memory back.
fn growing_sources() -> Vec<Arc<Source>> {
    let sources = registry::lock().sources();
    let mut growing = Vec::<Arc<Source>>::new();
    for source in sources {
        if !source.pool.is_fixed() && !growing.iter().any(|other| other.has_pool_of(&source)) {
            growing.push(source);
        }
    }
    growing
}

fn device_of(pool: &Pool) -> CUdevice {
    pool.driver().context().cu_device()
}

/// Trims the pools that stand in for one of the driver's, each down to `kept_bytes`.
pub(crate) fn trim(drivers_pool: CUmemoryPool, kept_bytes: u64) -> Result<(), Error> {
    for source in growing_sources() {
        let mut replaced = null_mut();
        // SAFETY: it writes only the local, and nothing if it fails.
        unsafe { sys::cuDeviceGetMemPool(&mut replaced, device_of(&source.pool)) };
        if replaced == drivers_pool {
            source.pool.trim_to(kept_bytes)?;
        }
    }
    Ok(())
}

/// The device of the calling thread's context.
pub(crate) fn current_device() -> Option<CUdevice> {
    let mut device = 0;
    // SAFETY: it writes only the local.
    (unsafe { sys::cuCtxGetDevice(&mut device) } == CUresult::CUDA_SUCCESS).then_some(device)
}

/// Runs a call of the driver's that takes `bytes` of a device's memory, or an unknown amount for
/// `None`. If it runs short, the pools make room and it runs again.
pub(crate) fn with_room(
    device: impl FnOnce() -> Option<CUdevice>,
    bytes: Option<usize>,
    mut call: impl FnMut() -> Code,
) -> Code {
    let mut code = call();
    if code != OUT_OF_MEMORY {
        return code;
    }
    let (device, mut sources) = (device(), growing_sources());
    sources.retain(|source| Some(device_of(&source.pool)) == device);
    // Memory whose work has finished goes first. Only if that is too little does the host wait.
    for waits in [false, true] {
        // If a pool fails here, the caller still needs to hear of the shortage.
        if code == OUT_OF_MEMORY && make_room(&sources, bytes, waits) == Ok(true) {
            code = call();
        }
    }
    code
}

/// Releases what the card lacks for `bytes`, unless the pools' idle memory is too little for that.
/// Says whether it has released any.
fn make_room(sources: &[Arc<Source>], bytes: Option<usize>, waits: bool) -> Result<bool, Error> {
    let Some(cuda) = sources.first().map(|source| source.pool.driver()) else { return Ok(false) };
    let (card_free, _) = entered(cuda, || cuda.memory(Backing::Plain))?;
    let stats = sources.iter().map(|source| source.pool.stats());
    let idle_bytes: u64 =
        stats.map(|it| it.reserved_bytes.saturating_sub(it.allocated_bytes)).sum();
    let lacking_bytes = bytes.map_or(idle_bytes, |bytes| (bytes as u64).saturating_sub(card_free));
    if idle_bytes == 0 || idle_bytes < lacking_bytes {
        return Ok(false);
    }
    if waits {
        entered(cuda, || cuda.synchronize_device())?;
    }
    let mut released_bytes = 0;
    for Source { pool, .. } in sources.iter().map(Arc::as_ref) {
        let wanted_bytes = (lacking_bytes + MARGIN_BYTES).saturating_sub(released_bytes);
        released_bytes += pool.trim_to(pool.stats().reserved_bytes.saturating_sub(wanted_bytes))?;
    }
    Ok(released_bytes > 0)
}
