//! PyTorch's sequences of hooks around a capture, and CuPy's captures, which have none.

use cupool::sim::{CaptureMode, Sim, SimStream};
use cupool_capi::Capacities;
use cupool_capi::ffi::{CUPOOL_MEMORY_PINNED, Config};
use cupool_python::PrivateId;
use cupool_testkit::frameworks::rig::{LARGE, MIB, Rig, begin_route, recorded, tight};

#[test]
fn graphs_of_one_graph_pool_share_scratch_until_the_last_is_gone() {
    Rig::run(tight(), |rig| {
        let scratch = |stream: &SimStream| assert!(!rig.is_full(stream));
        let (first, ()) = rig.capture(PrivateId(1, 0), scratch);
        let (second, ()) = rig.capture(PrivateId(1, 0), scratch);
        let (other, is_full) = rig.capture(PrivateId(2, 0), |stream| rig.is_full(stream));
        assert!(is_full);
        first.launch(&rig.main);
        rig.release(PrivateId(2, 0), other);
        rig.release(PrivateId(1, 0), first);
        assert!(rig.is_full(&rig.side));
        second.launch(&rig.main);
        rig.release(PrivateId(1, 0), second);
        assert!(!rig.is_full(&rig.side));
    });
}

#[test]
fn an_output_is_not_reused_under_a_read_that_nobody_recorded() {
    for is_freed_first in [false, true] {
        Rig::run(tight(), |rig| {
            let (graph, output) = rig.capture(PrivateId(1, 0), |it| rig.filled(it, LARGE, 1));
            graph.launch(&rig.main);
            if is_freed_first {
                rig.free(output);
            }
            rig.pool.trim(0).unwrap();
            rig.main.check(output, LARGE, 1);
            rig.release(PrivateId(1, 0), graph);
            if !is_freed_first {
                rig.free(output);
            }
            assert!(!rig.is_full(&rig.capturing));
        });
    }
}

#[test]
fn a_later_capture_reuses_an_earlier_ones_tensor_and_keeps_it() {
    Rig::run(tight(), |rig| {
        let (forward, saved) = rig.capture(PrivateId(1, 0), |it| rig.filled(it, LARGE, 1));
        let (backward, ()) = rig.capture(PrivateId(1, 0), |stream| {
            stream.read(saved, LARGE);
            rig.free(saved);
            assert!(!rig.is_full(stream));
        });
        forward.launch(&rig.main);
        rig.release(PrivateId(1, 0), forward);
        assert!(rig.is_full(&rig.side));
        backward.launch(&rig.main);
    });
}

#[test]
fn a_forked_stream_allocates_in_the_same_graph_pool_with_no_wait() {
    Rig::run(tight(), |rig| {
        let fork = |origin: &SimStream| {
            rig.side.wait_for(origin);
            assert!(!rig.is_full(&rig.side));
            origin.wait_for(&rig.side);
        };
        for (graph, ()) in [rig.capture(PrivateId(0, 1), fork), rig.capture(PrivateId(0, 1), fork)]
        {
            graph.launch(&rig.main);
        }
        assert_eq!(rig.waits(), 0);
    });
}

#[test]
fn a_shortage_in_a_capture_gathers_memory_and_leaves_the_capture_whole() {
    Rig::run(tight(), |rig| {
        assert!(!rig.is_full(&rig.side));
        let (graph, output) = rig.capture(PrivateId(1, 0), |stream| {
            let output = rig.filled(stream, LARGE, 1);
            assert!(rig.is_full(stream) && rig.is_full(&rig.side));
            rig.pool.trim(0).unwrap();
            output
        });
        graph.launch(&rig.main);
        rig.main.check(output, LARGE, 1);
    });
}

