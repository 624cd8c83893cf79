//! What the policy is told about a pool, apart from its free memory.

use super::free_map::Recipient;
use super::sweep::{Sweep, is_victim, may_take_over};
use super::{Locked, State};
use crate::backing::Supply;
use crate::driver::Driver;
use crate::policy::{Request, Terms};

/// Notes what the pool needs now: the request, and all that it has but for the free memory that any lane could use.
pub(super) fn note_demand<D: Driver>(
    pool: &mut Locked<D>,
    recipient: &Recipient,
    request: &Request,
) {
    let State { lanes, memory, map, demand, .. } = &mut *pool.state;
    let in_turns = lanes.ordinary().iter().filter(|&&lane| {
        Some(lane) == recipient.lane || is_victim(&pool.shared.config, lanes, recipient, lane)
    });
    let in_lanes = in_turns.map(|&lane| lanes.surplus_bytes(lane)).sum::<u64>();
    let unowned_bytes = memory.unowned().runs().iter().map(|run| run.end - run.start).sum::<u64>();
    let idle_bytes = in_lanes + unowned_bytes;
    if !request.reach.is_exhaustive()
        && request.bytes <= map.free_bytes() + memory.budget().room_bytes()
    {
        demand.note_needed(
            memory.budget().reserved_bytes().saturating_sub(idle_bytes) + request.bytes,
        );
    }
}

pub(super) fn has_other_lanes<D: Driver>(pool: &Locked<D>, recipient: &Recipient) -> bool {
    let lanes = &pool.state.lanes;
    let is_other = |&lane: &_| Some(lane) != recipient.lane && lanes.heap_bytes(lane) > 0;
    lanes.ordinary().iter().any(is_other)
}

/// Whether the recipient is a lane whose surplus goes to other lanes before the pool grows. Any
/// other lane keeps its holes, so it needs addresses of its own to grow at.
pub(super) fn takes_turns<D: Driver>(pool: &Locked<D>, recipient: &Recipient) -> bool {
    let (config, lanes) = (&pool.shared.config, &pool.state.lanes);
    config.may_sweep
        && config.may_steal
        && recipient.lane.is_some_and(|it| !lanes.is_concurrent(it))
}

pub(super) fn terms<'a, D: Driver>(
    pool: &'a Locked<D>,
    recipient: &Recipient,
    sweep: &Sweep,
) -> Terms<'a> {
    let (config, State { memory, lanes, demand, .. }) = (&pool.shared.config, &*pool.state);
    let is_capturing = recipient.class.is_some() && recipient.queue.is_none();
    let is_barred = is_capturing && config.memory.traits.is_stream_ordered;
    let has_many_views =
        |lane| lanes.activity(lane).has_many_views(pool.shared.core(lane).handed_out());
    Terms {
        sizes: config.sizes,
        budget: memory.budget(),
        pages: memory.pages(),
        views: memory.views(),
        supply: if is_barred { Supply::Nothing } else { memory.supply() },
        may_map: memory.may_map_views(),
        new_page_bytes: memory.page_bytes(),
        can_wait: recipient.can_wait(config),
        ceiling_bytes: demand
            .ceiling_bytes(recipient.lane.is_some_and(has_many_views), config.sizes),
        top: demand.top().filter(|_| takes_turns(pool, recipient)),
        may_take_over: recipient.lane.is_some_and(|lane| may_take_over(config, pool.state, lane)),
        is_sharing: demand.is_sharing(),
        has_other_lanes: has_other_lanes(pool, recipient),
        has_more_surplus: sweep.has_more(),
    }
}
