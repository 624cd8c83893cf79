//! Threads that order streams and graphs at the same time.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use cupool::{Backing, Builder, Error, Lane, Pool};
use cupool_loom_tests::*;

/// Two threads use one buffer, which has a held write on stream 1.
fn two_visitors(device: &Device, first: fn(&Bytes, &Stream), second_stream: usize) {
    let pool = builder(device, 1).build().unwrap();
    let [home, own, other] = [1, 2, 3].map(|n| pool.lane(&device.stream(n)).unwrap());
    let second = Arc::clone([&own, &other][second_stream - 2].stream());
    let buffer = Arc::new(written(&home, PAGE / 2));
    // With one stream the race is for its wait, and the block's record is started beforehand.
    if second_stream == 2 {
        buffer.declare(other.stream()).unwrap();
    }
    // Streams that have visited before leave the race to the buffer's own record.
    let known = home.alloc::<u8>(1).unwrap();
    [own.stream(), &second].iter().for_each(|stream| known.declare(stream).unwrap());
    device.hold();
    let shared = Arc::clone(&buffer);
    let thread = spawn(move || read(&shared, &second));
    first(&buffer, own.stream());
    thread.join().unwrap();
    write(&mut Arc::into_inner(buffer).unwrap(), home.stream());
    device.release();
}

/// Both threads may start the block's record. It has so many words that two preemptions would give
/// 100,000 schedules.
#[test]
fn first_visit_against_a_reader_on_another_stream() {
    explore_device_within(1, |device| {
        two_visitors(device, |buffer, on| buffer.declare(on).unwrap(), 3)
    });
}

#[test]
fn reader_against_reader_on_the_same_stream() {
    explore_device(|device| two_visitors(device, read, 2));
}

#[test]
fn first_use_against_first_use_of_the_legacy_stream() {
    explore_device(|device| {
        let lane = builder(device, 1).build().unwrap().lane(&device.stream(1)).unwrap();
        let ([mut first, second], legacy) =
            ([PAGE / 2; 2].map(|bytes| written(&lane, bytes)), device.stream(0));
        device.hold();
        let other = spawn(move || (second.declare(&legacy).unwrap(), second));
        write(&mut first, &device.stream(0));
        drop(first);
        written(&lane, PAGE / 2);
        other.join().unwrap();
        device.release();
    });
}

/// Both threads record events on one stream, and each has another stream wait for its own.
fn two_fences(device: &Device, is_busy: bool) {
    let (pool, home) = (builder(device, 1).build().unwrap(), device.stream(1));
    let lanes = [home.clone(), device.stream(2), device.stream(3)].map(|s| pool.lane(&s).unwrap());
    let [first, second] = [(); 2].map(|()| lanes[0].alloc::<u8>(1).unwrap());
    if is_busy {
        device.hold();
    }
    let hand_over = |mut buffer: Bytes, to: &Arc<Stream>| {
        let (home, to) = (home.clone(), to.clone());
        move || [home, to].iter().for_each(|stream| write(&mut buffer, stream))
    };
    let other = spawn(hand_over(second, lanes[2].stream()));
    hand_over(first, lanes[1].stream())();
    other.join().unwrap();
    device.release();
}

#[test]
fn fence_against_fence_on_a_busy_stream() {
    explore_device(|device| two_fences(device, true));
}

#[test]
fn fence_against_fence_on_a_finished_stream() {
    explore_device(|device| two_fences(device, false));
}

/// The miss may find an event that the other thread has just recorded on the reader's stream, and
/// take it to be behind the read.
#[test]
fn reuse_against_an_event_that_another_thread_records() {
    explore_device(|device| {
        let pool = builder(device, 2).build().unwrap();
        let [home, reader, third] = [1, 2, 3].map(|n| pool.lane(&device.stream(n)).unwrap());
        let (buffer, unrelated) = (written(&home, PAGE), written(&reader, PAGE));
        let other = spawn(move || (read(&unrelated, third.stream()), unrelated, third));
        read(&buffer, reader.stream());
        drop(buffer);
        written(&home, PAGE);
        other.join().unwrap();
    });
}

