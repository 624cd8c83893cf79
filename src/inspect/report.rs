//! Reading a pool's counters, and walking its blocks.

use super::{BlockInfo, BlockState, Dump};
use crate::backing::Supply;
use crate::block::{BlockId, Flags};
use crate::driver::Driver;
use crate::error::{Error, Limit, Name, OutOfMemory, Pages};
use crate::lane::{Class, LaneId};
use crate::meter::Stats;
use crate::policy::Cause;
use crate::pool::{Core, Failure, Refusal, Role, Shared, State};
use crate::sync::lock;

fn complete<D: Driver>(shared: &Shared<D>, stats: Stats) -> Stats {
    Stats { budget_bytes: shared.config.budget_bytes, slots_used: shared.blocks.taken(), ..stats }
}

pub(crate) fn pool_stats<D: Driver>(shared: &Shared<D>) -> Stats {
    complete(shared, shared.counters.stats(shared.lane_counters()))
}

/// The figures of a lane's entry since the pool was built.
pub(crate) fn lane_stats<D: Driver>(core: &Core<D>) -> Stats {
    complete(core.pool(), core.pool().counters.complete(core.counters().stats()))
}

pub(crate) fn reset_peaks<D: Driver>(shared: &Shared<D>) {
    for core in shared.cores().iter().filter(|_| shared.check_not_forked().is_ok()) {
        core.edit(|_| core.counters().reset_peaks());
    }
    shared.counters.reset_peaks();
}

/// The error for closing a pool that has so many other references.
pub(crate) fn in_use<D: Driver>(shared: &Shared<D>, references: usize) -> Error {
    // A buffer has a reference of its own unless its lane is open.
    let own_references = shared.with_state(|state| {
        let lanes = state.lanes().with_role(|role| role != Role::Open);
        lanes.map(|lane| lane_stats(shared.core(lane)).live_buffers()).sum::<u64>()
    });
    let stats = pool_stats(shared);
    own_references.map_or_else(
        |error| error,
        |own| Error::InUse {
            buffers: stats.live_buffers(),
            bytes: stats.requested_bytes,
            handles: references.saturating_sub(own as usize),
        },
    )
}

/// Shows `see` every block that a lane has, holding up each lane in turn.
fn walk<D: Driver>(
    shared: &Shared<D>,
    state: &State<D>,
    mut see: impl FnMut(LaneId, BlockId, BlockState),
) {
    let state_of = |block| match shared.blocks.uses(block) {
        uses if !uses.has(Flags::QUARANTINED) => BlockState::Live,
        uses if uses.has_graphs() => BlockState::Graph,
        _ => BlockState::Pending,
    };
    for core in shared.cores() {
        core.edit(|heaps| {
            core.drain(heaps, usize::MAX);
            for heap in Class::BOTH.map(|class| heaps.heap(class)) {
                for block in heap.blocks() {
                    see(
                        core.id(),
                        block,
                        if heap.is_free(block) { BlockState::Free } else { state_of(block) },
                    );
                }
            }
        });
    }
    for (block, _) in state.memory().dedicated() {
        see(LaneId(shared.blocks.uses(block).lane_number()), block, state_of(block));
    }
}

