//! What threads share: atomics and locks, a claim, a keep-alive count and a table that only grows.
//!
//! All atomics, cells and locks are imported from here. With `--cfg loom` they become loom's, so
//! the models run the code that ships.

#[cfg(not(loom))]
pub(crate) use core::sync::atomic::{AtomicU32, AtomicU64, Ordering};
/// Lets the progress tests count work that uses no atomic.
#[cfg(stepped)]
pub(crate) use loom::cupool_step as step;
#[cfg(loom)]
pub(crate) use loom::sync::atomic::{AtomicU32, AtomicU64, Ordering};

#[cfg(feature = "std")]
mod claim;
#[cfg(feature = "std")]
mod keep;
#[cfg(feature = "std")]
mod locks;
#[cfg(feature = "std")]
mod occupancy;
#[cfg(feature = "std")]
mod table;
#[cfg(feature = "std")]
mod words;

#[cfg(feature = "std")]
pub(crate) use self::{claim::*, keep::*, locks::*, occupancy::*, table::*, words::*};
