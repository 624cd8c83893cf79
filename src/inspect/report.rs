//! Reading a pool's counters, and walking its blocks.

use std::collections::BTreeMap;
use std::ops::Range;

use arrayvec::ArrayVec;

use super::{BlockInfo, BlockState, Dump};
use crate::backing::{Supply, ViewKind};
use crate::block::{BlockId, Flags, SLICE, Walk};
use crate::driver::Driver;
use crate::error::{Cause, Error, Failure, Limit, Name, OutOfMemory, Pages, Refusal};
use crate::lane::{Class, LaneId};
use crate::meter::Stats;
use crate::pool::{Core, Role, Shared, State};
use crate::sync::lock;

fn complete<D: Driver>(shared: &Shared<D>, stats: Stats) -> Stats {
    let (budget_bytes, floor_bytes) = (shared.budget_bytes(), shared.floor_bytes());
    Stats { budget_bytes, floor_bytes, slots_used: shared.blocks.taken(), ..stats }
}

pub(crate) fn pool_stats<D: Driver>(shared: &Shared<D>) -> Stats {
    complete(shared, shared.counters.stats(shared.lane_counters()))
}

/// The figures of a pool and its descendants. A child that its owner drops meanwhile ends on that
/// owner's thread as ever, so its budget is back when the drop returns.
pub(crate) fn total_stats<D: Driver>(shared: &Shared<D>) -> Result<Stats, Error> {
    shared.cores().iter().for_each(Core::refresh);
    let (watches, mut total) = shared.with_state(|State { children, .. }| {
        let mut own = pool_stats(shared);
        let counted = children.all().filter(|it| it.is_inside && it.pool.is_some());
        own.reserved_bytes -= counted.map(|child| child.bytes).sum::<u64>();
        (children.watches(), own)
    })?;
    for watch in watches {
        let include = |child: &Shared<D>| {
            total_stats(child)
                .map(|stats| total.include_child(stats, child.config.memory.is_inside))
        };
        watch.look(include).transpose()?;
    }
    Ok(total)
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
        let is_closed = |core: &&Core<D>| state.lanes.role(core.id()) != Some(Role::Open);
        shared
            .cores()
            .iter()
            .filter(is_closed)
            .map(|core| lane_stats(core).live_buffers())
            .sum::<u64>()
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

/// A block, as it was at one moment.
struct Seen {
    lane: LaneId,
    range: Range<u64>,
    state: BlockState,
    requested_bytes: u64,
    label: u64,
}

impl Seen {
    fn of<D: Driver>(shared: &Shared<D>, lane: LaneId, block: BlockId, is_free: bool) -> Self {
        let (record, uses) = (shared.blocks.record(block), shared.blocks.uses(block));
        let is_free = is_free || uses.has(Flags::SHELVED);
        let state = match uses.has(Flags::QUARANTINED) {
            _ if is_free => BlockState::Free,
            false => BlockState::Live,
            true if uses.has_graphs() => BlockState::Graph,
            true => BlockState::Pending,
        };
        let (requested_bytes, label) =
            if is_free { (0, 0) } else { (record.requested_bytes(), record.label()) };
        Self { lane, range: record.range(), state, requested_bytes, label }
    }
}

/// The lanes that may have blocks.
fn occupied<'a, D: Driver>(
    shared: &'a Shared<D>,
    state: &State<D>,
) -> impl Iterator<Item = &'a Core<D>> {
    shared.cores().iter().filter(|core| state.lanes.role(core.id()).is_some())
}

/// Shows `see` the blocks in a lane's heaps, except for the parts of views. It holds up the lane for one
/// slice of them at a time, and does not need the pool's lock.
fn walk_heaps<D: Driver>(shared: &Shared<D>, core: &Core<D>, mut see: impl FnMut(Seen)) {
    let mut slice = ArrayVec::<_, SLICE>::new();
    for class in Class::BOTH {
        let (mut walk, mut has_more) = (Walk::default(), true);
        while has_more {
            let heaps = core.heaps();
            has_more = heaps.heap(class).walk(&mut walk, |block, range| {
                if !shared.blocks.uses(block).has(Flags::PART) {
                    let is_free = heaps.heap(class).is_free(block);
                    slice.push(Seen { range, ..Seen::of(shared, core.id(), block, is_free) });
                }
            });
            drop(heaps);
            slice.drain(..).for_each(&mut see);
        }
    }
}

