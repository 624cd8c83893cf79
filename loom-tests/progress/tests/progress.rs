//! What a thread that stops, at any step, can and cannot keep others from doing.

use std::sync::Arc;
use std::thread;

use cupool::sim::{Live, Sim};
use cupool::slab::{Batch, Loan};
use cupool::{Backing, Buffer, Error, Lane, MIB, Pool, Recorder, Slab};
use cupool_progress_tests::{Here, Outcome, count_steps, race};

const PAGE: usize = 2 * MIB as usize;
const PAGES: usize = 8;

type Bytes = Buffer<u8, Sim>;

fn written(lane: &Lane<Sim>, bytes: usize) -> Bytes {
    lane.alloc_zeros(bytes).unwrap()
}

/// What one of the two threads has. Its buffers are of the first thread's lane, but for one.
struct Hand {
    pool: Pool<Sim>,
    lane: Option<Lane<Sim>>,
    plain: Option<Bytes>,
    /// Used on a second stream.
    travelled: Option<Bytes>,
    /// Of the hand's own lane, and used on the other's stream.
    visitor: Option<Bytes>,
    /// Of a lane that is closed.
    orphan: Option<Bytes>,
    empty: Option<Bytes>,
    slab: Arc<Slab<u8, Sim>>,
    batch: Option<Batch>,
    /// A slab apart, since pending blocks send a count to the driver.
    lender: Arc<Slab<u8, Sim>>,
    /// One with blocks of its own, and one with a block that the other hand has on loan too.
    loans: Option<[Loan<u8, Sim>; 2]>,
}

impl Hand {
    fn lane(&self) -> &Lane<Sim> {
        self.lane.as_ref().unwrap()
    }
}

/// Two warm lanes, of which the first has three free pages.
fn deal(pool: &Pool<Sim>) -> [Hand; 2] {
    let open = || pool.lane(&pool.driver().stream()).unwrap();
    let (first, second, closed) = (open(), open(), open());
    let [slab, lender] = [(); 2].map(|()| Arc::new(Slab::new(&second, 8, 256).unwrap()));
    let shared = lender.take().unwrap().share();
    let mut hands = [(); 2].map(|()| {
        let travelled = written(&first, 256);
        travelled.declare(second.stream()).unwrap();
        Hand {
            pool: pool.clone(),
            lane: None,
            plain: Some(written(&first, 256)),
            travelled: Some(travelled),
            visitor: None,
            orphan: Some(written(&closed, 256)),
            empty: Some(written(&first, 0)),
            slab: slab.clone(),
            batch: slab.take_batch(2),
            lender: lender.clone(),
            loans: Some([
                lender.lend(&mut lender.take_batch(2).unwrap(), first.stream()).unwrap(),
                lender.lend_shared(vec![shared.clone()], first.stream()).unwrap(),
            ]),
        }
    });
    let [own, other] = [&first, &second].map(|lane| written(lane, 256));
    own.declare(second.stream()).unwrap();
    other.declare(first.stream()).unwrap();
    (hands[0].visitor, hands[1].visitor) = (Some(own), Some(other));
    drop(written(&first, 3 * PAGE));
    drop((closed, [written(&first, 256), written(&second, 256)]));
    (hands[0].lane, hands[1].lane) = (Some(first), Some(second));
    hands
}

/// Pauses `paused` at each of its steps in turn, with the first hand, while `other` has the second.
/// Returns at how many of them `other` was held up.
fn sweep(recorded: bool, here: Here, paused: fn(&mut Hand), other: fn(&mut Hand)) -> usize {
    let outcome_at = |step| {
        let sim = Sim::new(1 << 30);
        let builder = Pool::builder(sim.clone()).budget((PAGES * PAGE) as u64).blocks(64);
        let builder = builder.lanes(4).graphs(0).pages(64);
        let builder =
            if recorded { builder.recorder(Arc::new(Recorder::new(64))) } else { builder };
        let pool = builder.build().unwrap();
        let [mut first, mut second] = deal(&pool);
        let outcome = race(step, here, || paused(&mut first), || other(&mut second));
        drop((first, second));
        sim.synchronize();
        written(&pool.lane(&sim.stream()).unwrap(), PAGES * PAGE);
        pool.close().unwrap();
        sim.assert_clean();
        assert_eq!(sim.live(), Live::default());
        outcome
    };
    let outcomes: Vec<_> =
        (0..).map(outcome_at).take_while(|&it| it != Outcome::NeverPaused).collect();
    println!("{} steps", outcomes.len());
    assert!(!outcomes.is_empty());
    outcomes.iter().filter(|&&outcome| outcome == Outcome::OtherHeldUp).count()
}

