//! Graph memory: what the library records of it, and what the command makes of that.

mod common;

use std::sync::Arc;

use common::{json, scratch};
use cupool::sim::{CaptureMode, Sim};
use cupool::{Buffer, Builder, Error, GIB, Lane, MIB, Pool, Recorder};
use cupool_cli::fit::fit;
use cupool_cli::progress::Progress;
use cupool_cli::trace::{Event, Trace};
use serde_json::{Value, json};

type Bytes = Buffer<u8, Sim>;

fn used(lane: &Lane<Sim>, bytes: u64) -> Result<Bytes, Error> {
    let mut buffer = lane.alloc(bytes as usize)?;
    buffer.address_mut(lane.stream())?;
    Ok(buffer)
}

/// Runs a program on a recorded pool, and reads its snapshot.
fn record<T>(builder: Builder<Sim>, program: impl FnOnce(&Pool<Sim>) -> T) -> Trace {
    let recorder = Arc::new(Recorder::new(1 << 14));
    let pool = builder.recorder(recorder.clone()).build().unwrap();
    let _live = program(&pool);
    let (mut history, mut snapshot) = (Vec::new(), Vec::new());
    let keep = |record| {
        history.push(record);
        Ok::<_, ()>(())
    };
    recorder.drain(keep).unwrap();
    pool.dump().unwrap().write_snapshot(&history, &mut snapshot).unwrap();
    assert_eq!(recorder.dropped(), 0);
    Trace::read(&snapshot[..], "snapshot", None).unwrap()
}

fn roomy() -> Builder<Sim> {
    Pool::builder(Sim::new(16 * GIB))
}

fn needed_at_end(trace: &Trace) -> u64 {
    trace.sums(Event::is_played).last().unwrap().1
}

#[test]
fn a_log_counts_the_scratch_and_the_dropped_inputs_of_a_live_graph() {
    let recorder = Arc::new(Recorder::new(64));
    let pool = roomy().recorder(recorder.clone()).build().unwrap();
    let mut lane = pool.lane(&pool.driver().stream()).unwrap();
    let input = used(&lane, 100 * MIB).unwrap();
    let body = |lane: &mut Lane<Sim>| {
        input.address(lane.stream())?;
        (0..3).try_for_each(|_| used(lane, 300 * MIB).map(drop))
    };
    let (graph, ()) = lane.capture(body).unwrap();
    drop(input);
    drop(used(&lane, 200 * MIB));
    drop(graph);
    drop(used(&lane, 550 * MIB));
    let mut log = Vec::from(Recorder::CSV_HEADER);
    recorder.drain_csv(&mut log).unwrap();

    let fit = json(&["fit", &scratch("graph.csv", log)]);
    let figures = ["events", "peak_live_bytes", "peak_with_graphs_bytes", "min_budget_bytes"];
    assert_eq!(
        figures.map(|key| fit[key].as_u64().unwrap()),
        [12, 550 * MIB, 600 * MIB, 600 * MIB]
    );
}

#[test]
fn a_snapshot_with_no_history_shows_what_graphs_hold() {
    let pool = roomy().build().unwrap();
    let mut lane = pool.lane(&pool.driver().stream()).unwrap();
    let _weights = used(&lane, 10 * MIB).unwrap();
    let _graph = lane.capture(|lane| used(lane, 300 * MIB).map(drop)).unwrap();
    let mut file = Vec::new();
    pool.dump().unwrap().write_snapshot(&[], &mut file).unwrap();
    let trace = Trace::read(&file[..], "snapshot", None).unwrap();
    assert_eq!((trace.peak_live_bytes, trace.peak_needed_bytes), (10 * MIB, 310 * MIB));
}

#[test]
fn scratch_in_a_view_is_counted_once_and_is_released() {
    let trace = record(roomy().budget(200 * MIB), |pool| {
        let mut lane = pool.lane(&pool.driver().stream()).unwrap();
        let mut blocks: Vec<_> = (0..5).map(|_| used(&lane, 40 * MIB).ok()).collect();
        (blocks[1], blocks[3]) = (None, None);
        let body = |lane: &mut Lane<Sim>| {
            drop(used(lane, 70 * MIB)?);
            used(lane, 30 * MIB).map(drop)
        };
        drop(lane.capture(body).unwrap());
        assert!(pool.stats().page_moves > 0);
        pool.reclaim().unwrap();
        blocks
    });
    assert_eq!((trace.peak_needed_bytes, needed_at_end(&trace)), (200 * MIB, 120 * MIB));
}