/// The visit is either refused, or fenced before its block is reused.
fn visit_against_closing(device: &Device, is_same_object: bool) {
    let (pool, stream) = (builder(device, 1).build().unwrap(), device.stream(2));
    let (home, visited) = (pool.lane(&device.stream(1)).unwrap(), pool.lane(&stream).unwrap());
    let stream = if is_same_object { stream } else { device.stream(2) };
    // Loom cannot see the order that an `Arc`'s count gives, so this clone outlives the race.
    let (buffer, _clone) = (written(&home, PAGE), Arc::clone(&stream));
    device.hold();
    let other = spawn(move || {
        if let Ok(address) = buffer.address(&stream) {
            stream.kernel(address, buffer.bytes(), false);
        }
    });
    drop(visited);
    other.join().unwrap();
    written(&home, PAGE);
    device.release();
    drop((home, pool));
}

#[test]
fn visit_against_closing_the_visitors_lane() {
    explore_device(|device| visit_against_closing(device, true));
}

#[test]
fn borrowed_streams_visit_against_closing_its_lane() {
    explore_device(|device| visit_against_closing(device, false));
}

/// One thread opens a lane and visits with its stream, while the other finds that stream known.
fn visit_against_opening(device: &Device, is_same_object: bool) {
    let (pool, stream) = (builder(device, 1).build().unwrap(), device.stream(2));
    let home = pool.lane(&device.stream(1)).unwrap();
    let [mut first, second] = [(); 2].map(|()| home.alloc::<u8>(1).unwrap());
    let visitor = if is_same_object { stream.clone() } else { device.stream(2) };
    let other_visitor = visitor.clone();
    device.hold();
    let other = spawn(move || {
        let lane = pool.lane(&stream).unwrap();
        second.declare(&other_visitor).unwrap();
        (lane, second)
    });
    if let Ok(address) = first.address_mut(&visitor) {
        visitor.kernel(address, 1, true);
        write(&mut first, home.stream());
    }
    let _kept = other.join().unwrap();
    device.release();
}

#[test]
fn visit_against_opening_the_visitors_lane() {
    explore_device(|device| visit_against_opening(device, true));
}

#[test]
fn borrowed_streams_visit_against_opening_its_lane() {
    explore_device(|device| visit_against_opening(device, false));
}

#[test]
fn host_read_against_host_read() {
    explore_device(|device| {
        let pool = builder(device, 1).backing(Backing::Pinned).build().unwrap();
        let buffer = written(&pool.lane(&device.stream(1)).unwrap(), PAGE);
        let buffer = Arc::new(buffer.into_host().unwrap());
        let (shared, driver) = (Arc::clone(&buffer), device.clone());
        let read_on_host = move || {
            let address = shared.host_address().unwrap();
            driver.assert_finished(address..address + 1);
        };
        let other = spawn(read_on_host.clone());
        read_on_host();
        other.join().unwrap();
    });
}

/// The miss may learn from the other thread's query that the block's work has finished.
#[test]
fn reuse_of_pinned_memory_against_a_host_read() {
    explore_device(|device| {
        let pool = builder(device, 2).backing(Backing::Pinned).build().unwrap();
        let lane = pool.lane(&device.stream(1)).unwrap();
        let [freed, unrelated] = [(); 2].map(|()| written(&lane, PAGE));
        let (address, unrelated) =
            (freed.address(lane.stream()).unwrap(), unrelated.into_host().unwrap());
        let other = spawn(move || (unrelated.host_address().unwrap(), unrelated));
        drop(freed);
        let _reused = lane.alloc::<u8>(PAGE).unwrap();
        device.assert_finished(address..address + 1);
        other.join().unwrap();
    });
}

