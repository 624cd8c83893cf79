//! What the pool knows of one stream: how far its work has got, and what keeps its handle valid.

use std::sync::{Arc, Weak};
use std::thread::{self, ThreadId};

use super::clock::Clock;
use super::events::{Events, Purpose};
use super::{Progress, Tick};
use crate::driver::{Driver, DriverError, Event, OwnStream, RawStream, Scope, StreamRef};
use crate::error::Error;
use crate::sync::{AtomicU64, Mutex, MutexGuard, Ordering, fence, lock};

/// A timeline is opened for a stream, *retired* with one last event once no more work can come, and
/// opened for another stream when that event has finished.
pub(super) struct Timeline<D: Driver> {
    /// The stream's handle, or zero if it has none. Written under `state`, like `finished`.
    handle: AtomicU64,
    /// Fences up to this tick have passed.
    finished: AtomicU64,
    state: Mutex<State<D::Stream>>,
}

/// How a timeline keeps its stream's handle valid.
enum Hold<S> {
    /// The timeline is retired, or is the legacy stream's, which is always valid.
    Nothing,
    Strong(Arc<S>),
    /// The pool made the stream, and keeps it to the end.
    Own(OwnStream),
    /// The stream has no lane, somebody else holds it too, and timelines are running out.
    Weak(Weak<S>),
    /// The stream was destroyed, before this tick, with no last event behind its work. Only a wait
    /// for the device shows that work to be over.
    Lost(Tick),
}

impl<S> Hold<S> {
    #[inline(always)]
    fn strong(&self) -> Option<&Arc<S>> {
        if let Self::Strong(stream) = self { Some(stream) } else { None }
    }
}

struct State<S> {
    hold: Hold<S>,
    events: Events,
    lanes: u32,
    /// The driver's id for the stream, which unlike its handle is never used again.
    id: Option<u64>,
    /// Whose per-thread stream this is.
    thread: Option<ThreadId>,
    /// Whether the held object has been used with a block of another stream's lane.
    has_used_others: bool,
    /// Whether some other object for the same stream has been. The pool cannot see that one's end.
    has_alias: bool,
    /// The last capture in which the stream used the pool.
    capture_id: Option<u64>,
    /// The last capture during which the stream's earlier work was seen to finish.
    finished_in: Option<u64>,
    /// While a lane captures the stream: the tick of an event behind all that it runs until then.
    captured_at: Option<Tick>,
}

impl<S> State<S> {
    fn new(hold: Hold<S>, events: Events, id: Option<u64>, thread: Option<ThreadId>) -> Self {
        let (has_used_others, has_alias, capture_id, finished_in, captured_at) = Default::default();
        Self {
            hold,
            events,
            lanes: 0,
            id,
            thread,
            has_used_others,
            has_alias,
            capture_id,
            finished_in,
            captured_at,
        }
    }

    /// Whether this is another thread's per-thread stream, which only the legacy stream follows.
    #[inline(always)]
    fn is_out_of_reach(&self) -> bool {
        self.thread.is_some_and(|owner| owner != thread::current().id())
    }
}

/// A timeline whose lock this thread holds.
struct Entered<'a, D: Driver> {
    timeline: &'a Timeline<D>,
    clock: &'a Clock,
    state: MutexGuard<'a, State<D::Stream>>,
    /// Keeps a weakly held stream alive meanwhile.
    upgraded: Option<Arc<D::Stream>>,
    may_block: bool,
}

