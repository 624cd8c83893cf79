//! A pool that falls asleep or wakes while another thread uses it. The device fails a model on work
//! that touches unmapped memory, and on an unmap under work.

use cupool::{Backing, Error};
use cupool_loom_tests::*;

#[track_caller]
fn unless_asleep<T>(result: Result<T, Error>) -> Option<T> {
    result.inspect_err(|error| assert_eq!(*error, Error::Asleep)).ok()
}

/// The copy is refused, or has finished before the contents are saved.
#[test]
fn sleep_against_a_copy() {
    explore_device(|device| {
        let pool = builder(device, 1).build().unwrap();
        let pinned = builder(device, 1).backing(Backing::Pinned).build().unwrap();
        let (lane, keep_in) = (lane_on(&pool, 1), lane_on(&pinned, 2));
        let [mut to, from] = [(); 2].map(|()| lane.alloc::<u8>(PAGE / 2).unwrap());
        let other = spawn(move || (unless_asleep(to.copy_from(from.stream(), &from)), to, from));
        assert_eq!(pool.sleep(Some(&keep_in)), Ok(PAGE as u64));
        other.join().unwrap();
    });
}

/// The miss is refused, or its new page goes back with the rest.
#[test]
fn sleep_against_a_miss() {
    explore_device(|device| {
        let pool = builder(device, 1).build().unwrap();
        let lane = lane_on(&pool, 1);
        let other = spawn(move || (unless_asleep(lane.alloc::<u8>(PAGE)), lane));
        pool.sleep(None).unwrap();
        let _kept = other.join().unwrap();
        assert_eq!(device.mappings(), 0);
    });
}

/// A page that the sleep has found in use must stay for the wake to fill, even once it is free.
#[test]
fn sleep_against_a_drop_and_a_trim() {
    explore_device(|device| {
        let pool = builder(device, 1).build().unwrap();
        let (buffer, clone) = (written(&lane_on(&pool, 1), PAGE), pool.clone());
        let other = spawn(move || (drop(buffer), clone.trim_to(0).unwrap(), clone));
        pool.sleep(None).unwrap();
        other.join().unwrap();
        assert_eq!(device.mappings(), 0);
        pool.wake().unwrap();
        assert_whole(&lane_on(&pool, 1));
    });
}

/// The fill is refused, or comes after the wake's own.
#[test]
fn wake_against_a_fill() {
    explore_device(|device| {
        let pool = builder(device, 1).build().unwrap();
        let lane = lane_on(&pool, 1);
        let (mut buffer, stream) = (written(&lane, PAGE), lane.stream().clone());
        pool.sleep(None).unwrap();
        let other = spawn(move || (unless_asleep(buffer.zero(&stream)), buffer));
        pool.wake().unwrap();
        other.join().unwrap();
    });
}

#[test]
fn sleep_against_sleep() {
    explore_device(|device| {
        let pool = builder(device, 1).build().unwrap();
        let (_buffer, clone) = (written(&lane_on(&pool, 1), PAGE), pool.clone());
        let other = spawn(move || (clone.sleep(None), clone));
        let results = [pool.sleep(None), other.join().unwrap().0];
        assert_ne!(results[0].is_ok(), results[1].is_ok(), "exactly one of them puts it to sleep");
        assert!(pool.is_asleep());
    });
}

/// A pool that says that it is awake refuses no use.
#[test]
fn wake_against_a_thread_that_polls_for_it() {
    explore_device(|device| {
        let pool = builder(device, 1).build().unwrap();
        let lane = lane_on(&pool, 1);
        let (mut buffer, stream, clone) =
            (written(&lane, PAGE), lane.stream().clone(), pool.clone());
        pool.sleep(None).unwrap();
        let other = spawn(move || {
            if !clone.is_asleep() {
                buffer.zero(&stream).unwrap();
            }
            (buffer, clone)
        });
        pool.wake().unwrap();
        other.join().unwrap();
    });
}
