//! What can go wrong, in the words of the C interface. No error uses host allocation.

use std::fmt::{self, Write};

use cupool::{DriverError, Limit};

use crate::ffi::Status;

/// The result of a call.
pub type Result<T = ()> = std::result::Result<T, Error>;

/// Why a call failed.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Error {
    /// The pool refused.
    Pool(cupool::Error),
    /// No live allocation starts at this address.
    UnknownAddress(u64),
    /// An argument is wrong, for the reason given.
    Invalid(&'static str),
    /// The memory that was given for a sleeping pool's contents cannot hold them.
    KeepTooSmall {
        /// The size of the contents.
        needed_bytes: u64,
        /// The size of that memory.
        given_bytes: u64,
    },
    /// A framework's private pool needs a segment, and the budget or the memory fraction forbids it.
    NoRoomForSegment {
        /// The segment's size.
        bytes: u64,
        /// What the limit still allows.
        available_bytes: u64,
    },
    /// The host has no memory for the bookkeeping.
    NoHostMemory,
    /// The caller's file could not be written.
    Write,
    /// A panic was stopped at the boundary.
    Panicked,
}

/// The library's messages name its Rust settings. These are their C counterparts.
const C_NAMES: [(&str, &str); 10] = [
    ("Builder::budget", "budget_bytes"),
    ("Builder::budget_fraction", "budget_fraction"),
    ("Builder::reserve", "initial_bytes"),
    ("Backing::Virtual", "CUPOOL_MEMORY_DEVICE"),
    ("Builder::on_recall", "on_recall"),
    ("Pool::keep_ready", "cupool_keep_ready"),
    ("Lane::alloc", "cupool_malloc"),
    ("Lane::alloc_wait", "cupool_malloc_wait"),
    ("Pool::forget_stream", "cupool_forget_stream"),
    ("Pool::lane", "cupool_register_stream"),
];

impl Error {
    /// Its code in the C interface.
    pub fn status(&self) -> Status {
        match self {
            Self::Pool(error) => pool_status(error),
            Self::UnknownAddress(_) => Status::CupoolErrorUnknownAddress,
            Self::Invalid(_) | Self::KeepTooSmall { .. } => Status::CupoolErrorInvalidArgument,
            Self::NoHostMemory | Self::NoRoomForSegment { .. } => Status::CupoolErrorOutOfMemory,
            Self::Write => Status::CupoolErrorIo,
            Self::Panicked => Status::CupoolErrorInternal,
        }
    }
}

fn pool_status(error: &cupool::Error) -> Status {
    use cupool::Error::*;
    match error {
        _ if error.is_pending() => Status::CupoolErrorPending,
        OutOfMemory(figures) if figures.limit == Limit::NotReady => Status::CupoolErrorNotReady,
        OutOfMemory(_)
        | TooLarge { .. }
        | ReservationTooLarge { .. }
        | NoAddresses { .. }
        | Driver(DriverError { code: DriverError::OUT_OF_MEMORY, .. }) => {
            Status::CupoolErrorOutOfMemory
        }
        Driver(_) | NoDriver { .. } | OldDriver { .. } | Forked => Status::CupoolErrorCuda,
        Invalid(_)
        | BudgetTooSmall { .. }
        | Resize { .. }
        | ForeignStream { .. }
        | UnknownStream => Status::CupoolErrorInvalidArgument,
        Capacity { .. } => Status::CupoolErrorCapacity,
        Capturing | GraphsAlive { .. } => Status::CupoolErrorCapture,
        Asleep => Status::CupoolErrorAsleep,
        _ => Status::CupoolErrorInternal,
    }
}

impl From<cupool::Error> for Error {
    fn from(error: cupool::Error) -> Self {
        Self::Pool(error)
    }
}

impl std::error::Error for Error {}

impl fmt::Display for Error {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match *self {
            Self::Pool(cupool::Error::Capacity { setting, capacity }) => {
                let advice = match setting {
                    "blocks" => "raise `max_allocations`",
                    "lanes" => "raise `max_streams`, or call `cupool_forget_stream`",
                    "graphs" => "raise `max_graphs`",
                    _ => "allocate in larger pieces",
                };
                write!(f, "all {capacity} of the pool's {setting} are in use: {advice}")
            }
            Self::Pool(cupool::Error::Asleep) => f.write_str("the pool is asleep: wake it first"),
            Self::Pool(error) => write!(WithCNames(f), "{error}"),
            Self::UnknownAddress(address) => write!(
                f,
                "no live allocation of this pool starts at {address:#x}: it is freed already, or was never the pool's"
            ),
            Self::Invalid(reason) => f.write_str(reason),
            Self::KeepTooSmall { needed_bytes, given_bytes } => write!(
                f,
                "the pool's contents need {needed_bytes} bytes, and `keep` has {given_bytes}: the pool is still awake"
            ),
            Self::NoRoomForSegment { bytes, available_bytes } => write!(
                f,
                "a new segment needs {bytes} bytes, and the budget and the memory fraction leave {available_bytes}"
            ),
            Self::NoHostMemory => f.write_str(
                "the host has no memory for the pool's bookkeeping: lower `max_allocations`",
            ),
            Self::Write => f.write_str("the file could not be written"),
            Self::Panicked => f.write_str("cupool panicked: standard error has the details"),
        }
    }
}

/// Replaces the [`C_NAMES`] that stand between backticks.
struct WithCNames<W>(W);

impl<W: Write> Write for WithCNames<W> {
    fn write_str(&mut self, text: &str) -> fmt::Result {
        text.split_inclusive('`').try_for_each(|piece| {
            match C_NAMES.iter().find(|(rust, _)| piece.strip_suffix('`') == Some(rust)) {
                Some((_, c)) => write!(self.0, "{c}`"),
                None => self.0.write_str(piece),
            }
        })
    }
}
