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
//! candle allocates through cudarc, which links CUDA's driver. This crate defines the driver's
//! `cuMemAllocAsync` and `cuMemFreeAsync` in your binary, and keeps their contract. Until [`install`]
//! they pass every call on, and other libraries in the process never see them.
//!
//! docs/candle.md is the guide.
#![cfg(all(target_os = "linux", any(target_arch = "x86_64", target_arch = "aarch64")))]

mod registry;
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
    /// cudarc's allocations on this device do not come through this crate.
    NotInEffect,
    /// The device has a pool already.
    AlreadyInstalled,
    /// The device has no pool yet.
    NotInstalled,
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
                "cudarc's allocations would not reach cupool: either it loads the driver at run time, and needs its `dynamic-linking` feature, which candle's `cuda` feature sets, or the device has no stream-ordered allocation"
            }
            Self::AlreadyInstalled => {
                "this device has a cupool pool already: use a `Scope` to send tensors to another"
            }
            Self::NotInstalled => "call `cupool_candle::install` for this device first",
        })
    }
}

impl std::error::Error for Error {}
