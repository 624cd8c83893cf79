//! The functions of `cupool.h`, whose comments are generated from these.
//!
//! # Safety
//! One rule covers them all. A pool or group is null or a handle that has not had its last release.
//! A stream is alive from its first use here until `cupool_forget_stream` or the pool's last
//! release. Any other pointer is null or valid for what the function reads or writes through it.
//! An `address` is only compared, so any value is safe.
#![allow(clippy::missing_safety_doc, reason = "the module states the one rule for all functions")]

mod family;
mod handle;
mod inspect;
mod lifetime;
mod memory;
mod sleep;
mod streams;
mod types;

pub use family::*;
pub use handle::{AnyAllocator, PoolHandle, contain, write_text};
pub use inspect::*;
pub use lifetime::*;
pub use memory::*;
pub use sleep::*;
pub use streams::*;
pub use types::*;
