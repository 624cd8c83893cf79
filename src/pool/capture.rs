//! Using and allocating blocks inside a capture, whether the graph is owned or foreign.

use super::graph_blocks::{forget_graphs, forget_owned_uses};
use super::owned::{self, Participants};
use super::{Lane, Locked, Role, Shared, State};
use crate::block::{Access, BlockId, Flags, GraphId, Intent, OwnedBlock};
use crate::driver::{Capture, Driver};
use crate::error::Error;
use crate::graph::{Foreign, GraphGroup, Graphs, Kind, ScratchOwner};
use crate::lane::LaneId;
use crate::policy::Request;
use crate::stream::{User, Waiter};

/// The capture that an allocation is part of.
#[derive(Clone, Copy)]
pub(super) struct Captured {
    graph: GraphId,
    pub(super) owner: ScratchOwner,
    /// Whether the buffer is known to outlive the capture, and so must keep off scratch memory.
    pub(super) is_lasting: bool,
}

/// Adds the graph that the caller is capturing on the waiter's stream.
fn add_foreign<D: Driver>(
    pool: &mut Locked<D>,
    waiter: &Waiter<D>,
    id: u64,
) -> Result<GraphId, Error> {
    forget_graphs(pool)?;
    let kind = Kind::Foreign(Foreign::new(pool.scope, &pool.shared.streams, waiter)?);
    pool.state.graphs.add(id, kind, |watch| {
        waiter.call(pool.scope, |scope, stream| scope.watch_graph(stream, watch))
    })
}

/// Joins the capture that a lane's stream is in, for an allocation. A pool joins another's owned
/// capture only at its first use of a buffer, and until then allocates as it would outside.
pub(super) fn join<D: Driver>(
    pool: &mut Locked<D>,
    lane: Lane<D>,
    group: Option<GraphGroup>,
) -> Result<Option<Captured>, Error> {
    let (shared, stream) = (pool.shared, lane.stream_id());
    let waiter = Waiter::local(
        shared.streams.queue(&shared.driver, stream, lane.stream())?,
        User::Known(stream),
    );
    let Capture::Active(id) = pool.scope.capture(waiter.stream)? else { return Ok(None) };
    shared.streams.note_capture(Some(stream), id);
    let graph = match pool.state.graphs.find(id) {
        Some(graph) => graph,
        None if Participants::of(pool.scope, &waiter)?.is_some() => return Ok(None),
        None => add_foreign(pool, &waiter, id)?,
    };
    let graphs = &mut pool.state.graphs;
    let is_lasting = graphs.owned(graph).map(|it| it.is_next_lasting());
    let owner = graphs.join_group(graph, group.filter(|_| is_lasting.is_none()));
    Ok(Some(Captured { graph, owner, is_lasting: is_lasting == Some(true) }))
}

