//! Graphs that the pool owns. No scenario here orders anything itself.

use std::panic::{AssertUnwindSafe, catch_unwind};
use std::thread;

use cupool::driver::{RawStream, entered};
use cupool::{Access, Driver, Error, Graph, Lane, Pool};
use cupool_testkit::out_of_memory;

use crate::graphs::replays::heir_of_a_held_read;
use crate::memory::host::pinned;
use crate::rig::{Bytes, MIB, Rig, simulated};

scenarios!(
    launches_and_other_streams_are_ordered_both_ways,
    a_launch_follows_the_last_owner_of_each_block,
    graphs_that_share_a_written_buffer_are_ordered,
    graphs_that_only_read_a_buffer_overlap,
    a_group_is_ordered_on_any_streams,
    a_groups_outputs_outlive_its_other_launches,
    a_group_holds_little_more_than_its_largest_graph,
    an_input_may_be_allocated_in_the_capture,
    a_second_run_that_cannot_help_is_an_error,
    launches_and_the_host_are_ordered_both_ways,
    a_launch_is_refused_while_the_host_has_its_buffer,
    a_graph_keeps_all_its_pools_and_loses_nothing,
    a_dropped_graph_keeps_its_memory_until_its_launch_is_over,
    a_fork_with_no_lane_is_ordered,
    a_buffer_is_used_elsewhere_during_the_capture_without_blocking,
    a_capture_that_fails_leaves_the_stream_and_the_pool_whole,
    captures_race_with_fences_of_their_stream_and_the_legacy_one,
    a_slabs_loan_follows_a_launch,
    a_use_that_another_threads_launch_overtakes_is_not_forgotten,
    every_launch_follows_the_replays_of_a_callers_graph,
    a_launch_follows_the_last_owner_of_pages_that_a_buffer_grew_into,
    a_value_that_only_graphs_have_written_is_no_scratch,
    a_body_may_close_the_lane_that_captures,
    a_fill_by_address_needs_the_graph_to_hold_its_buffer_for_writing,
);

const BLOCK: usize = 4 * MIB;

/// Captures a body that cannot fail.
#[track_caller]
fn capture<R: Rig, T>(
    _: &R,
    lane: &mut Lane<R::Driver>,
    mut body: impl FnMut(&mut Lane<R::Driver>) -> T,
) -> (Graph<R::Driver>, T) {
    lane.capture(|lane| Ok::<_, Error>(body(lane))).unwrap()
}

pub fn launches_and_other_streams_are_ordered_both_ways<R: Rig>(rig: &R) {
    let (pool, other_pool) = (rig.pool(8 * BLOCK), rig.pool(8 * BLOCK));
    let [(mut lane, a), (_side, b)] = [(); 2].map(|()| rig.lane(&pool));
    let mut input = other_pool.lane(&b).unwrap().alloc::<u8>(BLOCK).unwrap();
    let (graph, output) = capture(rig, &mut lane, |lane| {
        let mut output = lane.alloc::<u8>(BLOCK).unwrap();
        output.copy_from(&a, &input).map(|()| output).unwrap()
    });
    let streams =
        [a.clone(), rig.stream(), rig.borrow(RawStream::LEGACY), rig.borrow(RawStream::PER_THREAD)];
    for (value, stream) in (0..).step_by(2).zip(&streams) {
        for (value, held) in [(value, &b), (value + 1, stream)] {
            let gate = rig.hold(held);
            rig.write(&b, input.as_view_mut(), value);
            graph.launch(stream).unwrap();
            rig.write(&b, input.as_view_mut(), 99);
            rig.check(&b, output.as_view(), value);
            graph.launch(stream).unwrap();
            rig.open(gate);
        }
    }
    rig.check(&a, output.as_view(), 99);
}

