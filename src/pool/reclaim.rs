//! Taking back freed blocks, from the quarantines into the heaps.

use super::graph_blocks::{forget_graphs, settle_with_graphs};
use super::lanes::{edit, fence_behind, strip, vacate_if_empty};
use super::origin::recover_lost;
use super::{Lane, Locked, Role, State, dedicated};
use crate::backing::{Checking, Rest};
use crate::block::{BlockStack, Flags, OwnedBlock};
use crate::driver::{Driver, Scope};
use crate::error::Error;
use crate::graph::ScratchOwner;
use crate::lane::{Batch, LaneId};
use crate::stream::{Awaited, StreamSet};
use crate::sync::lock;

/// How many retired views a miss looks at. It retires at most one, so they do not pile up.
const VIEWS_PER_MISS: usize = 2;

/// What a lane does for itself, with no pool's lock: it fences its newest freed blocks, and frees
/// those whose work has finished. It does bounded work and waits for nobody. What it must skip, or
/// fails at, is left for a later call or a miss.
pub(crate) fn reclaim_own<D: Driver>(lane: Lane<D>) -> Batch {
    let (shared, mut batch) = (lane.core().pool(), Batch::default());
    let try_heaps = || lane.try_heaps().filter(|heaps| !lane.is_being_served(heaps));
    let Some(mut heaps) = try_heaps().filter(|_| shared.check_not_forked().is_ok()) else {
        return batch;
    };
    let awaited = lane.fence(&mut heaps, &shared.streams, &mut batch);
    drop(heaps);
    if !shared.streams.unfinished(awaited.streams, awaited.tick).is_empty() {
        _ = Scope::enter(&shared.driver).and_then(|scope| shared.streams.try_poll(&scope, awaited));
    }
    if let Some(mut heaps) = try_heaps() {
        // A block may go from a list that a search has yet to read to one that it has read.
        heaps.quarantine_mut().count_own_round();
        lane.free_finished(&mut heaps, &shared.streams);
        lane.resume(heaps);
    }
    batch
}

/// Takes back the freed blocks of the lanes that `lane_at` names, for the positions below `count`.
/// Each stream that they wait for is polled once.
fn collect<D: Driver>(
    pool: &mut Locked<D>,
    count: usize,
    lane_at: impl Fn(&State<D>, usize) -> Option<LaneId>,
) -> Result<(), Error> {
    let (streams, mut awaited, mut polled) =
        (&pool.shared.streams, Awaited::NOTHING, StreamSet::EMPTY);
    let mut any_waiting = false;
    for position in 0..count {
        if let Some(waiting) = lane_at(pool.state, position).and_then(|lane| fence(pool, lane)) {
            (awaited, any_waiting) = (awaited.and(waiting), true);
        }
    }
    // A block that has passed one stream goes on to wait for the next, which may need a poll too.
    while std::mem::take(&mut any_waiting) {
        streams.poll(pool.scope, awaited)?;
        (polled, awaited) = (polled | awaited.streams, Awaited::NOTHING);
        for position in 0..count {
            let Some(lane) = lane_at(pool.state, position) else { continue };
            let Awaited { streams, tick } = free_finished(pool, lane)?;
            awaited = awaited.and(Awaited { streams: streams.without(polled), tick });
        }
        any_waiting = !awaited.streams.is_empty();
    }
    Ok(())
}

pub(super) fn collect_one<D: Driver>(pool: &mut Locked<D>, lane: LaneId) -> Result<(), Error> {
    collect(pool, 1, |_, _| Some(lane))
}

/// As `collect`, for the open and closed lanes that are `wanted` and have any memory.
pub(super) fn collect_ordinary<D: Driver>(
    pool: &mut Locked<D>,
    is_wanted: impl Fn(&State<D>, LaneId) -> bool,
) -> Result<(), Error> {
    collect(pool, pool.state.lanes.ordinary().len(), |state, position| {
        Some(state.lanes.ordinary()[position])
            .filter(|&it| !state.lanes.has_no_memory(it) && is_wanted(state, it))
    })
}

/// Takes back the remote frees of the open and closed lanes, and of an owner's scratch lanes.
pub(super) fn drain<D: Driver>(pool: &Locked<D>, owner: Option<ScratchOwner>) {
    let lanes = &pool.state.lanes;
    let scratch = owner.iter().flat_map(|&owner| lanes.scratch(Some(owner))).map(|it| it.2);
    lanes
        .ordinary()
        .iter()
        .copied()
        .chain(scratch)
        .for_each(|lane| drop(pool.shared.core(lane).drain_all()));
}

/// Drains a lane's remote frees, hands the blocks of graphs to those graphs, and gives the others
/// their tick. Returns what to poll, unless its quarantine is empty.
fn fence<D: Driver>(pool: &mut Locked<D>, lane: LaneId) -> Option<Awaited> {
    let (shared, core, mut awaited) = (pool.shared, pool.shared.core(lane), Awaited::NOTHING);
    let mut heaps = core.drain_all();
    let mut blocks = heaps.quarantine_mut().take_for_graphs();
    if !blocks.is_empty() {
        drop(heaps);
        while let Some(block) = blocks.pop(core.records()) {
            shared.blocks.uses(block.id()).set_lane_number(lane.0);
            settle_with_graphs(shared, pool.state, block);
        }
        heaps = core.heaps();
    }
    // The lane may go on freeing meanwhile, and only what is here now is of interest.
    for slice in 0..heaps.quarantine().unfenced_slices().max(1) {
        if slice > 0 {
            heaps = core.claim_again(heaps);
        }
        awaited = awaited.and(core.fence(&mut heaps, &shared.streams, &mut Batch::default()));
    }
    let is_waiting =
        heaps.quarantine().is_waiting() || !heaps.quarantine_mut().for_pool().is_empty();
    let views = std::mem::take(heaps.freed_views());
    core.publish(&heaps);
    pool.state.lanes.set_heaps(lane, heaps.owned_bytes(), heaps.used_bytes());
    drop(heaps);
    end_views(pool, lane, views);
    is_waiting.then_some(awaited)
}