fn free_all(hand: &mut Hand) {
    (hand.plain, hand.travelled, hand.orphan, hand.empty) = (None, None, None, None);
}

fn allocate_warm(hand: &mut Hand) {
    let misses = hand.lane().stats().misses;
    written(hand.lane(), 256);
    assert_eq!(hand.lane().stats().misses, misses);
}

/// It needs more than the lane has free, so it looks at the other lanes and maps pages.
fn miss(hand: &mut Hand) {
    written(hand.lane(), 5 * PAGE);
}

fn use_slab(hand: &mut Hand) {
    hand.batch = None;
    drop((hand.slab.take().unwrap().share().clone(), hand.slab.take_batch(3).unwrap()));
    assert!(hand.slab.free_blocks() >= 2);
    hand.loans = None;
}

/// Everything that the documentation calls lock-free or wait-free.
fn never_wait(hand: &mut Hand) {
    let plain = hand.plain.as_ref().unwrap();
    plain.address(plain.stream()).unwrap();
    free_all(hand);
    let taken = hand.lane().try_alloc::<u8>(256);
    assert!(matches!(taken, Ok(_) | Err(Error::WouldBlock)));
    take_back_own(hand);
    use_slab(hand);
    assert!(hand.pool.clone().stats().allocations > 0);
}

/// Frees a block that a second stream has used, and then finds no hole, so it fences and polls.
fn take_back_own(hand: &mut Hand) {
    hand.visitor = None;
    for _ in 0..2 {
        assert!(matches!(hand.lane().try_alloc::<u8>(PAGES * PAGE), Err(Error::WouldBlock)));
    }
}

macro_rules! nothing_lock_free_waits_for {
    ($($name:ident: $paused:expr,)*) => {$(
        #[test]
        fn $name() {
            assert_eq!(sweep(false, Here::Paused, $paused, never_wait), 0);
        }
    )*};
}

nothing_lock_free_waits_for! {
    lock_free_calls_pass_the_same_calls: never_wait,
    lock_free_calls_pass_a_miss: miss,
    lock_free_calls_pass_a_trim: |hand| _ = hand.pool.trim_to(0).unwrap(),
    lock_free_calls_pass_a_dump: |hand| _ = hand.pool.dump().unwrap(),
    lock_free_calls_pass_a_lane_closing: |hand| hand.lane = None,
    lock_free_calls_pass_a_lane_reopening: |hand| {
        hand.pool.lane(hand.orphan.as_ref().unwrap().stream()).unwrap();
    },
    lock_free_calls_pass_a_slabs_reclaim: |hand| {
        hand.loans = None;
        hand.lender.reclaim().unwrap();
    },
    lock_free_calls_pass_a_use_on_another_stream: |hand| {
        hand.plain.as_mut().unwrap().address_mut(hand.orphan.as_ref().unwrap().stream()).unwrap();
    },
}

#[test]
fn lock_free_calls_pass_the_same_calls_with_a_recorder() {
    assert_eq!(sweep(true, Here::Paused, never_wait, never_wait), 0);
}

#[test]
fn a_warm_allocation_passes_another_lanes_allocations_and_frees() {
    let busy = |hand: &mut Hand| {
        allocate_warm(hand);
        free_all(hand);
    };
    assert_eq!(sweep(false, Here::Paused, busy, allocate_warm), 0);
}

/// A lane, and a buffer of it that the calling thread has allocated.
fn lane_and_buffer() -> (Lane<Sim>, Bytes) {
    let sim = Sim::new(1 << 30);
    let pool = Pool::builder(sim.clone()).blocks(4096).lanes(1).graphs(0).build().unwrap();
    let lane = pool.lane(&sim.stream()).unwrap();
    drop(written(&lane, 1024));
    let buffer = written(&lane, 256);
    (lane, buffer)
}

