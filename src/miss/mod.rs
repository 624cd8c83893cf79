//! The miss path: finding memory, under the pool's lock, for a request that a lane's heap cannot serve.
//!
//! A [`Miss`] borrows what that takes: the memory, the lanes, the map of free memory and the pool's
//! demand. Each kind of request has a file here, and describes one *attempt*. `search.rs` has the
//! one loop that repeats the attempt, and most attempts make one *step* (`step.rs`):
//!
//! 1. *Look*: reclaim and sweep as far as the request's reach says, and list the free memory on the map.
//! 2. *Plan*: ask the policy, which is a pure function, what to do.
//! 3. *Carry out* the plan. That finds the memory, or asks for another step with a wider reach.
//!
//! For example, lane B asks for 100 MiB. Its heap has no such hole, and lane A has 300 MiB free on an
//! idle stream:
//!
//! | attempt | reach | what the map shows | plan |
//! |---|---|---|---|
//! | 1 | `Near` | B's own small holes | look again, after a sweep |
//! | 2 | `Surplus` | also A's 300 MiB, now unowned and past their fence | take over all 300 MiB |
//! | 3 | | | none: B's heap places the block |
//!
//! Had A's stream been busy, the second map would have left the 300 MiB out, and the plan would have
//! been to grow. With the budget spent, two more attempts would have widened the reach to `Finished` and
//! then to `Busy`, and B's stream would have taken the memory behind a wait for A's.
//!
//! An attempt that fails gets a *remedy*, if one applies (`remedies.rs`). A search uses each remedy at most once.
//! After a job the miss makes a new search.

mod aside;
mod blocks;
mod chunks;
mod context;
mod dedicated;
mod growable;
mod remedies;
mod reservation;
mod rivals;
mod search;
mod step;
mod terms;
mod trim;

pub(crate) use self::aside::{
    find_budget, find_busy_lease, find_lease, free_bytes_outside, free_page_bytes, keep_ready,
    may_have_free_pages,
};
pub(crate) use self::blocks::{Placement, Wanted, lengthen, serve};
pub(crate) use self::chunks::{map_chunk, release_chunk};
pub(crate) use self::context::Miss;
pub(crate) use self::growable::grow;
pub(crate) use self::reservation::reserve;
pub(crate) use self::trim::trim;
