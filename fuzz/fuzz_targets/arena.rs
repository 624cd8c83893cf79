//! Drives the arena's model.
#![no_main]

use cupool_testkit::models::arena;

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| arena::run(bytes));
