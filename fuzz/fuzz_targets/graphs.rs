//! Drives the model in tests/models/graphs/.
#![no_main]

#[path = "../../tests/models/graphs/mod.rs"]
mod graphs;
#[path = "../../tests/models/input.rs"]
mod input;

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| graphs::run(bytes));
