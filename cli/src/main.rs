//! The `cupool` command. docs/cli.md is its manual.

mod heap;
mod output;

use std::fs::File;
use std::io::{self, Write};
use std::path::{Path, PathBuf};
use std::process::ExitCode;

use clap::{Args, Parser, Subcommand, ValueEnum};
use cupool::{Cuda, Host};
use cupool_cli::progress::Progress;
use cupool_cli::replay::{self, Failure, Memory, Settings};
use cupool_cli::trace::Trace;
use cupool_cli::{fit, plot};

use crate::heap::ExitWhenFull;
use crate::output::Output;

#[global_allocator]
static HEAP: ExitWhenFull = ExitWhenFull { exit_code: 3 };

/// Replays, sizes and plots RMM logs and PyTorch memory snapshots.
#[derive(Parser)]
#[command(name = "cupool", version, after_help = EXIT_CODES)]
struct Arguments {
    #[command(subcommand)]
    command: Command,
    /// The device of a snapshot to read. Needed only if it has several
    #[arg(long, global = true, value_name = "N")]
    device: Option<u32>,
}

const EXIT_CODES: &str = "Exits 0 on success, 1 if the pool ran out, 2 for bad input, \
                          and 3 if verification, the driver or the host failed.";

#[derive(Subcommand)]
enum Command {
    /// Replay a recording through a pool, and print its footprint and speed
    Replay(Replay),
    /// Find the smallest budgets and the capacities that serve a recording 50 times in a row
    Fit {
        /// An RMM log or a PyTorch snapshot, plain or gzipped
        file: PathBuf,
        /// Print one JSON object
        #[arg(long)]
        json: bool,
    },
    /// Write a web page that shows where a recording's memory went
    Plot {
        /// An RMM log or a PyTorch snapshot, plain or gzipped
        file: PathBuf,
        /// The page to write
        #[arg(short, long, value_name = "OUT.html")]
        output: PathBuf,
        /// The pool's budget: bytes, or a figure such as 8GiB [default: none]
        #[arg(long, value_name = "SIZE", value_parser = size)]
        budget: Option<u64>,
    },
}

#[derive(Args)]
struct Replay {
    /// An RMM log or a PyTorch snapshot, plain or gzipped [default: a bundled trace]
    file: Option<PathBuf>,
    /// The memory behind the pool [default: the GPU if there is one, else simulated]
    #[arg(long)]
    memory: Option<Kind>,
    /// The pool's budget: bytes, or a figure such as 8GiB [default: none]
    #[arg(long, value_name = "SIZE", value_parser = size)]
    budget: Option<u64>,
    /// Replay one copy on each thread, each on its own streams, in one pool
    #[arg(long, value_name = "N", default_value_t = 1, value_parser = clap::value_parser!(u16).range(1..=256))]
    threads: u16,
    /// Replay the recording so many times in a row in one pool
    #[arg(long, value_name = "N", default_value_t = 1, value_parser = clap::value_parser!(u32).range(1..=1_000_000))]
    passes: u32,
    /// Check that no live blocks overlap, on real memory by writing patterns too
    #[arg(long)]
    verify: bool,
    /// Print one JSON object
    #[arg(long)]
    json: bool,
}

#[derive(Clone, Copy, PartialEq, Eq, ValueEnum)]
enum Kind {
    Device,
    Host,
    Simulated,
}

fn size(text: &str) -> Result<u64, String> {
    parse_size::parse_size(text.trim())
        .map_err(|error| format!("{error}; write bytes, or a figure such as 8GiB or 1.5GB"))
}

/// Why the command ends without success.
struct Exit {
    code: u8,
    message: String,
}

impl Exit {
    fn bad_input(message: impl ToString) -> Self {
        Self { code: 2, message: message.to_string() }
    }

    fn file(path: &Path, cause: impl std::fmt::Display) -> Self {
        Self::bad_input(format!("{}: {cause}", path.display()))
    }
}

impl From<Failure> for Exit {
    fn from(failure: Failure) -> Self {
        let code = match &failure {
            _ if failure.ran_out() => 1,
            Failure::Pool { error, .. } if matches!(**error, cupool::Error::Invalid(_)) => 2,
            _ => 3,
        };
        Self { code, message: failure.to_string() }
    }
}

fn main() -> ExitCode {
    let arguments = Arguments::parse();
    let mut text = String::new();
    let outcome = run(arguments, &Progress::on_terminal(), &mut text);
    let printed = match io::stdout().write_all(text.as_bytes()) {
        Err(error) if error.kind() != io::ErrorKind::BrokenPipe => {
            Err(Exit::file("standard output".as_ref(), error))
        }
        _ => Ok(()),
    };
    let Err(Exit { code, message }) = outcome.and(printed) else { return ExitCode::SUCCESS };
    eprintln!("cupool: {}", output::printable(&message));
    code.into()
}

