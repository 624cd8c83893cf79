//! Streams that read without saying so, that are destroyed, and that are of other contexts.

use std::collections::VecDeque;

use cupool::Driver;
use cupool::sim::Sim;
use cupool_capi::ffi::{
    CUPOOL_CANNOT_STEAL, CUPOOL_MEMORY_DEVICE_PLAIN, CUPOOL_MEMORY_MANAGED, Config,
};
use cupool_testkit::frameworks::rig::{BUDGET, LARGE, MIB, Rig, recorded, tight};

/// Makes a block on the side stream, reads it on the main one, and frees it with no record.
fn read_and_free_unrecorded(rig: &Rig, bytes: u64) {
    let block = rig.filled(&rig.side, bytes, 7);
    rig.side.synchronize();
    rig.main.check(block, bytes, 7);
    rig.free(block);
}

#[test]
fn an_unrecorded_read_is_safe_from_a_third_stream() {
    for config in [Config::default(), tight(), Config { flags: CUPOOL_CANNOT_STEAL, ..tight() }] {
        Rig::run(config, |rig| {
            read_and_free_unrecorded(rig, LARGE);
            assert!(!rig.is_full(&rig.capturing));
            assert_eq!(rig.waits() > 0, config.budget_bytes > 0);
        });
    }
}

#[test]
fn an_unrecorded_read_keeps_its_address_through_a_move_and_a_trim() {
    Rig::run(tight(), |rig| {
        let blocks: Vec<_> = (0..16).map(|_| rig.filled(&rig.side, 4 * MIB, 7)).collect();
        rig.side.synchronize();
        for &block in blocks.iter().step_by(2) {
            rig.main.check(block, 4 * MIB, 7);
            rig.free(block);
        }
        // Its own stream may have the pages at once, and so must wait for the reader before it writes.
        let large = rig.alloc(&rig.side, BUDGET / 2).unwrap();
        assert_eq!(rig.waits(), 0);
        rig.free(large);
        rig.pool.trim(0).unwrap();
        assert_eq!(rig.pool.stats().unwrap().reserved_bytes, BUDGET / 2);
    });
}

#[test]
fn a_stream_reuses_its_own_memory_with_no_wait_and_no_event() {
    Rig::run(tight(), |rig| {
        (0..100).for_each(|_| assert!(!rig.is_full(&rig.side)));
        assert_eq!((rig.waits(), rig.sim.calls("record_event")), (0, 0));
    });
}

#[test]
fn a_recorded_block_returns_by_an_event_when_its_stream_is_next_named() {
    Rig::run(Config::default(), |rig| {
        for value in 0..50 {
            let batch = rig.filled(&rig.side, LARGE, value);
            rig.main.wait_for(&rig.side);
            rig.record(batch, &rig.main);
            rig.main.check(batch, LARGE, value);
            rig.free(batch);
            assert!(rig.pool.stats().unwrap().pending_bytes >= LARGE);
            rig.free(rig.filled(&rig.main, 512, 0));
            if value % 2 == 0 {
                rig.main.synchronize();
            }
        }
        assert_eq!(rig.waits(), 0);
        assert!(rig.pool.stats().unwrap().reserved_bytes < 3 * LARGE);
    });
}

#[test]
fn a_block_that_was_recorded_on_a_lasting_stream_is_fenced_at_its_free() {
    Rig::run(Config::default(), |rig| {
        let block = rig.filled(&rig.main, LARGE, 1);
        rig.side.wait_for(&rig.main);
        rig.side.check(block, LARGE, 1);
        // SAFETY: the stream outlives the block.
        unsafe { rig.pool.record_stream(block, recorded(rig.side.raw().0, true)) }.unwrap();
        rig.free(block);
        rig.side.synchronize();
        assert_eq!((rig.filled(&rig.main, LARGE, 2), rig.waits()), (block, 0));
    });
}

#[test]
fn a_pipeline_whose_reader_is_never_idle_stays_small() {
    let rig = Rig::new(&Sim::new(80 << 30), Config::default());
    let mut gates = VecDeque::new();
    for round in 0..20_000_u64 {
        let size = 1 + (round.pow(2).wrapping_mul(0x9e37_79b9_7f4a_7c15) >> 60);
        let address = rig.alloc(&rig.main, size * MIB).unwrap();
        gates.push_back(rig.side.hold());
        rig.side.read(address, 256);
        rig.record(address, &rig.side);
        rig.free(address);
        if gates.len() > 2 {
            gates.pop_front();
            rig.sim.run_unheld();
        }
    }
    assert!(rig.sim.used_bytes() <= 128 * MIB, "{} MiB", rig.sim.used_bytes() / MIB);
    assert_eq!(rig.waits(), 0);
}

