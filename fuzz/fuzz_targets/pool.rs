//! Drives random programs on the whole pool.
#![no_main]

use cupool_testkit::models::pool;

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| {
    pool::run(bytes, pool::Faults::FromInput);
});
