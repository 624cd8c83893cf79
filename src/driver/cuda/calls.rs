//! [`Driver`] in terms of CUDA's calls.

use std::ops::Range;
use std::sync::{Arc, PoisonError};

use cudarc::driver::CudaStream;

use super::api::{AccessDescription, Handle, call, check, output};
use super::checksum::Module;
use super::{Cuda, pinned, work};
use crate::driver::{
    Backing, Capabilities, Capture, Driver, DriverError, DriverResult, GraphWatch, Neighbours,
    Place, RangeCopy, RawEvent, RawGraph, RawPage, RawStream, Touch,
};

const CAPTURE_NONE: u32 = 0;
const CAPTURE_ACTIVE: u32 = 1;
const MODE_RELAXED: u32 = 2;
const PUSHED: u32 = 1 << 31;
const ERROR_NOT_READY: u32 = 600;
const ERROR_PEER_ENABLED: u32 = 704;
const ERROR_CAPTURE_IMPLICIT: u32 = 906;
const POOL_RELEASE_THRESHOLD: u32 = 4;

impl Cuda {
    /// Whether the stream's context is the calling thread's.
    #[inline(never)]
    fn is_current(&self, stream: &CudaStream) -> bool {
        // SAFETY: writes only the local.
        let current = output(|context| unsafe { call!(self, cuCtxGetCurrent(context)) });
        current == Ok(stream.context().cu_ctx().addr())
    }

    fn driver_pool(&self) -> DriverResult<Handle> {
        // SAFETY: writes only the local.
        output(|pool| unsafe { call!(self, cuDeviceGetMemPool(pool, self.device())) })
    }
}

// SAFETY: each method makes the call that the trait names.
unsafe impl Driver for Cuda {
    type Stream = CudaStream;

    fn capabilities(&self) -> Capabilities {
        Capabilities { page_bytes: self.0.page_bytes, synchronous: false }
    }

    fn has_concurrent_managed_access(&self) -> bool {
        self.0.concurrent_managed_access
    }

    #[inline]
    fn forked(&self) -> bool {
        self.0.fork.has_forked()
    }

    /// The token is the thread's capture mode, with one more bit set if the context was not current already.
    #[inline]
    fn enter(&self) -> DriverResult<u32> {
        let (ours, mut current, mut mode) = (self.context().cu_ctx().addr(), 0, MODE_RELAXED);
        // SAFETY: we keep the context alive, and the pointers are to locals.
        unsafe {
            call!(self, cuCtxGetCurrent(&mut current))?;
            let pushed = if current == ours {
                0
            } else {
                call!(self, cuCtxPushCurrent_v2(ours)).map(|()| PUSHED)?
            };
            let relaxed = call!(self, cuThreadExchangeStreamCaptureMode(&mut mode));
            if relaxed.is_err() && pushed == PUSHED {
                _ = call!(self, cuCtxPopCurrent_v2(&mut 0));
            }
            relaxed.map(|()| mode | pushed)
        }
    }

    #[inline]
    fn leave(&self, token: u32) {
        // SAFETY: undoes `enter`, with pointers to locals. A failure leaves nothing to try.
        unsafe {
            _ = call!(self, cuThreadExchangeStreamCaptureMode(&mut (token & !PUSHED)));
            if token & PUSHED != 0 {
                _ = call!(self, cuCtxPopCurrent_v2(&mut 0));
            }
        }
    }

    fn memory(&self, backing: Backing) -> DriverResult<(u64, u64)> {
        if backing == Backing::Pinned {
            return Ok(pinned::memory());
        }
        let (mut free, mut total) = (0, 0);
        // SAFETY: writes only the locals.
        unsafe { call!(self, cuMemGetInfo_v2(&mut free, &mut total))? };
        Ok((free as u64, total as u64))
    }

