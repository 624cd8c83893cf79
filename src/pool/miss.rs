//! An allocation that the warm path could not serve.

use super::capture::{self, Captured};
use super::children::Origin;
use super::free_map::Recipient;
use super::lanes::{edit, find_or_occupy, strip};
use super::reclaim::{collect, reclaim, reclaim_all};
use super::search::search;
use super::transfer::grant;
use super::{Failure, HeldBlock, Lane, Locked, Open, Role, State, dedicated};
use crate::arena::{Heap, Shortage};
use crate::backing::{Checking, Layout, Run, Supply};
use crate::block::{ALIGN, OwnedBlock};
use crate::driver::Driver;
use crate::error::Error;
use crate::graph::{GraphGroup, ScratchOwner};
use crate::lane::{Class, Heaps, LaneId};
use crate::policy::{Cause, Goal, Request, Source};
use crate::stream::{Fence, Progress};

/// Where a block's memory comes from.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Placement {
    Heap,
    Exportable,
    Growable { max_bytes: u64 },
}

/// What the caller has asked for.
pub(crate) struct Order {
    pub(crate) bytes: u64,
    /// At least [`ALIGN`].
    pub(crate) align: u64,
    pub(crate) placement: Placement,
    pub(crate) label: u64,
    pub(crate) group: Option<GraphGroup>,
}

pub(crate) fn serve<D: Driver>(
    pool: &mut Locked<D>,
    open: &Open<D>,
    order: &Order,
) -> Result<HeldBlock<D>, Failure> {
    let lane = open.lane();
    lane.counters().0.count_miss();
    lane.exclude_frees();
    let serve = |pool: &mut Locked<D>| {
        with_rescue(pool, lane, order.placement, |pool| serve_once(pool, lane, order))
    };
    let served = match serve(pool) {
        Err(Failure::Error(Error::Capacity { setting: "blocks", .. })) => {
            reclaim_all(pool).map_err(Failure::from).and_then(|()| {
                pool.shared.cores().iter().for_each(|core| core.edit(Heaps::return_spares));
                serve(pool)
            })
        }
        served => served,
    };
    count_driver_work(pool, lane);
    restore_reservation(pool, lane);
    open.admit_frees();
    served
}

/// Reclaims what it can, chooses the lane that serves the order, and finds that lane a block.
fn serve_once<D: Driver>(
    pool: &mut Locked<D>,
    lane: Lane<D>,
    order: &Order,
) -> Result<HeldBlock<D>, Failure> {
    let (shared, recipient) = (pool.shared, Recipient::of(pool.scope, lane)?);
    let captured =
        if recipient.queue.is_none() { capture::join(pool, lane, order.group)? } else { None };
    let is_dedicated =
        order.placement != Placement::Heap || shared.config.checking == Checking::PassThrough;
    let scratch = captured.filter(|it| !is_dedicated && !it.is_lasting);
    let State { lanes, quarantine, .. } = &mut *pool.state;
    let batch = collect(shared, lanes, quarantine, lane.id(), true);
    if let Some(scratch) =
        scratch.and_then(|it| lanes.find(Role::Scratch(it.owner), lane.stream_id()))
    {
        collect(shared, lanes, quarantine, scratch, true);
    }
    reclaim(pool)?;
    pool.state.guards.take_overrun()?;
    if is_dedicated {
        let (block, address) = dedicated::allocate(pool, recipient, lane.id(), order)?;
        return Ok(HeldBlock::new(lane.core(), block, address, order.bytes, order.label));
    }
    let layout = Layout::new(shared.config.checking, order.bytes, order.align);
    let (target, block) = match scratch {
        Some(scratch) => {
            from_scratch(pool, (recipient, lane), scratch, layout.block_bytes(), order.align)?
        }
        None => (
            lane.id(),
            from_heap(pool, (recipient, lane.id()), layout.block_bytes(), order.align, batch)?,
        ),
    };
    let (core, State { guards, memory, lanes, .. }) = (shared.core(target), &mut *pool.state);
    let address =
        match guards.write((pool.scope, memory.own_stream()), &shared.blocks, &block, &layout) {
            Ok(address) => address,
            Err(error) => {
                edit(core, lanes, |heaps| heaps.merge(core.records(), block));
                return Err(error.into());
            }
        };
    captured.inspect(|&captured| capture::note_allocation(pool, target, block.id(), captured));
    Ok(HeldBlock::new(core, block, address, order.bytes, order.label))
}

