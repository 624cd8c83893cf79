//! Serving a request with a view, and lengthening the view of a growable block.
//!
//! Both take three steps. The policy *lays out* which free page goes at which address of the view.
//! A transfer *secures* those pages for the recipient's stream. Then the pages are mapped, and become
//! the *parts* of the view's block: blocks in use of the lane's heap, so nobody else can have them.

use std::ops::{Range, RangeInclusive};

use super::transfer::Transfer;
use crate::arena::Shortage;
use crate::backing::{Alias, ViewKind, overlap};
use crate::block::{Access, BlockId, Flags, OwnedBlock};
use crate::driver::Driver;
use crate::error::{Failure, Table};
use crate::lane::{Class, LaneId};
use crate::policy::{Layout, Piece, Request, Source};
use crate::pool::Holdings;
use crate::stream::User;

/// A new view has addresses for a request so many times as large, which may reuse it.
const ROOM: u64 = 4;

/// Takes a block for an idle view. It has no parts yet.
fn begin<D: Driver>(
    Holdings { shared, memory, lanes, .. }: &mut Holdings<D>,
    lane: LaneId,
    position: usize,
    kind: ViewKind,
) -> Result<OwnedBlock, Failure> {
    let block = shared.blocks.take_apart().ok_or(Failure::Full(Table::Blocks))?;
    let uses = shared.blocks.uses(block.id());
    uses.insert(if kind == ViewKind::Reusable {
        Flags::VIEW
    } else {
        Flags::VIEW | Flags::GROWABLE
    });
    uses.set_lane_number(lane.0);
    if shared.config.reuses_in_stream_order() && !shared.driver.capabilities().synchronous {
        uses.add_writer(lanes.stream(lane));
    } else {
        uses.insert(Flags::NEEDS_LOCK);
    }
    shared.blocks.record(block.id()).set_tracked(true);
    let start = memory.views_mut().begin(position, block.id(), kind);
    shared.blocks.set_range_apart(block.id(), start..start);
    lanes.count_apart(lane, 1, 0);
    Ok(block)
}

/// A growable or sparse block of no bytes, with addresses for `max_bytes`.
pub(crate) fn begin_growable<D: Driver>(
    holdings: &mut Holdings<D>,
    lane: LaneId,
    max_bytes: u64,
    kind: ViewKind,
) -> Result<OwnedBlock, Failure> {
    let (bytes, setting) = match kind {
        ViewKind::Sparse => (max_bytes, "max_blocks"),
        _ => (max_bytes.min(holdings.shared.config.memory.family_bytes), "max_len"),
    };
    let position = holdings.memory.add_view(holdings.scope, bytes, 1, setting)?;
    begin(holdings, lane, position, kind)
}

/// Serves a request with the idle view at `position`, or else with a new view. Free pages of these
/// `sizes` are mapped wherever the view lacks one. Gives `None` if the map was stale.
pub(crate) fn make_view<D: Driver>(
    transfer: &mut Transfer<D>,
    layout: &mut Layout,
    (lane, request): (LaneId, &Request),
    position: Option<usize>,
    sizes: &RangeInclusive<u64>,
) -> Result<Option<OwnedBlock>, Failure> {
    let mut lay_out = |transfer: &mut Transfer<D>, position: usize| {
        let (views, pages) = (transfer.holdings.memory.views(), transfer.holdings.memory.pages());
        let start = views.idle()[position].start;
        let range = start..start + request.bytes;
        layout.make(&range, transfer.map, (Some(views), pages), sizes).then_some(range)
    };
    let range = match position.and_then(|position| lay_out(transfer, position)) {
        None => {
            let Holdings { shared, memory, scope, .. } = &mut *transfer.holdings;
            let roomy_bytes = shared.config.memory.family_bytes.min(ROOM * request.bytes);
            let mut add = |bytes| memory.add_view(scope, bytes, request.align, "Builder::budget");
            let position = add(roomy_bytes).or_else(|_| add(request.bytes))?;
            lay_out(transfer, position)
        }
        range => range,
    };
    let Some(Range { start, end }) = range else { return Ok(None) };
    transfer.holdings.memory.views().check_layout(layout.aliases())?;
    if !secure(transfer, layout.aliases(), end)? {
        return Ok(None);
    }
    // Taking a view out of a quarantine makes that view idle, which may push this one out.
    let (context, memory) = (transfer.holdings.fence_context(), &mut *transfer.holdings.memory);
    let Some(position) = memory.views().idle().iter().position(|view| view.start == start) else {
        return Ok(None);
    };
    memory.map_view(context, layout.aliases_mut())?;
    let rest = memory.views().idle()[position].rest;
    let block = begin(transfer.holdings, lane, position, ViewKind::Reusable)?;
    match take_parts(transfer, layout.aliases(), lane, block.id(), end) {
        Ok(true) => Ok(Some(block)),
        failed => {
            transfer.holdings.shared.blocks.untrack(block.id());
            transfer.holdings.end_view(lane, block, rest);
            failed.map(|_| None)
        }
    }
}

