//! Slabs, on the simulated device, which judges every use.

use std::collections::BTreeSet;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::thread;

use cupool::sim::{CaptureMode, Fault, Rule, Sim, SimStream};
use cupool::slab::{Batch, Block, Loan, MAX_BLOCKS, SharedBlock};
use cupool::{Error, GIB, Lane, MIB, Pool, Slab};

const BLOCKS: u32 = 8;
const BLOCK_BYTES: u64 = MIB;

static_assertions::assert_impl_all!(Slab<f32>: Send, Sync);
static_assertions::assert_impl_all!(Block: Send, Sync);
static_assertions::assert_impl_all!(SharedBlock: Send, Sync);
static_assertions::assert_impl_all!(Batch: Send, Sync);
static_assertions::assert_impl_all!(Loan<f32>: Send, Sync);

/// A pool with room for exactly one slab, and lanes on two streams.
struct Rig {
    sim: Sim,
    home: Arc<SimStream>,
    side: Arc<SimStream>,
    lane: Lane<Sim>,
    _side_lane: Lane<Sim>,
}

fn rig_on(sim: Sim) -> (Rig, Slab<u8, Sim>) {
    let (home, side) = (sim.stream(), sim.stream());
    let pool = Pool::builder(sim.clone()).budget(u64::from(BLOCKS) * BLOCK_BYTES).build().unwrap();
    let (lane, _side_lane) = (pool.lane(&home).unwrap(), pool.lane(&side).unwrap());
    let slab = Slab::new(&lane, BLOCKS, BLOCK_BYTES as usize).unwrap();
    (Rig { sim, home, side, lane, _side_lane }, slab)
}

fn rig() -> (Rig, Slab<u8, Sim>) {
    rig_on(Sim::new(GIB))
}

fn write(stream: &SimStream, base: u64, batch: &Batch, value: u8) {
    batch
        .indices()
        .for_each(|i| stream.write(base + u64::from(i) * BLOCK_BYTES, BLOCK_BYTES, value));
}

fn check(stream: &SimStream, base: u64, batch: &Batch, value: u8) {
    batch
        .indices()
        .for_each(|i| stream.check(base + u64::from(i) * BLOCK_BYTES, BLOCK_BYTES, value));
}

#[track_caller]
fn assert_all_free(slab: &Slab<u8, Sim>) {
    let all = slab.take_batch(BLOCKS).expect("a block was lost");
    assert_eq!(BTreeSet::from_iter(all.indices()), BTreeSet::from_iter(0..BLOCKS));
    assert!(slab.take().is_none(), "a block is free twice");
}

#[test]
fn a_batch_is_taken_whole_or_not_at_all() {
    let (_rig, slab) = rig();
    let five = slab.take_batch(5).unwrap();
    assert!(slab.take_batch(4).is_none());
    assert!(slab.take_batch(u32::MAX).is_none());
    assert!(slab.take_batch(0).unwrap().is_empty());
    assert_eq!(slab.take_batch(3).unwrap().len(), 3);
    drop(five);
    assert_all_free(&slab);
}

#[test]
fn a_batch_keeps_its_order_and_refuses_another_slabs_blocks() {
    let ((rig, slab), (_other_rig, other)) = (rig(), rig());
    let (first, mut table) = (slab.take().unwrap(), Batch::new());
    table.append(slab.take_batch(2).unwrap()).unwrap();
    table.append(first).unwrap();
    table.append(Batch::new()).unwrap();
    let mut stranger = table.append(other.take().unwrap()).unwrap_err();
    assert!(matches!(slab.lend(&mut stranger, &rig.side), Err(Error::Invalid(_))));
    assert_eq!(stranger.len(), 1);
    assert_eq!(Vec::from_iter(table.indices()), [1, 2, 0]);
    assert_eq!(Vec::from_iter(std::iter::from_fn(|| Some(table.pop_front()?.index()))), [1, 2, 0]);
    drop(stranger);
    assert_all_free(&slab);
    assert_all_free(&other);
}

#[test]
fn a_shared_block_returns_with_its_last_holder() {
    let (_rig, slab) = rig();
    let first = slab.take().unwrap().share();
    let (second, third) = (first.clone(), first.clone());
    assert_eq!((third.holders(), third.index()), (3, first.index()));
    drop(first.into_unique().unwrap_err());
    thread::spawn(move || drop(second)).join().unwrap();
    assert!(slab.take_batch(BLOCKS).is_none());
    let again = third.into_unique().unwrap().share();
    assert!(slab.take_batch(BLOCKS).is_none());
    drop(again);
    assert_all_free(&slab);
}

