//! A resizable slab in any member. What each block holds is followed for as long as the program has that block.

use std::collections::BTreeMap;
use std::ops::Range;
use std::sync::Arc;

use cupool::sim::{Sim, SimStream};
use cupool::slab::{Batch, Loan, ResizableSlab};
use cupool::{Backing, Error, Slab};

use super::members::Handles;
use super::{STREAMS, World, is_out_of_memory, note, shielded};
use crate::input::Input;

pub struct Cache {
    pub slab: ResizableSlab<u8, Sim>,
    /// No other slab of the program has the same.
    pub number: u32,
    pub address: u64,
    pub batches: Vec<Batch>,
    loans: Vec<Loan<u8, Sim>>,
    /// The tags of the blocks that the program has written since it took them.
    pub tags: BTreeMap<u32, u8>,
    /// Streams that do no work. They stand behind the uses that the pool sees, and behind the replays that it does not.
    pub uses: Arc<SimStream>,
    pub replays: Arc<SimStream>,
}

impl Cache {
    pub fn range(&self, block: u32) -> Range<u64> {
        let bytes = self.slab.block_len() as u64;
        self.address + u64::from(block) * bytes..self.address + u64::from(block + 1) * bytes
    }

    fn held(&self) -> impl Iterator<Item = u32> {
        self.batches.iter().chain(self.loans.iter().map(Loan::blocks)).flat_map(Batch::indices)
    }

    pub fn held_ranges(&self) -> impl Iterator<Item = Range<u64>> {
        self.held().map(|block| self.range(block))
    }

    /// The slab's memory, which must cover the blocks in service.
    pub fn checked_bytes(&self) -> u64 {
        let (blocks, bytes) = (self.slab.blocks(), self.slab.allocated_bytes());
        assert!(self.held().count() as u32 <= blocks && blocks <= self.slab.max_blocks());
        assert!(u64::from(blocks) * self.slab.block_len() as u64 <= bytes);
        if !self.slab.has_pending() {
            assert_eq!(self.slab.free_blocks(), blocks - self.held().count() as u32);
        }
        bytes
    }

    /// Returns a batch and trims, as a recall handler would. Says whether that has freed anything.
    pub fn shrink(&mut self) -> bool {
        let has_returned = self.batches.pop().is_some();
        self.slab.trim(0).is_ok_and(|bytes| bytes > 0) || has_returned
    }

    /// Takes blocks, whose contents are then unknown.
    fn take(&mut self, count: u32) -> Option<Batch> {
        let batch = self.slab.take_batch(count).filter(|it| !it.is_empty())?;
        batch.indices().for_each(|block| _ = self.tags.remove(&block));
        Some(batch)
    }

    /// Checks the blocks for their old tags, and writes the new one.
    fn rewrite(&mut self, queue: &SimStream, blocks: Vec<u32>, tag: u8) {
        for block in blocks {
            let (start, bytes) = (self.range(block).start, self.slab.block_len() as u64);
            self.tags.insert(block, tag).inspect(|&old| queue.check(start, bytes, old));
            queue.write(start, bytes, tag);
        }
    }

    /// Runs a use of the slab on `queue`, in order with the replays of foreign graphs.
    pub fn in_order<T>(&mut self, queue: &SimStream, work: impl FnOnce(&mut Self) -> T) -> T {
        queue.wait_for(&self.replays);
        let result = work(self);
        self.uses.wait_for(queue);
        result
    }

    fn write_all(&mut self, queue: &SimStream, tag: u8) -> Result<(), Error> {
        assert_eq!(self.slab.address_mut(queue)?, self.address, "the slab has moved");
        self.rewrite(queue, self.batches.iter().flat_map(Batch::indices).collect(), tag);
        Ok(())
    }

    /// Lends the newest batch and writes it. The loan is then dropped, recalled or kept, as `choice` says.
    fn lend(&mut self, queue: &Arc<SimStream>, tag: u8, choice: usize) -> Result<(), Error> {
        let Some(mut batch) = self.batches.pop() else { return Ok(()) };
        let mut loan = self.slab.lend(&mut batch, queue)?;
        assert_eq!(loan.address()?, self.address);
        self.rewrite(queue, loan.blocks().indices().collect(), tag);
        match choice {
            0 => drop(loan),
            1 => self.batches.push(loan.recall()?),
            _ => self.loans.push(loan),
        }
        Ok(())
    }

