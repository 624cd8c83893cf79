//! Allocating and freeing by plain address.

use std::sync::{Arc, Mutex, MutexGuard, Weak};
use std::time::Duration;

use cupool::{Backing, Buffer, Builder, Cuda, Driver, GraphGroup, Lane, Pool, Stats};

use crate::lanes::{Lanes, check_not_forked};
use crate::sleep::{Keep, Sleeper, lock, lock_both, pinned_lane};
use crate::streams::BorrowStream;
use crate::table::{Entry, Table};
use crate::{Error, Result};

const ASLEEP: Error = Error::Pool(cupool::Error::Asleep);

type Sleepers<D> = Vec<Weak<Mutex<Sleeper<D>>>>;

/// The fixed capacities of an [`Allocator`].
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Capacities {
    /// Live allocations, up to 100,000,000. The default is 250,000.
    pub allocations: u32,
    /// Registered streams, up to 65,536. The default is 256.
    pub streams: u32,
    /// Live graphs that use the pool, up to 65,536. The default is 8,192.
    pub graphs: u32,
}

impl Default for Capacities {
    fn default() -> Self {
        Self { allocations: 250_000, streams: 256, graphs: 8192 }
    }
}

impl Capacities {
    /// The pool's block slots: each allocation may have a hole beside it, and lanes keep spares.
    pub fn blocks(self) -> Result<u32> {
        if self.allocations > 100_000_000 {
            return Err(Error::Invalid("`max_allocations` may be at most 100,000,000"));
        }
        if self.streams.max(self.graphs) > 1 << 16 {
            return Err(Error::Invalid("`max_streams` and `max_graphs` may be at most 65,536"));
        }
        Ok(2 * self.allocations + 16 * self.streams)
    }
}

/// A pool for callers that keep only an address, and name streams by their handles. Any number of
/// threads may use it at once.
///
/// The *stream rule*, for every unsafe method: `stream` is a stream of the pool's context, or one of
/// the default streams 0, 1 and 2. It stays alive until [`forget_stream`](Self::forget_stream) has
/// succeeded or the allocator is gone.
///
/// ```
/// use cupool_capi::{Allocator, Capacities};
///
/// let allocator = Allocator::new(cupool::Pool::host(), Capacities::default())?;
/// // SAFETY: the null stream is always alive.
/// let address = unsafe { allocator.alloc(1000, 0) }?;
/// allocator.free(address)?;
/// assert!(allocator.free(address).is_err());
/// # Ok::<(), cupool_capi::Error>(())
/// ```
pub struct Allocator<D: Driver = Cuda> {
    // A queued wake goes first, then the buffers, and the pool last, which then waits for their work.
    /// Held while the pool falls asleep or wakes. Never taken while a buffer or a lane is held. Those of
    /// several pools are taken in the order of their addresses.
    sleeper: Arc<Mutex<Sleeper<D>>>,
    /// The sleepers of all the pools in its family. It is taken before any of them.
    family: Arc<Mutex<Sleepers<D>>>,
    live: Table<Buffer<u8, D>>,
    lanes: Lanes<D>,
    pool: Pool<D>,
    capacities: Capacities,
}

impl<D: BorrowStream> Allocator<D> {
    /// Builds a pool with these capacities in place of the builder's. An out-of-memory or recall handler
    /// runs while the lane of the stream that is short is held. So on this allocator and those of its family
    /// it may call only [`free`](Self::free), and only on an address that no other thread is passing to
    /// them: the two could deadlock.
    pub fn new(builder: Builder<D>, capacities: Capacities) -> Result<Self> {
        let blocks = capacities.blocks()?;
        let live = Table::new(blocks as usize).ok_or(Error::NoHostMemory)?;
        let builder = builder.blocks(blocks).lanes(capacities.streams).graphs(capacities.graphs);
        let lanes = Lanes::new(capacities.streams)?;
        let sleeper = Arc::new(Mutex::new(Sleeper::new(|pool: &Pool<D>| {
            // SAFETY: the null stream is always alive.
            pinned_lane(pool.companion(Backing::Pinned), &unsafe { pool.driver().borrow(0) })
        })));
        let family = Arc::new(Mutex::new(vec![Arc::downgrade(&sleeper)]));
        Ok(Self { sleeper, family, live, lanes, pool: builder.build()?, capacities })
    }