pub fn a_launch_follows_the_last_owner_of_each_block<R: Rig>(rig: &R) {
    for is_forked in [false, true] {
        let pool = rig.pool(4 * BLOCK);
        let ((mut lane, a), (side, b), c) = (rig.lane(&pool), rig.lane(&pool), rig.stream());
        let (mut x, gate) = heir_of_a_held_read(rig, &side);
        let (graph, ()) = capture(rig, &mut lane, |_| {
            if is_forked {
                rig.wait_for(&b, &a);
                rig.write(&b, x.as_view_mut(), 9);
                rig.wait_for(&a, &b);
            } else {
                rig.write(&a, x.as_view_mut(), 9);
            }
        });
        graph.launch(&c).unwrap();
        rig.open(gate);
        rig.check(&a, x.as_view(), 9);
    }
}

pub fn graphs_that_share_a_written_buffer_are_ordered<R: Rig>(rig: &R) {
    let ((mut lane, a), b, c) = (rig.lane(&rig.pool(4 * BLOCK)), rig.stream(), rig.stream());
    let mut x = rig.filled(&lane, BLOCK, 1);
    let (before, ()) = capture(rig, &mut lane, |_| rig.check(&a, x.as_view(), 1));
    let (after, ()) = capture(rig, &mut lane, |_| rig.check(&a, x.as_view(), 2));
    let gate = rig.hold(&b);
    before.launch(&b).unwrap();
    let (writer, ()) = capture(rig, &mut lane, |_| rig.write(&a, x.as_view_mut(), 2));
    writer.launch(&c).unwrap();
    after.launch(&a).unwrap();
    rig.open(gate);
    rig.finish(&a);
}

fn graphs_that_only_read_a_buffer_overlap<R: Rig>(rig: &R) {
    let pool = rig.pool(8 * BLOCK);
    let mut lanes = [(); 2].map(|()| rig.lane(&pool));
    let weights = rig.filled(&lanes[0].0, BLOCK, 1);
    let mut runs = lanes.each_mut().map(|(lane, stream)| {
        let mut input = rig.filled(lane, BLOCK, 2);
        rig.check(stream, weights.as_view(), 1);
        let (graph, ()) = capture(rig, lane, |_| {
            rig.check(stream, weights.as_view(), 1);
            rig.write(stream, input.as_view_mut(), 3);
        });
        graph.launch(stream).unwrap();
        (graph, input, stream.clone())
    });
    let _gate = rig.hold(&runs[0].2);
    for (graph, input, stream) in &mut runs {
        rig.check(stream, weights.as_view(), 1);
        rig.write(stream, input.as_view_mut(), 2);
        graph.launch(stream).unwrap();
    }
    rig.finish(&runs[1].2);
}

pub fn a_group_is_ordered_on_any_streams<R: Rig>(rig: &R) {
    let pool = rig.pool(BLOCK);
    let ((mut lane, a), group) = (rig.lane(&pool), pool.graph_group().unwrap());
    let runs = [1, 2, 3].map(|value| {
        let body = |lane: &mut Lane<_>| {
            rig.check(&a, rig.filled(lane, BLOCK, value).as_view(), value);
            Ok::<_, Error>(())
        };
        (lane.capture_in(group, body).unwrap().0, rig.stream())
    });
    let gate = rig.hold(&runs[0].1);
    for _ in 0..10 {
        runs.iter().for_each(|(graph, stream)| graph.launch(stream).unwrap());
    }
    rig.open(gate);
    runs.iter().for_each(|(_, stream)| rig.finish(stream));
}

/// Three layers, each of which frees the last one's result.
fn forward<R: Rig>(
    rig: &R,
    lane: &mut Lane<R::Driver>,
    bytes: usize,
    value: u8,
) -> crate::rig::Bytes<R> {
    (0..3).fold(rig.filled(lane, bytes, value), |x, _| {
        let mut y = lane.alloc(bytes).unwrap();
        y.copy_from(lane.stream(), &x).map(|()| y).unwrap()
    })
}

