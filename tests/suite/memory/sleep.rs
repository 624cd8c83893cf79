//! Pools that give their pages back, and keep their addresses and graphs.

use std::sync::atomic::{AtomicBool, Ordering};

use cupool::{Backing, Checking, Error, Limit, Slab};
use cupool_testkit::out_of_memory;

use crate::ordering::marks::pinned_lane;
use crate::rig::{MIB, Rig};

scenarios!(
    contents_and_graphs_outlast_a_sleep_of_each_kind_of_pool,
    discarded_contents_read_as_zeros,
    an_overrun_from_before_a_sleep_is_reported,
    a_sleep_waits_for_queued_work,
    a_sleeping_pool_refuses_uses_and_takes_drops,
    views_and_growable_buffers_are_mapped_again,
    a_wake_on_a_full_card_loses_nothing,
    two_children_take_turns_on_a_budget_for_one,
    a_child_of_a_fixed_pool_sleeps_alone,
    a_refused_sleep_leaves_the_pool_awake,
    copies_on_another_thread_finish_or_are_refused,
);

const BLOCK: usize = 4 * MIB;

fn contents_and_graphs_outlast_a_sleep_of_each_kind_of_pool<R: Rig>(rig: &R) {
    for kind in ["growing", "fixed", "frozen"] {
        let builder = rig.builder(16 * BLOCK);
        let pool = if kind == "fixed" { builder.fixed() } else { builder }.build().unwrap();
        let (mut lane, stream) = rig.lane(&pool);
        let (host, small) = (pinned_lane(rig, &stream), rig.filled(&lane, 100, 1));
        let (hole, input) = (rig.filled(&lane, BLOCK, 2), rig.filled(&lane, 8 * BLOCK, 3));
        let (graph, mut output) = lane
            .capture(|lane| {
                let mut output = lane.alloc::<u8>(BLOCK)?;
                output.copy_from(&stream, input.slice(..BLOCK)?).map(|()| output)
            })
            .unwrap();
        drop(hole);
        if kind == "frozen" {
            pool.freeze().unwrap();
        }
        let (address, reserved_bytes) = (input.address(&stream), pool.stats().reserved_bytes);
        for _ in 0..2 {
            output.zero(&stream).unwrap();
            let free_bytes = rig.memory().0;
            assert_eq!(pool.sleep(Some(&host)), Ok(reserved_bytes));
            rig.assert_free_again(free_bytes + reserved_bytes);
            assert_eq!(
                (pool.stats().reserved_bytes, pool.stats().sleeping_bytes),
                (0, reserved_bytes)
            );
            assert!(host.stats().requested_bytes < 10 * BLOCK as u64, "free memory is not kept");
            pool.wake().unwrap();
            assert_eq!(
                (pool.stats().reserved_bytes, host.stats().requested_bytes),
                (reserved_bytes, 0)
            );
            graph.launch(&stream).unwrap();
            for (x, value) in [(&small, 1), (&input, 3), (&output, 3)] {
                rig.check(&stream, x.as_view(), value);
            }
        }
        assert_eq!(input.address(&stream), address);
        rig.filled(&lane, BLOCK, 4);
    }
}

fn discarded_contents_read_as_zeros<R: Rig>(rig: &R) {
    for checking in [Checking::Off, Checking::Guards] {
        let pool = rig.builder(4 * BLOCK).checking(checking).build().unwrap();
        let (lane, stream) = rig.lane(&pool);
        let buffers = [77, BLOCK + 1].map(|bytes| rig.filled(&lane, bytes, 1));
        pool.sleep(None).unwrap();
        pool.wake().unwrap();
        buffers.iter().for_each(|x| rig.check(&stream, x.as_view(), 0));
        drop(buffers);
        rig.synchronize(&stream);
        assert_eq!(pool.reclaim(), Ok(()), "the guard zones are as they were");
    }
}

fn an_overrun_from_before_a_sleep_is_reported<R: Rig>(rig: &R) {
    let pool = rig.builder(BLOCK).checking(Checking::Guards).build().unwrap();
    let (lane, stream) = rig.lane(&pool);
    rig.write_raw(&stream, lane.alloc::<u8>(8).unwrap().address_mut(&stream).unwrap(), 9, 1);
    pool.sleep(None).and_then(|_| pool.wake()).unwrap();
    assert!(matches!(pool.reclaim(), Err(Error::Overrun { offset: 8, .. })));
}

