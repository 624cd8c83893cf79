//! Criterion benchmarks that need no GPU: `cargo bench -p cupool-bench`.
#![allow(missing_docs, reason = "criterion's macros make undocumented public functions")]

use std::hint::black_box;
use std::path::Path;

use criterion::{Criterion, Throughput, criterion_group, criterion_main};
use cupool::Slab;
use cupool::arena::{Link, List};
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

criterion_group!(benches, list, heap, simulated, slab);
criterion_main!(benches);
