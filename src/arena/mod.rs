//! The pool's data structures, over storage that the caller supplies. They need neither `std` nor
//! `alloc`, and hold no `unsafe`.
//!
//! [`Arena`] allocates offsets from one range, and [`List`] is a lock-free list of indices.
#![forbid(unsafe_code)]

mod bins;
mod checked;
mod heap;
mod list;
mod node;
mod ranges;
#[cfg(feature = "std")]
mod search;

pub use bins::MAX_BYTES;
pub use checked::{Arena, Block};
pub use heap::Shortage;
pub use list::{Link, Links, List, NIL};
#[cfg(feature = "std")]
pub(crate) use node::MAX_NODES;
pub use node::Node;
// The heap under `Arena` and the pool. Only its own tests and fuzzer use it from outside.
#[cfg(feature = "std")]
pub(crate) use self::search::Binned;
#[doc(hidden)]
pub use {heap::Heap, node::Nodes, ranges::Joins};
