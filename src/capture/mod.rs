//! What a pool does while one of its streams is being captured into a CUDA graph.

mod allocations;
mod owned;
mod uses;

pub(crate) use self::allocations::{Captured, join, note_allocation, reuse_early_block};
pub(crate) use self::owned::{CaptureAttempt, OwnedGraph};
pub(crate) use self::uses::{is_scratch_in_use, note_use};
