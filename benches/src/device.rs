//! The two places where the benchmarks run.

use std::collections::VecDeque;
use std::sync::{Arc, Mutex};

use cupool::cudarc::driver::sys::CUevent_wait_flags;
use cupool::cudarc::driver::{CudaContext, CudaEvent, CudaStream, result};
use cupool::driver::Driver;
use cupool::sim::{Sim, SimStream};
use cupool::{Builder, Cuda, Pool};

use crate::Result;

/// The most threads in a run, and the number of streams that a device makes.
pub const MOST_THREADS: usize = 16;
/// One fill of this size keeps an H100 busy for longer than the slowest peer needs for a chunk.
const BUSY_BYTES: usize = 512 << 20;

/// How far the device stays behind in a late run. With a call every 256 events, that is 2,048 events.
pub const LATE_CALLS: usize = 8;

/// A device's kind of stream.
pub type Stream<V> = <<V as Device>::Driver as Driver>::Stream;

/// A GPU, or the simulated device.
pub trait Device: Sync {
    /// Its driver.
    type Driver: Driver;

    /// A pool with default settings.
    fn pool(&self) -> Builder<Self::Driver>;
    /// [`MOST_THREADS`] non-blocking streams.
    fn streams(&self) -> &[Arc<Stream<Self>>];
    /// The legacy default stream.
    fn legacy_stream(&self) -> Arc<Stream<Self>>;
    /// Readies a new thread.
    fn bind_to_thread(&self) -> Result;
    /// Queues work that touches no pool's memory.
    fn keep_busy(&self, stream: &Stream<Self>) -> Result;
    /// As `keep_busy`, and waits until only [`LATE_CALLS`] such calls' work is left.
    fn keep_late(&self, stream: &Stream<Self>) -> Result;
    /// Waits for all queued work.
    fn synchronize(&self) -> Result;
    /// Makes `waiter` wait for what is queued on `stream`, with one record and one wait.
    fn order(&self, stream: &Stream<Self>, waiter: &Stream<Self>) -> Result;
    /// Asks the driver whether `stream` is not capturing.
    fn is_eager(&self, stream: &Stream<Self>) -> bool;
}

/// The first GPU.
pub struct Gpu {
    /// Its primary context.
    pub context: Arc<CudaContext>,
    streams: Vec<Arc<CudaStream>>,
    /// [`BUSY_BYTES`] of device memory, held until the process ends.
    scratch: u64,
    event: CudaEvent,
    late: Mutex<VecDeque<CudaEvent>>,
}

impl Gpu {
    /// Opens it.
    pub fn open() -> Result<Self> {
        let context = cupool::context(0)?;
        let streams = (0..MOST_THREADS).map(|_| Ok(context.new_stream()?));
        let streams = streams.collect::<Result<_>>()?;
        // SAFETY: making a stream has bound the context, and the memory is never read.
        let scratch = unsafe { result::malloc_sync(BUSY_BYTES) }?;
        Ok(Self {
            event: context.new_event(None)?,
            context,
            streams,
            scratch,
            late: Mutex::default(),
        })
    }
}

impl Device for Gpu {
    type Driver = Cuda;

    fn pool(&self) -> Builder<Cuda> {
        Pool::device(&self.context)
    }

    fn streams(&self) -> &[Arc<CudaStream>] {
        &self.streams
    }

    fn legacy_stream(&self) -> Arc<CudaStream> {
        self.context.default_stream()
    }

    fn bind_to_thread(&self) -> Result {
        Ok(self.context.bind_to_thread()?)
    }

    fn keep_busy(&self, stream: &CudaStream) -> Result {
        // SAFETY: the scratch memory has this size, is never freed, and is never read.
        Ok(unsafe { result::memset_d8_async(self.scratch, 0, BUSY_BYTES, stream.cu_stream()) }?)
    }

    fn keep_late(&self, stream: &CudaStream) -> Result {
        let mut late = self.late.lock().map_err(|_| "a thread panicked")?;
        self.keep_busy(stream)?;
        late.push_back(stream.record_event(None)?);
        let due = late.len().saturating_sub(LATE_CALLS);
        late.drain(..due).try_for_each(|event| Ok(event.synchronize()?))
    }

    fn synchronize(&self) -> Result {
        Ok(self.context.synchronize()?)
    }

    #[inline]
    fn order(&self, stream: &CudaStream, waiter: &CudaStream) -> Result {
        let (event, flags) = (self.event.cu_event(), CUevent_wait_flags::CU_EVENT_WAIT_DEFAULT);
        // SAFETY: the streams and the event are alive while they are borrowed.
        unsafe {
            result::event::record(event, stream.cu_stream())?;
            Ok(result::stream::wait_event(waiter.cu_stream(), event, flags)?)
        }
    }

    #[inline]
    fn is_eager(&self, stream: &CudaStream) -> bool {
        // SAFETY: the stream is alive while it is borrowed.
        let status = unsafe { result::stream::is_capturing(stream.cu_stream()) };
        status.is_ok_and(|status| status as u32 == 0)
    }
}

/// A simulated card of 80 GiB. Its times show the pool's own code, and say nothing of a driver's.
pub struct Simulated {
    sim: Sim,
    streams: Vec<Arc<SimStream>>,
}

impl Default for Simulated {
    fn default() -> Self {
        let sim = Sim::new(80 << 30);
        Self { streams: (0..MOST_THREADS).map(|_| sim.stream()).collect(), sim }
    }
}

impl Device for Simulated {
    type Driver = Sim;

    fn pool(&self) -> Builder<Sim> {
        Pool::builder(self.sim.clone())
    }

    fn streams(&self) -> &[Arc<SimStream>] {
        &self.streams
    }

    fn legacy_stream(&self) -> Arc<SimStream> {
        self.sim.legacy_stream()
    }

    fn bind_to_thread(&self) -> Result {
        Ok(())
    }

    fn keep_busy(&self, _: &SimStream) -> Result {
        Ok(())
    }

    fn keep_late(&self, _: &SimStream) -> Result {
        Ok(())
    }

    fn synchronize(&self) -> Result {
        self.sim.synchronize();
        self.sim.violations().first().map_or(Ok(()), |violation| Err(violation.to_string().into()))
    }

    fn order(&self, stream: &SimStream, waiter: &SimStream) -> Result {
        waiter.wait_for(stream);
        Ok(())
    }

    fn is_eager(&self, stream: &SimStream) -> bool {
        self.sim.is_eager(stream)
    }
}
