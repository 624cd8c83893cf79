//! Ordinary loads that the recorded traces lack, with default settings. These count, and do not time.

use std::collections::VecDeque;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering::Relaxed};

use cupool::sim::Sim;
use cupool::{Backing, Builder, GIB, KIB, MIB, Pool, Stats};
use cupool_testkit::{lanes, size_between, take};
use fastrand::Rng;

fn builder() -> Builder<Sim> {
    Pool::builder(Sim::new(80 * GIB))
}

/// The statistics before and after the last of `passes`.
fn last_pass(pool: &Pool<Sim>, passes: u64, mut pass: impl FnMut(u64)) -> (Stats, Stats) {
    (1..passes).for_each(&mut pass);
    let before = pool.stats();
    pass(passes);
    (before, pool.stats())
}

/// Which lane makes an allocation, given the allocation's number.
type Order = fn(&mut Rng, usize) -> usize;

#[test]
fn one_thread_that_alternates_between_streams_stops_missing() {
    let orders: [(&str, Order); 4] = [
        ("at random", |random, _| random.usize(..840)),
        ("in turn", |_, number| number),
        ("in threes", |_, number| number / 3),
        ("in forties", |_, number| number / 40),
    ];
    let loads =
        [(KIB, 64 * MIB, 200), (4 * KIB, 512 * KIB, 2000), (MIB, 256 * MIB, 30), (MIB, 8 * MIB, 0)];
    let mut failures = Vec::new();
    for (streams, (name, order)) in
        [2, 3, 8].into_iter().flat_map(|it| orders.map(|order| (it, order)))
    {
        for (least_bytes, most_bytes, most_live) in loads {
            let pool = builder().build().unwrap();
            let lanes = lanes(&pool, streams);
            let (before, after) = last_pass(&pool, 5, |seed| {
                let (mut random, mut live) = (Rng::with_seed(seed), Vec::new());
                for number in 0..4000 {
                    let lane = &lanes[order(&mut random, number) % streams];
                    live.push(take(lane, size_between(&mut random, least_bytes, most_bytes)));
                    if live.len() > most_live {
                        live.swap_remove(random.usize(..live.len()));
                    }
                }
            });
            let misses = after.misses - before.misses;
            let own_peaks = lanes.iter().map(|lane| lane.stats().peak_requested_bytes).sum::<u64>();
            if misses > 40 || after.reserved_bytes > own_peaks / 2 * 3 + 32 * MIB {
                let held = after.reserved_bytes as f64 / own_peaks as f64;
                failures.push(format!(
                    "{streams} streams {name}, {most_live} live: {misses} misses, {held:.2}"
                ));
            }
        }
    }
    assert!(failures.is_empty(), "{failures:#?}");
}

#[test]
fn one_thread_that_alternates_with_huge_buffers_stops_missing() {
    let pool = builder().build().unwrap();
    let lanes = lanes(&pool, 8);
    let (before, after) =
        last_pass(&pool, 20, |_| lanes.iter().for_each(|lane| drop(take(lane, GIB))));
    assert_eq!((after.misses - before.misses, after.reserved_bytes), (0, 8 * GIB));
}

#[test]
fn lanes_that_alternate_in_a_tight_budget_share_and_map_few_pages() {
    let pool = builder().budget(2000 * MIB).build().unwrap();
    let lanes = lanes(&pool, 8);
    let (before, after) = last_pass(&pool, 5, |_| {
        let (mut random, mut live) = (Rng::with_seed(1), Vec::new());
        for _ in 0..4000 {
            let lane = &lanes[random.usize(..8)];
            live.push(take(lane, size_between(&mut random, KIB, 64 * MIB)));
            if live.len() > 200 {
                live.swap_remove(random.usize(..live.len()));
            }
        }
    });
    assert!(after.page_moves == before.page_moves && after.page_moves < 1000, "{after:?}");
}

