//! Holding the pool's statistics, dumps and refusals against what the program and the device know.

use std::ops::Range;

use cupool::sim::Sim;
use cupool::{ALIGN, Backing, BlockState, Checking, Dump, Error, Pool};

use super::{World, note};

pub fn bytes_in(range: &Range<u64>) -> u64 {
    range.end - range.start
}

/// Joins ranges that are in order, where they touch.
fn joined(ranges: impl Iterator<Item = Range<u64>>) -> Vec<Range<u64>> {
    let mut runs: Vec<_> = ranges.filter(|range| !range.is_empty()).collect();
    runs.dedup_by(|next, run| {
        assert!(run.end <= next.start, "{run:x?} overlaps {next:x?}");
        let touches = run.end == next.start;
        run.end = if touches { next.end } else { run.end };
        touches
    });
    runs
}

/// The runs of the blocks whose states are wanted.
pub fn blocks(dump: &Dump, is_wanted: impl Fn(BlockState) -> bool) -> Vec<Range<u64>> {
    let wanted = dump.blocks.iter().filter(|block| is_wanted(block.state));
    joined(wanted.map(|block| block.address..block.address + block.bytes))
}

/// Whether a pool is the child of a fixed pool, and so lives in its parent's memory.
pub fn is_inside(pool: &Pool<Sim>) -> bool {
    pool.backing() == Backing::Region
}

/// What a pool has from the driver. A fixed pool's `reserved_bytes` also counts what its children have of it.
pub fn own_bytes(pool: &Pool<Sim>) -> u64 {
    let (children, shares) = (pool.children().unwrap(), pool.dump().unwrap().children);
    let inside = children.iter().zip(shares).filter(|(child, _)| is_inside(child));
    pool.stats().reserved_bytes - inside.map(|(_, share)| share.1).sum::<u64>()
}

/// The largest request that a pool must serve, given its `free` runs: the wholly free pages and the unspent floor
/// if it `can_move` pages, and otherwise the longest run. The device has `device_bytes`, in pages of `unit_bytes`.
pub fn servable_bytes(
    dump: &Dump,
    free: &[Range<u64>],
    (backing, can_move): (Backing, bool),
    sim: &Sim,
    (device_bytes, unit_bytes): (u64, u64),
) -> u64 {
    let common =
        |a: &Range<u64>, b: &Range<u64>| a.end.min(b.end).saturating_sub(a.start.max(b.start));
    let longest_in =
        |page: &Range<u64>| free.iter().map(|run| common(run, page)).max().unwrap_or(0);
    if backing != Backing::Virtual {
        return dump.pages.iter().map(longest_in).max().unwrap_or(0);
    } else if !can_move {
        return longest_in(&(0..u64::MAX));
    }
    // A dump lists the two parts of a page apart, if a view shows only the first.
    let is_whole = |page: &&Range<u64>| sim.physical(page.start, bytes_in(page))[0].is_whole;
    let free_pages =
        dump.pages.iter().filter(|page| longest_in(page) == bytes_in(page)).filter(is_whole);
    let stats = dump.stats;
    let unspent_bytes = stats.floor_bytes.saturating_sub(stats.child_bytes + stats.reserved_bytes);
    let growth_bytes = unspent_bytes.min(device_bytes - sim.used_bytes());
    free_pages.map(bytes_in).sum::<u64>() + growth_bytes - growth_bytes % unit_bytes
}

impl World {
    pub(super) fn check_books(&self) {
        note!(self, "check the books");
        let driver_bytes: u64 = (0..self.members.len()).map(|it| self.check_member(it)).sum();
        (0..self.members.len()).for_each(|member| self.check_family(member));
        let pinned_bytes = self.pinned.as_ref().map_or(0, |it| it.pool().stats().reserved_bytes);
        // A pass-through buffer is counted with its rounding, and allocated without.
        let live = self.sim.live();
        let rounding_bytes = if self.is_pass_through() { live.segments as u64 * ALIGN } else { 0 };
        let all_bytes = driver_bytes + pinned_bytes;
        assert!((live.bytes..=live.bytes + rounding_bytes).contains(&all_bytes), "{live:?}");
        assert!(driver_bytes <= self.settings.budget_bytes);
        // Taking memory back into a reservation needs slots, like any other change to a heap.
        let has_slots = !matches!(self.settings.tight, Some(("blocks", _)));
        for open in self.lanes.iter().filter(|_| has_slots) {
            assert!(
                open.lane.stats().reserved_bytes >= open.reserved_bytes.get(),
                "a reservation is gone"
            );
        }
    }

