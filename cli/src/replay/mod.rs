//! Replays a trace through a pool, and measures it.

mod failure;
mod latency;
mod memory;
mod placement;
mod player;
mod settings;
mod threads;
mod verify;

use std::time::Duration;

use cupool::Stats;

pub use self::failure::Failure;
use self::latency::Slowest;
pub use self::memory::{Memory, Patterns};
pub use self::placement::{Placement, Stop};
pub use self::player::{Held, Observer, Player};
pub(crate) use self::settings::{MAX_SIMULATED_BYTES, block_slots};
pub use self::settings::{Settings, simulated};
use self::threads::each_thread;
pub use self::verify::verify;
use crate::progress::Progress;
use crate::trace::Trace;

/// What a replay measured.
#[derive(Clone, Copy, Debug)]
pub struct Report {
    /// The pool's figures after the passes that were asked for, which began with an empty pool.
    pub stats: Stats,
    /// Its figures before the last of those.
    pub before_last: Stats,
    /// The mean time of an operation on one thread, in the first.
    pub cold_ns_per_op: f64,
    /// Whether the figures below are from later passes on the same pool. If one of those ran out,
    /// they are from first passes.
    pub warm: bool,
    /// The mean time of an operation on one thread, with no clock read between operations.
    pub ns_per_op: f64,
    /// The 99.9th percentile, from a pass that reads the clock after each operation.
    pub p999: Duration,
}

/// Plays the passes on one pool for its footprint, and then one each for its speed and its latency.
pub fn measure<D: Memory>(
    memory: &D,
    trace: &Trace,
    settings: Settings,
    progress: &Progress,
) -> Result<Report, Failure> {
    let operations = trace.events.iter().filter(|it| it.is_played()).count() * settings.threads;
    let mean = |players: &mut [Player<'_, D>]| {
        let times = each_thread(memory, players, |_, player| player.pass(&mut (), progress))?;
        Ok::<_, Failure>(times.iter().sum::<Duration>().as_nanos() as f64 / operations as f64)
    };
    let tail = |players: &mut [Player<'_, D>]| {
        progress.stage("replaying for latency");
        let slowest = each_thread(memory, players, |_, player| {
            let mut slowest = Slowest::new(operations);
            player.pass(&mut slowest, progress).map(|_| slowest)
        });
        slowest.map(Slowest::p999)
    };
    let (pool, mut players) = settings.start(memory, trace)?;
    progress.stage("replaying from an empty pool");
    let (mut before_last, cold_ns_per_op) = (pool.stats(), mean(&mut players)?);
    for pass in 2..=settings.passes {
        progress.stage(format!("replaying pass {pass} of {}", settings.passes));
        before_last = pool.stats();
        mean(&mut players)?;
    }
    let stats = pool.stats();
    progress.stage("replaying for speed");
    let later = mean(&mut players).and_then(|ns_per_op| Ok((ns_per_op, tail(&mut players)?)));
    drop(players);
    pool.close()?;
    let (warm, (ns_per_op, p999)) = match later {
        Err(failure) if failure.ran_out() => {
            (false, (cold_ns_per_op, tail(&mut settings.start(memory, trace)?.1)?))
        }
        later => (true, later?),
    };
    Ok(Report { stats, before_last, cold_ns_per_op, warm, ns_per_op, p999 })
}