/// Maps free pages of these `sizes` to cover `range`, at the end of a growable block or in a sparse one. Says whether
/// the map was fresh enough for that.
pub(crate) fn lengthen_view<D: Driver>(
    transfer: &mut Transfer<D>,
    layout: &mut Layout,
    lane: LaneId,
    range: Range<u64>,
    sizes: &RangeInclusive<u64>,
) -> Result<bool, Failure> {
    // A page that a failed growth left mapped is not kept, since the block needs all of it.
    if !layout.make(&range, transfer.map, (None, transfer.holdings.memory.pages()), sizes) {
        return Ok(false);
    }
    let block = transfer.holdings.memory.views().live_at(range.start).1;
    let end = layout.aliases().iter().map(Alias::end).fold(0, u64::max);
    if !secure(transfer, layout.aliases(), end)? {
        return Ok(false);
    }
    let Holdings { shared, scope, memory, .. } = &mut *transfer.holdings;
    memory.map_view((scope, &shared.streams), layout.aliases_mut())?;
    let is_idle = |alias: &Alias| {
        memory.unowned().covers(&alias.shown(end), |it| shared.streams.has_passed(it))
    };
    if let Some(stream) =
        transfer.recipient.stream.filter(|_| !layout.aliases().iter().all(is_idle))
    {
        // Only the lane's stream is behind the work on these pages.
        shared.blocks.uses(block).add_writer(stream);
        shared.launches().note_use(block, Access::Write, User::Known(stream));
    }
    let is_taken = take_parts(transfer, layout.aliases(), lane, block, end)?;
    if is_taken {
        transfer.holdings.lanes.count_growable(lane, (end - range.start).cast_signed());
        let page_bytes = transfer.holdings.shared.config.tuning.page_bytes;
        if layout.aliases().iter().any(|alias| alias.bytes > page_bytes) {
            transfer.holdings.shared.blocks.record(block).set_on_large_pages(true);
        }
    }
    Ok(is_taken)
}

/// Each run of a layout's pages that touch at their own addresses. The block ends at `end`. A run has pages
/// of one size, since in an even pool no free memory spans two sizes.
fn runs(aliases: &[Alias], end: u64) -> impl DoubleEndedIterator<Item = Range<u64>> {
    let touching = aliases
        .chunk_by(move |one, next| one.shown(end).end == next.source && one.bytes == next.bytes);
    touching.map(move |run| run[0].source..run[run.len() - 1].shown(end).end)
}

/// Whether the recipient's own pieces on the map are in the heap that parts come from.
fn keeps_own(transfer: &Transfer<impl Driver>) -> bool {
    transfer.recipient.class == Some(Class::Large)
}

/// Secures a layout's pages. It goes downward, since a free block that loses its upper part keeps its record.
fn secure<D: Driver>(
    transfer: &mut Transfer<D>,
    aliases: &[Alias],
    end: u64,
) -> Result<bool, Failure> {
    for range in runs(aliases, end).rev() {
        if !transfer.secure(&range, keeps_own(transfer))? {
            return Ok(false);
        }
    }
    Ok(true)
}

/// Makes a layout's pages, which are secured, parts of a view's block, which grows by what they show up to `end`.
/// If the block cannot have them all, it stays as it was.
fn take_parts<D: Driver>(
    transfer: &mut Transfer<D>,
    aliases: &[Alias],
    lane: LaneId,
    block: BlockId,
    end: u64,
) -> Result<bool, Failure> {
    let (shared, mut taken_bytes) = (transfer.holdings.shared, 0);
    let (range, records) = (shared.blocks.record(block).range(), shared.core(lane).records());
    if let Err(shortage) = add_parts(transfer, aliases, lane, block, end, &mut taken_bytes) {
        transfer.holdings.edit(lane, |heaps| {
            while taken_bytes > 0 {
                taken_bytes -= heaps.free_part(records, block).expect("it has been taken");
            }
        });
        return if shortage == Shortage::Bytes {
            Ok(false)
        } else {
            Err(Failure::Full(Table::Blocks))
        };
    }
    let start = aliases.iter().map(|alias| alias.start).min().unwrap_or(end);
    assert_eq!(taken_bytes, end - start, "a view must own every byte that it shows");
    let Holdings { memory, scope, .. } = &*transfer.holdings;
    aliases.iter().for_each(|it| memory.discard(scope, it.shown(end)));
    shared.blocks.set_range_apart(block, range.start..range.end + taken_bytes);
    Ok(true)
}

/// Gives a view a layout's pages as its parts, and adds to `taken_bytes` as it goes.
fn add_parts<D: Driver>(
    transfer: &mut Transfer<D>,
    aliases: &[Alias],
    lane: LaneId,
    view: BlockId,
    end: u64,
    taken_bytes: &mut u64,
) -> Result<(), Shortage> {
    let (keeps_own, map) = (keeps_own(transfer), &*transfer.map);
    let Holdings { shared, memory, lanes, .. } = &mut *transfer.holdings;
    let core = shared.core(lane);
    // The heap's own blocks go first, and upward: cutting one keeps the record of its upper part,
    // and adding memory beside one may not.
    for run in runs(aliases, end).filter(|_| keeps_own) {
        for Piece { range, source } in &map.pieces()[map.positions(&run)] {
            if let (&Source::Own(hole), part) = (source, overlap(&run, range))
                && !part.is_empty()
            {
                lanes.edit(core, |heaps| heaps.add_part(core.records(), view, hole, &part))?;
                *taken_bytes += part.end - part.start;
            }
        }
    }
    for run in runs(aliases, end) {
        while let Some(unowned) = memory.unowned().within(&run).first() {
            let part = overlap(&run, &(unowned.start..unowned.end));
            memory.check_runs().map_err(|_| Shortage::Nodes)?;
            let joins = memory.pages().joins_of(&part);
            lanes.edit(core, |heaps| {
                let hole = heaps.heap_mut(Class::Large).add(part.clone(), joins)?;
                memory.remove_unowned(&part);
                heaps.add_part(core.records(), view, hole, &part)
            })?;
            *taken_bytes += part.end - part.start;
        }
    }
    Ok(())
}
