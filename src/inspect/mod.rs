//! Looking into a pool: its statistics, dumps, snapshots and out-of-memory errors. Nothing in the
//! pool reads any of them back.

#[cfg(feature = "sim")]
mod audit;
mod available;
mod dump;
mod report;
#[cfg(feature = "snapshot")]
mod snapshot;

#[cfg(feature = "sim")]
pub(crate) use self::audit::audit;
pub(crate) use self::available::available_bytes;
pub use self::dump::{BlockInfo, BlockState, Dump, Holder};
pub(crate) use self::report::{
    dump, explain, in_use, lane_stats, name_largest_label, pool_stats, reset_peaks, total_stats,
};
