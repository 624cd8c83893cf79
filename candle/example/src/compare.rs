//! Runs every set-up on the same requests, one pass at a time.

use std::io::{BufRead, BufReader, Lines, Write};
use std::process::{Child, ChildStdout, Command, Stdio};

use anyhow::{Context, Result, ensure};
use clap::ValueEnum;

use crate::setup::Setup;

struct Worker {
    name: String,
    process: Child,
    lines: Lines<BufReader<ChildStdout>>,
    rates: Vec<f64>,
    hashes: Vec<String>,
    peak_mib: u64,
}

impl Worker {
    /// It gets this process's own arguments.
    fn start(setup: &Setup) -> Result<Self> {
        let name = setup.to_possible_value().context("it is not hidden")?.get_name().to_owned();
        let mut process = Command::new(std::env::current_exe()?)
            .args(["run", "--paced", "--setup", &name])
            .args(std::env::args_os().skip(2))
            .stdin(Stdio::piped())
            .stdout(Stdio::piped())
            .spawn()?;
        let lines = BufReader::new(process.stdout.take().context("it is piped")?).lines();
        Ok(Self { name, process, lines, rates: Vec::new(), hashes: Vec::new(), peak_mib: 0 })
    }

    fn pass(&mut self) -> Result<()> {
        let failure = || format!("the {} process has failed", self.name);
        writeln!(self.process.stdin.as_ref().context("it is piped")?).with_context(failure)?;
        let line = self.lines.next().with_context(failure)??;
        let [rate, hash, peak_mib] = line.split(' ').collect::<Vec<_>>()[..] else {
            anyhow::bail!("{line:?} is not a pass's line");
        };
        self.rates.push(rate.parse()?);
        self.hashes.push(hash.to_owned());
        self.peak_mib = peak_mib.parse()?;
        Ok(())
    }
}

pub fn compare(passes: u32) -> Result<()> {
    ensure!(passes >= 2, "the first pass only warms up, so at least two are needed");
    let mut workers =
        Setup::value_variants().iter().map(Worker::start).collect::<Result<Vec<_>>>()?;
    let count = workers.len();
    for pass in 0..passes as usize {
        (0..count).try_for_each(|place| workers[(pass + place) % count].pass())?;
    }
    println!("| set-up | tokens a second | over shipped | peak reserved, MiB |");
    for Worker { name, rates, peak_mib, .. } in &workers {
        // Passes differ in their requests, so each is set against the same pass as shipped.
        let mut ratios: Vec<_> =
            rates.iter().zip(&workers[0].rates).skip(1).map(|(a, b)| a / b).collect();
        let mut rates = rates[1..].to_vec();
        rates.sort_by(f64::total_cmp);
        ratios.sort_by(f64::total_cmp);
        let (middle, last) = (rates.len() / 2, rates.len() - 1);
        let (rate, ratio) = (rates[middle], ratios[middle]);
        println!(
            "| {name} | {rate:.0} | {ratio:.3} ({:.2}-{:.2}) | {peak_mib} |",
            ratios[0], ratios[last]
        );
    }
    ensure!(workers.iter().all(|it| it.hashes == workers[0].hashes), "the outputs differ");
    println!("The outputs are identical.");
    workers.iter_mut().try_for_each(|it| {
        ensure!(it.process.wait()?.success(), "the {} process has failed at its exit", it.name);
        Ok(())
    })
}
