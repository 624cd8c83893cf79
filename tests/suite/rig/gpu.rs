//! The rig on a GPU, where kernels write and check the patterns.

use std::sync::atomic::{AtomicU32, AtomicUsize, Ordering};
use std::sync::{Arc, Mutex, OnceLock, PoisonError};
use std::time::{Duration, Instant};
use std::{ptr, slice, thread};

use cudarc::driver::result::{self, stream::StreamKind};
use cudarc::driver::sys::{self, CUresult, CUstreamCaptureMode};
use cudarc::driver::{CudaContext, CudaFunction, CudaGraph, CudaStream, LaunchConfig};
use cupool::driver::RawStream;
use cupool::sim::CaptureMode;
use cupool::{Cuda, HostBuffer, Launch, View, ViewMut};

use super::Rig;

/// A gate gives up after this long, so that a blocked host fails the test and does not hang it.
const GATE_LIMIT: Duration = Duration::from_secs(3);
const WORDS: usize = 1 << 14;
const WRONG_BYTE: usize = 0;
const GATE_EXPIRED: usize = 1;
const FIRST_GATE: usize = 2;

pub struct Gpu {
    pub context: Arc<CudaContext>,
    write: CudaFunction,
    check: CudaFunction,
    gate: CudaFunction,
    /// Pinned memory that the kernels and the host share. Accesses are SeqCst for want of a
    /// weaker order that says anything about a GPU. It goes with the context.
    words: &'static [AtomicU32],
    next_gate: AtomicUsize,
}

/// Runs a scenario on device 0, with no other running.
pub fn run(scenario: impl FnOnce(&Gpu)) {
    static GPU: OnceLock<Mutex<Gpu>> = OnceLock::new();
    let gpu = GPU.get_or_init(|| Mutex::new(Gpu::new(open_device())));
    let gpu = gpu.lock().unwrap_or_else(PoisonError::into_inner);
    // A scenario that failed may have left work, flags and an error behind.
    _ = gpu.context.check_err();
    gpu.take_flags();
    scenario(&gpu);
    gpu.assert_clean();
}

fn open_device() -> Arc<CudaContext> {
    // Streams that share a hardware queue hold one another up, and the default is 8 queues.
    // SAFETY: the GPU tests run one at a time, so no other thread reads the environment.
    unsafe { std::env::set_var("CUDA_DEVICE_MAX_CONNECTIONS", "32") };
    let context = cupool::context(0).unwrap();
    // Making a stream can wait for the device: the driver's when it needs more of its own memory,
    // and cudarc's whenever no other exists. So make many now, and keep one.
    let mut streams: Vec<_> = (0..128).map(|_| context.new_stream().unwrap()).collect();
    std::mem::forget(streams.pop());
    context
}

impl Gpu {
    fn new(context: Arc<CudaContext>) -> Self {
        let module = context.load_module(include_str!("../kernels.ptx").into()).unwrap();
        let [write, check, gate] =
            ["write_bytes", "check_bytes", "gate"].map(|name| module.load_function(name).unwrap());
        let flags = sys::CU_MEMHOSTALLOC_PORTABLE | sys::CU_MEMHOSTALLOC_DEVICEMAP;
        // SAFETY: the new memory is aligned, this large, and zeroed before it is shared.
        let words = unsafe {
            let words = result::malloc_host(4 * WORDS, flags).unwrap().cast::<AtomicU32>();
            words.write_bytes(0, WORDS);
            slice::from_raw_parts(words, WORDS)
        };
        let gpu = Self { context, write, check, gate, words, next_gate: FIRST_GATE.into() };
        gpu.warm_up();
        gpu
    }

    /// Loading a kernel at its first use waits for the device, so none may be first behind a gate.
    fn warm_up(&self) {
        let (stream, pool) = (self.stream(), self.pool(2 << 20));
        let lane = pool.lane(&stream).unwrap();
        drop(self.hold(&stream));
        for bytes in [1, 4096, 1 << 19] {
            let (mut x, mut y) = (self.filled(&lane, bytes, 1), lane.alloc(bytes).unwrap());
            y.copy_from(&stream, &x).unwrap();
            x.fill(&stream, 2).unwrap();
            self.check(&stream, y.as_view(), 1);
        }
        self.assert_clean();
    }

