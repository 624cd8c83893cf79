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
                crate::rig::simulated::run(super::$name);
            })*
        }

        mod gpu {
            $(#[test]
            #[ignore = "needs a GPU"]
            fn $name() {
                crate::rig::gpu::run(super::$name);
            })*
        }
    };
}

mod rig;

mod graphs;
mod judge;
mod lifetimes;
mod memory;
mod ordering;
mod soak;
