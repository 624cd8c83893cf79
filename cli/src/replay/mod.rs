//! Replays a trace through a pool, and measures it.

mod latency;
mod memory;
mod placement;
mod player;
mod verify;

use std::fmt;
use std::sync::RwLock;
use std::thread;
use std::time::Duration;

use cupool::{Builder, DriverError, Error, Pool, Stats};

use self::latency::Slowest;
pub(crate) use self::memory::MAX_SIMULATED_BYTES;
pub use self::memory::{Memory, simulated};
pub use self::placement::{Placement, Stop};
pub use self::player::{Held, Observer, Player};
pub use self::verify::{Patterns, verify};
use crate::progress::Progress;
use crate::trace::Trace;

/// Why a replay ended early.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Failure {
    /// The pool refused a call.
    Pool {
        /// Its reason.
        error: Box<Error>,
        /// The event and the pass, if one was being played.
        place: Option<String>,
    },
    /// The system would not start a thread, for this reason.
    Thread(String),
    /// Verification found that two blocks share memory.
    Corrupt(String),
}

impl Failure {
    /// Whether the pool ran out of memory or of a capacity, or had too little to be built.
    pub fn ran_out(&self) -> bool {
        let Self::Pool { error, .. } = self else { return false };
        matches!(
            **error,
            Error::OutOfMemory(_)
                | Error::TooLarge { .. }
                | Error::Capacity { .. }
                | Error::BudgetTooSmall { .. }
                | Error::ReservationTooLarge { .. }
                | Error::Driver(DriverError { code: DriverError::OUT_OF_MEMORY, .. })
        )
    }
}

impl From<Error> for Failure {
    fn from(error: Error) -> Self {
        Self::Pool { error: error.into(), place: None }
    }
}

impl fmt::Display for Failure {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Pool { error, place: Some(place) } => write!(f, "at {place}: {error}"),
            Self::Pool { error, place: None } => error.fmt(f),
            Self::Thread(cause) => write!(f, "the host has no room for another thread: {cause}"),
            Self::Corrupt(finding) => write!(f, "verification failed: {finding}"),
        }
    }
}

impl std::error::Error for Failure {}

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
    fn start<'t, D: Memory>(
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

/// Gives each player a thread, the first this one, and starts them together. A finding of corruption
/// outranks other failures.
fn each_thread<'t, D: Memory, R: Send>(
    memory: &D,
    players: &mut [Player<'t, D>],
    work: impl Fn(usize, &mut Player<'t, D>) -> Result<R, Failure> + Sync,
) -> Result<Vec<R>, Failure> {
    let gate = RwLock::new(());
    let run = &|number, player: &mut Player<'t, D>| {
        memory.bind_thread()?;
        drop(gate.read());
        work(number, player)
    };
    let (first, others) = players.split_first_mut().expect("a replay has a thread");
    let mut outcomes: Vec<_> = thread::scope(|scope| {
        let closed = gate.write();
        let spawn = |(number, player)| {
            thread::Builder::new().spawn_scoped(scope, move || run(number, player))
        };
        let threads: Vec<_> = (1..).zip(others).map(spawn).collect();
        drop(closed);
        let joined = threads.into_iter().map(|spawned| {
            let thread = spawned.map_err(|cause| Failure::Thread(cause.to_string()))?;
            thread.join().unwrap_or_else(|panic| std::panic::resume_unwind(panic))
        });
        [run(0, first)].into_iter().chain(joined).collect()
    });
    outcomes.sort_by_key(|outcome| !matches!(outcome, Err(Failure::Corrupt(_))));
    outcomes.into_iter().collect()
}
