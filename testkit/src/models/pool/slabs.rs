//! A slab in the root pool and one in pinned memory, whose blocks are shared, written and copied on
//! any stream. What each block holds is followed from one holder to the next.

use cupool::sim::{Sim, SimStream};
use cupool::slab::{Batch, SharedBlock};
use cupool::{Error, Lane, Slab};

use super::loans::Lent;
use super::{World, note};
use crate::input::Input;

const BLOCKS: u32 = 8;
/// The places of the two slabs.
pub const ROOT: usize = 0;
pub const PINNED: usize = 1;

pub struct Paged {
    pub caches: [Cache; 2],
    /// The sizes of the root pool's slab.
    pub bytes: u64,
    pub allocated_bytes: u64,
}

/// A slab, and all that the program holds of it. The slab is dropped first.
pub struct Cache {
    pub slab: Slab<u8, Sim>,
    pub contents: Contents,
    pub batches: Vec<Batch>,
    pub shared: Vec<SharedBlock>,
    pub loans: Vec<Lent>,
}

/// The tag of each block, where it is known.
pub struct Contents {
    tags: [Option<u8>; BLOCKS as usize],
    block_bytes: u64,
}

impl Contents {
    fn start(&self, address: u64, index: u32) -> u64 {
        address + u64::from(index) * self.block_bytes
    }

    pub fn read(&self, queue: &SimStream, address: u64, indices: impl Iterator<Item = u32>) {
        for index in indices {
            match self.tags[index as usize] {
                Some(tag) => queue.check(self.start(address, index), self.block_bytes, tag),
                None => queue.read(self.start(address, index), self.block_bytes),
            }
        }
    }

    pub fn rewrite(&mut self, queue: &SimStream, address: u64, batch: &Batch, tag: u8) {
        self.read(queue, address, batch.indices());
        for index in batch.indices() {
            queue.write(self.start(address, index), self.block_bytes, tag);
            self.tags[index as usize] = Some(tag);
        }
    }

    pub fn tags_of(&self, indices: impl Iterator<Item = u32>) -> Vec<Option<u8>> {
        indices.map(|index| self.tags[index as usize]).collect()
    }

    /// A copy that has failed may have reached any of its blocks.
    pub fn note_copy(&mut self, to: &Batch, tags: Vec<Option<u8>>, result: &Result<(), Error>) {
        for (index, tag) in to.indices().zip(tags) {
            self.tags[index as usize] = tag.filter(|_| result.is_ok());
        }
    }
}

impl Paged {
    pub fn note_discard(&mut self) {
        self.caches[ROOT].contents.tags.fill(Some(0));
    }
}

impl World {
    pub(super) fn use_slab(&mut self, input: &mut Input) {
        let Some(mut paged) = self.paged.take() else { return self.make_slabs(input) };
        let (choice, stream) = (input.byte(), self.pick_stream(input));
        let (side, choice) = (if choice % 4 == 3 { PINNED } else { ROOT }, choice / 4);
        note!(self, "slab step {choice} in slab {side} on stream {stream}: {:?}", paged.caches);
        let cache = &mut paged.caches[side];
        match choice {
            0..5 => cache.take(input),
            5..14 => cache.rearrange(input),
            14..19 => self.count_free_blocks(cache, input),
            19..31 => self.use_loan(cache, side, input),
            63 => return,
            _ if !self.is_eager(stream) => {}
            _ => self.queue_on_slabs(&mut paged, (side, stream), choice, input),
        }
        paged.caches.iter().for_each(|cache| _ = cache.held_blocks());
        self.paged = Some(paged);
    }