#[test]
fn lanes_that_have_alternated_share_again_once_their_turns_are_long() {
    let pool = builder().build().unwrap();
    let lanes = lanes(&pool, 4);
    (0..1000).for_each(|number| drop(take(&lanes[number % 4], 64 * MIB)));
    assert_eq!(pool.stats().reserved_bytes, 4 * 64 * MIB);
    for lane in lanes.iter().cycle().take(40) {
        drop(Vec::from_iter((0..256).map(|_| take(lane, 16 * MIB))));
    }
    assert!(pool.stats().reserved_bytes <= 4 * GIB / 10 * 12, "{:?}", pool.stats());
}

#[test]
fn lanes_in_turn_beside_many_small_holes_stop_mapping_pages() {
    for (holes, streams) in [(1000, 4), (3000, 16)] {
        let pool = builder().build().unwrap();
        let lanes = lanes(&pool, streams);
        let pairs = (0..holes).map(|_| (take(&lanes[0], MIB), take(&lanes[0], 2 * MIB)));
        let (_kept, freed): (Vec<_>, Vec<_>) = pairs.unzip();
        drop(freed);
        let (before, after) = last_pass(&pool, 4, |_| {
            for lane in lanes.iter().cycle().take(10 * streams) {
                drop([1024, 300, 64, 3, 2, 2].map(|mib| take(lane, mib * MIB)));
                pool.driver().synchronize();
            }
        });
        assert_eq!(
            (after.page_moves, after.growths),
            (before.page_moves, before.growths),
            "{holes} holes"
        );
        assert!(after.reserved_bytes <= (3 * holes + 2 * 1400) * MIB, "{after:?}");
    }
}

#[test]
fn sizes_that_creep_up_on_segments_hold_at_most_half_as_much_again() {
    for backing in [Backing::Pinned, Backing::Plain, Backing::DriverPool] {
        for (first_bytes, step_bytes, steps) in
            [(600 * MIB, MIB, 200), (14 * GIB, 4 * MIB, 20), (40 * MIB, 7 * MIB, 300)]
        {
            let pool = builder().backing(backing).build().unwrap();
            let lane = lanes(&pool, 1).remove(0);
            for step in 0..steps {
                take(&lane, first_bytes + step * step_bytes);
                pool.driver().synchronize();
            }
            let stats = pool.stats();
            assert!(
                stats.peak_reserved_bytes <= stats.peak_requested_bytes / 2 * 3,
                "{backing:?}: {stats:?}"
            );
            assert!(stats.growths <= 2 + steps / 8, "{backing:?}: {stats:?}");
        }
    }
}

#[test]
fn sizes_that_creep_up_on_a_busy_stream_hold_only_the_segment_in_flight_besides() {
    // The driver's free of a segment waits for the device.
    let sim = Sim::new(80 * GIB).opening_gates_for_device_waits();
    let pool = Pool::builder(sim.clone()).backing(Backing::Plain).build().unwrap();
    let (lane, mut gates) = (lanes(&pool, 1).remove(0), VecDeque::new());
    for step in 0..200 {
        gates.push_back(lane.stream().hold());
        gates.drain(..gates.len() - 1);
        sim.run_unheld();
        lane.alloc_zeros::<u8>(((600 + 10 * step) * MIB) as usize).unwrap();
    }
    let stats = pool.stats();
    assert!(stats.peak_reserved_bytes <= stats.peak_requested_bytes / 2 * 5, "{stats:?}");
}

#[test]
fn segments_that_have_been_exchanged_settle() {
    let pool = builder().backing(Backing::Plain).build().unwrap();
    let lane = lanes(&pool, 1).remove(0);
    let (before, after) = last_pass(&pool, 12, |_| {
        let (mut random, mut live) = (Rng::with_seed(1), VecDeque::new());
        for _ in 0..2000 {
            live.push_back(take(&lane, size_between(&mut random, MIB, 2 * GIB)));
            live.drain(..live.len().saturating_sub(random.usize(1..12)));
        }
    });
    assert!(after.peak_reserved_bytes > after.peak_requested_bytes && after.growths > 0);
    assert_eq!(after.growths, before.growths);
}

