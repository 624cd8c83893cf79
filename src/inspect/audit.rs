//! Holding the books of a pool's parts against one another. It changes nothing.

use std::ops::Range;

use super::lane_stats;
use crate::backing::ViewKind;
use crate::block::{ALIGN, BlockId, Flags, Walk};
use crate::driver::Driver;
use crate::lane::Class;
use crate::pool::{Child, Core, Shared, State};

fn bytes_in<'a>(ranges: impl IntoIterator<Item = &'a Range<u64>>) -> u64 {
    ranges.into_iter().map(|range| range.end - range.start).sum()
}

/// Panics, and names the rule, if the books disagree. No other thread may be using the pool.
pub(crate) fn audit<D: Driver>(shared: &Shared<D>, state: &State<D>) {
    let (memory, budget) = (&state.memory, state.memory.budget());
    let mut owned: Vec<_> = memory.unowned().runs().iter().map(|run| run.start..run.end).collect();
    shared.cores().iter().for_each(|core| audit_lane(core, state, &mut owned));
    owned.sort_by_key(|range| range.start);
    assert!(
        owned.windows(2).all(|pair| pair[0].end <= pair[1].start),
        "some bytes have two owners"
    );
    assert!(
        owned.iter().all(|it| it.start < it.end && (it.start | it.end) % ALIGN == 0),
        "a block is empty or misaligned"
    );

    let all = memory.pages().all();
    assert!(
        all.windows(2).all(|pair| pair[0].range().end <= pair[1].range().start),
        "two pages overlap"
    );
    let mut mapped: Vec<_> = all.iter().flat_map(|page| memory.own_parts(page.range())).collect();
    assert!(
        all.iter().all(|page| memory.own_parts(page.range()).next().is_some()),
        "the table has a page of another pool"
    );
    let leased = memory.pages().leased();
    assert!(
        mapped.iter().all(|it| leased.overlapping(it).is_empty()),
        "a child has these bytes too"
    );
    assert_eq!(
        bytes_in(&mapped) + memory.unlisted_bytes(),
        budget.reserved_bytes(),
        "the budget has lost count"
    );
    assert!(
        budget.reserved_bytes() + budget.lent_bytes() <= budget.share_bytes(),
        "the budget is overspent"
    );
    assert!(
        (shared.floor_bytes()..=shared.budget_bytes()).contains(&budget.share_bytes()),
        "a share is under its floor or over its budget"
    );
    assert_eq!(
        state.children.all().map(|child| child.bytes).sum::<u64>(),
        budget.lent_bytes(),
        "a parent has lost count of its children's shares"
    );
    assert_eq!(bytes_in(&owned), bytes_in(&mapped), "some bytes have no owner");
    mapped.dedup_by(|next, run| {
        let joins = run.end == next.start && memory.pages().joins(run.end);
        run.end = if joins { next.end } else { run.end };
        joins
    });
    for range in &owned {
        let run = mapped.get(mapped.partition_point(|run| run.end < range.end));
        assert!(
            run.is_some_and(|run| run.start <= range.start),
            "{range:x?} is not mapped in one piece"
        );
    }

    assert_eq!(
        memory.absent_bytes(),
        memory.absent_sizes(&(0..u64::MAX)).sum::<u64>(),
        "a sleep has lost count of its pages"
    );
    let is_present = joined(owned.into_iter()).iter().all(|run| memory.pages().is_present(run));
    assert!(is_present || shared.check_awake().is_err(), "a pool that is awake lacks a page");

    audit_views(shared, state);
    state.children.all().for_each(audit_entry);
}

/// A child's entry in its parent's list agrees with the child's own books.
fn audit_entry<D: Driver>(entry: &Child<D>) {
    let Some(child) = entry.pool.as_ref().and_then(|it| it.keep()) else { return };
    _ = child.with_state(|State { memory, sleep, .. }| {
        let share_bytes = memory.budget().share_bytes();
        let (least_bytes, lingering_bytes) = match &sleep.contents {
            Some(contents) => (memory.held_bytes(), memory.resident_bytes(&contents.own)),
            None => (share_bytes, 0),
        };
        assert!((least_bytes..=share_bytes).contains(&entry.bytes), "a child's entry is wrong");
        assert_eq!(entry.lingering_bytes, lingering_bytes, "a parent has lost lingering pages");
    });
}

