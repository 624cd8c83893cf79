//! Drives the Python package's pool under PyTorch's and CuPy's rules.
#![no_main]

use cupool_testkit::frameworks::model;

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| model::run(bytes));
