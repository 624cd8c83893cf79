//! The driver that a framework's pool sees, in which proxies stand for the framework's streams.
//!
//! A framework may read a block on any stream without saying so, and may destroy a stream at any
//! time. So an event on a block's own stream proves nothing, and may not even be safe to record.
//! Here a proxy has work in flight from each free of one of its blocks until the next wait for the
//! whole device. The pool's own rules then keep freed memory mapped, and on its stream, that long.
//!
//! The pool calls this driver under the framework pool's lock, where a wait would stop every other
//! thread. So a request that needs one fails with [`MUST_WAIT`], and `pool/wait.rs` makes the wait.
//!
//! The copies of a sleep or a wake are different. They run on streams that the pool has created, and it
//! unmaps pages once an event behind them has finished. Those streams and events are the device's own.

use std::ops::Range;
use std::ptr::{with_exposed_provenance, with_exposed_provenance_mut};
use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::time::Duration;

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

/// Set in a handle that names a stream of the device, and not a proxy. No device's handle is this large.
const REAL: u64 = 1 << 62;

impl Proxy {
    /// Passes the pool's waits for a wake's copies on to one of the framework's streams. It has no lane.
    ///
    /// # Safety
    /// The stream is alive, and is not capturing, while the result is used.
    pub(crate) unsafe fn direct(stream: RawStream) -> Self {
        Self { handle: RawStream(stream.0 | REAL), is_captured: false }
    }
}

fn is_real(stream: RawStream) -> bool {
    stream.0 & REAL != 0
}

/// The device's handle for a stream that is not a proxy.
fn real(stream: RawStream) -> RawStream {
    RawStream(stream.0 & !REAL)
}

/// What an event's handle points to: the device's event, if the last record was on a real stream. In a
/// switch one pool waits for the other's events, so a handle must mean the same to every driver.
type EventSlot = Mutex<Option<RawEvent>>;

