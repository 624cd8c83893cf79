//! Holding the books of a pool's parts against one another. It changes nothing.

use std::ops::Range;

use super::lane_stats;
use crate::block::{ALIGN, Flags};
use crate::driver::Driver;
use crate::lane::Class;
use crate::pool::{Core, Shared, State};

fn bytes_in<'a>(ranges: impl IntoIterator<Item = &'a Range<u64>>) -> u64 {
    ranges.into_iter().map(|range| range.end - range.start).sum()
}

/// Panics, and names the rule, if the books disagree. No other thread may be using the pool.
pub(crate) fn audit<D: Driver>(shared: &Shared<D>, state: &State<D>) {
    let (memory, budget) = (state.memory(), state.memory().budget());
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
    let mut mapped: Vec<_> =
        all.iter().filter(|page| !page.has_moved()).map(|page| page.range()).collect();
    assert_eq!(
        bytes_in(&mapped) + memory.unlisted_bytes(),
        budget.reserved_bytes(),
        "the budget has lost count"
    );
    assert!(
        budget.reserved_bytes() + budget.lent_bytes() <= budget.limit_bytes(),
        "the budget is overspent"
    );

    // The pages outside the pool's own addresses are those of growable blocks.
    let addresses = memory.pages().addresses();
    mapped.retain(|page| addresses.is_empty() || addresses.contains(&page.start));
    let in_children = state.children().bytes() - budget.lent_bytes();
    assert_eq!(bytes_in(&owned) + in_children, bytes_in(&mapped), "some bytes have no owner");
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

    for (position, entry) in state.quarantine().all().enumerate() {
        assert_eq!(
            state.quarantine().find(&shared.blocks, entry.block),
            Some(position),
            "the quarantine has lost a block"
        );
        assert!(
            shared.blocks.uses(entry.block).has(Flags::QUARANTINED),
            "a live block is in quarantine"
        );
    }
}

/// Adds the blocks of the lane's heaps to `owned`.
fn audit_lane<D: Driver>(core: &Core<D>, state: &State<D>, owned: &mut Vec<Range<u64>>) {
    let (heaps, blocks, first) = (core.heaps(), core.records().table(), owned.len());
    let mut used = Vec::new();
    for class in Class::BOTH {
        for block in heaps.heap(class).blocks() {
            let record = blocks.record(block);
            owned.push(record.range());
            if heaps.heap(class).is_free(block) {
                assert!(
                    !record.is_tracked() && blocks.uses(block).streams().is_empty(),
                    "a free block has uses"
                );
            } else {
                assert_eq!(heaps.class_of(record.bytes()), class, "a block is in the wrong heap");
                used.push(block);
            }
        }
    }
    let listed_bytes =
        state.lanes().role(core.id()).map_or(0, |_| state.lanes().heap_bytes(core.id()));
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

    // Each block that is not free is out, or is in quarantine or on its way there.
    let in_heaps = used.len();
    used.extend(
        state
            .memory()
            .dedicated()
            .map(|it| it.0)
            .filter(|&it| blocks.uses(it).lane_number() == core.id().0),
    );
    let dedicated_bytes: u64 = used[in_heaps..].iter().map(|&it| blocks.record(it).bytes()).sum();
    let in_quarantine =
        state.quarantine().all().filter(|entry| entry.lane == core.id()).map(|entry| entry.block);
    let mut freed: Vec<_> = in_quarantine.chain(heaps.tracked().ids(core.records())).collect();
    let (mut flagged, out): (Vec<_>, Vec<_>) =
        used.into_iter().partition(|&it| blocks.uses(it).has(Flags::QUARANTINED));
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