#[test]
fn a_capture_whose_end_is_never_reported_holds_nothing() {
    Rig::run(tight(), |rig| {
        let (earlier, _) = rig.capture(PrivateId(1, 0), |stream| rig.is_full(stream));
        rig.begin(PrivateId(1, 0));
        let output = rig.filled(&rig.capturing, LARGE, 1);
        drop(rig.capturing.end_capture());
        rig.free(output);
        rig.release(PrivateId(1, 0), earlier);
        assert!(!rig.is_full(&rig.main));
        let (_graph, is_full) = rig.capture(PrivateId(2, 0), |stream| rig.is_full(stream));
        assert!(!is_full);
    });
}

#[test]
fn a_graphs_memory_is_free_once_it_is_released_though_the_driver_destroys_it_late() {
    Rig::run(tight(), |rig| {
        let (graph, _) = rig.capture(PrivateId(3, 0), |stream| rig.is_full(stream));
        graph.launch(&rig.side);
        rig.pool.release_private(PrivateId(3, 0)).unwrap();
        assert!(!rig.is_full(&rig.main));
    });
}

#[test]
fn outputs_that_are_dropped_between_captures_are_reused() {
    Rig::run(Config::default(), |rig| {
        let capture = |_| {
            let (graph, output) = rig.capture(PrivateId(1, 0), |it| rig.filled(it, LARGE, 1));
            rig.free(output);
            graph
        };
        let graphs: Vec<_> = (0..32).map(capture).collect();
        graphs.iter().for_each(|graph| graph.launch(&rig.main));
        assert_eq!((rig.pool.stats().unwrap().reserved_bytes, rig.waits()), (LARGE, 0));
    });
}

#[test]
fn a_route_that_is_paused_in_its_capture_still_holds_back_a_forks_block() {
    Rig::run(Config::default(), |rig| {
        let (graph, ()) = rig.capture(PrivateId(1, 0), |origin| {
            let block = rig.filled(origin, LARGE, 1);
            rig.side.wait_for(origin);
            rig.record(block, &rig.side);
            rig.side.check(block, LARGE, 1);
            rig.free(block);
            rig.pool.end_route(PrivateId(1, 0)).unwrap();
            rig.routed(PrivateId(0, 1), || rig.filled(origin, 512, 2));
            begin_route(&rig.pool, PrivateId(1, 0), Box::new(|_| true), origin);
            assert_ne!(rig.filled(origin, LARGE, 3), block);
            origin.wait_for(&rig.side);
        });
        graph.launch(&rig.main);
    });
}

#[test]
fn a_conditional_body_is_another_capture_and_does_not_end_its_parents() {
    Rig::run(Config::default(), |rig| {
        let (id, body) = (PrivateId(1, 0), rig.sim.stream());
        let (graph, _body) = rig.capture(id, |origin| {
            let block = rig.filled(origin, LARGE, 1);
            rig.side.wait_for(origin);
            rig.record(block, &rig.side);
            rig.side.check(block, LARGE, 1);
            rig.free(block);
            let route_to = |stream: &SimStream| {
                let handle = stream.raw().0;
                rig.pool.end_route(id).unwrap();
                begin_route(&rig.pool, id, Box::new(move |it| it == handle), origin);
            };
            route_to(&body);
            body.begin_capture(CaptureMode::Relaxed);
            rig.filled(&body, 512, 2);
            let body = body.end_capture().unwrap();
            route_to(origin);
            assert_ne!(rig.filled(origin, LARGE, 3), block);
            origin.wait_for(&rig.side);
            body
        });
        graph.launch(&rig.main);
    });
}

#[test]
fn a_stream_that_was_recorded_in_a_capture_is_waited_for_after_it() {
    for is_lasting in [false, true] {
        Rig::run(Config::default(), |rig| {
            let input = rig.filled(&rig.main, LARGE, 1);
            rig.main.synchronize();
            let (graph, ()) = rig.capture(PrivateId(1, 0), |stream| {
                // SAFETY: the stream outlives the block.
                unsafe { rig.pool.record_stream(input, recorded(stream.raw().0, is_lasting)) }
                    .unwrap();
                stream.check(input, LARGE, 1);
            });
            graph.launch(&rig.capturing);
            rig.free(input);
            rig.filled(&rig.main, LARGE, 2);
        });
    }
}

