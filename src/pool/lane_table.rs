//! What the pool's lock guards of each lane: its role, its stream, and the memory that it has.

use crate::error::{Error, reserved_vec};
use crate::graph::ScratchOwner;
use crate::lane::LaneId;
use crate::policy::History;
use crate::stream::StreamId;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Role {
    /// A `Lane` allocates from it.
    Open,
    /// It has no `Lane`. What its buffers free becomes unowned.
    Closed,
    /// Captures allocate from it, and all its memory stays while this graph or group is live.
    Scratch(ScratchOwner),
}

/// A lane that has a stream.
#[derive(Clone, Copy)]
struct Entry {
    role: Role,
    stream: StreamId,
    /// What its heaps own.
    heap_bytes: u64,
    /// What of that was not free, when the pool last looked.
    used_bytes: u64,
    /// No steal leaves its heaps with less than this.
    reservation_bytes: u64,
    /// Its blocks outside the heaps, live or in quarantine, and their size.
    dedicated_blocks: u32,
    dedicated_bytes: u64,
    /// How many buffers had come back to the lane's core when it got this entry.
    returned_before: u64,
    history: History,
}

pub(crate) struct LaneTable {
    /// One for each of the pool's cores, and `None` for a vacant one.
    entries: Vec<Option<Entry>>,
    /// The most that has been in use, with the request, at any miss that found no surplus to fit.
    most_needed_bytes: u64,
}

impl LaneTable {
    pub(super) fn new(capacity: u32) -> Result<Self, Error> {
        Ok(Self { entries: reserved_vec(capacity as usize)?, most_needed_bytes: 0 })
    }

    #[inline]
    fn entry(&self, lane: LaneId) -> &Entry {
        self.entries[lane.0 as usize].as_ref().expect("the lane has a stream")
    }

    fn entry_mut(&mut self, lane: LaneId) -> &mut Entry {
        self.entries[lane.0 as usize].as_mut().expect("the lane has a stream")
    }

    /// Every lane, vacant or not. The table is not borrowed meanwhile.
    pub(crate) fn ids(&self) -> impl Iterator<Item = LaneId> + use<> {
        (0..self.entries.len() as u32).map(LaneId)
    }

    /// `None` for a vacant lane.
    pub(crate) fn role(&self, lane: LaneId) -> Option<Role> {
        self.entries[lane.0 as usize].as_ref().map(|entry| entry.role)
    }

    pub(crate) fn with_role(
        &self,
        is_wanted: impl Fn(Role) -> bool,
    ) -> impl Iterator<Item = LaneId> {
        self.ids().filter(move |&lane| self.role(lane).is_some_and(&is_wanted))
    }

    pub(super) fn on_stream(&self, stream: StreamId) -> impl Iterator<Item = LaneId> {
        self.with_role(|_| true).filter(move |&lane| self.stream(lane) == stream)
    }

    pub(super) fn find(&self, role: Role, stream: StreamId) -> Option<LaneId> {
        self.on_stream(stream).find(|&lane| self.role(lane) == Some(role))
    }

    pub(super) fn find_vacant(&self) -> Option<LaneId> {
        self.ids().find(|&lane| self.role(lane).is_none())
    }

    /// Fills the entry of a vacant lane, or of one that is new.
    pub(super) fn occupy(
        &mut self,
        lane: LaneId,
        role: Role,
        stream: StreamId,
        returned_before: u64,
    ) {
        let (heap_bytes, used_bytes, reservation_bytes, dedicated_blocks, dedicated_bytes, history) =
            Default::default();
        self.entries.resize(self.entries.len().max(lane.0 as usize + 1), None);
        self.entries[lane.0 as usize] = Some(Entry {
            role,
            stream,
            heap_bytes,
            used_bytes,
            reservation_bytes,
            dedicated_blocks,
            dedicated_bytes,
            returned_before,
            history,
        });
    }

    pub(super) fn vacate(&mut self, lane: LaneId) {
        self.entries[lane.0 as usize] = None;
    }

    pub(super) fn open(&mut self, lane: LaneId) {
        self.entry_mut(lane).role = Role::Open;
    }

    pub(super) fn close(&mut self, lane: LaneId) {
        let entry = self.entry_mut(lane);
        (entry.role, entry.reservation_bytes) = (Role::Closed, 0);
    }

    #[inline]
    pub(super) fn stream(&self, lane: LaneId) -> StreamId {
        self.entry(lane).stream
    }

    pub(crate) fn heap_bytes(&self, lane: LaneId) -> u64 {
        self.entry(lane).heap_bytes
    }

    /// Notes what a lane's heaps own, and what of that is not free.
    pub(super) fn set_heaps(&mut self, lane: LaneId, heap_bytes: u64, used_bytes: u64) {
        let entry = self.entry_mut(lane);
        (entry.heap_bytes, entry.used_bytes) = (heap_bytes, used_bytes);
    }

    pub(super) fn used_bytes(&self, lane: LaneId) -> u64 {
        self.entry(lane).used_bytes
    }

    pub(super) fn reservation_bytes(&self, lane: LaneId) -> u64 {
        self.entry(lane).reservation_bytes
    }

    pub(super) fn set_reservation_bytes(&mut self, lane: LaneId, bytes: u64) {
        self.entry_mut(lane).reservation_bytes = bytes;
    }

    /// What other lanes may steal from this one.
    pub(super) fn spare_bytes(&self, lane: LaneId) -> u64 {
        self.heap_bytes(lane).saturating_sub(self.reservation_bytes(lane))
    }

    /// Changes the number and the size of a lane's dedicated blocks, and returns their new size.
    pub(super) fn count_dedicated(&mut self, lane: LaneId, blocks: i32, bytes: i64) -> u64 {
        let entry = self.entry_mut(lane);
        entry.dedicated_blocks = entry.dedicated_blocks.wrapping_add_signed(blocks);
        entry.dedicated_bytes = entry.dedicated_bytes.wrapping_add_signed(bytes);
        entry.dedicated_bytes
    }

    pub(super) fn has_no_memory(&self, lane: LaneId) -> bool {
        self.heap_bytes(lane) == 0 && self.entry(lane).dedicated_blocks == 0
    }

    pub(super) fn returned_before(&self, lane: LaneId) -> u64 {
        self.entry(lane).returned_before
    }

    pub(super) fn history(&mut self, lane: LaneId) -> &mut History {
        &mut self.entry_mut(lane).history
    }

    /// The most that has been needed, if `bytes` more are needed now.
    pub(super) fn most_needed_with(&self, bytes: u64) -> u64 {
        let in_use =
            self.entries.iter().flatten().map(|entry| entry.used_bytes + entry.dedicated_bytes);
        self.most_needed_bytes.max(in_use.sum::<u64>() + bytes)
    }

    pub(super) fn note_needed(&mut self, bytes: u64) {
        self.most_needed_bytes = self.most_needed_with(bytes);
    }
}
