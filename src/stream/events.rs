//! The few events that serve all of one stream's fences.

use arrayvec::ArrayVec;

use super::Tick;
use crate::driver::{Driver, DriverResult, Event, Scope};

/// The most events in flight on one stream. When all of them are, the newest is recorded again.
const IN_FLIGHT: usize = 3;

/// Each event has the tick that it answers for, or `None` while it stands behind nothing.
#[derive(Default)]
pub(super) struct Events(ArrayVec<(Event, Option<Tick>), { IN_FLIGHT + 1 }>);

impl Events {
    /// Creates those that are missing.
    #[inline]
    pub(super) fn create(&mut self, scope: &Scope<impl Driver>) -> DriverResult {
        while !self.0.is_full() {
            self.0.push((scope.create_event()?, None));
        }
        Ok(())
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
    #[inline]
    pub(super) fn next(&mut self) -> (&Event, &mut Option<Tick>) {
        let rank = |position: &usize| self.0[*position].1.unwrap_or(Tick::END);
        let position = (0..IN_FLIGHT).max_by_key(rank).unwrap_or(0);
        let (event, tick) = &mut self.0[position];
        *tick = None;
        (event, tick)
    }

    /// The event that joins the branches of a capture. It is never queried.
    pub(super) fn for_captures(&self) -> &Event {
        &self.0[IN_FLIGHT].0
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
        self.0.take().into_iter().map(|(event, _)| event)
    }
}
