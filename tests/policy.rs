//! The choices of the miss policy. Any of them would be safe and would serve the request, so the
//! random programs cannot tell them apart.
//!
//! Where a choice turns on a tuning constant, the cases lie well to either side of it.

use cupool::sim::{CaptureMode, Fault, Sim};
use cupool::{Backing, Buffer, Builder, Error, Lane, Limit, MIB, OutOfMemory, Pool};

/// The smallest page, and in a pool of 128 or more the least that a lane is given at a time.
const PAGE: u64 = 2 * MIB;

type Bytes = Buffer<u8, Sim>;

fn builder(budget_pages: u64) -> Builder<Sim> {
    Pool::builder(Sim::new(4096 * PAGE)).budget(budget_pages * PAGE).page_size(PAGE)
}

fn lanes<const COUNT: usize>(pool: &Pool<Sim>) -> [Lane<Sim>; COUNT] {
    [(); COUNT].map(|()| pool.lane(&pool.driver().stream()).unwrap())
}

/// A buffer with work queued on it.
#[track_caller]
fn take(lane: &Lane<Sim>, bytes: u64) -> Bytes {
    lane.alloc_zeros(bytes as usize).unwrap()
}

fn at(buffer: &Bytes) -> u64 {
    buffer.address(buffer.stream()).unwrap()
}

fn reserved_pages(pool: &Pool<Sim>) -> u64 {
    pool.stats().reserved_bytes / PAGE
}

/// Leaves the lane runs of these many free pages, with a live page after each. Returns the runs'
/// addresses and the live pages.
fn leave_runs(lane: &Lane<Sim>, runs: &[u64]) -> (Vec<u64>, Vec<Bytes>) {
    let pairs = runs.iter().map(|pages| (take(lane, pages * PAGE), take(lane, PAGE)));
    let (freed, kept): (Vec<_>, Vec<_>) = pairs.unzip();
    lane.stream().synchronize();
    (freed.iter().map(at).collect(), kept)
}

#[track_caller]
fn refusal(lane: &Lane<Sim>, bytes: u64) -> OutOfMemory {
    cupool_testkit::out_of_memory(lane.alloc::<u8>(bytes as usize))
}

#[test]
fn with_room_a_lane_grows_instead_of_waiting_moving_or_scraping() {
    for backing in [Backing::Virtual, Backing::Plain] {
        let pool = builder(256).backing(backing).build().unwrap();
        let [busy, scattered, taker] = lanes(&pool);
        let (_gate, freed) = (busy.stream().hold(), take(&busy, 2 * PAGE));
        let _live = (leave_runs(&scattered, &[1, 1, 1]), take(&scattered, 256));
        drop(freed);
        let _large = take(&taker, 2 * PAGE);
        assert_eq!((taker.stats().takes, pool.stats().page_moves), (0, 0));
        assert_eq!(pool.driver().calls("wait_event"), 0);
    }
    let pool = builder(256).build().unwrap();
    let [first, second] = lanes(&pool);
    let _small = take(&first, 256);
    pool.driver().synchronize();
    take(&second, 256);
    assert_eq!((second.stats().takes, reserved_pages(&pool)), (0, 2));
}

#[test]
fn growth_goes_on_from_the_lanes_last_block() {
    let pool = builder(256).build().unwrap();
    let [lane] = lanes(&pool);
    let buffers = [3, 2, 2, 1].map(|halves| take(&lane, halves * PAGE / 2));
    assert!(buffers.windows(2).all(|pair| at(&pair[0]) + pair[0].bytes() == at(&pair[1])));
    assert_eq!(reserved_pages(&pool), 4);
}

#[test]
fn a_chosen_page_size_is_the_largest_and_growth_is_only_what_a_block_lacks() {
    let pool = builder(4096).page_size(4 * PAGE).build().unwrap();
    let [lane] = lanes(&pool);
    let _live = [10, 1].map(|pages| take(&lane, pages * PAGE));
    let sizes = pool.dump().unwrap().pages.into_iter().map(|it| (it.end - it.start) / PAGE);
    assert_eq!(Vec::from_iter(sizes), [4, 4, 2, 1]);
}

