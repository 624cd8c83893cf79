//! An allocation that the warm path could not serve.

use super::capture::{self, Captured};
use super::free_map::Recipient;
use super::lanes::{edit, find_or_occupy};
use super::reclaim::{collect_one, reclaim, reclaim_all};
use super::rescue::with_rescue;
use super::search::{Found, search};
use super::transfer::grant;
use super::{
    Failure, HeldBlock, Lane, Locked, Open, Role, State, dedicated, growable, reservation, sweep,
};
use crate::arena::{Heap, Shortage};
use crate::backing::{Checking, Layout, Supply};
use crate::block::OwnedBlock;
use crate::driver::Driver;
use crate::error::Error;
use crate::graph::{GraphGroup, ScratchOwner};
use crate::lane::{Class, Heaps, LaneId};
use crate::policy::{Cause, Request};

/// Where a block's memory comes from.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Placement {
    Heap,
    Exportable,
    Growable { max_bytes: u64 },
}

/// The buffer that the caller has asked for.
pub(crate) struct Wanted {
    pub(crate) bytes: u64,
    /// At least [`ALIGN`](crate::block::ALIGN).
    pub(crate) align: u64,
    pub(crate) placement: Placement,
    pub(crate) label: u64,
    pub(crate) group: Option<GraphGroup>,
    /// Whether the lane should take over what others have left, even if its own heap has a hole.
    pub(crate) takes_over: bool,
}

type Served<D> = Result<HeldBlock<D>, Failure>;

pub(crate) fn serve<D: Driver>(pool: &mut Locked<D>, open: &Open<D>, wanted: &Wanted) -> Served<D> {
    let lane = open.lane();
    lane.counters().count_miss();
    open.while_served(|| {
        let attempt = |pool: &mut Locked<D>| serve_once(pool, lane, wanted);
        let mut served = with_rescue(pool, lane, wanted.placement, attempt);
        if let Err(Failure::Error(Error::Capacity { setting: "blocks", .. })) = served {
            served = reclaim_all(pool).map_err(Failure::from).and_then(|()| {
                pool.shared.cores().iter().for_each(|core| core.edit(Heaps::return_spares));
                with_rescue(pool, lane, wanted.placement, attempt)
            });
        }
        count_driver_work(pool, lane);
        reservation::restore(pool, lane);
        served
    })
}

pub(super) fn count_driver_work<D: Driver>(pool: &Locked<D>, lane: Lane<D>) {
    let changes = pool.state.memory.budget().changes();
    lane.counters().count_driver_work(changes.growths, changes.moved_pages);
}

/// Reclaims what it can, chooses the lane that the block will belong to, and finds the block.
fn serve_once<D: Driver>(pool: &mut Locked<D>, lane: Lane<D>, wanted: &Wanted) -> Served<D> {
    let (shared, config, recipient) =
        (pool.shared, &pool.shared.config, Recipient::of(pool.scope, lane)?);
    let Wanted { bytes, align, placement, label, group, takes_over } = *wanted;
    reclaim(pool)?;
    let captured = if recipient.queue.is_none() { capture::join(pool, lane, group)? } else { None };
    let is_apart = placement != Placement::Heap || config.checking == Checking::PassThrough;
    let scratch = captured.filter(|captured| !is_apart && !captured.is_lasting);

    collect_one(pool, lane.id())?;
    let find = |it: Captured| pool.state.lanes.find(Role::Scratch(it.owner), lane.stream_id());
    scratch.and_then(find).map_or(Ok(()), |scratch| collect_one(pool, scratch))?;
    pool.state.guards.take_overrun()?;

    if is_apart {
        dedicated::check_placement(pool, placement)?;
        let (block, address) = match placement {
            Placement::Growable { max_bytes } => {
                let block = growable::allocate(pool, recipient, lane.id(), bytes, max_bytes)?;
                let address = shared.blocks.record(block.id()).range().start;
                (block, address)
            }
            _ => dedicated::allocate(pool, lane.id(), wanted)?,
        };
        return Ok(HeldBlock::new(lane.core(), block, address, bytes, label));
    }
    let layout = Layout::new(config.checking, bytes, align);
    let request = Request::hole(layout.block_bytes(), align, config.sizes);
    let (owner, block) = match scratch {
        Some(captured) => from_scratch(pool, recipient, lane, captured, request)?,
        None => {
            // A view costs a miss at each use, which concurrent threads would queue for.
            let spares_growth = config.has_ceiling && !pool.state.lanes.is_concurrent(lane.id());
            if takes_over {
                let recipient = Recipient { class: Some(Class::Large), ..recipient };
                sweep::take_load_back(pool, &recipient, &request)?;
            }
            (lane.id(), allocate(pool, recipient, lane.id(), Request { spares_growth, ..request })?)
        }
    };
    let (core, State { guards, memory, lanes, .. }) = (shared.core(owner), &mut *pool.state);
    match guards.write((pool.scope, memory.own_stream()), &shared.blocks, &block, &layout) {
        Ok(address) => {
            captured.inspect(|&it| capture::note_allocation(pool, owner, block.id(), it));
            Ok(HeldBlock::new(core, block, address, bytes, label))
        }
        Err(error) => {
            edit(core, lanes, |heaps| heaps.merge(core.records(), block));
            Err(error.into())
        }
    }
}

