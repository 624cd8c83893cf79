//! Blocks with driver memory of their own: exportable and pass-through ones.

use super::aside::free_budget;
use super::context::{Miss, Outcome};
use super::remedies::Remedies;
use super::search::search;
use crate::MIB;
use crate::backing::Traits;
use crate::block::{ALIGN, Flags, OwnedBlock};
use crate::driver::Driver;
use crate::error::{Failure, Refusal, Table};
use crate::gather::Recipient;
use crate::lane::LaneId;
use crate::policy::{Goal, Request};
use crate::pool::Holdings;

/// An IPC handle shows the whole of the driver's page, so an exportable buffer fills its pages.
const EXPORT_UNIT_BYTES: u64 = 2 * MIB;

/// Returns the block and its buffer's address.
pub(super) fn allocate<'a, D: Driver>(
    miss: &mut Miss<'a, D>,
    asker: Recipient<'a>,
    lane: LaneId,
    (bytes, align): (u64, u64),
    is_exportable: bool,
) -> Result<(OwnedBlock, u64), Failure> {
    let asked_bytes = if is_exportable {
        bytes.next_multiple_of(EXPORT_UNIT_BYTES)
    } else {
        bytes + (align - ALIGN)
    };
    let (request, mut has_asked) =
        (Request::new(Goal::Budget, asked_bytes.next_multiple_of(ALIGN)), false);
    let found = search(miss, (asker, request), Remedies::ALL, |miss, search| {
        free_budget(miss, search)?.and_then(|()| {
            // If the driver refuses, the next attempts give it all that is free and ask once more.
            Ok(match ask_driver(&mut miss.holdings, lane, asked_bytes)? {
                Some(block) => Outcome::Done(block),
                None if std::mem::replace(&mut has_asked, true) => Outcome::Refused,
                None => Outcome::Next(request),
            })
        })
    });
    let block = found.map_err(|failure| match failure {
        Failure::Refused(refusal) => {
            Failure::Refused(Refusal { requested_bytes: bytes, ..refusal })
        }
        other => other,
    })?;
    let blocks = &miss.holdings.shared.blocks;
    let (record, uses) = (blocks.record(block.id()), blocks.uses(block.id()));
    uses.insert(Flags::DEDICATED | Flags::NEEDS_LOCK);
    if is_exportable {
        uses.insert(Flags::EXPORTABLE);
    }
    record.set_tracked(true);
    Ok((block, record.range().start.next_multiple_of(align)))
}

/// A block with a new segment of `bytes`, unless the driver has no more memory.
fn ask_driver<D: Driver>(
    holdings: &mut Holdings<D>,
    lane: LaneId,
    bytes: u64,
) -> Result<Option<OwnedBlock>, Failure> {
    let (blocks, config) = (&holdings.shared.blocks, &holdings.shared.config);
    let traits = if config.is_host_visible { config.memory.traits } else { Traits::DEDICATED };
    let block = blocks.take_apart().ok_or(Failure::Full(Table::Blocks))?;
    blocks.uses(block.id()).set_lane_number(lane.0);
    holdings.lanes.count_apart(lane, 1, 0);
    match holdings.memory.allocate_dedicated(holdings.scope, block.id(), traits, bytes) {
        Ok(Some(start)) => {
            holdings.set_dedicated_range(
                lane,
                block.id(),
                start..start + bytes.next_multiple_of(ALIGN),
            );
            Ok(Some(block))
        }
        failed => {
            holdings.end_dedicated(lane, block);
            failed.map(|_| None)
        }
    }
}
