//! Safe calls on streams, events and graphs. The types here keep each raw handle alive.

use std::any::Any;
use std::marker::PhantomData;
use std::ptr::with_exposed_provenance;
use std::sync::Arc;

use super::{
    Capture, Driver, DriverResult, GraphWatch, Place, RawEvent, RawGraph, RawStream, Touch,
};
use crate::error::Error;

/// The handle of a stream that is alive for `'a`.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) struct StreamRef<'a>(RawStream, PhantomData<&'a ()>);

impl<'a> StreamRef<'a> {
    pub(crate) const LEGACY: Self = Self(RawStream::LEGACY, PhantomData);

    #[inline]
    pub(crate) fn locate<D: Driver>(driver: &D, stream: &'a D::Stream) -> (Self, Place) {
        let (handle, place) = driver.locate(stream);
        (Self(handle, PhantomData), place)
    }

    /// # Safety
    /// The stream is alive for `'a`.
    pub(crate) unsafe fn from_raw(stream: RawStream) -> Self {
        Self(stream, PhantomData)
    }

    /// The handle of a stream that must be of the driver's own context.
    pub(crate) fn local<D: Driver>(driver: &D, stream: &'a D::Stream) -> Result<Self, Error> {
        match Self::locate(driver, stream) {
            (stream, Place::Here) => Ok(stream),
            (_, Place::OtherContext) => Err(Error::ForeignStream { device: None }),
            (_, Place::OtherDevice(device)) => Err(Error::ForeignStream { device: Some(device) }),
        }
    }

    pub(crate) fn raw(self) -> RawStream {
        self.0
    }
}

/// A stream that the pool has created. It lives until [`Scope::destroy_stream`].
pub(crate) struct OwnStream(RawStream);

impl OwnStream {
    pub(crate) fn borrow(&self) -> StreamRef<'_> {
        StreamRef(self.0, PhantomData)
    }
}

/// An event. It lives until [`Scope::destroy_event`].
pub(crate) struct Event(RawEvent);

/// A value that a capture carries, for any pool that meets the capture to find.
pub(crate) type Mark = Arc<dyn Any + Send + Sync>;

/// Proof that this thread has entered a driver's context. Dropping it leaves.
pub(crate) struct Scope<'a, D: Driver> {
    driver: &'a D,
    token: u32,
    not_send: PhantomData<*const ()>,
}

/// Each method is the [`Driver`] method of its name.
impl<'a, D: Driver> Scope<'a, D> {
    pub(crate) fn enter(driver: &'a D) -> Result<Self, Error> {
        if driver.forked() {
            return Err(Error::Forked);
        }
        Ok(Self { driver, token: driver.enter()?, not_send: PhantomData })
    }

    /// The driver, for the calls that have no safe form here.
    pub(crate) fn driver(&self) -> &'a D {
        self.driver
    }

    pub(crate) fn is_capturing(&self, stream: StreamRef) -> DriverResult<bool> {
        // SAFETY: the stream is alive.
        unsafe { self.driver.is_capturing(stream.0) }
    }

    /// This and the next four are for a stream on which the calling thread is queueing work.
    pub(crate) fn capture(&self, stream: StreamRef) -> DriverResult<Capture> {
        // SAFETY: the stream is alive, and nobody ends a capture while work is being added to it.
        unsafe { self.driver.capture(stream.0) }
    }

    pub(crate) fn capture_mark(&self, stream: StreamRef) -> DriverResult<Option<Mark>> {
        // SAFETY: as in `capture`. Only `Capturing::begin` makes marks, and it keeps each one until
        // its capture has ended.
        unsafe {
            let address = self.driver.capture_mark(stream.0)?;
            Ok(address.map(|address| Mark::clone(&*with_exposed_provenance(address))))
        }
    }

    pub(crate) fn watch_graph(&self, stream: StreamRef, watch: &Arc<GraphWatch>) -> DriverResult {
        // SAFETY: as in `capture`.
        unsafe { self.driver.watch_graph(stream.0, watch) }
    }

    pub(crate) fn join_branches(&self, stream: StreamRef) -> DriverResult {
        // SAFETY: as in `capture`.
        unsafe { self.driver.join_branches(stream.0) }
    }

    pub(crate) fn wait_event_in_graph(&self, stream: StreamRef, event: &Event) -> DriverResult {
        // SAFETY: as in `capture`. Only a graph's record calls this, with an event that it owns, and
        // it gives the event up only once the graph is gone.
        unsafe { self.driver.wait_event_in_graph(stream.0, event.0) }
    }

    /// The stream's id, or `None` while it is capturing and may not be asked.
    pub(crate) fn stream_id(&self, stream: StreamRef) -> DriverResult<Option<u64>> {
        // SAFETY: the stream is alive, and is not capturing.
        (!self.is_capturing(stream)?)
            .then(|| unsafe { self.driver.stream_id(stream.0) })
            .transpose()
    }

    pub(crate) fn create_stream(&self) -> DriverResult<OwnStream> {
        self.driver.create_stream().map(OwnStream)
    }

    /// Destroys the stream in `slot`, if there is one. After an error it is still there.
    pub(crate) fn destroy_stream(&self, slot: &mut Option<OwnStream>) -> DriverResult {
        let Some(stream) = slot else { return Ok(()) };
        // SAFETY: the stream is alive, and is forgotten once it is destroyed.
        unsafe { self.driver.destroy_stream(stream.0) }.map(|()| *slot = None)
    }

    pub(crate) fn synchronize_stream(&self, stream: StreamRef) -> DriverResult {
        // SAFETY: the stream is alive.
        unsafe { self.driver.synchronize_stream(stream.0) }
    }

    pub(crate) fn create_event(&self) -> DriverResult<Event> {
        self.driver.create_event().map(Event)
    }

    /// Destroys the event in `slot`, if there is one. After an error it is still there.
    pub(crate) fn destroy_event(&self, slot: &mut Option<Event>) -> DriverResult {
        let Some(event) = slot else { return Ok(()) };
        // SAFETY: the event is alive, and is forgotten once it is destroyed.
        unsafe { self.driver.destroy_event(event.0) }.map(|()| *slot = None)
    }

    pub(crate) fn record_event(&self, event: &Event, stream: StreamRef) -> DriverResult {
        // SAFETY: both are alive. docs/streams.md gives the one race with a capture that is left.
        unsafe { self.driver.record_event(event.0, stream.0) }
    }

    pub(crate) fn query_event(&self, event: &Event) -> DriverResult<bool> {
        // SAFETY: the event is alive.
        unsafe { self.driver.query_event(event.0) }
    }

    pub(crate) fn wait_event(&self, stream: StreamRef, event: &Event) -> DriverResult {
        // SAFETY: both are alive.
        unsafe { self.driver.wait_event(stream.0, event.0) }
    }

    pub(crate) fn launch_graph(&self, graph: &Executable<D>, stream: StreamRef) -> DriverResult {
        // SAFETY: both are alive.
        unsafe { self.driver.launch_graph(graph.graph, stream.0) }
    }
}

