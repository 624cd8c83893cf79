//! Page sizes, and the driver's work in one call, with default settings. These count, and do not time.

use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::mpsc;
use std::time::Duration;

use cupool::sim::{CaptureMode, Fault, Sim};
use cupool::{BlockState, Buffer, GIB, KIB, Lane, MIB, Pool};
use cupool_testkit::{lanes, out_of_memory, size_between, take};
use fastrand::Rng;

type Bytes = Buffer<u8, Sim>;

const CARD_BYTES: u64 = 80 * GIB;

fn start() -> (Pool<Sim>, Lane<Sim>) {
    let pool = Pool::builder(Sim::new(CARD_BYTES)).build().unwrap();
    let lane = lanes(&pool, 1).remove(0);
    (pool, lane)
}

fn page_calls(sim: &Sim) -> u64 {
    ["create_page", "map", "unmap", "release_page"].map(|call| sim.calls(call)).iter().sum()
}

/// Runs an allocation of `bytes`, which may make 64 calls for pages, and 5 more for each 2 MiB.
#[track_caller]
fn within_its_cost<T>(lane: &Lane<Sim>, bytes: u64, allocate: impl FnOnce() -> T) -> T {
    let (pool, most) = (lane.pool(), 64 + 5 * bytes / (2 * MIB));
    let (before, result) = (page_calls(pool.driver()), allocate());
    let calls = page_calls(pool.driver()) - before;
    assert!(calls <= most, "{calls} calls for {bytes} bytes");
    result
}

#[track_caller]
fn try_take(lane: &Lane<Sim>, bytes: u64) -> Option<Bytes> {
    within_its_cost(lane, bytes, || lane.alloc(bytes as usize).ok())
}

/// Allocates `total_bytes` in buffers of these sizes, and keeps a random share of them. `each` runs before
/// every allocation.
fn thinned_burst(
    lane: &Lane<Sim>,
    (least_bytes, most_bytes, kept_share): (u64, u64, f64),
    mut total_bytes: u64,
    mut each: impl FnMut(),
) -> Vec<Bytes> {
    let (mut random, mut burst) = (Rng::with_seed(1), Vec::new());
    while total_bytes > most_bytes {
        let bytes = size_between(&mut random, least_bytes, most_bytes);
        each();
        burst.push(try_take(lane, bytes).unwrap());
        total_bytes -= bytes;
    }
    burst.retain(|_| random.f64() < kept_share);
    burst
}

/// Trims the pool, which may then hold its live bytes and 4 MiB for each run of live blocks.
#[track_caller]
fn assert_trims_tightly(pool: &Pool<Sim>) {
    pool.driver().synchronize();
    pool.trim_to(0).unwrap();
    let dump = pool.dump().unwrap();
    let live = Vec::from_iter(dump.blocks.iter().filter(|it| it.state == BlockState::Live));
    let runs = live.chunk_by(|one, next| one.address + one.bytes == next.address).count() as u64;
    let (reserved_bytes, live_bytes) = (dump.stats.reserved_bytes, dump.stats.allocated_bytes);
    assert!(reserved_bytes <= live_bytes + runs * 4 * MIB, "{reserved_bytes} for {live_bytes}");
}

#[track_caller]
fn assert_fills_the_card(lane: &Lane<Sim>) {
    let _large = Vec::from_iter(std::iter::from_fn(|| try_take(lane, 256 * MIB)));
    let live_bytes = lane.pool().stats().requested_bytes;
    assert!(live_bytes >= CARD_BYTES / 100 * 94, "out of memory at {} MiB", live_bytes / MIB);
}

#[test]
fn a_thinned_burst_strands_little_wherever_its_memory_came_from() {
    let bursts = [(4 * MIB, 32 * MIB, 0.5), (MIB, 16 * MIB, 0.1), (32 * MIB, 512 * MIB, 0.5)];
    for (count, bytes) in [(0, 0), (1, 70 * GIB), (700, 100 * MIB)] {
        for (burst, trims) in bursts.into_iter().zip([false, true, true]) {
            let (pool, lane) = start();
            drop(Vec::from_iter((0..count).map(|_| take(&lane, bytes))));
            let _kept = thinned_burst(&lane, burst, 70 * GIB, || ());
            if trims {
                assert_trims_tightly(&pool);
            }
            assert_fills_the_card(&lane);
            pool.audit();
        }
    }
}