#[test]
fn segments_grow_with_the_pool_up_to_a_limit() {
    let pool = builder(2048).backing(Backing::Plain).build().unwrap();
    let ([lane], mut live) = (lanes(&pool), Vec::new());
    for pages in 1..=1500 {
        live.push(take(&lane, PAGE));
        assert!(reserved_pages(&pool) <= pages + (pages / 4).min(64));
    }
    assert!(lane.stats().growths < 1500 / 5);
}

#[test]
fn small_blocks_go_to_the_far_end_of_memory_that_cannot_be_lengthened() {
    for is_fixed in [true, false] {
        let builder = builder(128).reserve(8 * PAGE);
        let pool = if is_fixed { builder.fixed() } else { builder }.build().unwrap();
        let ([lane], pages) = (lanes(&pool), pool.dump().unwrap().pages);
        let small = take(&lane, 256);
        assert_eq!(at(&small), pages[if is_fixed { 127 } else { 0 }].start);
        assert_eq!(lane.stats().reserved_bytes, PAGE);
        assert_eq!(at(&take(&lane, PAGE)), pages[usize::from(!is_fixed)].start);
    }
}

#[test]
fn a_lanes_heaps_stay_apart_while_there_is_room_and_the_small_one_is_small() {
    for (small_pages, budget_pages, growth_pages) in [(4, 256, 2), (64, 256, 0), (4, 4, 0)] {
        let pool = builder(budget_pages).build().unwrap();
        let [lane] = lanes(&pool);
        drop(Vec::from_iter((0..64 * small_pages).map(|_| take(&lane, PAGE / 64))));
        take(&lane, 2 * PAGE);
        assert_eq!(reserved_pages(&pool), small_pages + growth_pages);
    }
}

#[test]
fn unowned_memory_comes_first_then_surplus_then_growth() {
    let pool = builder(1024).build().unwrap();
    let [closed, quiet, taker] = lanes(&pool);
    let large = take(&quiet, 100 * PAGE);
    let ((unowned, _live), surplus) = (leave_runs(&closed, &[100]), at(&large));
    drop(closed);
    let first = take(&taker, 100 * PAGE);
    assert_eq!((at(&first), taker.stats().takes), (unowned[0], 0));
    drop(large);
    pool.driver().synchronize();
    let taken = [100, 100].map(|pages| take(&taker, pages * PAGE));
    assert_eq!((at(&taken[0]), taker.stats().takes, taker.stats().growths), (surplus, 1, 1));
}

#[test]
fn light_lanes_keep_their_memory_and_stop_missing() {
    let pool = builder(1024).build().unwrap();
    let lanes = lanes::<3>(&pool);
    for turn in 0..300 {
        take(&lanes[turn % 3], 2 * PAGE);
        pool.driver().synchronize();
    }
    assert_eq!((pool.stats().misses, reserved_pages(&pool)), (3, 6));
}

#[test]
fn a_light_lane_keeps_its_memory_beside_a_heavy_one_that_uses_views() {
    let pool = Pool::builder(Sim::new(4096 * PAGE)).build().unwrap();
    let [heavy, light] = lanes(&pool);
    let _live = leave_runs(&heavy, &[100; 4]);
    for _ in 0..100 {
        take(&heavy, 300 * PAGE);
        take(&light, 2 * PAGE);
        pool.driver().synchronize();
    }
    assert!(pool.stats().page_moves > 0 && light.stats().misses < 5, "{:?}", light.stats());
}

#[test]
fn a_lane_that_takes_over_a_load_gets_all_of_it_in_one_miss() {
    let pool = builder(1024).build().unwrap();
    let [giver, taker] = lanes(&pool);
    let _live = leave_runs(&giver, &[30, 120, 40]);
    let _taken = [25, 100, 35].map(|pages| take(&taker, pages * PAGE));
    assert_eq!((taker.stats().misses, taker.stats().growths), (1, 0));
}

