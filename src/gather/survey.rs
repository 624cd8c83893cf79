//! Making the map of the free memory that a recipient may have. This only looks.

use super::Recipient;
use super::listing::Listing;
use crate::block::ALIGN;
use crate::driver::Driver;
use crate::error::Error;
use crate::lane::{Class, LaneId};
use crate::policy::{FreeMap, Goal, Reach, Request, Source};
use crate::pool::Holdings;
use crate::stream::{Fence, FenceContext, Progress};

/// Fills the map with the free memory that is within a request's reach.
pub(crate) fn survey<D: Driver>(
    holdings: &mut Holdings<D>,
    map: &mut FreeMap,
    recipient: &Recipient,
    request: &Request,
) -> Result<(), Error> {
    let reach = request.reach;
    let recipient = if reach.is_for_release() { &Recipient::OUTSIDER } else { recipient };
    map.clear();
    add_unowned(holdings, map, recipient, reach)?;
    for &lane in holdings.lanes.ordinary().iter().rev() {
        if reach.is_exhaustive() && Some(lane) != recipient.lane {
            add_lane(holdings, map, recipient, request, lane)?;
        }
    }
    recipient.lane.map_or(Ok(()), |lane| add_lane(holdings, map, recipient, request, lane))?;
    map.finish(|address| holdings.memory.pages().joins(address));
    Ok(())
}

/// Fills the map with all the free memory on which no stream has work, and that could be part of a page.
pub(crate) fn survey_idle<D: Driver>(
    holdings: &mut Holdings<D>,
    map: &mut FreeMap,
) -> Result<(), Error> {
    survey(holdings, map, &Recipient::OUTSIDER, &Request::new(Goal::Budget, u64::MAX))
}

/// Fills the map with the unowned memory alone, as far as another pool could have it.
pub(crate) fn survey_unowned<D: Driver>(
    holdings: &mut Holdings<D>,
    map: &mut FreeMap,
    reach: Reach,
) -> Result<(), Error> {
    map.clear();
    add_unowned(holdings, map, &Recipient::OUTSIDER, reach)?;
    map.finish(|address| holdings.memory.pages().joins(address));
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
    holdings: &mut Holdings<D>,
    map: &mut FreeMap,
    recipient: &Recipient,
    reach: Reach,
) -> Result<(), Error> {
    let (context @ (scope, streams), memory) = (holdings.fence_context(), &mut *holdings.memory);
    // The map before one of these has polled, and so has a sweep that took anything.
    if !matches!(reach, Reach::Surplus | Reach::AllSurplus | Reach::Busy) {
        memory.poll(scope, streams, recipient.stream)?;
    }
    for run in memory.unowned().runs() {
        if is_usable(context, recipient, reach, run.fence)? {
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
    holdings: &Holdings<D>,
    map: &mut FreeMap,
    recipient: &Recipient,
    request: &Request,
    lane: LaneId,
) -> Result<(), Error> {
    let (Holdings { shared, scope, memory, lanes }, context) = (holdings, holdings.fence_context());
    let (reach, tuning) = (request.reach, shared.config.tuning);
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
    let least_bytes = request.least_bytes(tuning, memory.budget());
    let mut listing =
        Listing { core: shared.core(lane), map, request, own, least_bytes, spare_bytes };

    let mut heaps = listing.core.heaps();
    let free_bytes = spare_bytes.min(heaps.owned_bytes() - heaps.used_bytes());
    let queued_bytes =
        if may_take && reach.is_exhaustive() { heaps.quarantine().queued_bytes() } else { 0 };
    let (queues, small_bytes) =
        (heaps.quarantine().awaited().streams, heaps.heap(Class::Small).owned_bytes());
    for class in Class::BOTH {
        let is_spared = class == Class::Small && request.spares_small_heap(small_bytes, tuning);
        // While the budget has room, small blocks keep out of the holes between large ones.
        let is_apart =
            class == Class::Large && !reach.is_exhaustive() && small_bytes <= tuning.slack_bytes();
        if own == Some(class) || (may_take && !is_spared && !is_apart) {
            heaps = listing.add_largest(heaps, class);
            heaps = listing.add_edges(heaps, class);
        } else if may_take && is_spared && small_bytes > 0 {
            listing.map.note_partial();
        }
    }
    drop(heaps);

    if !is_same_lane && free_bytes + queued_bytes > 0 {
        let fence = holdings.fence_behind(lane);
        if Some(fence.stream) != recipient.stream {
            shared.streams.progress(scope, fence)?;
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
