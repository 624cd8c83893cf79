//! The blocks of the map, each over its whole life.

use std::cmp::Reverse;
use std::collections::HashMap;
use std::hash::Hash;

use serde_json::{Value, json};

use super::time::{slot, slots};
use crate::replay::Placement;
use crate::trace::{Action, Kind, Trace};

/// What a block is put down to.
#[derive(Clone, Copy, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub enum Holder {
    Frame(u32),
    /// The block has no stack, and was there before the recording.
    Earlier,
    /// It has no stack, and other blocks have.
    NoStack,
    /// The recording has no stacks at all.
    Unknown,
    /// These two are no buffers, and lie behind them on the map.
    GraphMemory,
    Segment,
}

impl Holder {
    pub fn name(self, trace: &Trace) -> &str {
        match self {
            Self::Frame(frame) => &trace.frames[frame as usize],
            Self::Earlier => "Allocated before the recording",
            Self::NoStack => "No stack recorded",
            Self::Unknown => "",
            Self::GraphMemory => "Held for graphs",
            Self::Segment => "Reserved and free",
        }
    }
}

pub struct Block {
    /// Its first slot, and the first in which it is gone.
    pub start: u32,
    pub end: u32,
    pub stream: u16,
    pub kind: Kind,
    pub holder: Holder,
    pub stack: u32,
    pub bytes: u64,
    recorded_address: u64,
    placed_address: u64,
    /// The first slot in which it is no longer there. For a buffer that outlives its run of graph
    /// memory this is before `end`, since the replay places what is left of the run anew.
    placed_end: u32,
}

/// In the order of their starts.
pub struct Blocks<'a> {
    trace: &'a Trace,
    blocks: Vec<Block>,
}

impl<'a> Blocks<'a> {
    pub fn of(trace: &'a Trace, placement: &Placement) -> Self {
        let (mut blocks, end) = (Vec::<Block>::new(), slots(trace) as u32);
        let mut indices = vec![0; trace.max_live_blocks];
        let (mut placed, mut containers) = (placement.addresses.iter(), trace.containers.iter());
        let mut inside = Vec::new();
        for (number, event) in trace.numbered() {
            let start = slot(number) as u32;
            if event.action == Action::Free {
                let block = &mut blocks[indices[event.block as usize]];
                (block.end, block.placed_end) = (start, start);
                continue;
            }
            let origin = trace.origins[blocks.len()];
            let placed_address = if event.is_played() {
                *placed.next().expect("it has been played")
            } else {
                let run = *containers.next().expect("it lies in a run") as usize;
                inside.push((blocks.len(), run));
                blocks[run].placed_address + (origin.address - blocks[run].recorded_address)
            };
            let holder = match trace.stacks[origin.stack as usize].holder {
                _ if !event.is_buffer() => Holder::GraphMemory,
                0 if trace.stacks.len() == 1 => Holder::Unknown,
                0 if number.is_none() && trace.has_history => Holder::Earlier,
                0 => Holder::NoStack,
                frame => Holder::Frame(frame),
            };
            indices[event.block as usize] = blocks.len();
            blocks.push(Block {
                start,
                end,
                stream: event.stream,
                kind: event.kind,
                holder,
                stack: origin.stack,
                bytes: event.bytes,
                recorded_address: origin.address,
                placed_address,
                placed_end: end,
            });
        }
        for (buffer, run) in inside {
            blocks[buffer].placed_end = blocks[buffer].end.min(blocks[run].end);
        }
        // With no history, the holes in the segments are much of what there is to see.
        let segments = trace.segments.iter().filter(|_| !trace.has_history).map(|range| Block {
            start: 0,
            end,
            stream: 0,
            kind: Kind::Buffer,
            holder: Holder::Segment,
            stack: 0,
            bytes: range.end - range.start,
            recorded_address: range.start,
            placed_address: 0,
            placed_end: end,
        });
        blocks.splice(..0, segments);
        blocks.retain(|block| block.bytes > 0 && block.start < block.end);
        Self { trace, blocks }
    }

    pub fn len(&self) -> usize {
        self.blocks.len()
    }

    /// The buffers and the runs of graph memory that are there in a slot.
    pub fn live_in(&self, slot: usize) -> impl Iterator<Item = &Block> {
        let begun = self.blocks.iter().take_while(move |block| block.start as usize <= slot);
        begun.filter(move |block| slot < block.end as usize && block.holder != Holder::Segment)
    }

    /// Keeps the blocks that cover most of the map.
    pub fn keep_largest(&mut self, limit: usize) {
        if self.blocks.len() > limit {
            let area =
                |block: &Block| u128::from(block.bytes) * u128::from(block.end - block.start);
            self.blocks.select_nth_unstable_by_key(limit, |block| Reverse(area(block)));
            self.blocks.truncate(limit);
            self.blocks.sort_unstable_by_key(|block| (block.start, block.recorded_address));
        }
    }

    /// The blocks, one array for each field.
    pub fn columns(&self) -> Value {
        let blocks = || self.blocks.iter();
        let gaps = blocks().scan(0, |last, it| Some(it.start - std::mem::replace(last, it.start)));
        let holder = |holder: Holder| {
            let backdrop = match holder {
                Holder::GraphMemory => Some("graph"),
                Holder::Segment => Some("segment"),
                _ => None,
            };
            json!({ "name": holder.name(self.trace), "backdrop": backdrop })
        };
        let early = blocks().enumerate().filter(|(_, block)| block.placed_end < block.end);
        let mut placed = addresses(blocks().map(|block| block.placed_address));
        placed["earlyEnds"] =
            early.map(|(index, block)| json!([index, block.placed_end])).collect();
        json!({
            "startGap": gaps.collect::<Vec<_>>(),
            "life": blocks().map(|block| block.end - block.start).collect::<Vec<_>>(),
            "bytes": coded(blocks().map(|block| block.bytes), Value::from),
            "stream": coded(blocks().map(|block| block.stream), Value::from),
            "holder": coded(blocks().map(|block| block.holder), holder),
            "recorded": addresses(blocks().map(|block| block.recorded_address)),
            "placed": placed,
        })
    }
}

/// A column as its distinct values, and an index for each block. An index counts back from the
/// newest value, and 0 is the next new one, so a column with no repeats costs little.
fn coded<T: Copy + Eq + Hash>(column: impl Iterator<Item = T>, show: impl Fn(T) -> Value) -> Value {
    let (mut places, mut values) = (HashMap::new(), Vec::new());
    let mut back = |value| {
        let known = values.len();
        let place = *places.entry(value).or_insert_with(|| {
            values.push(show(value));
            known
        });
        known - place
    };
    let back: Vec<_> = column.map(&mut back).collect();
    json!({ "values": values, "back": back })
}

/// A column of addresses, as multiples of `unit` above `base`.
fn addresses(column: impl Iterator<Item = u64> + Clone) -> Value {
    let base = column.clone().min().unwrap_or(0);
    let shift = column.clone().fold(1 << 20, |bits, at| bits | (at - base)).trailing_zeros();
    let mut coded = coded(column, |address| ((address - base) >> shift).into());
    coded["base"] = format!("{base:#x}").into();
    coded["unit"] = (1 << shift).into();
    coded
}
