//! Ordering each use of a block after the earlier uses that conflict with it.
//!
//! Two uses conflict if either one writes. Uses on one stream are in order already, so a block that
//! only its lane's stream uses needs no bookkeeping. The first use by anyone else makes the block
//! *tracked*: from then on the pool records which streams have read the block and which have written it.
//!
//! For example, a buffer belongs to a lane on stream A:
//!
//! | call | recorded afterwards | what the pool queues |
//! |---|---|---|
//! | A writes | nothing | nothing |
//! | B reads | writer A, reader B | an event on A, and a wait for that event on B |
//! | C reads | writer A, readers B and C | a wait for A on C, and none for B, since two reads do not conflict |
//! | A writes the whole buffer | nothing | waits for B and C on A |
//!
//! After the last row, A is behind every earlier use, so the block is untracked again. Had the buffer
//! been dropped instead, its block would have waited in the quarantine until B and C had finished.
//!
//! `ordering.rs` does this for streams, and `host.rs` for the host. `ends.rs` narrows a wait from all
//! that a stream has queued to just the use in question. `loans.rs` orders parts of a slab, and
//! `contents.rs` puts a use behind the copies of a wake.

mod contents;
mod ends;
mod host;
mod loans;
mod ordering;

pub(crate) use self::contents::{await_block, await_contents};
pub(crate) use self::ends::{Use, close_conflicts, has_finished, is_ready, mark};
pub(crate) use self::host::{give_to_host, lend_to_host, try_give_to_host, wait_for_host};
pub(crate) use self::loans::{add_borrowers, fence_all_uses, lend_to_stream, recall};
pub(crate) use self::ordering::{Target, order_once};
