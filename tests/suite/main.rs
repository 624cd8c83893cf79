//! The rules of docs/streams.md, as one suite for the simulated device and for a GPU.
//!
//! `cargo test --test suite` runs it on the simulated device. For a GPU, add
//! `-- --ignored gpu --test-threads=1`, and `--skip gpu_soak` to save a minute.
#![cfg(all(feature = "f16", not(loom)))]

/// Makes two tests of each generic scenario: `sim::name` and `gpu::name`.
macro_rules! scenarios {
    ($($name:ident),* $(,)?) => {
        mod sim {
            $(#[test]
            fn $name() {
                crate::simulated::run(super::$name);
            })*
        }

        mod gpu {
            $(#[test]
            #[ignore = "needs a GPU"]
            fn $name() {
                crate::gpu::run(super::$name);
            })*
        }
    };
}

mod gpu;
mod rig;
mod simulated;

mod captures;
mod devices;
mod graphs;
mod host;
mod interop;
mod judge;
mod lanes;
mod lifetimes;
mod marks;
mod memory;
mod owned;
mod replays;
mod slabs;
mod sleep;
mod soak;
mod streams;
mod views;
