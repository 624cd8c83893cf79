//! What a miss should do. [`plan`] is a pure function from a request and a map of free memory to
//! the next step, and the miss path carries the step out.
//!
//! Any plan is safe, since each piece of memory and its fence are checked again as they are taken.
//! This folder decides only how much memory the pool holds, and how often it misses.
//!
//! | decision | file |
//! |---|---|
//! | which source of memory to try next | `plan.rs` |
//! | where in the free memory a block goes | `fit.rs` |
//! | how far a pool with no budget may grow | `demand.rs` |
//! | where new pages go | `growth.rs` |
//! | which blocks get large pages, and when those are split | `large.rs` |
//! | which free pages a view can have, and which a trim gives back | `pages.rs` |
//! | how large a new segment is, and when old ones go back | `segments.rs` |
//! | which view to use, and which pages go into it | `views.rs` |
//! | which lanes lose their free memory, and which take it over | `turns.rs` |
//! | when a heap is too short for its quarantine | `pace.rs` |
//! | which pages a resizable slab gets | `aside/chunks.rs` |
//! | which memory a child is leased | `aside/leases.rs` |
//! | what a refusal blames, and what it asks of the family | `cause.rs` |
#![forbid(unsafe_code)]

mod aside;
mod cause;
mod demand;
mod fit;
mod growth;
mod large;
mod map;
mod pace;
mod pages;
mod plan;
mod request;
mod segments;
#[cfg(all(test, not(loom)))]
mod tests;
mod tuning;
mod turns;
mod views;

pub(crate) use self::aside::chunks::{chunk_bytes, chunk_page_bytes};
pub(crate) use self::aside::leases::lease;
pub(crate) use self::cause::{cause, need};
pub(crate) use self::demand::Demand;
pub(crate) use self::fit::first_share;
pub(crate) use self::large::{Load, suits_large_pages};
pub(crate) use self::map::{FreeMap, Piece, Source};
pub(crate) use self::pace::Pace;
pub(crate) use self::pages::{Aim, to_release};
pub(crate) use self::plan::plan;
pub(crate) use self::request::{Cut, Goal, Plan, Reach, Request, Terms};
pub use self::tuning::Heuristic;
pub(crate) use self::tuning::{Heuristics, PINNED_SEGMENT_BYTES, Tuning};
pub(crate) use self::turns::{Activity, Allowance, LaneState, Traffic};
pub(crate) use self::views::{Layout, view_to_change};
