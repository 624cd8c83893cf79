//! Memory that passes between a parent and its children. The device fails a model in which two owners'
//! kernels meet on a byte with no order between them, or in which a page is unmapped under a kernel.

use cupool::{Error, Lane, Pool};
use cupool_loom_tests::*;

const PAGE_BYTES: u64 = PAGE as u64;

/// A fixed parent gives its children leases, and a growing one with no free memory gives them credit.
fn fixed(device: &Device, pages: usize) -> Pool<Device> {
    builder(device, pages).fixed().build().unwrap()
}

fn growing(device: &Device, pages: usize) -> Pool<Device> {
    builder(device, pages).build().unwrap()
}

/// The lane, on the stream with this number, of a new child that may have all of its parent's budget.
fn child(parent: &Pool<Device>, number: usize, floor_pages: u64) -> Lane<Device> {
    let builder =
        parent.child("child", parent.stats().budget_bytes).floor(floor_pages * PAGE_BYTES);
    let builder = builder.page_size(PAGE_BYTES).blocks(32).lanes(3).graphs(1).pages(16);
    lane_on(&builder.build().unwrap(), number)
}

/// A written buffer of so many pages, unless the family has no memory for it.
#[track_caller]
fn unless_short(lane: &Lane<Device>, pages: usize) -> Option<Bytes> {
    let mut buffer = match lane.alloc(pages * PAGE) {
        Err(Error::OutOfMemory(_)) => return None,
        result => result.unwrap(),
    };
    write(&mut buffer, lane.stream());
    Some(buffer)
}

/// Each child has spent its floor, and asks for one more page. The loser keeps its floor.
fn two_short_siblings(parent: Pool<Device>) {
    let [one, two] = [1, 2].map(|number| child(&parent, number, 1));
    let floors = [&one, &two].map(|lane| written(lane, PAGE));
    let other = spawn(move || (unless_short(&two, 1), two));
    let (first, (second, two)) = (unless_short(&one, 1), other.join().unwrap());
    assert_ne!(first.is_some(), second.is_some(), "exactly one of them gets the last page");
    drop(floors);
    let _floors = [&one, &two].map(|lane| written(lane, PAGE));
}

#[test]
fn two_siblings_for_a_fixed_parents_last_page() {
    explore_device(|device| two_short_siblings(fixed(device, 3)));
}

#[test]
fn two_siblings_for_a_growing_parents_last_page() {
    explore_device(|device| two_short_siblings(growing(device, 3)));
}

/// The victim has both pages free, and the asker wants both. One of them is the victim's floor.
fn recall_against_the_floor(parent: Pool<Device>) {
    let (victim, asker) = (child(&parent, 1, 1), child(&parent, 2, 0));
    drop(written(&victim, 2 * PAGE));
    let other = spawn(move || (written(&victim, PAGE), victim));
    let buffers = [(); 2].map(|()| unless_short(&asker, 1));
    other.join().unwrap();
    assert!(buffers.iter().any(Option::is_none));
}

#[test]
fn recalling_a_lease_against_an_allocation_within_the_floor() {
    explore_device(|device| recall_against_the_floor(fixed(device, 2)));
}

#[test]
fn recalling_credit_against_an_allocation_within_the_floor() {
    explore_device(|device| recall_against_the_floor(growing(device, 2)));
}

/// No work finishes, so the page can pass only behind the relay streams, which must cover the victim's last kernel.
#[test]
fn a_busy_recall_against_the_victims_reuse_and_free() {
    explore_device(|device| {
        let parent = fixed(device, 1);
        let [victim, asker] = [1, 2].map(|number| child(&parent, number, 0));
        device.hold();
        drop(written(&victim, PAGE));
        let other = spawn(move || {
            if let Ok(mut buffer) = victim.try_alloc(PAGE) {
                write(&mut buffer, victim.stream());
            }
            victim
        });
        drop(unless_short(&asker, 1));
        let _victim = other.join().unwrap();
        written(&asker, PAGE);
        device.release();
    });
}

/// A fixed parent of one page, and two children with no floor. The first child has used that page and freed it.
fn victim_with_the_only_page(device: &Device) -> (Pool<Device>, [Lane<Device>; 2]) {
    let parent = fixed(device, 1);
    let lanes = [1, 2].map(|number| child(&parent, number, 0));
    drop(written(&lanes[0], PAGE));
    (parent, lanes)
}

/// The teardown runs on whichever thread has the last reference, and the page reaches the parent once.
#[test]
fn a_recall_against_the_victims_drop() {
    explore_device(|device| {
        let (_parent, [victim, asker]) = victim_with_the_only_page(device);
        let other = spawn(move || drop(victim));
        drop(unless_short(&asker, 1));
        other.join().unwrap();
        assert_whole(&asker);
    });
}

