//! A framework's calls.

use std::collections::HashMap;
use std::ops::Range;
use std::sync::{Arc, Mutex};

use cupool::driver::{RawStream, entered};
use cupool::sim::{CaptureMode, Live, Sim, SimGraph, SimStream};
use cupool::{Backing, Driver};
use cupool_capi::ffi::{Config, Status};
use cupool_capi::{Result, Settings};
use cupool_python::{
    ALIGN, Filter, FrameworkPool, FromPytorch, Observer, PrivateId, Recorded, Source,
};

/// 2^20 bytes.
pub const MIB: u64 = 1 << 20;
/// The budget of [`tight`].
pub const BUDGET: u64 = 64 * MIB;
/// More than half of the budget.
pub const LARGE: u64 = 40 * MIB;

/// An ordinary request of PyTorch's, with expandable segments on.
pub const PAGED: FromPytorch = FromPytorch { wants_plain: false, relieve: &|| {} };
/// The same request with expandable segments off.
pub const PLAIN: FromPytorch = FromPytorch { wants_plain: true, ..PAGED };

/// A framework's pool and three streams.
pub struct Rig {
    /// Whether it plays CuPy, and not PyTorch.
    is_cupy: bool,
    /// The pool under test.
    pub pool: FrameworkPool<Sim>,
    /// The pool's device.
    pub sim: Sim,
    /// The legacy default stream, which is a framework's usual one.
    pub main: Arc<SimStream>,
    /// A second stream for eager work.
    pub side: Arc<SimStream>,
    /// The stream that graphs are captured on.
    pub capturing: Arc<SimStream>,
}

/// `cudaMalloc` and `cudaFree`, or a caller's allocator that is built on them.
struct Plain(Sim, Mutex<HashMap<u64, u64>>);

/// An allocator that takes each block straight from the driver.
pub fn source(sim: &Sim) -> Option<Arc<dyn Source>> {
    Some(Arc::new(Plain(sim.clone(), Mutex::default())))
}

impl Source for Plain {
    fn allocate(&self, bytes: u64) -> Option<u64> {
        // SAFETY: this backing ignores the stream. The simulated device aligns to only 256 bytes.
        let allocate =
            || unsafe { self.0.allocate(Backing::Plain, bytes + ALIGN, RawStream::LEGACY) };
        let base = entered(&self.0, allocate).ok()?;
        self.1.lock().unwrap().insert(base.next_multiple_of(ALIGN), base);
        Some(base.next_multiple_of(ALIGN))
    }

    fn free(&self, address: u64) {
        let base = self.1.lock().unwrap().remove(&address).unwrap();
        let free = || {
            self.0.synchronize_device()?;
            // SAFETY: no work uses it after the wait, and the judge checks that.
            unsafe { self.0.free(Backing::Plain, base, RawStream::LEGACY) }
        };
        // A staged fault strikes only once.
        entered(&self.0, free).or_else(|_| entered(&self.0, free)).unwrap();
    }
}

/// Memory that the program has straight from the driver.
pub struct Outside(Sim, Backing, pub Range<u64>);

impl Outside {
    /// Allocates `bytes`, which go back to the driver at the drop.
    pub fn new(sim: &Sim, backing: Backing, bytes: u64) -> Self {
        // SAFETY: the callers' backings ignore the stream.
        let allocate = || unsafe { sim.allocate(backing, bytes, RawStream::LEGACY) };
        // A staged fault strikes only once.
        let start = entered(sim, allocate).or_else(|_| entered(sim, allocate)).unwrap();
        Self(sim.clone(), backing, start..start + bytes)
    }
}

impl Drop for Outside {
    fn drop(&mut self) {
        // SAFETY: no work uses it, and the judge checks that.
        let free = || unsafe { self.0.free(self.1, self.2.start, RawStream::LEGACY) };
        // A staged fault strikes only once.
        entered(&self.0, free).or_else(|_| entered(&self.0, free)).unwrap();
    }
}

/// Whether a call was refused because its pool is asleep.
pub fn is_asleep<T>(result: Result<T>) -> bool {
    result.is_err_and(|error| error.status() == Status::CupoolErrorAsleep)
}

/// Reads `config`, with small capacities so that the pool is quick to build and to audit.
pub fn settings(config: Config) -> Settings {
    let config = Config { max_allocations: 4096, max_graphs: config.max_graphs.max(16), ..config };
    // SAFETY: it has no name.
    unsafe { Settings::read(&config) }.unwrap()
}

/// CuPy's pool.
pub fn open(sim: &Sim, config: Config, observer: Option<Arc<dyn Observer>>) -> FrameworkPool<Sim> {
    FrameworkPool::new(sim.clone(), &settings(config), observer).unwrap()
}

/// PyTorch's pool.
pub fn open_for_pytorch(
    sim: &Sim,
    config: Config,
    observer: Option<Arc<dyn Observer>>,
) -> FrameworkPool<Sim> {
    FrameworkPool::for_pytorch(sim.clone(), &settings(config), observer, source(sim).unwrap())
        .unwrap()
}

/// A stream of device 0 that is never destroyed, if it `is_lasting`.
pub fn recorded(stream: u64, is_lasting: bool) -> Recorded {
    Recorded { stream, device: is_lasting.then_some(0), is_lasting }
}

/// Settings under which two [`LARGE`] blocks do not fit at once.
pub fn tight() -> Config {
    Config { budget_bytes: BUDGET as usize, ..Config::default() }
}

