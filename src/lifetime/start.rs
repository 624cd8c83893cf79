//! A new pool's first memory.

use crate::backing::{Growth, Supply};
use crate::driver::Driver;
use crate::error::Failure;
use crate::pool::{Locked, Origin, State};
use crate::stream::Fence;

/// An attempt to give a new pool its first `bytes`, from its origin. The child of a fixed pool has them already.
pub(crate) fn fill<D: Driver>(
    pool: &mut Locked<D>,
    bytes: u64,
    is_fixed: bool,
) -> Result<(), Failure> {
    let (scope, State { memory, origin, .. }) = (pool.scope, &mut *pool.state);
    match (origin, memory.supply()) {
        (Origin::Region(range, _), _) => memory.adopt(range.clone(), Fence::PASSED),
        _ if memory.budget().reserved_bytes() >= bytes => {}
        (_, Supply::Pages) => {
            memory
                .stage_growth(scope, Growth::ordinary(memory.pages().addresses().start, bytes))?;
            memory.run_job(scope)?;
        }
        _ => _ = memory.add_segment((scope, &pool.shared.streams), bytes, bytes, None)?,
    }
    if memory.unowned().runs().iter().map(|run| run.end - run.start).sum::<u64>() < bytes {
        return Err(Failure::device_is_full(bytes, memory.budget().obtainable_bytes()));
    }
    memory.budget_mut().set_frozen(is_fixed);
    Ok(())
}