/// Shows `see` every block that a lane has, with a view in place of its parts.
fn walk<D: Driver>(shared: &Shared<D>, state: &State<D>, mut see: impl FnMut(Seen)) {
    for core in occupied(shared, state) {
        core.publish(&core.drain_all());
        walk_heaps(shared, core, &mut see);
    }
    let views = state.memory.views().live().iter().map(|&(_, block)| block);
    for block in views.chain(state.memory.dedicated().map(|(block, _)| block)) {
        let (lane, uses) =
            (LaneId(shared.blocks.uses(block).lane_number()), shared.blocks.uses(block));
        // A view that has been freed has no flags, and the pool has yet to hear of it.
        let heaps = shared.core(lane).heaps();
        let seen =
            uses.has(Flags::VIEW | Flags::DEDICATED).then(|| Seen::of(shared, lane, block, false));
        drop(heaps);
        seen.into_iter().for_each(&mut see);
    }
}

/// The pool's pages and segments. What the views of these blocks show is given at their addresses.
fn pages<D: Driver>(shared: &Shared<D>, state: &State<D>, blocks: &[BlockInfo]) -> Vec<Range<u64>> {
    let memory = &state.memory;
    let mut pages: BTreeMap<_, _> = memory
        .pages()
        .all()
        .iter()
        .flat_map(|it| memory.own_parts(it.range()))
        .map(|it| (it.start, it.end))
        .collect();
    let sparse =
        Vec::from_iter(memory.views().live().iter().filter(|it| it.0.kind == ViewKind::Sparse));
    for range in blocks.iter().map(|block| block.address..block.address + block.bytes) {
        let view = sparse.iter().find(|it| it.0.start == range.start);
        if let Some(&&(_, block)) = view {
            // A resizable slab is shown as if its chunks lay side by side.
            for part in shared.records.parts(block).map(|part| shared.blocks.record(part).range()) {
                memory
                    .pages()
                    .overlapping(&part)
                    .iter()
                    .for_each(|it| _ = pages.remove(&it.range().start));
            }
            pages.extend((!range.is_empty()).then_some((range.start, range.end)));
            continue;
        }
        for alias in memory.views().aliases(&range) {
            let shown = alias.shown(range.end);
            pages.remove(&alias.source);
            pages.extend(
                [
                    (alias.start, alias.end().min(range.end)),
                    (shown.end, alias.source + alias.bytes),
                ]
                .into_iter()
                .filter(|it| it.0 < it.1),
            );
        }
    }
    pages.extend(memory.dedicated().map(|(_, segment)| (segment.start, segment.end)));
    pages.into_iter().map(|(start, end)| start..end).collect()
}

pub(crate) fn dump<D: Driver>(shared: &Shared<D>, state: &State<D>) -> Dump {
    let (mut blocks, labels) = (Vec::new(), lock(&shared.config.labels));
    walk(shared, state, |seen| {
        let is_graphs = seen.state != BlockState::Live
            && matches!(state.lanes.role(seen.lane), Some(Role::Scratch(_)));
        blocks.push(BlockInfo {
            address: seen.range.start,
            bytes: seen.range.end - seen.range.start,
            requested_bytes: seen.requested_bytes,
            state: if is_graphs { BlockState::Graph } else { seen.state },
            stream: Some(shared.core(seen.lane).logged_handle()),
            label: labels.name(seen.label).map(Into::into),
        });
    });
    blocks.extend(state.memory.unowned().runs().iter().map(|run| BlockInfo {
        address: run.start,
        bytes: run.end - run.start,
        requested_bytes: 0,
        state: BlockState::Free,
        stream: None,
        label: None,
    }));
    blocks.sort_by_key(|block| block.address);
    let pages = pages(shared, state, &blocks);
    let children = state.children.all().map(|child| (child.name.clone(), child.bytes)).collect();
    let (name, backing) = (shared.config.name.clone(), shared.config.backing());
    Dump { name, backing, stats: pool_stats(shared), pages, blocks, children }
}

