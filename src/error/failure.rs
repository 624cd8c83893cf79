//! Why an operation under the pool's lock failed, in a form that the miss path can act on.

use super::{DriverError, Error};

/// Why a request was refused.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Cause {
    /// There would be enough, if the work on so many bytes had finished.
    Unfinished(u64),
    /// There would be enough, if the driver gave what the budget allows.
    Device,
    /// There would be enough, if a capture did not keep the pool from the driver.
    Capture,
    /// The request is larger than the whole budget.
    Oversized,
    /// There are too few free bytes, or they are in pieces.
    NoRoom,
}

/// A request for which the pool found no memory.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Refusal {
    /// The size that the error should name.
    pub(crate) requested_bytes: u64,
    /// The memory that the request takes, once it is rounded.
    pub(crate) needed_bytes: u64,
    pub(crate) cause: Cause,
}

/// A table of fixed capacity that a miss can fill.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Table {
    /// The records of blocks, and the runs of unowned memory.
    Blocks,
    /// Pages, segments and dedicated blocks.
    Pages,
    /// Views, and the mappings in them.
    Views,
}

/// A miss has remedies for some refusals and for some full tables. A failure that no remedy cures
/// becomes an [`Error`], with the pool's figures added.
#[derive(Clone, Copy, Debug)]
pub(crate) enum Failure {
    Refused(Refusal),
    Full(Table),
    /// Pages must be created or released first: by a job that the attempt has staged, or by one that
    /// another thread is running. The caller lets go of the lock for that, and then tries again.
    Paging,
    Error(Error),
}

impl Failure {
    pub(crate) fn refused(bytes: u64, cause: Cause) -> Self {
        Self::Refused(Refusal { requested_bytes: bytes, needed_bytes: bytes, cause })
    }
}

impl From<Error> for Failure {
    fn from(error: Error) -> Self {
        Self::Error(error)
    }
}

impl From<DriverError> for Failure {
    fn from(error: DriverError) -> Self {
        Self::Error(error.into())
    }
}
