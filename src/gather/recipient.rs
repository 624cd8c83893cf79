//! Who memory is being found for, and whose memory that allows.

use crate::driver::{Driver, Scope, StreamRef};
use crate::error::Error;
use crate::lane::{Class, LaneId};
use crate::pool::{Config, Lane, LaneTable, Role};
use crate::stream::StreamId;

/// Who memory is being found for.
#[derive(Clone, Copy, Default)]
pub(crate) struct Recipient<'a> {
    pub(crate) lane: Option<LaneId>,
    /// The lane's heap that will get it, if one will.
    pub(crate) class: Option<Class>,
    /// Work on this stream need not be waited for.
    pub(crate) stream: Option<StreamId>,
    /// Where waits can be queued for it. It has none while its stream is capturing.
    pub(crate) queue: Option<StreamRef<'a>>,
}

impl<'a> Recipient<'a> {
    /// The driver, or another pool. Either needs all work to have finished.
    pub(crate) const OUTSIDER: Self = Self { lane: None, class: None, stream: None, queue: None };

    /// A lane, whose stream another thread may be capturing.
    pub(crate) fn of<D: Driver>(scope: &Scope<D>, lane: Lane<'a, D>) -> Result<Self, Error> {
        let (shared, stream) = (lane.core().pool(), lane.stream_id());
        let queue = shared.streams.queue(&shared.driver, stream, lane.stream())?;
        Ok(Self {
            lane: Some(lane.id()),
            class: None,
            stream: shared.config.reuses_in_stream_order().then_some(stream),
            queue: (!scope.is_capturing(queue)?).then_some(queue),
        })
    }

    /// The heap that will get the memory, if one will.
    pub(crate) fn heap(&self) -> Option<(LaneId, Class)> {
        self.lane.zip(self.class)
    }

    /// Whether its stream may be made to wait for another.
    pub(crate) fn can_wait(&self, config: &Config) -> bool {
        self.queue.is_some() && config.lanes_can_wait()
    }

    /// Whether what it takes from `lane` stays in that lane's heaps, and so in its reservation.
    pub(crate) fn is_heap_of(&self, lane: LaneId) -> bool {
        self.lane == Some(lane) && self.class.is_some()
    }

    /// Whether it may have memory of a lane, from any heap but the one that it is for.
    pub(crate) fn may_take_from(&self, config: &Config, lanes: &LaneTable, lane: LaneId) -> bool {
        // A capture's scratch lane is still the same stream.
        let is_same = |own| {
            own == lane
                || (lanes.role(own) != Some(Role::Open) && lanes.stream(own) == lanes.stream(lane))
        };
        match lanes.role(lane) {
            None | Some(Role::Scratch(_)) => false,
            Some(Role::Closed) => true,
            Some(Role::Open) => config.may_steal || self.lane.is_none_or(is_same),
        }
    }
}
