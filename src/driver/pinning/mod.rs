//! Preparing host memory on Linux for the driver to pin.
//!
//! `cuMemHostAlloc` faults in small pages on one thread, and holds up other threads' launches
//! meanwhile. It is several times faster to map huge pages ([`Mapping`]), fault them in on a few
//! threads ([`touch`]) that run near the GPU ([`Cpus`]), and only then call the driver. The kernel
//! kills a process that touches more memory than there is, so [`available_bytes`] is asked first.
//!
//! A pool runs this code when it grows, so none of it uses Rust's host allocator.

mod available;
mod cpus;
mod files;
mod mapping;
#[cfg(test)]
mod tests;
mod touch;

pub(super) use available::{available_bytes, has_room};
pub(super) use cpus::Cpus;
pub(super) use mapping::{HUGE_PAGE_BYTES, Mapping};
pub(super) use touch::touch;
