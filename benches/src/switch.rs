//! Two models of 8 GiB that take turns on a GPU, beside one plain copy of 8 GiB from pinned memory.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::thread::JoinHandle;

use cupool::cudarc::driver::{CudaContext, CudaStream, result};
use cupool::{Backing, Buffer, GIB, KIB, Lane, MIB, Pool};

use crate::Result;
use crate::pinning::watch_stalls;
use crate::player::median;
use crate::report::row;
use crate::serving::{kernel_writer, load_kernel, milliseconds};

const MODEL_BYTES: u64 = 8 * GIB;
/// A model's pool has a little more than its weights, for the rounding of its heaps.
const POOL_BYTES: u64 = MODEL_BYTES + 64 * MIB;
const SWITCHES: usize = 8;

/// The sizes in KiB of one layer's weights, as in Llama 3 8B and Qwen 2 7B: four for attention, three for the
/// feed-forward network and two norms.
const LLAMA: [u64; 9] = [32768, 8192, 8192, 32768, 114688, 114688, 114688, 8, 8];
const QWEN: [u64; 9] = [25088, 3584, 3584, 25088, 132608, 132608, 132608, 7, 7];

struct Model {
    pool: Pool,
    weights: Vec<Buffer<u8>>,
    /// Every byte of the weights has this value.
    value: u8,
}

impl Model {
    fn load(parent: &Pool, stream: &Arc<CudaStream>, layer: [u64; 9], value: u8) -> Result<Self> {
        let pool = parent.child("model", POOL_BYTES).build()?;
        let (lane, mut weights, mut left_bytes) = (pool.lane(stream)?, Vec::new(), MODEL_BYTES);
        while left_bytes > 0 {
            let bytes = left_bytes.min(layer[weights.len() % layer.len()] * KIB);
            weights.push(lane.alloc(bytes as usize)?);
            left_bytes -= bytes;
        }
        let mut model = Self { pool, weights, value };
        model.change(stream).map(|()| model)
    }

    fn change(&mut self, stream: &CudaStream) -> Result {
        self.value = self.value.wrapping_add(2);
        Ok(self.weights.iter_mut().try_for_each(|it| it.fill(stream, self.value))?)
    }
}

/// A forward pass that reads every weight once, in order, and fails if a byte is wrong.
fn forward_pass(lane: &Lane) -> Result<impl FnMut(&Model) -> Result + use<>> {
    let (stream, mut wrong) = (lane.stream().clone(), lane.alloc_zeros::<u32>(1)?);
    let kernel = load_kernel(&stream, c"check_bytes")?;
    Ok(move |model: &Model| {
        for tensor in &model.weights {
            let (address, flag) = (tensor.address(&stream)?, wrong.address_mut(&stream)?);
            let mut values = [address, tensor.len() as u64, model.value.into(), flag];
            let mut arguments = values.each_mut().map(|it| std::ptr::from_mut(it).cast());
            let (grid, block, queue) = ((1024, 1, 1), (1024, 1, 1), stream.cu_stream());
            // SAFETY: the kernel takes an address, its number of bytes, a value and the address of a word. The value
            // is the low half of its argument.
            unsafe { result::launch_kernel(kernel, grid, block, 0, queue, &mut arguments) }?;
        }
        if wrong.to_vec(&stream)? == [0] { Ok(()) } else { Err("a weight is wrong".into()) }
    })
}

/// Another component's thread, which keeps about 2 ms of kernels queued until this is dropped.
struct BusyStream(Arc<AtomicBool>, Option<JoinHandle<Result>>);

impl BusyStream {
    fn start(pool: &Pool) -> Self {
        let (pool, is_over) = (pool.clone(), Arc::new(AtomicBool::new(false)));
        let flag = is_over.clone();
        let work = move || {
            let stream = pool.driver().context().new_stream()?;
            let (mut buffer, write) =
                (pool.lane(&stream)?.alloc(256 << 20)?, kernel_writer(&stream)?);
            // Relaxed, here and below: the flag publishes no data.
            while !flag.load(Ordering::Relaxed) {
                write(&mut buffer, 8)?;
                stream.synchronize()?;
            }
            Ok(())
        };
        Self(is_over, Some(std::thread::spawn(work)))
    }
}

impl Drop for BusyStream {
    fn drop(&mut self) {
        self.0.store(true, Ordering::Relaxed);
        let result = self.1.take().map(JoinHandle::join);
        assert!(matches!(result, Some(Ok(Ok(())))), "the busy stream has failed: {result:?}");
    }
}

