//! A lane's life: opened, closed, emptied and reused.

use std::sync::Arc;

use super::lane_table::LaneTable;
use super::reclaim::reclaim;
use super::{Core, Locked, Open, Role, Shared};
use crate::backing::Memory;
use crate::block::SLICE;
use crate::driver::{Driver, Place, RawStream, StreamRef};
use crate::error::Error;
use crate::lane::{Class, Heaps, LaneId};
use crate::stream::{Fence, StreamId};
use crate::sync::Counted;

/// Clearing a vacated lane's peaks means reading all lanes' counters, so a pool with more lanes than
/// this leaves them. Its own peaks, which add up its lanes', are upper bounds in any case.
const MOST_LANES_FOR_EXACT_PEAKS: usize = 64;

/// Changes a lane's heaps, and keeps the table's entry in step.
pub(super) fn edit<D: Driver, R>(
    core: &Core<D>,
    lanes: &mut LaneTable,
    change: impl FnOnce(&mut Heaps) -> R,
) -> R {
    core.edit(|heaps| {
        let result = change(heaps);
        lanes.set_heaps(core.id(), heaps.owned_bytes(), heaps.used_bytes());
        result
    })
}

/// The fence behind all that the lanes of a stream have freed so far.
pub(super) fn fence_behind<D: Driver>(shared: &Shared<D>, stream: StreamId) -> Fence {
    if shared.config.reuses_in_stream_order() {
        shared.streams.fence(stream)
    } else {
        Fence::PASSED
    }
}

/// Reclaims what it can, and lets go of the streams that nothing needs any more.
pub(super) fn tidy_up<D: Driver>(pool: &mut Locked<D>) -> Result<(), Error> {
    reclaim(pool)?;
    pool.shared.streams.retire_unused(pool.scope)
}

pub(crate) fn open_lane<D: Driver>(
    pool: &mut Locked<D>,
    stream: &Arc<D::Stream>,
) -> Result<Open<D>, Error> {
    let (shared, capacity) = (pool.shared, pool.shared.config.capacities.lanes);
    let handle = StreamRef::local(&shared.driver, stream)?.raw();
    if pool.state.lanes.open_lanes().count() >= capacity as usize {
        return Err(Error::Capacity { setting: "lanes", capacity });
    }
    if shared.cores().is_empty() {
        pool.state.reserve_for_lanes(&shared.config)?;
    }
    tidy_up(pool)?;
    let id = shared.streams.open(pool.scope, stream)?;
    let core =
        shared.core(find_or_occupy(shared, &mut pool.state.lanes, Role::Closed, stream, id)?);
    restart_peaks(shared, core);
    // Dropping this takes the pool's lock, so nothing that can fail may follow.
    let open = Open::new(core).expect("only a lane with that role is open");
    pool.state.lanes.open(core.id());
    // The per-thread stream's handle names another queue on each thread.
    core.set_home(
        Some(handle)
            .filter(|&it| it != RawStream::PER_THREAD && shared.config.reuses_in_stream_order()),
    );
    if shared.needs_slow_path() {
        core.enter_slow_path();
    }
    Ok(open)
}

fn restart_peaks<D: Driver>(shared: &Shared<D>, core: &Core<D>) {
    shared.counters.keep_peaks(shared.lane_counters());
    core.edit(|_| core.counters().reset_peaks());
}

/// A lane with this role, which is not `Open`, on this stream.
pub(super) fn find_or_occupy<D: Driver>(
    shared: &Counted<Shared<D>>,
    lanes: &mut LaneTable,
    role: Role,
    stream: &Arc<D::Stream>,
    id: StreamId,
) -> Result<LaneId, Error> {
    if let Some(lane) = lanes.find(role, id) {
        return Ok(lane);
    }
    let config = &shared.config;
    let (small_bytes, recorder) = (config.sizes.small_bytes(), config.recorder.as_ref());
    let add = || Core::add(shared, &shared.driver, &shared.blocks, small_bytes, recorder);
    let lane = lanes.take_vacant().or_else(add);
    let core = shared
        .core(lane.ok_or(Error::Capacity { setting: "lanes", capacity: config.capacities.lanes })?);
    core.bind(Some((stream.clone(), id))).expect("a vacant lane has no buffer");
    core.set_exempt(config.reuses_in_stream_order().then_some(id));
    shared.streams.count_lanes(id, 1);
    lanes.occupy(core.id(), role, id, core.heaps().returned());
    core.counters().set_scratch(matches!(role, Role::Scratch(_)));
    Ok(core.id())
}

