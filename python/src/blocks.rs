//! A block's life under the frameworks' rules: handed out, used on other streams, freed, and reusable.

use std::collections::hash_map::Entry;
use std::ops::Range;

use cupool::driver::RawStream;
use cupool::{Backing, Lane, MIB, Pool};
use cupool_capi::{Error, Result, Settings, Sleeper};
use rustc_hash::FxHashMap;

use crate::allocation::{Allocation, Memory, User};
use crate::device::{Activity, Device, activity_of};
use crate::lanes::{Block, Key, Lanes, Name, rounded, take};
use crate::ledger::{Action, Event, Ledger};
use crate::parking::Wait;
use crate::private::{PrivateId, PrivatePool};
use crate::proxy::{Capturing, Proxy, ProxyDriver};
use crate::quarantine::Quarantine;
use crate::routes::Routes;

/// Free memory is *stranded* if only a wait for the device can make it reusable, as when its stream has
/// been destroyed. Outside PyTorch a miss makes that wait, once more than this and more than the live
/// bytes are stranded.
const STRANDED_BYTES: u64 = 256 * MIB;

/// A stream, as it was found during the call in progress.
#[derive(Clone, Copy)]
pub(crate) struct Met {
    pub(crate) stream: RawStream,
    pub(crate) key: Key,
}

impl Met {
    pub(crate) fn capture(self) -> Option<u64> {
        if let Key::Capture(_, id) = self.key { Some(id) } else { None }
    }
}

/// All that a [`FrameworkPool`](crate::FrameworkPool)'s lock guards. To the inner pool, every active
/// block is live, and so is every segment of a private pool.
pub(crate) struct Blocks<D: Device> {
    pub(crate) sleeper: Sleeper<ProxyDriver<D>>,
    pub(crate) live: FxHashMap<u64, Allocation<D>>,
    /// Freed blocks that wait for the end of a capture, and then for their other users.
    pub(crate) deferred: Vec<Allocation<D>>,
    pub(crate) quarantine: Quarantine<Allocation<D>, D>,
    /// The wait for the device that a thread is making, if any.
    pub(crate) wait: Option<Wait<D>>,
    /// How many threads are giving segments back to `cudaFree`, outside the lock.
    pub(crate) returning: usize,
    /// The drivers of the other devices whose streams have been recorded, by ordinal.
    visitors: FxHashMap<usize, D>,
    pub(crate) private: FxHashMap<PrivateId, PrivatePool<D>>,
    pub(crate) routes: Routes,
    pub(crate) lanes: Lanes<D>,
    pub(crate) ledger: Ledger,
    /// What captures have freed outside any private pool since the last wait.
    scratch_bytes: u64,
    /// The number of waits that `catch_up` has acted on.
    waits: u64,
    may_wait_early: bool,
    /// Whether the host may write a block as soon as it has it, which pinned and managed memory allow.
    hands_out_idle: bool,
    pub(crate) pool: Pool<ProxyDriver<D>>,
}

impl<D: Device> Blocks<D> {
    pub(crate) fn new(pool: Pool<ProxyDriver<D>>, settings: &Settings) -> Result<Self> {
        let mut blocks = Self {
            sleeper: Sleeper::new(crate::sleep::pin),
            live: FxHashMap::default(),
            deferred: Vec::new(),
            quarantine: Quarantine::new(),
            wait: None,
            returning: 0,
            visitors: FxHashMap::default(),
            private: FxHashMap::default(),
            routes: Routes::default(),
            lanes: Lanes::new(&pool, settings.capacities.streams)?,
            ledger: Ledger::default(),
            scratch_bytes: 0,
            waits: 0,
            may_wait_early: settings.may_steal,
            hands_out_idle: matches!(pool.backing(), Backing::Pinned | Backing::Managed),
            pool,
        };
        blocks.catch_up();
        Ok(blocks)
    }

    /// Acts on what the inner pool has done with the driver. It must follow each call that may have
    /// reached the driver, before anything more is freed: a wait covers only the frees before it.
    pub(crate) fn catch_up(&mut self) {
        self.count_mappings();
        let waits = self.pool.driver().waits();
        if waits != self.waits {
            self.ledger.usage.waits += (waits - std::mem::replace(&mut self.waits, waits)) as i64;
            self.quarantine.clear().into_iter().for_each(|it| self.leave_quarantine(it));
            (self.scratch_bytes, self.lanes.abandoned_bytes) = (0, 0);
        }
    }