fn a_groups_outputs_outlive_its_other_launches<R: Rig>(rig: &R) {
    let (pool, other_pool) = (rig.pool(8 * BLOCK), rig.pool(32 * BLOCK));
    let ((mut lane, a), group) = (rig.lane(&pool), pool.graph_group().unwrap());
    let mut other_lane = other_pool.lane(&a).unwrap();
    let runs = [1, 2, 3].map(|value| {
        let body = |lane: &mut Lane<_>| {
            Ok::<_, Error>([lane, &mut other_lane].map(|lane| forward(rig, lane, BLOCK, value)))
        };
        (lane.capture_in(group, body).unwrap(), value)
    });
    runs.iter().rev().for_each(|((graph, _), _)| graph.launch(&a).unwrap());
    for ((_, outputs), value) in &runs {
        outputs.iter().for_each(|output| rig.check(&a, output.as_view(), *value));
    }
}

fn a_group_holds_little_more_than_its_largest_graph<R: Rig>(rig: &R) {
    let pool = Pool::builder(rig.driver()).build().unwrap();
    let ((mut lane, a), group) = (rig.lane(&pool), pool.graph_group().unwrap());
    let body = |batch: usize, lane: &mut Lane<R::Driver>| {
        let mut logits = lane.alloc::<u8>(256)?;
        logits.copy_from(&a, forward(rig, lane, batch * MIB, 1).slice(..256)?).map(|()| logits)
    };
    let runs: Vec<_> =
        (1..=32).map(|it| lane.capture_in(group, |lane| body(it, lane)).unwrap()).collect();
    runs.iter().for_each(|(graph, _)| graph.launch(&a).unwrap());
    assert!(pool.stats().reserved_bytes <= 80 * MIB as u64, "{:?}", pool.stats());
}

fn an_input_may_be_allocated_in_the_capture<R: Rig>(rig: &R) {
    let (mut lane, a) = rig.lane(&rig.pool(4 * BLOCK));
    let (graph, (mut input, output)) = capture(rig, &mut lane, |lane| {
        drop(rig.filled(lane, 2 * BLOCK, 9));
        let (input, mut output) = (lane.alloc::<u8>(BLOCK).unwrap(), lane.alloc(BLOCK).unwrap());
        output.copy_from(&a, &input).map(|()| (input, output)).unwrap()
    });
    for value in 1..3 {
        rig.write(&a, input.as_view_mut(), value);
        graph.launch(&a).unwrap();
        [&input, &output].iter().for_each(|x| rig.check(&a, x.as_view(), value));
    }
}

fn a_second_run_that_cannot_help_is_an_error<R: Rig>(rig: &R) {
    let (mut lane, _) = rig.lane(&rig.pool(16 * BLOCK));
    let (mut kept, mut layers) = (Vec::new(), 0);
    let hoarder = lane.capture(|lane| {
        kept.push(forward(rig, lane, BLOCK, 1));
        Ok::<_, Error>(())
    });
    assert!(hoarder.unwrap_err().to_string().contains("still alive"));
    let wanderer = lane.capture(|lane| {
        layers += 2;
        (0..layers).for_each(|_| drop(rig.filled(lane, BLOCK, 1)));
        lane.alloc::<u8>(BLOCK)
    });
    assert!(wanderer.unwrap_err().to_string().contains("differently"));
}

fn launches_and_the_host_are_ordered_both_ways<R: Rig>(rig: &R) {
    let ((mut lane, a), b) = (rig.lane(&rig.pool(BLOCK)), rig.stream());
    let host = pinned(rig, BLOCK).lane(&rig.stream()).unwrap();
    let [mut input, mut output] = [(); 2].map(|()| host.alloc_host::<u8>(4096).unwrap());
    let (graph, ()) = capture(rig, &mut lane, |lane| {
        let mut x = lane.alloc::<u8>(4096).unwrap();
        x.copy_from(&a, &input).and_then(|()| output.copy_from(&a, &x)).unwrap();
    });
    for value in [1, 2] {
        rig.host_write(&mut input, value);
        rig.open_soon(rig.hold(&b));
        graph.launch(&b).unwrap();
        if value == 2 {
            rig.host_write(&mut input, 99);
        }
        assert_eq!(rig.host_read(&output), [value; 4096]);
    }
}

