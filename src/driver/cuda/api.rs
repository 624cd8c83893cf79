//! The CUDA driver's functions, looked up once for each pool.
//!
//! cudarc looks each symbol up at first use, which allocates, and panics if it is missing. Its
//! signatures also change with its features. These are the CUDA 12.0 ones, which later drivers keep.

use std::ffi::{c_char, c_void};

use libloading::Library;

use crate::driver::{DriverError, DriverResult};
use crate::error::Error;

/// The oldest driver that will do, as `cuDriverGetVersion` spells it: CUDA 12.0.
pub(crate) const OLDEST_VERSION: u32 = 12_000;

const LIBRARY: &str = if cfg!(windows) { "nvcuda.dll" } else { "libcuda.so.1" };

/// A context, stream, event, graph or other opaque pointer.
pub(super) type Handle = usize;

/// `CUmemLocation`.
#[derive(Clone, Copy)]
#[repr(C)]
pub(super) struct Location {
    kind: u32,
    id: i32,
}

impl Location {
    pub(super) fn device(ordinal: i32) -> Self {
        Self { kind: 1, id: ordinal }
    }
}

/// `CUmemAllocationProp`.
#[repr(C)]
pub(super) struct PageProperties {
    kind: u32,
    handle_types: u32,
    location: Location,
    win32_metadata: usize,
    flags: [u8; 8],
}

/// The optional properties of a page.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) struct PageFlags {
    /// The page can be exported as a file descriptor.
    pub(super) is_shareable: bool,
    /// The page can be registered with a network card.
    pub(super) is_for_rdma: bool,
}

impl PageProperties {
    /// Resident memory of one device.
    pub(super) fn on(ordinal: i32, PageFlags { is_shareable, is_for_rdma }: PageFlags) -> Self {
        let (location, handle_types) = (Location::device(ordinal), is_shareable.into());
        let flags = [0, is_for_rdma.into(), 0, 0, 0, 0, 0, 0];
        Self { kind: 1, handle_types, location, win32_metadata: 0, flags }
    }
}

/// `CUmemAccessDesc`.
#[repr(C)]
pub(super) struct AccessDescription {
    location: Location,
    flags: u32,
}

impl AccessDescription {
    pub(super) fn read_write(ordinal: i32) -> Self {
        Self { location: Location::device(ordinal), flags: 3 }
    }
}

/// `CUmemcpyAttributes`.
#[repr(C)]
pub(super) struct CopyAttributes {
    source_access_order: u32,
    /// Where the two sides are. The driver reads these only for managed and pageable memory.
    hints: [Location; 2],
    flags: u32,
}

impl CopyAttributes {
    pub(super) const IN_STREAM_ORDER: Self =
        Self { source_access_order: 1, hints: [Location { kind: 0, id: 0 }; 2], flags: 0 };
}

/// `cuMemcpyBatchAsync`, as CUDA 12.8 declares it. Its sizes are `size_t`, which has 64 bits wherever CUDA runs.
pub(super) type CopyBatch = unsafe extern "system" fn(
    *const u64,
    *const u64,
    *const u64,
    usize,
    *const CopyAttributes,
    *const usize,
    usize,
    *mut usize,
    Handle,
) -> u32;

/// The calls that load a kernel and launch it. Only a checksum needs them.
#[derive(Clone, Copy)]
pub(super) struct Modules {
    pub(super) load: unsafe extern "system" fn(*mut Handle, *const c_char) -> u32,
    pub(super) unload: unsafe extern "system" fn(Handle) -> u32,
    pub(super) function: unsafe extern "system" fn(*mut Handle, Handle, *const c_char) -> u32,
    pub(super) global:
        unsafe extern "system" fn(*mut u64, *mut usize, Handle, *const c_char) -> u32,
    pub(super) launch: LaunchKernel,
}

/// `cuLaunchKernel`: the kernel, the grid, the thread block, its shared bytes, the stream, the arguments and no extras.
type LaunchKernel = unsafe extern "system" fn(
    Handle,
    u32,
    u32,
    u32,
    u32,
    u32,
    u32,
    u32,
    Handle,
    *mut *mut c_void,
    *mut *mut c_void,
) -> u32;

