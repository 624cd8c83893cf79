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

/// The form in which more memory would serve a request.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Shape {
    /// One run of addresses.
    Run,
    /// Whole pages, which need not touch.
    Pages,
    /// Unspent budget.
    Budget,
}

/// What a pool would need from its family, in order to serve a request that it has refused.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Need {
    pub(crate) shape: Shape,
    /// A run of this size would serve by itself.
    pub(crate) run_bytes: u64,
    /// So much more would serve together with the pool's own free memory.
    pub(crate) lacking_bytes: u64,
    pub(crate) wants_large_pages: bool,
    /// Whether memory with work queued on it would serve, behind a wait on the GPU.
    pub(crate) can_wait: bool,
}

/// A request for which the pool found no memory.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Refusal {
    /// The size that the error should name.
    pub(crate) requested_bytes: u64,
    /// The memory that the request takes, once it is rounded.
    pub(crate) needed_bytes: u64,
    pub(crate) cause: Cause,
    /// `None` if no more memory could help.
    pub(crate) need: Option<Need>,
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
        Self::Refused(Refusal { requested_bytes: bytes, needed_bytes: bytes, cause, need: None })
    }

    /// The refusal of a request for which the budget has room, and the device has `free_bytes`.
    pub(crate) fn device_is_full(bytes: u64, free_bytes: u64) -> Self {
        let need = Some(Need {
            shape: Shape::Budget,
            run_bytes: bytes,
            lacking_bytes: bytes.saturating_sub(free_bytes).max(1),
            wants_large_pages: false,
            can_wait: false,
        });
        let cause = Cause::Device;
        Self::Refused(Refusal { requested_bytes: bytes, needed_bytes: bytes, cause, need })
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