    /// Copies into a new block from any other block, which may be free or have no memory.
    fn copy(&mut self, queue: &SimStream, from: u32) -> Result<(), Error> {
        let is_held = self.batches.iter().flat_map(Batch::indices).any(|it| it == from);
        let may_be_lent = !is_held && (self.slab.has_pending() || !self.loans.is_empty());
        let Some(mut to) = self.take(1).filter(|_| !may_be_lent) else { return Ok(()) };
        match self.slab.copy_blocks(queue, &mut to, &self.slab, [from]) {
            Err(Error::Invalid(_)) if !is_held => return Ok(()),
            result => result?,
        }
        let tag = self.tags.get(&from).copied().filter(|_| is_held);
        self.tags.extend(to.indices().zip(tag));
        self.batches.push(to);
        Ok(())
    }
}

impl World {
    pub(super) fn use_slab(&mut self, member: usize, input: &mut Input) {
        // Most steps go to a slab that exists, so that each one has a long life.
        let has_slab = |it: &usize| self.members[*it].hoard.lock().cache.is_some();
        let choice = input.byte();
        let other = (member..self.members.len()).chain(0..member).find(has_slab);
        let member = other.filter(|_| !choice.is_multiple_of(16)).unwrap_or(member);
        let hoard = self.members[member].hoard.clone();
        let holdings = &mut *hoard.lock();
        let Some(cache) = &mut holdings.cache else {
            holdings.cache = self.make_slab(member, input);
            return;
        };
        note!(self, "in the slab of {}, with {:?}:", self.members[member].name, cache.batches);
        match choice {
            0..72 => self.reserve(member, cache, input),
            72..124 => self.trim_slab(member, cache, input),
            124..144 => {
                note!(self, "    return blocks");
                drop((input.take(&mut cache.batches), input.take(&mut cache.loans)));
            }
            144..156 => {
                let Some(batch) = cache.batches.last_mut() else { return };
                note!(self, "    keep a part of the last batch");
                let rest = batch.split_off(input.below(batch.len()));
                *batch =
                    if batch.is_empty() || input.one_in(2) { rest } else { std::mem::take(batch) };
            }
            156..252 => self.queue_on_slab(member, cache, choice, input),
            _ => {
                note!(self, "    drop it");
                holdings.cache = None;
            }
        }
    }

    fn make_slab(&mut self, member: usize, input: &mut Input) -> Option<Cache> {
        let (Handles { pool, lanes }, stream) = (self.handles(member)?, input.below(STREAMS));
        let block_bytes = self.settings.unit_bytes / 12 * input.pick(&[3, 5, 12, 17, 30]);
        let block_bytes =
            if input.one_in(3) { block_bytes.next_power_of_two() } else { block_bytes };
        // A large maximum gives large chunks.
        let max_blocks = input.pick(&[3, 7, 16, 40, 40, 1000]);
        note!(
            self,
            "make a slab of {max_blocks} x {block_bytes} in {} on stream {stream}",
            pool.name()
        );
        let made = shielded(|| Slab::resizable(&lanes[stream], max_blocks, block_bytes as usize))?;
        let is_foreseen =
            |error| matches!(error, Error::Invalid(_)) && self.settings.backing != Backing::Virtual;
        let slab = self.expect_awake(member, made, is_foreseen)?;
        let address = self.expect(slab.address(&self.streams[stream]), |_| false)?;
        let (batches, loans, tags) = Default::default();
        let (uses, replays) = (self.sim.stream(), self.sim.stream());
        self.built_count += 1;
        Some(Cache { slab, number: self.built_count, address, batches, loans, tags, uses, replays })
    }

