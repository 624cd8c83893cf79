//! CUDA graphs: capturing them, the memory that they hold, and their launches.

mod captures;
pub mod held;
pub mod owned;
pub mod replays;
