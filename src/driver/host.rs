//! Ordinary host memory.

use std::ptr::{self, with_exposed_provenance_mut as pointer};
use std::sync::Arc;

use super::{
    Addressable, Backing, Capabilities, Capture, Driver, DriverError, DriverResult, GraphWatch,
    Place, RawEvent, RawPage, RawStream, os, unsupported,
};

/// The unit in which Windows reserves addresses, and a multiple of every common page size.
const PAGE_BYTES: u64 = 64 << 10;

/// Ordinary host memory, straight from the operating system. Work on it is done when the call
/// returns, so every event is finished, and each mapping of a page has memory of its own.
#[derive(Clone, Copy, Debug, Default)]
pub struct Host;

/// The one stream of [`Host`]: all values of it are the same.
#[derive(Clone, Copy, Debug, Default)]
pub struct HostStream;

fn granted(call: &'static str, done: bool) -> DriverResult {
    if done { Ok(()) } else { Err(DriverError { call, code: DriverError::OUT_OF_MEMORY }) }
}

// SAFETY: no work is ever queued, so "finished" and "not capturing" are always true. Two mappings of a
// page share no contents, but the pool never reads through one what was written through the other.
unsafe impl Driver for Host {
    type Stream = HostStream;

    fn capabilities(&self) -> Capabilities {
        Capabilities { page_bytes: Some(PAGE_BYTES), synchronous: true }
    }

    fn forked(&self) -> bool {
        false
    }

    fn enter(&self) -> DriverResult<u32> {
        Ok(0)
    }

    fn leave(&self, _: u32) {}

    fn memory(&self, _: Backing) -> DriverResult<(u64, u64)> {
        Ok(os::memory())
    }

    #[inline]
    fn locate(&self, _: &HostStream) -> (RawStream, Place) {
        (RawStream::LEGACY, Place::Here)
    }

    #[inline]
    fn is_eager(&self, _: &HostStream) -> bool {
        true
    }

    unsafe fn capture(&self, _: RawStream) -> DriverResult<Capture> {
        Ok(Capture::None)
    }

    unsafe fn watch_graph(&self, _: RawStream, _: &Arc<GraphWatch>) -> DriverResult {
        unsupported("a graph on host memory")
    }

    fn synchronize_device(&self) -> DriverResult {
        Ok(())
    }

    unsafe fn stream_id(&self, _: RawStream) -> DriverResult<u64> {
        Ok(0)
    }

    fn create_stream(&self) -> DriverResult<RawStream> {
        Ok(RawStream::LEGACY)
    }

    unsafe fn destroy_stream(&self, _: RawStream) -> DriverResult {
        Ok(())
    }

    unsafe fn synchronize_stream(&self, _: RawStream) -> DriverResult {
        Ok(())
    }

    fn for_stream(&self, _: &HostStream) -> Self {
        Self
    }

    fn create_event(&self) -> DriverResult<RawEvent> {
        Ok(RawEvent(0))
    }

    unsafe fn destroy_event(&self, _: RawEvent) -> DriverResult {
        Ok(())
    }

    unsafe fn record_event(&self, _: RawEvent, _: RawStream) -> DriverResult {
        Ok(())
    }

    unsafe fn query_event(&self, _: RawEvent) -> DriverResult<bool> {
        Ok(true)
    }

    unsafe fn wait_event(&self, _: RawStream, _: RawEvent) -> DriverResult {
        Ok(())
    }

    fn reserve_addresses(&self, bytes: u64) -> DriverResult<u64> {
        let start = usize::try_from(bytes).ok().and_then(os::reserve);
        granted("reserving host addresses", start.is_some()).map(|()| start.unwrap_or(0) as u64)
    }

    unsafe fn free_addresses(&self, address: u64, bytes: u64) -> DriverResult {
        // SAFETY: the caller's promise.
        granted("releasing host addresses", unsafe { os::release(address as _, bytes as _) })
    }

    fn create_page(&self, _: u64) -> DriverResult<RawPage> {
        Ok(RawPage(0))
    }

    unsafe fn release_page(&self, _: RawPage) -> DriverResult {
        Ok(())
    }

    unsafe fn map(&self, address: u64, bytes: u64, _: RawPage) -> DriverResult {
        // SAFETY: the caller's promise.
        granted("mapping host memory", unsafe { os::commit(address as _, bytes as _) })
    }

    unsafe fn set_access(&self, _: u64, _: u64, _: Option<u32>) -> DriverResult {
        Ok(())
    }

    unsafe fn unmap(&self, address: u64, bytes: u64) -> DriverResult {
        // SAFETY: the caller's promise.
        granted("unmapping host memory", unsafe { os::decommit(address as _, bytes as _) })
    }

    unsafe fn discard(&self, address: u64, bytes: u64) {
        // SAFETY: the caller's promise.
        unsafe { os::discard(address as _, bytes as _) }
    }

    unsafe fn allocate(&self, _: Backing, _: u64, _: RawStream) -> DriverResult<u64> {
        unsupported("a driver segment of host memory")
    }

    unsafe fn free(&self, _: Backing, _: u64, _: RawStream) -> DriverResult {
        unsupported("a driver segment of host memory")
    }

    fn raise_release_threshold(&self, _: u64) -> DriverResult {
        unsupported("the driver's pool for host memory")
    }

    fn enable_peer(&self, _: Backing, _: &Self) -> DriverResult<u32> {
        unsupported("peer access to host memory")
    }

    unsafe fn prefetch(&self, _: u64, _: u64, _: bool, _: RawStream) -> DriverResult {
        unsupported("prefetching host memory")
    }

    unsafe fn fill(&self, address: u64, bytes: u64, value: u8, _: RawStream) -> DriverResult {
        // SAFETY: the caller passes a mapped range that nothing else is using.
        unsafe { pointer::<u8>(address as _).write_bytes(value, bytes as _) };
        Ok(())
    }

    unsafe fn copy(&self, to: u64, from: u64, bytes: u64, stream: RawStream) -> DriverResult {
        // SAFETY: the caller's promise.
        unsafe { self.upload(to, pointer(from as _), bytes, stream) }
    }

    unsafe fn upload(&self, to: u64, from: *const u8, bytes: u64, _: RawStream) -> DriverResult {
        // SAFETY: the caller passes two valid ranges.
        unsafe { ptr::copy(from, pointer(to as _), bytes as _) };
        Ok(())
    }

    unsafe fn download(&self, to: *mut u8, from: u64, bytes: u64, _: RawStream) -> DriverResult {
        // SAFETY: the caller passes two valid ranges.
        unsafe { ptr::copy(pointer(from as _), to, bytes as _) };
        Ok(())
    }
}

// SAFETY: its addresses are the operating system's.
unsafe impl Addressable for Host {}
