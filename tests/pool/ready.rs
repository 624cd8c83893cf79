//! A request path that never has the driver make memory, and the housekeeping behind it.

use cupool::{Backing, GIB, Limit, MIB};

use crate::{Bench, limit_of, memory_calls, mib};

#[test]
fn a_ready_allocation_has_what_was_kept_ready_and_no_more() {
    for backing in [Backing::Virtual, Backing::Plain, Backing::Pinned] {
        let bench = Bench::new(|it| it.backing(backing).budget(GIB).on_out_of_memory(|_| panic!()));
        let mut held = Vec::new();
        for _ in 0..3 {
            assert_eq!(limit_of(bench.lane.alloc_ready::<u8>(mib(200))), Limit::NotReady);
            bench.pool.keep_ready(200 * MIB).unwrap();
            let before = memory_calls(&bench.sim);
            bench.pool.keep_ready(200 * MIB).unwrap();
            held.extend([150, 50].map(|count| bench.lane.alloc_ready::<u8>(mib(count)).unwrap()));
            assert_eq!(memory_calls(&bench.sim), before);
        }
        assert_eq!(limit_of(bench.pool.keep_ready(600 * MIB)), Limit::Budget);
        drop(held);
        bench.finish();
    }
}

#[test]
fn a_parents_headroom_serves_whichever_child_needs_it() {
    let bench = Bench::new(|builder| builder.budget(GIB));
    let lanes = [0, 64 * MIB, 256 * MIB].map(|floor| {
        bench
            .pool
            .child("child", 256 * MIB)
            .floor(floor)
            .build()
            .unwrap()
            .lane(&bench.stream)
            .unwrap()
    });
    let held = lanes.each_ref().map(|lane| {
        assert_eq!(limit_of(lane.alloc_ready::<u8>(mib(128))), Limit::NotReady);
        bench.pool.keep_ready(128 * MIB).unwrap();
        let before = memory_calls(&bench.sim);
        let buffer = lane.alloc_ready::<u8>(mib(128)).unwrap();
        assert_eq!(memory_calls(&bench.sim), before);
        buffer
    });
    drop((held, lanes));
    bench.finish();
}

#[test]
fn headroom_is_made_of_scattered_pages_and_counts_busy_memory() {
    let bench = Bench::new(|builder| builder.budget(48 * MIB));
    let [first, between, last] = [(); 3].map(|()| bench.lane.alloc::<u8>(mib(16)).unwrap());
    drop((first, last));
    assert_eq!(limit_of(bench.lane.alloc_ready::<u8>(mib(32))), Limit::NotReady);
    bench.pool.keep_ready(32 * MIB).unwrap();
    let (gate, before) = (bench.stream.hold(), memory_calls(&bench.sim));
    for _ in 0..2 {
        bench.lane.alloc_ready::<u8>(mib(32)).unwrap().fill(&bench.stream, 1).unwrap();
        bench.pool.keep_ready(32 * MIB).unwrap();
    }
    assert_eq!(memory_calls(&bench.sim), before);
    drop((gate, between));
    bench.finish();
}

#[test]
fn a_ready_allocation_does_not_wait_for_another_threads_growth() {
    let bench = Bench::new(|builder| builder.budget(GIB));
    let (lane, (sender, answers)) = (bench.lane.clone(), std::sync::mpsc::channel());
    bench
        .sim
        .before_page_call(move || sender.send(limit_of(lane.alloc_ready::<u8>(mib(8)))).unwrap());
    bench.pool.keep_ready(64 * MIB).unwrap();
    assert_eq!(answers.try_recv(), Ok(Limit::NotReady));
}

#[test]
fn the_metrics_have_every_figure_once() {
    let bench = Bench::new(|builder| builder.budget(GIB));
    let _buffer = bench.lane.alloc::<u8>(1000).unwrap();
    let stats = bench.pool.stats();
    assert_eq!(stats.metrics().count(), size_of_val(&stats) / 8);
    let find =
        |name| stats.metrics().find(|it| it.name == name).map(|it| (it.value, it.is_counter));
    assert_eq!(
        [find("requested_bytes"), find("allocations")],
        [Some((1000, false)), Some((1, true))]
    );
}
