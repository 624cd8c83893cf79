//! A pool that runs for long, on streams that are never idle. These count, and do not time.

use std::collections::VecDeque;

use cupool::sim::{CaptureMode, Gate, Sim};
use cupool::{Backing, Buffer, GIB, KIB, MIB, Pool};
use cupool_testkit::{lanes, take};
use fastrand::Rng;

type Bytes = Buffer<u8, Sim>;

/// A debug build does a part of each long run.
const SHARE: u64 = if cfg!(debug_assertions) { 25 } else { 1 };

fn unbounded() -> Pool<Sim> {
    Pool::builder(Sim::new(80 * GIB)).build().unwrap()
}

fn within(budget_bytes: u64) -> Pool<Sim> {
    Pool::builder(Sim::new(80 * GIB)).budget(budget_bytes).build().unwrap()
}

/// Buffers of 1 to 16 MiB go to a reader that stays two behind. Returns the peak of reserved bytes,
/// and how often `try_alloc` failed.
fn pipeline(backing: Backing, earlier_bytes: u64) -> (u64, u64) {
    let sim = Sim::new(80 * GIB);
    let pool = Pool::builder(sim.clone()).backing(backing).build().unwrap();
    let (lanes, mut gates, mut random) = (lanes(&pool, 2), VecDeque::new(), Rng::with_seed(1));
    let (reader, mut failures) = (lanes[1].stream().clone(), 0);
    take(&lanes[0], earlier_bytes);
    for _ in 0..1_000_000 / SHARE {
        let bytes = random.u64(1..=16) * MIB;
        let buffer = lanes[0].try_alloc::<u8>(bytes as usize).inspect_err(|_| failures += 1);
        let buffer = buffer.unwrap_or_else(|_| take(&lanes[0], bytes));
        let address = buffer.address(&reader).unwrap();
        gates.push_back(reader.hold());
        reader.read(address, bytes);
        drop(buffer);
        if gates.len() > 2 {
            gates.pop_front();
            sim.run_unheld();
        }
    }
    drop(gates);
    sim.assert_clean();
    (pool.stats().peak_reserved_bytes, failures)
}

#[test]
fn a_pipeline_holds_little_more_than_is_in_flight_and_try_alloc_serves_it() {
    for backing in [Backing::Virtual, Backing::Pinned] {
        let (reserved_bytes, failures) = pipeline(backing, 0);
        assert!(
            reserved_bytes <= 128 * MIB && failures < 32,
            "{backing:?}: {reserved_bytes}, {failures}"
        );
    }
}

#[test]
fn a_pipeline_with_a_long_heap_never_grows() {
    assert_eq!(pipeline(Backing::Virtual, GIB), (GIB, 0));
}

#[test]
fn a_steady_pipeline_all_but_stops_missing() {
    for bytes in [64 * KIB, MIB, 2 * MIB] {
        let (pool, mut gates) = (unbounded(), VecDeque::new());
        let [lane, reader] = lanes(&pool, 2).try_into().unwrap();
        let [_, late] = [(); 2].map(|()| {
            let before = pool.stats().misses;
            for _ in 0..5000 {
                let buffer = take(&lane, bytes);
                gates.push_back(reader.stream().hold());
                reader.stream().read(buffer.address(reader.stream()).unwrap(), bytes);
                if gates.len() > 4 {
                    gates.pop_front();
                    pool.driver().run_unheld();
                }
            }
            pool.stats().misses - before
        });
        assert!(late <= 2, "{bytes} bytes: {late} misses");
    }
}

#[test]
fn try_alloc_takes_back_what_another_stream_has_finished_with() {
    let pool = unbounded();
    let lanes = lanes(&pool, 2);
    take(&lanes[0], 8 * MIB);
    for _ in 0..100 {
        lanes[0].try_alloc::<u8>(8 << 20).unwrap().declare(lanes[1].stream()).unwrap();
        pool.driver().synchronize();
    }
    assert_eq!(pool.stats().misses, 1);
}

#[test]
fn a_stalled_reader_holds_up_only_its_own_buffers() {
    let pool = within(64 * MIB);
    let lanes = lanes(&pool, 9);
    let _gate = lanes[1].stream().hold();
    for round in 0..2000 {
        let reader = lanes[if round == 0 { 1 } else { 2 + round % 7 }].stream().clone();
        take(&lanes[0], 4 * MIB).declare(&reader).unwrap();
    }
    assert!(pool.stats().reserved_bytes <= 16 * MIB);
    assert_eq!(pool.driver().calls("wait_event"), 0);
}