    #[inline]
    fn locate(&self, stream: &CudaStream) -> (RawStream, Place) {
        let (ours, theirs) = (self.context(), stream.context());
        let place = if ours.cu_ctx() == theirs.cu_ctx() {
            Place::Here
        } else if ours.cu_device() == theirs.cu_device() {
            Place::OtherContext
        } else {
            Place::OtherDevice(theirs.cu_device() as u32)
        };
        (RawStream((stream.cu_stream().addr() as u64).max(RawStream::LEGACY.0)), place)
    }

    #[inline(always)]
    fn is_eager(&self, stream: &CudaStream) -> bool {
        let (handle, mut status) = (stream.cu_stream().addr(), CAPTURE_ACTIVE);
        if handle as u64 <= RawStream::PER_THREAD.0 {
            // CUDA cannot capture the legacy stream, so there is nothing to ask.
            if handle as u64 != RawStream::PER_THREAD.0 {
                return true;
            }
            // This handle names a stream of whichever context is current.
            if !self.is_current(stream) {
                return false;
            }
        }
        // SAFETY: the stream is borrowed, and the pointer is to a local.
        unsafe {
            (self.0.api.cuStreamIsCapturing)(handle, &mut status) == 0 && status == CAPTURE_NONE
        }
    }

    #[inline]
    unsafe fn is_capturing(&self, stream: RawStream) -> DriverResult<bool> {
        // SAFETY: the caller's promise.
        match output(|status| unsafe { call!(self, cuStreamIsCapturing(stream.0 as _, status)) }) {
            Err(DriverError { code: ERROR_CAPTURE_IMPLICIT, .. }) => Ok(true),
            status => Ok(status? != CAPTURE_NONE),
        }
    }

    unsafe fn capture(&self, stream: RawStream) -> DriverResult<Capture> {
        // SAFETY: the caller's promise.
        if !unsafe { self.is_capturing(stream)? } {
            return Ok(Capture::None);
        }
        // SAFETY: the caller's promise.
        match unsafe { self.capture_info(stream) } {
            Ok((CAPTURE_NONE, ..)) => Ok(Capture::None),
            Ok((CAPTURE_ACTIVE, id, _)) => Ok(Capture::Active(id)),
            Ok(_) | Err(DriverError { code: ERROR_CAPTURE_IMPLICIT, .. }) => Ok(Capture::Blocked),
            Err(error) => Err(error),
        }
    }

    unsafe fn watch_graph(&self, stream: RawStream, watch: &Arc<GraphWatch>) -> DriverResult {
        // SAFETY: the caller's promise.
        unsafe { self.attach_watch(stream, watch) }
    }

    unsafe fn begin_capture(&self, stream: RawStream, mark: usize) -> DriverResult {
        // SAFETY: the caller's promise.
        unsafe { self.begin_marked_capture(stream, mark) }
    }

    unsafe fn capture_mark(&self, stream: RawStream) -> DriverResult<Option<usize>> {
        // SAFETY: the caller's promise, and the graph lives for as long as its capture.
        let marker = unsafe { self.find_marker(self.capture_info(stream)?.2)? };
        Ok(marker.map(|(_, mark)| mark))
    }

    unsafe fn end_capture(
        &self,
        stream: RawStream,
        transfers: Option<&mut Vec<Touch>>,
    ) -> DriverResult<RawGraph> {
        // SAFETY: the caller's promise.
        unsafe { self.end_marked_capture(stream, transfers) }.map(|graph| RawGraph(graph as u64))
    }

    unsafe fn launch_graph(&self, graph: RawGraph, stream: RawStream) -> DriverResult {
        // SAFETY: the caller's promise.
        unsafe { call!(self, cuGraphLaunch(graph.0 as _, stream.0 as _)) }
    }

    unsafe fn destroy_graph(&self, graph: RawGraph) -> DriverResult {
        // SAFETY: the caller's promise.
        unsafe { call!(self, cuGraphExecDestroy(graph.0 as _)) }
    }