/// Shows `count` the label and the size of each live block. It does not need the pool's lock.
fn count_live<D: Driver>(shared: &Shared<D>, count: &mut dyn FnMut(u64, u64)) {
    for core in shared.cores() {
        walk_heaps(shared, core, |seen| {
            if seen.state == BlockState::Live {
                count(seen.label, seen.range.end - seen.range.start);
            }
        });
    }
    if !shared.blocks.has_any_apart() {
        return;
    }
    // The pool's lists of the blocks that are in no heap are under its lock, but their flags are not.
    for block in shared.blocks.ids() {
        let uses = shared.blocks.uses(block);
        if uses.has(Flags::VIEW | Flags::DEDICATED) && !uses.has(Flags::QUARANTINED) {
            count(shared.blocks.record(block).label(), uses.bytes_apart());
        }
    }
}

/// Completes an error from [`explain`] with the label that holds the most, unless a child holds more.
///
/// This reads every block if the family has labels, so the caller must have released the pool's lock.
pub(crate) fn name_largest_label<D: Driver>(shared: &Shared<D>, mut error: Error) -> Error {
    if !error.is_pending()
        && let Error::OutOfMemory(figures) = &mut error
        && let Some((name, bytes)) =
            lock(&shared.config.labels).largest(|it| count_live(shared, it))
        && bytes > figures.holder_bytes
    {
        (figures.holder, figures.holder_bytes) = (Name::new(name), bytes);
    }
    error
}

/// The child that holds the most.
fn largest_child<D: Driver>(state: &State<D>) -> (Name, u64) {
    let largest = state.children.all().filter(|it| it.bytes > 0).max_by_key(|it| it.bytes);
    largest.map_or_else(Default::default, |child| (Name::new(&child.name), child.bytes))
}

/// Makes an error of a failure. For a refusal, that is the pool's figures and what stood in the way.
/// [`name_largest_label`] completes it.
pub(crate) fn explain<D: Driver>(shared: &Shared<D>, state: &State<D>, failure: Failure) -> Error {
    let Refusal { requested_bytes, needed_bytes, cause, .. } = match failure {
        Failure::Error(error) => return error,
        Failure::Full(table) => return shared.config.capacity_error(table),
        Failure::Refused(refusal) => refusal,
        Failure::Paging => unreachable!("the caller tries again after a job"),
    };
    // Unfinished memory is asked about again and again, and no holder is to blame for it.
    let ((holder, holder_bytes), unfinished_bytes) = match cause {
        Cause::Unfinished(bytes) => (Default::default(), bytes),
        _ => {
            // A block that another thread has freed looks live until its lane takes it back, and only
            // the holder of the pool's lock may do that for the lane.
            occupied(shared, state).for_each(|core| core.publish(&core.drain_all()));
            (largest_child(state), 0)
        }
    };
    let (stats, budget) = (pool_stats(shared), state.memory.budget());
    let room_bytes = if state.memory.supply() == Supply::Nothing { 0 } else { budget.room_bytes() };
    let unused_bytes =
        budget.reserved_bytes().saturating_sub(stats.allocated_bytes + stats.graph_bytes);
    let has_bytes = unused_bytes + room_bytes >= needed_bytes;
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
        budget_bytes: match budget.is_frozen() && !shared.config.memory.is_inside {
            true => budget.limit_bytes(),
            false => budget.limit_bytes() + budget.headroom_bytes(shared.budget_bytes()),
        },
        live_bytes: stats.allocated_bytes,
        pending_bytes: stats.pending_bytes.max(unfinished_bytes),
        graph_bytes: stats.graph_bytes,
        child_bytes: budget.lent_bytes(),
        largest_free_bytes: in_lanes.fold(state.memory.unowned().largest_bytes(), u64::max),
        holder,
        holder_bytes,
        pages: if state.memory.may_map_views() {
            Pages::Move
        } else {
            shared.config.memory.traits.remedy()
        },
    })
}
