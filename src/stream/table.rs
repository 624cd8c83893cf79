//! The streams that a pool knows.

use std::iter;
use std::num::NonZero;
use std::sync::Arc;

use super::arrivals::Arrivals;
use super::clock::Clock;
use super::timeline::Timeline;
use super::{Awaited, CaptureGate, Fence, Progress, StreamId, StreamSet, Tick, User, Waiter};
use crate::driver::{Driver, Event, OwnStream, RawStream, Scope, StreamRef};
use crate::error::{Error, NO_HOST_MEMORY};
use crate::sync::{AtomicU32, Ordering, Table, pause};

/// A pool's streams and its entered context: what it takes to ask about a fence.
pub(crate) type FenceContext<'a, D> = (&'a Scope<'a, D>, &'a Streams<D>);

/// Any thread may ask about fences. Only the holder of the pool's lock opens and retires streams.
pub(crate) struct Streams<D: Driver> {
    /// The legacy stream's, and those that have ever been needed for others.
    timelines: Table<Timeline<D>>,
    /// How many of the caller's streams it can know, beside the legacy one.
    capacity: u32,
    /// The number of the relay stream, or zero while there is none.
    relay: AtomicU32,
    clock: Clock,
    arrivals: Arrivals<D>,
}

impl<D: Driver> Streams<D> {
    pub(crate) fn new(capacity: u32, gate: Arc<CaptureGate>) -> Result<Self, Error> {
        // Two more are for the legacy stream, and for the relay stream, which is none of the caller's.
        let timelines = Table::new(capacity + 2).ok_or(NO_HOST_MEMORY)?;
        timelines.append(1, |_| Timeline::legacy());
        let (clock, arrivals) = (Clock::new(gate), Arrivals::new());
        Ok(Self { timelines, capacity, relay: AtomicU32::new(0), clock, arrivals })
    }

    /// The copies of a wake that may still be running. No fence covers them.
    #[inline(always)]
    pub(crate) fn arrivals(&self) -> &Arrivals<D> {
        &self.arrivals
    }

    #[inline(always)]
    fn timeline(&self, stream: StreamId) -> &Timeline<D> {
        &self.timelines.entries()[stream.0 as usize]
    }

    /// Whoever has a stream's id or bit got it after the stream was counted here.
    #[inline(always)]
    fn used(&self) -> u32 {
        self.timelines.entries().len() as u32
    }

    pub(crate) fn all(&self) -> impl Iterator<Item = StreamId> + use<D> {
        (0..self.used()).map(StreamId)
    }

    /// Whether a bit in a set may stand for more than one stream.
    pub(crate) fn share_bits(&self) -> bool {
        self.used() > 64
    }

    /// Every stream that a set may stand for.
    #[inline(always)]
    pub(crate) fn members(&self, set: StreamSet) -> impl Iterator<Item = StreamId> + use<D> {
        let (used, mut bits, mut base) = (self.used(), set.0, 0);
        iter::from_fn(move || {
            if bits == 0 && base + 64 < used {
                (bits, base) = (set.0, base + 64);
            }
            let index = base + NonZero::new(bits)?.trailing_zeros();
            bits &= bits - 1;
            (index < used).then_some(StreamId(index))
        })
    }

    /// A tick later than all work queued so far.
    pub(crate) fn now(&self) -> Tick {
        self.clock.now()
    }

    /// The fence behind all that a stream has queued so far.
    pub(crate) fn fence(&self, stream: StreamId) -> Fence {
        Fence { stream, tick: self.now() }
    }

    /// The fence behind a stream's uses that have this end.
    pub(crate) fn fence_at(&self, stream: StreamId, end: Tick) -> Fence {
        if end == Tick::END { self.fence(stream) } else { Fence { stream, tick: end } }
    }

    /// Records an event behind all that a stream has queued so far, unless it is capturing. Waits for
    /// earlier fences then cover no more than that.
    pub(crate) fn mark(&self, scope: &Scope<D>, stream: StreamId) -> Result<(), Error> {
        self.timeline(stream).mark(scope, &self.clock)
    }

    /// Whether the fence is already known to have passed. This calls no driver.
    pub(crate) fn has_passed(&self, fence: Fence) -> bool {
        self.timeline(fence.stream).has_reached(fence.tick)
    }

