//! Blocks with driver memory of their own: exportable, growable and pass-through ones.

use std::ops::Range;

use super::free_map::Recipient;
use super::lane_table::LaneTable;
use super::miss::count_driver_work;
use super::reclaim::{self, fences_of, reclaim_all};
use super::rescue::with_rescue;
use super::search::search;
use super::transfer::Transfer;
use super::{Failure, Lane, Locked, Placement, Refusal, Shared, State, Wanted};
use crate::MIB;
use crate::backing::{Memory, Supply, Traits};
use crate::block::{ALIGN, Access, Flags, OwnedBlock};
use crate::driver::Driver;
use crate::error::Error;
use crate::lane::LaneId;
use crate::meter::Action;
use crate::policy::{self, Cause, Goal, Request};
use crate::stream::User;

/// An IPC handle shows the whole of the driver's page, so an exportable buffer fills its pages.
const EXPORT_UNIT_BYTES: u64 = 2 * MIB;

/// Returns the block and its buffer's address.
pub(super) fn allocate<D: Driver>(
    pool: &mut Locked<D>,
    recipient: Recipient,
    lane: LaneId,
    wanted: &Wanted,
) -> Result<(OwnedBlock, u64), Failure> {
    let (shared, supply) = (pool.shared, pool.state.memory.supply());
    let refusal = match wanted.placement {
        _ if supply == Supply::Nothing => Some(
            "a fixed or frozen pool never asks the driver for memory, as exportable and growable buffers must",
        ),
        Placement::Growable { .. } if supply != Supply::Pages => {
            Some("a growable buffer needs `Backing::Virtual`")
        }
        Placement::Exportable if shared.config.is_host_visible => {
            Some("only device memory can be exported")
        }
        _ => None,
    };
    refusal.map_or(Ok(()), |reason| Err(Error::Invalid(reason)))?;
    let block = shared.blocks.take_dedicated()?;
    let uses = shared.blocks.uses(block.id());
    uses.set_lane_number(lane.0);
    pool.state.lanes.count_dedicated(lane, 1, 0);
    let address = match wanted.placement {
        Placement::Growable { max_bytes } => pool
            .state
            .memory
            .reserve_growable(pool.scope, block.id(), max_bytes)
            .map_err(Failure::from)
            .and_then(|address| {
                set_range(shared, &mut pool.state.lanes, lane, &block, address..address);
                map_growable(pool, recipient, lane, &block, wanted.bytes).map(|()| address)
            }),
        _ => allocate_segment(pool, lane, &block, wanted),
    };
    match address {
        Ok(address) => {
            uses.insert(Flags::DEDICATED);
            if wanted.placement == Placement::Exportable {
                uses.insert(Flags::EXPORTABLE);
            }
            shared.blocks.record(block.id()).set_tracked(true);
            Ok((block, address))
        }
        Err(failure) => {
            release(shared, &mut pool.state.lanes, &mut pool.state.memory, lane, block);
            Err(failure)
        }
    }
}

fn allocate_segment<D: Driver>(
    pool: &mut Locked<D>,
    lane: LaneId,
    block: &OwnedBlock,
    wanted: &Wanted,
) -> Result<u64, Failure> {
    let config = &pool.shared.config;
    let traits = if config.is_host_visible { config.memory.physical } else { Traits::DEDICATED };
    let asked_bytes = match wanted.placement {
        Placement::Exportable => wanted.bytes.next_multiple_of(EXPORT_UNIT_BYTES),
        _ => wanted.bytes + (wanted.align - ALIGN),
    };
    let bytes = asked_bytes.next_multiple_of(ALIGN);
    let refused = |cause| {
        Failure::Refused(Refusal { requested_bytes: wanted.bytes, needed_bytes: bytes, cause })
    };
    // If the driver refuses, the second round gives it all that is free first.
    for _ in 0..2 {
        free_budget(pool, bytes).map_err(|failure| match failure {
            Failure::Refused(refusal) => refused(refusal.cause),
            error => error,
        })?;
        if let Some(address) =
            pool.state.memory.allocate_dedicated(pool.scope, block.id(), traits, asked_bytes)?
        {
            set_range(pool.shared, &mut pool.state.lanes, lane, block, address..address + bytes);
            return Ok(address.next_multiple_of(wanted.align));
        }
    }
    let State { map, memory, .. } = &*pool.state;
    Err(refused(policy::cause(bytes, map, memory.budget(), memory.supply())))
}

/// Releases free memory until `bytes` of the budget are unspent.
pub(super) fn free_budget<D: Driver>(pool: &mut Locked<D>, bytes: u64) -> Result<(), Failure> {
    if pool.state.memory.budget().room_bytes() < bytes {
        reclaim_all(pool)?;
        search(pool, Recipient::OUTSIDER, Request::new(Goal::Budget, bytes))?;
    }
    Ok(())
}

