//! The two things that keep a lane and its pool alive: an open lane's handle, and a block that is out.

use std::marker::PhantomData;
use std::mem::ManuallyDrop;
use std::ops::Deref;
use std::ptr::NonNull;
use std::sync::Arc;

use super::{Heaps, LaneCore, PoolOfLanes};
use crate::arena::Shortage;
use crate::block::{ALIGN, BlockId, OwnedBlock};
use crate::driver::Driver;
use crate::meter::Action;
use crate::stream::StreamId;
use crate::sync::{Caller, Kept};

/// How many remote frees one allocation takes back, and then how many more before it misses.
const FIRST_DRAIN: usize = 4;
const SECOND_DRAIN: usize = 64;
/// The spare records that a heap takes when it runs out.
const SPARE_RECORDS: usize = 8;

/// A lane that is borrowed through its handle or one of its buffers, and so keeps its stream.
pub(crate) struct LaneRef<'a, D: Driver, P>(&'a LaneCore<D, P>);

impl<D: Driver, P> Clone for LaneRef<'_, D, P> {
    fn clone(&self) -> Self {
        *self
    }
}

impl<D: Driver, P> Copy for LaneRef<'_, D, P> {}

impl<'a, D: Driver, P: PoolOfLanes<D>> LaneRef<'a, D, P> {
    #[inline(always)]
    pub(crate) fn core(self) -> &'a LaneCore<D, P> {
        self.0
    }

    pub(crate) fn stream(self) -> &'a Arc<D::Stream> {
        // SAFETY: the handle or the buffer is borrowed for `'a`.
        unsafe { &self.0.stream().0 }
    }

    pub(crate) fn stream_id(self) -> StreamId {
        // SAFETY: as in `stream`.
        unsafe { self.0.stream().1 }
    }
}

impl<D: Driver, P> Deref for LaneRef<'_, D, P> {
    type Target = LaneCore<D, P>;

    #[inline(always)]
    fn deref(&self) -> &Self::Target {
        self.0
    }
}

/// A handle of an open lane. Dropping the last one closes the lane.
pub(crate) struct OpenLane<D: Driver, P: PoolOfLanes<D>> {
    core: NonNull<LaneCore<D, P>>,
    pool: Kept<P>,
}

/// A block that a lane has handed out. Dropping it frees the block. That is lock-free and calls no
/// driver, unless the block held the pool's last reference.
pub(crate) struct Held<D: Driver, P: PoolOfLanes<D>>(RawHeld<D, P>, PhantomData<OwnedBlock>);

/// What came of an allocation on the slow path.
pub(crate) struct Taken<D: Driver, P: PoolOfLanes<D>> {
    pub(crate) block: Option<Held<D, P>>,
    /// Whether the quarantine has a batch to fence, or may hold the memory that was lacking.
    pub(crate) should_reclaim: bool,
    /// Whether the heap was not tried, since the allocation begins a turn and so must miss.
    pub(crate) begins_turn: bool,
    /// Whether the heap was not tried, since another handle's miss is at work on it.
    pub(crate) should_retry: bool,
}

impl<D: Driver, P: PoolOfLanes<D>> Taken<D, P> {
    const NOTHING: Self =
        Self { block: None, should_reclaim: false, begins_turn: false, should_retry: false };
}

/// What a [`Held`] consists of. It owns nothing.
pub(crate) struct RawHeld<D: Driver, P> {
    core: NonNull<LaneCore<D, P>>,
    address: u64,
    block: BlockId,
}

// SAFETY: the lane is `Sync`, and `pool` keeps it alive.
unsafe impl<D: Driver, P: PoolOfLanes<D> + Send + Sync> Send for OpenLane<D, P> {}
// SAFETY: as for `Send`.
unsafe impl<D: Driver, P: PoolOfLanes<D> + Send + Sync> Sync for OpenLane<D, P> {}
// SAFETY: the lane is `Sync`, and is reached only through a `Held`, which keeps it alive.
unsafe impl<D: Driver, P: Send + Sync> Send for RawHeld<D, P> {}
// SAFETY: as for `Send`.
unsafe impl<D: Driver, P: Send + Sync> Sync for RawHeld<D, P> {}

