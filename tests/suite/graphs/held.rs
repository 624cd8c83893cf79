//! The memory that a graph holds, reuses and shares.

use cupool::sim::CaptureMode;
use cupool::{Error, Lane, Pool};
use cupool_testkit::out_of_memory;

use crate::rig::{Bytes, MIB, Rig, eventually};

scenarios!(
    graph_keeps_an_address_allocated_before_the_capture,
    graph_keeps_an_address_allocated_in_the_capture,
    graph_keeps_an_address_that_was_warm_in_the_capture,
    graph_keeps_an_address_in_a_callers_region,
    a_destroyed_graph_keeps_its_memory_until_it_is_idle,
    a_block_stays_until_the_last_of_many_graphs_is_gone,
    a_capture_grows_the_pool_and_reuses_its_scratch,
    a_capture_may_use_its_lanes_reservation,
    a_graphs_output_outlives_its_capture,
    forked_streams_allocate_and_share_buffers,
    graphs_outside_a_group_share_no_scratch,
    a_group_of_32_graphs_holds_little_more_than_the_largest,
    too_many_graphs_is_an_error_that_passes,
);

const BUDGET: usize = 16 * MIB;
const BLOCK: usize = 4 * MIB;

/// Allocates all that the pool will give, and writes `value` to it.
fn fill_pool<R: Rig>(rig: &R, lane: &Lane<R::Driver>, value: u8) -> Vec<Bytes<R>> {
    let mut all: Vec<_> = std::iter::from_fn(|| lane.alloc(MIB).ok()).collect();
    all.iter_mut().for_each(|buffer| rig.write(lane.stream(), buffer.as_view_mut(), value));
    all
}

#[track_caller]
fn assert_whole_budget_returns<R: Rig>(rig: &R, lane: &Lane<R::Driver>) {
    rig.finish(lane.stream());
    eventually("the graph's memory returns", || lane.alloc::<u8>(BUDGET).is_ok());
    assert_eq!(lane.pool().stats().graph_bytes, 0);
}

/// The graph writes a block that has been dropped.
fn graph_keeps_an_address<R: Rig>(rig: &R, lane: Lane<R::Driver>, graph: R::Graph) {
    let stream = lane.stream().clone();
    lane.pool().trim_to(0).unwrap();
    let others = fill_pool(rig, &lane, 2);
    assert_eq!(others.len() * MIB, BUDGET - BLOCK);
    assert_eq!(out_of_memory(lane.alloc::<u8>(MIB)).graph_bytes, BLOCK as u64);
    rig.launch(&graph, &stream);
    others.into_iter().for_each(|buffer| rig.check(&stream, buffer.as_view(), 2));
    drop(graph);
    assert_whole_budget_returns(rig, &lane);
}

fn graph_keeps_an_address_allocated_before_the_capture<R: Rig>(rig: &R) {
    let (lane, stream) = rig.lane(&rig.pool(BUDGET));
    let mut x = lane.alloc::<u8>(BLOCK).unwrap();
    let graph = rig.capture(&stream, || rig.write(&stream, x.as_view_mut(), 1));
    drop(x);
    graph_keeps_an_address(rig, lane, graph);
}

fn graph_keeps_an_address_allocated_in_the_capture<R: Rig>(rig: &R) {
    let (lane, stream) = rig.lane(&rig.pool(BUDGET));
    let graph = rig.capture(&stream, || drop(rig.filled(&lane, BLOCK, 1)));
    graph_keeps_an_address(rig, lane, graph);
}

/// The lane has a block at hand, so the allocation never asks whether the stream is capturing.
fn graph_keeps_an_address_that_was_warm_in_the_capture<R: Rig>(rig: &R) {
    let (lane, stream) = rig.lane(&rig.pool(BUDGET));
    drop(rig.filled(&lane, BUDGET, 0));
    let graph = rig.capture(&stream, || drop(rig.filled(&lane, BLOCK, 1)));
    graph_keeps_an_address(rig, lane, graph);
}

fn graph_keeps_an_address_in_a_callers_region<R: Rig>(rig: &R) {
    let (outer, stream) = rig.lane(&rig.pool(2 * BUDGET));
    let mut memory = rig.filled(&outer, BUDGET + 2 * MIB, 9);
    let start = memory.address_mut(&stream).unwrap() + MIB as u64;
    rig.finish(&stream);
    // SAFETY: the range is idle, and `memory` is left alone until the pool has closed.
    let pool = unsafe { Pool::raw_region(rig.driver(), start, BUDGET as u64) }.build().unwrap();
    let lane = pool.lane(&stream).unwrap();
    let graph = rig.capture(&stream, || drop(rig.filled(&lane, BLOCK, 1)));
    graph_keeps_an_address(rig, lane, graph);
    pool.close().unwrap();
    for offset in [0, MIB + BUDGET] {
        rig.check(&stream, memory.slice(offset..offset + MIB).unwrap(), 9);
    }
}

