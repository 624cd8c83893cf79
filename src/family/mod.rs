//! A pool among others: lending memory to a child, and sleeping so that others can have the memory.

mod lending;
mod sleep;
mod unseen;

pub(crate) use self::lending::{announce, enable_peer, lend, regain_share};
pub(crate) use self::sleep::{Change, sleep};
pub(crate) use self::unseen::note_cudarc_call;
