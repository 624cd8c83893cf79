//! The eight traces, ready to replay.

use std::path::Path;

use cupool_cli::trace::{Action, Event, Trace};

use crate::Result;

/// Each trace, and the tightest budget, over its peak live bytes, within which PyTorch 2.11
/// completes it with expandable segments.
pub const TRACES: [(&str, f64); 8] = [
    ("bert-serve-1", 1.10),
    ("four-streams-1", 1.05),
    ("gpt2-train-1", 1.01),
    ("llm-continuous-1", 1.07),
    ("llm-generate-1", 1.01),
    ("lora-train-1", 1.02),
    ("moe-generate-1", 1.04),
    ("resnet-serve-1", 1.02),
];

/// A trace that ends with nothing live, so that it can be replayed again and again.
pub struct Workload {
    /// The trace's name.
    pub name: String,
    /// Its events, then a free for each block that it left live.
    pub events: Vec<Event>,
    /// The most blocks live at once.
    pub slots: usize,
    /// How many streams it uses.
    pub streams: usize,
    /// The largest sum of the live blocks' sizes, where graph memory is such a block.
    pub peak_live_bytes: u64,
    /// The budget that PyTorch needs.
    pub torch_budget_bytes: u64,
}

impl Workload {
    /// Reads the eight [`TRACES`] from `folder`.
    pub fn load_all(folder: &Path) -> Result<Vec<Self>> {
        Self::load_each(folder, |trace| trace)
    }

    /// The same as traffic that never repeats.
    pub fn load_fresh(folder: &Path) -> Result<Vec<Self>> {
        Self::load_each(folder, |trace| trace.fresh())
    }

    fn load_each(folder: &Path, change: impl Fn(Trace) -> Trace) -> Result<Vec<Self>> {
        let load = |&(name, torch_budget): &(&str, f64)| {
            let trace = Trace::open(folder.join(format!("{name}.csv.gz")))?;
            Ok(Self::new(name, change(trace), torch_budget))
        };
        TRACES.iter().map(load).collect()
    }

    /// Reads any one trace, for which PyTorch's budget is not known.
    pub fn load(file: &Path) -> Result<Self> {
        Ok(Self::new(&file.to_string_lossy(), Trace::open(file)?, 0.0))
    }

    fn new(name: &str, trace: Trace, torch_budget: f64) -> Self {
        let mut events = trace.events;
        events.retain(Event::is_played);
        let mut live = vec![None; trace.max_live_blocks];
        for event in &events {
            live[event.block as usize] = (event.action == Action::Allocate).then_some(*event);
        }
        events.extend(live.iter().flatten().map(|&event| Event { action: Action::Free, ..event }));
        Self {
            name: name.into(),
            events,
            slots: trace.max_live_blocks,
            streams: trace.streams.len(),
            peak_live_bytes: trace.peak_needed_bytes,
            torch_budget_bytes: (trace.peak_live_bytes as f64 * torch_budget) as u64,
        }
    }

    /// The `Header` and `Event`s that peers/replay.hpp reads.
    pub fn to_bytes(&self) -> Vec<u8> {
        let counts = [self.events.len(), self.slots, self.streams].map(|count| count as u64);
        let header = counts.into_iter().chain([self.peak_live_bytes, self.torch_budget_bytes]);
        let mut bytes: Vec<u8> = header.flat_map(u64::to_ne_bytes).collect();
        for event in &self.events {
            bytes.extend(event.bytes.to_ne_bytes());
            bytes.extend(event.block.to_ne_bytes());
            bytes.extend(event.stream.to_ne_bytes());
            bytes.extend(u16::from(event.action == Action::Free).to_ne_bytes());
        }
        bytes
    }
}
