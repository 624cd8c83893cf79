//! Making the map of the free memory that a recipient may have. This only looks.
//!
//! It lists the largest holes of a heap and the oldest blocks of a quarantine, as far as the request
//! needs, and holds a lane's claim for one slice of them at a time.

use arrayvec::ArrayVec;

use super::lane_table::LaneTable;
use super::lanes::fence_behind;
use super::reclaim::collect_ordinary;
use super::{Config, Core, Lane, Locked, Role, State};
use crate::block::{ALIGN, BlockId, Flags, Hole, SLICE};
use crate::driver::{Driver, Scope, StreamRef};
use crate::error::Error;
use crate::lane::{Class, Heaps, LaneId};
use crate::policy::{FreeMap, Reach, Request, Source};
use crate::stream::{Fence, FenceContext, Progress, StreamId};

/// Who memory is being found for.
#[derive(Clone, Copy, Default)]
pub(super) struct Recipient<'a> {
    pub(super) lane: Option<LaneId>,
    /// The lane's heap that will get it, if one will.
    pub(super) class: Option<Class>,
    /// Work on this stream need not be waited for.
    pub(super) stream: Option<StreamId>,
    /// Where waits can be queued for it. It has none while its stream is capturing.
    pub(super) queue: Option<StreamRef<'a>>,
}

impl<'a> Recipient<'a> {
    /// The driver, or another pool. Either needs all work to have finished.
    pub(super) const OUTSIDER: Self = Self { lane: None, class: None, stream: None, queue: None };

    /// A lane, whose stream another thread may be capturing.
    pub(super) fn of<D: Driver>(scope: &Scope<D>, lane: Lane<'a, D>) -> Result<Self, Error> {
        let (shared, stream) = (lane.core().pool(), lane.stream_id());
        let queue = shared.streams.queue(&shared.driver, stream, lane.stream())?;
        Ok(Self {
            lane: Some(lane.id()),
            class: None,
            stream: shared.config.reuses_in_stream_order().then_some(stream),
            queue: (!scope.is_capturing(queue)?).then_some(queue),
        })
    }

    /// Whether its stream may be made to wait for another.
    pub(super) fn can_wait(&self, config: &Config) -> bool {
        self.queue.is_some() && self.stream.is_some() && config.may_steal
    }

    /// Whether what it takes from `lane` stays in that lane's heaps, and so in its reservation.
    pub(super) fn is_heap_of(&self, lane: LaneId) -> bool {
        self.lane == Some(lane) && self.class.is_some()
    }

    /// Whether it may have memory of a lane, from any heap but the one that it is for.
    pub(super) fn may_take_from(&self, config: &Config, lanes: &LaneTable, lane: LaneId) -> bool {
        // A capture's scratch lane is still the same stream.
        let is_same = |own| {
            own == lane
                || (lanes.role(own) != Some(Role::Open) && lanes.stream(own) == lanes.stream(lane))
        };
        match lanes.role(lane) {
            None | Some(Role::Scratch(_)) => false,
            Some(Role::Closed) => true,
            Some(Role::Open) => config.may_steal || self.lane.is_none_or(is_same),
        }
    }
}

/// Fills the pool's map.
pub(super) fn fill<D: Driver>(
    pool: &mut Locked<D>,
    recipient: Recipient,
    request: &Request,
) -> Result<(), Error> {
    let reach = request.reach;
    let recipient = if reach == Reach::Idle { &Recipient::OUTSIDER } else { &recipient };
    if matches!(reach, Reach::Finished | Reach::Idle) && request.depth == 1 {
        collect_ordinary(pool, |_, _| true)?;
    }
    pool.state.map.clear();
    add_unowned(pool, recipient, reach)?;
    for position in pool.state.lanes.positions() {
        let lane = pool.state.lanes.ordinary()[position];
        if reach.is_exhaustive() && Some(lane) != recipient.lane {
            add_lane(pool, recipient, request, lane)?;
        }
    }
    recipient.lane.map_or(Ok(()), |lane| add_lane(pool, recipient, request, lane))?;
    pool.state.map.finish(|address| pool.state.memory.pages().joins(address));
    Ok(())
}

/// Whether memory behind this fence is within reach. Its stream has been polled, so the driver is
/// asked again only for an event to wait for.
fn is_usable<D: Driver>(
    (scope, streams): FenceContext<D>,
    recipient: &Recipient,
    reach: Reach,
    fence: Fence,
) -> Result<bool, Error> {
    Ok(Some(fence.stream) == recipient.stream
        || streams.has_passed(fence)
        || (reach == Reach::Busy
            && (streams.has_event_for(fence)
                || streams.progress(scope, fence)? != Progress::Unfenceable)))
}

