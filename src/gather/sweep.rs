//! Making other lanes' surplus unowned, so that its fence can age. The policy's `turns.rs` says when.
//!
//! A heap keeps no fence for its free blocks, so a fence for them can only be for the present moment,
//! which a busy stream has never reached. Unowned memory keeps its fence. The lane that the memory came
//! from can have it back at once, and any other lane when that fence has passed.

use super::Recipient;
use crate::backing::{Memory, Run};
use crate::block::SLICE;
use crate::driver::Driver;
use crate::error::{Error, Failure, Table};
use crate::lane::{Class, LaneId};
use crate::policy::{Allowance, Demand, Heuristic, LaneState, Request, Traffic};
use crate::pool::{Config, Core, Holdings, LaneTable, Role};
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
            || (config.tuning.heuristics.has(Heuristic::Sweep)
                && !lanes.activity(lane).is_keeper()))
}

/// The sweeps of one search.
#[derive(Default)]
pub(crate) struct Sweep {
    has_begun: bool,
    /// The number of open lanes that have ever missed.
    missed: usize,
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

    /// Notes how far each lane has got, unless the search has swept before. Says whether it has not.
    pub(crate) fn begin(
        &mut self,
        holdings: &mut Holdings<impl Driver>,
        recipient: &Recipient,
    ) -> bool {
        if std::mem::replace(&mut self.has_begun, true) {
            return false;
        }
        let (shared, lanes) = (holdings.shared, &*holdings.lanes);
        let since_sweep = |lane| lanes.activity(lane).since_sweep(shared.core(lane).handed_out());
        let missed = lanes.count_missed();
        self.missed = missed;
        let (mut all_allocations, mut are_others_at_work) = (0, false);
        for lane in lanes.open_lanes() {
            let allocations = since_sweep(lane);
            all_allocations += allocations;
            are_others_at_work |= Some(lane) != recipient.lane
                && (allocations > 0 || shared.core(lane).missing_bytes() > 0);
        }
        let mean_allocations = all_allocations / (missed.max(2) as u64 - 1);
        let traffic = Traffic { mean_allocations, are_others_at_work };
        for position in holdings.lanes.positions() {
            let lane = holdings.lanes.ordinary()[position];
            if holdings.lanes.activity(lane).alternates() {
                refresh(holdings.lanes, shared.core(lane));
            }
            let state = lane_state(holdings, lane, missed);
            holdings.lanes.activity_mut(lane).note_sweep(
                &state,
                traffic,
                Some(lane) == recipient.lane,
            );
        }
        true
    }

    /// Takes the free blocks of every victim that the allowance does not cover.
    pub(crate) fn run(
        &mut self,
        holdings: &mut Holdings<impl Driver>,
        demand: &mut Demand,
        recipient: &Recipient,
        request: &Request,
    ) -> Result<(), Error> {
        let (shared, memory) = (holdings.shared, &*holdings.memory);
        // In a pool that is tight enough to have views, no unowned memory is to spare.
        let runs = if memory.views().is_empty() { memory.unowned().runs() } else { &[] };
        let ready_bytes =
            runs.iter().filter(|it| it.fence == Fence::PASSED).map(|it| it.end - it.start).sum();
        let mut allowance =
            Allowance::new(request.reach, demand, ready_bytes, shared.config.tuning);
        let (missed, mut must_poll) = (self.missed, false);
        for position in holdings.lanes.positions() {
            let lane = holdings.lanes.ordinary()[position];
            if holdings.lanes.surplus_bytes(lane) > 0
                && is_victim(&shared.config, holdings.lanes, recipient, lane)
                && let Some(fence) =
                    take_surplus(holdings, demand, (lane, missed), &mut allowance, request)
            {
                self.has_stolen |= holdings.lanes.role(lane) == Some(Role::Open);
                must_poll |= Some(fence.stream) != recipient.stream;
            }
        }
        self.has_more = allowance.would_widen();
        if must_poll {
            holdings.memory.poll(holdings.scope, &shared.streams, recipient.stream)?;
            let is_done = |run: &Run| {
                run.fence == Fence::PASSED || Some(run.fence.stream) == recipient.stream
            };
            demand.note_look(holdings.memory.unowned().runs().iter().all(is_done));
        }
        Ok(())
    }

