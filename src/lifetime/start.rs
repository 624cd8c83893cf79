//! A new pool's first memory.

use crate::backing::{Growth, Supply};
use crate::driver::Driver;
use crate::error::{Error, Failure};
use crate::pool::{Locked, State};
use crate::stream::Fence;

/// Gives a new pool its first `bytes`, from its origin.
pub(crate) fn start<D: Driver>(
    pool: &mut Locked<D>,
    bytes: u64,
    is_fixed: bool,
) -> Result<(), Failure> {
    let (scope, State { memory, origin, .. }) = (pool.scope, &mut *pool.state);
    memory.start(scope, is_fixed)?;
    let (base, given) = (memory.pages().addresses().start, origin.region());
    let first = match memory.supply() {
        Supply::Nothing => given.inspect(|region| memory.adopt(region.clone(), Fence::PASSED)),
        _ if bytes == 0 => Some(0..0),
        Supply::Pages => {
            memory.stage_growth(scope, Growth::ordinary(base, bytes))?;
            memory.run_job(scope)?;
            Some(base..base + bytes).filter(|range| memory.pages().whole_bytes(range) == bytes)
        }
        Supply::Segments => {
            memory.add_segment((scope, &pool.shared.streams), bytes, bytes, None)?
        }
    };
    let (available_bytes, limit) = (memory.budget().obtainable_bytes(), "what the driver gave");
    first.ok_or(Error::ReservationTooLarge { bytes, available_bytes, limit })?;
    memory.budget_mut().set_frozen(is_fixed);
    Ok(())
}