/// Every mapping shows a page of the pool, and every view that has a block owns just what it shows.
fn audit_views<D: Driver>(shared: &Shared<D>, state: &State<D>) {
    let (views, pages) = (state.memory.views(), state.memory.pages());
    let aliases = views.all_aliases();
    assert!(aliases.windows(2).all(|pair| pair[0].end() <= pair[1].start), "two mappings overlap");
    for alias in aliases {
        let page = pages.inside(&(alias.source..alias.source + alias.bytes));
        assert!(
            page.len() == 1 && page[0].bytes() == alias.bytes,
            "a view shows a page that is gone"
        );
    }
    for &(ref view, block) in
        views.live().iter().filter(|it| shared.blocks.uses(it.1).has(Flags::VIEW))
    {
        let range = shared.blocks.record(block).range();
        let parts = shared.records.parts(block).map(|part| shared.blocks.record(part).range());
        if view.kind == ViewKind::Sparse {
            let open = views
                .aliases(&(view.start..view.start + view.room_bytes()))
                .iter()
                .filter(|it| it.is_open);
            let mut shown = Vec::from_iter(open.map(|alias| alias.shown(u64::MAX)));
            shown.sort_by_key(|range| range.start);
            shown.dedup();
            let shown = joined(shown.into_iter());
            let is_shown = |part: Range<u64>| {
                shown.iter().any(|it| it.start <= part.start && part.end <= it.end)
            };
            assert!({ parts }.all(is_shown), "a slab owns bytes that it does not show");
            continue;
        }
        let covered = views.aliases(&range).iter().try_fold(range.start, |end, alias| {
            (alias.start == end && alias.is_open).then(|| alias.end())
        });
        assert!(covered >= Some(range.end), "a view lacks a page");
        let shown = views.aliases(&range).iter().map(|alias| alias.shown(range.end));
        assert_eq!(joined(shown), joined(parts), "a view shows bytes that it does not own");
    }
}

/// The ranges in order, with those that touch made one.
fn joined(ranges: impl Iterator<Item = Range<u64>>) -> Vec<Range<u64>> {
    let mut ranges: Vec<_> = ranges.collect();
    ranges.sort_by_key(|range| range.start);
    ranges.dedup_by(|next, run| (run.end == next.start).then(|| run.end = next.end).is_some());
    ranges
}

/// Adds the blocks of the lane's heaps to `owned`.
fn audit_lane<D: Driver>(core: &Core<D>, state: &State<D>, owned: &mut Vec<Range<u64>>) {
    let (heaps, blocks, first) = (core.heaps(), core.records().table(), owned.len());
    let mut used = Vec::new();
    for class in Class::BOTH {
        let (mut walk, mut ids) = (Walk::default(), Vec::new());
        while heaps.heap(class).walk(&mut walk, |block, _| ids.push(block)) {}
        for block in ids {
            let record = blocks.record(block);
            owned.push(record.range());
            if heaps.heap(class).is_free(block) {
                assert!(
                    record.is_unmarked() && blocks.uses(block).streams().is_empty(),
                    "a free block has uses"
                );
            } else {
                let is_part = blocks.uses(block).has(Flags::PART);
                assert!(!is_part || class == Class::Large, "a view's part is in the small heap");
                assert_eq!(Class::holding(record), class, "a block names the wrong heap");
                used.push(block);
            }
        }
    }
    let listed_bytes = state.lanes.role(core.id()).map_or(0, |_| state.lanes.heap_bytes(core.id()));
    assert_eq!(
        [heaps.owned_bytes(), listed_bytes],
        [bytes_in(&owned[first..]); 2],
        "a lane's size is wrong"
    );
    assert_eq!(
        heaps.used_bytes(),
        used.iter().map(|&it| blocks.record(it).bytes()).sum(),
        "a lane's use is wrong"
    );

    // Each block that is not free is out, or is in quarantine or on the shelf, or is kept by a graph.
    let is_here = |&block: &BlockId| blocks.uses(block).lane_number() == core.id().0;
    let bytes_of = |ids: &[BlockId]| ids.iter().map(|&it| blocks.record(it).bytes()).sum::<u64>();
    let dedicated: Vec<_> = state.memory.dedicated().map(|it| it.0).filter(is_here).collect();
    let views = state.memory.views().live().iter().map(|it| it.1).filter(is_here);
    let views: Vec<_> = views.filter(|&it| blocks.uses(it).has(Flags::VIEW)).collect();
    let (parts, mut used): (Vec<_>, Vec<_>) =
        used.into_iter().partition(|&it| blocks.uses(it).has(Flags::PART));
    assert_eq!(bytes_of(&parts), bytes_of(&views), "a part has no view");
    let dedicated_bytes = bytes_of(&dedicated);
    used.extend(dedicated.into_iter().chain(views));
    let in_graphs = state.graphs.stacks().flat_map(|it| it.ids(core.records())).filter(is_here);
    let mut freed: Vec<_> = in_graphs.chain(heaps.quarantine().ids(core.records())).collect();
    freed.extend(heaps.shelf().ids(core.records()));
    let (mut flagged, out): (Vec<_>, Vec<_>) =
        used.into_iter().partition(|&it| blocks.uses(it).has(Flags::QUARANTINED | Flags::SHELVED));
    freed.sort_unstable();
    flagged.sort_unstable();
    assert_eq!(freed, flagged, "a freed block is lost");
    assert_eq!(core.buffers_out(&heaps), out.len(), "a lane has lost count of its buffers");
    assert_eq!(
        lane_stats(core).reserved_bytes,
        listed_bytes + dedicated_bytes,
        "a lane's statistics are wrong"
    );
}
