//! Graphs that the caller captures and launches, whose replays the pool does not see.

use cupool::sim::CaptureMode;
use cupool::{Backing, Error};

use crate::rig::{Bytes, MIB, Rig, eventually};

scenarios!(
    a_replay_follows_the_last_owner_of_a_block_from_another_lane,
    a_replay_follows_the_last_owners_on_two_lanes,
    a_replay_follows_the_last_owner_of_a_forked_streams_block,
    a_replay_on_its_own_stream_needs_no_wait,
    a_later_use_follows_a_replay_whose_fork_wrote_the_buffer,
    a_fork_with_no_lane_is_ordered_with_the_other_branches,
    a_buffer_is_used_elsewhere_while_its_writer_captures,
    a_capture_gets_a_segment_larger_than_those_that_its_stream_has_freed,
    a_capture_gets_pinned_memory_that_its_stream_has_freed,
    a_block_returns_whatever_other_graphs_are_alive,
    a_graph_that_outlives_its_pool_keeps_only_its_own_pages,
    a_pool_that_is_dropped_during_a_capture_loses_nothing,
);

const BLOCK: usize = 4 * MIB;

/// Queues a read of a block behind a gate, and returns the next buffer to get that block.
pub fn heir_of_a_held_read<R: Rig>(rig: &R, lane: &cupool::Lane<R::Driver>) -> (Bytes<R>, R::Gate) {
    let old = rig.filled(lane, BLOCK, 7);
    rig.finish(lane.stream());
    let gate = rig.hold(lane.stream());
    rig.check(lane.stream(), old.as_view(), 7);
    drop(old);
    (lane.alloc(BLOCK).unwrap(), gate)
}

pub fn a_replay_follows_the_last_owner_of_a_block_from_another_lane<R: Rig>(rig: &R) {
    for has_lane in [true, false] {
        let pool = rig.pool(4 * BLOCK);
        let ((lane, a), b) = (rig.lane(&pool), rig.stream());
        let _side = has_lane.then(|| pool.lane(&b).unwrap());
        let (mut x, gate) = heir_of_a_held_read(rig, &lane);
        let mut y = None;
        let graph = rig.capture(&b, || {
            rig.write(&b, x.as_view_mut(), 9);
            // This block's last owner queues its read after the graph's first wait was captured.
            let old = rig.filled(&lane, BLOCK, 5);
            rig.check(&a, old.as_view(), 5);
            drop(old);
            rig.write(&b, y.insert(lane.alloc(BLOCK).unwrap()).as_view_mut(), 9);
        });
        rig.launch(&graph, &b);
        rig.open(gate);
        [a, b].iter().for_each(|stream| rig.finish(stream));
    }
}

fn a_replay_follows_the_last_owners_on_two_lanes<R: Rig>(rig: &R) {
    let pool = rig.pool(4 * BLOCK);
    let [(first, a), (second, b), (_capturing, c)] = [(); 3].map(|()| rig.lane(&pool));
    let (mut y, second_gate) = heir_of_a_held_read(rig, &second);
    let (mut x, first_gate) = heir_of_a_held_read(rig, &first);
    let graph = rig.capture(&c, || {
        rig.write(&c, x.as_view_mut(), 9);
        rig.write(&c, y.as_view_mut(), 9);
    });
    rig.launch(&graph, &c);
    rig.open(second_gate);
    rig.open(first_gate);
    [a, b, c].iter().for_each(|stream| rig.finish(stream));
}

fn a_replay_follows_the_last_owner_of_a_forked_streams_block<R: Rig>(rig: &R) {
    let pool = rig.pool(4 * BLOCK);
    let ((_main, a), (side, b)) = (rig.lane(&pool), rig.lane(&pool));
    let (mut x, gate) = heir_of_a_held_read(rig, &side);
    rig.open_soon(gate);
    let graph = rig.capture(&a, || {
        rig.wait_for(&b, &a);
        rig.write(&b, x.as_view_mut(), 9);
        rig.wait_for(&a, &b);
    });
    rig.launch(&graph, &a);
    [a, b].iter().for_each(|stream| rig.synchronize(stream));
}

fn a_replay_on_its_own_stream_needs_no_wait<R: Rig>(rig: &R) {
    let (lane, stream) = rig.lane(&rig.pool(4 * BLOCK));
    let (mut x, gate) = heir_of_a_held_read(rig, &lane);
    let graph = rig.capture(&stream, || rig.write(&stream, x.as_view_mut(), 9));
    rig.launch(&graph, &stream);
    rig.open(gate);
    rig.check(&stream, x.as_view(), 9);
}

pub fn a_later_use_follows_a_replay_whose_fork_wrote_the_buffer<R: Rig>(rig: &R) {
    let pool = rig.pool(4 * BLOCK);
    let [(_main, a), (side, b), (_reader, c)] = [(); 3].map(|()| rig.lane(&pool));
    let mut x = rig.filled(&side, BLOCK, 1);
    rig.finish(&b);
    let graph = rig.capture(&a, || {
        rig.wait_for(&b, &a);
        rig.write(&b, x.as_view_mut(), 2);
        rig.wait_for(&a, &b);
    });
    let gate = rig.hold(&a);
    rig.launch(&graph, &a);
    rig.check(&c, x.as_view(), 2);
    rig.open(gate);
    rig.finish(&c);
}

