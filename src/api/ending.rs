//! A pool whose last `Pool` and `Lane` have gone, and that something else keeps alive.

use crate::driver::Driver;
use crate::family;
use crate::inspect::pool_stats;
use crate::pool::{Shared, State};
use crate::sync::Watch;

/// Gives back the backup and the free memory of a pool whose last `Pool` and `Lane` have gone, if a buffer or a graph keeps
/// it alive. A pool stays as it is while a child may still need its memory.
pub(super) fn give_up_free_memory<D: Driver>(pool: &Watch<Shared<D>>) {
    let Some(pool) = pool.keep() else { return };
    // While a wake's copies are still reading the backup, the end of that wake frees it.
    _ = pool.with_state(|State { sleep, .. }| {
        sleep.backup.is_lasting = false;
        let is_idle = pool.check_awake().is_ok() && !pool.streams.arrivals().is_pending();
        is_idle.then(|| sleep.backup.take())
    });
    let is_due = pool.with_state(|state| is_kept(&pool, state) && state.children.is_empty());
    if is_due == Ok(true) {
        // A drop has nobody to report to. What stays goes at a shortage in the family, or with the last buffer.
        _ = family::abandon(&pool);
    }
}

/// Whether a buffer or a graph keeps a pool alive.
fn is_kept<D: Driver>(pool: &Shared<D>, state: &State<D>) -> bool {
    pool_stats(pool).live_buffers() > 0 || state.graphs.count() > 0
}

/// Whether a pool that has no `Pool` or `Lane` left can only be alive because its family is looking in it.
pub(super) fn is_only_visited<D: Driver>(pool: &Shared<D>) -> bool {
    let is_idle = |state: &mut State<D>| state.children.is_empty() && !is_kept(pool, state);
    pool.floor_bytes() < pool.budget_bytes() && pool.with_state(is_idle) == Ok(true)
}
