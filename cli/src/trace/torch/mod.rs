//! PyTorch's memory snapshot: the events in `device_traces`, and the final state in `segments`.

use std::collections::{BTreeSet, HashMap};
use std::io::Read;

use super::ledger::{Ledger, Row};
use super::pickle::{self, Pickle, Value};
use super::{MAX_ROWS, Trace};

/// How far up a call stack a label is sought.
const MAX_FRAMES: usize = 256;
/// How much of a file's or a function's name goes into a label.
const MAX_NAME_BYTES: usize = 200;

pub fn read(input: impl Read, device: Option<u32>) -> Result<Trace, String> {
    let mut file = Vec::new();
    input.take(pickle::MAX_BYTES + 1).read_to_end(&mut file).map_err(|error| error.to_string())?;
    if file.len() as u64 > pickle::MAX_BYTES {
        return Err("the snapshot is over the limit of 1 GiB: lower max_entries".into());
    }
    let (pickle, root) = Pickle::read(&file)?;
    let list = |key| {
        let items = pickle.get(root, key).and_then(|value| pickle.list(value));
        items.ok_or(format!("the pickle is not a PyTorch memory snapshot: it has no list {key:?}"))
    };
    let (segments, histories) = (list("segments")?, list("device_traces")?);
    let mut reader = Reader::new(&pickle);
    let device = reader.choose(device, segments, histories)?;
    let history = histories.get(device as usize).and_then(|&events| pickle.list(events));
    for (index, &event) in history.unwrap_or_default().iter().enumerate() {
        reader
            .event(event)
            .map_err(|cause| format!("device_traces[{device}][{index}]: {cause}"))?;
    }
    for (index, &segment) in segments.iter().enumerate() {
        reader.segment(segment, device).map_err(|cause| format!("segments[{index}]: {cause}"))?;
    }
    reader.finish()
}

struct Reader<'a> {
    pickle: &'a Pickle<'a>,
    ledger: Ledger,
    /// Events and blocks visited. Shared lists can make this far more than the file's length.
    visited: u64,
    labels: HashMap<String, u32>,
    /// The label of each list of frames seen, since events share them.
    stacks: HashMap<u32, u32>,
    /// Each change in reserved bytes, after so many events.
    changes: Vec<(usize, i128)>,
    final_reserved_bytes: i128,
}

impl<'a> Reader<'a> {
    fn new(pickle: &'a Pickle<'a>) -> Self {
        Self {
            pickle,
            ledger: Ledger::default(),
            visited: 0,
            labels: HashMap::from([(String::new(), 0)]),
            stacks: HashMap::new(),
            changes: Vec::new(),
            final_reserved_bytes: 0,
        }
    }

    fn choose(
        &self,
        wanted: Option<u32>,
        segments: &[Value],
        histories: &[Value],
    ) -> Result<u64, String> {
        let recorded = |&events: &Value| self.pickle.list(events).is_some_and(|e| !e.is_empty());
        let mut used: BTreeSet<u64> =
            (0..).zip(histories).filter(|(_, events)| recorded(events)).map(|(n, _)| n).collect();
        used.extend(segments.iter().map(|&segment| self.device(segment)));
        let names: Vec<_> = used.iter().take(64).map(u64::to_string).collect();
        let names = names.join(", ");
        match (wanted.map(u64::from), used.first()) {
            (_, None) => Err("the recording holds no allocations".into()),
            (Some(device), _) if used.contains(&device) => Ok(device),
            (Some(device), _) => Err(format!("nothing on device {device}; it has: {names}")),
            (None, Some(&only)) if used.len() == 1 => Ok(only),
            (None, _) => Err(format!("the snapshot has devices {names}: choose one with --device")),
        }
    }

    fn device(&self, segment: Value) -> u64 {
        self.integer(segment, "device").unwrap_or(0)
    }

    fn event(&mut self, event: Value) -> Result<(), String> {
        self.visit()?;
        match self.text(event, "action").ok_or("no \"action\"")? {
            b"alloc" => self.row(event).and_then(|row| self.ledger.allocate(row)),
            // The bytes stay in use from `free_requested` until this.
            b"free_completed" => self.row(event).and_then(|row| self.ledger.free(row)),
            b"segment_alloc" | b"segment_map" => self.reserve(event, 1),
            b"segment_free" | b"segment_unmap" => self.reserve(event, -1),
            b"oom" => {
                self.ledger.fail();
                Ok(())
            }
            _ => Ok(()),
        }
    }

