//! A pool's state and history in the form of PyTorch's memory snapshots.
//!
//! Every number is an `i64`. A large `u64` is pickled in nine bytes, which the web viewer reads as
//! a `BigInt` and then cannot add to other numbers.

use std::collections::{BTreeMap, HashMap};
use std::io::{self, Write};

use serde::Serialize;

use super::{BlockInfo, BlockState, Dump};
use crate::meter::{Action, Record};

#[derive(Serialize)]
struct Snapshot<'a> {
    /// Tells a reader that the segments are not PyTorch's, and that their growth is not in the history.
    allocator: &'static str,
    segments: Vec<Segment<'a>>,
    device_traces: [Vec<Entry<'a>>; 1],
}

/// A run of adjacent blocks on one stream, which fill it.
#[derive(Default, Serialize)]
struct Segment<'a> {
    device: i64,
    address: i64,
    total_size: i64,
    allocated_size: i64,
    active_size: i64,
    requested_size: i64,
    stream: i64,
    segment_type: &'static str,
    segment_pool_id: (i64, i64),
    frames: Vec<Frame<'a>>,
    blocks: Vec<Block<'a>>,
}

#[derive(Serialize)]
struct Block<'a> {
    address: i64,
    size: i64,
    requested_size: i64,
    state: &'static str,
    frames: Vec<Frame<'a>>,
}

#[derive(Clone, Serialize)]
struct Frame<'a> {
    name: &'a str,
    filename: &'static str,
    line: i64,
}

#[derive(Serialize)]
struct Entry<'a> {
    action: &'static str,
    addr: i64,
    size: i64,
    stream: i64,
    time_us: i64,
    /// The viewer wants this of a failure, and the recorder does not know it.
    #[serde(skip_serializing_if = "Option::is_none")]
    device_free: Option<i64>,
    frames: Vec<Frame<'a>>,
}

/// The recorded allocations that were never freed: each one's index in the history, by address.
type Survivors = BTreeMap<u64, usize>;

impl Dump {
    /// Writes a pickle that `torch.cuda._memory_viz`, <https://pytorch.org/memory_viz> and the
    /// `cupool` command open. It needs the `snapshot` feature.
    ///
    /// `history` is what a [`Recorder`](crate::Recorder) collected up to this dump, with no rows
    /// dropped, or it is empty. A live buffer's label becomes its stack trace. The pool appears as
    /// device 0, and its segments as they are now: their growth is not in the history. Graph memory
    /// appears as `graph_hold` and `graph_release` entries, or with no history as a private pool.
    ///
    /// ```
    /// use std::sync::Arc;
    /// use cupool::{MIB, Pool, Recorder};
    ///
    /// let recorder = Arc::new(Recorder::new(1024));
    /// let pool = Pool::host().budget(MIB).recorder(recorder.clone()).build()?;
    /// let weights = pool.host_lane()?.alloc::<f32>(1000)?;
    ///
    /// let (mut history, mut file) = (Vec::new(), Vec::new());
    /// recorder.drain(|record| std::io::Result::Ok(history.push(record)))?;
    /// pool.dump()?.write_snapshot(&history, &mut file)?;
    /// # Ok::<(), Box<dyn std::error::Error>>(())
    /// ```
    pub fn write_snapshot(&self, history: &[Record], out: impl Write) -> io::Result<()> {
        let survivors = survivors(history);
        let segments = segments(&self.blocks, &survivors, history.is_empty());
        let entries = entries(history, &survivors, &segments);
        let snapshot = Snapshot { allocator: "cupool", segments, device_traces: [entries] };
        let mut out = io::BufWriter::new(out);
        serde_pickle::to_writer(&mut out, &snapshot, Default::default()).map_err(|error| {
            match error {
                serde_pickle::Error::Io(error) => error,
                error => io::Error::other(error),
            }
        })?;
        out.flush()
    }
}

fn survivors(history: &[Record]) -> Survivors {
    let mut survivors = Survivors::new();
    for (index, record) in history.iter().enumerate() {
        match record.action {
            Action::Allocate => survivors.insert(record.address, index),
            Action::Free => survivors.remove(&record.address),
            Action::Failure | Action::GraphHold | Action::GraphRelease => None,
        };
    }
    survivors
}

