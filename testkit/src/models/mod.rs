//! The models of the library. Each has a function `run`, which takes the bytes of one program.

pub mod arena;
pub mod graphs;
pub mod heap;
pub mod list;
pub mod pool;