/// One request at a time, on each stream in turn. If they are `busy`, each stream has work queued
/// that ends only once the next request has begun. Returns reserved over peak live bytes.
fn take_turns(pool: &Pool<Sim>, streams: usize, is_busy: bool) -> f64 {
    let (lanes, mut random, mut peak_bytes) = (lanes(pool, streams), Rng::with_seed(1), 0);
    let mut gates = Vec::<Gate>::new();
    for request in 0..(5000 / SHARE as usize).max(2 * streams) {
        if is_busy {
            gates = lanes.iter().map(|lane| lane.stream().hold()).collect();
            pool.driver().run_unheld();
        }
        let lane = &lanes[request % streams];
        let live: Vec<_> = (0..8).map(|_| take(lane, random.u64(1..128 * MIB))).collect();
        peak_bytes = live.iter().map(Bytes::bytes).sum::<u64>().max(peak_bytes);
    }
    drop(gates);
    assert_eq!(pool.driver().calls("wait_event"), 0, "streams that could overlap were ordered");
    pool.stats().peak_reserved_bytes as f64 / peak_bytes as f64
}

#[test]
fn streams_that_take_turns_share_one_requests_memory() {
    for streams in [2, 3, 16, 250] {
        for pool in [unbounded(), within(64 * GIB)] {
            let ratio = take_turns(&pool, streams, false);
            assert!(ratio <= 1.35, "{streams} streams: {ratio}");
        }
    }
}

#[test]
fn busy_streams_that_take_turns_hold_only_the_request_in_flight_besides() {
    for streams in [2, 4, 16, 250 / SHARE as usize] {
        let ratio = take_turns(&unbounded(), streams, true);
        assert!(ratio <= 1.0 + 1.35, "{streams} streams: {ratio}");
    }
}

#[test]
fn lanes_with_reservations_share_what_they_use_beyond_them() {
    let pool = unbounded();
    let mut lanes = lanes(&pool, 16);
    lanes.iter_mut().for_each(|lane| lane.reserve(8 * MIB).unwrap());
    for turn in 0..200 {
        take(&lanes[turn % 16], 500 * MIB);
    }
    assert!(pool.stats().reserved_bytes <= 2 * 500 * MIB + 16 * 8 * MIB, "{:?}", pool.stats());
    assert!(lanes.iter_mut().all(|lane| lane.try_alloc::<u8>(4 * MIB as usize).is_ok()));
}

#[test]
fn a_lane_for_each_request_on_busy_streams_levels_off() {
    let (pool, mut gates) = (unbounded(), VecDeque::new());
    for _ in 0..500 {
        let lane = lanes(&pool, 1).remove(0);
        gates.push_back(lane.stream().hold());
        take(&lane, 100 * MIB);
        if gates.len() > 3 {
            gates.pop_front();
            pool.driver().run_unheld();
        }
    }
    assert!(pool.stats().reserved_bytes <= 500 * MIB, "{:?}", pool.stats());
}

#[test]
fn two_busy_streams_with_steady_loads_stop_missing() {
    let pool = unbounded();
    let (lanes, mut gates) = (lanes(&pool, 2), VecDeque::new());
    let [_, late] = [(); 2].map(|()| {
        let before = pool.stats().misses;
        for turn in 0..500 {
            gates.push_back(lanes[turn % 2].stream().hold());
            take(&lanes[turn % 2], 500 * MIB);
            if gates.len() > 2 {
                gates.pop_front();
                pool.driver().run_unheld();
            }
        }
        pool.stats().misses - before
    });
    assert_eq!((late, pool.stats().reserved_bytes), (0, 1000 * MIB));
}

#[test]
fn a_frozen_pool_serves_the_work_that_needed_views() {
    let pool = within(64 * MIB);
    let lane = lanes(&pool, 1).remove(0);
    let work = || {
        let mut live = VecDeque::<Bytes>::new();
        for bytes in [20, 20, 20, 40, 10, 30, 30, 10, 50].map(|mib| mib * MIB) {
            while live.iter().map(Bytes::bytes).sum::<u64>() + bytes > 60 * MIB {
                drop(if live.len() % 2 == 1 { live.pop_front() } else { live.pop_back() });
            }
            live.push_back(take(&lane, bytes));
        }
    };
    (0..3).for_each(|_| work());
    let maps = pool.driver().calls("map");
    assert!(pool.stats().page_moves > 0);
    pool.freeze().unwrap();
    work();
    take(&lane, 60 * MIB);
    assert_eq!(pool.driver().calls("map"), maps);
}