    /// Counts the pages and segments that have come and gone, and tells the observer.
    pub(crate) fn count_mappings(&mut self) {
        let changes = self.pool.driver().mappings().take_changes();
        for change in &changes {
            let bytes = change.range.end - change.range.start;
            self.ledger.count_reserved(bytes, true, if change.is_gain { 1 } else { -1 });
        }
        if let Some(observer) = self.ledger.watcher() {
            let runs =
                changes.chunk_by(|a, b| a.is_gain == b.is_gain && a.range.end == b.range.start);
            for run in runs {
                let range = run[0].range.start..run[run.len() - 1].range.end;
                observer.see(&Event::mapping(run[0].is_gain, range));
            }
        }
    }

    pub(crate) fn check_awake(&self) -> Result {
        if self.pool.is_asleep() { Err(cupool::Error::Asleep.into()) } else { Ok(()) }
    }

    /// Every block that is live, or has been freed and cannot be reused yet.
    pub(crate) fn active(&self) -> impl Iterator<Item = &Allocation<D>> {
        let parked = self.wait.iter().flat_map(Wait::parked);
        self.live.values().chain(&self.deferred).chain(self.quarantine.blocks()).chain(parked)
    }

    /// Makes a call that may reach the driver through the inner pool.
    pub(crate) fn calling<T>(&mut self, call: impl FnOnce(&mut Self) -> T) -> T {
        let output = call(self);
        self.catch_up();
        output
    }

    /// Finds out what a stream is doing, and takes the chance to fence it.
    ///
    /// # Safety
    /// The stream is alive.
    #[inline]
    pub(crate) unsafe fn meet(&mut self, stream: RawStream) -> Result<Met> {
        let device = &self.pool.driver().device;
        // SAFETY: the caller's promise.
        let key = match unsafe { activity_of(device, stream)? } {
            Activity::Eager(id) => {
                // During a wait the driver would hold up the event, and the wait makes it needless.
                if self.wait.is_none() {
                    // SAFETY: the caller's promise, and the id is the stream's.
                    unsafe { self.quarantine.fence(device, stream, id) };
                }
                Key::Stream(id)
            }
            Activity::Unknown => Key::Unknown,
            Activity::Capturing(id) => Key::Capture(Name::of(stream), id),
        };
        Ok(Met { stream, key })
    }

    /// As [`meet`](Self::meet), for a stream of the device `ordinal`. It gives the stream's id, unless
    /// the stream is capturing or cannot be asked.
    ///
    /// # Safety
    /// The stream is alive, and is of that device.
    unsafe fn meet_on(&mut self, ordinal: usize, stream: RawStream) -> Option<u64> {
        let own = &self.pool.driver().device;
        let device = match self.visitors.entry(ordinal) {
            _ if ordinal == own.number() => own,
            Entry::Occupied(known) => known.into_mut(),
            Entry::Vacant(vacancy) => vacancy.insert(own.other(ordinal).ok()?),
        };
        // SAFETY: the caller's promise.
        let Ok(Activity::Eager(id)) = (unsafe { activity_of(device, stream) }) else { return None };
        if self.wait.is_none() {
            // SAFETY: the caller's promise, and the id is the stream's.
            unsafe { self.quarantine.fence(device, stream, id) };
        }
        Some(id)
    }

    /// Meets a stream that is about to allocate, and takes back the blocks whose users have finished.
    ///
    /// # Safety
    /// The stream is alive.
    #[inline]
    pub(crate) unsafe fn prepare(&mut self, stream: RawStream) -> Result<Met> {
        // SAFETY: the caller's promise.
        let met = unsafe { self.meet(stream)? };
        if !self.deferred.is_empty() && !met.key.is_captured() {
            self.end_deferrals();
        }
        self.poll();
        Ok(met)
    }

    /// Takes back the quarantined blocks whose events have finished, unless a wait is about to.
    #[inline]
    pub(crate) fn poll(&mut self) {
        if self.quarantine.has_events() && self.wait.is_none() {
            self.quarantine.poll().into_iter().for_each(|it| self.leave_quarantine(it));
        }
    }

    /// Passes on the deferred blocks if every capture has ended. A route can end and begin again in
    /// the middle of one, so the caller must be outside them.
    pub(crate) fn end_deferrals(&mut self) {
        if !self.routes.has_capture() {
            std::mem::take(&mut self.deferred).into_iter().for_each(|it| self.give_back(it));
        }
    }

