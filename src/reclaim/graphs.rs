//! The freed blocks and scratch lanes that graphs hold, and letting go of them.

use std::ops::Range;

use crate::block::{BlockId, Flags, GraphId, OwnedBlock, Walk};
use crate::driver::Driver;
use crate::error::Error;
use crate::graph::{Graphs, ScratchOwner};
use crate::lane::{Class, LaneId};
use crate::meter::Action;
use crate::pool::{Core, Holdings, Role, Shared};

/// The one graph that has used a freed block, and whose scratch that graph uses, if the block was
/// only its temporary: used on its own stream, and holding nothing between launches.
fn scratch_owner<D: Driver>(
    shared: &Shared<D>,
    graphs: &Graphs,
    block: BlockId,
) -> Option<(GraphId, ScratchOwner)> {
    let uses = shared.blocks.uses(block);
    let is_temporary = shared.config.reuses_in_stream_order()
        && !shared.blocks.record(block).has_eager_use()
        && !uses.has(Flags::OTHER_STREAM | Flags::DEDICATED);
    graphs.only_user(uses).filter(|_| is_temporary)
}

/// Decides where a freed block that a graph has used must wait. Its record names its lane.
pub(super) fn settle_with_graphs<D: Driver>(
    Holdings { shared, lanes, .. }: &mut Holdings<D>,
    graphs: &mut Graphs,
    block: OwnedBlock,
) {
    let uses = shared.blocks.uses(block.id());
    let core = shared.core(LaneId(uses.lane_number()));
    let owner = scratch_owner(shared, graphs, block.id()).map(|(_, owner)| Role::Scratch(owner));
    // A scratch lane reuses at once what only its own graph has used, in its stream's order.
    let is_reused = owner == lanes.role(core.id());
    if graphs.holds(uses) && !is_reused {
        return graphs.keep(core.records(), block, owner.is_some());
    }
    log_settled(core, block.id(), matches!(lanes.role(core.id()), Some(Role::Scratch(_))));
    core.count_released(&block);
    forget_owned_uses(shared, &block);
    if is_reused {
        return lanes.edit(core, |heaps| heaps.merge(core.records(), block));
    }
    uses.clear_graphs();
    core.counters().count_quarantined(false, shared.blocks.record(block.id()).bytes());
    core.heaps().put_in_quarantine(core.records(), block);
}

fn log_range<D: Driver>(core: &Core<D>, action: Action, range: Range<u64>) {
    core.log(action, range.start, range.end - range.start);
}

/// Tells the recorder that a block goes back to its lane. A scratch lane keeps the memory, which
/// for a view is at the addresses of its parts.
fn log_settled<D: Driver>(core: &Core<D>, block: BlockId, is_scratch: bool) {
    if !core.is_recorded() {
        return;
    }
    let range = |block| core.records().get(block).range();
    if !is_scratch || core.records().table().uses(block).has(Flags::VIEW) {
        log_range(core, Action::GraphRelease, range(block));
    }
    for part in core.records().parts(block).filter(|_| is_scratch) {
        log_range(core, Action::GraphHold, range(part));
    }
}

/// Tells the recorder that a lane is scratch no longer. A block that graphs have used, and that has
/// yet to be settled, has its own row when it is.
fn log_scratch_closed<D: Driver>(core: &Core<D>) {
    for class in Class::BOTH.into_iter().filter(|_| core.is_recorded()) {
        let (heaps, mut walk) = (core.heaps(), Walk::default());
        while heaps.heap(class).walk(&mut walk, |block, range| {
            if !core.records().table().uses(block).has_graphs() {
                log_range(core, Action::GraphRelease, range);
            }
        }) {}
    }
}

pub(crate) fn forget_owned_uses<D: Driver>(shared: &Shared<D>, block: &OwnedBlock) {
    let uses = shared.blocks.uses(block.id());
    if uses.has(Flags::OWNED_USE) {
        shared.launches().forget_block(block.id());
        uses.remove(Flags::OWNED_USE | Flags::OWNED_WRITE);
    }
}

/// Drops the graphs that are destroyed and idle, and lets go of what only they held.
pub(crate) fn forget_graphs<D: Driver>(
    holdings: &mut Holdings<D>,
    graphs: &mut Graphs,
) -> Result<(), Error> {
    let shared = holdings.shared;
    if graphs.count() == 0 {
        return Ok(());
    }
    let records = &shared.records;
    let polled =
        shared.launches().forget_idle(holdings.scope, |graph| graphs.forget(records, graph));
    graphs.forget_finished(records);
    close_scratch(holdings, graphs);
    let mut blocks = graphs.take_released();
    while let Some(block) = blocks.pop(records) {
        settle_with_graphs(holdings, graphs, block);
    }
    polled
}

/// Closes the scratch lanes whose graphs are all gone.
fn close_scratch<D: Driver>(
    Holdings { shared, lanes, memory, .. }: &mut Holdings<D>,
    graphs: &mut Graphs,
) {
    while let Some(owner) = graphs.pop_ended() {
        while let Some(&(.., lane)) = lanes.scratch(Some(owner)).last() {
            lanes.close(lane);
            log_scratch_closed(shared.core(lane));
            shared.core(lane).counters().set_scratch(false);
        }
        memory.views_mut().end_hold(owner);
    }
}