fn a_launch_is_refused_while_the_host_has_its_buffer<R: Rig>(rig: &R) {
    let (mut lane, a) = rig.lane(&pinned(rig, BLOCK));
    let [input, mut output, mut replayed] = [(); 3].map(|()| lane.alloc_host::<u8>(64).unwrap());
    let (graph, ()) = capture(rig, &mut lane, |_| {
        rig.write(&a, output.as_view_mut(), 1);
        input.address(&a).unwrap();
    });
    let launches =
        |x: &cupool::HostBuffer<u8, _>, access| x.lend(access, |_| graph.launch(&a).is_ok());
    assert_eq!(launches(&input, Access::Read), Ok(true));
    assert_eq!(launches(&input, Access::Write), Ok(false));
    assert_eq!(launches(&output, Access::Read), Ok(false));
    assert_eq!(launches(&replayed, Access::Write), Ok(true));
    let _unseen = rig.capture(&a, || rig.write(&a, replayed.as_view_mut(), 1));
    assert!(launches(&replayed, Access::Read).unwrap_err().to_string().contains("cannot see"));
}

fn a_graph_keeps_all_its_pools_and_loses_nothing<R: Rig>(rig: &R) {
    let free_bytes = rig.memory().0;
    let parent = rig.builder(1024 * MIB).fixed().build().unwrap();
    let ((mut lane, a), b) =
        (rig.lane(&parent.child("child", MIB as u64).build().unwrap()), rig.stream());
    let weights = rig.filled(&rig.pool(64 * BLOCK).lane(&a).unwrap(), 64 * BLOCK, 1);
    let (graph, ()) = capture(rig, &mut lane, |lane| {
        rig.check(&a, weights.as_view(), 1);
        rig.check(&a, rig.filled(lane, 256, 2).as_view(), 2);
    });
    drop((parent, lane, a, weights));
    rig.open_soon(rig.hold(&b));
    graph.launch(&b).unwrap();
    drop(graph);
    rig.assert_free_again(free_bytes);
}

fn a_dropped_graph_keeps_its_memory_until_its_launch_is_over<R: Rig>(rig: &R) {
    let ((mut lane, a), b) = (rig.lane(&rig.pool(2 * BLOCK)), rig.stream());
    let (graph, output) = capture(rig, &mut lane, |lane| {
        let output = rig.filled(lane, BLOCK, 1);
        drop(rig.filled(lane, BLOCK, 2));
        output
    });
    let gate = rig.hold(&b);
    graph.launch(&b).unwrap();
    drop(graph);
    rig.check(&a, output.as_view(), 1);
    drop(output);
    assert_eq!(out_of_memory(lane.alloc::<u8>(BLOCK)).graph_bytes, 2 * BLOCK as u64);
    rig.open(gate);
    rig.finish(&a);
    rig.filled(&lane, 2 * BLOCK, 3);
}

pub fn a_fork_with_no_lane_is_ordered<R: Rig>(rig: &R) {
    let ((mut lane, a), fork, b) = (rig.lane(&rig.pool(16 * BLOCK)), rig.stream(), rig.stream());
    let [mut x, mut y] = [(); 2].map(|()| lane.alloc::<u8>(8 * BLOCK).unwrap());
    let (graph, ()) = capture(rig, &mut lane, |_| {
        rig.wait_for(&fork, &a);
        rig.write(&fork, x.as_view_mut(), 1);
        rig.check(&a, x.as_view(), 1);
        rig.write(&fork, y.as_view_mut(), 2);
        rig.wait_for(&a, &fork);
    });
    let gate = rig.hold(&b);
    graph.launch(&b).unwrap();
    rig.check(&a, y.as_view(), 2);
    rig.open(gate);
}