impl<D: Driver> Entered<'_, D> {
    /// The stream, if it is not the legacy one, and the calling thread can reach it.
    fn stream(&self) -> Option<&Arc<D::Stream>> {
        self.state
            .hold
            .strong()
            .or(self.upgraded.as_ref())
            .filter(|_| !self.state.is_out_of_reach())
    }

    /// Records an event behind all of the stream's work, and hands it to `probe`, which queries it
    /// or waits for it. That call is also how to learn that a capture has swallowed the event.
    #[inline(always)]
    fn record(
        &mut self,
        scope: &Scope<D>,
        purpose: Purpose,
        probe: impl FnOnce(&Event) -> Result<Progress, Error>,
    ) -> Result<Progress, Error> {
        let (timeline, clock, state) = (self.timeline, self.clock, &mut *self.state);
        let held =
            state.hold.strong().or(self.upgraded.as_ref()).filter(|_| !state.is_out_of_reach());
        let stream = match &state.hold {
            _ if timeline.handle().is_none() => return Ok(Progress::Unfenceable),
            Hold::Own(own) => own.borrow(),
            _ => held.map_or(StreamRef::LEGACY, |it| StreamRef::locate(scope.driver(), it).0),
        };
        state.events.create(scope, purpose)?;
        let Some(lane_captures) = clock.pass_gate(self.may_block) else {
            return Ok(Progress::Unfenceable);
        };
        // A blocking stream may enter a capture at any moment, which a record on the legacy stream would spoil.
        if (stream == StreamRef::LEGACY && *lane_captures > 0) || scope.is_capturing(stream)? {
            return Ok(Progress::Unfenceable);
        }
        let ((event, recorded), now) = (state.events.next(purpose), clock.now());
        scope.record_event(event, stream)?;
        // A capture may have begun on another thread. Touching its event would invalidate it.
        if scope.is_capturing(stream)? {
            return Ok(Progress::Unfenceable);
        }
        let progress = probe(event).or_else(|error| match error.driver_code() {
            // A whole capture came and went around the record.
            Some(DriverError::INVALID_VALUE | DriverError::CAPTURED_EVENT) => {
                Ok(Progress::Unfenceable)
            }
            _ => Err(error),
        })?;
        match progress {
            Progress::Queued => *recorded = Some(now),
            Progress::Finished => {
                timeline.reach(now);
                state.events.clear();
            }
            Progress::Unfenceable => {}
        }
        Ok(progress)
    }

    fn record_and_query(&mut self, scope: &Scope<D>, purpose: Purpose) -> Result<Progress, Error> {
        self.record(scope, purpose, |event| {
            Ok(if scope.query_event(event)? { Progress::Finished } else { Progress::Queued })
        })
    }

    /// Finds how far the work before `tick` has got, with a new event if none answers for it.
    /// `wait` is handed the event behind work that has not finished.
    fn follow(
        &mut self,
        scope: &Scope<D>,
        tick: Tick,
        wait: impl FnOnce(&Event, Tick) -> Result<(), Error>,
    ) -> Result<Progress, Error> {
        let (timeline, clock, state) = (self.timeline, self.clock, &mut *self.state);
        timeline.poll(scope, state)?;
        // Nothing that a lane has captured runs, so the event from before the capture covers all.
        let tick = state.captured_at.map_or(tick, |captured_at| tick.min(captured_at));
        if timeline.has_reached(tick) {
            if state.captured_at == Some(tick) {
                timeline.reach(clock.now());
            }
            return Ok(Progress::Finished);
        }
        if state.events.covering(tick).is_none()
            && self.record_and_query(scope, Purpose::Fence)? == Progress::Finished
        {
            return Ok(Progress::Finished);
        }
        let event = self.state.events.covering(tick);
        event.map_or(Ok(Progress::Unfenceable), |(event, tick)| {
            wait(event, tick).map(|()| Progress::Queued)
        })
    }
}

impl<D: Driver> Timeline<D> {
    pub(super) fn new() -> Self {
        let state = Mutex::new(State::new(Hold::Nothing, Events::default(), None, None));
        Self { handle: AtomicU64::new(0), finished: AtomicU64::new(Tick::END.0), state }
    }

    /// The legacy stream's, which is opened where no host memory may be allocated.
    pub(super) fn legacy() -> Self {
        let timeline = Self::new();
        lock(&timeline.state).events.reserve();
        timeline
    }

    #[inline(always)]
    pub(super) fn has_reached(&self, tick: Tick) -> bool {
        // Acquire: pairs with `reach`, so this thread too is behind the query that saw the work end.
        self.finished.load(Ordering::Acquire) >= tick.0
    }

    fn reach(&self, tick: Tick) {
        // Release: pairs with `has_reached`.
        self.finished.fetch_max(tick.0, Ordering::Release);
    }

    #[inline(always)]
    pub(super) fn handle(&self) -> Option<RawStream> {
        // Relaxed: a match is checked under the lock, or the reader's own lane keeps it in place.
        Some(RawStream(self.handle.load(Ordering::Relaxed))).filter(|handle| handle.0 != 0)
    }

    fn clear_handle(&self) {
        // Relaxed: see `handle`.
        self.handle.store(0, Ordering::Relaxed);
    }

    fn start(&self, clock: &Clock, handle: RawStream) {
        // Relaxed: the store below, or the timeline's lock, publishes it.
        self.finished.store(clock.now().0, Ordering::Relaxed);
        // Release: pairs with the Acquire in `open_legacy`.
        self.handle.store(handle.0, Ordering::Release);
    }

