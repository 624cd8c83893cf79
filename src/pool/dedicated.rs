//! Blocks with driver memory of their own: exportable and pass-through ones.

use std::ops::Range;

use super::free_map::Recipient;
use super::lane_table::LaneTable;
use super::reclaim::reclaim_all;
use super::search::search;
use super::{Failure, Locked, Placement, Refusal, Shared, State, Wanted};
use crate::MIB;
use crate::backing::{Memory, Supply, Traits};
use crate::block::{ALIGN, Flags, OwnedBlock};
use crate::driver::Driver;
use crate::error::Error;
use crate::lane::LaneId;
use crate::policy::{self, Goal, Request};

/// An IPC handle shows the whole of the driver's page, so an exportable buffer fills its pages.
const EXPORT_UNIT_BYTES: u64 = 2 * MIB;

/// Refuses a growable or a dedicated block that this pool cannot have.
pub(super) fn check_placement<D: Driver>(
    pool: &Locked<D>,
    placement: Placement,
) -> Result<(), Error> {
    let supply = pool.state.memory.supply();
    Err(Error::Invalid(match placement {
        _ if supply == Supply::Nothing => {
            "a fixed or frozen pool never asks the driver for memory, as exportable and growable buffers must"
        }
        Placement::Growable { .. } if supply != Supply::Pages => {
            "a growable buffer needs `Backing::Virtual`"
        }
        Placement::Exportable if pool.shared.config.is_host_visible => {
            "only device memory can be exported"
        }
        _ => return Ok(()),
    }))
}

/// Returns the block and its buffer's address.
pub(super) fn allocate<D: Driver>(
    pool: &mut Locked<D>,
    lane: LaneId,
    wanted: &Wanted,
) -> Result<(OwnedBlock, u64), Failure> {
    let shared = pool.shared;
    let block = shared.blocks.take_apart()?;
    let uses = shared.blocks.uses(block.id());
    uses.set_lane_number(lane.0);
    pool.state.lanes.count_apart(lane, 1, 0);
    match allocate_segment(pool, lane, &block, wanted) {
        Ok(address) => {
            uses.insert(Flags::DEDICATED | Flags::NEEDS_LOCK);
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
    shared.core(lane).counters().set_dedicated_bytes(lanes.count_apart(
        lane,
        0,
        change.cast_signed(),
    ));
    shared.blocks.set_range_apart(block.id(), range);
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
    lanes.count_apart(lane, -1, 0);
    shared.blocks.untrack(block.id());
    shared.blocks.return_apart(block);
}
