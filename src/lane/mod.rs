//! The warm path: a lane's heaps, the ways in which blocks come back to them, and the quarantine.
//!
//! One claim guards a lane's heaps, and nobody waits for it on the warm path. An allocation that
//! finds it taken leaves that path. A free on the thread that allocated last takes it, and merges its block
//! at once. Any other free is a *remote free*: a push onto a lock-free list, which the lane drains.
//!
//! A lane knows its pool only as a [`PoolOfLanes`] to keep alive.

mod core;
mod handles;
mod heaps;
mod quarantine;

pub(crate) use self::core::{LaneCore, LaneId, PoolOfLanes};
pub(crate) use self::handles::{Held, LaneRef, OpenLane, RawHeld, Taken};
pub(crate) use self::heaps::{Class, Heaps};
pub(crate) use self::quarantine::{Batch, Quarantine};
