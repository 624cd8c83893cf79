//! Equal blocks of one buffer, known by index, as a paged KV cache needs.

#[cfg(loom)]
mod bare;
mod chunks;
mod copy;
mod ledger;
mod loan;
mod pending;
mod resize;
mod resizing;
mod tokens;

use std::fmt;
use std::marker::PhantomData;
use std::sync::Arc;

#[cfg(loom)]
pub use self::bare::Bare;
use self::ledger::{Chain, Owner};
pub use self::loan::Loan;
use self::pending::Pending;
use self::resizing::Resizing;
pub use self::tokens::{Batch, Block, SharedBlock};
use super::buffer::Extent;
use crate::driver::{Cuda, Driver, Launcher, Scope};
use crate::order::add_borrowers;
use crate::pool::Shared;
use crate::stream::{Awaited, SharedSet};
use crate::{Access, Buffer, Error, KernelArg, Lane, Launch, Plain, View, ViewMut};

/// The most blocks in one slab. Each costs 40 bytes of host memory.
pub const MAX_BLOCKS: u32 = 1 << 24;

/// A buffer cut into equal blocks, which any thread takes and returns lock-free.
///
/// A block is held as a token ([`Block`], [`SharedBlock`], [`Batch`]) that knows its index and
/// returns the block when dropped. Tokens borrow nothing, use no host memory, and may outlive the
/// slab, whose memory they do not keep. A thread that collides with another spins before it tries
/// again, from under a microsecond up to some tens.
///
/// Kernels reach blocks through tables that the pool never sees, so streams and graphs are tracked
/// for the slab as a whole: pass it to each [`Launch`], or take its address for each use. A block
/// can then be returned as soon as its work is queued. Streams that use the whole slab wait for
/// each other; to let one work on some blocks beside the others, [`lend`](Self::lend) it a batch.
///
/// A slab from [`new`](Self::new) has all its blocks for life. One from [`resizable`](Self::resizable) grows and shrinks.
///
/// ```
/// use cupool::{MIB, Pool, Slab};
///
/// let pool = Pool::host().budget(MIB).build()?;
/// let slab = Slab::<f32, _>::new(&pool.host_lane()?, 4, 256)?;
/// let prefix = slab.take().unwrap().share();
/// let request = (prefix.clone(), slab.take_batch(3).unwrap());
/// assert_eq!(request.1.indices().collect::<Vec<_>>(), [1, 2, 3]);
/// assert!(slab.take().is_none());
/// std::thread::spawn(move || drop(request)).join().unwrap();
/// assert!(slab.take_batch(3).is_some());
/// # Ok::<(), cupool::Error>(())
/// ```
pub struct Slab<T, D: Driver = Cuda, Kind = Whole>(Arc<Storage<T, D>>, PhantomData<Kind>);

/// The kind of [`Slab`] that has memory for all its blocks.
#[derive(Debug)]
pub enum Whole {}

/// The kind of [`Slab`] that [`Slab::resizable`] makes.
#[derive(Debug)]
pub enum Resizable {}

/// A [`Slab`] that holds memory for about the blocks in use. See [`Slab::resizable`].
pub type ResizableSlab<T, D = Cuda> = Slab<T, D, Resizable>;

/// What a slab and its loans share.
struct Storage<T, D: Driver> {
    buffer: Buffer<T, D>,
    block_len: usize,
    owner: Owner,
    pending: Pending,
    /// Every stream that has had a loan.
    borrowers: SharedSet,
    /// Only a resizable slab has this. Its buffer has memory only where a chunk is live.
    resizing: Option<Resizing>,
}

impl<T, D: Driver> Storage<T, D> {
    fn new(
        buffer: Buffer<T, D>,
        block_len: usize,
        owner: Owner,
        resizing: Option<Resizing>,
    ) -> Self {
        let (pending, borrowers) =
            (Pending::new((buffer.len() / block_len) as u32), SharedSet::default());
        Self { buffer: buffer.with_uses_ended(), block_len, owner, pending, borrowers, resizing }
    }

    fn block_bytes(&self) -> u64 {
        self.block_len as u64 * size_of::<T>() as u64
    }