    /// An allocator with this one's capacities, over a [child](Pool::child) of its pool. `set` chooses the
    /// child's other settings, such as its floor.
    pub fn child(
        &self,
        name: &str,
        budget_bytes: u64,
        set: impl FnOnce(Builder<D>) -> Builder<D>,
    ) -> Result<Self> {
        check_not_forked(&self.pool)?;
        let child = Self::new(set(self.pool.child(name, budget_bytes)), self.capacities)?;
        let mut family = lock(&self.family);
        family.retain(|sleeper| sleeper.strong_count() > 0);
        family.push(Arc::downgrade(&child.sleeper));
        Ok(Self { family: self.family.clone(), ..child })
    }

    /// The pool, for statistics, trimming, dumps and graph groups.
    pub fn pool(&self) -> &Pool<D> {
        &self.pool
    }

    /// Allocates for work queued on `stream` from now on, and registers the stream if it is new.
    /// Zero bytes give address zero. If the stream is capturing, the graph holds the memory.
    ///
    /// # Safety
    /// The stream rule.
    #[inline(always)]
    pub unsafe fn alloc(&self, bytes: usize, stream: u64) -> Result<u64> {
        // SAFETY: the caller's promise.
        unsafe { self.alloc_with(bytes, stream, |lane| lane.alloc(bytes)) }
    }

    /// As [`alloc`](Self::alloc), and blocks for up to `limit` while the memory is only pending.
    ///
    /// # Safety
    /// The stream rule.
    pub unsafe fn alloc_wait(&self, bytes: usize, stream: u64, limit: Duration) -> Result<u64> {
        // SAFETY: the caller's promise.
        unsafe { self.alloc_with(bytes, stream, |lane| lane.alloc_wait(bytes, limit)) }
    }

    /// As [`alloc`](Self::alloc), from memory that is mapped already. See [`Lane::alloc_ready`].
    ///
    /// # Safety
    /// The stream rule.
    pub unsafe fn alloc_ready(&self, bytes: usize, stream: u64) -> Result<u64> {
        // SAFETY: the caller's promise.
        unsafe { self.alloc_with(bytes, stream, |lane| lane.alloc_ready(bytes)) }
    }

    #[inline(always)]
    unsafe fn alloc_with(
        &self,
        bytes: usize,
        stream: u64,
        alloc: impl FnOnce(&Lane<D>) -> std::result::Result<Buffer<u8, D>, cupool::Error>,
    ) -> Result<u64> {
        if bytes == 0 {
            return Ok(0);
        }
        // SAFETY: the caller's promise.
        let lane = &mut unsafe { self.lanes.find_or_register(&self.pool, stream) }?.lane;
        let mut buffer = alloc(lane)?;
        // The only use that the pool will see, and so its only chance to notice a capture.
        let address = buffer.address_mut(lane.stream())?;
        // The pool has no more blocks than the table has room for.
        self.live.insert(address, buffer).map_err(|_| Error::NoHostMemory)?;
        Ok(address)
    }

    /// Whether a live allocation starts at `address`.
    pub fn contains(&self, address: u64) -> bool {
        self.find(address).is_ok()
    }

    /// Frees an allocation, with no driver call. Zero is ignored, and in a forked child so is every
    /// address: the memory is the parent's.
    #[inline(always)]
    pub fn free(&self, address: u64) -> Result {
        if address != 0 && !self.pool.is_forked() {
            drop(self.find(address)?.remove());
        }
        Ok(())
    }

    /// [`record_stream`](Self::record_stream), and if that succeeds, [`free`](Self::free). A sleeping
    /// pool just frees it.
    ///
    /// # Safety
    /// The stream rule.
    pub unsafe fn free_on(&self, address: u64, stream: u64) -> Result {
        if address != 0 {
            // SAFETY: the caller's promise.
            match unsafe { self.declare(address, stream) } {
                // SAFETY: the caller's promise.
                Err(ASLEEP) => unsafe { self.free_asleep(address, stream) }?,
                declared => drop(declared?.remove()),
            }
        }
        Ok(())
    }

    /// A pool refuses uses as soon as it begins to fall asleep. Only one that has finished doing so has
    /// surely waited for the stream, and no wait covers what a capture may run later.
    ///
    /// # Safety
    /// As for `free_on`.
    #[cold]
    unsafe fn free_asleep(&self, address: u64, stream: u64) -> Result {
        let _changing = self.sleeper()?;
        // SAFETY: the caller's promise.
        match unsafe { self.declare(address, stream) } {
            Err(ASLEEP) => {
                // SAFETY: the caller's promise.
                let stream = unsafe { self.pool.driver().borrow(stream) };
                if self.pool.driver().is_eager(&stream) { self.free(address) } else { Err(ASLEEP) }
            }
            declared => declared.map(|buffer| drop(buffer.remove())),
        }
    }

