//! Taking back freed blocks: from the lanes into the quarantine, and from there into the heaps.

use super::capture::{forget_graphs, scratch_owner};
use super::lane_table::LaneTable;
use super::lanes::{edit, strip, vacate_if_empty};
use super::{Locked, Role, Shared, State, dedicated};
use crate::backing::Checking;
use crate::block::{BlockStack, Flags, OwnedBlock};
use crate::driver::Driver;
use crate::error::Error;
use crate::lane::{LaneId, Quarantine, Quarantined};
use crate::policy::Batch;
use crate::stream::{Fence, StreamSet, Tick};
use crate::sync::lock;

/// Moves on whatever is no longer held by graphs that are gone, by work that has finished, or by
/// lanes that are closed.
pub(super) fn reclaim<D: Driver>(pool: &mut Locked<D>) -> Result<(), Error> {
    pool.state.guards.finish((pool.scope, pool.state.memory.own_stream()))?;
    forget_graphs(pool)?;
    let shared = pool.shared;
    for lane in pool.state.lanes.ids() {
        let State { lanes, graphs, .. } = &mut *pool.state;
        if matches!(lanes.role(lane), Some(Role::Scratch(owner)) if !graphs.is_live(owner)) {
            shared.counters.keep_peaks(shared.lane_counters());
            lanes.close(lane);
            shared.core(lane).counters().set_scratch(false);
        }
        if lanes.role(lane) == Some(Role::Closed) {
            collect(shared, pool.state, lane, false);
        }
    }
    settle(pool)?;
    let mut any_vacated = false;
    for lane in pool.state.lanes.ids() {
        if pool.state.lanes.role(lane) == Some(Role::Closed) {
            strip(shared, &mut pool.state.lanes, &mut pool.state.memory, lane);
            any_vacated |= vacate_if_empty(pool, lane)?;
        }
    }
    if any_vacated { shared.streams.retire_unused(pool.scope) } else { Ok(()) }
}

/// As `reclaim`, with every open lane's frees taken into account.
pub(super) fn reclaim_all<D: Driver>(pool: &mut Locked<D>) -> Result<(), Error> {
    collect_all(pool.shared, pool.state, true);
    reclaim(pool)
}

/// As `reclaim_all`, and it is an error if checking mode has found an overrun.
pub(crate) fn reclaim_and_report<D: Driver>(pool: &mut Locked<D>) -> Result<(), Error> {
    reclaim_all(pool)?;
    pool.shared.streams.retire_unused(pool.scope)?;
    pool.state.guards.take_overrun()
}

pub(super) fn collect_all<D: Driver>(shared: &Shared<D>, state: &mut State<D>, waits: bool) {
    for lane in state.lanes.ids() {
        if state.lanes.role(lane).is_some() {
            collect(shared, state, lane, waits);
        }
    }
}

/// Drains a lane's remote frees, and moves its freed, tracked blocks to the quarantine.
/// Unless it `waits`, it skips a lane whose heaps are claimed.
pub(super) fn collect<D: Driver>(
    shared: &Shared<D>,
    state: &mut State<D>,
    lane: LaneId,
    waits: bool,
) -> Batch {
    let (core, State { lanes, quarantine, .. }) = (shared.core(lane), state);
    let Some(mut heaps) = (if waits { Some(core.heaps()) } else { core.try_heaps() }) else {
        return Batch::default();
    };
    core.drain(&mut heaps, usize::MAX);
    core.publish(&heaps);
    lanes.set_heaps(lane, heaps.owned_bytes(), heaps.used_bytes());
    let (mut freed, mut tick, mut batch) = (heaps.take_tracked(), None, Batch::default());
    drop(heaps);
    while let Some(block) = freed.pop(core.records()) {
        batch.blocks += 1;
        batch.bytes += core.records().get(block.id()).bytes();
        let tick = *tick.get_or_insert_with(|| shared.streams.now());
        quarantine.push(&shared.blocks, block, lane, lanes.stream(lane), tick);
    }
    batch
}

/// The streams that must reach a block's tick before its own lane may reuse it.
#[inline(always)]
fn awaited<D: Driver>(shared: &Shared<D>, entry: Quarantined) -> StreamSet {
    let uses = shared.blocks.uses(entry.block);
    let stays_on_stream = shared.config.reuses_in_stream_order() && !uses.has(Flags::DEDICATED);
    // Past 64 streams, the lane's own bit may stand for another stream too.
    let is_bit_shared = uses.has(Flags::OTHER_STREAM) && shared.streams.share_bits();
    if stays_on_stream && !is_bit_shared {
        uses.streams().without(entry.home)
    } else {
        uses.streams()
    }
}

