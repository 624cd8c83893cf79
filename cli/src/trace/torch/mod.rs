//! PyTorch's memory snapshot: the events in `device_traces`, and the final state in `segments`.

mod pickle;
mod private;
mod stacks;

use std::collections::{BTreeMap, BTreeSet};
use std::io::Read;
use std::ops::Range;

pub use self::pickle::PROTO;
use self::pickle::{Pickle, Value};
use self::private::{Private, first_captures, is_private_id, names_private_pool};
use self::stacks::Stacks;
use super::allowance::Allowance;
use super::graphs::When;
use super::ledger::{Ledger, Row};
use super::{MAX_ROWS, Refusal, Reservation, Trace};

pub fn read(input: impl Read, device: Option<u32>, allowance: &Allowance) -> Result<Trace, String> {
    let file = read_whole(input, allowance)?;
    let (pickle, root) = Pickle::read(&file, allowance)?;
    let snapshot = Snapshot::new(&pickle, root)?;
    let device = snapshot.choose(device)?;
    let history = snapshot.histories.get(device as usize).and_then(|&entries| pickle.list(entries));
    let history = history.unwrap_or_default();
    let segments =
        || snapshot.segments.iter().enumerate().filter(|it| snapshot.device(*it.1) == device);
    let in_history = |index, cause| format!("device_traces[{device}][{index}]: {cause}");
    let in_segment = |index, cause| format!("segments[{index}]: {cause}");

    let mut reader = Reader::new(&pickle, allowance);
    let mut private = Private::default();
    let captures = first_captures(&pickle, history);
    for (index, &segment) in segments() {
        reader.note_segment(segment, &mut private).map_err(|cause| in_segment(index, cause))?;
    }
    for (index, &entry) in history.iter().enumerate().rev() {
        let stream = pickle.integer_of(entry, "stream").unwrap_or(0);
        let has_captured = captures.get(&stream).is_some_and(|&first| first < index);
        reader
            .undo(index, entry, has_captured, &mut private)
            .map_err(|cause| in_history(index, cause))?;
    }
    for (range, stream) in private.remove(0..u64::MAX) {
        reader.hold(None, range, stream)?;
    }
    for (index, &entry) in history.iter().enumerate() {
        reader.entry(index, entry).map_err(|cause| in_history(index, cause))?;
    }
    for (index, &segment) in segments() {
        reader.blocks(segment).map_err(|cause| in_segment(index, cause))?;
    }
    let mut trace = reader.finish()?;
    // Unless it is asked for more, PyTorch's older interface keeps only the latest entry.
    trace.has_history = history.len() > 1 && trace.rows > 0;
    let is_own = pickle.text_of(root, "allocator") == Some(b"cupool");
    trace.allocator = if is_own { "cupool" } else { "PyTorch" };
    // A dump from cupool has only its final segments.
    if is_own && trace.has_history {
        trace.reservations.clear();
        trace.refusals.iter_mut().for_each(|refusal| refusal.reservations = 0);
    }
    Ok(trace)
}

fn read_whole(mut input: impl Read, allowance: &Allowance) -> Result<Vec<u8>, String> {
    const STEP_BYTES: u64 = 1 << 20;
    let mut file = Vec::new();
    while (&mut input).take(STEP_BYTES).read_to_end(&mut file).map_err(|it| it.to_string())? > 0 {
        allowance.check(file.len())?;
        if file.len() as u64 > pickle::MAX_BYTES {
            return Err("the snapshot is over the limit of 1 GiB: lower max_entries".into());
        }
    }
    Ok(file)
}

/// The two lists of a snapshot, for all devices.
struct Snapshot<'a> {
    pickle: &'a Pickle<'a>,
    segments: &'a [Value],
    histories: &'a [Value],
}

impl<'a> Snapshot<'a> {
    /// `root` is from `_snapshot()`, or is the bare list of segments from `memory_snapshot()`.
    fn new(pickle: &'a Pickle<'a>, root: Value) -> Result<Self, String> {
        let is_segment = |&item: &Value| pickle.get(item, "blocks").is_some();
        let bare = pickle.list(root).filter(|items| items.iter().all(is_segment));
        let segments = bare
            .or(pickle.list_of(root, "segments"))
            .ok_or("the pickle is not a PyTorch memory snapshot: it has no list of segments")?;
        let histories = pickle.list_of(root, "device_traces").unwrap_or_default();
        let blocks = segments.iter().filter_map(|&segment| pickle.list_of(segment, "blocks"));
        let lists = histories.iter().filter_map(|&entries| pickle.list(entries)).chain(blocks);
        match lists.map(<[Value]>::len).sum::<usize>() {
            count if count > pickle.values() => Err(
                "the pickle lists the same blocks or entries many times over, as no snapshot does"
                    .into(),
            ),
            count if count as u64 > MAX_ROWS => {
                Err(format!("more entries and blocks than the limit of {MAX_ROWS}"))
            }
            _ => Ok(Self { pickle, segments, histories }),
        }
    }

