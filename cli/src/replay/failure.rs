//! What can go wrong in a replay.

use std::fmt;

use cupool::{DriverError, Error};

/// Why a replay ended early.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Failure {
    /// The pool refused a call.
    Pool {
        /// Its reason.
        error: Box<Error>,
        /// The event and the pass, if one was being played.
        place: Option<String>,
    },
    /// The system would not start a thread, for this reason.
    Thread(String),
    /// Verification found that two blocks share memory.
    Corrupt(String),
}

impl Failure {
    /// Whether the pool ran out of memory or of a capacity, or had too little to be built.
    pub fn ran_out(&self) -> bool {
        let Self::Pool { error, .. } = self else { return false };
        matches!(
            **error,
            Error::OutOfMemory(_)
                | Error::TooLarge { .. }
                | Error::Capacity { .. }
                | Error::BudgetTooSmall { .. }
                | Error::ReservationTooLarge { .. }
                | Error::Driver(DriverError { code: DriverError::OUT_OF_MEMORY, .. })
        )
    }
}

impl From<Error> for Failure {
    fn from(error: Error) -> Self {
        Self::Pool { error: error.into(), place: None }
    }
}

impl fmt::Display for Failure {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Pool { error, place: Some(place) } => write!(f, "at {place}: {error}"),
            Self::Pool { error, place: None } => error.fmt(f),
            Self::Thread(cause) => write!(f, "the host has no room for another thread: {cause}"),
            Self::Corrupt(finding) => write!(f, "verification failed: {finding}"),
        }
    }
}

impl std::error::Error for Failure {}
