//! Putting a framework's pool to sleep, and waking it.
//!
//! Only the inner pool's pages sleep. Segments from `cudaMalloc` and from callers' allocators stay as
//! they are. Any other segment of a private pool is a live block to the inner pool, and comes back whole.

use std::sync::Arc;

use cupool::driver::RawStream;
use cupool::{Lane, Pool};
use cupool_capi::{Error, Result, pinned_lane};

use crate::allocation::Memory;
use crate::blocks::Blocks;
use crate::device::{Activity, Device, activity_of};
use crate::private::{Holding, PrivatePool};
use crate::proxy::{Proxy, ProxyDriver};

/// A lane for a pool's backup. It has a driver of its own, since the pool's would count the pinned memory
/// among the framework's.
pub(crate) fn pin<D: Device>(pool: &Pool<ProxyDriver<D>>) -> Result<Lane<ProxyDriver<D>>> {
    let builder = Pool::builder(ProxyDriver::new(pool.driver().device.clone()));
    pinned_lane(builder, &Arc::new(Proxy { handle: RawStream::LEGACY, is_captured: false }))
}

/// Makes a call that may wait for the device, and after which the pool may be awake or asleep.
pub(crate) fn change<D: Device, T>(
    blocks: &mut Blocks<D>,
    call: impl FnOnce(&mut Blocks<D>) -> T,
) -> T {
    report_views(blocks, false);
    let output = call(blocks);
    blocks.lanes.mark_open_busy(blocks.pool.driver());
    blocks.count_mappings();
    report_views(blocks, true);
    blocks.catch_up();
    output
}

/// Puts `stream` behind the copies that a queued wake makes to the live block at `address`.
///
/// # Safety
/// The stream is alive.
#[cold]
pub(crate) unsafe fn order<D: Device>(
    blocks: &mut Blocks<D>,
    address: u64,
    stream: RawStream,
) -> Result {
    let block = blocks.live.get(&address).ok_or(Error::UnknownAddress(address))?.range();
    let (Some(waking), driver) = (blocks.sleeper.waking(), blocks.pool.driver()) else {
        return Ok(());
    };
    // SAFETY: the caller's promise.
    let is_eager = matches!(unsafe { activity_of(&driver.device, stream)? }, Activity::Eager(_));
    // A capture cannot wait for work outside it, and the pool cannot name another context's default streams.
    if !is_eager
        || (stream.0 <= RawStream::PER_THREAD.0 && driver.device.is_under_another_context())
    {
        return blocks.sleeper.finish();
    }
    // SAFETY: the caller's promise, and the stream is not capturing.
    Ok(waking.order(block, &unsafe { Proxy::direct(stream) })?)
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
