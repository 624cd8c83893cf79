//! The judge on trial: each broken rule is caught, and its lawful twin passes.
#![allow(clippy::undocumented_unsafe_blocks, reason = "a simulated call touches no real memory")]

use std::sync::Arc;
use std::thread;
use std::time::Duration;

use super::{CaptureMode, Fault, Live, Rule, Sim, SimStream};
use crate::driver::{
    Backing, Capture, Driver, DriverError, GraphWatch, Place, RawEvent, RawStream,
};

const PAGE: u64 = 2 << 20;

/// An entered device with two streams and one segment of a page's size.
fn device(seed: u64) -> (Sim, Arc<SimStream>, Arc<SimStream>, u64) {
    let sim = Sim::new(64 * PAGE).with_seed(seed);
    sim.enter().unwrap();
    (sim.clone(), sim.stream(), sim.stream(), segment(&sim, Backing::Plain))
}

fn segment(sim: &Sim, backing: Backing) -> u64 {
    unsafe { sim.allocate(backing, PAGE, RawStream::LEGACY) }.unwrap()
}

fn record(sim: &Sim, stream: &SimStream) -> RawEvent {
    let event = sim.create_event().unwrap();
    unsafe { sim.record_event(event, stream.raw()) }.unwrap();
    event
}

/// One page, mapped at two adjacent addresses.
fn aliased_page(sim: &Sim) -> (u64, u64) {
    let (start, page) = (sim.reserve_addresses(2 * PAGE).unwrap(), sim.create_page(PAGE).unwrap());
    unsafe {
        sim.map(start, PAGE, page).unwrap();
        sim.map(start + PAGE, PAGE, page).unwrap();
        sim.set_access(start, 2 * PAGE, None).unwrap();
        sim.release_page(page).unwrap();
    }
    (start, start + PAGE)
}

#[track_caller]
fn expect(sim: &Sim, rules: &[Rule]) {
    let found = sim.take_violations();
    assert_eq!(found.iter().map(|v| v.rule).collect::<Vec<_>>(), rules, "{found:#?}");
}

#[test]
fn only_overlapping_uses_with_a_write_race() {
    let (sim, a, b, x) = device(0);
    a.read(x, 100);
    b.read(x, 100);
    a.write(x + 100, 100, 1);
    b.write(x + 200, 100, 2);
    expect(&sim, &[]);
    b.read(x + 199, 1);
    a.write(x + 99, 1, 3);
    a.write(x + 299, 5, 4);
    expect(&sim, &[Rule::Race; 3]);
}

#[test]
fn an_event_orders_what_came_before_it_unless_waits_are_ignored() {
    let (sim, a, b, x) = device(0);
    a.write(x, 8, 1);
    let event = record(&sim, &a);
    a.write(x + 8, 8, 1);
    unsafe { sim.wait_event(b.raw(), event) }.unwrap();
    b.check(x, 8, 1);
    sim.assert_clean();
    b.read(x + 8, 8);
    expect(&sim, &[Rule::Race]);

    let sim = sim.ignoring_waits();
    unsafe { sim.wait_event(b.raw(), record(&sim, &a)) }.unwrap();
    b.read(x + 8, 8);
    expect(&sim, &[Rule::Race]);
}

#[test]
fn finished_work_orders_nothing_until_the_host_has_seen_it() {
    let (sim, a, b, x) = device(0);
    a.write(x, 8, 1);
    sim.assert_clean();
    b.read(x, 8);
    expect(&sim, &[Rule::Race]);
    assert_eq!(unsafe { sim.query_event(record(&sim, &a)) }, Ok(true));
    b.read(x, 8);
    expect(&sim, &[]);
}

#[test]
fn the_seed_decides_a_race() {
    let winner = |seed| {
        let (sim, a, b, x) = device(seed);
        a.write(x, 1, 1);
        b.write(x, 1, 2);
        sim.synchronize();
        let mut byte = 0;
        unsafe { sim.download(&raw mut byte, x, 1, a.raw()) }.unwrap();
        expect(&sim, &[Rule::Race]);
        byte
    };
    let winners: Vec<_> = (0..32).map(winner).collect();
    assert!(winners.contains(&1) && winners.contains(&2));
    assert_eq!(winners, (0..32).map(winner).collect::<Vec<_>>());
}

