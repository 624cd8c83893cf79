//! An allocation that the warm path could not serve.

use super::context::{Miss, Outcome, Search};
use super::remedies::Remedies;
use super::search::search;
use super::step::{Found, step};
use super::{dedicated, growable};
use crate::arena::{Heap, Shortage};
use crate::backing::{Checking, Layout, Supply, ViewKind};
use crate::block::{ALIGN, BlockId, OwnedBlock};
use crate::capture::{self, Captured};
use crate::driver::Driver;
use crate::error::{Cause, Error, Failure, Table};
use crate::gather::Recipient;
use crate::graph::{GraphGroup, ScratchOwner};
use crate::lane::LaneId;
use crate::policy::{Goal, Request};
use crate::pool::{HeldBlock, Holdings, Lane, Open, Role};

/// Where a block's memory comes from.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Placement {
    Heap,
    Exportable,
    Growable { max_bytes: u64, kind: ViewKind },
}

/// The buffer that the caller has asked for.
pub(crate) struct Wanted {
    pub(crate) bytes: u64,
    /// At least [`ALIGN`].
    pub(crate) align: u64,
    pub(crate) placement: Placement,
    pub(crate) label: u64,
    pub(crate) group: Option<GraphGroup>,
    /// See [`Request::begins_turn`].
    pub(crate) begins_turn: bool,
}

/// Finds a block for a lane's buffer.
pub(crate) fn serve<'a, D: Driver>(
    miss: &mut Miss<'a, D>,
    open: &'a Open<D>,
    wanted: &Wanted,
) -> Result<HeldBlock<D>, Failure> {
    let (lane, shared) = (open.lane(), miss.holdings.shared);
    miss.count(lane);
    open.while_served(|| {
        let served = find_block(miss, lane, wanted).map(|(owner, block, address)| {
            HeldBlock::new(shared.core(owner), block, address, wanted.bytes, wanted.label)
        });
        miss.finish(lane);
        served
    })
}

/// Returns the lane that the block belongs to, the block, and the address of its buffer.
fn find_block<'a, D: Driver>(
    miss: &mut Miss<'a, D>,
    lane: Lane<'a, D>,
    wanted: &Wanted,
) -> Result<(LaneId, OwnedBlock, u64), Failure> {
    let (shared, &Wanted { bytes, align, placement, .. }) = (miss.holdings.shared, wanted);
    let recipient = Recipient::of(miss.holdings.scope, lane)?;
    miss.reclaimer.reclaim(&mut miss.holdings)?;
    let captured = match recipient.queue {
        None => capture::join(&mut miss.holdings, miss.reclaimer.graphs, lane, wanted.group)?,
        Some(_) => None,
    };
    miss.reclaimer.collect_one(&mut miss.holdings, lane.id())?;
    if placement == Placement::Heap && shared.config.checking != Checking::PassThrough {
        return from_heap(miss, recipient, lane, captured, wanted);
    }
    miss.reclaimer.guards.take_overrun()?;
    check_placement(&miss.holdings, placement)?;
    let (block, address) = match placement {
        Placement::Growable { max_bytes, kind } => {
            growable::allocate(miss, recipient, lane.id(), bytes, (max_bytes, kind))?
        }
        _ => dedicated::allocate(
            miss,
            recipient,
            lane.id(),
            (bytes, align),
            placement == Placement::Exportable,
        )?,
    };
    Ok((lane.id(), block, address))
}

/// Refuses a growable or a dedicated block that this pool cannot have.
fn check_placement(holdings: &Holdings<impl Driver>, placement: Placement) -> Result<(), Error> {
    let supply = holdings.memory.supply();
    Err(Error::Invalid(match placement {
        Placement::Growable { kind: ViewKind::Sparse, .. }
            if holdings.memory.pages().is_paged() =>
        {
            return Ok(());
        }
        Placement::Growable { kind: ViewKind::Sparse, .. } => {
            "a resizable slab needs `Backing::Virtual`"
        }
        _ if holdings.memory.budget().is_frozen() || supply == Supply::Nothing => {
            "a fixed or frozen pool never asks the driver for memory, as exportable and growable buffers must"
        }
        Placement::Growable { .. } if supply != Supply::Pages => {
            "a growable buffer needs `Backing::Virtual`"
        }
        Placement::Exportable if holdings.shared.config.is_host_visible => {
            "only device memory can be exported"
        }
        _ => return Ok(()),
    }))
}

