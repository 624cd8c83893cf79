//! Programs that are right under PyTorch's and CuPy's allocators, with the simulated device as the judge.

mod devices;
mod graphs;
mod pages;
mod private;
mod sleep;
mod streams;
mod traces;
mod waits;

use cupool_testkit::frameworks::model;
use cupool_testkit::input;

#[test]
fn seeded_programs_pass_the_judge() {
    input::for_seeds(400, 1500, model::run);
}
