//! What a tensor type needs: a lane that is shared, casts, ranges, and one code path for the simulated device.

use std::thread;

use cupool::cudarc::driver::LaunchConfig;
use cupool::driver::{Addressable, Launcher};
use cupool::float8::{F8E4M3, F8E5M2};
use cupool::sim::{CaptureMode, Rule, Sim, SimKernel};
use cupool::{Backing, Driver, Error, GIB, Lane, MIB, Pool, View, ViewMut};

use crate::{Bench, assert_says, mib};

#[test]
fn more_tasks_than_lanes_share_one() {
    let bench = Bench::new(|builder| builder.lanes(1).budget(256 * MIB));
    let mut tasks: Vec<_> = (0..1000_u32).map(|task| (bench.lane.clone(), task)).collect();
    thread::scope(|scope| {
        for tasks in tasks.chunks(125) {
            scope.spawn(move || {
                for (lane, task) in tasks {
                    let len = 1 + *task as usize * 997 % 400_000;
                    let mut x = lane.alloc::<u8>(len).unwrap();
                    x.fill(lane.stream(), *task as u8).unwrap();
                    thread::yield_now();
                    lane.stream().check(x.address(lane.stream()).unwrap(), len as u64, *task as u8);
                }
            });
        }
    });
    assert_eq!((bench.lane.stats().allocations, bench.lane.stats().live_buffers()), (1000, 0));
    bench.pool.audit();
    let Bench { lane, stream, pool, sim } = bench;
    drop(lane);
    tasks.truncate(1);
    assert_says(pool.lane(&stream), &["`Builder::lanes`"]);
    assert!(tasks[0].0.try_alloc::<u8>(1).is_ok(), "its last clone keeps the lane open");
    sim.synchronize();
    drop(tasks);
    Bench { lane: pool.lane(&stream).unwrap(), stream, pool, sim }.finish();
}

#[test]
fn a_clone_allocates_for_a_capture_that_another_runs() {
    let bench = Bench::new(|builder| builder);
    let device = bench.lane.clone();
    let temporary = |_: &mut _| device.alloc_zeros::<u8>(4096).map(drop);
    let (graph, ()) = bench.lane.clone().capture(temporary).unwrap();
    let mut x = device.alloc::<u8>(4096).unwrap();
    x.fill(&bench.stream, 1).and(graph.launch(&bench.stream)).unwrap();
    assert_eq!(x.to_vec(&bench.stream).unwrap(), [1; 4096]);
}

