//! Making other lanes' surplus unowned, so that its fence can age.
//!
//! A heap keeps no fence for its free blocks, so one that is made for them can only be for the present
//! moment, which a busy stream has never reached. Unowned memory keeps its fence. The lane that it
//! came from can have it back at once, and any other when that fence has passed.

use super::free_map::Recipient;
use super::lane_table::LaneTable;
use super::lanes::{disown, edit};
use super::reclaim::collect_ordinary;
use super::{Config, Locked, Role, State};
use crate::backing::{Memory, Run};
use crate::driver::Driver;
use crate::error::Error;
use crate::lane::{Class, LaneId};
use crate::policy::{Allowance, Reach, Request, Weight};
use crate::stream::Fence;

/// Whether a sweep for the recipient takes a lane's surplus.
pub(super) fn is_victim(
    config: &Config,
    lanes: &LaneTable,
    recipient: &Recipient,
    lane: LaneId,
) -> bool {
    Some(lane) != recipient.lane
        && recipient.may_take_from(config, lanes, lane)
        && (lanes.role(lane) == Some(Role::Closed)
            || (config.may_sweep && !lanes.is_concurrent(lane)))
}

/// Whether a lane should get all that others have left, and not only what it asks for. Lanes that
/// hand all of a load on behave as one heap would. But while streams are busy, what a lane took and
/// did not use would count as in flight.
pub(super) fn may_take_over<D: Driver>(config: &Config, state: &State<D>, lane: LaneId) -> bool {
    let activity = state.lanes.activity(lane);
    config.may_sweep
        && state.demand.is_calm()
        && state.lanes.role(lane) == Some(Role::Open)
        && !activity.is_concurrent()
        && activity.weight(&state.demand, config.sizes) == Weight::Heavy
}

/// The sweeps of one search.
#[derive(Default)]
pub(super) struct Sweep {
    has_begun: bool,
    /// Whether memory has come from another open lane, and whether a wider sweep would take more.
    has_stolen: bool,
    has_more: bool,
}

impl Sweep {
    pub(super) fn has_stolen(&self) -> bool {
        self.has_stolen
    }

    pub(super) fn has_more(&self) -> bool {
        self.has_more
    }

    /// Takes the large free blocks of all the lanes that are not within the allowance.
    pub(super) fn run<D: Driver>(
        &mut self,
        pool: &mut Locked<D>,
        recipient: &Recipient,
        request: &Request,
    ) -> Result<(), Error> {
        let (shared, sizes) = (pool.shared, pool.shared.config.sizes);
        let is_victim =
            |state: &State<D>, lane| is_victim(&shared.config, &state.lanes, recipient, lane);
        if !std::mem::replace(&mut self.has_begun, true) {
            for position in pool.state.lanes.positions() {
                let lane = pool.state.lanes.ordinary()[position];
                pool.state.lanes.activity_mut(lane).begin(shared.core(lane).handed_out());
            }
            collect_ordinary(pool, is_victim)?;
        }
        // In a pool that is tight enough to have views, no unowned memory is to spare.
        let State { memory, demand, .. } = &*pool.state;
        let runs = if memory.views().is_empty() { memory.unowned().runs() } else { &[] };
        let ready_bytes =
            runs.iter().filter(|it| it.fence == Fence::PASSED).map(|it| it.end - it.start).sum();
        let (mut allowance, mut must_poll) =
            (Allowance::new(request.reach, demand, ready_bytes, sizes), false);
        for position in pool.state.lanes.positions() {
            let lane = pool.state.lanes.ordinary()[position];
            if pool.state.lanes.surplus_bytes(lane) > 0
                && is_victim(pool.state, lane)
                && let Some(fence) = take_surplus(pool, lane, &mut allowance, request)
            {
                self.has_stolen |= pool.state.lanes.role(lane) == Some(Role::Open);
                must_poll |= Some(fence.stream) != recipient.stream;
            }
        }
        self.has_more = allowance.would_widen();
        if must_poll {
            let State { memory, demand, .. } = &mut *pool.state;
            memory.poll(pool.scope, &shared.streams, recipient.stream)?;
            let is_done = |run: &Run| {
                run.fence == Fence::PASSED || Some(run.fence.stream) == recipient.stream
            };
            demand.note_look(memory.unowned().runs().iter().all(is_done));
        }
        Ok(())
    }