    unsafe fn wait_event_in_graph(&self, stream: RawStream, event: RawEvent) -> DriverResult {
        const EXTERNAL: u32 = 1;
        // SAFETY: the caller's promise.
        unsafe { call!(self, cuStreamWaitEvent(stream.0 as _, event.0 as _, EXTERNAL)) }
    }

    unsafe fn join_branches(&self, stream: RawStream) -> DriverResult {
        // SAFETY: the caller's promise.
        unsafe { self.depend_on_leaves(stream) }
    }

    fn synchronize_device(&self) -> DriverResult {
        self.wait_for_all_work()
    }

    unsafe fn stream_id(&self, stream: RawStream) -> DriverResult<u64> {
        // SAFETY: the caller's promise.
        output(|id| unsafe { call!(self, cuStreamGetId(stream.0 as _, id)) })
    }

    fn create_stream(&self) -> DriverResult<RawStream> {
        const NON_BLOCKING: u32 = 1;
        // SAFETY: writes only the local.
        output(|stream| unsafe { call!(self, cuStreamCreate(stream, NON_BLOCKING)) })
            .map(|stream| RawStream(stream as u64))
    }

    unsafe fn destroy_stream(&self, stream: RawStream) -> DriverResult {
        // SAFETY: the caller's promise.
        unsafe { call!(self, cuStreamDestroy_v2(stream.0 as _)) }
    }

    unsafe fn synchronize_stream(&self, stream: RawStream) -> DriverResult {
        // SAFETY: the caller's promise.
        unsafe { call!(self, cuStreamSynchronize(stream.0 as _)) }
    }

    fn for_stream(&self, stream: &CudaStream) -> Self {
        self.for_context(stream.context())
    }

    fn create_event(&self) -> DriverResult<RawEvent> {
        const NO_TIMING: u32 = 2;
        // SAFETY: writes only the local.
        output(|event| unsafe { call!(self, cuEventCreate(event, NO_TIMING)) })
            .map(|event| RawEvent(event as u64))
    }

    unsafe fn destroy_event(&self, event: RawEvent) -> DriverResult {
        // SAFETY: the caller's promise.
        unsafe { call!(self, cuEventDestroy_v2(event.0 as _)) }
    }

    #[inline]
    unsafe fn record_event(&self, event: RawEvent, stream: RawStream) -> DriverResult {
        // SAFETY: the caller's promise.
        unsafe { call!(self, cuEventRecord(event.0 as _, stream.0 as _)) }
    }

    unsafe fn query_event(&self, event: RawEvent) -> DriverResult<bool> {
        // SAFETY: the caller's promise.
        match unsafe { (self.0.api.cuEventQuery)(event.0 as _) } {
            ERROR_NOT_READY => Ok(false),
            code => check("cuEventQuery", code).map(|()| true),
        }
    }

    #[inline]
    unsafe fn wait_event(&self, stream: RawStream, event: RawEvent) -> DriverResult {
        // SAFETY: the caller's promise.
        unsafe { call!(self, cuStreamWaitEvent(stream.0 as _, event.0 as _, 0)) }
    }

    fn reserve_addresses(&self, bytes: u64) -> DriverResult<u64> {
        // SAFETY: writes only the local.
        output(|address| unsafe { call!(self, cuMemAddressReserve(address, bytes as _, 0, 0, 0)) })
    }

    unsafe fn free_addresses(&self, address: u64, bytes: u64) -> DriverResult {
        // SAFETY: the caller's promise.
        unsafe { call!(self, cuMemAddressFree(address, bytes as _)) }
    }

    fn create_page(&self, bytes: u64) -> DriverResult<RawPage> {
        self.create_page_with(bytes, self.page_flags()?)
    }

    fn makes_same_pages(&self, other: &Self) -> bool {
        let kind = |it: &Self| (it.device(), it.0.working_flags.get().copied());
        // Another process may have mapped a shareable page, and would then reach its next owner's bytes.
        kind(self) == kind(other) && !self.0.advertised_flags.is_shareable
    }