    /// Reserves blocks, and mostly goes on to take and write them.
    fn reserve(&mut self, member: usize, cache: &mut Cache, input: &mut Input) {
        let (count, free) = (input.pick(&[1, 1, 2, 3, 5, 8, 16]), cache.slab.free_blocks());
        note!(self, "    reserve {count}, with {free} free");
        let is_too_many = cache.slab.blocks() - free + count > cache.slab.max_blocks();
        // A block may need a chunk beyond each of its ends, and these chunks have at most three of the smallest pages.
        let most_bytes =
            u64::from(count) * (cache.slab.block_len() as u64 + 6 * self.settings.unit_bytes);
        let is_promised = self.settings.page_bytes.is_some()
            && self.handles(member).is_some_and(|it| {
                !it.pool.is_fixed() && most_bytes <= self.promised_bytes(&it.pool)
            });
        let Some(result) = shielded(|| cache.slab.reserve(count)) else { return };
        let is_foreseen = |error| match error {
            Error::Invalid(_) => is_too_many,
            Error::Asleep => self.members[member].is_asleep(),
            _ => is_out_of_memory(error) && free < count && (!is_promised || error.is_pending()),
        };
        if self.expect(result, is_foreseen).is_some() {
            assert!(cache.slab.free_blocks() >= count, "too few blocks are free");
            if !input.one_in(4) {
                let batch = cache.take(count).expect("the reserved blocks cannot be had");
                cache.batches.push(batch);
                self.queue_on_slab(member, cache, 0, input);
            }
        }
    }

    /// A trim keeps the spare blocks, and once all work has finished it leaves an unused slab no memory.
    fn trim_slab(&mut self, member: usize, cache: &mut Cache, input: &mut Input) {
        let (spare, is_settled) = (input.pick(&[0, 0, 0, 1, 3]), input.one_in(4));
        if input.one_in(3) {
            (cache.batches, cache.loans) = Default::default();
        }
        note!(
            self,
            "    trim to {spare} spare blocks, with {:?}, settled {is_settled}",
            cache.batches
        );
        let (free, before_bytes) = (cache.slab.free_blocks(), cache.slab.allocated_bytes());
        let waits = self.sim.calls("synchronize_device") + self.sim.calls("synchronize_stream");
        let mut result = cache.slab.trim(spare);
        assert_eq!(
            self.sim.calls("synchronize_device") + self.sim.calls("synchronize_stream"),
            waits
        );
        for _ in 0..if is_settled { 2 } else { 0 } {
            self.gates.clear();
            self.sim.synchronize();
            result = result.and_then(|bytes| Ok(bytes + cache.slab.trim(spare)?));
        }
        assert!(cache.slab.free_blocks() >= free.min(spare), "the spare blocks have gone");
        if let Some(bytes) = self.expect_awake(member, result, |_| false) {
            assert_eq!(cache.slab.allocated_bytes(), before_bytes - bytes);
            if is_settled && spare == 0 && cache.held().count() == 0 && !self.is_excused() {
                assert_eq!(cache.slab.allocated_bytes(), 0, "an unused slab has kept memory");
            }
        }
    }

    fn queue_on_slab(&mut self, member: usize, cache: &mut Cache, choice: u8, input: &mut Input) {
        let (options, tag) = (usize::from(input.byte()), self.next_tag());
        let (stream, is_held) = (options % STREAMS, options >= 192);
        note!(self, "    use {choice} with tag {tag} on stream {stream}, held {is_held}");
        let (queue, has_lanes) = (&self.streams[stream], self.members[member].handles.is_some());
        // A copy on a stream that has no lane is waited for.
        if !has_lanes {
            self.gates.clear();
        } else if is_held {
            self.gates.push(queue.hold());
        }
        let result = cache.in_order(queue, |cache| match choice {
            ..196 => cache.write_all(queue, tag),
            196..232 => cache.lend(queue, tag, input.below(3)),
            _ => cache.copy(queue, input.below(8) as u32 % cache.slab.max_blocks()),
        });
        if matches!(result, Err(Error::Driver(error)) if error.call == "synchronize_stream") {
            queue.synchronize();
        }
        self.expect(result, |error| match error {
            Error::Asleep => self.members[member].is_asleep(),
            Error::UnknownStream => !has_lanes,
            // A loan takes a driver that cannot say for one that is capturing.
            Error::Capturing => self.has_fault_struck(),
            _ => false,
        });
    }
}
