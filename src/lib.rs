//! A stream-ordered GPU memory pool for latency-sensitive inference engines, with no global state.
//!
//! A `Pool` owns a budget of one device's memory. A `Lane` allocates from it for one stream. A
//! `Buffer` is typed, owned and `Send`, and frees itself on any thread. The pool sees which streams
//! and CUDA graphs take a buffer's address, and never reuses its block under them.
//!
//! ```no_run
//! # #[cfg(feature = "std")] {
//! use cupool::{GIB, Pool};
//!
//! let context = cupool::context(0)?;
//! let stream = context.new_stream()?;
//! let pool = Pool::device(&context).budget(8 * GIB).build()?;
//! let lane = pool.lane(&stream)?;
//! let mut x = lane.alloc::<f32>(3)?;
//! x.upload(&stream, &[1.0, 2.0, 3.0])?;
//! assert_eq!(x.to_vec(&stream)?, [1.0, 2.0, 3.0]);
//! # }
//! # Ok::<(), Box<dyn std::error::Error>>(())
//! ```
//!
//! With default features off, only the [`arena`] module is left, which is `no_std` and needs no `alloc`.
#![cfg_attr(not(feature = "std"), no_std)]

// The layers, each of which uses only those above it. docs/architecture.md says what each owns.
mod sync;

pub mod arena;

#[cfg(feature = "std")]
mod error;

#[cfg(feature = "std")]
pub mod driver;

#[cfg(feature = "sim")]
pub mod sim;

#[cfg(feature = "std")]
mod meter;

#[cfg(feature = "std")]
mod stream;

#[cfg(feature = "std")]
mod block;

#[cfg(feature = "std")]
mod graph;

#[cfg(feature = "std")]
mod backing;

#[cfg(feature = "std")]
mod lane;

#[cfg(feature = "std")]
mod policy;

#[cfg(feature = "std")]
mod pool;

#[cfg(feature = "std")]
mod reclaim;

#[cfg(feature = "std")]
mod capture;

#[cfg(feature = "std")]
mod order;

#[cfg(feature = "std")]
mod gather;

#[cfg(feature = "std")]
mod miss;

#[cfg(feature = "std")]
mod family;

#[cfg(feature = "std")]
mod sleep;

#[cfg(feature = "std")]
mod inspect;

#[cfg(feature = "std")]
mod lifetime;

#[cfg(feature = "std")]
mod api;

#[cfg(feature = "f8")]
pub use float8;
#[cfg(feature = "f16")]
pub use half;
#[cfg(feature = "std")]
pub use {
    api::{
        Buffer, Builder, Graph, Growable, HostBuffer, Imported, IpcHandle, KernelArg, Lane, Launch,
        Plain, Pool, RawBuffer, SharedBuffer, View, ViewMut, Waking, WeakPool, slab,
        slab::{ResizableSlab, Slab},
    },
    backing::Checking,
    block::{ALIGN, Access},
    cudarc,
    driver::{Backing, Cuda, Driver, Host, HostStream, context},
    error::{Bytes, DriverError, Error, Limit, Name, OutOfMemory},
    graph::GraphGroup,
    inspect::{BlockInfo, BlockState, Dump, Holder},
    meter::{Action, Label, Metric, Record, Recorder, Stats},
    policy::Heuristic,
    pool::{Event, Recall, Report},
    stream::CaptureGate,
};

/// 2^10 bytes.
pub const KIB: u64 = 1 << 10;
/// 2^20 bytes.
pub const MIB: u64 = 1 << 20;
/// 2^30 bytes.
pub const GIB: u64 = 1 << 30;

#[cfg(all(doctest, feature = "sim"))]
#[doc = include_str!("../docs/migrating.md")]
mod migrating {}

#[cfg(all(doctest, feature = "sim"))]
#[doc = include_str!("../README.md")]
mod readme {}
