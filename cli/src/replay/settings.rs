//! The pool and the device that a replay runs on.

use cupool::sim::Sim;
use cupool::{Builder, Error, GIB, Pool};

use super::{Memory, Player};
use crate::trace::{MAX_LIVE_BYTES, Trace};

/// What a replay may choose. All else is the pool's default.
#[derive(Clone, Copy, Debug)]
pub struct Settings {
    /// The pool's budget, for all threads together.
    pub budget_bytes: Option<u64>,
    /// How many copies of the trace are played at once.
    pub threads: usize,
    /// How many passes in a row the pool must serve, at least one.
    pub passes: u32,
}

impl Settings {
    /// One pass on one thread.
    pub fn with_budget(budget_bytes: Option<u64>) -> Self {
        Self { budget_bytes, threads: 1, passes: 1 }
    }

    /// A pool with these settings, and with any capacity raised that the trace could exhaust.
    pub fn builder<D: Memory>(self, memory: &D, trace: &Trace) -> Builder<D> {
        const DEFAULT_BLOCKS: u32 = 1 << 18;
        const DEFAULT_LANES: u32 = 256;
        let all = |each: usize| u32::try_from(each * self.threads).unwrap_or(u32::MAX);
        let builder = Pool::builder(memory.clone())
            .name("replay")
            .blocks(all(block_slots(trace)).max(DEFAULT_BLOCKS))
            .lanes(all(trace.streams.len()).max(DEFAULT_LANES));
        match self.budget_bytes {
            Some(bytes) => builder.budget(bytes),
            None => builder,
        }
    }

    /// An empty pool, and a player for each thread.
    pub(super) fn start<'t, D: Memory>(
        self,
        memory: &D,
        trace: &'t Trace,
    ) -> Result<(Pool<D>, Vec<Player<'t, D>>), Error> {
        let pool = self.builder(memory, trace).build()?;
        let players =
            (0..self.threads).map(|_| Player::new(&pool, trace)).collect::<Result<_, _>>();
        Ok((pool, players?))
    }
}

/// Slots for each live block, a hole beside it, and each lane's spares, with half as many again.
pub(crate) fn block_slots(trace: &Trace) -> usize {
    3 * trace.max_live_blocks + 128 * trace.streams.len()
}

/// The largest device that is simulated.
pub(crate) const MAX_SIMULATED_BYTES: u64 = 4 * MAX_LIVE_BYTES;

/// A simulated device with room for the budget, and ample room for each thread's copy of a trace.
pub fn simulated(trace: &Trace, settings: Settings) -> Sim {
    let ample_bytes = trace.peak_needed_bytes.saturating_mul(4 * settings.threads as u64);
    let bytes = ample_bytes.max(settings.budget_bytes.unwrap_or(0));
    Sim::new(bytes.clamp(80 * GIB, MAX_SIMULATED_BYTES).next_multiple_of(GIB))
}
