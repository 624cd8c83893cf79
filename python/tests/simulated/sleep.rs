//! Sleeping, waking and switching.

use std::sync::Arc;

use cupool::Backing;
use cupool::sim::{CaptureMode, Sim};
use cupool_capi::ffi::{CUPOOL_CANNOT_GROW, Config};
use cupool_capi::{Error, Keep, Result};
use cupool_python::PrivateId;
use cupool_testkit::frameworks::rig::{
    BUDGET, LARGE, MIB, Outside, Rig, is_asleep, open, open_for_pytorch, recorded, source, tight,
};
use cupool_testkit::frameworks::witness::Witness;

const POOL: PrivateId = PrivateId(0, 1);

fn discard(rig: &Rig) -> Result<u64> {
    // SAFETY: no memory is lent.
    unsafe { rig.pool.sleep(None) }
}

fn back_up(rig: &Rig) {
    // SAFETY: the tests use no sleeping memory, and the judge checks that.
    unsafe { rig.pool.sleep(Keep::Backup) }.unwrap();
}

fn begin_switch(from: &Rig, to: &Rig) -> Result {
    // SAFETY: as in `back_up`.
    unsafe { from.pool.begin_switch(&to.pool, true) }
}

#[test]
fn a_graph_in_a_private_pool_replays_after_a_sleep() {
    // A fixed pool supplies the graph's segments, and they sleep. Those from `cudaMalloc` do not.
    replay_after_sleeps(Config { flags: CUPOOL_CANNOT_GROW, ..tight() }, 0);
    replay_after_sleeps(tight(), 20 * MIB);
}

fn replay_after_sleeps(config: Config, awake_bytes: u64) {
    Rig::run(config, |rig| {
        let input = rig.filled(&rig.main, 3 * MIB, 7);
        let (graph, output) = rig.capture(POOL, |stream| {
            let [scratch, output] = [(); 2].map(|()| rig.alloc(stream, 3 * MIB).unwrap());
            stream.copy(scratch, input, 3 * MIB);
            stream.copy(output, scratch, 3 * MIB);
            rig.free(scratch);
            output
        });
        let pinned = Outside::new(&rig.sim, Backing::Pinned, BUDGET);
        for (keep, value) in [(Some(pinned.2.clone()), 7), (None, 0)] {
            // SAFETY: the pinned memory outlives the sleep.
            unsafe { rig.pool.sleep(keep) }.unwrap();
            assert_eq!(rig.sim.used_bytes() / MIB * MIB, awake_bytes);
            rig.pool.wake().unwrap();
            graph.launch(&rig.side);
            rig.side.check(output, 3 * MIB, value);
        }
        rig.release(POOL, graph);
    });
}

#[test]
fn no_cache_hands_out_a_sleeping_block() {
    Rig::run(tight(), |rig| {
        rig.pool.retain_private(POOL, None).unwrap();
        rig.pool.set_last_resort(POOL, true).unwrap();
        let block = rig.filled(&rig.main, MIB, 1);
        rig.free(rig.filled(&rig.main, MIB, 1));
        rig.routed(POOL, || rig.free(rig.filled(&rig.main, MIB, 1)));
        discard(rig).unwrap();

        assert!(is_asleep(rig.alloc(&rig.main, MIB)) && is_asleep(discard(rig)));
        assert!(is_asleep(rig.routed(POOL, || rig.alloc(&rig.main, MIB))));
        // SAFETY: the default stream is always alive.
        unsafe {
            assert_eq!(rig.pool.try_alloc(MIB as usize, 0), None);
            assert!(is_asleep(rig.pool.record_stream(block, recorded(0, true))));
        }
        rig.free(block);
        rig.pool.release_private(POOL).unwrap();
        rig.pool.empty_cache(PrivateId::NONE).unwrap();
        assert_eq!(rig.sim.used_bytes(), 0);
    });
}

