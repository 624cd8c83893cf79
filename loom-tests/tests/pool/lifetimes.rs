//! Lanes and pools that end while other threads hold their buffers. Each model must end with all
//! memory back at the device, and none of it under a kernel.

use std::sync::Arc;

use cupool::{Error, Lane};
use cupool_loom_tests::*;
use loom::cell::UnsafeCell;

#[test]
fn last_buffer_against_the_pools_drop() {
    explore_device(|device| {
        let pool = builder(device, 1).build().unwrap();
        let (lane, stream) = (pool.lane(&device.stream(1)).unwrap(), device.stream(1));
        let mut buffer = written(&lane, PAGE);
        let other = spawn(move || write(&mut buffer, &stream));
        drop((lane, pool));
        other.join().unwrap();
    });
}

#[test]
fn last_buffer_against_last_buffer() {
    explore_device(|device| {
        let lane = builder(device, 1).build().unwrap().lane(&device.stream(1)).unwrap();
        let ([mut first, second], stream) = ([(); 2].map(|()| written(&lane, 1)), device.stream(1));
        drop(lane);
        let other = spawn(move || write(&mut first, &stream));
        drop(second);
        other.join().unwrap();
    });
}

fn inline_free_against_closing(lane: Lane<Device>) {
    let buffers = [(); 2].map(|()| written(&lane, 1));
    let other = spawn(move || drop(lane));
    drop(buffers);
    other.join().unwrap();
}

#[test]
fn inline_free_against_closing_the_lane() {
    explore_device(|device| {
        let pool = builder(device, 1).build().unwrap();
        inline_free_against_closing(lane_on(&pool, 1));
    });
}

/// That drop also gives back the pool's free memory, which is too many steps for two preemptions.
#[test]
fn inline_free_against_the_last_handles_drop() {
    explore_device_within(1, |device| {
        let lane = lane_on(&builder(device, 1).build().unwrap(), 1);
        inline_free_against_closing(lane);
    });
}

#[test]
fn free_against_reopening_the_lane() {
    explore_device(|device| {
        let (pool, stream) = (builder(device, 1).build().unwrap(), device.stream(1));
        let lane = pool.lane(&stream).unwrap();
        let buffers = [(); 2].map(|()| written(&lane, 1));
        drop(lane);
        let other = spawn(move || drop(buffers));
        let lane = pool.lane(&stream).unwrap();
        other.join().unwrap();
        assert_whole(&lane);
        drop(lane);
        pool.close().unwrap();
    });
}

/// A value of the caller's that the pool drops, with a cell that shows what that is ordered after.
struct Witness(Arc<UnsafeCell<()>>);

// SAFETY: loom checks every access to the cell.
unsafe impl Send for Witness {}
// SAFETY: as above.
unsafe impl Sync for Witness {}

impl Drop for Witness {
    fn drop(&mut self) {
        self.0.with_mut(|_| ());
    }
}

/// Two witnesses of one cell.
#[allow(clippy::arc_with_non_send_sync, reason = "`Witness` is what crosses threads")]
fn witnesses() -> [Witness; 2] {
    let cell = Arc::new(UnsafeCell::new(()));
    [Witness(Arc::clone(&cell)), Witness(cell)]
}

fn end_against_a_clone(device: &Device, end: fn(cupool::Pool<Device>)) {
    let [inside, outside] = witnesses();
    let pool = builder(&device.owning(inside), 1).build().unwrap();
    let clone = pool.clone();
    let other = spawn(move || drop((outside, clone)));
    end(pool);
    other.join().unwrap();
}

#[test]
fn drop_against_a_clones_drop() {
    explore_device(|device| end_against_a_clone(device, drop));
}

#[test]
fn close_against_a_clones_drop() {
    explore_device(|device| {
        end_against_a_clone(device, |pool| {
            // The last clone's drop takes a second reference, to give back the free memory.
            assert!(matches!(pool.close(), Ok(()) | Err(Error::InUse { handles: 1 | 2, .. })));
        });
    });
}

/// The lane lets go of its stream only after the empty buffer's last use of it.
#[test]
fn empty_buffer_against_retiring_its_lane() {
    explore_device(|device| {
        let pool = builder(device, 1).build().unwrap();
        let [inside, outside] = witnesses();
        let empty = pool.lane(&device.stream_owning(1, inside)).unwrap().alloc::<u8>(0).unwrap();
        let other = spawn(move || drop((outside, empty)));
        pool.reclaim().unwrap();
        other.join().unwrap();
    });
}

/// The list either has the child, and then keeps it alive, or finds that its teardown has begun.
#[test]
fn listing_children_against_a_childs_drop() {
    explore_device(|device| {
        let pool = builder(device, 1).build().unwrap();
        let child = pool.child("child", PAGE as u64).pages(4).fixed().build().unwrap();
        let other = spawn(move || drop(child));
        for child in pool.children().unwrap() {
            assert_eq!((child.name(), device.mappings()), ("child", 1));
        }
        other.join().unwrap();
        assert!(pool.children().unwrap().is_empty());
    });
}

/// A thread that only counts a child never keeps it, so its budget is back when its drop returns.
#[test]
fn totals_against_a_childs_drop() {
    explore_device(|device| {
        let pool = builder(device, 1).build().unwrap();
        let child = pool.child("child", PAGE as u64).pages(4).fixed().build().unwrap();
        let clone = pool.clone();
        let other = spawn(move || (clone.total_stats().unwrap().reserved_bytes, clone));
        drop(child);
        assert_eq!((pool.stats().child_bytes, device.mappings()), (0, 0));
        assert!([0, PAGE as u64].contains(&other.join().unwrap().0));
    });
}
