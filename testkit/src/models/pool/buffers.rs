//! Allocating, growing and freeing.

use std::ops::Range;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use cupool::sim::Sim;
use cupool::{ALIGN, Backing, Buffer, Error, Growable, SharedBuffer, View, ViewMut};

use super::graphs::{Edges, History};
use super::{OpenLane, PER_THREAD, World, note};
use crate::input::Input;

pub enum Memory {
    Buffer(Buffer<u8, Sim>),
    Growable(Growable<u8, Sim>),
    Shared {
        whole: SharedBuffer<u8, Sim>,
        /// The other owners of the storage.
        parts: Vec<SharedBuffer<u8, Sim>>,
        allocated_bytes: u64,
    },
}

/// Calls a method that all kinds have.
macro_rules! any_kind {
    ($memory:expr, $method:ident) => {
        match $memory {
            Memory::Buffer(buffer) => buffer.$method(),
            Memory::Growable(growable) => growable.$method(),
            Memory::Shared { whole, .. } => whole.$method(),
        }
    };
}

pub struct Item {
    pub memory: Memory,
    pub member: usize,
    /// Known from its first use on.
    pub address: Option<u64>,
    align: u64,
    pub is_exportable: bool,
    pub history: Arc<History>,
}

impl Item {
    pub fn view(&self) -> View<'_, u8, Sim> {
        any_kind!(&self.memory, as_view)
    }

    pub fn view_mut(&mut self) -> ViewMut<'_, u8, Sim> {
        any_kind!(&mut self.memory, as_view_mut)
    }

    pub fn bytes(&self) -> u64 {
        any_kind!(&self.memory, bytes)
    }

    pub fn allocated_bytes(&self) -> u64 {
        match &self.memory {
            Memory::Buffer(buffer) => buffer.allocated_bytes(),
            Memory::Growable(growable) => growable.allocated_bytes(),
            Memory::Shared { allocated_bytes, .. } => *allocated_bytes,
        }
    }

    pub fn is_shared(&self) -> bool {
        matches!(self.memory, Memory::Shared { .. })
    }

    /// Its address as it prints it, which unlike asking for it tells the pool nothing.
    pub fn printed_address(&self) -> u64 {
        let text = format!("{:?}", self.view());
        u64::from_str_radix(text.rsplit("0x").next().unwrap(), 16).unwrap()
    }

    pub fn range(&self) -> Option<Range<u64>> {
        self.address.map(|address| address..address + self.bytes())
    }

    pub fn into_buffer(self) -> (Buffer<u8, Sim>, impl FnOnce(Memory) -> Self) {
        let Self { memory, member, address, align, is_exportable, history } = self;
        let buffer = match memory {
            Memory::Buffer(buffer) => buffer,
            Memory::Growable(growable) => growable.into_buffer(),
            Memory::Shared { .. } => unreachable!("shared storage stays so"),
        };
        (buffer, move |memory| Self { memory, member, address, align, is_exportable, history })
    }
}

impl World {
    fn pick_size(&self, input: &mut Input, member: usize) -> u64 {
        let (unit_bytes, budget_bytes) = (self.settings.unit_bytes, self.settings.budget_bytes);
        let (kind, amount) = (input.below(16), 1 + u64::from(input.byte()));
        match kind {
            0..3 => amount * 3,
            3..7 => amount * unit_bytes / 100,
            7..10 => (1 + amount % 3) * unit_bytes,
            10..14 => amount * budget_bytes / 1024,
            14 if amount < 200 => self.promised_bytes(member),
            14 => 0,
            _ => amount * budget_bytes / 240,
        }
    }

