//! Criterion benchmarks that need no GPU: `cargo bench -p cupool-bench`.
#![allow(missing_docs, reason = "criterion's macros make undocumented public functions")]

use std::hint::black_box;
use std::path::Path;

use criterion::{BatchSize, Criterion, Throughput, criterion_group, criterion_main};
use cupool::arena::{Link, List};
use cupool::sim::Sim;
use cupool::{GIB, MIB, Pool, Slab};
use cupool_bench::contestants::Lanes;
use cupool_bench::device::{Device, Simulated};
use cupool_bench::micro::heap_pass;
use cupool_bench::player::Player;
use cupool_bench::workload::Workload;

const BATCH: u32 = 16;

fn workloads() -> Vec<Workload> {
    Workload::load_all(&Path::new(env!("CARGO_MANIFEST_DIR")).join("traces")).unwrap()
}

fn list(criterion: &mut Criterion) {
    let (list, links) = (List::new(), [const { Link::new() }; BATCH as usize]);
    (0..BATCH).for_each(|index| _ = list.push(&links[..], index));
    criterion.bench_function("list/pop and push", |bencher| {
        bencher.iter(|| list.push(&links[..], list.pop(&links[..]).unwrap()));
    });
}

fn heap(criterion: &mut Criterion) {
    let mut group = criterion.benchmark_group("heap");
    for workload in workloads() {
        group.throughput(Throughput::Elements(workload.events.len() as u64));
        group.bench_function(&workload.name, |bencher| {
            bencher.iter(|| heap_pass(&workload).unwrap())
        });
    }
}

fn simulated(criterion: &mut Criterion) {
    let mut group = criterion.benchmark_group("simulated");
    for workload in workloads() {
        let device = Simulated::default();
        let pool = device.pool().build().unwrap();
        let lanes = Lanes::new(&pool, &device.streams()[..workload.streams]).unwrap();
        let mut player = Player::new(lanes, &workload);
        group.throughput(Throughput::Elements(workload.events.len() as u64));
        group.bench_function(&workload.name, |bencher| bencher.iter(|| player.pass().unwrap()));
    }
}

fn slab(criterion: &mut Criterion) {
    let device = Simulated::default();
    let pool = device.pool().build().unwrap();
    let slab = Slab::<u8, _>::new(&pool.lane(&device.streams()[0]).unwrap(), 64, 256).unwrap();
    criterion.bench_function("slab/take and return", |bencher| {
        bencher.iter(|| slab.take().unwrap().index());
    });
    criterion.bench_function("slab/batch of 16", |bencher| {
        bencher.iter(|| slab.take_batch(black_box(BATCH)).unwrap());
    });
}

/// Only the building is timed. Each pool is dropped before the next is built.
fn empty_pool(criterion: &mut Criterion) {
    criterion.bench_function("pool/build an empty one", |bencher| {
        bencher.iter_batched(|| (), |()| Pool::host().build().unwrap(), BatchSize::PerIteration);
    });
}

/// Calls that could be tempted to look at every buffer.
fn many_buffers(criterion: &mut Criterion) {
    let mut group = criterion.benchmark_group("100,000 buffers");
    let pool = Pool::host().budget(64 * MIB).build().unwrap();
    let mut lane = pool.host_lane().unwrap();
    lane.set_label(pool.label("cache").unwrap());
    let addresses = (0..100_000).map(|_| lane.alloc::<u8>(256).unwrap().into_address());
    let addresses = Vec::from_iter(addresses);
    // SAFETY: each address has been given up, and is taken back once before it is given up again.
    let take_back = |address| unsafe { pool.from_address::<u8>(address) }.unwrap();
    let mut rng = fastrand::Rng::with_seed(1);
    group.bench_function("from_address and into_address", |bencher| {
        bencher.iter(|| take_back(addresses[rng.usize(..addresses.len())]).into_address());
    });
    group.bench_function("refusal that names a label", |bencher| {
        bencher.iter(|| lane.alloc::<u8>(60 << 20).unwrap_err());
    });
    addresses.into_iter().for_each(|address| drop(take_back(address)));
}

/// Writes to one buffer that all the graphs read.
fn graph_input(criterion: &mut Criterion) {
    let mut group = criterion.benchmark_group("input of 8,000 graphs");
    let sim = Sim::new(GIB);
    let (pool, stream) = (Pool::builder(sim.clone()).build().unwrap(), sim.stream());
    let (mut lane, graph_group) = (pool.lane(&stream).unwrap(), pool.graph_group().unwrap());
    let mut input = lane.alloc::<u8>(4096).unwrap();
    let capture = |_| lane.capture_in(graph_group, |_| input.address(&stream)).unwrap().0;
    let graphs = Vec::from_iter((0..8000).map(capture));
    group.bench_function("address_mut", |bencher| {
        bencher.iter(|| input.address_mut(&stream).unwrap());
    });
    let mut graphs = graphs.iter().cycle();
    group.bench_function("address_mut and a launch", |bencher| {
        bencher.iter(|| {
            input.address_mut(&stream).unwrap();
            graphs.next().unwrap().launch(&stream).unwrap();
        });
    });
}

criterion_group!(benches, list, heap, simulated, slab, empty_pool, many_buffers, graph_input);
criterion_main!(benches);
