//! How long another thread's work holds up a warm lane, in steps.

use cupool::sim::Sim;
use cupool::{Lane, MIB, Pool};
use cupool_progress_tests::longest_hold;

const BUDGET: u64 = 128 * MIB;

/// The most steps in a row of `work` at which a lane with so many holes cannot allocate.
fn hold_with(holes: usize, work: fn(&Pool<Sim>, &Lane<Sim>)) -> u64 {
    let sim = Sim::new(2 * BUDGET);
    let pool = Pool::builder(sim.clone()).budget(BUDGET).blocks(1 << 18).build().unwrap();
    let [warm, other] = [(); 2].map(|()| pool.lane(&sim.stream()).unwrap());
    let buffers: Vec<_> = (0..2 * holes).map(|_| warm.alloc::<u8>(256).unwrap()).collect();
    let _between_holes: Vec<_> = buffers.into_iter().skip(1).step_by(2).collect();
    // The lane has the rest of the budget too, so that a trim or a miss has something to take.
    drop(warm.alloc::<u8>((BUDGET - pool.stats().reserved_bytes) as usize).unwrap());
    longest_hold(move || warm.try_alloc::<u8>(256).is_err(), || work(&pool, &other))
}

#[track_caller]
fn assert_holes_do_not_matter(work: fn(&Pool<Sim>, &Lane<Sim>)) {
    let [few, many] = [1000, 100_000].map(|holes| hold_with(holes, work));
    assert!(few > 0, "the work never took the lane's claim");
    assert!(many <= 2 * few, "{few} steps with few holes, and {many} with many");
}

#[test]
fn a_trim_holds_a_lane_up_no_longer_for_its_holes() {
    assert_holes_do_not_matter(|pool, _| assert!(pool.trim_to(0).unwrap() > 0));
}

#[test]
fn a_miss_holds_a_lane_up_no_longer_for_its_holes() {
    assert_holes_do_not_matter(|_, lane| {
        let _half = lane.alloc::<u8>(BUDGET as usize / 2).unwrap();
        // A refusal has looked everywhere.
        lane.alloc::<u8>(BUDGET as usize / 2).unwrap_err();
    });
}

#[test]
fn a_dump_holds_a_lane_up_no_longer_for_its_holes() {
    assert_holes_do_not_matter(|pool, _| assert!(pool.dump().unwrap().blocks.len() > 1000));
}
