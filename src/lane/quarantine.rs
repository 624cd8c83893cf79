//! A lane's freed blocks that other streams, the host or graphs must be done with first.
//!
//! A free only pushes its block here. A later allocation gives the batch a tick, and has an event
//! recorded for it. So the fence is old by the time that the memory is needed, and passes even on a
//! stream that is never idle.

use super::Class;
use crate::block::{BlockId, BlockQueue, BlockStack, Flags, OwnedBlock, Records, SLICE, Uses};
use crate::driver::Driver;
use crate::stream::{Awaited, StreamId, StreamSet, Streams, Tick};

/// The blocks that have been given one tick.
#[derive(Clone, Copy, Default)]
pub(crate) struct Batch {
    pub(crate) blocks: u64,
    pub(crate) bytes: u64,
}

pub(crate) struct Quarantine {
    /// The lane's stream, if work on that stream need not finish before the lane reuses a block.
    exempt: Option<StreamId>,
    /// The blocks that have no tick yet, their number, and their size by class.
    unfenced: BlockStack,
    unfenced_blocks: usize,
    unfenced_bytes: [u64; 2],
    /// Whether they are enough to be fenced now.
    is_due: bool,
    /// A block with a tick waits in the queue of one stream that has not reached it. Only the first
    /// of each queue is looked at, so a stalled stream costs nothing and holds up no other's blocks.
    queues: [BlockQueue; 64],
    occupied: StreamSet,
    queued_bytes: u64,
    latest: Tick,
    /// How often the lane itself has gone through its queues.
    own_rounds: u64,
    /// The blocks that a graph has used, for the pool to look at.
    for_graphs: BlockStack,
    /// The blocks whose work has finished, and that only the pool can free.
    for_pool: BlockStack,
}

impl Quarantine {
    pub(super) fn new() -> Self {
        Self {
            exempt: None,
            unfenced: BlockStack::default(),
            unfenced_blocks: 0,
            unfenced_bytes: [0; 2],
            is_due: false,
            queues: [BlockQueue::EMPTY; 64],
            occupied: StreamSet::EMPTY,
            queued_bytes: 0,
            latest: Tick::START,
            own_rounds: 0,
            for_graphs: BlockStack::default(),
            for_pool: BlockStack::default(),
        }
    }

    pub(super) fn set_exempt(&mut self, stream: Option<StreamId>) {
        self.exempt = stream;
    }

    /// Takes in a freed block. The batch is due once it is as large as the best hole that is left.
    /// While older ones wait, the streams are behind, and its fence needs more time to pass.
    #[inline]
    pub(super) fn add(
        &mut self,
        records: &Records,
        block: OwnedBlock,
        class: Class,
        hole_bytes: u64,
    ) {
        let uses = records.table().uses(block.id());
        if uses.has_graphs() || uses.has(Flags::OWNED_USE) {
            return self.for_graphs.push(records, block);
        }
        self.unfenced_bytes[class as usize] += records.get(block.id()).bytes();
        self.unfenced_blocks += 1;
        let most_bytes = if self.occupied.is_empty() { hole_bytes } else { hole_bytes / 8 };
        self.is_due |=
            self.unfenced_bytes[class as usize] >= most_bytes || self.unfenced_blocks >= SLICE;
        self.unfenced.push(records, block);
    }

    pub(crate) fn is_due(&self) -> bool {
        self.is_due
    }

    /// Whether any block waits for a stream.
    pub(crate) fn is_waiting(&self) -> bool {
        self.has_unfenced() || !self.occupied.is_empty()
    }

    fn has_unfenced(&self) -> bool {
        !self.unfenced.is_empty()
    }

    /// How many calls it takes to give every block a tick.
    pub(crate) fn unfenced_slices(&self) -> usize {
        self.unfenced_blocks.div_ceil(SLICE)
    }

    pub(crate) fn queued_bytes(&self) -> u64 {
        self.queued_bytes
    }

    pub(crate) fn own_rounds(&self) -> u64 {
        self.own_rounds
    }

    pub(crate) fn count_own_round(&mut self) {
        self.own_rounds += 1;
    }

    /// What its queues wait for.
    pub(crate) fn awaited(&self) -> Awaited {
        Awaited { streams: self.occupied, tick: self.latest }
    }

    /// The streams that must reach a block's tick before its own lane may reuse it.
    #[inline]
    fn streams_of<D: Driver>(&self, uses: &Uses, streams: &Streams<D>) -> StreamSet {
        // Past 64 streams, the lane's own bit may stand for another stream too.
        let is_bit_shared = uses.has(Flags::OTHER_STREAM) && streams.share_bits();
        uses.streams()
            .without(self.exempt.filter(|_| !is_bit_shared && !uses.has(Flags::DEDICATED)))
    }