impl<D: Driver, P: PoolOfLanes<D>> OpenLane<D, P> {
    /// Opens a lane, unless it is open.
    pub(crate) fn new(core: &LaneCore<D, P>) -> Option<Self> {
        let pool = core.pool().keep();
        core.set_closed(false).then(|| {
            core.add_handle();
            Self { core: core.into(), pool }
        })
    }

    #[inline(always)]
    pub(crate) fn lane(&self) -> LaneRef<'_, D, P> {
        // SAFETY: `pool` keeps it alive.
        LaneRef(unsafe { self.core.as_ref() })
    }

    pub(crate) fn pool(&self) -> &Kept<P> {
        &self.pool
    }

    /// The warm allocation. It is lock-free and does bounded work, and gives `None` for anything unusual.
    #[inline(always)]
    pub(crate) fn take(&self, bytes: u64, label: &u64) -> Option<Held<D, P>> {
        let core = self.lane().0;
        // This is zero for no bytes and for too many to round. Any other size that is too large finds no block.
        let block_bytes = bytes.wrapping_add(ALIGN - 1) & !(ALIGN - 1);
        if block_bytes == 0 || !core.remote_frees().is_empty() {
            return None;
        }
        let mut heaps = core.claim().try_take_over()?;
        let block = heaps.allocate(block_bytes, ALIGN, None).ok()?;
        Some(Held::count(core, &mut heaps, block, bytes, block_bytes, *label))
    }

    /// As `take`, for a valid size at any alignment. It also takes back remote frees, and gets more
    /// records. If it `may_wait`, it waits for another thread's hold on the claim.
    pub(crate) fn take_slowly(
        &self,
        bytes: u64,
        align: u64,
        label: u64,
        may_wait: bool,
    ) -> Taken<D, P> {
        let (core, block_bytes) = (self.lane().0, bytes.next_multiple_of(ALIGN));
        let wait = || (may_wait && !core.pool().is_forked()).then(|| core.claim().take_next());
        let Some(mut heaps) = core.claim().try_take().or_else(wait) else {
            return Taken::NOTHING;
        };
        if core.is_being_served(&heaps) {
            return Taken { should_retry: may_wait, ..Taken::NOTHING };
        }
        if heaps.begins_turn(block_bytes) && may_wait {
            return Taken { begins_turn: true, ..Taken::NOTHING };
        }
        // All frees of a lane on the slow path are remote, and merging them late would scatter its blocks.
        core.drain(&mut heaps, if core.takes_slow_path() { SECOND_DRAIN } else { FIRST_DRAIN });
        let mut round = 0;
        let block = loop {
            let shelved =
                (align == ALIGN).then(|| heaps.reuse_shelved(core.records(), block_bytes));
            let block =
                shelved.flatten().map_or_else(|| heaps.allocate(block_bytes, align, None), Ok);
            match (block, round) {
                (Err(_), 0) => core.drain(&mut heaps, SECOND_DRAIN),
                (Err(Shortage::Nodes), 1) => heaps.stock(block_bytes, SPARE_RECORDS, false),
                (block, _) => break block,
            }
            round += 1;
        };
        // A miss would move memory off the shelf, or between the lane's heaps. A caller that cannot miss uses
        // the memory where it is.
        let block = block.or_else(|shortage| {
            if may_wait || shortage != Shortage::Bytes {
                return Err(shortage);
            }
            heaps.merge_shelved(core.records());
            let own = heaps.class_of(block_bytes);
            let mut take_from = |class| {
                heaps.heap_mut(class).stock(SPARE_RECORDS, false);
                heaps.allocate_in(class, block_bytes, align, None)
            };
            take_from(own).or_else(|_| take_from(own.other()))
        });
        let held =
            block.ok().map(|block| Held::count(core, &mut heaps, block, bytes, block_bytes, label));
        let quarantine = heaps.quarantine();
        let should_reclaim = quarantine.is_due() || (held.is_none() && quarantine.is_waiting());
        core.resume(heaps);
        Taken {
            block: held.inspect(|held| held.log_allocation(bytes)),
            should_reclaim,
            ..Taken::NOTHING
        }
    }

    /// A buffer of no bytes. Like a dangling pointer, its address is aligned and never used.
    pub(crate) fn take_empty(&self, align: u64) -> Held<D, P> {
        self.lane().add_empty_buffer();
        Held(RawHeld { core: self.core, address: align, block: BlockId::EMPTY }, PhantomData)
    }

    /// Runs a miss, whose caller has the pool's lock. The lane's free blocks stay as the miss finds
    /// them: frees are remote meanwhile, and its other handles allocate nothing.
    pub(crate) fn while_served<R>(&self, miss: impl FnOnce() -> R) -> R {
        /// Lets the lane go on, even if the miss panics.
        struct Served<'a, D: Driver, P: PoolOfLanes<D>>(LaneRef<'a, D, P>);
        impl<D: Driver, P: PoolOfLanes<D>> Drop for Served<'_, D, P> {
            fn drop(&mut self) {
                self.0.set_being_served(false);
                if let Some(heaps) = self.0.claim().try_take() {
                    self.0.resume(heaps);
                }
            }
        }
        let served = Served(self.lane());
        served.0.set_being_served(true);
        served.0.exclude_frees();
        miss()
    }
}

