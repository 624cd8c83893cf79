//! Measures of single operations, and references to read the others against.

use std::hint::black_box;
use std::sync::Mutex;
use std::time::{Duration, Instant};

use cupool::arena::{Arena, Node};
use cupool::{MIB, Slab};
use cupool_cli::trace::Action;

use crate::Result;
use crate::device::Device;
use crate::measure::{THREAD_COUNTS, total_rate};
use crate::player::{median, nanoseconds_since, rate};
use crate::report::row;
use crate::workload::Workload;

const ROUNDS: usize = 2000;
const BUFFER_BYTES: usize = 1 << 20;
const SLAB_BLOCKS: u32 = 4096;
const WARM_UP: Duration = Duration::from_millis(10);

/// Reports the nanoseconds that one call of `round` takes, as the median of seven runs.
fn cost(name: &str, mut round: impl FnMut() -> Result) -> Result {
    let run = || {
        let start = Instant::now();
        (0..ROUNDS).try_for_each(|_| round())?;
        Ok(nanoseconds_since(start) / ROUNDS as f64)
    };
    row("cost", name, "each", median(7, run)?);
    Ok(())
}

/// The life of a buffer on one stream and on two, beside a clock read and the driver's calls.
pub fn costs<V: Device>(device: &V) -> Result {
    let (home, other) = (&device.streams()[0], &device.streams()[1]);
    cost("clock read", || {
        black_box(Instant::now());
        Ok(())
    })?;
    cost("cuStreamIsCapturing", || {
        black_box(device.is_eager(home));
        Ok(())
    })?;
    cost("event record and wait", || device.order(home, other))?;
    let pool = device.pool().build()?;
    let (lane, _other_lane) = (pool.lane(home)?, pool.lane(other)?);
    cost("buffer on one stream", || {
        black_box(lane.alloc::<u8>(BUFFER_BYTES)?.address_mut(home)?);
        Ok(())
    })?;
    let clones = vec![lane.clone(); ROUNDS];
    let mut tasks = clones.iter().cycle();
    cost("buffer from a clone", || {
        black_box(tasks.next().unwrap_or(&lane).alloc::<u8>(BUFFER_BYTES)?.address_mut(home)?);
        Ok(())
    })?;
    cost("buffer on two streams", || {
        let mut buffer = lane.alloc::<u8>(BUFFER_BYTES)?;
        black_box(buffer.address_mut(home)?);
        black_box(buffer.address(other)?);
        Ok(())
    })
}

/// Replays a trace on a bare heap, with no lane, atomic or driver. Returns its operations.
pub fn heap_pass(workload: &Workload) -> Result<usize> {
    let mut nodes = Vec::from_iter((0..2 * workload.slots + 4).map(|_| Node::new()));
    let mut arena = Arena::new(&mut nodes, 0..1 << 36).map_err(|_| "too few nodes")?;
    let mut live = Vec::from_iter((0..workload.slots).map(|_| None));
    for event in &workload.events {
        let slot = &mut live[event.block as usize];
        if event.action == Action::Allocate {
            let block = arena.allocate(event.bytes.next_multiple_of(cupool::ALIGN), 1);
            *slot = Some(block.map_err(|_| "the heap is full")?);
        } else if let Some(block) = slot.take() {
            arena.free(block).map_err(|_| "the heap refused a free")?;
        }
    }
    Ok(workload.events.len())
}

/// How far the machine scales work that shares nothing: a heap each, and a capture check each.
pub fn ceilings<V: Device>(device: &V, workload: &Workload) -> Result {
    for count in THREAD_COUNTS {
        let heaps = (0..count).map(|_| |from| rate(from, || heap_pass(workload)));
        row("threads", "(bare heap)", &count.to_string(), total_rate(WARM_UP, heaps)?);
        let checks = device.streams()[..count].iter().map(|stream| {
            move |from| {
                device.bind_to_thread()?;
                rate(from, || {
                    Ok((0..ROUNDS).filter(|_| device.is_eager(black_box(stream))).count())
                })
            }
        });
        row("threads", "(cuStreamIsCapturing)", &count.to_string(), total_rate(WARM_UP, checks)?);
    }
    Ok(())
}

/// Threads that each take a block and return it, over and over. Each is one operation.
fn contend(name: &str, take_and_return: impl Fn() -> Result + Sync) -> Result {
    const PAIRS: usize = 256;
    let chunk = || (0..PAIRS).try_for_each(|_| take_and_return()).map(|()| 2 * PAIRS);
    for count in [1, 2, 4, 8, 16] {
        let workers = (0..count).map(|_| |from| rate(from, chunk));
        row("slab", name, &count.to_string(), total_rate(WARM_UP, workers)?);
    }
    Ok(())
}

/// A slab's throughput, beside a mutex around a `Vec` of indices.
pub fn slab<V: Device>(device: &V) -> Result {
    let pool = device.pool().build()?;
    let slab = Slab::<u8, _>::new(&pool.lane(&device.streams()[0])?, SLAB_BLOCKS, 4096)?;
    contend("slab", || {
        black_box(slab.take().ok_or("the slab is empty")?.index());
        Ok(())
    })?;
    let free = Mutex::new(Vec::from_iter(0..SLAB_BLOCKS));
    let lock = || free.lock().map_err(|_| "a thread panicked");
    contend("mutex", || {
        let index = lock()?.pop().ok_or("the list is empty")?;
        lock()?.push(black_box(index));
        Ok(())
    })
}

/// The time of a miss that finds free memory, while another thread grows the pool by 8 GiB and trims it.
pub fn stalls<V: Device>(device: &V) -> Result {
    let (pool, streams) = (device.pool().build()?, device.streams());
    let lane = pool.lane(&streams[0])?;
    // The wall keeps growth away from the spare memory, which is unowned whenever its lane is closed.
    let (spare, _wall) = (lane.alloc::<u8>(64 << 20)?, lane.alloc::<u8>(2 << 20)?);
    drop((spare, lane));
    let grow_and_trim = || -> Result {
        device.bind_to_thread()?;
        let lane = pool.lane(&streams[1])?;
        for _ in 0..5 {
            let buffers = (0..8).map(|_| lane.alloc::<u8>(1 << 30));
            drop(buffers.collect::<std::result::Result<Vec<_>, _>>()?);
            device.synchronize()?;
            pool.trim_to(66 * MIB)?;
        }
        Ok(())
    };
    let mut times = Vec::new();
    std::thread::scope(|scope| {
        let grower = scope.spawn(grow_and_trim);
        while times.is_empty() || !grower.is_finished() {
            let (lane, start) = (pool.lane(&streams[0])?, Instant::now());
            let buffer = lane.alloc::<u8>(4 << 20)?;
            let time = nanoseconds_since(start) / 1e3;
            times.extend((lane.stats().growths == 0).then_some(time));
            drop((buffer, lane));
            std::thread::sleep(Duration::from_micros(50));
        }
        grower.join().map_err(|_| "the growing thread panicked")?
    })?;
    times.sort_unstable_by(f64::total_cmp);
    for (column, percent) in [("median", 50), ("p99", 99), ("max", 100)] {
        row("stall", "cupool", column, times[(times.len() - 1) * percent / 100]);
    }
    Ok(())
}
