//! Budgets, reservations, backings and closing.

use cupool::sim::{Fault, Sim};
use cupool::{Backing, Error, GIB, Limit, MIB, Pool};

use crate::{Bench, assert_says, limit_of, mib};

#[test]
fn bad_settings_fail_at_once_with_their_figures() {
    let sim = Sim::new(GIB);
    let builder = || Pool::builder(sim.clone());
    assert_says(builder().budget(0).build(), &["0 B", "2.00 MiB"]);
    assert_says(builder().budget(4 * MIB).reserve(6 * MIB).build(), &["6.00 MiB", "4.00 MiB"]);
    assert_says(
        builder().budget(2 * GIB).fixed().build(),
        &["2.00 GiB", "free memory", "1.00 GiB"],
    );
    assert_says(builder().fixed().build(), &["needs `Builder::budget`"]);
    for fraction in [-0.1, 1.1, f64::NAN] {
        assert_says(builder().budget_fraction(fraction).build(), &["between 0 and 1"]);
    }
    assert_says(builder().blocks(0).build(), &["at least 1"]);
    assert_says(builder().lanes(u32::MAX).build(), &["at most"]);
    assert_says(Pool::host().backing(Backing::Pinned).build(), &["only the `Virtual`"]);
    assert_eq!(sim.live(), Default::default());
}

#[test]
fn a_fraction_is_of_the_card_up_to_what_is_free() {
    let sim = Sim::new(GIB);
    let half = Pool::builder(sim.clone()).budget_fraction(0.75).fixed().build().unwrap();
    let rest = Pool::builder(sim.clone()).budget_fraction(1.0).fixed().build().unwrap();
    assert_eq!([half.stats().reserved_bytes, rest.stats().reserved_bytes], [768 * MIB, 256 * MIB]);
}

#[test]
fn a_card_without_virtual_memory_gets_plain_memory() {
    let sim = Sim::new(GIB).without_virtual_memory();
    assert_eq!(Pool::builder(sim.clone()).build().unwrap().backing(), Backing::Plain);
    assert_says(Pool::builder(sim).backing(Backing::Virtual).build(), &["no virtual memory"]);
}

#[test]
fn a_frozen_pool_neither_grows_nor_moves_nor_trims() {
    let bench = Bench::new(|builder| builder.budget(256 * MIB));
    let mut blocks: Vec<_> = (0..4).map(|_| bench.lane.alloc::<u8>(mib(8)).ok()).collect();
    bench.pool.freeze().unwrap();
    (blocks[0], blocks[2]) = (None, None);
    assert_eq!(limit_of(bench.lane.alloc::<u8>(mib(16))), Limit::Fragmentation);
    assert_eq!(limit_of(bench.lane.alloc::<u8>(mib(18))), Limit::Budget);
    drop(blocks);
    assert_eq!(bench.pool.trim_to(0), Ok(0));
    drop(bench.lane.alloc::<u8>(mib(32)).unwrap());
    assert_eq!((bench.sim.calls("map"), bench.pool.stats().reserved_bytes), (16, 32 * MIB));
    bench.finish();
}

#[test]
fn a_fixed_pool_can_be_filled_to_its_last_byte() {
    let bench = Bench::new(|builder| builder.budget(64 * MIB).fixed());
    let sizes = [256, mib(3) + 512, 1024, mib(20), 70_144];
    let blocks = sizes.map(|bytes| bench.lane.alloc::<u8>(bytes).unwrap());
    let mut rest = Vec::new();
    for shift in (8..26).rev() {
        rest.extend(std::iter::from_fn(|| bench.lane.alloc::<u8>(1 << shift).ok()));
    }
    assert_eq!(bench.pool.stats().allocated_bytes, 64 * MIB);
    drop((blocks, rest));
    drop(bench.lane.alloc::<u8>(mib(64)).unwrap());
    bench.finish();
}

#[test]
fn pages_move_when_the_driver_refuses_to_grow() {
    let bench = Bench::new(|builder| builder);
    let mut blocks: Vec<_> = (0..4).map(|_| bench.lane.alloc::<u8>(mib(64)).ok()).collect();
    let other = Pool::builder(bench.sim.clone()).budget_fraction(1.0).fixed().build().unwrap();
    (blocks[0], blocks[2]) = (None, None);
    let joined = bench.lane.alloc::<u8>(mib(128)).unwrap();
    assert!(bench.pool.stats().page_moves > 0);
    assert_eq!(limit_of(bench.lane.alloc::<u8>(mib(8))), Limit::Device);
    drop((blocks, joined, other));
    bench.finish();
}

