//! Holding the family's statistics against what the program and the device know.

use cupool::sim::Sim;
use cupool::{Backing, BlockState, Checking, Pool};

use super::World;
use crate::models::pool::{blocks, bytes_in, is_inside, own_bytes, servable_bytes};

/// What a child has of its parent's budget.
pub fn share_bytes(parent: &Pool<Sim>, name: &str) -> u64 {
    parent.dump().unwrap().children.iter().find(|it| it.0 == name).unwrap().1
}

impl World {
    /// Every pool that is alive, also those whose handles the program has dropped.
    pub(super) fn family(&self) -> Vec<Pool<Sim>> {
        let mut pools = vec![self.members[0].handles.as_ref().unwrap().pool.clone()];
        let mut next = 0;
        while let Some(pool) = pools.get(next) {
            pools.extend(pool.children().unwrap());
            next += 1;
        }
        pools
    }

    pub(super) fn parent_of(&self, member: usize) -> Option<Pool<Sim>> {
        let name = self.members[member].parent.as_ref()?;
        self.family().into_iter().find(|it| it.name() == name)
    }

    pub(super) fn check_books(&self) {
        let family = self.family();
        family.iter().for_each(Pool::audit);
        family.iter().for_each(check_shares);
        let reserved_bytes = family.iter().map(own_bytes).sum::<u64>();
        assert!(
            reserved_bytes <= self.settings.budget_bytes,
            "the family is over its root's budget"
        );
        assert!(
            self.meter.peak_bytes() <= self.settings.budget_bytes,
            "the family has had more than its root's budget of the card"
        );
        assert_eq!(family[0].total_stats().unwrap().reserved_bytes, reserved_bytes);
        let pinned_bytes = self.pinned.as_ref().unwrap().pool().stats().reserved_bytes;
        assert_eq!(self.sim.live().bytes, reserved_bytes + pinned_bytes, "the driver disagrees");
        for member in &self.members {
            let pool = family.iter().find(|it| it.name() == member.name).expect("a pool has gone");
            let (stats, holdings) = (pool.stats(), member.hoard.lock());
            assert_eq!(pool.is_asleep(), member.is_asleep());
            assert_eq!(stats.budget_bytes, member.budget_bytes);
            assert!(stats.floor_bytes == member.floor_bytes || member.handles.is_none());
            let in_items = holdings.items.iter().map(|it| it.buffer.bytes());
            let in_slab = holdings.cache.iter().map(|it| it.checked_bytes());
            assert_eq!(stats.requested_bytes, in_items.chain(in_slab).sum());
        }
        self.check_no_overlap();
        self.check_no_shared_page(&family);
    }

    /// No byte of the card is mapped at addresses of two pools, whether they are awake or asleep.
    fn check_no_shared_page(&self, family: &[Pool<Sim>]) {
        let (unit_bytes, mut all) = (self.settings.unit_bytes, Vec::new());
        for (number, pool) in family.iter().enumerate() {
            for run in blocks(&pool.dump().unwrap(), |_| true) {
                // A sleeping pool may have some of a run's pages and not others.
                for page in run.start / unit_bytes..run.end.div_ceil(unit_bytes) {
                    let part =
                        run.start.max(page * unit_bytes)..run.end.min((page + 1) * unit_bytes);
                    let physical = self.sim.physical(part.start, bytes_in(&part));
                    all.extend(physical.into_iter().map(|it| (it, number)));
                }
            }
        }
        all.sort_by_key(|(it, _)| (it.allocation, it.range.start));
        let is_shared = all.windows(2).any(|it| it[0].0.overlaps(&it[1].0) && it[0].1 != it[1].1);
        assert!(!is_shared, "two pools have the same memory mapped");
    }

    /// Two mappings of one page are the same memory, so it is the pages that are compared.
    fn check_no_overlap(&self) {
        let mut all = Vec::new();
        for member in &self.members {
            let holdings = member.hoard.lock();
            let items = holdings.items.iter().map(|it| it.address..it.address + it.buffer.bytes());
            for range in items.chain(holdings.cache.iter().flat_map(|it| it.held_ranges())) {
                let physical = self.sim.physical(range.start, bytes_in(&range));
                assert!(!physical.is_empty() || member.is_asleep(), "{range:x?} has no memory");
                all.extend(physical);
            }
        }
        all.sort_by_key(|it| (it.allocation, it.range.start));
        assert!(!all.windows(2).any(|it| it[0].overlaps(&it[1])), "live buffers share memory");
    }

    /// The largest request that must succeed with no help from the family. If the pool can have views, that is
    /// its wholly free pages and the unspent part of its floor. Otherwise it is the longest free run.
    pub(super) fn promised_bytes(&self, pool: &Pool<Sim>) -> u64 {
        let settings = &self.settings;
        if settings.checking != Checking::Off || pool.is_asleep() {
            return 0;
        }
        let (dump, can_wait) = (pool.dump().unwrap(), settings.backing != Backing::Pinned);
        let free =
            blocks(&dump, |it| it == BlockState::Free || (can_wait && it == BlockState::Pending));
        let kind = (settings.backing, !pool.is_fixed() && !is_inside(pool));
        servable_bytes(&dump, &free, kind, &self.sim, (settings.device_bytes, settings.unit_bytes))
    }
}

/// Each child's share lies between its floor and its budget, and covers what the child has.
fn check_shares(parent: &Pool<Sim>) {
    let (children, shares) = (parent.children().unwrap(), parent.dump().unwrap().children);
    assert_eq!(children.len(), shares.len(), "a child that has gone has kept a share");
    assert_eq!(parent.stats().child_bytes, shares.iter().map(|it| it.1).sum());
    for (child, (name, share_bytes)) in children.iter().zip(shares) {
        let stats = child.stats();
        let floor_bytes = if child.is_asleep() { 0 } else { stats.floor_bytes };
        assert!(
            (floor_bytes..=stats.budget_bytes).contains(&share_bytes),
            "{name} has {share_bytes}: {stats:?}"
        );
        assert!(
            own_bytes(child) + stats.child_bytes <= share_bytes,
            "{name} has more than its share"
        );
    }
}
