//! A serving engine's bulk work on a GPU: swapping a slab's blocks, and sleeping and waking.

use std::ffi::CStr;
use std::sync::Arc;
use std::time::Instant;

use cupool::cudarc::driver::sys::CUfunction;
use cupool::cudarc::driver::{CudaStream, result};
use cupool::driver::RawStream;
use cupool::slab::Batch;
use cupool::{Backing, Buffer, Builder, Cuda, Driver, GIB, KIB, Lane, MIB, Pool, Slab};

use crate::Result;
use crate::player::{median, nanoseconds_since};
use crate::report::row;

const BLOCK_BYTES: u64 = 256 * KIB;
const SWAP_BYTES: u64 = GIB;
const MODEL_BYTES: u64 = 8 * GIB;
const RUNS: usize = 7;
/// So many kernels that each write 1 GiB keep a stream busy for longer than a swap takes.
const BUSY_KERNELS: usize = 256;

pub(crate) fn milliseconds(work: impl FnOnce() -> Result) -> Result<f64> {
    let start = Instant::now();
    work().map(|()| nanoseconds_since(start) / 1e6)
}

/// Half of a slab's blocks, in a seeded random order, as after long use.
fn scattered(slab: &Slab<u8>, seed: u64) -> Result<Batch> {
    let mut blocks: Vec<_> = std::iter::from_fn(|| slab.take()).collect();
    fastrand::Rng::with_seed(seed).shuffle(&mut blocks);
    let mut batch = Batch::new();
    for block in blocks.into_iter().take(slab.blocks() as usize / 2) {
        batch.append(block).map_err(|_| "the block is of another slab")?;
    }
    Ok(batch)
}

/// One of the test suite's kernels.
pub(crate) fn load_kernel(stream: &CudaStream, name: &CStr) -> Result<CUfunction> {
    let ptx = concat!(include_str!("../../tests/suite/kernels.ptx"), "\0");
    stream.context().bind_to_thread()?;
    // SAFETY: the text is PTX and ends in a zero. The module is never unloaded.
    Ok(unsafe {
        result::module::get_function(result::module::load_data(ptx.as_ptr().cast())?, name.into())
    }?)
}

/// A function that queues so many kernels on `stream`, each of which writes all of a buffer.
pub(crate) fn kernel_writer(
    stream: &CudaStream,
) -> Result<impl Fn(&mut Buffer<u8>, usize) -> Result> {
    let kernel = load_kernel(stream, c"write_bytes")?;
    Ok(move |buffer: &mut Buffer<u8>, kernels| {
        let mut values = [buffer.address_mut(stream)?, buffer.len() as u64, 0];
        let mut arguments = values.each_mut().map(|it| std::ptr::from_mut(it).cast());
        let (grid, block, queue) = ((1024, 1, 1), (1024, 1, 1), stream.cu_stream());
        for _ in 0..kernels {
            // SAFETY: the kernel takes an address, its number of bytes, and a value, which is zero at any width.
            unsafe { result::launch_kernel(kernel, grid, block, 0, queue, &mut arguments) }?;
        }
        Ok(())
    })
}

/// The rate of swapping scattered blocks through loans, beside one plain copy of as many bytes.
/// Each is taken with the slab's own stream idle, and then busy.
pub fn swap() -> Result {
    let context = cupool::context(0)?;
    let (compute, transfer) = (context.new_stream()?, context.new_stream()?);
    let device = Pool::device(&context).build()?;
    let pinned = device.companion(Backing::Pinned).build()?;
    let lanes = [device.lane(&compute)?, pinned.lane(&transfer)?, device.lane(&transfer)?];
    let blocks = (2 * SWAP_BYTES / BLOCK_BYTES) as u32;
    let slab = |lane| Slab::<u8>::new(lane, blocks, BLOCK_BYTES as usize);
    let mut slabs = [slab(&lanes[0])?, slab(&lanes[1])?];
    // Without a mark, each loan would wait for all that the slab's stream has queued.
    slabs[0].as_view_mut().mark(&compute)?;
    let mut batches = [scattered(&slabs[0], 1)?, scattered(&slabs[1], 2)?];
    let mut plain =
        [lanes[2].alloc::<u8>(SWAP_BYTES as usize)?, lanes[1].alloc(SWAP_BYTES as usize)?];
    let mut written = lanes[0].alloc::<u8>(GIB as usize)?;
    let keep_busy = kernel_writer(&compute)?;
    let mut rate = |kernels, work: &mut dyn FnMut() -> Result| -> Result<f64> {
        let time = median(RUNS, || {
            keep_busy(&mut written, kernels)?;
            let time = milliseconds(&mut *work)?;
            if kernels > 0 && written.is_ready()? {
                return Err(format!("a copy of {time:.1} ms outlasted the busy stream").into());
            }
            Ok(compute.synchronize().map(|()| time)?)
        })?;
        Ok(SWAP_BYTES as f64 / time / 1e6)
    };
    for (direction, to, from, kernels) in [
        ("out", 1, 0, 0),
        ("in", 0, 1, 0),
        ("out, busy", 1, 0, BUSY_KERNELS),
        ("in, busy", 0, 1, BUSY_KERNELS),
    ] {
        let mut through_loans = || {
            let mut source = slabs[from].lend(&mut batches[from], &transfer)?;
            let mut destination = slabs[to].lend(&mut batches[to], &transfer)?;
            destination.copy_from(&mut source)?;
            transfer.synchronize()?;
            if !(source.is_ready()? && destination.is_ready()?) {
                return Err("a loan is not ready, though its stream is idle".into());
            }
            (batches[from], batches[to]) = (source.recall()?, destination.recall()?);
            Ok(())
        };
        row("swap", "cupool", direction, rate(kernels, &mut through_loans)?);
        let [destination, source] = plain.get_disjoint_mut([to, from])?;
        let mut at_once = || {
            destination.copy_from(&transfer, &*source)?;
            Ok(transfer.synchronize()?)
        };
        row("swap", "(one copy)", direction, rate(kernels, &mut at_once)?);
    }
    Ok(())
}

