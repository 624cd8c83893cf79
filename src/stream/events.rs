//! The events that serve all of one stream's fences.

use super::Tick;
use crate::driver::{Driver, DriverResult, Event, Scope};

/// The most events in flight on one stream for the pool's own fences, and for marks. When all of a
/// kind are, its newest is recorded again.
const FOR_FENCES: usize = 3;
const FOR_MARKS: usize = if cfg!(any(loom, fuzzing)) { 2 } else { 256 };
/// The event for captures lies between the two kinds.
const FIRST_MARK: usize = FOR_FENCES + 1;

/// What an event is recorded for.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Purpose {
    Fence,
    /// It stays where it is in the stream's work, for later waits to cover no more than that.
    Mark,
}

/// Each event has the tick that it answers for, or `None` while it stands behind nothing.
#[derive(Default)]
pub(super) struct Events(Vec<(Event, Option<Tick>)>);

impl Events {
    /// Gets host memory for all that it can have.
    pub(super) fn reserve(&mut self) {
        self.0.reserve_exact(FIRST_MARK + FOR_MARKS - self.0.len());
    }

    /// Creates those that are missing. The events of marks are made as they are needed.
    #[inline(always)]
    pub(super) fn create(&mut self, scope: &Scope<impl Driver>, purpose: Purpose) -> DriverResult {
        while self.0.len() < FIRST_MARK
            || (purpose == Purpose::Mark
                && !self.has_free_mark()
                && self.0.len() < FIRST_MARK + FOR_MARKS)
        {
            self.0.push((scope.create_event()?, None));
        }
        Ok(())
    }

    pub(super) fn has_free_mark(&self) -> bool {
        self.0.iter().skip(FIRST_MARK).any(|(_, tick)| tick.is_none())
    }

    fn in_flight(&mut self) -> impl Iterator<Item = &mut (Event, Option<Tick>)> {
        self.0.iter_mut().filter(|(_, tick)| tick.is_some())
    }

    /// Frees the oldest event in flight if it has finished, and returns its tick.
    pub(super) fn poll(&mut self, scope: &Scope<impl Driver>) -> DriverResult<Option<Tick>> {
        match self.in_flight().min_by_key(|(_, tick)| *tick) {
            Some((event, tick)) if scope.query_event(event)? => Ok(tick.take()),
            _ => Ok(None),
        }
    }

    /// The oldest event in flight that answers for `tick`, and its own tick.
    pub(super) fn covering(&self, tick: Tick) -> Option<(&Event, Tick)> {
        let later = self.0.iter().filter(|(_, recorded)| *recorded >= Some(tick));
        later
            .min_by_key(|(_, recorded)| *recorded)
            .and_then(|(event, recorded)| Some((event, (*recorded)?)))
    }

    /// An event to record, and the place for its tick: a free one, or else the newest.
    #[inline(always)]
    pub(super) fn next(&mut self, purpose: Purpose) -> (&Event, &mut Option<Tick>) {
        let positions = match purpose {
            Purpose::Fence => 0..FOR_FENCES,
            Purpose::Mark => FIRST_MARK..self.0.len(),
        };
        let rank = |position: &usize| self.0[*position].1.unwrap_or(Tick::END);
        let position = positions.max_by_key(rank).unwrap_or(0);
        let (event, tick) = &mut self.0[position];
        *tick = None;
        (event, tick)
    }

    /// The event that joins the branches of a capture. It is never queried.
    pub(super) fn for_captures(&self) -> &Event {
        &self.0[FOR_FENCES].0
    }

    /// Frees all events, once their work is known to have finished.
    pub(super) fn clear(&mut self) {
        self.in_flight().for_each(|(_, tick)| *tick = None);
    }

    /// Has the events that answer for `tick` answer for all time, since no more work will follow.
    pub(super) fn make_last(&mut self, tick: Tick) {
        let later = self.in_flight().filter(|(_, recorded)| *recorded >= Some(tick));
        later.for_each(|(_, recorded)| *recorded = Some(Tick::END));
    }

    pub(super) fn take_all(&mut self) -> impl Iterator<Item = Event> + use<> {
        std::mem::take(&mut self.0).into_iter().map(|(event, _)| event)
    }
}