#[test]
fn without_room_a_lane_makes_a_view_of_finished_pages_before_it_waits() {
    let pool = builder(6).build().unwrap();
    let [busy, scattered, taker] = lanes(&pool);
    let (_gate, freed) = (busy.stream().hold(), take(&busy, 2 * PAGE));
    let (_live, address) = (leave_runs(&scattered, &[1, 1]), at(&freed));
    drop(freed);
    let _view = take(&taker, 2 * PAGE);
    assert_eq!((pool.driver().calls("wait_event"), pool.stats().page_moves), (0, 2));
    assert_eq!(at(&take(&taker, 2 * PAGE)), address);
    assert_eq!((pool.driver().calls("wait_event"), pool.stats().page_moves), (1, 2));
}

#[test]
fn with_no_budget_a_view_is_made_only_if_growth_would_leave_the_pool_far_too_large() {
    for (hole_pages, has_view) in [(2, false), (100, true)] {
        let pool = Pool::builder(Sim::new(4096 * PAGE)).page_size(PAGE).build().unwrap();
        let [lane] = lanes(&pool);
        let _live = leave_runs(&lane, &[hole_pages; 4]);
        take(&lane, 3 * hole_pages * PAGE);
        assert_eq!(pool.stats().page_moves > 0, has_view, "holes of {hole_pages} pages");
    }
}

#[test]
fn a_refusal_names_its_limit() {
    let pool = builder(8).fixed().build().unwrap();
    let [lane] = lanes(&pool);
    let _live = leave_runs(&lane, &[2, 2, 1]);
    let mut limit = |pages| refusal(&lane, pages * PAGE).limit;
    assert_eq!(
        [3, 5, 6, 9].map(&mut limit),
        [[Limit::Fragmentation; 2], [Limit::Budget; 2]].as_flattened()
    );
    let _child = pool.child("child", 2 * PAGE).build().unwrap();
    assert_eq!([3, 4].map(limit), [Limit::Fragmentation, Limit::Budget]);

    let pool = Pool::builder(Sim::new(6 * PAGE)).budget(10 * PAGE).build().unwrap();
    let [lane] = lanes(&pool);
    let _live = leave_runs(&lane, &[1, 1]);
    let limits = [5, 8, 9].map(|pages| refusal(&lane, pages * PAGE).limit);
    assert_eq!(limits, [Limit::Device, Limit::Device, Limit::Budget]);
}

#[test]
fn memory_is_called_pending_only_if_it_would_be_enough() {
    let pool = builder(9).take_from_lanes(false).build().unwrap();
    let [busy, lane] = lanes(&pool);
    let (_live, _gate) = (leave_runs(&lane, &[2]), busy.stream().hold());
    take(&busy, 3 * PAGE);
    drop(busy);
    let figures = refusal(&lane, 8 * PAGE);
    assert_eq!((figures.limit, figures.pending_bytes), (Limit::Pending, 3 * PAGE));
    assert_eq!(refusal(&lane, 9 * PAGE).limit, Limit::Budget);

    // A stream that captures cannot be fenced, so what its lane has free is pending too.
    let pool = builder(3).build().unwrap();
    let [capturing, lane] = lanes(&pool);
    take(&capturing, 3 * PAGE);
    capturing.stream().begin_capture(CaptureMode::Global);
    assert_eq!(refusal(&lane, PAGE).pending_bytes, 3 * PAGE);
    capturing.stream().end_capture().unwrap();
}

#[test]
fn the_drivers_pool_blames_a_capture_only_if_the_budget_has_room() {
    for (backing, pages, limit) in [
        (Backing::DriverPool, 2, Some(Limit::Capture)),
        (Backing::DriverPool, 3, Some(Limit::Budget)),
        (Backing::Plain, 2, None),
        (Backing::Plain, 3, Some(Limit::Budget)),
    ] {
        let pool = builder(4).backing(backing).build().unwrap();
        let [lane] = lanes(&pool);
        let _live = take(&lane, 2 * PAGE);
        lane.stream().begin_capture(CaptureMode::Global);
        match limit {
            Some(limit) => assert_eq!(refusal(&lane, pages * PAGE).limit, limit),
            None => drop(take(&lane, pages * PAGE)),
        }
        lane.stream().end_capture().unwrap();
    }
}