/// The fences behind all work on a block in quarantine, its own lane's included.
pub(super) fn fences_of<D: Driver>(
    shared: &Shared<D>,
    entry: Quarantined,
) -> impl Iterator<Item = Fence> + use<D> {
    let streams = shared.streams.members(shared.blocks.uses(entry.block).streams() | entry.home);
    streams.map(move |stream| Fence { stream, tick: entry.tick })
}

/// Frees every block in quarantine whose uses are over. One event answers for each stream.
pub(super) fn settle<D: Driver>(pool: &mut Locked<D>) -> Result<(), Error> {
    let (shared, State { quarantine, graphs, .. }) = (pool.shared, &mut *pool.state);
    quarantine.review(graphs.gone());
    let (mut streams, mut tick) = (StreamSet::EMPTY, Tick::START);
    for entry in quarantine.positions().map(|position| quarantine.at(position)) {
        let uses = shared.blocks.uses(entry.block);
        if uses.has_graphs() && !graphs.holds(uses) {
            let (counters, bytes) =
                (shared.core(entry.lane).counters(), shared.blocks.record(entry.block).bytes());
            counters.count_released(true, bytes);
            counters.count_quarantined(false, bytes);
            uses.clear_graphs();
        }
        if !uses.has_graphs() {
            (streams, tick) = (streams | awaited(shared, entry), tick.max(entry.tick));
        }
    }
    shared.streams.poll(pool.scope, streams, tick)?;
    let mut freed = Freed::default();
    let result = free_finished(pool, &mut freed);
    freed.merge(shared, &mut pool.state.lanes);
    // A dedicated block's memory is of use to a miss only once the driver has it back.
    result.and_then(|()| pool.state.memory.release_due(pool.scope, &shared.streams))
}

/// Blocks of one lane that have left the quarantine, and go into its heaps under one claim.
#[derive(Default)]
struct Freed(Option<LaneId>, BlockStack);

impl Freed {
    fn merge<D: Driver>(&mut self, shared: &Shared<D>, lanes: &mut LaneTable) {
        let Some(core) = self.0.take().map(|lane| shared.core(lane)) else { return };
        edit(core, lanes, |heaps| {
            while let Some(block) = self.1.pop(core.records()) {
                heaps.merge(core.records(), block);
            }
        });
    }
}

fn free_finished<D: Driver>(pool: &mut Locked<D>, freed: &mut Freed) -> Result<(), Error> {
    let (shared, State { quarantine, graphs, lanes, memory, guards, .. }) =
        (pool.shared, &mut *pool.state);
    let mut position = quarantine.positions().start;
    while position < quarantine.positions().end {
        let (entry, streams) = (quarantine.at(position), &shared.streams);
        let uses = shared.blocks.uses(entry.block);
        let is_finished = if uses.has_graphs() {
            // A scratch lane reuses at once what only its own graph has used, in its stream's order.
            let owner =
                scratch_owner(shared, graphs, entry.block).map(|(_, owner)| Role::Scratch(owner));
            if owner.is_none() {
                quarantine.set_aside(&shared.blocks, position);
            }
            owner == lanes.role(entry.lane)
        } else {
            streams
                .members(awaited(shared, entry))
                .all(|stream| streams.has_passed(Fence { stream, tick: entry.tick }))
        };
        if !is_finished {
            position += 1;
        } else if uses.has(Flags::DEDICATED) {
            dedicated::release(
                shared,
                lanes,
                memory,
                entry.lane,
                leave_quarantine(shared, quarantine, position),
            );
        } else {
            if shared.config.checking == Checking::Guards {
                let name_of = |label| lock(&shared.config.labels).short_name(label);
                guards.check(
                    (pool.scope, memory.own_stream()),
                    &shared.blocks,
                    quarantine.block_at(position),
                    name_of,
                )?;
            }
            if freed.0 != Some(entry.lane) {
                freed.merge(shared, lanes);
                freed.0 = Some(entry.lane);
            }
            freed.1.push(
                shared.core(entry.lane).records(),
                leave_quarantine(shared, quarantine, position),
            );
        }
    }
    Ok(())
}

/// Takes a block out of quarantine, and forgets its uses. The last entry takes its place.
#[inline(always)]
pub(super) fn leave_quarantine<D: Driver>(
    shared: &Shared<D>,
    quarantine: &mut Quarantine,
    position: usize,
) -> OwnedBlock {
    let (entry, block) = quarantine.remove(&shared.blocks, position);
    let (record, uses) = (shared.blocks.record(entry.block), shared.blocks.uses(entry.block));
    shared.core(entry.lane).counters().count_released(uses.has_graphs(), record.bytes());
    if uses.has(Flags::OWNED_USE) {
        shared.launches().forget_block(entry.block);
    }
    uses.clear();
    record.set_tracked(false);
    block
}
