//! Where bytes come from, and how to tell that a stream's work is done.
//!
//! The pool's policy is written once, against [`Driver`]. Its methods follow the CUDA driver's
//! calls one to one, so the simulated device can refuse exactly what a real one refuses. The
//! exception is pinned memory, which [`Cuda`] prepares with the operating system's help.

mod cuda;
mod fork;
mod host;
mod launcher;
mod os;
#[cfg(target_os = "linux")]
mod pinning;
mod scope;

use std::ops::Range;
use std::sync::Arc;

pub use cuda::{Cuda, context};
pub(crate) use fork::ForkWatch;
pub use host::{Host, HostStream};
pub(crate) use launcher::MAX_ARGUMENTS;
pub use launcher::{Argument, Launcher};
pub(crate) use os::current_thread;
pub(crate) use scope::{Capturing, Event, Executable, OwnStream, Scope, SharedEvent, StreamRef};

pub use crate::error::{DriverError, DriverResult};
use crate::sync::{AtomicBool, Ordering};

/// The kind of memory behind a pool. docs/memory.md compares them.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Backing {
    /// Physical pages mapped into one address range. Free pages can move.
    Virtual,
    /// Segments from `cuMemAlloc`.
    Plain,
    /// Segments from the driver's own pool, `cuMemAllocAsync`.
    DriverPool,
    /// Segments of managed memory.
    Managed,
    /// Segments of page-locked host memory. A request that the host's available memory cannot hold
    /// is out of memory. A forked child must not touch this memory: on Linux most of it is not mapped there.
    Pinned,
    /// One region that the caller supplied.
    Region,
}

/// What a driver says of its device.
#[derive(Clone, Copy, Debug)]
pub struct Capabilities {
    /// The smallest physical page, or `None` if the device has no virtual memory.
    pub page_bytes: Option<u64>,
    /// Whether all of its memory is the host's, with no queued work to wait for.
    pub synchronous: bool,
}

/// A stream's handle, without ownership.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct RawStream(pub u64);

impl RawStream {
    /// The legacy default stream. The null handle is reported as this one.
    pub const LEGACY: Self = Self(1);
    /// The calling thread's default stream: a different queue on each thread.
    pub const PER_THREAD: Self = Self(2);
}

/// Where a stream lives, seen from a driver's own context.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Place {
    /// In this context.
    Here,
    /// In another context of this device.
    OtherContext,
    /// On the device with this ordinal.
    OtherDevice(u32),
}

/// An event's handle.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct RawEvent(pub u64);

/// A physical page's handle.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct RawPage(pub u64);

/// An executable graph's handle.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct RawGraph(pub u64);

/// The other devices of a machine, as one bit for each of the first 64 ordinals.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Neighbours {
    /// Those that can reach this device's memory.
    pub peers: u64,
    /// Those that cannot.
    pub strangers: u64,
}

/// The most copies that the pool passes to [`Driver::copy_batch`] at once.
pub const MAX_BATCH: usize = 256;

/// One copy of a batch.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct RangeCopy {
    /// The destination's address.
    pub to: u64,
    /// The source's address.
    pub from: u64,
    /// Their size, which is not zero.
    pub bytes: u64,
}

/// Addresses that some work reads or writes.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Touch {
    /// From the first byte to the last.
    pub range: Range<u64>,
    /// Whether the work may write them.
    pub is_written: bool,
}

fn unsupported<T>(call: &'static str) -> DriverResult<T> {
    Err(DriverError { call, code: DriverError::NOT_SUPPORTED })
}

/// Whether work queued on a stream runs, or goes into a graph.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Capture {
    /// The work runs.
    None,
    /// The work joins the capture with this id, which forked streams share.
    Active(u64),
    /// The stream can be neither used nor fenced: its capture has been invalidated, or it is the
    /// legacy stream while a blocking stream captures.
    Blocked,
}

/// The flag that a graph's destructor raises. It may outlive its pool.
#[derive(Debug, Default)]
pub struct GraphWatch {
    is_finished: AtomicBool,
    /// Raised after it. All of a pool's watches share this, so that one load says when to look at them.
    any_finished: Arc<AtomicBool>,
}

impl GraphWatch {
    pub(crate) fn new(any_finished: Arc<AtomicBool>) -> Self {
        Self { is_finished: AtomicBool::new(false), any_finished }
    }