/// Allocates, captures and drops at random, with graphs of both kinds, alone and in a group. Returns
/// the most that was live or held for graphs between two steps.
fn random_program(pool: &Pool<Sim>, seed: u64) -> Result<u64, Error> {
    let (mut random, stream) = (fastrand::Rng::with_seed(seed), pool.driver().stream());
    let (mut lane, group) = (pool.lane(&stream)?, pool.graph_group()?);
    let (mut buffers, mut graphs) = (Vec::<Bytes>::new(), Vec::<Box<dyn std::any::Any>>::new());
    let mut most_bytes = 0;
    for _ in 0..60 {
        let (choice, sizes) = (random.u8(..10), [(); 4].map(|()| random.u64(1..64 * MIB)));
        let body = |lane: &Lane<Sim>| {
            buffers.first().map(|input| input.address(&stream)).transpose()?;
            let first = used(lane, sizes[0])?;
            let second = used(lane, sizes[1])?;
            drop(first);
            drop((used(lane, sizes[2])?, second));
            used(lane, sizes[3] / 16)
        };
        match choice {
            0..3 => buffers.push(used(&lane, sizes[0])?),
            3..6 if !buffers.is_empty() => drop(buffers.remove(random.usize(..buffers.len()))),
            6 if !graphs.is_empty() => drop(graphs.remove(random.usize(..graphs.len()))),
            7 => {
                stream.begin_capture(CaptureMode::Relaxed);
                let output = body(&lane);
                graphs.push(Box::new(stream.end_capture()?));
                drop(output?);
            }
            8 | 9 => {
                let (graph, output) = match choice {
                    8 => lane.capture(|lane| body(lane))?,
                    _ => lane.capture_in(group, |lane| body(lane))?,
                };
                graphs.push(Box::new(graph));
                buffers.push(output);
            }
            _ => {}
        }
        pool.driver().synchronize();
        pool.reclaim()?;
        let dump = pool.dump()?;
        let taken = dump.blocks.iter().filter(|block| block.state != cupool::BlockState::Free);
        most_bytes = most_bytes.max(taken.map(|block| block.bytes).sum());
    }
    drop((buffers, graphs));
    pool.driver().synchronize();
    pool.reclaim()?;
    // A snapshot gives each block whose pages are gone a segment of its own, which ends no hold.
    pool.trim_to(0).map(|_| most_bytes)
}

/// A capture in a full pool lays out its scratch differently from the recorded one. With
/// `--release -- --nocapture` this prints the margins that docs/sizing.md gives.
#[test]
fn programs_with_graphs_run_within_a_margin_of_their_budgets() {
    let mut margins = [const { Vec::new() }; 3];
    for seed in 0..if cfg!(debug_assertions) { 2 } else { 100 } {
        let mut most_bytes = 0;
        let trace = record(roomy(), |pool| most_bytes = random_program(pool, seed).unwrap());
        assert_eq!(needed_at_end(&trace), 0, "seed {seed}");
        let ratio = trace.peak_needed_bytes as f64 / most_bytes as f64;
        assert!((0.99..1.1).contains(&ratio), "seed {seed}: {ratio}");
        let found = fit(&trace, &Progress::default()).unwrap();
        let budgets = [(found.smallest, false), (found.no_moves, false), (found.fixed, true)];
        for ((budget, is_fixed), margins) in budgets.into_iter().zip(&mut margins) {
            let serves = |percent: &u64| {
                let builder = roomy().budget(budget.bytes + budget.bytes * percent / 100);
                let builder = if is_fixed { builder.fixed() } else { builder };
                random_program(&builder.build().unwrap(), seed).is_ok()
            };
            let margin = (0..=if is_fixed { 40 } else { 10 }).find(serves);
            margins.push(margin.unwrap_or_else(|| panic!("seed {seed}: {budget:?}")));
        }
    }
    for (name, mut margins) in ["smallest", "no moves", "fixed"].into_iter().zip(margins) {
        margins.sort_unstable();
        let percents = [50, 95, 100].map(|rank| margins[(margins.len() - 1) * rank / 100]);
        println!("{name}: {percents:?}% at the median, the 95th percentile and the most");
    }
}