#[test]
fn with_stealing_off_a_capture_still_has_its_own_streams_memory_and_no_other() {
    let pool = builder(4).take_from_lanes(false).build().unwrap();
    let [lane, other] = lanes(&pool);
    let (own, _) = (at(&take(&lane, 2 * PAGE)), take(&other, 2 * PAGE));
    pool.driver().synchronize();
    lane.stream().begin_capture(CaptureMode::Global);
    take(&lane, 256);
    let scratch = take(&lane, PAGE);
    assert!((own..own + 2 * PAGE).contains(&at(&scratch)));
    refusal(&lane, 2 * PAGE);
    lane.stream().end_capture().unwrap();
}

#[test]
fn a_group_that_cannot_lengthen_its_scratch_takes_another_run() {
    let pool = builder(4).build().unwrap();
    let [mut lane, other] = lanes(&pool);
    let [first, _live, shared] = [2, 3, 3].map(|halves| take(&other, halves * PAGE / 2));
    drop(first);
    pool.driver().synchronize();
    // SAFETY: the group is this pool's, and its graph is never launched.
    unsafe { lane.set_graph_group(Some(pool.graph_group().unwrap())) };
    lane.stream().begin_capture(CaptureMode::Global);
    let _scratch = take(&lane, PAGE / 4);
    drop(take(&lane, PAGE / 4));
    drop(shared);
    take(&lane, 3 * PAGE / 2);
    lane.stream().end_capture().unwrap();
}

#[test]
fn a_reserved_lanes_pending_blocks_go_only_to_itself() {
    let pool = builder(2).build().unwrap();
    let [reserved, other] = lanes(&pool);
    reserved.reserve(2 * PAGE).unwrap();
    let (buffer, _gate) = (take(&reserved, 2 * PAGE), other.stream().hold());
    buffer.declare(other.stream()).unwrap();
    drop(buffer);
    refusal(&other, PAGE);
    take(&reserved, PAGE);
}

/// Fails to map a view, for which the lane has given up the free pages of its small heap.
fn fail_a_view_of_the_small_heap(lane: &Lane<Sim>) -> Vec<Bytes> {
    lane.reserve(6 * PAGE).unwrap();
    let (_, live) = leave_runs(lane, &[2, 0]);
    drop((0..256).map(|_| take(lane, PAGE / 64)).collect::<Vec<_>>());
    lane.pool().driver().inject(Fault::nth(0).of("map"));
    assert!(matches!(lane.alloc::<u8>(4 * PAGE as usize), Err(Error::Driver(_))));
    live
}

#[test]
fn a_view_that_fails_leaves_the_reservation_whole() {
    let pool = builder(6).build().unwrap();
    let [lane] = lanes(&pool);
    let _live = fail_a_view_of_the_small_heap(&lane);
    assert_eq!(lane.stats().reserved_bytes, 6 * PAGE);
}

#[test]
fn a_reservation_is_not_made_whole_with_memory_that_another_stream_is_using() {
    let pool = builder(8).take_from_lanes(false).build().unwrap();
    let [busy, lane] = lanes(&pool);
    let (gate, lowest) = (busy.stream().hold(), take(&busy, 2 * PAGE));
    let address = at(&lowest);
    drop((lowest, busy));
    let _live = fail_a_view_of_the_small_heap(&lane);
    let refill = [(); 2].map(|()| take(&lane, 2 * PAGE));
    assert!(refill.iter().all(|buffer| at(buffer) != address));
    drop(gate);
    pool.driver().assert_clean();
}

#[test]
fn a_reservation_counts_the_lanes_own_pending_blocks_once() {
    let pool = builder(32).build().unwrap();
    let [lane, other] = lanes(&pool);
    let (pending, _live) = (take(&lane, 8 * PAGE), take(&other, 24 * PAGE));
    let _gate = other.stream().hold();
    pending.declare(other.stream()).unwrap();
    drop(pending);
    lane.reserve(16 * PAGE).unwrap_err();
    lane.reserve(8 * PAGE).unwrap();
}