    unsafe fn release_page(&self, page: RawPage) -> DriverResult {
        // SAFETY: the caller's promise.
        unsafe { call!(self, cuMemRelease(page.0)) }
    }

    unsafe fn map(&self, address: u64, bytes: u64, page: RawPage) -> DriverResult {
        // SAFETY: the caller's promise.
        unsafe { call!(self, cuMemMap(address, bytes as _, 0, page.0, 0)) }
    }

    unsafe fn set_access(&self, address: u64, bytes: u64, peer: Option<u32>) -> DriverResult {
        let access = AccessDescription::read_write(peer.map_or(self.device(), |peer| peer as i32));
        // SAFETY: the caller's promise, and one description.
        unsafe { call!(self, cuMemSetAccess(address, bytes as _, &access, 1)) }
    }

    unsafe fn unmap(&self, address: u64, bytes: u64) -> DriverResult {
        // SAFETY: the caller's promise.
        unsafe { call!(self, cuMemUnmap(address, bytes as _)) }
    }

    unsafe fn allocate(
        &self,
        backing: Backing,
        bytes: u64,
        stream: RawStream,
    ) -> DriverResult<u64> {
        const ATTACH_GLOBAL: u32 = 1;
        let bytes = bytes as usize;
        // SAFETY: the caller's stream is live, and each call writes only the local.
        output(|address| unsafe {
            match backing {
                Backing::DriverPool => call!(self, cuMemAllocAsync(address, bytes, stream.0 as _)),
                Backing::Managed => call!(self, cuMemAllocManaged(address, bytes, ATTACH_GLOBAL)),
                Backing::Pinned => self.allocate_pinned(bytes).map(|it| *address = it),
                _ => call!(self, cuMemAlloc_v2(address, bytes)),
            }
        })
    }

    unsafe fn free(&self, backing: Backing, address: u64, stream: RawStream) -> DriverResult {
        // SAFETY: the caller's promise.
        unsafe {
            match backing {
                Backing::DriverPool => call!(self, cuMemFreeAsync(address, stream.0 as _)),
                Backing::Pinned => self.free_pinned(address),
                _ => call!(self, cuMemFree_v2(address)),
            }
        }
    }

    fn raise_release_threshold(&self, mut bytes: u64) -> DriverResult {
        let pool = self.driver_pool()?;
        // SAFETY: the attribute is a 64-bit value, as are the locals.
        unsafe {
            bytes = bytes.max(output(|now| {
                call!(self, cuMemPoolGetAttribute(pool, POOL_RELEASE_THRESHOLD, now))
            })?);
            call!(self, cuMemPoolSetAttribute(pool, POOL_RELEASE_THRESHOLD, &mut bytes))
        }
    }

    fn enable_peer(&self, backing: Backing, peer: &Self) -> DriverResult<u32> {
        let ordinal = peer.device();
        if ordinal == self.device() || matches!(backing, Backing::Pinned | Backing::Managed) {
            return Ok(ordinal as u32);
        }
        // SAFETY: both contexts are held alive, and the pointers are to locals.
        unsafe {
            if output(|able| call!(self, cuDeviceCanAccessPeer(able, ordinal, self.device())))? == 0
            {
                return Err(DriverError {
                    call: "cuDeviceCanAccessPeer",
                    code: DriverError::PEER_ACCESS_UNSUPPORTED,
                });
            }
            if backing == Backing::DriverPool {
                call!(
                    self,
                    cuMemPoolSetAccess(
                        self.driver_pool()?,
                        &AccessDescription::read_write(ordinal),
                        1
                    )
                )?;
            }
            // Every device backing can hold plain segments: exportable buffers are such.
            let token = peer.enter()?;
            let enabled = call!(self, cuCtxEnablePeerAccess(self.context().cu_ctx().addr(), 0));
            peer.leave(token);
            match enabled {
                Err(error) if error.code != ERROR_PEER_ENABLED => Err(error),
                _ => Ok(ordinal as u32),
            }
        }
    }