/// Reports the median time of each direction, over rounds of sleeping and waking.
fn rounds(name: &str, keeps: bool, mut round: impl FnMut() -> Result<[f64; 2]>) -> Result {
    let times = (0..RUNS).map(|_| round()).collect::<Result<Vec<_>>>()?;
    let columns = if keeps { ["sleep", "wake"] } else { ["discard", "zero"] };
    for (side, column) in columns.into_iter().enumerate() {
        let mut times = times.iter().map(|pair| pair[side]);
        row("sleep", name, column, median(RUNS, || Ok(times.next().unwrap_or_default()))?);
    }
    Ok(())
}

/// Times a pool that one buffer fills. Returns the size of its pages.
fn pool_rounds(name: &str, builder: Builder<Cuda>, host: &Lane) -> Result<u64> {
    let pool = builder.budget(MODEL_BYTES).build()?;
    let _weights = pool.lane(host.stream())?.alloc_zeros::<u8>(MODEL_BYTES as usize)?;
    for keep_in in [Some(host), None] {
        rounds(name, keep_in.is_some(), || {
            let asleep = milliseconds(|| Ok(pool.sleep(keep_in).map(drop)?))?;
            Ok([asleep, milliseconds(|| Ok(pool.wake()?))?])
        })?;
    }
    Ok((MODEL_BYTES / pool.stats().pages_used).next_multiple_of(2 * MIB))
}

/// Times the driver's calls alone, on pages of one size.
fn bare_rounds(name: &str, page_bytes: u64, host: &Lane) -> Result {
    let (driver, stream) = (host.pool().driver().clone(), host.stream());
    let mut kept = host.alloc_host::<u8>(MODEL_BYTES as usize)?;
    let (kept, queue) = (kept.host_address_mut()?, handle_of(stream));
    stream.context().bind_to_thread()?;
    let base = driver.reserve_addresses(MODEL_BYTES)?;
    let places = || {
        (0..MODEL_BYTES)
            .step_by(page_bytes as usize)
            .map(|it| (base + it, page_bytes.min(MODEL_BYTES - it)))
    };
    // SAFETY: the addresses are this function's, and each copy has finished before its pages go.
    let (wake, sleep) = unsafe {
        let wake = |keeps| -> Result<Vec<_>> {
            let map = |(address, bytes)| {
                let page = driver.create_page(bytes)?;
                driver.map(address, bytes, page).map(|()| page)
            };
            let pages = places().map(map).collect::<std::result::Result<_, _>>()?;
            driver.set_access(base, MODEL_BYTES, None)?;
            if keeps {
                driver.copy(base, kept, MODEL_BYTES, queue)?
            } else {
                driver.fill(base, MODEL_BYTES, 0, queue)?
            }
            Ok(stream.synchronize().map(|()| pages)?)
        };
        let sleep = |keeps, pages: Vec<_>| -> Result {
            if keeps {
                driver.copy(kept, base, MODEL_BYTES, queue)?;
            }
            stream.synchronize()?;
            for ((address, bytes), page) in places().zip(pages) {
                driver.unmap(address, bytes).and_then(|()| driver.release_page(page))?;
            }
            Ok(())
        };
        (wake, sleep)
    };
    for keeps in [true, false] {
        rounds(name, keeps, || {
            let mut pages = Vec::new();
            let woken = milliseconds(|| wake(keeps).map(|mapped| pages = mapped))?;
            Ok([milliseconds(|| sleep(keeps, pages))?, woken])
        })?;
    }
    // SAFETY: the last round has unmapped everything.
    Ok(unsafe { driver.free_addresses(base, MODEL_BYTES) }?)
}

fn handle_of(stream: &Arc<CudaStream>) -> RawStream {
    RawStream(stream.cu_stream().addr() as u64)
}

/// Sleeping and waking a fixed pool and a growing one, each beside the bare calls on pages of its size.
pub fn sleep() -> Result {
    let context = cupool::context(0)?;
    let pinned =
        Pool::device(&context).backing(Backing::Pinned).budget(MODEL_BYTES).fixed().build()?;
    let host = pinned.lane(&context.new_stream()?)?;
    for (name, builder) in
        [("fixed", Pool::device(&context).fixed()), ("growing", Pool::device(&context))]
    {
        let page_bytes = pool_rounds(name, builder, &host)?;
        eprintln!("the {name} pool has pages of {} MiB", page_bytes / MIB);
        bare_rounds(&format!("({name}, bare)"), page_bytes, &host)?;
    }
    Ok(())
}
