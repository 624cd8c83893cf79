//! Switches each of the miss policy's heuristics off in turn, to show what each one earns.
//!
//! The loads run on the simulated device, and every figure is a count or a ratio of sizes. So the
//! figures repeat exactly, but for the one that depends on how threads are scheduled.

use std::collections::VecDeque;
use std::path::Path;

use cupool::sim::Sim;
use cupool::{Builder, GIB, Heuristic, KIB, Lane, MIB, Pool, Stats};
use fastrand::Rng;

use crate::Result;
use crate::contestants::Lanes;
use crate::loads::size_between;
use crate::player::Player;
use crate::workload::Workload;

/// The passes that warm a pool up, and the passes that are then counted.
const PASSES: usize = 10;

/// The footprint on late streams is erratic, so it is averaged over these lags.
const LAGS: [usize; 8] = [2, 3, 4, 6, 8, 10, 12, 16];

/// A pool's settings: the defaults, or the defaults without one heuristic.
#[derive(Clone, Copy)]
struct Variant(Option<Heuristic>);

impl Variant {
    fn builder(self) -> Builder<Sim> {
        self.0.into_iter().fold(Pool::builder(Sim::new(80 * GIB)), Builder::without)
    }

    fn lanes(self, count: usize) -> Result<(Pool<Sim>, Vec<Lane<Sim>>)> {
        let pool = self.builder().build()?;
        let lanes = (0..count).map(|_| Ok(pool.lane(&pool.driver().stream())?));
        Ok((pool.clone(), lanes.collect::<Result<_>>()?))
    }
}

/// The statistics after a warm-up, and after as much of the same work again.
struct Run {
    warm: Stats,
    last: Stats,
}

impl Run {
    fn of(pool: &Pool<Sim>, passes: usize, mut pass: impl FnMut() -> Result) -> Result<Self> {
        let mut half = || (0..passes).try_for_each(|_| pass()).map(|()| pool.stats());
        Ok(Self { warm: half()?, last: half()? })
    }

    /// The misses in 1,000 warm allocations.
    fn misses(&self) -> f64 {
        let allocations = self.last.allocations - self.warm.allocations;
        1000.0 * (self.last.misses - self.warm.misses) as f64 / allocations as f64
    }

    fn footprint(&self, live_bytes: u64) -> f64 {
        self.last.peak_reserved_bytes as f64 / live_bytes as f64
    }
}

/// Replays a trace. With a `lag`, the streams finish their work so many times 256 events late.
fn replay(builder: Builder<Sim>, workload: &Workload, passes: usize, lag: usize) -> Result<Run> {
    let (pool, mut gates) = (builder.build()?, VecDeque::new());
    let streams: Vec<_> = (0..workload.streams).map(|_| pool.driver().stream()).collect();
    let mut player = Player::new(Lanes::new(&pool, &streams)?, workload);
    let mut keep_late = |stream: usize| {
        gates.push_back(streams[stream].hold());
        if gates.len() > lag {
            gates.pop_front();
            pool.driver().run_unheld();
        }
        Ok(())
    };
    let run = Run::of(&pool, passes, || match lag > 0 {
        true => player.time_each(&mut keep_late).map(drop),
        false => player.pass().map(drop),
    });
    // The pool's teardown waits for the streams, so the gates must open first.
    gates.clear();
    run
}

/// One thread serves requests of eight buffers, of up to 1 GiB in all, on each of 16 streams in turn.
fn turns(variant: Variant) -> Result<Run> {
    let ((pool, lanes), mut random) = (variant.lanes(16)?, Rng::with_seed(1));
    Run::of(&pool, 100, || {
        for lane in &lanes {
            let buffers = (0..8).map(|_| lane.alloc::<u8>(random.u64(1..128 * MIB) as usize));
            buffers.collect::<std::result::Result<Vec<_>, _>>()?;
        }
        Ok(())
    })
}

/// Allocates 5,000 buffers of 1 KiB to 64 MiB, each on a random lane, and keeps 200 of them live.
fn churn(lanes: &[Lane<Sim>]) -> Result {
    let (mut random, mut live) = (Rng::with_seed(1), Vec::new());
    for _ in 0..5000 {
        let bytes = size_between(&mut random, KIB, 64 * MIB);
        live.push(lanes[random.usize(..lanes.len())].alloc::<u8>(bytes as usize)?);
        if live.len() > 200 {
            live.swap_remove(random.usize(..live.len()));
        }
    }
    Ok(())
}

/// Sixteen threads allocate at the same time, each on its own lane and one buffer of 64 MiB at a time.
fn threads(variant: Variant) -> Result<Run> {
    let (pool, lanes) = variant.lanes(16)?;
    let work =
        |lane: &Lane<Sim>| (0..100_000).try_for_each(|_| lane.alloc::<u8>(64 << 20).map(drop));
    Run::of(&pool, 1, || {
        std::thread::scope(|scope| {
            let threads: Vec<_> = lanes.iter().map(|lane| scope.spawn(|| work(lane))).collect();
            threads
                .into_iter()
                .try_for_each(|it| Ok(it.join().map_err(|_| "a thread panicked")??))
        })
    })
}

