//! Buffers on several streams, and every kind of stream.

use std::sync::{Arc, mpsc};
use std::thread;

use cupool::driver::RawStream;
use cupool::{Backing, Driver, Error, Pool};

use crate::rig::{Bytes, MIB, Rig, Stream};

scenarios!(
    a_freed_block_is_reused_at_once_on_its_stream,
    side_stream_read_by_a_kernel,
    side_stream_read_by_a_copy,
    side_stream_read_by_raw_address,
    a_declaration_outlasts_later_writes,
    side_stream_read_on_every_backing,
    side_stream_read_between_all_kinds_of_stream,
    a_first_use_elsewhere_follows_the_blocks_last_owner,
    conflicting_uses_are_ordered,
    readers_do_not_wait_for_one_another,
    split_views_go_to_two_streams,
    a_buffer_is_read_on_more_than_64_streams,
    a_stream_with_no_lane_is_refused_or_waited_for,
    a_reader_may_leave_before_the_buffer_drops,
    per_thread_streams_are_told_apart,
    per_thread_stream_of_a_thread_that_has_exited,
    a_per_thread_lane_may_change_threads,
    recycled_handle_of_an_owned_stream,
    recycled_handle_of_a_borrowed_stream,
);

/// Each pool here has room for one such block, so that the next must reuse its bytes.
const BLOCK: usize = 4 * MIB;

fn a_freed_block_is_reused_at_once_on_its_stream<R: Rig>(rig: &R) {
    let pool = rig.pool(BLOCK);
    let (lane, stream) = rig.lane(&pool);
    let address = lane.alloc::<u8>(BLOCK).unwrap().address(&stream).unwrap();
    let (misses, _gate) = (pool.stats().misses, rig.hold(&stream));
    for value in 0..10 {
        let x = rig.filled(&lane, BLOCK, value);
        rig.check(&stream, x.as_view(), value);
        assert_eq!(x.address(&stream), Ok(address));
    }
    assert_eq!(pool.stats().misses, misses);
}

/// B is held with a read queued, while A frees the block and overwrites its successor.
fn side_stream_read<R: Rig>(
    rig: &R,
    pool: &Pool<R::Driver>,
    [a, b]: [&Arc<Stream<R>>; 2],
    read: impl FnOnce(&Bytes<R>),
) {
    let (lane, _side) = (pool.lane(a).unwrap(), pool.lane(b).unwrap());
    let x = rig.filled(&lane, BLOCK, 1);
    rig.finish(a);
    let gate = rig.hold(b);
    read(&x);
    drop(x);
    let y = rig.filled(&lane, BLOCK, 2);
    rig.open(gate);
    rig.check(a, y.as_view(), 2);
}

pub fn side_stream_read_by_a_kernel<R: Rig>(rig: &R) {
    let (a, b) = (rig.stream(), rig.stream());
    side_stream_read(rig, &rig.pool(BLOCK), [&a, &b], |x| rig.check(&b, x.as_view(), 1));
}

fn side_stream_read_by_a_copy<R: Rig>(rig: &R) {
    let ((other, b), a) = (rig.lane(&rig.pool(BLOCK)), rig.stream());
    let mut copy = other.alloc::<u8>(BLOCK).unwrap();
    side_stream_read(rig, &rig.pool(BLOCK), [&a, &b], |x| copy.copy_from(&b, x).unwrap());
    rig.check(&b, copy.as_view(), 1);
}

pub fn side_stream_read_by_raw_address<R: Rig>(rig: &R) {
    let (a, b) = (rig.stream(), rig.stream());
    side_stream_read(rig, &rig.pool(BLOCK), [&a, &b], |x| {
        let address = x.address(&a).unwrap();
        // A declaration covers what is queued up to the drop, so it may come first.
        x.declare(&b).unwrap();
        rig.check_raw(&b, address, BLOCK, 1);
    });
}

