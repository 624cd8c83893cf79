//! A log of allocations, in a buffer of fixed size.

use std::io::{self, Write};
use std::time::{Duration, Instant};

use crate::driver::current_thread;
use crate::sync::{AtomicU64, Mutex, Ordering, Word, lock};

/// What a row of the log reports.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Action {
    /// A buffer was allocated.
    Allocate,
    /// It was dropped.
    Free,
    /// It could not be allocated.
    Failure,
    /// Graphs keep this range, though its buffer is dropped. Only their captures may reuse it.
    GraphHold,
    /// Graphs no longer keep any part of this range.
    GraphRelease,
}

impl Action {
    /// Each action with its name in the log, in the order of their numbers.
    const ALL: [(Self, &str); 5] = [
        (Self::Allocate, "allocate"),
        (Self::Free, "free"),
        (Self::Failure, "allocate failure"),
        (Self::GraphHold, "graph hold"),
        (Self::GraphRelease, "graph release"),
    ];
}

/// One row of the log.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Record {
    /// What happened.
    pub action: Action,
    /// When, since the recorder was made.
    pub time: Duration,
    /// The lane that allocated it, which the log's `Thread` column gives.
    pub lane: u32,
    /// The address of the buffer or the range, or zero.
    pub address: u64,
    /// The size requested, or that of the range.
    pub bytes: u64,
    /// The handle of the lane's stream, with zero for the legacy stream.
    pub stream: u64,
}

/// Entry `n % capacity` takes row `n` when its `turn` is `2n`, and holds it at `2n + 1`.
struct Entry {
    turn: AtomicU64,
    words: [AtomicU64; 5],
}

/// Collects a pool's allocations and frees for the caller to drain. Recording is lock-free and
/// makes no host allocation. While the buffer is full, new rows are dropped and counted.
///
/// ```
/// use std::sync::Arc;
/// use cupool::{MIB, Pool, Recorder};
///
/// let recorder = Arc::new(Recorder::new(1024));
/// let pool = Pool::host().budget(MIB).recorder(recorder.clone()).build()?;
/// drop(pool.host_lane()?.alloc::<u8>(100)?);
///
/// let mut log = Vec::from(Recorder::CSV_HEADER);
/// assert_eq!(recorder.drain_csv(&mut log)?, 2);
/// assert_eq!(recorder.dropped(), 0);
/// # Ok::<(), Box<dyn std::error::Error>>(())
/// ```
pub struct Recorder {
    entries: Box<[Entry]>,
    started: Instant,
    next_row: AtomicU64,
    dropped: AtomicU64,
    next_drained: Mutex<u64>,
    /// The thread that has `next_drained` locked, or zero. A thread only ever looks for itself here.
    drainer: Word,
}

/// Clears a recorder's `drainer` at the end of a drain, even if its sink panics.
struct Draining<'a>(&'a Word);

impl Drop for Draining<'_> {
    fn drop(&mut self) {
        self.0.set(0);
    }
}

impl Recorder {
    /// The first line of an RMM-format log. Write it once, before the first drain.
    pub const CSV_HEADER: &'static str = "Thread,Time,Action,Pointer,Size,Stream\n";

    /// A recorder with room for `rows` rows, at least one, of 48 bytes each.
    ///
    /// # Panics
    /// As `Vec::with_capacity` does, if the host cannot hold them.
    pub fn new(rows: usize) -> Self {
        let entry = |row| Entry { turn: AtomicU64::new(2 * row as u64), words: Default::default() };
        Self {
            entries: (0..rows.max(1)).map(entry).collect(),
            started: Instant::now(),
            next_row: AtomicU64::new(0),
            dropped: AtomicU64::new(0),
            next_drained: Mutex::new(0),
            drainer: Word::default(),
        }
    }

    /// The rows lost so far because the buffer was full.
    pub fn dropped(&self) -> u64 {
        // Relaxed: a count that guards nothing.
        self.dropped.load(Ordering::Relaxed)
    }