pub fn a_buffer_is_used_elsewhere_during_the_capture_without_blocking<R: Rig>(rig: &R) {
    let pool = rig.pool(4 * BLOCK);
    let ((mut lane, a), (_side, b)) = (rig.lane(&pool), rig.lane(&pool));
    let gate = rig.hold(&a);
    let mut weights = rig.filled(&lane, BLOCK, 1);
    let (graph, ()) = capture(rig, &mut lane, |_| {
        rig.check(&b, weights.as_view(), 1);
        rig.check(&a, weights.as_view(), 2);
        rig.write(&b, weights.as_view_mut(), 2);
    });
    graph.launch(&a).unwrap();
    rig.open(gate);
}

fn a_capture_that_fails_leaves_the_stream_and_the_pool_whole<R: Rig>(rig: &R) {
    let pool = rig.pool(BLOCK);
    let (mut lane, a) = rig.lane(&pool);
    let (graph, ()) = capture(rig, &mut lane, |_| ());
    let too_much = lane.capture(|lane| {
        assert_eq!(lane.capture(|_| Ok(())).err(), Some(Error::Capturing));
        assert_eq!(graph.launch(&a), Err(Error::Capturing));
        Ok((rig.filled(lane, BLOCK, 1), lane.alloc::<u8>(1)?))
    });
    out_of_memory(too_much);
    let panics = || capture(rig, &mut lane, |lane| assert!(rig.filled(lane, BLOCK, 1).is_empty()));
    assert!(catch_unwind(AssertUnwindSafe(panics)).is_err());
    let on_legacy = pool.lane(&rig.borrow(RawStream::LEGACY)).unwrap().capture(|_| Ok(()));
    assert!(matches!(on_legacy, Err(Error::Invalid(_))));
    rig.check(&a, rig.filled(&lane, BLOCK, 2).as_view(), 2);
    assert_eq!(pool.live_graphs(), Ok(1));
}

/// The captures use no buffer of the pool that another thread keeps fencing their stream for.
fn captures_race_with_fences_of_their_stream_and_the_legacy_one<R: Rig>(rig: &R) {
    let (pool, stream) = (rig.pool(64 * MIB), rig.blocking_stream());
    let mut lane = pool.child("child", BLOCK as u64).build().unwrap().lane(&stream).unwrap();
    let mut quiet = [&stream, &rig.borrow(RawStream::LEGACY)].map(|it| pool.lane(it).unwrap());
    let _x = quiet.each_mut().map(|lane| rig.filled(lane, MIB + 1, 1));
    thread::scope(|scope| {
        let capturer = scope.spawn(|| {
            for _ in 0..if R::SIMULATED { 200 } else { 5000 } {
                quiet.iter_mut().for_each(|lane| drop(lane.alloc::<u8>(BLOCK).unwrap()));
                capture(rig, &mut lane, |_| ());
            }
        });
        while !capturer.is_finished() {
            pool.trim_to(u64::MAX).unwrap();
            thread::yield_now();
        }
    });
}

pub fn a_slabs_loan_follows_a_launch<R: Rig>(rig: &R) {
    let pool = rig.pool(4 * BLOCK);
    let ((mut lane, a), (_side, b), c) = (rig.lane(&pool), rig.lane(&pool), rig.stream());
    let slab = cupool::Slab::<u8, _>::new(&lane, 1, BLOCK).unwrap();
    let write = |_: &mut Lane<_>| rig.write_raw(&a, slab.address_mut(&a).unwrap(), BLOCK, 1);
    let ((graph, ()), gate) = (capture(rig, &mut lane, write), rig.hold(&c));
    graph.launch(&c).unwrap();
    let loan = slab.lend(&mut slab.take_batch(1).unwrap(), &b).unwrap();
    rig.check_raw(&b, loan.address().unwrap(), BLOCK, 1);
    rig.open(gate);
    rig.finish(&b);
}

