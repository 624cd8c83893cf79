//! Driver calls that fail, capacities that run out, and handlers that panic.

mod copies;
mod family;
mod pages;
mod sleep;
mod switches;

use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use cupool::cudarc::driver::LaunchConfig;
use cupool::sim::{CaptureMode, Fault, Live, Rule, Sim, SimKernel};
use cupool::{Backing, Builder, Checking, Error, MIB, Pool};
use cupool_testkit::input;
use cupool_testkit::models::pool::{self, DRIVER_CALLS, Faults, RECORD_BYTES};

const PAGE: usize = 2 * MIB as usize;
const BUDGET: usize = 4 * PAGE;

fn builder(sim: &Sim) -> Builder<Sim> {
    Pool::builder(sim.clone()).budget(BUDGET as u64).blocks(64).lanes(4).graphs(2)
}

/// Shows that an idle pool is whole: it counts nothing as live, serves its budget, and leaks nothing.
#[track_caller]
fn assert_whole(sim: &Sim, pool: Pool<Sim>, bytes: usize) {
    sim.synchronize();
    pool.reclaim().unwrap();
    let stats = pool.stats();
    let held =
        [stats.requested_bytes, stats.allocated_bytes, stats.pending_bytes, stats.graph_bytes];
    assert_eq!((stats.live_buffers(), held), (0, [0; 4]));
    assert_eq!(stats.reserved_bytes, sim.live().bytes);
    pool.lane(&sim.stream()).unwrap().alloc_zeros::<u8>(bytes).unwrap();
    pool.close().unwrap();
    sim.assert_clean();
    assert_eq!(sim.live(), Live::default());
}

/// Goes down every road that calls the driver, and stops at the first error.
fn tour(sim: &Sim, pool: &Pool<Sim>, can_move: bool) -> Result<(), Error> {
    let (a, b) = (sim.stream(), sim.stream());
    let (on_a, on_b) = (pool.lane(&a)?, pool.lane(&b)?);
    pool.enable_peer(&sim.new_device(MIB))?;
    let mut kept = on_a.alloc::<u8>(3)?;
    kept.upload(&a, &[1, 2, 3])?;
    let mut copy = on_b.alloc_zeros::<u8>(3)?;
    let gate = a.hold();
    let shared = on_a.alloc_zeros::<u8>(PAGE / 2)?;
    b.read(shared.address(&b)?, 1);
    copy.copy_from(&b, &kept)?;
    let kernel = SimKernel::default();
    // SAFETY: this kernel takes any arguments.
    unsafe { on_b.launch_builder(&kernel).arg(&shared).launch(LaunchConfig::for_num_elems(1))? };
    drop(shared);
    if can_move {
        // The budget runs out, so the other stream gets a view of pages with held work on them.
        drop(on_a.alloc_zeros::<u8>(3 * PAGE / 2)?);
        on_b.alloc_growable::<u8>(1, 2 * PAGE)?.grow_to(2 * PAGE)?;
    }
    gate.open();
    assert_eq!(copy.to_vec(&b)?, [1, 2, 3]);
    a.begin_capture(CaptureMode::Global);
    let captured = kept.address_mut(&a);
    drop(a.end_capture());
    captured?;
    drop((kept, copy, on_a, on_b));
    sim.synchronize();
    pool.trim_to(0)?;
    pool.reclaim()
}

fn build(sim: &Sim, settings: (Backing, Checking)) -> Result<Pool<Sim>, Error> {
    builder(sim).backing(settings.0).checking(settings.1).build()
}

const SETTINGS: [(Backing, Checking); 7] = [
    (Backing::Virtual, Checking::Off),
    (Backing::Virtual, Checking::Guards),
    (Backing::Plain, Checking::Off),
    (Backing::Plain, Checking::PassThrough),
    (Backing::DriverPool, Checking::Off),
    (Backing::Pinned, Checking::Off),
    (Backing::Managed, Checking::Off),
];

/// Builds a pool and tours it. Returns the pool, unless building failed, and the first error.
fn visit(sim: &Sim, settings: (Backing, Checking)) -> (Option<Pool<Sim>>, Result<(), Error>) {
    match build(sim, settings) {
        Ok(pool) => (Some(pool.clone()), tour(sim, &pool, settings == SETTINGS[0])),
        Err(error) => (None, Err(error)),
    }
}

fn device() -> Sim {
    Sim::new(2 * BUDGET as u64).counting_is_eager()
}