    /// Returns what the pool has from the driver.
    fn check_member(&self, member: usize) -> u64 {
        let pool = &self.members[member].pool;
        let (dump, stats) = (pool.dump().unwrap(), pool.stats());
        note!(self, "{dump:#}");
        let items = || self.items.iter().filter(|item| item.member == member && item.bytes() > 0);
        let paged = self.paged.iter().filter(|_| member == 0);
        let sizes = (items().map(|item| (item.bytes(), item.allocated_bytes())))
            .chain(paged.map(|paged| (paged.bytes, paged.allocated_bytes)));
        assert_eq!(stats.live_buffers(), sizes.clone().count() as u64);
        assert_eq!(stats.requested_bytes, sizes.clone().map(|(bytes, _)| bytes).sum());
        assert_eq!(stats.allocated_bytes, sizes.map(|(_, allocated)| allocated).sum());
        assert!(stats.peak_requested_bytes >= stats.requested_bytes);
        assert!(stats.peak_reserved_bytes >= stats.reserved_bytes);
        let child = self.members.get(member + 1).map(|child| &child.pool);
        assert_eq!(pool.is_asleep(), self.is_asleep(member));

        let total = |state| blocks(&dump, |other| other == state).iter().map(bytes_in).sum::<u64>();
        assert_eq!(total(BlockState::Live), stats.allocated_bytes);
        assert_eq!(total(BlockState::Pending), stats.pending_bytes);
        assert!(total(BlockState::Graph) <= stats.graph_bytes);
        let live = blocks(&dump, |state| state == BlockState::Live);
        for range in items().filter_map(|item| item.range()) {
            assert!(live.iter().any(|run| run.start <= range.start && range.end <= run.end));
        }
        // Only memory on its way back to the driver, or on a page that another pool shares, is in no block.
        let shares_pages = is_inside(pool) || child.is_some_and(is_inside);
        if !shares_pages && !self.members[member].had_exportable && !self.is_pass_through() {
            assert_eq!(blocks(&dump, |_| true), joined(dump.pages.iter().cloned()));
        }
        own_bytes(pool)
    }

    /// Checks what a pool says of its descendants.
    fn check_family(&self, member: usize) {
        let (pool, child) = (&self.members[member].pool, self.members.get(member + 1));
        let listed: Vec<_> = pool.children().unwrap().iter().map(Pool::stats).collect();
        assert_eq!(listed, Vec::from_iter(child.map(|child| child.pool.stats())));

        let least_bytes = match child {
            Some(child) if child.pool.is_asleep() => self.needed_bytes(member + 1),
            _ => listed.first().map_or(0, |child| child.floor_bytes),
        };
        let budget_bytes = listed.first().map_or(0, |child| child.budget_bytes);
        assert!((least_bytes..=budget_bytes).contains(&pool.stats().child_bytes));

        let (total, line) = (pool.total_stats().unwrap(), &self.members[member..]);
        let all = || line.iter().map(|it| it.pool.stats());
        assert_eq!(total.requested_bytes, all().map(|it| it.requested_bytes).sum());
        assert_eq!(total.live_buffers(), all().map(|it| it.live_buffers()).sum());
        assert_eq!(total.reserved_bytes, line.iter().map(|it| own_bytes(&it.pool)).sum());
        assert_eq!(total.sleeping_bytes, all().map(|it| it.sleeping_bytes).sum());
    }

    /// How much of its parent's budget a sleeping child cannot give back.
    pub(super) fn needed_bytes(&self, member: usize) -> u64 {
        let pool = &self.members[member].pool;
        own_bytes(pool) + pool.stats().child_bytes
    }

    fn is_pass_through(&self) -> bool {
        self.settings.checking == Checking::PassThrough
    }

    /// The largest request that the contract says must succeed now: the wholly free pages and the
    /// unspent budget if it can have views, and otherwise the longest free run.
    pub(super) fn promised_bytes(&self, member: usize) -> u64 {
        let (settings, pool) = (&self.settings, &self.members[member].pool);
        let has_reservation = self.lanes.iter().any(|open| open.reserved_bytes.get() > 0);
        if !settings.take_from_lanes
            || settings.checking != Checking::Off
            || has_reservation
            || self.is_asleep(member)
            || !self.recordings.is_empty()
        {
            return 0;
        }
        let dump = pool.dump().unwrap();
        let can_wait = !settings.is_host_visible() && !self.members[member].had_exportable;
        let is_free =
            |state| state == BlockState::Free || (can_wait && state == BlockState::Pending);
        let free = blocks(&dump, is_free);
        servable_bytes(
            &dump,
            &free,
            (pool.backing(), !pool.is_fixed()),
            &self.sim,
            (settings.device_bytes, settings.unit_bytes),
        )
    }

    /// Whether `error` rightly says that there are no `bytes` more.
    pub(super) fn is_short_of(&self, error: Error, member: usize, bytes: u64) -> bool {
        matches!(error, Error::OutOfMemory(_)) && self.is_out_of_bytes(member, bytes, ALIGN)
    }

    /// Whether the pool was right to refuse a request.
    pub(super) fn is_out_of_bytes(&self, member: usize, bytes: u64, align: u64) -> bool {
        let pool = &self.members[member].pool;
        let can_move = pool.backing() == Backing::Virtual && !pool.is_fixed();
        let padding_bytes = if can_move { 0 } else { align - ALIGN };
        let is_right =
            self.has_fault_struck() || bytes + padding_bytes > self.promised_bytes(member);
        if !is_right {
            note!(self, "{:#}", pool.dump().unwrap());
        }
        is_right
    }
}
