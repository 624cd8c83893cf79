//! The pool's interface, feature by feature. Streams and graphs have their own suite.

mod buffers;
mod building;
mod checking;
mod children;
mod costs;
mod crowds;
mod family;
mod floors;
mod gpu;
mod growable;
#[cfg(target_os = "linux")]
mod pinning;
mod ready;
mod refusals;
mod reports;
mod resizing;
mod soak;
mod tensors;
mod trimming;
mod types;

use std::sync::Arc;

use cupool::sim::{Live, Sim, SimStream};
use cupool::{Builder, Error, GIB, Lane, Limit, MIB, Pool};

/// A pool on a simulated device of 4 GiB, with one lane.
struct Bench {
    sim: Sim,
    pool: Pool<Sim>,
    stream: Arc<SimStream>,
    lane: Lane<Sim>,
}

impl Bench {
    fn new(settings: impl FnOnce(Builder<Sim>) -> Builder<Sim>) -> Self {
        let sim = Sim::new(4 * GIB);
        let (pool, stream) = (settings(Pool::builder(sim.clone())).build().unwrap(), sim.stream());
        Self { lane: pool.lane(&stream).unwrap(), sim, pool, stream }
    }

    /// Closes the pool, which must have broken no rule and must leave nothing behind.
    fn finish(self) {
        drop((self.lane, self.stream));
        self.pool.close().unwrap();
        self.sim.assert_clean();
        assert_eq!(self.sim.live(), Live::default());
    }
}

/// That many MiB, as a length in bytes.
const fn mib(count: u64) -> usize {
    (count * MIB) as usize
}

#[track_caller]
fn limit_of<T: std::fmt::Debug>(result: Result<T, Error>) -> Limit {
    cupool_testkit::out_of_memory(result).limit
}

#[track_caller]
fn assert_says<T: std::fmt::Debug>(result: Result<T, Error>, parts: &[&str]) {
    let text = result.unwrap_err().to_string();
    assert!(parts.iter().all(|part| text.contains(part)), "{text:?} lacks one of {parts:?}");
}

/// How many calls have created, mapped, unmapped or released memory.
fn memory_calls(sim: &Sim) -> u64 {
    ["create_page", "map", "unmap", "release_page", "allocate", "free"]
        .map(|it| sim.calls(it))
        .iter()
        .sum()
}