    /// Says that the graph is destroyed and its last launch has finished.
    pub fn finish(&self) {
        // Release: pairs with `take` and `is_finished`, so the graph's work precedes any reuse of its memory.
        self.is_finished.swap(true, Ordering::Release);
        self.announce();
    }

    fn announce(&self) {
        // Release: pairs with the Acquire in `Graphs::forget_finished`, which then sees `is_finished`.
        self.any_finished.swap(true, Ordering::Release);
    }

    /// Whether the flag is up.
    pub fn is_finished(&self) -> bool {
        // Acquire: pairs with `finish`.
        self.is_finished.load(Ordering::Acquire)
    }

    /// Lowers the flag, and says whether it was up.
    pub(crate) fn take(&self) -> bool {
        // Acquire: pairs with `finish`.
        self.is_finished.swap(false, Ordering::Acquire)
    }
}

/// One context of one device. Clones name the same context.
///
/// Except where a method says otherwise, callers bracket it with [`enter`](Self::enter) and
/// [`leave`](Self::leave) on the same thread. On a real device, only the methods that build a graph
/// use the host allocator.
///
/// # Safety
/// An implementation must behave as the CUDA call that each method names, since the pool decides
/// from the answers when memory is reused. Callers of the unsafe methods pass only live handles and
/// address ranges of this driver, and meet the named call's rules.
#[allow(clippy::missing_safety_doc, reason = "the trait states the one rule for all methods")]
pub unsafe trait Driver: Clone + Send + Sync + 'static {
    /// A stream that stays valid while it is held.
    type Stream: Send + Sync + 'static;

    /// Describes the device. Needs no `enter`.
    fn capabilities(&self) -> Capabilities;
    /// Whether the host may use managed memory while any kernel runs. Needs no `enter`.
    fn has_concurrent_managed_access(&self) -> bool {
        true
    }
    /// Whether safe code can write any bytes to its memory, as a simulated kernel can. The pool then
    /// checks the values that it copies to the host. Needs no `enter`.
    fn has_unchecked_writers(&self) -> bool {
        false
    }
    /// Whether this process is a fork of the one that opened the driver. Needs no `enter`.
    fn forked(&self) -> bool;
    /// Makes the context current and the thread's capture mode relaxed. Calls may nest.
    fn enter(&self) -> DriverResult<u32>;
    /// Undoes the `enter` that returned `token`.
    fn leave(&self, token: u32);
    /// Free and total bytes: `cuMemGetInfo`, or the host's for [`Backing::Pinned`], of which those
    /// are free that could be pinned now.
    fn memory(&self, backing: Backing) -> DriverResult<(u64, u64)>;

    /// Names a stream without calling the driver. Needs no `enter`.
    fn locate(&self, stream: &Self::Stream) -> (RawStream, Place);
    /// The warm path's one call, `cuStreamIsCapturing`: true only if work queued now is sure to
    /// run, and false on any error. Needs no `enter`.
    fn is_eager(&self, stream: &Self::Stream) -> bool;
    /// `cuStreamGetCaptureInfo`. No other thread may be ending the stream's capture: CUDA crashes.
    unsafe fn capture(&self, stream: RawStream) -> DriverResult<Capture>;
    /// `cuStreamIsCapturing`, which is safe to ask of any thread's stream: whether
    /// [`capture`](Self::capture) would give anything but [`Capture::None`].
    unsafe fn is_capturing(&self, stream: RawStream) -> DriverResult<bool> {
        // SAFETY: the caller's promise. A driver on which that is not enough overrides this.
        unsafe { self.capture(stream) }.map(|capture| capture != Capture::None)
    }
    /// Has `watch` finished once the graph that `stream` is capturing is gone and idle:
    /// `cuUserObjectCreate` and `cuGraphRetainUserObject`. After an error it may be finished at any time.
    unsafe fn watch_graph(&self, stream: RawStream, watch: &Arc<GraphWatch>) -> DriverResult;
    /// Begins a thread-local capture, and leaves `mark` where any pool can find it.
    unsafe fn begin_capture(&self, _stream: RawStream, _mark: usize) -> DriverResult {
        unsupported("a capture")
    }
    /// The mark of the capture that `stream` is in, if [`begin_capture`](Self::begin_capture) began it.
    unsafe fn capture_mark(&self, _stream: RawStream) -> DriverResult<Option<usize>> {
        Ok(None)
    }
    /// Ends a capture of [`begin_capture`](Self::begin_capture), and instantiates its graph.
    /// Adds to `transfers` what the graph's copies and fills touch, except for memory that the graph
    /// itself both allocates and frees.
    unsafe fn end_capture(
        &self,
        _stream: RawStream,
        _transfers: Option<&mut Vec<Touch>>,
    ) -> DriverResult<RawGraph> {
        unsupported("a capture")
    }
    /// `cuGraphLaunch`, which also comes after the graph's earlier launches.
    unsafe fn launch_graph(&self, _graph: RawGraph, _stream: RawStream) -> DriverResult {
        unsupported("a graph")
    }
    /// `cuGraphExecDestroy`. Launches that are queued still finish.
    unsafe fn destroy_graph(&self, _graph: RawGraph) -> DriverResult {
        unsupported("a graph")
    }
    /// `cuStreamWaitEvent` with `CU_EVENT_WAIT_EXTERNAL`, on a capturing stream: each launch waits
    /// for the event's latest record. The event must outlive the graph.
    unsafe fn wait_event_in_graph(&self, _stream: RawStream, _event: RawEvent) -> DriverResult {
        unsupported("a wait in a graph")
    }
    /// Puts a capturing stream behind every branch of its capture so far.
    unsafe fn join_branches(&self, _stream: RawStream) -> DriverResult {
        unsupported("joining a capture's branches")
    }
    /// Blocks until all work queued so far in this context and its green contexts has finished, on
    /// destroyed streams too. Unlike `cuCtxSynchronize` and `cuCtxRecordEvent`, it spoils no capture,
    /// unless the driver has no other way to wait. It then fails with that capture.
    fn synchronize_device(&self) -> DriverResult {
        unsupported("a wait for the device")
    }
    /// `cuStreamGetId`. The stream must not be capturing.
    unsafe fn stream_id(&self, stream: RawStream) -> DriverResult<u64>;
    /// `cuStreamCreate`, non-blocking.
    fn create_stream(&self) -> DriverResult<RawStream>;
    /// `cuStreamDestroy`.
    unsafe fn destroy_stream(&self, stream: RawStream) -> DriverResult;
    /// `cuStreamSynchronize`.
    unsafe fn synchronize_stream(&self, stream: RawStream) -> DriverResult;
    /// The driver of the context that `stream` lives in. Needs no `enter`.
    fn for_stream(&self, stream: &Self::Stream) -> Self;

    /// `cuEventCreate`, without timing.
    fn create_event(&self) -> DriverResult<RawEvent>;
    /// `cuEventDestroy`.
    unsafe fn destroy_event(&self, event: RawEvent) -> DriverResult;
    /// `cuEventRecord`. No other thread may be ending a capture of the stream: CUDA crashes.
    unsafe fn record_event(&self, event: RawEvent, stream: RawStream) -> DriverResult;
    /// `cuEventQuery`: whether the recorded work has finished.
    unsafe fn query_event(&self, event: RawEvent) -> DriverResult<bool>;
    /// `cuStreamWaitEvent`. The event may be of another context.
    unsafe fn wait_event(&self, stream: RawStream, event: RawEvent) -> DriverResult;

    /// `cuMemAddressReserve`, aligned to the smallest page.
    fn reserve_addresses(&self, bytes: u64) -> DriverResult<u64>;
    /// `cuMemAddressFree`.
    unsafe fn free_addresses(&self, address: u64, bytes: u64) -> DriverResult;
    /// `cuMemCreate`, for a multiple of the smallest page.
    fn create_page(&self, bytes: u64) -> DriverResult<RawPage>;
    /// Whether the pages that this driver creates can serve `other` in place of its own. Needs no `enter`.
    fn makes_same_pages(&self, _other: &Self) -> bool {
        false
    }
    /// `cuMemRelease`. The memory goes once its last mapping has.
    unsafe fn release_page(&self, page: RawPage) -> DriverResult;
    /// `cuMemMap`, of a whole page. One page may be mapped at several addresses.
    unsafe fn map(&self, address: u64, bytes: u64, page: RawPage) -> DriverResult;
    /// `cuMemSetAccess` over adjacent whole mappings, for this device or else for `peer`.
    unsafe fn set_access(&self, address: u64, bytes: u64, peer: Option<u32>) -> DriverResult;
    /// `cuMemUnmap`, of one whole mapping. It does not wait for queued work.
    unsafe fn unmap(&self, address: u64, bytes: u64) -> DriverResult;
    /// Says that the contents of these mapped bytes are of no more use. A synchronous driver's two
    /// mappings of one page need not share memory, and this gives back that of the one not in use.
    unsafe fn discard(&self, _address: u64, _bytes: u64) {}

    /// A segment of `Plain`, `DriverPool`, `Managed` or `Pinned` memory, aligned to 256 bytes. A
    /// `DriverPool` segment is valid in the order of `stream`, which the others ignore.
    unsafe fn allocate(&self, backing: Backing, bytes: u64, stream: RawStream)
    -> DriverResult<u64>;
    /// Frees a segment that no queued work uses.
    unsafe fn free(&self, backing: Backing, address: u64, stream: RawStream) -> DriverResult;
    /// Raises the release threshold of the driver's own pool to at least `bytes`.
    fn raise_release_threshold(&self, bytes: u64) -> DriverResult;
    /// Lets the device of `peer` reach this one's memory of that backing, and returns its ordinal.
    /// `Virtual` memory also needs [`set_access`](Self::set_access) on each mapping.
    fn enable_peer(&self, backing: Backing, peer: &Self) -> DriverResult<u32>;
    /// `cuDeviceCanAccessPeer`, asked of every other device. It creates no context.
    fn neighbours(&self) -> DriverResult<Neighbours> {
        Ok(Neighbours::default())
    }
    /// `cuMemPrefetchAsync`, to this device or to the host.
    unsafe fn prefetch(
        &self,
        address: u64,
        bytes: u64,
        to_host: bool,
        stream: RawStream,
    ) -> DriverResult;

    /// `cuMemsetD8Async`.
    unsafe fn fill(&self, address: u64, bytes: u64, value: u8, stream: RawStream) -> DriverResult;
    /// `cuMemcpyAsync` between two ranges of this driver's memory.
    unsafe fn copy(&self, to: u64, from: u64, bytes: u64, stream: RawStream) -> DriverResult;
    /// `cuMemcpyBatchAsync`, of at most [`MAX_BATCH`] copies, which run in no order among themselves.
    /// The stream must not be capturing.
    unsafe fn copy_batch(&self, copies: &[RangeCopy], stream: RawStream) -> DriverResult {
        // SAFETY: the caller's promise.
        copies.iter().try_for_each(|it| unsafe { self.copy(it.to, it.from, it.bytes, stream) })
    }
    /// Computes a checksum of each of `ranges` in stream order, and waits for them. Two checksums of one range with one
    /// `seed` may be equal only if its bytes are, but for a negligible chance. Each range's ends are multiples of 16.
    unsafe fn checksum(
        &self,
        _ranges: &[Range<u64>],
        _seed: u64,
        _sums: &mut [u128],
        _stream: RawStream,
    ) -> DriverResult {
        unsupported("a checksum")
    }
    /// Queues a copy from the host, and is done with `from` when it returns.
    unsafe fn upload(
        &self,
        to: u64,
        from: *const u8,
        bytes: u64,
        stream: RawStream,
    ) -> DriverResult;
    /// Copies to the host in stream order, and waits for the copy.
    unsafe fn download(
        &self,
        to: *mut u8,
        from: u64,
        bytes: u64,
        stream: RawStream,
    ) -> DriverResult;
}

/// Runs `calls` between [`Driver::enter`] and [`Driver::leave`], where they can spoil no capture.
pub fn entered<D: Driver, T>(
    driver: &D,
    calls: impl FnOnce() -> DriverResult<T>,
) -> DriverResult<T> {
    let token = driver.enter()?;
    let result = calls();
    driver.leave(token);
    result
}

/// A driver whose host-visible memory can be borrowed as a slice.
///
/// # Safety
/// Its pinned and managed memory, or all of it if it is synchronous, must be readable and writable
/// by the host at its addresses, unless it has `host_copies`.
pub unsafe trait Addressable: Driver {
    /// The way to that memory, if its addresses are not real.
    #[doc(hidden)]
    fn host_copies(&self) -> Option<Arc<dyn HostCopies>> {
        None
    }
}

/// The host's reads and writes of simulated memory.
#[doc(hidden)]
pub trait HostCopies: Send + Sync {
    fn load(&self, address: u64, bytes: u64) -> Vec<u8>;
    fn store(&self, address: u64, data: &[u8]);
}