#[test]
fn pytorchs_graph_needs_its_scratch_beside_what_is_live() {
    let fit = json(&["fit", "tests/samples/torch-graph.pickle"]);
    assert_eq!(fit["peak_live_bytes"].as_u64().unwrap() / MIB, 1024);
    for key in ["min_budget_bytes", "no_move_budget_bytes", "fixed_budget_bytes"] {
        assert!((2 * GIB..2 * GIB + 16 * MIB).contains(&fit[key].as_u64().unwrap()), "{fit}");
    }
}

#[test]
fn a_graph_that_is_gone_by_the_snapshot_still_counts() {
    let file = std::fs::read("tests/samples/torch-graph.pickle").unwrap();
    let mut snapshot: Value = serde_pickle::from_slice(&file, Default::default()).unwrap();
    let scratch = snapshot["segments"].as_array_mut().unwrap().remove(1);
    assert_eq!(scratch["segment_pool_id"], json!([1, 0]));
    let gone = json!({
        "action": "segment_free", "addr": scratch["address"], "size": GIB, "stream": scratch["stream"],
    });
    snapshot["device_traces"][0].as_array_mut().unwrap().push(gone);
    let file = serde_pickle::to_vec(&snapshot, Default::default()).unwrap();
    assert_eq!(Trace::read(&file[..], "snapshot", None).unwrap().peak_needed_bytes / GIB, 2);
}

/// The peak with graphs of a snapshot whose entries are `(action, address, size, pool)`, and which
/// ends with these free private segments. All figures are in MiB.
fn needed(entries: &[(&str, u64, u64, Option<u64>)], private: &[(u64, u64)]) -> u64 {
    let entry = |&(action, address, size, pool): &(&str, u64, u64, Option<u64>)| {
        let id = pool.map(|pool| [0, pool]);
        json!({ "action": action, "addr": address * MIB, "size": size * MIB, "stream": 0, "pool_id": id })
    };
    let segment = |&(address, size): &(u64, u64)| {
        json!({
            "address": address * MIB, "total_size": size * MIB, "stream": 0,
            "segment_pool_id": [1, 0], "blocks": [{ "size": size * MIB, "state": "inactive" }],
        })
    };
    let (entries, segments): (Value, Value) =
        (entries.iter().map(entry).collect(), private.iter().map(segment).collect());
    let snapshot = json!({ "segments": segments, "device_traces": [entries] });
    let file = serde_pickle::to_vec(&snapshot, Default::default()).unwrap();
    Trace::read(&file[..], "snapshot", None).unwrap().peak_needed_bytes / MIB
}

#[test]
fn a_private_segment_counts_for_just_as_long_as_it_is_private() {
    let eager = |size| [("alloc", 5000, size, None), ("free_completed", 5000, size, None)];
    let used = |pool| {
        [
            ("segment_alloc", 100, 80, pool),
            ("alloc", 100, 30, pool),
            ("free_completed", 100, 30, pool),
        ]
    };
    // A graph from before the recording.
    assert_eq!(needed(&eager(7), &[(100, 80)]), 87);
    // An ordinary segment had the same addresses earlier.
    let gone = |pool| [("segment_free", 100, 80, pool)];
    let again = [&used(None)[..], &eager(200), &gone(None), &used(None), &eager(7)].concat();
    assert_eq!(needed(&again, &[(100, 80)]), 200);
    // A graph that is destroyed during the recording, whose entries name its pool.
    let brief = |last| [&used(Some(1))[..], &eager(50), &gone(Some(1)), &eager(last)].concat();
    assert_eq!([100, 140].map(|last| needed(&brief(last), &[])), [130, 140]);
    // A sleep unmaps all pages and a wake maps them again, in the name of no private pool.
    let sleep = [("segment_unmap", 0, 900, Some(0)), ("segment_map", 0, 900, Some(0))];
    assert_eq!(
        needed(&[&used(Some(1))[..], &eager(50), &sleep, &eager(7)].concat(), &[(100, 80)]),
        130
    );
    // An expandable segment, with a block across two of its mappings.
    let maps = [("segment_map", 100, 20, None), ("segment_map", 120, 60, None)];
    let across = [("alloc", 110, 70, None), ("free_completed", 110, 70, None)];
    assert_eq!(needed(&[&eager(85)[..], &maps, &across, &eager(9)].concat(), &[(100, 80)]), 89);
}
