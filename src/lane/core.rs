//! One entry of a pool's table of lanes. It outlives its handle for as long as it has buffers out.

use std::cell::UnsafeCell;
use std::ptr::NonNull;
use std::sync::Arc;

use super::{Batch, Heaps};
use crate::block::{BlockList, BlockStack, Blocks, OwnedBlock, Records, SLICE};
use crate::driver::{Driver, Place, RawStream};
use crate::error::Error;
use crate::meter::{Action, LaneCounters, Recorder};
use crate::stream::{Awaited, StreamId, Streams};
use crate::sync::{
    AtomicBool, AtomicU64, AtomicUsize, Caller, Claim, Claimed, Counted, Occupancy, Occupant,
    Ordering, Table, Teardown, Word,
};

/// A lane's place in its pool's table.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct LaneId(pub(crate) u32);

/// What holds the table of lanes, and so must outlive every buffer.
pub(crate) trait PoolOfLanes<D: Driver>: Teardown {
    fn lanes(&self) -> &Table<LaneCore<D, Self>>;
    /// Whether this process is a fork, in which a claim may be held by a thread that did not come along.
    fn is_forked(&self) -> bool;
    /// Called once a lane's handle has closed it.
    fn lane_closed(this: &Counted<Self>, lane: LaneId);
}

/// A lane is *open* while it has a handle, and each holds one reference to the pool for all of its
/// buffers. While it is *closed*, each buffer that is out holds one of its own. A scratch lane and a
/// vacant one have no handle, so here they count as closed.
#[repr(C, align(128))]
pub(crate) struct LaneCore<D: Driver, P> {
    /// Its flag says that the lane is closed. It shares its cache line only with the remote counts.
    remote_frees: BlockList,
    counters: LaneCounters,
    records: Records,
    driver: D,
    /// The handle of the stream whose uses of its blocks need no record, or zero.
    home: AtomicU64,
    /// Whether allocations and frees must leave the warm path.
    takes_slow_path: AtomicBool,
    /// Whether the slow path must end at the pool's lock, whose holder is after this lane's memory.
    is_paused: AtomicBool,
    /// Whether a miss is finding memory for it. Its other handles must then leave the heaps alone.
    is_being_served: AtomicBool,
    /// Changed only under the claim, together with the flag of `remote_frees`.
    is_closed: AtomicBool,
    id: LaneId,
    /// How many buffers it has ever handed out. Written under the claim.
    handed_out: Word,
    missing_bytes: Word,
    handles: AtomicUsize,
    /// Empty buffers, which need the lane's stream and nothing else.
    empty_buffers: AtomicUsize,
    /// Written only by `bind`.
    stream: UnsafeCell<Option<(Arc<D::Stream>, StreamId)>>,
    /// The stream's handle as logs and dumps spell it.
    logged_handle: Word,
    recorder: Option<Arc<Recorder>>,
    pool: NonNull<Counted<P>>,
    heaps: Claim<Heaps>,
    /// The threads that are queueing copies and launches on its blocks. It is closed while the pool sleeps.
    workers: Occupancy,
    /// What `home` is while the pool is awake and has all its contents.
    waking_home: Word,
    is_loading: Word,
}

// SAFETY: `stream` is written only while nothing can read it, and `pool` is only a shared reference.
unsafe impl<D: Driver, P: Send + Sync> Send for LaneCore<D, P> {}
// SAFETY: as for `Send`.
unsafe impl<D: Driver, P: Send + Sync> Sync for LaneCore<D, P> {}

