//! A transformer decode server on cupool, checked against a plain configuration of itself.
//!
//! Start at `engine.rs`. docs/decode-server.md has a map of the files, and the results.

mod engine;
mod kernels;
mod kv_cache;
mod machine;
mod model;
mod report;
mod requests;
mod scheduler;
mod shape;
mod step;
#[cfg(all(test, feature = "sim"))]
mod tests;
mod turns;

use anyhow::{Context, Result, bail, ensure};
use cupool::{Bytes, Cuda};

use crate::engine::Settings;
use crate::machine::Machine;
use crate::turns::Workload;

const USAGE: &str = "\
Usage: decode_server [OPTIONS]

  --turns N     turns of the two models together, from 3 to 100 (default: 6)
  --requests N  requests in each turn, up to 10000 (default: 192)
  --seed N      seed of the requests (default: 1)";

fn main() -> Result<()> {
    let mut arguments = pico_args::Arguments::from_env();
    if arguments.contains(["-h", "--help"]) {
        println!("{USAGE}");
        return Ok(());
    }
    let turns = arguments.opt_value_from_str("--turns")?.unwrap_or(6);
    let requests = arguments.opt_value_from_str("--requests")?.unwrap_or(192);
    let seed = arguments.opt_value_from_str("--seed")?.unwrap_or(1);
    if let Some(extra) = arguments.finish().first() {
        bail!("unexpected argument {extra:?}\n\n{USAGE}");
    }
    ensure!((3..=100).contains(&turns), "--turns must be from 3 to 100");
    ensure!((1..=10_000).contains(&requests), "--requests must be from 1 to 10000");

    let context = cupool::context(0)?;
    let streams = [context.new_stream()?, context.new_stream()?];
    // This fits one model, even with the control's larger KV cache, and does not fit two.
    let budget_bytes = Settings::PLAIN.pool_bytes();
    let machine =
        Machine::new(Cuda::new(&context)?, streams, kernels::compile(&context)?, budget_bytes)?;
    let (model, budget) = (Bytes(Settings::FULL.pool_bytes()), Bytes(budget_bytes));
    println!("{}: two models of {model} each on a budget of {budget}.", context.name()?);

    let turns = requests::random_turns(seed, turns, requests);
    compare(&machine, &Workload { models: [1, 2].map(model::random_weights), turns })
}

fn compare(machine: &Machine<Cuda>, workload: &Workload) -> Result<()> {
    let control = turns::by_loading(machine, workload, Settings::PLAIN)?;
    control.print("The control");

    let run = |title: &'static str, take_turns: fn(_, _, _) -> Result<report::Run>, settings| {
        let run = take_turns(machine, workload, settings).context(title)?;
        run.print(title);
        run.check_tokens(&control).context(title).map(|()| run)
    };
    run(
        "Switching, with no overlap",
        turns::by_switching,
        Settings { overlap: false, ..Settings::FULL },
    )?;
    run("Loading afresh", turns::by_loading, Settings::FULL)?.check_features(&control)?;
    run("Switching", turns::by_switching, Settings::FULL)?.check_features(&control)?;
    println!("\nEvery reply matches the control's.");
    Ok(())
}
