//! The heap against a sorted vector of blocks. After each step the two must hold the same blocks,
//! so a late merge, an inexact split and a failure that changed something all show at once.

use std::collections::BTreeSet;
use std::ops::Range;

use cupool::arena::{Heap, Joins, Node, Shortage};

use crate::input::Input;

/// The addresses in play, in units.
const SPAN_UNITS: u64 = 4096;
const NODES: usize = 96;

#[derive(Clone, Copy, Debug, PartialEq)]
struct Block {
    start: u64,
    end: u64,
    used: bool,
}

impl Block {
    fn bytes(&self) -> u64 {
        self.end - self.start
    }

    fn fits(&self, bytes: u64, align: u64) -> bool {
        let end = self.start.checked_next_multiple_of(align).and_then(|at| at.checked_add(bytes));
        !self.used && end.is_some_and(|end| end <= self.end)
    }
}

struct Model<'a> {
    input: Input<'a>,
    heap: Heap,
    nodes: &'a [Node],
    /// Nodes that the heap has not been given.
    kept: Vec<u32>,
    base: u64,
    unit_bytes: u64,
    blocks: Vec<Block>,
    /// Where two owned ranges touch and must not merge.
    walls: BTreeSet<u64>,
}

/// Runs a program, and panics at the first step after which the heap and the vector differ.
pub fn run(bytes: &[u8]) {
    let mut input = Input(bytes);
    let nodes: [Node; NODES] = std::array::from_fn(|_| Node::default());
    let unit_bytes = input.pick(&[1, 3, 256, 1 << 35]);
    let base = input.pick(&[0, 5, 1 << 40, u64::MAX - SPAN_UNITS * unit_bytes]);
    let given = input.pick(&[4, 8, 16, NODES, NODES]);
    let mut model = Model {
        input,
        heap: Heap::default(),
        nodes: &nodes,
        kept: (0..NODES as u32).collect(),
        base,
        unit_bytes,
        blocks: Vec::new(),
        walls: BTreeSet::new(),
    };
    model.give_spares(given);
    while !model.input.is_spent() {
        model.step();
        model.compare();
    }
    model.finish();
}

/// A size a little over `bytes`: blocks this large are in a later bin.
fn past_bin(bytes: u64) -> u64 {
    bytes.saturating_add(bytes / 32 + 1)
}