    fn entry(&self, row: u64) -> &Entry {
        &self.entries[(row % self.entries.len() as u64) as usize]
    }

    pub(crate) fn record(&self, action: Action, lane: u32, address: u64, bytes: u64, stream: u64) {
        // Relaxed, on `next_row`: it only deals out numbers, and `turn` orders the data.
        let mut row = self.next_row.load(Ordering::Relaxed);
        loop {
            // Acquire: pairs with the Release in `drain`, which has finished reading the entry.
            if self.entry(row).turn.load(Ordering::Acquire) < 2 * row {
                // Relaxed: a count that guards nothing.
                self.dropped.fetch_add(1, Ordering::Relaxed);
                return;
            }
            match self.next_row.compare_exchange(row, row + 1, Ordering::Relaxed, Ordering::Relaxed)
            {
                Ok(_) => break,
                Err(now) => row = now,
            }
        }
        let head = (action as u64) << 32 | u64::from(lane);
        let values = [head, self.started.elapsed().as_micros() as u64, address, bytes, stream];
        for (word, value) in self.entry(row).words.iter().zip(values) {
            // Relaxed: published by the store below.
            word.store(value, Ordering::Relaxed);
        }
        // Release: pairs with the Acquire in `drain`.
        self.entry(row).turn.store(2 * row + 1, Ordering::Release);
    }

    /// Hands the waiting rows to `sink`, oldest first and at most a buffer's worth, and returns how
    /// many. If `sink` fails, its row and the later ones stay. Drains take turns, so `sink` must not
    /// wait for a drain on another thread. A drain inside `sink`, as by a pool's handler, finds no rows.
    pub fn drain<E>(&self, mut sink: impl FnMut(Record) -> Result<(), E>) -> Result<usize, E> {
        // Loom's threads are all one to the system.
        if !cfg!(loom) && self.drainer.get() == current_thread() {
            return Ok(0);
        }
        let mut row = lock(&self.next_drained);
        self.drainer.set(current_thread());
        let _draining = Draining(&self.drainer);
        for count in 0..self.entries.len() {
            let entry = self.entry(*row);
            // Acquire: pairs with the Release in `record`, so the Relaxed loads see its words.
            if entry.turn.load(Ordering::Acquire) != 2 * *row + 1 {
                return Ok(count);
            }
            let [head, micros, address, bytes, stream] =
                entry.words.each_ref().map(|word| word.load(Ordering::Relaxed));
            sink(Record {
                action: Action::ALL[(head >> 32) as usize].0,
                time: Duration::from_micros(micros),
                lane: head as u32,
                address,
                bytes,
                stream,
            })?;
            // Release: pairs with the Acquire in `record`.
            entry.turn.store(2 * (*row + self.entries.len() as u64), Ordering::Release);
            *row += 1;
        }
        Ok(self.entries.len())
    }

    /// Drains the waiting rows as lines of an RMM-format CSV log. A pool that graphs use adds
    /// `graph hold` and `graph release` rows, which RMM's own tools do not know.
    pub fn drain_csv(&self, mut out: impl Write) -> io::Result<usize> {
        self.drain(|Record { action, time, lane, address, bytes, stream }| {
            let action = Action::ALL[action as usize].1;
            let (seconds, micros) = (time.as_secs(), time.subsec_micros());
            let clock = format!(
                "{:02}:{:02}:{:02}.{micros:06}",
                seconds / 3600,
                seconds / 60 % 60,
                seconds % 60
            );
            out.write_all(
                format!("{lane},{clock},{action},{address:#x},{bytes},{stream:#x}\n").as_bytes(),
            )
        })
    }
}

impl std::fmt::Debug for Recorder {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("Recorder")
            .field("rows", &self.entries.len())
            .field("dropped", &self.dropped())
            .finish()
    }
}