    fn neighbours(&self) -> DriverResult<Neighbours> {
        let (mut neighbours, own) = (Neighbours::default(), self.device());
        // SAFETY: writes only the local.
        let count = output(|count| unsafe { call!(self, cuDeviceGetCount(count)) })?;
        for other in (0..count.min(64)).filter(|&other| other != own) {
            // SAFETY: writes only the local.
            match output(|able| unsafe { call!(self, cuDeviceCanAccessPeer(able, other, own)) })? {
                0 => neighbours.strangers |= 1 << other,
                _ => neighbours.peers |= 1 << other,
            }
        }
        Ok(neighbours)
    }

    unsafe fn prefetch(
        &self,
        address: u64,
        bytes: u64,
        to_host: bool,
        stream: RawStream,
    ) -> DriverResult {
        const CPU: i32 = -1;
        let target = if to_host { CPU } else { self.device() };
        // SAFETY: the caller's promise.
        unsafe { call!(self, cuMemPrefetchAsync(address, bytes as _, target, stream.0 as _)) }
    }

    unsafe fn fill(&self, address: u64, bytes: u64, value: u8, stream: RawStream) -> DriverResult {
        // SAFETY: the caller's promise.
        unsafe { call!(self, cuMemsetD8Async(address, value, bytes as _, stream.0 as _)) }
    }

    unsafe fn copy(&self, to: u64, from: u64, bytes: u64, stream: RawStream) -> DriverResult {
        // SAFETY: the caller's promise. Unified addressing tells the driver what each address is.
        unsafe { call!(self, cuMemcpyAsync(to, from, bytes as _, stream.0 as _)) }
    }

    unsafe fn copy_batch(&self, copies: &[RangeCopy], stream: RawStream) -> DriverResult {
        // SAFETY: the caller's promise. The driver takes no batch on a default stream.
        unsafe {
            match self.0.api.cuMemcpyBatchAsync {
                Some(call) if stream.0 > RawStream::PER_THREAD.0 => {
                    work::copy_batch(call, copies, stream)
                }
                _ => copies.iter().try_for_each(|it| self.copy(it.to, it.from, it.bytes, stream)),
            }
        }
    }

    unsafe fn checksum(
        &self,
        ranges: &[Range<u64>],
        seed: u64,
        sums: &mut [u128],
        stream: RawStream,
    ) -> DriverResult {
        let mut slot = self.0.checksum.lock().unwrap_or_else(PoisonError::into_inner);
        let mut module =
            slot.take().map_or_else(|| Module::load(self.for_context(self.context())), Ok)?;
        // SAFETY: the caller's promise.
        unsafe { module.sum(ranges, seed, sums, stream)? };
        // After an error the kernel may still be running, so the next checksum gets a new table.
        *slot = Some(module);
        Ok(())
    }

    unsafe fn upload(
        &self,
        to: u64,
        from: *const u8,
        bytes: u64,
        stream: RawStream,
    ) -> DriverResult {
        const MEMORY_TYPE: u32 = 2;
        let from = from.expose_provenance() as u64;
        // SAFETY: the caller's promise. The driver stages pageable memory before it returns, but
        // reads memory that it knows, such as pinned memory, only when the copy runs.
        unsafe {
            let is_known = call!(self, cuPointerGetAttribute(&mut 0, MEMORY_TYPE, from)).is_ok();
            self.copy(to, from, bytes, stream)?;
            if is_known { self.synchronize_stream(stream) } else { Ok(()) }
        }
    }

    unsafe fn download(
        &self,
        to: *mut u8,
        from: u64,
        bytes: u64,
        stream: RawStream,
    ) -> DriverResult {
        // SAFETY: the caller's promise, and the copy is over before `to` is handed back.
        unsafe {
            self.copy(to.expose_provenance() as u64, from, bytes, stream)?;
            self.synchronize_stream(stream)
        }
    }
}