    fn device(&self, segment: Value) -> u64 {
        self.pickle.integer_of(segment, "device").unwrap_or(0)
    }

    fn device_that_failed(&self) -> Option<u64> {
        let is_failure = |&entry: &Value| self.pickle.text_of(entry, "action") == Some(b"oom");
        let mut histories =
            self.histories.iter().map(|&it| self.pickle.list(it).unwrap_or_default());
        histories.position(|entries| entries.iter().any(is_failure)).map(|device| device as u64)
    }

    /// The device to read, among those that have any allocation.
    fn choose(&self, wanted: Option<u32>) -> Result<u64, String> {
        let pickle = self.pickle;
        let is_event = |&entry: &Value| {
            matches!(pickle.text_of(entry, "action"), Some(b"alloc" | b"free_completed"))
        };
        let has_events =
            |&entries: &Value| pickle.list(entries).is_some_and(|it| it.iter().any(is_event));
        let has_blocks = |&&segment: &&Value| {
            let blocks = pickle.list_of(segment, "blocks");
            // A segment with no such list is kept, so that the error names it.
            blocks
                .is_none_or(|blocks| blocks.iter().any(|&it| is_active(pickle, it) != Some(false)))
        };
        let mut used: BTreeSet<u64> =
            (0..).zip(self.histories).filter(|(_, it)| has_events(it)).map(|(n, _)| n).collect();
        used.extend(self.segments.iter().filter(has_blocks).map(|&segment| self.device(segment)));
        let names: Vec<_> = used.iter().take(64).map(u64::to_string).collect();
        let names = names.join(", ");
        match (wanted.map(u64::from), used.first()) {
            // Reading it says so, and tells of any allocation that failed.
            (device, None) => Ok(device.or(self.device_that_failed()).unwrap_or(0)),
            (Some(device), _) if used.contains(&device) => Ok(device),
            (Some(device), _) => Err(format!("nothing on device {device}; it has: {names}")),
            (None, Some(&only)) if used.len() == 1 => Ok(only),
            (None, _) => Err(format!("the snapshot has devices {names}: choose one with --device")),
        }
    }
}

fn is_active(pickle: &Pickle, block: Value) -> Option<bool> {
    pickle.text_of(block, "state").map(|state| state.starts_with(b"active"))
}

/// Reads one device: its history backwards from the final segments, and then forwards.
struct Reader<'a> {
    pickle: &'a Pickle<'a>,
    allowance: &'a Allowance,
    ledger: Ledger,
    stacks: Stacks,
    /// The ranges that become private, the earliest last, each with its entry's index and its stream.
    holds: Vec<(usize, Range<u64>, u64)>,
    /// Likewise those that cease to be.
    releases: Vec<(usize, Range<u64>)>,
    /// What each stream has reserved at the end, and once the history is undone, at the start.
    reserved_bytes: BTreeMap<u64, i128>,
    reservations: Vec<Reservation>,
    segments: Vec<Range<u64>>,
}

impl<'a> Reader<'a> {
    fn new(pickle: &'a Pickle<'a>, allowance: &'a Allowance) -> Self {
        Self {
            pickle,
            allowance,
            ledger: Ledger::default(),
            stacks: Stacks::new(),
            holds: Vec::new(),
            releases: Vec::new(),
            reserved_bytes: BTreeMap::new(),
            reservations: Vec::new(),
            segments: Vec::new(),
        }
    }

    fn check_allowance(&self) -> Result<(), String> {
        let own_bytes = size_of::<Reservation>()
            * (self.reservations.len() + self.holds.len() + self.releases.len())
            + size_of::<Range<u64>>() * self.segments.len();
        let parts = [self.pickle.host_bytes(), self.ledger.host_bytes(), self.stacks.host_bytes()];
        self.allowance.check(own_bytes + parts.iter().sum::<usize>())
    }

    /// The range and stream that a dict gives under these two keys and `stream`.
    fn extent(&self, dict: Value, address: &str, size: &str) -> Result<Row, String> {
        let integer = |key| self.pickle.integer_of(dict, key);
        Ok(Row {
            address: integer(address)?,
            bytes: integer(size)?,
            // The oldest snapshots give a segment no stream.
            stream: self.pickle.get(dict, "stream").map_or(Ok(0), |_| integer("stream"))?,
            stack: 0,
        })
    }

    fn note_segment(&mut self, segment: Value, private: &mut Private) -> Result<(), String> {
        let row = self.extent(segment, "address", "total_size")?;
        *self.reserved_bytes.entry(row.stream).or_default() += i128::from(row.bytes);
        self.segments.push(row.range());
        if is_private_id(self.pickle, segment, "segment_pool_id") == Some(true) {
            private.insert(row.range(), row.stream);
        }
        self.check_allowance()
    }