/// A block from the caller's own lane, which has just put a `batch` of so many blocks and bytes in quarantine.
fn from_heap<D: Driver>(
    pool: &mut Locked<D>,
    (recipient, lane): (Recipient, LaneId),
    bytes: u64,
    align: u64,
    batch: (u64, u64),
) -> Result<OwnedBlock, Failure> {
    let heap_bytes = pool.state.lanes.heap_bytes(lane);
    let block = allocate(pool, (recipient, lane), bytes, |request| Request { align, ..request })?;
    let is_reuse = recipient.stream.is_some() && pool.state.lanes.heap_bytes(lane) == heap_bytes;
    let (blocks, batch_bytes) = if is_reuse { batch } else { (0, 0) };
    if let Some(bytes) =
        pool.state.lanes.history(lane).note_batch(blocks, batch_bytes, pool.shared.config.sizes)
    {
        // The caller's request is served, and a real failure will be met again by a later one.
        _ = add_hole(pool, (recipient, lane), bytes, |it| Request {
            is_optional: true,
            steals_first: false,
            ..it
        });
    }
    Ok(block)
}

/// A block for a capture, and its lane.
///
/// A graph keeps the addresses that it was captured with, so a capture allocates from a scratch
/// lane, whose memory nobody else gets until the graph is gone.
fn from_scratch<D: Driver>(
    pool: &mut Locked<D>,
    (recipient, lane): (Recipient, Lane<D>),
    captured: Captured,
    bytes: u64,
    align: u64,
) -> Result<(LaneId, OwnedBlock), Failure> {
    lane.set_slow_path(true);
    if let Some(block) = capture::reuse_early_block(pool, lane.id(), captured, bytes, align) {
        return Ok((lane.id(), block));
    }
    let role = Role::Scratch(captured.owner);
    let scratch = find_or_occupy(
        pool.shared,
        &mut pool.state.lanes,
        role,
        (lane.stream(), lane.stream_id()),
    )?;
    let is_contiguous = matches!(captured.owner, ScratchOwner::Group { .. })
        && pool.state.memory.supply() == Supply::Pages;
    match allocate(pool, (recipient, scratch), bytes, |request| Request {
        align,
        is_contiguous,
        ..request
    }) {
        // The lane's reservation is out of the scratch lane's reach.
        Err(Failure::Refused(_)) if pool.state.lanes.reserved_bytes(lane.id()) > 0 => Ok((
            lane.id(),
            allocate(pool, (recipient, lane.id()), bytes, |request| Request { align, ..request })?,
        )),
        block => Ok((scratch, block?)),
    }
}

