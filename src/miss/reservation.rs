//! Memory that no other lane can steal.

use super::blocks::allocate;
use super::context::Miss;
use super::remedies::Remedies;
use crate::block::ALIGN;
use crate::driver::Driver;
use crate::error::{Cause, Failure};
use crate::gather::Recipient;
use crate::policy::Request;
use crate::pool::{Lane, Open};

pub(crate) fn reserve<'a, D: Driver>(
    miss: &mut Miss<'a, D>,
    open: &'a Open<D>,
    bytes: u64,
) -> Result<(), Failure> {
    if bytes > miss.holdings.shared.budget_bytes() {
        return Err(Failure::refused(bytes, Cause::Oversized));
    }
    let (lane, bytes) = (open.lane(), bytes.next_multiple_of(ALIGN));
    open.while_served(|| {
        let filled = fill(miss, lane, bytes);
        miss.finish(lane);
        filled.map(|()| miss.holdings.lanes.set_reservation_bytes(lane.id(), bytes))
    })
}

/// Adds holes to a lane's heaps until the heaps own `bytes`. A hole that is made of the lane's own
/// freed blocks adds nothing, and then it takes another hole.
fn fill<'a, D: Driver>(
    miss: &mut Miss<'a, D>,
    lane: Lane<'a, D>,
    bytes: u64,
) -> Result<(), Failure> {
    let (recipient, id) = (Recipient::of(miss.holdings.scope, lane)?, lane.id());
    loop {
        miss.reclaim_for(id)?;
        let (lanes, tuning) = (&miss.holdings.lanes, miss.holdings.shared.config.tuning);
        let heap_bytes = lanes.heap_bytes_for(id, bytes);
        if lanes.heap_bytes(id) >= heap_bytes {
            return Ok(());
        }
        // What the lane has free may end up in the hole too, so ask for all that is not in use.
        let hole = Request::hole(heap_bytes - lanes.used_bytes(id), ALIGN, tuning);
        let block = allocate(miss, (recipient, hole), id, Remedies::ALL)?;
        miss.holdings.merge(id, block);
    }
}