#[test]
fn the_legacy_stream_is_ordered_with_blocking_streams_only() {
    let (sim, a, _, x) = device(0);
    let (blocking, legacy) = (sim.blocking_stream(), sim.legacy_stream());
    blocking.write(x, 8, 1);
    legacy.write(x, 8, 2);
    sim.per_thread_stream().check(x, 8, 2);
    legacy.write(x, 8, 3);
    sim.assert_clean();
    a.read(x, 8);
    expect(&sim, &[Rule::Race]);
}

#[test]
fn one_handle_can_name_two_queues() {
    let (sim, a, _, x) = device(0);
    let per_thread = sim.per_thread_stream();
    per_thread.write(x, 8, 1);
    thread::scope(|scope| _ = scope.spawn(|| per_thread.read(x, 8)));
    expect(&sim, &[Rule::Race]);

    a.write(x + 8, 8, 1);
    let (handle, id) = (a.raw(), unsafe { sim.stream_id(a.raw()) });
    drop(a);
    let heir = sim.stream();
    assert_eq!(heir.raw(), handle);
    assert_ne!(unsafe { sim.stream_id(handle) }, id);
    heir.read(x + 8, 8);
    expect(&sim, &[Rule::Race]);
}

#[test]
fn a_gate_holds_work_and_a_wrong_reuse_shows_in_the_bytes() {
    let (sim, a, b, x) = device(0);
    a.write(x, 8, 1);
    b.wait_for(&a);
    let gate = b.hold();
    b.check(x, 8, 1);
    let event = record(&sim, &b);
    a.write(x, 8, 2);
    a.synchronize();
    assert!((0..100).all(|_| unsafe { sim.query_event(event) } == Ok(false)));
    gate.open();
    b.synchronize();
    expect(&sim, &[Rule::Race, Rule::WrongBytes]);
}

#[test]
fn a_sync_on_a_held_stream_needs_another_thread() {
    let (sim, a, ..) = device(0);
    let gate = a.hold();
    thread::spawn(|| gate.open());
    a.synchronize();
    expect(&sim, &[]);
    let (sim, _gate) = (sim.with_patience(Duration::ZERO), a.hold());
    assert!(unsafe { sim.synchronize_stream(a.raw()) }.is_err());
    expect(&sim, &[Rule::Deadlock]);
}

#[test]
fn aliases_share_bytes_and_races() {
    let (sim, a, b, _) = device(0);
    let (first, second) = aliased_page(&sim);
    let mut bytes = [1, 2, 3, 4, 5, 6];
    unsafe {
        sim.upload(second - 2, bytes.as_ptr(), 6, a.raw()).unwrap();
        sim.fill(first + 1, 1, 9, a.raw()).unwrap();
        sim.copy(first + 100, second - 1, 6, a.raw()).unwrap();
        sim.download(bytes.as_mut_ptr(), second + 100, 6, a.raw()).unwrap();
    }
    assert_eq!(bytes, [2, 3, 9, 5, 6, 0xCD]);
    expect(&sim, &[]);
    a.write(first, 8, 1);
    b.write(second, 8, 1);
    expect(&sim, &[Rule::Race]);
}

#[test]
fn an_unmap_must_follow_the_work_on_that_address() {
    let (sim, a, _, x) = device(0);
    let (first, second) = aliased_page(&sim);
    a.write(second, 8, 1);
    a.write(x, 8, 1);
    unsafe { sim.unmap(first, PAGE) }.unwrap();
    expect(&sim, &[]);
    unsafe { sim.unmap(second, PAGE) }.unwrap();
    unsafe { sim.free(Backing::Plain, x, a.raw()) }.unwrap();
    a.read(first, 8);
    expect(&sim, &[Rule::FreedInUse, Rule::FreedInUse, Rule::BadAddress]);
    unsafe { sim.free_addresses(first, 2 * PAGE) }.unwrap();
    assert_eq!(sim.live(), Live::default());
}