#[test]
fn a_burst_grows_the_pool_while_a_huge_buffers_work_is_still_queued() {
    let (pool, lane) = start();
    let mut gate = Some(lane.stream().hold());
    lane.alloc_zeros::<u8>(70 << 30).unwrap();
    let mut allocations = 0;
    let _kept = thinned_burst(&lane, (4 * MIB, 32 * MIB, 0.5), 70 * GIB, || {
        allocations += 1;
        if gate.take_if(|_| allocations > 300).is_some() {
            pool.driver().run_unheld();
        }
    });
    assert_trims_tightly(&pool);
    assert_fills_the_card(&lane);
}

#[test]
fn a_stream_that_stays_busy_reuses_large_pages_at_the_ceiling_without_waiting() {
    let (pool, lane) = start();
    let _gate = lane.stream().hold();
    lane.alloc_zeros::<u8>(20 << 30).unwrap();
    let _kept = thinned_burst(&lane, (4 * MIB, 32 * MIB, 1.0), 20 * GIB, || ());
    assert!(pool.stats().reserved_bytes <= 22 * GIB + 32 * MIB, "{:?}", pool.stats());
    assert_eq!(pool.driver().calls("unmap"), 0);
}

#[test]
fn small_survivors_do_not_keep_the_pages_of_large_temporaries() {
    for small_bytes in [512, 512 * KIB, MIB, 4 * MIB + 256] {
        let (pool, lane) = start();
        let pairs = (0..100).map(|_| (take(&lane, 100 * MIB), take(&lane, small_bytes)));
        let (_, _kept): (Vec<_>, Vec<_>) = pairs.unzip();
        assert_trims_tightly(&pool);
    }
}

#[test]
fn a_huge_request_in_a_half_empty_pool_costs_only_what_it_asks_for() {
    let (_pool, lane) = start();
    let _kept = thinned_burst(&lane, (32 * MIB, 512 * MIB, 0.5), CARD_BYTES - GIB, || ());
    assert!(try_take(&lane, 4 * GIB).is_some() && try_take(&lane, 3 * MIB).is_some());
}

#[test]
fn huge_buffers_beside_many_holes_take_fewer_pages_than_expandable_segments() {
    let (pool, lane) = start();
    let pairs = (0..1000).map(|_| (take(&lane, 3 * MIB), take(&lane, 3 * MIB)));
    let (_, _kept): (Vec<_>, Vec<_>) = pairs.unzip();
    for _ in 0..2 {
        let before = page_calls(pool.driver());
        drop([(); 10].map(|()| take(&lane, 4 * GIB)));
        assert!(pool.trim().unwrap() >= 40 * GIB);
        // Expandable segments have pages of 20 MiB, and make four calls for each.
        assert!(page_calls(pool.driver()) - before < 4 * (40 * GIB / (20 * MIB)));
    }
}

#[test]
fn a_cache_of_many_tensors_lies_on_large_pages_after_its_first_4_gib() {
    let (pool, lane) = start();
    let _cache = [(); 32].map(|()| take(&lane, 1536 * MIB));
    assert_eq!(pool.stats().pages_used, 3 * 768 + 29 * 48);
    take(&lane, 256);
    let _after_a_free = take(&lane, 64 * MIB);
    assert_eq!(pool.stats().pages_used, 3 * 768 + 29 * 48 + 1 + 32);
}

#[test]
fn a_freed_load_leaves_only_whole_pages_unowned() {
    let (pool, lane) = start();
    let _kept = thinned_burst(&lane, (16 * MIB, 128 * MIB, 0.5), 12 * GIB, || ());
    let _after_a_miss = take(&lane, 4 * GIB);
    let unowned =
        Vec::from_iter(pool.dump().unwrap().blocks.into_iter().filter(|it| it.stream.is_none()));
    assert!(!unowned.is_empty());
    assert!(
        unowned.iter().all(|it| (it.address | it.bytes).is_multiple_of(2 * MIB)),
        "{unowned:?}"
    );
}

#[test]
fn large_pages_that_a_busy_stream_had_to_share_are_split_once_they_are_free() {
    let pool = Pool::builder(Sim::new(CARD_BYTES)).budget(20 * GIB).build().unwrap();
    let lane = lanes(&pool, 1).remove(0);
    let gate = lane.stream().hold();
    lane.alloc_zeros::<u8>(20 << 30).unwrap();
    let _first = take(&lane, 4 * GIB);
    drop(Vec::from_iter((0..300).map(|_| take(&lane, 50 * MIB + 300 * KIB))));
    drop(gate);
    pool.driver().synchronize();
    let _kept = thinned_burst(&lane, (MIB, 16 * MIB, 0.1), 14 * GIB, || ());
    assert_trims_tightly(&pool);
}