#[test]
fn each_call_of_a_tour_fails_once_and_for_good() {
    let (mut unreached, mut page_moves) = (Vec::from(DRIVER_CALLS), 0);
    for settings in SETTINGS {
        let sim = device();
        let (pool, result) = visit(&sim, settings);
        result.unwrap();
        let calls = sim.total_calls();
        page_moves += pool.unwrap().stats().page_moves;
        unreached.retain(|call| sim.calls(call) == 0);
        for (call, lasting) in (0..calls).flat_map(|call| [(call, false), (call, true)]) {
            println!("{settings:?}, call {call}, lasting {lasting}");
            let (sim, fault) = (device(), Fault::nth(call));
            sim.inject(if lasting { fault.for_good() } else { fault });
            let (pool, result) = visit(&sim, settings);
            // The pool works around some passing faults, and a drop cannot report one.
            assert!(result.is_err() || !lasting, "a dead driver went unnoticed");
            assert!(result.is_ok() || sim.faults_injected() > 0);
            sim.heal();
            match pool {
                Some(pool) => assert_whole(&sim, pool, BUDGET - 512),
                None => assert!(lasting || sim.live() == Live::default()),
            }
        }
    }
    assert!(unreached.is_empty() && page_moves > 0, "the tour misses {unreached:?}, or moves");
}

#[test]
fn each_call_of_a_teardown_fails_once_and_is_reported() {
    // A wait by event that fails is made by stream, and one after a segment's free changes nothing.
    const WAITS: [&str; 3] = ["record_event", "query_event", "synchronize_stream"];
    for (settings, name) in SETTINGS.into_iter().flat_map(|s| DRIVER_CALLS.map(|name| (s, name))) {
        for call in 0.. {
            let sim = device();
            let pool = build(&sim, settings).unwrap();
            drop(pool.lane(&sim.stream()).unwrap().alloc_zeros::<u8>(PAGE).unwrap());
            sim.inject(Fault::nth(call).of(name));
            let result = pool.close();
            sim.assert_clean();
            assert_eq!(sim.live(), Live::default(), "{settings:?}, {name} {call}");
            if sim.faults_injected() == 0 {
                result.unwrap();
                break;
            }
            match result {
                Ok(()) => {
                    assert!(WAITS.contains(&name), "{settings:?}: {name} {call} went unreported")
                }
                Err(error) => assert!(matches!(error, Error::Driver(_)), "{error}"),
            }
        }
    }
}

#[test]
fn closing_under_a_dead_driver_says_so_and_frees_nothing_in_use() {
    let sim = device();
    let (pool, stream) = (builder(&sim).build().unwrap(), sim.stream());
    let _gate = stream.hold();
    drop(pool.lane(&stream).unwrap().alloc_zeros::<u8>(PAGE).unwrap());
    sim.inject(Fault::nth(0).of("query_event").for_good());
    let sim = sim.with_patience(std::time::Duration::ZERO);
    assert!(matches!(pool.close(), Err(Error::Driver(_))));
    assert_eq!(sim.live().bytes, PAGE as u64);
    // The pool cannot query its events, so it waits for the device, and the gate makes that time out.
    let found = sim.take_violations();
    assert!(!found.is_empty() && found.iter().all(|it| it.rule == Rule::Deadlock), "{found:?}");
}

/// The random programs check their own statistics, contents and leaks.
#[test]
fn each_call_of_random_programs_fails_once_and_for_good() {
    input::for_seeds(6, 50 * RECORD_BYTES, |program| {
        for call in 0..pool::run(program, Faults::None).total_calls() {
            pool::run(program, Faults::At { call, lasting: false });
            pool::run(program, Faults::At { call, lasting: true });
        }
    });
}

#[track_caller]
fn assert_names(error: Error, setting: &str) {
    assert!(matches!(error, Error::Capacity { setting: named, .. } if named == setting), "{error}");
    assert!(error.to_string().contains(&format!("Builder::{setting}")));
}

/// Allocates until the pool refuses, and frees. Returns how many it got, and the refusal.
fn exhaust(sim: &Sim, pool: &Pool<Sim>, bytes: usize) -> (usize, Error) {
    let (lane, mut buffers) = (pool.lane(&sim.stream()).unwrap(), Vec::new());
    loop {
        match lane.alloc_zeros::<u8>(bytes) {
            Ok(buffer) => buffers.push(buffer),
            Err(error) => {
                assert_eq!(pool.stats().requested_bytes, (buffers.len() * bytes) as u64);
                return (buffers.len(), error);
            }
        }
    }
}

#[test]
fn running_out_of_blocks_names_the_setting_and_loses_nothing() {
    for blocks in 4..40 {
        let sim = device();
        let pool = builder(&sim).blocks(blocks).build().unwrap();
        let (count, error) = exhaust(&sim, &pool, 256);
        assert_names(error, "blocks");
        assert!(count + 4 >= blocks as usize, "{count} buffers from {blocks} blocks");
        sim.synchronize();
        assert_eq!(exhaust(&sim, &pool, 256).0, count);
        assert_whole(&sim, pool, BUDGET);
    }
}

