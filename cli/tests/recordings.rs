//! What the library records, the command replays.

mod common;

use std::sync::Arc;

use common::{cupool, json, scratch};
use cupool::sim::Sim;
use cupool::{Checking, GIB, MIB, Pool, Record, Recorder};
use cupool_cli::trace::Trace;

const ROWS: u64 = 10;
const PEAK_BYTES: u64 = 4000 + 300 * MIB + 9 * MIB;
const WEIGHTS_BYTES: u64 = 4000;

/// Runs a small program, and returns its pool with the buffers that are still live.
fn record(checking: Checking) -> (Pool<Sim>, Arc<Recorder>, impl Sized) {
    let (sim, recorder) = (Sim::new(GIB), Arc::new(Recorder::new(64)));
    let pool = Pool::builder(sim.clone()).checking(checking).recorder(recorder.clone());
    let pool = pool.build().unwrap();
    let [main, side] = [(); 2].map(|()| pool.lane(&sim.stream()).unwrap());
    let mut weights = main.alloc::<f32>(1000).unwrap();
    weights.set_label(pool.label("weights").unwrap());
    let mut cache = main.alloc_growable::<u8>(1 << 20, 64 << 20).unwrap();
    cache.grow_to(9 << 20).unwrap();
    let [first, second] = [100 << 20, 200 << 20].map(|len| side.alloc::<u8>(len).unwrap());
    assert!(side.alloc::<u8>(2 << 30).is_err());
    drop((first, second, cache));
    // The freed blocks' pages go, so the snapshot has no segment left for them.
    sim.synchronize();
    pool.reclaim().unwrap();
    let last = side.alloc::<u8>(500).unwrap();
    sim.synchronize();
    pool.trim_to(0).unwrap();
    (pool, recorder, (weights, last))
}

fn assert_replays(file: &str) {
    let report = json(&["replay", file, "--verify"]);
    let figures = ["events", "peak_live_bytes", "streams", "recorded_failures", "inherited_blocks"];
    assert_eq!(figures.map(|key| report[key].as_u64().unwrap()), [ROWS, PEAK_BYTES, 2, 1, 0]);
}

fn first_holder(trace: &Trace) -> &str {
    &trace.frames[trace.stacks[trace.origins[0].stack as usize].holder as usize]
}

/// Release 0.1.0 wrote these files, from the program in `record`.
#[test]
fn recordings_in_the_first_formats_open_whole() {
    assert_replays("tests/samples/cupool-0.1.csv");
    assert_replays("tests/samples/cupool-0.1.pickle");
    assert_eq!(first_holder(&Trace::open("tests/samples/cupool-0.1.pickle").unwrap()), "weights");
}

#[test]
fn the_recorders_log_replays() {
    for checking in [Checking::Off, Checking::Guards] {
        let (_pool, recorder, _live) = record(checking);
        let mut log = Vec::from(Recorder::CSV_HEADER);
        recorder.drain_csv(&mut log).unwrap();
        assert_replays(&scratch("recorded.csv", log));
    }
}

/// tests/viewer/ opens these files with PyTorch's own code.
#[test]
fn a_snapshot_replays() {
    for checking in [Checking::Off, Checking::Guards] {
        let (pool, recorder, _live) = record(checking);
        let (mut history, mut file) = (Vec::<Record>::new(), Vec::new());
        let keep = |record| {
            history.push(record);
            Ok::<_, ()>(())
        };
        recorder.drain(keep).unwrap();
        pool.dump().unwrap().write_snapshot(&history, &mut file).unwrap();
        let path = scratch(&format!("snapshot-{checking:?}.pickle"), file);
        assert_replays(&path);
        let trace = Trace::open(&path).unwrap();
        assert_eq!(first_holder(&trace), "weights");
        assert_eq!(trace.peak_recorded_reserved_bytes(), None);
    }
}

#[test]
fn a_snapshot_with_no_history_holds_what_is_live() {
    let ((pool, _, _live), mut file) = (record(Checking::Off), Vec::new());
    pool.dump().unwrap().write_snapshot(&[], &mut file).unwrap();
    let path = scratch("snapshot-bare.pickle", file);
    assert!(cupool(&["fit", &path]).stderr.contains("give the pool a `Recorder`"));
    let report = json(&["replay", &path]);
    assert_eq!(report["inherited_blocks"], 2);
    assert_eq!(report["peak_live_bytes"], WEIGHTS_BYTES + 500);
    assert_eq!(report["pytorch_reserved_bytes"], pool.stats().reserved_bytes);
}