/// A block from the lane's own heap, or during a capture from the graph's scratch lane.
fn from_heap<'a, D: Driver>(
    miss: &mut Miss<'a, D>,
    recipient: Recipient<'a>,
    lane: Lane<D>,
    captured: Option<Captured>,
    wanted: &Wanted,
) -> Result<(LaneId, OwnedBlock, u64), Failure> {
    let (shared, config) = (miss.holdings.shared, &miss.holdings.shared.config);
    let scratch = captured.filter(|captured| !captured.is_lasting);
    let find = |it: Captured| miss.holdings.lanes.find(Role::Scratch(it.owner), lane.stream_id());
    if let Some(scratch) = scratch.and_then(find) {
        miss.reclaimer.collect_one(&mut miss.holdings, scratch)?;
    }
    miss.reclaimer.guards.take_overrun()?;

    let layout = Layout::new(config.checking, wanted.bytes, wanted.align);
    let request = Request::hole(layout.block_bytes(), wanted.align, config.tuning);
    let (owner, block) = match scratch {
        Some(captured) => from_scratch(miss, recipient, lane, captured, request)?,
        None => (lane.id(), from_own_heap(miss, recipient, lane, request, wanted.begins_turn)?),
    };
    let Miss { holdings, reclaimer, .. } = miss;
    let queue = (holdings.scope, holdings.memory.own_stream());
    match reclaimer.guards.write(queue, &shared.blocks, &block, &layout) {
        Ok(address) => {
            if let Some(captured) = captured {
                capture::note_allocation(holdings, reclaimer.graphs, owner, block.id(), captured);
            }
            Ok((owner, block, address))
        }
        Err(error) => {
            holdings.merge(owner, block);
            Err(error.into())
        }
    }
}

/// A block from the lane's own heap, outside a capture.
fn from_own_heap<'a, D: Driver>(
    miss: &mut Miss<'a, D>,
    recipient: Recipient<'a>,
    lane: Lane<D>,
    request: Request,
    begins_turn: bool,
) -> Result<OwnedBlock, Failure> {
    let (lanes, config, id) = (&*miss.holdings.lanes, &miss.holdings.shared.config, lane.id());
    let load = lanes.activity(id).load.with(request.bytes, lane.heaps().returned(), config.tuning);
    let request = Request {
        // Keepers hold their memory in order to stop missing. Each use of a view is a miss, so they grow instead.
        spares_growth: config.has_ceiling && !lanes.is_among_keepers(id),
        // A freed block's large pages leave the lane, which a reservation's memory may not.
        wants_large_pages: load.wants_large_pages(request.bytes, config.tuning)
            && request.align == ALIGN
            && lanes.reservation_bytes(id) == 0,
        ..request
    };
    let request = if begins_turn { request.beginning_a_turn() } else { request };
    let block = allocate(miss, (recipient, request), id, Remedies::ALL)?;
    miss.holdings.lanes.activity_mut(id).load = load;

    let (record, pages) = (lane.records().get(block.id()), miss.holdings.memory.pages());
    // A view's addresses overlap no page.
    if request.wants_large_pages && pages.has_large(pages.overlapping(&record.range())) {
        record.set_on_large_pages(true);
    }
    Ok(block)
}

/// A block for a capture, and its lane.
///
/// A graph keeps the addresses that it was captured with, so a capture allocates from a scratch
/// lane, whose memory nobody else gets until the graph is gone.
fn from_scratch<'a, D: Driver>(
    miss: &mut Miss<'a, D>,
    recipient: Recipient<'a>,
    lane: Lane<D>,
    captured: Captured,
    request: Request,
) -> Result<(LaneId, OwnedBlock), Failure> {
    lane.enter_slow_path();
    let Miss { holdings, reclaimer, .. } = miss;
    let early =
        capture::reuse_early_block(holdings, reclaimer.graphs, lane.id(), captured, &request);
    if let Some(block) = early {
        return Ok((lane.id(), block));
    }
    let scratch =
        holdings.find_or_occupy(Role::Scratch(captured.owner), lane.stream(), lane.stream_id())?;
    let is_group = matches!(captured.owner, ScratchOwner::Group { .. });
    let is_contiguous = is_group && holdings.memory.supply() == Supply::Pages;
    let for_scratch = Request {
        scratch: Some(captured.owner),
        is_contiguous,
        steals_first: !is_contiguous,
        ..request
    };
    // The lane's reservation is out of the scratch lane's reach, so the lane itself is asked next.
    let has_reservation = holdings.lanes.reservation_bytes(lane.id()) > 0;
    let remedies = if has_reservation { Remedies::NO_WAIT } else { Remedies::ALL };
    match allocate(miss, (recipient, for_scratch), scratch, remedies) {
        Err(Failure::Refused(_)) if has_reservation => {
            Ok((lane.id(), allocate(miss, (recipient, request), lane.id(), Remedies::ALL)?))
        }
        block => Ok((scratch, block?)),
    }
}