impl<D: Driver, P: PoolOfLanes<D>> Clone for OpenLane<D, P> {
    fn clone(&self) -> Self {
        self.lane().add_handle();
        Self { core: self.core, pool: self.pool.clone() }
    }
}

impl<D: Driver, P: PoolOfLanes<D>> Drop for OpenLane<D, P> {
    fn drop(&mut self) {
        if self.pool.is_forked() {
            // The lane stays open, so its buffers have no references, and the pool must outlive them.
            return self.pool.add_references(1);
        }
        if self.lane().remove_handle() {
            self.lane().set_closed(true);
            P::lane_closed(&self.pool, self.lane().id());
        }
    }
}

impl<D: Driver, P: PoolOfLanes<D>> Held<D, P> {
    /// Makes a buffer of a block that a miss has found for a lane, which may be closed.
    pub(crate) fn new(
        core: &LaneCore<D, P>,
        block: OwnedBlock,
        address: u64,
        bytes: u64,
        label: u64,
    ) -> Self {
        let block_bytes = core.records().get(block.id()).bytes();
        let mut held = core.edit(|heaps| {
            if core.is_closed(heaps) {
                core.pool().add_references(1);
            }
            Self::count(core, heaps, block, bytes, block_bytes, label)
        });
        held.0.address = address;
        held.log_allocation(bytes);
        held
    }

    /// Also keeps the buffer's address, for the row of its free.
    fn log_allocation(&self, bytes: u64) {
        if self.lane().is_recorded() {
            self.lane().records().table().uses(self.id()).set_address(self.address());
            self.lane().log(Action::Allocate, self.address(), bytes);
        }
    }

    #[inline(always)]
    fn count(
        core: &LaneCore<D, P>,
        heaps: &mut Heaps,
        block: OwnedBlock,
        bytes: u64,
        block_bytes: u64,
        label: u64,
    ) -> Self {
        let record = core.records().get(block.id());
        record.begin(bytes, label);
        core.count_out(heaps);
        core.counters().count_allocation(bytes, block_bytes);
        Self(
            RawHeld { core: core.into(), address: record.range().start, block: block.id() },
            PhantomData,
        )
    }