impl Modules {
    fn resolve(library: &Library) -> Result<Self, Error> {
        // SAFETY: each type is the one that cuda.h declares for the symbol.
        unsafe {
            Ok(Self {
                load: symbol(library, "cuModuleLoadData")?,
                unload: symbol(library, "cuModuleUnload")?,
                function: symbol(library, "cuModuleGetFunction")?,
                global: symbol(library, "cuModuleGetGlobal_v2")?,
                launch: symbol(library, "cuLaunchKernel")?,
            })
        }
    }
}

pub(super) type HostFunction = unsafe extern "system" fn(*mut c_void);

/// The functions for pinning memory that the pool has mapped. Pinning also works without them.
#[cfg(target_os = "linux")]
#[derive(Clone, Copy)]
pub(super) struct Registration {
    pub(super) register: unsafe extern "system" fn(u64, usize, u32) -> u32,
    pub(super) unregister: unsafe extern "system" fn(u64) -> u32,
    pub(super) bus_id: unsafe extern "system" fn(*mut u8, i32, i32) -> u32,
}

#[cfg(target_os = "linux")]
impl Registration {
    fn resolve(library: &Library) -> Result<Self, Error> {
        // SAFETY: each type is the one that cuda.h declares for the symbol.
        unsafe {
            Ok(Self {
                register: symbol(library, "cuMemHostRegister_v2")?,
                unregister: symbol(library, "cuMemHostUnregister")?,
                bus_id: symbol(library, "cuDeviceGetPCIBusId")?,
            })
        }
    }
}

/// `CUDA_HOST_NODE_PARAMS`, with both pointers as addresses.
#[derive(Default)]
#[repr(C)]
pub(super) struct HostNode {
    pub(super) function: usize,
    pub(super) data: usize,
}

/// One side of a `CUDA_MEMCPY3D`. Its sizes are `size_t`.
#[derive(Default)]
#[repr(C)]
pub(super) struct CopySide {
    pub(super) x_bytes: u64,
    pub(super) y: u64,
    pub(super) z: u64,
    level: u64,
    pub(super) memory_type: u32,
    pub(super) host: u64,
    pub(super) device: u64,
    array: Handle,
    reserved: usize,
    pub(super) pitch: u64,
    pub(super) height: u64,
}

/// `CUDA_MEMCPY3D`.
#[derive(Default)]
#[repr(C)]
pub(super) struct CopyNode {
    pub(super) from: CopySide,
    pub(super) to: CopySide,
    pub(super) width_bytes: u64,
    pub(super) height: u64,
    pub(super) depth: u64,
}

/// `CUDA_MEMSET_NODE_PARAMS`.
#[derive(Default)]
#[repr(C)]
pub(super) struct FillNode {
    pub(super) to: u64,
    pub(super) pitch: u64,
    value: u32,
    pub(super) element_bytes: u32,
    pub(super) width: u64,
    pub(super) height: u64,
}

/// `CUDA_MEM_ALLOC_NODE_PARAMS`.
#[derive(Default)]
#[repr(C)]
pub(super) struct AllocationNode {
    pool_and_access: [u64; 13],
    pub(super) bytes: u64,
    pub(super) address: u64,
}

/// `CUipcMemHandle`.
#[derive(Clone, Copy)]
#[repr(C)]
pub(super) struct IpcBytes(pub(super) [u8; 64]);

static_assertions::assert_eq_size!(PageProperties, cudarc::driver::sys::CUmemAllocationProp);
static_assertions::assert_eq_size!(AccessDescription, cudarc::driver::sys::CUmemAccessDesc);
static_assertions::assert_eq_size!(CopyNode, cudarc::driver::sys::CUDA_MEMCPY3D);
static_assertions::assert_eq_size!(FillNode, cudarc::driver::sys::CUDA_MEMSET_NODE_PARAMS);
static_assertions::assert_eq_size!(AllocationNode, cudarc::driver::sys::CUDA_MEM_ALLOC_NODE_PARAMS);
static_assertions::assert_eq_size!(IpcBytes, cudarc::driver::sys::CUipcMemHandle);

