//! `MemPool`, checkpoints and the memory fraction.

use cupool::sim::{CaptureMode, Sim, SimStream};
use cupool_capi::ffi::{CUPOOL_CANNOT_GROW, Config, Status};
use cupool_python::PrivateId;
use cupool_testkit::frameworks::rig::{BUDGET, LARGE, MIB, PLAIN, Rig, source, tight};

const POOL: PrivateId = PrivateId(0, 1);

fn fraction_of(bytes: u64) -> f64 {
    bytes as f64 / (16u64 << 30) as f64
}

#[test]
fn a_private_pool_reuses_a_block_only_on_its_stream_and_keeps_it_while_in_use() {
    Rig::run(tight(), |rig| {
        rig.pool.retain_private(POOL, None).unwrap();
        rig.routed(POOL, || assert!(!rig.is_full(&rig.main) && !rig.is_full(&rig.main)));
        assert!(rig.routed(POOL, || rig.is_full(&rig.side)) && rig.is_full(&rig.main));
        assert_eq!(rig.pool.private_uses(POOL), Ok(1));
        rig.pool.release_private(POOL).unwrap();
        assert!(!rig.is_full(&rig.side));
    });
}

#[test]
fn a_private_pool_keeps_the_free_segments_that_its_graph_uses() {
    Rig::run(tight(), |rig| {
        let (graph, ()) = rig.capture(POOL, |stream| rig.free(rig.filled(stream, LARGE, 1)));
        assert!(rig.routed(POOL, || rig.alloc(&rig.main, LARGE + 2 * MIB)).is_err());
        graph.launch(&rig.main);
    });
}

/// Another library's capture need never call the pool, so the pool cannot know which blocks a graph uses.
#[test]
fn a_private_pool_keeps_a_freed_block_that_any_graph_uses() {
    for is_pytorchs in [true, false] {
        Rig::run(tight(), |rig| {
            rig.pool.retain_private(POOL, None).unwrap();
            let block = rig.routed(POOL, || rig.filled(&rig.side, LARGE, 1));
            rig.sim.synchronize();
            let graph = if is_pytorchs {
                rig.capture(PrivateId(0, 2), |stream| stream.write(block, LARGE, 2)).0
            } else {
                rig.capturing.begin_capture(CaptureMode::Global);
                rig.capturing.write(block, LARGE, 2);
                rig.capturing.end_capture().unwrap()
            };
            rig.free(block);
            assert!(rig.routed(POOL, || rig.is_full(&rig.main)));
            graph.launch(&rig.main);
        });
    }
}

#[test]
fn a_private_pool_keeps_its_segments_while_free_pages_can_make_room() {
    Rig::run(tight(), |rig| {
        rig.pool.retain_private(POOL, None).unwrap();
        rig.routed(POOL, || rig.free(rig.filled(&rig.side, 512, 1)));
        assert!(!rig.is_full(&rig.main) && !rig.routed(POOL, || rig.is_full(&rig.main)));
        assert_eq!(rig.pool.stats().unwrap().graph_bytes, LARGE + 2 * MIB);
    });
}

#[test]
fn a_private_block_waits_for_the_streams_that_were_recorded() {
    Rig::run(tight(), |rig| {
        rig.routed(POOL, || {
            for value in 0..8 {
                let block = rig.filled(&rig.main, LARGE, value);
                rig.side.wait_for(&rig.main);
                rig.side.check(block, LARGE, value);
                rig.record(block, &rig.side);
                rig.free(block);
            }
        });
    });
}

#[test]
fn a_block_whose_reader_is_never_named_again_comes_back_in_a_shortage() {
    Rig::run(Config { budget_bytes: 10 * LARGE as usize, ..tight() }, |rig| {
        rig.routed(POOL, || {
            for round in 0..50 {
                let block = rig.filled(&rig.main, LARGE, 1);
                rig.record(block, &rig.sim.stream());
                rig.free(block);
                assert_eq!(rig.waits(), round / 10);
            }
        });
    });
}

