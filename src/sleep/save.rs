//! Copying to a pool's backup what has changed since the last sleep.

use std::ops::Range;

use super::Change;
use crate::backing::{Ranges, bytes_in};
use crate::driver::{Driver, RawStream, Scope, StreamRef};
use crate::error::Error;
use crate::pool::{Backup, Fate, Piece, Place, Sum, leaves};

/// Where a backup gets its memory.
pub(crate) struct Source<'a> {
    /// It is told how many bytes are still lacking, with no lock held, and gives some or all of them.
    get: Box<dyn FnMut(u64) -> Result<Piece, Error> + 'a>,
    is_lent: bool,
}

impl<'a> Source<'a> {
    /// If the memory `is_lent`, the pool lets go of it at the wake.
    ///
    /// # Safety
    /// Each piece must be host memory that is the pool's alone, for as long as what comes with it lives.
    pub(crate) unsafe fn new(
        get: impl FnMut(u64) -> Result<Piece, Error> + 'a,
        is_lent: bool,
    ) -> Self {
        Self { get: Box::new(get), is_lent }
    }

    pub(crate) fn is_lent(&self) -> bool {
        self.is_lent
    }

    pub(crate) fn get(&mut self, lacking_bytes: u64) -> Result<Piece, Error> {
        (self.get)(lacking_bytes)
    }
}

/// Finds places in a backup. It adds a piece only when all the others are full, so the copies to one piece run
/// while the next piece is being pinned.
struct Placer<'a, 'b> {
    backup: &'a mut Backup,
    source: Source<'b>,
    /// The run that is filled next comes last.
    free_runs: Vec<Range<u64>>,
    unplaced_bytes: u64,
    places: Vec<Place>,
}

impl Placer<'_, '_> {
    /// Finds a place for the start of `range`, and cuts that part off the range.
    fn place(&mut self, range: &mut Range<u64>) -> Result<Place, Error> {
        let mut run = match self.free_runs.pop() {
            Some(run) => run,
            None => {
                let piece = self.source.get(self.unplaced_bytes)?;
                let run = piece.0.clone();
                self.backup.add(piece);
                run
            }
        };
        let bytes = bytes_in(&run).min(bytes_in(range));
        let place = (range.start..range.start + bytes, run.start);
        (range.start, run.start) = (range.start + bytes, run.start + bytes);
        self.unplaced_bytes -= bytes;
        self.free_runs.extend(Some(run).filter(|run| !run.is_empty()));
        self.places.push(place.clone());
        Ok(place)
    }
}

impl<D: Driver> Change<'_, D> {
    /// Queues the copies of all that has changed, those in `steps` first. Records an event behind the copies of each
    /// step, and returns the number of events. With no `source`, the contents are discarded. After an error they are
    /// still in place.
    pub(super) fn save(
        &mut self,
        mut source: Option<Source>,
        steps: &[Range<u64>],
    ) -> Result<usize, Error> {
        self.backup.finish(&self.pool.driver)?;
        drop(self.backup.take_unless_lasting());
        if let Some(source) = source.as_mut().filter(|it| it.is_lent) {
            // The caller's memory may be too small, and a backup that the pool keeps then stays as it is.
            let bytes = self.contents.used.bytes();
            let piece = (bytes > 0).then(|| source.get(bytes)).transpose()?;
            drop(self.backup.take());
            self.backup.is_lent = true;
            piece.into_iter().for_each(|piece| self.backup.add(piece));
        }
        let was_asleep = std::mem::replace(&mut self.ends_asleep, true);
        let Some(source) = source else {
            self.contents.fate = Fate::Discarded;
            return Ok(0);
        };
        let event_count = self.queue_copies(source, steps);
        match event_count {
            Ok(_) => self.contents.fate = Fate::Saved,
            // No use may begin under copies that are still running.
            Err(_) => {
                self.ends_asleep = self.backup.finish(&self.pool.driver).is_err() || was_asleep
            }
        }
        event_count
    }

    fn queue_copies(&mut self, source: Source, steps: &[Range<u64>]) -> Result<usize, Error> {
        let (scope, stream) = (Scope::enter(&self.pool.driver)?, self.open_stream()?);
        let sums = if self.backup.is_lent { Vec::new() } else { self.checksums(stream) };
        let changed = self.contents.used.without(&self.backup.keep_unchanged(&sums));
        let free_runs = self.backup.free_runs().into_iter().rev().collect();
        let (backup, unplaced_bytes) = (&mut self.backup, changed.bytes());
        let mut placer = Placer { backup, source, free_runs, unplaced_bytes, places: Vec::new() };
        let mut copy = |mut range: Range<u64>| {
            while !range.is_empty() {
                let (part, host) = placer.place(&mut range)?;
                // SAFETY: the pages are mapped and nothing else uses them, and the place is the backup's.
                unsafe { scope.driver().copy(host, part.start, bytes_in(&part), stream)? };
            }
            Ok::<_, Error>(())
        };
        for (position, step) in steps.iter().enumerate() {
            changed.within(step).try_for_each(&mut copy)?;
            // SAFETY: the pool keeps its own stream until its teardown.
            let stream = unsafe { StreamRef::from_raw(stream) };
            self.pool.streams.arrivals().record(&scope, position, stream)?;
        }
        let rest = changed.without(&steps.iter().cloned().collect::<Ranges>());
        rest.runs().iter().cloned().try_for_each(copy)?;
        placer.backup.note_saved(placer.places, sums);
        Ok(steps.len())
    }

    /// The checksum of each leaf in use. If the driver cannot give them, as on a card too full for the kernel's
    /// code, there are none, and everything is copied.
    fn checksums(&mut self, stream: RawStream) -> Vec<Sum> {
        let leaves = leaves(&self.contents.used);
        let mut sums = vec![0; leaves.len()];
        // SAFETY: the leaves are mapped, they are made of whole blocks and holes, and the stream is alive.
        let summed =
            unsafe { self.pool.driver.checksum(&leaves, self.backup.seed(), &mut sums, stream) };
        summed.map_or(Vec::new(), |()| leaves.into_iter().zip(sums).collect())
    }
}
