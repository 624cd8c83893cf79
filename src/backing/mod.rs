//! Getting bytes from the driver and giving them back: the budget, the pages and segments, their
//! views, and the memory that no lane owns.
//!
//! Only `kinds.rs` tells one [`Backing`](crate::driver::Backing) from another. The rest of the library
//! goes by the [`Traits`] that it gives.

mod budget;
mod guards;
mod kinds;
mod mapper;
mod memory;
mod pages;
mod paging;
mod ranges;
mod resources;
mod segments;
mod unowned;
mod views;

pub(crate) use self::budget::{Budget, Changes};
pub use self::guards::Checking;
pub(crate) use self::guards::{Guards, Layout};
pub(crate) use self::kinds::{Supply, Traits, choose};
pub(crate) use self::memory::{Growth, Manner, Memory, Setup};
pub(crate) use self::pages::{Page, PageTable, Presence};
pub(crate) use self::paging::Job;
pub(crate) use self::ranges::{Ranges, bytes_in, outside, overlap};
pub(crate) use self::unowned::Run;
pub(crate) use self::views::{Alias, Rest, View, ViewKind, Views};