fn a_destroyed_graph_keeps_its_memory_until_it_is_idle<R: Rig>(rig: &R) {
    let ((lane, a), elsewhere) = (rig.lane(&rig.pool(BUDGET)), rig.stream());
    let graph = rig.capture(&a, || drop(rig.filled(&lane, BLOCK, 1)));
    rig.launch(&graph, &elsewhere);
    rig.finish(&elsewhere);
    let gate = rig.hold(&elsewhere);
    rig.launch(&graph, &elsewhere);
    drop(graph);
    rig.let_run();
    let others = fill_pool(rig, &lane, 2);
    assert_eq!(others.len() * MIB, BUDGET - BLOCK);
    rig.open(gate);
    rig.finish(&elsewhere);
    others.into_iter().for_each(|buffer| rig.check(&a, buffer.as_view(), 2));
    assert_whole_budget_returns(rig, &lane);
}

fn a_block_stays_until_the_last_of_many_graphs_is_gone<R: Rig>(rig: &R) {
    for survivor in [0, 65, 149] {
        let (lane, stream) = rig.lane(&rig.pool(BUDGET));
        let mut x = lane.alloc::<u8>(BLOCK).unwrap();
        let capture = |_| rig.capture(&stream, || rig.write(&stream, x.as_view_mut(), 1));
        let graph = (0..150).map(capture).collect::<Vec<_>>().swap_remove(survivor);
        drop(x);
        rig.let_run();
        graph_keeps_an_address(rig, lane, graph);
    }
}

fn a_capture_grows_the_pool_and_reuses_its_scratch<R: Rig>(rig: &R) {
    for is_warm in [false, true] {
        let pool = rig.pool(8 * BUDGET);
        let (lane, stream) = rig.lane(&pool);
        if is_warm {
            drop(rig.filled(&lane, BUDGET, 0));
        }
        let graph = rig.capture(&stream, || {
            let mut x = rig.filled(&lane, BLOCK, 0);
            for layer in 1..50 {
                let y = rig.filled(&lane, BLOCK, layer);
                rig.check(&stream, x.as_view(), layer - 1);
                x = y;
            }
        });
        pool.reclaim().unwrap();
        assert!(pool.stats().graph_bytes <= 3 * BLOCK as u64, "{:?}", pool.stats());
        (0..3).for_each(|_| rig.launch(&graph, &stream));
    }
}

fn a_capture_may_use_its_lanes_reservation<R: Rig>(rig: &R) {
    let (lane, stream) = rig.lane(&rig.pool(BUDGET));
    lane.reserve(BUDGET as u64).unwrap();
    let graph = rig.capture(&stream, || {
        let mut x = rig.filled(&lane, BLOCK / 2, 0);
        for layer in 1..20 {
            let y = rig.filled(&lane, BLOCK / 2, layer);
            rig.check(&stream, x.as_view(), layer - 1);
            x = y;
        }
    });
    graph_keeps_an_address(rig, lane, graph);
}

pub fn a_graphs_output_outlives_its_capture<R: Rig>(rig: &R) {
    let pool = rig.pool(BUDGET);
    let ((lane, a), (_side, b)) = (rig.lane(&pool), rig.lane(&pool));
    let mut input = lane.alloc::<u8>(BLOCK).unwrap();
    let (graph, output) = rig.capture_in(CaptureMode::Global, &a, || {
        let mut output = lane.alloc::<u8>(BLOCK).unwrap();
        output.copy_from(&a, &input).map(|()| output).unwrap()
    });
    rig.launch(&graph, &a);
    for value in 0..3 {
        rig.write(&a, input.as_view_mut(), value);
        let gate = rig.hold(&a);
        rig.launch(&graph, &a);
        rig.check(&b, output.as_view(), value);
        rig.open(gate);
        // The pool does not see a replay, so ordering it after other streams is the caller's job.
        rig.wait_for(&a, &b);
    }
    drop(graph);
}

