//! Random programs on the whole pool, and on families of pools, judged by the simulated device.
//!
//! A failure names its seed. `SEED=n cargo test --test random_pool seeded_programs`, or the name of another
//! test here, shrinks that program and prints its steps. With `INPUT=file` in place of the seed, it does so for a
//! fuzzer's input.

use std::panic::{self, catch_unwind};

use cupool_testkit::input;
use cupool_testkit::models::pool::{self, Faults, RECORD_BYTES};
use cupool_testkit::models::{family, graphs};

/// A model whose input is a list of records, of which the first few choose the settings.
struct Model {
    header_records: usize,
    run: fn(&[u8]),
    run_aloud: fn(&[u8]),
}

impl Model {
    /// Leaves out ever shorter runs of steps, for as long as the program still fails.
    fn shrink(&self, bytes: &[u8]) -> Vec<u8> {
        let (mut records, run): (Vec<&[u8]>, _) = (bytes.chunks(RECORD_BYTES).collect(), self.run);
        let hook = panic::take_hook();
        panic::set_hook(Box::new(|_| {}));
        for run_len in [64, 16, 4, 1, 1, 1] {
            for start in (self.header_records..records.len()).step_by(run_len).rev() {
                let mut fewer = records.clone();
                fewer.drain(start..records.len().min(start + run_len));
                if catch_unwind(|| run(&fewer.concat())).is_err() {
                    records = fewer;
                }
            }
        }
        panic::set_hook(hook);
        records.concat()
    }

    fn explain(&self, bytes: &[u8]) {
        let shortest = self.shrink(bytes);
        eprintln!("the shortest form: {shortest:?}");
        (self.run_aloud)(&shortest);
    }

    fn check(&self, cases: u64, most_records: usize) {
        if let Some(file) = std::env::var_os("INPUT") {
            return self.explain(&std::fs::read(file).unwrap());
        }
        let explains = std::env::var_os("SEED").is_some();
        input::for_seeds(cases, most_records * RECORD_BYTES, |bytes| {
            if explains { self.explain(bytes) } else { (self.run)(bytes) }
        });
    }
}

#[test]
fn seeded_programs_pass_the_judge() {
    let run = |bytes: &[u8]| _ = pool::run(bytes, Faults::FromInput);
    Model { header_records: 2, run, run_aloud: pool::run_aloud }.check(400, 300);
}

#[test]
fn seeded_families_pass_the_judge() {
    let run = |bytes: &[u8]| _ = family::run(bytes, Faults::FromInput);
    Model { header_records: family::HEADER_RECORDS, run, run_aloud: family::run_aloud }
        .check(240, 200);
}

#[test]
fn seeded_switches_pass_the_judge() {
    fn switching(bytes: &[u8]) -> Vec<u8> {
        let mut bytes = bytes.to_vec();
        bytes.get_mut(family::STYLE_BYTE).into_iter().for_each(|it| *it = family::LEAST_SWITCHING);
        bytes
    }
    let run = |bytes: &[u8]| _ = family::run(&switching(bytes), Faults::FromInput);
    let run_aloud = |bytes: &[u8]| family::run_aloud(&switching(bytes));
    Model { header_records: family::HEADER_RECORDS, run, run_aloud }.check(200, 120);
}

#[test]
fn programs_with_owned_graphs_pass_the_judge() {
    input::for_seeds(400, 2000, graphs::run);
}
