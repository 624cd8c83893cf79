//! What a pool reports: statistics, snapshots and dumps.

use cupool_capi::Result;
use cupool_capi::ffi::Statistics;

use super::{FrameworkPool, memory};
use crate::device::Device;
use crate::ledger::{Gauges, Reset, Usage};
use crate::private::{PrivateId, PrivatePool};
use crate::snapshot::{self, Piece};

impl<D: Device> FrameworkPool<D> {
    /// About the largest request that would succeed.
    pub fn available_bytes(&self) -> Result<u64> {
        let it = self.stats()?;
        if self.is_asleep() {
            return Ok(0);
        }
        let room_bytes =
            it.budget_bytes.saturating_sub(it.reserved_bytes).min(memory(&self.pool)?.0);
        let inner = self.pool.stats();
        Ok(room_bytes
            + inner.reserved_bytes.saturating_sub(inner.allocated_bytes + inner.graph_bytes))
    }

    /// Shows `see` every reserved byte. No event happens meanwhile.
    pub fn snapshot(&self, see: impl FnOnce(&[Piece])) -> Result {
        let blocks = self.lock()?;
        snapshot::pieces(&blocks).map(|pieces| see(&pieces))
    }

    /// Its figures in PyTorch's terms.
    pub fn usage(&self) -> Result<Usage> {
        Ok(self.lock()?.ledger.usage.within_reserved())
    }

    /// What each private pool holds.
    pub fn private_usage(&self) -> Result<Vec<(PrivateId, Gauges)>> {
        let held = |pool: &PrivatePool<D>| match self.is_asleep() && !pool.is_borrowing() {
            true => pool.reserved_bytes.emptied(),
            false => pool.reserved_bytes,
        };
        let blocks = self.lock()?;
        let pools = blocks.private.iter().filter(|(id, _)| **id != PrivateId::NONE);
        Ok(pools.map(|(&id, pool)| (id, held(pool))).collect())
    }

    /// Its figures.
    pub fn stats(&self) -> Result<Statistics> {
        let blocks = self.lock()?;
        let (ledger, inner) = (&blocks.ledger, self.pool.stats());
        let (live, active) = (ledger.usage.allocated_bytes.all, ledger.usage.active_bytes.all);
        let is_counted = |(id, pool): &(&PrivateId, &PrivatePool<D>)| {
            **id != PrivateId::NONE && pool.lender.as_ref().is_none_or(|it| it.is_budgeted)
        };
        let private = blocks.private.iter().filter(is_counted);
        let private = private.map(|(_, pool)| pool.reserved_bytes.all.current as u64);
        Ok(Statistics {
            budget_bytes: self
                .limit_bytes(&blocks)
                .min(self.budget_bytes.unwrap_or(self.device_bytes)),
            reserved_bytes: inner.reserved_bytes + ledger.plain_bytes,
            allocated_bytes: live.current as u64,
            requested_bytes: ledger.live_requested_bytes,
            pending_bytes: inner.pending_bytes + (active.current - live.current) as u64,
            graph_bytes: inner.graph_bytes + private.sum::<u64>(),
            peak_reserved_bytes: inner.peak_reserved_bytes.max(ledger.budgeted_bytes.peak as u64),
            peak_allocated_bytes: live.peak as u64,
            allocations: ledger.allocations,
            frees: ledger.allocations - blocks.live.len() as u64,
            growths: inner.growths,
            failures: ledger.failures,
        })
    }

    /// The free pages that it has mapped into views, for requests that fitted no hole.
    pub fn page_moves(&self) -> u64 {
        self.pool.stats().page_moves
    }

    /// What a sleep has given back, and a wake needs again.
    pub fn sleeping_bytes(&self) -> u64 {
        self.pool.stats().sleeping_bytes
    }

    /// Starts its peaks, or the sums in its [`usage`](Self::usage), again from now.
    pub fn reset(&self, what: Reset) -> Result {
        let blocks = &mut *self.lock()?;
        blocks.ledger.reset(what);
        blocks.private.values_mut().for_each(|pool| pool.reserved_bytes.reset(what));
        if what == Reset::Peaks {
            self.pool.reset_peaks();
        }
        Ok(())
    }

    /// See [`Pool::audit`].
    #[cfg(feature = "sim")]
    pub fn audit(&self) {
        self.pool.audit();
    }

    /// The addresses of the pages under a live block.
    #[cfg(feature = "sim")]
    pub fn pages(&self, address: u64) -> Result<Vec<std::ops::Range<u64>>> {
        self.with_mappings(address, |block, all| all.pages(block).map(|page| page.0).collect())
    }

    /// A readable account of the pool and its streams.
    pub fn dump(&self) -> Result<String> {
        let blocks = self.lock()?;
        Ok(format!("{:#}{}", self.pool.dump()?, blocks.lanes.legend()))
    }
}
