//! cupool's benchmarks. docs/performance.md describes the method.

pub mod contestants;
pub mod device;
pub mod family;
pub mod heuristics;
pub mod loads;
pub mod measure;
pub mod micro;
pub mod pinning;
pub mod player;
pub mod report;
pub mod scaling;
pub mod serving;
pub mod switch;
pub mod workload;

/// Any failure. A benchmark only prints it.
pub type Error = Box<dyn std::error::Error + Send + Sync>;

/// The result of a benchmark step.
pub type Result<T = ()> = std::result::Result<T, Error>;
