//! Drives the list's model.
#![no_main]

use cupool_testkit::models::list;

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| list::run(bytes));
