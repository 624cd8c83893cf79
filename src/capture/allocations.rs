//! Allocating blocks inside a capture, whether the graph is owned or foreign.

use super::owned::Participants;
use super::uses::add_foreign;
use crate::block::{Access, BlockId, Flags, GraphId, OwnedBlock};
use crate::driver::{Capture, Driver};
use crate::error::Error;
use crate::graph::{GraphGroup, Graphs, ScratchOwner};
use crate::lane::LaneId;
use crate::policy::Request;
use crate::pool::{Holdings, Lane, Role};
use crate::reclaim::forget_owned_uses;
use crate::stream::{User, Waiter};

/// The capture that an allocation is part of.
#[derive(Clone, Copy)]
pub(crate) struct Captured {
    graph: GraphId,
    pub(crate) owner: ScratchOwner,
    /// Whether the buffer is known to outlive the capture, and so must keep off scratch memory.
    pub(crate) is_lasting: bool,
}

/// Joins the capture that a lane's stream is in, for an allocation. A pool joins another's owned
/// capture only at its first use of a buffer, and until then allocates as it would outside.
pub(crate) fn join<D: Driver>(
    holdings: &mut Holdings<D>,
    graphs: &mut Graphs,
    lane: Lane<D>,
    group: Option<GraphGroup>,
) -> Result<Option<Captured>, Error> {
    let (shared, stream) = (holdings.shared, lane.stream_id());
    let waiter = Waiter::local(
        shared.streams.queue(&shared.driver, stream, lane.stream())?,
        User::Known(stream),
    );
    let Capture::Active(id) = holdings.scope.capture(waiter.stream)? else { return Ok(None) };
    shared.streams.note_capture(Some(stream), id);
    let graph = match graphs.find(id) {
        Some(graph) => graph,
        None if Participants::of(holdings.scope, &waiter)?.is_some() => return Ok(None),
        None => add_foreign(holdings, graphs, &waiter, id)?,
    };
    let is_lasting = graphs.owned(graph).map(|it| it.is_next_lasting());
    let owner = graphs.join_group(graph, group.filter(|_| is_lasting.is_none()));
    Ok(Some(Captured { graph, owner, is_lasting: is_lasting == Some(true) }))
}

/// A temporary that `lane` handed out before it learned of the capture, if one suits the request.
pub(crate) fn reuse_early_block<D: Driver>(
    holdings: &mut Holdings<D>,
    graphs: &mut Graphs,
    lane: LaneId,
    captured: Captured,
    &Request { bytes, align, .. }: &Request,
) -> Option<OwnedBlock> {
    let (shared, records) = (holdings.shared, &holdings.shared.records);
    let suits = |block| {
        let (record, uses) = (records.get(block), shared.blocks.uses(block));
        uses.lane_number() == lane.0
            && !uses.has(Flags::VIEW)
            && (bytes..=2 * bytes).contains(&record.bytes())
            && record.range().start.is_multiple_of(align)
    };
    let block = graphs.take_temporary(records, captured.graph, suits)?;
    shared.core(lane).count_released(&block);
    forget_owned_uses(shared, &block);
    shared.blocks.untrack(block.id());
    Some(block)
}

/// Records that a new block of `lane` belongs to a capture.
pub(crate) fn note_allocation<D: Driver>(
    holdings: &mut Holdings<D>,
    graphs: &mut Graphs,
    lane: LaneId,
    block: BlockId,
    captured: Captured,
) {
    let Holdings { shared, lanes, .. } = holdings;
    let (uses, stream) = (shared.blocks.uses(block), lanes.stream(lane));
    graphs.hold(captured.graph, block, uses);
    if let Some(owned) = graphs.owned(captured.graph) {
        uses.set_allocated_in(captured.graph, owned.push(block));
    }
    if shared.config.reuses_in_stream_order() {
        uses.add_writer(stream);
        // Until a scratch lane has had a free, its memory is new to the graph.
        let is_new = matches!(lanes.role(lane), Some(Role::Scratch(_)))
            && shared.core(lane).heaps().returned() == lanes.returned_before(lane);
        if !is_new && !captured.is_lasting {
            uses.insert(Flags::ON_SCRATCH);
            // Other branches must come after what this one did with the block's last owner.
            uses.note_captured(Some(Access::Write), User::Known(stream));
        }
    }
    shared.blocks.record(block).set_tracked(true);
}