#[test]
fn a_private_pools_segments_are_plain_memory_within_the_budget() {
    Rig::run(tight(), |rig| {
        let (graph, output) = rig.capture(POOL, |stream| rig.filled(stream, 3 * MIB, 1));
        assert_eq!(rig.pool.segment(output), Ok(Some(output..output + 20 * MIB)));
        assert_eq!(rig.sim.calls("create_page"), 0);
        let stats = rig.pool.stats().unwrap();
        assert_eq!(
            [stats.reserved_bytes, stats.peak_reserved_bytes, stats.graph_bytes],
            [20 * MIB; 3]
        );
        assert_eq!((stats.budget_bytes, rig.pool.fraction()), (BUDGET, fraction_of(BUDGET)));

        assert!(rig.alloc(&rig.main, 46 * MIB).is_err());
        rig.filled(&rig.main, 44 * MIB, 2);
        let error = rig.routed(PrivateId(0, 2), || rig.alloc(&rig.main, 512)).unwrap_err();
        assert!(error.to_string().contains("the budget"), "{error}");
        graph.launch(&rig.main);
    });
}

#[test]
fn a_private_pool_gets_the_room_of_the_initial_bytes() {
    Rig::run(Config { initial_bytes: BUDGET as usize, ..tight() }, |rig| {
        assert!(!rig.routed(POOL, || rig.is_full(&rig.main)));
        assert_eq!(rig.pool.stats().unwrap().reserved_bytes, BUDGET);
    });
}

#[test]
fn a_fixed_pool_supplies_its_private_pools_and_gets_their_memory_back() {
    Rig::run(Config { flags: CUPOOL_CANNOT_GROW, ..tight() }, |rig| {
        let (graph, is_full) = rig.capture(POOL, |stream| rig.is_full(stream));
        assert!(!is_full && rig.is_full(&rig.side));
        graph.launch(&rig.main);
        rig.release(POOL, graph);
        assert!(!rig.is_full(&rig.side));
        assert_eq!((rig.sim.calls("allocate"), rig.sim.used_bytes()), (0, BUDGET));
    });
}

#[test]
fn tensors_are_plain_while_expandable_segments_are_off_and_share_the_budget() {
    Rig::run(tight(), |rig| {
        assert!(!rig.is_full(&rig.main));
        for _ in 0..3 {
            // SAFETY: the default stream is always alive.
            let plain = unsafe { rig.pool.alloc_routed(LARGE as usize, 0, PLAIN) }.unwrap();
            assert_eq!(rig.pool.segment(plain), Ok(Some(plain..plain + LARGE)));
            assert_eq!(rig.pool.stats().unwrap().graph_bytes, 0);
            assert_eq!(rig.pool.private_usage(), Ok(Vec::new()));
            rig.main.write(plain, LARGE, 1);
            rig.free(plain);

            let paged = rig.filled(&rig.side, LARGE, 2);
            assert_eq!(rig.pool.segment(paged), Ok(None));
            rig.free(paged);
        }
    });
}

#[test]
fn an_unused_pool_keeps_only_the_segments_of_its_live_blocks() {
    Rig::run(tight(), |rig| {
        let kept = rig.routed(POOL, || {
            assert!(!rig.is_full(&rig.main));
            rig.filled(&rig.main, 1000, 7)
        });
        rig.pool.empty_cache(POOL).unwrap();
        assert_eq!(rig.pool.stats().unwrap().reserved_bytes, 2 * MIB);
        rig.main.check(kept, 1000, 7);
    });
}

#[test]
fn emptying_one_private_pool_leaves_the_streams_their_memory() {
    Rig::run(Config::default(), |rig| {
        assert!(!rig.is_full(&rig.side) && !rig.routed(POOL, || rig.is_full(&rig.main)));
        rig.pool.empty_cache(POOL).unwrap();
        assert_eq!(rig.pool.stats().unwrap().reserved_bytes, LARGE);
    });
}

#[test]
fn a_last_resort_serves_other_requests_only_when_memory_has_run_out() {
    Rig::run(tight(), |rig| {
        rig.pool.retain_private(POOL, None).unwrap();
        rig.routed(POOL, || assert!(!rig.is_full(&rig.main)));
        rig.pool.set_last_resort(POOL, true).unwrap();
        rig.filled(&rig.main, 10 * MIB, 1);
        assert!(!rig.is_full(&rig.main) && rig.is_full(&rig.side));
        assert_eq!(rig.pool.usage().unwrap().exhaustions, 1);
    });
}

