//! Blocks that grow in place. Each is a view of its own, to whose end free pages are mapped.

use super::free_map::Recipient;
use super::lanes::edit;
use super::miss::count_driver_work;
use super::reclaim::{collect_one, reclaim};
use super::rescue::with_rescue;
use super::search::search;
use super::{Failure, Lane, Locked, Placement, reservation, views};
use crate::block::OwnedBlock;
use crate::driver::Driver;
use crate::error::Error;
use crate::lane::{Class, LaneId};
use crate::meter::Action;
use crate::policy::{Cause, Goal, Request};

pub(super) fn allocate<D: Driver>(
    pool: &mut Locked<D>,
    recipient: Recipient,
    lane: LaneId,
    bytes: u64,
    max_bytes: u64,
) -> Result<OwnedBlock, Failure> {
    let (core, block) = (pool.shared.core(lane), views::begin_growable(pool, lane, max_bytes)?);
    let Err(failure) = lengthen(pool, recipient, &block, bytes) else { return Ok(block) };
    edit(core, &mut pool.state.lanes, |heaps| heaps.merge(core.records(), block));
    let context = pool.fence_context();
    _ = collect_one(pool, lane).and_then(|()| pool.state.memory.release_due(context, 1));
    Err(failure)
}

/// Maps pages at a growable block's end until it has `bytes`.
fn lengthen<D: Driver>(
    pool: &mut Locked<D>,
    recipient: Recipient,
    block: &OwnedBlock,
    bytes: u64,
) -> Result<(), Failure> {
    let (range, budget) =
        (pool.shared.blocks.record(block.id()).range(), pool.state.memory.budget());
    let short_bytes =
        bytes.saturating_sub(range.end - range.start).next_multiple_of(budget.unit_bytes());
    if short_bytes == 0 {
        return Ok(());
    } else if budget.is_frozen() {
        return Err(Error::Invalid(
            "a buffer of a frozen pool cannot grow past the pages that it has",
        )
        .into());
    } else if bytes > budget.limit_bytes() {
        return Err(Failure::refused(bytes, Cause::Oversized));
    }
    let request =
        Request { steals_first: true, ..Request::new(Goal::Pages { at: range.end }, short_bytes) };
    // Of a lane that has a reservation, it may have only the rest, as any other lane may.
    let is_reserved =
        recipient.lane.is_some_and(|lane| pool.state.lanes.reservation_bytes(lane) > 0);
    search(pool, Recipient { class: (!is_reserved).then_some(Class::Large), ..recipient }, request)
        .map(drop)
}

/// Makes a live growable block hold `bytes`, which is more than it was asked for.
pub(crate) fn grow<D: Driver>(
    pool: &mut Locked<D>,
    lane: Lane<D>,
    block: &OwnedBlock,
    bytes: u64,
) -> Result<(), Failure> {
    let record = pool.shared.blocks.record(block.id());
    let (requested_bytes, block_bytes) = (record.requested_bytes(), record.bytes());
    if bytes > block_bytes {
        lane.exclude_frees();
        let mapped = with_rescue(pool, lane, Placement::Heap, |pool| {
            reclaim(pool)?;
            collect_one(pool, lane.id())?;
            lengthen(pool, Recipient::of(pool.scope, lane)?, block, bytes)
        });
        count_driver_work(pool, lane);
        reservation::restore(pool, lane);
        mapped?;
    }

    // The request falls if a handler's panic kept the buffer from learning of its last growth.
    let more_requested = bytes.wrapping_sub(requested_bytes);
    lane.edit(|_| lane.counters().count_growth(more_requested, record.bytes() - block_bytes));
    // The log's format has no row for growth, and a free must have its allocation's size.
    lane.log(Action::Free, record.range().start, requested_bytes);
    lane.log(Action::Allocate, record.range().start, bytes);
    record.set_requested_bytes(bytes);
    Ok(())
}
