//! The driver that a framework's pool sees, in which proxies stand for the framework's streams.
//!
//! A framework may read a block on any stream without saying so, and may destroy a stream at any
//! time. So an event on a block's own stream proves nothing, and may not even be safe to record.
//! Here a proxy has work in flight from each free of one of its blocks until the next wait for the
//! whole device. The pool's own rules then keep freed memory mapped, and on its stream, that long.
//!
//! The pool calls this driver under the framework pool's lock, where a wait would stop every other
//! thread. So a request that needs one fails with [`MUST_WAIT`], and `pool/wait.rs` makes the wait.

use std::ops::Range;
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

/// Says that the memory can be had after a wait for the device. The code is `CUDA_ERROR_NOT_READY`.
pub(crate) const MUST_WAIT: DriverError = DriverError { call: "taking busy memory", code: 600 };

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
}

#[derive(Default)]
struct Shared {
    in_flight: Mutex<InFlight>,
    capturing: Mutex<Option<Capturing>>,
    mappings: Mutex<Mappings>,
    /// These four are Relaxed: the lock of the framework's pool is held around every access.
    waits: AtomicU64,
    events: AtomicU64,
    /// The number of reasons why a wait must cover the process's other devices too.
    travellers: AtomicU64,
    /// The ordinals of the devices that its pages are open to, as bits.
    peers: AtomicU64,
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

    /// Blocks until all work queued so far has finished: on this device, and if `covers_others` on
    /// every other device in use. It takes no lock, and changes nothing.
    pub(crate) fn block(&self, covers_others: bool) -> DriverResult {
        let synchronize = |device: &D| entered(device, || device.synchronize_device());
        synchronize(&self.device)?;
        let others = if covers_others { self.device.others_in_use()? } else { Vec::new() };
        others.into_iter().try_for_each(|ordinal| synchronize(&self.device.other(ordinal)?))
    }

    /// Marks every proxy idle, after a [`block`](Self::block) that began after the last free.
    pub(crate) fn finish_wait(&self) {
        *lock(&self.shared.in_flight) = InFlight::default();
        self.shared.waits.fetch_add(1, Ordering::Relaxed);
    }

    /// Says that work queued so far, on any stream, may use the proxy's free memory.
    pub(crate) fn mark_busy(&self, proxy: RawStream) {
        lock(&self.shared.in_flight).proxies.insert(proxy);
    }

    /// The pool's memory, by address.
    pub(crate) fn mappings(&self) -> MutexGuard<'_, Mappings> {
        lock(&self.shared.mappings)
    }

    /// Counts a quarantined block that another device may be using, or with -1 its release.
    pub(crate) fn count_traveller(&self, change: i64) {
        self.shared.travellers.fetch_add(change.cast_unsigned(), Ordering::Relaxed);
    }

    /// Whether a wait must cover the other devices before the quarantine can be emptied.
    pub(crate) fn has_travellers(&self) -> bool {
        self.shared.travellers.load(Ordering::Relaxed) > 0
    }

    /// Opens the pool's pages, present and future, to the devices whose ordinals are the bits of `peers`.
    pub(crate) fn open_to(&self, peers: u64) -> DriverResult {
        let new_peers = peers & !self.shared.peers.load(Ordering::Relaxed);
        if new_peers != 0 {
            // SAFETY: each range is one whole mapping, which the lock on the mappings keeps.
            let open = |(range, _)| unsafe { open_to_peers(&self.device, range, new_peers) };
            entered(&self.device, || self.mappings().pages(0..u64::MAX).try_for_each(open))?;
            self.shared.peers.fetch_or(new_peers, Ordering::Relaxed);
        }
        Ok(())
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

/// Opens mapped pages to the devices whose ordinals are the bits of `peers`. A device that is over
/// CUDA's limit on peers is skipped, since CUDA would refuse it access to plain memory too.
///
/// # Safety
/// `range` is adjacent whole mappings, and the caller has entered `device`.
pub(crate) unsafe fn open_to_peers(
    device: &impl Driver,
    range: Range<u64>,
    peers: u64,
) -> DriverResult {
    (0..64).filter(|peer| peers & (1 << peer) != 0).try_for_each(|peer| {
        // SAFETY: the caller's promise.
        match unsafe { device.set_access(range.start, range.end - range.start, Some(peer)) } {
            Err(DriverError { code: DriverError::TOO_MANY_PEERS, .. }) => Ok(()),
            opened => opened,
        }
    })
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
// its proxy's last free, and a wait for one that is not is refused. No proxy's handle reaches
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
        fn neighbours() -> DriverResult<Neighbours>;
    }

    forward! {
        unsafe fn destroy_stream(stream: RawStream) -> DriverResult;
        unsafe fn synchronize_stream(stream: RawStream) -> DriverResult;
        unsafe fn prefetch(address: u64, bytes: u64, to_host: bool, stream: RawStream) -> DriverResult;
        unsafe fn fill(address: u64, bytes: u64, value: u8, stream: RawStream) -> DriverResult;
        unsafe fn copy(to: u64, from: u64, bytes: u64, stream: RawStream) -> DriverResult;
    }

    fn reserve_addresses(&self, bytes: u64) -> DriverResult<u64> {
        let start = self.device.reserve_addresses(bytes)?;
        self.mappings().reservations.insert(start, start + bytes);
        Ok(start)
    }

    unsafe fn free_addresses(&self, address: u64, bytes: u64) -> DriverResult {
        // SAFETY: the caller's promise.
        unsafe { self.device.free_addresses(address, bytes)? };
        self.mappings().reservations.remove(&address);
        Ok(())
    }

    unsafe fn set_access(&self, address: u64, bytes: u64, peer: Option<u32>) -> DriverResult {
        let peers = self.shared.peers.load(Ordering::Relaxed);
        // SAFETY: the caller's promise.
        unsafe {
            self.device.set_access(address, bytes, peer)?;
            open_to_peers(&self.device, address..address + bytes, peers)
        }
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

    /// The pool asks for this to sleep, and in a shortage during a capture. Either way the framework's
    /// pool makes its own wait first, with no lock held, so this one finds the device all but idle.
    fn synchronize_device(&self) -> DriverResult {
        let is_in_capture = lock(&self.shared.capturing).is_some();
        if is_in_capture && !lock(&self.shared.in_flight).proxies.is_empty() {
            return Err(MUST_WAIT);
        }
        self.block(self.has_travellers()).map(|()| self.finish_wait())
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
        if is_for_graph || unsafe { self.query_event(event)? } { Ok(()) } else { Err(MUST_WAIT) }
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
