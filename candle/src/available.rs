//! The answer to `cuMemGetInfo`, from which engines size their caches: what tensors can still have.

use std::ops::Range;
use std::sync::{Mutex, PoisonError};

use cupool::{BlockState, Dump, Error, MIB, Pool, Stats};

use crate::registry::{self, Context};
use crate::{scope, thread};

/// A pool's blocks are listed again once its live bytes have changed by this much.
const RECOUNT_BYTES: u64 = 16 * MIB;

/// The last count of a pool's idle pages, and its figures at that time.
///
/// Counting lists every block, and mistral.rs asks in each layer of one kind of attention. So a count
/// serves again while the pool has as many buffers, of about the same size, as it does from layer to layer.
#[derive(Default)]
pub(crate) struct IdlePages(Mutex<Option<(Stats, u64)>>);

impl IdlePages {
    /// The bytes of the pages that hold nothing live. A hole beside a live block is left out: a
    /// cache's large tensors could not use it, and the driver's pool does not report it either.
    fn bytes(&self, pool: &Pool, now: &Stats) -> Result<u64, Error> {
        let shape = |it: &Stats| (it.reserved_bytes, it.graph_bytes, it.live_buffers());
        let last = || self.0.lock().unwrap_or_else(PoisonError::into_inner);
        if let Some((then, bytes)) = *last()
            && shape(&then) == shape(now)
            && then.allocated_bytes.abs_diff(now.allocated_bytes) < RECOUNT_BYTES
        {
            return Ok(
                bytes.saturating_sub(now.allocated_bytes.saturating_sub(then.allocated_bytes))
            );
        }
        let dump = pool.dump()?;
        let bytes = idle_page_bytes(&dump);
        *last() = Some((dump.stats, bytes));
        Ok(bytes)
    }
}

fn idle_page_bytes(dump: &Dump) -> u64 {
    let mut runs = Vec::<Range<u64>>::new();
    // An allocation can wait for a pending block.
    let is_idle = |state| matches!(state, BlockState::Free | BlockState::Pending);
    for block in dump.blocks.iter().filter(|block| is_idle(block.state)) {
        match runs.last_mut() {
            Some(run) if run.end == block.address => run.end += block.bytes,
            _ => runs.push(block.address..block.address + block.bytes),
        }
    }
    let is_in_a_run = |page: &&Range<u64>| {
        let run = runs.get(runs.partition_point(|run| run.end < page.end));
        run.is_some_and(|run| run.start <= page.start)
    };
    dump.pages.iter().filter(is_in_a_run).map(|page| page.end - page.start).sum()
}

/// Turns the driver's free and total bytes into those of the pool that the calling thread's tensors
/// go to, if there is one. A pool with a budget is reported as a card of that size.
pub(crate) fn report(card_free: u64, card_total: u64) -> Result<(u64, u64), Error> {
    let Some((device, context)) = registry::current_device().zip(Context::current()) else {
        return Ok((card_free, card_total));
    };
    let scoped = thread::with(|it| scope::innermost(&it.scopes.borrow(), context).0.cloned());
    let source = scoped.flatten().unwrap_or_else(|| device.source.clone());
    let pool = &source.pool;
    // This takes the driver's graph memory out of what the installed pool and its children can have.
    device.graph_memory.charge(&device.source.pool)?;
    if pool.stats().graph_bytes > 0 {
        // This notices the graphs that have gone.
        pool.live_graphs()?;
    }
    let (stats, available_bytes) = (pool.stats(), pool.available_bytes()?);
    if pool.is_fixed() {
        // A child of a fixed pool is fixed too, but may borrow up to its budget.
        let may_borrow = stats.floor_bytes < stats.budget_bytes;
        let total = if may_borrow { stats.budget_bytes } else { stats.reserved_bytes };
        return Ok((available_bytes, total));
    }
    let used_bytes = stats.allocated_bytes + stats.graph_bytes;
    let hole_bytes =
        stats.reserved_bytes.saturating_sub(used_bytes + source.idle_pages.bytes(pool, &stats)?);
    let total = if has_budget(&stats, card_total) { stats.budget_bytes } else { card_total };
    Ok((available_bytes.saturating_sub(hole_bytes), total))
}

/// Whether a pool's budget is less than the default, which is the card's size in whole pages.
pub(crate) fn has_budget(stats: &Stats, card_total: u64) -> bool {
    stats.budget_bytes + 2 * MIB <= card_total
}
