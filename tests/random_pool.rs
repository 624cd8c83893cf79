//! Random programs on the whole pool, judged by the simulated device.
//!
//! A failure names its seed. `SEED=n cargo test --test random_pool seeded` shrinks that program
//! and prints its steps. With `INPUT=file` in place of the seed, it does so for a fuzzer's input.

use std::panic::catch_unwind;

use cupool_testkit::input;
use cupool_testkit::models::graphs;
use cupool_testkit::models::pool::{self, Faults, RECORD_BYTES};

fn run(bytes: &[u8]) {
    pool::run(bytes, Faults::FromInput);
}

/// Leaves out ever shorter runs of steps, for as long as the program still fails.
fn shrink(bytes: &[u8]) -> Vec<u8> {
    let mut records: Vec<&[u8]> = bytes.chunks(RECORD_BYTES).collect();
    for run_len in [64, 16, 4, 1, 1, 1] {
        for start in (2..records.len()).step_by(run_len).rev() {
            let mut fewer = records.clone();
            fewer.drain(start..records.len().min(start + run_len));
            if catch_unwind(|| run(&fewer.concat())).is_err() {
                records = fewer;
            }
        }
    }
    records.concat()
}

fn explain(bytes: &[u8]) {
    let shortest = shrink(bytes);
    eprintln!("the shortest form: {shortest:?}");
    pool::run_aloud(&shortest);
}

#[test]
fn seeded_programs_pass_the_judge() {
    if let Some(file) = std::env::var_os("INPUT") {
        return explain(&std::fs::read(file).unwrap());
    }
    let check = if std::env::var_os("SEED").is_some() { explain } else { run };
    input::for_seeds(400, 300 * RECORD_BYTES, check);
}

#[test]
fn programs_with_owned_graphs_pass_the_judge() {
    input::for_seeds(400, 2000, graphs::run);
}
