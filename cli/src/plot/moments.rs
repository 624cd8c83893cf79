//! Who held the memory at the peak and at each failed allocation: by line, and by stream.

use std::cmp::Reverse;
use std::collections::{BTreeMap, HashMap};

use serde_json::{Value, json};

use super::blocks::{Block, Blocks, Holder};
use super::time::{slot, slots};
use crate::replay::{Placement, Stop};
use crate::trace::{Event, Kind, Refusal, Trace};

/// The most rows of a table, and of a row that is opened, before one for the remainder.
const MAX_ROWS: usize = 12;
const MAX_PARTS: usize = 6;
const MAX_FRAMES: usize = 100;
/// The most text in the frames that are shown. Escaping can make it six times as long.
const MAX_FRAME_BYTES: usize = 500_000;

struct Moment {
    slot: usize,
    /// How many of the trace's events and of its reservations precede it.
    played: usize,
    reservations: usize,
}

pub struct Moments<'a> {
    trace: &'a Trace,
    peak: Moment,
    refusals: Vec<Moment>,
}

impl<'a> Moments<'a> {
    pub fn of(trace: &'a Trace) -> Self {
        let at = |at, reservations| {
            let played = trace.numbered().take_while(|&(number, _)| slot(number) <= at).count();
            Moment { slot: at, played, reservations }
        };
        let last = slots(trace) - 1;
        let peak =
            trace.sums(Event::is_played).find(|&(_, bytes)| bytes == trace.peak_needed_bytes);
        let peak =
            peak.filter(|_| trace.has_history).map_or(last, |(number, _)| slot(number).min(last));
        let is_before = |event| !trace.has_history || slot(event) <= peak;
        let peak = at(peak, trace.reservations.partition_point(|it| is_before(it.event)));
        let refusals = trace.refusals.iter().map(|it| at(it.event, it.reservations)).collect();
        Self { trace, peak, refusals }
    }

    /// Where a replay must stop to read the pool's figures.
    pub fn stops(&self) -> Vec<usize> {
        self.refusals.iter().chain([&self.peak]).map(|moment| moment.played).collect()
    }

    /// The peak, the failed allocations, and the frames that their stacks refer to.
    pub fn describe(
        &self,
        blocks: &Blocks,
        placement: &Placement,
    ) -> (Value, Vec<Value>, Vec<&str>) {
        let mut frames = Frames::default();
        // The failed requests have the first call on the room for frames.
        self.trace.refusals.iter().rev().for_each(|it| _ = frames.stack(self.trace, it.stack));
        let mut writer = Writer { trace: self.trace, blocks, placement, frames };
        let peak = writer.moment(&self.peak);
        let refusals = self.refusals.iter().zip(&self.trace.refusals);
        let refusals = refusals.map(|(at, refusal)| writer.refusal(at, refusal)).collect();
        let names = writer.frames.shown.iter().map(|&frame| &self.trace.frames[frame as usize][..]);
        (peak, refusals, names.collect())
    }
}

/// The frames that the page has.
#[derive(Default)]
struct Frames {
    shown: Vec<u32>,
    places: HashMap<u32, usize>,
    text_bytes: usize,
}

impl Frames {
    /// The places of a stack's frames, as far as there is room for them, and how many more it has.
    fn stack(&mut self, trace: &Trace, stack: u32) -> Value {
        let frames = &trace.stacks[stack as usize].frames;
        let place = |&frame: &u32| {
            if !self.places.contains_key(&frame) && self.text_bytes < MAX_FRAME_BYTES {
                self.text_bytes += trace.frames[frame as usize].len() + 1;
                self.places.insert(frame, self.shown.len());
                self.shown.push(frame);
            }
            self.places.get(&frame).copied()
        };
        let places: Vec<_> = frames.iter().take(MAX_FRAMES).map_while(place).collect();
        json!({ "more": frames.len() - places.len(), "frames": places })
    }
}

/// The blocks that make one row.
#[derive(Default)]
struct Group<'a> {
    bytes: u64,
    blocks: Vec<&'a Block>,
}

/// The largest groups of blocks with one key, and a description of the rest.
fn largest<'a, K: Ord>(
    blocks: impl Iterator<Item = &'a Block>,
    key: impl Fn(&Block) -> K,
    limit: usize,
) -> (Vec<Group<'a>>, Value) {
    let mut groups = BTreeMap::<K, Group>::new();
    for block in blocks {
        let group = groups.entry(key(block)).or_default();
        group.bytes += block.bytes;
        group.blocks.push(block);
    }
    let mut groups: Vec<_> = groups.into_values().collect();
    groups.sort_by_key(|group| Reverse(group.bytes));
    let rest = groups.split_off(limit.min(groups.len()));
    let rest = json!({
        "rows": rest.len(),
        "bytes": rest.iter().map(|group| group.bytes).sum::<u64>(),
        "count": rest.iter().map(|group| group.blocks.len()).sum::<usize>(),
    });
    (groups, rest)
}

/// What one stream has.
#[derive(Clone, Copy, Default)]
struct Share {
    live_bytes: u64,
    /// The live bytes, with graph memory in place of the buffers in it.
    needed_bytes: u64,
    recorded_bytes: i128,
    /// What its lane has, and no block of the replay.
    lane_free_bytes: u64,
}

