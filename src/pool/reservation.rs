//! Memory that no other lane can steal.

use super::free_map::Recipient;
use super::miss::{add_hole, count_driver_work};
use super::reclaim::{collect_one, reclaim};
use super::rescue::with_rescue;
use super::transfer::grant;
use super::{Failure, Lane, Locked, Open, Placement, State};
use crate::backing::Run;
use crate::block::ALIGN;
use crate::driver::Driver;
use crate::lane::Class;
use crate::policy::{Cause, Request};

pub(crate) fn reserve<D: Driver>(
    pool: &mut Locked<D>,
    open: &Open<D>,
    bytes: u64,
) -> Result<(), Failure> {
    if bytes > pool.shared.config.budget_bytes {
        return Err(Failure::refused(bytes, Cause::Oversized));
    }
    let (lane, bytes) = (open.lane(), bytes.next_multiple_of(ALIGN));
    open.while_served(|| {
        let filled = with_rescue(pool, lane, Placement::Heap, |pool| fill(pool, lane, bytes));
        count_driver_work(pool, lane);
        restore(pool, lane);
        filled.map(|()| pool.state.lanes.set_reservation_bytes(lane.id(), bytes))
    })
}

/// Adds to a lane's heaps until they own `bytes`.
fn fill<D: Driver>(pool: &mut Locked<D>, lane: Lane<D>, bytes: u64) -> Result<(), Failure> {
    // A hole may be made of the lane's own freed blocks, and then it takes another round.
    loop {
        let recipient = Recipient::of(pool.scope, lane)?;
        reclaim(pool)?;
        collect_one(pool, lane.id())?;
        let heap_bytes = pool.state.lanes.heap_bytes_for(lane.id(), bytes);
        if pool.state.lanes.heap_bytes(lane.id()) >= heap_bytes {
            return Ok(());
        }
        // What the lane has free may end up in the hole too, so ask for all that is not in use.
        let hole_bytes = heap_bytes - pool.state.lanes.used_bytes(lane.id());
        add_hole(
            pool,
            recipient,
            lane.id(),
            Request::hole(hole_bytes, ALIGN, pool.shared.config.sizes),
        )?;
    }
}

/// A search that fails midway can leave some of a lane's own memory unowned. This takes as much back.
pub(super) fn restore<D: Driver>(pool: &mut Locked<D>, lane: Lane<D>) {
    let (streams, State { lanes, memory, .. }) = (&pool.shared.streams, &mut *pool.state);
    let is_safe =
        |run: &&Run| streams.has_passed(run.fence) || run.fence.stream == lane.stream_id();
    loop {
        let short_bytes =
            lanes.reservation_bytes(lane.id()).saturating_sub(lanes.heap_bytes(lane.id()));
        let runs = if short_bytes > 0 { memory.unowned().runs() } else { &[] };
        let Some(run) = runs.iter().find(is_safe) else { return };
        let range = run.start..run.end.min(run.start + short_bytes);
        if grant(&lane, lanes, memory, &range, Class::Large).is_err() {
            return;
        }
    }
}