    /// Holds back the allocation's reuse until all that is queued on `stream` before its free has
    /// finished, or if `stream` is capturing, until the graph is gone. Zero is ignored.
    ///
    /// # Safety
    /// The stream rule.
    pub unsafe fn record_stream(&self, address: u64, stream: u64) -> Result {
        if address != 0 {
            // SAFETY: the caller's promise.
            unsafe { self.declare(address, stream) }?;
        }
        Ok(())
    }

    #[inline(always)]
    fn find(&self, address: u64) -> Result<Entry<'_, Buffer<u8, D>>> {
        check_not_forked(&self.pool)?;
        self.live.get(address).ok_or(Error::UnknownAddress(address))
    }

    /// Takes the buffer and then the lane. Only a handler takes them the other way.
    #[inline(always)]
    unsafe fn declare(&self, address: u64, stream: u64) -> Result<Entry<'_, Buffer<u8, D>>> {
        let buffer = self.find(address)?;
        // SAFETY: the caller's promise.
        let registered = unsafe { self.lanes.find_or_register(&self.pool, stream) }?;
        buffer.declare(registered.lane.stream())?;
        Ok(buffer)
    }

    /// Registers `stream` if it is new, and replaces its reservation, which no other stream takes.
    ///
    /// # Safety
    /// The stream rule.
    pub unsafe fn register_stream(&self, stream: u64, reserve_bytes: u64) -> Result {
        // SAFETY: the caller's promise.
        let mut registered = unsafe { self.lanes.find_or_register(&self.pool, stream) }?;
        registered.lane.reserve(reserve_bytes)?;
        registered.has_reservation = reserve_bytes > 0;
        Ok(())
    }

    /// Fences `stream` for the last time, so that its owner can destroy it. Its allocations stay
    /// valid. A stream that is not registered is ignored.
    ///
    /// # Safety
    /// No later work on the stream may use an allocation from before this call, unless it is named
    /// to [`record_stream`](Self::record_stream) again.
    pub unsafe fn forget_stream(&self, stream: u64) -> Result {
        let Some(registered) = self.lanes.find(&self.pool, stream)? else { return Ok(()) };
        // SAFETY: the caller's promise, and the stream's only lane is dropped next.
        unsafe { self.pool.forget_stream(registered.lane.stream()) }?;
        drop(registered.remove());
        Ok(())
    }

    /// The figures of a registered stream.
    pub fn stream_stats(&self, stream: u64) -> Option<Stats> {
        self.lanes.find(&self.pool, stream).ok()?.map(|registered| registered.lane.stats())
    }

    /// Until [`end_group`](Self::end_group), graphs captured on `stream` share their scratch memory
    /// with the rest of `group`, which comes from [`Pool::graph_group`].
    ///
    /// # Safety
    /// The stream rule, and that of [`Lane::set_graph_group`].
    pub unsafe fn begin_group(&self, group: GraphGroup, stream: u64) -> Result {
        // SAFETY: the caller's promise.
        let mut registered = unsafe { self.lanes.find_or_register(&self.pool, stream) }?;
        if registered.group.is_some_and(|current| current != group) {
            return Err(Error::Invalid("the stream is in another graph group: end that one first"));
        }
        // SAFETY: the caller's promise.
        unsafe { registered.set_group(Some(group)) };
        Ok(())
    }

    /// Ends [`begin_group`](Self::begin_group).
    pub fn end_group(&self, group: GraphGroup, stream: u64) -> Result {
        let registered =
            self.lanes.find(&self.pool, stream)?.filter(|found| found.group == Some(group));
        let mut registered = registered.ok_or(Error::Invalid("the stream is not in this group"))?;
        // SAFETY: having no group promises nothing.
        unsafe { registered.set_group(None) };
        Ok(())
    }

    /// Ends `group` on every stream that is in it. Its memory returns when its graphs are gone.
    pub fn release_group(&self, group: GraphGroup) {
        if self.pool.is_forked() {
            return;
        }
        for mut registered in self.lanes.all().filter(|found| found.group == Some(group)) {
            // SAFETY: having no group promises nothing.
            unsafe { registered.set_group(None) };
        }
    }

    /// Gives the pool's memory back to the driver, and returns its size. `keep` may also be an optional range
    /// of addresses. This and the methods below take turns between threads.
    ///
    /// # Safety
    /// As for [`Sleeper::sleep`].
    pub unsafe fn sleep(&self, keep: impl Into<Keep>) -> Result<u64> {
        // SAFETY: the caller's promise.
        unsafe { self.sleeper()?.sleep(&self.pool, keep.into()) }
    }

    /// As [`Pool::keep_backup`], with pinned memory that goes when the backup goes.
    pub fn keep_backup(&self) -> Result {
        self.sleeper()?.keep_backup(&self.pool)
    }

    /// As [`Pool::drop_backup`].
    pub fn drop_backup(&self) -> Result {
        self.sleeper()?.drop_backup(&self.pool)
    }

    /// As [`Pool::wake`]. It also finishes a wake that has only begun.
    pub fn wake(&self) -> Result {
        let mut sleeper = self.sleeper()?;
        sleeper.finish().and_then(|()| Ok(self.pool.wake()?))
    }

    /// As [`Pool::begin_wake`]. New allocations are safe to use at once, and older ones after
    /// [`wait_for_contents`](Self::wait_for_contents).
    pub fn begin_wake(&self) -> Result {
        self.sleeper()?.begin_wake(&self.pool)
    }

    /// As [`Pool::switch_to`], with the contents in the pool's backup if they are kept. Unless it `blocks`, it
    /// leaves `next` as [`begin_wake`](Self::begin_wake) would.
    ///
    /// # Safety
    /// As for [`Pool::switch_to_unchecked`].
    pub unsafe fn switch_to(&self, next: &Self, is_kept: bool, blocks: bool) -> Result {
        check_not_forked(&self.pool).and(check_not_forked(&next.pool))?;
        let [mut own, mut other] = lock_both(&self.sleeper, &next.sleeper)?;
        // SAFETY: the caller's promise.
        unsafe { own.begin_switch(&self.pool, (&mut other, &next.pool), is_kept) }?;
        if blocks { other.finish() } else { Ok(()) }
    }

    /// Has `stream` wait on the GPU until a wake that has begun has put one allocation's contents back. Zero
    /// is ignored.
    ///
    /// # Safety
    /// The stream rule.
    pub unsafe fn wait_for_contents(&self, address: u64, stream: u64) -> Result {
        if address == 0 {
            return Ok(());
        }
        let (sleeper, buffer) = (self.sleeper()?, self.find(address)?);
        let Some(waking) = sleeper.waking() else {
            return if self.pool.is_asleep() { Err(ASLEEP) } else { Ok(()) };
        };
        // SAFETY: the caller's promise.
        let registered = unsafe { self.lanes.find_or_register(&self.pool, stream) }?;
        Ok(waking.order(address..address + buffer.len() as u64, registered.lane.stream())?)
    }

    /// As [`Pool::sleep_family`], with the contents in pinned memory if they are kept.
    ///
    /// # Safety
    /// As for [`Pool::sleep_family_unchecked`].
    pub unsafe fn sleep_family(&self, is_kept: bool) -> Result<u64> {
        // SAFETY: the caller's promise.
        self.with_family(|sleeper| unsafe { sleeper.sleep_family(&self.pool, is_kept) })
    }

    /// As [`Pool::wake_family`].
    pub fn wake_family(&self) -> Result {
        self.with_family(|_| Ok(self.pool.wake_family()?))
    }

    /// Holds every sleeper in the family, finishes their wakes, and gives `change` this pool's.
    fn with_family<T>(&self, change: impl FnOnce(&mut Sleeper<D>) -> Result<T>) -> Result<T> {
        check_not_forked(&self.pool)?;
        let family = lock(&self.family);
        let mut sleepers: Vec<_> = family.iter().filter_map(Weak::upgrade).collect();
        sleepers.sort_unstable_by_key(Arc::as_ptr);
        let mut held: Vec<_> = sleepers.iter().map(|sleeper| lock(sleeper)).collect();
        held.iter_mut().try_for_each(|sleeper| sleeper.finish())?;
        let own = sleepers.partition_point(|it| Arc::as_ptr(it) < Arc::as_ptr(&self.sleeper));
        change(&mut held[own])
    }

    fn sleeper(&self) -> Result<MutexGuard<'_, Sleeper<D>>> {
        check_not_forked(&self.pool).map(|()| lock(&self.sleeper))
    }

    /// Frees what is still allocated and closes the pool, reporting what a drop cannot.
    pub fn close(self) -> Result {
        if self.pool.is_forked() {
            // Another thread may have been halfway through a change of the tables.
            std::mem::forget(self);
            return Err(cupool::Error::Forked.into());
        }
        let finished = lock(&self.sleeper).finish();
        drop((self.live, self.lanes));
        finished.and(self.pool.close().map_err(Error::from))
    }
}
