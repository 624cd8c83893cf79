//! Driver calls that fail while large pages are made, split and released.

use cupool::sim::{Fault, Sim};
use cupool::{Error, Pool};

use crate::{PAGE, assert_whole};

const BUDGET: usize = 24 * PAGE;

fn tour(sim: &Sim, pool: &Pool<Sim>) -> Result<(), Error> {
    let lane = pool.lane(&sim.stream())?;
    drop(lane.alloc_zeros::<u8>(20 * PAGE + 256)?);
    sim.synchronize();
    let mut kept = lane.alloc::<u8>(PAGE)?;
    kept.upload(lane.stream(), &[7; PAGE])?;
    lane.alloc_growable::<u8>(4 * PAGE, BUDGET)?.grow_to(23 * PAGE)?;
    sim.synchronize();
    pool.trim_to(0)?;
    assert_eq!(kept.to_vec(lane.stream())?[PAGE - 1], 7);
    Ok(())
}

#[test]
fn each_call_of_a_tour_of_large_pages_fails_once_and_for_good() {
    let start = || {
        let sim = Sim::new(2 * BUDGET as u64);
        let builder = Pool::builder(sim.clone()).budget(BUDGET as u64).huge_from(8 * PAGE as u64);
        (builder.blocks(64).build().unwrap(), sim)
    };
    let (pool, sim) = start();
    let before = sim.total_calls();
    tour(&sim, &pool).unwrap();
    assert!(sim.calls("create_page") > 16, "the tour splits no page");
    for (call, lasting) in (0..sim.total_calls() - before).flat_map(|it| [(it, false), (it, true)])
    {
        println!("call {call}, lasting {lasting}");
        let ((pool, sim), fault) = (start(), Fault::nth(call));
        sim.inject(if lasting { fault.for_good() } else { fault });
        assert!(tour(&sim, &pool).is_ok() || sim.faults_injected() > 0);
        sim.heal();
        pool.audit();
        assert_whole(&sim, pool, BUDGET);
    }
}
