//! Requests that must be refused, and what the refusal advises.

use cupool::sim::{Rule, Sim};
use cupool::{Backing, Checking, DriverError, GIB, Limit, MIB, Pool};

use crate::{Bench, assert_says, limit_of, mib};

#[test]
fn the_largest_requests_are_errors_with_guard_zones_too() {
    for checking in [Checking::Off, Checking::Guards, Checking::PassThrough] {
        let bench = Bench::new(|builder| builder.budget(u64::MAX).checking(checking));
        for (len, align) in [(1 << 47, 256), ((1 << 47) - 256, 256), (1 << 47, 1 << 40)] {
            assert_says(bench.lane.alloc_aligned::<u8>(len, align), &["out of memory"]);
        }
        bench.lane.alloc::<u8>(1).unwrap();
        bench.finish();
    }
    let pool = Pool::host().budget(MIB).checking(Checking::Guards).build().unwrap();
    assert_eq!(limit_of(pool.host_lane().unwrap().alloc::<u8>(1 << 47)), Limit::Budget);
}

#[test]
fn a_simulated_kernel_cannot_put_an_invalid_value_on_the_host() {
    let bench = Bench::new(|builder| builder);
    let (mut flags, mut on_host) = (bench.lane.alloc_zeros::<bool>(2).unwrap(), [true; 2]);
    bench.stream.write(flags.address_mut(&bench.stream).unwrap(), 1, 1);
    assert_eq!(flags.to_vec(&bench.stream).unwrap(), [true, false]);
    bench.stream.write(flags.address_mut(&bench.stream).unwrap(), 1, 2);
    assert_says(flags.to_vec(&bench.stream), &["valid"]);
    assert_says(flags.download(&bench.stream, &mut on_host), &["valid"]);
    assert_eq!(on_host, [true; 2]);
}

#[test]
fn a_copy_on_another_simulated_machine_is_an_error() {
    let bench = Bench::new(|builder| builder.backing(Backing::Pinned));
    let (x, far) = (bench.lane.alloc::<u8>(777).unwrap(), Sim::new(GIB));
    assert!(x.to_vec(&far.stream()).is_err());
    // The pool takes the other machine for another context, whose driver then refuses the address.
    assert_eq!(Vec::from_iter(far.violations().iter().map(|it| it.rule)), [Rule::BadAddress]);
}

#[test]
fn the_advice_on_fragmentation_suits_the_pool() {
    for (backing, is_fixed) in
        [(Backing::Virtual, false), (Backing::Virtual, true), (Backing::Pinned, true)]
    {
        let bench = Bench::new(|builder| {
            if is_fixed { builder.fixed() } else { builder }.backing(backing).budget(8 * MIB)
        });
        let mut halves: Vec<_> = (0..8).map(|_| bench.lane.alloc::<u8>(mib(1)).unwrap()).collect();
        halves.sort_by_key(|half| half.address(&bench.stream).unwrap());
        let _pins: Vec<_> = halves.into_iter().step_by(2).collect();
        bench.sim.synchronize();
        let refusal = bench.lane.alloc::<u8>(mib(3)).unwrap_err();
        assert_eq!(limit_of::<()>(Err(refusal)), Limit::Fragmentation);
        let suggests_virtual = refusal.to_string().contains("`Backing::Virtual`");
        assert_eq!(suggests_virtual, backing == Backing::Virtual && is_fixed, "{refusal}");
    }
}

#[test]
fn a_driver_error_has_its_name() {
    for (code, name) in
        [(2, "CUDA_ERROR_OUT_OF_MEMORY"), (904, "CUDA_ERROR_STREAM_CAPTURE_UNJOINED")]
    {
        assert_says::<()>(Err(DriverError { call: "cuAnything", code }.into()), &[name]);
    }
}

#[test]
fn a_fixed_pool_may_be_smaller_than_a_page() {
    let bench = Bench::new(|builder| builder.budget(2048).fixed());
    let halves = [(); 2].map(|()| bench.lane.alloc::<u8>(1024).unwrap());
    assert_eq!(limit_of(bench.lane.alloc::<u8>(1)), Limit::Budget);
    drop(halves);
    bench.finish();
}

#[cfg(unix)]
#[test]
fn a_forked_child_never_waits_for_a_thread_that_it_lacks() {
    use std::sync::atomic::{AtomicBool, Ordering};

    let (pool, is_done) = (Pool::host().budget(8 * MIB).build().unwrap(), AtomicBool::new(false));
    let lane = pool.host_lane().unwrap();
    let statuses = std::thread::scope(|scope| {
        // Relaxed, here and below: the flag publishes nothing.
        scope.spawn(|| {
            while !is_done.load(Ordering::Relaxed) {
                pool.trim().unwrap();
            }
        });
        let allocate = || assert_eq!(lane.alloc::<u8>(1).err(), Some(cupool::Error::Forked));
        let statuses = [(); 5].map(|()| cupool_testkit::fork::in_child(allocate));
        is_done.store(true, Ordering::Relaxed);
        statuses
    });
    assert_eq!(statuses, [0; 5]);
}

#[test]
fn a_pool_makes_do_with_few_addresses_or_names_the_setting() {
    let sim = Sim::new(64 * GIB).with_address_limit(6 * GIB);
    assert_says(Pool::builder(sim.clone()).budget(8 * GIB).build(), &["lower `Builder::budget`"]);
    let pool = Pool::builder(sim.clone()).build().unwrap();
    let budget_bytes = pool.stats().budget_bytes;
    assert!((3 * GIB..6 * GIB).contains(&budget_bytes), "{budget_bytes}");
    let lane = pool.lane(&sim.stream()).unwrap();
    lane.alloc_zeros::<u8>(budget_bytes as usize).unwrap();
    assert_says(lane.alloc_growable::<u8>(1, mib(8192)), &["lower `max_len`"]);
    drop((lane, pool));

    // A small pool leaves addresses for others, though it would like 256 times its budget.
    let pools = [(); 3].map(|()| Pool::builder(sim.clone()).budget(184 * MIB).build());
    assert!(pools.iter().all(Result::is_ok));
}
