//! Runs the Rust contestants, prepares the traces for the C++ ones, and prints the tables.

use std::path::Path;
use std::process::ExitCode;
use std::{env, fs};

use cupool_bench::contestants::{Contestant, Cupool, DriverPool};
use cupool_bench::device::{Gpu, Simulated};
use cupool_bench::measure::Match;
use cupool_bench::report::Results;
use cupool_bench::workload::{TRACES, Workload};
use cupool_bench::{Result, family, heuristics, loads, micro, pinning, scaling, serving, switch};

const USAGE: &str = "\
usage: cupool-bench cupool|driver|simulated TRACES_DIR MEASURE...   print result rows
       cupool-bench serving                                         the same, for swaps and sleep
       cupool-bench family                                          the same, for children and resizing
       cupool-bench pinning                                         the same, for pinning host memory
       cupool-bench switch                                          the same, for two models that take turns
       cupool-bench heuristics TRACES_DIR [HEURISTIC...]            print what each heuristic earns
       cupool-bench prepare TRACES_DIR EVENTS_DIR                   write the peers' input
       cupool-bench report FILE                                     make tables of result rows
       cupool-bench scaling LIVE_BLOCKS OPERATIONS                  see scaling.sh
       cupool-bench counted TRACE                                   see scaling.sh
MEASURE is traces, warm, footprint, legacy, foreign, budget, fresh, fresh-budget, loads, threads, ceilings,
costs, stalls or slab.";

/// Runs each measure, and goes on after one fails.
fn compete<C: Contestant>(device: &C::Device, traces: &str, measures: &[&str]) -> Result {
    let mut failures = 0;
    for &measure in measures {
        let workloads = match measure {
            "loads" => loads::all(),
            "fresh" | "fresh-budget" => Workload::load_fresh(Path::new(traces))?,
            _ => Workload::load_all(Path::new(traces))?,
        };
        let matches: Vec<_> =
            workloads.iter().map(|workload| Match::<C> { device, workload }).collect();
        let mut check = |trace: &str, result: Result| {
            if let Err(error) = result {
                eprintln!("error: {} {measure} {trace}: {error}", C::NAME);
                failures += 1;
            }
        };
        let mut on_each = |run: fn(&Match<C>) -> Result| {
            matches.iter().for_each(|each| check(&each.workload.name, run(each)));
        };
        match measure {
            "traces" => on_each(|each| each.traces()),
            "warm" => on_each(|each| each.warm()),
            "loads" => on_each(|each| each.loads()),
            "footprint" => on_each(|each| each.footprint()),
            "fresh" => on_each(|each| each.fresh()),
            "fresh-budget" => on_each(|each| each.fresh_budget()),
            "legacy" => on_each(|each| each.legacy()),
            "foreign" => on_each(|each| each.foreign()),
            "budget" => on_each(|each| each.budget()),
            "threads" => check(&workloads[0].name, matches[0].threads()),
            "ceilings" => check("", micro::ceilings(device, &workloads[0])),
            "costs" => check("", micro::costs(device)),
            "stalls" => check("", micro::stalls(device)),
            "slab" => check("", micro::slab(device)),
            _ => return Err(format!("no measure is named {measure}\n{USAGE}").into()),
        }
    }
    if failures == 0 { Ok(()) } else { Err(format!("{failures} measurements failed").into()) }
}

fn prepare(traces: &str, events: &Path) -> Result {
    let traces = Path::new(traces);
    for (folder, workloads) in [
        ("repeated", Workload::load_all(traces)?),
        ("fresh", Workload::load_fresh(traces)?),
        ("loads", loads::all()),
    ] {
        fs::create_dir_all(events.join(folder))?;
        for workload in workloads {
            fs::write(
                events.join(format!("{folder}/{}.events", workload.name)),
                workload.to_bytes(),
            )?;
        }
    }
    Ok(())
}

fn report(file: &str) -> Result {
    let rows = fs::read_to_string(file).map_err(|error| format!("{file}: {error}"))?;
    print!("{}", Results::parse(&rows)?.tables(&TRACES.map(|(name, _)| name)));
    Ok(())
}

fn run(arguments: &[&str]) -> Result {
    match *arguments {
        ["cupool", traces, ref measures @ ..] if !measures.is_empty() => {
            compete::<Cupool<Gpu>>(&Gpu::open()?, traces, measures)
        }
        ["driver", traces, ref measures @ ..] if !measures.is_empty() => {
            compete::<DriverPool>(&Gpu::open()?, traces, measures)
        }
        ["simulated", traces, ref measures @ ..] if !measures.is_empty() => {
            compete::<Cupool<Simulated>>(&Simulated::default(), traces, measures)
        }
        ["serving"] => serving::swap().and_then(|()| serving::sleep()),
        ["family"] => family::run(),
        ["switch"] => switch::run(),
        ["pinning"] => pinning::run(),
        ["heuristics", traces, ref names @ ..] => heuristics::run(Path::new(traces), names),
        ["prepare", traces, events] => prepare(traces, Path::new(events)),
        ["report", file] => report(file),
        ["scaling", live, operations] => scaling::run(live.parse()?, operations.parse()?),
        ["counted", trace] => scaling::run_trace(&Workload::load(Path::new(trace))?),
        _ => Err(USAGE.into()),
    }
}

fn main() -> ExitCode {
    let arguments: Vec<String> = env::args().skip(1).collect();
    if let Err(error) = run(&arguments.iter().map(String::as_str).collect::<Vec<_>>()) {
        eprintln!("error: {error}");
        return ExitCode::FAILURE;
    }
    ExitCode::SUCCESS
}
