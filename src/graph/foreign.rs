//! A graph whose launches the pool does not see, and which must therefore wait for a block's last
//! owner by itself.

use crate::block::{Access, Flags, Uses};
use crate::driver::{Driver, Event, OwnStream, Scope};
use crate::error::{Error, reserved_vec};
use crate::stream::{FenceContext, StreamId, StreamSet, Streams, Waiter};

pub(crate) struct Foreign {
    /// The streams that were capturing when the pool first saw it. It may be launched on any.
    candidates: StreamSet,
    /// The only such stream, if the pool saw the graph there. The graph is taken to run on it.
    origin: Option<StreamId>,
    /// An event of its own, which each launch waits for.
    event: Option<Event>,
    /// The streams whose branches have that wait.
    waiting: u64,
}

/// What carries work over from a stream's event, which is recorded again and again, to a graph's.
#[derive(Default)]
pub(crate) struct Relay {
    /// The events of graphs that are gone. It has room for those of the live ones.
    spare_events: Vec<Event>,
    /// A stream that lives for one call, or longer if the driver refuses to destroy it.
    stream: Option<OwnStream>,
}

impl Relay {
    pub(crate) fn new(graphs: u32) -> Result<Self, Error> {
        Ok(Self { spare_events: reserved_vec(graphs as usize)?, stream: None })
    }

    /// Makes `to` stand behind what `from` stands behind now, as well as what it did before.
    fn carry(&mut self, scope: &Scope<impl Driver>, from: &Event, to: &Event) -> Result<(), Error> {
        let stream = self.stream.take().map_or_else(|| scope.create_stream(), Ok)?;
        let carried = (scope.wait_event(stream.borrow(), to))
            .and_then(|()| scope.wait_event(stream.borrow(), from))
            .and_then(|()| scope.record_event(to, stream.borrow()));
        self.stream = Some(stream);
        _ = scope.destroy_stream(&mut self.stream);
        Ok(carried?)
    }

    /// Gives up what it has from the driver, for the pool's teardown.
    pub(crate) fn dismantle(&mut self) -> (Vec<Event>, Option<OwnStream>) {
        (std::mem::take(&mut self.spare_events), self.stream.take())
    }
}

impl Foreign {
    /// The graph that the caller is capturing on the waiter's stream.
    pub(crate) fn new<D: Driver>(
        scope: &Scope<D>,
        streams: &Streams<D>,
        waiter: &Waiter<D>,
    ) -> Result<Self, Error> {
        let (candidates, count) = streams.capturing(scope)?;
        let origin = waiter.user.known().filter(|_| count == 1);
        Ok(Self { candidates, origin, event: None, waiting: 0 })
    }

    /// Has the waiter's branch of each launch wait for all that `earlier` have queued so far.
    pub(crate) fn put_behind<D: Driver>(
        &mut self,
        (scope, streams): FenceContext<D>,
        relay: &mut Relay,
        waiter: &Waiter<D>,
        capture_id: u64,
        earlier: StreamSet,
    ) -> Result<(), Error> {
        let branch = waiter.user.known().and_then(StreamId::exact_bit).unwrap_or(0);
        for stream in streams.members(earlier).filter(|&stream| Some(stream) != self.origin) {
            streams.follow_uncaptured(scope, stream, capture_id, |event| {
                let own = self.event.take().or_else(|| relay.spare_events.pop());
                let own = self.event.insert(own.map_or_else(|| scope.create_event(), Ok)?);
                relay.carry(scope, event, own)?;
                if self.waiting & branch == 0 {
                    waiter.call(scope, |scope, stream| scope.wait_event_in_graph(stream, own))?;
                    self.waiting |= branch;
                }
                Ok(())
            })?;
        }
        Ok(())
    }

    /// Notes in a block that this graph may use it at any time, on any stream that it may run on.
    pub(crate) fn note_use(&self, uses: &Uses, stream: Option<StreamId>, access: Option<Access>) {
        uses.add_replayers(self.candidates | stream);
        if access == Some(Access::Write) {
            uses.insert(Flags::FOREIGN_WRITE);
            uses.remove(Flags::ON_SCRATCH);
        }
    }

    /// Takes back the event of a graph that is gone.
    pub(super) fn end(self, relay: &mut Relay) {
        relay.spare_events.extend(self.event);
    }
}