    /// Until this is called the legacy stream counts as finished, so the pool never touches it.
    pub(super) fn open_legacy(&self, clock: &Clock) {
        // Acquire: pairs with the Release in `start`, so that `finished` is seen lowered.
        if self.handle.load(Ordering::Acquire) == 0 {
            let _state = lock(&self.state);
            if self.handle().is_none() {
                self.start(clock, RawStream::LEGACY);
            }
        }
    }

    /// Whether the timeline can go to a new stream. Old blocks may still name it, so its old work must be over.
    pub(super) fn is_vacant(&self, scope: &Scope<D>) -> Result<bool, Error> {
        let state = &mut *lock(&self.state);
        if self.handle().is_some() || state.lanes != 0 {
            return Ok(false);
        }
        self.poll(scope, state).map(|()| self.has_reached(Tick::END))
    }

    /// Gives a vacant timeline to a stream.
    pub(super) fn open(
        &self,
        scope: &Scope<D>,
        clock: &Clock,
        stream: &Arc<D::Stream>,
        id: Option<u64>,
    ) -> Result<(), Error> {
        let (state, handle) = (&mut *lock(&self.state), scope.driver().locate(stream).0);
        state.events.reserve();
        state.events.create(scope, Purpose::Fence)?;
        let thread = (handle == RawStream::PER_THREAD).then(|| thread::current().id());
        *state =
            State::new(Hold::Strong(stream.clone()), std::mem::take(&mut state.events), id, thread);
        self.start(clock, handle);
        Ok(())
    }

    /// Gives a vacant timeline a new stream of the pool's own.
    pub(super) fn open_own(&self, scope: &Scope<D>, clock: &Clock) -> Result<(), Error> {
        let (state, stream) = (&mut *lock(&self.state), scope.create_stream()?);
        self.start(clock, stream.borrow().raw());
        state.events.reserve();
        *state = State::new(Hold::Own(stream), std::mem::take(&mut state.events), None, None);
        Ok(())
    }

    /// Has a stream of the pool's own wait for an event.
    pub(super) fn wait_on_own(&self, scope: &Scope<D>, event: &Event) -> Result<(), Error> {
        let Hold::Own(own) = &lock(&self.state).hold else {
            unreachable!("only the relay is asked")
        };
        Ok(scope.wait_event(own.borrow(), event)?)
    }

    /// Holds the timeline's stream again, for a new lane on it.
    pub(super) fn reopen(&self, stream: &Arc<D::Stream>, id: Option<u64>) -> Result<(), Error> {
        let state = &mut *lock(&self.state);
        if state.id.zip(id).is_some_and(|(old, new)| old != new) {
            return Err(Error::Invalid(
                "a borrowed stream was destroyed while the pool still had to fence it: call `Pool::forget_stream` first",
            ));
        }
        if let Hold::Weak(weak) = &state.hold {
            state.hold = Hold::Strong(weak.upgrade().unwrap_or_else(|| stream.clone()));
        }
        Ok(())
    }

    pub(super) fn count_lanes(&self, change: i32) {
        let mut state = lock(&self.state);
        state.lanes = state.lanes.wrapping_add_signed(change);
    }

    #[inline(always)]
    fn enter<'a>(&'a self, clock: &'a Clock) -> Entered<'a, D> {
        self.entered(clock, lock(&self.state), true)
    }

