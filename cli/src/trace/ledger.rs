//! Matches frees to allocations by address, and numbers the blocks and streams.

use std::collections::HashMap;
use std::ops::Range;

use super::graphs::{Graphs, When};
use super::{
    Action, Event, Kind, MAX_LIVE_BYTES, MAX_REFUSALS, MAX_STREAMS, Origin, Refusal, Stack, Trace,
};

/// A row of either format.
#[derive(Clone, Copy)]
pub struct Row {
    pub address: u64,
    pub bytes: u64,
    pub stream: u64,
    pub stack: u32,
}

impl Row {
    pub fn range(self) -> Range<u64> {
        self.address..self.address.saturating_add(self.bytes)
    }
}

/// Marks an address whose last block has been freed.
const FREED: u32 = u32::MAX;

/// A trace being read. Until `finish`, a block's id is its index in `origins` and `sizes`.
#[derive(Default)]
pub struct Ledger {
    trace: Trace,
    sizes: Vec<u64>,
    /// The block at each address that the recording has shown, or `FREED`.
    addresses: HashMap<u64, u32>,
    streams: HashMap<u64, u16>,
    /// Live blocks of no bytes, which have no address to tell them apart.
    empty: Vec<u32>,
    /// The allocations that precede the recording.
    inherited: Vec<Event>,
    graphs: Graphs,
}

impl Ledger {
    pub fn allocate(&mut self, row: Row) -> Result<(), String> {
        if row.address == 0 && row.bytes > 0 {
            let (bytes, stream) = (Some(row.bytes), Some(row.stream));
            self.fail(Refusal { bytes, stream, stack: row.stack, ..Refusal::default() });
            return Ok(());
        }
        let event = self.new_block(row)?;
        if row.bytes == 0 {
            self.empty.push(event.block);
        } else if self.addresses.insert(row.address, event.block).is_some_and(|old| old != FREED) {
            return Err(format!(
                "{:#x} is allocated while still live: rows are missing, repeated or out of order",
                row.address
            ));
        }
        self.trace.rows += 1;
        self.trace.events.push(event);
        Ok(())
    }

    pub fn free(&mut self, row: Row) -> Result<(), String> {
        self.trace.rows += 1;
        let block = match (row.address, row.bytes) {
            (_, 0) => self.empty.pop(),
            (0, _) => None,
            _ => Some(self.take(row)?),
        };
        if let Some(block) = block {
            let stream = self.stream(row.stream)?;
            let (action, kind) = (Action::Free, Kind::Buffer);
            self.trace.events.push(Event { bytes: row.bytes, block, stream, action, kind });
        }
        Ok(())
    }

    /// Notes a failed allocation, and gives it its moment.
    pub fn fail(&mut self, refusal: Refusal) {
        self.trace.failures += 1;
        if self.trace.refusals.len() == MAX_REFUSALS {
            self.trace.refusals.remove(MAX_REFUSALS / 2);
        }
        self.trace.refusals.push(Refusal { event: self.position(), ..refusal });
    }

    /// Notes that graphs hold the row's range from `since` on, which may be a live buffer's.
    pub fn hold(&mut self, since: When, row: Row) -> Result<(), String> {
        if !row.range().is_empty() {
            let buffer = self.addresses.get(&row.address).copied().filter(|&block| block != FREED);
            let buffer = buffer.filter(|&block| self.sizes[block as usize] <= row.bytes);
            let stream = self.stream(row.stream)?;
            self.graphs.hold(since, row.range(), stream, buffer);
        }
        Ok(())
    }

    /// Notes that graphs hold none of a range any more.
    pub fn release(&mut self, range: Range<u64>) {
        self.graphs.release(Some(self.position()), range);
    }

    /// The handles of the streams so far.
    pub fn streams(&self) -> &[u64] {
        &self.trace.streams
    }

    /// Roughly what it takes of the host's memory.
    pub fn host_bytes(&self) -> usize {
        size_of::<Event>() * (self.trace.events.len() + self.inherited.len())
            + (size_of::<Origin>() + size_of::<u64>()) * self.sizes.len()
            + size_of::<(u64, u32)>() * self.addresses.capacity()
            + self.graphs.host_bytes()
    }