/// The one graph that has used a freed block, and whose scratch that graph uses, if the block was
/// only its temporary: used on its own stream, and holding nothing between launches.
pub(super) fn scratch_owner<D: Driver>(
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

/// A temporary that `lane` handed out before it learned of the capture, if one suits the request.
pub(super) fn reuse_early_block<D: Driver>(
    pool: &mut Locked<D>,
    lane: LaneId,
    captured: Captured,
    &Request { bytes, align, .. }: &Request,
) -> Option<OwnedBlock> {
    let (shared, records) = (pool.shared, &pool.shared.records);
    let suits = |block| {
        let (record, uses) = (records.get(block), shared.blocks.uses(block));
        uses.lane_number() == lane.0
            && !uses.has(Flags::VIEW)
            && (bytes..=2 * bytes).contains(&record.bytes())
            && record.range().start.is_multiple_of(align)
    };
    let block = pool.state.graphs.take_temporary(records, captured.graph, suits)?;
    shared.core(lane).count_released(&block);
    forget_owned_uses(shared, &block);
    shared.blocks.untrack(block.id());
    Some(block)
}

/// Records that a new block of `lane` belongs to a capture.
pub(super) fn note_allocation<D: Driver>(
    pool: &mut Locked<D>,
    lane: LaneId,
    block: BlockId,
    captured: Captured,
) {
    let (shared, State { lanes, graphs, .. }) = (pool.shared, &mut *pool.state);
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

/// Whether a graph can still write the scratch memory under a block of `lane`.
pub(super) fn is_scratch_in_use<D: Driver>(
    pool: &mut Locked<D>,
    lane: LaneId,
    block: BlockId,
) -> Result<bool, Error> {
    forget_graphs(pool)?;
    let State { lanes, graphs, .. } = &*pool.state;
    Ok(graphs.holds(pool.shared.blocks.uses(block))
        || matches!(lanes.role(lane), Some(Role::Scratch(owner)) if graphs.is_live(owner)))
}

/// Records a use of a block on a stream that is in the capture `id`, and orders it.
pub(super) fn note_use<D: Driver>(
    pool: &mut Locked<D>,
    block: BlockId,
    waiter: &Waiter<D>,
    id: u64,
    intent: Intent,
) -> Result<(), Error> {
    let graph = match pool.state.graphs.find(id) {
        Some(graph) => graph,
        None => match Participants::of(pool.scope, waiter)? {
            Some(participants) => owned::enrol(pool, &participants, id, None)?,
            None => add_foreign(pool, waiter, id)?,
        },
    };
    let (shared, context, State { lanes, graphs, .. }) =
        (pool.shared, pool.fence_context(), &mut *pool.state);
    let (record, uses) = (shared.blocks.record(block), shared.blocks.uses(block));
    // What an earlier graph has left in the block is a value to keep, so it is no temporary.
    if uses.has_graphs() && !graphs.holds(uses) {
        record.note_eager_use();
    }
    graphs.hold(graph, block, uses);
    shared.streams.note_capture(waiter.user.known(), id);
    // The lanes of this stream must now check for a capture when they allocate.
    let lanes = waiter.user.known().into_iter().flat_map(|stream| lanes.on_stream(stream));
    lanes.for_each(|lane| shared.core(lane).enter_slow_path());
    if let Some((Kind::Foreign(foreign), relay)) = graphs.kind(graph) {
        // Reading what a buffer has been given can harm no other buffer.
        let is_harmless = intent.access == Some(Access::Read) && record.has_eager_use();
        if shared.config.reuses_in_stream_order() && !is_harmless {
            foreign.put_behind(context, relay, waiter, id, uses.streams())?;
        }
        foreign.note_use(uses, waiter.user.fenced_by(), intent.access);
    } else {
        note_owned_use(shared, graph, block, intent)?;
        graphs.owned(graph).into_iter().for_each(|it| it.held.add(record.range(), intent.access));
    }
    // The two kinds of graph may meet at a block in either order.
    if uses.has(Flags::OWNED_USE) && !uses.replayers().is_empty() {
        let access = if uses.has(Flags::FOREIGN_WRITE) { Access::Write } else { Access::Read };
        shared.launches().note_replayers(block, access, uses.replayers());
    }
    order_branches(pool, block, waiter, id, intent)
}

fn note_owned_use<D: Driver>(
    shared: &Shared<D>,
    graph: GraphId,
    block: BlockId,
    intent: Intent,
) -> Result<(), Error> {
    let uses = shared.blocks.uses(block);
    if uses.has(Flags::ON_SCRATCH) && uses.place_in(graph).is_none() {
        return Err(Error::Invalid(
            "this buffer lies on the scratch memory of an earlier capture, or of an earlier run of this one: allocate it before the capture",
        ));
    }
    // What a graph does with a declared buffer is not known.
    let access = intent.access.unwrap_or(Access::Write);
    uses.insert(if access == Access::Write {
        Flags::OWNED_USE | Flags::OWNED_WRITE
    } else {
        Flags::OWNED_USE
    });
    shared.launches().add_use(graph, block, access, uses.conflicts(Some(access), User::Unknown));
    Ok(())
}

/// Puts the waiter behind the block's conflicting uses on other streams of the capture.
fn order_branches<D: Driver>(
    pool: &Locked<D>,
    block: BlockId,
    waiter: &Waiter<D>,
    id: u64,
    intent: Intent,
) -> Result<(), Error> {
    let ((scope, streams), uses) = (pool.fence_context(), pool.shared.blocks.uses(block));
    let (earlier, mut must_join) = uses.captured_conflicts(intent.access);
    for stream in streams.members(earlier).filter(|&stream| User::Known(stream) != waiter.user) {
        must_join |= !streams.follow_captured(scope, stream, id, waiter)?;
    }
    // A stream that the pool does not hold may be gone by now, but its nodes are in the graph.
    if must_join {
        waiter.call(scope, |scope, stream| scope.join_branches(stream))?;
    }
    uses.note_captured(intent.access, waiter.user);
    Ok(())
}
