//! Drives random programs on a family of pools with floors, recalls and resizable slabs.
#![no_main]

use cupool_testkit::models::family;
use cupool_testkit::models::pool::Faults;

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| {
    family::run(bytes, Faults::FromInput);
});
