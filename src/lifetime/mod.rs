//! The beginning and the end of a pool, and of its lanes.

mod lanes;
mod start;
mod teardown;

pub(crate) use self::lanes::{forget_stream, open_lane};
pub(crate) use self::start::fill;