    /// The range of an entry that reserves memory or gives it back, and the change in bytes.
    fn reservation(&self, entry: Value) -> Result<Option<(Row, i128)>, String> {
        let sign = match self.pickle.text_of(entry, "action") {
            Some(b"segment_alloc" | b"segment_map") => 1,
            Some(b"segment_free" | b"segment_unmap") => -1,
            _ => return Ok(None),
        };
        self.extent(entry, "addr", "size").map(|row| Some((row, sign * i128::from(row.bytes))))
    }

    /// `has_captured` says whether a capture had begun on the entry's stream by then.
    fn undo(
        &mut self,
        index: usize,
        entry: Value,
        has_captured: bool,
        private: &mut Private,
    ) -> Result<(), String> {
        let Some((row, change)) = self.reservation(entry)? else { return Ok(()) };
        *self.reserved_bytes.entry(row.stream).or_default() -= change;
        // A sleep and a wake unmap and map all pages, in the name of no private pool, and change no hold.
        let is_private = names_private_pool(self.pickle, entry);
        if change > 0 && is_private != Some(false) {
            let parts = private.remove(row.range()).into_iter();
            self.holds.extend(parts.map(|(range, stream)| (index, range, stream)));
        } else if change < 0 && is_private.unwrap_or(has_captured) {
            private.insert(row.range(), row.stream);
            self.releases.push((index, row.range()));
        }
        self.check_allowance()
    }

    fn hold(&mut self, since: When, range: Range<u64>, stream: u64) -> Result<(), String> {
        let row = Row { address: range.start, bytes: range.end - range.start, stream, stack: 0 };
        self.ledger.hold(since, row)
    }

    fn entry(&mut self, index: usize, entry: Value) -> Result<(), String> {
        let now = Some(self.ledger.position());
        if let Some((row, bytes)) = self.reservation(entry)? {
            self.reservations.push(Reservation { event: now, stream: row.stream, bytes });
        }
        while let Some((_, range, stream)) = self.holds.pop_if(|hold| hold.0 == index) {
            self.hold(now, range, stream)?;
        }
        if let Some((_, range)) = self.releases.pop_if(|release| release.0 == index) {
            self.ledger.release(range);
        }
        match self.pickle.text_of(entry, "action").ok_or("no \"action\"")? {
            b"alloc" => self.row(entry).and_then(|row| self.ledger.allocate(row))?,
            // The bytes stay in use from `free_requested` until this. Its stack is that of the free.
            b"free_completed" => self.ledger.free(self.extent(entry, "addr", "size")?)?,
            b"graph_hold" => self.ledger.hold(now, self.extent(entry, "addr", "size")?)?,
            b"graph_release" => self.ledger.release(self.extent(entry, "addr", "size")?.range()),
            b"oom" => {
                let integer = |key| self.pickle.integer_of(entry, key).ok();
                self.ledger.fail(Refusal {
                    bytes: integer("size"),
                    stream: integer("stream"),
                    stack: self.stacks.of(self.pickle, entry),
                    reservations: self.reserved_bytes.len() + self.reservations.len(),
                    device_free_bytes: integer("device_free"),
                    ..Refusal::default()
                });
            }
            _ => {}
        }
        self.check_allowance()
    }

    fn row(&mut self, entry: Value) -> Result<Row, String> {
        Ok(Row { stack: self.stacks.of(self.pickle, entry), ..self.extent(entry, "addr", "size")? })
    }

    /// Enters the blocks of a final segment that no entry has shown.
    fn blocks(&mut self, segment: Value) -> Result<(), String> {
        let pickle = self.pickle;
        let Row { mut address, stream, .. } = self.extent(segment, "address", "total_size")?;
        for &block in pickle.list_of(segment, "blocks").ok_or("no list \"blocks\"")? {
            let size = pickle.integer_of(block, "size")?;
            if is_active(pickle, block).ok_or("no \"state\"")? {
                // Up to PyTorch 2.0, a block's stack is in a list of those that had its place.
                let history = pickle.list_of(block, "history").and_then(|it| it.first());
                self.ledger.outlives(Row {
                    address: pickle.integer_of(block, "address").unwrap_or(address),
                    bytes: pickle.integer_of(block, "requested_size").unwrap_or(size),
                    stream,
                    stack: self.stacks.of(pickle, *history.unwrap_or(&block)),
                })?;
                self.check_allowance()?;
            }
            address = address.saturating_add(size);
        }
        Ok(())
    }

    fn finish(self) -> Result<Trace, String> {
        let mut trace = self.ledger.finish()?;
        self.stacks.finish(&mut trace);
        let earlier = self.reserved_bytes.into_iter();
        let mut earlier: Vec<_> =
            earlier.map(|(stream, bytes)| Reservation { event: None, stream, bytes }).collect();
        // No sum on the way may be above the whole, though a stream's share can be below zero.
        earlier.sort_by_key(|reservation| reservation.bytes);
        trace.reservations = [earlier, self.reservations].concat();
        Ok(Trace { segments: self.segments, ..trace })
    }
}