#[test]
fn a_huge_buffer_comes_back_with_no_miss_and_try_alloc_can_use_its_memory() {
    let (pool, lane) = start();
    (0..100).for_each(|_| drop([5, 6].map(|gib| take(&lane, gib * GIB))));
    assert_eq!((pool.stats().misses, pool.stats().reserved_bytes), (2, 11 * GIB));
    assert!(pool.dump().unwrap().blocks.iter().all(|it| it.state == BlockState::Free));
    assert_eq!(pool.stats().largest_free_bytes, 6 * GIB);
    pool.audit();
    assert!(lane.try_alloc::<u8>(10 << 30).is_ok() && lane.try_alloc::<u8>(256).is_ok());
    pool.audit();
}

#[test]
fn a_smaller_huge_buffer_keeps_the_large_pages_that_it_covers() {
    let (pool, lane) = start();
    take(&lane, 60 * GIB);
    let before = page_calls(pool.driver());
    let _smaller = take(&lane, 50 * GIB + 3 * MIB);
    assert_eq!(page_calls(pool.driver()) - before, 2 + 2 * 16);
    assert_trims_tightly(&pool);
}

#[test]
fn a_reservation_and_a_frozen_pool_keep_a_huge_buffers_memory() {
    let (pool, lane) = start();
    let huge = take(&lane, 8 * GIB);
    lane.reserve(8 * GIB).unwrap();
    drop(huge);
    assert_eq!(pool.trim().unwrap(), 0);
    assert!(lane.try_alloc::<u8>(8 << 30).is_ok());

    let (pool, lane) = start();
    take(&lane, 8 * GIB);
    pool.freeze().unwrap();
    let before = page_calls(pool.driver());
    drop([(); 8].map(|()| take(&lane, GIB)));
    assert_eq!(page_calls(pool.driver()), before);
}

#[test]
fn growable_buffers_use_free_large_pages_and_take_only_what_they_ask_for() {
    let (pool, lane) = start();
    take(&lane, 78 * GIB);
    let start = || lane.alloc_growable::<u8>(2 << 20, 64 << 20).unwrap();
    let mut caches = Vec::from_iter((0..4000).map(|_| within_its_cost(&lane, 2 * MIB, start)));
    for cache in &mut caches[..100] {
        within_its_cost(&lane, 40 * MIB, || cache.grow_to(42 << 20)).unwrap();
    }
    let stats = pool.stats();
    assert!(stats.allocated_bytes <= stats.requested_bytes + 100 * 32 * MIB, "{stats:?}");
    assert_eq!(stats.reserved_bytes, 78 * GIB);
    pool.audit();
}

#[test]
fn a_growable_buffer_of_an_even_pool_may_have_pages_of_two_sizes() {
    let pool = Pool::builder(Sim::new(GIB)).even_pages(true).build().unwrap();
    let _buffer = lanes(&pool, 1)[0].alloc_growable::<u8>(36 << 20, 36 << 20).unwrap();
    assert_eq!((pool.stats().pages_used, pool.stats().reserved_bytes), (2, 36 * MIB));
}

#[test]
fn a_dropped_growable_buffer_is_unmapped_a_little_at_a_time() {
    for step_bytes in [2 * MIB, 64 * MIB] {
        let (pool, lane) = start();
        let mut cache = lane.alloc_growable::<u8>(0, 8 << 30).unwrap();
        (1..=8 * GIB / step_bytes).for_each(|it| cache.grow_to((it * step_bytes) as _).unwrap());
        assert_eq!(pool.stats().pages_used, 8 * GIB / step_bytes.min(32 * MIB));
        drop(cache);
        let other = lanes(&pool, 1).remove(0);
        let _kept = [4 * KIB, 3 * MIB, 3 * MIB, 3 * MIB].map(|it| try_take(&other, it).unwrap());
        assert_trims_tightly(&pool);
        assert_eq!(pool.driver().live().reservations, 1);
    }
}

#[test]
fn a_request_that_the_card_cannot_hold_takes_none_of_it() {
    for bytes in [61 * GIB, 2 * GIB] {
        let (pool, lane) = start();
        let neighbour = Pool::builder(pool.driver().clone()).budget(CARD_BYTES + GIB - bytes);
        let _neighbour = neighbour.fixed().build().unwrap();
        let before = page_calls(pool.driver());
        out_of_memory(lane.alloc::<u8>(bytes as usize));
        // The one call is the driver's refusal of all the bytes at once.
        assert_eq!(page_calls(pool.driver()) - before, 1);
        take(&lane, bytes - GIB);
    }
}

