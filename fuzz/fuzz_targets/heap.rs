//! Drives the heap's model.
#![no_main]

use cupool_testkit::models::heap;

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| heap::run(bytes));
