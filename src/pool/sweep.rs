//! Making other lanes' surplus unowned, so that its fence can age.
//!
//! A heap keeps no fence for its free blocks, so one that is made for them can only be for the present
//! moment, which a busy stream has never reached. Unowned memory keeps its fence. The lane that it
//! came from can have it back at once, and any other when that fence has passed.

use super::free_map::Recipient;
use super::lane_table::LaneTable;
use super::lanes::disown;
use super::reclaim::collect_ordinary;
use super::transfer::grant;
use super::{Config, Locked, Role, State};
use crate::backing::{Memory, Run};
use crate::driver::Driver;
use crate::error::Error;
use crate::lane::{Class, LaneId};
use crate::policy::{Allowance, Reach, Request};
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
                pool.state.lanes.activity(lane).begin(shared.core(lane).handed_out());
            }
            collect_ordinary(pool, is_victim)?;
        }
        let State { memory, demand, .. } = &*pool.state;
        let runs = memory.unowned().runs().iter().filter(|run| run.fence == Fence::PASSED);
        let (ready_bytes, is_tight) =
            (runs.map(|run| run.end - run.start).sum(), !memory.views().is_empty());
        let mut allowance = Allowance::new(request.reach, demand, ready_bytes, is_tight, sizes);
        let mut must_poll = false;
        for position in pool.state.lanes.positions() {
            let lane = pool.state.lanes.ordinary()[position];
            let surplus_bytes = pool.state.lanes.surplus_bytes(lane);
            if surplus_bytes == 0 || !is_victim(pool.state, lane) {
                continue;
            }
            let is_open = pool.state.lanes.role(lane) == Some(Role::Open);
            let heaps = shared.core(lane).heaps();
            let largest = Class::BOTH.map(|class| heaps.heap(class).roughly_largest_bytes());
            let small_bytes = heaps.heap(Class::Small).owned_bytes().min(surplus_bytes);
            drop(heaps);
            for (class, bytes) in
                [(Class::Large, surplus_bytes - small_bytes), (Class::Small, small_bytes)]
            {
                let (least_bytes, largest_bytes) =
                    (allowance.least_bytes(class), largest[class as usize]);
                if largest_bytes >= least_bytes
                    && !(is_open && allowance.spend(class, bytes.max(largest_bytes)))
                    && let Some(fence) = take_surplus(pool, (lane, class), least_bytes, request)
                {
                    self.has_stolen |= is_open;
                    if is_open && is_tight && class == Class::Large && pool.state.demand.is_calm() {
                        shared.core(lane).heaps().disown().note_yielded();
                    }
                    must_poll |= Some(fence.stream) != recipient.stream;
                }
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
                && (core.is_missing() || lanes.activity(lane).has_changed(core.handed_out()))
            {
                lanes.activity(lane).note_concurrent();
                lanes.activity(own).note_concurrent();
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
    let mut position = 0;
    while let Some(&Run { start, end, fence, origin }) = memory.unowned().runs().get(position) {
        let is_safe =
            pool.shared.streams.has_passed(fence) || Some(fence.stream) == recipient.stream;
        if is_safe && (origin.is_some() || !memory.views().is_empty()) {
            grant(pool.shared.core(lane), lanes, memory, &(start..end), Class::Large)?;
        } else {
            position += 1;
        }
    }
    Ok(())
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
    if pool.state.demand.is_calm() && !pool.state.lanes.is_concurrent(lane) {
        pool.state.demand.note_take(true);
        take_over(pool, recipient)?;
        if sweep.has_stolen {
            pool.shared.core(lane).counters().count_steal();
        }
    }
    sweep.finish(pool, recipient.lane);
    Ok(())
}

fn take_surplus<D: Driver>(
    pool: &mut Locked<D>,
    heap @ (lane, _): (LaneId, Class),
    least_bytes: u64,
    request: &Request,
) -> Option<Fence> {
    let State { lanes, memory, .. } = &mut *pool.state;
    let mut spare_bytes = lanes.spare_bytes(lane);
    let may_go = |bytes, memory: &Memory| {
        let is_of_use = bytes >= request.bytes || !memory.unowned().is_crowded();
        is_of_use && spare_bytes.checked_sub(bytes).inspect(|&left| spare_bytes = left).is_some()
    };
    disown(pool.shared, (lanes, memory), heap, least_bytes, may_go)
}
