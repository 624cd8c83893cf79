//! Reclaiming under the pool's lock.

use super::graphs::{forget_graphs, settle_with_graphs};
use crate::backing::{Checking, Guards, Rest};
use crate::block::{BlockStack, Flags, OwnedBlock};
use crate::driver::Driver;
use crate::error::Error;
use crate::graph::{Graphs, ScratchOwner};
use crate::lane::{Batch, LaneId};
use crate::pool::{Holdings, LaneTable, Locked, Role, Sleep, State};
use crate::stream::{Awaited, StreamSet};
use crate::sync::lock;

/// How many pages of retired views any miss unmaps. One that maps pages also unmaps as many as it maps, so
/// retired views do not pile up.
const UNMAPS_PER_MISS: usize = 16;

/// The parts of a locked pool, other than streams, that can keep freed memory out of the heaps.
pub(crate) struct Reclaimer<'a> {
    pub(crate) graphs: &'a mut Graphs,
    pub(crate) guards: &'a mut Guards,
    /// False while a sleep is copying the pages, or has given them back.
    may_touch_pages: bool,
}

impl<'a> Reclaimer<'a> {
    pub(crate) fn new(graphs: &'a mut Graphs, guards: &'a mut Guards, sleep: &Sleep) -> Self {
        Self { graphs, guards, may_touch_pages: !sleep.is_surveyed }
    }

    /// Borrows a pool's reclaimer, and the holdings that it works on.
    pub(crate) fn of<D: Driver>(pool: &'a mut Locked<D>) -> (Holdings<'a, D>, Self) {
        let State { memory, lanes, graphs, guards, sleep, .. } = &mut *pool.state;
        let holdings = Holdings { shared: pool.shared, scope: pool.scope, memory, lanes };
        (holdings, Self::new(graphs, guards, sleep))
    }

    /// Frees what was held by graphs that are gone, and by lanes that are closed.
    pub(crate) fn reclaim(&mut self, holdings: &mut Holdings<impl Driver>) -> Result<(), Error> {
        let context @ (scope, streams) = holdings.fence_context();
        self.guards.finish((scope, holdings.memory.own_stream()))?;
        forget_graphs(holdings, self.graphs)?;
        self.collect_ordinary(holdings, |lanes, lane| lanes.role(lane) == Some(Role::Closed))?;
        holdings.memory.release_due(context, UNMAPS_PER_MISS)?;
        let mut any_vacated = false;
        for position in holdings.lanes.positions() {
            let lane = holdings.lanes.ordinary()[position];
            if holdings.lanes.role(lane) == Some(Role::Closed) {
                holdings.strip(lane);
                any_vacated |= holdings.vacate_if_empty(lane)?;
            }
        }
        if any_vacated { streams.retire_unused(scope) } else { Ok(()) }
    }

    /// As `reclaim`, and also takes back the freed blocks of every open lane and scratch lane.
    pub(crate) fn reclaim_all(
        &mut self,
        holdings: &mut Holdings<impl Driver>,
    ) -> Result<(), Error> {
        self.reclaim(holdings)?;
        self.collect_ordinary(holdings, |lanes, lane| lanes.role(lane) == Some(Role::Open))?;
        let count = holdings.lanes.scratch(None).len();
        self.collect(holdings, count, |lanes, position| Some(lanes.scratch(None)[position].2))?;
        holdings.memory.release_due(holdings.fence_context(), usize::MAX)
    }

    /// As `reclaim`, and lets go of the streams that nothing needs any more.
    pub(crate) fn tidy_up(&mut self, holdings: &mut Holdings<impl Driver>) -> Result<(), Error> {
        self.reclaim(holdings)?;
        holdings.shared.streams.retire_unused(holdings.scope)
    }

    /// Takes back the freed blocks of one lane.
    pub(crate) fn collect_one(
        &mut self,
        holdings: &mut Holdings<impl Driver>,
        lane: LaneId,
    ) -> Result<(), Error> {
        self.collect(holdings, 1, |_, _| Some(lane))
    }

