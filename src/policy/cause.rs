//! What to tell the caller of a request that no plan could serve.

use super::FreeMap;
use crate::backing::{Budget, Supply};
use crate::error::Cause;

/// Why `bytes` could not be had from this supply, going by the last map.
pub(crate) fn cause(bytes: u64, map: &FreeMap, budget: &Budget, supply: Supply) -> Cause {
    let (free_bytes, unfinished_bytes) = (map.free_bytes(), map.unfinished_bytes());
    if supply == Supply::Nothing && budget.unspent_bytes() >= bytes {
        Cause::Capture
    } else if unfinished_bytes > 0 && free_bytes + unfinished_bytes + budget.room_bytes() >= bytes {
        Cause::Unfinished(unfinished_bytes)
    } else if budget.obtainable_bytes() < budget.unspent_bytes()
        && free_bytes + budget.unspent_bytes() >= bytes
    {
        Cause::Device
    } else {
        Cause::NoRoom
    }
}