fn set_range<D: Driver>(
    shared: &Shared<D>,
    lanes: &mut LaneTable,
    lane: LaneId,
    block: &OwnedBlock,
    range: Range<u64>,
) {
    let change = (range.end - range.start).wrapping_sub(shared.blocks.record(block.id()).bytes());
    shared.core(lane).counters().set_dedicated_bytes(lanes.count_dedicated(
        lane,
        0,
        change.cast_signed(),
    ));
    shared.blocks.set_dedicated_range(block, range);
}

/// Maps pages at a growable block's end until it has `bytes`.
fn map_growable<D: Driver>(
    pool: &mut Locked<D>,
    recipient: Recipient,
    lane: LaneId,
    block: &OwnedBlock,
    bytes: u64,
) -> Result<(), Failure> {
    let (shared, budget) = (pool.shared, pool.state.memory.budget());
    let Range { start, end } = shared.blocks.record(block.id()).range();
    let short_bytes = bytes.saturating_sub(end - start).next_multiple_of(budget.unit_bytes());
    if short_bytes == 0 {
        return Ok(());
    } else if budget.is_frozen() {
        return Err(Error::Invalid(
            "a buffer of a frozen pool cannot grow past the pages that it has",
        )
        .into());
    } else if bytes > budget.limit_bytes() {
        return Err(Failure::refused(bytes, Cause::Oversized));
    } else if budget.room_bytes() < short_bytes {
        reclaim_all(pool)?;
    }
    let mapped = search(pool, recipient, Request::new(Goal::Pages { at: end }, short_bytes))?;
    let is_busy = pool
        .state
        .memory
        .unowned()
        .within(&mapped)
        .iter()
        .any(|run| !shared.streams.has_passed(run.fence));
    if let Some(stream) = recipient.stream.filter(|_| is_busy) {
        // Only the lane's stream is behind the work on the pages that have moved in.
        shared.blocks.uses(block.id()).add_writers(stream);
        shared.launches().note_use(block.id(), Access::Write, User::Known(stream));
    }
    pool.state.memory.remove_unowned(&mapped);
    set_range(shared, &mut pool.state.lanes, lane, block, start..mapped.end);
    Ok(())
}

/// Makes a live growable block hold `bytes`, which is more than it was asked for.
pub(crate) fn grow<D: Driver>(
    pool: &mut Locked<D>,
    lane: Lane<D>,
    block: &OwnedBlock,
    bytes: u64,
) -> Result<(), Failure> {
    pool.state.guards.finish((pool.scope, pool.state.memory.own_stream()))?;
    let record = pool.shared.blocks.record(block.id());
    let (requested_bytes, block_bytes) = (record.requested_bytes(), record.bytes());
    let mapped = with_rescue(pool, lane, Placement::Heap, |pool| {
        map_growable(pool, Recipient::of(pool.scope, lane)?, lane.id(), block, bytes)
    });
    count_driver_work(pool, lane);
    mapped?;

    // The request falls if a handler's panic kept the buffer from learning of its last growth.
    let more_requested = bytes.wrapping_sub(requested_bytes);
    lane.edit(|_| lane.counters().count_growth(more_requested, record.bytes() - block_bytes));
    // The log's format has no row for growth, and a free must have its allocation's size.
    lane.log(Action::Free, record.range().start, requested_bytes);
    lane.log(Action::Allocate, record.range().start, bytes);
    record.set_requested_bytes(bytes);
    Ok(())
}

/// Gives up a dedicated block that nothing uses. The next reclaim returns its memory to the driver.
pub(super) fn release<D: Driver>(
    shared: &Shared<D>,
    lanes: &mut LaneTable,
    memory: &mut Memory,
    lane: LaneId,
    block: OwnedBlock,
) {
    memory.abandon(block.id());
    set_range(shared, lanes, lane, &block, 0..0);
    lanes.count_dedicated(lane, -1, 0);
    shared.blocks.return_dedicated(block);
}

/// Moves the pages of growable blocks in quarantine into unowned memory, behind their work. Says
/// whether there were any.
pub(super) fn move_freed_growables<D: Driver>(
    pool: &mut Locked<D>,
    recipient: Recipient,
) -> Result<bool, Error> {
    let (shared, context, State { lanes, memory, quarantine, .. }) =
        (pool.shared, pool.fence_context(), &mut *pool.state);
    let (transfer, mut any_moved) =
        (Transfer::new(recipient, recipient.can_wait(&shared.config)), false);
    for position in quarantine.positions().rev() {
        let entry = quarantine.at(position);
        let (uses, range) =
            (shared.blocks.uses(entry.block), shared.blocks.record(entry.block).range());
        let mut is_movable = memory.supply() == Supply::Pages
            && uses.has(Flags::DEDICATED)
            && !uses.has_graphs()
            && !range.is_empty()
            && memory.dedicated().any(|it| it == (entry.block, None))
            && recipient.may_take_from(&shared.config, lanes, entry.lane);
        for fence in fences_of(shared, entry) {
            is_movable = is_movable && transfer.pass(context, fence)?;
        }
        if is_movable && memory.move_growable(context, range, recipient.stream)? {
            release(
                shared,
                lanes,
                memory,
                entry.lane,
                reclaim::leave_quarantine(shared, quarantine, position),
            );
            any_moved = true;
        }
    }
    Ok(any_moved)
}