impl Share {
    /// Its live bytes, what graphs hold beyond them, and what is free: as recorded, and in the replay.
    fn figures(self) -> [u64; 4] {
        let recorded_free_bytes = (self.recorded_bytes - i128::from(self.needed_bytes)).max(0);
        [
            self.live_bytes,
            self.needed_bytes.saturating_sub(self.live_bytes),
            u64::try_from(recorded_free_bytes).unwrap_or(u64::MAX),
            self.lane_free_bytes,
        ]
    }
}

struct Writer<'a> {
    trace: &'a Trace,
    blocks: &'a Blocks<'a>,
    placement: &'a Placement,
    frames: Frames,
}

impl Writer<'_> {
    fn refusal(&mut self, moment: &Moment, refusal: &Refusal) -> Value {
        let holder = self.trace.stacks[refusal.stack as usize].holder;
        let request = json!({
            "bytes": refusal.bytes,
            "stream": refusal.stream.map(|handle| format!("{handle:#x}")),
            "name": self.trace.frames[holder as usize],
            "stack": self.frames.stack(self.trace, refusal.stack),
            "deviceFree": refusal.device_free_bytes,
        });
        let mut described = self.moment(moment);
        described["request"] = request;
        described
    }

    fn moment(&mut self, moment: &Moment) -> Value {
        let (blocks, stops) = (self.blocks, &self.placement.stops);
        let stop =
            stops.iter().find(|stop| stop.played == moment.played).expect("the replay stopped");
        let live = || blocks.live_in(moment.slot);
        let buffers = || live().filter(|block| block.kind != Kind::GraphMemory);
        // Blocks that nothing else tells apart go by their size and stream.
        let key = |it: &Block| {
            (it.holder, (it.holder == Holder::Unknown).then_some((it.bytes, it.stream)))
        };
        let (holders, rest) = largest(buffers(), key, MAX_ROWS);
        let recorded = self.trace.recorded_reserved().take(moment.reservations).last();
        let in_lanes_bytes: u64 = stop.lanes.iter().map(|lane| lane.reserved_bytes).sum();
        json!({
            "slot": moment.slot,
            "live": buffers().map(|block| block.bytes).sum::<u64>(),
            "needed": live().filter(|it| it.kind != Kind::InGraph).map(|it| it.bytes).sum::<u64>(),
            "reserved": stop.pool.reserved_bytes,
            "recorded": recorded.map(|(_, bytes)| bytes),
            "holders": holders.iter().map(|group| self.holder(group)).collect::<Vec<_>>(),
            "rest": rest,
            "streams": self.streams(moment, stop),
            "unowned": stop.pool.reserved_bytes.saturating_sub(in_lanes_bytes),
        })
    }

    /// A row, with what it opens into: its stacks, or its sizes if it has none.
    fn holder(&mut self, group: &Group) -> Value {
        let (mut row, holder) = (self.row(group, false), group.blocks[0].holder);
        row["name"] = holder.name(self.trace).into();
        if holder != Holder::Unknown {
            // Stacks that differ only in frames that are not shown are one.
            let frames = |it: &Block| &self.trace.stacks[it.stack as usize].frames;
            let key = |it: &Block| (frames(it), (it.stack == 0).then_some((it.bytes, it.stream)));
            let (parts, rest) = largest(group.blocks.iter().copied(), key, MAX_PARTS);
            row["parts"] = parts.iter().map(|part| self.row(part, true)).collect();
            row["rest"] = rest;
        }
        row
    }

    fn row(&mut self, group: &Group, has_stack: bool) -> Value {
        let first = group.blocks[0];
        json!({
            "bytes": group.bytes,
            "count": group.blocks.len(),
            "size": first.bytes,
            "stream": first.stream,
            "stack": self.frames.stack(self.trace, if has_stack { first.stack } else { 0 }),
        })
    }

    /// The streams that hold most, each with its figures, and then the sum of the others.
    fn streams(&self, moment: &Moment, stop: &Stop) -> Vec<Value> {
        let (trace, mut shares) = (self.trace, BTreeMap::<u64, Share>::new());
        for (&handle, lane) in trace.streams.iter().zip(&stop.lanes) {
            shares.entry(handle).or_default().lane_free_bytes =
                lane.reserved_bytes.saturating_sub(lane.requested_bytes);
        }
        for block in self.blocks.live_in(moment.slot) {
            let share = shares.entry(trace.streams[usize::from(block.stream)]).or_default();
            share.live_bytes += if block.kind == Kind::GraphMemory { 0 } else { block.bytes };
            share.needed_bytes += if block.kind == Kind::InGraph { 0 } else { block.bytes };
        }
        for change in &trace.reservations[..moment.reservations] {
            shares.entry(change.stream).or_default().recorded_bytes += change.bytes;
        }
        let mut rows: Vec<_> =
            shares.into_iter().map(|(handle, it)| (format!("{handle:#x}"), it.figures())).collect();
        rows.sort_by_key(|(_, figures)| {
            Reverse(figures.iter().map(|&it| u128::from(it)).sum::<u128>())
        });
        if rows.len() > MAX_ROWS + 1 {
            let rest = rows.split_off(MAX_ROWS);
            let sum =
                |column: usize| rest.iter().map(|row| row.1[column]).fold(0, u64::saturating_add);
            rows.push((format!("{} more", rest.len()), std::array::from_fn(sum)));
        }
        let row = |(name, [live, graphs, recorded, reserved]): (String, [u64; 4])| {
            json!({
                "name": name,
                "live": live,
                "graphs": graphs,
                "recorded": recorded,
                "reserved": reserved,
            })
        };
        rows.into_iter().map(row).collect()
    }
}
