//! The native library of the Python package.
//!
//! A [`FrameworkPool`] keeps the rules of PyTorch's and CuPy's own allocators. The package reaches
//! one through `ffi`, and CuPy through `cupy`. PyTorch calls cupool/torch/allocator.cpp, which calls
//! `hooks`, which finds the device's pool in `adapter`.

mod adapter;
mod allocation;
mod blocks;
mod checkpoint;
mod cupy;
mod device;
mod ffi;
mod holes;
mod hooks;
mod lanes;
mod ledger;
mod mappings;
mod parking;
mod pool;
mod private;
mod proxy;
mod quarantine;
mod routes;
mod segments;
mod sharing;
mod sleep;
mod snapshot;

pub use blocks::Recorded;
pub use checkpoint::Checkpoint;
pub use device::Device;
pub use lanes::ALIGN;
pub use ledger::{Action, Event, Gauge, Gauges, Observer, Reset, Usage};
pub use pool::{FrameworkPool, FromPytorch};
pub use private::{PrivateId, Source};
pub use routes::Filter;
pub use snapshot::{Owner, Piece};