    fn reserve(&mut self, event: Value, sign: i128) -> Result<(), String> {
        let bytes = i128::from(self.integer(event, "size")?);
        self.changes.push((self.ledger.position(), sign * bytes));
        Ok(())
    }

    fn row(&mut self, event: Value) -> Result<Row, String> {
        Ok(Row {
            address: self.integer(event, "addr")?,
            bytes: self.integer(event, "size")?,
            stream: self.integer(event, "stream")?,
            label: self.label(event),
        })
    }

    fn segment(&mut self, segment: Value, device: u64) -> Result<(), String> {
        if self.device(segment) != device {
            return Ok(());
        }
        self.final_reserved_bytes += i128::from(self.integer(segment, "total_size")?);
        let stream = self.integer(segment, "stream")?;
        let mut address = self.integer(segment, "address")?;
        let blocks = self.pickle.get(segment, "blocks").and_then(|list| self.pickle.list(list));
        for &block in blocks.ok_or("no list \"blocks\"")? {
            self.visit()?;
            let size = self.integer(block, "size")?;
            if self.text(block, "state").ok_or("no \"state\"")?.starts_with(b"active") {
                let bytes = self.integer(block, "requested_size").unwrap_or(size);
                let address = self.integer(block, "address").unwrap_or(address);
                let label = self.label(block);
                self.ledger.outlives(Row { address, bytes, stream, label })?;
            }
            address = address.saturating_add(size);
        }
        Ok(())
    }

    fn finish(self) -> Result<Trace, String> {
        let mut labels = vec![String::new(); self.labels.len()];
        for (label, index) in self.labels {
            labels[index as usize] = label;
        }
        let mut trace = self.ledger.finish(labels)?;
        let changed: i128 = self.changes.iter().map(|&(_, bytes)| bytes).sum();
        let mut reserved = self.final_reserved_bytes - changed;
        let changes = self.changes.iter().map(|&(event, bytes)| (event + trace.inherited, bytes));
        trace.recorded_reserved = std::iter::once((0, 0))
            .chain(changes)
            .map(|(event, bytes)| {
                reserved += bytes;
                (event, reserved.clamp(0, u64::MAX.into()) as u64)
            })
            .collect();
        Ok(trace)
    }

    fn visit(&mut self) -> Result<(), String> {
        self.visited += 1;
        if self.visited > MAX_ROWS {
            return Err(format!("more events and blocks than the limit of {MAX_ROWS}"));
        }
        Ok(())
    }

    fn label(&mut self, entry: Value) -> u32 {
        let Some(frames @ Value::List(stack)) = self.pickle.get(entry, "frames") else { return 0 };
        if let Some(&label) = self.stacks.get(&stack) {
            return label;
        }
        let name = self.caller(self.pickle.list(frames).unwrap_or_default()).unwrap_or_default();
        let next = self.labels.len() as u32;
        let label = *self.labels.entry(name).or_insert(next);
        self.stacks.insert(stack, label);
        label
    }

    /// Names the innermost Python frame that is not a dispatch hook, or else the innermost frame.
    fn caller(&self, frames: &[Value]) -> Option<String> {
        let file = |frame| self.text(frame, "filename").unwrap_or_default();
        let python = frames.iter().take(MAX_FRAMES).find(|&&frame| {
            file(frame).ends_with(b".py") && self.text(frame, "name") != Some(b"__torch_function__")
        });
        let frame = *python.or(frames.first())?;
        let name = self.text(frame, "name")?;
        let name = String::from_utf8_lossy(&name[..name.len().min(MAX_NAME_BYTES)]);
        let file = file(frame);
        if file.is_empty() {
            return Some(name.into_owned());
        }
        let file = String::from_utf8_lossy(&file[file.len().saturating_sub(MAX_NAME_BYTES)..]);
        let file = file.rsplit("-packages/").next()?;
        Some(format!("{name} ({file}:{})", self.integer(frame, "line").unwrap_or(0)))
    }

    fn text(&self, dict: Value, key: &str) -> Option<&'a [u8]> {
        self.pickle.text(self.pickle.get(dict, key)?)
    }

    fn integer(&self, dict: Value, key: &str) -> Result<u64, String> {
        match self.pickle.get(dict, key) {
            Some(Value::Integer(number)) => Ok(number),
            _ => Err(format!("{key:?} is missing or is not a whole number")),
        }
    }
}