#[test]
fn a_callers_allocator_gets_the_pools_free_memory_and_counts_toward_the_fraction() {
    Rig::run(Config::default(), |rig| {
        rig.pool.set_fraction(fraction_of(BUDGET)).unwrap();
        assert!(!rig.is_full(&rig.side));
        rig.pool.retain_private(POOL, source(&rig.sim)).unwrap();
        let block = rig.routed(POOL, || rig.filled(&rig.main, LARGE, 1));
        assert_eq!(rig.pool.segment(block + 5), Ok(Some(block..block + LARGE)));
        assert!(rig.is_full(&rig.side) && rig.routed(POOL, || rig.is_full(&rig.main)));
        rig.side.wait_for(&rig.main);
        rig.side.check(block, LARGE, 1);
        rig.free(block);
        rig.pool.release_private(POOL).unwrap();
        assert!(!rig.is_full(&rig.side));
    });
}

#[test]
fn a_branch_that_is_captured_after_a_restore_spares_the_trunks_output() {
    Rig::run(tight(), |rig| {
        let branch = |stream: &SimStream| rig.free(rig.filled(stream, 8 * MIB, 2));
        let (trunk, output) = rig.capture(POOL, |it| rig.filled(it, 8 * MIB, 1));
        let checkpoint = rig.pool.checkpoint(POOL).unwrap();
        rig.free(output);
        let (_other, stale) = rig.capture(POOL, |it| rig.filled(it, 12 * MIB, 3));
        assert_eq!(stale, output);

        trunk.launch(&rig.main);
        assert_eq!(rig.pool.restore(&checkpoint), Ok(vec![stale]));
        assert_eq!(rig.pool.usage().unwrap().requested_bytes.all.current as u64, 8 * MIB);
        rig.capture(POOL, branch).0.launch(&rig.main);
        rig.main.check(output, 8 * MIB, 1);
        rig.free(output);
    });
}

#[test]
fn a_checkpoint_of_memory_that_has_gone_back_is_refused_and_nothing_changes() {
    Rig::run(tight(), |rig| {
        let [large, small] =
            rig.routed(POOL, || [LARGE, 512].map(|it| rig.filled(&rig.main, it, 1)));
        let checkpoint = rig.pool.checkpoint(POOL).unwrap();
        rig.free(large);
        rig.pool.trim(0).unwrap();
        let error = rig.pool.restore(&checkpoint).unwrap_err();
        assert_eq!(error.status(), Status::CupoolErrorInvalidArgument);
        rig.free(small);
    });
}

#[test]
fn the_fraction_falls_and_rises_within_the_budget() {
    Rig::run(tight(), |rig| {
        let held = rig.filled(&rig.main, 10 * MIB, 1);
        assert!(!rig.is_full(&rig.side));
        rig.pool.set_fraction(fraction_of(32 * MIB)).unwrap();
        // What is cached serves requests as before, until one fails.
        assert!(!rig.is_full(&rig.side) && rig.waits() == 0);
        assert!(rig.alloc(&rig.side, LARGE + 4 * MIB).is_err());
        assert_eq!(rig.pool.stats().unwrap().reserved_bytes, 10 * MIB);
        assert!(rig.is_full(&rig.side));
        assert_eq!(rig.pool.available_bytes(), Ok(22 * MIB));
        rig.pool.set_fraction(0.0).unwrap();
        assert!(rig.alloc(&rig.main, 24 * MIB).is_err() && rig.alloc(&rig.main, MIB).is_err());
        rig.main.check(held, 10 * MIB, 1);
        rig.pool.set_fraction(1.0).unwrap();
        assert!(!rig.is_full(&rig.side) && rig.alloc(&rig.main, BUDGET).is_err());
        assert_eq!(rig.pool.fraction(), fraction_of(BUDGET));
        assert!(rig.pool.set_fraction(f64::NAN).is_err());
    });
}

#[test]
fn a_fixed_pool_refuses_a_fraction_that_it_is_over() {
    let rig = Rig::new(&Sim::new(16 << 30), Config { flags: CUPOOL_CANNOT_GROW, ..tight() });
    assert!(rig.pool.set_fraction(fraction_of(BUDGET / 2)).is_err());
    assert_eq!(rig.pool.set_fraction(0.5), Ok(()));
    assert!(!rig.is_full(&rig.main));
}