fn row<T, D: Driver>(matrix: View<'_, T, D>, index: usize) -> View<'_, T, D> {
    matrix.slice(2 * index..2 * index + 2).unwrap()
}

fn row_mut<T, D: Driver>(matrix: ViewMut<'_, T, D>, index: usize) -> ViewMut<'_, T, D> {
    matrix.narrow(2 * index..2 * index + 2).unwrap()
}

#[test]
fn casts_and_ranges_keep_the_bytes() {
    let lane = Pool::host().budget(MIB).build().unwrap().host_lane().unwrap();
    let (stream, mut words) = (lane.stream(), lane.alloc_zeros::<u16>(6).unwrap());
    row_mut(words.as_view_mut(), 1).cast::<u32>().unwrap().upload(stream, &[0x3838_3838]).unwrap();
    assert_eq!(
        row(words.as_view(), 1).cast::<F8E4M3>().unwrap().to_vec(stream).unwrap(),
        [F8E4M3::ONE; 4]
    );
    assert_says(words.slice(1..3).unwrap().cast::<u32>(), &["aligned"]);
    assert_says(words.slice(..3).unwrap().cast::<u32>(), &["whole number"]);
    assert_says(words.as_view().cast::<[u8; 0]>(), &["whole number"]);
    let (words, error) = words.cast::<u64>().unwrap_err();
    assert_says(Err::<(), _>(error), &["whole number"]);
    let host = words.cast::<F8E5M2>().unwrap().into_host().unwrap().cast::<u32>().unwrap();
    assert_eq!(host.read().unwrap(), [0, 0x3838_3838, 0]);

    let shared = host.into_buffer().share();
    let mut bytes = shared.cast::<u8>().unwrap().narrow(2..).unwrap().narrow(..4).unwrap();
    assert_says(bytes.narrow(..5), &["range"]);
    assert_says(
        bytes.copy_from(stream, &shared.narrow(1..2).unwrap().cast().unwrap()),
        &["overlap"],
    );
    bytes.copy_from(stream, &shared.narrow(2..).unwrap().cast().unwrap()).unwrap();
    assert_eq!(shared.cast::<u8>().unwrap().to_vec(stream).unwrap()[4..8], [0, 0, 0x38, 0x38]);
}

#[test]
fn copies_of_shared_host_memory_on_two_threads_do_not_mix() {
    let lane = Pool::host().budget(4 * MIB).build().unwrap().host_lane().unwrap();
    let (stream, shared) = (lane.stream(), lane.alloc_zeros::<u8>(1 << 20).unwrap().share());
    thread::scope(|scope| {
        scope.spawn(|| (0..=255).for_each(|value| shared.clone().fill(stream, value).unwrap()));
        for _ in 0..256 {
            let bytes = shared.to_vec(stream).unwrap();
            assert_eq!(bytes[0], bytes[bytes.len() - 1]);
        }
    });
}

#[test]
fn reads_of_shared_weights_stop_waiting_once_they_are_written() {
    let bench = Bench::new(|builder| builder);
    let side = bench.sim.stream();
    let (_lane, weights) =
        (bench.pool.lane(&side).unwrap(), bench.lane.alloc_zeros::<u8>(64).unwrap().share());
    let _other = weights.clone();
    weights.address(&side).unwrap();
    bench.sim.synchronize();
    let _gate = bench.stream.hold();
    for stream in [&bench.stream, &side, &bench.stream, &side] {
        stream.check(weights.address(stream).unwrap(), 64, 0);
    }
    assert!(side.try_synchronize());
}

/// An engine's step, written once for any device. The kernel is `write_bytes` of the suite.
pub fn engine_step<D: Launcher + Addressable>(
    device: &Lane<D>,
    host: &Lane<D>,
    kernel: &D::Kernel,
) -> Result<Vec<u8>, Error> {
    let (mut staging, mut x) = (host.alloc_host::<u8>(4)?, device.alloc::<u8>(4)?);
    staging.write()?.copy_from_slice(&[1, 2, 3, 4]);
    x.copy_from(device.stream(), &staging)?;
    let mut launch = device.launch_builder(kernel);
    // SAFETY: these are the kernel's arguments.
    unsafe {
        launch
            .arg(x.slice_mut(1..)?)
            .arg(&2_u64)
            .arg(&7_u32)
            .launch_cooperative(LaunchConfig::for_num_elems(2))?
    };
    drop(launch);
    staging.copy_from(device.stream(), &x)?;
    staging.write_with(|bytes| bytes[3] += 1)?;
    Ok(staging.read()?.to_vec())
}

#[test]
fn an_engines_step_runs_on_the_simulated_device() {
    let bench = Bench::new(|builder| builder);
    let pinned = Pool::builder(bench.sim.clone()).backing(Backing::Pinned).build().unwrap();
    let kernel = SimKernel::new(|stream, arguments| {
        let [to, count, value] = arguments else { panic!("three arguments") };
        let (count, value) = (count.value::<u64>().unwrap(), value.value::<u32>().unwrap());
        stream.compute(&[], &[to.memory().unwrap()], move |_, to| {
            to[0][..count as usize].fill(value as u8)
        });
    });
    let result = engine_step(&bench.lane, &pinned.lane(&bench.stream).unwrap(), &kernel);
    assert_eq!(result.unwrap(), [1, 7, 7, 5]);
    drop(pinned);
    bench.finish();
}

#[test]
fn the_default_simulated_kernel_has_its_arguments_judged() {
    for (sim, expected) in
        [(Sim::new(GIB), vec![]), (Sim::new(GIB).ignoring_waits(), vec![Rule::Race])]
    {
        let (pool, kernel) = (Pool::builder(sim.clone()).build().unwrap(), SimKernel::default());
        let [a, b] = [(); 2].map(|()| pool.lane(&sim.stream()).unwrap());
        let (mut x, config) = (a.alloc::<u8>(8).unwrap().share(), LaunchConfig::for_num_elems(1));
        let (in_place, _gate) = (x.clone(), a.stream().hold());
        // SAFETY: the kernel takes any arguments, and changes nothing.
        unsafe {
            a.launch_builder(&kernel).arg(&mut x).arg(&in_place).launch(config).unwrap();
            b.launch_builder(&kernel).arg(&x).arg(&1.5).launch(config).unwrap();
        }
        assert_eq!(sim.violations().iter().map(|it| it.rule).collect::<Vec<_>>(), expected);
    }
}

#[test]
fn a_copy_in_another_context_takes_none_of_the_lanes() {
    let bench = Bench::new(|builder| builder.lanes(2));
    bench.lane.alloc::<u8>(8).unwrap().zero(&bench.sim.new_context().stream()).unwrap();
    assert_eq!(bench.sim.calls("synchronize_stream"), 0);
    let second = bench.pool.lane(&bench.sim.stream()).unwrap();
    let _keeps_its_stream = second.alloc::<u8>(8).unwrap();
    drop(second);
    assert_says(bench.pool.lane(&bench.sim.stream()), &["all 2", "`Builder::lanes`"]);
}

#[test]
fn a_simulated_host_buffer_shows_writes_that_needed_no_borrow() {
    let Bench { sim, pool, stream, lane } = Bench::new(|builder| builder.backing(Backing::Pinned));
    let mut flag = lane.alloc_host::<u8>(1).unwrap();
    flag.write().unwrap()[0] = 0;
    let address = flag.address_mut(&stream).unwrap();
    flag.declare(&stream).unwrap();
    let before = flag.read().unwrap();
    stream.write(address, 1, 1);
    stream.synchronize();
    assert_eq!([before, flag.read().unwrap()], [[0], [1]]);

    stream.begin_capture(CaptureMode::Global);
    flag.zero(&stream).unwrap();
    let graph = stream.end_capture().unwrap();
    assert_eq!(flag.try_read(), Err(Error::WouldBlock));
    drop(graph);
    assert_eq!(
        (flag.read().unwrap(), flag.try_read(), pool.live_graphs()),
        (&[1][..], Ok(&[1][..]), Ok(0))
    );
    sim.assert_clean();
}

#[test]
fn a_clone_leaves_a_graph_group_in_force() {
    let mut bench = Bench::new(|builder| builder);
    let (clone, stream) = (bench.lane.clone(), &bench.stream);
    drop(clone.alloc::<u8>(mib(32)).unwrap());
    // SAFETY: the graphs are never launched.
    unsafe { bench.lane.set_graph_group(Some(bench.pool.graph_group().unwrap())) };
    let _graphs = [(); 3].map(|()| {
        drop([(); 3].map(|()| clone.alloc::<u8>(mib(2)).unwrap()));
        stream.begin_capture(CaptureMode::Global);
        bench.lane.alloc_zeros::<u8>(mib(4)).unwrap();
        stream.end_capture().unwrap()
    });
    bench.pool.reclaim().unwrap();
    assert_eq!(bench.pool.stats().graph_bytes, 4 * MIB);
}
