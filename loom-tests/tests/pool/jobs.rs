//! Jobs, which create and release pages outside the pool's lock, and the shelf.

use cupool::Pool;
use cupool_loom_tests::*;

/// A pool of four ordinary pages, in which a block of all four lies on one large page.
fn pool_with_large_pages(device: &Device) -> Pool<Device> {
    let builder = Pool::builder(device.clone()).budget(4 * PAGE as u64).huge_from(1);
    builder.blocks(32).lanes(3).graphs(1).pages(16).build().unwrap()
}

/// Each growth sees the whole budget's room, and only one may be staged at a time.
#[test]
fn two_lanes_grow_at_once_into_a_budget_for_both() {
    explore_device(|device| {
        let pool = builder(device, 2).build().unwrap();
        let [one, two] = [1, 2].map(|number| lane_on(&pool, number));
        let other = spawn(move || written(&two, PAGE));
        let buffers = (written(&one, PAGE), other.join().unwrap());
        assert_eq!(pool.stats().reserved_bytes, 2 * PAGE as u64);
        drop(buffers);
        assert_whole(&one);
    });
}

/// While the trim's job runs, the page is neither free memory nor back with the driver.
#[test]
fn a_page_on_its_way_back_to_the_driver_causes_no_refusal() {
    explore_device(|device| {
        let pool = builder(device, 1).build().unwrap();
        let (lane, trimmer) = (lane_on(&pool, 1), pool.clone());
        drop(written(&lane, PAGE));
        let other = spawn(move || trimmer.trim_to(0).unwrap());
        drop(written(&lane, PAGE));
        other.join().unwrap();
        assert_whole(&lane);
    });
}

/// The pool is over its limit, so the pages that a split has out do not show as room in the budget.
#[test]
fn pages_that_are_being_split_cause_no_refusal() {
    explore_device(|device| {
        let pool = pool_with_large_pages(device);
        let [one, two] = [1, 2].map(|number| lane_on(&pool, number));
        drop(one.alloc::<u8>(4 * PAGE).unwrap());
        pool.set_limit(0).unwrap();
        let other = spawn(move || written(&two, PAGE));
        let _buffers = (written(&one, PAGE), other.join().unwrap());
    });
}

/// The lane may take its block back from the shelf while the other's miss is taking it away to split it.
#[test]
fn a_reuse_from_the_shelf_against_a_split() {
    explore_device(|device| {
        let pool = pool_with_large_pages(device);
        let [home, thief] = [1, 2].map(|number| lane_on(&pool, number));
        drop(written(&home, 4 * PAGE));
        assert_eq!(pool.stats().pages_used, 1);
        let other = spawn(move || {
            _ = thief.alloc(PAGE).map(|mut buffer| write(&mut buffer, thief.stream()));
        });
        if let Ok(mut buffer) = home.try_alloc(4 * PAGE) {
            write(&mut buffer, home.stream());
        }
        other.join().unwrap();
        assert_whole(&home);
    });
}
