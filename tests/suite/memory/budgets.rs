//! Budgets, running out of holes, and giving memory back.

use cupool::{Backing, Lane, Limit, Pool};
use cupool_testkit::out_of_memory;

use crate::rig::{Bytes, MIB, Rig};

scenarios!(
    cached_block_in_the_way,
    pool_too_small,
    empty_buffer,
    stall_after_a_sync,
    memory_never_returns,
    trim_leaves_memory_with_queued_work,
    pages_move_under_their_own_streams_queued_work,
    pages_move_under_another_streams_queued_work,
    a_dropped_growable_buffers_pages_serve_behind_its_work,
    sixty_four_pools_stay_independent,
);

const DEVICE_BACKINGS: [Backing; 3] = [Backing::Virtual, Backing::Plain, Backing::DriverPool];

fn cached_block_in_the_way<R: Rig>(rig: &R) {
    for backing in DEVICE_BACKINGS {
        let pool = rig.builder(1024 * MIB).backing(backing).build().unwrap();
        let (lane, stream) = rig.lane(&pool);
        drop(rig.filled(&lane, 512 * MIB, 1));
        if backing != Backing::Virtual {
            // A segment goes back to the driver only when its work is over.
            rig.finish(&stream);
        }
        rig.check(&stream, rig.filled(&lane, 768 * MIB, 2).as_view(), 2);
    }
}

fn pool_too_small<R: Rig>(rig: &R) {
    let pool = rig.pool(16 * MIB);
    let ((lane, a), (_side, b)) = (rig.lane(&pool), rig.lane(&pool));
    let [live, pending, free] = [8, 2, 6].map(|size| rig.filled(&lane, size * MIB, 1));
    let gate = rig.hold(&b);
    rig.check(&b, pending.as_view(), 1);
    drop((pending, free));
    let error = out_of_memory(lane.alloc::<u8>(17 * MIB));
    let figures = [
        error.requested_bytes,
        error.budget_bytes,
        error.live_bytes,
        error.pending_bytes,
        error.largest_free_bytes,
    ];
    assert_eq!(figures, [17, 16, 8, 2, 6].map(|size| size * MIB as u64));
    assert_eq!((error.limit, pool.stats().reserved_bytes), (Limit::Budget, 16 * MIB as u64));
    rig.filled(&lane, 8 * MIB, 2);
    rig.open(gate);
    rig.check(&a, live.as_view(), 1);
}

fn empty_buffer<R: Rig>(rig: &R) {
    let pool = rig.pool(2 * MIB);
    let ((lane, a), (_side, b)) = (rig.lane(&pool), rig.lane(&pool));
    let full = rig.filled(&lane, 2 * MIB, 1);
    let (mut x, y) = (rig.filled(&lane, 0, 2), lane.alloc_zeros::<u8>(0).unwrap());
    x.upload(&a, &[]).unwrap();
    x.copy_from(&b, &y).unwrap();
    assert_eq!(x.to_vec(&b).unwrap(), []);
    drop((x, y));
    rig.check(&a, full.as_view(), 1);
}

fn stall_after_a_sync<R: Rig>(rig: &R) {
    let pool = Pool::builder(rig.driver()).build().unwrap();
    let (lane, stream) = rig.lane(&pool);
    let figures_after = |rounds: u32| {
        for _ in 0..rounds {
            drop(rig.filled(&lane, MIB, 1));
            rig.finish(&stream);
        }
        let stats = pool.stats();
        (stats.reserved_bytes, stats.growths, stats.misses)
    };
    assert_eq!(figures_after(1), figures_after(if R::SIMULATED { 2_000 } else { 100_000 }));
}

fn memory_never_returns<R: Rig>(rig: &R) {
    for backing in [Backing::Virtual, Backing::Plain] {
        let pool = Pool::builder(rig.driver()).backing(backing).build().unwrap();
        let (lane, stream) = rig.lane(&pool);
        let (free_bytes, huge) = (rig.memory().0, 4096 * MIB);
        drop(rig.filled(&lane, huge, 1));
        assert!(rig.memory().0 <= free_bytes - huge as u64);
        let small: Vec<_> = (0..16).map(|_| rig.filled(&lane, 4096, 2)).collect();
        rig.finish(&stream);
        if backing == Backing::Virtual {
            pool.trim().unwrap();
            rig.assert_free_again(free_bytes - 64 * MIB as u64);
        }
        small.into_iter().for_each(|buffer| rig.check(&stream, buffer.as_view(), 2));
        rig.finish(&stream);
        pool.trim().unwrap();
        rig.assert_free_again(free_bytes);
    }
}

