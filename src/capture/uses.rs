//! Using blocks inside a capture, whether the graph is owned or foreign.

use super::owned::{self, Participants};
use crate::block::{Access, BlockId, Flags, GraphId, Intent};
use crate::driver::Driver;
use crate::error::Error;
use crate::graph::{Foreign, Graphs, Kind};
use crate::lane::LaneId;
use crate::pool::{Holdings, Locked, Role, Shared};
use crate::reclaim::forget_graphs;
use crate::stream::{User, Waiter};

/// Adds the graph that the caller is capturing on the waiter's stream.
pub(super) fn add_foreign<D: Driver>(
    holdings: &mut Holdings<D>,
    graphs: &mut Graphs,
    waiter: &Waiter<D>,
    id: u64,
) -> Result<GraphId, Error> {
    forget_graphs(holdings, graphs)?;
    let kind = Kind::Foreign(Foreign::new(holdings.scope, &holdings.shared.streams, waiter)?);
    graphs.add(id, kind, |watch| {
        waiter.call(holdings.scope, |scope, stream| scope.watch_graph(stream, watch))
    })
}

/// Whether a graph can still write the scratch memory under a block of `lane`.
pub(crate) fn is_scratch_in_use<D: Driver>(
    pool: &mut Locked<D>,
    lane: LaneId,
    block: BlockId,
) -> Result<bool, Error> {
    let (holdings, graphs) = &mut Holdings::with_graphs(pool);
    forget_graphs(holdings, graphs)?;
    Ok(graphs.holds(holdings.shared.blocks.uses(block))
        || matches!(holdings.lanes.role(lane), Some(Role::Scratch(owner)) if graphs.is_live(owner)))
}

/// Records a use of a block on a stream that is in the capture `id`, and orders it.
pub(crate) fn note_use<D: Driver>(
    pool: &mut Locked<D>,
    block: BlockId,
    waiter: &Waiter<D>,
    id: u64,
    intent: Intent,
) -> Result<(), Error> {
    let (holdings, graphs) = &mut Holdings::with_graphs(pool);
    let graph = match graphs.find(id) {
        Some(graph) => graph,
        None => match Participants::of(holdings.scope, waiter)? {
            Some(participants) => owned::enrol(holdings, graphs, &participants, id, None)?,
            None => add_foreign(holdings, graphs, waiter, id)?,
        },
    };
    let (shared, context, lanes) = (holdings.shared, holdings.fence_context(), &*holdings.lanes);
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
    order_branches(holdings, block, waiter, id, intent)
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
    holdings: &Holdings<D>,
    block: BlockId,
    waiter: &Waiter<D>,
    id: u64,
    intent: Intent,
) -> Result<(), Error> {
    let ((scope, streams), uses) = (holdings.fence_context(), holdings.shared.blocks.uses(block));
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