/// A reader takes a private pool to be as old as its segments, so graph memory may be one only if
/// there is no history to contradict that.
fn segments<'a>(blocks: &'a [BlockInfo], survivors: &Survivors, is_bare: bool) -> Vec<Segment<'a>> {
    let owner = |block: &BlockInfo| (block.stream, is_bare && block.state == BlockState::Graph);
    let runs = blocks.chunk_by(|a, b| a.address + a.bytes == b.address && owner(a) == owner(b));
    let segment = |run: &'a [BlockInfo]| {
        let (address, stream) = (run[0].address as i64, run[0].stream.unwrap_or(0) as i64);
        let mut segment = Segment { address, stream, segment_type: "large", ..Segment::default() };
        segment.segment_pool_id = (owner(&run[0]).1.into(), 0);
        run.iter().for_each(|block| segment.add(block, survivors));
        segment
    };
    runs.map(segment).filter(|segment| segment.total_size > 0).collect()
}

impl<'a> Segment<'a> {
    fn add(&mut self, block: &'a BlockInfo, survivors: &Survivors) {
        let end = block.address + block.bytes;
        // A guard zone puts a buffer's address past the start of its block.
        let buffer = survivors.range(block.address..end).next().map(|(&address, _)| address);
        let (state, start) = match block.state {
            BlockState::Live => ("active_allocated", buffer.unwrap_or(block.address)),
            BlockState::Pending => ("active_pending_free", block.address),
            BlockState::Graph | BlockState::Free => ("inactive", end),
        };
        self.push("inactive", start - block.address, 0, None);
        self.push(state, end - start, block.requested_bytes, block.label.as_deref());
        self.active_size += (end - start) as i64;
        if block.state == BlockState::Live {
            self.allocated_size += (end - start) as i64;
            self.requested_size += block.requested_bytes as i64;
        }
    }

    fn push(&mut self, state: &'static str, bytes: u64, requested: u64, label: Option<&'a str>) {
        if bytes > 0 {
            self.blocks.push(Block {
                address: self.address + self.total_size,
                size: bytes as i64,
                requested_size: requested as i64,
                state,
                frames: label
                    .map(|name| Frame { name, filename: "", line: 0 })
                    .into_iter()
                    .collect(),
            });
            self.total_size += bytes as i64;
        }
    }
}

fn entries<'a>(
    history: &[Record],
    survivors: &Survivors,
    segments: &[Segment<'a>],
) -> Vec<Entry<'a>> {
    let blocks = segments.iter().flat_map(|segment| &segment.blocks);
    let labels: HashMap<_, _> = blocks
        .filter_map(|block| Some((*survivors.get(&(block.address as u64))?, &block.frames)))
        .collect();
    let mut entries = Vec::new();
    for (index, record) in history.iter().enumerate() {
        let addr = record.address as i64;
        // The viewer needs a segment around every block. One whose pages have since been moved or
        // trimmed gets a segment of its own, for as long as it lives.
        let after = segments.partition_point(|segment| segment.address <= addr);
        let has_segment = segments[..after].last().is_some_and(|s| addr < s.address + s.total_size);
        let actions: &[_] = match (record.action, has_segment) {
            (Action::Failure, _) => &["oom"],
            (Action::GraphHold, _) => &["graph_hold"],
            (Action::GraphRelease, _) => &["graph_release"],
            _ if record.bytes == 0 => &[],
            (Action::Allocate, true) => &["alloc"],
            (Action::Allocate, false) => &["segment_alloc", "alloc"],
            (Action::Free, true) => &["free_requested", "free_completed"],
            (Action::Free, false) => &["free_requested", "free_completed", "segment_free"],
        };
        entries.extend(actions.iter().map(|&action| Entry {
            action,
            addr,
            size: record.bytes.min(i64::MAX as u64) as i64,
            stream: record.stream as i64,
            time_us: record.time.as_micros() as i64,
            device_free: (record.action == Action::Failure).then_some(0),
            frames: labels.get(&index).map_or(Vec::new(), |&frames| frames.clone()),
        }));
    }
    entries
}