macro_rules! functions {
    ($($name:ident($($argument:ty),*);)*) => {
        #[derive(Clone, Copy)]
        #[allow(non_snake_case, reason = "the fields are the driver's symbols")]
        pub(super) struct Api {
            $(pub(super) $name: unsafe extern "system" fn($($argument),*) -> u32,)*
            /// Older drivers lack it.
            pub(super) cuMemcpyBatchAsync: Option<CopyBatch>,
            pub(super) modules: Option<Modules>,
            #[cfg(target_os = "linux")]
            pub(super) registration: Option<Registration>,
        }

        impl Api {
            fn resolve(library: &Library) -> Result<Self, Error> {
                // SAFETY: each type is the one that cuda.h declares for the symbol.
                unsafe {
                    Ok(Self {
                        $($name: symbol(library, stringify!($name))?,)*
                        cuMemcpyBatchAsync: symbol(library, "cuMemcpyBatchAsync").ok(),
                        modules: Modules::resolve(library).ok(),
                        #[cfg(target_os = "linux")]
                        registration: Registration::resolve(library).ok(),
                    })
                }
            }
        }
    };
}

functions! {
    cuCtxGetCurrent(*mut Handle);
    cuCtxSetCurrent(Handle);
    cuCtxPushCurrent_v2(Handle);
    cuCtxPopCurrent_v2(*mut Handle);
    cuCtxSynchronize();
    cuCtxEnablePeerAccess(Handle, u32);
    cuDeviceGetCount(*mut i32);
    cuDeviceGetAttribute(*mut i32, u32, i32);
    cuDeviceCanAccessPeer(*mut i32, i32, i32);
    cuDeviceGetMemPool(*mut Handle, i32);
    cuThreadExchangeStreamCaptureMode(*mut u32);
    cuStreamIsCapturing(Handle, *mut u32);
    cuStreamGetCaptureInfo_v2(Handle, *mut u32, *mut u64, *mut Handle, *mut usize, *mut usize);
    cuStreamBeginCapture_v2(Handle, u32);
    cuStreamEndCapture(Handle, *mut Handle);
    cuStreamUpdateCaptureDependencies(Handle, *const Handle, usize, u32);
    cuLaunchHostFunc(Handle, HostFunction, *mut c_void);
    cuGraphGetNodes(Handle, *mut Handle, *mut usize);
    cuGraphGetRootNodes(Handle, *mut Handle, *mut usize);
    cuGraphNodeGetDependentNodes(Handle, *mut Handle, *mut usize);
    cuGraphNodeGetType(Handle, *mut u32);
    cuGraphHostNodeGetParams(Handle, *mut HostNode);
    cuGraphMemcpyNodeGetParams(Handle, *mut CopyNode);
    cuGraphMemsetNodeGetParams(Handle, *mut FillNode);
    cuGraphMemAllocNodeGetParams(Handle, *mut AllocationNode);
    cuGraphMemFreeNodeGetParams(Handle, *mut u64);
    cuGraphChildGraphNodeGetGraph(Handle, *mut Handle);
    cuGraphDestroyNode(Handle);
    cuGraphDestroy(Handle);
    cuGraphInstantiateWithFlags(*mut Handle, Handle, u64);
    cuGraphLaunch(Handle, Handle);
    cuGraphExecDestroy(Handle);
    cuStreamGetId(Handle, *mut u64);
    cuStreamCreate(*mut Handle, u32);
    cuStreamDestroy_v2(Handle);
    cuStreamSynchronize(Handle);
    cuStreamWaitEvent(Handle, Handle, u32);
    cuEventCreate(*mut Handle, u32);
    cuEventDestroy_v2(Handle);
    cuEventRecord(Handle, Handle);
    cuEventQuery(Handle);
    cuUserObjectCreate(*mut Handle, *mut c_void, HostFunction, u32, u32);
    cuUserObjectRelease(Handle, u32);
    cuGraphRetainUserObject(Handle, Handle, u32, u32);
    cuMemGetInfo_v2(*mut usize, *mut usize);
    cuMemGetAllocationGranularity(*mut usize, *const PageProperties, u32);
    cuMemAddressReserve(*mut u64, usize, usize, u64, u64);
    cuMemAddressFree(u64, usize);
    cuMemCreate(*mut u64, usize, *const PageProperties, u64);
    cuMemRelease(u64);
    cuMemMap(u64, usize, usize, u64, u64);
    cuMemUnmap(u64, usize);
    cuMemSetAccess(u64, usize, *const AccessDescription, usize);
    cuMemAlloc_v2(*mut u64, usize);
    cuMemAllocManaged(*mut u64, usize, u32);
    cuMemAllocAsync(*mut u64, usize, Handle);
    cuMemHostAlloc(*mut u64, usize, u32);
    cuMemFree_v2(u64);
    cuMemFreeAsync(u64, Handle);
    cuMemFreeHost(u64);
    cuMemPoolGetAttribute(Handle, u32, *mut u64);
    cuMemPoolSetAttribute(Handle, u32, *mut u64);
    cuMemPoolSetAccess(Handle, *const AccessDescription, usize);
    cuMemPrefetchAsync(u64, usize, i32, Handle);
    cuMemsetD8Async(u64, u8, usize, Handle);
    cuMemcpyAsync(u64, u64, usize, Handle);
    cuPointerGetAttribute(*mut u32, u32, u64);
    cuIpcGetMemHandle(*mut IpcBytes, u64);
    cuIpcOpenMemHandle_v2(*mut u64, IpcBytes, u32);
    cuIpcCloseMemHandle(u64);
    cuMemGetAddressRange_v2(*mut u64, *mut usize, u64);
}