/// The events that are recorded for 1,000 buffers of 1 MiB, each of which a second stream reads.
fn pipeline(variant: Variant) -> Result<f64> {
    let (pool, lanes) = variant.lanes(2)?;
    for _ in 0..10_000 {
        lanes[0].alloc::<u8>(MIB as usize)?.declare(lanes[1].stream())?;
    }
    Ok(pool.driver().calls("record_event") as f64 / 10.0)
}

/// The pages under a model of 400 weights of 40 MiB.
fn model(variant: Variant) -> Result<u64> {
    let (pool, lanes) = variant.lanes(1)?;
    let weights = (0..400).map(|_| lanes[0].alloc::<u8>(40 << 20));
    let _weights = weights.collect::<std::result::Result<Vec<_>, _>>()?;
    Ok(pool.stats().pages_used)
}

fn geometric_mean(values: impl ExactSizeIterator<Item = f64>) -> f64 {
    let count = values.len() as f64;
    values.product::<f64>().powf(1.0 / count)
}

/// Each figure of one variant, with the heading of its column.
fn figures(
    variant: Variant,
    traces: &[Workload],
    fresh: &[Workload],
) -> Result<Vec<(&'static str, String)>> {
    let each = |workloads: &[Workload], passes, budget: fn(u64) -> Option<u64>| {
        let run = |it: &Workload| {
            let builder =
                budget(it.peak_live_bytes).into_iter().fold(variant.builder(), Builder::budget);
            replay(builder, it, passes, 0).map(|run| (run, it.peak_live_bytes))
        };
        workloads.iter().map(run).collect::<Result<Vec<_>>>()
    };
    let footprint = |runs: &[(Run, u64)]| {
        geometric_mean(runs.iter().map(|(run, live_bytes)| run.footprint(*live_bytes)))
    };
    let moves = |runs: &[(Run, u64)]| runs.iter().map(|it| it.0.last.page_moves).sum::<u64>();
    let (repeated, varied) = (each(traces, PASSES, |_| None)?, each(fresh, 1, |_| None)?);
    let tight = each(traces, PASSES, |live_bytes| Some(live_bytes / 100 * 103))?;
    let several = traces.iter().position(|it| it.streams > 1).ok_or("no trace has two streams")?;
    let late_run = |lag| {
        replay(variant.builder(), &traces[several], PASSES, lag)
            .map(|run| (run, traces[several].peak_live_bytes))
    };
    let late = LAGS.into_iter().map(late_run).collect::<Result<Vec<_>>>()?;
    let (pool, lanes) = variant.lanes(8)?;
    let alternating = Run::of(&pool, PASSES, || churn(&lanes))?;
    Ok(vec![
        ("traces: held", format!("{:.3}", footprint(&repeated))),
        ("fresh: held", format!("{:.3}", footprint(&varied))),
        ("fresh: page moves", moves(&varied).to_string()),
        ("tight: page moves", moves(&tight).to_string()),
        ("four-streams: misses", format!("{:.1}", repeated[several].0.misses())),
        ("late: held", format!("{:.2}", footprint(&late))),
        ("late: misses", format!("{:.1}", geometric_mean(late.iter().map(|it| it.0.misses())))),
        ("16 in turn: held", format!("{:.2}", turns(variant)?.footprint(GIB))),
        ("8 alternating: misses", format!("{:.1}", alternating.misses())),
        ("16 threads: misses", format!("{:.1}", threads(variant)?.misses())),
        ("pipeline: events", format!("{:.0}", pipeline(variant)?)),
        ("model: pages", model(variant)?.to_string()),
    ])
}

/// Prints a table with a row for the defaults, and one for each heuristic whose name is among
/// `names`. With no names, every heuristic has a row.
pub fn run(traces: &Path, names: &[&str]) -> Result {
    let (repeated, fresh) = (Workload::load_all(traces)?, Workload::load_fresh(traces)?);
    let is_wanted = |it: &Heuristic| names.is_empty() || names.contains(&&*format!("{it:?}"));
    for without in [None].into_iter().chain(Heuristic::ALL.into_iter().filter(is_wanted).map(Some))
    {
        let (headings, values): (Vec<_>, Vec<_>) =
            figures(Variant(without), &repeated, &fresh)?.into_iter().unzip();
        if without.is_none() {
            println!(
                "| without | {} |\n|{}",
                headings.join(" | "),
                "---|".repeat(headings.len() + 1)
            );
        }
        let name = without.map_or("nothing".into(), |it| format!("`{it:?}`"));
        println!("| {name} | {} |", values.join(" | "));
    }
    Ok(())
}