#[test]
fn mappings_follow_the_real_rules() {
    let (sim, a, _, x) = device(0);
    let start = sim.reserve_addresses(4 * PAGE).unwrap();
    let page = sim.create_page(2 * PAGE).unwrap();
    unsafe { sim.map(start, 2 * PAGE, page) }.unwrap();
    a.read(start, 1);
    a.read(x + PAGE - 1, 2);
    expect(&sim, &[Rule::BadAddress; 2]);
    let refusals = unsafe {
        [
            sim.map(start + 2 * PAGE, PAGE, page),
            sim.map(start + PAGE, 2 * PAGE, page),
            sim.map(start + 3 * PAGE, 2 * PAGE, page),
            sim.set_access(start, PAGE, None),
            sim.unmap(start, PAGE),
            sim.free_addresses(start, 4 * PAGE),
            sim.free(Backing::Pinned, x, a.raw()),
            sim.create_page(PAGE + 1).map(drop),
            sim.prefetch(x, 1, false, a.raw()),
            sim.clone().without_virtual_memory().reserve_addresses(PAGE).map(drop),
        ]
    };
    assert!(refusals.iter().all(Result::is_err));
    expect(&sim, &[Rule::Refused; 10]);
}

#[test]
fn only_managed_memory_exceeds_the_device() {
    let (sim, a, ..) = device(0);
    assert_eq!(sim.memory(Backing::Plain), Ok((63 * PAGE, 64 * PAGE)));
    assert_eq!(sim.create_page(64 * PAGE).unwrap_err().code, DriverError::OUT_OF_MEMORY);
    let huge = unsafe { sim.allocate(Backing::Managed, 1 << 40, a.raw()) }.unwrap();
    a.write(huge, 1 << 40, 7);
    a.check(huge, 1 << 40, 7);
    sim.assert_clean();
}

#[test]
fn driver_pool_segments_live_in_stream_order() {
    let (sim, a, b, _) = device(0);
    let x = unsafe { sim.allocate(Backing::DriverPool, PAGE, a.raw()) }.unwrap();
    a.write(x, 8, 1);
    b.write(x + 8, 8, 1);
    expect(&sim, &[Rule::Race]);
    a.wait_for(&b);
    unsafe { sim.free(Backing::DriverPool, x, a.raw()) }.unwrap();
    expect(&sim, &[]);
}

#[test]
fn the_host_is_judged_like_a_stream() {
    let (sim, a, _, x) = device(0);
    let pinned = segment(&sim, Backing::Pinned);
    sim.host_write(pinned, &[1, 2]);
    a.copy(x, pinned, 2);
    assert_eq!(sim.host_read(pinned, 2), [1, 2]);
    expect(&sim, &[]);
    sim.host_write(pinned, &[3]);
    sim.host_read(x, 1);
    expect(&sim, &[Rule::Race, Rule::BadAddress]);
}

#[test]
fn a_peer_needs_access() {
    let (sim, _, _, x) = device(0);
    let (mapped, _) = aliased_page(&sim);
    let peer = sim.new_device(PAGE);
    let far = peer.stream();
    assert_eq!(sim.locate(&far).1, Place::OtherDevice(1));
    assert_eq!(sim.locate(&sim.new_context().stream()).1, Place::OtherContext);
    far.read(x, 1);
    far.read(mapped, 1);
    assert!(unsafe { sim.record_event(sim.create_event().unwrap(), far.raw()) }.is_err());
    expect(&sim, &[Rule::BadAddress, Rule::BadAddress, Rule::Refused]);
    let ordinal = sim.enable_peer(Backing::Plain, &peer).unwrap();
    unsafe { sim.set_access(mapped, PAGE, Some(ordinal)) }.unwrap();
    far.read(x, 1);
    far.read(mapped, 1);
    expect(&sim, &[]);
}

#[test]
fn calls_need_their_context_and_their_process() {
    let (sim, a, ..) = device(0);
    assert!(sim.new_context().create_event().is_err());
    thread::scope(|scope| _ = scope.spawn(|| sim.create_event().unwrap_err()));
    sim.set_forked(true);
    assert!(sim.forked() && !sim.is_eager(&a) && sim.create_event().is_err());
    expect(&sim, &[Rule::NotEntered, Rule::NotEntered, Rule::Refused]);
}