    /// Notes a block that is live at the end. If no row has shown it, it was live throughout.
    pub fn outlives(&mut self, row: Row) -> Result<(), String> {
        if row.bytes > 0 && !self.addresses.contains_key(&row.address) {
            let block = self.inherit(row)?;
            self.addresses.insert(row.address, block);
        }
        Ok(())
    }

    /// The number of the next event.
    pub fn position(&self) -> usize {
        self.trace.events.len()
    }

    /// A trace with a history and no stacks.
    pub fn finish(self) -> Result<Trace, String> {
        let Self { mut trace, inherited, addresses, sizes, graphs, .. } = self;
        drop((addresses, sizes));
        (trace.stacks, trace.frames) = (vec![Stack::default()], vec![String::new()]);
        (trace.inherited, trace.prelude, trace.has_history) =
            (inherited.len(), inherited.len(), true);
        trace.events.splice(..0, inherited);
        graphs.weave(&mut trace);
        if trace.events.is_empty() {
            let failed = trace.refusals.last().and_then(|refusal| refusal.bytes);
            let failed =
                failed.map(|bytes| format!(", only one of {} that failed", cupool::Bytes(bytes)));
            return Err(format!(
                "the recording holds no allocations{}",
                failed.unwrap_or_default()
            ));
        }
        trace.find_peaks();
        if trace.peak_live_bytes.max(trace.peak_needed_bytes) > MAX_LIVE_BYTES {
            return Err(format!("more is live than the limit of {} TiB", MAX_LIVE_BYTES >> 40));
        }
        renumber(&mut trace);
        Ok(trace)
    }

    /// Finds the block that a free names.
    fn take(&mut self, row: Row) -> Result<u32, String> {
        match self.addresses.insert(row.address, FREED) {
            None => self.inherit(row),
            Some(FREED) => Err(format!(
                "{:#x} is freed twice: rows are missing, repeated or out of order",
                row.address
            )),
            Some(block) if self.sizes[block as usize] == row.bytes => Ok(block),
            Some(block) => Err(format!(
                "{:#x} is freed with size {} but was allocated with size {}",
                row.address, row.bytes, self.sizes[block as usize]
            )),
        }
    }

    fn inherit(&mut self, row: Row) -> Result<u32, String> {
        let event = self.new_block(row)?;
        self.inherited.push(event);
        Ok(event.block)
    }

    fn new_block(&mut self, row: Row) -> Result<Event, String> {
        if row.bytes > MAX_LIVE_BYTES {
            let limit = MAX_LIVE_BYTES >> 40;
            return Err(format!("size {} is over the limit of {limit} TiB", row.bytes));
        }
        let block = self.sizes.len() as u32;
        let stream = self.stream(row.stream)?;
        self.sizes.push(row.bytes);
        self.trace.origins.push(Origin { address: row.address, stack: row.stack });
        self.graphs.place(Some(self.position()), row.range(), stream, block);
        Ok(Event { bytes: row.bytes, block, stream, action: Action::Allocate, kind: Kind::Buffer })
    }

    fn stream(&mut self, handle: u64) -> Result<u16, String> {
        let streams = &mut self.trace.streams;
        let index = *self.streams.entry(handle).or_insert_with(|| {
            streams.push(handle);
            streams.len() as u16 - 1
        });
        if streams.len() > MAX_STREAMS {
            return Err(format!("more streams than the limit of {MAX_STREAMS}"));
        }
        Ok(index)
    }
}

/// Gives the blocks reusable ids, and puts their origins in event order.
fn renumber(trace: &mut Trace) {
    let mut ids = vec![0; trace.origins.len()];
    let mut origins = Vec::with_capacity(trace.origins.len());
    let mut spare = Vec::new();
    for event in &mut trace.events {
        let serial = event.block as usize;
        if event.action == Action::Allocate {
            origins.push(trace.origins[serial]);
            ids[serial] = spare.pop().unwrap_or_else(|| {
                trace.max_live_blocks += 1;
                trace.max_live_blocks as u32 - 1
            });
        } else {
            spare.push(ids[serial]);
        }
        event.block = ids[serial];
    }
    trace.origins = origins;
}