    /// Runs `action` on a stream's lane, where the pool can reach the stream if it is in a capture.
    fn on_lane<T>(
        &mut self,
        met: Met,
        action: impl FnOnce(&Lane<ProxyDriver<D>>) -> std::result::Result<T, cupool::Error>,
    ) -> Result<T> {
        self.calling(|Self { lanes, pool, .. }| {
            let entry = lanes.find_or_open(pool, met.key, met.stream)?;
            let Some(id) = met.capture() else { return Ok(action(&entry.lane)?) };
            let capturing = Capturing { proxy: entry.proxy, stream: met.stream, id };
            Ok(pool.driver().while_capturing(capturing, || action(&entry.lane))?)
        })
    }

    /// Allocates from what a stream's lane has at hand, with no wait.
    #[inline]
    pub(crate) fn alloc_warm(&mut self, met: Met, bytes: usize) -> Option<u64> {
        let parked = self.wait.is_some().then(|| self.take_parked(met.key, bytes)).flatten();
        let taken = parked.or_else(|| self.lanes.take_warm(met.key, bytes))?;
        Some(self.hand_out_of_lane(met, taken, bytes))
    }

    #[cold]
    fn take_parked(&mut self, key: Key, bytes: usize) -> Option<(u64, Block<D>)> {
        let allocation = self.wait.as_mut()?.unpark(key, rounded(bytes) as u64)?;
        self.end_activity(&allocation);
        let Memory::Lane(block, _) = allocation.memory else { unreachable!("it has a lane's key") };
        Some((allocation.address, block))
    }

    /// Whether so much memory is stranded that a miss on this stream should wait, and not grow the pool.
    pub(crate) fn is_overrun(&mut self, met: Met) -> bool {
        let stranded_bytes =
            self.quarantine.unfenced_bytes + self.lanes.abandoned_bytes + self.scratch_bytes;
        let live_bytes = self.ledger.usage.allocated_bytes.all.current as u64;
        // A capture that is under way reuses what it has freed.
        let is_amid_capture = met.key.is_captured() && self.lanes.get(met.key).is_some();
        self.may_wait_early && !is_amid_capture && stranded_bytes > live_bytes.max(STRANDED_BYTES)
    }

    /// Allocates on a stream's lane, which may have to find the memory.
    #[cold]
    pub(crate) fn alloc_cold(&mut self, met: Met, bytes: usize) -> Result<u64> {
        let is_filled_for_replays = met.key.is_captured() && self.hands_out_idle;
        let taken = self.on_lane(met, |lane| take(lane, bytes))?;
        if is_filled_for_replays {
            // The host may fill it for the replays to read. A use outside keeps it from being scratch.
            let outside = Proxy { handle: RawStream::LEGACY, is_captured: false };
            self.calling(|_| taken.1.declare(&outside))?;
        }
        Ok(self.hand_out_of_lane(met, taken, bytes))
    }

    #[inline]
    fn hand_out_of_lane(
        &mut self,
        met: Met,
        (address, block): (u64, Block<D>),
        bytes: usize,
    ) -> u64 {
        let range = address..address + block.bytes();
        let memory = Memory::Lane(block, met.key);
        let mut allocation = Allocation::new(memory, range, bytes as u64, Name::of(met.stream));
        match met.key {
            Key::Unknown => allocation.hold().add_user(User::DEVICE),
            Key::Stream(id) if self.hands_out_idle => {
                allocation.hold().add_user(User { id: Some(id), lasting: None });
            }
            _ => {}
        }
        self.hand_out(allocation)
    }

    /// Makes a block live, and returns its address.
    #[inline]
    pub(crate) fn hand_out(&mut self, allocation: Allocation<D>) -> u64 {
        self.ledger.count_live(allocation.size, 1);
        self.ledger.count_active(allocation.size, 1);
        if let Some(observer) = self.ledger.watcher() {
            if let Memory::Lane(..) = allocation.memory {
                self.report_view(allocation.range(), true);
            }
            observer.see(&allocation.event(Action::Allocate));
        }
        let address = allocation.address;
        self.live.insert(address, allocation);
        address
    }

    /// If a block of the inner pool is in a view, tells the observer that its memory has gone there
    /// from its own addresses, or has come back. A sleeping pool's memory is at neither.
    pub(crate) fn report_view(&self, block: Range<u64>, is_entering: bool) {
        let Some(observer) = self.ledger.watcher().filter(|_| !self.pool.is_asleep()) else {
            return;
        };
        let parts = self.pool.driver().mappings().parts(block.clone());
        if !parts.is_empty() {
            let (from, to) = if is_entering { (parts, vec![block]) } else { (vec![block], parts) };
            from.into_iter().for_each(|range| observer.see(&Event::mapping(false, range)));
            to.into_iter().for_each(|range| observer.see(&Event::mapping(true, range)));
        }
    }

