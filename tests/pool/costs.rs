//! The driver calls and the misses that common operations cost. They are counted, and never timed.

use cupool::sim::Sim;
use cupool::{GIB, Pool};

const BYTES: usize = 4096;

fn counting_pool() -> (Sim, Pool<Sim>) {
    let sim = Sim::new(GIB).counting_is_eager();
    (sim.clone(), Pool::builder(sim).build().unwrap())
}

#[test]
fn an_operation_checks_for_capture_once_and_waits_for_a_stream_once() {
    let (sim, pool) = counting_pool();
    let (home, other) = (sim.stream(), sim.stream());
    let (lane, _other_lane) = (pool.lane(&home).unwrap(), pool.lane(&other).unwrap());
    let [mut to, from] = [(); 2].map(|()| lane.alloc_zeros::<u8>(BYTES).unwrap());
    for (stream, waits) in [(&home, 0), (&other, 1)] {
        let counts = || ["is_eager", "record_event", "wait_event"].map(|name| sim.calls(name));
        let before = counts();
        to.copy_from(stream, &from).unwrap();
        assert_eq!(counts(), [before[0] + 1, before[1] + waits, before[2] + waits]);
    }
}

#[test]
fn a_second_object_for_the_lanes_stream_costs_no_more_than_the_first() {
    let (sim, pool) = counting_pool();
    let stream = sim.stream();
    let (lane, alias) = (pool.lane(&stream).unwrap(), sim.borrow_stream(stream.raw()));
    drop(lane.alloc::<u8>(BYTES).unwrap());
    let [own, aliased] = [&stream, &alias].map(|object| {
        let (calls, misses) = (sim.total_calls(), lane.stats().misses);
        for _ in 0..1000 {
            lane.alloc::<u8>(BYTES).unwrap().address_mut(object).unwrap();
        }
        (sim.total_calls() - calls, lane.stats().misses - misses, pool.stats().pending_bytes)
    });
    assert_eq!([own, aliased], [(own.0, 0, 0); 2]);
}
