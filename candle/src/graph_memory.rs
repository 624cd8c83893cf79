//! The memory that the driver holds for graphs, which comes out of the installed pool's budget.

use std::sync::atomic::{AtomicU64, Ordering};

use cudarc::driver::sys::{self, CUgraphMem_attribute};
use cupool::driver::entered;
use cupool::{Error, Pool};

use crate::route::check;
use crate::symbols::Code;
use crate::{registry, release};

/// One device's.
pub(crate) struct GraphMemory {
    /// By how much the pool's limit is below its budget. A fixed pool has nothing to give up, and
    /// the card itself limits a pool with no budget, so those have `None`.
    charged_bytes: Option<AtomicU64>,
}

impl GraphMemory {
    pub(crate) fn new(is_charged: bool) -> Self {
        Self { charged_bytes: is_charged.then(AtomicU64::default) }
    }

    /// Has the installed pool leave room in its budget for what the driver now holds, and returns that.
    pub(crate) fn charge(&self, pool: &Pool) -> Result<u64, Error> {
        let Some(charged_bytes) = &self.charged_bytes else { return Ok(0) };
        // Relaxed: the figure only spares work, and the pool's lock orders the limits.
        let mut applied_bytes = charged_bytes.load(Ordering::Relaxed);
        let stats = pool.stats();
        // Asking again after each change keeps a slow thread's older figure from being the last.
        loop {
            let bytes = reserved_bytes(pool)?;
            if bytes == applied_bytes {
                break;
            }
            pool.set_limit(stats.budget_bytes.saturating_sub(bytes))?;
            charged_bytes.store(bytes, Ordering::Relaxed);
            applied_bytes = bytes;
        }
        // A trim skips the pages of a busy stream, so it may take several calls to get below the limit.
        let level_bytes = stats.budget_bytes.saturating_sub(applied_bytes + stats.child_bytes);
        if stats.reserved_bytes > level_bytes {
            pool.trim_to(level_bytes)?;
        }
        Ok(applied_bytes)
    }

    /// Has the driver release what no queued launch and no live output needs. Says whether the pool
    /// has more room for that.
    fn trim(&self, pool: &Pool) -> Result<bool, Error> {
        // Relaxed: as in `charge`.
        let charged_bytes = self.charged_bytes.as_ref().map_or(0, |it| it.load(Ordering::Relaxed));
        let (cuda, before_bytes) = (pool.driver(), reserved_bytes(pool)?);
        if before_bytes > 0 {
            // SAFETY: the device is a live context's.
            let trim = || unsafe { sys::cuDeviceGraphMemTrim(cuda.context().cu_device()) };
            entered(cuda, || check("cuDeviceGraphMemTrim", trim()))?;
        }
        self.charge(pool)?;
        Ok(reserved_bytes(pool)? < before_bytes.max(charged_bytes))
    }
}

fn reserved_bytes(pool: &Pool) -> Result<u64, Error> {
    let (cuda, mut bytes) = (pool.driver(), 0_u64);
    let attribute = CUgraphMem_attribute::CU_GRAPH_MEM_ATTR_RESERVED_MEM_CURRENT;
    let (device, output) = (cuda.context().cu_device(), (&raw mut bytes).cast());
    // SAFETY: the attribute has 64 bits, as does the local.
    let ask = || unsafe { sys::cuDeviceGetGraphMemAttribute(device, attribute, output) };
    entered(cuda, || check("cuDeviceGetGraphMemAttribute", ask()))?;
    Ok(bytes)
}

/// Runs the driver's call that uploads or launches a graph, which is where it takes graph memory.
pub(crate) fn map(call: impl FnMut() -> Code) -> Code {
    let device = registry::current_device();
    // A pool's failure here must not hide whether the graph was queued. The next call charges again.
    let charge = || _ = device.as_ref().map(|it| it.graph_memory.charge(&it.source.pool));
    // Afterwards the stream is busy, so this is the pool's chance to give up pages that it still owes.
    charge();
    let code = release::with_room(release::current_device, None, call);
    charge();
    code
}

/// Gives the current device's idle graph memory to its pools, and says whether there was any.
#[cold]
pub(crate) fn release_idle() -> bool {
    // CUDA does not say that a trim leaves a capture valid.
    let is_any_capturing = !registry::lock().captures.is_empty();
    let device = registry::current_device().filter(|_| !is_any_capturing);
    device.is_some_and(|device| device.graph_memory.trim(&device.source.pool) == Ok(true))
}
