//! Taking back freed blocks that could not go straight into a heap.
//!
//! A block that another stream, the host or a graph has used waits in its lane's quarantine when it
//! is freed. Reclaiming it takes three steps: give the block a tick, poll the streams that used the
//! block, and merge the block into the heap once those streams have passed the tick.
//!
//! A lane does this for its own blocks without the pool's lock ([`reclaim_own`]). The [`Reclaimer`]
//! does it under the lock, for any lane, and also handles the blocks that need the lock: views,
//! dedicated blocks, and blocks that graphs hold.

mod collect;
mod graphs;
mod own;

pub(crate) use self::collect::{Reclaimer, drain, reclaim_and_report};
pub(crate) use self::graphs::{forget_graphs, forget_owned_uses};
pub(crate) use self::own::reclaim_own;
