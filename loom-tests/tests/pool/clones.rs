//! Threads that allocate through clones of one lane.

use cupool_loom_tests::*;

/// The heap has room for both, so neither may miss.
#[test]
fn allocate_against_a_clones_allocate() {
    explore_device(|device| {
        let lane = lane_on(&builder(device, 1).build().unwrap(), 1);
        drop([(); 2].map(|()| lane.alloc::<u8>(PAGE / 2).unwrap()));
        let (clone, misses) = (lane.clone(), lane.stats().misses);
        let other = spawn(move || (written(&clone, PAGE / 2), clone));
        let _buffers = (written(&lane, PAGE / 2), other.join().unwrap());
        assert_eq!(lane.stats().misses, misses);
    });
}

/// The page that the miss adds to the heap is the miss's own.
#[test]
fn try_allocate_against_a_clones_miss() {
    explore_device(|device| {
        let lane = lane_on(&builder(device, 1).build().unwrap(), 1);
        let clone = lane.clone();
        let other = spawn(move || (written(&clone, PAGE), clone));
        let taken = lane.try_alloc::<u8>(PAGE);
        let _kept = other.join().unwrap();
        assert!(taken.is_err());
    });
}

/// There is room for both, whichever is served first.
#[test]
fn miss_against_a_clones_miss() {
    explore_device(|device| {
        let lane = lane_on(&builder(device, 2).build().unwrap(), 1);
        let clone = lane.clone();
        let other = spawn(move || (written(&clone, PAGE), clone));
        let _buffers = (written(&lane, PAGE), other.join().unwrap());
    });
}

/// Whichever goes last closes the lane, and must then count the buffer.
#[test]
fn allocate_and_drop_against_a_clones_drop() {
    explore_device(|device| {
        let pool = builder(device, 1).lanes(1).build().unwrap();
        let lane = lane_on(&pool, 1);
        drop(written(&lane, PAGE));
        let clone = lane.clone();
        let other = spawn(move || clone.try_alloc::<u8>(PAGE).unwrap());
        drop(lane);
        drop(other.join().unwrap());
        // The pool has room for one lane, so this shows that the first has closed.
        drop(lane_on(&pool, 1));
        pool.close().unwrap();
    });
}
