//! Blocks that another stream works on.

use std::fmt;
use std::sync::Arc;
use std::thread::{self, ThreadId};

use super::{Batch, SharedBlock, Slab, Storage};
use crate::api::buffer::take_turns;
use crate::driver::{Cuda, Driver, Place, RawStream, Scope};
use crate::order::{self, Target};
use crate::stream::{StreamId, Tick};
use crate::sync::Word;
use crate::{Error, Plain};

/// Blocks that one stream works on while the slab's other users go on. It keeps the slab's memory
/// and the stream alive, and can be sent to any thread.
///
/// Dropping it is lock-free and calls no driver, unless it is the last thing that keeps the pool or
/// the stream alive. It holds its blocks until its work on that stream has finished.
#[must_use = "dropping a loan gives up its blocks"]
pub struct Loan<T, D: Driver = Cuda> {
    slab: Arc<Storage<T, D>>,
    stream: Arc<D::Stream>,
    borrower: StreamId,
    /// Whose per-thread stream it is. That handle names another queue on any other thread.
    thread: Option<ThreadId>,
    own: Batch,
    shared: Vec<SharedBlock>,
    /// A tick behind all its work, or `Tick::END` while the caller may be queueing more.
    end: Word,
}

impl<T, D: Driver, Kind> Slab<T, D, Kind> {
    /// Moves the blocks of `batch` into a loan to `stream`, which is put behind the slab's uses so
    /// far. Later uses of the slab do not wait for it.
    ///
    /// ```
    /// use cupool::sim::Sim;
    /// use cupool::{Backing, Pool, Slab};
    ///
    /// let sim = Sim::new(1 << 30);
    /// let (compute, transfer) = (sim.stream(), sim.stream());
    /// let pool = Pool::builder(sim.clone()).build()?;
    /// let pinned = pool.companion(Backing::Pinned).build()?;
    /// let cache = Slab::<u8, _>::new(&pool.lane(&compute)?, 2, 4096)?;
    /// let swap = Slab::<u8, _>::new(&pinned.lane(&transfer)?, 2, 4096)?;
    /// let _lane = pool.lane(&transfer)?;
    ///
    /// let mut victim = cache.lend(&mut cache.take_batch(2).unwrap(), &transfer)?;
    /// let mut saved = swap.lend(&mut swap.take_batch(2).unwrap(), &transfer)?;
    /// saved.copy_from(&mut victim)?;
    /// drop(victim);
    /// transfer.synchronize();
    /// assert!(saved.is_ready()? && cache.free_blocks() == 2);
    /// # Ok::<(), cupool::Error>(())
    /// ```
    ///
    /// # Errors
    /// If the batch is of another slab, or if the stream has no lane or is capturing. The legacy stream
    /// counts as capturing while a blocking stream is. The batch then keeps its blocks.
    pub fn lend(&self, batch: &mut Batch, stream: &Arc<D::Stream>) -> Result<Loan<T, D>, Error> {
        self.0.check_owns(batch)?;
        let mut loan = self.lend_shared(Vec::new(), stream)?;
        loan.own = std::mem::take(batch);
        Ok(loan)
    }

    /// As [`lend`](Self::lend), for blocks that the stream only reads, and whose other holders go on
    /// reading them. None is freed or made unique until the loan's work has finished.
    ///
    /// # Errors
    /// As for [`lend`](Self::lend). These holders of the blocks are then dropped.
    pub fn lend_shared(
        &self,
        blocks: Vec<SharedBlock>,
        stream: &Arc<D::Stream>,
    ) -> Result<Loan<T, D>, Error> {
        if !blocks.iter().all(|block| self.0.owner.owns(block.chain())) {
            return Err(Error::Invalid("a block is of another slab"));
        }
        let extent = self.0.extent();
        let borrower = order::lend_to_stream(extent.lane, extent.block, stream)?;
        self.0.borrowers.insert(borrower);
        let is_per_thread = extent.lane.driver().locate(stream).0 == RawStream::PER_THREAD;
        let loan = Loan {
            slab: self.0.clone(),
            stream: stream.clone(),
            borrower,
            thread: is_per_thread.then(|| thread::current().id()),
            own: Batch::new(),
            shared: blocks,
            end: Word::default(),
        };
        loan.end.set(Tick::END.number());
        Ok(loan)
    }
}

impl<T, D: Driver> Loan<T, D> {
    /// The blocks that its stream may read and write.
    pub fn blocks(&self) -> &Batch {
        &self.own
    }

    /// The blocks that its stream may only read.
    pub fn shared_blocks(&self) -> &[SharedBlock] {
        &self.shared
    }