fn a_sleep_waits_for_queued_work<R: Rig>(rig: &R) {
    let pool = rig.pool(4 * BLOCK);
    let ((lane, stream), (_lane, side)) = (rig.lane(&pool), rig.lane(&pool));
    let (host, mut x) = (pinned_lane(rig, &stream), rig.filled(&lane, BLOCK, 1));
    let gate = rig.hold(&side);
    rig.write(&side, x.as_view_mut(), 2);
    rig.open_soon(gate);
    pool.sleep(Some(&host)).unwrap();
    pool.wake().unwrap();
    rig.check(&stream, x.as_view(), 2);
}

fn a_sleeping_pool_refuses_uses_and_takes_drops<R: Rig>(rig: &R) {
    let pool = rig.pool(8 * BLOCK);
    let (mut lane, stream) = rig.lane(&pool);
    let (mut x, mut grown) =
        (rig.filled(&lane, BLOCK, 1), lane.alloc_growable::<u8>(1, BLOCK).unwrap());
    let slab = Slab::<u8, _>::new(&lane, 2, 256).unwrap();
    let loan = slab.lend(&mut slab.take_batch(1).unwrap(), &stream).unwrap();
    let (graph, ()) = lane.capture(|_| x.fill(&stream, 2)).unwrap();
    let untracked = lane.alloc::<u8>(8).unwrap();
    pool.sleep(None).unwrap();
    let errors = [
        lane.alloc::<u8>(8).err(),
        lane.try_alloc::<u8>(8).err(),
        pool.lane(&stream).unwrap().alloc::<u8>(8).err(),
        lane.reserve(256).err(),
        untracked.address(&stream).err(),
        x.to_vec(&stream).err(),
        x.zero(&stream).err(),
        grown.grow_to(BLOCK).err(),
        graph.launch(&stream).err(),
        loan.address().err(),
        pool.child("late", 2 * MIB as u64).build().err(),
        pool.sleep(None).err(),
    ];
    assert_eq!(errors, [Some(Error::Asleep); 12]);
    drop((x, grown, graph, loan, slab, untracked));
    assert_eq!((pool.trim_to(0), pool.stats().requested_bytes), (Ok(0), 0));
    pool.wake().unwrap();
    assert_eq!((pool.wake(), pool.is_asleep()), (Ok(()), false));
    let whole = rig.filled(&lane, 8 * BLOCK, 3);
    pool.sleep(None).unwrap();
    drop((whole, lane));
    assert_eq!(pool.close(), Ok(()));
}

fn views_and_growable_buffers_are_mapped_again<R: Rig>(rig: &R) {
    let pool = rig.pool(4 * BLOCK);
    let (lane, stream) = rig.lane(&pool);
    let mut grown = lane.alloc_growable::<u8>(BLOCK, 2 * BLOCK).unwrap();
    let [first, between, last] = [1, 2, 3].map(|value| rig.filled(&lane, BLOCK, value));
    drop((first, last));
    let moves = pool.stats().page_moves;
    let view = rig.filled(&lane, 2 * BLOCK, 4);
    assert!(pool.stats().page_moves > moves);
    grown.fill(&stream, 5).unwrap();
    let free_bytes = rig.memory().0;
    pool.sleep(Some(&pinned_lane(rig, &stream))).unwrap();
    rig.assert_free_again(free_bytes + 4 * BLOCK as u64);
    pool.wake().unwrap();
    for (x, value) in [(between.as_view(), 2), (view.as_view(), 4), (grown.as_view(), 5)] {
        rig.check(&stream, x, value);
    }
}

fn a_wake_on_a_full_card_loses_nothing<R: Rig>(rig: &R) {
    const LARGE: usize = 256 * MIB;
    let pool = rig.builder(LARGE).fixed().build().unwrap();
    let (lane, stream) = rig.lane(&pool);
    let x = rig.filled(&lane, BLOCK, 1);
    pool.sleep(Some(&pinned_lane(rig, &stream))).unwrap();
    let rival = rig.builder(rig.memory().0 as usize - LARGE / 2).fixed().build().unwrap();
    let free_bytes = rig.memory().0;
    for _ in 0..2 {
        assert_eq!(out_of_memory(pool.wake()).limit, Limit::Device);
        assert_eq!((x.address(&stream), pool.stats().reserved_bytes), (Err(Error::Asleep), 0));
        rig.assert_free_again(free_bytes);
    }
    drop(rival);
    pool.wake().unwrap();
    rig.check(&stream, x.as_view(), 1);
}