impl Model<'_> {
    fn step(&mut self) {
        match self.input.below(16) {
            0..2 => {
                let joins = Joins { before: !self.input.one_in(3), after: !self.input.one_in(3) };
                let start = self.input.below(16) as u64 * 256;
                let end = SPAN_UNITS.min(start + self.input.pick(&[256, 256, 512, 2048, 100, 0]));
                self.add(self.address(start)..self.address(end), joins);
            }
            2 => self.remove(),
            3 => self.allocate_from(),
            4..10 => self.allocate(),
            10..15 => {
                let used: Vec<_> = self.blocks.iter().filter(|block| block.used).collect();
                if let Some(index) = self.input.index(&used) {
                    self.free(used[index].start);
                }
            }
            _ if self.input.one_in(2) => self.give_spares(2),
            _ => self.kept.extend(self.heap.take_spare(self.nodes)),
        }
    }

    fn address(&self, units: u64) -> u64 {
        self.base + units * self.unit_bytes
    }

    /// Sizes that repeat, that share a bin, or that fill a free block exactly.
    fn request(&mut self) -> (u64, u64) {
        let bytes = match (self.input.below(4), self.input.index(&self.blocks)) {
            (0, Some(index)) => self.blocks[index].bytes(),
            (1, _) => (128 + self.input.below(4) as u64) * self.unit_bytes,
            _ => (1 + self.input.below(64) as u64) * self.unit_bytes,
        };
        let unit_align = self.unit_bytes.next_power_of_two();
        (bytes, self.input.pick(&[1, 1, 1, 1, 2, unit_align * 8, unit_align * 64, 1 << 63]))
    }

    fn give_spares(&mut self, count: usize) {
        for index in self.kept.split_off(self.kept.len().saturating_sub(count)) {
            self.heap.give_spare(self.nodes, index);
        }
    }

    fn block_of(&self, index: u32) -> Block {
        let node = &self.nodes[index as usize];
        Block { start: node.start(), end: node.end(), used: node.is_used() }
    }

    fn node_at(&self, start: u64) -> u32 {
        self.heap.blocks(self.nodes).find(|&index| self.block_of(index).start == start).unwrap()
    }

    fn around(&self, address: u64) -> Option<Block> {
        self.blocks.iter().copied().find(|block| (block.start..block.end).contains(&address))
    }

    fn tail(&self) -> Option<Block> {
        self.heap.free_blocks(self.nodes, u64::MAX).next().map(|index| self.block_of(index))
    }

    fn ends_run(&self, address: u64) -> bool {
        self.walls.contains(&address) || self.around(address).is_none()
    }

    /// Makes `range` one used or free block, or nothing, and merges the free blocks that touch.
    fn paint(&mut self, range: &Range<u64>, used: Option<bool>) {
        let cut = |&block: &Block| {
            let below = Block { end: block.end.min(range.start), ..block };
            [below, Block { start: block.start.max(range.end), ..block }]
        };
        let new = used.map(|used| Block { start: range.start, end: range.end, used });
        self.blocks = self.blocks.iter().flat_map(cut).chain(new).collect();
        self.blocks.retain(|block| block.start < block.end);
        self.blocks.sort_by_key(|block| block.start);
        self.blocks.dedup_by(|next, last| {
            let touch = last.end == next.start && !self.walls.contains(&last.end);
            let merge = touch && !last.used && !next.used;
            last.end = if merge { next.end } else { last.end };
            merge
        });
    }

    fn add(&mut self, range: Range<u64>, joins: Joins) {
        let overlaps = |block: &Block| block.start < range.end && range.start < block.end;
        let expected = match () {
            () if range.is_empty() || self.blocks.iter().any(overlaps) => Err(Shortage::Bytes),
            () if !self.heap.has_spares(self.nodes, Heap::RANGE_SPARES) => Err(Shortage::Nodes),
            () => Ok(()),
        };
        let old_tail = self.tail();
        let result = self.heap.add(self.nodes, range.clone(), joins);
        assert_eq!(result.map(drop), expected);
        let Ok(index) = result else { return };
        if !joins.before && self.blocks.iter().any(|block| block.end == range.start) {
            self.walls.insert(range.start);
        }
        if !joins.after && self.around(range.end).is_some() {
            self.walls.insert(range.end);
        }
        self.paint(&range, Some(false));
        let merged = self.around(range.start).unwrap();
        assert_eq!(self.block_of(index), merged);
        if self.ends_run(merged.end) {
            assert_eq!(self.tail(), Some(merged));
        } else {
            self.check_tail_stays(old_tail, &range);
        }
    }

    fn remove(&mut self) {
        let Some(block) = self.input.index(&self.blocks).map(|at| self.blocks[at]) else { return };
        let third = block.bytes() / 3;
        let (start, end) = (block.start, block.end);
        let range = self.input.pick(&[start, start, start + third, start.saturating_sub(1), end])
            ..self.input.pick(&[end, end, end - third, end.saturating_add(1)]);
        let inside = start <= range.start && range.end <= end && !range.is_empty();
        let expected = match () {
            () if range == (start..end) => Ok(()),
            () if block.used || !inside => Err(Shortage::Bytes),
            () if !self.heap.has_spares(self.nodes, Heap::RANGE_SPARES) => Err(Shortage::Nodes),
            () => Ok(()),
        };
        let old_tail = self.tail();
        assert_eq!(self.heap.remove(self.nodes, self.node_at(start), range.clone()), expected);
        if expected.is_ok() {
            self.walls.retain(|&wall| wall != range.start && wall != range.end);
            self.paint(&range, None);
            self.check_tail_stays(old_tail, &range);
        }
    }

    fn check_tail_stays(&self, old_tail: Option<Block>, changed: &Range<u64>) {
        let old_end = old_tail.map(|tail| tail.end);
        if old_end.is_none_or(|end| !(changed.start..=changed.end).contains(&end)) {
            assert_eq!(self.tail().map(|tail| tail.end), old_end);
        }
    }

    fn allocate(&mut self) {
        let (bytes, align) = self.request();
        let tail = self.tail();
        let binned = self.blocks.iter().filter(|&&block| !block.used && Some(block) != tail);
        let sure_bytes = past_bin(bytes.saturating_add(align - 1));
        let sure = binned.clone().map(Block::bytes).filter(|&size| size >= sure_bytes).min();
        // An exact fit is found unless two blocks of nearly its size can stand in front of it.
        let near = binned.filter(|block| block.bytes().abs_diff(bytes) <= bytes / 32);
        let exact = near.clone().count() <= 2
            && near.clone().any(|block| block.bytes() == bytes && block.fits(bytes, align));
        let best_bytes = if exact { Some(bytes) } else { sure };
        let had_spares = self.heap.has_spares(self.nodes, if align == 1 { 1 } else { 2 });
        let result = match align {
            1 => self.heap.allocate(self.nodes, bytes),
            _ => self.heap.allocate_aligned(self.nodes, bytes, align),
        };
        match result {
            Ok(index) => {
                let source = self.take(index, bytes, align);
                if let Some(best_bytes) = best_bytes {
                    assert_ne!(Some(source), tail, "the tail is used last");
                    assert!(source.bytes() < past_bin(best_bytes), "a closer fit was passed over");
                }
            }
            Err(Shortage::Nodes) => assert!(!had_spares),
            Err(Shortage::Bytes) => {
                assert!(best_bytes.is_none() && !tail.is_some_and(|tail| tail.fits(bytes, align)));
            }
        }
    }

    fn allocate_from(&mut self) {
        let Some(block) = self.input.index(&self.blocks).map(|at| self.blocks[at]) else { return };
        let (bytes, align) = self.request();
        let had_spares = self.heap.has_spares(self.nodes, 2);
        match self.heap.allocate_from(self.nodes, self.node_at(block.start), bytes, align) {
            Ok(index) => assert_eq!(self.take(index, bytes, align), block),
            Err(Shortage::Nodes) => assert!(!had_spares && block.fits(bytes, align)),
            Err(Shortage::Bytes) => assert!(!block.fits(bytes, align)),
        }
    }

    /// Checks a new allocation, and returns the free block that it was cut from.
    fn take(&mut self, index: u32, bytes: u64, align: u64) -> Block {
        let block = self.block_of(index);
        let source = self.around(block.start).expect("the heap owns the address");
        assert!(source.fits(bytes, align));
        let start = source.start.next_multiple_of(align);
        assert_eq!(block, Block { start, end: start + bytes, used: true });
        self.paint(&(block.start..block.end), Some(true));
        source
    }

    fn free(&mut self, start: u64) {
        let merged = self.heap.free(self.nodes, self.node_at(start));
        self.paint(&(start..self.around(start).unwrap().end), Some(false));
        assert_eq!(Some(self.block_of(merged)), self.around(start));
    }

    fn compare(&mut self) {
        let listed = self.heap.blocks(self.nodes).take(NODES + 1).map(|index| self.block_of(index));
        assert_eq!(listed.collect::<Vec<_>>(), self.blocks);
        assert_eq!(self.heap.owned_bytes(), self.blocks.iter().map(Block::bytes).sum());
        let free = self.blocks.iter().copied().filter(|block| !block.used);
        let largest = free.clone().map(|block| block.bytes()).max().unwrap_or(0);
        assert_eq!(self.heap.largest_free_bytes(self.nodes), largest);

        let (tail, min_bytes) =
            (self.tail(), self.input.pick(&[0, 130 * self.unit_bytes, largest]));
        assert!(tail.is_none_or(|tail| !tail.used && self.ends_run(tail.end)));
        let found = self.heap.free_blocks(self.nodes, min_bytes).take(NODES + 1);
        let mut found: Vec<_> =
            found.skip(usize::from(tail.is_some())).map(|index| self.block_of(index)).collect();
        found.sort_by_key(|block| block.start);
        let large = free.filter(|&block| block.bytes() >= min_bytes && Some(block) != tail);
        assert_eq!(found, large.collect::<Vec<_>>());
    }

    /// Shows that no byte and no node was lost.
    fn finish(mut self) {
        while let Some(used) = self.blocks.iter().find(|block| block.used) {
            self.free(used.start);
        }
        self.give_spares(NODES);
        self.compare();
        while let Some(&Block { start, end, .. }) = self.blocks.first() {
            let whole = self.heap.allocate_from(self.nodes, self.node_at(start), end - start, 1);
            self.heap.remove(self.nodes, whole.unwrap(), start..end).unwrap();
            self.blocks.remove(0);
        }
        self.walls.clear();
        self.compare();
        let spares = std::iter::from_fn(|| self.heap.take_spare(self.nodes)).take(NODES + 1);
        let mut spares: Vec<u32> = spares.collect();
        spares.sort_unstable();
        assert!(spares.into_iter().eq(0..NODES as u32), "a node was lost or doubled");
    }
}
