//! The rigs and models that cupool's tests and fuzz targets share.
//!
//! A *rig* sets up a pool and wraps the calls that tests make on it. A *model* reads bytes as a
//! program, runs the program, and panics if a result differs from a simpler account of what must
//! happen. The seeded tests and the fuzzer feed the same models.
//!
//! A rig that only one test program uses stays beside that program.

#[cfg(feature = "capi")]
pub mod capi;
#[cfg(unix)]
pub mod fork;
#[cfg(feature = "frameworks")]
pub mod frameworks;
pub mod host_heap;
pub mod input;
pub mod models;

use std::fmt::Debug;

use cupool::sim::Sim;
use cupool::{Buffer, Error, Lane, OutOfMemory, Pool};

/// Opens `count` lanes, each on a new simulated stream.
pub fn lanes(pool: &Pool<Sim>, count: usize) -> Vec<Lane<Sim>> {
    (0..count).map(|_| pool.lane(&pool.driver().stream()).unwrap()).collect()
}

/// Allocates a buffer that the test expects to fit, and queues no work on it.
#[track_caller]
pub fn take(lane: &Lane<Sim>, bytes: u64) -> Buffer<u8, Sim> {
    lane.alloc(bytes as usize).unwrap()
}

/// A size whose logarithm is uniform.
pub fn size_between(random: &mut fastrand::Rng, least_bytes: u64, most_bytes: u64) -> u64 {
    (least_bytes as f64 * (most_bytes as f64 / least_bytes as f64).powf(random.f64())) as u64
}

/// The figures of a request that had to run out of memory. Panics on any other result.
#[track_caller]
pub fn out_of_memory<T: Debug>(result: Result<T, Error>) -> OutOfMemory {
    match result {
        Err(Error::OutOfMemory(figures)) => figures,
        other => panic!("expected to run out of memory, and got {other:?}"),
    }
}
