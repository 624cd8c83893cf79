//! Large pages: a freed block's queued work, against a split and against another lane.

use cupool::Pool;

use crate::rig::{MIB, Rig};

scenarios!(
    large_pages_are_not_split_under_queued_work,
    another_lane_waits_for_the_work_on_large_pages,
    a_block_from_the_shelf_follows_another_streams_read,
);

const HUGE: usize = 64 * MIB;

/// A pool with room for one huge block.
fn pool<R: Rig>(rig: &R) -> Pool<R::Driver> {
    rig.builder(HUGE).huge_from(HUGE as u64).build().unwrap()
}

fn large_pages_are_not_split_under_queued_work<R: Rig>(rig: &R) {
    for (is_held, pages) in [(true, 2), (false, 17)] {
        let pool = pool(rig);
        let (lane, stream) = rig.lane(&pool);
        let gate = is_held.then(|| rig.hold(&stream));
        rig.check(&stream, rig.filled(&lane, HUGE, 1).as_view(), 1);
        if !is_held {
            rig.finish(&stream);
        }
        let small = rig.filled(&lane, 3 * MIB, 2);
        assert_eq!(pool.stats().pages_used, pages);
        gate.into_iter().for_each(|gate| rig.open(gate));
        rig.check(&stream, small.as_view(), 2);
    }
}

fn another_lane_waits_for_the_work_on_large_pages<R: Rig>(rig: &R) {
    let pool = pool(rig);
    let ((first, one), (second, other)) = (rig.lane(&pool), rig.lane(&pool));
    let huge = rig.filled(&first, HUGE, 1);
    let gate = rig.hold(&one);
    rig.check(&one, huge.as_view(), 1);
    drop(huge);
    let next = rig.filled(&second, HUGE, 2);
    rig.open(gate);
    rig.check(&other, next.as_view(), 2);
}

fn a_block_from_the_shelf_follows_another_streams_read<R: Rig>(rig: &R) {
    let pool = pool(rig);
    let ((lane, stream), (_reading, reader)) = (rig.lane(&pool), rig.lane(&pool));
    for value in 1..4 {
        let (huge, gate) = (rig.filled(&lane, HUGE, value), rig.hold(&reader));
        rig.check(&reader, huge.as_view(), value);
        drop(huge);
        rig.check(&stream, rig.filled(&lane, HUGE, 9).as_view(), 9);
        rig.open(gate);
    }
    assert_eq!(pool.stats().pages_used, 2);
}
