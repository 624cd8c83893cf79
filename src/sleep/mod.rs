//! Giving a pool's pages up while its buffers and graphs keep their addresses, and getting pages again.
//!
//! A sleep, a wake and a switch are made of the same parts. Each goes through the pages in *steps* of 64 MiB, so
//! that the driver's calls for one step overlap the copies of another. A switch from A to B runs both at once:
//!
//! ```text
//! A's own stream   checksum | save 0 | save 1 | save 2 |
//! the host                           | pass 0 | pass 1 | pass 2 |
//! B's own stream                       | load 0 | load 1 | load 2 |
//! B's lane                                      | kernels on step 0, 1 and 2 |
//! ```
//!
//! To *pass* a step is to unmap its pages from A, and to map the same pages in B. No page is ever mapped in both. If A's
//! contents have not changed since its last sleep, there is nothing to save, and the loads begin after the checksum.
//!
//! | part | file |
//! |---|---|
//! | shutting out uses and other threads' sleeps, and listing the memory | `change.rs` |
//! | finding what has changed, and giving it room in the backup | `save.rs` |
//! | saving and unmapping the pages, and releasing or passing them | `eviction.rs` |
//! | mapping pages, and copying the contents back | `load.rs` |
//! | the work that a safe sleep cannot see, and so refuses | `unseen.rs` |
//!
//! `family/sleepers.rs` has the budgets, and `stream/arrivals.rs` the waits for a load that is still running.

mod change;
mod eviction;
mod load;
mod save;
mod unseen;

pub(crate) use self::change::{Change, check_can_sleep, settle, used_bytes};
pub(crate) use self::eviction::Eviction;
pub(crate) use self::load::{Load, finish_wake};
pub(crate) use self::save::Source;
pub(crate) use self::unseen::note_cudarc_call;