struct Bench {
    context: Arc<CudaContext>,
    stream: Arc<CudaStream>,
    root: Pool,
}

impl Bench {
    fn pinned_lane(&self) -> Result<Lane> {
        Ok(self.root.companion(Backing::Pinned).build()?.lane(&self.stream)?)
    }

    /// Times one copy to the GPU, and then one each way at once. Each is between two whole buffers.
    fn measure_copies(&self) -> Result {
        let (host, side) = (self.pinned_lane()?, self.context.new_stream()?);
        let on_device = |stream| self.root.lane(stream)?.alloc::<u8>(MODEL_BYTES as usize);
        let (source, mut target) =
            (host.alloc::<u8>(MODEL_BYTES as usize)?, on_device(&self.stream)?);
        let (mut kept, leaving) =
            (host.pool().lane(&side)?.alloc(source.len())?, on_device(&side)?);
        for (column, goes_both_ways) in [("unchanged", false), ("changed", true)] {
            let mut copy = || {
                target.copy_from(&self.stream, &source)?;
                if goes_both_ways {
                    kept.copy_from(&side, &leaving)?;
                }
                Ok(self.stream.synchronize().and(side.synchronize())?)
            };
            row("switch", "(plain copies)", column, median(5, || milliseconds(&mut copy))?);
        }
        Ok(())
    }

    /// Loads two models under a parent of `budget_bytes`, and times their switches.
    fn measure(&self, kind: &str, budget_bytes: u64, second: [u64; 9]) -> Result {
        let builder = Pool::device(&self.context).budget(budget_bytes);
        let parent = if kind.starts_with("fixed") { builder.fixed() } else { builder }.build()?;
        let (host, stream) = (self.pinned_lane()?, &self.stream);
        let mut pass = forward_pass(&self.root.lane(stream)?)?;

        let first = Model::load(&parent, stream, LLAMA, 0)?;
        pass(&first)?;
        let pass_ms = milliseconds(|| pass(&first))?;
        let (_, slept) = watch_stalls(&self.context, || Ok(first.pool.sleep(Some(&host))?))?;
        let second = Model::load(&parent, stream, second, 1)?;
        let ((), pinned) = watch_stalls(&self.context, || Ok(second.pool.keep_backup(&host)?))?;
        row("first-sleep", kind, "sleep", slept.work_ms);
        row("first-sleep", kind, "its stall", slept.longest_stall_ms);
        row("first-sleep", kind, "pinning ahead", pinned.work_ms);
        row("first-sleep", kind, "that stall", pinned.longest_stall_ms);
        row("first-sleep", kind, "a pass alone", pass_ms);

        let mut models = [second, first];
        let mut switch = |is_changed| {
            if is_changed {
                models[0].change(stream)?;
                stream.synchronize()?;
            }
            let time = milliseconds(|| {
                let waking = models[0].pool.switch_to(&models[1].pool, Some(&host))?;
                pass(&models[1])?;
                Ok(waking.finish()?)
            });
            models.swap(0, 1);
            time
        };
        // In the first switch, the second model has never been saved, and still has the pages that it was loaded on.
        row("switch", kind, "first", switch(false)?);
        for (column, is_changed) in [("unchanged", false), ("changed", true), ("busy", false)] {
            let _kernels = (column == "busy").then(|| BusyStream::start(&self.root));
            let mut times =
                (0..SWITCHES).map(|_| switch(is_changed)).collect::<Result<Vec<_>>>()?;
            times.sort_by(f64::total_cmp);
            row("switch", kind, column, times[SWITCHES / 2]);
            row("switch", kind, &format!("{column}, worst"), times[SWITCHES - 1]);
        }
        row("switch", kind, "pinned MiB", (host.pool().stats().reserved_bytes / MIB) as f64);
        row("switch", kind, "reserved MiB", (parent.total_stats()?.reserved_bytes / MIB) as f64);
        Ok(())
    }
}

/// Switches under a growing parent and a fixed one, with a budget for one model and for one and a half.
pub fn run() -> Result {
    let context = cupool::context(0)?;
    let (stream, root) = (context.new_stream()?, Pool::device(&context).build()?);
    let bench = Bench { context, stream, root };
    for kind in ["growing", "fixed"] {
        bench.measure_copies()?;
        bench.root.trim()?;
        bench.measure(kind, POOL_BYTES, LLAMA)?;
        bench.measure(&format!("{kind}, two shapes"), POOL_BYTES, QWEN)?;
        bench.measure(&format!("{kind}, room for 1.5"), POOL_BYTES / 2 * 3, QWEN)?;
    }
    Ok(())
}