    #[inline]
    pub(crate) fn free(&mut self, address: u64) -> Result {
        let allocation = self.end_life(address)?;
        match allocation.holds {
            Some(_) => self.hold_back(allocation),
            None => self.give_back(allocation),
        }
        Ok(())
    }

    /// Takes a block out of the live ones. It stays active until it is [complete](Self::complete).
    #[inline]
    pub(crate) fn end_life(&mut self, address: u64) -> Result<Allocation<D>> {
        let allocation = self.live.remove(&address).ok_or(Error::UnknownAddress(address))?;
        self.ledger.count_live(allocation.size, -1);
        self.ledger.watcher().inspect(|it| it.see(&allocation.event(Action::Free)));
        Ok(allocation)
    }

    /// Frees a block that other streams have used. During a capture it is deferred, as in PyTorch.
    /// Otherwise each stream that was recorded while capturing becomes a user, since it may be
    /// replaying the graph.
    #[cold]
    fn hold_back(&mut self, mut allocation: Allocation<D>) {
        if self.routes.has_capture() {
            return self.deferred.push(allocation);
        }
        for (stream, is_lasting) in std::mem::take(&mut allocation.hold().captured) {
            let ordinal = self.pool.driver().device.number();
            // SAFETY: a lasting stream is never destroyed, and only this device's are listed here.
            let id = is_lasting.then(|| unsafe { self.meet_on(ordinal, stream) }).flatten();
            allocation.hold().add_user(User { id, lasting: id.map(|_| (stream, ordinal)) });
        }
        self.give_back(allocation);
    }

    /// Lets a freed block be reused, or puts it where it must wait for its users first.
    #[inline]
    pub(crate) fn give_back(&mut self, mut allocation: Allocation<D>) {
        let must_park = self.wait.is_some() && !self.may_skip_parking(&allocation);
        if let Some(wait) = self.wait.as_mut().filter(|_| must_park) {
            return wait.park(allocation);
        }
        let driver = self.pool.driver();
        if let Memory::Lane(block, key) = &allocation.memory {
            let proxy = block.stream().handle;
            match self.lanes.get(*key).filter(|entry| entry.proxy == proxy) {
                _ if key.is_captured() => {
                    driver.mark_busy(proxy);
                    self.scratch_bytes += block.bytes();
                }
                Some(entry) => {
                    if entry.busy_since.replace(self.waits) != Some(self.waits) {
                        driver.mark_busy(proxy);
                    }
                }
                // Its proxy may stand for another stream by now.
                None => allocation.hold().users = vec![User::DEVICE],
            }
        }
        match &allocation.holds {
            Some(holds) if !holds.users.is_empty() => self.put_in_quarantine(allocation),
            _ => self.complete(allocation),
        }
    }

    /// A wait moves none of a lender's memory, so such a block need not be parked unless it has users.
    #[cold]
    fn may_skip_parking(&self, allocation: &Allocation<D>) -> bool {
        let is_lent = allocation.place().is_some_and(|it| self.private[&it.pool].is_borrowing());
        is_lent && allocation.holds.is_none()
    }

    #[cold]
    fn put_in_quarantine(&mut self, mut allocation: Allocation<D>) {
        self.pool.driver().count_traveller(allocation.may_have_travelled().into());
        let (users, range) = (std::mem::take(&mut allocation.hold().users), allocation.range());
        self.quarantine.add(allocation, range, users.iter().map(|user| user.id));
        for (stream, ordinal) in users.iter().filter_map(|user| user.lasting) {
            // SAFETY: the stream is never destroyed. After a failure the block just waits longer.
            unsafe { self.meet_on(ordinal, stream) };
        }
    }

    fn leave_quarantine(&mut self, allocation: Allocation<D>) {
        self.pool.driver().count_traveller(-i64::from(allocation.may_have_travelled()));
        self.complete(allocation);
    }

    /// Returns a block to its lane or its private pool.
    #[inline]
    pub(crate) fn complete(&mut self, allocation: Allocation<D>) {
        self.end_activity(&allocation);
        if let Memory::Private(place) = allocation.memory {
            let pool = self.private.get_mut(&place.pool).expect("its segment keeps the pool");
            pool.give(place, allocation.range());
        }
    }

