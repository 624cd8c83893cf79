//! Blocks that grow in place. Each is a view of its own, to whose end free pages are mapped.

use super::context::{Miss, Outcome};
use super::remedies::Remedies;
use super::search::search;
use super::step::step;
use crate::backing::ViewKind;
use crate::block::OwnedBlock;
use crate::driver::Driver;
use crate::error::{Cause, Error, Failure};
use crate::gather::{Recipient, begin_growable};
use crate::lane::{Class, LaneId};
use crate::meter::Action;
use crate::policy::{Goal, Request, suits_large_pages};
use crate::pool::Lane;

/// Returns the block and its address.
pub(super) fn allocate<'a, D: Driver>(
    miss: &mut Miss<'a, D>,
    recipient: Recipient<'a>,
    lane: LaneId,
    bytes: u64,
    (max_bytes, kind): (u64, ViewKind),
) -> Result<(OwnedBlock, u64), Failure> {
    // Addresses need no free memory, but a lack of them has its remedies.
    let addresses = Request::new(Goal::Pages { at: 0 }, max_bytes);
    let block = search(miss, (recipient, addresses), Remedies::ALL, |miss, _| {
        begin_growable(&mut miss.holdings, lane, max_bytes, kind).map(Outcome::Done)
    })?;
    let address = miss.holdings.shared.blocks.record(block.id()).range().start;
    let Err(failure) = lengthen(miss, recipient, &block, bytes) else {
        return Ok((block, address));
    };
    let Miss { holdings, reclaimer, .. } = miss;
    holdings.merge(lane, block);
    let collected = reclaimer.collect_one(holdings, lane);
    _ = collected.and_then(|()| holdings.memory.release_due(holdings.fence_context(), 1));
    Err(failure)
}

/// Maps pages at a growable block's end until it has `bytes`.
fn lengthen<'a, D: Driver>(
    miss: &mut Miss<'a, D>,
    recipient: Recipient<'a>,
    block: &OwnedBlock,
    bytes: u64,
) -> Result<(), Failure> {
    let range = miss.holdings.shared.blocks.record(block.id()).range();
    let budget = miss.holdings.memory.budget();
    let short_bytes =
        bytes.saturating_sub(range.end - range.start).next_multiple_of(budget.unit_bytes());
    if short_bytes == 0 {
        return Ok(());
    } else if budget.is_frozen() {
        return Err(Error::Invalid(
            "a buffer of a frozen pool cannot grow past the pages that it has",
        )
        .into());
    } else if bytes > miss.holdings.shared.budget_bytes() {
        return Err(Failure::refused(bytes, Cause::Oversized));
    }
    let request = Request {
        steals_first: true,
        wants_large_pages: suits_large_pages(short_bytes, miss.holdings.shared.config.tuning),
        ..Request::new(Goal::Pages { at: range.end }, short_bytes)
    };
    // A growable block may not use its lane's reservation. A recipient with no class is none of the lane's
    // heaps, so it gets only what any other lane could steal.
    let is_reserved =
        recipient.lane.is_some_and(|lane| miss.holdings.lanes.reservation_bytes(lane) > 0);
    let recipient = Recipient { class: (!is_reserved).then_some(Class::Large), ..recipient };
    search(miss, (recipient, request), Remedies::ALL, step).map(drop)
}

/// Makes a live growable block hold `bytes`, which is more than it was asked for.
pub(crate) fn grow<'a, D: Driver>(
    miss: &mut Miss<'a, D>,
    lane: Lane<'a, D>,
    block: &OwnedBlock,
    bytes: u64,
) -> Result<(), Failure> {
    let record = miss.holdings.shared.blocks.record(block.id());
    let (requested_bytes, block_bytes) = (record.requested_bytes(), record.bytes());
    if bytes > block_bytes {
        miss.holdings.shared.check_awake()?;
        lane.exclude_frees();
        miss.reclaim_for(lane.id())?;
        let mapped = lengthen(miss, Recipient::of(miss.holdings.scope, lane)?, block, bytes);
        miss.finish(lane);
        mapped?;
    }

    // This difference can be negative: if a handler panicked in the last growth, the record has that
    // growth's size and the buffer does not.
    let more_requested = bytes.wrapping_sub(requested_bytes);
    lane.edit(|_| lane.counters().count_growth(more_requested, record.bytes() - block_bytes));
    // The log's format has no row for growth, and a free must have its allocation's size.
    lane.log(Action::Free, record.range().start, requested_bytes);
    lane.log(Action::Allocate, record.range().start, bytes);
    record.set_requested_bytes(bytes);
    Ok(())
}