#[test]
fn a_lane_whose_buffers_all_visit_another_stream_seldom_misses_unless_it_may_not_be_stolen_from() {
    for may_steal in [true, false] {
        let pool = builder(256).take_from_lanes(may_steal).build().unwrap();
        let [lane, reader] = lanes(&pool);
        for _ in 0..2000 {
            take(&lane, PAGE).declare(reader.stream()).unwrap();
            pool.driver().synchronize();
        }
        match may_steal {
            true => assert!(lane.stats().misses < 2000 / 4 && reserved_pages(&pool) < 64),
            false => assert_eq!(reserved_pages(&pool), 1),
        }
    }
}

#[test]
fn a_reservation_takes_memory_only_as_far_as_the_lane_lacks_it() {
    let pool = builder(256).build().unwrap();
    let [lane] = lanes(&pool);
    let _live = leave_runs(&lane, &[1, 1]);
    for pages in [3, 4] {
        lane.reserve(pages * PAGE).unwrap();
        assert_eq!(reserved_pages(&pool), 4);
    }
    lane.reserve(9 * PAGE).unwrap();
    assert!(lane.stats().reserved_bytes >= 9 * PAGE);
}

#[test]
fn a_lane_gets_the_slots_that_others_have_spare() {
    let pool = builder(256).blocks(64).build().unwrap();
    let [mut first, mut second] = lanes(&pool);
    let fill = |lane: &Lane<Sim>| Vec::from_iter(std::iter::from_fn(|| lane.alloc::<u8>(1).ok()));
    let counts = [&mut first, &mut second].map(|lane| fill(lane).len());
    assert!(counts[0] > 50 && counts[1] > 50, "{counts:?}");
}

#[test]
fn a_segment_has_room_for_its_buffers_alignment() {
    let pool = builder(8).backing(Backing::Plain).build().unwrap();
    let [lane] = lanes(&pool);
    drop(take(&lane, 5 * PAGE));
    pool.driver().synchronize();
    // Only after the first segment has gone is there room for this one and its padding.
    let aligned = lane.alloc_aligned::<u8>(3 * PAGE as usize, 4 * PAGE).unwrap();
    assert_eq!(at(&aligned) % (4 * PAGE), 0);
}

#[test]
fn a_capture_outside_a_group_takes_surplus_before_it_grows() {
    let pool = builder(256).build().unwrap();
    let [lane, other] = lanes(&pool);
    let (runs, _live) = leave_runs(&other, &[100]);
    lane.stream().begin_capture(CaptureMode::Global);
    assert_eq!(at(&take(&lane, 2 * PAGE)), runs[0]);
    lane.stream().end_capture().unwrap();
}

#[test]
fn surplus_includes_what_other_threads_have_freed() {
    let pool = builder(256).build().unwrap();
    let [lane, other] = lanes(&pool);
    let buffer = take(&other, 100 * PAGE);
    let address = at(&buffer);
    std::thread::spawn(move || drop(buffer)).join().unwrap();
    pool.driver().synchronize();
    assert_eq!(at(&take(&lane, 2 * PAGE)), address);
}

#[test]
fn in_a_capture_only_the_drivers_pool_keeps_its_free_segments() {
    for (backing, fits) in [(Backing::Plain, true), (Backing::DriverPool, false)] {
        let pool = builder(4).backing(backing).build().unwrap();
        let [lane, other] = lanes(&pool);
        drop(take(&other, 2 * PAGE));
        pool.driver().synchronize();
        lane.stream().begin_capture(CaptureMode::Global);
        assert_eq!(lane.alloc::<u8>(3 * PAGE as usize).is_ok(), fits);
        assert_eq!(reserved_pages(&pool), if fits { 3 } else { 2 });
        lane.stream().end_capture().unwrap();
    }
}

#[test]
fn small_blocks_go_to_the_far_end_of_a_run_that_a_live_block_ends() {
    let pool = builder(256).build().unwrap();
    let [closed, taker] = lanes(&pool);
    let (runs, _live) = leave_runs(&closed, &[3]);
    drop(closed);
    assert_eq!(at(&take(&taker, 256)), runs[0] + 2 * PAGE);
}