#[test]
fn bad_shapes_are_refused_and_take_no_memory() {
    let (rig, slab) = rig();
    drop(slab);
    for (blocks, block_len) in [(0, 1), (1, 0), (MAX_BLOCKS + 1, 1)] {
        assert!(matches!(Slab::<u8, _>::new(&rig.lane, blocks, block_len), Err(Error::Invalid(_))));
    }
    let wrapping = Slab::<u8, _>::new(&rig.lane, 2, usize::MAX / 2 + 2);
    assert!(matches!(wrapping, Err(Error::TooLarge { .. })));
    for (len, block_len) in [(10, 3), (10, 0), (10, 11), (0, 1)] {
        let buffer = rig.lane.alloc::<u8>(len).unwrap();
        assert!(matches!(Slab::from_buffer(buffer, block_len), Err(Error::Invalid(_))));
    }
    assert_all_free(&Slab::new(&rig.lane, BLOCKS, BLOCK_BYTES as usize).unwrap());
}

#[test]
fn tokens_outlive_the_slab_without_keeping_its_memory() {
    let (rig, slab) = rig();
    let (shared, mut batch) = (slab.take().unwrap().share(), slab.take_batch(3).unwrap());
    let sim = rig.sim.clone();
    drop((slab, rig));
    assert_eq!(sim.used_bytes(), 0);
    assert_eq!(batch.pop_front().unwrap().index(), 1);
    thread::spawn(move || drop((shared.clone(), shared))).join().unwrap();
    assert_eq!(Vec::from_iter(batch.indices()), [2, 3]);
}

#[test]
fn threads_never_hold_the_same_block() {
    let (_rig, slab) = rig();
    let held: Vec<_> = (0..BLOCKS).map(|_| AtomicBool::new(false)).collect();
    let mark = |batch: &Batch, now| {
        batch
            .indices()
            .for_each(|i| assert_ne!(held[i as usize].swap(now, Ordering::Relaxed), now));
    };
    let churn = |count| {
        for batch in (0..20_000).filter_map(|_| slab.take_batch(count)) {
            mark(&batch, true);
            mark(&batch, false);
        }
    };
    thread::scope(|scope| (1..=4).for_each(|count| _ = scope.spawn(move || churn(count))));
    assert_all_free(&slab);
}

#[test]
fn on_its_own_stream_blocks_turn_over_with_no_driver_call() {
    let (rig, slab) = rig();
    let (gate, calls) = (rig.home.hold(), rig.sim.total_calls());
    for value in 0..10 {
        let batch = slab.take_batch(BLOCKS).unwrap();
        assert!(slab.take().is_none());
        write(&rig.home, slab.address_mut(&rig.home).unwrap(), &batch, value);
        check(&rig.home, slab.address(&rig.home).unwrap(), &batch, value);
    }
    assert_eq!(rig.sim.total_calls(), calls);
    gate.open();
    rig.sim.assert_clean();
}

fn turn_over_on_two_streams(sim: Sim) -> Sim {
    let (rig, slab) = rig_on(sim);
    let gates = (rig.home.hold(), rig.side.hold());
    for (value, stream) in (0..6).zip([&rig.home, &rig.side].into_iter().cycle()) {
        let batch = slab.take_batch(BLOCKS).unwrap();
        write(stream, slab.address_mut(stream).unwrap(), &batch, value);
        check(stream, slab.address(stream).unwrap(), &batch, value);
    }
    drop(gates);
    rig.sim.clone()
}

#[test]
fn streams_that_use_the_whole_slab_are_ordered() {
    (0..8).for_each(|seed| turn_over_on_two_streams(Sim::new(GIB).with_seed(seed)).assert_clean());
    let unordered = turn_over_on_two_streams(Sim::new(GIB).ignoring_waits());
    assert!(unordered.violations().iter().any(|violation| violation.rule == Rule::Race));
}

#[test]
fn a_lent_batch_comes_back_behind_one_event_and_holds_nobody_up() {
    let (rig, slab) = rig();
    let (mut swapped, kept) = (slab.take_batch(6).unwrap(), slab.take_batch(2).unwrap());
    let (home_gate, side_gate) = (rig.home.hold(), rig.side.hold());
    write(&rig.home, slab.address_mut(&rig.home).unwrap(), &swapped, 1);
    let loan = slab.lend(&mut swapped, &rig.side).unwrap();
    check(&rig.side, loan.address().unwrap(), loan.blocks(), 1);
    let (calls, records) = (rig.sim.total_calls(), rig.sim.calls("record_event"));
    drop(loan);
    assert_eq!(rig.sim.total_calls(), calls);

    write(&rig.home, slab.address_mut(&rig.home).unwrap(), &kept, 2);
    home_gate.open();
    assert!(rig.home.try_synchronize(), "the slab's stream waits for the borrower");
    assert!(slab.take().is_none() && slab.take().is_none() && slab.has_pending());
    side_gate.open();
    rig.side.synchronize();
    write(&rig.home, slab.address_mut(&rig.home).unwrap(), &slab.take_batch(6).unwrap(), 3);
    assert_eq!(rig.sim.calls("record_event"), records + 1);
    assert!(!slab.has_pending());
    rig.sim.assert_clean();
}