fn a_declaration_outlasts_later_writes<R: Rig>(rig: &R) {
    let pool = rig.pool(BLOCK);
    let [(lane, a), (_b, b), (_c, c)] = [(); 3].map(|()| rig.lane(&pool));
    for writer in [&a, &c] {
        let mut x = lane.alloc::<u8>(BLOCK).unwrap();
        x.declare(&b).unwrap();
        rig.write(writer, x.as_view_mut(), 1);
        rig.finish(writer);
        let gate = rig.hold(&b);
        rig.check_raw(&b, x.address(writer).unwrap(), BLOCK, 1);
        drop(x);
        rig.filled(&lane, BLOCK, 2);
        rig.open(gate);
    }
}

fn side_stream_read_on_every_backing<R: Rig>(rig: &R) {
    let (a, b) = (rig.stream(), rig.stream());
    for backing in [Backing::Virtual, Backing::Plain, Backing::DriverPool] {
        for builder in [rig.builder(BLOCK), rig.builder(BLOCK).fixed()] {
            let pool = builder.backing(backing).build().unwrap();
            side_stream_read(rig, &pool, [&a, &b], |x| rig.check(&b, x.as_view(), 1));
        }
    }
}

fn side_stream_read_between_all_kinds_of_stream<R: Rig>(rig: &R) {
    let owner = rig.stream();
    let handles = [RawStream::LEGACY, RawStream::PER_THREAD, rig.driver().locate(&owner).0];
    let mut kinds = vec![rig.stream(), rig.blocking_stream()];
    kinds.extend(handles.map(|handle| rig.borrow(handle)));
    for a in &kinds {
        for b in kinds.iter().filter(|b| !Arc::ptr_eq(a, b)) {
            side_stream_read(rig, &rig.pool(BLOCK), [a, b], |x| rig.check(b, x.as_view(), 1));
        }
    }
}

pub fn a_first_use_elsewhere_follows_the_blocks_last_owner<R: Rig>(rig: &R) {
    let pool = rig.pool(BLOCK);
    let ((lane, a), (_side, b)) = (rig.lane(&pool), rig.lane(&pool));
    let gate = rig.hold(&a);
    drop(rig.filled(&lane, BLOCK, 1));
    let mut x = lane.alloc::<u8>(BLOCK).unwrap();
    rig.write(&b, x.as_view_mut(), 2);
    rig.open(gate);
    rig.finish(&a);
    rig.check(&b, x.as_view(), 2);
}

pub fn conflicting_uses_are_ordered<R: Rig>(rig: &R) {
    let pool = rig.pool(BLOCK);
    let [(lane, a), (_b, b), (_c, c)] = [(); 3].map(|()| rig.lane(&pool));
    let mut x = rig.filled(&lane, BLOCK, 0);
    for held in [&a, &b, &c] {
        let gate = rig.hold(held);
        rig.write(&a, x.as_view_mut(), 1);
        rig.check(&b, x.as_view(), 1);
        rig.check(&c, x.as_view(), 1);
        rig.write(&c, x.as_view_mut(), 2);
        rig.write(&b, x.slice_mut(..MIB).unwrap(), 3);
        rig.check(&a, x.slice(..MIB).unwrap(), 3);
        rig.check(&c, x.slice(..MIB).unwrap(), 3);
        rig.check(&a, x.slice(MIB..).unwrap(), 2);
        rig.open(gate);
    }
}

fn readers_do_not_wait_for_one_another<R: Rig>(rig: &R) {
    let pool = rig.pool(BLOCK);
    let [(lane, a), (_b, b), (_c, c)] = [(); 3].map(|()| rig.lane(&pool));
    let weights = rig.filled(&lane, BLOCK, 1);
    let _gate = rig.hold(&b);
    for stream in [&b, &c, &a, &b, &c] {
        rig.check(stream, weights.as_view(), 1);
    }
    rig.finish(&c);
    rig.finish(&a);
}

