//! Loans of the slabs' blocks, which last from step to step.

use std::sync::Arc;

use cupool::Error;
use cupool::driver::RawStream;
use cupool::sim::{Sim, SimStream};
use cupool::slab::{Loan, SharedBlock};

use super::slabs::{Cache, Contents, PINNED, Paged, ROOT};
use super::{LEGACY, World, note};
use crate::input::Input;

pub struct Lent {
    pub loan: Loan<u8, Sim>,
    queue: Arc<SimStream>,
    /// The slab's, once the loan has given it.
    address: Option<u64>,
}

impl Lent {
    fn indices(&self) -> impl Iterator<Item = u32> {
        self.loan.blocks().indices().chain(self.loan.shared_blocks().iter().map(SharedBlock::index))
    }

    fn work(&mut self, contents: &mut Contents, tag: u8) -> Result<(), Error> {
        let address = *self.address.insert(self.loan.address()?);
        contents.read(&self.queue, address, self.indices());
        contents.rewrite(&self.queue, address, self.loan.blocks(), tag);
        Ok(())
    }
}

impl Cache {
    /// Lends the newest batch, or all the shared blocks.
    fn borrow(&mut self, queue: &Arc<SimStream>, is_shared: bool) -> Result<Lent, Error> {
        let loan = match self.batches.last_mut() {
            Some(batch) if !is_shared || self.shared.is_empty() => self.slab.lend(batch, queue)?,
            _ => self.slab.lend_shared(self.shared.clone(), queue)?,
        };
        self.batches.retain(|batch| !batch.is_empty());
        Ok(Lent { loan, queue: Arc::clone(queue), address: None })
    }

    pub fn lend(
        &mut self,
        queue: &Arc<SimStream>,
        tag: u8,
        input: &mut Input,
    ) -> Result<(), Error> {
        let mut lent = self.borrow(queue, input.one_in(2))?;
        lent.work(&mut self.contents, tag)?;
        match input.below(4) {
            0 => drop(lent),
            1 => self.batches.push(lent.loan.recall()?),
            _ => self.loans.push(lent),
        }
        self.batches.retain(|batch| !batch.is_empty());
        Ok(())
    }
}

impl Paged {
    /// Copies blocks of one slab into new ones of the other, as loans.
    pub fn swap(
        &mut self,
        side: usize,
        queue: &Arc<SimStream>,
        input: &mut Input,
    ) -> Result<(), Error> {
        let [source, target] = self.caches.get_disjoint_mut([side, ROOT + PINNED - side]).unwrap();
        let mut from = source.borrow(queue, input.one_in(2))?;
        let Some(batch) = target.slab.take_batch(from.indices().count() as u32) else {
            target.batches.clear();
            return Ok(());
        };
        target.batches.push(batch);
        let mut to = target.borrow(queue, false)?;
        let result = to.loan.copy_from(&mut from.loan);
        target.contents.note_copy(
            to.loan.blocks(),
            source.contents.tags_of(from.indices()),
            &result,
        );
        source.loans.extend(Some(from).filter(|_| input.one_in(4)));
        target.loans.push(to);
        result
    }
}

impl World {
    pub(super) fn may_refuse_loan(&self, error: Error) -> bool {
        match error {
            Error::Asleep => self.is_asleep(0),
            // A loan takes a driver that cannot say for one that is capturing.
            Error::Capturing if self.has_fault_struck() => true,
            // The slab may be on the legacy stream, which cannot wait for a loan during some captures.
            _ => error == Error::Capturing && !self.takes_work(LEGACY),
        }
    }

    /// Goes on with a loan, or ends it. Its stream may be capturing by now, or be no longer the program's.
    pub(super) fn use_loan(&mut self, cache: &mut Cache, side: usize, input: &mut Input) {
        let Some(mut lent) = input.take(&mut cache.loans) else { return };
        let (choice, tag) = (input.below(16), self.next_tag());
        note!(self, "    loan step {choice} on {:?}", lent.loan);
        let result = match choice {
            0..3 if lent.queue.raw() == RawStream::LEGACY && !self.takes_work(LEGACY) => Ok(()),
            0..3 => lent.work(&mut cache.contents, tag),
            3..6 => lent.loan.mark(),
            6..10 => self.poll_loan(&mut lent, &mut cache.contents, side, choice == 6),
            10..13 => lent.loan.recall().map(|batch| cache.batches.push(batch)),
            13 => return std::thread::spawn(move || drop(lent)).join().unwrap(),
            _ => return,
        };
        self.expect(result, |error| self.may_refuse_loan(error));
        cache.batches.retain(|batch| !batch.is_empty());
        cache.loans.extend(Some(lent).filter(|lent| lent.indices().count() > 0));
    }

    /// The blocks of a loan that is said to be ready are written with no wait, which the device judges.
    fn poll_loan(
        &mut self,
        lent: &mut Lent,
        contents: &mut Contents,
        side: usize,
        settles: bool,
    ) -> Result<(), Error> {
        let must_be_ready = settles && self.settle();
        let is_ready = lent.loan.is_ready()?;
        assert!(is_ready || !must_be_ready || self.has_fault_struck(), "a loan is never ready");
        if let Some(address) = lent.address
            && is_ready
            && (side == PINNED || !self.is_asleep(0))
        {
            // The address may have been taken before a sleep, and so this waits for the copies of the wake.
            if side != PINNED {
                self.members[0].pool.wake()?;
            }
            let tag = self.next_tag();
            contents.rewrite(&self.probe, address, lent.loan.blocks(), tag);
            self.probe.synchronize();
        }
        Ok(())
    }
}