/// Allocates from a lane's heap, after a search for the memory if need be. `adjust` completes the request.
fn allocate<D: Driver>(
    pool: &mut Locked<D>,
    (recipient, lane): (Recipient, LaneId),
    bytes: u64,
    adjust: impl Fn(Request) -> Request,
) -> Result<OwnedBlock, Failure> {
    let (shared, core) = (pool.shared, pool.shared.core(lane));
    // No heap is asked for more than a budget can be, which guard zones could make it.
    if bytes > shared.config.budget_bytes {
        return Err(Failure::refused(bytes, Cause::Oversized));
    }
    let (class, is_scratch) =
        (core.heaps().class_of(bytes), pool.state.lanes.role(lane) != Some(Role::Open));
    let request = adjust(Request {
        steals_first: true,
        ..Request::new(Goal::Hole { class, is_scratch }, bytes)
    });
    let take = |hole| {
        let mut heaps = core.heaps();
        heaps.stock(bytes, Heap::RANGE_SPARES, true);
        heaps.allocate(bytes, request.align, hole)
    };
    match take(None) {
        Err(Shortage::Bytes) => {}
        block => return Ok(block.map_err(|_| shared.blocks.exhausted())?),
    }
    let State { lanes, memory, .. } = &mut *pool.state;
    let steals_first = request.steals_first
        && !lanes.history(lane).pays_for_growth(core.handed_out(), bytes, memory.budget());
    let recipient = Recipient { lane: Some(lane), class: Some(class), ..recipient };
    let range = search(pool, recipient, Request { steals_first, ..request })?;
    let State { lanes, memory, map, .. } = &mut *pool.state;
    let own =
        map.pieces().get(map.positions(&range)).into_iter().flatten().find_map(|piece| match piece
            .source
        {
            Source::Own(block) => Some(block),
            _ => None,
        });
    let block = take(grant(shared, (lanes, memory), &range, (lane, class))?.or(own));
    debug_assert!(!matches!(block, Err(Shortage::Bytes)));
    Ok(block.map_err(|_| shared.blocks.exhausted())?)
}

/// Sees to it that a lane's heap has a free block of `bytes`.
fn add_hole<D: Driver>(
    pool: &mut Locked<D>,
    (recipient, lane): (Recipient, LaneId),
    bytes: u64,
    adjust: impl Fn(Request) -> Request,
) -> Result<(), Failure> {
    let (core, block) = (pool.shared.core(lane), allocate(pool, (recipient, lane), bytes, adjust)?);
    edit(core, &mut pool.state.lanes, |heaps| heaps.merge(core.records(), block));
    Ok(())
}

pub(super) fn count_driver_work<D: Driver>(pool: &Locked<D>, lane: Lane<D>) {
    let changes = pool.state.memory.budget().changes();
    lane.counters().0.count_driver_work(changes.growths, changes.moved_pages);
}

/// Gives a lane `bytes` that no other lane can steal.
pub(crate) fn reserve<D: Driver>(
    pool: &mut Locked<D>,
    open: &Open<D>,
    bytes: u64,
) -> Result<(), Failure> {
    if bytes > pool.shared.config.budget_bytes {
        return Err(Failure::refused(bytes, Cause::Oversized));
    }
    let (lane, bytes) = (open.lane(), bytes.next_multiple_of(ALIGN));
    if bytes > pool.state.lanes.heap_bytes(lane.id()) {
        lane.exclude_frees();
        let added = with_rescue(pool, lane, Placement::Heap, |pool| {
            collect(
                pool.shared,
                &mut pool.state.lanes,
                &mut pool.state.quarantine,
                lane.id(),
                true,
            );
            reclaim(pool)?;
            // What the lane has free may end up in this block, so ask for all that is not in use.
            let wanted_bytes =
                bytes.saturating_sub(pool.state.lanes.used_bytes(lane.id())).max(ALIGN);
            add_hole(pool, (Recipient::of(pool.scope, lane)?, lane.id()), wanted_bytes, |request| {
                request
            })
        });
        count_driver_work(pool, lane);
        open.admit_frees();
        added?;
    }
    pool.state.lanes.set_reserved_bytes(lane.id(), bytes);
    Ok(())
}

/// A miss that fails midway can leave some of a lane's own memory unowned. This takes as much back.
fn restore_reservation<D: Driver>(pool: &mut Locked<D>, lane: Lane<D>) {
    let (shared, State { lanes, memory, .. }) = (pool.shared, &mut *pool.state);
    let is_safe =
        |run: &&Run| shared.streams.has_passed(run.fence) || run.fence.stream == lane.stream_id();
    while let short_bytes @ 1.. =
        lanes.reserved_bytes(lane.id()).saturating_sub(lanes.heap_bytes(lane.id()))
        && let Some(run) = memory.unowned().runs().iter().find(is_safe)
        && let range = (run.start..run.end.min(run.start + short_bytes))
        && grant(shared, (lanes, memory), &range, (lane.id(), Class::Large)).is_ok()
    {}
}

