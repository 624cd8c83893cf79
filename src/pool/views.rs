//! Serving a request with a view, and lengthening the view of a growable block.

use std::ops::{Range, RangeInclusive};

use super::lane_table::LaneTable;
use super::lanes::edit;
use super::transfer::{Transfer, overlap};
use super::{Failure, Locked, Shared, State};
use crate::arena::Shortage;
use crate::backing::{Alias, Memory, Rest};
use crate::block::{Access, BlockId, Flags, OwnedBlock};
use crate::driver::Driver;
use crate::error::Error;
use crate::lane::{Class, LaneId};
use crate::policy::{self, Cause, Piece, Request, Source};
use crate::stream::User;

/// A new view has addresses for a request so many times as large, which may reuse it.
const ROOM: u64 = 4;

/// Takes a block for an idle view. It has no parts yet.
fn begin<D: Driver>(
    pool: &mut Locked<D>,
    lane: LaneId,
    position: usize,
    flags: Flags,
) -> Result<OwnedBlock, Error> {
    let (shared, State { lanes, memory, .. }) = (pool.shared, &mut *pool.state);
    let block = shared.blocks.take_apart()?;
    let uses = shared.blocks.uses(block.id());
    uses.insert(flags | Flags::VIEW);
    uses.set_lane_number(lane.0);
    if shared.config.reuses_in_stream_order() && !shared.driver.capabilities().synchronous {
        uses.add_writer(lanes.stream(lane));
    } else {
        uses.insert(Flags::NEEDS_LOCK);
    }
    shared.blocks.record(block.id()).set_tracked(true);
    let start = memory.views_mut().begin(position, block.id(), uses.has(Flags::GROWABLE));
    shared.blocks.set_range_apart(block.id(), start..start);
    lanes.count_apart(lane, 1, 0);
    Ok(block)
}

/// Gives up the block of a view, which has no parts any more.
pub(super) fn end<D: Driver>(
    shared: &Shared<D>,
    lanes: &mut LaneTable,
    memory: &mut Memory,
    lane: LaneId,
    block: OwnedBlock,
    rest: Rest,
) {
    let record = shared.blocks.record(block.id());
    if memory.views_mut().end(record.range().start, rest) {
        lanes.count_growable(lane, -record.bytes().cast_signed());
    }
    lanes.count_apart(lane, -1, 0);
    shared.blocks.return_apart(block);
}

/// Makes a driver call for views. If it lacks addresses or entries, the idle views make way, and
/// while their work keeps them from that, the request is pending.
fn with_spare_views<D: Driver, R>(
    pool: &mut Locked<D>,
    bytes: u64,
    mut attempt: impl FnMut(&mut Locked<D>) -> Result<R, Error>,
) -> Result<R, Failure> {
    let is_shortage = |error: &Error| {
        matches!(error, Error::NoAddresses { .. } | Error::Capacity { setting: "pages", .. })
    };
    match attempt(pool) {
        Err(error) if is_shortage(&error) && pool.state.memory.views().has_spare() => {}
        result => return Ok(result?),
    }
    pool.state.memory.views_mut().retire_idle(0);
    pool.state.memory.release_due((pool.scope, &pool.shared.streams), usize::MAX)?;
    let is_pending = pool.state.memory.views().retired_count() > 0;
    attempt(pool).map_err(|error| match is_shortage(&error) && is_pending {
        true => Failure::refused(bytes, Cause::Unfinished(bytes)),
        false => error.into(),
    })
}

/// A growable block of no bytes, with addresses for `max_bytes`.
pub(super) fn begin_growable<D: Driver>(
    pool: &mut Locked<D>,
    lane: LaneId,
    max_bytes: u64,
) -> Result<OwnedBlock, Failure> {
    let position = with_spare_views(pool, max_bytes, |pool| {
        pool.state.memory.add_view(pool.scope, max_bytes, 1, "max_len")
    })?;
    Ok(begin(pool, lane, position, Flags::GROWABLE)?)
}