/// Runs `other` on another thread inside the next call that creates or releases a page, and lets that call
/// go on only once `other` has returned. The receiver says whether it did.
fn during_paging(sim: &Sim, other: impl FnOnce() + Send + 'static) -> mpsc::Receiver<bool> {
    let ((done, is_done), (verdict, result)) = (mpsc::channel(), mpsc::channel());
    sim.before_page_call(move || {
        std::thread::spawn(move || {
            other();
            done.send(())
        });
        verdict.send(is_done.recv_timeout(Duration::from_secs(30)).is_ok()).unwrap();
    });
    result
}

#[test]
fn a_miss_that_needs_no_page_is_served_while_another_thread_grows_splits_or_trims() {
    let work: [fn(&Lane<Sim>); 3] = [
        |lane| drop(take(lane, 16 * GIB)),
        |lane| drop(take(lane, 2 * GIB)),
        |lane| assert!(lane.pool().trim_to(64 * MIB).unwrap() >= 8 * GIB),
    ];
    for work in work {
        let (pool, lane) = start();
        let spare = take(&lanes(&pool, 1)[0], 64 * MIB);
        take(&lane, 8 * GIB);
        let other = lanes(&pool, 1).remove(0);
        let was_served = during_paging(pool.driver(), move || {
            // The spare's lane is closed, so the miss finds its memory.
            drop(spare);
            take(&other, 8 * MIB);
            assert_eq!(other.stats().misses, 1);
        });
        work(&lane);
        assert_eq!(was_served.try_recv(), Ok(true));
        pool.audit();
    }
}

#[test]
fn a_concurrent_lane_keeps_its_memory_while_it_waits_for_a_page_and_not_once_it_is_idle() {
    let (pool, lane) = start();
    let mut spares: Vec<_> = (0..31).map(|_| take(&lanes(&pool, 1)[0], 8 * MIB)).collect();
    let (other, (keep, _kept)) = (lanes(&pool, 1).remove(0), mpsc::channel());
    // Each of these misses sweeps, and then finds the memory of a closed lane.
    let mut sweeps = |count| {
        let (spares, other, keep) =
            (spares.split_off(spares.len() - count), other.clone(), keep.clone());
        move || {
            for spare in spares {
                drop(spare);
                keep.send(take(&other, 8 * MIB)).unwrap();
            }
        }
    };
    let has_overlapped = during_paging(pool.driver(), sweeps(1));
    take(&lane, GIB);
    let has_swept = during_paging(pool.driver(), sweeps(20));
    take(&lane, KIB);
    assert_eq!([has_overlapped.try_recv(), has_swept.try_recv()], [Ok(true); 2]);
    assert!(lane.stats().reserved_bytes > GIB, "{:?}", lane.stats());
    sweeps(10)();
    assert!(lane.stats().reserved_bytes < GIB, "{:?}", lane.stats());
}

/// CUDA gives up its idle graph memory for a page that does not fit, and refuses the page all the same.
#[test]
fn a_refused_page_is_asked_for_again_if_the_card_then_has_room() {
    for (bytes, page) in [(KIB, 0), (2 * MIB, 0), (64 * MIB, 31)] {
        let (pool, lane) = start();
        pool.driver().inject(Fault::nth(page).of("create_page"));
        take(&lane, bytes);
        assert_eq!(pool.driver().faults_injected(), 1);
        assert_eq!(pool.driver().used_bytes(), bytes.max(2 * MIB));
    }
}

#[test]
fn a_miss_that_loses_its_anchor_during_its_job_finds_what_was_freed_meanwhile() {
    let pool = Pool::builder(Sim::new(GIB)).budget(256 * MIB).thrifty(false).build().unwrap();
    let [asker, freer, busy] = lanes(&pool, 3).try_into().unwrap();
    let (freed, _gate) = (take(&freer, 100 * MIB), busy.stream().hold());
    busy.alloc_zeros::<u8>(100 << 20).unwrap();
    let (keep, _kept) = mpsc::channel();
    let was_served = during_paging(pool.driver(), move || {
        drop(freed);
        keep.send(take(&busy, 100 * MIB)).unwrap();
    });
    take(&asker, 140 * MIB);
    assert_eq!(was_served.try_recv(), Ok(true));
}