/// Makes an attempt for a lane, and another if it lacked only unfinished memory and some of that can
/// be had by a dearer way.
pub(super) fn with_rescue<D: Driver, R>(
    pool: &mut Locked<D>,
    lane: Lane<D>,
    placement: Placement,
    mut attempt: impl FnMut(&mut Locked<D>) -> Result<R, Failure>,
) -> Result<R, Failure> {
    match attempt(pool) {
        Err(failure) if failure.is_unfinished() => {
            let recipient = Recipient::of(pool.scope, lane)?;
            let has_moved = placement != Placement::Exportable
                && dedicated::move_freed_growables(pool, recipient)?;
            if wait_if_stuck(pool, lane, recipient, placement)? || has_moved {
                attempt(pool)
            } else {
                Err(failure)
            }
        }
        result => result,
    }
}

/// Waits for the device, if memory is behind a stream that no event can be recorded on: a lost one,
/// or the lane's own, whose capture cannot end while its caller waits. Says whether it did.
fn wait_if_stuck<D: Driver>(
    pool: &mut Locked<D>,
    lane: Lane<D>,
    recipient: Recipient,
    placement: Placement,
) -> Result<bool, Error> {
    let (shared, (scope, streams), own) = (pool.shared, pool.device(), lane.stream_id());
    let State { lanes, memory, .. } = &mut *pool.state;
    // Otherwise a stream may have its own freed memory as it is.
    let needs_it_idle = recipient.stream.is_none()
        || placement == Placement::Exportable
        || (memory.supply() == Supply::Segments && !shared.config.memory.traits.is_stream_ordered);
    if !needs_it_idle
        || recipient.queue.is_some()
        || streams.progress(scope, streams.fence(own))? != Progress::Unfenceable
    {
        return streams.wait_for_lost(scope);
    }
    // A heap's free blocks are fenced anew at each look, but unowned memory keeps its fence.
    for other in lanes.ids() {
        if matches!(lanes.role(other), Some(Role::Open | Role::Closed))
            && lanes.stream(other) == own
            && lanes.reserved_bytes(other) == 0
        {
            strip(shared, lanes, memory, other);
        }
    }
    streams.wait_for_device(scope).map(|()| true)
}

/// Gives a new pool its addresses, and its first `bytes`.
pub(crate) fn start<D: Driver>(
    pool: &mut Locked<D>,
    usable_bytes: u64,
    bytes: u64,
    is_fixed: bool,
) -> Result<(), Error> {
    let (config, device, State { memory, origin, .. }) =
        (&pool.shared.config, pool.device(), &mut *pool.state);
    memory.start(
        pool.scope,
        (usable_bytes, config.release_threshold_bytes),
        is_fixed,
        config.checking != Checking::Off,
    )?;
    let first = match (Origin::region(origin), memory.supply()) {
        (Some(region), _) => {
            Some(region).inspect(|region| memory.adopt(region.clone(), Fence::PASSED))
        }
        _ if bytes == 0 => Some(0..0),
        (None, Supply::Pages) => {
            memory.map(device, memory.pages().addresses().start, (&[], bytes), None)?
        }
        (None, _) => memory.add_segment(device, (bytes, bytes), None)?,
    };
    let available_bytes = memory.budget().obtainable_bytes();
    first.ok_or(Error::ReservationTooLarge {
        bytes,
        available_bytes,
        limit: "what the driver gave",
    })?;
    memory.budget_mut().set_frozen(is_fixed);
    Ok(())
}