    /// Asks the driver about a fence, unless it is known to have passed.
    pub(crate) fn progress(&self, scope: &Scope<D>, fence: Fence) -> Result<Progress, Error> {
        self.follow(scope, fence, |_| Ok(()))
    }

    /// Learns how far each of these streams has got with its work from before `tick`.
    pub(crate) fn poll(
        &self,
        scope: &Scope<D>,
        Awaited { streams, tick }: Awaited,
    ) -> Result<(), Error> {
        self.members(streams)
            .try_for_each(|stream| self.progress(scope, Fence { stream, tick }).map(drop))
    }

    /// As `poll`, and skips a stream that another thread is asking about.
    pub(crate) fn try_poll(
        &self,
        scope: &Scope<D>,
        Awaited { streams, tick }: Awaited,
    ) -> Result<(), Error> {
        self.members(streams)
            .try_for_each(|it| self.timeline(it).try_poll(scope, &self.clock, tick))
    }

    /// Whether an event has been recorded that another stream can wait for. This calls no driver.
    pub(crate) fn has_event_for(&self, fence: Fence) -> bool {
        self.timeline(fence.stream).has_event_for(fence.tick)
    }

    /// Those of these streams that are not known to have finished their work from before `tick`.
    #[inline]
    pub(crate) fn unfinished(&self, set: StreamSet, tick: Tick) -> StreamSet {
        let open = self.members(set).filter(|&stream| !self.has_passed(Fence { stream, tick }));
        open.fold(StreamSet::EMPTY, |set, stream| set | stream)
    }

    /// As `progress`, and hands `wait` the event behind unfinished work, while it cannot be recorded again.
    pub(crate) fn follow(
        &self,
        scope: &Scope<D>,
        fence: Fence,
        wait: impl FnOnce(&Event) -> Result<(), Error>,
    ) -> Result<Progress, Error> {
        self.follow_to(scope, fence, |event, _| wait(event))
    }

    /// As `follow`, and also tells `wait` the tick that the event answers for.
    pub(crate) fn follow_to(
        &self,
        scope: &Scope<D>,
        fence: Fence,
        wait: impl FnOnce(&Event, Tick) -> Result<(), Error>,
    ) -> Result<Progress, Error> {
        self.timeline(fence.stream).follow(scope, &self.clock, fence.tick, wait)
    }

    /// Puts a stream that is not capturing behind the others of `earlier`, each up to its `end`. Where
    /// no event can be had, the host waits for the device instead. Returns those of them for which
    /// the waiter may now take it that it is behind all their work.
    #[inline(always)]
    pub(crate) fn put_behind(
        &self,
        driver: &D,
        waiter: &Waiter<D>,
        earlier: StreamSet,
        end: impl Fn(StreamId) -> Tick,
    ) -> Result<StreamSet, Error> {
        let (mut scope, mut whole) = (None, earlier);
        for stream in self.members(earlier).filter(|&stream| User::Known(stream) != waiter.user) {
            let (timeline, tick) = (self.timeline(stream), end(stream));
            if timeline.has_reached(tick) {
                whole = whole.without(stream);
                continue;
            }
            let scope = match &scope {
                Some(scope) => scope,
                None => &*scope.insert(Scope::enter(driver)?),
            };
            match timeline.precede(scope, &self.clock, tick, |it| waiter.wait(scope, it))? {
                (Progress::Unfenceable, _) => self.wait_for_device(scope)?,
                (_, false) => whole = whole.without(stream),
                (_, true) => {}
            }
        }
        Ok(whole)
    }

    /// Blocks until the fence has passed. No lock is held meanwhile.
    pub(crate) fn finish(&self, scope: &Scope<D>, fence: Fence) -> Result<(), Error> {
        for round in 0.. {
            match self.progress(scope, fence)? {
                Progress::Finished => break,
                Progress::Queued => pause(round),
                Progress::Unfenceable => return self.wait_for_device(scope),
            }
        }
        Ok(())
    }

    /// Blocks until every fence made so far has passed, without touching any stream.
    pub(crate) fn wait_for_device(&self, scope: &Scope<D>) -> Result<(), Error> {
        let tick = self.now();
        scope.driver().synchronize_device()?;
        self.all().for_each(|stream| self.timeline(stream).note_device_wait(tick));
        Ok(())
    }