/// Frees the blocks of a lane whose work is known to have finished. Returns what the rest wait for.
fn free_finished<D: Driver>(pool: &mut Locked<D>, lane: LaneId) -> Result<Awaited, Error> {
    let (shared, core) = (pool.shared, pool.shared.core(lane));
    let (mut blocks, mut views, awaited) = loop {
        let last = edit(core, &mut pool.state.lanes, |heaps| {
            (!core.free_finished(heaps, &shared.streams)).then(|| {
                let blocks = std::mem::take(heaps.quarantine_mut().for_pool());
                (blocks, std::mem::take(heaps.freed_views()), heaps.quarantine().awaited())
            })
        });
        if let Some(last) = last {
            break last;
        }
    };
    let mut result = Ok(awaited);
    while let Some(block) = blocks.pop(core.records()) {
        result = result.and_then(|it| check(pool, &block).map(|()| it));
        let State { lanes, memory, .. } = &mut *pool.state;
        if result.is_err() {
            core.heaps().quarantine_mut().for_pool().push(core.records(), block);
            continue;
        }
        core.count_released(&block);
        if shared.blocks.uses(block.id()).has(Flags::DEDICATED) {
            dedicated::release(shared, lanes, memory, lane, block);
        } else {
            edit(core, lanes, |heaps| {
                heaps.merge(core.records(), block);
                views.append(core.records(), std::mem::take(heaps.freed_views()));
            });
        }
    }
    end_views(pool, lane, views);
    // A dedicated block's memory is of use to a miss only once the driver has it back.
    result
        .and_then(|it| pool.state.memory.release_due((pool.scope, &shared.streams), 0).map(|()| it))
}

/// Does to a block whose work has finished what it needs the driver for.
fn check<D: Driver>(pool: &mut Locked<D>, block: &OwnedBlock) -> Result<(), Error> {
    let (shared, State { guards, memory, sleep, .. }) = (pool.shared, &mut *pool.state);
    let (record, uses) = (shared.blocks.record(block.id()), shared.blocks.uses(block.id()));
    if sleep.is_surveyed {
        return Ok(());
    }
    if shared.config.checking == Checking::Guards && !uses.has(Flags::DEDICATED | Flags::GROWABLE) {
        let name_of = |label| lock(&shared.config.labels).short_name(label);
        guards.check((pool.scope, memory.own_stream()), &shared.blocks, block, name_of)?;
    } else if uses.has(Flags::VIEW) {
        memory.discard(pool.scope, record.range());
    }
    Ok(())
}

/// Takes back the views of a lane's freed blocks, whose parts are in its heap again.
fn end_views<D: Driver>(pool: &mut Locked<D>, lane: LaneId, mut blocks: BlockStack) {
    let (shared, State { lanes, memory, .. }) = (pool.shared, &mut *pool.state);
    while let Some(block) = blocks.pop(shared.core(lane).records()) {
        let fence = fence_behind(shared, lanes.stream(lane));
        let rest = match lanes.role(lane) {
            Some(Role::Scratch(owner)) => Rest::Held(owner, fence),
            _ => Rest::Idle(fence),
        };
        super::views::end(shared, lanes, memory, lane, block, rest);
    }
}

/// Moves on whatever is no longer held by graphs that are gone, or by lanes that are closed.
pub(super) fn reclaim<D: Driver>(pool: &mut Locked<D>) -> Result<(), Error> {
    let (shared, context) = (pool.shared, pool.fence_context());
    pool.state.guards.finish((pool.scope, pool.state.memory.own_stream()))?;
    recover_lost(pool);
    forget_graphs(pool)?;
    collect_ordinary(pool, |state, lane| state.lanes.role(lane) == Some(Role::Closed))?;
    pool.state.memory.release_due(context, VIEWS_PER_MISS)?;
    let mut any_vacated = false;
    for position in pool.state.lanes.positions() {
        let lane = pool.state.lanes.ordinary()[position];
        if pool.state.lanes.role(lane) == Some(Role::Closed) {
            strip(shared, &mut pool.state.lanes, &mut pool.state.memory, lane);
            any_vacated |= vacate_if_empty(pool, lane)?;
        }
    }
    if any_vacated { shared.streams.retire_unused(pool.scope) } else { Ok(()) }
}

/// As `reclaim`, with every lane's frees taken into account.
pub(super) fn reclaim_all<D: Driver>(pool: &mut Locked<D>) -> Result<(), Error> {
    reclaim(pool)?;
    collect_ordinary(pool, |state, lane| state.lanes.role(lane) == Some(Role::Open))?;
    let count = pool.state.lanes.scratch(None).len();
    collect(pool, count, |state, position| Some(state.lanes.scratch(None)[position].2))?;
    pool.state.memory.release_due((pool.scope, &pool.shared.streams), usize::MAX)
}

/// As `reclaim_all`, and it is an error if checking mode has found an overrun.
pub(crate) fn reclaim_and_report<D: Driver>(pool: &mut Locked<D>) -> Result<(), Error> {
    reclaim_all(pool)?;
    pool.shared.streams.retire_unused(pool.scope)?;
    pool.state.guards.take_overrun()
}
