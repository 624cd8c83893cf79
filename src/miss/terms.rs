//! What the policy is told about a pool, apart from its free memory.

use super::context::{Miss, Search};
use crate::backing::Supply;
use crate::driver::Driver;
use crate::gather::{Recipient, is_victim};
use crate::policy::Terms;
use crate::pool::{Holdings, LaneTable, Role};

/// What the pool needs now: all that it has, but for unowned memory and the surplus that a sweep could take.
/// In a pool of segments no surplus counts, since several keepers' outgrown segments would lift the
/// ceiling for one another without end.
pub(super) fn needed_bytes(holdings: &Holdings<impl Driver>, recipient: &Recipient) -> u64 {
    let Holdings { shared, memory, lanes, .. } = holdings;
    let in_turns = lanes.ordinary().iter().filter(|&&lane| {
        Some(lane) == recipient.lane
            || memory.supply() == Supply::Segments
            || is_victim(&shared.config, lanes, recipient, lane)
    });
    let in_lanes = in_turns.map(|&lane| lanes.surplus_bytes(lane)).sum::<u64>();
    let unowned_bytes = memory.unowned().runs().iter().map(|run| run.end - run.start).sum::<u64>();
    memory.budget().reserved_bytes().saturating_sub(in_lanes + unowned_bytes)
}

pub(super) fn has_other_lanes(lanes: &LaneTable, recipient: &Recipient) -> bool {
    let is_other = |&lane: &_| Some(lane) != recipient.lane && lanes.heap_bytes(lane) > 0;
    lanes.ordinary().iter().any(is_other)
}

/// How the pool can get more memory for the recipient. The driver's own pool gives none to a capture.
pub(super) fn supply_for(holdings: &Holdings<impl Driver>, recipient: &Recipient) -> Supply {
    let is_capturing = recipient.class.is_some() && recipient.queue.is_none();
    match is_capturing && holdings.shared.config.memory.traits.is_stream_ordered {
        true => Supply::Nothing,
        false => holdings.memory.supply(),
    }
}

pub(super) fn terms<'a, D: Driver>(miss: &'a Miss<D>, search: &Search<D>) -> Terms<'a> {
    let (Miss { holdings, demand, .. }, recipient) = (miss, &search.recipient);
    let (Holdings { memory, lanes, .. }, config) = (holdings, &holdings.shared.config);
    let takes_over = |lane| {
        lanes.role(lane) == Some(Role::Open)
            && lanes.activity(lane).takes_over(demand, config.tuning)
    };
    let count_busy =
        || memory.views().busy_retired_count(|it| holdings.shared.streams.has_passed(it));
    Terms {
        tuning: config.tuning,
        budget: memory.budget(),
        pages: memory.pages(),
        views: memory.views(),
        supply: supply_for(holdings, recipient),
        busy_retired_views: if search.request.spares_growth { count_busy() } else { 0 },
        may_map: memory.may_map_views(),
        can_wait: recipient.can_wait(config),
        demand,
        has_ceiling: config.has_ceiling && recipient.queue.is_some(),
        may_take_over: recipient.lane.is_some_and(takes_over),
        has_other_lanes: has_other_lanes(lanes, recipient),
        has_more_surplus: search.sweep.has_more(),
    }
}