#[test]
fn only_lenders_segments_count_as_reserved_during_a_sleep() {
    Rig::run(tight(), |rig| {
        let borrowing = PrivateId(0, 2);
        rig.pool.retain_private(borrowing, source(&rig.sim)).unwrap();
        let borrowed = rig.routed(borrowing, || rig.filled(&rig.main, LARGE, 5));
        rig.routed(POOL, || rig.filled(&rig.main, 1000, 1));
        rig.filled(&rig.main, 4 * MIB, 1);
        let (before, stats) = (rig.pool.usage().unwrap(), rig.pool.stats().unwrap());
        assert_eq!(discard(rig), Ok(4 * MIB));

        let now = rig.pool.usage().unwrap();
        assert_eq!(now.reserved_bytes.all.current, (LARGE + 2 * MIB) as i64);
        assert_eq!(now.allocated_bytes, before.allocated_bytes);
        let private = rig.pool.private_usage().unwrap();
        assert_eq!(
            private.iter().map(|(_, it)| it.all.current).sum::<i64>(),
            (LARGE + 2 * MIB) as i64
        );
        assert_eq!(rig.pool.sleeping_bytes(), 4 * MIB);
        assert_eq!(rig.pool.available_bytes(), Ok(0));
        rig.main.check(borrowed, LARGE, 5);

        rig.pool.wake().unwrap();
        assert_eq!(rig.pool.stats(), Ok(stats));
        let reserved = rig.pool.usage().unwrap().reserved_bytes.all;
        assert_eq!(reserved.peak, before.reserved_bytes.all.peak);
    });
}

#[test]
fn a_streams_free_memory_still_needs_a_wait_to_leave_it_after_a_sleep() {
    Rig::run(tight(), |rig| {
        let freed = rig.filled(&rig.main, LARGE, 1);
        rig.free(freed);
        discard(rig).and(rig.pool.wake()).unwrap();
        // A graph may still read it, as it may under the frameworks' own allocators.
        rig.main.read(freed, LARGE);
        assert!(!rig.is_full(&rig.side));
    });
}

#[test]
fn a_sleep_waits_for_a_peer_that_nobody_recorded() {
    for seed in 0..8 {
        let sim = Sim::new(1 << 30).with_seed(seed);
        let peer = sim.new_device(1 << 30).stream();
        let rig = Rig::new(&sim, tight());
        rig.pool.open_to(1 << 1).unwrap();
        let block = rig.filled(&rig.main, MIB, 1);
        peer.wait_for(&rig.main);
        peer.check(block, MIB, 1);
        discard(&rig).unwrap();
        sim.synchronize();
        sim.assert_clean();
    }
}

#[test]
fn a_fraction_that_is_set_during_a_sleep_holds_after_it() {
    Rig::run(tight(), |rig| {
        assert!(!rig.is_full(&rig.main));
        discard(rig).and(rig.pool.set_fraction(0.0)).and(rig.pool.wake()).unwrap();
        assert!(rig.alloc(&rig.main, LARGE + 2 * MIB).is_err());
        assert_eq!(rig.pool.stats().unwrap().reserved_bytes, 0);
    });
    Rig::run(Config { flags: CUPOOL_CANNOT_GROW, ..tight() }, |rig| {
        assert_eq!(discard(rig), Ok(BUDGET));
        assert!(rig.pool.set_fraction(0.0).is_err());
    });
}

#[test]
fn a_backup_is_not_among_the_figures_and_gets_only_what_has_changed() {
    Rig::run(tight(), |rig| {
        let block = rig.filled(&rig.main, LARGE, 1);
        let (usage, live) = (rig.pool.usage().unwrap().reserved_bytes.all, rig.sim.live());
        rig.pool.keep_backup().unwrap();
        assert!(rig.sim.live().bytes >= live.bytes + LARGE);
        let copies_out = || {
            let before = rig.sim.calls("copy");
            back_up(rig);
            let copies = rig.sim.calls("copy") - before;
            assert!(is_asleep(rig.pool.drop_backup()));
            rig.pool.wake().map(|()| copies).unwrap()
        };
        assert!(copies_out() > 0);
        assert_eq!(copies_out(), 0);
        rig.main.write(block, 1, 2);
        assert_eq!(copies_out(), 1);
        rig.main.check(block, 1, 2);
        rig.main.check(block + 1, LARGE - 1, 1);
        let now = rig.pool.usage().unwrap().reserved_bytes.all;
        assert_eq!((now.current, now.peak), (usage.current, usage.peak));
        rig.pool.drop_backup().unwrap();
        assert_eq!(rig.sim.live().bytes, live.bytes);
    });
}

