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

mod ledger;
mod pickle;
mod rmm;
mod torch;
mod vary;

use std::fmt;
use std::fs::File;
use std::io::{self, BufRead, BufReader, Read};
use std::path::Path;

use flate2::bufread::MultiGzDecoder;

/// The most rows in a log, or events and blocks in a snapshot.
pub const MAX_ROWS: u64 = 50_000_000;
/// The most streams in a trace.
pub const MAX_STREAMS: usize = 1024;
/// The most bytes that a trace may hold at once.
pub const MAX_LIVE_BYTES: u64 = 4 << 40;

/// What an [`Event`] does.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Action {
    /// Makes a block, whose id is not in use.
    Allocate,
    /// Frees a live block.
    Free,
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
}

/// Where a block came from in the recorded program.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Origin {
    /// The address that the recorded allocator gave it.
    pub address: u64,
    /// An index into [`Trace::labels`].
    pub label: u32,
}

/// A validated recording of one device. Blocks may still be live at its end.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Trace {
    /// The allocations and frees in order, led by those of the [`inherited`](Self::inherited)
    /// blocks.
    pub events: Vec<Event>,
    /// One entry for each allocation in `events`, in the same order.
    pub origins: Vec<Origin>,
    /// The recorded handle of each stream. Never empty.
    pub streams: Vec<u64>,
    /// The blocks' labels. The first is the empty one.
    pub labels: Vec<String>,
    /// The allocate and free rows in the file.
    pub rows: u64,
    /// Blocks that were allocated before the recording began.
    pub inherited: usize,
    /// Allocations that failed in the recorded program. They are not in `events`.
    pub failures: u64,
    /// The largest sum of the live blocks' requested sizes.
    pub peak_live_bytes: u64,
    /// The index of the first event after which that much is live.
    pub peak_event: usize,
    /// The most blocks live at once.
    pub max_live_blocks: usize,
    /// For a snapshot, each change in the bytes that PyTorch had reserved, with the index of the
    /// event that it precedes. Empty for a log.
    pub recorded_reserved: Vec<(usize, u64)>,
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
    /// The name of the [`bundled`](Self::bundled) trace.
    pub const BUNDLED: &str = "resnet-serve-1";

    /// ResNet-50 serving batches of varied size, as recorded from PyTorch.
    pub fn bundled() -> Self {
        let log: &[u8] = include_bytes!("../../traces/resnet-serve-1.csv.gz");
        Self::read(log, Self::BUNDLED, None).expect("the bundled trace is valid")
    }

    /// Reads a log, or a snapshot of one device, from a file.
    pub fn open(path: impl AsRef<Path>) -> Result<Self, Error> {
        let file = path.as_ref().display().to_string();
        match File::open(path) {
            Ok(input) => Self::read(input, &file, None),
            Err(error) => Err(Error { file, ..error.into() }),
        }
    }

    /// Reads a log or a snapshot, plain or gzipped, telling them apart by content.
    ///
    /// `file` names the input in errors. `device` picks one of a snapshot's devices, and is needed
    /// only if several were used.
    pub fn read(input: impl Read, file: &str, device: Option<u32>) -> Result<Self, Error> {
        unpack(BufReader::new(input), device)
            .map_err(|error| Error { file: file.to_owned(), ..error })
    }

    /// The most that PyTorch had reserved, if this is a snapshot.
    pub fn peak_recorded_reserved_bytes(&self) -> Option<u64> {
        self.recorded_reserved.iter().map(|&(_, bytes)| bytes).max()
    }
}

fn unpack(mut input: impl BufRead, device: Option<u32>) -> Result<Trace, Error> {
    if input.fill_buf()?.starts_with(b"\x1f\x8b") {
        parse(BufReader::new(MultiGzDecoder::new(input)), device)
    } else {
        parse(input, device)
    }
}

fn parse(mut input: impl BufRead, device: Option<u32>) -> Result<Trace, Error> {
    match input.fill_buf()? {
        [] => Err(Error::new(None, "the file is empty")),
        [b'P', b'K', 3, 4, ..] => Err(Error::new(
            None,
            "this is a zip archive, a workbook or a checkpoint; give a CSV log or a memory snapshot",
        )),
        [pickle::PROTO, ..] => torch::read(input, device).map_err(|cause| Error::new(None, cause)),
        _ => rmm::read(input),
    }
}