#[test]
fn a_stream_that_was_recorded_in_one_capture_is_spared_in_the_next() {
    Rig::run(Config::default(), |rig| {
        let (forward, saved) = rig.capture(PrivateId(1, 0), |origin| {
            let saved = rig.filled(origin, LARGE, 1);
            rig.side.wait_for(origin);
            rig.record(saved, &rig.side);
            origin.wait_for(&rig.side);
            saved
        });
        let (backward, ()) = rig.capture(PrivateId(1, 0), |origin| {
            rig.side.wait_for(origin);
            rig.side.check(saved, LARGE, 1);
            rig.free(saved);
            rig.filled(origin, LARGE, 2);
            origin.wait_for(&rig.side);
        });
        [forward, backward].iter().for_each(|graph| graph.launch(&rig.main));
    });
}

#[test]
fn a_stream_may_be_destroyed_once_its_capture_has_ended() {
    Rig::run_as_cupy(tight(), |rig| {
        let stream = rig.sim.stream();
        stream.begin_capture(CaptureMode::Global);
        assert!(!rig.is_full(&stream));
        let graph = stream.end_capture().unwrap();
        drop(stream);
        graph.launch(&rig.main);
        assert!(rig.is_full(&rig.main));
        drop(graph);
        assert!(!rig.is_full(&rig.main));
    });
}

#[test]
fn a_graph_with_no_route_holds_an_earlier_block_that_is_recorded_on_its_stream() {
    Rig::run_as_cupy(tight(), |rig| {
        let input = rig.filled(&rig.main, LARGE, 1);
        rig.capturing.begin_capture(CaptureMode::Global);
        rig.record(input, &rig.capturing);
        rig.capturing.check(input, LARGE, 1);
        rig.free(input);
        let graph = rig.capturing.end_capture().unwrap();
        assert!(rig.is_full(&rig.main));
        graph.launch(&rig.main);
        drop(graph);
        assert!(!rig.is_full(&rig.main));
    });
}

#[test]
fn an_output_of_a_graph_with_no_route_is_safe_under_an_unrecorded_read() {
    Rig::run_as_cupy(tight(), |rig| {
        rig.capturing.begin_capture(CaptureMode::Global);
        let output = rig.filled(&rig.capturing, LARGE, 1);
        rig.capturing.end_capture().unwrap().launch(&rig.main);
        rig.sim.synchronize();
        // The pool has seen the graph's end, and has waited for the device since.
        (0..2).try_for_each(|_| rig.pool.trim(0)).unwrap();
        rig.main.check(output, LARGE, 1);
        rig.free(output);
        assert!(!rig.is_full(&rig.side));
    });
}

#[test]
fn captures_without_end_level_off() {
    Rig::run_as_cupy(Config { max_streams: 4, ..Config::default() }, |rig| {
        for _ in 0..200 {
            rig.capturing.begin_capture(CaptureMode::Global);
            assert!(!rig.is_full(&rig.capturing));
            rig.capturing.end_capture().unwrap().launch(&rig.main);
        }
        assert!(rig.pool.stats().unwrap().peak_reserved_bytes <= 10 * LARGE);
    });
}

#[test]
fn pinned_memory_is_not_scratch_since_the_host_may_fill_it() {
    Rig::run(Config { memory: CUPOOL_MEMORY_PINNED, ..tight() }, |rig| {
        let (graph, ()) = rig.capture(PrivateId(1, 0), |stream| {
            for value in 1..4 {
                // SAFETY: the stream is borrowed.
                let staging = unsafe { rig.pool.alloc(512, stream.raw().0) }.unwrap();
                rig.sim.host_write(staging, &[value; 512]);
                stream.check(staging, 512, value);
                rig.free(staging);
            }
        });
        graph.launch(&rig.main);
    });
}

