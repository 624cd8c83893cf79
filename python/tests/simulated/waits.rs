//! When the pool waits for the device, and what other threads can do meanwhile.

use std::sync::{Arc, Barrier};

use cupool::sim::{CaptureMode, Sim};
use cupool_capi::ffi::Config;
use cupool_python::{FrameworkPool, PrivateId, Source};
use cupool_testkit::frameworks::rig::{BUDGET, LARGE, MIB, PLAIN, Rig, settings, source, tight};

/// Runs `meanwhile` while another thread is inside the first wait that `waiter` makes.
fn during_wait(rig: &Rig, waiter: impl FnOnce() + Send, meanwhile: impl FnOnce()) {
    let (gate, waits) = (rig.capturing.hold(), rig.waits());
    std::thread::scope(|scope| {
        let waiter = scope.spawn(waiter);
        while rig.waits() == waits {
            assert!(!waiter.is_finished() || rig.waits() > waits, "it has not waited");
            std::thread::yield_now();
        }
        meanwhile();
        assert!(!waiter.is_finished(), "the wait ended first");
        gate.open();
    });
}

#[test]
fn pytorch_waits_for_no_stranded_memory_while_the_pool_can_grow() {
    Rig::run(Config::default(), |rig| {
        for _ in 0..20 {
            let (block, stream) = (rig.filled(&rig.main, 300 * MIB, 1), rig.sim.stream());
            rig.record(block, &stream);
            rig.free(block);
            assert!(!rig.is_full(&stream));
        }
        assert_eq!(rig.waits(), 0);
    });
}

#[test]
fn empty_cache_waits_only_if_it_has_something_to_give() {
    Rig::run(Config::default(), |rig| {
        let [kept, freed] = [(); 2].map(|()| rig.filled(&rig.main, 1000, 1));
        let (graph, _) = rig.capture(PrivateId(1, 0), |stream| rig.is_full(stream));
        rig.record(freed, &rig.side);
        rig.free(freed);
        rig.pool.empty_cache(PrivateId::NONE).unwrap();
        assert_eq!(rig.waits(), 0);

        rig.free(kept);
        rig.pool.empty_cache(PrivateId::NONE).unwrap();
        assert_eq!((rig.waits(), rig.pool.stats().unwrap().reserved_bytes), (1, LARGE));
        graph.launch(&rig.main);
    });
}

#[test]
fn empty_cache_in_a_capture_leaves_the_streams_their_memory() {
    Rig::run(Config::default(), |rig| {
        let input = rig.filled(&rig.capturing, LARGE, 7);
        let (graph, ()) = rig.capture(PrivateId(1, 0), |stream| {
            stream.check(input, LARGE, 7);
            rig.free(input);
            rig.pool.empty_cache(PrivateId::NONE).unwrap();
        });
        graph.launch(&rig.capturing);
        assert_eq!(rig.waits(), 0);
    });
}

#[test]
fn other_threads_go_on_during_a_trim_and_do_not_spoil_it() {
    Rig::run(Config::default(), |rig| {
        rig.free(rig.filled(&rig.main, 20 * LARGE, 1));
        let trim = || rig.pool.trim(0).unwrap();
        during_wait(rig, trim, || {
            // This work comes after the wait began, so its memory must stay mapped.
            (0..1000).for_each(|_| assert!(!rig.is_full(&rig.main)));
            assert_eq!(rig.pool.stats().unwrap().allocated_bytes, 0);
        });
        assert_eq!(rig.pool.stats().unwrap().reserved_bytes, LARGE);
        assert!(!rig.is_full(&rig.side));
    });
}

#[test]
fn a_block_that_is_freed_during_a_shortages_wait_takes_another_wait() {
    Rig::run(tight(), |rig| {
        let block = rig.filled(&rig.main, LARGE, 1);
        let shortage = || assert!(!rig.is_full(&rig.side));
        during_wait(rig, shortage, || {
            rig.free(rig.filled(&rig.main, BUDGET - LARGE, 2));
            rig.main.check(block, LARGE, 1);
            rig.free(block);
        });
        assert_eq!(rig.waits(), 2);
    });
}

