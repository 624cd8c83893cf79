//! Finding free memory wherever it is, and taking it safely.
//!
//! Free memory can be in a lane's heap, in a lane's quarantine, or on the unowned list. A *survey*
//! lists on a [`FreeMap`](crate::policy::FreeMap) the pieces that one [`Recipient`] may have. The
//! policy chooses among the pieces, and a [`Transfer`] takes them: as they lie, mapped into a view,
//! or to give them back to the driver.
//!
//! Other lanes go on allocating and freeing all the while, so a map can be stale. A transfer checks
//! each piece and its fence again, and reports a stale map instead of taking anything unsafe.

mod listing;
mod recipient;
mod release;
mod survey;
mod sweep;
mod transfer;
mod views;

pub(crate) use self::recipient::Recipient;
pub(crate) use self::release::{make_room, release_down_to, split};
pub(crate) use self::survey::{survey, survey_idle, survey_unowned};
pub(crate) use self::sweep::{Sweep, age_own_segments, is_victim, take_over};
pub(crate) use self::transfer::Transfer;
pub(crate) use self::views::{begin_growable, lengthen_view, make_view};