    #[inline]
    fn end_activity(&mut self, allocation: &Allocation<D>) {
        self.ledger.count_active(allocation.size, -1);
        if let Some(observer) = self.ledger.watcher() {
            observer.see(&allocation.event(Action::Complete));
            if let Memory::Lane(..) = allocation.memory {
                self.report_view(allocation.range(), false);
            }
        }
    }

    /// See [`FrameworkPool::record_stream`](crate::FrameworkPool::record_stream).
    ///
    /// # Safety
    /// As there.
    pub(crate) unsafe fn record(&mut self, address: u64, recorded: Recorded) -> Result {
        self.check_awake()?;
        let (stream, device) = (raw(recorded.stream), &self.pool.driver().device);
        let (own, mut ordinal) = (device.number(), recorded.device);
        if ordinal.is_none() {
            let is_alone = device.others_in_use().map_err(cupool::Error::from)?.is_empty();
            // SAFETY: the caller's promise.
            ordinal = if is_alone { Some(own) } else { unsafe { device.number_of(stream) } };
        }
        let lasting = ordinal.filter(|_| recorded.is_lasting).map(|ordinal| (stream, ordinal));
        if ordinal == Some(own) {
            // SAFETY: the caller's promise.
            return unsafe { self.record_here(address, recorded.stream, lasting) };
        }
        // SAFETY: the caller's promise.
        let id = ordinal.and_then(|ordinal| unsafe { self.meet_on(ordinal, stream) });
        let holds = self.live.get_mut(&address).ok_or(Error::UnknownAddress(address))?.hold();
        holds.add_user(User { id, lasting: id.and(lasting) });
        holds.may_have_travelled = true;
        Ok(())
    }

    /// Records a stream of the pool's own device.
    ///
    /// # Safety
    /// The stream is alive, and if it is `lasting` it stays so.
    unsafe fn record_here(
        &mut self,
        address: u64,
        handle: u64,
        lasting: Option<(RawStream, usize)>,
    ) -> Result {
        let stream = raw(handle);
        // SAFETY: the caller's promise.
        let met = unsafe { self.meet(stream)? };
        // SAFETY: the caller's promise.
        let is_routed = met.key.is_captured()
            && unsafe { self.routes.find(&self.pool.driver().device, handle, met.capture())? }
                .is_some();
        let mut allocation = self.live.remove(&address).ok_or(Error::UnknownAddress(address))?;
        let (is_home, mut result) = (Name::of(stream) == allocation.home, Ok(()));
        match (met.key, &allocation.memory) {
            (Key::Capture(..), Memory::Lane(block, _)) if !is_routed => {
                result = self.on_lane(met, |lane| block.declare(lane.stream()));
                // Only the inner pool knows of the graph, so the block must not be reused while parked.
                allocation.hold();
            }
            (Key::Capture(..), _) if !is_home => {
                let (captured, use_) =
                    (&mut allocation.hold().captured, (stream, lasting.is_some()));
                captured.extend((!captured.contains(&use_)).then_some(use_));
            }
            (Key::Unknown, _) => allocation.hold().add_user(User::DEVICE),
            (key @ Key::Stream(_), Memory::Lane(_, home)) if key == *home => {}
            (Key::Stream(_), Memory::Private(_)) if is_home => {}
            (Key::Stream(id), _) => allocation.hold().add_user(User { id: Some(id), lasting }),
            (Key::Capture(..), _) => {}
        }
        self.live.insert(address, allocation);
        result
    }

    /// Destroys the quarantine's events, once it is empty.
    pub(crate) fn destroy_events(&mut self) {
        for device in self.visitors.values().chain([&self.pool.driver().device]) {
            _ = self.quarantine.destroy_events(device);
        }
    }
}

/// A stream that uses a block, besides the stream that allocated it.
#[derive(Clone, Copy, Debug)]
pub struct Recorded {
    /// Its handle.
    pub stream: u64,
    /// Its device's ordinal, if the caller knows it.
    pub device: Option<usize>,
    /// Whether it is never destroyed, so that its event can be recorded at the block's free.
    pub is_lasting: bool,
}

impl Recorded {
    /// A stream of which only the handle is known.
    pub fn bare(stream: u64) -> Self {
        Self { stream, device: None, is_lasting: false }
    }
}

/// A framework's handle, for which zero is the legacy stream.
#[inline]
pub(crate) fn raw(stream: u64) -> RawStream {
    RawStream(stream.max(RawStream::LEGACY.0))
}