/// Serves a request with the idle view at `position`, or else with one that gets free pages of these
/// `sizes` mapped into it. Gives `None` if the map was stale.
pub(super) fn allocate<D: Driver>(
    pool: &mut Locked<D>,
    transfer: &mut Transfer,
    (lane, request): (LaneId, &Request),
    position: Option<usize>,
    sizes: &RangeInclusive<u64>,
) -> Result<Option<OwnedBlock>, Failure> {
    let mut chosen = match position {
        None => choose(pool, request, sizes)?,
        position => position,
    };
    let position = with_spare_views(pool, request.bytes, |pool| {
        let position = match chosen.take().filter(|&it| lay_out(pool, it, request.bytes, sizes)) {
            Some(position) => position,
            None => {
                let (memory, setting) = (&mut pool.state.memory, "Builder::budget");
                let mut add = |bytes| memory.add_view(pool.scope, bytes, request.align, setting);
                let position = add(ROOM * request.bytes).or_else(|_| add(request.bytes))?;
                if !lay_out(pool, position, request.bytes, sizes) {
                    return Ok(None);
                }
                position
            }
        };
        pool.state.memory.views().check_layout(pool.state.layout.aliases()).map(|()| Some(position))
    })?;
    let Some(position) = position else { return Ok(None) };
    let start = pool.state.memory.views().idle()[position].start;
    if !secure(pool, transfer, start + request.bytes)? {
        return Ok(None);
    }
    // Taking a view out of a quarantine makes it idle, which may push this one out.
    let State { memory, layout, .. } = &mut *pool.state;
    let Some(position) = memory.views().idle().iter().position(|view| view.start == start) else {
        return Ok(None);
    };
    memory.map_view((pool.scope, &pool.shared.streams), layout.aliases_mut())?;
    let rest = pool.state.memory.views().idle()[position].rest;
    let block = begin(pool, lane, position, Flags::VIEW)?;
    match take_parts(pool, transfer, lane, block.id(), start + request.bytes) {
        Ok(true) => {
            pool.state.lanes.activity_mut(lane).note_view(pool.shared.core(lane).handed_out());
            Ok(Some(block))
        }
        failed => {
            let (shared, State { lanes, memory, .. }) = (pool.shared, &mut *pool.state);
            shared.blocks.untrack(block.id());
            self::end(shared, lanes, memory, lane, block, rest);
            Ok(failed.map(|_| None)?)
        }
    }
}

/// The idle view that is best changed for a request, if any is better than a new one.
fn choose<D: Driver>(
    pool: &mut Locked<D>,
    request: &Request,
    sizes: &RangeInclusive<u64>,
) -> Result<Option<usize>, Error> {
    let (streams, State { memory, map, .. }) = (&pool.shared.streams, &*pool.state);
    let has_passed = |fence| streams.has_passed(fence);
    streams.poll(pool.scope, memory.views().awaited(has_passed))?;
    Ok(policy::view_to_change(
        request,
        map,
        memory.views(),
        (pool.shared.config.sizes.page_bytes, sizes),
        has_passed,
    ))
}

fn lay_out<D: Driver>(
    pool: &mut Locked<D>,
    position: usize,
    bytes: u64,
    sizes: &RangeInclusive<u64>,
) -> bool {
    let State { memory, map, layout, .. } = &mut *pool.state;
    let start = memory.views().idle()[position].start;
    layout.make(&(start..start + bytes), map, (Some(memory.views()), memory.pages()), sizes)
}

/// Maps free pages of these `sizes` at the end of a growable block, to cover
/// `range`. Says whether the map was fresh enough for that.
pub(super) fn lengthen<D: Driver>(
    pool: &mut Locked<D>,
    transfer: &mut Transfer,
    lane: LaneId,
    range: Range<u64>,
    sizes: &RangeInclusive<u64>,
) -> Result<bool, Failure> {
    let (shared, State { memory, map, layout, .. }) = (pool.shared, &mut *pool.state);
    // A page that a failed growth left mapped is not kept, since the block needs all of it.
    if !layout.make(&range, map, (None, memory.pages()), sizes) {
        return Ok(false);
    }
    let (block, end) = (
        memory.views().live_at(range.start).1,
        layout.aliases().iter().map(Alias::end).fold(0, u64::max),
    );
    if !secure(pool, transfer, end)? {
        return Ok(false);
    }
    with_spare_views(pool, range.end - range.start, |pool| {
        let State { memory, layout, .. } = &mut *pool.state;
        memory.map_view((pool.scope, &shared.streams), layout.aliases_mut())
    })?;
    let State { memory, layout, .. } = &*pool.state;
    let is_idle = |alias: &Alias| {
        memory.unowned().covers(&alias.shown(end), |it| shared.streams.has_passed(it))
    };
    if let Some(stream) =
        transfer.recipient().stream.filter(|_| !layout.aliases().iter().all(is_idle))
    {
        // Only the lane's stream is behind the work on these pages.
        shared.blocks.uses(block).add_writer(stream);
        shared.launches().note_use(block, Access::Write, User::Known(stream));
    }
    let is_taken = take_parts(pool, transfer, lane, block, end)?;
    if is_taken {
        pool.state.lanes.count_growable(lane, (end - range.start).cast_signed());
    }
    Ok(is_taken)
}

