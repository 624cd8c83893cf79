//! Drives random programs of owned graphs.
#![no_main]

use cupool_testkit::models::graphs;

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| graphs::run(bytes));
