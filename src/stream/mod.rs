//! Streams and fences: has this work finished, and if not, make that stream wait for it.
//!
//! Time is a counter of ticks. A [`Fence`] names a stream and a tick, and has passed once all work
//! that was queued there before that tick has finished. Making a fence costs no driver call. An
//! event is recorded only when somebody asks about one, and it answers for every earlier fence too.

mod arrivals;
mod clock;
mod events;
mod fence;
mod table;
mod timeline;
mod users;
mod waiter;

pub(crate) use self::arrivals::{ALL_ADDRESSES, Schedule};
pub use self::clock::CaptureGate;
pub(crate) use self::clock::Tick;
pub(crate) use self::fence::{Awaited, Fence, Progress, SharedSet, StreamId, StreamSet};
pub(crate) use self::table::{FenceContext, Streams};
pub(crate) use self::users::Users;
pub(crate) use self::waiter::{User, Waiter};
