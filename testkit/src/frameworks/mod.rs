//! The Python package's pools on the simulated device, called as PyTorch and CuPy call them.

pub mod model;
pub mod rig;
pub mod witness;
