//! How the pool's work grows with its graphs, in steps.

use cupool::sim::{CaptureMode, Sim};
use cupool::{GIB, MIB, Pool};
use cupool_progress_tests::count_steps;

/// The steps of capturing so many small graphs, and then those of twenty misses beside them.
fn steps_with(count: usize) -> [u64; 2] {
    let sim = Sim::new(8 * GIB);
    let (pool, stream) = (Pool::builder(sim.clone()).build().unwrap(), sim.stream());
    let (lane, mut graphs, mut buffers) = (pool.lane(&stream).unwrap(), vec![], vec![]);
    let capturing = count_steps(|| {
        for _ in 0..count {
            stream.begin_capture(CaptureMode::Global);
            lane.alloc::<u8>(4096).unwrap().address_mut(&stream).unwrap();
            graphs.push(stream.end_capture().unwrap());
        }
    });
    let missing = count_steps(|| {
        buffers.extend((0..20).map(|_| lane.alloc::<u8>(64 * MIB as usize).unwrap()));
    });
    [capturing, missing]
}

#[test]
fn capturing_grows_in_step_with_the_graphs_and_a_miss_not_at_all() {
    let [few, many] = [500, 4000].map(steps_with);
    assert!(many[0] <= 10 * few[0] && many[1] <= 2 * few[1], "{few:?} steps, then {many:?}");
}
