//! The CUDA graphs that use a pool's memory: which of them live, and how their launches are ordered.
//!
//! A lane captures an *owned* graph, and each launch of it goes through the pool. The caller captures
//! a *foreign* one, and the pool sees neither its beginning nor its launches.

mod foreign;
mod held;
mod launches;
mod registry;
mod users;

pub(crate) use self::foreign::{Foreign, Relay};
pub(crate) use self::held::HeldRanges;
pub(crate) use self::launches::Launches;
pub use self::registry::GraphGroup;
pub(crate) use self::registry::{Graphs, Kind, Owned, ScratchOwner};
