//! The pool: it holds the one lock, and carries out what the policy plans.
//!
//! [`Shared`] has the parts that any thread may use, and [`State`] the ones under the lock. Both are
//! only bundles of owners. The other files are the operations that span several of those owners.

mod capture;
mod children;
mod config;
mod dedicated;
mod ends;
mod free_map;
mod graph_blocks;
mod growable;
mod host;
mod lane_table;
mod lanes;
mod listing;
mod loans;
mod miss;
mod ordering;
mod origin;
mod owned;
mod reclaim;
mod rescue;
mod reservation;
mod rivals;
mod search;
mod shared;
mod sleep;
mod sweep;
mod teardown;
mod terms;
mod transfer;
mod trim;
mod unseen;
mod views;

pub use self::config::Event;
pub(crate) use self::config::{Capacities, Config, Handlers};
pub(crate) use self::ends::{Use, close_conflicts, has_finished, is_ready, mark};
pub(crate) use self::graph_blocks::forget_graphs;
pub(crate) use self::growable::grow;
pub(crate) use self::host::{give_to_host, lend_to_host, try_give_to_host, wait_for_host};
pub(crate) use self::lane_table::Role;
pub(crate) use self::lanes::{forget_stream, open_lane};
pub(crate) use self::loans::{add_borrowers, lend_to_stream, recall};
pub(crate) use self::miss::{Placement, Wanted, lengthen, serve};
pub(crate) use self::ordering::{Target, order_once};
pub(crate) use self::origin::{
    Origin, announce, enable_peer, lend, lend_again, owner_of_pages, regain_share, start,
};
pub(crate) use self::owned::{CaptureAttempt, OwnedGraph};
pub(crate) use self::reclaim::{reclaim_and_report, reclaim_own};
pub(crate) use self::reservation::reserve;
pub(crate) use self::shared::{
    Core, Failure, Handle, HeldBlock, Lane, Locked, Open, Refusal, Shared, State,
};
pub(crate) use self::sleep::{Change, Keep, sleep};
pub(crate) use self::trim::trim;
pub(crate) use self::unseen::note_cudarc_call;
