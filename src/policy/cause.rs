//! What to tell the caller, and the pool's family, of a request that no plan could serve.

use super::pages::whole_bytes;
use super::segments::padded_bytes;
use super::{Cut, FreeMap, Goal, Request, Terms};
use crate::backing::{Budget, Supply};
use crate::error::{Cause, Need, Shape};

/// What more memory would serve the request, going by the last map.
pub(crate) fn need(request: &Request, map: &FreeMap, terms: &Terms) -> Need {
    let (shape, run_bytes) = match request.goal {
        Goal::Hole(_) => (Shape::Run, padded_bytes(request)),
        Goal::Lease(Cut::Bytes | Cut::Pages) | Goal::Headroom => (Shape::Run, request.bytes),
        Goal::Lease(Cut::Scattered) | Goal::Pages { .. } | Goal::Chunk { .. } => {
            (Shape::Pages, request.bytes)
        }
        Goal::Budget => (Shape::Budget, request.bytes),
    };
    // Free pages count only where they can be remapped, or released to make room.
    let uses_pages = shape != Shape::Run || terms.may_map || terms.supply != Supply::Nothing;
    let free_bytes = if uses_pages { whole_bytes(map, terms.pages) } else { map.free_bytes() };
    let lacking_bytes = run_bytes.saturating_sub(free_bytes + terms.budget.room_bytes());
    Need {
        shape,
        run_bytes,
        // If the bytes are there, they are in pieces that are of no use.
        lacking_bytes: if lacking_bytes == 0 { run_bytes } else { lacking_bytes },
        wants_large_pages: request.wants_large_pages,
        can_wait: terms.can_wait,
    }
}

/// Why `bytes` could not be had from this supply, going by the last map.
pub(crate) fn cause(bytes: u64, map: &FreeMap, budget: &Budget, supply: Supply) -> Cause {
    let (free_bytes, unfinished_bytes) = (map.free_bytes(), map.unfinished_bytes());
    if supply == Supply::Nothing && !budget.is_frozen() && budget.unspent_bytes() >= bytes {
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
