//! The driver's contract, through cudarc's own slices and streams, which are what candle uses.
//!
//! These need a driver: a GPU's, or the stand-in, whose judge fails `synchronize` after any
//! unordered use. candle/check builds and runs them. Each has a process to itself.
#![cfg(target_os = "linux")]

use std::process::Command;
use std::ptr::null_mut;
use std::sync::{Arc, RwLock};

use cudarc::driver::sys::{self, CUgraphInstantiate_flags, CUresult, CUstreamCaptureMode};
use cudarc::driver::{CudaContext, CudaGraph, CudaSlice, CudaStream, DevicePtr, DriverError};
use cupool::{Builder, Cuda, MIB, Pool};
use cupool_candle::{Scope, install};

const BUDGET: u64 = 64 * MIB;
/// More than half of the budget.
const LARGE: u64 = 40 * MIB;
const GLOBAL: CUstreamCaptureMode = CUstreamCaptureMode::CU_STREAM_CAPTURE_MODE_GLOBAL;
const AUTO_FREE: CUgraphInstantiate_flags =
    CUgraphInstantiate_flags::CUDA_GRAPH_INSTANTIATE_FLAG_AUTO_FREE_ON_LAUNCH;

/// Set in a test's own process, to the allocator under test.
const ALLOCATOR: &str = "CUPOOL_TEST_ALLOCATOR";

/// A test that measures or fills the card has it to itself.
static CARD: RwLock<()> = RwLock::new(());

type Stream = Arc<CudaStream>;

/// Runs the test with this path again, in a new process.
fn rerun(path: &str, allocator: &str) {
    let mut command = Command::new(std::env::current_exe().unwrap());
    let arguments = ["--exact", path.split_once("::").unwrap().1, "--ignored", "--nocapture"];
    let output = command.args(arguments).env(ALLOCATOR, allocator).output().unwrap();
    let [stdout, stderr] = [&output.stdout, &output.stderr].map(|it| String::from_utf8_lossy(it));
    println!("under {allocator}: {stdout}");
    assert!(output.status.success() && stdout.contains("1 passed"), "under {allocator}: {stderr}");
}

/// Defines tests that each run again in a new process for each allocator, and end with the judge's verdict.
macro_rules! tests {
    ($lock:ident, $allocators:expr, $(fn $name:ident($context:ident) $body:block)*) => {$(
        #[test]
        #[allow(unreachable_code, reason = "a test may return before the verdict")]
        #[ignore = "needs a driver: run candle/check"]
        fn $name() {
            if std::env::var_os(ALLOCATOR).is_none() {
                let _card = CARD.$lock();
                let path = concat!(module_path!(), "::", stringify!($name));
                return $allocators.into_iter().for_each(|allocator| rerun(path, allocator));
            }
            let $context = &untracked(0);
            $body;
            $context.synchronize().unwrap();
        }
    )*};
}

/// Defines tests that may share the card with others.
macro_rules! alone {
    ($($tests:tt)*) => { tests! { read, ["cupool"], $($tests)* } };
}

/// Defines tests that need the whole card.
macro_rules! on_the_whole_card {
    ($($tests:tt)*) => { tests! { write, ["cupool"], $($tests)* } };
}

/// Defines tests that must first pass on the driver's own pool, where `install` does nothing. The first
/// word says how they lock the card.
macro_rules! against_the_driver {
    ($lock:ident, $(fn $name:ident($context:ident, $install:ident) $body:block)*) => {
        tests! { $lock, ["the driver's pool", "cupool"], $(fn $name($context) {
            let $install = |builder: Builder<Cuda>| {
                (std::env::var(ALLOCATOR).unwrap() == "cupool").then(|| install(builder).unwrap())
            };
            $body
        })* }
    };
}

mod card;
mod family;
mod graphs;
mod tensors;

/// With tracking, cudarc would order the streams itself.
fn untracked(ordinal: usize) -> Arc<CudaContext> {
    let context = cupool::context(ordinal).unwrap();
    // SAFETY: the tests order their streams as the driver asks.
    unsafe { context.disable_event_tracking() };
    context
}

fn tight(context: &Arc<CudaContext>) -> Builder<Cuda> {
    Pool::device(context).name("tight").budget(BUDGET)
}

/// Free and total bytes, as an engine asks for them.
fn reported(context: &CudaContext) -> (u64, u64) {
    context.mem_get_info().map(|(free, total)| (free as u64, total as u64)).unwrap()
}

fn address(slice: &CudaSlice<u8>) -> u64 {
    slice.device_ptr(slice.stream()).0
}

fn fill(stream: &Stream, address: u64, bytes: u64, value: u8) {
    // SAFETY: the callers pass a live allocation.
    unsafe { sys::cuMemsetD8Async(address, value, bytes as _, stream.cu_stream()) }
        .result()
        .unwrap();
}

fn uninitialised(stream: &Stream, bytes: u64) -> Result<CudaSlice<u8>, DriverError> {
    // SAFETY: any byte is a valid `u8`.
    unsafe { stream.alloc(bytes as _) }
}

fn filled(stream: &Stream, bytes: u64, value: u8) -> CudaSlice<u8> {
    let slice = uninitialised(stream, bytes).unwrap();
    fill(stream, address(&slice), bytes, value);
    slice
}

fn last_byte(stream: &Stream, slice: &CudaSlice<u8>) -> u8 {
    let bytes = stream.clone_dtoh(&slice.slice(slice.len() - 1..)).unwrap();
    stream.synchronize().map(|()| bytes[0]).unwrap()
}

/// Keeps a stream writing a block for some milliseconds, and then has it copy the block's last byte.
fn read_late(stream: &Stream, block: &CudaSlice<u8>, seen: &mut CudaSlice<u8>) {
    (0..200).for_each(|_| fill(stream, address(block), block.len() as u64 - 256, 0));
    stream.memcpy_dtod(&block.slice(block.len() - 1..), seen).unwrap();
}

fn free_on(stream: sys::CUstream, slice: CudaSlice<u8>) -> CUresult {
    // SAFETY: the address has been given up, and the stream is alive.
    unsafe { sys::cuMemFreeAsync(slice.leak(), stream) }
}

fn capture<T>(stream: &Stream, body: impl FnOnce() -> T) -> (CudaGraph, T) {
    stream.begin_capture(GLOBAL).unwrap();
    let output = body();
    (stream.end_capture(AUTO_FREE).unwrap().unwrap(), output)
}

fn is_full(stream: &Stream) -> bool {
    stream.alloc_zeros::<u8>(LARGE as _).is_err()
}

/// The driver's own function, as another library would reach it.
fn from_the_process<F>(name: &std::ffi::CStr) -> F {
    // SAFETY: the driver is loaded already, and the callers give the function's type.
    unsafe {
        libc::dlopen(c"libcuda.so.1".as_ptr(), libc::RTLD_LAZY | libc::RTLD_GLOBAL);
        std::mem::transmute_copy(&libc::dlsym(libc::RTLD_DEFAULT, name.as_ptr()))
    }
}

/// What the driver itself reports as free, in the current context.
fn free_on_the_card() -> u64 {
    let ask: unsafe extern "C" fn(&mut u64, &mut u64) -> u32 = from_the_process(c"cuMemGetInfo_v2");
    let (mut free, mut total) = (0, 0);
    // SAFETY: it writes only the locals.
    assert_eq!(unsafe { ask(&mut free, &mut total) }, 0);
    free
}
