//! Giving memory back, and the caller's handlers.

use std::sync::{Arc, Mutex};

use cupool::sim::Sim;
use cupool::{Buffer, Event, Limit, MIB};

use crate::{Bench, limit_of, mib};

#[test]
fn trim_returns_pages_from_between_live_blocks() {
    let bench = Bench::new(|builder| builder.budget(256 * MIB));
    let mut blocks: Vec<_> = (0..5).map(|_| bench.lane.alloc::<u8>(mib(8)).unwrap()).collect();
    for (value, block) in (0..).zip(&mut blocks) {
        block.fill(&bench.stream, value).unwrap();
    }
    drop((blocks.remove(3), blocks.remove(1)));
    bench.stream.synchronize();
    assert_eq!(bench.pool.trim_to(30 * MIB), Ok(10 * MIB));
    assert_eq!(bench.pool.trim(), Ok(6 * MIB));
    assert_eq!(bench.sim.used_bytes(), 24 * MIB);
    for (value, block) in [0, 2, 4].into_iter().zip(blocks) {
        bench.stream.check(block.address(&bench.stream).unwrap(), 8 * MIB, value);
    }
    bench.finish();
}

#[test]
fn trim_keeps_the_release_threshold_and_lane_reservations() {
    let bench = Bench::new(|builder| builder.budget(256 * MIB).release_threshold(20 * MIB));
    bench.lane.reserve(6 * MIB).unwrap();
    drop(bench.lane.alloc::<u8>(mib(64)).unwrap());
    bench.pool.trim().unwrap();
    assert_eq!(bench.sim.used_bytes(), 20 * MIB);
    bench.pool.trim_to(0).unwrap();
    assert_eq!(bench.sim.used_bytes(), 6 * MIB);
    bench.finish();
}

#[test]
fn trim_keeps_the_initial_reservation_by_default() {
    let bench = Bench::new(|builder| builder.budget(256 * MIB).reserve(20 * MIB));
    drop(bench.lane.alloc::<u8>(mib(64)).unwrap());
    bench.pool.trim().unwrap();
    assert_eq!(bench.sim.used_bytes(), 20 * MIB);
    bench.finish();
}

#[test]
fn the_handler_frees_a_cache_and_the_request_is_retried() {
    let cache = Arc::new(Mutex::new(Vec::<Buffer<u8, Sim>>::new()));
    let evict = cache.clone();
    let bench = Bench::new(|builder| {
        builder.budget(32 * MIB).on_out_of_memory(move |figures| {
            assert_eq!(figures.limit, Limit::Budget);
            evict.lock().unwrap().pop().is_some()
        })
    });
    let entries: Vec<_> = (0..4).map(|_| bench.lane.alloc(mib(8)).unwrap()).collect();
    *cache.lock().unwrap() = entries;
    let large = bench.lane.alloc::<u8>(mib(20)).unwrap();
    assert_eq!((cache.lock().unwrap().len(), bench.pool.stats().failures), (1, 0));
    assert_eq!(limit_of(bench.lane.alloc::<u8>(mib(20))), Limit::Budget);
    assert_eq!((cache.lock().unwrap().len(), bench.pool.stats().failures), (0, 1));
    drop(large);
    bench.finish();
}

#[test]
fn growth_moves_and_trims_are_reported() {
    let (sender, events) = std::sync::mpsc::channel();
    let bench = Bench::new(|builder| {
        builder.budget(12 * MIB).on_event(move |event| sender.send(event).unwrap())
    });
    let [first, second, third] = [(); 3].map(|()| bench.lane.alloc::<u8>(mib(4)).unwrap());
    drop((first, third));
    drop((bench.lane.alloc::<u8>(mib(8)).unwrap(), second));
    bench.pool.trim().unwrap();
    let grew = Event::Grew { bytes: 4 * MIB };
    let moved = Event::Moved { pages: 4, bytes: 8 * MIB };
    let all = [grew, grew, grew, moved, Event::Trimmed { bytes: 12 * MIB }];
    assert_eq!(events.try_iter().collect::<Vec<_>>(), all);
    bench.finish();
}
