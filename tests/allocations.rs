//! Allocating, freeing, growing and failing make no host allocation.

use std::sync::Arc;

use cupool::driver::{
    Capabilities, Capture, DriverResult, GraphWatch, Place, RawEvent, RawPage, RawStream,
};
use cupool::sim::{CaptureMode, Fault, Sim, SimStream};
use cupool::{Backing, Builder, Checking, Driver, GIB, Lane, MIB, Pool, Recorder};
use cupool_testkit::host_heap::{Counting, host_allocations, uncounted};

#[global_allocator]
static ALLOCATOR: Counting = Counting;

/// The simulated device, whose own bookkeeping stands for a driver's and is not counted.
#[derive(Clone)]
struct Quiet(Sim);

macro_rules! forward {
    ($($name:ident($($argument:ident: $type:ty),*) -> $result:ty;)*) => {$(
        fn $name(&self, $($argument: $type),*) -> $result {
            uncounted(|| self.0.$name($($argument),*))
        }
    )*};
}

macro_rules! forward_unsafe {
    ($($name:ident($($argument:ident: $type:ty),*) -> $result:ty;)*) => {$(
        unsafe fn $name(&self, $($argument: $type),*) -> DriverResult<$result> {
            // SAFETY: the caller's promise.
            uncounted(|| unsafe { self.0.$name($($argument),*) })
        }
    )*};
}

// SAFETY: every call goes to the simulated device.
unsafe impl Driver for Quiet {
    type Stream = SimStream;

    forward! {
        capabilities() -> Capabilities;
        forked() -> bool;
        enter() -> DriverResult<u32>;
        leave(token: u32) -> ();
        memory(backing: Backing) -> DriverResult<(u64, u64)>;
        locate(stream: &SimStream) -> (RawStream, Place);
        is_eager(stream: &SimStream) -> bool;
        synchronize_device() -> DriverResult;
        create_stream() -> DriverResult<RawStream>;
        create_event() -> DriverResult<RawEvent>;
        reserve_addresses(bytes: u64) -> DriverResult<u64>;
        create_page(bytes: u64) -> DriverResult<RawPage>;
        raise_release_threshold(bytes: u64) -> DriverResult;
    }

    forward_unsafe! {
        capture(stream: RawStream) -> Capture;
        watch_graph(stream: RawStream, watch: &Arc<GraphWatch>) -> ();
        capture_mark(stream: RawStream) -> Option<usize>;
        stream_id(stream: RawStream) -> u64;
        destroy_stream(stream: RawStream) -> ();
        synchronize_stream(stream: RawStream) -> ();
        destroy_event(event: RawEvent) -> ();
        record_event(event: RawEvent, stream: RawStream) -> ();
        query_event(event: RawEvent) -> bool;
        wait_event(stream: RawStream, event: RawEvent) -> ();
        free_addresses(address: u64, bytes: u64) -> ();
        release_page(page: RawPage) -> ();
        map(address: u64, bytes: u64, page: RawPage) -> ();
        set_access(address: u64, bytes: u64, peer: Option<u32>) -> ();
        unmap(address: u64, bytes: u64) -> ();
        allocate(backing: Backing, bytes: u64, stream: RawStream) -> u64;
        free(backing: Backing, address: u64, stream: RawStream) -> ();
        prefetch(address: u64, bytes: u64, to_host: bool, stream: RawStream) -> ();
        fill(address: u64, bytes: u64, value: u8, stream: RawStream) -> ();
        copy(to: u64, from: u64, bytes: u64, stream: RawStream) -> ();
        upload(to: u64, from: *const u8, bytes: u64, stream: RawStream) -> ();
        download(to: *mut u8, from: u64, bytes: u64, stream: RawStream) -> ();
    }

    fn for_stream(&self, stream: &SimStream) -> Self {
        Self(self.0.for_stream(stream))
    }

    fn enable_peer(&self, backing: Backing, peer: &Self) -> DriverResult<u32> {
        self.0.enable_peer(backing, &peer.0)
    }
}

/// Random requests of every kind against a budget of 64 MiB, which makes many of them fail.
fn churn<D: Driver>(lanes: &mut [Lane<D>], rounds: u64) {
    let mut held: [_; 24] = std::array::from_fn(|_| None);
    for round in 1..=rounds {
        let random = round
            .wrapping_mul(0x9E37_79B9_7F4A_7C15)
            .rotate_left(29)
            .wrapping_mul(0xBF58_476D_1CE4_E5B9);
        let [slot, lane, kind, user, scale, ..] = (random >> 24).to_le_bytes().map(usize::from);
        let (lane, len) = (&lanes[lane % lanes.len()], (random >> 40) as usize >> (scale % 4 * 5));
        let buffer = match kind % 16 {
            0 => lane.alloc_aligned::<u8>(len, 1 << 16),
            1 => lane.try_alloc(len),
            2 => lane.alloc_zeros(len),
            3 => lane.alloc(0),
            4 => lane.alloc(usize::MAX),
            5 => lane.alloc_exportable(len),
            6 => lane
                .alloc_growable(0, len)
                .and_then(|mut grown| grown.grow_to(len).map(|()| grown.into_buffer())),
            7 => lane.pool().trim().and_then(|_| lane.alloc(len)),
            _ => lane.alloc(len),
        };
        let stream = lanes[user % lanes.len()].stream();
        held[slot % 24] =
            buffer.and_then(|mut buffer| buffer.fill(stream, 1).map(|()| buffer)).ok();
    }
}

