//! Buffers with driver memory of their own.

use cupool::sim::CaptureMode;
use cupool::{Backing, GIB, Limit, MIB};

use crate::{Bench, assert_says, limit_of, mib};

#[test]
fn a_buffer_grows_in_place_with_only_the_pages_it_needs() {
    let bench = Bench::new(|builder| builder.budget(64 * MIB));
    let mut cache = bench.lane.alloc_growable::<u8>(0, GIB as usize).unwrap();
    let address = cache.address(&bench.stream).unwrap();
    for step in 1..=20 {
        cache.grow_to(mib(step)).unwrap();
        cache.slice_mut(mib(step - 1)..).unwrap().fill(&bench.stream, step as u8).unwrap();
        assert_eq!(cache.address(&bench.stream), Ok(address));
        assert_eq!(bench.sim.used_bytes(), step.next_multiple_of(2) * MIB);
        assert_eq!(bench.pool.stats().requested_bytes, step * MIB);
    }
    assert_eq!(limit_of(cache.grow_to(mib(65))), Limit::Budget);
    assert_says(cache.grow_to(GIB as usize + 1), &["maximum"]);
    assert_eq!(cache.len(), mib(20));
    (0..20).for_each(|step| bench.stream.check(address + step * MIB, MIB, step as u8 + 1));
    drop(cache);
    bench.stream.synchronize();
    drop(bench.lane.alloc::<u8>(mib(64)).unwrap());
    bench.finish();
}

#[test]
fn it_takes_busy_pages_without_waiting_on_the_host() {
    let bench = Bench::new(|builder| builder.budget(32 * MIB));
    let (other, gate) = (bench.sim.stream(), bench.stream.hold());
    let other_lane = bench.pool.lane(&other).unwrap();
    let mut cache = bench.lane.alloc_growable::<u8>(mib(2), mib(32)).unwrap();
    cache.fill(&other, 1).unwrap();
    bench.lane.alloc::<u8>(mib(30)).unwrap().fill(&bench.stream, 2).unwrap();
    cache.grow_to(mib(32)).unwrap();
    cache.fill(&other, 3).unwrap();
    other.check(cache.address(&other).unwrap(), 32 * MIB, 3);
    gate.open();
    drop((cache, other_lane, other));
    bench.finish();
}

#[test]
fn an_exportable_buffer_has_a_segment_of_its_own_within_the_budget() {
    let bench = Bench::new(|builder| builder.budget(16 * MIB));
    drop(bench.lane.alloc::<u8>(mib(16)).unwrap());
    let exportable = bench.lane.alloc_exportable::<u8>(mib(3)).unwrap();
    assert_eq!((exportable.allocated_bytes(), bench.sim.calls("allocate")), (4 * MIB, 1));
    assert_eq!(limit_of(bench.lane.alloc::<u8>(mib(13))), Limit::Budget);
    assert_eq!(bench.pool.stats().peak_reserved_bytes, 16 * MIB);
    drop(exportable);
    drop(bench.lane.alloc::<u8>(mib(16)).unwrap());
    bench.finish();
}

#[test]
fn pools_that_cannot_make_them_say_why() {
    let fixed = Bench::new(|builder| builder.budget(16 * MIB).fixed());
    assert_says(fixed.lane.alloc_growable::<u8>(1, 2), &["fixed or frozen"]);
    assert_says(fixed.lane.alloc_exportable::<u8>(1), &["fixed or frozen"]);
    let pinned = Bench::new(|builder| builder.backing(Backing::Pinned));
    assert_says(pinned.lane.alloc_growable::<u8>(1, 2), &["`Backing::Virtual`"]);
    assert_says(pinned.lane.alloc_exportable::<u8>(1), &["only device memory"]);
}

#[test]
fn one_grows_into_what_another_or_a_graph_has_just_left() {
    let bench = Bench::new(|builder| builder.budget(16 * MIB));
    let mut cache = bench.lane.alloc_growable::<u8>(mib(2), mib(16)).unwrap();
    drop(bench.lane.alloc_growable::<u8>(mib(14), mib(14)).unwrap());
    cache.grow_to(mib(8)).unwrap();
    bench.stream.begin_capture(CaptureMode::Global);
    bench.lane.alloc_zeros::<u8>(mib(8)).unwrap();
    drop(bench.stream.end_capture().unwrap());
    cache.grow_to(mib(16)).unwrap();
    drop(cache);
    bench.finish();
}

#[test]
fn another_lane_gets_a_dropped_ones_memory_at_its_first_try() {
    for is_growable in [false, true] {
        let bench = Bench::new(|builder| builder.budget(16 * MIB));
        let other = bench.pool.lane(&bench.sim.stream()).unwrap();
        if is_growable {
            drop(other.alloc_growable::<u8>(mib(16), mib(16)).unwrap());
        } else {
            drop(other.alloc_exportable::<u8>(mib(16)).unwrap());
        }
        drop(bench.lane.alloc::<u8>(mib(16)).unwrap());
        drop(other);
        bench.finish();
    }
}