    /// What `read` finds in the free list. Unless that `is_sound`, it is from a moment when no trim had the list in hand.
    fn between_sorts<R>(&self, read: impl Fn() -> R, is_sound: impl Fn(&R) -> bool) -> R {
        self.resizing.as_ref().map_or_else(&read, |it| it.between_sorts(&read, is_sound))
    }

    /// A shared borrow does not keep other writers out, so the pool forgets none of the streams.
    fn extent(&self) -> Extent<'_, T, D> {
        self.buffer.extent().shared()
    }

    fn pool(&self) -> &Shared<D> {
        self.extent().lane.core().pool()
    }

    fn max_blocks(&self) -> u32 {
        (self.buffer.len() / self.block_len) as u32
    }

    fn check_owns(&self, batch: &Batch) -> Result<(), Error> {
        let is_own = batch.0.as_ref().is_none_or(|chain| self.owner.owns(chain));
        if is_own { Ok(()) } else { Err(Error::Invalid("the batch is of another slab")) }
    }

    fn release_pending(
        &self,
        poll: impl FnOnce(&mut dyn Iterator<Item = Awaited>) -> Result<(), Error>,
        has_finished: impl Fn(Awaited) -> bool,
    ) -> Result<usize, Error> {
        // SAFETY: only loans add blocks there, and each has checked that they are this slab's.
        unsafe { self.pending.release(&self.owner, poll, has_finished) }
    }

    /// Puts later uses of the whole buffer, and its reuse, behind the work of the loans so far.
    fn follow_borrowers(&self) {
        let (extent, borrowers) = (self.extent(), self.borrowers.get());
        if !borrowers.is_empty() {
            add_borrowers(extent.lane, extent.block, borrowers);
        }
    }
}

impl<T, D: Driver> Drop for Storage<T, D> {
    fn drop(&mut self) {
        // With the slab gone, a token can no longer be turned into memory.
        _ = self.release_pending(|_| Ok(()), |_| true);
        self.follow_borrowers();
    }
}

fn check_shape(blocks: usize, block_len: usize) -> Result<u32, Error> {
    match u32::try_from(blocks) {
        Ok(blocks @ 1..=MAX_BLOCKS) if block_len > 0 => Ok(blocks),
        _ => Err(Error::Invalid("a slab has from 1 to 16,777,216 blocks, of at least one element")),
    }
}

impl<T: Plain, D: Driver> Slab<T, D> {
    /// Allocates `blocks` blocks of `block_len` elements, with whatever values the memory held.
    /// The lane's stream is the slab's own.
    pub fn new(lane: &Lane<D>, blocks: u32, block_len: usize) -> Result<Self, Error> {
        check_shape(blocks as usize, block_len)?;
        Self::from_buffer(lane.alloc(block_len.saturating_mul(blocks as usize))?, block_len)
    }
}

impl<T, D: Driver> Slab<T, D> {
    /// Cuts a buffer, such as a zeroed or an aligned one, into blocks of `block_len` elements.
    ///
    /// # Errors
    /// Unless it holds a whole number of blocks, from 1 to [`MAX_BLOCKS`].
    pub fn from_buffer(buffer: Buffer<T, D>, block_len: usize) -> Result<Self, Error> {
        let blocks = check_shape(buffer.len().checked_div(block_len).unwrap_or(0), block_len)?;
        if buffer.bytes() == 0 || blocks as usize * block_len != buffer.len() {
            return Err(Error::Invalid(
                "a slab's buffer must hold a whole number of blocks, which are not empty",
            ));
        }
        Ok(Self(Arc::new(Storage::new(buffer, block_len, Owner::new(blocks), None)), PhantomData))
    }

    /// A view of all the blocks, for copies and for kernels that only read.
    pub fn as_view(&self) -> View<'_, T, D> {
        View(self.0.extent())
    }

    /// A mutable view of all the blocks, whose uses come after the loans' work so far. If no loan is
    /// out, then after a write through it later uses no longer wait for the other streams that have used the slab.
    pub fn as_view_mut(&mut self) -> ViewMut<'_, T, D> {
        self.whole_mut()
    }
}

impl<T, D: Driver, Kind> Slab<T, D, Kind> {
    /// The number of blocks, free or not.
    pub fn blocks(&self) -> u32 {
        self.0.resizing.as_ref().map_or(self.0.max_blocks(), |it| it.blocks.get() as u32)
    }

