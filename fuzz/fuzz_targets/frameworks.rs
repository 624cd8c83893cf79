//! Drives the Python package's pool with the model in python/tests/simulated/model.rs.
#![no_main]

#[path = "../../tests/models/input.rs"]
mod input;
#[path = "../../python/tests/simulated/model.rs"]
mod model;
#[path = "../../python/tests/simulated/rig.rs"]
mod rig;
#[path = "../../python/tests/simulated/witness.rs"]
mod witness;

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| model::run(bytes));
