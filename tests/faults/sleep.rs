//! Driver calls that fail while a pool falls asleep or wakes.

use cupool::Error;
use cupool::sim::Fault;

use super::{BUDGET, assert_whole, builder, device};

#[test]
fn a_page_that_the_driver_does_not_take_back_serves_the_wake() {
    let sim = device();
    let pool = builder(&sim).fixed().build().unwrap();
    sim.inject(Fault::nth(0).of("release_page").for_good());
    assert!(matches!(pool.sleep(None), Err(Error::Driver(_))) && pool.is_asleep());
    pool.wake().unwrap();
    assert_eq!(sim.used_bytes(), BUDGET as u64);
    sim.heal();
    assert_whole(&sim, pool, BUDGET);
}