fn add_unowned<D: Driver>(
    pool: &mut Locked<D>,
    recipient: &Recipient,
    reach: Reach,
) -> Result<(), Error> {
    let (streams, State { memory, map, .. }) = (&pool.shared.streams, &mut *pool.state);
    // The map before one of these has polled, and so has a sweep that took anything.
    if !matches!(reach, Reach::Surplus | Reach::AllSurplus | Reach::Busy) {
        memory.poll(pool.scope, streams, recipient.stream)?;
    }
    for run in memory.unowned().runs() {
        if is_usable((pool.scope, streams), recipient, reach, run.fence)? {
            let is_foreign = run.origin.is_some_and(|origin| Some(origin) != recipient.stream);
            map.add(run.start..run.end, Source::Unowned { is_foreign });
            map.count_free(run.end - run.start);
        } else {
            map.count_unfinished(run.end - run.start);
        }
    }
    Ok(())
}

fn add_lane<D: Driver>(
    pool: &mut Locked<D>,
    recipient: &Recipient,
    request: &Request,
    lane: LaneId,
) -> Result<(), Error> {
    let (shared, reach, core) = (pool.shared, request.reach, pool.shared.core(lane));
    let State { lanes, map, memory, .. } = &mut *pool.state;
    let (is_same_lane, is_heap_of) = (recipient.lane == Some(lane), recipient.is_heap_of(lane));
    let may_take = recipient.may_take_from(&shared.config, lanes, lane);
    if lanes.heap_bytes(lane) == 0 || !(may_take || is_heap_of) {
        return Ok(());
    }
    let heaps = core.heaps();
    let (free_bytes, queued_bytes) =
        (heaps.owned_bytes() - heaps.used_bytes(), heaps.quarantine().queued_bytes());
    let (queues, small_bytes) =
        (heaps.quarantine().awaited().streams, heaps.heap(Class::Small).owned_bytes());
    drop(heaps);
    let spare_bytes = if is_heap_of { u64::MAX } else { lanes.spare_bytes(lane) };
    let free_bytes = free_bytes.min(spare_bytes);
    let queued_bytes = if may_take && reach.is_exhaustive() { queued_bytes } else { 0 };
    if !is_same_lane && free_bytes + queued_bytes > 0 {
        let fence = fence_behind(shared, lanes.stream(lane));
        if Some(fence.stream) != recipient.stream {
            shared.streams.progress(pool.scope, fence)?;
        }
        if !is_usable((pool.scope, &shared.streams), recipient, reach, fence)? {
            map.count_unfinished(free_bytes + queued_bytes);
            return Ok(());
        }
    }
    map.count_free(free_bytes);
    let own = recipient.class.filter(|_| is_same_lane);
    let least_bytes = request.least_bytes(shared.config.sizes, memory.budget());
    let mut listing = Listing { core, map, request, own, least_bytes, spare_bytes };
    for class in Class::BOTH {
        let is_spared =
            class == Class::Small && request.spares_small_heap(small_bytes, shared.config.sizes);
        // While the budget has room, small blocks keep out of the holes between large ones.
        let is_apart = class == Class::Large
            && !reach.is_exhaustive()
            && small_bytes <= shared.config.sizes.slack_bytes();
        if own == Some(class) || (may_take && !is_spared && !is_apart) {
            listing.add_largest(class);
            listing.add_edges(class);
        } else if may_take && is_spared && small_bytes > 0 {
            listing.map.note_partial();
        }
    }
    // Such blocks of a lane with a reservation go only to that lane: together they could eat into it.
    let is_reserved = !is_heap_of && lanes.reservation_bytes(lane) > 0;
    if reach == Reach::Busy && queued_bytes > 0 && !is_reserved {
        let add_queue = |bit| listing.add_queue(pool.scope, recipient, lanes.stream(lane), bit);
        let left_out_bytes = queues.bits().map(add_queue).sum::<Result<u64, _>>()?;
        map.count_free(queued_bytes.saturating_sub(left_out_bytes));
        map.count_unfinished(left_out_bytes);
    } else {
        map.count_unfinished(queued_bytes);
    }
    Ok(())
}

/// Puts one lane's memory on the map.
struct Listing<'a, D: Driver> {
    core: &'a Core<D>,
    map: &'a mut FreeMap,
    request: &'a Request,
    /// The heap that the memory is being found for, if it is one of this lane's.
    own: Option<Class>,
    /// A free block of this size is listed for its own sake, and a smaller one only as a neighbour.
    least_bytes: u64,
    /// What may still be taken from the lane.
    spare_bytes: u64,
}

