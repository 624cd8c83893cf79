//! Putting a framework's pool to sleep, and waking it.
//!
//! To the inner pool a private pool's segments are live blocks, so they come back whole, and so do
//! the addresses in PyTorch's graphs.

use std::ops::Range;

use cupool_capi::{Error, Result};

use crate::allocation::Memory;
use crate::blocks::Blocks;
use crate::device::Device;
use crate::private::{Holding, PrivatePool};

/// # Safety
/// As for [`cupool_capi::sleep`].
pub(crate) unsafe fn sleep<D: Device>(
    blocks: &mut Blocks<D>,
    keep: Option<Range<u64>>,
) -> Result<u64> {
    blocks.check_awake()?;
    // The other process would keep the old pages, and after the wake neither would see the other's writes.
    if blocks.live.values().any(|it| it.holds.as_ref().is_some_and(|holds| holds.is_exported)) {
        return Err(Error::Invalid(
            "a pool cannot sleep while it has a tensor that was sent to another process: delete it in both, and call torch.cuda.ipc_collect()",
        ));
    }
    // A peer may be reading any block without having said so. This wait also ends the quarantine,
    // whose blocks then need no copy.
    blocks.pool.driver().involve_other_devices();
    blocks.wait_for_closed()?;
    report_views(blocks, false);
    // SAFETY: the caller's promise.
    change(blocks, |it| unsafe { cupool_capi::sleep(&it.pool, keep) })
}

pub(crate) fn wake<D: Device>(blocks: &mut Blocks<D>) -> Result {
    change(blocks, |it| Ok(it.pool.wake()?))
}

/// Makes a call that may wait for the device, and after which the pool may be awake or asleep. The
/// observer has been told of no view.
fn change<D: Device, T>(blocks: &mut Blocks<D>, call: impl FnOnce(&mut Blocks<D>) -> T) -> T {
    let output = call(blocks);
    blocks.lanes.mark_open_busy(blocks.pool.driver());
    blocks.count_mappings();
    report_views(blocks, true);
    blocks.catch_up();
    output
}

/// Pages come and go at their own addresses, so the observer sees them leave their views before a
/// sleep, and enter them after a wake.
fn report_views<D: Device>(blocks: &Blocks<D>, is_entering: bool) {
    let of_lanes = blocks.active().filter(|it| matches!(it.memory, Memory::Lane(..)));
    let segments = blocks.private.values().flat_map(PrivatePool::segments);
    let own = segments.filter(|it| matches!(it.holding, Holding::Own(_)));
    for range in of_lanes.map(|it| it.range()).chain(own.map(|it| it.range.clone())) {
        blocks.report_view(range, is_entering);
    }
}