    /// Waits for the device if a stream was destroyed with no last event. Says whether it did.
    pub(crate) fn wait_for_lost(&self, scope: &Scope<D>) -> Result<bool, Error> {
        let any_lost = self.all().any(|stream| self.timeline(stream).is_lost());
        if any_lost { self.wait_for_device(scope).map(|()| true) } else { Ok(false) }
    }

    /// Finds what `object`, whose handle this is, is known as, for a block of a lane on `home`. The
    /// answer stays true for as long as the caller can still queue work through `object`.
    #[inline(always)]
    pub(crate) fn identify(&self, object: &D::Stream, handle: RawStream, home: StreamId) -> User {
        let is_per_thread = handle == RawStream::PER_THREAD;
        if self.timeline(home).handle() == Some(handle)
            && (!is_per_thread || self.timeline(home).is_named_by(&self.clock, handle))
        {
            return User::Known(home);
        }
        if is_per_thread || handle == RawStream::LEGACY {
            self.timeline(StreamId::LEGACY).open_legacy(&self.clock);
            return if is_per_thread { User::PerThread } else { User::Known(StreamId::LEGACY) };
        }
        let found = self.all().find(|&stream| self.timeline(stream).handle() == Some(handle));
        let admit = |&stream: &StreamId| self.timeline(stream).admit(&self.clock, object, handle);
        found.filter(admit).map_or(User::Unknown, User::Known)
    }

    pub(crate) fn find(&self, handle: RawStream) -> Option<StreamId> {
        self.all().find(|&stream| self.timeline(stream).is_named_by(&self.clock, handle))
    }