    /// Allows more work on its stream, which the next `close` then covers.
    fn open(&self) -> Result<(), Error> {
        let lane = self.slab.extent().lane;
        lane.pool().check_not_forked()?;
        lane.check_awake()?;
        if self.thread.is_some_and(|thread| thread != thread::current().id()) {
            return Err(Error::Invalid("the loan is to another thread's per-thread stream"));
        } else if !lane.driver().is_eager(&self.stream) {
            return Err(Error::Capturing);
        }
        // A loan can outlast a sleep.
        order::await_block(lane.pool(), self.slab.extent().block, &self.stream)?;
        self.end.set(Tick::END.number());
        Ok(())
    }

    /// The tick behind its work, all of which is queued, since the borrow is exclusive.
    fn close(&mut self) -> Tick {
        let streams = &self.slab.pool().streams;
        let end = streams.fence_at(self.borrower, Tick::from_number(self.end.get())).tick;
        self.end.set(end.number());
        end
    }

    /// The address of the slab's block 0, for work on the loan's blocks and stream. Queue the work
    /// before the loan's next call or its end, and ask again for each later use.
    ///
    /// # Errors
    /// If the stream is capturing: a replay would touch the blocks after their return.
    pub fn address(&self) -> Result<u64, Error> {
        self.open().map(|()| self.slab.extent().address)
    }

    /// Says that its work is all queued, and records an event there. A recall, a poll and the reuse of
    /// its blocks then wait for nothing that the stream is given later.
    pub fn mark(&mut self) -> Result<(), Error> {
        self.close();
        let shared = self.slab.pool();
        shared.check_not_forked()?;
        shared.streams.mark(&Scope::enter(&shared.driver)?, self.borrower)
    }

    /// Whether its work has finished. It never blocks, and says no if another thread is in its way.
    pub fn is_ready(&mut self) -> Result<bool, Error> {
        let (end, shared) = (self.close(), self.slab.pool());
        shared.check_not_forked()?;
        order::has_finished(shared, self.borrower, end)
    }

    /// Queues a copy into each of its blocks, in order, from those of a loan to the same stream, and
    /// [marks](Self::mark) both. Between a device slab and a pinned one, this is a swap.
    ///
    /// # Errors
    /// If the two differ in their stream, or in the number or length of their blocks.
    pub fn copy_from(&mut self, source: &mut Self) -> Result<(), Error>
    where
        T: Plain,
    {
        let (to, from) = (self.slab.extent(), source.slab.extent());
        let indices = source.own.indices().chain(source.shared.iter().map(SharedBlock::index));
        self.slab.check_copy(&self.own, &source.slab, source.own.len() + source.shared.len())?;
        let driver = to.lane.driver();
        if driver.locate(&source.stream) != (driver.locate(&self.stream).0, Place::Here) {
            return Err(Error::Invalid("the two loans are to different streams"));
        }
        let awake = (to.lane.core().stay_awake()?, from.lane.core().stay_awake()?);
        self.open().and_then(|()| source.open())?;
        let turns = take_turns(to, Some(from))?;
        let copied = Target::new(&*self.stream).call(driver, |_, stream| {
            // SAFETY: both loans have put the stream behind their blocks' earlier uses, and keep later
            // ones off. Each range is within its slab.
            let queue = |copies: &_| Ok(unsafe { driver.copy_batch(copies, stream.raw()) }?);
            self.slab.for_each_batch(&self.own, &source.slab, indices, queue)
        });
        drop((awake, turns));
        // A mark that fails only makes a later wait longer.
        _ = (self.mark(), source.mark());
        copied
    }

    /// Takes back the blocks that it may write, with their contents, as a swap-in needs. Unless its work is
    /// known to have finished, the slab's own stream, and so every later use of the slab, is put behind it.
    ///
    /// # Errors
    /// If the slab's stream is capturing, in the sense of [`Slab::lend`]. The loan then keeps its blocks.
    pub fn recall(&mut self) -> Result<Batch, Error> {
        let (end, extent) = (self.close(), self.slab.extent());
        order::recall(extent.lane, extent.block, self.borrower, end)?;
        Ok(std::mem::take(&mut self.own))
    }
}

impl<T, D: Driver> Drop for Loan<T, D> {
    fn drop(&mut self) {
        let (tick, streams) = (self.close(), &self.slab.pool().streams);
        let end = streams.fence_at(self.borrower, tick);
        let (own, shared) = (std::mem::take(&mut self.own), self.shared.drain(..));
        if !streams.has_passed(end) {
            self.slab.pending.add(own, shared, end);
        }
    }
}

impl<T, D: Driver> fmt::Debug for Loan<T, D> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Loan").field(&self.own).field(&self.shared).finish()
    }
}