impl<D: Driver, P: PoolOfLanes<D>> LaneCore<D, P> {
    /// Adds a closed lane with no stream to the pool's table, unless that is full.
    pub(crate) fn add(
        pool: &Counted<P>,
        driver: &D,
        blocks: &Arc<Blocks>,
        small_bytes: u64,
        recorder: Option<&Arc<Recorder>>,
    ) -> Option<LaneId> {
        let make = |number| {
            let (remote_frees, records) = (BlockList::default(), Records::new(blocks));
            _ = remote_frees.take_all(true);
            Self {
                remote_frees,
                heaps: Claim::new(Heaps::new(&records, small_bytes)),
                records,
                driver: driver.clone(),
                home: AtomicU64::new(0),
                takes_slow_path: AtomicBool::new(false),
                is_paused: AtomicBool::new(false),
                is_being_served: AtomicBool::new(false),
                is_closed: AtomicBool::new(true),
                id: LaneId(number),
                handed_out: Word::default(),
                missing_bytes: Word::default(),
                handles: AtomicUsize::new(0),
                counters: LaneCounters::default(),
                empty_buffers: AtomicUsize::new(0),
                stream: UnsafeCell::new(None),
                logged_handle: Word::default(),
                recorder: recorder.cloned(),
                pool: pool.pointer(),
                workers: Occupancy::default(),
                waking_home: Word::default(),
                is_loading: Word::default(),
            }
        };
        pool.lanes().append(1, make).next().map(LaneId)
    }

    #[inline(always)]
    pub(crate) fn pool(&self) -> &Counted<P> {
        // SAFETY: `add` puts a lane nowhere but in its pool.
        unsafe { self.pool.as_ref() }
    }

    pub(crate) fn id(&self) -> LaneId {
        self.id
    }

    #[inline(always)]
    pub(crate) fn driver(&self) -> &D {
        &self.driver
    }

    #[inline(always)]
    pub(crate) fn records(&self) -> &Records {
        &self.records
    }

    #[inline(always)]
    pub(crate) fn counters(&self) -> &LaneCounters {
        &self.counters
    }

    /// A count that rises whenever the lane allocates. It is exact under the claim.
    pub(crate) fn handed_out(&self) -> u64 {
        self.handed_out.get()
    }

    /// What its threads are asking for in misses, or are waiting to ask for. This is only a hint.
    pub(crate) fn missing_bytes(&self) -> u64 {
        self.missing_bytes.get()
    }

