//! Making other lanes' surplus unowned, so that its fence can age.
//!
//! A heap keeps no fence for its free blocks, so one that is made for them can only be for the present
//! moment, which a busy stream has never reached. Unowned memory keeps its fence. The lane that it
//! came from can have it back at once, and any other when that fence has passed.

use super::Recipient;
use crate::backing::{Memory, Run};
use crate::driver::Driver;
use crate::error::{Error, Failure, Table};
use crate::lane::{Class, LaneId};
use crate::policy::{Allowance, Demand, Heuristic, Request, Weight};
use crate::pool::{Config, Holdings, LaneTable, Role};
use crate::stream::Fence;

/// Whether a sweep for the recipient takes a lane's surplus.
pub(crate) fn is_victim(
    config: &Config,
    lanes: &LaneTable,
    recipient: &Recipient,
    lane: LaneId,
) -> bool {
    Some(lane) != recipient.lane
        && recipient.may_take_from(config, lanes, lane)
        && (lanes.role(lane) == Some(Role::Closed)
            || (config.heuristics.has(Heuristic::Sweep) && !lanes.keeps_memory(lane)))
}

/// The sweeps of one search.
#[derive(Default)]
pub(crate) struct Sweep {
    has_begun: bool,
    /// Whether memory has come from another open lane, and whether a wider sweep would take more.
    has_stolen: bool,
    has_more: bool,
}

impl Sweep {
    pub(crate) fn has_stolen(&self) -> bool {
        self.has_stolen
    }

    pub(crate) fn has_more(&self) -> bool {
        self.has_more
    }

    /// Notes how far each lane has got, before the search's first sweep. Says whether this is the first.
    pub(crate) fn begin(&mut self, holdings: &mut Holdings<impl Driver>) -> bool {
        let (is_first, Holdings { shared, lanes, .. }) =
            (!std::mem::replace(&mut self.has_begun, true), holdings);
        for position in lanes.positions().filter(|_| is_first) {
            let lane = lanes.ordinary()[position];
            lanes.activity_mut(lane).begin(shared.core(lane).handed_out());
        }
        is_first
    }

    /// Takes the large free blocks of all the lanes that are not within the allowance.
    pub(crate) fn run(
        &mut self,
        holdings: &mut Holdings<impl Driver>,
        demand: &mut Demand,
        recipient: &Recipient,
        request: &Request,
    ) -> Result<(), Error> {
        let (shared, sizes, memory) =
            (holdings.shared, holdings.shared.config.sizes, &*holdings.memory);
        // In a pool that is tight enough to have views, no unowned memory is to spare.
        let runs = if memory.views().is_empty() { memory.unowned().runs() } else { &[] };
        let ready_bytes =
            runs.iter().filter(|it| it.fence == Fence::PASSED).map(|it| it.end - it.start).sum();
        let (mut allowance, mut must_poll) =
            (Allowance::new(request.reach, demand, ready_bytes, sizes), false);
        for position in holdings.lanes.positions() {
            let lane = holdings.lanes.ordinary()[position];
            if holdings.lanes.surplus_bytes(lane) > 0
                && is_victim(&shared.config, holdings.lanes, recipient, lane)
                && let Some(fence) = take_surplus(holdings, demand, lane, &mut allowance, request)
            {
                self.has_stolen |= holdings.lanes.role(lane) == Some(Role::Open);
                must_poll |= Some(fence.stream) != recipient.stream;
            }
        }
        self.has_more = allowance.would_widen();
        if must_poll {
            let Holdings { memory, scope, .. } = holdings;
            memory.poll(scope, &shared.streams, recipient.stream)?;
            let is_done = |run: &Run| {
                run.fence == Fence::PASSED || Some(run.fence.stream) == recipient.stream
            };
            demand.note_look(memory.unowned().runs().iter().all(is_done));
        }
        Ok(())
    }