pub(crate) fn dump<D: Driver>(shared: &Shared<D>, state: &State<D>) -> Dump {
    let (mut blocks, labels) = (Vec::new(), lock(&shared.config.labels));
    walk(shared, state, |lane, block, block_state| {
        let (record, is_free) = (shared.blocks.record(block), block_state == BlockState::Free);
        let is_graphs = block_state != BlockState::Live
            && matches!(state.lanes().role(lane), Some(Role::Scratch(_)));
        blocks.push(BlockInfo {
            address: record.range().start,
            bytes: record.bytes(),
            requested_bytes: if is_free { 0 } else { record.requested_bytes() },
            state: if is_graphs { BlockState::Graph } else { block_state },
            stream: Some(shared.core(lane).logged_handle()),
            label: labels.name(record.label()).filter(|_| !is_free).map(Into::into),
        });
    });
    blocks.extend(state.memory().unowned().runs().iter().map(|run| BlockInfo {
        address: run.start,
        bytes: run.end - run.start,
        requested_bytes: 0,
        state: BlockState::Free,
        stream: None,
        label: None,
    }));
    blocks.sort_by_key(|block| block.address);
    let mapped = state
        .memory()
        .pages()
        .all()
        .iter()
        .filter(|page| !page.has_moved())
        .map(|page| page.range());
    let mut pages: Vec<_> =
        mapped.chain(state.memory().dedicated().filter_map(|(_, segment)| segment)).collect();
    pages.sort_by_key(|page| page.start);
    let children = state.children().all().map(|(name, bytes)| (name.into(), bytes)).collect();
    let (name, backing) = (shared.config.name.clone(), shared.config.memory.traits.backing);
    Dump { name, backing, stats: pool_stats(shared), pages, blocks, children }
}

/// The label or child that holds the most.
fn largest_holder<D: Driver>(shared: &Shared<D>, state: &State<D>) -> (Name, u64) {
    let mut labels = lock(&shared.config.labels);
    let label = labels.largest(|count| {
        walk(shared, state, |_, block, block_state| {
            if block_state == BlockState::Live {
                count(shared.blocks.record(block).label(), shared.blocks.record(block).bytes());
            }
        });
    });
    let holders = label.into_iter().chain(state.children().all()).filter(|&(_, bytes)| bytes > 0);
    holders
        .max_by_key(|&(_, bytes)| bytes)
        .map_or_else(Default::default, |(name, bytes)| (Name::new(name), bytes))
}

/// Makes an error of a failure. For a refusal, that is the pool's figures and what stood in the way.
pub(crate) fn explain<D: Driver>(shared: &Shared<D>, state: &State<D>, failure: Failure) -> Error {
    let Refusal { requested_bytes, needed_bytes, cause } = match failure {
        Failure::Error(error) => return error,
        Failure::Refused(refusal) => refusal,
    };
    // Unfinished memory is asked about again and again, and no holder is to blame for it.
    let ((holder, holder_bytes), unfinished_bytes) = match cause {
        Cause::Unfinished(bytes) => (Default::default(), bytes),
        _ => (largest_holder(shared, state), 0),
    };
    let (stats, budget, child_bytes) =
        (pool_stats(shared), state.memory().budget(), state.children().bytes());
    let unused_bytes =
        budget.reserved_bytes().saturating_sub(stats.allocated_bytes + stats.graph_bytes);
    let has_bytes =
        unused_bytes + budget.room_bytes() >= needed_bytes + (child_bytes - budget.lent_bytes());
    let in_lanes = shared.cores().iter().map(|core| lane_stats(core).largest_free_bytes);
    Error::OutOfMemory(OutOfMemory {
        pool: Name::new(&shared.config.name),
        limit: match cause {
            Cause::Unfinished(_) => Limit::Pending,
            Cause::Device => Limit::Device,
            Cause::Capture => Limit::Capture,
            Cause::NoRoom if has_bytes => Limit::Fragmentation,
            Cause::NoRoom | Cause::Oversized => Limit::Budget,
        },
        requested_bytes,
        budget_bytes: if budget.is_frozen() {
            budget.reserved_bytes() + budget.lent_bytes()
        } else {
            budget.limit_bytes()
        },
        live_bytes: stats.allocated_bytes,
        pending_bytes: stats.pending_bytes.max(unfinished_bytes),
        graph_bytes: stats.graph_bytes,
        child_bytes,
        largest_free_bytes: in_lanes.fold(state.memory().unowned().largest_bytes(), u64::max),
        holder,
        holder_bytes,
        pages: if state.memory().supply() == Supply::Pages {
            Pages::Move
        } else {
            shared.config.memory.physical.remedy()
        },
    })
}
