//! Memory that passes between the pools of a family, with kernels that check it.

use cupool::{Backing, Limit, Pool};
use cupool_testkit::out_of_memory;

use crate::rig::{MIB, Rig};

scenarios!(
    free_memory_follows_the_load_and_floors_hold,
    memory_that_passes_under_queued_work_is_behind_that_work,
    memory_passes_between_cousins,
    threads_take_memory_from_one_another_and_keep_their_floors,
    a_sleeping_childs_memory_serves_its_sibling,
    a_child_of_a_fixed_pool_remaps_scattered_pages_as_the_last_resort,
    a_parent_gives_its_free_pages_to_a_child_that_finds_the_card_full,
);

const BLOCK: usize = 32 * MIB;

/// A growing parent and then a fixed one, of so many blocks.
fn parents<R: Rig>(rig: &R, blocks: usize) -> impl Iterator<Item = Pool<R::Driver>> {
    let builders = [rig.builder(blocks * BLOCK), rig.builder(blocks * BLOCK).fixed()];
    builders.into_iter().map(|builder| builder.build().unwrap())
}

fn child<D: cupool::Driver>(parent: &Pool<D>, floor_blocks: usize) -> Pool<D> {
    let builder = parent.child("child", parent.stats().budget_bytes);
    builder.floor((floor_blocks * BLOCK) as u64).build().unwrap()
}

fn free_memory_follows_the_load_and_floors_hold<R: Rig>(rig: &R) {
    for parent in parents(rig, 6) {
        let lanes = [1, 1].map(|floor| rig.lane(&child(&parent, floor)).0);
        let weights = [0, 1].map(|side| rig.filled(&lanes[side], BLOCK / 2, 10 + side as u8));
        for turn in 0..4 {
            let (busy, other) = (&lanes[turn % 2], &lanes[1 - turn % 2]);
            let load = rig.filled(busy, 4 * BLOCK, turn as u8);
            assert_eq!(out_of_memory(other.alloc::<u8>(BLOCK + 4 * MIB)).limit, Limit::Family);
            let within_floor = rig.filled(other, BLOCK / 2, 20);
            rig.check(busy.stream(), load.as_view(), turn as u8);
            rig.check(other.stream(), within_floor.as_view(), 20);
            lanes.iter().for_each(|lane| rig.synchronize(lane.stream()));
        }
        for side in [0, 1] {
            rig.check(lanes[side].stream(), weights[side].as_view(), 10 + side as u8);
        }
    }
}

fn memory_that_passes_under_queued_work_is_behind_that_work<R: Rig>(rig: &R) {
    for parent in parents(rig, 2) {
        let ((giver, a), (taker, b)) = (rig.lane(&child(&parent, 0)), rig.lane(&child(&parent, 0)));
        let old = rig.filled(&giver, 2 * BLOCK, 1);
        let (address, gate) = (old.address(&a).unwrap(), rig.hold(&a));
        rig.check(&a, old.as_view(), 1);
        drop(old);
        let mut new = taker.alloc_ready::<u8>(2 * BLOCK).unwrap();
        assert_eq!(new.address(&b), Ok(address));
        rig.write(&b, new.as_view_mut(), 2);
        rig.open(gate);
        rig.check(&b, new.as_view(), 2);
        rig.finish(&b);
    }
}

fn memory_passes_between_cousins<R: Rig>(rig: &R) {
    for root in parents(rig, 3) {
        let lanes = [0, 0].map(|floor| rig.lane(&child(&child(&root, floor), floor)).0);
        for turn in 0..4 {
            let lane = &lanes[turn % 2];
            let load = rig.filled(lane, 3 * BLOCK, turn as u8);
            rig.check(lane.stream(), load.as_view(), turn as u8);
        }
        lanes.iter().for_each(|lane| rig.finish(lane.stream()));
    }
}