#[test]
fn the_ceiling_takes_no_segment_that_another_lane_keeps() {
    for (backing, may_steal) in
        [(Backing::Plain, true), (Backing::Pinned, true), (Backing::Plain, false)]
    {
        let pool = builder().backing(backing).take_from_lanes(may_steal).build().unwrap();
        let lanes = lanes(&pool, 2);
        let (before, after) = last_pass(&pool, 20, |_| {
            for (lane, bytes) in lanes.iter().zip([64 * MIB, 200 * MIB]) {
                take(lane, bytes);
                pool.driver().synchronize();
            }
        });
        assert_eq!(after.misses, before.misses, "{backing:?}");
        assert!(may_steal || pool.driver().calls("free") == 0);
    }
}

#[test]
fn sizes_that_creep_up_on_lanes_that_keep_their_memory_level_off() {
    let pool = builder().backing(Backing::Pinned).build().unwrap();
    let lanes = lanes(&pool, 4);
    (0..2000).for_each(|step| drop(take(&lanes[step % 4], (100 + step as u64 / 4) * MIB)));
    assert!(pool.stats().peak_reserved_bytes <= 4 * 600 * MIB / 2 * 3, "{:?}", pool.stats());
}

#[test]
fn a_capture_gives_no_segment_back_for_the_ceiling() {
    let pool = builder().backing(Backing::Plain).build().unwrap();
    let mut lane = lanes(&pool, 1).remove(0);
    take(&lane, 100 * MIB);
    pool.driver().synchronize();
    let captured = lane.capture(|lane| {
        drop(lane.alloc::<u8>(4096)?);
        Ok::<_, cupool::Error>((lane.alloc::<u8>(4096)?, lane.alloc::<u8>(200 << 20)?))
    });
    assert_eq!((captured.is_ok(), pool.driver().calls("free")), (true, 0));
}

#[test]
fn many_alternating_lanes_do_not_each_keep_a_large_peak() {
    let pool = builder().build().unwrap();
    let lanes = lanes(&pool, 32);
    let _live = Vec::from_iter(lanes.iter().map(|lane| take(lane, 8 * MIB)));
    let churn = || lanes.iter().for_each(|lane| drop(take(lane, 8 * MIB)));
    (0..20).for_each(|_| churn());
    for lane in &lanes {
        take(lane, GIB);
        churn();
    }
    assert!(pool.stats().peak_reserved_bytes <= 2 * GIB, "{:?}", pool.stats());
}

#[test]
fn try_alloc_serves_small_buffers_from_a_reservation() {
    let pool = builder().build().unwrap();
    let lane = lanes(&pool, 1).remove(0);
    lane.reserve(64 * MIB).unwrap();
    for bytes in [512 * KIB, 4 * MIB, 256 * KIB] {
        let buffers =
            Vec::from_iter(std::iter::from_fn(|| lane.try_alloc::<u8>(bytes as usize).ok()));
        assert_eq!(buffers.len() as u64 * bytes, 64 * MIB);
        pool.audit();
    }
    assert_eq!(pool.stats().reserved_bytes, 64 * MIB);
}

#[test]
fn a_pool_whose_table_of_views_is_full_grows_instead() {
    let pool = builder().build().unwrap();
    let lane = lanes(&pool, 1).remove(0);
    let growables =
        Vec::from_iter(std::iter::from_fn(|| lane.alloc_growable::<u8>(0, 1 << 20).ok()));
    assert!(growables.len() >= 4096);
    let pairs = (0..20).map(|_| (take(&lane, 256 * MIB), take(&lane, 4 * MIB)));
    let (freed, _kept): (Vec<_>, Vec<_>) = pairs.unzip();
    drop(freed);
    take(&lane, 4 * GIB);
    assert_eq!(pool.stats().page_moves, 0);
}