impl<D: Driver> Listing<'_, D> {
    fn add_hole(&mut self, class: Class, (block, range): Hole) {
        let bytes = (range.end - range.start).min(self.spare_bytes / ALIGN * ALIGN);
        if self.own == Some(class) {
            self.map.add(range, Source::Own(block));
        } else if bytes > 0 {
            self.map.add(
                range.end - bytes..range.end,
                Source::Heap { lane: self.core.id(), class, block },
            );
            self.spare_bytes -= bytes;
        }
    }

    /// Lists a heap's free end, and its largest holes.
    fn add_largest(&mut self, class: Class) {
        let (mut from, mut blocks, mut bytes) = (None, 0, 0);
        loop {
            let heaps = self.core.heaps();
            if let Some(tail) = heaps.heap(class).tail().filter(|_| blocks == 0) {
                self.add_hole(class, tail);
            }
            let mut holes = heaps.heap(class).largest_first(self.least_bytes, from);
            for (_, (block, range)) in holes.by_ref().take(SLICE) {
                (blocks, bytes) = (blocks + 1, bytes + (range.end - range.start));
                if range.end - range.start >= self.least_bytes {
                    self.add_hole(class, (block, range));
                }
            }
            from = holes.next().map(|(place, _)| place);
            if from.is_none() {
                return;
            } else if self.request.has_listed_enough(blocks, bytes) {
                return self.map.note_partial();
            }
        }
    }

    /// Lists the small holes at the edges of a heap's addresses. With what lies beyond, they may make a page.
    fn add_edges(&mut self, class: Class) {
        let mut from = None;
        loop {
            let heaps = self.core.heaps();
            let mut gaps = heaps.heap(class).gaps(from);
            for gap in gaps.by_ref().take(SLICE) {
                for hole in heaps.heap(class).free_beside(gap) {
                    if hole.1.end - hole.1.start < self.least_bytes {
                        self.add_hole(class, hole);
                    }
                }
            }
            from = gaps.next().filter(|_| self.request.reach.is_exhaustive());
            if from.is_none() {
                return;
            }
        }
    }

    /// Lists the oldest blocks of a queue in the quarantine. Returns the size of those that are out of reach.
    fn add_queue(
        &mut self,
        scope: &Scope<D>,
        recipient: &Recipient,
        home: StreamId,
        bit: usize,
    ) -> Result<u64, Error> {
        let (shared, records) = (self.core.pool(), self.core.records());
        let (mut from, mut blocks, mut bytes, mut left_out_bytes) = (None, 0, 0, 0);
        loop {
            let heaps = self.core.heaps();
            let mut queue = heaps.quarantine().queue(records, bit, from);
            let slice = queue.by_ref().take(SLICE).filter_map(|block| {
                let uses = shared.blocks.uses(block);
                Some((
                    block,
                    uses.queued()?.1,
                    uses.streams() | home,
                    uses.has(Flags::NEEDS_LOCK),
                    records.get(block).bytes(),
                ))
            });
            let slice: ArrayVec<_, SLICE> = slice.collect();
            from = queue.next();
            drop(heaps);
            for (block, tick, users, needs_lock, block_bytes) in slice {
                (blocks, bytes) = (blocks + 1, bytes + block_bytes);
                let mut is_within_reach = !needs_lock;
                for fence in shared.streams.members(users).map(|stream| Fence { stream, tick }) {
                    is_within_reach = is_within_reach
                        && is_usable((scope, &shared.streams), recipient, Reach::Busy, fence)?;
                }
                if !is_within_reach {
                    left_out_bytes += block_bytes;
                    continue;
                }
                let heaps = self.core.heaps();
                if shared.blocks.uses(block).queued().is_some_and(|queued| queued.1 == tick) {
                    self.add_quarantined(
                        &heaps,
                        block,
                        Source::Quarantine { lane: self.core.id(), block, tick },
                    );
                }
            }
            if from.is_none() {
                return Ok(left_out_bytes);
            } else if self.request.has_listed_enough(blocks, bytes) {
                self.map.note_partial();
                return Ok(left_out_bytes);
            }
        }
    }

    /// Lists a block in quarantine, or its parts, with the holes beside it.
    fn add_quarantined(&mut self, heaps: &Heaps, block: BlockId, source: Source) {
        let records = self.core.records();
        let is_view = records.table().uses(block).has(Flags::VIEW);
        let class = if is_view { Class::Large } else { heaps.class_of(records.get(block).bytes()) };
        for part in records.parts(block).chain((!is_view).then_some(block)) {
            self.map.add(records.get(part).range(), source);
            heaps.heap(class).free_beside(part).for_each(|hole| self.add_hole(class, hole));
        }
    }
}
