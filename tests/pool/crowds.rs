//! Tens of thousands of holes and of pending blocks. Work that is quadratic in them takes minutes.

use cupool::sim::{CaptureMode, Sim};
use cupool::{Buffer, Lane, MIB};

use crate::{Bench, mib};

const BLOCK: usize = 256;
/// Blocks that fill [`BUDGET_MIB`].
const COUNT: usize = 1 << 16;
const BUDGET_MIB: u64 = 16;

fn blocks(lane: &Lane<Sim>, count: usize) -> Vec<Buffer<u8, Sim>> {
    (0..count).map(|_| lane.alloc(BLOCK).unwrap()).collect()
}

fn bench() -> Bench {
    Bench::new(|builder| builder.budget(BUDGET_MIB * MIB))
}

#[test]
fn a_closed_lane_keeps_a_crowd_of_holes_for_its_streams_next_lane() {
    let mut bench = bench();
    let kept: Vec<_> = blocks(&bench.lane, COUNT).into_iter().step_by(2).collect();
    drop(bench.lane);
    bench.lane = bench.pool.lane(&bench.stream).unwrap();
    let refill = blocks(&bench.lane, COUNT / 2);
    assert!(bench.lane.stats().misses < 1000);
    drop((kept, refill));
    drop(bench.lane.alloc::<u8>(mib(BUDGET_MIB)).unwrap());
    bench.finish();
}

#[test]
fn a_crowd_of_pending_blocks_returns_when_finished_or_behind_a_wait() {
    let bench = bench();
    let side = bench.pool.lane(&bench.sim.stream()).unwrap();
    let all = blocks(&bench.lane, COUNT);
    all.iter().for_each(|block| block.declare(side.stream()).unwrap());
    let kept: Vec<_> = all.into_iter().step_by(2).collect();
    bench.pool.reclaim().unwrap();
    assert_eq!(bench.pool.stats().pending_bytes, 0);
    let gate = side.stream().hold();
    drop(kept);
    drop(bench.lane.alloc::<u8>(mib(BUDGET_MIB)).unwrap());
    drop((gate, side));
    bench.finish();
}

#[test]
fn a_capture_goes_on_beside_a_crowd_of_blocks_that_it_holds() {
    let bench = bench();
    let fork = bench.sim.stream();
    bench.stream.begin_capture(CaptureMode::Global);
    fork.wait_for(&bench.stream);
    (0..COUNT / 4).for_each(|_| bench.lane.alloc::<u8>(BLOCK).unwrap().declare(&fork).unwrap());
    bench.stream.wait_for(&fork);
    let graph = bench.stream.end_capture().unwrap();
    assert!(bench.pool.stats().graph_bytes >= BUDGET_MIB * MIB / 4);
    drop((graph, fork));
    drop(bench.lane.alloc::<u8>(mib(BUDGET_MIB)).unwrap());
    bench.finish();
}