#[test]
fn a_graph_that_allocates_nothing_keeps_its_graph_pool() {
    Rig::run(tight(), |rig| {
        let (first, block) = rig.capture(PrivateId(1, 0), |it| rig.filled(it, LARGE, 1));
        let (second, ()) = rig.capture(PrivateId(1, 0), |it| it.write(block, LARGE, 2));
        rig.free(block);
        rig.release(PrivateId(1, 0), first);
        rig.pool.trim(0).unwrap();
        second.launch(&rig.main);
        rig.release(PrivateId(1, 0), second);
        assert!(!rig.is_full(&rig.side));
    });
}

#[test]
fn a_block_that_a_fork_uses_is_scratch_again_after_its_capture() {
    Rig::run(tight(), |rig| {
        let body = |origin: &SimStream| {
            let block = rig.filled(origin, LARGE, 1);
            rig.side.wait_for(origin);
            rig.record(block, &rig.side);
            rig.side.check(block, LARGE, 1);
            rig.free(block);
            assert!(rig.is_full(origin));
            origin.wait_for(&rig.side);
        };
        let graphs: Vec<_> = (0..5).map(|_| rig.capture(PrivateId(1, 0), body).0).collect();
        graphs.iter().for_each(|graph| graph.launch(&rig.main));
    });
}

#[test]
fn an_input_that_a_capture_frees_stays_on_its_stream_until_a_shortage() {
    Rig::run_as_cupy(Config::default(), |rig| {
        let [input, weights] = [LARGE, MIB].map(|bytes| rig.filled(&rig.capturing, bytes, 7));
        rig.capturing.begin_capture(CaptureMode::Global);
        rig.capturing.check(input, LARGE, 7);
        rig.free(input);
        rig.record(weights, &rig.capturing);
        let graph = rig.capturing.end_capture().unwrap();
        assert_eq!(rig.waits(), 0);
        while rig.waits() == 0 {
            assert!(!rig.is_full(&rig.sim.stream()));
        }
        (0..20).for_each(|_| _ = rig.filled(&rig.main, LARGE, 9));
        graph.launch(&rig.capturing);
    });
}

#[test]
fn a_shortage_waits_for_a_replay_that_reads_a_freed_input() {
    Rig::run_as_cupy(Config { budget_bytes: 1 << 30, ..Config::default() }, |rig| {
        let input = rig.filled(&rig.capturing, LARGE, 7);
        rig.capturing.begin_capture(CaptureMode::Global);
        rig.capturing.check(input, LARGE, 7);
        rig.free(input);
        let graph = rig.capturing.end_capture().unwrap();
        while rig.waits() == 0 {
            assert!(!rig.is_full(&rig.sim.stream()));
        }
        graph.launch(&rig.capturing);
        while let Ok(address) = rig.alloc(&rig.main, LARGE) {
            rig.main.write(address, LARGE, 9);
        }
    });
}

#[test]
fn a_pool_that_need_not_grow_never_waits_after_a_capture() {
    Rig::run(Config::default(), |rig| {
        let churn = |stream: &SimStream| (0..20).for_each(|_| assert!(!rig.is_full(stream)));
        churn(&rig.main);
        let _first = rig.capture(PrivateId(1, 0), churn);
        rig.capturing.begin_capture(CaptureMode::Global);
        churn(&rig.capturing);
        let _second = rig.capturing.end_capture();
        churn(&rig.main);
        assert_eq!(rig.waits(), 0);
    });
}

#[test]
fn the_defaults_hold_a_serving_engines_graphs() {
    let rig = Rig::new(
        &Sim::new(1 << 30),
        Config { max_graphs: Capacities::default().graphs, ..tight() },
    );
    let capture = |_| rig.capture(PrivateId(1, 0), |stream| rig.free(rig.filled(stream, 512, 1)));
    let graphs: Vec<_> = (0..2000).map(capture).collect();
    assert_eq!((graphs.len(), rig.pool.stats().unwrap().reserved_bytes), (2000, 2 * MIB));
}