#[test]
fn a_launch_waits_once_for_each_stream_that_has_used_its_buffers_since() {
    simulated::run(|rig| {
        let pool = rig.pool(BLOCK);
        let [(mut lane, a), (_b, b), (_c, c)] = [(); 3].map(|()| rig.lane(&pool));
        let mut inputs: Vec<_> = (0..200).map(|_| lane.alloc::<u8>(1).unwrap()).collect();
        let read_all =
            |_: &mut Lane<_>| inputs.iter().for_each(|x| a.read(x.address(&a).unwrap(), 1));
        let (graph, ()) = capture(rig, &mut lane, read_all);
        let _gates = [&b, &c].map(|stream| rig.hold(stream));
        for (x, stream) in inputs.iter_mut().zip([&b, &c].iter().cycle()) {
            rig.write(stream, x.as_view_mut(), 1);
        }
        for expected_waits in [2, 0] {
            let (waits, calls) = (rig.sim.calls("wait_event"), rig.sim.total_calls());
            graph.launch(&a).unwrap();
            assert_eq!(rig.sim.calls("wait_event") - waits, expected_waits);
            assert!(rig.sim.total_calls() - calls <= 5 + 10 * expected_waits);
        }
    });
}

#[test]
#[ignore = "needs a GPU"]
fn gpu_a_slice_that_a_launch_could_change_is_refused() {
    crate::rig::gpu::run(|rig| {
        let (mut lane, a) = rig.lane(&pinned(rig, BLOCK));
        let [mut input, mut output, mut replayed] =
            [(); 3].map(|()| lane.alloc_host::<u8>(64).unwrap());
        let (graph, ()) = capture(rig, &mut lane, |_| output.copy_from(&a, &input).unwrap());
        let _unseen = rig.capture(&a, || rig.write(&a, replayed.as_view_mut(), 1));
        assert!(output.read().is_err() && input.write().is_err() && replayed.read().is_err());
        assert!(input.read().is_ok());
        input.write_with(|bytes| bytes.fill(7)).unwrap();
        graph.launch(&a).unwrap();
        drop(graph);
        assert_eq!(output.read().unwrap(), [7; 64]);
    });
}

pub fn a_use_that_another_threads_launch_overtakes_is_not_forgotten<R: Rig>(rig: &R) {
    let pool = rig.pool(4 * BLOCK);
    let [(mut lane, a), (_side, b)] = [(); 2].map(|()| rig.lane(&pool));
    let [mut input, mut output] = [(); 2].map(|()| rig.filled(&lane, BLOCK, 0));
    let (graph, ()) = capture(rig, &mut lane, |_| output.copy_from(&a, &input).unwrap());
    let address = input.address_mut(&b).unwrap();
    rig.on_new_thread(true, || graph.launch(&a).unwrap());
    rig.synchronize(&a);
    let gate = rig.hold(&b);
    rig.write_raw(&b, address, BLOCK, 7);
    graph.launch(&a).unwrap();
    rig.check(&a, output.as_view(), 7);
    rig.open(gate);
}

pub fn every_launch_follows_the_replays_of_a_callers_graph<R: Rig>(rig: &R) {
    for is_captured_first in [false, true] {
        let pool = rig.pool(4 * BLOCK);
        let [(mut lane, a), (side, b)] = [(); 2].map(|()| rig.lane(&pool));
        let (mut x, mut output) = (rig.filled(&side, BLOCK, 0), rig.filled(&lane, BLOCK, 0));
        let fill = |x: &mut Bytes<R>| rig.capture(&b, || rig.write(&b, x.as_view_mut(), 7));
        let early = is_captured_first.then(|| fill(&mut x));
        let (graph, ()) = capture(rig, &mut lane, |_| output.copy_from(&a, &x).unwrap());
        let theirs = early.unwrap_or_else(|| fill(&mut x));
        for _ in 0..2 {
            let gate = rig.hold(&b);
            rig.launch(&theirs, &b);
            graph.launch(&a).unwrap();
            rig.check(&a, output.as_view(), 7);
            rig.open(gate);
            rig.synchronize(&a);
        }
    }
}