/// Nothing here waits for a stream, so most of the memory passes with kernels queued on it.
fn threads_take_memory_from_one_another_and_keep_their_floors<R: Rig>(rig: &R) {
    for parent in parents(rig, 8) {
        let lanes = [1; 4].map(|floor| rig.lane(&child(&parent, floor)));
        let work = |seed: u8| {
            let (lane, stream) = &lanes[usize::from(seed)];
            let (mut random, mut borrowed) = (fastrand::Rng::with_seed(seed.into()), 0);
            for round in 0..if R::SIMULATED { 30 } else { 3000 } {
                let (value, bytes) = (seed * 64 + (round % 64) as u8, random.usize(1..4 * BLOCK));
                match lane.alloc::<u8>(bytes) {
                    Ok(mut load) => {
                        rig.write(stream, load.as_view_mut(), value);
                        rig.check(stream, load.as_view(), value);
                        borrowed += usize::from(bytes > BLOCK);
                    }
                    refused => {
                        let limit = out_of_memory(refused).limit;
                        assert!(bytes > BLOCK, "{bytes} bytes within the floor met {limit:?}");
                    }
                }
            }
            rig.synchronize(stream);
            borrowed
        };
        let results = std::thread::scope(|scope| {
            [0, 1, 2, 3].map(|seed| scope.spawn(move || work(seed))).map(|it| it.join().unwrap())
        });
        assert!(results.iter().any(|&borrowed| borrowed > 0));
        assert!(parent.total_stats().unwrap().reserved_bytes <= 8 * BLOCK as u64);
    }
}

fn a_sleeping_childs_memory_serves_its_sibling<R: Rig>(rig: &R) {
    for parent in parents(rig, 4) {
        let (sleeper, sibling) = (child(&parent, 3), child(&parent, 0));
        let ((lane, stream), (other, side)) = (rig.lane(&sleeper), rig.lane(&sibling));
        let host = parent.companion(Backing::Pinned).build().unwrap().lane(&stream).unwrap();
        let weights = rig.filled(&lane, BLOCK, 1);
        let cache = rig.filled(&lane, 2 * BLOCK, 2);
        for _ in 0..2 {
            sleeper.sleep(Some(&host)).unwrap();
            let load = rig.filled(&other, 4 * BLOCK, 3);
            assert_eq!(out_of_memory(sleeper.wake()).limit, Limit::Budget);
            rig.check(&side, load.as_view(), 3);
            drop(load);
            sleeper.wake().unwrap();
            rig.check(&stream, weights.as_view(), 1);
            rig.check(&stream, cache.as_view(), 2);
            assert!(parent.total_stats().unwrap().reserved_bytes <= 4 * BLOCK as u64);
        }
    }
}

fn a_child_of_a_fixed_pool_remaps_scattered_pages_as_the_last_resort<R: Rig>(rig: &R) {
    let parent = rig.builder(3 * BLOCK).fixed().build().unwrap();
    let ((own, a), (lane, b)) = (rig.lane(&parent), rig.lane(&child(&parent, 0)));
    let [first, between, last] = [1, 2, 3].map(|value| rig.filled(&own, BLOCK, value));
    drop((first, last));
    rig.synchronize(&a);
    assert_eq!(out_of_memory(lane.alloc_ready::<u8>(2 * BLOCK)).limit, Limit::Family);
    let joined = rig.filled(&lane, 2 * BLOCK, 4);
    rig.check(&b, joined.as_view(), 4);
    rig.check(&a, between.as_view(), 2);
    drop((joined, between));
    [&a, &b].into_iter().for_each(|stream| rig.synchronize(stream));
    rig.check(&a, rig.filled(&own, 3 * BLOCK, 5).as_view(), 5);
}

fn a_parent_gives_its_free_pages_to_a_child_that_finds_the_card_full<R: Rig>(rig: &R) {
    const LARGE: usize = 8 * BLOCK;
    let parent = rig.pool(4 * LARGE);
    let model = parent.child("model", LARGE as u64).build().unwrap();
    let ((own, a), (lane, b)) = (rig.lane(&parent), rig.lane(&model));
    let use_parent = || {
        drop(rig.filled(&own, LARGE, 1));
        rig.synchronize(&a);
    };
    use_parent();
    let _rival = rig.builder(rig.memory().0 as usize - LARGE / 2).fixed().build().unwrap();
    let weights = rig.filled(&lane, LARGE, 2);
    model.sleep(None).unwrap();
    use_parent();
    model.wake().unwrap();
    rig.check(&b, weights.as_view(), 0);
}