    /// Allocates, and mostly goes on to write the buffer on its lane's stream.
    pub(super) fn allocate(&mut self, input: &mut Input) {
        let Some(index) = input.index(&self.lanes) else { return };
        let OpenLane { member, stream, .. } = self.lanes[index];
        let (bytes, manner) = (self.pick_size(input, member), input.below(16));
        let align = match manner {
            13 => 4 * ALIGN,
            14 => 2 * self.settings.unit_bytes,
            _ => ALIGN,
        };
        note!(self, "allocate {bytes} at {align} in pool {member} on stream {stream}");
        let other_calls = |sim: &Sim| {
            let for_fences =
                ["is_eager", "enter", "capture", "create_event", "record_event", "query_event"];
            sim.total_calls() - for_fences.map(|call| sim.calls(call)).iter().sum::<u64>()
        };
        let (lane, calls) = (&self.lanes[index].lane, other_calls(&self.sim));
        let moves = lane.stats().page_moves;
        let result = match manner {
            12 if stream != PER_THREAD => {
                let clone = lane.clone();
                std::thread::spawn(move || clone.alloc(bytes as usize)).join().unwrap()
            }
            13 | 14 => lane.alloc_aligned(bytes as usize, align),
            15 => lane.try_alloc(bytes as usize),
            _ => lane.alloc(bytes as usize),
        };
        if manner == 15 {
            assert_eq!(other_calls(&self.sim), calls, "`try_alloc` did more than ask about fences");
        }
        let is_foreseen = |error| match error {
            Error::WouldBlock => manner == 15,
            Error::OutOfMemory(_) => self.is_out_of_bytes(member, bytes, align),
            _ => false,
        };
        let buffer = self.expect_awake(&[member], result, is_foreseen);
        if let Some(buffer) = buffer.filter(|_| bytes > 0 || manner < 8) {
            self.keep(Memory::Buffer(buffer), member, stream, align);
            // A view's pages may have work of the lane's stream on them, which another must follow.
            let is_view = self.lanes[index].lane.stats().page_moves > moves;
            if is_view && manner % 2 == 0 {
                self.write(self.items.len() - 1, usize::from(stream == 0));
            } else if !input.one_in(4) {
                self.write(self.items.len() - 1, stream);
            }
        }
    }

    pub(super) fn allocate_dedicated(&mut self, input: &mut Input) {
        let Some(index) = input.index(&self.lanes) else { return };
        let OpenLane { member, stream, .. } = self.lanes[index];
        let (bytes, is_growable) = (self.pick_size(input, member).max(1), !input.one_in(4));
        note!(self, "allocate {bytes} in pool {member} on stream {stream}, growable {is_growable}");
        let is_possible = !self.members[member].pool.is_fixed()
            && match is_growable {
                true => self.settings.backing == Backing::Virtual,
                false => !self.settings.is_host_visible(),
            };
        self.members[member].had_exportable |= is_possible && !is_growable;
        let (lane, len) = (&self.lanes[index].lane, bytes as usize);
        let result = match is_growable {
            true => lane.alloc_growable(len, 3 * len).map(Memory::Growable),
            false => lane.alloc_exportable(len).map(Memory::Buffer),
        };
        let is_foreseen = |error| match error {
            Error::Invalid(_) => !is_possible,
            Error::OutOfMemory(_) => !is_growable || self.is_out_of_bytes(member, bytes, ALIGN),
            _ => false,
        };
        if let Some(memory) = self.expect_awake(&[member], result, is_foreseen) {
            self.keep(memory, member, stream, ALIGN);
            self.items.last_mut().unwrap().is_exportable = !is_growable;
            self.write(self.items.len() - 1, input.pick(&[stream, 0, 1]));
        }
    }

    fn keep(&mut self, memory: Memory, member: usize, stream: usize, align: u64) {
        let recording = self.recording_of(stream);
        let in_group = recording.is_some() && self.settings.grouped;
        let edges = if in_group { Arc::clone(&self.group_edges) } else { Edges::new(&self.sim) };
        let history = History::new(self.next_tag(), member, edges, in_group);
        if let Some(recording) = recording {
            self.recordings[recording].note_use(&history, 0);
        }
        let item = Item { memory, member, address: None, align, is_exportable: false, history };
        note!(self, "    tag {} is {:?}", self.last_tag, item.view());
        self.items.push(item);
    }

    /// Checks an address that the pool has given for an item.
    pub(super) fn note_address(&mut self, index: usize, address: u64) {
        let item = &mut self.items[index];
        assert_eq!(*item.address.get_or_insert(address), address, "a live buffer has moved");
        assert_eq!(address % item.align, 0);
        // Two mappings of one page are the same memory, so it is the pages that are compared.
        let physical =
            |item: &Item| item.address.map_or(Vec::new(), |it| self.sim.physical(it, item.bytes()));
        let mut all: Vec<_> = self.items.iter().flat_map(physical).collect();
        all.sort_by_key(|it| (it.allocation, it.range.start));
        assert!(!all.windows(2).any(|it| it[0].overlaps(&it[1])), "live buffers share memory");
    }

