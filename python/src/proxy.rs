//! The driver that a framework's pool sees, in which proxies stand for the framework's streams.
//!
//! A framework may read a block on any stream without saying so, and may destroy a stream at any
//! time. So an event on a block's own stream proves nothing, and may not even be safe to record.
//! Here a proxy has work in flight from each free of one of its blocks until the next wait for the
//! whole device. The pool's own rules then keep freed memory mapped, and on its stream, that long.

use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use cupool::driver::{
    Capabilities, Capture, DriverResult, GraphWatch, Neighbours, Place, RawEvent, RawPage,
    RawStream, entered,
};
use cupool::{Backing, Driver, DriverError};
use rustc_hash::FxHashSet;

use crate::device::Device;
use crate::mappings::Mappings;

/// Stands for one of the framework's streams, either outside captures or in them.
pub(crate) struct Proxy {
    pub(crate) handle: RawStream,
    pub(crate) is_captured: bool,
}

/// The capturing stream that the call in progress was given, and so the only one that is surely alive.
#[derive(Clone, Copy)]
pub(crate) struct Capturing {
    pub(crate) proxy: RawStream,
    pub(crate) stream: RawStream,
    pub(crate) id: u64,
}

/// What the next wait for the device will finish.
#[derive(Default)]
struct InFlight {
    proxies: FxHashSet<RawStream>,
    events: FxHashSet<RawEvent>,
    has_other_devices: bool,
}

#[derive(Default)]
struct Shared {
    in_flight: Mutex<InFlight>,
    capturing: Mutex<Option<Capturing>>,
    mappings: Mutex<Mappings>,
    /// These two are Relaxed: the lock of the framework's pool is held around every access.
    waits: AtomicU64,
    events: AtomicU64,
}

#[derive(Clone)]
pub(crate) struct ProxyDriver<D> {
    pub(crate) device: D,
    shared: Arc<Shared>,
}

pub(crate) fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

fn unsupported<T>(call: &'static str) -> DriverResult<T> {
    Err(DriverError { call, code: DriverError::NOT_SUPPORTED })
}

impl<D: Device> ProxyDriver<D> {
    pub(crate) fn new(device: D) -> Self {
        Self { device, shared: Arc::default() }
    }

    /// How many waits for the device there have been.
    #[inline]
    pub(crate) fn waits(&self) -> u64 {
        self.shared.waits.load(Ordering::Relaxed)
    }

    /// Blocks until all work queued so far has finished.
    pub(crate) fn wait(&self) -> DriverResult {
        entered(&self.device, || self.synchronize_device())
    }

    /// Says that work queued so far, on any stream, may use the proxy's free memory.
    pub(crate) fn mark_busy(&self, proxy: RawStream) {
        lock(&self.shared.in_flight).proxies.insert(proxy);
    }

    /// The pool's memory, by address.
    pub(crate) fn mappings(&self) -> MutexGuard<'_, Mappings> {
        lock(&self.shared.mappings)
    }

    /// Has the next wait cover the process's other devices too.
    pub(crate) fn involve_other_devices(&self) {
        lock(&self.shared.in_flight).has_other_devices = true;
    }

    /// Lets the pool reach a capturing stream for the length of `calls`.
    pub(crate) fn while_capturing<T>(&self, capturing: Capturing, calls: impl FnOnce() -> T) -> T {
        /// Ends the loan even if `calls` panics.
        struct Loan<'a>(&'a Shared);
        impl Drop for Loan<'_> {
            fn drop(&mut self) {
                *lock(&self.0.capturing) = None;
            }
        }
        *lock(&self.shared.capturing) = Some(capturing);
        let _loan = Loan(&self.shared);
        calls()
    }

    fn capturing(&self, proxy: RawStream) -> Option<Capturing> {
        lock(&self.shared.capturing).filter(|capturing| capturing.proxy == proxy)
    }
}

/// Passes methods on to the device as they are.
macro_rules! forward {
    ($(fn $name:ident($($argument:ident: $kind:ty),*) -> $output:ty;)*) => {$(
        fn $name(&self, $($argument: $kind),*) -> $output {
            self.device.$name($($argument),*)
        }
    )*};
    ($(unsafe fn $name:ident($($argument:ident: $kind:ty),*) -> $output:ty;)*) => {$(
        unsafe fn $name(&self, $($argument: $kind),*) -> $output {
            // SAFETY: the caller's promise.
            unsafe { self.device.$name($($argument),*) }
        }
    )*};
}

// SAFETY: memory is the device's. An event is finished only if the device has been waited for since
// its proxy's last free, and waiting for one that is not is such a wait. No proxy's handle reaches
// the device: of the forwarded calls that use a stream, the pool gives each only its own. It fills
// and copies only to sleep and wake, since this crate asks neither of any buffer.
unsafe impl<D: Device> Driver for ProxyDriver<D> {
    type Stream = Proxy;

    forward! {
        fn capabilities() -> Capabilities;
        fn has_concurrent_managed_access() -> bool;
        fn forked() -> bool;
        fn enter() -> DriverResult<u32>;
        fn leave(token: u32) -> ();
        fn memory(backing: Backing) -> DriverResult<(u64, u64)>;
        fn create_stream() -> DriverResult<RawStream>;
        fn reserve_addresses(bytes: u64) -> DriverResult<u64>;
        fn neighbours() -> DriverResult<Neighbours>;
    }