/// Each run of a layout's pages that touch, and the number of its pages. The block ends at `end`.
fn runs(aliases: &[Alias], end: u64) -> impl DoubleEndedIterator<Item = (Range<u64>, usize)> {
    let touching = aliases.chunk_by(move |one, next| one.shown(end).end == next.source);
    touching.map(move |run| (run[0].source..run[run.len() - 1].shown(end).end, run.len()))
}

/// Whether the recipient's own pieces on the map are in the heap that parts come from.
fn keeps_own(transfer: &Transfer) -> bool {
    transfer.recipient().class == Some(Class::Large)
}

/// Secures the layout's pages. It goes downward, since a free block that loses its upper part keeps its record.
fn secure<D: Driver>(
    pool: &mut Locked<D>,
    transfer: &mut Transfer,
    end: u64,
) -> Result<bool, Error> {
    let mut left = pool.state.layout.aliases().len();
    let last_run = |aliases: &[Alias]| runs(aliases, end).next_back();
    while let Some((range, count)) = last_run(&pool.state.layout.aliases()[..left]) {
        left -= count;
        if !transfer.secure(pool, &range, keeps_own(transfer))? {
            return Ok(false);
        }
    }
    Ok(true)
}

/// Makes the layout's pages, which are secured, parts of a view's block, and has that end at `end`.
/// If it cannot have them all, the block stays as it was.
fn take_parts<D: Driver>(
    pool: &mut Locked<D>,
    transfer: &Transfer,
    lane: LaneId,
    block: BlockId,
    end: u64,
) -> Result<bool, Error> {
    let (shared, core, mut taken_bytes) = (pool.shared, pool.shared.core(lane), 0);
    let range = shared.blocks.record(block).range();
    let taken = add_parts(pool, transfer, lane, block, end, &mut taken_bytes);
    if let Err(shortage) = taken {
        edit(core, &mut pool.state.lanes, |heaps| {
            while taken_bytes > 0 {
                taken_bytes -= heaps.free_part(core.records(), block).expect("it has been taken");
            }
        });
        return if shortage == Shortage::Bytes {
            Ok(false)
        } else {
            Err(shared.blocks.exhausted())
        };
    }
    assert_eq!(taken_bytes, end - range.end, "a view must own every byte that it shows");
    pool.state
        .layout
        .aliases()
        .iter()
        .for_each(|it| pool.state.memory.discard(pool.scope, it.shown(end)));
    shared.blocks.set_range_apart(block, range.start..end);
    Ok(true)
}

/// Gives a view the layout's pages as its parts, and adds to `taken_bytes` as it goes.
fn add_parts<D: Driver>(
    pool: &mut Locked<D>,
    transfer: &Transfer,
    lane: LaneId,
    view: BlockId,
    end: u64,
    taken_bytes: &mut u64,
) -> Result<(), Shortage> {
    let (core, State { lanes, map, memory, layout, .. }) =
        (pool.shared.core(lane), &mut *pool.state);
    // The heap's own blocks go first, and upward: cutting one keeps the record of its upper part,
    // and adding memory beside one may not.
    for (run, _) in runs(layout.aliases(), end).filter(|_| keeps_own(transfer)) {
        for Piece { range, source } in &map.pieces()[map.positions(&run)] {
            if let (&Source::Own(hole), part) = (source, overlap(&run, range))
                && !part.is_empty()
            {
                edit(core, lanes, |heaps| heaps.add_part(core.records(), view, hole, &part))?;
                *taken_bytes += part.end - part.start;
            }
        }
    }
    for (run, _) in runs(layout.aliases(), end) {
        while let Some(unowned) = memory.unowned().within(&run).first() {
            let part = overlap(&run, &(unowned.start..unowned.end));
            memory.check_runs().map_err(|_| Shortage::Nodes)?;
            let joins = memory.pages().joins_of(&part);
            edit(core, lanes, |heaps| {
                let hole = heaps.heap_mut(Class::Large).add(part.clone(), joins)?;
                memory.remove_unowned(&part);
                heaps.add_part(core.records(), view, hole, &part)
            })?;
            *taken_bytes += part.end - part.start;
        }
    }
    Ok(())
}
