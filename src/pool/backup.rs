//! The pinned memory that holds a copy of a pool's contents, and the books of what lies where.
//!
//! The memory in use is cut into *leaves*, at each multiple of 2 MiB. The backup keeps a checksum of each leaf
//! that it holds. At the next sleep, a leaf with the same addresses and the same checksum keeps its place and is not
//! copied. Every other leaf gives its place up. For example:
//!
//! | leaf, in MiB | at the second sleep | what happens |
//! |---|---|---|
//! | 0 to 2 | the same checksum | nothing |
//! | 2 to 4 | another checksum | It is copied to any free place. |
//! | 4 to 5 | now 4 to 6, since a buffer has been allocated at 5 | It is copied to any free place. |

use std::any::Any;
use std::hash::{BuildHasher, RandomState};
use std::ops::Range;

use crate::MIB;
use crate::backing::{Ranges, bytes_in, overlap};
use crate::driver::{Driver, RawStream, Scope};
use crate::error::Error;

const LEAF_BYTES: u64 = 2 * MIB;

/// Host memory for a backup, and whatever keeps that memory valid. One copy never spans two pieces, since the
/// driver may have pinned them separately.
pub(crate) type Piece = (Range<u64>, Box<dyn Any + Send>);

/// Addresses of the pool, and the host's address at which the backup has their bytes.
pub(crate) type Place = (Range<u64>, u64);

/// A leaf and its checksum.
pub(crate) type Sum = (Range<u64>, u128);

#[derive(Default)]
pub(crate) struct Backup {
    pieces: Vec<Piece>,
    /// These two are in address order.
    places: Vec<Place>,
    sums: Vec<Sum>,
    /// The addresses that have places, and whose copies have yet to be queued.
    unsaved: Ranges,
    seed: Option<u64>,
    /// Whether the backup stays after a wake.
    pub(crate) is_lasting: bool,
    /// Whether the memory is the caller's own, which the pool must give back at the wake.
    pub(crate) is_lent: bool,
    /// The pool's own stream, while work on it is not known to have finished.
    pub(crate) busy: Option<RawStream>,
}

/// Cuts memory into leaves.
pub(crate) fn leaves(used: &Ranges) -> Vec<Range<u64>> {
    let cut = |run: &Range<u64>| {
        let (run, cells) = (run.clone(), run.start / LEAF_BYTES..run.end.div_ceil(LEAF_BYTES));
        cells.map(move |cell| overlap(&run, &(cell * LEAF_BYTES..(cell + 1) * LEAF_BYTES)))
    };
    used.runs().iter().flat_map(cut).collect()
}

impl Backup {
    pub(crate) fn bytes(&self) -> u64 {
        self.pieces.iter().map(|(range, _)| bytes_in(range)).sum()
    }

    pub(crate) fn add(&mut self, pieces: impl IntoIterator<Item = Piece>) {
        self.pieces.extend(pieces);
    }

    /// The key of its checksums. It is random, so that no particular change of the contents goes unnoticed every time.
    pub(crate) fn seed(&mut self) -> u64 {
        *self.seed.get_or_insert_with(|| RandomState::new().hash_one(()))
    }

    /// Forgets every leaf that is not among `sums` with the same checksum. Returns the leaves that are left.
    fn keep_unchanged(&mut self, sums: &[Sum]) -> Ranges {
        let position = |start| sums.binary_search_by_key(&start, |(leaf, _)| leaf.start);
        self.sums.retain(|old| self.unsaved.overlapping(&old.0).is_empty());
        self.sums.retain(|old| position(old.0.start).is_ok_and(|it| sums[it] == *old));
        let unchanged: Ranges = self.sums.iter().map(|(leaf, _)| leaf.clone()).collect();
        self.places = unchanged.runs().iter().flat_map(|run| self.places_of(run)).collect();
        unchanged
    }

    /// Gives a place to each part of `used` that has changed since the last sleep. `sums` are the present checksums of
    /// its leaves, and a leaf with no checksum counts as changed. The backup must be as large as `used`.
    pub(crate) fn place(&mut self, used: &Ranges, sums: Vec<Sum>) {
        let changed = used.without(&self.keep_unchanged(&sums));
        let taken: Ranges =
            self.places.iter().map(|(range, host)| *host..host + bytes_in(range)).collect();
        let mut free_runs = self.pieces.iter().flat_map(|(piece, _)| taken.gaps_in(piece.clone()));
        let mut free = 0..0;
        for mut range in changed.runs().iter().cloned() {
            while !range.is_empty() {
                if free.is_empty() {
                    free = free_runs.next().expect("the backup has room for all the memory in use");
                }
                let bytes = bytes_in(&free).min(bytes_in(&range));
                self.places.push((range.start..range.start + bytes, free.start));
                (range.start, free.start) = (range.start + bytes, free.start + bytes);
            }
        }
        self.places.sort_by_key(|(range, _)| range.start);
        (self.sums, self.unsaved) = (sums, changed);
    }

    pub(crate) fn has_unsaved(&self) -> bool {
        !self.unsaved.runs().is_empty()
    }

    /// Queues the copies that `range` still needs.
    ///
    /// # Safety
    /// The pool has been asleep since the last [`place`](Self::place), and has unmapped only what has been saved.
    /// `stream` is the pool's own.
    pub(crate) unsafe fn save(
        &mut self,
        scope: &Scope<impl Driver>,
        range: &Range<u64>,
        stream: RawStream,
    ) -> Result<(), Error> {
        self.busy = Some(stream);
        for (part, host) in self.unsaved.within(range).flat_map(|run| self.places_of(&run)) {
            // SAFETY: by the caller's promise the pages are mapped and nothing writes them. The place is the backup's.
            unsafe { scope.driver().copy(host, part.start, bytes_in(&part), stream)? };
        }
        self.unsaved.remove(range);
        Ok(())
    }

    /// Where the backup has the bytes of `range`.
    pub(crate) fn places_of(&self, range: &Range<u64>) -> impl Iterator<Item = Place> + use<'_> {
        let later = &self.places[self.places.partition_point(|(it, _)| it.end <= range.start)..];
        let (range, end) = (range.clone(), range.end);
        later.iter().take_while(move |(it, _)| it.start < end).map(move |(whole, host)| {
            let part = overlap(whole, &range);
            (part.clone(), host + (part.start - whole.start))
        })
    }

    /// Takes all the memory out. Drop the result with no lock held: its pieces may be all that keeps a pinned pool
    /// alive, and that pool's teardown blocks.
    pub(crate) fn take(&mut self) -> Self {
        let taken = std::mem::take(self);
        (self.is_lasting, self.busy) = (taken.is_lasting, taken.busy);
        taken
    }

    /// As `take`, unless the backup is to stay after a wake.
    pub(crate) fn take_unless_lasting(&mut self) -> Option<Self> {
        (self.is_lent || !self.is_lasting).then(|| self.take())
    }

    /// Until this succeeds, neither the pool's pages nor the backup may be written or given up.
    pub(crate) fn finish(&mut self, driver: &impl Driver) -> Result<(), Error> {
        if let Some(stream) = self.busy {
            let _scope = Scope::enter(driver)?;
            // SAFETY: the pool keeps its own stream until after its teardown has called this.
            unsafe { driver.synchronize_stream(stream) }
                .or_else(|_| driver.synchronize_device())?;
            self.busy = None;
        }
        Ok(())
    }
}

/// Memory that a copy may still be using is never freed.
impl Drop for Backup {
    fn drop(&mut self) {
        if self.busy.is_some() {
            std::mem::forget(std::mem::take(&mut self.pieces));
        }
    }
}