#[test]
fn a_groups_scratch_that_cannot_be_extended_grows_once_elsewhere() {
    let (pool, closing) = start();
    let (hole, _wall) = (take(&closing, 8 * MIB), take(&closing, 8 * MIB));
    drop((hole, closing));
    let mut lane = lanes(&pool, 1).remove(0);
    // SAFETY: the group's one graph is never launched.
    unsafe { lane.set_graph_group(Some(pool.graph_group().unwrap())) };
    lane.stream().begin_capture(CaptureMode::Global);
    let _buffers = [8, 16].map(|mib| take(&lane, mib * MIB));
    lane.stream().end_capture().unwrap();
    assert_eq!(pool.stats().reserved_bytes, 32 * MIB);
}

#[test]
fn a_full_table_of_pages_prevents_a_split_and_not_the_allocation() {
    let pool = Pool::builder(Sim::new(CARD_BYTES)).budget(8 * GIB).pages(1024).build().unwrap();
    let lane = lanes(&pool, 1).remove(0);
    take(&lane, 8 * GIB);
    take(&lane, 2 * GIB);
    assert_eq!(pool.stats().pages_used, 256);
}

/// The pool is even, as PyTorch's is, in three runs of four. Its table of blocks is often full, and one of
/// its streams may be stalled.
#[test]
fn random_requests_on_large_pages_end_and_keep_the_books() {
    for seed in 0..400 {
        let mut random = Rng::with_seed(seed);
        let (is_even, blocks) = (random.u8(..4) > 0, random.u32(12..64));
        let builder = Pool::builder(Sim::new(GIB)).budget(512 * MIB).huge_from(32 * MIB);
        let pool = builder.even_pages(is_even).thrifty(!is_even).blocks(blocks).build().unwrap();
        let (lanes, mut live) = (lanes(&pool, 3), Vec::<Bytes>::new());
        let _gate = random.bool().then(|| lanes[0].stream().hold());
        for _ in 0..150 {
            let bytes = size_between(&mut random, 2 * MIB, 300 * MIB) as usize;
            let (lane, before) = (&lanes[random.usize(..3)], page_calls(pool.driver()));
            match random.u8(..6) {
                0..2 if !live.is_empty() => drop(live.swap_remove(random.usize(..live.len()))),
                2 => live.extend(lane.try_alloc(bytes)),
                _ => live.extend(lane.alloc_zeros(bytes)),
            }
            assert!(page_calls(pool.driver()) - before <= 8 * 256, "seed {seed}");
        }
        pool.audit();
        for buffer in live.iter().filter(|_| is_even) {
            let address = buffer.address(buffer.stream()).unwrap();
            let pages = pool.driver().physical(address, buffer.bytes());
            let mut inner = pages.iter().filter(|it| it.is_whole).map(|it| it.range.end);
            let first = inner.next();
            assert!(inner.all(|bytes| Some(bytes) == first), "seed {seed}");
        }
    }
}

#[test]
fn threads_that_grow_split_and_trim_at_once_never_run_out_within_the_budget() {
    let builder = Pool::builder(Sim::new(GIB)).budget(GIB).huge_from(32 * MIB);
    let pool = builder.build().unwrap();
    let work = |(seed, lane): (u64, Lane<Sim>)| {
        let mut random = Rng::with_seed(seed);
        for value in 0..250 {
            let bytes = size_between(&mut random, MIB, 128 * MIB);
            let mut buffer = take(&lane, bytes);
            let address = buffer.address_mut(lane.stream()).unwrap();
            lane.stream().write(address, bytes, value);
            lane.stream().check(address, bytes, value);
            drop(buffer);
            if random.u8(..8) == 0 {
                lane.stream().synchronize();
                lane.pool().trim().unwrap();
            }
        }
    };
    std::thread::scope(|scope| {
        (0..).zip(lanes(&pool, 4)).for_each(|it| drop(scope.spawn(move || work(it))));
    });
    pool.driver().assert_clean();
    pool.audit();
    assert_eq!(pool.stats().reserved_bytes, pool.driver().live().bytes);
}

#[test]
fn a_driver_that_panics_in_a_job_leaves_the_pool_usable() {
    let (pool, lane) = start();
    take(&lane, 8 * GIB);
    pool.driver().before_page_call(|| panic!("on purpose"));
    catch_unwind(AssertUnwindSafe(|| pool.trim())).unwrap_err();
    pool.audit();
    take(&lane, 70 * GIB);
    pool.trim().unwrap();
    assert_eq!(pool.driver().live().bytes, 0);
}