/// Leaves what is to be printed in `text`, so that the progress line is gone by then.
fn run(arguments: Arguments, progress: &Progress, text: &mut String) -> Result<(), Exit> {
    let read = |path: &Path| read(path, arguments.device, progress);
    match arguments.command {
        Command::Replay(replay) => {
            let (name, mut trace) = match &replay.file {
                Some(path) => (path.display().to_string(), read(path)?),
                None => (format!("{} (bundled)", Trace::BUNDLED), Trace::bundled()),
            };
            // Only the plot needs them, and a long log has many.
            trace.origins = Vec::new();
            let mut output = Output::new(&name, &trace);
            let outcome = replay.run(&trace, &mut output, progress);
            finish(output, outcome, replay.json, text)
        }
        Command::Fit { file, json } => {
            let trace = read(&file)?;
            let mut output = Output::new(&file.display().to_string(), &trace);
            let found = match trace.has_history {
                true => fit::fit(&trace, progress).map_err(Exit::from),
                false => Err(Exit::file(&file, no_history(&trace))),
            };
            let outcome = found.map(|found| output.fit(&found));
            finish(output, outcome, json, text)
        }
        Command::Plot { file, output, budget } => {
            write_plot(&file, &read(&file)?, budget, &output, progress)?;
            *text = format!("wrote {}\n", output::printable(&output.display().to_string()));
            Ok(())
        }
    }
}

fn no_history(trace: &Trace) -> String {
    let remedy = match trace.allocator {
        "cupool" => "give the pool a `Recorder`, and pass its records to `write_snapshot`",
        _ => {
            "call torch.cuda.memory._record_memory_history(max_entries=1_000_000) before the model \
             loads, and torch.cuda.memory._dump_snapshot(FILE) after the work"
        }
    };
    format!(
        "the snapshot has no history, so the program's peak is not known. To record one, {remedy}. \
         `cupool plot` shows what this one holds"
    )
}

/// Prints the figures that are known, whatever the outcome.
fn finish(
    mut output: Output,
    outcome: Result<(), Exit>,
    json: bool,
    text: &mut String,
) -> Result<(), Exit> {
    if let Err(exit) = &outcome {
        output.failure(&exit.message);
    }
    *text = output.render(json);
    outcome
}

fn read(path: &Path, device: Option<u32>, progress: &Progress) -> Result<Trace, Exit> {
    let file = File::open(path).map_err(|error| Exit::file(path, error))?;
    let total_bytes = file.metadata().map_or(0, |metadata| metadata.len());
    progress.stage("reading");
    Trace::read(progress.reading(file, total_bytes), &path.display().to_string(), device)
        .map_err(Exit::bad_input)
}

impl Replay {
    fn settings(&self) -> Settings {
        Settings { budget_bytes: self.budget, threads: self.threads.into(), passes: self.passes }
    }

    fn run(&self, trace: &Trace, output: &mut Output, progress: &Progress) -> Result<(), Exit> {
        let gpu = || Cuda::new(&cupool::context(0)?);
        let simulated = || replay::simulated(trace, self.settings());
        match self.memory {
            Some(Kind::Host) => self.run_on(&Host, "", trace, output, progress),
            Some(Kind::Simulated) => self.run_on(&simulated(), "", trace, output, progress),
            asked => match gpu() {
                Ok(gpu) => {
                    let name = gpu.context().name().unwrap_or_default();
                    self.run_on(&gpu, &name, trace, output, progress)
                }
                Err(error) if asked.is_none() => {
                    self.run_on(&simulated(), &error.to_string(), trace, output, progress)
                }
                Err(error) => Err(Exit::bad_input(format!("--memory device: {error}"))),
            },
        }
    }

    fn run_on<D: Memory>(
        &self,
        memory: &D,
        remark: &str,
        trace: &Trace,
        output: &mut Output,
        progress: &Progress,
    ) -> Result<(), Exit> {
        let settings = self.settings();
        output.settings(D::NAME, remark, settings);
        output.report(&replay::measure(memory, trace, settings, progress)?);
        if self.verify {
            progress.stage("verifying");
            replay::verify(memory, trace, settings, D::PATTERNS, progress)?;
            output.verified(D::PATTERNS.is_some());
        }
        Ok(())
    }
}

fn write_plot(
    file: &Path,
    trace: &Trace,
    budget_bytes: Option<u64>,
    output: &Path,
    progress: &Progress,
) -> Result<(), Exit> {
    if same_file::is_same_file(file, output).unwrap_or(false) {
        return Err(Exit::file(output, "the page would overwrite the recording"));
    }
    let name = file.file_name().unwrap_or_default().to_string_lossy();
    std::fs::write(output, plot::page(&name, trace, budget_bytes, progress)?)
        .map_err(|error| Exit::file(output, error))
}