#[test]
fn a_slow_borrower_keeps_only_its_own_blocks() {
    let (rig, slab) = rig();
    let (gate, fast) = (rig.side.hold(), rig.sim.stream());
    let _lane = rig.lane.pool().lane(&fast).unwrap();
    for (count, stream) in [(3, &fast), (5, &rig.side)] {
        let loan = slab.lend(&mut slab.take_batch(count).unwrap(), stream).unwrap();
        write(stream, loan.address().unwrap(), loan.blocks(), 1);
    }
    fast.synchronize();
    assert_eq!(slab.reclaim(), Ok(3));
    gate.open();
    rig.side.synchronize();
    rig.sim.inject(Fault::nth(0).of("query_event"));
    assert!(matches!(slab.reclaim(), Err(Error::Driver(_))));
    assert_eq!(slab.reclaim(), Ok(5));
    assert_all_free(&slab);
    rig.sim.assert_clean();
}

#[test]
fn a_loan_or_a_recall_to_the_legacy_stream_spares_a_blocking_streams_capture() {
    let sim = Sim::new(GIB);
    let pool = Pool::builder(sim.clone()).build().unwrap();
    let [home, side] = [sim.legacy_stream(), sim.stream()].map(|it| pool.lane(&it).unwrap());
    let slab = Slab::<u8, _>::new(&home, BLOCKS, BLOCK_BYTES as usize).unwrap();
    let mut loan = slab.lend(&mut slab.take().unwrap().into(), side.stream()).unwrap();
    let (gate, blocking) = (side.stream().hold(), sim.blocking_stream());
    write(side.stream(), loan.address().unwrap(), loan.blocks(), 1);
    let other = Slab::<u8, _>::new(&side, BLOCKS, BLOCK_BYTES as usize).unwrap();
    blocking.begin_capture(CaptureMode::Global);
    let refusal = other.lend(&mut other.take().unwrap().into(), home.stream()).unwrap_err();
    assert_eq!(refusal, Error::Capturing);
    assert_eq!(loan.recall().unwrap_err(), Error::Capturing);
    blocking.end_capture().unwrap();
    assert_eq!(loan.recall().unwrap().len(), 1);
    drop(gate);
    sim.assert_clean();
}

#[test]
fn a_loan_stays_out_of_captures_and_off_unknown_streams() {
    let (rig, slab) = rig();
    let mut batch = slab.take_batch(BLOCKS - 1).unwrap();
    assert_eq!(slab.lend(&mut batch, &rig.sim.stream()).unwrap_err(), Error::UnknownStream);
    let mut loan = slab.lend(&mut slab.take().unwrap().into(), &rig.side).unwrap();
    rig.side.begin_capture(CaptureMode::Global);
    assert_eq!(slab.lend(&mut batch, &rig.side).unwrap_err(), Error::Capturing);
    assert_eq!(loan.address(), Err(Error::Capturing));
    rig.home.begin_capture(CaptureMode::Global);
    assert_eq!(loan.recall().unwrap_err(), Error::Capturing);
    rig.home.end_capture().unwrap();
    drop(loan);
    assert!(slab.take().is_none());
    rig.side.end_capture().unwrap();
    assert_eq!(batch.len(), BLOCKS as usize - 1);
    drop(batch);
    rig.sim.synchronize();
    assert_all_free(&slab);
    rig.sim.assert_clean();
}

#[test]
fn a_graph_keeps_the_whole_slab() {
    let (rig, slab) = rig();
    rig.home.begin_capture(CaptureMode::Global);
    write(&rig.home, slab.address_mut(&rig.home).unwrap(), &slab.take_batch(1).unwrap(), 1);
    let graph = rig.home.end_capture().unwrap();
    drop(slab);
    assert!(matches!(rig.lane.alloc::<u8>(1), Err(Error::OutOfMemory(_))));
    graph.launch(&rig.home);
    drop(graph);
    rig.sim.synchronize();
    assert_all_free(&Slab::new(&rig.lane, BLOCKS, BLOCK_BYTES as usize).unwrap());
    rig.sim.assert_clean();
}

#[test]
fn the_count_of_free_blocks_follows_takes_returns_and_truncations() {
    let ((_rig, slab), mut random) = (rig(), fastrand::Rng::with_seed(1));
    let mut batches: Vec<Batch> = Vec::new();
    for _ in 0..2000 {
        match (random.usize(..3), random.usize(..batches.len().max(1))) {
            (0, _) => batches.extend(slab.take_batch(random.u32(..5))),
            (_, _) if batches.is_empty() => {}
            (1, which) => drop(batches.swap_remove(which)),
            (_, which) => {
                let (before, len) = (Vec::from_iter(batches[which].indices()), random.usize(..5));
                batches[which].truncate(len);
                assert!(batches[which].indices().eq(before.into_iter().take(len)));
            }
        }
        assert_eq!(
            slab.free_blocks() as usize + batches.iter().map(Batch::len).sum::<usize>(),
            BLOCKS as usize
        );
    }
}