    fn make_slabs(&mut self, input: &mut Input) {
        let is_eager = self.recordings.is_empty();
        let Some(open) = self.lanes.iter().find(|open| open.member == 0 && is_eager) else {
            return;
        };
        let block_len = self.settings.unit_bytes as usize / input.pick(&[64, 8, 3]);
        let bytes = block_len as u64 * u64::from(BLOCKS);
        let result = open.lane.alloc::<u8>(bytes as usize);
        note!(self, "make a slab of {result:?}");
        let is_foreseen = |error| self.is_short_of(error, 0, bytes);
        let Some(buffer) = self.expect_awake(&[0], result, is_foreseen) else { return };
        let pinned = Slab::new(self.pinned.as_ref().unwrap(), BLOCKS, block_len);
        let Some(pinned) = self.expect(pinned, |_| self.has_fault_struck()) else { return };
        let allocated_bytes = buffer.allocated_bytes();
        let caches = [Slab::from_buffer(buffer, block_len).unwrap(), pinned].map(Cache::new);
        self.paged = Some(Paged { caches, bytes, allocated_bytes });
    }

    fn queue_on_slabs(
        &mut self,
        paged: &mut Paged,
        (side, stream): (usize, usize),
        choice: u8,
        input: &mut Input,
    ) {
        let (queue, tag) = (self.queue(stream), self.next_tag());
        let lane = self.pinned.as_ref().map(Lane::pool).unwrap().lane(&queue);
        let Some(_lane) = self.expect(lane, |_| false) else { return };
        let cache = &mut paged.caches[side];
        cache.stock_up();
        if choice >= 48 && input.one_in(4) {
            self.gates.push(queue.hold());
        }
        let result = match choice {
            ..37 => cache.rewrite(&queue, tag),
            37..40 => cache.read(&queue),
            40..42 => cache.overwrite(&queue, tag),
            42..48 => self.copy_blocks(paged, side, stream, input),
            48..56 => cache.lend(&queue, tag, input),
            _ => paged.swap(side, &queue, input),
        };
        self.expect(result, |error| match error {
            Error::UnknownStream => !self.has_lane(0, stream),
            error => self.may_refuse_loan(error),
        });
    }

    /// Copies into the newest batch from blocks that the program holds, in this slab or the other.
    fn copy_blocks(
        &mut self,
        paged: &mut Paged,
        side: usize,
        stream: usize,
        input: &mut Input,
    ) -> Result<(), Error> {
        let Some(mut to) = paged.caches[side].batches.pop() else { return Ok(()) };
        let source = &paged.caches[input.pick(&[side, 1 - side])];
        let mut from: Vec<_> = source.readable().cycle().take(to.len()).collect();
        if from.is_empty() {
            paged.caches[side].batches.push(to);
            return Ok(());
        } else if input.one_in(2) {
            from.reverse();
        }
        if !self.has_lane(0, stream) {
            self.gates.clear();
        }
        let (slab, tags) =
            (&paged.caches[side].slab, source.contents.tags_of(from.iter().copied()));
        let result = slab.copy_blocks(&self.streams[stream], &mut to, &source.slab, from);
        self.wait_if_refused(&result, stream);
        paged.caches[side].contents.note_copy(&to, tags, &result);
        paged.caches[side].batches.push(to);
        result
    }

    fn count_free_blocks(&mut self, cache: &Cache, input: &mut Input) {
        let is_settled = input.one_in(2) && self.settle();
        let (free, unheld) = (cache.slab.free_blocks(), BLOCKS - cache.held_blocks());
        if cache.slab.has_pending() {
            assert!(!is_settled || self.has_fault_struck(), "a block stays pending");
            assert!(free <= unheld, "too many blocks are free");
        } else {
            assert_eq!(free, unheld);
        }
        assert!(cache.slab.take_batch(free).is_some(), "the free blocks cannot be had");
    }
}

impl Cache {
    fn new(slab: Slab<u8, Sim>) -> Self {
        let contents = Contents { tags: Default::default(), block_bytes: slab.block_len() as u64 };
        Self { slab, contents, batches: Vec::new(), shared: Vec::new(), loans: Vec::new() }
    }

