//! Follows the memory that graphs hold, and turns it into blocks that a replay can allocate.
//!
//! A *run* is a range of held addresses. Ranges that overlap become one run, which is as old as the
//! oldest of them and of the buffers in them. Releasing part of a run ends it, and starts a new one
//! for each part that is left.

use std::collections::{BTreeMap, HashMap};
use std::ops::Range;

use super::{Action, Event, Kind, Origin, Trace};

/// The number of the event that something precedes, or `None` before the recording.
pub type When = Option<usize>;

struct Run {
    range: Range<u64>,
    stream: u16,
    /// The later run that it has become part of, or else itself.
    whole: usize,
}

#[derive(Default)]
pub struct Graphs {
    runs: Vec<Run>,
    /// The runs that are held now, by their first addresses.
    held: BTreeMap<u64, usize>,
    /// The run of each buffer that lies in one.
    members: HashMap<u32, usize>,
    /// The start or end of each run, in order.
    changes: Vec<(When, Action, usize)>,
}

impl Graphs {
    /// Holds a range that is not empty, and with it the live `buffer` there.
    pub fn hold(&mut self, now: When, range: Range<u64>, stream: u16, buffer: Option<u32>) {
        let parts = self.overlapping(&range);
        let bounds = parts.iter().map(|&part| &self.runs[part].range);
        let range = bounds.fold(range, |a, b| a.start.min(b.start)..a.end.max(b.end));
        let run = match parts[..] {
            [run] if self.runs[run].range == range => run,
            _ => {
                for part in parts {
                    self.held.remove(&self.runs[part].range.start);
                    self.runs[part].whole = self.runs.len();
                }
                self.start(now, range, stream)
            }
        };
        if let Some(buffer) = buffer {
            self.members.entry(buffer).or_insert(run);
        }
    }

    /// Notes a new buffer, which is in graph memory if any of its range is held.
    pub fn place(&mut self, now: When, range: Range<u64>, stream: u16, buffer: u32) {
        if !self.held.is_empty() && !self.overlapping(&range).is_empty() {
            self.hold(now, range, stream, Some(buffer));
        }
    }

    pub fn release(&mut self, now: When, range: Range<u64>) {
        for run in self.overlapping(&range) {
            let Run { range: Range { start, end }, stream, .. } = self.runs[run];
            self.held.remove(&start);
            self.changes.push((now, Action::Free, run));
            for rest in [start..range.start, range.end..end].into_iter().filter(|it| !it.is_empty())
            {
                self.start(now, rest, stream);
            }
        }
    }

    /// Roughly what it takes of the host's memory.
    pub fn host_bytes(&self) -> usize {
        128 * self.runs.len() + 32 * self.members.len()
    }

    fn start(&mut self, now: When, range: Range<u64>, stream: u16) -> usize {
        let run = self.runs.len();
        self.held.insert(range.start, run);
        self.runs.push(Run { range, stream, whole: run });
        self.changes.push((now, Action::Allocate, run));
        run
    }

    fn overlapping(&self, range: &Range<u64>) -> Vec<usize> {
        let below = self.held.range(..range.end).rev().map(|(_, &run)| run);
        below
            .take_while(|&run| !range.is_empty() && self.runs[run].range.end > range.start)
            .collect()
    }

    /// Puts the runs among the trace's events, in which a block's id is its index in `origins`.
    pub fn weave(mut self, trace: &mut Trace) {
        if self.runs.is_empty() {
            return;
        }
        for run in (0..self.runs.len()).rev() {
            self.runs[run].whole = self.runs[self.runs[run].whole].whole;
        }
        let (events, prelude) = (std::mem::take(&mut trace.events), trace.prelude);
        let mut weaver = Weaver { runs: &self.runs, trace, begun: HashMap::new(), allocations: 0 };
        let mut changes = self.changes.into_iter().peekable();
        for (index, event) in events.into_iter().map(Some).chain([None]).enumerate() {
            while let Some((_, action, run)) = changes.next_if(|change| change.0.is_none()) {
                weaver.change(action, run);
            }
            if index == prelude {
                weaver.trace.prelude = weaver.trace.events.len();
            }
            let now = index.checked_sub(prelude);
            while let Some((_, action, run)) = changes.next_if(|change| change.0 <= now) {
                weaver.change(action, run);
            }
            if let Some(event) = event {
                weaver.buffer(event, self.members.get(&event.block).copied());
            }
        }
    }
}

struct Weaver<'a> {
    runs: &'a [Run],
    trace: &'a mut Trace,
    /// Each whole run's allocation, and the place of that among all allocations.
    begun: HashMap<usize, (Event, u32)>,
    allocations: u32,
}

impl Weaver<'_> {
    fn push(&mut self, event: Event) {
        self.allocations += u32::from(event.action == Action::Allocate);
        self.trace.events.push(event);
    }

    /// Allocates the whole of a run, unless that has been done.
    fn begin(&mut self, run: usize) -> (Event, u32) {
        let whole = self.runs[run].whole;
        if let Some(&begun) = self.begun.get(&whole) {
            return begun;
        }
        let Run { ref range, stream, .. } = self.runs[whole];
        let (bytes, block) = (range.end - range.start, self.trace.origins.len() as u32);
        let event =
            Event { bytes, block, stream, action: Action::Allocate, kind: Kind::GraphMemory };
        let begun = (event, self.allocations);
        self.trace.origins.push(Origin { address: range.start, stack: 0 });
        self.begun.insert(whole, begun);
        self.push(event);
        begun
    }

    fn change(&mut self, action: Action, run: usize) {
        let (event, _) = self.begin(run);
        if action == Action::Free {
            self.push(Event { action, ..event });
        }
    }

    fn buffer(&mut self, event: Event, run: Option<usize>) {
        let Some(run) = run else { return self.push(event) };
        if event.action == Action::Allocate {
            let (_, place) = self.begin(run);
            self.trace.containers.push(place);
        }
        self.push(Event { kind: Kind::InGraph, ..event });
    }
}
