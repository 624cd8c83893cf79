//! The pool's handle for one stream.

use std::sync::{Arc, Mutex};
use std::time::Duration;

use cudarc::driver::{DeviceRepr, ValidAsZeroBits};

use super::buffer::{bytes_of, check_host_visible, has_invalid_patterns};
use super::retry::{self, persist, request};
use super::{Buffer, Growable, HostBuffer, Launch, Plain, Pool};
use crate::GIB;
use crate::backing::{Checking, Manner, ViewKind};
use crate::block::ALIGN;
use crate::driver::{Cuda, Driver, Launcher};
use crate::error::Error;
use crate::graph::GraphGroup;
use crate::inspect::lane_stats;
use crate::lane::Taken;
use crate::lifetime;
use crate::meter::{Label, Stats};
use crate::miss::{self, Miss, Placement, Wanted};
use crate::order::Target;
use crate::policy::Pace;
use crate::pool::{self, HeldBlock, Open, Owner, Shared};
use crate::reclaim;
use crate::sync::Word;

/// The largest alignment that can be asked for.
const MAX_ALIGN: u64 = 1024 * GIB;

/// Allocates for one stream, from a heap of its own.
///
/// It allocates through `&self`, and its clones are the same lane, so any number of threads and tasks
/// may share one. Those that allocate at the same moment take turns. Its buffers may outlive it.
/// Opening a lane and dropping its last clone take the pool's lock.
///
/// ```
/// let pool = cupool::Pool::host().budget(cupool::MIB).build()?;
/// let lane = pool.host_lane()?;
/// let mut x = lane.alloc::<u32>(3)?;
/// x.upload(lane.stream(), &[1, 2, 3])?;
/// assert_eq!(x.to_vec(lane.stream())?, [1, 2, 3]);
/// # Ok::<(), cupool::Error>(())
/// ```
pub struct Lane<D: Driver = Cuda> {
    open: Open<D>,
    label: u64,
    group: Option<GraphGroup>,
    history: Arc<History>,
    owner: Arc<Owner>,
}

/// What a lane's clones remember together.
struct History {
    /// What its entry in the pool had counted before it.
    start: Stats,
    /// Nobody waits for it.
    pace: Mutex<Pace>,
    /// One if the last call of `set_graph_group`, on any of them, named a group. It is only a hint.
    has_group: Word,
}

/// How hard an allocation tries.
#[derive(Clone, Copy)]
enum Effort {
    NoLock,
    Ready,
    Wait(Duration),
}

const NO_WAIT: Effort = Effort::Wait(Duration::ZERO);

impl<D: Driver> Lane<D> {
    pub(super) fn open(pool: &Pool<D>, stream: &Arc<D::Stream>) -> Result<Self, Error> {
        let open = pool.handle.locked(|pool| lifetime::open_lane(pool, stream))?;
        let history = Arc::new(History {
            start: lane_stats(open.lane().core()),
            pace: Mutex::default(),
            has_group: Word::default(),
        });
        Ok(Self { open, label: 0, group: None, history, owner: pool.owner.clone() })
    }

