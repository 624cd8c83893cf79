//! Changing floors and budgets.

use cupool::sim::Sim;
use cupool::{ALIGN, Backing, Error, Pool};

use super::books::share_bytes;
use super::members::Handles;
use super::{World, is_out_for_good, note, shielded};
use crate::input::Input;
use crate::models::pool::is_inside;

/// Whether a child has a fixed amount of memory of its own, and so a floor and a budget that cannot change.
fn is_closed(pool: &Pool<Sim>) -> bool {
    pool.is_fixed() && !is_inside(pool)
}

impl World {
    /// A size for a floor or a budget, and what the pool rounds that down to.
    fn pick_bound(&self, pool: &Pool<Sim>, input: &mut Input) -> (u64, u64) {
        let percent = input.pick(&[0, 3, 7, 13, 13, 25, 26, 38, 51, 75, 100, 101]);
        let is_paged = self.settings.backing == Backing::Virtual && !is_inside(pool);
        let bytes = self.settings.budget_bytes * percent / 100;
        (bytes, bytes - bytes % if is_paged { self.settings.unit_bytes } else { ALIGN })
    }

    pub(super) fn set_floor(&mut self, member: usize, input: &mut Input) {
        let Some((Handles { pool, .. }, parent)) = self.handles(member).zip(self.parent_of(member))
        else {
            return;
        };
        let (bytes, floor_bytes) = self.pick_bound(&pool, input);
        let needs_memory = floor_bytes > share_bytes(&parent, pool.name());
        note!(self, "set the floor of {} to {bytes}", pool.name());
        if needs_memory {
            self.gates.clear();
        }
        let Some(result) = shielded(|| pool.set_floor(bytes)) else { return };
        let is_foreseen = |error| match error {
            Error::Asleep => parent.is_asleep(),
            Error::Invalid(_) => is_closed(&pool),
            Error::Resize { .. } => floor_bytes > self.members[member].budget_bytes,
            _ => needs_memory && is_out_for_good(error),
        };
        if self.expect_awake(member, result, is_foreseen).is_some() {
            let this = &mut self.members[member];
            this.is_floor_whole &= floor_bytes <= this.floor_bytes || !is_inside(&pool);
            this.floor_bytes = floor_bytes;
        }
    }

    pub(super) fn set_budget(&mut self, member: usize, input: &mut Input) {
        let Some((Handles { pool, .. }, parent)) = self.handles(member).zip(self.parent_of(member))
        else {
            return;
        };
        let (bytes, budget_bytes) = self.pick_bound(&pool, input);
        let must_shrink = budget_bytes < share_bytes(&parent, pool.name());
        note!(self, "set the budget of {} to {bytes}", pool.name());
        if must_shrink {
            self.gates.clear();
        }
        let result = pool.set_budget(bytes);
        let stats = pool.stats();
        let has_memory_in_use = stats.allocated_bytes + stats.graph_bytes + stats.child_bytes > 0;
        let is_foreseen = |error| match error {
            Error::Invalid(_) => is_closed(&pool),
            Error::BudgetTooSmall { .. } => budget_bytes == 0,
            Error::Resize { .. } => {
                bytes > self.settings.budget_bytes
                    || (must_shrink && (has_memory_in_use || self.is_excused()))
            }
            _ => false,
        };
        let is_done = self.expect_awake(member, result, is_foreseen).is_some();
        let may_be_half_done = must_shrink && !is_done && self.is_excused();
        let this = &mut self.members[member];
        this.is_floor_whole &= !(must_shrink && has_memory_in_use && is_inside(&pool));
        if may_be_half_done && stats.floor_bytes < this.floor_bytes {
            // The child has given back a part of its floor before a failure stopped it.
            assert!(stats.floor_bytes > budget_bytes);
            (this.floor_bytes, this.is_floor_whole) = (stats.floor_bytes, false);
        } else if is_done {
            (this.budget_bytes, this.floor_bytes) =
                (budget_bytes, this.floor_bytes.min(budget_bytes));
        }
    }
}