pub fn forked_streams_allocate_and_share_buffers<R: Rig>(rig: &R) {
    let pool = rig.pool(4 * BUDGET);
    let ((main, a), (side, b), c) = (rig.lane(&pool), rig.lane(&pool), rig.stream());
    let graph = rig.capture(&a, || {
        rig.wait_for(&b, &a);
        for round in 0..3 {
            // Only the pool orders the branches: on `x` after its write, and apart otherwise.
            let x = rig.filled(&main, MIB, round);
            rig.check(&b, x.as_view(), round);
            drop(x);
            rig.check(&a, rig.filled(&main, MIB, 10).as_view(), 10);
            rig.check(&b, rig.filled(&side, MIB, 20).as_view(), 20);
        }
        // A stream with no lane may join too.
        let y = rig.filled(&main, MIB, 30);
        rig.wait_for(&c, &a);
        rig.check(&c, y.as_view(), 30);
        drop(y);
        rig.filled(&main, MIB, 40);
        rig.wait_for(&a, &b);
        rig.wait_for(&a, &c);
    });
    let others = fill_pool(rig, &side, 50);
    (0..3).for_each(|_| rig.launch(&graph, &a));
    rig.finish(&a);
    others.into_iter().for_each(|buffer| rig.check(&b, buffer.as_view(), 50));
}

fn graphs_outside_a_group_share_no_scratch<R: Rig>(rig: &R) {
    let pool = rig.pool(BUDGET);
    let (lane, stream) = rig.lane(&pool);
    let runs = [1, 2].map(|value| {
        let body = || rig.check(&stream, rig.filled(&lane, BLOCK, value).as_view(), value);
        (rig.capture(&stream, body), rig.stream())
    });
    pool.reclaim().unwrap();
    assert_eq!(pool.stats().graph_bytes, 2 * BLOCK as u64);
    assert_eq!(pool.stats().peak_graph_bytes, 2 * BLOCK as u64);
    for _ in 0..10 {
        runs.iter().for_each(|(graph, stream)| rig.launch(graph, stream));
    }
    runs.iter().for_each(|(_, stream)| rig.finish(stream));
}

/// The activations of a decode step of two layers, each as large as the batch.
fn decode<R: Rig>(rig: &R, lane: &Lane<R::Driver>, batch: usize) {
    let stream = lane.stream().clone();
    let mut hidden = rig.filled(lane, batch * 96 * 1024, 0);
    for (layer, widths) in (1..).zip([&[1, 3, 1][..], &[1, 4, 4, 4]].repeat(2)) {
        let steps: Vec<_> = widths
            .iter()
            .map(|width| rig.filled(lane, width * hidden.len(), 100 + layer))
            .collect();
        let next = rig.filled(lane, hidden.len(), layer);
        steps.iter().for_each(|step| rig.check(&stream, step.as_view(), 100 + layer));
        rig.check(&stream, hidden.as_view(), layer - 1);
        hidden = next;
    }
}

/// What a pool reserves for these graphs in one group, after replaying each.
fn group_bytes<R: Rig>(rig: &R, batches: impl Iterator<Item = usize>) -> u64 {
    let pool = Pool::builder(rig.driver()).build().unwrap();
    let (mut lane, stream) = rig.lane(&pool);
    // SAFETY: all replays are on one stream, and no buffer outlives its capture.
    unsafe { lane.set_graph_group(Some(pool.graph_group().unwrap())) };
    let capture = |batch| rig.capture(&stream, || decode(rig, &lane, batch));
    let graphs: Vec<_> = batches.map(capture).collect();
    graphs.iter().for_each(|graph| rig.launch(graph, &stream));
    rig.finish(&stream);
    pool.stats().reserved_bytes
}

fn a_group_of_32_graphs_holds_little_more_than_the_largest<R: Rig>(rig: &R) {
    let alone = group_bytes(rig, 32..=32);
    let (rising, falling) = (group_bytes(rig, 1..=32), group_bytes(rig, (1..=32).rev()));
    println!("alone {alone}, rising {rising}, falling {falling}");
    assert!(rising.max(falling) <= alone + alone / 4);
}

fn too_many_graphs_is_an_error_that_passes<R: Rig>(rig: &R) {
    let (lane, stream) = rig.lane(&rig.builder(BUDGET).graphs(1).build().unwrap());
    let mut x = lane.alloc::<u8>(BLOCK).unwrap();
    let mut capture = || rig.capture_in(CaptureMode::Global, &stream, || x.fill(&stream, 1));
    let (first, outcome) = capture();
    assert_eq!(outcome, Ok(()));
    assert_eq!(capture().1, Err(Error::Capacity { setting: "graphs", capacity: 1 }));
    drop(first);
    eventually("the graph's slot returns", || capture().1.is_ok());
}