    /// Waits for the device. Returns the last wrong byte's report, and whether a gate gave up.
    pub fn take_flags(&self) -> (u32, bool) {
        self.context.synchronize().unwrap();
        let take = |word: usize| self.words[word].swap(0, Ordering::SeqCst);
        (take(WRONG_BYTE), take(GATE_EXPIRED) != 0)
    }

    fn assert_clean(&self) {
        let (wrong, expired) = self.take_flags();
        let [found, expected, ..] = wrong.to_le_bytes();
        assert!(!expired, "the host blocked behind a gate");
        assert!(wrong == 0, "a kernel expected {expected:#04x} and read {found:#04x}");
    }

    fn address_of(&self, word: usize) -> u64 {
        self.words[word].as_ptr() as u64
    }

    fn launch_write<'a>(&self, launch: &mut Launch<'a>, pattern: &'a (u64, u32)) {
        // SAFETY: with the destination that is already there, these are the kernel's arguments.
        unsafe { launch.arg(&pattern.0).arg(&pattern.1).launch(grid(pattern.0)) }.unwrap();
    }

    fn launch_check<'a>(&self, launch: &mut Launch<'a>, pattern: &'a (u64, u32, u64)) {
        let (bytes, value, wrong) = pattern;
        // SAFETY: with the source that is already there, these are the kernel's arguments.
        unsafe { launch.arg(bytes).arg(value).arg(wrong).launch(grid(*bytes)) }.unwrap();
    }
}

fn grid(bytes: u64) -> LaunchConfig {
    let blocks = bytes.div_ceil(4096).clamp(1, 512) as u32;
    LaunchConfig { grid_dim: (blocks, 1, 1), block_dim: (256, 1, 1), shared_mem_bytes: 0 }
}

