//! The pool never invalidates a capture.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::thread;

use cupool::driver::RawStream;
use cupool::sim::CaptureMode;
use cupool::{Backing, Driver, DriverError, Error, Limit, Pool};
use cupool_testkit::out_of_memory;

use crate::rig::{MIB, PATIENCE, Rig, Stream};

scenarios!(
    housekeeping_during_capture,
    housekeeping_during_capture_on_plain_memory,
    housekeeping_during_capture_on_the_drivers_pool,
    housekeeping_during_capture_on_pinned_memory,
    housekeeping_races_with_captures_that_come_and_go,
    a_wait_for_an_event_that_a_capture_swallowed_is_refused,
    a_capture_does_not_wait_for_busy_memory,
    the_drivers_pool_does_not_grow_in_a_capture,
    a_prefetch_is_left_out_of_a_capture,
    a_capture_gives_no_bools_that_only_a_replay_would_zero,
    the_per_thread_stream_can_be_captured,
    a_per_thread_capture_is_noticed_under_another_context,
);

const BLOCK: usize = 4 * MIB;

/// Opens a lane, allocates, grows, drops, trims and closes the lane.
fn housekeeping<R: Rig>(rig: &R, pool: &Pool<R::Driver>, stream: &Arc<Stream<R>>) {
    let (lane, growths) = (pool.lane(stream).unwrap(), pool.stats().growths);
    let large = lane.alloc::<u8>(pool.stats().reserved_bytes as usize + MIB).unwrap();
    rig.check(stream, rig.filled(&lane, 1000, 2).as_view(), 2);
    assert!(pool.stats().growths > growths);
    drop(large);
    rig.let_run();
    pool.reclaim().unwrap();
    pool.trim().unwrap();
    pool.dump().unwrap();
}

fn housekeeping_on<R: Rig>(rig: &R, backing: Backing) {
    let (b, legacy) = (rig.stream(), rig.borrow(RawStream::LEGACY));
    let streams = [rig.stream(), rig.blocking_stream()];
    let modes = [CaptureMode::Global, CaptureMode::ThreadLocal, CaptureMode::Relaxed];
    for (a, mode) in streams.iter().flat_map(|a| modes.map(|mode| (a, mode))) {
        let pool = rig.builder(512 * MIB).backing(backing).build().unwrap();
        let [lane, on_legacy] = [a, &legacy].map(|stream| pool.lane(stream).unwrap());
        let mut x = lane.alloc::<u8>(MIB).unwrap();
        // Free memory that the pool could have only by fencing A, or the legacy stream.
        drop([&lane, &on_legacy].map(|lane| rig.filled(lane, MIB, 0)));
        let (graph, ()) = rig.capture_in(mode, a, || {
            rig.write(a, x.as_view_mut(), 1);
            housekeeping(rig, &pool, &b);
            rig.on_new_thread(true, || housekeeping(rig, &pool, &b));
            housekeeping(rig, &rig.builder(BLOCK).backing(backing).build().unwrap(), &b);
            drop(on_legacy);
        });
        rig.launch(&graph, a);
        rig.check(a, x.as_view(), 1);
    }
}

fn housekeeping_during_capture<R: Rig>(rig: &R) {
    housekeeping_on(rig, Backing::Virtual);
}

fn housekeeping_during_capture_on_plain_memory<R: Rig>(rig: &R) {
    housekeeping_on(rig, Backing::Plain);
}

fn housekeeping_during_capture_on_the_drivers_pool<R: Rig>(rig: &R) {
    housekeeping_on(rig, Backing::DriverPool);
}

fn housekeeping_during_capture_on_pinned_memory<R: Rig>(rig: &R) {
    housekeeping_on(rig, Backing::Pinned);
}

/// Another thread fences A all the time, so some of its events land inside a capture.
fn housekeeping_races_with_captures_that_come_and_go<R: Rig>(rig: &R) {
    let pool = rig.pool(64 * MIB);
    let (lane, a) = rig.lane(&pool);
    let mut x = lane.alloc::<u8>(4096).unwrap();
    let done = AtomicBool::new(false);
    thread::scope(|scope| {
        let capturer = scope.spawn(|| {
            for value in (0..=255).cycle().take(if R::SIMULATED { 100 } else { 2000 }) {
                drop(rig.filled(&lane, BLOCK, value));
                let graph = rig.capture(&a, || rig.write(&a, x.as_view_mut(), value));
                rig.launch(&graph, &a);
                rig.check(&a, x.as_view(), value);
                rig.finish(&a);
            }
        });
        scope.spawn(|| {
            // Relaxed: the flag publishes nothing.
            while !done.load(Ordering::Relaxed) {
                pool.trim_to(u64::MAX).unwrap();
                thread::yield_now();
            }
        });
        let outcome = capturer.join();
        done.store(true, Ordering::Relaxed);
        outcome.unwrap();
    });
}