/// Tries to allocate while a free of the same lane is paused at each step. Returns the refusals.
fn try_beside_a_free(here: Here) -> usize {
    let mut refusals = 0;
    for step in 0.. {
        let (lane, buffer) = lane_and_buffer();
        let allocate = || refusals += usize::from(lane.try_alloc::<u8>(256).is_err());
        match race(step, here, || drop(buffer), allocate) {
            Outcome::NeverPaused => break,
            outcome => assert_eq!(outcome, Outcome::OtherFinished, "at step {step}"),
        }
    }
    refusals
}

#[test]
fn a_warm_allocation_passes_a_free_from_another_thread() {
    assert_eq!(try_beside_a_free(Here::Other), 0);
}

/// The lane's last thread frees inside its heaps, so the new one finds the claim taken.
#[test]
fn a_free_by_the_lanes_last_thread_makes_an_allocation_miss() {
    assert!(try_beside_a_free(Here::Paused) > 0);
}

/// Runs `other` on a clone of a warm lane, while `paused` stops at each of its steps on the lane itself.
/// Returns at how many of them `other` was held up.
fn beside_a_clone(paused: fn(&Lane<Sim>), other: fn(&Lane<Sim>)) -> usize {
    let outcome_at = |step| {
        let (lane, _buffer) = lane_and_buffer();
        race(step, Here::Paused, || paused(&lane), || other(&lane.clone()))
    };
    let outcomes = (0..).map(outcome_at).take_while(|&it| it != Outcome::NeverPaused);
    outcomes.filter(|&outcome| outcome == Outcome::OtherHeldUp).count()
}

fn allocate_a_block(lane: &Lane<Sim>) {
    lane.alloc::<u8>(256).unwrap();
}

#[test]
fn trying_to_allocate_passes_a_clones_allocation_and_its_miss() {
    let try_allocate = |lane: &Lane<Sim>| {
        assert!(matches!(lane.try_alloc::<u8>(256), Ok(_) | Err(Error::WouldBlock)));
    };
    assert_eq!(beside_a_clone(allocate_a_block, try_allocate), 0);
    assert_eq!(beside_a_clone(|lane| drop(lane.alloc::<u8>(PAGE).unwrap()), try_allocate), 0);
}

#[test]
fn a_warm_allocation_passes_the_making_and_dropping_of_a_clone() {
    assert_eq!(beside_a_clone(|lane| drop(lane.clone()), allocate_a_block), 0);
}

/// Clones that allocate at the same moment take turns, so between them only `try_alloc` is lock-free.
#[test]
fn a_warm_allocation_waits_for_a_clone_that_is_paused_in_the_heap() {
    assert!(beside_a_clone(allocate_a_block, allocate_a_block) > 0);
}

/// A copy to pinned memory marks itself, under the lock of the stream that these calls ask about.
#[test]
fn polling_passes_a_pinned_copy_on_the_same_stream() {
    for step in 0.. {
        let (lane, buffer) = lane_and_buffer();
        let pinned = Pool::builder(lane.pool().driver().clone()).backing(Backing::Pinned);
        let pinned = pinned.blocks(64).lanes(1).graphs(0).build().unwrap();
        let staging = pinned.lane(lane.stream()).unwrap();
        let [mut copied, mut polled] = [(); 2].map(|()| staging.alloc_host::<u8>(256).unwrap());
        polled.zero(lane.stream()).unwrap();
        let poll = || {
            polled.is_ready().unwrap();
            assert!(matches!(polled.try_read(), Ok(_) | Err(Error::WouldBlock)));
        };
        match race(step, Here::Paused, || copied.copy_from(lane.stream(), &buffer).unwrap(), poll) {
            Outcome::NeverPaused => break,
            outcome => assert_eq!(outcome, Outcome::OtherFinished, "at step {step}"),
        }
    }
}

#[test]
fn a_warm_allocation_takes_as_many_steps_however_many_frees_have_piled_up() {
    let steps_after = |frees: usize| {
        let (lane, _buffer) = lane_and_buffer();
        let buffers: Vec<_> = (0..frees).map(|_| lane.alloc::<u8>(256).unwrap()).collect();
        thread::spawn(move || drop(buffers)).join().unwrap();
        count_steps(|| drop(lane.try_alloc::<u8>(256).unwrap()))
    };
    assert_eq!(steps_after(100), steps_after(3000));
}

/// The contract allows this, and it shows that the sweep sees a thread that is held up.
#[test]
fn a_miss_waits_for_a_paused_trim() {
    assert!(sweep(false, Here::Paused, |hand| _ = hand.pool.trim_to(0).unwrap(), miss) > 0);
}