fn labelled_lanes<D: Driver>(builder: Builder<D>, streams: &[Arc<D::Stream>]) -> Vec<Lane<D>> {
    let handled = builder.budget(64 * MIB).on_out_of_memory(|_| false).on_event(|_| {});
    let pool = handled.recorder(Arc::new(Recorder::new(64))).build().unwrap();
    let mut lanes: Vec<_> = streams.iter().map(|stream| pool.lane(stream).unwrap()).collect();
    lanes[0].set_label(pool.label("first").unwrap());
    lanes
}

fn assert_churn_allocates_nothing<D: Driver>(builder: Builder<D>, streams: &[Arc<D::Stream>]) {
    let mut lanes = labelled_lanes(builder, streams);
    assert_eq!(host_allocations(|| churn(&mut lanes, 1500)), 0);
    let (pool, stats) = (lanes[0].pool(), lanes[0].pool().stats());
    assert!(stats.growths > 1 && stats.failures > 0, "{stats:?}");
    assert!(stats.page_moves > 0 || pool.backing() != Backing::Virtual, "{stats:?}");
}

#[test]
fn the_counter_counts() {
    assert_eq!(host_allocations(|| drop(std::hint::black_box(vec![1]))), 1);
}

#[test]
fn on_host_memory() {
    assert_churn_allocates_nothing(Pool::host(), &[Arc::default(), Arc::default()]);
}

#[test]
fn on_every_simulated_backing_and_mode() {
    let sim = Sim::new(GIB);
    let streams = [sim.stream(), sim.legacy_stream(), sim.per_thread_stream()];
    let builder = || Pool::builder(Quiet(sim.clone()));
    for backing in
        [Backing::Virtual, Backing::Plain, Backing::DriverPool, Backing::Managed, Backing::Pinned]
    {
        assert_churn_allocates_nothing(builder().backing(backing), &streams);
    }
    assert_churn_allocates_nothing(builder().checking(Checking::Guards), &streams);
    assert_churn_allocates_nothing(
        builder().backing(Backing::Plain).checking(Checking::PassThrough),
        &streams,
    );
    sim.assert_clean();
}

#[test]
fn in_captures_and_with_faults_and_full_capacities() {
    let sim = Sim::new(GIB);
    let streams = [sim.stream()];
    for (blocks, pages) in [(1 << 16, 1 << 10), (24, 1 << 10), (1 << 16, 8)] {
        let builder = Pool::builder(Quiet(sim.clone())).blocks(blocks).pages(pages);
        let mut lanes = labelled_lanes(builder, &streams);
        for fault in 0..40 {
            sim.inject(Fault::nth(fault * 3));
            assert_eq!(host_allocations(|| churn(&mut lanes, 60)), 0);
        }
        sim.heal();
        streams[0].begin_capture(CaptureMode::Global);
        assert_eq!(host_allocations(|| churn(&mut lanes, 200)), 0);
        let _graph = streams[0].end_capture().unwrap();
        assert!(lanes[0].pool().stats().graph_bytes > 0);
    }
    assert!(sim.faults_injected() > 60);
}

#[test]
fn on_the_warm_path_and_on_another_thread() {
    let lane = Pool::host().budget(64 * MIB).build().unwrap().host_lane().unwrap();
    let mut buffers = Vec::with_capacity(2000);
    assert_eq!(
        host_allocations(|| buffers.extend((0..2000).map(|len| lane.alloc::<u8>(len).unwrap()))),
        0
    );
    assert_eq!(host_allocations(|| buffers.truncate(1000)), 0);
    assert_eq!(std::thread::spawn(move || host_allocations(|| buffers.clear())).join().unwrap(), 0);
}

#[test]
#[ignore = "needs a GPU"]
fn gpu_on_device_memory() {
    let context = cupool::context(0).unwrap();
    let streams = [context.new_stream().unwrap(), context.default_stream()];
    assert_churn_allocates_nothing(Pool::device(&context), &streams);
}

#[test]
fn in_a_family_with_a_slab_that_resizes() {
    for is_fixed in [false, true] {
        let sim = Sim::new(GIB);
        let root = Pool::builder(Quiet(sim.clone())).budget(96 * MIB).on_event(|_| {});
        let root = if is_fixed { root.fixed().page_size(2 * MIB) } else { root }.build().unwrap();
        let child = |_| root.child("child", 96 * MIB).floor(8 * MIB).on_recall(|_| false).build();
        let children = [0, 1].map(child).map(Result::unwrap);
        let streams = [sim.stream(), sim.stream()];
        let mut lanes =
            children.each_ref().map(|it| streams.each_ref().map(|stream| it.lane(stream).unwrap()));
        let slab = cupool::Slab::<u8, _, _>::resizable(&lanes[0][0], 64, 1 << 20).unwrap();
        let count = host_allocations(|| {
            for turn in 0..6 {
                churn(&mut lanes[turn % 2], 200);
                uncounted(|| sim.synchronize());
                slab.reserve(48).and_then(|()| slab.trim(0)).unwrap();
                root.keep_ready(16 * MIB).unwrap();
            }
        });
        assert_eq!(count, 0);
        assert!(children.iter().all(|child| child.stats().peak_reserved_bytes > 48 * MIB));
    }
}

#[test]
fn a_slabs_tokens_and_loans() {
    let sim = Sim::new(GIB);
    let streams = [sim.stream(), sim.stream()];
    let lanes = labelled_lanes(Pool::builder(Quiet(sim.clone())), &streams);
    let slab = cupool::Slab::<u8, _>::new(&lanes[0], 8, 256).unwrap();
    let count = host_allocations(|| {
        let (shared, mut batch) = (slab.take().unwrap().share(), slab.take_batch(6).unwrap());
        batch.append(slab.take().unwrap()).unwrap();
        drop((shared.clone(), shared, slab.lend(&mut batch, &streams[1]).unwrap()));
        uncounted(|| sim.synchronize());
        assert!(slab.take_batch(8).is_some());
    });
    assert_eq!(count, 0);
}
