//! Blocks that another stream works on, and their way back.

use std::fmt;
use std::marker::PhantomData;

use super::ledger::Shelf;
use super::{Batch, Slab};
use crate::Error;
use crate::driver::{Cuda, Driver, Scope, StreamRef};
use crate::pool::{add_borrowers, lend_to_stream};
use crate::stream::{AtomicFence, Progress, SharedSet, StreamId, User, Waiter};

/// A slab's record of its loans.
pub(super) struct Loans {
    /// The blocks of dropped loans, until their streams are seen to be done with them.
    pending: Shelf,
    /// For each pending block, the fence that it waits for. `pending` orders them.
    fences: Box<[AtomicFence]>,
    /// Every stream that has had a loan, even a leaked one. Only the slab's drop reads it.
    borrowers: SharedSet,
}

impl Loans {
    pub(super) fn new(blocks: u32) -> Self {
        let fences = (0..blocks).map(|_| AtomicFence::default()).collect();
        Self { pending: Shelf::default(), fences, borrowers: SharedSet::default() }
    }
}

fn check_not_capturing<D: Driver>(driver: &D, stream: &D::Stream) -> Result<(), Error> {
    if driver.is_eager(stream) { Ok(()) } else { Err(Error::Capturing) }
}

/// A batch that one stream works on while the slab's other users go on.
///
/// Dropping it is lock-free and calls no driver. Its blocks become free once the work queued on its
/// stream before the drop has finished, which one event shows.
///
/// It stays on its thread, since a per-thread stream is another stream elsewhere.
#[must_use = "dropping a loan gives up its blocks"]
pub struct Loan<'a, T, D: Driver = Cuda> {
    slab: &'a Slab<T, D>,
    stream: &'a D::Stream,
    borrower: StreamId,
    batch: Batch,
    on_one_thread: PhantomData<*const ()>,
}

impl<T, D: Driver> Slab<T, D> {
    /// Moves the blocks of `batch` into a loan to `stream`, which is put behind the slab's uses so
    /// far. Later uses of the slab do not wait for it.
    ///
    /// ```
    /// use cupool::sim::Sim;
    /// use cupool::{Pool, Slab};
    ///
    /// let sim = Sim::new(1 << 30);
    /// let (compute, transfer) = (sim.stream(), sim.stream());
    /// let pool = Pool::builder(sim).build()?;
    /// let slab = Slab::<u8, _>::new(&pool.lane(&compute)?, 2, 4096)?;
    /// let _lane = pool.lane(&transfer)?;
    ///
    /// let loan = slab.lend(&mut slab.take_batch(2).unwrap(), &transfer)?;
    /// for index in loan.blocks().indices() {
    ///     transfer.read(loan.address()? + 4096 * u64::from(index), 4096);
    /// }
    /// drop(loan);
    /// transfer.synchronize();
    /// assert!(slab.take_batch(2).is_some());
    /// # Ok::<(), cupool::Error>(())
    /// ```
    ///
    /// # Errors
    /// If the batch is of another slab, or if the stream has no lane or is capturing. The batch
    /// then keeps its blocks.
    pub fn lend<'a>(
        &'a self,
        batch: &mut Batch,
        stream: &'a D::Stream,
    ) -> Result<Loan<'a, T, D>, Error> {
        if batch.0.as_ref().is_some_and(|chain| !self.owner.owns(chain)) {
            return Err(Error::Invalid("the batch is of another slab"));
        }
        let extent = self.extent();
        let borrower = lend_to_stream(extent.lane, extent.block, stream)?;
        self.loans.borrowers.insert(borrower);
        Ok(Loan {
            slab: self,
            stream,
            borrower,
            batch: std::mem::take(batch),
            on_one_thread: PhantomData,
        })
    }

    /// Whether, a moment ago, blocks of dropped loans were waiting for their streams.
    pub fn has_pending(&self) -> bool {
        !self.loans.pending.is_empty()
    }

    /// Frees the pending blocks whose streams are done with them, and returns their number.
    ///
    /// It asks the driver under the lock of each such stream, and waits for no work. Meanwhile other
    /// threads do not see the blocks that it is looking at.
    pub fn reclaim(&self) -> Result<usize, Error> {
        if !self.has_pending() {
            return Ok(0);
        }
        let (mut blocks, mut freed) = (self.take_pending(), 0);
        let shared = self.extent().lane.core().pool();
        let has_finished = |fence| {
            Ok(shared.streams.has_passed(fence)
                || shared.streams.progress(&Scope::enter(&shared.driver)?, fence)?
                    == Progress::Finished)
        };
        let mut verdict = Ok(false);
        let (mut asked, mut failure) = (None, None);
        while let Some(block) = blocks.pop_front() {
            // A loan's blocks lie side by side and share a fence, so the driver is asked once.
            let fence = self.loans.fences[block.index() as usize].get();
            if asked.replace(fence) != Some(fence) {
                verdict = has_finished(fence);
                failure = failure.or(verdict.err());
            }
            match verdict {
                Ok(true) => freed += 1,
                _ => self.loans.pending.put(block.0),
            }
        }
        failure.map_or(Ok(freed), Err)
    }

    fn take_pending(&self) -> Batch {
        // SAFETY: only loans put blocks there, and `lend` has checked that they are this slab's.
        Batch(unsafe { self.loans.pending.clear(&self.owner) })
    }
}

impl<T, D: Driver> Drop for Slab<T, D> {
    fn drop(&mut self) {
        drop(self.take_pending());
        let (extent, borrowers) = (self.extent(), self.loans.borrowers.get());
        if !borrowers.is_empty() {
            add_borrowers(extent.lane, extent.block, borrowers);
        }
    }
}

impl<T, D: Driver> Loan<'_, T, D> {
    /// The blocks that its stream may read and write.
    pub fn blocks(&self) -> &Batch {
        &self.batch
    }

    /// The address of the slab's block 0, for work on the loan's blocks and stream. Queue the work
    /// before the loan ends, and ask again for each later use.
    ///
    /// # Errors
    /// If the stream is capturing: a replay would touch the blocks after their return.
    pub fn address(&self) -> Result<u64, Error> {
        let extent = self.slab.extent();
        check_not_capturing(extent.lane.driver(), self.stream).map(|()| extent.address)
    }

    /// Takes the blocks back with their contents, as a swap-in needs. The slab's own stream, and so
    /// every later use of the slab, is put behind the loan's work.
    ///
    /// # Errors
    /// If the slab's stream is capturing. The loan then keeps its blocks.
    pub fn recall(&mut self) -> Result<Batch, Error> {
        let (shared, home) = (self.slab.extent().lane.core().pool(), self.slab.buffer.stream());
        shared.check_not_forked()?;
        check_not_capturing(&shared.driver, home)?;
        let waiter = Waiter::local(StreamRef::locate(&shared.driver, home).0, User::Unknown);
        shared.streams.put_behind(&shared.driver, &waiter, self.borrower.into())?;
        self.slab.address_mut(home)?;
        Ok(std::mem::take(&mut self.batch))
    }
}

impl<T, D: Driver> Drop for Loan<'_, T, D> {
    fn drop(&mut self) {
        let (loans, fence) =
            (&self.slab.loans, self.slab.extent().lane.pool().streams.fence(self.borrower));
        self.batch.indices().for_each(|index| loans.fences[index as usize].set(fence));
        if let Some(chain) = self.batch.0.take() {
            loans.pending.put(chain);
        }
    }
}

impl<T, D: Driver> fmt::Debug for Loan<'_, T, D> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Loan").field(&self.batch).finish()
    }
}