#[test]
fn buffers_on_two_streams_cost_few_events_on_both_sides_of_the_small_size() {
    for bytes in [64 * KIB, 600 * KIB, 1000 * KIB, 1024 * KIB] {
        let pool = builder().build().unwrap();
        let lanes = lanes(&pool, 2);
        for _ in 0..10_000 {
            take(&lanes[0], bytes).declare(lanes[1].stream()).unwrap();
        }
        let events = pool.driver().calls("record_event");
        assert!(events <= 1000, "{bytes} bytes: {events} events");
    }
}

/// Builds a pool whose event handler panics once each time that the flag is set.
fn panicking(builder: Builder<Sim>) -> (Pool<Sim>, Arc<AtomicBool>) {
    let flag = Arc::new(AtomicBool::new(false));
    let panics = flag.clone();
    (builder.on_event(move |_| assert!(!panics.swap(false, Relaxed))).build().unwrap(), flag)
}

#[test]
fn a_handler_that_panics_in_a_wake_costs_the_parent_no_budget() {
    let (parent, panics) = panicking(builder().budget(64 * MIB));
    let (lane, child) =
        (lanes(&parent, 1).remove(0), parent.child("model", 32 * MIB).build().unwrap());
    child.sleep(None).unwrap();
    take(&lane, 60 * MIB);
    parent.driver().synchronize();
    panics.store(true, Relaxed);
    catch_unwind(AssertUnwindSafe(|| child.wake())).unwrap_err();
    child.wake().unwrap();
    assert_eq!(parent.stats().child_bytes, 32 * MIB);
    drop(child);
    take(&lane, 64 * MIB);
}

#[test]
fn a_handler_that_panics_in_a_miss_does_not_keep_lanes_from_sharing() {
    let (pool, panics) = panicking(builder());
    let lanes = lanes(&pool, 16);
    panics.store(true, Relaxed);
    catch_unwind(AssertUnwindSafe(|| take(&lanes[0], 500 * MIB))).unwrap_err();
    lanes.iter().cycle().take(64).for_each(|lane| drop(take(lane, 500 * MIB)));
    assert_eq!(pool.stats().reserved_bytes, 500 * MIB);
}

#[test]
fn small_allocations_on_idle_threads_do_not_keep_lanes_from_sharing() {
    const THREADS: usize = 8;
    let (pool, turn) = (builder().build().unwrap(), AtomicUsize::new(0));
    let serve = |own: usize| {
        let lane = lanes(&pool, 1).remove(0);
        while let now @ ..64 = turn.load(Relaxed) {
            if now % THREADS == own {
                drop([(); 16].map(|()| take(&lane, 128 * MIB)));
                turn.fetch_add(1, Relaxed);
            } else {
                take(&lane, 4 * KIB);
                std::thread::sleep(std::time::Duration::from_micros(20));
            }
        }
    };
    std::thread::scope(|scope| (0..THREADS).for_each(|own| drop(scope.spawn(move || serve(own)))));
    assert!(pool.stats().peak_reserved_bytes <= 2 * GIB / 10 * 12, "{:?}", pool.stats());
}

#[test]
fn a_lane_gets_its_ceiling_back_once_it_is_alone() {
    let pool = builder().build().unwrap();
    let mut lanes = lanes(&pool, 2);
    (0..100).for_each(|number| drop(take(&lanes[number % 2], 64 * MIB)));
    lanes.pop();
    let pairs = (0..4).map(|_| (take(&lanes[0], 200 * MIB), take(&lanes[0], 2 * MIB)));
    let (freed, _kept): (Vec<_>, Vec<_>) = pairs.unzip();
    drop(freed);
    take(&lanes[0], 600 * MIB);
    assert!(pool.stats().reserved_bytes <= 1000 * MIB, "{:?}", pool.stats());
}