/// A shortage that is looking in a child is no user of it.
#[test]
fn a_recall_against_closing_the_victim() {
    explore_device(|device| {
        let (_parent, [lane, asker]) = victim_with_the_only_page(device);
        let victim = lane.pool();
        drop(lane);
        let other = spawn(move || victim.close());
        drop(unless_short(&asker, 1));
        assert_eq!(other.join().unwrap(), Ok(()));
        assert_whole(&asker);
    });
}

/// The free page goes to the sibling or to the driver, and the wake finds its share again in either case.
#[test]
fn a_recall_against_the_victims_sleep() {
    explore_device(|device| {
        let (_parent, [victim, asker]) = victim_with_the_only_page(device);
        let other = spawn(move || (victim.pool().sleep(None).unwrap(), victim));
        drop(unless_short(&asker, 1));
        let (_, victim) = other.join().unwrap();
        assert_whole(&asker);
        victim.pool().wake().unwrap();
        assert_whole(&victim);
    });
}

/// The sleeper's floor is its own again after the wake, unless the sibling is using that page.
#[test]
fn a_wake_against_a_siblings_borrowing() {
    explore_device(|device| {
        let parent = growing(device, 1);
        let (sleeper, asker) = (child(&parent, 1, 1), child(&parent, 2, 0));
        let _weights = written(&sleeper, PAGE);
        sleeper.pool().sleep(None).unwrap();
        let other = spawn(move || (unless_short(&asker, 1), asker));
        let (woken, (buffer, _asker)) = (sleeper.pool().wake(), other.join().unwrap());
        assert_ne!(woken.is_ok(), buffer.is_some(), "exactly one of them gets the page");
    });
}

/// A child that is short gives its free memory back. The parent may have waited for the device already,
/// and must then not get a page with a later kernel on it, which it would evict.
#[test]
fn a_busy_repayment_against_the_parents_sleep() {
    explore_device(|device| {
        let parent = fixed(device, 2);
        let lane = child(&parent, 1, 0);
        device.slow_down();
        let mut buffer = lane.alloc(PAGE).unwrap();
        let other = spawn(move || {
            write(&mut buffer, lane.stream());
            drop(buffer);
            (unless_short(&lane, 2), lane)
        });
        parent.sleep(None).unwrap();
        let _kept = other.join().unwrap();
        device.release();
    });
}

#[test]
fn raising_a_floor_against_a_siblings_borrowing() {
    explore_device(|device| {
        let parent = fixed(device, 1);
        let [raised, asker] = [1, 2].map(|number| child(&parent, number, 0));
        let other = spawn(move || (unless_short(&asker, 1), asker));
        let result = raised.pool().set_floor(PAGE_BYTES);
        let (buffer, _asker) = other.join().unwrap();
        assert_ne!(result.is_ok(), buffer.is_some(), "exactly one of them gets the page");
        assert_eq!(unless_short(&raised, 1).is_some(), result.is_ok());
    });
}

#[test]
fn lowering_a_budget_against_the_childs_own_borrowing() {
    explore_device(|device| {
        let parent = fixed(device, 2);
        let lane = child(&parent, 1, 0);
        let pool = lane.pool();
        let other = spawn(move || (unless_short(&lane, 2), lane));
        let (result, (buffer, _lane)) = (pool.set_budget(PAGE_BYTES), other.join().unwrap());
        assert_ne!(result.is_ok(), buffer.is_some(), "exactly one of them has its way");
        assert!(parent.stats().child_bytes <= pool.stats().budget_bytes);
    });
}

/// A growth that is under way keeps only the credit that it spends.
#[test]
fn lowering_a_budget_against_a_growth_within_it() {
    explore_device(|device| {
        let parent = growing(device, 2);
        let lane = child(&parent, 1, 2);
        let pool = lane.pool();
        let other = spawn(move || (written(&lane, PAGE), lane));
        pool.set_budget(PAGE_BYTES).unwrap();
        let _kept = other.join().unwrap();
        assert_eq!(parent.stats().child_bytes, PAGE_BYTES);
    });
}

/// The handle's drop gives back the free memory, while the buffer's may begin the teardown.
fn last_handle_against_last_buffer(parent: Pool<Device>) {
    let lane = child(&parent, 1, 2);
    let buffer = written(&lane, PAGE);
    drop(written(&lane, PAGE));
    let other = spawn(move || drop(buffer));
    drop(lane);
    other.join().unwrap();
    assert_eq!(parent.stats().child_bytes, 0);
    assert_whole(&lane_on(&parent, 2));
}

#[test]
fn last_handle_against_last_buffer_below_a_fixed_parent() {
    explore_device_within(1, |device| last_handle_against_last_buffer(fixed(device, 2)));
}

#[test]
fn last_handle_against_last_buffer_below_a_growing_parent() {
    explore_device_within(1, |device| last_handle_against_last_buffer(growing(device, 2)));
}