    /// The handle on which the calling thread queues waits for a lane, whose stream is `id` and
    /// `object`. It is the legacy stream for another thread's per-thread stream.
    pub(crate) fn queue<'a>(
        &self,
        driver: &D,
        id: StreamId,
        object: &'a D::Stream,
    ) -> Result<StreamRef<'a>, Error> {
        let (timeline, stream) = (self.timeline(id), StreamRef::locate(driver, object).0);
        match timeline.handle() {
            None => Err(Error::Invalid("this lane's stream has been forgotten")),
            Some(own @ RawStream::PER_THREAD) if !timeline.is_named_by(&self.clock, own) => {
                Ok(StreamRef::LEGACY)
            }
            Some(_) => Ok(stream),
        }
    }

    /// Finds or makes the entry of a stream of the pool's context.
    pub(crate) fn open(
        &self,
        scope: &Scope<D>,
        object: &Arc<D::Stream>,
    ) -> Result<StreamId, Error> {
        let stream = StreamRef::local(scope.driver(), object)?;
        let id = match stream.raw() {
            RawStream::LEGACY => {
                self.timeline(StreamId::LEGACY).open_legacy(&self.clock);
                return Ok(StreamId::LEGACY);
            }
            RawStream::PER_THREAD => None,
            _ => scope.stream_id(stream)?,
        };
        if let Some(found) = self.find(stream.raw()) {
            return self.timeline(found).reopen(object, id).map(|()| found);
        }
        let stream = self.vacant(scope, self.relay().is_some())?;
        self.timeline(stream).open(scope, &self.clock, object, id).map(|()| stream)
    }

    /// An entry for a new stream.
    fn vacant(&self, scope: &Scope<D>, counts_relay: bool) -> Result<StreamId, Error> {
        let last = self.capacity + u32::from(counts_relay);
        for is_last_look in [false, true] {
            for stream in (1..=last).map(StreamId) {
                if stream.0 == self.used() {
                    self.timelines.append(1, |_| Timeline::new());
                }
                if self.timeline(stream).is_vacant(scope)? {
                    return Ok(stream);
                }
            }
            if is_last_look || !self.wait_for_lost(scope)? {
                break;
            }
        }
        Err(Error::Capacity { setting: "lanes", capacity: self.capacity })
    }

    /// The pool's own stream that stands in for those of other contexts, if it has been opened.
    pub(crate) fn relay(&self) -> Option<StreamId> {
        // Acquire: pairs with the Release in `open_relay`, so its entry is seen counted and started.
        Some(StreamId(self.relay.load(Ordering::Acquire))).filter(|&it| it != StreamId::LEGACY)
    }

    pub(crate) fn open_relay(&self, scope: &Scope<D>) -> Result<StreamId, Error> {
        self.relay().map_or_else(
            || {
                let relay = self.vacant(scope, true)?;
                self.timeline(relay).open_own(scope, &self.clock)?;
                // Release: pairs with `relay`.
                self.relay.store(relay.0, Ordering::Release);
                Ok(relay)
            },
            Ok,
        )
    }

    /// Puts the relay stream behind an event of any context.
    pub(crate) fn carry(
        &self,
        scope: &Scope<D>,
        relay: StreamId,
        event: &Event,
    ) -> Result<(), Error> {
        self.timeline(relay).wait_on_own(scope, event)
    }

    /// Counts lanes on a stream, which keep it from being retired.
    pub(crate) fn count_lanes(&self, stream: StreamId, change: i32) {
        self.timeline(stream).count_lanes(change);
    }

    /// Records a stream's last event and lets go of it. Unless `forced`, this happens only if no
    /// more work on the pool's memory can reach the stream. Says whether the pool has let go.
    pub(crate) fn retire(
        &self,
        scope: &Scope<D>,
        stream: StreamId,
        forced: bool,
    ) -> Result<bool, Error> {
        let is_callers = |&it: &_| self.timeline(it).handle().is_some() && Some(it) != self.relay();
        let in_use = || self.all().filter(is_callers).count();
        self.timeline(stream)
            .retire(scope, &self.clock, forced, || 2 * in_use() > self.capacity as usize)
    }

    /// Lets go of the streams that nothing needs any more.
    pub(crate) fn retire_unused(&self, scope: &Scope<D>) -> Result<(), Error> {
        self.all().try_for_each(|stream| self.retire(scope, stream, false).map(drop))
    }

    /// Lets go of all streams and takes their events, for the pool's teardown. The relay stream goes to `own`.
    pub(crate) fn dismantle(&self, own: &mut Option<OwnStream>) -> impl Iterator<Item = Event> {
        self.all().flat_map(move |stream| self.timeline(stream).dismantle(own))
    }

    /// Fences a stream and has `begin` start a capture on it, while no event is being recorded.
    pub(crate) fn begin_capture<R>(
        &self,
        scope: &Scope<D>,
        stream: StreamId,
        begin: impl FnOnce() -> Result<R, Error>,
    ) -> Result<R, Error> {
        self.timeline(stream).begin_capture(scope, &self.clock, begin)
    }

    pub(crate) fn end_capture<R>(&self, stream: StreamId, end: impl FnOnce() -> R) -> R {
        self.timeline(stream).end_capture(&self.clock, end)
    }

    /// Notes that the caller is in the capture `id`, on this stream if the pool knows it.
    ///
    /// CUDA crashes if a capture ends while another thread records an event on one of its streams.
    /// After this call, each record that missed the capture's beginning is over.
    pub(crate) fn note_capture(&self, stream: Option<StreamId>, id: u64) {
        self.clock.clear_gate(0);
        stream.inspect(|&stream| self.timeline(stream).note_capture(id));
    }

    /// The streams that are in any capture, and their number.
    pub(crate) fn capturing(&self, scope: &Scope<D>) -> Result<(StreamSet, u32), Error> {
        self.all().try_fold((StreamSet::EMPTY, 0), |(set, count), stream| {
            let is_capturing = self.timeline(stream).is_capturing(scope, &self.clock)?;
            Ok(if is_capturing { (set | stream, count + 1) } else { (set, count) })
        })
    }

    /// As `follow`, for all that a stream has queued outside the capture `id`. If no event can be
    /// had, the host waits for the device, and does so only once for a stream of that capture.
    pub(crate) fn follow_uncaptured(
        &self,
        scope: &Scope<D>,
        stream: StreamId,
        id: u64,
        wait: impl FnOnce(&Event) -> Result<(), Error>,
    ) -> Result<(), Error> {
        if !self.timeline(stream).has_finished_before(id)
            && self.follow(scope, self.fence(stream), wait)? == Progress::Unfenceable
        {
            self.wait_for_device(scope)?;
            self.timeline(stream).note_finished_before(id);
        }
        Ok(())
    }

    /// Puts a branch of the capture `id` behind what another stream has added to that capture.
    /// Returns false if that stream is out of reach.
    pub(crate) fn follow_captured(
        &self,
        scope: &Scope<D>,
        stream: StreamId,
        id: u64,
        waiter: &Waiter<D>,
    ) -> Result<bool, Error> {
        self.timeline(stream).follow_captured(scope, id, |event| waiter.wait(scope, event))
    }
}
