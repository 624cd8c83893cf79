//! A family of pools on a GPU: memory passing between children, a slab that resizes, and what both cost others.

use std::hint::black_box;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::{Duration, Instant};

use cupool::cudarc::driver::{CudaContext, CudaStream};
use cupool::{Builder, Cuda, GIB, KIB, Lane, MIB, Pool, ResizableSlab, Slab};

use crate::Result;
use crate::player::{median, nanoseconds_since};
use crate::report::row;
use crate::serving::kernel_writer;

const RUNS: usize = 101;
const BLOCK_BYTES: u64 = 256 * KIB;
const BLOCKS_PER_GIB: u32 = (GIB / BLOCK_BYTES) as u32;

/// Reports the median and the largest of some times, in units of so many nanoseconds.
fn spread(table: &str, name: &str, column: &str, mut times: Vec<f64>, unit: f64) {
    times.sort_by(f64::total_cmp);
    row(table, name, column, times[times.len() / 2] / unit);
    row(table, name, &format!("{column}, max"), times[times.len() - 1] / unit);
}

fn timed<T>(work: impl FnOnce() -> Result<T>) -> Result<(T, f64)> {
    let start = Instant::now();
    work().map(|value| (value, nanoseconds_since(start)))
}

/// The time of the trims that empty a slab.
fn shrink(slab: &ResizableSlab<u8>) -> Result<f64> {
    let mut time = 0.0;
    while slab.allocated_bytes() > 0 {
        time += timed(|| Ok(slab.trim(0)?))?.1;
    }
    Ok(time)
}

/// A parent with room for 1 GiB above its children's floors, and two children that each want that gibibyte.
struct Family {
    name: &'static str,
    parent: Pool,
    lanes: [Lane; 2],
}

impl Family {
    fn new(context: &Arc<CudaContext>, name: &'static str, builder: Builder<Cuda>) -> Result<Self> {
        let parent = builder.budget(GIB + 64 * MIB).build()?;
        let lane = |name| -> Result<Lane> {
            Ok(parent.child(name, 2 * GIB).floor(0).build()?.lane(&context.new_stream()?)?)
        };
        Ok(Self { name, lanes: [lane("a")?, lane("b")?], parent })
    }

    /// The time of each allocation of 1 GiB that the other child has just freed, with so many kernels queued on it.
    fn handovers(&self, kernels: usize) -> Result<Vec<f64>> {
        let writers =
            [kernel_writer(self.lanes[0].stream())?, kernel_writer(self.lanes[1].stream())?];
        let turn = |turn: usize| {
            let (lane, write) = (&self.lanes[turn % 2], &writers[turn % 2]);
            let (mut buffer, time) = timed(|| Ok(lane.alloc::<u8>(GIB as usize)?))?;
            lane.stream().synchronize()?;
            write(&mut buffer, kernels).map(|()| time)
        };
        // The first turn grows a growing parent.
        (0..=RUNS).map(turn).collect::<Result<Vec<_>>>().map(|mut times| times.split_off(1))
    }

    fn slab(&self) -> Result<ResizableSlab<u8>> {
        Ok(Slab::resizable(&self.lanes[0], 8 * BLOCKS_PER_GIB, BLOCK_BYTES as usize)?)
    }

    /// The times of a slab's growth by 1 GiB, and of the trims that give that gibibyte back.
    fn resize(&self, slab: &ResizableSlab<u8>) -> Result<[f64; 2]> {
        Ok([timed(|| Ok(slab.reserve(BLOCKS_PER_GIB)?))?.1, shrink(slab)?])
    }

    fn resizes(&self) -> Result {
        let (slab, mut times) = (self.slab()?, [const { Vec::new() }; 4]);
        for _ in 0..RUNS / 4 {
            // The first growth of each round gets its memory from the sibling, and the second finds it in the pool.
            drop(self.lanes[1].alloc::<u8>(GIB as usize)?);
            let (first, second) = (self.resize(&slab)?, self.resize(&slab)?);
            let back = timed(|| Ok(self.lanes[1].alloc::<u8>(GIB as usize)?))?.1;
            for (times, time) in times.iter_mut().zip([second[0], second[1], first[0], back]) {
                times.push(time);
            }
        }
        for (column, times) in ["grow", "shrink", "from a sibling", "back"].into_iter().zip(times) {
            spread("resize", self.name, column, times, 1e6);
        }
        Ok(())
    }

    /// Resizes with kernels queued on the slab's stream. The wait for those, between two trims, is outside the times.
    fn busy_resizes(&self) -> Result {
        let (slab, stream) = (self.slab()?, self.lanes[0].stream());
        let elsewhere = Pool::device(stream.context()).build()?.lane(stream)?;
        let (write, mut target) = (kernel_writer(stream)?, elsewhere.alloc::<u8>(GIB as usize)?);
        self.resize(&slab)?;
        let mut times = [const { Vec::new() }; 2];
        for _ in 0..RUNS / 4 {
            write(&mut target, 32)?;
            times[0].push(timed(|| Ok(slab.reserve(BLOCKS_PER_GIB)?))?.1);
            let withdrawal = timed(|| Ok(slab.trim(0)?))?.1;
            stream.synchronize()?;
            write(&mut target, 32)?;
            times[1].push(withdrawal + shrink(&slab)?);
            stream.synchronize()?;
        }
        for (column, times) in ["busy grow", "busy shrink"].into_iter().zip(times) {
            spread("resize", self.name, column, times, 1e6);
        }
        Ok(())
    }