pub fn a_launch_follows_the_last_owner_of_pages_that_a_buffer_grew_into<R: Rig>(rig: &R) {
    let pool = rig.pool(4 * BLOCK);
    let [(mut lane, a), (_side, b)] = [(); 2].map(|()| rig.lane(&pool));
    let mut cache = lane.alloc_growable::<u8>(BLOCK, 4 * BLOCK).unwrap();
    // It stands for a kernel that reads its length from the device.
    let body = |_: &mut _| rig.write_raw(&a, cache.address_mut(&a).unwrap(), 2 * BLOCK, 9);
    let (graph, ()) = capture(rig, &mut lane, body);
    let old = rig.filled(&lane, 3 * BLOCK, 1);
    let gate = rig.hold(&a);
    rig.check(&a, old.as_view(), 1);
    drop(old);
    cache.grow_to(2 * BLOCK).unwrap();
    graph.launch(&b).unwrap();
    rig.open(gate);
}

pub fn a_value_that_only_graphs_have_written_is_no_scratch<R: Rig>(rig: &R) {
    for is_returned in [false, true] {
        let pool = rig.pool(8 * BLOCK);
        let ((mut lane, a), group) = (rig.lane(&pool), pool.graph_group().unwrap());
        let mut output = rig.filled(&lane, BLOCK, 0);
        let mut early = (!is_returned).then(|| lane.alloc::<u8>(BLOCK).unwrap());
        let write = |lane: &mut Lane<R::Driver>| {
            let mut value = early.take().map_or_else(|| lane.alloc(BLOCK), Ok)?;
            value.fill(&a, 1).map(|()| Some(value))
        };
        let (writer, mut value) = lane.capture_in(group, write).unwrap();
        writer.launch(&a).unwrap();
        rig.synchronize(&a);
        drop(writer);
        let read = |lane: &mut Lane<R::Driver>| {
            output.copy_from(&a, &value.take().unwrap())?;
            lane.alloc::<u8>(BLOCK)?.fill(&a, 9)
        };
        let (reader, ()) = lane.capture_in(group, read).unwrap();
        for _ in 0..2 {
            reader.launch(&a).unwrap();
            rig.check(&a, output.as_view(), 1);
        }
    }
}

pub fn a_body_may_close_the_lane_that_captures<R: Rig>(rig: &R) {
    let pool = rig.pool(4 * BLOCK);
    let ((mut lane, _a), b, c) = (rig.lane(&pool), rig.stream(), rig.stream());
    let (_graph, (_x, gate)) = capture(rig, &mut lane, |lane| {
        *lane = pool.lane(&b).unwrap();
        let mut x = pool.lane(&c).unwrap().alloc::<u8>(BLOCK).unwrap();
        let gate = rig.hold(&c);
        rig.write(&c, x.as_view_mut(), 1);
        rig.check(&b, x.as_view(), 1);
        (x, gate)
    });
    rig.open(gate);
}

fn a_fill_by_address_needs_the_graph_to_hold_its_buffer_for_writing<R: Rig>(rig: &R) {
    let (mut lane, stream) = rig.lane(&rig.pool(2 * MIB));
    let (mut x, driver) = (rig.filled(&lane, 256, 1), rig.driver());
    let address = x.address(&stream).unwrap();
    // SAFETY: the buffer outlives each launch.
    let fill = || unsafe { driver.fill(address, 256, 2, driver.locate(&stream).0) };
    let fill = || entered(&driver, fill).map_err(Error::from);
    let refusal = Some(Error::UnheldMemory { address, bytes: 256, is_written: true });
    assert_eq!(lane.capture(|_| fill()).err(), refusal);
    assert_eq!(lane.capture(|_| x.address(&stream).and_then(|_| fill())).err(), refusal);
    let (graph, ()) = lane.capture(|_| x.address_mut(&stream).and_then(|_| fill())).unwrap();
    graph.launch(&stream).unwrap();
    rig.check(&stream, x.as_view(), 2);
}