impl<D: Driver> Drop for Scope<'_, D> {
    fn drop(&mut self) {
        self.driver.leave(self.token);
    }
}

/// Makes a call that gives something back to the driver. There is no later chance, so it tries twice.
fn release<D: Driver>(driver: &D, call: impl Fn() -> DriverResult) {
    let attempt = || Scope::enter(driver).is_ok_and(|_scope| call().is_ok());
    _ = attempt() || attempt();
}

/// An event that destroys itself, since several pools may share it.
pub(crate) struct SharedEvent<D: Driver> {
    driver: D,
    event: Event,
}

impl<D: Driver> SharedEvent<D> {
    pub(crate) fn new(scope: &Scope<D>) -> DriverResult<Self> {
        Ok(Self { event: scope.create_event()?, driver: scope.driver.clone() })
    }

    /// The driver of its context.
    pub(crate) fn driver(&self) -> &D {
        &self.driver
    }

    pub(crate) fn event(&self) -> &Event {
        &self.event
    }
}

impl<D: Driver> Drop for SharedEvent<D> {
    fn drop(&mut self) {
        // SAFETY: the event is this value's own.
        release(&self.driver, || unsafe { self.driver.destroy_event(self.event.0) });
    }
}

/// A capture that this thread has begun. Dropping it ends the capture and discards its graph.
pub(crate) struct Capturing<D: Driver> {
    driver: D,
    /// `None` once the capture has ended.
    stream: Option<Arc<D::Stream>>,
    /// The driver keeps the address of the box's contents.
    #[allow(clippy::redundant_allocation, reason = "the address must be thin, and must not move")]
    _mark: Box<Mark>,
    not_send: PhantomData<*const ()>,
}

impl<D: Driver> Capturing<D> {
    pub(crate) fn begin(
        scope: &Scope<D>,
        stream: &Arc<D::Stream>,
        mark: Mark,
    ) -> DriverResult<Self> {
        let (driver, mark) = (scope.driver.clone(), Box::new(mark));
        let address = std::ptr::from_ref::<Mark>(&mark).expose_provenance();
        // SAFETY: the stream is alive, and the result keeps the mark until the capture has ended.
        unsafe { driver.begin_capture(driver.locate(stream).0, address)? };
        Ok(Self { driver, stream: Some(stream.clone()), _mark: mark, not_send: PhantomData })
    }

    /// [`Driver::end_capture`].
    pub(crate) fn end(
        &mut self,
        transfers: Option<&mut Vec<Touch>>,
    ) -> Result<Executable<D>, Error> {
        let stream = self.stream.take().ok_or(Error::Capturing)?;
        if self.driver.forked() {
            return Err(Error::Forked);
        }
        // The mark is about to go, so the capture must end even if the context cannot be entered.
        let _scope = Scope::enter(&self.driver).or_else(|_| Scope::enter(&self.driver));
        // SAFETY: the stream is held, and this thread began its capture.
        let graph = unsafe { self.driver.end_capture(self.driver.locate(&stream).0, transfers)? };
        Ok(Executable { graph, driver: self.driver.clone() })
    }
}

impl<D: Driver> Drop for Capturing<D> {
    fn drop(&mut self) {
        _ = self.end(None);
    }
}

/// An executable graph, which destroys itself. Launches that are queued still finish.
pub(crate) struct Executable<D: Driver> {
    driver: D,
    graph: RawGraph,
}

impl<D: Driver> Drop for Executable<D> {
    fn drop(&mut self) {
        // SAFETY: the graph is this value's own.
        release(&self.driver, || unsafe { self.driver.destroy_graph(self.graph) });
    }
}