#[test]
fn a_graph_that_is_deleted_during_a_wait_keeps_a_fixed_pools_memory_until_the_next() {
    Rig::run(Config { flags: cupool_capi::ffi::CUPOOL_CANNOT_GROW, ..tight() }, |rig| {
        let (graph, _) = rig.capture(PrivateId(1, 0), |stream| rig.is_full(stream));
        // The shortage may fail or not. The judge sees if it overwrites the replay's memory.
        let shortage = || _ = rig.is_full(&rig.side);
        during_wait(rig, shortage, || {
            graph.launch(&rig.main);
            rig.release(PrivateId(1, 0), graph);
        });
        assert!(!rig.is_full(&rig.side));
    });
}

#[test]
fn falling_sizes_and_plain_tensors_reuse_their_memory_during_a_wait() {
    Rig::run(Config::default(), |rig| {
        assert!(!rig.is_full(&rig.side));
        let churn = || {
            for bytes in (0..100).map(|step| LARGE - 512 * step) {
                rig.free(rig.filled(&rig.main, bytes, 1));
                // SAFETY: the default stream is always alive.
                rig.free(unsafe { rig.pool.alloc_routed(bytes as usize, 0, PLAIN) }.unwrap());
            }
        };
        during_wait(rig, || rig.pool.trim(0).unwrap(), churn);
        assert!(rig.pool.stats().unwrap().peak_reserved_bytes <= 3 * LARGE);
    });
}

#[test]
fn a_block_that_a_graph_holds_is_not_reused_during_a_wait() {
    Rig::run_as_cupy(Config::default(), |rig| {
        let (input, stream) = (rig.filled(&rig.main, 4 * MIB, 7), rig.sim.stream());
        rig.main.synchronize();
        stream.begin_capture(CaptureMode::Relaxed);
        stream.check(input, 4 * MIB, 7);
        rig.record(input, &stream);
        let graph = stream.end_capture().unwrap();
        assert!(!rig.is_full(&rig.side));
        let replace = || {
            rig.free(input);
            assert_ne!(rig.filled(&rig.main, 4 * MIB, 9), input);
        };
        during_wait(rig, || rig.pool.trim(0).unwrap(), replace);
        graph.launch(&rig.main);
    });
}

#[test]
fn a_shortage_gets_the_segments_that_another_thread_is_giving_back() {
    /// Its first free begins before the test's next allocation, and ends after that has been refused.
    struct Late(Arc<dyn Source>, Barrier, std::sync::Once);

    impl Source for Late {
        fn allocate(&self, bytes: u64) -> Option<u64> {
            let address = self.0.allocate(bytes);
            if address.is_none() {
                self.2.call_once(|| _ = self.1.wait());
            }
            address
        }

        fn free(&self, address: u64) {
            if !self.2.is_completed() {
                (0..2).for_each(|_| _ = self.1.wait());
                // Gives a shortage that does not wait for this free the time to fail.
                std::thread::sleep(std::time::Duration::from_millis(200));
            }
            self.0.free(address);
        }
    }

    let sim = Sim::new(1 << 30);
    let late = Arc::new(Late(source(&sim).unwrap(), Barrier::new(2), std::sync::Once::new()));
    let pool =
        FrameworkPool::for_pytorch(sim, &settings(Config::default()), None, late.clone()).unwrap();
    // SAFETY: the default stream is always alive.
    let alloc = || unsafe { pool.alloc_routed(700 << 20, 0, PLAIN) };
    pool.free(alloc().unwrap()).unwrap();
    std::thread::scope(|scope| {
        scope.spawn(|| pool.empty_cache(PrivateId::NONE).unwrap());
        late.1.wait();
        alloc().unwrap();
    });
}
