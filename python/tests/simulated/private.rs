//! `MemPool`, checkpoints and the memory fraction.

use cupool::sim::{Sim, SimStream};
use cupool_capi::ffi::{CUPOOL_CANNOT_GROW, Config, Status};
use cupool_python::PrivateId;

use crate::rig::{BUDGET, LARGE, MIB, Rig, source, tight};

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
fn a_private_pool_whose_readers_are_never_named_again_levels_off() {
    Rig::run(Config::default(), |rig| {
        rig.routed(POOL, || {
            for _ in 0..50 {
                let block = rig.filled(&rig.main, LARGE, 1);
                rig.record(block, &rig.sim.stream());
                rig.free(block);
            }
        });
        assert!(rig.pool.stats().unwrap().reserved_bytes < 9 * LARGE);
    });
}

#[test]
fn rising_sizes_lengthen_a_private_pools_one_hole() {
    Rig::run(Config::default(), |rig| {
        rig.routed(POOL, || {
            for mib in (10..=100).step_by(10) {
                rig.free(rig.filled(&rig.main, mib * MIB, 1));
                rig.filled(&rig.main, 400_000, 1);
            }
        });
        assert_eq!(rig.pool.stats().unwrap().graph_bytes, 104 * MIB);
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
        assert_eq!(rig.pool.stats().unwrap().reserved_bytes, 32 * MIB);
        assert!(rig.is_full(&rig.side));
        assert_eq!(rig.pool.available_bytes(), Ok(22 * MIB));
        rig.pool.set_fraction(0.0).unwrap();
        assert!(rig.alloc(&rig.main, MIB).is_err());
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