#[test]
fn an_allocation_makes_few_driver_calls_however_many_buffers_are_pending() {
    let most_calls = |buffers: u64| {
        let pool = within(buffers * 64 * KIB);
        let (lanes, sim) = (lanes(&pool, 2), pool.driver());
        let _gate = lanes[1].stream().hold();
        let calls = (0..2 * buffers).map(|_| {
            let before = (sim.calls("query_event"), sim.total_calls());
            let buffer = take(&lanes[0], 64 * KIB);
            let calls = (sim.calls("query_event") - before.0, sim.total_calls() - before.1);
            buffer.declare(lanes[1].stream()).map(|()| calls).unwrap()
        });
        calls.fold((0, 0), |most, calls| (calls.0.max(most.0), calls.1.max(most.1)))
    };
    let (queries, calls) = most_calls(10_240);
    assert!(queries <= 8 && calls <= 20, "{queries} queries, {calls} calls");
}

#[test]
fn a_large_request_waits_once_for_thousands_of_pending_buffers() {
    let pool = within(64 * MIB);
    let lanes = lanes(&pool, 2);
    let buffers: Vec<_> = (0..4096).map(|_| take(&lanes[0], 16 * KIB)).collect();
    let _gate = lanes[1].stream().hold();
    buffers.into_iter().for_each(|buffer| buffer.declare(lanes[1].stream()).unwrap());
    let before = pool.driver().total_calls();
    take(&lanes[0], 64 * MIB);
    assert!(pool.driver().total_calls() - before < 40);
    assert_eq!(pool.driver().calls("wait_event"), 1);
}

#[test]
fn thousands_of_small_graphs_need_no_setting_and_hold_little() {
    let pool = unbounded();
    let lane = lanes(&pool, 1).remove(0);
    let stream = lane.stream().clone();
    let graphs: Vec<_> = (0..4000)
        .map(|_| {
            stream.begin_capture(CaptureMode::Global);
            (0..4).for_each(|_| _ = take(&lane, 4 * KIB).address_mut(&stream).unwrap());
            stream.end_capture().unwrap()
        })
        .collect();
    assert!(pool.stats().reserved_bytes <= 4000 * 16 * KIB);
    drop(graphs);
    pool.reclaim().unwrap();
    assert_eq!(pool.stats().graph_bytes, 0);
}

#[test]
fn behind_a_stalled_stream_a_request_is_pending_and_never_out_of_addresses_or_entries() {
    for address_bytes in [100 << 40, 1 << 40] {
        let (sim, budget_bytes) = (Sim::new(80 * GIB).with_address_limit(address_bytes), 40 * GIB);
        let pool = Pool::builder(sim.clone()).budget(budget_bytes).build().unwrap();
        let (lane, mut random, mut live) =
            (lanes(&pool, 1).remove(0), Rng::with_seed(1), Vec::<Bytes>::new());
        let gate = lane.stream().hold();
        let (bytes, error) = loop {
            let bytes = random.u64(1..budget_bytes / 8);
            while live.iter().map(Bytes::bytes).sum::<u64>() + bytes > budget_bytes / 10 * 9 {
                live.swap_remove(random.usize(..live.len()));
            }
            match lane.alloc(bytes as usize) {
                Ok(buffer) => live.push(buffer),
                Err(error) => break (bytes, error),
            }
        };
        assert!(error.is_pending(), "{error}");
        drop(gate);
        sim.synchronize();
        take(&lane, bytes);
    }
}

#[test]
fn a_dump_beside_a_working_lane_lists_each_byte_once() {
    let pool = Pool::host().budget(64 * MIB).build().unwrap();
    let lane = pool.host_lane().unwrap();
    let mut live: Vec<_> = (0..4000).map(|_| lane.alloc::<u8>(256).ok()).collect();
    std::thread::scope(|scope| {
        let dumper = scope.spawn(|| {
            for dump in (0..50).map(|_| pool.dump().unwrap()) {
                let ranges: Vec<_> =
                    dump.blocks.iter().map(|it| it.address..it.address + it.bytes).collect();
                assert!(ranges.is_sorted_by(|one, next| one.end <= next.start));
                assert_eq!(
                    dump.blocks.iter().map(|it| it.bytes).sum::<u64>(),
                    dump.stats.reserved_bytes
                );
            }
        });
        let mut random = Rng::with_seed(1);
        while !dumper.is_finished() {
            live[random.usize(..4000)] =
                random.bool().then(|| lane.alloc(random.usize(1..1000)).unwrap());
        }
    });
}