#[test]
fn only_memory_from_an_open_lane_counts_as_stolen() {
    let pool = builder(4).build().unwrap();
    let [closed, taker] = lanes(&pool);
    let (buffer, _gate) = (take(&closed, 4 * PAGE), closed.stream().hold());
    let [reader] = lanes(&pool);
    let _reading = reader.stream().hold();
    buffer.declare(reader.stream()).unwrap();
    drop((closed, buffer));
    take(&taker, PAGE);
    assert_eq!(taker.stats().takes, 0);
}

#[test]
fn of_two_runs_growth_lengthens_the_longer_or_else_the_lanes_own() {
    for (other_pages, is_own) in [(2, true), (3, false)] {
        let pool = builder(256).build().unwrap();
        let [closed, taker] = lanes(&pool);
        let own = take(&taker, 2 * PAGE);
        let gap = take(&taker, 20 * PAGE);
        let other = take(&closed, other_pages * PAGE);
        let addresses = [at(&own), at(&other)];
        drop(gap);
        pool.driver().synchronize();
        pool.trim_to(0).unwrap();
        drop((own, other, closed));
        pool.driver().synchronize();
        assert_eq!(at(&take(&taker, 6 * PAGE)), addresses[usize::from(!is_own)]);
    }
}

#[test]
fn a_full_list_of_unowned_runs_still_gives_its_memory_out() {
    let builder = builder(32).backing(Backing::Plain).fixed().take_from_lanes(false);
    let pool = builder.blocks(8).pages(1).build().unwrap();
    let mut gates = Vec::new();
    // Each busy lane that closes leaves a run with a fence of its own.
    let closes = (0..31).take_while(|_| {
        let [lane] = lanes(&pool);
        gates.push(lane.stream().hold());
        lane.alloc_zeros::<u8>(PAGE as usize).is_ok()
    });
    assert_eq!(closes.count(), 8 + 1);
    drop(gates);
    pool.driver().synchronize();
    let [lane] = lanes(&pool);
    take(&lane, 32 * PAGE);
}

/// The pages that a request maps.
fn pages_mapped(pool: &Pool<Sim>, lane: &Lane<Sim>, pages: u64) -> u64 {
    let before = pool.stats().page_moves;
    take(lane, pages * PAGE);
    pool.stats().page_moves - before
}

#[test]
fn a_view_that_lacks_few_pages_is_mended_and_one_that_lacks_many_is_left_alone() {
    for (lacking, mapped) in [(0, 0), (1, 1), (20, 40)] {
        let pool = builder(80).build().unwrap();
        let [lane] = lanes(&pool);
        let (_, mut live) = leave_runs(&lane, &[1; 40]);
        assert_eq!(pages_mapped(&pool, &lane, 40), 40);
        let mut holes: Vec<_> = (0..40).map(|_| take(&lane, PAGE)).collect();
        holes.sort_by_key(at);
        holes.truncate(lacking);
        live.drain(..lacking);
        lane.stream().synchronize();
        assert_eq!(pages_mapped(&pool, &lane, 40), mapped, "{lacking} lacking");
    }
}

#[test]
fn a_busy_view_is_lengthened_for_a_larger_request() {
    let pool = builder(80).build().unwrap();
    let [lane] = lanes(&pool);
    let _live = leave_runs(&lane, &[1; 40]);
    let _gate = lane.stream().hold();
    assert_eq!([39, 40].map(|pages| pages_mapped(&pool, &lane, pages)), [39, 1]);
}

#[test]
fn two_uses_do_not_fight_over_one_view_for_ever() {
    let pool = builder(82).build().unwrap();
    let [lane] = lanes(&pool);
    let _live = leave_runs(&lane, &[1; 41]);
    let mut turn = |number: usize| {
        let mut holes: Vec<_> = (0..41).map(|_| take(&lane, PAGE)).collect();
        holes.sort_by_key(at);
        let _in_the_way = { holes }.remove(number % 2 * 20);
        lane.stream().synchronize();
        pages_mapped(&pool, &lane, 40)
    };
    let mapped: Vec<_> = (0..100).map(&mut turn).collect();
    assert_eq!((&mapped[..3], &mapped[90..]), (&[40, 1, 1][..], &[0; 10][..]));
}