    pub(super) fn grow(&mut self, input: &mut Input) {
        let is_growable = |item: &Item| matches!(item.memory, Memory::Growable(_));
        let Some(index) = self.items.iter().rposition(is_growable) else { return };
        let item = &mut self.items[index];
        let Memory::Growable(growable) = &mut item.memory else { return };
        let (before, max_len) = (growable.len(), growable.max_len());
        let len = before + (max_len - before) * input.below(5) / 4;
        note!(self, "grow tag {} to {len}", item.history.tag);
        let result = growable.grow_to(len);
        assert_eq!(growable.len(), if result.is_ok() { len } else { before });
        let (member, bytes) =
            (item.member, (len as u64).saturating_sub(growable.allocated_bytes()));
        let is_frozen = self.members[member].pool.is_fixed();
        // The new pages may have work of the lane's stream on them, which no replay is behind.
        item.history.has_grown.store(true, Relaxed);
        self.expect(result, |error| match error {
            Error::Invalid(_) => is_frozen,
            Error::Asleep => self.is_asleep(member),
            _ => self.is_short_of(error, member, bytes),
        });
    }

    pub(super) fn free(&mut self, input: &mut Input) {
        let Some(item) = input.take(&mut self.items) else { return };
        note!(self, "free tag {}", item.history.tag);
        let calls = self.sim.total_calls();
        drop(item);
        assert_eq!(self.sim.total_calls(), calls, "a free called the driver");
    }

    pub(super) fn free_elsewhere(&mut self, input: &mut Input) {
        let (count, calls) = (input.pick(&[1, 2, 3, 8]), self.sim.total_calls());
        let items: Vec<Item> = (0..count).filter_map(|_| input.take(&mut self.items)).collect();
        items.iter().for_each(|item| note!(self, "free tag {} elsewhere", item.history.tag));
        std::thread::spawn(move || drop(items)).join().unwrap();
        assert_eq!(self.sim.total_calls(), calls, "a free called the driver");
    }

    /// Makes a buffer shared storage, or gives shared storage one owner more or less.
    pub(super) fn share(&mut self, input: &mut Input) {
        let last_shared = self.items.iter().rposition(Item::is_shared).filter(|_| input.one_in(2));
        let Some(index) = last_shared.or_else(|| input.index(&self.items)) else { return };
        note!(self, "share tag {}", self.items[index].history.tag);
        let Memory::Shared { whole, parts, .. } = &mut self.items[index].memory else {
            let (buffer, rebuild) = self.items.swap_remove(index).into_buffer();
            let (allocated_bytes, whole) = (buffer.allocated_bytes(), buffer.share());
            let parts = Vec::from_iter(input.one_in(2).then(|| whole.clone()));
            return self.items.push(rebuild(Memory::Shared { whole, parts, allocated_bytes }));
        };
        match input.below(4) {
            0 => parts.clear(),
            1 => parts.push(whole.clone()),
            thirds => parts.push(whole.narrow(whole.len() * (thirds - 1) / 3..).unwrap()),
        }
    }

    pub(super) fn pass_as_address(&mut self, input: &mut Input) {
        let Some(item) = input.take(&mut self.items).filter(|item| item.bytes() > 0) else {
            return;
        };
        if item.is_shared() {
            return self.items.push(item);
        }
        note!(self, "pass tag {} as an address", item.history.tag);
        let (pool, bytes) = (&self.members[item.member].pool, item.bytes());
        let (buffer, rebuild) = item.into_buffer();
        let address = buffer.into_address();
        // SAFETY: the address was given up just now, and holds bytes.
        let buffer = unsafe { pool.from_address(address) }.unwrap();
        self.items.push(rebuild(Memory::Buffer(buffer)));
        self.note_address(self.items.len() - 1, address);
        assert_eq!(self.items[self.items.len() - 1].bytes(), bytes);
    }
}
