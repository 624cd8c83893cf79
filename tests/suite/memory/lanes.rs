//! Memory flowing between lanes, and staying put when it should.

use cupool::{Error, Lane, Limit};
use cupool_testkit::out_of_memory;

use crate::rig::{MIB, PATIENCE, Rig};

scenarios!(
    lanes_join_and_leave_and_their_slots_are_reused,
    streams_that_visit_two_pools_are_let_go_and_not_before,
    a_callers_weak_references_keep_no_stream,
    a_callers_weak_references_end_no_stream_early,
    stranded_memory_of_a_quiet_lane,
    stranded_memory_of_a_thread_that_is_gone,
    stranded_memory_of_a_busy_lane,
    finished_memory_is_preferred_to_busy_memory,
    a_reservation_is_kept_until_its_lane_closes,
    without_taking_no_lane_takes_or_waits,
    two_busy_streams_still_overlap,
    lanes_in_steady_use_stop_trading,
    lanes_may_share_a_stream,
);

const BUDGET: usize = 32 * MIB;

fn lanes_join_and_leave_and_their_slots_are_reused<R: Rig>(rig: &R) {
    let pool = rig.builder(BUDGET).lanes(3).build().unwrap();
    let mut inherited = None;
    for round in 0..100 {
        let (lane, stream) = rig.lane(&pool);
        let x = rig.filled(&lane, BUDGET / 2, round);
        if let Some(earlier) = inherited.replace(x) {
            rig.check(&stream, earlier.as_view(), round - 1);
        }
        // A slot is reused once its stream's work is over.
        rig.finish(&stream);
    }
    drop(inherited);
    pool.reclaim().unwrap();
    let lanes: Vec<_> = (0..3).map(|_| rig.lane(&pool).0).collect();
    let refusal = pool.lane(&rig.stream()).unwrap_err();
    assert_eq!(refusal, Error::Capacity { setting: "lanes", capacity: 3 });
    rig.filled(&lanes[0], BUDGET, 0);
}

fn streams_that_visit_two_pools_are_let_go_and_not_before<R: Rig>(rig: &R) {
    let pools = [(); 2].map(|()| rig.builder(BUDGET).lanes(2).build().unwrap());
    let weights = pools.each_ref().map(|pool| rig.filled(&rig.lane(pool).0, 4096, 7));
    for _ in 0..20 {
        let stream = rig.stream();
        let lanes = pools.each_ref().map(|pool| pool.lane(&stream).unwrap());
        weights.iter().for_each(|buffer| rig.check(&stream, buffer.as_view(), 7));
        drop(lanes);
        for (pool, buffer) in pools.iter().zip(&weights) {
            pool.reclaim().unwrap();
            buffer.declare(&stream).unwrap();
        }
        rig.finish(&stream);
    }
}

fn a_callers_weak_references_keep_no_stream<R: Rig>(rig: &R) {
    let pool = rig.builder(BUDGET).lanes(8).build().unwrap();
    let (weights, mut watches) = (rig.filled(&rig.lane(&pool).0, 4096, 7), Vec::new());
    for _ in 0..40 {
        let (_lane, stream) = rig.lane(&pool);
        rig.check(&stream, weights.as_view(), 7);
        rig.finish(&stream);
        watches.push(std::sync::Arc::downgrade(&stream));
    }
    pool.reclaim().unwrap();
    assert!(watches.iter().all(|watch| watch.strong_count() == 0));
}

fn a_callers_weak_references_end_no_stream_early<R: Rig>(rig: &R) {
    for count in [1, 16, 32] {
        let pool = rig.pool(BUDGET);
        let ((lane, a), (side, b)) = (rig.lane(&pool), rig.lane(&pool));
        let _watches: Vec<_> = (0..count).map(|_| std::sync::Arc::downgrade(&b)).collect();
        let x = rig.filled(&lane, BUDGET, 1);
        let address = x.address(&b).unwrap();
        drop(side);
        let gate = rig.hold(&b);
        rig.check_raw(&b, address, BUDGET, 1);
        drop(x);
        rig.filled(&lane, BUDGET, 2);
        rig.open(gate);
        rig.finish(&a);
    }
}

/// Takes the whole budget in large and small pieces, and drops it.
fn use_everything<R: Rig>(rig: &R, lane: &Lane<R::Driver>) {
    let sizes = [BUDGET / 2, BUDGET / 4].into_iter().chain([BUDGET / 256; 64]);
    drop(sizes.map(|bytes| rig.filled(lane, bytes, 1)).collect::<Vec<_>>());
}

fn stranded_memory_of_a_quiet_lane<R: Rig>(rig: &R) {
    for builder in [rig.builder(BUDGET), rig.builder(BUDGET).fixed()] {
        let pool = builder.build().unwrap();
        let ((quiet, _), (lane, b)) = (rig.lane(&pool), rig.lane(&pool));
        use_everything(rig, &quiet);
        rig.check(&b, rig.filled(&lane, BUDGET, 2).as_view(), 2);
    }
}

