//! Puts candle's tensors in a [`cupool`] pool, with one call and no patch.
//!
//! ```no_run
//! use cupool_candle::cupool::{self, Pool};
//!
//! let pool = cupool_candle::install(Pool::device(&cupool::context(0)?))?;
//! // From here on, candle's tensors on device 0 are in the pool.
//! println!("{} bytes are live", pool.stats().allocated_bytes);
//! # Ok::<(), Box<dyn std::error::Error>>(())
//! ```
//!
//! candle allocates through cudarc, which calls CUDA's driver. This crate defines the driver's
//! `cuMemAllocAsync`, `cuMemFreeAsync` and `cuMemGetInfo`, among others, in your binary, and keeps
//! their contract. Until [`install`] they pass every call on, and shared libraries never see them.
//!
//! docs/candle.md is the guide.
#![cfg(all(
    target_os = "linux",
    target_env = "gnu",
    any(target_arch = "x86_64", target_arch = "aarch64")
))]

mod available;
mod capture;
mod graph_memory;
mod lookup;
mod registry;
mod release;
mod route;
mod scope;
mod symbols;
mod thread;

use std::fmt;

pub use cupool;
use cupool::{Builder, Cuda, Pool};
pub use scope::Scope;

/// The driver has no limit on streams and threads, and an async runtime starts hundreds of threads.
const LEAST_LANES: u32 = 16_384;

/// Builds a pool, from which the tensors of its device come for the rest of the process. Earlier
/// tensors stay the driver's.
///
/// # Errors
/// If the pool cannot be built, the device has one already, or its allocations would not reach it.
pub fn install(builder: Builder<Cuda>) -> Result<Pool, Error> {
    let pool = builder.at_least_lanes(LEAST_LANES).build()?;
    route::install(&pool).map(|()| pool)
}

/// Why the calling thread's last failed allocation failed. candle itself reports only CUDA's code.
pub fn last_error() -> Option<cupool::Error> {
    thread::with(|thread| thread.last_error.get()).flatten()
}

/// Why a pool could not be installed, or a [`Scope`] made.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Error {
    /// The pool refused.
    Pool(cupool::Error),
    /// The device has no stream-ordered allocation, which is the kind that this crate serves.
    NotInEffect,
    /// The device has a pool already.
    AlreadyInstalled,
    /// The device has no pool yet.
    NotInstalled,
    /// cudarc reaches the driver by a way that does not come through this crate.
    Bypassed,
}

impl From<cupool::Error> for Error {
    fn from(error: cupool::Error) -> Self {
        Self::Pool(error)
    }
}

impl fmt::Display for Error {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::Pool(error) => return error.fmt(f),
            Self::NotInEffect => {
                "cudarc's allocations would not reach cupool: this device has no stream-ordered allocation, so cudarc uses `cuMemAlloc`"
            }
            Self::Bypassed => {
                "cudarc's allocations would not reach cupool: either its `libcuda.so` is another file than `libcuda.so.1`, or it is in another shared object than cupool-candle"
            }
            Self::AlreadyInstalled => {
                "this device has a cupool pool already: use a `Scope` to send tensors to another"
            }
            Self::NotInstalled => "call `cupool_candle::install` for this device first",
        })
    }
}

impl std::error::Error for Error {}