#[test]
fn a_copy_of_blocks_that_makes_no_sense_is_refused() {
    let (rig, slab) = rig();
    let other_lane = Pool::builder(rig.sim.clone()).build().unwrap().lane(&rig.home).unwrap();
    let [alike, narrow] =
        [BLOCK_BYTES as usize, 1].map(|len| Slab::<u8, _>::new(&other_lane, 2, len).unwrap());
    let (mut to, calls) = (slab.take_batch(2).unwrap(), rig.sim.calls("copy"));
    let refusals = [
        (slab.copy_blocks(&rig.home, &mut to, &slab, [2]), "1 elements"),
        (slab.copy_blocks(&rig.home, &mut to, &slab, [2, BLOCKS]), "outside"),
        (slab.copy_blocks(&rig.home, &mut to, &slab, [2, 0]), "from and to"),
        (slab.copy_blocks(&rig.home, &mut to, &narrow, [0, 1]), "lengths"),
        (alike.copy_blocks(&rig.home, &mut to, &slab, [2, 3]), "another slab"),
        (
            slab.lend_shared(vec![alike.take().unwrap().share()], &rig.side).map(drop),
            "another slab",
        ),
        (
            alike
                .lend(&mut alike.take_batch(2).unwrap(), &rig.home)
                .unwrap()
                .copy_from(&mut slab.lend(&mut to, &rig.side).unwrap()),
            "streams",
        ),
    ];
    for (result, cause) in refusals {
        assert!(result.unwrap_err().to_string().contains(cause), "{cause}");
    }
    assert_eq!(rig.sim.calls("copy"), calls);
}

#[test]
fn a_loan_to_a_per_thread_stream_takes_no_work_elsewhere() {
    let (rig, slab) = rig();
    let loan = slab.lend(&mut slab.take_batch(1).unwrap(), &rig.sim.per_thread_stream()).unwrap();
    assert!(loan.address().is_ok());
    let elsewhere = std::thread::spawn(move || loan.address()).join().unwrap();
    assert!(elsewhere.unwrap_err().to_string().contains("per-thread"));
}

#[test]
fn a_write_to_the_whole_slab_follows_its_loans() {
    for is_dropped in [false, true] {
        let (rig, mut slab) = rig();
        let (gate, loan) =
            (rig.side.hold(), slab.lend(&mut slab.take_batch(1).unwrap(), &rig.side).unwrap());
        write(&rig.side, loan.address().unwrap(), loan.blocks(), 1);
        let _loan = Some(loan).filter(|_| !is_dropped);
        slab.as_view_mut().zero(&rig.home).unwrap();
        gate.open();
        rig.sim.assert_clean();
    }
}

#[test]
fn a_shared_loan_waits_for_no_stream_of_an_earlier_one() {
    let (rig, slab) = rig();
    let third = rig.lane.pool().lane(&rig.sim.stream()).unwrap();
    drop(slab.lend(&mut slab.take_batch(BLOCKS).unwrap(), &rig.side).unwrap());
    rig.sim.synchronize();
    let (block, _gate) = (slab.take().unwrap().share(), rig.side.hold());
    drop(slab.lend_shared(vec![block], third.stream()).unwrap());
    third.stream().synchronize();
    assert_eq!(slab.free_blocks(), BLOCKS);
}

#[test]
fn a_panic_in_the_middle_of_a_copy_leaves_its_work_ordered() {
    const COUNT: usize = 300;
    let (rig, _) = rig();
    let slab = Slab::<u8, _>::new(&rig.lane, COUNT as u32 + 2, 256).unwrap();
    let (_source, mut first) = (slab.take().unwrap(), slab.take_batch(1).unwrap());
    let (mut rest, gate) = (slab.take_batch(COUNT as u32).unwrap(), rig.home.hold());
    slab.copy_blocks(&rig.home, &mut first, &slab, [0]).unwrap();
    slab.address(&rig.side).unwrap();
    let from =
        (0..COUNT).map(|_| if rig.sim.calls("copy") > 1 { panic!("some are queued") } else { 0 });
    let copy = std::panic::AssertUnwindSafe(|| slab.copy_blocks(&rig.home, &mut rest, &slab, from));
    assert!(std::panic::catch_unwind(copy).is_err());
    rig.side.read(slab.address(&rig.side).unwrap() + 512, 256);
    gate.open();
    rig.sim.assert_clean();
}