/// Asks for the whole page while another thread destroys the graph that holds it.
fn allocate_against_graph_release(device: &Device, lane: &Lane<Device>) {
    let driver = device.clone();
    let other = spawn(move || driver.destroy_graph());
    if let Ok(mut buffer) = lane.alloc(PAGE) {
        write(&mut buffer, lane.stream());
    }
    other.join().unwrap();
    assert_whole(lane);
}

#[test]
fn graph_release_against_allocate() {
    explore_device(|device| {
        let pool = builder(device, 1).build().unwrap();
        let lane = pool.lane(&device.stream(1)).unwrap();
        lane.stream().set_capturing(true);
        drop(written(&lane, PAGE));
        lane.stream().set_capturing(false);
        allocate_against_graph_release(device, &lane);
    });
}

/// The earlier graph's end makes the pool look at both, perhaps before the later one's is announced.
#[test]
fn graph_release_against_a_look_for_another_graph() {
    explore_device(|device| {
        let pool = builder(device, 1).graphs(2).build().unwrap();
        let [first, lane] = [1, 2].map(|n| pool.lane(&device.stream(n)).unwrap());
        first.stream().set_capturing(true);
        first.alloc::<u8>(PAGE / 2).unwrap();
        first.stream().set_capturing(false);
        lane.stream().set_capturing(true);
        drop(written(&lane, PAGE / 2));
        lane.stream().set_capturing(false);
        device.destroy_empty_graph();
        allocate_against_graph_release(device, &lane);
    });
}

/// The capture may begin and end at any point of the other thread's fence.
#[test]
fn capture_against_fencing_its_stream() {
    explore_device(|device| {
        let (pool, stream) = (builder(device, 1).build().unwrap(), device.stream(1));
        let [owner, taker] = [&stream, &device.stream(2)].map(|s| pool.lane(s).unwrap());
        drop(written(&owner, PAGE));
        device.hold();
        stream.set_capturing(false);
        let other = spawn(move || [true, false].map(|is_on| stream.set_capturing(is_on)));
        match taker.alloc(PAGE) {
            Ok(mut buffer) => write(&mut buffer, taker.stream()),
            Err(error) => assert!(error.is_pending(), "{error}"),
        }
        other.join().unwrap();
        assert_whole(&taker);
    });
}

/// One pool captures a stream, while another thread marks a buffer of a pinned pool there. Says whether
/// the capture ended during that record.
fn crashes_beside(device: &Device, pinned: fn(&Pool<Device>) -> Builder<Device>) -> bool {
    let (pool, stream) = (builder(device, 1).build().unwrap(), device.stream(1));
    let pinned = pinned(&pool).budget(PAGE as u64).blocks(32).lanes(3).graphs(1).pages(16);
    let (mut lane, host) =
        (pool.lane(&stream).unwrap(), pinned.build().unwrap().lane(&stream).unwrap());
    let mut staging = written(&host, PAGE);
    let other = spawn(move || (staging.mark(&stream), staging));
    let graph = lane.capture(|_| Ok::<_, Error>(())).unwrap();
    other.join().unwrap().0.unwrap();
    drop(graph);
    device.has_crashed()
}

#[test]
fn a_capture_does_not_end_during_a_companions_record() {
    explore_device(|device| assert!(!crashes_beside(device, |it| it.companion(Backing::Pinned))));
}

/// The control for the model above.
#[test]
fn a_capture_can_end_during_an_unrelated_pools_record() {
    static HAS_CRASHED: AtomicBool = AtomicBool::new(false);
    explore_device(|device| {
        let unrelated =
            |it: &Pool<Device>| Pool::builder(it.driver().clone()).backing(Backing::Pinned);
        // Relaxed, here and below: loom runs its models on the calling thread.
        HAS_CRASHED.fetch_or(crashes_beside(device, unrelated), Ordering::Relaxed);
    });
    assert!(HAS_CRASHED.load(Ordering::Relaxed));
}
