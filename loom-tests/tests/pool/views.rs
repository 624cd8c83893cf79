//! Quarantines, sweeps and views, against the threads that they share a lane with.

use cupool::{Lane, Pool};
use cupool_loom_tests::*;

/// A view of the first and last of three pages, and the buffer between them.
fn view_of_two_pages(lane: &Lane<Device>) -> (Bytes, Bytes) {
    let [first, middle, last] = [(); 3].map(|()| written(lane, PAGE));
    drop((first, last));
    (written(lane, 2 * PAGE), middle)
}

/// Three lanes. The first has freed a page that the last is still reading, on a device that is held.
fn quarantine_a_page(device: &Device, pool: &Pool<Device>) -> [Lane<Device>; 3] {
    let [home, thief, reader] = [1, 2, 3].map(|n| pool.lane(&device.stream(n)).unwrap());
    let buffer = written(&home, PAGE);
    device.hold();
    read(&buffer, reader.stream());
    drop(buffer);
    [home, thief, reader]
}

/// The lane may free the block from its quarantine while the other's miss is taking it out.
#[test]
fn a_lanes_own_reclaim_against_a_steal_from_its_quarantine() {
    explore_device(|device| {
        let pool = builder(device, 1).build().unwrap();
        let [home, thief, _reader] = quarantine_a_page(device, &pool);
        let other = spawn(move || {
            _ = thief.alloc(PAGE).map(|mut buffer| write(&mut buffer, thief.stream()));
            thief
        });
        device.release();
        if let Ok(mut buffer) = home.try_alloc(PAGE) {
            write(&mut buffer, home.stream());
        }
        other.join().unwrap();
        assert_whole(&home);
    });
}

/// The block may go from the quarantine to the heap between the search's looks at the two.
#[test]
fn a_lanes_own_reclaim_hides_nothing_from_a_search() {
    explore_device(|device| {
        let pool = builder(device, 1).build().unwrap();
        let [home, thief, _reader] = quarantine_a_page(device, &pool);
        let other = spawn(move || (written(&thief, PAGE), thief));
        device.release();
        assert!(home.try_alloc::<u8>(2 * PAGE).is_err());
        other.join().unwrap();
    });
}

/// The tick of a batch must be later than the read of a block that is freed into it meanwhile.
#[test]
fn fencing_a_batch_against_a_remote_free() {
    explore_device(|device| {
        let pool = builder(device, 1).build().unwrap();
        let [home, reader] = [1, 2].map(|n| pool.lane(&device.stream(n)).unwrap());
        let [early, late] = [(); 2].map(|()| written(&home, PAGE / 2));
        read(&early, reader.stream());
        drop(early);
        let other = spawn(move || (read(&late, reader.stream()), drop(late), reader));
        let taken = [(); 2].map(|()| home.try_alloc(PAGE / 2));
        taken.into_iter().flatten().for_each(|mut it| write(&mut it, home.stream()));
        other.join().unwrap();
        assert_whole(&home);
    });
}

/// The other stream gets the same view again, or a hole of its pages, behind the work on it.
#[test]
fn a_views_free_against_another_lanes_miss() {
    explore_device(|device| {
        let pool = builder(device, 3).build().unwrap();
        let [home, thief] = [1, 2].map(|n| pool.lane(&device.stream(n)).unwrap());
        let (mut view, middle) = view_of_two_pages(&home);
        device.hold();
        let stream = home.stream().clone();
        let other = spawn(move || write(&mut view, &stream));
        if let Ok(mut buffer) = thief.alloc(2 * PAGE) {
            write(&mut buffer, thief.stream());
        }
        other.join().unwrap();
        drop(middle);
        assert_whole(&home);
    });
}

#[test]
fn a_views_free_against_a_trim() {
    explore_device(|device| {
        let pool = builder(device, 3).build().unwrap();
        let home = pool.lane(&device.stream(1)).unwrap();
        let (mut view, middle) = view_of_two_pages(&home);
        let stream = home.stream().clone();
        let other = spawn(move || write(&mut view, &stream));
        pool.trim_to(0).unwrap();
        other.join().unwrap();
        drop(middle);
        assert_whole(&home);
    });
}

/// Both want the lane's one free page.
#[test]
fn growing_a_buffer_against_its_lanes_allocation() {
    explore_device(|device| {
        let pool = builder(device, 2).build().unwrap();
        let home = pool.lane(&device.stream(1)).unwrap();
        let (mut growable, stream) =
            (home.alloc_growable::<u8>(PAGE, 2 * PAGE).unwrap(), home.stream().clone());
        written(&home, PAGE);
        let other = spawn(move || (growable.grow_to(2 * PAGE).is_ok(), growable));
        let taken = home.try_alloc::<u8>(PAGE).ok();
        let (has_grown, growable) = other.join().unwrap();
        assert_ne!(has_grown, taken.is_some(), "exactly one of them gets the page");
        write(&mut growable.into_buffer(), &stream);
        drop(taken);
        assert_whole(&home);
    });
}

#[test]
fn a_dump_against_frees_that_merge_the_blocks_it_stopped_at() {
    explore_device(|device| {
        let pool = builder(device, 1).build().unwrap();
        let home = pool.lane(&device.stream(1)).unwrap();
        let [first, second, _third] = [(); 3].map(|()| home.alloc::<u8>(PAGE / 4).unwrap());
        let other = spawn(move || pool.dump().unwrap());
        drop((first, second));
        let _again = home.alloc::<u8>(PAGE / 2).unwrap();
        let blocks = other.join().unwrap().blocks;
        assert!(blocks.windows(2).all(|pair| pair[0].address + pair[0].bytes == pair[1].address));
        assert_eq!(blocks.iter().map(|block| block.bytes).sum::<u64>(), PAGE as u64);
    });
}