    /// How many blocks the program holds. Only a shared one may have two holders.
    fn held_blocks(&self) -> u32 {
        let lent = || self.loans.iter().map(|it| &it.loan);
        let shared = self.shared.iter().chain(lent().flat_map(|it| it.shared_blocks()));
        let own = self.batches.iter().chain(lent().map(|it| it.blocks())).flat_map(Batch::indices);
        let add = |set: u32, index: u32| {
            assert_eq!(set & 1 << index, 0, "a block was given out twice");
            set | 1 << index
        };
        own.fold(shared.fold(0, |set, it| set | 1 << it.index()), add).count_ones()
    }

    /// The blocks that work on the whole slab may read.
    fn readable(&self) -> impl Iterator<Item = u32> + Clone {
        let own = self.batches.iter().flat_map(Batch::indices);
        self.shared.iter().map(SharedBlock::index).chain(own)
    }

    /// Takes a batch and a shared block if it has none, so that work has something to be done on.
    fn stock_up(&mut self) {
        if self.batches.is_empty() {
            self.batches.extend(self.slab.take_batch(2));
        }
        if self.shared.is_empty() {
            self.shared.extend(self.slab.take().map(|block| block.share()));
        }
    }

    fn take(&mut self, input: &mut Input) {
        let count = 1 + input.below(3) as u32;
        let may_fail = self.held_blocks() + count > BLOCKS || self.slab.has_pending();
        match self.slab.take_batch(count) {
            Some(batch) => self.batches.push(batch),
            None => {
                assert!(may_fail, "the slab has lost a block");
                drop(input.take(&mut self.batches));
            }
        }
    }

    /// Splits, joins, shortens, shares or returns blocks.
    fn rearrange(&mut self, input: &mut Input) {
        let (choice, len) = (input.below(8), input.below(4));
        if choice < 2 {
            // Its last holder may write it at once, so no loan's reading can be left.
            let unique = input.take(&mut self.shared).and_then(|it| it.into_unique().ok());
            return self.batches.extend(unique.filter(|_| choice == 0).map(Batch::from));
        }
        let Some(mut batch) = input.take(&mut self.batches) else { return };
        let before: Vec<_> = batch.indices().collect();
        let (front, back) = before.split_at(len.min(before.len()));
        match choice {
            2 => {
                batch.truncate(len);
                assert!(batch.indices().eq(front.iter().copied()));
            }
            3 => {
                let rest = batch.split_off(len);
                assert!(batch.indices().eq(front.iter().copied()));
                assert!(rest.indices().eq(back.iter().copied()));
                self.batches.push(rest);
            }
            4 => batch.append(self.batches.pop().unwrap_or_default()).unwrap(),
            _ => self.shared.extend(batch.pop_front().map(|block| block.share())),
        }
        self.batches.push(batch);
        self.batches.retain(|batch| !batch.is_empty());
    }

    fn rewrite(&mut self, queue: &SimStream, tag: u8) -> Result<(), Error> {
        let address = self.slab.address_mut(queue)?;
        self.batches.iter().for_each(|batch| self.contents.rewrite(queue, address, batch, tag));
        Ok(())
    }

    fn read(&self, queue: &SimStream) -> Result<(), Error> {
        self.slab.address(queue).map(|address| self.contents.read(queue, address, self.readable()))
    }

    /// Writes every block, those of dropped loans too.
    fn overwrite(&mut self, queue: &SimStream, tag: u8) -> Result<(), Error> {
        self.loans.clear();
        let mut view = self.slab.as_view_mut();
        queue.write(view.address_mut(queue)?, view.bytes(), tag);
        self.contents.tags.fill(Some(tag));
        Ok(())
    }
}

impl std::fmt::Debug for Cache {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        let loans: Vec<_> = self.loans.iter().map(|it| &it.loan).collect();
        write!(f, "{:?} {:?} {loans:?}", self.batches, self.shared)
    }
}