    /// Gives a slice of the unfenced blocks a tick, and adds them to `batch`. Returns what to poll.
    pub(super) fn fence<D: Driver>(
        &mut self,
        records: &Records,
        streams: &Streams<D>,
        batch: &mut Batch,
    ) -> Awaited {
        let mut all = StreamSet::EMPTY;
        if self.has_unfenced() {
            // The blocks are here already, so this is later than the work of their buffers.
            self.latest = streams.now();
        }
        for _ in 0..SLICE {
            let Some(block) = self.unfenced.pop(records) else { break };
            let awaited = self.streams_of(records.table().uses(block.id()), streams);
            (batch.blocks, batch.bytes) =
                (batch.blocks + 1, batch.bytes + records.get(block.id()).bytes());
            all = all | awaited;
            self.enqueue(records, block, awaited, self.latest);
        }
        self.unfenced_blocks = self.unfenced_blocks.saturating_sub(SLICE);
        (self.unfenced_bytes, self.is_due) = ([0; 2], self.has_unfenced());
        Awaited { streams: all | self.occupied, tick: self.latest }
    }

    /// A block that waits for nothing goes to the front of the first queue, and so leaves next.
    #[inline]
    fn enqueue(&mut self, records: &Records, block: OwnedBlock, awaited: StreamSet, tick: Tick) {
        let bit = awaited.bits().next().unwrap_or(0);
        let is_older = |first| records.table().uses(first).queued() >= Some((bit, tick));
        let to_front = awaited.is_empty() || self.queues[bit].first().is_some_and(is_older);
        records.table().uses(block.id()).set_queued(Some((bit, tick)));
        self.queued_bytes += records.get(block.id()).bytes();
        self.occupied = self.occupied | StreamSet::of_bit(bit);
        self.queues[bit].push(records, block, to_front);
    }

    /// Takes out a block of this lane, if it is in a queue with this tick.
    #[inline]
    pub(crate) fn remove(
        &mut self,
        records: &Records,
        block: BlockId,
        tick: Tick,
    ) -> Option<OwnedBlock> {
        let uses = records.table().uses(block);
        let (bit, _) = uses.queued().filter(|queued| queued.1 == tick)?;
        let block = self.queues[bit].remove(records, block);
        uses.set_queued(None);
        self.queued_bytes -= records.get(block.id()).bytes();
        if self.queues[bit].first().is_none() {
            self.occupied = self.occupied.without(StreamSet::of_bit(bit));
        }
        Some(block)
    }

    /// Takes out up to a slice of the blocks whose streams are known to have finished, and pushes
    /// those that the lane can free onto `finished`. Says whether there may be more.
    pub(super) fn take_finished<D: Driver>(
        &mut self,
        records: &Records,
        streams: &Streams<D>,
        finished: &mut BlockStack,
    ) -> bool {
        let mut steps = 0;
        for bit in self.occupied.bits() {
            while let Some(first) = self.queues[bit].first() {
                let uses = records.table().uses(first);
                let (_, tick) = uses.queued().expect("a block in a queue has a tick");
                let unfinished = streams.unfinished(self.streams_of(uses, streams), tick);
                if unfinished.has_bit(bit) {
                    break;
                } else if steps == SLICE {
                    return true;
                }
                steps += 1;
                let block = self.remove(records, first, tick).expect("it is the first");
                match unfinished.is_empty() {
                    false => self.enqueue(records, block, unfinished, tick),
                    true if uses.has(Flags::NEEDS_LOCK) => self.for_pool.push(records, block),
                    true => finished.push(records, block),
                }
            }
        }
        false
    }

    /// The blocks of one queue, oldest first. It goes on `from` one of them, unless that has left.
    pub(crate) fn queue<'a>(
        &self,
        records: &'a Records,
        bit: usize,
        from: Option<BlockId>,
    ) -> impl Iterator<Item = BlockId> + use<'a> {
        let is_here = |block| records.table().uses(block).queued().is_some_and(|it| it.0 == bit);
        let most = if from.is_none_or(is_here) { usize::MAX } else { 0 };
        self.queues[bit].ids(records, from).take(most)
    }

    pub(crate) fn take_for_graphs(&mut self) -> BlockStack {
        std::mem::take(&mut self.for_graphs)
    }

    pub(crate) fn for_pool(&mut self) -> &mut BlockStack {
        &mut self.for_pool
    }

    /// All its blocks.
    #[cfg(feature = "sim")]
    pub(crate) fn ids<'a>(&'a self, records: &'a Records) -> impl Iterator<Item = BlockId> {
        let stacks = [&self.unfenced, &self.for_graphs, &self.for_pool];
        let queued = self.occupied.bits().flat_map(|bit| self.queue(records, bit, None));
        stacks.into_iter().flat_map(|stack| stack.ids(records)).chain(queued)
    }
}
