//! The order of work that uses one buffer from several streams, devices or libraries.

mod devices;
mod interop;
pub mod marks;
pub mod slabs;
pub mod streams;