    /// Notes which lanes have allocated since the first sweep, and so at the same time as the recipient.
    pub(super) fn finish<D: Driver>(&self, pool: &mut Locked<D>, own: Option<LaneId>) {
        let lanes = &mut pool.state.lanes;
        let Some(own) = own.filter(|_| self.has_begun) else { return };
        for position in lanes.positions() {
            let (lane, core) =
                (lanes.ordinary()[position], pool.shared.core(lanes.ordinary()[position]));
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
pub(super) fn take_over<D: Driver>(
    pool: &mut Locked<D>,
    recipient: &Recipient,
) -> Result<(), Error> {
    let (State { lanes, memory, .. }, lane) =
        (&mut *pool.state, recipient.lane.expect("it is a lane"));
    let (shared, takes_any) = (pool.shared, !memory.views().is_empty());
    let is_wanted = |run: &Run| {
        (shared.streams.has_passed(run.fence) || Some(run.fence.stream) == recipient.stream)
            && (takes_any || run.origin.is_some())
    };
    // It goes upward, so that the highest hole becomes the heap's free end.
    let added = edit(shared.core(lane), lanes, |heaps| {
        memory.hand_out(is_wanted, |range, joins| {
            heaps.heap_mut(Class::Large).add(range, joins).map(drop)
        })
    });
    added.map_err(|_| shared.blocks.exhausted())
}

/// Sweeps, and takes over all that is then ready, for a lane that has handed its load on before.
pub(super) fn take_load_back<D: Driver>(
    pool: &mut Locked<D>,
    recipient: &Recipient,
    request: &Request,
) -> Result<(), Error> {
    let mut sweep = Sweep::default();
    sweep.run(pool, recipient, &Request { reach: Reach::Surplus, ..*request })?;
    let lane = recipient.lane.expect("it is a lane");
    if may_take_over(&pool.shared.config, pool.state, lane) {
        pool.state.demand.note_take(true);
        take_over(pool, recipient)?;
        if sweep.has_stolen {
            pool.shared.core(lane).counters().count_steal();
        }
    }
    sweep.finish(pool, recipient.lane);
    Ok(())
}

/// Makes the holes of a lane's heaps unowned, unless the allowance covers them. Returns the last fence.
fn take_surplus<D: Driver>(
    pool: &mut Locked<D>,
    lane: LaneId,
    allowance: &mut Allowance,
    request: &Request,
) -> Option<Fence> {
    let (shared, core, sizes) = (pool.shared, pool.shared.core(lane), pool.shared.config.sizes);
    let takes_over = may_take_over(&shared.config, pool.state, lane);
    let State { lanes, memory, demand, .. } = &mut *pool.state;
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
            || (is_open && allowance.spend(weight, bytes.max(largest_bytes)))
        {
            continue;
        }
        let mut spare_bytes = lanes.spare_bytes(lane);
        let most_bytes = |bytes: u64, memory: &Memory| {
            let is_of_use = bytes >= request.bytes || !memory.unowned().is_crowded();
            let bytes = if is_of_use { bytes.min(spare_bytes) } else { 0 };
            spare_bytes -= bytes;
            bytes
        };
        let fence = disown(shared, (lanes, memory), (lane, class), least_bytes, most_bytes);
        if fence.is_some()
            && class == Class::Large
            && takes_over
            && lanes.reservation_bytes(lane) == 0
        {
            core.heaps().disown().note_yielded();
        }
        last = fence.or(last);
    }
    last
}