fn two_children_take_turns_on_a_budget_for_one<R: Rig>(rig: &R) {
    let (parent, stream) = (rig.pool(3 * BLOCK), rig.stream());
    let host = pinned_lane(rig, &stream);
    let models = [1, 2].map(|value| {
        let pool = parent.child("model", 2 * BLOCK as u64).fixed().build().unwrap();
        let weights = rig.filled(&pool.lane(&stream).unwrap(), 2 * BLOCK, value);
        pool.sleep(Some(&host)).unwrap();
        (pool, weights, value)
    });
    assert_eq!(parent.stats().child_bytes, 0);
    for turn in 0..4 {
        let ((pool, weights, value), other) = (&models[turn % 2], &models[1 - turn % 2].0);
        pool.wake().unwrap();
        assert_eq!(out_of_memory(other.wake()).limit, Limit::Budget);
        rig.check(&stream, weights.as_view(), *value);
        let total = parent.total_stats().unwrap();
        assert_eq!([total.reserved_bytes, total.sleeping_bytes], [2 * BLOCK as u64; 2]);
        pool.sleep(Some(&host)).unwrap();
    }
    drop(models);
    rig.filled(&parent.lane(&stream).unwrap(), 3 * BLOCK, 3);
}

fn a_child_of_a_fixed_pool_sleeps_alone<R: Rig>(rig: &R) {
    let parent = rig.builder(6 * BLOCK).page_size(BLOCK as u64).fixed().build().unwrap();
    let (lane, stream) = rig.lane(&parent);
    let sibling = parent.child("sibling", BLOCK as u64 / 2).build().unwrap();
    let before = rig.filled(&sibling.lane(&stream).unwrap(), BLOCK / 2, 1);
    let child = parent.child("child", 3 * BLOCK as u64).build().unwrap();
    let (x, after) =
        (rig.filled(&child.lane(&stream).unwrap(), 3 * BLOCK, 2), rig.filled(&lane, 2 * BLOCK, 3));
    assert_eq!(child.sleep(None), Ok(2 * BLOCK as u64), "it shares a page at each end");
    assert_eq!(parent.total_stats().unwrap().reserved_bytes, 4 * BLOCK as u64);
    child.wake().unwrap();
    for (x, value) in [(&before, 1), (&x, 0), (&after, 3)] {
        rig.check(&stream, x.as_view(), value);
    }
    assert_eq!(parent.sleep(Some(&pinned_lane(rig, &stream))), Ok(2 * BLOCK as u64));
    rig.check(&stream, x.as_view(), 0);
    child.sleep(None).unwrap();
    drop((x, child));
    parent.wake().unwrap();
    rig.check(&stream, after.as_view(), 3);
    drop((before, sibling, after));
    rig.filled(&lane, 6 * BLOCK, 4);
}

fn a_refused_sleep_leaves_the_pool_awake<R: Rig>(rig: &R) {
    let pool = rig.pool(32 * BLOCK);
    let (lane, stream) = rig.lane(&pool);
    let x = rig.filled(&lane, 20 * BLOCK, 1);
    assert_eq!(
        out_of_memory(pool.sleep(Some(&pinned_lane(rig, &stream)))).requested_bytes,
        x.bytes()
    );
    assert!(
        pool.sleep(Some(&rig.lane(&rig.pool(BLOCK)).0)).unwrap_err().to_string().contains("pinned")
    );
    rig.check(&stream, x.as_view(), 1);
    let plain = rig.builder(BLOCK).backing(Backing::Plain).build().unwrap();
    assert!(plain.sleep(None).unwrap_err().to_string().contains("`Backing::Virtual`"));
    rig.filled(&rig.lane(&plain).0, BLOCK, 2);
}

fn copies_on_another_thread_finish_or_are_refused<R: Rig>(rig: &R) {
    let pool = rig.pool(4 * BLOCK);
    let (lane, stream) = rig.lane(&pool);
    let (host, mut x, is_over) =
        (pinned_lane(rig, &stream), rig.filled(&lane, 4096, 0), AtomicBool::new(false));
    std::thread::scope(|scope| {
        scope.spawn(|| {
            let mut last = 0_u8;
            // Relaxed, here and below: the flag publishes nothing.
            while !is_over.load(Ordering::Relaxed) {
                let step = x.to_vec(&stream).and_then(|found| {
                    assert_eq!(found, [last; 4096], "a write was lost");
                    x.fill(&stream, last.wrapping_add(1)).map(|()| last = last.wrapping_add(1))
                });
                assert!(matches!(step, Ok(()) | Err(Error::Asleep)), "{step:?}");
            }
        });
        let rounds = (0..50).try_for_each(|_| {
            std::thread::yield_now();
            pool.sleep(Some(&host)).and_then(|_| pool.wake())
        });
        is_over.store(true, Ordering::Relaxed);
        rounds.unwrap();
    });
}