#[test]
fn a_recorded_stream_may_be_destroyed_before_the_free() {
    Rig::run_as_cupy(Config::default(), |rig| {
        for value in 0..50 {
            let (block, reader) = (rig.filled(&rig.main, LARGE, value), rig.sim.stream());
            reader.wait_for(&rig.main);
            reader.check(block, LARGE, value);
            rig.record(block, &reader);
            drop(reader);
            rig.free(block);
        }
        assert!(rig.pool.stats().unwrap().reserved_bytes < 9 * LARGE);
    });
}

#[test]
fn a_new_stream_with_a_destroyed_ones_handle_does_not_inherit_its_memory() {
    Rig::run_as_cupy(Config::default(), |rig| {
        (0..100).for_each(|_| assert!(!rig.is_full(&rig.sim.stream())));
        assert!(rig.pool.stats().unwrap().reserved_bytes < 9 * LARGE);
        assert!(rig.waits() < 20);
    });
}

#[test]
fn without_stealing_only_a_shortage_waits() {
    Rig::run_as_cupy(Config { flags: CUPOOL_CANNOT_STEAL, ..Config::default() }, |rig| {
        (0..100).for_each(|_| assert!(!rig.is_full(&rig.sim.stream())));
        assert_eq!(rig.waits(), 0);
    });
}

#[test]
fn results_outlive_any_number_of_streams() {
    for keeps_streams in [false, true] {
        Rig::run(Config { max_streams: 8, ..tight() }, |rig| {
            let (mut results, mut streams) = (Vec::new(), Vec::new());
            for value in 0..=255 {
                let stream = rig.sim.stream();
                results.push((rig.filled(&stream, 1000, value), value));
                rig.main.wait_for(&stream);
                streams.extend(keeps_streams.then_some(stream));
                if value % 3 == 2 {
                    let (result, value) = results.swap_remove(usize::from(value) / 6);
                    rig.main.check(result, 1000, value);
                    rig.free(result);
                }
            }
            results.into_iter().for_each(|(result, value)| rig.main.check(result, 1000, value));
        });
    }
}

#[test]
fn the_default_stream_of_a_green_context_is_another_stream() {
    Rig::run(Config::default(), |rig| {
        let green = rig.sim.new_green_context();
        let token = green.enter().unwrap();
        assert!(!rig.is_full(&green.legacy_stream()));
        green.leave(token);
        assert!(!rig.is_full(&rig.main) && !rig.is_full(&rig.side));

        let (block, reader) = (rig.filled(&rig.main, LARGE, 1), green.stream());
        reader.wait_for(&rig.main);
        reader.check(block, LARGE, 1);
        rig.record(block, &reader);
        rig.free(block);
        assert!(!rig.is_full(&rig.main));
    });
}

#[test]
fn each_threads_default_stream_is_another_stream() {
    Rig::run(Config::default(), |rig| {
        for _ in 0..20 {
            let work = || assert!(!rig.is_full(&rig.sim.per_thread_stream()));
            std::thread::scope(|scope| scope.spawn(work).join().unwrap());
        }
    });
}

#[test]
fn managed_memory_is_idle_when_it_is_handed_out_and_needs_no_wait() {
    Rig::run(Config { memory: CUPOOL_MEMORY_MANAGED, ..Config::default() }, |rig| {
        for value in 0..50 {
            let block = rig.alloc(&rig.side, LARGE).unwrap();
            rig.sim.host_write(block, &[value; 512]);
            rig.side.check(block, 512, value);
            rig.free(block);
            if value % 2 == 0 {
                rig.side.synchronize();
            }
        }
        assert_eq!(rig.waits(), 0);
        assert!(rig.pool.stats().unwrap().reserved_bytes < 4 * LARGE);
    });
}

#[test]
fn every_address_is_aligned_and_the_figures_count_what_was_asked() {
    let plain = Config { memory: CUPOOL_MEMORY_DEVICE_PLAIN, ..tight() };
    for config in [tight(), plain, Config { budget_bytes: 40_000, ..plain }] {
        Rig::run(config, |rig| {
            (1..=20).for_each(|bytes| _ = rig.filled(&rig.main, 50 * bytes, 1));
            let stats = rig.pool.stats().unwrap();
            assert_eq!((stats.allocations, stats.requested_bytes), (20, 10_500));
            assert_eq!(stats.allocated_bytes, 30 * 512);
        });
    }
}
