//! The shortest forms of programs that reach rare states.

use cupool::sim::{Fault, Live, Sim};
use cupool::{ALIGN, Backing, Checking, MIB, Pool};

const PAGE: u64 = 2 * MIB;

fn pages(count: u64) -> usize {
    (count * PAGE) as usize
}

#[test]
fn a_device_with_no_room_for_a_large_page_gives_small_ones() {
    let sim = Sim::new(3 * PAGE);
    let pool = Pool::builder(sim.clone()).budget(8 * PAGE).page_size(2 * PAGE).build().unwrap();
    let lane = pool.lane(&sim.stream()).unwrap();
    let first = lane.alloc::<u8>(pages(1)).unwrap();
    drop((first, lane.alloc::<u8>(pages(1)).unwrap()));
    lane.alloc_growable::<u8>(pages(3), pages(3)).unwrap();
    sim.assert_clean();
}

#[test]
fn a_free_page_moves_to_meet_a_large_alignment() {
    let sim = Sim::new(8 * PAGE);
    let pool = Pool::builder(sim.clone()).budget(4 * PAGE).build().unwrap();
    let lane = pool.lane(&sim.stream()).unwrap();
    let misaligned = lane.alloc::<u8>(pages(1)).unwrap().address(lane.stream()).unwrap();
    assert_ne!(misaligned % (2 * PAGE), 0);
    lane.alloc_aligned::<u8>(pages(4), 2 * PAGE).unwrap();
    sim.assert_clean();
}

#[test]
fn a_growable_buffer_and_a_reservation_leave_each_other_alone() {
    let sim = Sim::new(8 * PAGE);
    let pool = Pool::builder(sim.clone()).budget(4 * PAGE).build().unwrap();
    let lane = pool.lane(&sim.stream()).unwrap();
    let mut growable = lane.alloc_growable::<u8>(pages(3), pages(4)).unwrap();
    lane.reserve(PAGE).unwrap();
    growable.grow_to(pages(4)).unwrap_err();
    drop(growable);
    lane.try_alloc::<u8>(pages(1)).unwrap();
}

#[test]
fn a_lane_that_got_only_some_of_its_events_leaks_none() {
    let sim = Sim::new(PAGE);
    let pool = Pool::builder(sim.clone()).build().unwrap();
    sim.inject(Fault::nth(1).of("create_event"));
    pool.lane(&sim.stream()).unwrap_err();
    pool.close().unwrap();
    assert_eq!(sim.live(), Live::default());
}

#[test]
fn the_peak_counts_a_segment_that_failed_on_arrival() {
    let sim = Sim::new(PAGE);
    let pool = Pool::builder(sim.clone()).backing(Backing::Managed).build().unwrap();
    sim.inject(Fault::nth(0).of("synchronize_stream"));
    pool.lane(&sim.stream()).unwrap().alloc::<u8>(1).unwrap_err();
    assert!(pool.stats().peak_reserved_bytes > 0);
}

#[test]
fn memory_that_finishes_during_a_miss_is_found_or_called_pending() {
    for seed in 0..100 {
        let sim = Sim::new(PAGE).with_seed(seed);
        let builder = Pool::builder(sim.clone()).backing(Backing::Pinned);
        let pool = builder.budget(PAGE).reserve(PAGE).build().unwrap();
        let lane = pool.lane(&sim.stream()).unwrap();
        let _kept = lane.alloc::<u8>(pages(1) / 2).unwrap();
        drop(lane.alloc_zeros::<u8>(pages(1) / 2).unwrap());
        let again = lane.alloc::<u8>(pages(1) / 2);
        assert!(again.err().is_none_or(|error| error.is_pending()), "seed {seed}");
    }
}

