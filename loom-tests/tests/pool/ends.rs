//! Marks, pinned copies and a block's several owners, against another thread's use of that block.
//!
//! A use that ends too early shows only afterwards, when a later one waits for an event that stands
//! in front of its work.

use std::sync::Arc;

use cupool::{Backing, SharedBuffer};
use cupool_loom_tests::*;

type Shared = SharedBuffer<u8, Device>;

fn write_shared(buffer: &mut Shared, stream: &Stream) {
    stream.kernel(buffer.address_mut(stream).unwrap(), buffer.bytes(), true);
}

fn read_shared(buffer: &Shared, stream: &Stream) {
    stream.kernel(buffer.address(stream).unwrap(), buffer.bytes(), false);
}

/// The writer may have its address, and have yet to queue its work.
#[test]
fn mark_against_another_owners_write() {
    explore_device(|device| {
        let pool = builder(device, 1).build().unwrap();
        let [home, reader] = [1, 2].map(|n| lane_on(&pool, n));
        let mut storage = home.alloc::<u8>(PAGE).unwrap().share();
        write_shared(&mut storage.clone(), home.stream());
        device.hold();
        let (mut clone, stream) = (storage.clone(), home.stream().clone());
        let other = spawn(move || (write_shared(&mut clone, &stream), clone));
        storage.mark(home.stream()).unwrap();
        let _kept = other.join().unwrap();
        read_shared(&storage, reader.stream());
        device.release();
    });
}

/// One thread reads a buffer on its lane's stream, while another copies it to pinned memory.
fn pinned_copy_against_a_reader(device: &Device, is_copied_at_home: bool) {
    let pool = builder(device, 1).build().unwrap();
    let pinned = builder(device, 1).backing(Backing::Pinned).build().unwrap();
    let [home, side] = [1, 2].map(|n| lane_on(&pool, n));
    let stream = if is_copied_at_home { home.stream() } else { side.stream() };
    let mut staging = pinned.lane(stream).unwrap().alloc::<u8>(PAGE).unwrap();
    let source = Arc::new(home.alloc::<u8>(PAGE).unwrap());
    if is_copied_at_home {
        read(&source, side.stream());
    }
    device.hold();
    let (shared, home_stream) = (Arc::clone(&source), home.stream().clone());
    let other = spawn(move || read(&shared, &home_stream));
    staging.copy_from(stream, &*source).unwrap();
    other.join().unwrap();
    write(&mut Arc::into_inner(source).unwrap(), side.stream());
    device.release();
}

/// The copy's end and its mark must leave the other read open.
#[test]
fn pinned_copy_against_a_reader_on_its_stream() {
    explore_device(|device| pinned_copy_against_a_reader(device, true));
}

/// The copy starts the block's record, which the read may have missed.
#[test]
fn pinned_copy_against_a_read_that_goes_unrecorded() {
    explore_device(|device| pinned_copy_against_a_reader(device, false));
}

/// Neither write may have the pool forget the other, or go unrecorded.
#[test]
fn write_against_another_owners_write() {
    explore_device(|device| {
        let pool = builder(device, 1).build().unwrap();
        let [home, side] = [1, 2].map(|n| lane_on(&pool, n));
        let storage = home.alloc::<u8>(PAGE).unwrap().share();
        // This starts the block's record, which other models race for.
        storage.is_ready().unwrap();
        let [mut low, mut high] = [0..1, 1..2].map(|range| storage.narrow(range).unwrap());
        device.hold();
        let stream = side.stream().clone();
        let other = spawn(move || (high.zero(&stream).unwrap(), high));
        write_shared(&mut low, home.stream());
        let _kept = other.join().unwrap();
        [side, home].iter().for_each(|lane| read_shared(&storage, lane.stream()));
        device.release();
    });
}

/// On host memory the two fills would be a data race, were it not for the pool's lock on them.
#[test]
fn fill_against_another_owners_fill_on_host_memory() {
    explore_device(|device| {
        device.play_the_host();
        let lane = lane_on(&builder(device, 1).build().unwrap(), 0);
        let mut storage = lane.alloc::<u8>(PAGE).unwrap().share();
        storage.clone().zero(lane.stream()).unwrap();
        let (mut clone, stream) = (storage.clone(), lane.stream().clone());
        let other = spawn(move || (clone.zero(&stream).unwrap(), clone));
        storage.zero(lane.stream()).unwrap();
        other.join().unwrap();
    });
}
