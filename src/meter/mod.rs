//! What the pool writes down for people: counters, labels and the log. No decision reads any of it.

mod counters;
mod labels;
mod recorder;
mod stats;

pub(crate) use self::counters::{LaneCounters, PoolCounters};
pub use self::labels::Label;
pub(crate) use self::labels::Labels;
pub use self::recorder::{Action, Record, Recorder};
pub use self::stats::{Metric, Stats};