#[test]
fn what_a_lane_keeps_leaves_the_rest_aligned() {
    // A sixteenth of this is no multiple of the alignment.
    let bytes = 64 * MIB + ALIGN;
    let sim = Sim::new(2 * bytes);
    let builder = Pool::builder(sim.clone()).backing(Backing::Plain).budget(bytes);
    let pool = builder.fixed().build().unwrap();
    let lanes = [(); 2].map(|()| pool.lane(&sim.stream()).unwrap());
    drop(lanes[0].alloc::<u8>(bytes as usize).unwrap());
    for turn in 1..4 {
        let _live = lanes[turn % 2].alloc::<u8>(pages(24)).unwrap();
        assert!(pool.dump().unwrap().blocks.iter().all(|block| block.address % ALIGN == 0));
    }
}

#[test]
fn guard_zones_that_could_not_be_waited_for_keep_their_pages_mapped() {
    for trims in [true, false] {
        let sim = Sim::new(PAGE);
        let pool = Pool::builder(sim.clone()).checking(Checking::Guards).build().unwrap();
        let lane = pool.lane(&sim.stream()).unwrap();
        sim.inject(Fault::nth(0).of("synchronize_stream").for_good());
        lane.alloc::<u8>(1).unwrap_err();
        sim.heal();
        if trims {
            assert_eq!(pool.trim_to(0), Ok(PAGE));
        }
        drop(lane);
        pool.close().unwrap();
        sim.assert_clean();
    }
}

#[test]
fn a_branch_writes_reused_scratch_after_its_last_owner() {
    let sim = Sim::new(8 * PAGE);
    let (origin, branch) = (sim.stream(), sim.stream());
    let mut lane = Pool::builder(sim.clone()).build().unwrap().lane(&origin).unwrap();
    let body = |lane: &mut cupool::Lane<Sim>| {
        branch.wait_for(&origin);
        lane.alloc::<u8>(256)?.fill(&origin, 1)?;
        lane.alloc::<u8>(256)?.fill(&branch, 2).map(|()| origin.wait_for(&branch))
    };
    lane.capture(body).unwrap().0.launch(&origin).unwrap();
    sim.assert_clean();
}

#[test]
fn a_larger_reservation_that_fails_leaves_the_old_one_whole() {
    let sim = Sim::new(8 * PAGE);
    let pool = Pool::builder(sim.clone()).budget(7 * PAGE).build().unwrap();
    let lane = pool.lane(&sim.stream()).unwrap();
    lane.reserve(6 * PAGE).unwrap();
    let [first, _kept, second, _last] =
        [2, 1, 2, 1].map(|count| lane.alloc::<u8>(pages(count)).unwrap());
    drop((first, second));
    sim.inject(Fault::nth(0).of("map"));
    lane.reserve(7 * PAGE).unwrap_err();
    assert_eq!(lane.stats().reserved_bytes, 6 * PAGE);
}

#[test]
fn busy_scratch_of_a_group_that_lives_on_is_not_called_pending() {
    let sim = Sim::new(8 * PAGE);
    let (pool, stream, other) =
        (Pool::builder(sim.clone()).build().unwrap(), sim.stream(), sim.stream());
    let (mut lane, _other_lane) = (pool.lane(&stream).unwrap(), pool.lane(&other).unwrap());
    // SAFETY: the group is this pool's, and its graphs are never launched.
    unsafe { lane.set_graph_group(Some(pool.graph_group().unwrap())) };
    let [(first, buffer), _second] = [(); 2].map(|()| {
        stream.begin_capture(cupool::sim::CaptureMode::Global);
        let buffer = lane.alloc::<u8>(256).unwrap();
        (stream.end_capture().unwrap(), buffer)
    });
    let _gate = other.hold();
    buffer.declare(&other).unwrap();
    drop((first, buffer));
    pool.reclaim().unwrap();
    let dump = pool.dump().unwrap();
    assert_eq!((pool.live_graphs(), dump.stats.pending_bytes), (Ok(1), 0));
    assert!(dump.blocks.iter().all(|block| block.state != cupool::BlockState::Pending));
}