/// The pool orders streams with no query between the record and the wait, so it relies on this to
/// learn that a whole capture came and went around the record.
fn a_wait_for_an_event_that_a_capture_swallowed_is_refused<R: Rig>(rig: &R) {
    let (a, b) = (rig.stream(), rig.stream());
    let [captured, waiting] = [&a, &b].map(|stream| rig.driver().locate(stream).0);
    let event = rig.call(|driver| driver.create_event()).unwrap();
    // SAFETY: the event and the streams are alive.
    let record = || rig.call(|driver| unsafe { driver.record_event(event, captured) }).unwrap();
    record();
    let _graph = rig.capture(&a, record);
    // SAFETY: as above.
    let refusal = rig.call(|driver| unsafe { driver.wait_event(waiting, event) }).unwrap_err();
    assert_eq!(refusal.code, DriverError::INVALID_VALUE);
    // SAFETY: as above, and the event is not used again.
    rig.call(|driver| unsafe { driver.destroy_event(event) }).unwrap();
    rig.finish(&b);
}

fn a_capture_does_not_wait_for_busy_memory<R: Rig>(rig: &R) {
    let pool = rig.pool(BLOCK);
    let ((lane, a), (busy, b)) = (rig.lane(&pool), rig.lane(&pool));
    let gate = rig.hold(&b);
    drop(rig.filled(&busy, BLOCK, 1));
    let graph = rig.capture(&a, || {
        assert_eq!(out_of_memory(lane.alloc::<u8>(BLOCK)).limit, Limit::Pending);
        rig.open_soon(gate);
        let mut x = lane.alloc_wait(BLOCK, PATIENCE).unwrap();
        rig.write(&a, x.as_view_mut(), 2);
    });
    rig.launch(&graph, &a);
}

fn the_drivers_pool_does_not_grow_in_a_capture<R: Rig>(rig: &R) {
    let builder = rig.builder(4 * BLOCK).backing(Backing::DriverPool).reserve(BLOCK as u64);
    let (lane, stream) = rig.lane(&builder.build().unwrap());
    let graph = rig.capture(&stream, || {
        let x = rig.filled(&lane, BLOCK, 1);
        assert_eq!(out_of_memory(lane.alloc::<u8>(BLOCK)).limit, Limit::Capture);
        rig.check(&stream, x.as_view(), 1);
    });
    rig.launch(&graph, &stream);
}

fn a_prefetch_is_left_out_of_a_capture<R: Rig>(rig: &R) {
    let (lane, stream) = rig.lane(&rig.builder(MIB).backing(Backing::Managed).build().unwrap());
    let graph = rig.capture(&stream, || {
        let x = rig.filled(&lane, 4096, 1);
        x.prefetch(&stream, false).unwrap();
        rig.check(&stream, x.as_view(), 1);
    });
    rig.launch(&graph, &stream);
}

fn a_capture_gives_no_bools_that_only_a_replay_would_zero<R: Rig>(rig: &R) {
    let (lane, stream) = rig.lane(&rig.pool(BLOCK));
    drop(rig.filled(&lane, 4, 7));
    let _graph = rig.capture(&stream, || {
        assert!(matches!(lane.alloc_zeros::<bool>(4), Err(Error::Invalid(_))));
        lane.alloc_zeros::<u8>(4).unwrap();
    });
    assert_eq!(lane.alloc_zeros::<bool>(4).unwrap().to_vec(&stream).unwrap(), [false; 4]);
}

fn the_per_thread_stream_can_be_captured<R: Rig>(rig: &R) {
    let (pool, stream, b) = (rig.pool(16 * BLOCK), rig.borrow(RawStream::PER_THREAD), rig.stream());
    let lane = pool.lane(&stream).unwrap();
    drop(rig.filled(&lane, 2 * BLOCK, 0));
    let graph = rig.capture(&stream, || {
        rig.check(&stream, rig.filled(&lane, BLOCK, 1).as_view(), 1);
        rig.on_new_thread(true, || housekeeping(rig, &pool, &b));
    });
    let y = rig.filled(&lane, BLOCK, 2);
    rig.launch(&graph, &stream);
    rig.check(&stream, y.as_view(), 2);
}

fn a_per_thread_capture_is_noticed_under_another_context<R: Rig>(rig: &R) {
    let (other, stream) = (rig.other_context(), rig.borrow(RawStream::PER_THREAD));
    let lane = rig.pool(BLOCK).lane(&stream).unwrap();
    let mut x = lane.alloc::<u8>(BLOCK).unwrap();
    let _graph = rig.capture(&stream, || {
        let address = other.call(|_| x.address_mut(&stream)).unwrap();
        rig.write_raw(&stream, address, BLOCK, 1);
    });
    drop(x);
    assert_eq!(out_of_memory(lane.alloc::<u8>(BLOCK)).graph_bytes, BLOCK as u64);
}
