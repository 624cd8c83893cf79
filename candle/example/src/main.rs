//! Runs candle-transformers' own models on cupool, and compares that with the driver's pool.

mod bert;
mod compare;
mod graph;
mod llama;
mod quantised;
mod setup;
mod weights;

use std::fs::File;
use std::hash::{DefaultHasher, Hasher};
use std::io::{BufWriter, Write};
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use candle_core::{Device, Tensor};
use clap::{Parser, ValueEnum};
use cupool_candle::cupool::Recorder;
use fastrand::Rng;

use crate::setup::{Memory, Setup};

#[derive(Parser)]
#[command(about = "Runs candle-transformers' models on cupool")]
enum Command {
    /// Serve passes of requests. Each prints its tokens a second, a hash of its outputs, and the peak of reserved MiB
    Run {
        #[command(flatten)]
        work: Work,
        #[arg(long, value_enum, default_value = "cupool")]
        setup: Setup,
        /// Write cupool's log, for `cupool fit` and `cupool plot`
        #[arg(long, value_name = "FILE.csv")]
        record: Option<PathBuf>,
        /// Wait for a line of input before each pass
        #[arg(long, hide = true)]
        paced: bool,
    },
    /// Run each set-up in a process of its own, in turns, and check that their outputs are the same
    Compare {
        #[command(flatten)]
        work: Work,
    },
    /// Capture BERT's forward pass into a graph, and check its replays
    Graph {
        /// A folder with config.json and safetensors [default: random weights]
        #[arg(long)]
        folder: Option<PathBuf>,
    },
}

#[derive(clap::Args)]
struct Work {
    #[arg(value_enum)]
    model: Kind,
    /// A folder with config.json and safetensors, or for `quantised` a GGUF file [default: random weights]
    #[arg(long)]
    folder: Option<PathBuf>,
    #[arg(long, default_value_t = 10)]
    passes: u32,
    /// Requests in each pass
    #[arg(long, default_value_t = 2, value_parser = clap::value_parser!(u32).range(1..))]
    requests: u32,
    /// Tokens that a language model generates for each, after the one that follows the prompt
    #[arg(long, default_value_t = 64, value_parser = clap::value_parser!(u32).range(1..=1024))]
    tokens: u32,
}

#[derive(Clone, Copy, ValueEnum)]
enum Kind {
    Llama,
    Quantised,
    Bert,
}

/// A model that is ready for requests.
trait Server {
    /// Makes up a request and serves it.
    fn serve(&mut self, random: &mut Rng) -> Result<Served>;
}

struct Served {
    /// The tokens that count as its work, and how long those took.
    tokens: usize,
    time: Duration,
    output: Vec<f32>,
}

/// A batch of random token ids.
fn ids(
    random: &mut Rng,
    shape: (usize, usize),
    vocabulary: usize,
    device: &Device,
) -> Result<Tensor> {
    let ids = (0..shape.0 * shape.1).map(|_| random.u32(..vocabulary as u32)).collect();
    Ok(Tensor::from_vec(ids, shape, device)?)
}

fn load(work: &Work, device: &Device) -> Result<Box<dyn Server>> {
    let (folder, tokens) = (work.folder.as_deref(), work.tokens as usize);
    Ok(match work.model {
        Kind::Llama => Box::new(llama::load(folder, tokens, device)?),
        Kind::Quantised => Box::new(quantised::load(folder, tokens, device)?),
        Kind::Bert => Box::new(bert::Bert::load(folder, device)?),
    })
}

fn run(work: &Work, setup: Setup, record: Option<&Path>, is_paced: bool) -> Result<()> {
    let recorder = record.map(|_| Arc::new(Recorder::new(1 << 20)));
    let create = |path| File::create(path).with_context(|| format!("cannot write {path:?}"));
    let mut log = record.map(create).transpose()?.map(BufWriter::new);
    log.iter_mut().try_for_each(|log| log.write_all(Recorder::CSV_HEADER.as_bytes()))?;

    let (device, memory): (_, Memory) = setup.start(recorder.clone())?;
    let (mut server, mut random) = (load(work, &device)?, Rng::with_seed(1));
    memory.forget_loading()?;
    for _ in 0..work.passes {
        if is_paced && std::io::stdin().read_line(&mut String::new())? == 0 {
            break;
        }
        let (mut tokens, mut seconds, mut hash) = (0, 0.0, DefaultHasher::new());
        for _ in 0..work.requests {
            let Served { tokens: count, time, output } = server.serve(&mut random)?;
            (tokens, seconds) = (tokens + count, seconds + time.as_secs_f64());
            ensure!(output.iter().all(|it| it.is_finite()), "an output has overflowed");
            output.iter().for_each(|value| hash.write_u32(value.to_bits()));
            if let Some((recorder, log)) = recorder.as_ref().zip(log.as_mut()) {
                recorder.drain_csv(&mut *log).and_then(|_| log.flush())?;
                ensure!(recorder.dropped() == 0, "a request has more rows than the recorder");
            }
        }
        let peak_mib = memory.peak_reserved_bytes()? >> 20;
        println!("{:.1} {:016x} {peak_mib}", tokens as f64 / seconds, hash.finish());
    }
    Ok(())
}

fn main() -> Result<()> {
    let result = match Command::parse() {
        Command::Run { work, setup, record, paced } => run(&work, setup, record.as_deref(), paced),
        Command::Compare { work } => compare::compare(work.passes),
        Command::Graph { folder } => graph::replay(folder.as_deref()),
    };
    // candle reports only CUDA's code. The pool can say why it refused.
    result.map_err(|error| match cupool_candle::last_error() {
        Some(cause) => error.context(cause),
        None => error,
    })
}
