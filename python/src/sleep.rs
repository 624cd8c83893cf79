//! Putting a framework's pool to sleep, and waking it.
//!
//! Only the inner pool's pages sleep. Segments from `cudaMalloc` and from callers' allocators stay as
//! they are. Any other segment of a private pool is a live block to the inner pool, and comes back whole.

use std::ops::Range;

use cupool_capi::Result;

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