pub struct Gate(&'static AtomicU32);

impl Drop for Gate {
    fn drop(&mut self) {
        self.0.store(1, Ordering::SeqCst);
    }
}

impl Rig for Gpu {
    type Driver = Cuda;
    type Gate = Gate;
    type Graph = CudaGraph;
    const SIMULATED: bool = false;

    fn driver(&self) -> Cuda {
        Cuda::new(&self.context).unwrap()
    }

    fn other_context(&self) -> Self {
        // cudarc binds no one version of this call under all its CUDA features.
        type Create = unsafe extern "C" fn(*mut sys::CUcontext, u32, sys::CUdevice) -> CUresult;
        let (device, mut context) = (self.context.cu_device(), ptr::null_mut());
        // SAFETY: that is the call's signature, and the new context has no other owner.
        Self::new(unsafe {
            let create = sys::culib().get::<Create>(b"cuCtxCreate_v2\0").unwrap();
            create(&mut context, 0, device).result().unwrap();
            sys::cuCtxPopCurrent_v2(&mut ptr::null_mut()).result().unwrap();
            CudaContext::from_raw_context(0, device, context).unwrap()
        })
    }

    fn stream(&self) -> Arc<CudaStream> {
        self.context.new_stream().unwrap()
    }

    /// cudarc cannot own one, so it lasts as long as the context.
    fn blocking_stream(&self) -> Arc<CudaStream> {
        self.context.bind_to_thread().unwrap();
        self.borrow(RawStream(result::stream::create(StreamKind::Default).unwrap() as u64))
    }

    fn borrow(&self, handle: RawStream) -> Arc<CudaStream> {
        match handle {
            RawStream::LEGACY => self.context.default_stream(),
            RawStream::PER_THREAD => self.context.per_thread_stream(),
            // SAFETY: scenarios borrow streams of this context, and use none that is destroyed.
            RawStream(handle) => unsafe { self.context.wrap_borrowed_stream(handle as _) },
        }
    }

    fn write(&self, stream: &CudaStream, to: ViewMut<u8>, value: u8) {
        let pattern = (to.bytes(), value.into());
        self.launch_write(Launch::new(stream, &self.write).arg(to), &pattern);
    }

    fn check(&self, stream: &CudaStream, from: View<u8>, value: u8) {
        let pattern = (from.bytes(), value.into(), self.address_of(WRONG_BYTE));
        self.launch_check(Launch::new(stream, &self.check).arg(from), &pattern);
    }

    fn write_raw(&self, stream: &CudaStream, address: u64, bytes: usize, value: u8) {
        let pattern = (bytes as u64, value.into());
        self.launch_write(Launch::new(stream, &self.write).arg(&address), &pattern);
    }

    fn check_raw(&self, stream: &CudaStream, address: u64, bytes: usize, value: u8) {
        let pattern = (bytes as u64, value.into(), self.address_of(WRONG_BYTE));
        self.launch_check(Launch::new(stream, &self.check).arg(&address), &pattern);
    }

    fn host_write(&self, to: &mut HostBuffer<u8>, value: u8) {
        to.write_with(|bytes| bytes.fill(value)).unwrap();
    }

    fn host_read(&self, from: &HostBuffer<u8>) -> Vec<u8> {
        from.read_with(<[u8]>::to_vec).unwrap()
    }

    fn hold(&self, stream: &CudaStream) -> Gate {
        let word = self.next_gate.fetch_add(1, Ordering::SeqCst);
        let (open, expired) = (self.address_of(word), self.address_of(GATE_EXPIRED));
        let limit_ns = GATE_LIMIT.as_nanos() as u64;
        let one_thread = LaunchConfig { block_dim: (1, 1, 1), ..grid(1) };
        let mut launch = Launch::new(stream, &self.gate);
        // SAFETY: these are the kernel's arguments, and both words stay allocated.
        unsafe { launch.arg(&open).arg(&limit_ns).arg(&expired).launch(one_thread) }.unwrap();
        Gate(&self.words[word])
    }

    fn let_run(&self) {
        thread::sleep(Duration::from_millis(5));
    }

    fn finishes(&self, stream: &CudaStream) -> bool {
        stream.context().bind_to_thread().unwrap();
        let start = Instant::now();
        while start.elapsed() < GATE_LIMIT / 2 {
            // SAFETY: the stream is borrowed.
            match unsafe { sys::cuStreamQuery(stream.cu_stream()) } {
                CUresult::CUDA_ERROR_NOT_READY => std::hint::spin_loop(),
                status => return status.result().map(|()| true).unwrap(),
            }
        }
        false
    }

    fn wait_for(&self, stream: &CudaStream, other: &CudaStream) {
        stream.join(other).unwrap();
    }

    fn begin_capture(&self, stream: &CudaStream, mode: CaptureMode) {
        let mode = match mode {
            CaptureMode::Global => CUstreamCaptureMode::CU_STREAM_CAPTURE_MODE_GLOBAL,
            CaptureMode::ThreadLocal => CUstreamCaptureMode::CU_STREAM_CAPTURE_MODE_THREAD_LOCAL,
            CaptureMode::Relaxed => CUstreamCaptureMode::CU_STREAM_CAPTURE_MODE_RELAXED,
        };
        stream.begin_capture(mode).unwrap();
    }

    fn end_capture(&self, stream: &Arc<CudaStream>) -> Option<CudaGraph> {
        // cudarc would return a stored error without ending the capture.
        let stored = self.context.check_err();
        let graph = stream.end_capture(sys::CUgraphInstantiate_flags(0));
        stored.and(graph).inspect_err(|error| println!("{error}")).ok().flatten()
    }

    fn launch(&self, graph: &CudaGraph, stream: &CudaStream) {
        self.context.bind_to_thread().unwrap();
        // SAFETY: the graph and the stream are borrowed.
        unsafe { result::graph::launch(graph.cu_graph_exec(), stream.cu_stream()) }.unwrap();
    }

    #[cfg(unix)]
    fn in_forked_child(&self, child: impl FnOnce()) {
        assert_eq!(cupool_testkit::fork::in_child(child), 0, "the child's wait status");
    }

    #[cfg(not(unix))]
    fn in_forked_child(&self, _: impl FnOnce()) {
        panic!("this system has no fork");
    }

    fn on_new_thread(&self, bound: bool, body: impl FnOnce() + Send) {
        let run = || {
            if bound {
                self.context.bind_to_thread().unwrap();
            }
            body();
            let expected = bound.then(|| self.context.cu_ctx());
            assert_eq!(result::ctx::get_current().unwrap(), expected, "the thread's context");
        };
        thread::scope(|scope| scope.spawn(run).join().unwrap());
    }
}