/// Allocates from a lane's heap, after a search for the memory if need be.
pub(super) fn allocate<'a, D: Driver>(
    miss: &mut Miss<'a, D>,
    (recipient, request): (Recipient<'a>, Request),
    lane: LaneId,
    remedies: Remedies,
) -> Result<OwnedBlock, Failure> {
    let (shared, Request { bytes, align, .. }) = (miss.holdings.shared, request);
    // Guard zones can take a request past the largest size that a heap can search for, but no budget is that large.
    if bytes > shared.budget_bytes() {
        return Err(Failure::refused(bytes, Cause::Oversized));
    }
    let class = shared.config.tuning.class_of(bytes);
    let place = |hole: Option<BlockId>| {
        let mut heaps = shared.core(lane).heaps();
        heaps.stock(bytes, Heap::RANGE_SPARES, true);
        match heaps.allocate(bytes, align, hole) {
            Ok(block) => Ok(Outcome::Done(block)),
            Err(Shortage::Bytes) => Ok(Outcome::Failed),
            Err(Shortage::Nodes) => Err(Failure::Full(Table::Blocks)),
        }
    };
    let attempt = |miss: &mut Miss<'a, D>, search: &mut Search<'a, D>| {
        // An earlier step may have added to the heap, by a take-over or by reclaiming.
        if !search.request.begins_turn
            && let done @ Outcome::Done(_) = place(None)?
        {
            return Ok(done);
        }
        step(miss, search)?.and_then(|found| match found {
            Found::View(block) => Ok(Outcome::Done(block)),
            Found::Range(range) => {
                place(miss.holdings.grant((lane, class), &range)?.or(miss.map.own_block(&range)))
            }
        })
    };
    let recipient = Recipient { lane: Some(lane), class: Some(class), ..recipient };
    search(miss, (recipient, request), remedies, attempt)
}

/// Adds a hole to a lane's heap, from unowned memory or by growth, and says whether it has. No buffer needs
/// the hole, so a pool in which other lanes could not steal it again adds none.
pub(crate) fn lengthen<'a, D: Driver>(
    miss: &mut Miss<'a, D>,
    open: &'a Open<D>,
    hole: Request,
) -> Result<bool, Failure> {
    let (lane, config) = (open.lane(), &miss.holdings.shared.config);
    let (recipient, Goal::Hole(class)) = (Recipient::of(miss.holdings.scope, lane)?, hole.goal)
    else {
        return Ok(false);
    };
    let has_hole = lane.heaps().heap(class).roughly_largest_bytes() >= hole.bytes;
    if has_hole
        || !(config.reuses_in_stream_order() && config.may_steal && recipient.queue.is_some())
    {
        return Ok(false);
    }
    miss.count(lane);
    let recipient = Recipient { class: Some(class), ..recipient };
    let found = open.while_served(|| {
        let found = search(miss, (recipient, hole), Remedies::NONE, |miss, search| {
            step(miss, search)?.and_then(|found| match found {
                Found::Range(range) => {
                    miss.holdings.grant((lane.id(), class), &range).map(Outcome::Done)
                }
                Found::View(_) => unreachable!("an optional request gets no view"),
            })
        });
        miss.finish(lane);
        found
    });
    match found {
        Err(Failure::Paging) => Err(Failure::Paging),
        // A request that needs the memory will meet any real failure again.
        found => Ok(matches!(found, Ok(Some(_)))),
    }
}
