//! Making the map of the free memory that a recipient may have. This only looks.

use super::lane_table::LaneTable;
use super::lanes::fence_behind;
use super::listing::Listing;
use super::reclaim::collect_ordinary;
use super::{Config, Lane, Locked, Role, State};
use crate::block::ALIGN;
use crate::driver::{Driver, Scope, StreamRef};
use crate::error::Error;
use crate::lane::{Class, LaneId};
use crate::policy::{Reach, Request, Source};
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
            let is_foreign =
                run.origin.is_some_and(|origin| Some(LaneId(origin)) != recipient.lane);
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
    let (context, shared, reach) = (pool.fence_context(), pool.shared, request.reach);
    let (State { lanes, map, memory, .. }, sizes) = (&mut *pool.state, shared.config.sizes);
    let (is_same_lane, is_heap_of) = (recipient.lane == Some(lane), recipient.is_heap_of(lane));
    let may_take = recipient.may_take_from(&shared.config, lanes, lane);
    // Such a request may need a view, which cannot have the pages of a scratch lane's small heap.
    let is_barred = !may_take && recipient.class == Some(Class::Small) && request.align > ALIGN;
    if lanes.heap_bytes(lane) == 0 || is_barred || !(may_take || is_heap_of) {
        return Ok(());
    }
    let (mark, own) = (map.mark(), recipient.class.filter(|_| is_same_lane));
    let is_reserved = !is_heap_of && lanes.reservation_bytes(lane) > 0;
    let spare_bytes = if is_reserved { lanes.spare_bytes(lane) } else { u64::MAX };
    let least_bytes = request.least_bytes(sizes, memory.budget());
    let mut listing =
        Listing { core: shared.core(lane), map, request, own, least_bytes, spare_bytes };

    let mut heaps = listing.core.heaps();
    let free_bytes = spare_bytes.min(heaps.owned_bytes() - heaps.used_bytes());
    let queued_bytes =
        if may_take && reach.is_exhaustive() { heaps.quarantine().queued_bytes() } else { 0 };
    let (queues, small_bytes) =
        (heaps.quarantine().awaited().streams, heaps.heap(Class::Small).owned_bytes());
    for class in Class::BOTH {
        let is_spared = class == Class::Small && request.spares_small_heap(small_bytes, sizes);
        // While the budget has room, small blocks keep out of the holes between large ones.
        let is_apart =
            class == Class::Large && !reach.is_exhaustive() && small_bytes <= sizes.slack_bytes();
        if own == Some(class) || (may_take && !is_spared && !is_apart) {
            heaps = listing.add_largest(heaps, class);
            heaps = listing.add_edges(heaps, class);
        } else if may_take && is_spared && small_bytes > 0 {
            listing.map.note_partial();
        }
    }
    drop(heaps);

    if !is_same_lane && free_bytes + queued_bytes > 0 {
        let fence = fence_behind(shared, lanes.stream(lane));
        if Some(fence.stream) != recipient.stream {
            shared.streams.progress(pool.scope, fence)?;
        }
        if !is_usable(context, recipient, reach, fence)? {
            map.withdraw(mark, free_bytes + queued_bytes);
            return Ok(());
        }
    }
    // Such blocks of a lane with a reservation go only to that lane: together they could eat into it.
    let mut left_out_bytes = queued_bytes;
    if reach == Reach::Busy && queued_bytes > 0 && !is_reserved {
        let is_within_reach = |fence| is_usable(context, recipient, reach, fence);
        let add_queue = |bit| listing.add_queue(bit, lanes.stream(lane), is_within_reach);
        left_out_bytes = queues.bits().map(add_queue).sum::<Result<u64, _>>()?;
    }
    map.count_free(free_bytes + queued_bytes.saturating_sub(left_out_bytes));
    map.count_unfinished(left_out_bytes);
    Ok(())
}