    /// How many blocks were free a moment ago. This takes constant time, unless some are
    /// [pending](Self::has_pending). Then it first tries to [`reclaim`](Self::reclaim) them.
    pub fn free_blocks(&self) -> u32 {
        self.replenish();
        // During a sort the list has only the blocks that were returned meanwhile, so no count is sound.
        self.0.between_sorts(|| self.0.owner.free_blocks(), |_| false)
    }

    /// The number of elements in a block.
    pub fn block_len(&self) -> usize {
        self.0.block_len
    }

    /// Takes a free block, if there is one.
    ///
    /// This is lock-free and calls no driver, unless no block is free and some are
    /// [pending](Self::has_pending). Then it first tries to [`reclaim`](Self::reclaim) them.
    #[inline]
    pub fn take(&self) -> Option<Block> {
        self.0.owner.take(1).or_else(|| self.take_slowly(1)).map(Block)
    }

    /// As [`take`](Self::take), for exactly `count` blocks or none, in time linear in `count`.
    #[inline]
    pub fn take_batch(&self, count: u32) -> Option<Batch> {
        if count == 0 {
            return Some(Batch::new());
        }
        if count > self.0.max_blocks() {
            return None;
        }
        Some(Batch(Some(self.0.owner.take(count).or_else(|| self.take_slowly(count))?)))
    }

    #[cold]
    fn take_slowly(&self, count: u32) -> Option<Chain> {
        self.replenish();
        self.0.between_sorts(|| self.0.owner.take(count), Option::is_some)
    }

    #[cold]
    fn replenish(&self) {
        // A failure leaves the blocks pending, and `reclaim` reports it to a caller who asks.
        _ = self.reclaim();
    }

    /// Whether, a moment ago, blocks of dropped loans were waiting for their streams.
    pub fn has_pending(&self) -> bool {
        !self.0.pending.is_empty()
    }

    /// Lets go of the pending blocks whose streams are done with them, and returns their number.
    ///
    /// It polls each such stream once, under that stream's lock, and waits for no work. Meanwhile other
    /// threads do not see the blocks that it is looking at.
    pub fn reclaim(&self) -> Result<usize, Error> {
        if !self.has_pending() {
            return Ok(0);
        }
        let shared = self.0.pool();
        let unfinished = |Awaited { streams, tick }| Awaited {
            streams: shared.streams.unfinished(streams, tick),
            tick,
        };
        self.0.release_pending(
            |waits| match waits.map(unfinished).fold(Awaited::NOTHING, Awaited::and) {
                all if all.streams.is_empty() => Ok(()),
                all => shared.streams.poll(&Scope::enter(&shared.driver)?, all),
            },
            |awaited| unfinished(awaited).streams.is_empty(),
        )
    }

    /// The address of block 0, for reading on `stream`. See [`Buffer::address`].
    #[inline]
    pub fn address(&self, stream: &D::Stream) -> Result<u64, Error> {
        self.0.extent().address_for(stream, Some(Access::Read))
    }

    /// The address of block 0, for writing on `stream`. See [`Buffer::address_mut`].
    #[inline]
    pub fn address_mut(&self, stream: &D::Stream) -> Result<u64, Error> {
        self.0.extent().address_for(stream, Some(Access::Write))
    }

    /// Marks its uses on `stream` so far, as [`Buffer::mark`] does. That shortens later waits only if no loan is out.
    pub fn mark(&mut self, stream: &D::Stream) -> Result<(), Error> {
        self.whole_mut().mark(stream)
    }

    fn whole_mut(&mut self) -> ViewMut<'_, T, D> {
        let is_alone = Arc::get_mut(&mut self.0).is_some();
        if !is_alone || self.has_pending() {
            self.0.follow_borrowers();
        }
        ViewMut::new(if is_alone { self.0.buffer.extent() } else { self.0.extent() })
    }
}

/// The kernel may write the blocks that the caller holds.
impl<'a, T, D: Launcher, Kind> KernelArg<'a, D> for &'a Slab<T, D, Kind> {
    fn push_to(self, launch: &mut Launch<'a, D>) {
        ViewMut::new(self.0.extent()).push_to(launch);
    }
}

impl<T, D: Driver, Kind> fmt::Debug for Slab<T, D, Kind> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Slab")
            .field("blocks", &self.blocks())
            .field("buffer", &self.0.buffer)
            .finish()
    }
}
