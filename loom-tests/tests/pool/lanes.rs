//! Threads that meet in a lane's heaps.

use std::sync::Arc;

use cupool::{Action, Backing, Error, Recorder};
use cupool_loom_tests::*;

/// A warm allocation that may find nothing.
fn try_written(lane: &cupool::Lane<Device>, bytes: usize) -> Option<Bytes> {
    let mut buffer =
        lane.try_alloc(bytes).inspect_err(|e| assert_eq!(*e, Error::WouldBlock)).ok()?;
    write(&mut buffer, lane.stream());
    Some(buffer)
}

#[test]
fn return_against_drain() {
    explore_device(|device| {
        let lane = builder(device, 1).build().unwrap().lane(&device.stream(1)).unwrap();
        let (halves, stream) = ([(); 2].map(|()| written(&lane, PAGE / 2)), device.stream(1));
        let other =
            spawn(move || halves.into_iter().for_each(|mut half| write(&mut half, &stream)));
        let taken = [(); 2].map(|()| try_written(&lane, PAGE / 2));
        other.join().unwrap();
        drop(taken);
        assert_whole(&lane);
    });
}

#[test]
fn inline_free_against_allocate() {
    explore_device(|device| {
        let lane = builder(device, 1).fixed().build().unwrap().lane(&device.stream(1)).unwrap();
        drop(written(&lane, PAGE));
        let [mut first, second] = [(); 2].map(|()| written(&lane, PAGE / 2));
        let stream = Arc::clone(lane.stream());
        let owner = spawn(move || (try_written(&lane, PAGE / 2), lane));
        write(&mut first, &stream);
        drop((first, second));
        let (taken, lane) = owner.join().unwrap();
        drop(taken);
        assert_whole(&lane);
    });
}

/// The miss may find the free inside its heaps, and must then wait for it.
fn inline_free_against_miss(device: &Device, backing: Backing) {
    let pool = builder(device, 3).backing(backing).build().unwrap();
    let lane = pool.lane(&device.stream(1)).unwrap();
    let [first, second] = [(); 2].map(|()| written(&lane, PAGE));
    drop(first);
    let owner = spawn(move || (written(&lane, 2 * PAGE), lane));
    drop(second);
    let (taken, lane) = owner.join().unwrap();
    drop(taken);
    assert_whole(&lane);
}

#[test]
fn inline_free_against_a_miss_that_moves_pages() {
    explore_device(|device| inline_free_against_miss(device, Backing::Virtual));
}

#[test]
fn inline_free_against_a_miss_that_releases_segments() {
    explore_device(|device| inline_free_against_miss(device, Backing::Plain));
}

/// There is room for both, so neither may fail.
fn take_against_owner(device: &Device, is_busy: bool) {
    let pool = builder(device, 2).build().unwrap();
    let [owner, taker] = [1, 2].map(|number| pool.lane(&device.stream(number)).unwrap());
    drop(written(&owner, 2 * PAGE));
    if is_busy {
        device.hold();
    }
    let other = spawn(move || (written(&taker, PAGE), taker));
    drop(written(&owner, PAGE));
    drop(other.join().unwrap());
    assert_whole(&owner);
}

#[test]
fn taking_from_a_lane_against_its_owner() {
    explore_device(|device| take_against_owner(device, false));
}

#[test]
fn taking_from_a_busy_lane_against_its_owner() {
    explore_device(|device| take_against_owner(device, true));
}

/// One of the owner's two pages is always free, though not the one that `take` is looking at.
fn against_a_load_that_changes_lanes<T: Send + 'static>(
    pool: cupool::Builder<Device>,
    take: fn(&cupool::Lane<Device>) -> T,
) {
    let pool = pool.build().unwrap();
    let stream = pool.driver().stream(1);
    let [first, second, taker] = [(); 3].map(|()| pool.lane(&stream).unwrap());
    let owners = [first, second];
    let [mut held, _] = owners.each_ref().map(|lane| lane.alloc::<u8>(PAGE).ok());
    let other = spawn(move || (take(&taker), taker));
    for turn in [1, 0] {
        drop(held);
        held = owners[turn].try_alloc(PAGE).ok();
        loom::thread::yield_now();
    }
    drop((other.join().unwrap(), held));
}

fn child_of(lane: &cupool::Lane<Device>) -> cupool::Pool<Device> {
    lane.pool().child("child", PAGE as u64).pages(4).build().unwrap()
}

#[test]
fn taking_against_a_load_that_changes_lanes() {
    explore_device(|device| {
        let take = |lane: &cupool::Lane<Device>| lane.alloc::<u8>(PAGE).unwrap();
        against_a_load_that_changes_lanes(builder(device, 2).fixed(), take);
    });
}

#[test]
fn lending_budget_against_a_load_that_changes_lanes() {
    explore_device(|device| against_a_load_that_changes_lanes(builder(device, 2), child_of));
}

#[test]
fn moving_a_lanes_pages_against_its_owner() {
    explore_device(|device| {
        let pool = builder(device, 4).build().unwrap();
        let [owner, taker] = [1, 2].map(|n| pool.lane(&device.stream(n)).unwrap());
        let [a, kept, b, c] = [(); 4].map(|()| written(&owner, PAGE));
        drop((a, b, c));
        device.hold();
        let other = spawn(move || (written(&taker, 2 * PAGE), taker));
        let second = written(&owner, PAGE);
        drop((other.join().unwrap(), kept, second));
        assert_whole(&owner);
    });
}

#[test]
fn trim_against_allocate() {
    explore_device(|device| {
        let pool = builder(device, 2).build().unwrap();
        let lane = pool.lane(&device.stream(1)).unwrap();
        drop(written(&lane, 2 * PAGE));
        let other = spawn(move || pool.trim_to(0).unwrap());
        drop(written(&lane, PAGE));
        other.join().unwrap();
        assert_whole(&lane);
    });
}

#[test]
fn lending_to_a_child_against_allocate() {
    explore_device(|device| {
        let pool = builder(device, 2).fixed().build().unwrap();
        let (lane, stream) = (pool.lane(&device.stream(1)).unwrap(), device.stream(2));
        drop(written(&lane, 2 * PAGE));
        let other = spawn(move || {
            let child = pool.child("child", PAGE as u64).pages(4).build().unwrap();
            written(&child.lane(&stream).unwrap(), PAGE);
        });
        drop(written(&lane, PAGE));
        other.join().unwrap();
        assert_whole(&lane);
    });
}

#[test]
fn statistics_against_opening_a_lane() {
    explore_device(|device| {
        let pool = builder(device, 1).build().unwrap();
        let (reader, stream) = (pool.clone(), device.stream(1));
        let other = spawn(move || assert!(reader.stats().allocations <= 1));
        written(&pool.lane(&stream).unwrap(), PAGE);
        other.join().unwrap();
    });
}

#[test]
fn recording_against_draining_the_recorder() {
    explore_device(|device| {
        let recorder = Arc::new(Recorder::new(2));
        let pool = builder(device, 1).recorder(recorder.clone()).build().unwrap();
        let lane = pool.lane(&device.stream(1)).unwrap();
        let buffers = [written(&lane, 1), written(&lane, 2)];
        let mut rows = Vec::new();
        let mut drain = || {
            recorder.drain(|row| {
                rows.push((row.action, row.bytes));
                Ok::<_, ()>(())
            })
        };
        drain().unwrap();
        let other = spawn(move || drop(buffers));
        drain().unwrap();
        other.join().unwrap();
        drain().unwrap();
        assert_eq!(rows[2..], [(Action::Free, 1), (Action::Free, 2)]);
    });
}