/// # Safety
/// The event is from `create_event`, and is not destroyed while the result is used.
unsafe fn slot<'a>(event: RawEvent) -> MutexGuard<'a, Option<RawEvent>> {
    // SAFETY: the caller's promise.
    lock(unsafe { &*with_exposed_provenance::<EventSlot>(event.0 as usize) })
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
    /// These three are Relaxed: the lock of the framework's pool is held around every access.
    waits: AtomicU64,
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

    /// Blocks until an event of the device has finished. Only a sleep's or a wake's copies are before it.
    ///
    /// # Safety
    /// The event is alive.
    unsafe fn block_on(&self, event: RawEvent) -> DriverResult {
        // SAFETY: the caller's promise.
        while !unsafe { self.device.query_event(event)? } {
            std::thread::sleep(Duration::from_micros(20));
        }
        Ok(())
    }

    /// # Safety
    /// The event in the slot, if any, is alive.
    unsafe fn empty(&self, slot: &mut Option<RawEvent>) -> DriverResult {
        let Some(event) = *slot else { return Ok(()) };
        // SAFETY: the caller's promise, and it is forgotten once it is destroyed.
        unsafe { self.device.destroy_event(event) }.map(|()| *slot = None)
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

/// Passes methods on to the device. The unsafe ones each take one of the pool's own streams, last.
macro_rules! forward {
    ($(fn $name:ident($($argument:ident: $kind:ty),*) -> $output:ty;)*) => {$(
        fn $name(&self, $($argument: $kind),*) -> $output {
            self.device.$name($($argument),*)
        }
    )*};
    ($(unsafe fn $name:ident($($argument:ident: $kind:ty,)* _);)*) => {$(
        unsafe fn $name(&self, $($argument: $kind,)* stream: RawStream) -> DriverResult {
            // SAFETY: the caller's promise.
            unsafe { self.device.$name($($argument,)* real(stream)) }
        }
    )*};
}

// SAFETY: memory is the device's. An event on a proxy is finished only if the device has been waited for
// since that proxy's last free, and a wait for one that is not is refused. An event behind copies is the
// device's. No proxy's handle reaches the device: of the forwarded calls that use a stream, the pool gives
// each only its own. It fills and copies only to sleep and wake, since this crate asks neither of any buffer.
//
// `makes_same_pages` stays false: a page's number means nothing in another driver's `Mappings`.
unsafe impl<D: Device> Driver for ProxyDriver<D> {
    type Stream = Proxy;

    forward! {
        fn capabilities() -> Capabilities;
        fn has_concurrent_managed_access() -> bool;
        fn forked() -> bool;
        fn enter() -> DriverResult<u32>;
        fn leave(token: u32) -> ();
        fn memory(backing: Backing) -> DriverResult<(u64, u64)>;
        fn neighbours() -> DriverResult<Neighbours>;
    }

    forward! {
        unsafe fn destroy_stream(_);
        unsafe fn synchronize_stream(_);
        unsafe fn prefetch(address: u64, bytes: u64, to_host: bool, _);
        unsafe fn fill(address: u64, bytes: u64, value: u8, _);
        unsafe fn copy(to: u64, from: u64, bytes: u64, _);
        unsafe fn checksum(ranges: &[Range<u64>], seed: u64, sums: &mut [u128], _);
    }

    fn create_stream(&self) -> DriverResult<RawStream> {
        self.device.create_stream().map(|stream| RawStream(stream.0 | REAL))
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
        unsafe { self.device.allocate(backing, bytes, real(stream)) }
            .inspect(|&address| self.mappings().insert(address, bytes, None))
    }

    unsafe fn free(&self, backing: Backing, address: u64, stream: RawStream) -> DriverResult {
        // SAFETY: the caller's promise.
        unsafe { self.device.free(backing, address, real(stream)) }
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
        Ok(RawEvent(Box::into_raw(Box::<EventSlot>::default()).expose_provenance() as u64))
    }

    unsafe fn destroy_event(&self, event: RawEvent) -> DriverResult {
        // SAFETY: `create_event` made the box, and the caller gives it up unless this fails.
        unsafe {
            self.empty(&mut slot(event))?;
            drop(Box::from_raw(with_exposed_provenance_mut::<EventSlot>(event.0 as usize)));
        }
        // The next event may have the same address.
        lock(&self.shared.in_flight).events.remove(&event);
        Ok(())
    }

    unsafe fn record_event(&self, event: RawEvent, stream: RawStream) -> DriverResult {
        // SAFETY: the caller's event is alive, and so is the one in its slot.
        let slot = &mut *unsafe { slot(event) };
        // No sleep or wake runs inside `while_capturing`. A real stream there is the relay: see `wait_event`.
        if is_real(stream) && lock(&self.shared.capturing).is_none() {
            let event = *slot.insert(slot.map_or_else(|| self.device.create_event(), Ok)?);
            // SAFETY: as above, and the caller's stream is alive.
            return unsafe { self.device.record_event(event, real(stream)) };
        }
        // SAFETY: as above.
        unsafe { self.empty(slot)? };
        let in_flight = &mut *lock(&self.shared.in_flight);
        if in_flight.proxies.contains(&stream) {
            in_flight.events.insert(event);
        }
        Ok(())
    }

    unsafe fn query_event(&self, event: RawEvent) -> DriverResult<bool> {
        // SAFETY: the caller's event is alive, and so is the one in its slot.
        unsafe {
            match *slot(event) {
                Some(event) => self.device.query_event(event),
                None => Ok(!lock(&self.shared.in_flight).events.contains(&event)),
            }
        }
    }

    unsafe fn wait_event(&self, waiter: RawStream, event: RawEvent) -> DriverResult {
        // In a capture, another waiter is the pool's relay, which would put the graph behind a live
        // block's earlier uses. The framework orders those itself.
        let is_for_graph = lock(&self.shared.capturing).is_some_and(|it| it.proxy != waiter);
        // SAFETY: the caller's stream and event are alive, and so is the event in the slot.
        unsafe {
            let of_device = *slot(event);
            match of_device {
                Some(event) if is_real(waiter) && !is_for_graph => {
                    self.device.wait_event(real(waiter), event)
                }
                // The stream that a proxy stands for is out of reach, so the host waits in its place.
                Some(event) => self.block_on(event),
                None if is_for_graph || self.query_event(event)? => Ok(()),
                None => Err(MUST_WAIT),
            }
        }
    }

    /// See `wait_event`.
    unsafe fn wait_event_in_graph(&self, _: RawStream, event: RawEvent) -> DriverResult {
        // SAFETY: the caller's event is alive, and so is the one in its slot.
        unsafe { slot(event).map_or(Ok(()), |event| self.block_on(event)) }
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