pub fn split_views_go_to_two_streams<R: Rig>(rig: &R) {
    let pool = rig.pool(BLOCK);
    let [(lane, a), (_b, b), (_c, c)] = [(); 3].map(|()| rig.lane(&pool));
    for held in [&b, &c] {
        let mut x = rig.filled(&lane, BLOCK, 0);
        let gate = rig.hold(held);
        let (mut low, mut high) = x.split_at_mut(MIB).unwrap();
        // Both addresses are taken before either kernel is queued.
        let (low_address, high_address) = (low.address_mut(&b), high.address_mut(&c));
        rig.write_raw(&b, low_address.unwrap(), MIB, 1);
        rig.write_raw(&c, high_address.unwrap(), BLOCK - MIB, 2);
        rig.check(&a, x.slice(..MIB).unwrap(), 1);
        rig.check(&a, x.slice(MIB..).unwrap(), 2);
        rig.open(gate);
    }
}

pub fn a_buffer_is_read_on_more_than_64_streams<R: Rig>(rig: &R) {
    let pool = rig.pool(BLOCK);
    let lanes: Vec<_> = (0..70).map(|_| rig.lane(&pool)).collect();
    // Streams 64 apart share a bit in the pool's sets.
    for (home, held) in [(0, 64), (0, 69), (66, 2), (63, 1)] {
        let x = rig.filled(&lanes[home].0, BLOCK, 1);
        let gate = rig.hold(&lanes[held].1);
        lanes.iter().for_each(|(_, stream)| rig.check(stream, x.as_view(), 1));
        drop(x);
        drop(rig.filled(&lanes[home].0, BLOCK, 2));
        rig.open(gate);
    }
}

fn a_stream_with_no_lane_is_refused_or_waited_for<R: Rig>(rig: &R) {
    let (pool, stranger) = (rig.pool(BLOCK), rig.stream());
    let (lane, a) = rig.lane(&pool);
    let gate = rig.hold(&a);
    let mut x = rig.filled(&lane, BLOCK, 1);
    assert_eq!(x.address(&stranger), Err(Error::UnknownStream));
    assert_eq!(x.declare(&stranger), Err(Error::UnknownStream));
    rig.open_soon(gate);
    x.fill(&stranger, 2).unwrap();
    rig.check(&a, x.as_view(), 2);

    rig.open_soon(rig.hold(&stranger));
    x.fill(&stranger, 3).unwrap();
    drop(x);
    let y = rig.filled(&lane, BLOCK, 4);
    rig.finish(&stranger);
    rig.check(&a, y.as_view(), 4);
}

pub fn a_reader_may_leave_before_the_buffer_drops<R: Rig>(rig: &R) {
    let pool = rig.pool(BLOCK);
    let ((lane, a), (side, b)) = (rig.lane(&pool), rig.lane(&pool));
    let x = rig.filled(&lane, BLOCK, 1);
    let gate = rig.hold(&b);
    rig.check(&b, x.as_view(), 1);
    drop((side, b));
    pool.reclaim().unwrap();
    let _successor = rig.lane(&pool);
    drop(x);
    let y = rig.filled(&lane, BLOCK, 2);
    rig.open(gate);
    rig.check(&a, y.as_view(), 2);
}

fn per_thread_streams_are_told_apart<R: Rig>(rig: &R) {
    let (pool, stream) = (rig.pool(BLOCK), rig.borrow(RawStream::PER_THREAD));
    let lane = pool.lane(&stream).unwrap();
    rig.finish(&stream);
    thread::scope(|scope| {
        let ((send_gate, gate), (_stay, stays)) = (mpsc::channel(), mpsc::channel::<()>());
        let (pool, stream) = (&pool, &stream);
        scope.spawn(move || {
            let (lane, gate) = (pool.lane(stream).unwrap(), rig.hold(stream));
            drop(rig.filled(&lane, BLOCK, 1));
            send_gate.send(gate).unwrap();
            _ = stays.recv();
        });
        let gate = gate.recv().unwrap();
        let x = rig.filled(&lane, BLOCK, 2);
        rig.open(gate);
        rig.let_run();
        rig.check(stream, x.as_view(), 2);
    });
}

