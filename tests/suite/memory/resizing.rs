//! A slab that grows and shrinks under kernels and graphs.

use cupool::slab::Batch;
use cupool::{Lane, ResizableSlab, Slab};

use crate::rig::{MIB, Rig, Stream, eventually};

scenarios!(
    a_slab_grows_and_shrinks_under_queued_kernels,
    a_graph_goes_on_working_as_the_slab_resizes,
    a_trim_waits_for_a_graphs_launch_on_another_stream,
    a_slabs_memory_passes_to_a_sibling_and_back,
    a_resized_slab_outlasts_a_sleep,
);

/// Three blocks straddle each of a fixed pool's pages.
const BLOCK: usize = 12 * MIB;

type Cache<R> = ResizableSlab<u8, <R as Rig>::Driver>;

fn cache<R: Rig>(lane: &Lane<R::Driver>) -> Cache<R> {
    Slab::resizable(lane, 128, BLOCK).unwrap()
}

/// Takes so many new blocks, and queues a write of `value` to them.
fn fill<R: Rig>(rig: &R, slab: &Cache<R>, stream: &Stream<R>, count: u32, value: u8) -> Batch {
    slab.reserve(count).unwrap();
    let (batch, base) = (slab.take_batch(count).unwrap(), slab.address_mut(stream).unwrap());
    batch
        .indices()
        .for_each(|it| rig.write_raw(stream, base + u64::from(it) * BLOCK as u64, BLOCK, value));
    batch
}

fn check<R: Rig>(rig: &R, slab: &Cache<R>, stream: &Stream<R>, batch: &Batch, value: u8) {
    let base = slab.address(stream).unwrap();
    batch
        .indices()
        .for_each(|it| rig.check_raw(stream, base + u64::from(it) * BLOCK as u64, BLOCK, value));
}

fn trim_to<R: Rig>(rig: &R, slab: &Cache<R>, most_bytes: usize) {
    eventually("the slab shrinks", || {
        rig.let_run();
        slab.trim(0).unwrap();
        slab.allocated_bytes() <= most_bytes as u64
    });
}

fn a_slab_grows_and_shrinks_under_queued_kernels<R: Rig>(rig: &R) {
    for builder in [rig.builder(256 * MIB), rig.builder(256 * MIB).fixed()] {
        let pool = builder.build().unwrap();
        let ((lane, stream), (other, side)) = (rig.lane(&pool), rig.lane(&pool));
        let slab = cache::<R>(&lane);
        let kept = fill(rig, &slab, &stream, 2, 1);
        let (base, gate) = (slab.address(&stream), rig.hold(&stream));
        let returned = fill(rig, &slab, &stream, 14, 2);
        check(rig, &slab, &stream, &returned, 2);
        drop(returned);
        assert_eq!((slab.trim(0), slab.blocks()), (Ok(0), 2), "the kernels still need the memory");
        assert!(other.alloc::<u8>(128 * MIB).is_err());
        rig.open(gate);
        trim_to(rig, &slab, 32 * MIB);
        let neighbour = rig.filled(&other, 224 * MIB, 3);
        check(rig, &slab, &stream, &kept, 1);
        rig.check(&side, neighbour.as_view(), 3);
        assert_eq!(slab.address(&stream), base);
    }
}

fn a_graph_goes_on_working_as_the_slab_resizes<R: Rig>(rig: &R) {
    let (lane, stream) = rig.lane(&rig.pool(256 * MIB));
    let slab = cache::<R>(&lane);
    let kept = fill(rig, &slab, &stream, 2, 1);
    let graph = rig.capture(&stream, || check(rig, &slab, &stream, &kept, 1));
    for value in 2..5 {
        rig.launch(&graph, &stream);
        let more = fill(rig, &slab, &stream, 10, value);
        rig.launch(&graph, &stream);
        check(rig, &slab, &stream, &more, value);
        drop(more);
        trim_to(rig, &slab, 32 * MIB);
    }
    rig.launch(&graph, &stream);
    rig.finish(&stream);
}

fn a_trim_waits_for_a_graphs_launch_on_another_stream<R: Rig>(rig: &R) {
    let ((mut lane, stream), side) = (rig.lane(&rig.pool(256 * MIB)), rig.stream());
    let slab = cache::<R>(&lane);
    let batch = fill(rig, &slab, &stream, 4, 1);
    let body = |_: &mut Lane<_>| -> Result<(), cupool::Error> {
        check(rig, &slab, &stream, &batch, 1);
        Ok(())
    };
    let (graph, ()) = lane.capture(body).unwrap();
    rig.synchronize(&stream);
    let gate = rig.hold(&side);
    graph.launch(&side).unwrap();
    drop(batch);
    for _ in 0..2 {
        assert_eq!(slab.trim(0), Ok(0));
        rig.let_run();
    }
    rig.open(gate);
    trim_to(rig, &slab, 0);
}

fn a_slabs_memory_passes_to_a_sibling_and_back<R: Rig>(rig: &R) {
    for builder in [rig.builder(192 * MIB), rig.builder(192 * MIB).fixed()] {
        let parent = builder.build().unwrap();
        let [(lane, stream), (other, side)] = ["llm", "speech"]
            .map(|name| rig.lane(&parent.child(name, 192 * MIB as u64).floor(0).build().unwrap()));
        let slab = cache::<R>(&lane);
        for value in 1..3 {
            check(rig, &slab, &stream, &fill(rig, &slab, &stream, 16, value), value);
            assert!(other.alloc::<u8>(32 * MIB).is_err());
            trim_to(rig, &slab, 0);
            rig.check(&side, rig.filled(&other, 192 * MIB, 9).as_view(), 9);
            rig.synchronize(&side);
        }
    }
}

fn a_resized_slab_outlasts_a_sleep<R: Rig>(rig: &R) {
    let pool = rig.pool(256 * MIB);
    let (lane, stream) = rig.lane(&pool);
    let host = pool.companion(cupool::Backing::Pinned).build().unwrap().lane(&stream).unwrap();
    let slab = cache::<R>(&lane);
    let (low, high) = (fill(rig, &slab, &stream, 8, 1), fill(rig, &slab, &stream, 2, 2));
    drop(low);
    trim_to(rig, &slab, 32 * MIB);
    pool.sleep(Some(&host)).unwrap();
    assert_eq!(
        (slab.reserve(1), slab.trim(0)),
        (Err(cupool::Error::Asleep), Err(cupool::Error::Asleep))
    );
    pool.wake().unwrap();
    let low = fill(rig, &slab, &stream, 4, 3);
    check(rig, &slab, &stream, &high, 2);
    check(rig, &slab, &stream, &low, 3);
}