    /// Runs a miss for `bytes`, which count as missing meanwhile.
    pub(crate) fn while_missing<R>(&self, bytes: u64, miss: impl FnOnce() -> R) -> R {
        /// Takes the bytes off again, even if the caller's handler panics.
        struct Missing<'a>(&'a Word, u64);
        impl Drop for Missing<'_> {
            fn drop(&mut self) {
                self.0.subtract(self.1);
            }
        }
        self.missing_bytes.add(bytes);
        let _missing = Missing(&self.missing_bytes, bytes);
        miss()
    }

    pub(super) fn add_handle(&self) {
        // Relaxed: another handle, or the pool's lock, keeps the lane from closing meanwhile.
        self.handles.fetch_add(1, Ordering::Relaxed);
    }

    /// Says whether it was the last.
    pub(super) fn remove_handle(&self) -> bool {
        // AcqRel: pairs with this operation on other threads, so the lane closes after all its allocations.
        self.handles.fetch_sub(1, Ordering::AcqRel) == 1
    }

    /// The buffers that are live, or whose remote frees have not been drained.
    pub(crate) fn buffers_out(&self, heaps: &Heaps) -> usize {
        (self.handed_out() - heaps.returned()) as usize
    }

    /// Counts a buffer as out. The warm path calls this for an open lane.
    #[inline(always)]
    pub(super) fn count_out(&self, _claimed: &mut Heaps) {
        self.handed_out.bump(1);
    }

    pub(super) fn is_closed(&self, _claimed: &Heaps) -> bool {
        // Relaxed: the claim orders it.
        self.is_closed.load(Ordering::Relaxed)
    }

    /// Closes or opens the lane, and says whether that changed it. The caller holds a reference to the pool.
    ///
    /// Closing gives every buffer still out a reference, which its free releases on seeing the
    /// list's flag. The flag changes in one step with the list, so each block is either drained
    /// here or sees the new flag. The references are added first, as a free may follow at once.
    pub(super) fn set_closed(&self, is_closed: bool) -> bool {
        let mut heaps = self.heaps.take();
        if self.is_closed(&heaps) == is_closed {
            return false;
        }
        // Only a remote free releases a reference, so no thread may own the claim of a closed lane.
        heaps = heaps.disown();
        heaps.drain_backlog(&self.records, usize::MAX);
        let before = self.buffers_out(&heaps);
        if is_closed {
            self.pool().add_references(before);
        }
        // Relaxed: see `is_closed`.
        self.is_closed.store(is_closed, Ordering::Relaxed);
        heaps.set_backlog(self.remote_frees.take_all(is_closed));
        heaps.drain_backlog(&self.records, usize::MAX);
        let after = self.buffers_out(&heaps);
        // SAFETY: these are the references of blocks whose frees did not, or will not, see the flag.
        unsafe { self.pool().remove_references(if is_closed { before - after } else { after }) };
        true
    }

    /// Gives the lane a stream or takes it away, and returns the one it had. If it has a handle or
    /// any buffer, nothing changes, and the result is an error.
    pub(crate) fn bind(
        &self,
        stream: Option<(Arc<D::Stream>, StreamId)>,
    ) -> Result<Option<Arc<D::Stream>>, ()> {
        let handle = stream.as_ref().map(|(stream, _)| self.driver.locate(stream).0);
        let heaps = self.heaps.take();
        // Acquire: pairs with the Release in `remove_empty_buffer`, after its last use of the stream.
        let has_empty_buffers = self.empty_buffers.load(Ordering::Acquire) != 0;
        if !self.is_closed(&heaps) || self.buffers_out(&heaps) != 0 || has_empty_buffers {
            return Err(());
        }
        self.set_home(None);
        self.logged_handle.set(handle.filter(|&it| it != RawStream::LEGACY).map_or(0, |it| it.0));
        // SAFETY: only a handle or a buffer reads it, and a new one needs the claim that is held here.
        Ok(unsafe { std::mem::replace(&mut *self.stream.get(), stream) }.map(|(stream, _)| stream))
    }

    /// # Safety
    /// The lane has a handle or a buffer for as long as the result is used.
    #[inline]
    pub(super) unsafe fn stream(&self) -> &(Arc<D::Stream>, StreamId) {
        // SAFETY: the caller's promise keeps `bind` from writing.
        unsafe { &*self.stream.get() }.as_ref().expect("a lane in use has a stream")
    }

    pub(super) fn add_empty_buffer(&self) {
        // Relaxed: the lane's handle keeps it bound until after this, as with `Arc::clone`.
        self.empty_buffers.fetch_add(1, Ordering::Relaxed);
        self.pool().add_references(1);
    }

    pub(super) fn remove_empty_buffer(&self) {
        // Release: pairs with the Acquire in `bind`.
        self.empty_buffers.fetch_sub(1, Ordering::Release);
    }

    /// Sets the stream whose work on a freed block need not finish before the lane reuses it.
    pub(crate) fn set_exempt(&self, stream: Option<StreamId>) {
        self.heaps().quarantine_mut().set_exempt(stream);
    }

    /// Sets the stream, of the pool's context, whose uses need no record.
    pub(crate) fn set_home(&self, handle: Option<RawStream>) {
        self.waking_home.set(handle.map_or(0, |handle| handle.0));
        self.set_asleep(self.workers.is_closed());
    }

    /// Has every use of its blocks refused, or allowed again. The caller has the pool's lock.
    pub(crate) fn set_asleep(&self, is_asleep: bool) {
        self.workers.set_closed(is_asleep);
        let is_shut = is_asleep || self.is_loading.get() != 0;
        // Release: pairs with `is_home`.
        self.home.store(if is_shut { 0 } else { self.waking_home.get() }, Ordering::Release);
    }

    /// While a lane is loading it has no home stream, so each use of its blocks takes the slow path and waits there for
    /// the wake's copies. This takes effect at the next `set_home` or `set_asleep`. The caller has the pool's lock.
    pub(crate) fn set_loading(&self, is_loading: bool) {
        self.is_loading.set(is_loading.into());
    }

    #[inline]
    pub(crate) fn check_awake(&self) -> Result<(), Error> {
        if self.workers.is_closed() { Err(Error::Asleep) } else { Ok(()) }
    }

    /// Keeps the memory of its blocks mapped for as long as the result lives.
    #[inline]
    pub(crate) fn stay_awake(&self) -> Result<Occupant<'_>, Error> {
        self.workers.enter().ok_or(Error::Asleep)
    }

    /// Whether any thread is inside `stay_awake`.
    pub(crate) fn has_workers(&self) -> bool {
        !self.workers.is_empty()
    }

    #[inline(always)]
    pub(crate) fn is_home(&self, stream: &D::Stream) -> bool {
        // Acquire: pairs with `set_asleep`, so a use that waits for nothing is behind the host's wait for a wake's copies.
        self.driver.locate(stream) == (RawStream(self.home.load(Ordering::Acquire)), Place::Here)
    }

    pub(crate) fn takes_slow_path(&self) -> bool {
        // Relaxed: it is written under the claim, and `resume` reads it there.
        self.takes_slow_path.load(Ordering::Relaxed)
    }

    /// Sets the flag, and takes the claim's owner away. The warm path never reads the flag, but it
    /// fails on a claim with no owner, and `resume` gives the claim none while the flag is set.
    pub(crate) fn enter_slow_path(&self) {
        if !self.pool().is_forked() {
            let _heaps = self.heaps.take().disown();
            // Relaxed: see `takes_slow_path`.
            self.takes_slow_path.store(true, Ordering::Relaxed);
        }
    }

    /// Clears the flag, unless the lane is paused or it `is_needed`. Both are asked under the claim,
    /// so this cannot undo an `enter_slow_path` without seeing its reason.
    pub(crate) fn leave_slow_path(&self, is_needed: impl FnOnce() -> bool) {
        if let Some(_heaps) = self.heaps.try_take() {
            // Relaxed: see `takes_slow_path`.
            self.takes_slow_path.store(self.is_paused() || is_needed(), Ordering::Relaxed);
        }
    }

    pub(crate) fn is_paused(&self) -> bool {
        // Relaxed: its setter then takes the claim, so it shows after the lane's next allocation.
        self.is_paused.load(Ordering::Relaxed)
    }

    /// While a lane is paused its allocations miss, and its frees are remote.
    pub(crate) fn set_paused(&self, is_paused: bool) {
        // Relaxed: see `is_paused`.
        self.is_paused.store(is_paused, Ordering::Relaxed);
        if is_paused {
            self.enter_slow_path();
        }
    }

    /// Makes every free a remote one, until the lane next allocates. Its free blocks then stay as they are.
    pub(crate) fn exclude_frees(&self) {
        if !self.pool().is_forked() {
            drop(self.heaps.take().disown());
        }
    }

    pub(crate) fn is_being_served(&self, _claimed: &Heaps) -> bool {
        // Relaxed: whoever sets it then takes the claim. A stale `true` costs only a wait for the pool's lock.
        self.is_being_served.load(Ordering::Relaxed)
    }

    pub(super) fn set_being_served(&self, is_being_served: bool) {
        // Relaxed: see `is_being_served`.
        self.is_being_served.store(is_being_served, Ordering::Relaxed);
    }

    #[inline(always)]
    pub(super) fn claim(&self) -> &Claim<Heaps> {
        &self.heaps
    }

    /// Ends a claim, and makes the calling thread its owner if the lane is ready for the warm path.
    pub(crate) fn resume(&self, heaps: Claimed<'_, Heaps>) {
        drop(
            if self.takes_slow_path()
                || heaps.has_backlog()
                || heaps.is_between_turns()
                || heaps.quarantine().is_due()
            {
                heaps.disown()
            } else {
                heaps.own()
            },
        );
    }

    #[inline(always)]
    pub(super) fn remote_frees(&self) -> &BlockList {
        &self.remote_frees
    }

    /// Waits for the claim. An allocation that is waiting too goes first, so one slice of a long
    /// job is all that holds it up.
    pub(crate) fn heaps(&self) -> Claimed<'_, Heaps> {
        self.heaps.give_way();
        self.heaps.take()
    }

    /// Ends one slice of a long job, and begins the next.
    pub(crate) fn claim_again<'a>(&'a self, heaps: Claimed<'a, Heaps>) -> Claimed<'a, Heaps> {
        drop(heaps);
        self.heaps()
    }

    pub(crate) fn try_heaps(&self) -> Option<Claimed<'_, Heaps>> {
        self.heaps.try_take()
    }

    /// Waits for the claim, changes the heaps, and brings the statistics up to date.
    pub(crate) fn edit<R>(&self, change: impl FnOnce(&mut Heaps) -> R) -> R {
        let mut heaps = self.heaps();
        let result = change(&mut heaps);
        self.publish(&heaps);
        result
    }

    pub(crate) fn publish(&self, heaps: &Heaps) {
        let largest = super::Class::BOTH.map(|class| heaps.heap(class).largest_free_bytes());
        let shelved =
            heaps.shelf().ids(&self.records).take(SLICE).map(|it| self.records.get(it).bytes());
        self.counters
            .set_heaps(heaps.owned_bytes(), shelved.fold(largest[0].max(largest[1]), u64::max));
    }

    /// Brings the statistics up to date, if the calling thread allocated last and so holds nobody up.
    pub(crate) fn refresh(&self) {
        if let Some(mut heaps) = self.heaps.try_take_as_owner(Caller::here()) {
            self.drain(&mut heaps, usize::MAX);
            self.publish(&heaps);
        }
    }

    /// Takes back up to `limit` remote frees, from at most one new batch.
    #[inline(never)]
    pub(crate) fn drain(&self, heaps: &mut Heaps, limit: usize) {
        let limit = heaps.drain_backlog(&self.records, limit);
        if limit > 0 && !self.remote_frees.is_empty() {
            heaps.set_backlog(self.remote_frees.take_all(self.is_closed(heaps)));
            heaps.drain_backlog(&self.records, limit);
        }
    }

    /// Waits for the claim, and takes back all remote frees so far, a slice at a time.
    pub(crate) fn drain_all(&self) -> Claimed<'_, Heaps> {
        let mut has_new_batch = false;
        loop {
            let mut heaps = self.heaps();
            if !heaps.has_backlog()
                && !std::mem::replace(&mut has_new_batch, true)
                && !self.remote_frees.is_empty()
            {
                let batch = self.remote_frees.take_all(self.is_closed(&heaps));
                heaps.set_backlog(batch);
            }
            heaps.drain_backlog(&self.records, SLICE);
            if has_new_batch && !heaps.has_backlog() {
                return heaps;
            }
        }
    }

    /// Gives a slice of the quarantine's newest blocks their tick, and returns what to poll.
    pub(crate) fn fence(
        &self,
        heaps: &mut Heaps,
        streams: &Streams<D>,
        batch: &mut Batch,
    ) -> Awaited {
        heaps.quarantine_mut().fence(&self.records, streams, batch)
    }

    /// Frees a slice of the quarantine's blocks whose work has finished. Says whether there may be more.
    pub(crate) fn free_finished(&self, heaps: &mut Heaps, streams: &Streams<D>) -> bool {
        let (mut finished, mut bytes) = (BlockStack::default(), 0);
        let has_more = heaps.quarantine_mut().take_finished(&self.records, streams, &mut finished);
        while let Some(block) = finished.pop(&self.records) {
            bytes += self.records.get(block.id()).bytes();
            heaps.merge(&self.records, block);
        }
        if bytes > 0 {
            self.counters.count_released(false, bytes);
        }
        has_more
    }

    /// Counts a block as no longer waiting for streams or graphs.
    pub(crate) fn count_released(&self, block: &OwnedBlock) {
        let has_graphs = self.records.table().uses(block.id()).has_graphs();
        self.counters.count_released(has_graphs, self.records.get(block.id()).bytes());
    }

    pub(crate) fn is_recorded(&self) -> bool {
        self.recorder.is_some()
    }

    pub(crate) fn logged_handle(&self) -> u64 {
        self.logged_handle.get()
    }

    /// Adds a row to the pool's recorder, if it has one.
    #[inline]
    pub(crate) fn log(&self, action: Action, address: u64, bytes: u64) {
        if let Some(recorder) = &self.recorder {
            recorder.record(action, self.id.0, address, bytes, self.logged_handle());
        }
    }
}