#[test]
fn segments_are_released_to_make_room() {
    for backing in [Backing::Plain, Backing::DriverPool, Backing::Managed, Backing::Pinned] {
        let bench = Bench::new(|builder| builder.backing(backing).budget(64 * MIB));
        drop([(); 3].map(|()| bench.lane.alloc::<u8>(mib(16)).unwrap()));
        drop(bench.lane.alloc_wait::<u8>(mib(60), std::time::Duration::from_secs(5)).unwrap());
        assert!(bench.pool.stats().peak_reserved_bytes <= 64 * MIB, "{backing:?}");
        bench.finish();
    }
}

#[test]
fn the_drivers_pool_is_used_in_stream_order_and_not_in_a_capture() {
    let bench = Bench::new(|builder| {
        builder.backing(Backing::DriverPool).reserve(8 * MIB).release_threshold(32 * MIB)
    });
    assert_eq!((bench.sim.release_threshold(), bench.sim.used_bytes()), (32 * MIB, 8 * MIB));
    let (other, gate) = (bench.sim.stream(), bench.stream.hold());
    let other_lane = bench.pool.lane(&other).unwrap();
    let mut grown = bench.lane.alloc::<u8>(mib(16)).unwrap();
    grown.fill(&other, 1).unwrap();
    gate.open();

    bench.stream.begin_capture(cupool::sim::CaptureMode::Global);
    assert_eq!(limit_of(bench.lane.alloc::<u8>(mib(64))), Limit::Capture);
    bench.lane.alloc::<u8>(mib(4)).unwrap().fill(&bench.stream, 2).unwrap();
    drop((bench.stream.end_capture().unwrap(), grown, other_lane, other));
    bench.finish();
}

#[test]
fn a_pool_runs_over_the_callers_region_and_drops_it_last() {
    struct Bytes(Vec<u8>, std::sync::mpsc::Sender<usize>);
    impl AsMut<[u8]> for Bytes {
        fn as_mut(&mut self) -> &mut [u8] {
            &mut self.0
        }
    }
    impl Drop for Bytes {
        fn drop(&mut self) {
            self.1.send(self.0.iter().filter(|&&byte| byte == 7).count()).unwrap();
        }
    }
    let (sender, sevens) = std::sync::mpsc::channel();
    let pool = Pool::region(Bytes(vec![0; 100_000], sender)).build().unwrap();
    let lane = pool.host_lane().unwrap();
    assert_eq!(limit_of(lane.alloc::<u8>(100_001)), Limit::Budget);
    let mut buffer = lane.alloc_host::<u8>(99_000).unwrap();
    drop((pool, lane));
    buffer.write().unwrap().fill(7);
    assert!(sevens.try_recv().is_err());
    drop(buffer);
    assert_eq!(sevens.try_recv(), Ok(99_000));
    assert!(matches!(Pool::region([0; 100]).build(), Err(Error::BudgetTooSmall { .. })));
}

#[test]
fn closing_reports_live_buffers_and_driver_errors() {
    let Bench { sim, pool, lane, .. } = Bench::new(|builder| builder);
    let buffer = lane.alloc::<u32>(25).unwrap();
    assert_eq!(pool.clone().close(), Err(Error::InUse { buffers: 1, bytes: 100, handles: 2 }));
    drop(lane);
    assert_eq!(pool.clone().close(), Err(Error::InUse { buffers: 1, bytes: 100, handles: 1 }));
    drop(buffer);
    sim.inject(Fault::nth(0).of("unmap"));
    assert!(matches!(pool.close(), Err(Error::Driver(_))));
    assert_eq!(sim.used_bytes(), 0);
}

/// Also run under valgrind, by `.ci/steps/40-valgrind`.
#[test]
fn a_thousand_lifetimes() {
    for round in 0..1000 {
        let builder = Pool::host().budget(4 * MIB).blocks(64).lanes(2).graphs(1).pages(256);
        let pool = builder.build().unwrap();
        let child = pool.child("child", MIB).pages(64).build().unwrap();
        let mut lanes = [&pool, &child].map(|pool| pool.host_lane().unwrap());
        let buffers = lanes.each_mut().map(|lane| lane.alloc_zeros::<u32>(1 + round).unwrap());
        assert_eq!(buffers[1].to_vec(lanes[0].stream()).unwrap(), vec![0; 1 + round]);
        let mut parts: [Box<dyn Send>; 4] =
            [Box::new(pool), Box::new(child), Box::new(lanes), Box::new(buffers)];
        parts.rotate_left(round % 4);
    }
}