    /// Notices if a weakly held stream has been destroyed.
    #[inline(always)]
    fn entered<'a>(
        &'a self,
        clock: &'a Clock,
        mut state: MutexGuard<'a, State<D::Stream>>,
        may_block: bool,
    ) -> Entered<'a, D> {
        let mut upgraded = None;
        if let Hold::Weak(weak) = &state.hold {
            upgraded = weak.upgrade();
            if upgraded.is_none() {
                // Acquire: pairs with the Release in the stream's last drop, which follows its last work.
                fence(Ordering::Acquire);
                state.hold = Hold::Lost(clock.now());
                self.clear_handle();
            }
        }
        Entered { timeline: self, clock, state, upgraded, may_block }
    }

    /// Whether `handle`, on the calling thread, names this timeline's stream.
    pub(super) fn is_named_by(&self, clock: &Clock, handle: RawStream) -> bool {
        self.handle() == Some(handle) && {
            let entered = self.enter(clock);
            self.handle() == Some(handle) && !entered.state.is_out_of_reach()
        }
    }

    /// Notes that the stream uses other lanes' blocks, unless the timeline has just been retired.
    #[inline(always)]
    pub(super) fn admit(&self, clock: &Clock, object: &D::Stream, handle: RawStream) -> bool {
        let Entered { state, .. } = &mut self.enter(clock);
        let held = match &state.hold {
            _ if self.handle() != Some(handle) => return false,
            Hold::Strong(held) => Arc::as_ptr(held),
            Hold::Weak(held) => held.as_ptr(),
            Hold::Nothing | Hold::Own(_) | Hold::Lost(_) => return false,
        };
        state.has_used_others |= std::ptr::eq(held, object);
        state.has_alias |= !std::ptr::eq(held, object);
        true
    }

    pub(super) fn is_lost(&self) -> bool {
        matches!(lock(&self.state).hold, Hold::Lost(_))
    }

    /// Notes that a wait for the whole device, which began after `tick`, is over.
    pub(super) fn note_device_wait(&self, tick: Tick) {
        let mut state = lock(&self.state);
        if matches!(state.hold, Hold::Lost(lost) if lost < tick) {
            state.hold = Hold::Nothing;
            state.events.clear();
            self.reach(Tick::END);
        }
        self.reach(tick);
    }

    fn poll(&self, scope: &Scope<D>, state: &mut State<D::Stream>) -> Result<(), Error> {
        while let Some(tick) = state.events.poll(scope)? {
            self.reach(tick);
        }
        Ok(())
    }

    pub(super) fn follow(
        &self,
        scope: &Scope<D>,
        clock: &Clock,
        tick: Tick,
        wait: impl FnOnce(&Event, Tick) -> Result<(), Error>,
    ) -> Result<Progress, Error> {
        if self.has_reached(tick) {
            return Ok(Progress::Finished);
        }
        self.enter(clock).follow(scope, tick, wait)
    }

    /// Learns how far the work before `tick` has got, unless that means waiting for another thread.
    pub(super) fn try_poll(
        &self,
        scope: &Scope<D>,
        clock: &Clock,
        tick: Tick,
    ) -> Result<(), Error> {
        if !self.has_reached(tick)
            && let Ok(state) = self.state.try_lock()
        {
            self.entered(clock, state, false).follow(scope, tick, |_, _| Ok(()))?;
        }
        Ok(())
    }

    /// Whether an event that has been recorded already stands behind the work before `tick`.
    pub(super) fn has_event_for(&self, tick: Tick) -> bool {
        let state = lock(&self.state);
        state.events.covering(state.captured_at.map_or(tick, |it| tick.min(it))).is_some()
    }

    /// As `follow`, for a stream that is about to wait. If no event answers for `tick`, it records one
    /// behind all work so far and does not query it, since a wait costs less than the query that might
    /// spare it. Also says whether the wait covers all that work.
    #[inline(always)]
    pub(super) fn precede(
        &self,
        scope: &Scope<D>,
        clock: &Clock,
        tick: Tick,
        wait: impl FnOnce(&Event) -> Result<(), Error>,
    ) -> Result<(Progress, bool), Error> {
        let mut entered = self.enter(clock);
        let State { captured_at, events, .. } = &*entered.state;
        let has_event = tick != Tick::END && events.covering(tick).is_some();
        if has_event || self.handle().is_none() || captured_at.is_some() {
            let progress = entered.follow(scope, tick.min(clock.now()), |event, _| wait(event))?;
            return Ok((progress, tick == Tick::END));
        }
        Ok((entered.record(scope, Purpose::Fence, |it| wait(it).map(|()| Progress::Queued))?, true))
    }

    /// Records an event behind all work so far, which later fences leave in its place.
    pub(super) fn mark(&self, scope: &Scope<D>, clock: &Clock) -> Result<(), Error> {
        let mut entered = self.enter(clock);
        if !entered.state.events.has_free_mark() {
            self.poll(scope, &mut entered.state)?;
        }
        entered.record_and_query(scope, Purpose::Mark).map(drop)
    }

    /// Records the stream's last event and lets go of it. Unless `forced`, this happens only if no
    /// more work on the pool's memory can reach the stream. Says whether the timeline now has no stream.
    pub(super) fn retire(
        &self,
        scope: &Scope<D>,
        clock: &Clock,
        forced: bool,
        is_crowded: impl FnOnce() -> bool,
    ) -> Result<bool, Error> {
        let mut entered = self.enter(clock);
        let Entered { state, upgraded, .. } = &mut entered;
        let Some(stream) = state.hold.strong().or(upgraded.as_ref()) else { return Ok(true) };
        // The body of a capture may close the last lane on its stream.
        if state.captured_at.is_some() || (!forced && (state.lanes != 0 || state.has_alias)) {
            return Ok(false);
        }
        // A caller may have taken an address and not yet queued its work. So while anyone else holds the
        // stream, a last event could come too early. One who upgrades a weak reference later must
        // still pass `admit`.
        if !forced && state.has_used_others && Arc::strong_count(stream) > 1 {
            // If the other holder is another pool, each would wait for the other for ever. So a pool
            // that is running out of timelines keeps only a weak reference.
            if is_crowded() {
                state.hold = Hold::Weak(Arc::downgrade(stream));
            }
            return Ok(false);
        }
        if state.has_used_others {
            // Acquire: pairs with the Release in each drop of the stream, which follows that holder's work.
            fence(Ordering::Acquire);
        }
        let now = clock.now();
        match entered.follow(scope, now, |_, _| Ok(()))? {
            Progress::Finished => self.reach(Tick::END),
            Progress::Queued => entered.state.events.make_last(now),
            Progress::Unfenceable => return Ok(false),
        }
        self.clear_handle();
        entered.state.hold = Hold::Nothing;
        Ok(true)
    }

    /// Lets go of the stream and takes the events, for the pool's teardown. A stream of the pool's
    /// own goes to `own`.
    pub(super) fn dismantle(
        &self,
        own: &mut Option<OwnStream>,
    ) -> impl Iterator<Item = Event> + use<D> {
        let mut state = lock(&self.state);
        if let Hold::Own(stream) = std::mem::replace(&mut state.hold, Hold::Nothing) {
            *own = Some(stream);
        }
        state.events.take_all()
    }

    /// Fences the stream, and has `begin` start a capture. The fence then stands for all of the
    /// stream's work until `end_capture`.
    pub(super) fn begin_capture<R>(
        &self,
        scope: &Scope<D>,
        clock: &Clock,
        begin: impl FnOnce() -> Result<R, Error>,
    ) -> Result<R, Error> {
        let (now, mut entered) = (clock.now(), self.enter(clock));
        // On another thread than its own, a per-thread lane captures some other queue.
        let is_fenced = !entered.state.is_out_of_reach()
            && entered.follow(scope, now, |_, _| Ok(()))? != Progress::Unfenceable;
        clock.clear_gate(1);
        let begun = begin().inspect_err(|_| clock.clear_gate(-1))?;
        entered.state.captured_at = is_fenced.then_some(now);
        Ok(begun)
    }

    pub(super) fn end_capture<R>(&self, clock: &Clock, end: impl FnOnce() -> R) -> R {
        lock(&self.state).captured_at = None;
        clock.clear_gate(0);
        let ended = end();
        clock.clear_gate(-1);
        ended
    }

    /// Whether the stream is in any capture, as far as the calling thread can ask.
    pub(super) fn is_capturing(&self, scope: &Scope<D>, clock: &Clock) -> Result<bool, Error> {
        let ask =
            |stream: &Arc<_>| scope.is_capturing(StreamRef::locate(scope.driver(), &**stream).0);
        Ok(self.enter(clock).stream().map_or(Ok(false), ask)?)
    }

    pub(super) fn note_capture(&self, id: u64) {
        lock(&self.state).capture_id = Some(id);
    }

    pub(super) fn has_finished_before(&self, id: u64) -> bool {
        lock(&self.state).finished_in == Some(id)
    }

    pub(super) fn note_finished_before(&self, id: u64) {
        let mut state = lock(&self.state);
        state.finished_in = state.capture_id.filter(|&own| own == id);
    }

    /// If the stream has used the pool in the capture `id`, hands `wait` an event behind its captured
    /// work. Returns false if it has, and the calling thread cannot reach it.
    pub(super) fn follow_captured(
        &self,
        scope: &Scope<D>,
        id: u64,
        wait: impl FnOnce(&Event) -> Result<(), Error>,
    ) -> Result<bool, Error> {
        let state = lock(&self.state);
        // It may be in another thread's capture, so the driver cannot be asked.
        if state.capture_id != Some(id) {
            return Ok(true);
        }
        let Some(stream) = state.hold.strong().filter(|_| !state.is_out_of_reach()) else {
            return Ok(false);
        };
        let stream = StreamRef::locate(scope.driver(), &**stream).0;
        scope.record_event(state.events.for_captures(), stream)?;
        wait(state.events.for_captures()).map(|()| true)
    }
}