fn trim_leaves_memory_with_queued_work<R: Rig>(rig: &R) {
    let pool = rig.pool(8 * MIB);
    let ((lane, a), (_side, b)) = (rig.lane(&pool), rig.lane(&pool));
    for reader in [&a, &b] {
        let x = rig.filled(&lane, 8 * MIB, 1);
        let gate = rig.hold(reader);
        rig.check(reader, x.as_view(), 1);
        drop(x);
        assert_eq!(pool.trim(), Ok(0));
        rig.open(gate);
        rig.finish(reader);
        assert_eq!(pool.trim(), Ok(8 * MIB as u64));
    }
}

const PIECE: usize = 4 * MIB;

/// Fills a pool of eight pieces and frees every other one, each with a write and a read queued
/// behind the gate. Only a view of their pages can then make room for four pieces in a row.
fn leave_holes<R: Rig>(rig: &R, lane: &Lane<R::Driver>) -> (Vec<Bytes<R>>, R::Gate) {
    let mut pieces: Vec<_> = (0..8).map(|_| rig.filled(lane, PIECE, 1)).collect();
    let (gate, mut is_kept) = (rig.hold(lane.stream()), false);
    pieces.retain_mut(|piece| {
        is_kept = !is_kept;
        if !is_kept {
            rig.write(lane.stream(), piece.as_view_mut(), 2);
            rig.check(lane.stream(), piece.as_view(), 2);
        }
        is_kept
    });
    (pieces, gate)
}

fn move_pages_under_queued_work<R: Rig>(rig: &R, taker: usize) {
    let pool = rig.pool(8 * PIECE);
    let lanes = [(); 2].map(|()| rig.lane(&pool).0);
    let (kept, gate) = leave_holes(rig, &lanes[0]);
    let joined = rig.filled(&lanes[taker], 4 * PIECE, 3);
    assert!(pool.stats().page_moves > 0);
    pool.trim().unwrap();
    rig.open(gate);
    rig.finish(lanes[0].stream());
    let stream = lanes[taker].stream().clone();
    rig.check(&stream, joined.as_view(), 3);
    kept.into_iter().for_each(|piece| rig.check(&stream, piece.as_view(), 1));
    drop(joined);
    rig.check(&stream, rig.filled(&lanes[taker], 8 * PIECE, 4).as_view(), 4);
}

fn pages_move_under_their_own_streams_queued_work<R: Rig>(rig: &R) {
    move_pages_under_queued_work(rig, 0);
}

pub fn pages_move_under_another_streams_queued_work<R: Rig>(rig: &R) {
    move_pages_under_queued_work(rig, 1);
}

fn sixty_four_pools_stay_independent<R: Rig>(rig: &R) {
    let stream = rig.stream();
    let open = |value| {
        let lane = rig.pool(8 * MIB).lane(&stream).unwrap();
        (rig.filled(&lane, 4 * MIB, value), lane, value)
    };
    let mut pools: Vec<_> = (0..64).map(open).collect();
    let _exhausting = rig.filled(&pools[0].1, 4 * MIB, 100);
    out_of_memory(pools[0].1.alloc::<u8>(1));
    pools.retain(|(.., value)| value % 2 == 1);
    for (buffer, lane, value) in &mut pools {
        rig.filled(lane, 4 * MIB, 200);
        rig.check(&stream, buffer.as_view(), *value);
        let stats = lane.pool().stats();
        assert_eq!((stats.allocations, stats.failures), (2, 0));
    }
}

fn a_dropped_growable_buffers_pages_serve_behind_its_work<R: Rig>(rig: &R) {
    for (is_same_stream, grows) in [(true, false), (true, true), (false, false)] {
        let pool = rig.pool(64 * MIB);
        let ((lane, a), (side, _)) = (rig.lane(&pool), rig.lane(&pool));
        let mut cache = lane.alloc_growable::<u8>(48 * MIB, 64 * MIB).unwrap();
        let gate = rig.hold(&a);
        rig.write(&a, cache.as_view_mut(), 1);
        rig.check(&a, cache.as_view(), 1);
        drop(cache);
        let taker = if is_same_stream { &lane } else { &side };
        let mut x = match grows {
            true => taker.alloc_growable(48 * MIB, 64 * MIB).unwrap().into_buffer(),
            false => taker.alloc(48 * MIB).unwrap(),
        };
        rig.write(taker.stream(), x.as_view_mut(), 2);
        rig.open(gate);
        rig.check(taker.stream(), x.as_view(), 2);
    }
}
