//! A real GPU.

mod api;
mod calls;
mod checksum;
mod graphs;
mod pages;
mod pinned;
mod transfers;
mod wait;
mod work;

use std::mem::ManuallyDrop;
use std::sync::{Arc, Mutex, OnceLock};

use cudarc::driver::CudaContext;

use self::api::{Api, IpcBytes, PageFlags, PageProperties, call};
use self::wait::FreesThatWait;
use super::{Addressable, Driver, DriverError, DriverResult, ForkWatch, Scope};
use crate::error::Error;

/// Opens the primary context of a GPU. With no driver, an old one or no such device, this returns
/// an error where `CudaContext::new` would panic.
///
/// ```
/// match cupool::context(0) {
///     Ok(context) => println!("device {}", context.ordinal()),
///     Err(error) => println!("{error}"),
/// }
/// ```
pub fn context(ordinal: usize) -> Result<Arc<CudaContext>, Error> {
    Api::load()?;
    if i32::try_from(ordinal).is_err() {
        return Err(DriverError { call: "cuDeviceGet", code: 101 }.into());
    }
    CudaContext::new(ordinal)
        .map_err(|error| DriverError { call: "CudaContext::new", code: error.0 as u32 }.into())
}

/// The CUDA driver, bound to one cudarc context.
#[derive(Clone)]
pub struct Cuda(Arc<Bound>);

struct Bound {
    api: Api,
    context: ManuallyDrop<Arc<CudaContext>>,
    fork: Arc<ForkWatch>,
    page_bytes: Option<u64>,
    /// The flags that its pages should have and the device advertises, and those of them that work.
    advertised_flags: PageFlags,
    working_flags: OnceLock<PageFlags>,
    frees_that_wait: Arc<FreesThatWait>,
    concurrent_managed_access: bool,
    checksum: Mutex<Option<checksum::Module>>,
}

impl Cuda {
    /// Binds the driver to a context.
    pub fn new(context: &Arc<CudaContext>) -> Result<Self, Error> {
        Self::bind(context, false)
    }

    /// The same driver, but one whose pages can be exported as file descriptors if the device allows.
    #[doc(hidden)]
    pub fn with_shareable_pages(&self) -> Result<Self, Error> {
        Self::bind(self.context(), true)
    }

    /// While no page can be tried, as on a full card, this takes the device's word.
    pub(crate) fn has_shareable_pages(&self) -> bool {
        let working = || Scope::enter(self).ok().and_then(|_scope| self.page_flags().ok());
        self.0.advertised_flags.is_shareable && working().is_none_or(|flags| flags.is_shareable)
    }

    fn bind(context: &Arc<CudaContext>, shares_pages: bool) -> Result<Self, Error> {
        const HAS_VIRTUAL_MEMORY: u32 = 102;
        const HAS_FILE_DESCRIPTORS: u32 = 103;
        const HAS_CONCURRENT_MANAGED_ACCESS: u32 = 89;
        const HAS_RDMA_TO_VIRTUAL_MEMORY: u32 = 110;
        let (api, device, mut page_bytes) = (Api::load()?, context.cu_device(), 0);
        let has = |attribute| {
            let mut value = 0;
            // SAFETY: the device is a live context's, and the pointer is to a local.
            let code = unsafe { (api.cuDeviceGetAttribute)(&mut value, attribute, device) };
            api::check("cuDeviceGetAttribute", code).map(|()| value != 0)
        };
        let advertised_flags = PageFlags {
            is_shareable: shares_pages && has(HAS_FILE_DESCRIPTORS)?,
            is_for_rdma: has(HAS_RDMA_TO_VIRTUAL_MEMORY)?,
        };
        if has(HAS_VIRTUAL_MEMORY)? {
            let properties = PageProperties::on(device, advertised_flags);
            // SAFETY: the pointers are to locals.
            let code =
                unsafe { (api.cuMemGetAllocationGranularity)(&mut page_bytes, &properties, 0) };
            api::check("cuMemGetAllocationGranularity", code)?;
        }
        Ok(Self(Arc::new(Bound {
            api,
            context: ManuallyDrop::new(context.clone()),
            fork: Arc::new(ForkWatch::new()),
            page_bytes: (page_bytes > 0).then_some(page_bytes as u64),
            advertised_flags,
            working_flags: OnceLock::new(),
            frees_that_wait: Arc::default(),
            concurrent_managed_access: has(HAS_CONCURRENT_MANAGED_ACCESS)?,
            checksum: Mutex::default(),
        })))
    }

    /// A new driver like this one, for any context of the process.
    fn for_context(&self, context: &Arc<CudaContext>) -> Self {
        let context = ManuallyDrop::new(context.clone());
        let (fork, frees_that_wait) = (self.0.fork.clone(), self.0.frees_that_wait.clone());
        let (working_flags, checksum) = Default::default();
        Self(Arc::new(Bound { context, fork, working_flags, frees_that_wait, checksum, ..*self.0 }))
    }

    /// Its context.
    pub fn context(&self) -> &Arc<CudaContext> {
        &self.0.context
    }

    fn device(&self) -> i32 {
        self.0.context.cu_device()
    }

    /// The IPC handle of the plain segment that starts at `address`.
    pub(crate) fn export(&self, address: u64) -> Result<[u8; 64], Error> {
        let _scope = Scope::enter(self)?;
        let mut handle = IpcBytes([0; 64]);
        // SAFETY: the driver checks the address, and writes only the local.
        unsafe { call!(self, cuIpcGetMemHandle(&mut handle, address))? };
        Ok(handle.0)
    }

    /// Maps another process's segment, and returns its address and size.
    pub(crate) fn import(&self, handle: [u8; 64]) -> Result<(u64, u64), Error> {
        const ENABLE_PEER_ACCESS: u32 = 1;
        let _scope = Scope::enter(self)?;
        let (mut address, mut base, mut bytes) = (0, 0, 0);
        // SAFETY: the driver checks the handle, and writes only the locals.
        unsafe {
            call!(self, cuIpcOpenMemHandle_v2(&mut address, IpcBytes(handle), ENABLE_PEER_ACCESS))?;
            call!(self, cuMemGetAddressRange_v2(&mut base, &mut bytes, address))
                .inspect_err(|_| _ = self.close_import(address))?;
        }
        Ok((address, base + bytes as u64 - address))
    }

    /// # Safety
    /// The address came from `import`, and no work uses it. The caller has entered the context.
    pub(crate) unsafe fn close_import(&self, address: u64) -> DriverResult {
        // SAFETY: the caller's promise.
        unsafe { call!(self, cuIpcCloseMemHandle(address)) }
    }
}

// SAFETY: CUDA has unified addressing on every 64-bit platform.
unsafe impl Addressable for Cuda {}

impl Drop for Bound {
    fn drop(&mut self) {
        if self.fork.has_forked() {
            return;
        }
        let (ours, mut current) = (self.context.cu_ctx().addr(), 0);
        // SAFETY: the context is dropped once. Its last drop binds it to this thread, so the
        // thread's own context, which is still alive, is put back afterwards.
        unsafe {
            let known = (self.api.cuCtxGetCurrent)(&mut current) == 0;
            ManuallyDrop::drop(&mut self.context);
            if known && current != ours {
                (self.api.cuCtxSetCurrent)(current);
            }
        }
    }
}

impl std::fmt::Debug for Cuda {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("Cuda")
            .field("device", &self.device())
            .field("forked", &self.forked())
            .finish()
    }
}