/// A graph's filter, where there is one capture at a time.
pub fn in_capture(sim: &Sim) -> Filter {
    let sim = sim.clone();
    // SAFETY: a filter is given a live stream.
    let is_capturing =
        move |stream| entered(&sim, || unsafe { sim.is_capturing(RawStream(stream)) });
    // A staged fault strikes only once.
    Box::new(move |stream| {
        stream > 2 && is_capturing(stream).or_else(|_| is_capturing(stream)).unwrap()
    })
}

/// Sends the requests of the streams that `filter` accepts to the private pool `id`.
pub fn begin_route(pool: &FrameworkPool<Sim>, id: PrivateId, filter: Filter, current: &SimStream) {
    let filter: Arc<Mutex<Filter>> = Arc::new(filter.into());
    let begin = || {
        let filter = filter.clone();
        // SAFETY: the stream is borrowed.
        unsafe {
            pool.begin_route(id, Box::new(move |it| filter.lock().unwrap()(it)), current.raw().0)
        }
    };
    // A staged fault strikes only once.
    begin().or_else(|_| begin()).unwrap();
}

impl Rig {
    /// A rig that plays PyTorch.
    pub fn new(sim: &Sim, config: Config) -> Self {
        Self::over(open_for_pytorch(sim, config, None), sim, false)
    }

    /// A rig that plays CuPy.
    pub fn for_cupy(sim: &Sim, config: Config) -> Self {
        Self::over(open(sim, config, None), sim, true)
    }

    fn over(pool: FrameworkPool<Sim>, sim: &Sim, is_cupy: bool) -> Self {
        let (main, side, capturing) = (sim.legacy_stream(), sim.stream(), sim.stream());
        Self { is_cupy, pool, sim: sim.clone(), main, side, capturing }
    }

    /// Runs a test on several seeds, and checks that no rule was broken and that all went back.
    pub fn run(config: Config, test: impl Fn(&Self)) {
        Self::run_on(|sim| Self::new(sim, config), test);
    }

    /// As [`run`](Self::run), with a rig that plays CuPy.
    pub fn run_as_cupy(config: Config, test: impl Fn(&Self)) {
        Self::run_on(|sim| Self::for_cupy(sim, config), test);
    }

    fn run_on(make: impl Fn(&Sim) -> Self, test: impl Fn(&Self)) {
        for seed in 0..4 {
            let sim = Sim::new(16 << 30).with_seed(seed);
            test(&make(&sim));
            sim.assert_clean();
            assert_eq!(sim.live(), Live::default());
        }
    }

    /// Allocates as the rig's framework does, and checks the alignment.
    pub fn alloc(&self, stream: &SimStream, bytes: u64) -> Result<u64> {
        // SAFETY: the stream is borrowed.
        let address = unsafe {
            match self.is_cupy {
                true => self.pool.alloc(bytes as _, stream.raw().0),
                false => self.pool.alloc_routed(bytes as _, stream.raw().0, PAGED),
            }
        }?;
        assert_eq!(address % ALIGN, 0);
        Ok(address)
    }

    /// A new block, with a write of `value` queued on `stream`.
    pub fn filled(&self, stream: &SimStream, bytes: u64, value: u8) -> u64 {
        let address = self.alloc(stream, bytes).unwrap();
        stream.write(address, bytes, value);
        address
    }

    /// Frees a block, which must succeed.
    pub fn free(&self, address: u64) {
        self.pool.free(address).unwrap();
    }

    /// As `Tensor.record_stream`.
    pub fn record(&self, address: u64, stream: &SimStream) {
        // SAFETY: the stream is borrowed.
        unsafe { self.pool.record_stream(address, Recorded::bare(stream.raw().0)) }.unwrap();
    }

    /// Whether `stream` is refused a large block. If not, it writes and frees the block.
    pub fn is_full(&self, stream: &SimStream) -> bool {
        match self.alloc(stream, LARGE) {
            Ok(address) => {
                stream.write(address, LARGE, 9);
                self.free(address);
                false
            }
            Err(error) => {
                assert_eq!(error.status(), Status::CupoolErrorOutOfMemory, "{error}");
                true
            }
        }
    }

    /// How often the host has waited for the whole device.
    pub fn waits(&self) -> u64 {
        self.sim.calls("synchronize_device")
    }

    /// As `torch.cuda.use_mem_pool`.
    pub fn routed<T>(&self, id: PrivateId, body: impl FnOnce() -> T) -> T {
        begin_route(&self.pool, id, Box::new(|_| true), &self.capturing);
        let output = body();
        self.pool.end_route(id).and(self.pool.release_private(id)).unwrap();
        output
    }

    /// Begins a capture whose requests go to the private pool `id`.
    pub fn begin(&self, id: PrivateId) {
        begin_route(&self.pool, id, in_capture(&self.sim), &self.capturing);
        self.capturing.begin_capture(CaptureMode::Global);
    }

    /// As `torch.cuda.graph`: captures `body`, with its requests in the private pool `id`.
    pub fn capture<T>(&self, id: PrivateId, body: impl FnOnce(&SimStream) -> T) -> (SimGraph, T) {
        self.begin(id);
        let output = body(&self.capturing);
        let graph = self.capturing.end_capture().unwrap();
        self.pool.end_route(id).unwrap();
        (graph, output)
    }

    /// Destroys a graph, and gives up its hold on its private pool.
    pub fn release(&self, id: PrivateId, graph: SimGraph) {
        self.pool.release_private(id).unwrap();
        drop(graph);
    }
}