#[test]
fn a_growable_buffer_grows_after_a_growth_that_failed_halfway() {
    let builder = Pool::builder(Sim::new(32 * PAGE)).page_size(4 * PAGE).blocks(64);
    let pool = builder.budget(32 * PAGE).build().unwrap();
    let lane = pool.lane(&pool.driver().stream()).unwrap();
    lane.alloc::<u8>(pages(32)).unwrap();
    let mut growable = lane.alloc_growable::<u8>(0, pages(32)).unwrap();
    let every_slot: Vec<_> = std::iter::from_fn(|| lane.alloc::<u8>(pages(1) / 8).ok()).collect();
    growable.grow_to(pages(4)).unwrap_err();
    drop(every_slot);
    // The page that stayed mapped is now in use at its end.
    let all: Vec<_> = (0..32).map(|_| lane.alloc::<u8>(pages(1)).unwrap()).collect();
    let _highest = all.into_iter().max_by_key(|it| it.address(lane.stream()).unwrap());
    growable.grow_to(pages(1)).unwrap();
    pool.driver().assert_clean();
}

#[test]
fn a_view_that_fails_in_a_capture_leaves_the_graph_its_scratch() {
    let sim = Sim::new(64 * PAGE);
    let pool = Pool::builder(sim.clone()).budget(64 * PAGE).page_size(PAGE).build().unwrap();
    let [mut lane, other] = [(); 2].map(|()| pool.lane(&sim.stream()).unwrap());
    let mut all: Vec<_> = (0..64).map(|_| lane.alloc::<u8>(pages(1)).unwrap()).collect();
    all.sort_by_key(|it| it.address(lane.stream()).unwrap());
    all.remove(1);
    let capture = lane.capture(|lane| {
        let temporaries: Vec<_> = (0..8).map(|_| lane.alloc_zeros::<u8>(pages(1) / 8)).collect();
        temporaries.into_iter().try_for_each(|it| it.map(drop))?;
        sim.inject(Fault::nth(0).of("map"));
        lane.alloc_aligned::<u8>(pages(1) / 8, 32 * PAGE).unwrap_err();
        sim.heal();
        Ok::<_, cupool::Error>(())
    });
    let _graph = capture.unwrap();
    sim.synchronize();
    assert!(other.alloc::<u8>(1).is_err(), "the only free page is the graph's");
}

#[test]
fn a_hole_between_pending_blocks_counts_once() {
    let sim = Sim::new(64 * MIB);
    let pool = Pool::builder(sim.clone()).budget(64 * MIB).thrifty(false).build().unwrap();
    let [lane, other, reader] = [(); 3].map(|()| pool.lane(&sim.stream()).unwrap());
    lane.alloc::<u8>(pages(32)).unwrap();
    let buffers = [2, 50, 1, 1, 10].map(|size| lane.alloc::<u8>(size << 20).unwrap());
    let _gate = reader.stream().hold();
    for buffer in buffers.iter().step_by(2) {
        reader.stream().read(buffer.address(reader.stream()).unwrap(), 256);
    }
    drop(buffers);
    other.alloc::<u8>(pages(32)).unwrap();
}

#[test]
fn a_growable_buffer_that_got_no_page_leaves_nothing_to_wait_for() {
    let sim = Sim::new(8 * PAGE);
    let pool = Pool::builder(sim.clone()).budget(4 * PAGE).pages(1).build().unwrap();
    let lane = pool.lane(&sim.stream()).unwrap();
    let gate = lane.stream().hold();
    let _on_the_only_page = lane.alloc_zeros::<u8>(1).unwrap();
    for _ in 0..3 {
        let error = lane.alloc_growable::<u8>(1, 2).unwrap_err();
        assert_eq!(error, cupool::Error::Capacity { setting: "pages", capacity: 1 });
    }
    gate.open();
    sim.assert_clean();
}