#[test]
fn staged_faults_strike_once_or_for_good() {
    let (sim, ..) = device(0);
    let outcomes = || [(); 3].map(|()| sim.create_event().is_ok() & sim.create_page(PAGE).is_ok());
    sim.inject(Fault::nth(2));
    assert_eq!(outcomes(), [true, false, true]);
    sim.inject(Fault::nth(1).of("create_page").for_good());
    assert_eq!(outcomes(), [true, false, false]);
    sim.heal();
    assert_eq!(outcomes(), [true; 3]);
    assert_eq!((sim.faults_injected(), sim.calls("create_page"), sim.live().events), (3, 9, 8));
    expect(&sim, &[]);
}

#[test]
fn a_graph_runs_at_each_launch_with_its_branches_unordered() {
    let (sim, a, b, x) = device(0);
    a.begin_capture(CaptureMode::Global);
    a.write(x, 16, 1);
    b.wait_for(&a);
    assert!(!sim.is_eager(&b));
    assert_eq!(unsafe { sim.capture(a.raw()) }, unsafe { sim.capture(b.raw()) });
    b.check(x, 8, 1);
    a.write(x + 7, 8, 1);
    a.wait_for(&b);
    let graph = a.end_capture().unwrap();
    b.write(x, 16, 2);
    b.synchronize();
    expect(&sim, &[]);
    graph.launch(&a);
    expect(&sim, &[Rule::Race]);
    a.check(x, 16, 1);
    sim.assert_clean();
    b.read(x, 1);
    expect(&sim, &[Rule::Race]);
}

#[test]
fn a_watch_finishes_when_its_graph_is_gone_and_idle() {
    let (sim, a, b, x) = device(0);
    let watch = Arc::new(GraphWatch::default());
    a.begin_capture(CaptureMode::Global);
    unsafe { sim.watch_graph(a.raw(), &watch) }.unwrap();
    a.write(x, 8, 1);
    let graph = a.end_capture().unwrap();
    let gate = a.hold();
    graph.launch(&a);
    drop(graph);
    sim.assert_clean();
    assert!(!watch.take());
    gate.open();
    sim.assert_clean();
    assert!(watch.take());
    b.check(x, 8, 1);
    sim.assert_clean();
}

#[test]
fn each_trap_invalidates_a_capture() {
    let traps: [fn(&Sim, &SimStream, &SimStream); 8] = [
        |_, a, _| a.synchronize(),
        |sim, a, _| _ = unsafe { sim.stream_id(a.raw()) },
        |sim, a, _| _ = unsafe { sim.query_event(record(sim, a)) },
        |sim, a, _| _ = unsafe { sim.allocate(Backing::DriverPool, 1, a.raw()) },
        |sim, _, _| sim.legacy_stream().read(0, 0),
        |_, a, b| a.wait_for(b),
        |_, a, b| {
            b.wait_for(a);
            b.read(0, 0);
        },
        |sim, _, b| {
            let allocate = || unsafe { sim.allocate(Backing::Plain, 1, b.raw()) };
            thread::scope(|scope| _ = scope.spawn(allocate));
        },
    ];
    for (index, trap) in traps.iter().enumerate() {
        let (sim, _, b, _) = device(0);
        let a = sim.blocking_stream();
        a.begin_capture(CaptureMode::Global);
        let harmless = record(&sim, &a);
        assert_eq!(unsafe { sim.query_event(record(&sim, &b)) }, Ok(true));
        assert_eq!(unsafe { sim.capture(RawStream::LEGACY) }, Ok(Capture::Blocked));
        segment(&sim, Backing::Plain);
        expect(&sim, &[]);
        trap(&sim, &a, &b);
        assert!(a.end_capture().is_err(), "trap {index}");
        assert!(sim.violations().iter().any(|v| v.rule == Rule::CaptureInvalidated));
        assert!(sim.is_eager(&a) && sim.is_eager(&b));
        assert!(unsafe { sim.query_event(harmless) }.is_err());
    }
}

#[test]
fn finished_streams_leave_nothing_behind() {
    let (sim, a, _, x) = device(0);
    for _ in 0..1000 {
        let short_lived = sim.stream();
        short_lived.write(x, 8, 1);
        a.wait_for(&short_lived);
        drop(short_lived);
        a.synchronize();
    }
    sim.assert_clean();
    assert_eq!(sim.machine.with(|state| state.queues.len()), 2, "the legacy stream and `a`");
}
