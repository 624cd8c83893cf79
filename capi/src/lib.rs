//! cupool for callers that hold plain addresses and stream handles.
//!
//! [`ffi`] is the C interface, which docs/c.md describes. [`Allocator`] is the same thing for Rust,
//! and is what adapters for other languages build on.

mod allocator;
mod error;
pub mod ffi;
mod lanes;
mod settings;
mod sleep;
mod streams;
mod sync;
mod table;

pub use allocator::{Allocator, Capacities};
pub use error::{Error, Result};
pub use ffi::AnyAllocator;
pub use settings::{Budget, Settings, open_device};
pub use sleep::{Keep, Sleeper, lock_both, pinned_lane};
pub use streams::BorrowStream;
// Only the loom models use the table from outside.
#[cfg(loom)]
pub use table::{Entry, Table};
