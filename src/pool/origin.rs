//! Where a pool's budget comes from.

use std::any::Any;
use std::ops::Range;

use super::Handle;
use crate::driver::Driver;

pub(crate) enum Origin<D: Driver> {
    Driver,
    /// The caller's memory, with whatever keeps it valid.
    Region(Range<u64>, #[allow(dead_code, reason = "it is only dropped")] Box<dyn Any + Send>),
    Parent(Share<D>),
}

/// A child's place in its parent.
#[derive(Clone)]
pub(crate) struct Share<D: Driver> {
    pub(crate) parent: Handle<D>,
    /// The child's number in the parent's list.
    pub(crate) number: u64,
}