    forward! {
        unsafe fn destroy_stream(stream: RawStream) -> DriverResult;
        unsafe fn synchronize_stream(stream: RawStream) -> DriverResult;
        unsafe fn free_addresses(address: u64, bytes: u64) -> DriverResult;
        unsafe fn set_access(address: u64, bytes: u64, peer: Option<u32>) -> DriverResult;
        unsafe fn prefetch(address: u64, bytes: u64, to_host: bool, stream: RawStream) -> DriverResult;
        unsafe fn fill(address: u64, bytes: u64, value: u8, stream: RawStream) -> DriverResult;
        unsafe fn copy(to: u64, from: u64, bytes: u64, stream: RawStream) -> DriverResult;
    }

    fn create_page(&self, bytes: u64) -> DriverResult<RawPage> {
        self.device.create_page(bytes).map(|handle| RawPage(self.mappings().add_page(handle)))
    }

    unsafe fn release_page(&self, RawPage(number): RawPage) -> DriverResult {
        let mut mappings = self.mappings();
        // SAFETY: the caller's promise.
        unsafe { self.device.release_page(mappings.handle(number))? };
        mappings.remove_page(number);
        Ok(())
    }

    unsafe fn map(&self, address: u64, bytes: u64, RawPage(number): RawPage) -> DriverResult {
        let mut mappings = self.mappings();
        // SAFETY: the caller's promise.
        unsafe { self.device.map(address, bytes, mappings.handle(number))? };
        mappings.insert(address, bytes, Some(number));
        Ok(())
    }

    unsafe fn unmap(&self, address: u64, bytes: u64) -> DriverResult {
        // SAFETY: the caller's promise.
        unsafe { self.device.unmap(address, bytes) }.map(|()| self.mappings().remove(address))
    }

    unsafe fn allocate(
        &self,
        backing: Backing,
        bytes: u64,
        stream: RawStream,
    ) -> DriverResult<u64> {
        // SAFETY: the caller's promise.
        unsafe { self.device.allocate(backing, bytes, stream) }
            .inspect(|&address| self.mappings().insert(address, bytes, None))
    }

    unsafe fn free(&self, backing: Backing, address: u64, stream: RawStream) -> DriverResult {
        // SAFETY: the caller's promise.
        unsafe { self.device.free(backing, address, stream) }
            .map(|()| self.mappings().remove(address))
    }

    fn locate(&self, proxy: &Proxy) -> (RawStream, Place) {
        (proxy.handle, Place::Here)
    }

    fn is_eager(&self, proxy: &Proxy) -> bool {
        !proxy.is_captured
    }

    fn for_stream(&self, _: &Proxy) -> Self {
        self.clone()
    }

    unsafe fn stream_id(&self, proxy: RawStream) -> DriverResult<u64> {
        Ok(proxy.0)
    }

    unsafe fn capture(&self, proxy: RawStream) -> DriverResult<Capture> {
        Ok(self.capturing(proxy).map_or(Capture::None, |capturing| Capture::Active(capturing.id)))
    }

    unsafe fn watch_graph(&self, proxy: RawStream, watch: &Arc<GraphWatch>) -> DriverResult {
        match self.capturing(proxy) {
            // SAFETY: the stream is alive and capturing, since the call in progress was given it.
            Some(capturing) => unsafe { self.device.watch_graph(capturing.stream, watch) },
            None => unsupported("watching another stream's capture"),
        }
    }

    fn synchronize_device(&self) -> DriverResult {
        let mut in_flight = lock(&self.shared.in_flight);
        self.device.synchronize_device()?;
        if in_flight.has_other_devices {
            let others = self.device.others_in_use()?;
            others.into_iter().try_for_each(|other| self.device.synchronize_other(other))?;
        }
        *in_flight = InFlight::default();
        self.shared.waits.fetch_add(1, Ordering::Relaxed);
        Ok(())
    }

    fn create_event(&self) -> DriverResult<RawEvent> {
        Ok(RawEvent(self.shared.events.fetch_add(1, Ordering::Relaxed)))
    }

    unsafe fn destroy_event(&self, _: RawEvent) -> DriverResult {
        Ok(())
    }

    unsafe fn record_event(&self, event: RawEvent, proxy: RawStream) -> DriverResult {
        let in_flight = &mut *lock(&self.shared.in_flight);
        if in_flight.proxies.contains(&proxy) {
            in_flight.events.insert(event);
        }
        Ok(())
    }

    unsafe fn query_event(&self, event: RawEvent) -> DriverResult<bool> {
        Ok(!lock(&self.shared.in_flight).events.contains(&event))
    }

    unsafe fn wait_event(&self, waiter: RawStream, event: RawEvent) -> DriverResult {
        // In a capture, another waiter is the pool's relay, which would put the graph behind a live
        // block's earlier uses. The framework orders those itself.
        let is_for_graph = lock(&self.shared.capturing).is_some_and(|it| it.proxy != waiter);
        // SAFETY: these events are only numbers.
        if is_for_graph || unsafe { self.query_event(event)? } {
            Ok(())
        } else {
            self.synchronize_device()
        }
    }

    /// See `wait_event`.
    unsafe fn wait_event_in_graph(&self, _: RawStream, _: RawEvent) -> DriverResult {
        Ok(())
    }

    fn raise_release_threshold(&self, _: u64) -> DriverResult {
        unsupported("the driver's pool for a framework")
    }

    fn enable_peer(&self, backing: Backing, peer: &Self) -> DriverResult<u32> {
        self.device.enable_peer(backing, &peer.device)
    }

    unsafe fn upload(&self, _: u64, _: *const u8, _: u64, _: RawStream) -> DriverResult {
        unsupported("a copy on a proxy")
    }

    unsafe fn download(&self, _: *mut u8, _: u64, _: u64, _: RawStream) -> DriverResult {
        unsupported("a copy on a proxy")
    }
}