    #[inline(always)]
    pub(super) fn lane(&self) -> pool::Lane<'_, D> {
        self.open.lane()
    }

    /// Its stream.
    #[inline]
    pub fn stream(&self) -> &Arc<D::Stream> {
        self.lane().stream()
    }

    /// Its pool.
    pub fn pool(&self) -> Pool<D> {
        Pool { owner: self.owner.clone(), handle: self.open.pool().clone() }
    }

    /// Allocates `len` elements with whatever values the memory held, aligned to 256 bytes.
    ///
    /// From a warm heap this takes no lock and does bounded work. It calls the driver only to record
    /// and query events, now and then, if the lane has freed buffers that other streams used. A miss
    /// takes the pool's lock and may ask the driver for memory. It does not wait for the GPU, except
    /// to give a plain, pinned or managed segment back, and for memory that no event can free.
    ///
    /// # Errors
    /// [`Error::OutOfMemory`] says what stood in the way, and whether the memory is only pending.
    #[inline(always)]
    pub fn alloc<T: Plain>(&self, len: usize) -> Result<Buffer<T, D>, Error> {
        // SAFETY: any bits are a valid `T`.
        unsafe { self.alloc_uninit(len) }
    }

    /// As [`alloc`](Self::alloc), for any type.
    ///
    /// # Safety
    /// No element may be copied to the host before it has been given a valid value, nor
    /// after a [`Pool::sleep`] that discards it, unless zeros are one.
    #[inline(always)]
    pub unsafe fn alloc_uninit<T: DeviceRepr>(&self, len: usize) -> Result<Buffer<T, D>, Error> {
        self.allocate(len, 1, NO_WAIT)
    }

    /// As [`alloc`](Self::alloc), and queues a fill with zeros on the lane's stream.
    ///
    /// # Errors
    /// During a capture, also for a type such as `bool` that has invalid bit patterns: the buffer
    /// could be read before any replay has filled it.
    pub fn alloc_zeros<T: DeviceRepr + ValidAsZeroBits>(
        &self,
        len: usize,
    ) -> Result<Buffer<T, D>, Error> {
        let mut buffer = self.allocate(len, 1, NO_WAIT)?;
        if has_invalid_patterns::<T>()
            && buffer.extent().is_capturing(&mut Target::new(&**self.stream()))?
        {
            return Err(Error::Invalid(
                "a capture cannot zero a type with invalid bit patterns, such as `bool`: allocate it before the capture, or use `u8`",
            ));
        }
        buffer.zero(self.stream()).map(|()| buffer)
    }

    /// As [`alloc`](Self::alloc), at a multiple of `align` bytes, a power of two up to 1 TiB.
    pub fn alloc_aligned<T: Plain>(&self, len: usize, align: u64) -> Result<Buffer<T, D>, Error> {
        if !align.is_power_of_two() || align > MAX_ALIGN {
            return Err(Error::Invalid("an alignment must be a power of two, of at most 1 TiB"));
        }
        self.allocate(len, align, NO_WAIT)
    }

    /// As [`alloc`](Self::alloc), from the lane's own memory or not at all. It waits for no other
    /// thread, and takes back the lane's freed buffers that other streams have finished with.
    ///
    /// Other lanes may take this one's free memory: [`reserve`](Self::reserve) keeps it.
    ///
    /// # Errors
    /// [`Error::WouldBlock`] where `alloc` would miss.
    #[inline(always)]
    pub fn try_alloc<T: Plain>(&self, len: usize) -> Result<Buffer<T, D>, Error> {
        self.allocate(len, 1, Effort::NoLock)
    }

    /// As [`alloc`](Self::alloc), from memory that is mapped already: the lane's, the pool's, or what the
    /// pool's family has free. It may take locks and queue a wait on the GPU. It never has the driver create,
    /// map or release memory, and calls no [recall handler](crate::Builder::on_recall). The one exception is a sibling
    /// whose last handle another thread drops while this call is looking in it: that pool then ends on this thread.
    ///
    /// # Errors
    /// [`Error::OutOfMemory`], with [`Limit::NotReady`](crate::Limit::NotReady) if the pool may still grow.
    /// [`Pool::keep_ready`] prevents that.
    #[inline(always)]
    pub fn alloc_ready<T: Plain>(&self, len: usize) -> Result<Buffer<T, D>, Error> {
        self.allocate(len, 1, Effort::Ready)
    }

    /// As [`alloc`](Self::alloc), and blocks for up to `limit` while the memory is only pending.
    pub fn alloc_wait<T: Plain>(&self, len: usize, limit: Duration) -> Result<Buffer<T, D>, Error> {
        self.allocate(len, 1, Effort::Wait(limit))
    }

    /// As [`alloc`](Self::alloc), for a pinned, managed or host pool: the host can use the buffer.
    pub fn alloc_host<T: Plain>(&self, len: usize) -> Result<HostBuffer<T, D>, Error> {
        check_host_visible(self.open.pool())?;
        self.alloc(len)?.into_host().map_err(|(_, error)| error)
    }

    /// Allocates a buffer that another process can open. It is a driver allocation of its own, in
    /// multiples of 2 MiB, and counts against the budget. Reclaiming it waits for the device.
    pub fn alloc_exportable<T: Plain>(&self, len: usize) -> Result<Buffer<T, D>, Error> {
        let block =
            self.allocate_slowly(len, size_of::<T>(), ALIGN, Placement::Exportable, NO_WAIT)?;
        Ok(Buffer::new(block, len))
    }

    /// Allocates `len` elements that can grow in place to `max_len`. The buffer has whole pages,
    /// and only as many as its length needs. They stay in the pool when it is dropped.
    pub fn alloc_growable<T: Plain>(
        &self,
        len: usize,
        max_len: usize,
    ) -> Result<Growable<T, D>, Error> {
        if len > max_len {
            return Err(Error::Invalid("a growable buffer's length is past its maximum"));
        }
        let max_bytes = bytes_of(max_len, size_of::<T>())?;
        let placement = Placement::Growable { max_bytes, kind: ViewKind::Growable };
        let block = self.allocate_slowly(len, size_of::<T>(), ALIGN, placement, NO_WAIT)?;
        Ok(Growable::new(Buffer::new(block, len), max_len))
    }

    /// Addresses for `len` elements, with no memory under them, for a resizable slab.
    pub(super) fn alloc_sparse<T>(&self, len: usize) -> Result<Buffer<T, D>, Error> {
        let max_bytes = bytes_of(len, size_of::<T>())?;
        let placement = Placement::Growable { max_bytes, kind: ViewKind::Sparse };
        let block = self.allocate_slowly(0, size_of::<T>(), ALIGN, placement, NO_WAIT)?;
        // A trim puts this stream behind the slab's uses. On the host those have ended when they return.
        if !self.open.pool().driver.capabilities().synchronous {
            self.open.pool().locked(|pool| pool.shared.streams.open_relay(pool.scope))?;
        }
        Ok(Buffer::new(block, len))
    }

    #[inline(always)]
    fn allocate<T>(&self, len: usize, align: u64, effort: Effort) -> Result<Buffer<T, D>, Error> {
        let align = align.max(align_of::<T>() as u64).max(ALIGN);
        if let Some(bytes) = (len as u64).checked_mul(size_of::<T>() as u64)
            && align == ALIGN
            && let Some(block) = self.open.take(bytes, &self.label)
        {
            return Ok(Buffer::new(block, len));
        }
        self.allocate_slowly(len, size_of::<T>(), align, Placement::Heap, effort)
            .map(|block| Buffer::new(block, len))
    }

    /// Whether the lane's own heap may serve a request that has left the warm path.
    fn may_use_heap(&self) -> bool {
        let (lane, shared) = (self.lane(), self.open.pool());
        if !lane.takes_slow_path() {
            return true;
        }
        let may = shared.config.checking == Checking::Off
            && !lane.is_paused()
            && shared.driver.is_eager(lane.stream());
        if may && self.history.has_group.get() == 0 && !shared.needs_slow_path() {
            lane.leave_slow_path(|| shared.needs_slow_path());
        }
        may
    }

    #[cold]
    #[inline(never)]
    fn allocate_slowly(
        &self,
        count: usize,
        element_bytes: usize,
        align: u64,
        placement: Placement,
        effort: Effort,
    ) -> Result<HeldBlock<D>, Error> {
        let bytes = bytes_of(count, element_bytes)?;
        self.open.pool().check_awake()?;
        if bytes == 0 && !matches!(placement, Placement::Growable { .. }) {
            return Ok(self.open.take_empty(align));
        }
        let mut begins_turn = false;
        while placement == Placement::Heap && self.may_use_heap() {
            let taken = self.take_from_heap(bytes, align, effort);
            if let Some(block) = taken.block {
                return Ok(block);
            } else if !taken.should_retry {
                begins_turn = taken.begins_turn;
                break;
            }
            // A miss of its own would send the other threads to theirs in turn, without end.
            self.open.pool().with_state(|_| ())?;
        }
        let effort = &match effort {
            Effort::NoLock => return Err(Error::WouldBlock),
            Effort::Ready => retry::Effort { manner: Manner::Ready, ..retry::Effort::ONCE },
            Effort::Wait(patience) => retry::Effort { patience, ..retry::Effort::ONCE },
        };
        let wanted =
            Wanted { bytes, align, placement, label: self.label, group: self.group, begins_turn };
        persist(self.lane().core(), bytes, effort, |pool| {
            miss::serve(&mut Miss::begin(pool)?, &self.open, &wanted)
        })
    }

    /// Allocates from the lane's own heap, and keeps its quarantine moving.
    fn take_from_heap(&self, bytes: u64, align: u64, effort: Effort) -> Taken<D, Shared<D>> {
        let may_wait = !matches!(effort, Effort::NoLock);
        let take = || self.open.take_slowly(bytes, align, self.label, may_wait);
        let first = take();
        if !first.should_reclaim {
            return first;
        }
        let (shared, batch) = (self.open.pool(), reclaim::reclaim_own(self.open.lane()));
        let taken = if first.block.is_some() { first } else { take() };
        let pace = || self.history.pace.try_lock().ok();
        let hole = pace().and_then(|mut pace| pace.note_batch(batch, shared.config.tuning));
        if let Some(hole) = hole
            && matches!(effort, Effort::Wait(_))
            && taken.block.is_some()
        {
            let added =
                shared.attempt(|pool| miss::lengthen(&mut Miss::begin(pool)?, &self.open, hole));
            if let Some(mut pace) = pace() {
                pace.note_lengthening(added.unwrap_or(false));
            }
        }
        taken
    }

    /// A [`Launch`] of `kernel` on its stream. Unlike [`Launch::new`], this serves the simulated device too.
    pub fn launch_builder<'a>(&'a self, kernel: &'a D::Kernel) -> Launch<'a, D>
    where
        D: Launcher,
    {
        Launch::on(&**self.stream(), kernel)
    }

    /// Sets aside `bytes` of the pool, in use or free, that no other lane can take from this one.
    /// It replaces any earlier reservation, and ends with the lane. Growable and exportable buffers
    /// do not draw on it.
    pub fn reserve(&self, bytes: u64) -> Result<(), Error> {
        request(self.open.pool(), &retry::Effort::ONCE, |pool| {
            miss::reserve(&mut Miss::begin(pool)?, &self.open, bytes)
        })
    }

    /// Labels the buffers that this handle allocates from now on. A clone starts with the same label.
    pub fn set_label(&mut self, label: Label) {
        self.label = label.0;
    }

    /// As [`capture_in`](Self::capture_in), for captures that the caller begins and launches itself.
    /// Has those that are captured from now on share their scratch memory with the rest of
    /// `group`, or with no other graph. A group's graphs share best if captured on one stream.
    ///
    /// # Safety
    /// The group must be this pool's, and its graphs must never run at the same time. A buffer
    /// allocated during one's capture keeps its contents only until another of them is launched.
    pub unsafe fn set_graph_group(&mut self, group: Option<GraphGroup>) {
        self.group = group;
        self.history.has_group.set(group.is_some().into());
        self.lane().enter_slow_path();
    }

    /// Its figures since it was opened. What it allocates during a capture counts only in the pool's.
    pub fn stats(&self) -> Stats {
        self.lane().refresh();
        lane_stats(self.lane().core()).since(self.history.start)
    }
}

impl<D: Driver> Clone for Lane<D> {
    fn clone(&self) -> Self {
        let (history, owner) = (self.history.clone(), self.owner.clone());
        Self { open: self.open.clone(), history, owner, ..*self }
    }
}

impl<D: Driver> std::fmt::Debug for Lane<D> {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        let stream = self.lane().logged_handle();
        f.debug_struct("Lane")
            .field("pool", &self.open.pool().config.name)
            .field("stream", &stream)
            .finish()
    }
}