#[test]
fn pytorch_and_cupy_take_turns_on_a_card_that_holds_one_of_them() {
    const BYTES: u64 = 512 * MIB;
    for seed in 0..4 {
        let sim = Sim::new(BYTES + 128 * MIB).with_seed(seed);
        let rigs = [Rig::new(&sim, Config::default()), Rig::for_cupy(&sim, Config::default())];
        let mut turns = [(&rigs[0], 10), (&rigs[1], 20)].map(|(rig, value)| {
            let block = rig.filled(&rig.main, BYTES, value);
            back_up(rig);
            (rig, block, value)
        });
        for _ in 0..4 {
            let [(from, ..), (to, block, value)] = &mut turns;
            begin_switch(from, to).unwrap();
            assert!(from.pool.is_asleep() && to.pool.is_waking());
            // SAFETY: the rig keeps the stream.
            unsafe { to.pool.wait_for_contents(*block, to.side.raw().0) }.unwrap();
            to.side.check(*block, BYTES, *value);
            *value += 1;
            to.side.write(*block, BYTES, *value);
            let reserved = |rig: &Rig| rig.pool.usage().unwrap().reserved_bytes.all.current;
            assert_eq!((reserved(from), reserved(to)), (0, BYTES as i64));
            turns.reverse();
        }
        drop(rigs);
        sim.assert_clean();
    }
}

#[test]
fn two_threads_can_switch_in_opposite_directions() {
    Rig::run(tight(), |a| {
        let b = &Rig::for_cupy(&a.sim, tight());
        assert_eq!(begin_switch(a, a), Err(Error::Invalid("a pool cannot switch to itself")));
        let blocks =
            [(a, 1), (b, 2)].map(|(rig, value)| (rig, rig.filled(&rig.main, MIB, value), value));
        std::thread::scope(|scope| {
            for (from, to) in [(a, b), (b, a)] {
                scope.spawn(move || (0..20).for_each(|_| begin_switch(from, to).unwrap()));
            }
        });
        for (rig, block, value) in blocks {
            rig.pool.wake().unwrap();
            rig.main.check(block, MIB, value);
        }
    });
}

#[test]
fn no_late_copy_lands_on_new_memory() {
    // The last request fits no hole, so it gets a second mapping of the holes' pages.
    for (bytes, is_captured) in [(MIB, false), (MIB, true), (BUDGET / 2, false)] {
        Rig::run_as_cupy(tight(), |rig| {
            let (stream, quarter) = (&rig.capturing, BUDGET / 4);
            let blocks = [(); 4].map(|()| rig.filled(stream, quarter, 1));
            back_up(rig);
            [blocks[1], blocks[3]].into_iter().for_each(|block| rig.free(block));
            rig.pool.begin_wake().unwrap();
            let waits = rig.waits();
            if is_captured {
                stream.begin_capture(CaptureMode::Global);
            }
            let block = rig.filled(stream, bytes, 2);
            if is_captured {
                stream.end_capture().unwrap().launch(stream);
            } else if bytes == MIB {
                assert!(rig.pool.is_waking() && rig.waits() == waits, "only the stream waits");
            }
            rig.pool.wake().unwrap();
            stream.check(block, bytes, 2);
            rig.sim.synchronize();
        });
    }
}

#[test]
fn the_observer_follows_a_wake_that_enlarges_pages_which_pytorchs_pool_never_does() {
    for (open, is_enlarged) in [(open as fn(&_, _, _) -> _, true), (open_for_pytorch, false)] {
        let (sim, witness) = (Sim::new(1 << 30), Arc::new(Witness::default()));
        let pool = open(&sim, Config::default(), Some(witness.clone() as _));
        // SAFETY: the default stream is always alive, and nothing uses the memory until the wake.
        let (block, before) = unsafe {
            let block = pool.alloc(LARGE as usize, 0).unwrap();
            let pages = pool.pages(block).unwrap();
            pool.sleep(Keep::Backup).and(pool.wake()).map(|()| (block, pages)).unwrap()
        };
        let after = pool.pages(block).unwrap();
        assert_eq!(after.len(), sim.physical(block, LARGE).len());
        assert_eq!(after.len() < before.len(), is_enlarged);
        witness.check(&pool, false);
        pool.free(block).and(pool.trim(0)).unwrap();
        witness.check(&pool, false);
        assert_eq!(pool.usage().unwrap().reserved_bytes.all.current, 0);
    }
}

#[test]
fn a_second_sleep_gives_up_what_a_failed_switch_has_left() {
    let sim = Sim::new(512 * MIB);
    let [large, small] = [(); 2].map(|()| Rig::new(&sim, Config::default()));
    large.filled(&large.main, 448 * MIB, 1);
    back_up(&large);
    let block = small.filled(&small.main, 64 * MIB, 2);
    let rival = cupool::Pool::builder(sim.clone()).budget(384 * MIB).fixed().build().unwrap();
    assert!(begin_switch(&small, &large).is_err());
    assert_eq!(discard(&small), Ok(64 * MIB));
    assert!(is_asleep(discard(&small)));
    small.pool.wake().unwrap();
    small.main.check(block, 64 * MIB, 2);
    drop((rival, large, small));
    sim.assert_clean();
}
