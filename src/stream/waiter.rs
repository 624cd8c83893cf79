//! The stream that is about to use a block or to launch a graph, and may have to wait first.

use super::StreamId;
use crate::driver::{Driver, DriverResult, Event, Scope, StreamRef};
use crate::error::Error;

/// What the pool knows a stream as.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum User {
    Known(StreamId),
    /// Some thread's per-thread stream that has no lane.
    PerThread,
    Unknown,
}

impl User {
    pub(crate) fn known(self) -> Option<StreamId> {
        if let Self::Known(stream) = self { Some(stream) } else { None }
    }

    /// The stream whose fences cover this one's work outside a capture.
    pub(crate) fn fenced_by(self) -> Option<StreamId> {
        if self == Self::PerThread { Some(StreamId::LEGACY) } else { self.known() }
    }
}

pub(crate) struct Waiter<'a, D: Driver> {
    pub(crate) stream: StreamRef<'a>,
    pub(crate) user: User,
    /// The driver of the stream's context, if that is not the pool's.
    pub(crate) other_context: Option<&'a D>,
}

impl<'a, D: Driver> Waiter<'a, D> {
    /// A stream of the pool's own context.
    pub(crate) fn local(stream: StreamRef<'a>, user: User) -> Self {
        Self { stream, user, other_context: None }
    }

    /// Makes a call on the stream in its own context. `home` is the pool's.
    #[inline(always)]
    pub(crate) fn call<R>(
        &self,
        home: &Scope<D>,
        call: impl FnOnce(&Scope<D>, StreamRef) -> DriverResult<R>,
    ) -> Result<R, Error> {
        Ok(match self.other_context {
            Some(driver) => call(&Scope::enter(driver)?, self.stream)?,
            None => call(home, self.stream)?,
        })
    }

    #[inline(always)]
    pub(crate) fn wait(&self, home: &Scope<D>, event: &Event) -> Result<(), Error> {
        self.call(home, |scope, stream| scope.wait_event(stream, event))
    }
}