#[test]
fn running_out_of_pages_names_the_setting_and_loses_nothing() {
    for (backing, pages) in [Backing::Virtual, Backing::Plain].into_iter().zip([2, 3]) {
        let sim = device();
        let pool = builder(&sim).backing(backing).pages(pages).build().unwrap();
        let (count, error) = exhaust(&sim, &pool, PAGE);
        assert_names(error, "pages");
        assert_eq!(count, pages as usize);
        assert_whole(&sim, pool, PAGE);
    }
}

#[test]
fn running_out_of_lanes_names_the_setting_and_loses_nothing() {
    let sim = device();
    let pool = builder(&sim).lanes(2).build().unwrap();
    let mut lanes = vec![pool.lane(&sim.stream()).unwrap(), pool.lane(&sim.stream()).unwrap()];
    assert_names(pool.lane(&sim.stream()).unwrap_err(), "lanes");
    // A buffer keeps its stream known after its lane has gone.
    let buffer = lanes.pop().unwrap().alloc_zeros::<u8>(1).unwrap();
    assert_names(pool.lane(&sim.stream()).unwrap_err(), "lanes");
    drop((buffer, lanes));
    assert_whole(&sim, pool, BUDGET);
}

#[test]
fn running_out_of_graphs_names_the_setting_and_loses_nothing() {
    let (sim, mut graphs) = (device(), Vec::new());
    let (pool, stream) = (builder(&sim).graphs(2).build().unwrap(), sim.stream());
    let lane = pool.lane(&stream).unwrap();
    let capture = |graphs: &mut Vec<_>| {
        stream.begin_capture(CaptureMode::Global);
        let result = lane.alloc_zeros::<u8>(PAGE).map(drop);
        graphs.push(stream.end_capture().unwrap());
        result
    };
    (0..2).for_each(|_| capture(&mut graphs).unwrap());
    assert_names(capture(&mut graphs).unwrap_err(), "graphs");
    graphs.remove(0);
    capture(&mut graphs).unwrap();
    drop((graphs, lane));
    assert_whole(&sim, pool, BUDGET);
}

/// A switch, and a handler's body that panics once after it is set.
fn trap() -> (Arc<AtomicBool>, impl Fn() + Send + Sync + 'static) {
    let is_set = Arc::new(AtomicBool::new(false));
    (is_set.clone(), move || assert!(!is_set.swap(false, Ordering::Relaxed), "the handler fails"))
}

#[track_caller]
fn spring<T>(trap: &AtomicBool, call: impl FnOnce() -> T) {
    trap.store(true, Ordering::Relaxed);
    assert!(catch_unwind(AssertUnwindSafe(call)).is_err(), "the handler was not called");
}

#[test]
fn a_panic_in_the_out_of_memory_handler_loses_nothing() {
    let (sim, (trap, body)) = (device(), trap());
    let handler = move |_: &_| {
        body();
        false
    };
    let pool = builder(&sim).on_out_of_memory(handler).build().unwrap();
    let lane = pool.lane(&sim.stream()).unwrap();
    let mut growable = lane.alloc_growable::<u8>(PAGE, 2 * BUDGET).unwrap();
    spring(&trap, || lane.alloc::<u8>(BUDGET));
    spring(&trap, || growable.grow_to(2 * BUDGET));
    assert_eq!(pool.stats().requested_bytes, growable.bytes());
    drop((growable, lane));
    assert_whole(&sim, pool, BUDGET);
}

#[test]
fn a_panic_in_the_event_handler_loses_nothing() {
    let (sim, (trap, body)) = (device(), trap());
    let pool = builder(&sim).on_event(move |_| body()).build().unwrap();
    let lane = pool.lane(&sim.stream()).unwrap();
    spring(&trap, || lane.alloc::<u8>(BUDGET));
    spring(&trap, || pool.child("child", PAGE as u64).build());
    spring(&trap, || pool.trim_to(0));
    spring(&trap, || lane.reserve(PAGE as u64));
    lane.reserve(0).unwrap();

    let mut growable = lane.alloc_growable::<u8>(1, BUDGET).unwrap();
    spring(&trap, || growable.grow_to(3 * PAGE));
    growable.grow_to(2 * PAGE).unwrap();
    assert_eq!(pool.stats().requested_bytes, growable.bytes());
    drop(growable);
    sim.synchronize();
    spring(&trap, || pool.trim_to(0));
    drop(lane);
    assert_eq!(pool.stats().child_bytes, 0);
    assert_whole(&sim, pool, BUDGET);
}

#[test]
fn a_panic_in_the_event_handler_of_a_new_pool_leaks_nothing() {
    let (sim, (trap, body)) = (device(), trap());
    spring(&trap, || builder(&sim).fixed().on_event(move |_| body()).build());
    assert_eq!(sim.live(), Live::default());
}
