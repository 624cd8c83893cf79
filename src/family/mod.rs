//! A pool among others: sharing a budget with a parent and children.
//!
//! A child has a *share* of its parent's budget. The share is never less than the child's *floor*, and never more
//! than its *budget*. It comes in two forms:
//!
//! - *Credit* is budget that the child spends at the driver itself. A growing parent gives the floor as credit.
//! - A *lease* is memory that the parent has mapped already (`backing/memory/leases.rs`). It changes owner with no
//!   driver call. A fixed parent gives nothing else, and a growing one prefers leases above the floor.
//!
//! | step | file |
//! |---|---|
//! | a child joins its parent, leaves it, or has its floor or budget changed | `bounds.rs` |
//! | a pool that has refused a request looks for help, and in which order | `shortage.rs` |
//! | a parent raises a child's share | `lending.rs` |
//! | a child gives back what it does not use above its floor | `recall.rs` |
//! | a child's handler is asked to free what is in use | `asker.rs` |
//! | a sleeping child gives up its share, and gets it back | `sleepers.rs` |
//!
//! A share changes only under both pools' locks, of which the parent's is taken first.

mod asker;
mod bounds;
mod lending;
mod recall;
mod shortage;
mod sleepers;
mod tie;

pub(crate) use self::bounds::{abandon, announce, enable_peer, join, leave, set_budget, set_floor};
pub(crate) use self::recall::shed_excess;
pub(crate) use self::shortage::Shortage;
pub(crate) use self::sleepers::{Portion, hand_over, idle_and_lacking_bytes, regain_share, settle};
