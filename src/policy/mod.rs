//! What a miss should do. [`plan`] is a pure function from a request and a map of free memory to
//! the next step, and the pool carries the step out.
//!
//! Any plan is safe, since the pool checks each piece of memory and its fence again as it takes it.
//! This folder decides only how much memory the pool holds, and how often it misses.
#![forbid(unsafe_code)]

mod cause;
mod growth;
mod heuristics;
mod history;
mod map;
mod pages;
mod plan;
mod request;
#[cfg(all(test, not(loom)))]
mod tests;
mod views;

pub(crate) use self::cause::cause;
pub use self::heuristics::Heuristic;
pub(crate) use self::heuristics::Heuristics;
pub(crate) use self::history::{Activity, Allowance, Demand, Pace, Weight};
pub(crate) use self::map::{FreeMap, Piece, Source};
pub(crate) use self::pages::{Aim, page_bytes_for, to_release};
pub(crate) use self::plan::{Plan, first_share, plan};
pub(crate) use self::request::{Goal, Reach, Request, Sizes, Terms};
pub(crate) use self::views::{Layout, view_to_change};