    /// The 99th percentiles of a third child's launches and warm allocations, while this thread repeats `work`.
    fn bystander(
        &self,
        stream: &Arc<CudaStream>,
        column: &str,
        mut work: impl FnMut() -> Result,
    ) -> Result {
        let lane = self.parent.child("bystander", 32 * MIB).build()?.lane(stream)?;
        let is_over = AtomicBool::new(false);
        let watch = || -> Result<[Vec<f64>; 2]> {
            let (write, mut small) = (kernel_writer(stream)?, lane.alloc::<u8>(256)?);
            let mut times = [const { Vec::new() }; 2];
            // Relaxed, here and below: the flag publishes nothing.
            while !is_over.load(Ordering::Relaxed) {
                times[0].push(timed(|| write(&mut small, 1))?.1);
                times[1].push(timed(|| Ok(lane.alloc::<u8>(4096)?))?.1);
                stream.synchronize()?;
            }
            Ok(times)
        };
        let times = std::thread::scope(|scope| {
            let (watcher, start) =
                (scope.spawn(|| watch().map_err(|it| it.to_string())), Instant::now());
            let mut rounds =
                std::iter::from_fn(|| (start.elapsed().as_millis() < 500).then(&mut work));
            let worked = rounds.try_for_each(|result| result);
            is_over.store(true, Ordering::Relaxed);
            worked.and_then(|()| Ok(watcher.join().map_err(|_| "the watcher panicked")??))
        })?;
        for (what, mut times) in ["launch", "allocation"].into_iter().zip(times) {
            times.sort_by(f64::total_cmp);
            row(
                "bystander",
                &format!("{}, {what}", self.name),
                column,
                times[times.len() * 99 / 100] / 1e3,
            );
        }
        Ok(())
    }

    fn bystanders(&self, stream: &Arc<CudaStream>) -> Result {
        self.bystander(stream, "alone", || {
            std::thread::sleep(Duration::from_millis(1));
            Ok(())
        })?;
        self.bystander(stream, "handovers", || {
            self.lanes.iter().try_for_each(|lane| Ok(lane.alloc::<u8>(GIB as usize).map(drop)?))
        })?;
        let slab = self.slab()?;
        self.bystander(stream, "resizes", || self.resize(&slab).map(drop))
    }
}

/// The time of one allocation or one free, on a warm lane.
fn warm_nanoseconds(lane: &Lane) -> Result<f64> {
    let pairs = || {
        (0..10_000).try_for_each(|_| Ok(lane.alloc::<u8>(4096).map(|it| drop(black_box(it)))?))
    };
    median(RUNS, || Ok(timed(pairs)?.1 / 20_000.0))
}

/// The time of taking a block or of returning it.
fn slab_nanoseconds<Kind>(slab: &Slab<u8, Cuda, Kind>) -> Result<f64> {
    let pairs = || {
        for _ in 0..10_000 {
            black_box(slab.take().ok_or("the slab is empty")?.index());
        }
        Ok(())
    };
    median(RUNS, || Ok(timed(pairs)?.1 / 20_000.0))
}

/// What each child costs, in a fixed parent that has so many.
fn crowd(context: &Arc<CudaContext>, count: u64) -> Result {
    let (name, stream) = (&format!("{count} children"), context.new_stream()?);
    let parent = Pool::device(context).budget(count * 2 * MIB + GIB).fixed().build()?;
    let child = |_| -> Result<Lane> {
        let lane = parent.child("child", 2 * GIB).floor(2 * MIB).build()?.lane(&stream)?;
        Ok(lane.alloc::<u8>(1).map(|_| lane)?)
    };
    let (lanes, time) = timed(|| (0..count).map(child).collect::<Result<Vec<_>>>())?;
    row("children", name, "build, us", time / 1e3 / count as f64);
    row("children", name, "warm, ns/op", warm_nanoseconds(&lanes[0])?);
    let mut turns = lanes[..2].iter().cycle();
    let mut handover =
        || Ok(turns.next().map(|lane| lane.alloc::<u8>(GIB as usize)).transpose()?);
    row("children", name, "handover, us", median(RUNS, || Ok(timed(&mut handover)?.1 / 1e3))?);
    let ((), time) = timed(|| {
        drop(lanes);
        Ok(())
    })?;
    row("children", name, "drop, us", time / 1e3 / count as f64);
    Ok(())
}

/// Prints all the rows.
pub fn run() -> Result {
    let context = cupool::context(0)?;
    for (name, builder) in [
        ("fixed", Pool::device(&context).fixed()),
        ("growing", Pool::device(&context)),
        ("growing, 32 MiB pages", Pool::device(&context).page_size(32 * MIB)),
    ] {
        let family = Family::new(&context, name, builder)?;
        for (column, kernels) in [("idle", 0), ("busy", 4)] {
            spread("handover", family.name, column, family.handovers(kernels)?, 1e3);
        }
        family.lanes.iter().try_for_each(|lane| lane.stream().synchronize())?;
        family.resizes()?;
        family.busy_resizes()?;
        family.bystanders(&context.new_stream()?)?;
    }
    let root = Pool::device(&context).budget(GIB).fixed().build()?.lane(&context.new_stream()?)?;
    row("children", "a root", "warm, ns/op", warm_nanoseconds(&root)?);
    let slab = Slab::<u8, _, _>::resizable(&root, BLOCKS_PER_GIB, BLOCK_BYTES as usize)?;
    slab.reserve(64)?;
    row("children", "a resizable slab", "warm, ns/op", slab_nanoseconds(&slab)?);
    let whole = Slab::new(&root, 64, BLOCK_BYTES as usize)?;
    row("children", "a whole slab", "warm, ns/op", slab_nanoseconds(&whole)?);
    [10, 1000].into_iter().try_for_each(|count| crowd(&context, count))
}
