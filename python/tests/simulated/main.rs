//! Programs that are right under PyTorch's and CuPy's allocators, with the simulated device as the judge.

mod devices;
mod graphs;
#[path = "../../../tests/models/input.rs"]
mod input;
mod model;
mod pages;
mod private;
mod rig;
mod sleep;
mod streams;
mod traces;
mod waits;
mod witness;

#[test]
fn seeded_programs_pass_the_judge() {
    input::for_seeds(400, 1500, model::run);
}
