//! Recordings of a program's allocations: RMM's CSV logs and PyTorch's memory snapshots.
//!
//! ```
//! use cupool_cli::trace::{Action, Trace};
//!
//! let trace = Trace::bundled();
//! let mut blocks = vec![None; trace.max_live_blocks];
//! for event in &trace.events {
//!     blocks[event.block as usize] = (event.action == Action::Allocate).then_some(event.bytes);
//! }
//! ```

mod allowance;
mod graphs;
mod ledger;
mod open;
mod rmm;
mod torch;
mod vary;

use std::fmt;
use std::io;
use std::ops::Range;

/// The most rows in a log, or events and blocks in a snapshot.
pub const MAX_ROWS: u64 = 50_000_000;
/// The most streams in a trace.
pub const MAX_STREAMS: usize = 1024;
/// The most bytes that a trace may hold at once.
pub const MAX_LIVE_BYTES: u64 = 4 << 40;
/// The most failed allocations whose details are kept.
pub const MAX_REFUSALS: usize = 16;

/// What an [`Event`] does.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Action {
    /// Makes a block, whose id is not in use.
    Allocate,
    /// Frees a live block.
    Free,
}

/// What an [`Event`]'s block is.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Kind {
    /// A buffer of the recorded program.
    Buffer,
    /// A buffer that lies in graph memory, and so asks nothing more of a pool.
    InGraph,
    /// A run of memory that graphs hold, whether or not buffers are live in it.
    GraphMemory,
}

/// One allocation or free.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Event {
    /// The block's requested size, which may be zero.
    pub bytes: u64,
    /// The block's id, below [`Trace::max_live_blocks`]. It is given out again after the free.
    pub block: u32,
    /// An index into [`Trace::streams`]. A free may name another stream than its allocation.
    pub stream: u16,
    /// Whether the block is made or freed.
    pub action: Action,
    /// What the block is.
    pub kind: Kind,
}

impl Event {
    /// Whether a replay asks it of the pool.
    pub fn is_played(&self) -> bool {
        self.kind != Kind::InGraph
    }

    /// Whether its block counts as live.
    pub fn is_buffer(&self) -> bool {
        self.kind != Kind::GraphMemory
    }
}

/// Where a block came from in the recorded program.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Origin {
    /// The address that the recorded allocator gave it.
    pub address: u64,
    /// An index into [`Trace::stacks`].
    pub stack: u32,
}

/// A call stack, as indices into [`Trace::frames`].
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Stack {
    /// The frame that its blocks are put down to: the innermost in the user's own code, if any is.
    pub holder: u32,
    /// The innermost comes first.
    pub frames: Vec<u32>,
}

/// An allocation that failed in the recorded program.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Refusal {
    /// The number of the event that it precedes.
    pub event: usize,
    /// The size that was asked for.
    pub bytes: Option<u64>,
    /// The stream's handle.
    pub stream: Option<u64>,
    /// An index into [`Trace::stacks`].
    pub stack: u32,
    /// How many of [`Trace::reservations`] precede it.
    pub reservations: usize,
    /// What the driver had left.
    pub device_free_bytes: Option<u64>,
}

/// A change in what the recorded allocator had reserved for one stream.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Reservation {
    /// The number of the event that it precedes, or `None` for what was there before the recording.
    pub event: Option<usize>,
    /// The stream's handle.
    pub stream: u64,
    /// The bytes gained or lost.
    pub bytes: i128,
}

/// A validated recording of one device. Blocks may still be live at its end.
///
/// The recorded allocations and frees are *numbered* from 0. Users see no other numbering.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Trace {
    /// The allocations and frees in order, with those of graph memory among them.
    pub events: Vec<Event>,
    /// How many of them make what was there before the recording began.
    pub prelude: usize,
    /// One entry for each allocation in `events`, in the same order.
    pub origins: Vec<Origin>,
    /// For each allocation in graph memory, the index in `origins` of the run that it lies in.
    pub containers: Vec<u32>,
    /// The recorded handle of each stream. Never empty.
    pub streams: Vec<u64>,
    /// The blocks' call stacks. The first is the empty one.
    pub stacks: Vec<Stack>,
    /// Each function with its file and line, or a label from cupool. The first is the empty one.
    pub frames: Vec<String>,
    /// False for a snapshot that shows only its last moment.
    pub has_history: bool,
    /// The allocate and free rows in the file.
    pub rows: u64,
    /// Buffers that were allocated before the recording began.
    pub inherited: usize,
    /// How many allocations failed in the recorded program. They are not in `events`.
    pub failures: u64,
    /// The first and the last of those, up to [`MAX_REFUSALS`] in all.
    pub refusals: Vec<Refusal>,
    /// The largest sum of the live buffers' requested sizes.
    pub peak_live_bytes: u64,
    /// The same with graph memory in place of the buffers in it. No pool can do with less.
    pub peak_needed_bytes: u64,
    /// The most blocks live at once.
    pub max_live_blocks: usize,
    /// Whose reservations and segments these are: PyTorch's, or in its own snapshots cupool's.
    pub allocator: &'static str,
    /// In order. Empty where they are not known, as in a log.
    pub reservations: Vec<Reservation>,
    /// The addresses of a snapshot's segments at its end.
    pub segments: Vec<Range<u64>>,
}

