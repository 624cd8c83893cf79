//! Proves that no two live blocks overlap: by their addresses, and by what they hold.
//!
//! Addresses cannot show two mappings of one physical page, or a block reused before another
//! stream is done with it. So each block is also filled with a byte of its own, and samples of it
//! are copied to a journal before its free. Both are queued on the trace's streams, and the host
//! waits only when a journal is full, so the pool's own ordering is all that keeps them right.

use std::collections::BTreeMap;
use std::ops::Range;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use cupool::{Buffer, Driver, Lane, MIB, Pool};

use super::{Failure, Held, Memory, Observer, Patterns, Player, Settings, each_thread};
use crate::progress::Progress;
use crate::trace::Trace;

const SAMPLE_BYTES: usize = 64;
const JOURNAL_SAMPLES: usize = 4096;
/// Inner samples lie at multiples of this address, so blocks that overlap share them.
const GRID_BYTES: usize = MIB as usize;
/// The most inner samples of a block that is filled whole. Each costs a driver call.
const WHOLE_SAMPLES: usize = 4;

/// The live blocks of all threads, by first address.
type Addresses = Mutex<BTreeMap<u64, Mark>>;

#[derive(Clone, Copy, Default)]
struct Mark {
    address: u64,
    bytes: u64,
    /// The index of the event that allocated it.
    event: usize,
    pattern: u8,
}

/// One stream's samples that have yet to be looked at.
struct Journal<D: Driver> {
    buffer: Buffer<u8, D>,
    /// Kept open, since a pool waits on the host for a stream that has no lane.
    lane: Lane<D>,
    /// For each sample, its block and its range there.
    samples: Vec<(Mark, Range<usize>)>,
}

struct Verifier<'a, D: Driver> {
    trace: &'a Trace,
    live: &'a Addresses,
    patterns: Option<Patterns>,
    /// By block id.
    marks: Vec<Mark>,
    /// By stream. Empty without patterns.
    journals: Vec<Journal<D>>,
    last_pattern: u8,
}

/// Plays the passes on a new pool, and checks every block.
pub fn verify<D: Memory>(
    memory: &D,
    trace: &Trace,
    settings: Settings,
    patterns: Option<Patterns>,
    progress: &Progress,
) -> Result<(), Failure> {
    let (pool, mut players) = settings.start(memory, trace)?;
    // A pool of their own, so that the journals spend none of the budget.
    let lanes = (settings.threads * trace.streams.len()) as u32;
    let journals = Pool::builder(memory.clone()).name("verify").lanes(lanes + 1).build()?;
    let live = Addresses::default();
    each_thread(memory, &mut players, |thread, player| {
        let mut verifier = Verifier::new(&live, patterns, trace, player, &journals)?;
        verifier.last_pattern = (thread * 101) as u8;
        (0..settings.passes).try_for_each(|_| player.pass(&mut verifier, progress).map(drop))?;
        verifier.check_journals()
    })?;
    drop(players);
    Ok(pool.close()?)
}

impl<'a, D: Memory> Verifier<'a, D> {
    fn new(
        live: &'a Addresses,
        patterns: Option<Patterns>,
        trace: &'a Trace,
        player: &Player<'_, D>,
        journals: &Pool<D>,
    ) -> Result<Self, Failure> {
        let lanes = if patterns.is_some() { player.lanes() } else { &[] };
        let journal = |lane: &Lane<D>| Journal::new(journals, lane.stream());
        Ok(Self {
            trace,
            live,
            patterns,
            marks: vec![Mark::default(); trace.max_live_blocks],
            journals: lanes.iter().map(journal).collect::<Result<_, _>>()?,
            last_pattern: 0,
        })
    }

    fn live(&self) -> MutexGuard<'a, BTreeMap<u64, Mark>> {
        self.live.lock().unwrap_or_else(PoisonError::into_inner)
    }

    fn check_journals(&mut self) -> Result<(), Failure> {
        self.journals.iter_mut().try_for_each(|journal| journal.check(self.trace))
    }

    fn enter(&self, mark: Mark) -> Result<(), Failure> {
        let mut live = self.live();
        let below = live.range(..mark.address + mark.bytes).next_back();
        if let Some((_, other)) = below.filter(|(at, other)| *at + other.bytes > mark.address) {
            let [mark, other] = [mark, *other].map(|mark| mark.describe(self.trace));
            return Err(Failure::Corrupt(format!("{mark} overlaps {other}")));
        }
        live.insert(mark.address, mark);
        Ok(())
    }
}

impl<D: Memory> Observer<D> for Verifier<'_, D> {
    fn allocated(&mut self, held: Held<'_, D>, address: u64) -> Result<(), Failure> {
        let Held { event, block, stream, buffer, .. } = held;
        if buffer.is_empty() {
            return Ok(());
        }
        // Never zero, which fresh memory holds anyway.
        self.last_pattern = self.last_pattern % u8::MAX + 1;
        let mark = Mark { address, bytes: buffer.bytes(), event, pattern: self.last_pattern };
        self.marks[block] = mark;
        self.enter(mark)?;
        match self.patterns {
            None => {}
            Some(Patterns::Whole) => buffer.fill(stream, mark.pattern)?,
            Some(patterns @ Patterns::Sparse) => {
                for range in mark.samples(patterns) {
                    buffer.slice_mut(range)?.fill(stream, mark.pattern)?;
                }
            }
        }
        Ok(())
    }

    fn freeing(&mut self, held: Held<'_, D>) -> Result<(), Failure> {
        if held.buffer.is_empty() {
            return Ok(());
        }
        let mark = self.marks[held.block];
        for range in self.patterns.into_iter().flat_map(|patterns| mark.samples(patterns)) {
            let journal = &mut self.journals[held.stream_index];
            journal.add(&held, mark, range)?;
            if journal.samples.len() == JOURNAL_SAMPLES {
                journal.check(self.trace)?;
            }
        }
        self.live().remove(&mark.address);
        Ok(())
    }
}

