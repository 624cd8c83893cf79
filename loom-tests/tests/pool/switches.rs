//! Wakes that return early, and switches, against another thread. The device fails a model on a kernel that is
//! not ordered after a wake's copy, on work that touches unmapped memory, and on an unmap under work.

use cupool::{Backing, Error, Lane, Pool};
use cupool_loom_tests::*;

/// A lane for backups.
fn pinned(device: &Device) -> Lane<Device> {
    lane_on(&builder(device, 4).backing(Backing::Pinned).build().unwrap(), 2)
}

/// A child of `parent` with a page in use.
fn model(parent: &Pool<Device>) -> (Pool<Device>, Bytes) {
    let builder = parent.child("child", PAGE as u64).page_size(PAGE as u64);
    let pool = builder.blocks(8).lanes(1).graphs(1).pages(4).build().unwrap();
    let buffer = written(&lane_on(&pool, 1), PAGE);
    (pool, buffer)
}

/// The use waits for the copy on the device, or comes after the host's wait for it.
#[test]
fn a_use_against_the_end_of_a_queued_wake() {
    explore_device(|device| {
        let (pool, keep_in) = (builder(device, 1).build().unwrap(), pinned(device));
        let mut buffer = written(&lane_on(&pool, 1), PAGE);
        pool.sleep(Some(&keep_in)).unwrap();
        let (waking, stream) = (pool.begin_wake().unwrap(), buffer.stream().clone());
        let other = spawn(move || (write(&mut buffer, &stream), buffer));
        waking.finish().unwrap();
        other.join().unwrap();
    });
}

/// The use is refused, or finds the copy that it must wait for.
#[test]
fn a_use_against_the_start_of_a_queued_wake() {
    explore_device(|device| {
        let (pool, keep_in) = (builder(device, 1).build().unwrap(), pinned(device));
        let mut buffer = written(&lane_on(&pool, 1), PAGE);
        let stream = buffer.stream().clone();
        pool.sleep(Some(&keep_in)).unwrap();
        let other = spawn(move || (buffer.zero(&stream), buffer));
        let _waking = pool.begin_wake().unwrap();
        assert!(matches!(other.join().unwrap().0, Ok(()) | Err(Error::Asleep)));
    });
}

/// The family has room for the lingering page or for the parent's request, and so never serves both.
#[test]
fn a_shortage_that_takes_lingering_pages_against_their_pools_wake() {
    explore_device(|device| {
        let (parent, keep_in) = (builder(device, 2).build().unwrap(), pinned(device));
        let [(first, buffer), (second, _kept)] = [(); 2].map(|()| model(&parent));
        second.sleep(None).unwrap();
        first.switch_to(&second, Some(&keep_in)).unwrap();
        assert_eq!(first.stats().reserved_bytes, PAGE as u64, "no page lingers");
        let lane = lane_on(&parent, 3);
        let other = spawn(move || (lane.alloc_zeros::<u8>(PAGE), lane));
        let (woken, (taken, _lane)) = (first.wake(), other.join().unwrap());
        assert_ne!(woken.is_ok(), taken.is_ok(), "exactly one of them gets the page");
        drop(taken);
        first.wake().unwrap();
        read(&buffer, buffer.stream());
    });
}

/// Either switch may be refused, since the other call has one of its pools. Exactly one pool ends awake.
#[test]
fn two_opposite_switches() {
    explore_device(|device| {
        let parent = builder(device, 1).build().unwrap();
        let (second, second_buffer) = model(&parent);
        second.sleep(None).unwrap();
        let (first, first_buffer) = model(&parent);
        let (from, to) = (second.clone(), first.clone());
        let other = spawn(move || (from.switch_to(&to, None).map(drop), from, to));
        let results = [first.switch_to(&second, None).map(drop), other.join().unwrap().0];
        assert!(results.iter().all(|it| matches!(it, Ok(()) | Err(Error::Invalid(_)))));
        assert_ne!(first.is_asleep(), second.is_asleep());
        let buffer = if first.is_asleep() { &second_buffer } else { &first_buffer };
        read(buffer, buffer.stream());
    });
}