    /// Takes back the freed blocks of the open and closed lanes that are wanted and have any memory.
    pub(crate) fn collect_ordinary(
        &mut self,
        holdings: &mut Holdings<impl Driver>,
        is_wanted: impl Fn(&LaneTable, LaneId) -> bool,
    ) -> Result<(), Error> {
        self.collect(holdings, holdings.lanes.ordinary().len(), |lanes, position| {
            Some(lanes.ordinary()[position])
                .filter(|&it| !lanes.has_no_memory(it) && is_wanted(lanes, it))
        })
    }

    /// Takes back the freed blocks of the lanes that `lane_at` names, for the positions below `count`.
    /// Each stream that those blocks wait for is polled once.
    fn collect(
        &mut self,
        holdings: &mut Holdings<impl Driver>,
        count: usize,
        lane_at: impl Fn(&LaneTable, usize) -> Option<LaneId>,
    ) -> Result<(), Error> {
        let (mut awaited, mut polled, mut any_waiting) =
            (Awaited::NOTHING, StreamSet::EMPTY, false);
        for position in 0..count {
            let lane = lane_at(holdings.lanes, position);
            if let Some(waiting) = lane.and_then(|lane| self.fence(holdings, lane)) {
                (awaited, any_waiting) = (awaited.and(waiting), true);
            }
        }
        // A block that has passed one stream goes on to wait for the next, which may need a poll too.
        while std::mem::take(&mut any_waiting) {
            holdings.shared.streams.poll(holdings.scope, awaited)?;
            (polled, awaited) = (polled | awaited.streams, Awaited::NOTHING);
            for position in 0..count {
                let Some(lane) = lane_at(holdings.lanes, position) else { continue };
                let Awaited { streams, tick } = self.free_finished(holdings, lane)?;
                awaited = awaited.and(Awaited { streams: streams.without(polled), tick });
            }
            any_waiting = !awaited.streams.is_empty();
        }
        Ok(())
    }

    /// Drains a lane's remote frees, hands the blocks of graphs to those graphs, and gives the other
    /// blocks their tick. Returns what to poll, unless the lane's quarantine is empty.
    fn fence(&mut self, holdings: &mut Holdings<impl Driver>, lane: LaneId) -> Option<Awaited> {
        let (shared, mut awaited) = (holdings.shared, Awaited::NOTHING);
        let core = shared.core(lane);
        let mut heaps = core.drain_all();
        let mut blocks = heaps.quarantine_mut().take_for_graphs();
        if !blocks.is_empty() {
            drop(heaps);
            while let Some(block) = blocks.pop(core.records()) {
                shared.blocks.uses(block.id()).set_lane_number(lane.0);
                settle_with_graphs(holdings, self.graphs, block);
            }
            heaps = core.heaps();
        }
        // The lane may go on freeing meanwhile, and only what is here now is of interest.
        for slice in 0..heaps.quarantine().unfenced_slices().max(1) {
            if slice > 0 {
                heaps = core.claim_again(heaps);
            }
            awaited = awaited.and(core.fence(&mut heaps, &shared.streams, &mut Batch::default()));
        }
        let is_waiting =
            heaps.quarantine().is_waiting() || !heaps.quarantine_mut().for_pool().is_empty();
        let (views, has_shelved) = (std::mem::take(heaps.freed_views()), !heaps.shelf().is_empty());
        core.publish(&heaps);
        holdings.lanes.set_heaps(lane, heaps.owned_bytes(), heaps.used_bytes());
        drop(heaps);
        end_views(holdings, lane, views);
        if has_shelved {
            clear_shelf(holdings, lane);
        }
        is_waiting.then_some(awaited)
    }