/// Why a file is not a trace.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Error {
    /// The file's name.
    pub file: String,
    /// The line of a log, counted from 1.
    pub line: Option<u64>,
    /// What is wrong.
    pub cause: String,
}

impl Error {
    fn new(line: Option<u64>, cause: impl ToString) -> Self {
        Self { file: String::new(), line, cause: cause.to_string() }
    }
}

impl fmt::Display for Error {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.line {
            Some(line) => write!(f, "{}: line {line}: {}", self.file, self.cause),
            None => write!(f, "{}: {}", self.file, self.cause),
        }
    }
}

impl std::error::Error for Error {}

impl From<io::Error> for Error {
    fn from(error: io::Error) -> Self {
        Self::new(None, error)
    }
}

impl Trace {
    /// Each event with its number, which is `None` in the prelude. One of graph memory has the number
    /// of the recorded event that it precedes.
    pub fn numbered(&self) -> impl Iterator<Item = (Option<usize>, &Event)> {
        let (prelude, recorded) = self.events.split_at(self.prelude);
        let recorded = recorded.iter().scan(0, |next, event| {
            Some((Some(std::mem::replace(next, *next + usize::from(event.is_buffer()))), event))
        });
        prelude.iter().map(|event| (None, event)).chain(recorded)
    }

    /// The sum of the sizes of the blocks that `counts`, after each of their events, with its number.
    pub fn sums(&self, counts: fn(&Event) -> bool) -> impl Iterator<Item = (Option<usize>, u64)> {
        self.numbered().filter(move |(_, event)| counts(event)).scan(
            0_u64,
            |sum, (number, event)| {
                *sum = match event.action {
                    Action::Allocate => sum.saturating_add(event.bytes),
                    Action::Free => sum.saturating_sub(event.bytes),
                };
                Some((number, *sum))
            },
        )
    }

    fn find_peaks(&mut self) {
        let peak = |counts| self.sums(counts).map(|(_, bytes)| bytes).max().unwrap_or(0);
        (self.peak_live_bytes, self.peak_needed_bytes) =
            (peak(Event::is_buffer), peak(Event::is_played));
    }

    /// Whether the memory that graphs hold raises the peak.
    pub fn has_graphs(&self) -> bool {
        self.peak_needed_bytes > self.peak_live_bytes
    }

    /// Tells a user where the event at `index` is in the recording. This takes a walk through it.
    pub fn place(&self, index: usize) -> String {
        match self.numbered().nth(index) {
            Some((Some(number), _)) => format!("event {number}"),
            Some((None, _)) => "the start".into(),
            None => "the end".into(),
        }
    }

    /// What the recorded allocator had reserved in all, after each of its [`reservations`](Self::reservations).
    pub fn recorded_reserved(&self) -> impl Iterator<Item = (Option<usize>, u64)> {
        self.reservations.iter().scan(0, |sum, change| {
            *sum += change.bytes;
            Some((change.event, (*sum).clamp(0, u64::MAX.into()) as u64))
        })
    }

    /// The most that would have been needed at any of the [`refusals`](Self::refusals), had it been served.
    pub fn needed_for_refusals_bytes(&self) -> Option<u64> {
        let (mut sums, mut needed_bytes) = (self.sums(Event::is_played).peekable(), 0);
        let needed = self.refusals.iter().filter_map(|refusal| {
            while let Some((_, bytes)) = sums.next_if(|&(number, _)| number < Some(refusal.event)) {
                needed_bytes = bytes;
            }
            Some(needed_bytes.saturating_add(refusal.bytes?))
        });
        needed.max()
    }

    /// The most that the recorded allocator had reserved, if that is known.
    pub fn peak_recorded_reserved_bytes(&self) -> Option<u64> {
        self.recorded_reserved().map(|(_, bytes)| bytes).max()
    }
}