/// Makes a heap's free blocks of at least `least_bytes` unowned, the largest first, and at most a
/// slice of them. `most_bytes` says how much of a hole of some size may go, which is its upper part.
/// Returns their fence, if any went.
pub(super) fn disown<D: Driver>(
    shared: &Shared<D>,
    (lanes, memory): (&mut LaneTable, &mut Memory),
    (lane, class): (LaneId, Class),
    least_bytes: u64,
    mut most_bytes: impl FnMut(u64, &Memory) -> u64,
) -> Option<Fence> {
    let (stream, mut fence) = (lanes.stream(lane), None);
    edit(shared.core(lane), lanes, |heaps| {
        let heap = heaps.heap_mut(class);
        for _ in 0..SLICE {
            let largest = heap.largest_first(least_bytes, None).next().map(|(_, hole)| hole);
            let holes = heap.tail().into_iter().chain(largest);
            let Some((block, range)) = holes.max_by_key(|(_, it)| it.end - it.start) else {
                break;
            };
            let range = range.end - most_bytes(range.end - range.start, memory)..range.end;
            if range.end - range.start < least_bytes
                || !memory.unowned().has_room()
                || heap.remove_free(block, range.clone()).is_err()
            {
                break;
            }
            // The fence is made under the claim, so that it is later than the last use of the bytes.
            memory.add_unowned(
                range,
                *fence.get_or_insert_with(|| fence_behind(shared, stream)),
                Some(lane.0),
            );
        }
    });
    fence
}

/// Makes a lane's free blocks unowned. If that list is crowded, the holes between its blocks stay.
pub(super) fn strip<D: Driver>(
    shared: &Shared<D>,
    lanes: &mut LaneTable,
    memory: &mut Memory,
    lane: LaneId,
) {
    let is_empty = lanes.used_bytes(lane) == 0;
    let most_bytes =
        |bytes, memory: &Memory| if is_empty || !memory.unowned().is_crowded() { bytes } else { 0 };
    for class in Class::BOTH {
        while lanes.heap_bytes(lane) > lanes.used_bytes(lane)
            && disown(shared, (lanes, memory), (lane, class), 1, most_bytes).is_some()
        {}
    }
}

/// Makes a closed lane vacant if it has no memory and no buffer. Says whether it did.
pub(super) fn vacate_if_empty<D: Driver>(
    pool: &mut Locked<D>,
    lane: LaneId,
) -> Result<bool, Error> {
    let (shared, lanes, core) = (pool.shared, &mut pool.state.lanes, pool.shared.core(lane));
    let Some(object) = lanes.has_no_memory(lane).then(|| core.bind(None).ok()).flatten() else {
        return Ok(false);
    };
    core.edit(Heaps::return_spares);
    if shared.cores().len() <= MOST_LANES_FOR_EXACT_PEAKS {
        restart_peaks(shared, core);
    }
    let stream = lanes.stream(lane);
    lanes.vacate(lane);
    shared.streams.count_lanes(stream, -1);
    // The pool may hold another object for this stream, so fence it while this one lives.
    let retired = shared.streams.retire(pool.scope, stream, false);
    drop(object);
    retired.map(|_| true)
}

/// Records the last fence of a stream that its owner is about to destroy.
pub(crate) fn forget_stream<D: Driver>(
    pool: &mut Locked<D>,
    stream: &D::Stream,
) -> Result<(), Error> {
    let (shared, (handle, place)) = (pool.shared, pool.shared.driver.locate(stream));
    let found =
        shared.streams.find(handle).filter(|_| place == Place::Here && handle != RawStream::LEGACY);
    let Some(stream) = found else { return Ok(()) };
    if !shared.streams.retire(pool.scope, stream, true)? {
        return Err(Error::Capturing);
    }
    pool.state.lanes.on_stream(stream).for_each(|lane| shared.core(lane).set_home(None));
    Ok(())
}