pub fn a_fork_with_no_lane_is_ordered_with_the_other_branches<R: Rig>(rig: &R) {
    let ((lane, a), fork) = (rig.lane(&rig.pool(16 * BLOCK)), rig.stream());
    let mut x = lane.alloc::<u8>(8 * BLOCK).unwrap();
    let graph = rig.capture(&a, || {
        rig.wait_for(&fork, &a);
        for value in [1, 3] {
            rig.write(&fork, x.as_view_mut(), value);
            rig.check(&a, x.as_view(), value);
            rig.check(&fork, x.as_view(), value);
            rig.write(&a, x.as_view_mut(), value + 1);
        }
        rig.wait_for(&a, &fork);
    });
    rig.launch(&graph, &a);
    rig.check(&a, x.as_view(), 4);
}

fn a_buffer_is_used_elsewhere_while_its_writer_captures<R: Rig>(rig: &R) {
    let pool = rig.pool(4 * BLOCK);
    let ((lane, a), (_side, b)) = (rig.lane(&pool), rig.lane(&pool));
    rig.open_soon(rig.hold(&a));
    let mut weights = rig.filled(&lane, BLOCK, 1);
    let _graph = rig.capture(&a, || {
        rig.filled(&lane, BLOCK, 2);
        rig.check(&b, weights.as_view(), 1);
        rig.write(&b, weights.as_view_mut(), 3);
        assert!(matches!(weights.to_vec(&a), Err(Error::Invalid(_))));
        assert!(matches!(weights.slice_mut(..1).unwrap().upload(&a, &[3]), Err(Error::Invalid(_))));
    });
    rig.check(&a, weights.as_view(), 3);
}

fn capture_more_than_was_freed<R: Rig>(rig: &R, backing: Backing) {
    let (lane, stream) = rig.lane(&rig.builder(4 * BLOCK).backing(backing).build().unwrap());
    drop([1, 2].map(|value| rig.filled(&lane, 2 * BLOCK, value)));
    rig.finish(&stream);
    let graph = rig.capture(&stream, || {
        rig.check(&stream, rig.filled(&lane, 3 * BLOCK, 3).as_view(), 3);
    });
    rig.launch(&graph, &stream);
}

fn a_capture_gets_a_segment_larger_than_those_that_its_stream_has_freed<R: Rig>(rig: &R) {
    capture_more_than_was_freed(rig, Backing::Plain);
}

fn a_capture_gets_pinned_memory_that_its_stream_has_freed<R: Rig>(rig: &R) {
    capture_more_than_was_freed(rig, Backing::Pinned);
}

fn a_block_returns_whatever_other_graphs_are_alive<R: Rig>(rig: &R) {
    let (lane, stream) = rig.lane(&rig.pool(4 * BLOCK));
    let (large, small) = (rig.filled(&lane, 3 * BLOCK, 1), rig.filled(&lane, MIB, 1));
    let capture = |x: &Bytes<R>| rig.capture(&stream, || rig.check(&stream, x.as_view(), 1));
    let first = capture(&large);
    let _others: Vec<_> = (0..130).map(|_| capture(&small)).collect();
    drop((first, capture(&large)));
    drop(large);
    eventually("the block returns", || lane.alloc::<u8>(3 * BLOCK).is_ok());
}

fn a_graph_that_outlives_its_pool_keeps_only_its_own_pages<R: Rig>(rig: &R) {
    const BUDGET: usize = 1024 * MIB;
    for (is_fixed, is_child) in [(true, false), (true, true), (false, true)] {
        let free_bytes = rig.memory().0;
        let builder = rig.builder(BUDGET).reserve(BUDGET as u64);
        let mut pool = if is_fixed { builder.fixed() } else { builder }.build().unwrap();
        if is_child {
            pool = pool.child("child", BUDGET as u64 / 2).fixed().build().unwrap();
        }
        let (lane, stream) = rig.lane(&pool);
        let mut x = lane.alloc::<u8>(256).unwrap();
        let graph = rig.capture(&stream, || {
            rig.write(&stream, x.as_view_mut(), 1);
            rig.check(&stream, x.as_view(), 1);
        });
        drop((x, lane));
        assert!(matches!(pool.close(), Err(Error::GraphsAlive { graphs: 1, .. })));
        rig.launch(&graph, &stream);
        rig.finish(&stream);
        // A fixed pool's pages have 32 MiB.
        rig.assert_free_again(free_bytes - 32 * MIB as u64);
    }
    rig.expect_leak();
}

fn a_pool_that_is_dropped_during_a_capture_loses_nothing<R: Rig>(rig: &R) {
    let (free_bytes, pool) = (rig.memory().0, rig.pool(64 * BLOCK));
    let (lane, stream) = rig.lane(&pool);
    let x = rig.filled(&lane, 64 * BLOCK, 1);
    let (_graph, closed) = rig.capture_in(CaptureMode::Global, &stream, || {
        drop((x, lane));
        pool.close()
    });
    assert_eq!(closed, Ok(()));
    rig.assert_free_again(free_bytes);
}
