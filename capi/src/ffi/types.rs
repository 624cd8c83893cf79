//! The plain data of the C interface.

use std::ffi::{c_char, c_int, c_void};

use cupool::cudarc::driver::sys::CUstream_st;

use super::PoolHandle;

/// This header's version: 10000 * major + 100 * minor + patch.
pub const CUPOOL_VERSION: u32 = 200;

/// Device memory, in pages that the pool can move to mend fragmentation.
pub const CUPOOL_MEMORY_DEVICE: u32 = 0;
/// Device memory from `cuMemAlloc`, for libraries that refuse virtual-memory addresses.
pub const CUPOOL_MEMORY_DEVICE_PLAIN: u32 = 1;
/// Managed memory.
pub const CUPOOL_MEMORY_MANAGED: u32 = 2;
/// Page-locked host memory.
pub const CUPOOL_MEMORY_PINNED: u32 = 3;
/// Ordinary host memory. It needs no GPU or driver, and streams are only labels.
pub const CUPOOL_MEMORY_HOST: u32 = 4;

/// Take all the memory at creation, and never ask the driver for more. Any size will do.
pub const CUPOOL_CANNOT_GROW: u32 = 1;
/// Never take memory from another stream, so that the pool makes no stream wait for another.
pub const CUPOOL_CANNOT_STEAL: u32 = 2;
/// Make pages that can be exported as file descriptors, as NCCL, UCX and NIXL need to register them
/// with other processes. It needs `CUPOOL_MEMORY_DEVICE`.
pub const CUPOOL_SHAREABLE: u32 = 4;

/// For a switch or a family's sleep: keep no contents, so that they read as zeros after the wake.
pub const CUPOOL_DISCARD: u32 = 1;

/// A `cudaStream_t` or `CUstream` of the pool's device. Null, `cudaStreamLegacy` and
/// `cudaStreamPerThread` name the streams of its primary context, and are refused while another
/// context of that device, such as a green one, is current.
pub type StreamHandle = *mut CUstream_st;

/// How a call ended. `cupool_last_error` has the details of a failure.
#[repr(C)]
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[must_use]
#[allow(clippy::enum_variant_names, reason = "C has one namespace for all enumerators")]
pub enum Status {
    /// The call succeeded.
    CupoolOk = 0,
    /// A driver call failed, or there is no usable driver.
    CupoolErrorCuda = 1,
    /// A null pointer, an impossible setting, or a stream that the pool cannot serve.
    CupoolErrorInvalidArgument = 2,
    /// The address is not the start of a live allocation of this pool. Nothing has changed.
    CupoolErrorUnknownAddress = 3,
    /// The budget or the device has no room for the request.
    CupoolErrorOutOfMemory = 4,
    /// Enough memory is free, but queued work still uses it. See `cupool_malloc_wait`.
    CupoolErrorPending = 5,
    /// A fixed capacity, such as `max_allocations` or `max_streams`, is used up.
    CupoolErrorCapacity = 6,
    /// A stream capture forbids the call, or a graph outlives its pool.
    CupoolErrorCapture = 7,
    /// The caller's file could not be written.
    CupoolErrorIo = 8,
    /// A fault in cupool.
    CupoolErrorInternal = 9,
    /// The pool is asleep. See `cupool_wake`.
    CupoolErrorAsleep = 10,
    /// `cupool_malloc_ready` would have had to ask the driver for memory. `cupool_malloc` may succeed.
    CupoolErrorNotReady = 11,
}

/// The settings of a pool. Zero is each field's default: start from `cupool_config c = {0};`.
#[repr(C)]
#[derive(Clone, Copy, Debug, Default)]
pub struct Config {
    /// The name in messages and dumps, or null. It is copied.
    pub name: *const c_char,
    /// The device's ordinal. The pool works in its primary context, as the CUDA runtime does.
    pub device: c_int,
    /// One of `CUPOOL_MEMORY_*`.
    pub memory: u32,
    /// `CUPOOL_CANNOT_GROW`, `CUPOOL_CANNOT_STEAL` and `CUPOOL_SHAREABLE`, or'ed together.
    pub flags: u32,
    /// Room for this many live allocations. The default is 250,000.
    pub max_allocations: u32,
    /// The most streams registered at once. The default is 256.
    pub max_streams: u32,
    /// The most live CUDA graphs that use the pool. The default is 8,192.
    pub max_graphs: u32,
    /// Memory to take at creation.
    pub initial_bytes: usize,
    /// The most memory that the pool may hold. The default is all of the device, or with
    /// `CUPOOL_CANNOT_GROW`, `initial_bytes`.
    pub budget_bytes: usize,
    /// The budget as a share of the device's memory, up to 1. Set this or `budget_bytes`.
    pub budget_fraction: f64,
}

/// Asks a child that is above its floor to free about `bytes`, for another pool of its family. It returns
/// nonzero if it has freed something, and is then called again if the other pool is still short.
///
/// It runs inside the call that is short, on that call's thread, and for one child on one thread at a time.
/// Of this library it may call only `cupool_free`. It must not block on a lock that a thread may hold while it
/// calls this library: try the lock, and return zero if it is taken.
pub type RecallCallback =
    Option<unsafe extern "C" fn(user: *mut c_void, child: *mut PoolHandle, bytes: usize) -> c_int>;

/// The settings of a child pool. Start from `cupool_child_config c = {0};`.
#[repr(C)]
#[derive(Clone, Copy, Debug, Default)]
pub struct ChildConfig {
    /// The name in messages and dumps, or null. It is copied.
    pub name: *const c_char,
    /// What the child can always have. With zero it is promised nothing, and borrows all that it uses.
    pub floor_bytes: usize,
    /// The most that it may hold. Zero means its parent's budget.
    pub budget_bytes: usize,
    /// When the family is short, children with a lower order give memory up first.
    pub recall_order: i32,
    /// Asked to free allocations when the family's free memory is too little. It may be null.
    pub on_recall: RecallCallback,
    /// Passed to `on_recall`. It must stay valid until the child's last `cupool_release` has returned.
    pub user: *mut c_void,
}

/// A pool's figures. While other threads allocate, they may be of slightly different moments.
#[repr(C)]
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Statistics {
    /// The most memory that the pool may hold.
    pub budget_bytes: u64,
    /// Memory held from the driver. A sleeping pool has none.
    pub reserved_bytes: u64,
    /// Live allocations, as rounded up.
    pub allocated_bytes: u64,
    /// Live allocations, as requested.
    pub requested_bytes: u64,
    /// Freed memory that waits for queued work.
    pub pending_bytes: u64,
    /// Memory that CUDA graphs hold.
    pub graph_bytes: u64,
    /// The peak of `reserved_bytes`.
    pub peak_reserved_bytes: u64,
    /// The peak of `allocated_bytes`. With several streams it is the sum of their peaks.
    pub peak_allocated_bytes: u64,
    /// Allocations so far.
    pub allocations: u64,
    /// Frees so far.
    pub frees: u64,
    /// Times that the pool has taken memory from the driver.
    pub growths: u64,
    /// Allocations that failed.
    pub failures: u64,
}