fn stranded_memory_of_a_thread_that_is_gone<R: Rig>(rig: &R) {
    let pool = rig.pool(BUDGET);
    let (lane, b) = rig.lane(&pool);
    rig.on_new_thread(true, || use_everything(rig, &rig.lane(&pool).0));
    rig.check(&b, rig.filled(&lane, BUDGET, 2).as_view(), 2);
}

/// The GPU waits, and the host does not.
pub fn stranded_memory_of_a_busy_lane<R: Rig>(rig: &R) {
    let pool = rig.pool(BUDGET);
    let ((busy, a), (lane, b)) = (rig.lane(&pool), rig.lane(&pool));
    let gate = rig.hold(&a);
    use_everything(rig, &busy);
    let x = rig.filled(&lane, BUDGET, 2);
    rig.open(gate);
    rig.finish(&a);
    rig.check(&b, x.as_view(), 2);
}

fn finished_memory_is_preferred_to_busy_memory<R: Rig>(rig: &R) {
    for busy in 0..2 {
        let pool = rig.pool(BUDGET);
        let (mut donors, (lane, c)) = ([(); 2].map(|()| rig.lane(&pool)), rig.lane(&pool));
        let _gate = rig.hold(&donors[busy].1);
        drop(donors.each_mut().map(|(donor, _)| rig.filled(donor, BUDGET / 2, 1)));
        rig.finish(&donors[1 - busy].1);
        rig.check(&c, rig.filled(&lane, BUDGET / 2, 2).as_view(), 2);
        rig.finish(&c);
    }
}

fn a_reservation_is_kept_until_its_lane_closes<R: Rig>(rig: &R) {
    let pool = rig.pool(BUDGET);
    let ((urgent, a), (greedy, _)) = (rig.lane(&pool), rig.lane(&pool));
    urgent.reserve(BUDGET as u64 / 4).unwrap();
    out_of_memory(greedy.alloc::<u8>(BUDGET / 4 * 3 + 1));
    pool.trim_to(0).unwrap();
    let rest = rig.filled(&greedy, BUDGET / 4 * 3, 1);
    let mut own = urgent.try_alloc::<u8>(BUDGET / 4).unwrap();
    rig.write(&a, own.as_view_mut(), 2);
    drop((own, rest));
    out_of_memory(greedy.alloc::<u8>(BUDGET));
    drop(urgent);
    rig.filled(&greedy, BUDGET, 3);
}

fn without_taking_no_lane_takes_or_waits<R: Rig>(rig: &R) {
    let pool = rig.builder(BUDGET).take_from_lanes(false).build().unwrap();
    let ((first, a), (second, b)) = (rig.lane(&pool), rig.lane(&pool));
    drop(rig.filled(&first, BUDGET, 1));
    rig.finish(&a);
    assert_eq!(out_of_memory(second.alloc::<u8>(MIB)).limit, Limit::Fragmentation);

    let gate = rig.hold(&a);
    drop(rig.filled(&first, BUDGET, 2));
    drop(first);
    assert_eq!(out_of_memory(second.alloc::<u8>(MIB)).limit, Limit::Pending);
    rig.finish(&b);
    rig.open_soon(gate);
    rig.write(&b, second.alloc_wait(BUDGET, PATIENCE).unwrap().as_view_mut(), 3);
}

/// One step of a model: buffers of a few sizes, which die in another order than they were born.
fn step<R: Rig>(rig: &R, lane: &Lane<R::Driver>, value: u8) {
    let buffers = [3 * MIB, 1000, 5 * MIB, 70_000].map(|bytes| rig.filled(lane, bytes, value));
    for buffer in buffers {
        rig.check(lane.stream(), buffer.as_view(), value);
    }
}

/// Either stream runs to its end while the other cannot move, so neither depends on the other.
fn two_busy_streams_still_overlap<R: Rig>(rig: &R) {
    let pool = rig.pool(8 * BUDGET);
    let mut lanes = [(); 2].map(|()| rig.lane(&pool));
    for held in [0, 1, 0] {
        let gate = rig.hold(&lanes[held].1);
        for value in 0..10 {
            lanes.iter_mut().for_each(|(lane, _)| step(rig, lane, value));
        }
        rig.finish(&lanes[1 - held].1);
        drop(gate);
    }
}

fn lanes_in_steady_use_stop_trading<R: Rig>(rig: &R) {
    let pool = rig.pool(8 * BUDGET);
    let mut lanes = [(); 3].map(|()| rig.lane(&pool));
    let mut misses_after = |rounds: u8| {
        for value in 0..rounds {
            for (lane, stream) in &mut lanes {
                step(rig, lane, value);
                rig.finish(stream);
            }
        }
        pool.stats().misses
    };
    assert_eq!(misses_after(150), misses_after(50));
}

fn lanes_may_share_a_stream<R: Rig>(rig: &R) {
    let pool = rig.pool(BUDGET);
    let (mut first, stream) = rig.lane(&pool);
    let mut second = pool.lane(&stream).unwrap();
    let _gate = rig.hold(&stream);
    for value in 0..4 {
        rig.check(&stream, rig.filled(&first, BUDGET, value).as_view(), value);
        std::mem::swap(&mut first, &mut second);
    }
}