    /// Notes which lanes have allocated since the first sweep, and so at the same time as the recipient.
    pub(crate) fn finish(
        &self,
        holdings: &mut Holdings<impl Driver>,
        recipient: &Recipient,
        request: &Request,
    ) {
        let (Holdings { shared, lanes, .. }, true, Some(own)) =
            (holdings, self.has_begun, recipient.lane)
        else {
            return;
        };
        for position in lanes.positions() {
            let lane = lanes.ordinary()[position];
            let (core, missing_bytes) = (shared.core(lane), shared.core(lane).missing_bytes());
            if lane == own
                || (missing_bytes == 0 && lanes.activity(lane).since_sweep(core.handed_out()) == 0)
            {
                continue;
            }
            // The warm path counts no sizes, so the change in the lane's used bytes stands for them.
            let before_bytes = lanes.used_bytes(lane);
            refresh(lanes, core);
            let bytes =
                request.bytes.min(missing_bytes.max(lanes.used_bytes(lane).abs_diff(before_bytes)));
            for lane in [lane, own] {
                lanes.activity_mut(lane).note_overlap(bytes, shared.config.tuning);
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

/// Makes the large holes of a lane that is outgrowing its segments unowned. If the lane's stream is
/// never idle, only that lets their fence pass, so that a later miss can give the segments back.
pub(crate) fn age_own_segments(holdings: &mut Holdings<impl Driver>, recipient: &Recipient) {
    if let Some(lane) = recipient.lane.filter(|&it| holdings.lanes.reservation_bytes(it) == 0) {
        let least_bytes = holdings.shared.config.tuning.slack_bytes();
        holdings.disown((lane, Class::Large), least_bytes, |bytes, _| bytes);
    }
}

/// Brings the table's figures for a lane up to date, unless the lane's own thread has the claim.
fn refresh(lanes: &mut LaneTable, core: &Core<impl Driver>) {
    if let Some(heaps) = core.try_heaps() {
        lanes.set_heaps(core.id(), heaps.owned_bytes(), heaps.used_bytes());
    }
}

/// A lane's state for the policy. `missed` is the number of open lanes that have ever missed.
fn lane_state(
    Holdings { shared, memory, lanes, .. }: &Holdings<impl Driver>,
    lane: LaneId,
    missed: usize,
) -> LaneState {
    LaneState {
        allocations: shared.core(lane).handed_out(),
        heap_bytes: lanes.spare_bytes(lane),
        free_bytes: lanes.surplus_bytes(lane),
        lanes: missed,
        is_pool_tight: !memory.views().is_empty()
            && memory.budget().room_bytes() < shared.config.tuning.slack_bytes(),
    }
}

/// Makes the holes of a lane's heaps unowned, unless the policy lets the lane keep them.
/// `missed` is the number of open lanes that have ever missed. Returns the last fence.
fn take_surplus<D: Driver>(
    holdings: &mut Holdings<D>,
    demand: &Demand,
    (lane, missed): (LaneId, usize),
    allowance: &mut Allowance,
    request: &Request,
) -> Option<Fence> {
    let (core, tuning, table) =
        (holdings.shared.core(lane), holdings.shared.config.tuning, &*holdings.lanes);
    let (activity, is_open) = (*table.activity(lane), table.role(lane) == Some(Role::Open));
    let end @ LaneState { free_bytes, .. } = lane_state(holdings, lane, missed);
    let heaps = core.heaps();
    let largest = Class::BOTH.map(|class| heaps.heap(class).roughly_largest_bytes());
    let small_bytes = heaps.heap(Class::Small).owned_bytes().min(free_bytes);
    drop(heaps);
    let mut last = None;
    for (class, bytes) in [(Class::Large, free_bytes - small_bytes), (Class::Small, small_bytes)] {
        let weight = activity.weight(class, demand, tuning);
        let (least_bytes, largest_bytes) = (weight.least_bytes(tuning), largest[class as usize]);
        if largest_bytes < least_bytes
            || (is_open && allowance.spend(weight, bytes.max(largest_bytes)))
        {
            continue;
        } else if is_open && holdings.lanes.activity_mut(lane).end_turn(class, &end, tuning) {
            break;
        }
        // A sweep takes one slice of holes. Which of many equal holes those are would differ from sweep
        // to sweep, and no view of them would serve twice. So they stay, unless the request fits them.
        let left_out =
            core.heaps().heap(class).largest_first(least_bytes, None).nth(SLICE).map(|it| it.1.1);
        let least_bytes =
            left_out.map_or(0, |it| request.bytes.min(it.end - it.start + 1)).max(least_bytes);
        let mut spare_bytes = holdings.lanes.spare_bytes(lane);
        let most_bytes = |bytes: u64, memory: &Memory| {
            let is_of_use = bytes >= request.bytes || !memory.unowned().is_crowded();
            let bytes = if is_of_use { bytes.min(spare_bytes) } else { 0 };
            spare_bytes -= bytes;
            bytes
        };
        let fence = holdings.disown((lane, class), least_bytes, most_bytes);
        let is_whole = class == Class::Large && holdings.lanes.reservation_bytes(lane) == 0;
        if fence.is_some() && is_whole && is_open && activity.takes_over(demand, tuning) {
            core.heaps().disown().note_turn_end();
        }
        last = fence.or(last);
    }
    last
}