/// Adds a hole to a lane's heap, if that costs other lanes nothing. They must be free to steal it back.
/// Says whether the heap has grown.
pub(crate) fn lengthen<D: Driver>(
    pool: &mut Locked<D>,
    open: &Open<D>,
    hole: Request,
) -> Result<bool, Error> {
    let (lane, config) = (open.lane(), &pool.shared.config);
    pool.shared.check_awake()?;
    let recipient = Recipient::of(pool.scope, lane)?;
    let heap_bytes = pool.state.lanes.heap_bytes(lane.id());
    if config.reuses_in_stream_order() && config.may_steal && recipient.queue.is_some() {
        lane.counters().count_miss();
        // A request that needs the memory will meet a real failure again.
        _ = open.while_served(|| add_hole(pool, recipient, lane.id(), hole));
        count_driver_work(pool, lane);
    }
    Ok(pool.state.lanes.heap_bytes(lane.id()) > heap_bytes)
}

/// A block for a capture, and its lane.
///
/// A graph keeps the addresses that it was captured with, so a capture allocates from a scratch
/// lane, whose memory nobody else gets until the graph is gone.
fn from_scratch<D: Driver>(
    pool: &mut Locked<D>,
    recipient: Recipient,
    lane: Lane<D>,
    captured: Captured,
    request: Request,
) -> Result<(LaneId, OwnedBlock), Failure> {
    lane.enter_slow_path();
    if let Some(block) = capture::reuse_early_block(pool, lane.id(), captured, &request) {
        return Ok((lane.id(), block));
    }
    let (role, State { lanes, memory, .. }) = (Role::Scratch(captured.owner), &mut *pool.state);
    let scratch = find_or_occupy(pool.shared, lanes, role, lane.stream(), lane.stream_id())?;
    let is_group = matches!(captured.owner, ScratchOwner::Group { .. });
    let is_contiguous = is_group && memory.supply() == Supply::Pages;
    let for_scratch = Request {
        scratch: Some(captured.owner),
        is_contiguous,
        steals_first: !is_contiguous,
        ..request
    };
    match allocate(pool, recipient, scratch, for_scratch) {
        // The lane's reservation is out of the scratch lane's reach.
        Err(Failure::Refused(_)) if pool.state.lanes.reservation_bytes(lane.id()) > 0 => {
            Ok((lane.id(), allocate(pool, recipient, lane.id(), request)?))
        }
        block => Ok((scratch, block?)),
    }
}

/// Allocates from a lane's heap, after a search for the memory if need be.
fn allocate<D: Driver>(
    pool: &mut Locked<D>,
    recipient: Recipient,
    lane: LaneId,
    request: Request,
) -> Result<OwnedBlock, Failure> {
    let (shared, core, Request { bytes, align, .. }) =
        (pool.shared, pool.shared.core(lane), request);
    // No heap is asked for more than a budget can be, which guard zones could make it.
    if bytes > shared.config.budget_bytes {
        return Err(Failure::refused(bytes, Cause::Oversized));
    }
    let take = |hole| {
        let mut heaps = core.heaps();
        heaps.stock(bytes, Heap::RANGE_SPARES, true);
        heaps.allocate(bytes, align, hole)
    };
    let mut block = take(None);
    if let Err(Shortage::Bytes) = block {
        let class = shared.config.sizes.class_of(bytes);
        let range = match search(
            pool,
            Recipient { lane: Some(lane), class: Some(class), ..recipient },
            request,
        )? {
            Found::Range(range) => range,
            Found::Block(block) => return Ok(block),
        };
        let State { lanes, memory, map, .. } = &mut *pool.state;
        block = take(grant(core, lanes, memory, &range, class)?.or(map.own_block(&range)));
        debug_assert!(!matches!(block, Err(Shortage::Bytes)));
    }
    Ok(block.map_err(|_| shared.blocks.exhausted())?)
}

/// Sees to it that a lane's heap has a free block for a request.
pub(super) fn add_hole<D: Driver>(
    pool: &mut Locked<D>,
    recipient: Recipient,
    lane: LaneId,
    request: Request,
) -> Result<(), Failure> {
    let (core, block) = (pool.shared.core(lane), allocate(pool, recipient, lane, request)?);
    edit(core, &mut pool.state.lanes, |heaps| heaps.merge(core.records(), block));
    Ok(())
}
