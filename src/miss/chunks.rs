//! The memory of a resizable slab.
//!
//! Such a slab is one *sparse* view: a range of addresses in which each *chunk* is mapped or not by itself. A chunk
//! lies on pages of one size, which are parts of the view's block. The block's size is that of the chunks that are
//! mapped, wherever they lie.

use std::ops::Range;

use super::aside::age_after;
use super::context::{Miss, Outcome};
use super::remedies::Remedies;
use super::search::search;
use super::step::step;
use super::terms::terms;
use crate::backing::Memory;
use crate::block::BlockId;
use crate::driver::Driver;
use crate::error::{Failure, Table};
use crate::gather::{Recipient, Transfer, lengthen_view};
use crate::meter::Action;
use crate::policy::{self, Goal, Request};
use crate::pool::{Holdings, Lane};
use crate::stream::Fence;

/// Maps pages at `chunk`, which is vacant, in a sparse view. The pages have no work on them, because a stream that
/// took the slab's address earlier may use the chunk with no further wait.
pub(crate) fn map_chunk<D: Driver>(
    miss: &mut Miss<D>,
    lane: Lane<D>,
    block: BlockId,
    chunk: Range<u64>,
) -> Result<(), Failure> {
    let (records, config) = (lane.records(), &miss.holdings.shared.config);
    let before_bytes = records.get(block).bytes();
    let beside = records.parts(block).next().map(|part| records.get(part).range().start);
    let request = Request {
        wants_large_pages: true,
        spares_growth: config.has_ceiling,
        ..Request::new(Goal::Chunk { beside }, chunk.end - chunk.start)
    };
    let mapped = search(miss, (Recipient::OUTSIDER, request), Remedies::NO_WAIT, |miss, search| {
        step(miss, search)?.and_then(|_| {
            let bytes = policy::chunk_page_bytes(&request, miss.map, &terms(miss, search));
            let sizes = bytes.map(|bytes| bytes..=bytes).expect("the plan has found the pages");
            let transfer =
                &mut Transfer::new(&mut miss.holdings, miss.map, search.recipient, false);
            let is_mapped = lengthen_view(transfer, miss.layout, lane.id(), chunk.clone(), &sizes)?;
            Ok(if is_mapped { Outcome::Done(()) } else { Outcome::Failed })
        })
    });
    miss.finish(lane);
    count_change(lane, block, before_bytes);
    age_after(miss, mapped)
}

/// Takes a chunk's pages from a sparse view's block, and makes them unowned. All work on the chunk must have
/// finished. Its mappings stay, and nothing uses them.
pub(crate) fn release_chunk<D: Driver>(
    Holdings { shared, memory, lanes, .. }: &mut Holdings<D>,
    lane: Lane<D>,
    block: BlockId,
    chunk: &Range<u64>,
) -> Result<(), Failure> {
    let (records, before_bytes) = (lane.records(), lane.records().get(block).bytes());
    let is_under = |memory: &Memory, part| {
        let (start, aliases) = (records.get(part).range().start, memory.views().aliases(chunk));
        aliases.iter().any(|alias| (alias.source..alias.source + alias.bytes).contains(&start))
    };
    // The slab is alive, so its parts change only under the pool's lock, and can be read with no claim.
    let count = records.parts(block).filter(|&part| is_under(memory, part)).count();
    if !memory.unowned().has_room_for(count) {
        return Err(Failure::Full(Table::Blocks));
    }
    let mut previous = None;
    while let Some(part) = records.part_after(block, previous) {
        if is_under(memory, part) {
            let range =
                lanes.edit(lane.core(), |heaps| heaps.remove_part(records, block, previous));
            memory.add_unowned(range.expect("the part is there"), Fence::PASSED, None);
        } else {
            previous = Some(part);
        }
    }
    let (range, bytes) = (records.get(block).range(), chunk.end - chunk.start);
    shared.blocks.set_range_apart(block, range.start..range.end - bytes);
    lanes.count_growable(lane.id(), -bytes.cast_signed());
    count_change(lane, block, before_bytes);
    Ok(())
}

/// Brings a sparse block's statistics and its log up to date. It counts as a buffer of the size that is mapped.
fn count_change<D: Driver>(lane: Lane<D>, block: BlockId, before_bytes: u64) {
    let record = lane.records().get(block);
    let (address, bytes) = (record.range().start, record.bytes());
    if bytes != before_bytes {
        let change = bytes.wrapping_sub(before_bytes);
        lane.edit(|_| lane.counters().count_growth(change, change));
        lane.log(Action::Free, address, before_bytes);
        lane.log(Action::Allocate, address, bytes);
        record.set_requested_bytes(bytes);
    }
}