fn per_thread_stream_of_a_thread_that_has_exited<R: Rig>(rig: &R) {
    let (pool, stream) = (rig.pool(BLOCK), rig.borrow(RawStream::PER_THREAD));
    let mut orphan = None;
    rig.on_new_thread(true, || {
        let (lane, gate) = (pool.lane(&stream).unwrap(), rig.hold(&stream));
        orphan = Some(rig.filled(&lane, BLOCK, 1));
        // The driver may make an exiting thread wait for its stream.
        rig.open_soon(gate);
    });
    drop(orphan);
    let x = rig.filled(&pool.lane(&stream).unwrap(), BLOCK, 2);
    // SAFETY: the legacy stream always exists. It waits for the other thread's work too.
    rig.call(|driver| unsafe { driver.synchronize_stream(RawStream::LEGACY) }).unwrap();
    rig.check(&stream, x.as_view(), 2);
}

fn a_per_thread_lane_may_change_threads<R: Rig>(rig: &R) {
    let (pool, stream) = (rig.pool(BLOCK), rig.borrow(RawStream::PER_THREAD));
    let lane = pool.lane(&stream).unwrap();
    let gate = rig.hold(&stream);
    drop(rig.filled(&lane, BLOCK, 1));
    let mut x = None;
    rig.on_new_thread(true, || {
        x = Some(rig.filled(&lane, BLOCK, 2));
        rig.open(gate);
    });
    rig.check(&stream, x.unwrap().as_view(), 2);
}

pub fn recycled_handle_of_an_owned_stream<R: Rig>(rig: &R) {
    let pool = rig.pool(BLOCK);
    let (lane, stream) = rig.lane(&pool);
    let (handle, gate) = (rig.driver().locate(&stream).0, rig.hold(&stream));
    drop(rig.filled(&lane, BLOCK, 1));
    drop((lane, stream));
    let streams: Vec<_> = (0..4).map(|_| rig.stream()).collect();
    let heir = streams.iter().find(|stream| rig.driver().locate(stream).0 == handle);
    assert!(heir.is_some() || !R::SIMULATED, "the pool kept a stream that it has no use for");
    overwrite_and_check(rig, &pool, heir.unwrap_or(&streams[0]), gate);
}

pub fn recycled_handle_of_a_borrowed_stream<R: Rig>(rig: &R) {
    let (pool, create) = (rig.pool(BLOCK), || rig.call(Driver::create_stream).unwrap());
    let destroy = |stream: &Stream<R>| {
        // SAFETY: no more work is queued on the stream, which this scenario created.
        unsafe {
            pool.forget_stream(stream).unwrap();
            rig.call(|driver| driver.destroy_stream(driver.locate(stream).0)).unwrap();
        }
    };
    let first = rig.borrow(create());
    let gate = rig.hold(&first);
    let outliving = rig.filled(&pool.lane(&first).unwrap(), BLOCK, 1);
    destroy(&first);
    let heir = rig.borrow(create());
    let [old, new] = [&first, &heir].map(|stream| rig.driver().locate(stream).0);
    assert!(old == new || !R::SIMULATED, "the handle was not recycled");
    drop(outliving);
    overwrite_and_check(rig, &pool, &heir, gate);
    destroy(&heir);
}

fn overwrite_and_check<R: Rig>(
    rig: &R,
    pool: &Pool<R::Driver>,
    stream: &Arc<Stream<R>>,
    gate: R::Gate,
) {
    let x = rig.filled(&pool.lane(stream).unwrap(), BLOCK, 2);
    rig.open(gate);
    rig.let_run();
    rig.check(stream, x.as_view(), 2);
}

#[test]
fn reuse_on_one_stream_needs_no_event() {
    crate::rig::simulated::run(|rig| {
        let (lane, _) = rig.lane(&rig.pool(BLOCK));
        rig.filled(&lane, BLOCK, 0);
        let calls = rig.sim.total_calls();
        (1..10).for_each(|value| drop(rig.filled(&lane, BLOCK, value)));
        assert_eq!(rig.sim.total_calls(), calls);
    });
}