/// # Safety
/// `F` must be the type of the function `name`.
unsafe fn symbol<F: Copy>(library: &Library, name: &'static str) -> Result<F, Error> {
    // SAFETY: the caller's promise.
    let found = unsafe { library.get::<F>(name) };
    let function = *found.map_err(|_| DriverError { call: name, code: 500 })?;
    // SAFETY: the caller's promise.
    #[cfg(target_os = "linux")]
    let function = unsafe { past_hooks(name) }.unwrap_or(function);
    Ok(function)
}

/// The driver's function as the process's own `dlsym` finds it. A binary may define another `dlsym`,
/// as cupool-candle does, whose functions lead back to a pool.
///
/// # Safety
/// As for `symbol`.
#[cfg(target_os = "linux")]
unsafe fn past_hooks<F: Copy>(name: &str) -> Option<F> {
    type Dlsym = unsafe extern "C" fn(*mut c_void, *const libc::c_char) -> *mut c_void;
    let name = std::ffi::CString::new(name).ok()?;
    // SAFETY: the driver is loaded and stays so, the names are strings, and each type is its function's.
    unsafe {
        let driver = libloading::os::unix::Library::new(LIBRARY).ok()?.into_raw();
        let dlsym = libc::dlsym(libc::RTLD_DEFAULT, c"dlsym".as_ptr());
        let found =
            std::mem::transmute::<*mut c_void, Option<Dlsym>>(dlsym)?(driver, name.as_ptr());
        (!found.is_null()).then(|| std::mem::transmute_copy(&found))
    }
}

impl Api {
    /// Opens the driver, once it has proved new enough. It then stays loaded, as cudarc's copy does.
    pub(super) fn load() -> Result<Self, Error> {
        // SAFETY: loading NVIDIA's library runs only its own initialisers.
        let library = unsafe { Library::new(LIBRARY) };
        let library =
            std::mem::ManuallyDrop::new(library.map_err(|_| Error::NoDriver { library: LIBRARY })?);
        let mut found = 0;
        // SAFETY: the type is cuda.h's, and the pointer is to a local.
        let code = unsafe {
            symbol::<unsafe extern "system" fn(*mut u32) -> u32>(&library, "cuDriverGetVersion")?(
                &mut found,
            )
        };
        check("cuDriverGetVersion", code)?;
        if found < OLDEST_VERSION {
            return Err(Error::OldDriver { found, needed: OLDEST_VERSION });
        }
        Self::resolve(&library)
    }
}

pub(super) fn check(call: &'static str, code: u32) -> DriverResult {
    if code == 0 { Ok(()) } else { Err(DriverError { call, code }) }
}

/// Makes a call that has one output, and returns that.
pub(super) fn output<T: Default>(call: impl FnOnce(&mut T) -> DriverResult) -> DriverResult<T> {
    let mut value = T::default();
    call(&mut value).map(|()| value)
}

/// Calls a function of the table, and names it in the error.
macro_rules! call {
    ($cuda:expr, $name:ident($($argument:expr),*)) => {
        $crate::driver::cuda::api::check(stringify!($name), ($cuda.0.api.$name)($($argument),*))
    };
}
pub(super) use call;
