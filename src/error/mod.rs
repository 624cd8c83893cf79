//! What can go wrong. Making an error uses no host allocation, and printing one needs no driver.

mod driver;
mod failure;
mod text;

use std::fmt;

pub use self::driver::{DriverError, DriverResult};
pub(crate) use self::failure::{Cause, Failure, Need, Refusal, Shape, Table};
pub use self::text::{Bytes, Name};

pub(crate) const NO_HOST_MEMORY: Error =
    Error::Invalid("the host has no memory for bookkeeping of these capacities: lower them");

/// An empty vector that makes no host allocation until it holds more than `capacity` values.
pub(crate) fn reserved_vec<T>(capacity: usize) -> Result<Vec<T>, Error> {
    let mut values = Vec::new();
    values.try_reserve_exact(capacity).map_err(|_| NO_HOST_MEMORY)?;
    Ok(values)
}

/// Why a call failed. The pool goes on working after any of these.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
#[allow(missing_docs, reason = "each variant's text explains its fields")]
pub enum Error {
    /// No memory for a request.
    OutOfMemory(OutOfMemory),
    /// `count` elements of `element_bytes` each are more than any pool can hold.
    TooLarge { count: usize, element_bytes: usize },
    /// All `capacity` entries that the builder's `setting` provides are in use.
    Capacity { setting: &'static str, capacity: u32 },
    /// A `try_` call would have had to take the pool's lock, or to wait for the GPU.
    WouldBlock,
    /// The pool has given its memory back with `Pool::sleep`.
    Asleep,
    /// The budget is less than the smallest amount that the backing can reserve.
    BudgetTooSmall { budget_bytes: u64, min_bytes: u64 },
    /// An initial or fixed reservation is more than `limit`, which has `available_bytes`.
    ReservationTooLarge { bytes: u64, available_bytes: u64, limit: &'static str },
    /// A child's `setting`, which is its floor or its budget, cannot be `bytes`, because of `limit`, which has `limit_bytes`.
    Resize { setting: &'static str, bytes: u64, limit: &'static str, limit_bytes: u64 },
    /// The driver or the system refused a range of `bytes` addresses, which `setting` asks for.
    NoAddresses { bytes: u64, setting: &'static str },
    /// An argument or a setting is wrong, for the reason given.
    Invalid(&'static str),
    /// The two sides of a copy have different numbers of elements.
    LengthMismatch { source: usize, destination: usize },
    /// The stream belongs to another `device`, or with `None` to another context of this one.
    ForeignStream { device: Option<u32> },
    /// The call needs a lane on the stream, and there is none.
    UnknownStream,
    /// The call cannot be made on a stream that is being captured, or whose capture has failed.
    Capturing,
    /// A copy or fill in a capture touches `bytes` at `address`, which its graph cannot keep alive.
    UnheldMemory { address: u64, bytes: u64, is_written: bool },
    /// Checking mode found a write `offset` bytes from the start of the buffer at `address`,
    /// outside its `bytes`.
    Overrun { address: u64, bytes: u64, offset: i64, label: Name },
    /// The pool cannot be closed yet. It goes when the last of these does.
    InUse { buffers: u64, bytes: u64, handles: usize },
    /// Graphs outlive the pool, so the `bytes` that they use stay with the process.
    GraphsAlive { graphs: usize, bytes: u64 },
    /// The pool was built before this process forked, and does not survive that.
    Forked,
    /// The driver's `library` could not be loaded.
    NoDriver { library: &'static str },
    /// The driver is older than `needed`. Both are as `cuDriverGetVersion` gives them.
    OldDriver { found: u32, needed: u32 },
    /// The driver refused a call.
    Driver(DriverError),
}

/// The limit that a request ran into.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Limit {
    /// The pool's budget.
    Budget,
    /// The budget has room, and the driver has no more to give.
    Device,
    /// Enough bytes are free, in pieces that cannot be joined.
    Fragmentation,
    /// The memory is freed, and work on it has yet to finish.
    Pending,
    /// The driver's own pool may not be asked for memory during a capture.
    Capture,
    /// A child's budget has room, and its parent has no more to give.
    Family,
    /// `Lane::alloc_ready` would have had to call the driver.
    NotReady,
}

/// The pool's figures when a request failed.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct OutOfMemory {
    /// The pool's name.
    pub pool: Name,
    /// What stood in the way.
    pub limit: Limit,
    /// What was asked for.
    pub requested_bytes: u64,
    /// The pool's budget, or what it had when it was frozen.
    pub budget_bytes: u64,
    /// Allocated to live buffers.
    pub live_bytes: u64,
    /// Freed, and waiting for work to finish.
    pub pending_bytes: u64,
    /// Kept for CUDA graphs.
    pub graph_bytes: u64,
    /// Given to child pools.
    pub child_bytes: u64,
    /// The largest free run.
    pub largest_free_bytes: u64,
    /// The label or child pool that holds the most. Empty if there is none.
    pub holder: Name,
    /// What `holder` holds.
    pub holder_bytes: u64,
    pub(crate) pages: Pages,
}

/// Whether a pool moves its free pages together, which decides the remedy for fragmentation.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Pages {
    Move,
    /// They would, in a growing pool on virtual memory.
    CouldMove,
    Stay,
}

// Clippy's `result_large_err` would fire in every caller at 128 bytes.
static_assertions::const_assert!(size_of::<Error>() < 128);

impl Error {
    /// Whether the same request may succeed once queued work has finished.
    pub fn is_pending(&self) -> bool {
        matches!(self, Self::OutOfMemory(OutOfMemory { limit: Limit::Pending, .. }))
    }

    pub(crate) fn driver_code(&self) -> Option<u32> {
        if let Self::Driver(error) = self { Some(error.code) } else { None }
    }

    pub(crate) fn is_driver_out_of_memory(&self) -> bool {
        self.driver_code() == Some(DriverError::OUT_OF_MEMORY)
    }
}

impl From<DriverError> for Error {
    fn from(error: DriverError) -> Self {
        Self::Driver(error)
    }
}

impl std::error::Error for Error {}

impl fmt::Display for Error {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match *self {
            Self::OutOfMemory(figures) => figures.fmt(f),
            Self::TooLarge { count, element_bytes } => write!(
                f,
                "{count} elements of size {element_bytes} are past the limit of {} for one buffer",
                Bytes(crate::arena::MAX_BYTES)
            ),
            Self::Capacity { setting, capacity } => {
                write!(f, "all {capacity} of the pool's {setting} are in use: raise `Builder::{setting}`")
            }
            Self::WouldBlock => f.write_str("the call would have to take the pool's lock or wait for the GPU, and a `try_` call does neither"),
            Self::Asleep => f.write_str("the pool is asleep: call `Pool::wake` first"),
            Self::BudgetTooSmall { budget_bytes, min_bytes } => {
                write!(f, "a budget of {} is too small: this backing needs at least {}", Bytes(budget_bytes), Bytes(min_bytes))
            }
            Self::ReservationTooLarge { bytes, available_bytes, limit } => write!(
                f,
                "cannot reserve {} ({bytes} bytes): {limit} is {} ({available_bytes} bytes)",
                Bytes(bytes),
                Bytes(available_bytes)
            ),
            Self::Resize { setting, bytes, limit, limit_bytes } => write!(
                f,
                "the pool's {setting} cannot be {} ({bytes} bytes): {limit} is {} ({limit_bytes} bytes)",
                Bytes(bytes),
                Bytes(limit_bytes)
            ),
            Self::NoAddresses { bytes, setting } => write!(
                f,
                "a range of {} of addresses was refused, as on a small card or under `ulimit -v`: lower `{setting}`",
                Bytes(bytes)
            ),
            Self::Invalid(reason) => f.write_str(reason),
            Self::LengthMismatch { source, destination } => {
                write!(f, "cannot copy {source} elements to a destination of {destination}")
            }
            Self::ForeignStream { device: Some(device) } => write!(
                f,
                "the stream is on device {device}, not the pool's, and can have no lane here: allocate from a pool there. After `Pool::enable_peer` it can use this pool's buffers through `Launch` and copies"
            ),
            Self::ForeignStream { device: None } => f.write_str("the stream is in another context than the pool's"),
            Self::UnknownStream => f.write_str("the pool does not know this stream: open a lane on it with `Pool::lane` first"),
            Self::Capturing => f.write_str(
                "a capture, perhaps one that has failed, keeps this call from its stream: make the call before the capture or after it",
            ),
            Self::UnheldMemory { address, bytes, is_written } => write!(
                f,
                "a copy or memset in the capture {} {} at {address:#x}, which the graph cannot keep alive for that use, as with a `Vec` or a `CudaSlice`: pass a pool's buffer, or keep the memory alive yourself and call `Lane::capture_unchecked`",
                if is_written { "writes" } else { "reads" },
                Bytes(bytes)
            ),
            Self::Overrun { address, bytes, offset, label } => {
                write!(f, "a write at offset {offset} fell outside the {bytes}-byte buffer at {address:#x}")?;
                if label.is_empty() { Ok(()) } else { write!(f, ", labelled {label:?}") }
            }
            Self::InUse { buffers, bytes, handles } => write!(
                f,
                "the pool stays open for {buffers} live buffers ({}), and for {handles} lanes, graphs, children and clones",
                Bytes(bytes)
            ),
            Self::GraphsAlive { graphs, bytes } => write!(
                f,
                "{graphs} CUDA graphs outlive the pool, so {} stay reserved until the process ends: destroy them first, or capture with `Lane::capture`",
                Bytes(bytes)
            ),
            Self::Forked => f.write_str("this process is a fork of the one that built the pool, and neither CUDA nor the pool's locks survive a fork"),
            Self::NoDriver { library } => write!(f, "no CUDA driver: {library} could not be loaded"),
            Self::OldDriver { found, needed } => write!(
                f,
                "the driver supports CUDA {}.{}, and cupool needs {}.{} or later",
                found / 1000,
                found % 1000 / 10,
                needed / 1000,
                needed % 1000 / 10
            ),
            Self::Driver(error) => error.fmt(f),
        }
    }
}

impl fmt::Display for OutOfMemory {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(
            f,
            "pool {:?} is out of memory: {} requested, budget {}, live {}, pending {}, largest free {}",
            self.pool,
            Bytes(self.requested_bytes),
            Bytes(self.budget_bytes),
            Bytes(self.live_bytes),
            Bytes(self.pending_bytes),
            Bytes(self.largest_free_bytes),
        )?;
        for (bytes, holder) in [(self.graph_bytes, "graphs"), (self.child_bytes, "child pools")] {
            if bytes > 0 {
                write!(f, ", {holder} hold {}", Bytes(bytes))?;
            }
        }
        if !self.holder.is_empty() {
            write!(
                f,
                "; the largest holder is {:?} with {}",
                self.holder,
                Bytes(self.holder_bytes)
            )?;
        }
        f.write_str(match self.limit {
            Limit::Budget if self.requested_bytes > self.budget_bytes => {
                ". The request is larger than the whole budget: raise `Builder::budget`"
            }
            Limit::Budget if self.live_bytes == 0 && self.graph_bytes > self.child_bytes => {
                ". The budget is spent: drop graphs, or raise `Builder::budget`"
            }
            Limit::Budget if self.live_bytes == 0 && self.child_bytes > 0 => {
                ". The budget is spent: lower the child pools' floors, or raise `Builder::budget`"
            }
            Limit::Budget if self.live_bytes == 0 => ". The budget is spent: raise `Builder::budget`",
            Limit::Budget => ". The budget is spent: free buffers, or raise `Builder::budget`",
            Limit::Family => {
                ". The budget has room and the parent has none: raise this pool's floor, or have the family's other pools give memory up with `Builder::on_recall`"
            }
            Limit::NotReady => {
                ". No memory that is ready can hold it: call `Pool::keep_ready` beforehand, or `Lane::alloc`"
            }
            Limit::Device if self.live_bytes == 0 => {
                ". The budget has room and the device has none: trim other pools, or stop other users of the device"
            }
            Limit::Device => {
                ". The budget has room and the device has none: free buffers, or trim other pools and stop other users of the device"
            }
            Limit::Fragmentation => match self.pages {
                Pages::Move => {
                    ". The free bytes share their pages with live buffers, or are in other lanes' keeping: free buffers, or raise `Builder::budget`"
                }
                Pages::CouldMove => {
                    ". The free bytes are in pieces that cannot be joined, or in other lanes' keeping: raise `Builder::budget`, or use a growing pool on `Backing::Virtual`, which moves free pages"
                }
                Pages::Stay => {
                    ". The free bytes are in pieces that cannot be joined, or in other lanes' keeping: free buffers, or raise `Builder::budget`"
                }
            },
            Limit::Pending => {
                ". Freed memory is waiting for queued work, or for another stream's capture to end: wait with `Lane::alloc_wait`, or raise `Builder::budget`"
            }
            Limit::Capture => {
                ". The driver's pool cannot grow during a capture: run the work once beforehand, or raise `Builder::reserve`"
            }
        })
    }
}
