//! Drives the C interface with right and wrong calls.
#![no_main]

use cupool_testkit::capi::script;

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| script::run(bytes));
