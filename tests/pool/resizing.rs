//! How much memory a resizable slab holds, and what it refuses.

use std::sync::atomic::{AtomicBool, Ordering};

use cupool::slab::Batch;
use cupool::{Backing, GIB, Limit, MIB, Pool, Slab};

use crate::{Bench, assert_says, limit_of, memory_calls, mib};

#[test]
fn a_gibibyte_comes_and_goes_in_large_pages() {
    for is_fixed in [false, true] {
        let bench = Bench::new(|it| if is_fixed { it.fixed() } else { it }.budget(2 * GIB));
        let slab = Slab::<u8, _, _>::resizable(&bench.lane, 8192, 256 << 10).unwrap();
        assert!(slab.take().is_none() && slab.blocks() == 0);
        let before = memory_calls(&bench.sim);
        slab.reserve(4096).unwrap();
        assert_eq!((slab.free_blocks(), bench.pool.stats().allocated_bytes), (4096, GIB));
        assert_eq!(bench.pool.dump().unwrap().live_by_label()[0].bytes, GIB);
        bench.pool.audit();
        bench.sim.synchronize();
        assert_eq!((slab.trim(0), bench.pool.stats().allocated_bytes), (Ok(GIB), 0));
        assert!(memory_calls(&bench.sim) - before <= 4 * 32);
        drop(slab);
        bench.finish();
    }
}

#[test]
fn a_cache_of_requests_that_come_and_go_holds_little_more_than_they_use() {
    let bench = Bench::new(|builder| builder.budget(4 * GIB));
    let slab = Slab::<u8, _, _>::resizable(&bench.lane, 16384, 256 << 10).unwrap();
    let (mut random, mut requests) = (fastrand::Rng::with_seed(1), Vec::<(Batch, u32)>::new());
    let (mut held, mut used) = (0, 0);
    for step in 0..900 {
        // The load is heavy for the first third, and then a quarter of that.
        if step < 300 || step % 4 == 0 {
            let count = random.u32(20..200);
            slab.reserve(count).unwrap();
            requests.push((slab.take_batch(count).unwrap(), step + random.u32(10..150)));
        }
        requests.retain(|request| request.1 > step);
        slab.trim(0).unwrap();
        held += slab.allocated_bytes() / (256 << 10);
        used += requests.iter().map(|it| it.0.len() as u64).sum::<u64>();
    }
    assert!(held < used * 3 / 2, "{held} blocks were held for {used}");
}

#[test]
fn blocks_of_any_size_keep_their_contents_on_the_host() {
    for block_len in [1000, 4096, 300_000] {
        let lane = Pool::host().budget(64 * MIB).build().unwrap().host_lane().unwrap();
        let (slab, stream) =
            (Slab::<u8, _, _>::resizable(&lane, 64, block_len).unwrap(), lane.stream());
        let mut staging = Slab::<u8, _>::new(&lane, 1, block_len).unwrap();
        let mut one = staging.take_batch(1).unwrap();
        slab.reserve(64).unwrap();
        let mut blocks = Vec::from_iter((0..64).map(|_| slab.take_batch(1).unwrap()));
        for block in &mut blocks {
            staging.as_view_mut().fill(stream, block.indices().sum::<u32>() as u8).unwrap();
            slab.copy_blocks(stream, block, &staging, [0]).unwrap();
        }
        blocks.retain(|it| it.indices().sum::<u32>() % 50 == 7);
        slab.trim(0).unwrap();
        slab.reserve(1).unwrap();
        for index in blocks.iter().flat_map(Batch::indices) {
            staging.copy_blocks(stream, &mut one, &slab, [index]).unwrap();
            assert_eq!(staging.as_view().to_vec(stream).unwrap(), vec![index as u8; block_len]);
        }
    }
}

#[test]
fn what_a_slab_cannot_do_is_an_error() {
    let bench = Bench::new(|builder| builder.budget(16 * MIB));
    let slab = Slab::<u8, _, _>::resizable(&bench.lane, 32, mib(1)).unwrap();
    assert_says(slab.reserve(33), &["maximum"]);
    assert_eq!((limit_of(slab.reserve(17)), slab.blocks()), (Limit::Budget, 0));
    slab.reserve(2).unwrap();
    let mut own = slab.take_batch(1).unwrap();
    assert_says(slab.copy_blocks(&bench.stream, &mut own, &slab, [9]), &["no memory for it"]);
    assert_says(Slab::<u8, _, _>::resizable(&bench.lane, 0, 1), &["from 1 to"]);
    let plain = Bench::new(|builder| builder.backing(Backing::Plain));
    assert_says(Slab::<u8, _, _>::resizable(&plain.lane, 1, 1), &["`Backing::Virtual`"]);
}

#[test]
fn no_block_is_taken_twice_or_lost_while_another_thread_resizes() {
    let lane = Pool::host().budget(64 * MIB).build().unwrap().host_lane().unwrap();
    let slab = Slab::<u8, _, _>::resizable(&lane, 512, 16 << 10).unwrap();
    let (is_taken, is_over) = ([const { AtomicBool::new(false) }; 512], AtomicBool::new(false));
    std::thread::scope(|scope| {
        for _ in 0..2 {
            // Relaxed, throughout: the slab's own list orders two holders of one block.
            scope.spawn(|| {
                while !is_over.load(Ordering::Relaxed) {
                    let batch = slab.take_batch(3).unwrap_or_default();
                    for value in [true, false] {
                        let swap = |it| is_taken[it as usize].swap(value, Ordering::Relaxed);
                        assert!(batch.indices().all(|it| swap(it) != value));
                    }
                }
            });
        }
        let rounds =
            (0..100).try_for_each(|_| slab.reserve(200).and_then(|()| slab.trim(8)).map(drop));
        is_over.store(true, Ordering::Relaxed);
        rounds.unwrap();
    });
    assert_eq!(slab.free_blocks(), slab.blocks());
    slab.trim(0).unwrap();
    assert_eq!((slab.blocks(), slab.allocated_bytes()), (0, 0));
}