    /// Frees the blocks of a lane whose work is known to have finished. Returns what the rest wait for.
    fn free_finished(
        &mut self,
        holdings: &mut Holdings<impl Driver>,
        lane: LaneId,
    ) -> Result<Awaited, Error> {
        let (shared, core) = (holdings.shared, holdings.shared.core(lane));
        let (mut blocks, mut views, awaited, has_shelved) = loop {
            let last = holdings.edit(lane, |heaps| {
                (!core.free_finished(heaps, &shared.streams)).then(|| {
                    let blocks = std::mem::take(heaps.quarantine_mut().for_pool());
                    let has_shelved = !heaps.shelf().is_empty() || !blocks.is_empty();
                    let views = std::mem::take(heaps.freed_views());
                    (blocks, views, heaps.quarantine().awaited(), has_shelved)
                })
            });
            if let Some(last) = last {
                break last;
            }
        };
        let mut result = Ok(awaited);
        while let Some(block) = blocks.pop(core.records()) {
            result = result.and_then(|it| self.check(holdings, &block).map(|()| it));
            if result.is_err() {
                core.heaps().quarantine_mut().for_pool().push(core.records(), block);
                continue;
            }
            core.count_released(&block);
            if shared.blocks.uses(block.id()).has(Flags::DEDICATED) {
                holdings.end_dedicated(lane, block);
            } else {
                holdings.edit(lane, |heaps| {
                    heaps.merge(core.records(), block);
                    views.append(core.records(), std::mem::take(heaps.freed_views()));
                });
            }
        }
        end_views(holdings, lane, views);
        if has_shelved {
            clear_shelf(holdings, lane);
        }
        // A dedicated block's memory is of use to a miss only once the driver has it back.
        result.and_then(|it| holdings.memory.release_due(holdings.fence_context(), 0).map(|()| it))
    }

    /// Checks the guard zones of a block whose work has finished, or discards a view's contents.
    fn check(&mut self, holdings: &Holdings<impl Driver>, block: &OwnedBlock) -> Result<(), Error> {
        let Holdings { shared, scope, memory, .. } = holdings;
        let (record, uses) = (shared.blocks.record(block.id()), shared.blocks.uses(block.id()));
        if !self.may_touch_pages {
            return Ok(());
        }
        if shared.config.checking == Checking::Guards
            && !uses.has(Flags::DEDICATED | Flags::GROWABLE)
        {
            let name_of = |label| lock(&shared.config.labels).short_name(label);
            self.guards.check((scope, memory.own_stream()), &shared.blocks, block, name_of)?;
        } else if uses.has(Flags::VIEW) {
            memory.discard(scope, record.range());
        }
        Ok(())
    }
}

fn clear_shelf(holdings: &mut Holdings<impl Driver>, lane: LaneId) {
    holdings.clear_shelf(lane);
    let views = std::mem::take(holdings.shared.core(lane).heaps().freed_views());
    end_views(holdings, lane, views);
}

/// Takes back the views of a lane's freed blocks, whose parts are in its heap again.
fn end_views(holdings: &mut Holdings<impl Driver>, lane: LaneId, mut blocks: BlockStack) {
    while let Some(block) = blocks.pop(holdings.shared.core(lane).records()) {
        let fence = holdings.fence_behind(lane);
        let rest = match holdings.lanes.role(lane) {
            Some(Role::Scratch(owner)) => Rest::Held(owner, fence),
            _ => Rest::Idle(fence),
        };
        holdings.end_view(lane, block, rest);
    }
}

/// Takes back the remote frees of the open and closed lanes, and of an owner's scratch lanes.
pub(crate) fn drain(holdings: &Holdings<impl Driver>, owner: Option<ScratchOwner>) {
    let lanes = &*holdings.lanes;
    let scratch = owner.iter().flat_map(|&owner| lanes.scratch(Some(owner))).map(|it| it.2);
    for lane in lanes.ordinary().iter().copied().chain(scratch) {
        drop(holdings.shared.core(lane).drain_all());
    }
}

/// Reclaims all that can be. It is an error if checking mode has found an overrun.
pub(crate) fn reclaim_and_report<D: Driver>(pool: &mut Locked<D>) -> Result<(), Error> {
    let (mut holdings, mut reclaimer) = Reclaimer::of(pool);
    reclaimer.reclaim_all(&mut holdings)?;
    holdings.shared.streams.retire_unused(holdings.scope)?;
    reclaimer.guards.take_overrun()
}