impl Mark {
    /// The ranges of the block that are read back.
    fn samples(self, patterns: Patterns) -> impl Iterator<Item = Range<usize>> {
        let bytes = self.bytes as usize;
        let first = (self.address.next_multiple_of(MIB) - self.address) as usize;
        let stride = match patterns {
            Patterns::Whole => bytes.div_ceil(GRID_BYTES * WHOLE_SAMPLES),
            Patterns::Sparse => 1,
        };
        // Blocks of one size and address start at different places, so none is always missed.
        let inner = (first..bytes).step_by(GRID_BYTES).skip(self.event % stride).step_by(stride);
        let tail = (bytes > SAMPLE_BYTES).then(|| bytes - SAMPLE_BYTES);
        let starts = std::iter::once(0).chain(inner.filter(|&start| start > 0)).chain(tail);
        starts.map(move |start| start..bytes.min(start + SAMPLE_BYTES))
    }

    fn describe(self, trace: &Trace) -> String {
        format!(
            "the block of {} ({} bytes at {:#x})",
            trace.place(self.event),
            self.bytes,
            self.address
        )
    }
}

impl<D: Driver> Journal<D> {
    fn new(pool: &Pool<D>, stream: &Arc<D::Stream>) -> Result<Self, Failure> {
        let lane = pool.lane(stream)?;
        let buffer = lane.alloc_zeros(JOURNAL_SAMPLES * SAMPLE_BYTES)?;
        Ok(Self { buffer, lane, samples: Vec::with_capacity(JOURNAL_SAMPLES) })
    }

    fn add(&mut self, held: &Held<'_, D>, mark: Mark, range: Range<usize>) -> Result<(), Failure> {
        let start = self.samples.len() * SAMPLE_BYTES;
        let mut entry = self.buffer.slice_mut(start..start + range.len())?;
        entry.copy_from(held.stream, held.buffer.slice(range.clone())?)?;
        self.samples.push((mark, range));
        Ok(())
    }

    /// Waits for the stream, compares its samples with their patterns, and forgets them.
    fn check(&mut self, trace: &Trace) -> Result<(), Failure> {
        let found = self.buffer.to_vec(self.lane.stream())?;
        for ((mark, range), found) in self.samples.drain(..).zip(found.chunks(SAMPLE_BYTES)) {
            if let Some((offset, byte)) = range.zip(found).find(|(_, byte)| **byte != mark.pattern)
            {
                return Err(Failure::Corrupt(format!(
                    "{} was filled with {:#04x} and holds {byte:#04x} at offset {offset}",
                    mark.describe(trace),
                    mark.pattern
                )));
            }
        }
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use cupool::Host;
    use cupool::sim::Sim;

    use super::*;

    /// Stands for a faulty pool: it misreports each address, or writes into each block.
    struct Faulty<'a, D: Driver> {
        verifier: Verifier<'a, D>,
        address: fn(u64) -> u64,
        scribble: Range<usize>,
    }

    impl<D: Memory> Observer<D> for Faulty<'_, D> {
        fn allocated(&mut self, held: Held<'_, D>, address: u64) -> Result<(), Failure> {
            self.verifier.allocated(held, (self.address)(address))
        }

        fn freeing(&mut self, held: Held<'_, D>) -> Result<(), Failure> {
            held.buffer.slice_mut(self.scribble.clone())?.fill(held.stream, 0xEE)?;
            self.verifier.freeing(held)
        }
    }

    const BYTES: usize = 10_000_000;

    /// Verifies two blocks that are live at once, and returns the complaint.
    fn complaint<D: Memory>(
        memory: D,
        patterns: Option<Patterns>,
        address: fn(u64) -> u64,
        scribble: Range<usize>,
    ) -> Option<String> {
        let log = format!("Action,Pointer,Size,Stream\nallocate,1,{BYTES},0\nallocate,2,{BYTES},0");
        let trace = Trace::read(log.as_bytes(), "log", None).unwrap();
        let (pool, live) = (Pool::builder(memory).build().unwrap(), Addresses::default());
        let mut player = Player::new(&pool, &trace).unwrap();
        let verifier = Verifier::new(&live, patterns, &trace, &player, &pool).unwrap();
        let mut faulty = Faulty { verifier, address, scribble };
        let outcome = player.pass(&mut faulty, &Progress::default());
        let outcome = outcome.and_then(|_| faulty.verifier.check_journals());
        outcome.err().map(|failure| failure.to_string())
    }

    #[test]
    fn overlapping_addresses_are_found() {
        assert_eq!(complaint(Sim::new(1 << 30), None, |at| at, 0..0), None);
        let found = complaint(Sim::new(1 << 30), None, |at| at / 1000, 0..0).unwrap();
        assert!(found.contains("event 1") && found.contains("overlaps"), "{found}");
    }

    #[test]
    fn a_write_into_a_live_block_is_found() {
        let inner = 3 * GRID_BYTES..6 * GRID_BYTES + SAMPLE_BYTES;
        for scribble in [0..0, 0..1, BYTES - 1..BYTES, inner] {
            let sim = Sim::new(1 << 30);
            for found in [
                complaint(Host, Some(Patterns::Sparse), |at| at, scribble.clone()),
                complaint(sim, Some(Patterns::Whole), |at| at, scribble.clone()),
            ] {
                let is_named = found.map(|complaint| complaint.contains("holds 0xee"));
                assert_eq!(is_named, (!scribble.is_empty()).then_some(true), "{scribble:?}");
            }
        }
    }
}