    /// Notes which lanes have allocated since the first sweep, and so at the same time as the recipient.
    pub(crate) fn finish(
        &self,
        holdings: &mut Holdings<impl Driver>,
        recipient: &Recipient,
        _request: &Request,
    ) {
        let Holdings { shared, lanes, .. } = holdings;
        let Some(own) = recipient
            .lane
            .filter(|_| self.has_begun && shared.config.heuristics.has(Heuristic::Concurrency))
        else {
            return;
        };
        for position in lanes.positions() {
            let (lane, core) =
                (lanes.ordinary()[position], shared.core(lanes.ordinary()[position]));
            if lane != own
                && (core.is_missing() || lanes.activity_mut(lane).has_changed(core.handed_out()))
            {
                lanes.activity_mut(lane).note_concurrent();
                lanes.activity_mut(own).note_concurrent();
            }
        }
    }
}

/// Gives the recipient's large heap the unowned memory that needs no wait. While the pool has no
/// views, that is only what came from a lane.
pub(crate) fn take_over<D: Driver>(
    Holdings { shared, memory, lanes, .. }: &mut Holdings<D>,
    recipient: &Recipient,
) -> Result<(), Failure> {
    let (lane, takes_any) = (recipient.lane.expect("it is a lane"), !memory.views().is_empty());
    let is_wanted = |run: &Run| {
        (shared.streams.has_passed(run.fence) || Some(run.fence.stream) == recipient.stream)
            && (takes_any || run.origin.is_some())
    };
    // It goes upward, so that the highest hole becomes the heap's free end.
    let added = lanes.edit(shared.core(lane), |heaps| {
        memory.hand_out(is_wanted, |range, joins| {
            heaps.heap_mut(Class::Large).add(range, joins).map(drop)
        })
    });
    added.map_err(|_| Failure::Full(Table::Blocks))
}

/// Makes the holes of a lane's heaps unowned, unless the allowance covers them. Returns the last fence.
fn take_surplus<D: Driver>(
    holdings: &mut Holdings<D>,
    demand: &Demand,
    lane: LaneId,
    allowance: &mut Allowance,
    request: &Request,
) -> Option<Fence> {
    let (Holdings { shared, lanes, .. }, config) = (&*holdings, &holdings.shared.config);
    let (core, sizes) = (holdings.shared.core(lane), config.sizes);
    let _ = shared;
    let takes_over =
        lanes.takes_over(lane, demand, config) && config.heuristics.has(Heuristic::Returning);
    let (surplus_bytes, is_open) =
        (lanes.surplus_bytes(lane), lanes.role(lane) == Some(Role::Open));
    let heaps = core.heaps();
    let largest = Class::BOTH.map(|class| heaps.heap(class).roughly_largest_bytes());
    let small_bytes = heaps.heap(Class::Small).owned_bytes().min(surplus_bytes);
    drop(heaps);
    let large =
        (Class::Large, lanes.activity(lane).weight(demand, sizes), surplus_bytes - small_bytes);
    let mut last = None;
    for (class, weight, bytes) in [large, (Class::Small, Weight::Small, small_bytes)] {
        let (least_bytes, largest_bytes) = (weight.least_bytes(sizes), largest[class as usize]);
        if largest_bytes < least_bytes
            || (is_open
                && config.heuristics.has(Heuristic::Allowance)
                && allowance.spend(weight, bytes.max(largest_bytes)))
        {
            continue;
        }
        let mut spare_bytes = holdings.lanes.spare_bytes(lane);
        let most_bytes = |bytes: u64, memory: &Memory| {
            let is_of_use = bytes >= request.bytes || !memory.unowned().is_crowded();
            let bytes = if is_of_use { bytes.min(spare_bytes) } else { 0 };
            spare_bytes -= bytes;
            bytes
        };
        let fence = holdings.disown((lane, class), least_bytes, most_bytes);
        if fence.is_some()
            && class == Class::Large
            && takes_over
            && holdings.lanes.reservation_bytes(lane) == 0
        {
            core.heaps().disown().note_yielded();
        }
        last = fence.or(last);
    }
    last
}