    #[inline(always)]
    pub(crate) fn lane(&self) -> LaneRef<'_, D, P> {
        // SAFETY: a block keeps its lane.
        LaneRef(unsafe { self.0.core.as_ref() })
    }

    #[inline(always)]
    pub(crate) fn id(&self) -> BlockId {
        self.0.block
    }

    #[inline(always)]
    pub(crate) fn address(&self) -> u64 {
        self.0.address
    }

    /// Lends its ownership of the block, as growing it needs.
    pub(crate) fn with_block<R>(
        &mut self,
        work: impl FnOnce(LaneRef<D, P>, &OwnedBlock) -> R,
    ) -> R {
        // SAFETY: the token is only lent, while this value is borrowed mutably.
        work(self.lane(), &unsafe { OwnedBlock::from_id(self.id()) })
    }

    pub(crate) fn into_raw(self) -> RawHeld<D, P> {
        ManuallyDrop::new(self).0
    }

    /// # Safety
    /// `raw` came from `into_raw`, and is taken back only once.
    pub(crate) unsafe fn from_raw(raw: RawHeld<D, P>) -> Self {
        Self(raw, PhantomData)
    }

    /// Gives the block up, for `from_address` to find. An empty one is dropped, and gives zero.
    pub(crate) fn into_address(self) -> u64 {
        if self.id() == BlockId::EMPTY {
            return 0;
        }
        self.lane().records().table().list_bare(self.id(), self.address(), self.lane().id().0);
        self.into_raw().address
    }

    /// # Safety
    /// If a block of this pool was given up at `address`, that happened before this call.
    pub(crate) unsafe fn from_address(pool: &P, address: u64) -> Option<Self> {
        let cores = pool.lanes().entries();
        let blocks = cores.first()?.records().table();
        let block = blocks.take_bare(address)?;
        let core = NonNull::from(&cores[blocks.uses(block).lane_number() as usize]);
        Some(Self(RawHeld { core, address, block }, PhantomData))
    }

    /// The warm free. It takes its arguments by value, so that a buffer can live in registers,
    /// and its caller as one, so that it needs no stack frame.
    ///
    /// # Safety
    /// The caller owns the block, and gives it up. The lane may be gone afterwards.
    #[inline(never)]
    unsafe fn free(pointer: NonNull<LaneCore<D, P>>, id: BlockId, caller: Caller) {
        // SAFETY: the caller's promise. A block keeps its lane until the claim is released, and
        // nothing of the lane is touched after that.
        let (core, block) = unsafe { (pointer.as_ref(), OwnedBlock::from_id(id)) };
        let record = core.records().get(id);
        if record.is_unmarked()
            && let Some(mut heaps) = core.claim().try_take_as_owner(caller)
        {
            let (requested_bytes, bytes) = (record.requested_bytes(), record.bytes());
            core.counters().count_free(requested_bytes, bytes);
            return heaps.take_back_unmarked(block, record, bytes);
        }
        // SAFETY: the caller's promise.
        unsafe { Self::free_slowly(pointer, id, caller) }
    }

    /// Frees a block that is tracked, recorded, empty or on large pages, or whose lane is another thread's or closed.
    ///
    /// # Safety
    /// As for `free`.
    #[inline(never)]
    unsafe fn free_slowly(core: NonNull<LaneCore<D, P>>, id: BlockId, caller: Caller) {
        // SAFETY: the caller's promise. A block keeps its lane until the claim is released or the
        // push is done, and nothing of the lane is touched after either.
        let (core, block) = unsafe { (core.as_ref(), OwnedBlock::from_id(id)) };
        let (pool, record, counters) =
            (core.pool().pointer(), core.records().get(id), core.counters());
        let has_reference = if id == BlockId::EMPTY {
            core.remove_empty_buffer();
            true
        } else {
            let uses = core.records().table().uses(id);
            if core.is_recorded() {
                if uses.has_graphs() {
                    core.log(Action::GraphHold, uses.address(), record.requested_bytes());
                }
                core.log(Action::Free, uses.address(), record.requested_bytes());
            }
            if record.is_tracked() && !uses.is_view_at_home() {
                counters.count_quarantined(uses.has_graphs(), record.bytes());
            }
            if let Some(mut heaps) = core.claim().try_take_as_owner(caller) {
                counters.count_free(record.requested_bytes(), record.bytes());
                heaps.take_back(core.records(), block);
                // A free calls no driver, so it sends the next allocation to fence the batch.
                return drop(if heaps.quarantine().is_due() { heaps.disown() } else { heaps });
            }
            counters.count_remote_free(record.requested_bytes(), record.bytes());
            core.remote_frees().push(core.records().links(), block)
        };
        if has_reference {
            // SAFETY: an empty buffer, and any block of a closed lane, has been given a reference.
            drop(unsafe { Kept::adopt(pool) });
        }
    }
}

impl<D: Driver, P: PoolOfLanes<D>> Drop for Held<D, P> {
    #[inline(always)]
    fn drop(&mut self) {
        // SAFETY: this value owned the block.
        unsafe { Self::free(self.0.core, self.0.block, Caller::here()) }
    }
}

impl<D: Driver, P> RawHeld<D, P> {
    pub(crate) fn address(&self) -> u64 {
        self.address
    }
}

impl<D: Driver, P> Clone for RawHeld<D, P> {
    fn clone(&self) -> Self {
        *self
    }
}

impl<D: Driver, P> Copy for RawHeld<D, P> {}
