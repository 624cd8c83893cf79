//! What the pool's lock guards of each lane: its role, its stream, and the memory that it has.

use crate::driver::Driver;
use crate::error::{Error, reserved_vec};
use crate::graph::ScratchOwner;
use crate::lane::{Heaps, LaneCore, LaneId, PoolOfLanes};
use crate::policy::Activity;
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
    /// What of its heaps is under growable blocks, and so does not count towards that.
    growable_bytes: u64,
    /// Its blocks outside the heaps, live or in quarantine, and the size of the dedicated ones.
    blocks_apart: u32,
    dedicated_bytes: u64,
    /// How many buffers had come back to the lane's core when it got this entry.
    returned_before: u64,
    activity: Activity,
}

pub(crate) struct LaneTable {
    /// One for each of the pool's cores, and `None` for a vacant one.
    entries: Vec<Option<Entry>>,
    /// The lanes by role. A miss goes through the open and closed ones only, so that its work does
    /// not grow with the number of graphs. The scratch lanes are sorted.
    ordinary: Vec<LaneId>,
    scratch: Vec<(ScratchOwner, StreamId, LaneId)>,
    vacant: Vec<LaneId>,
}

impl LaneTable {
    pub(crate) fn new(capacity: u32) -> Result<Self, Error> {
        let capacity = capacity as usize;
        let (entries, ordinary) = (reserved_vec(capacity)?, reserved_vec(capacity)?);
        Ok(Self {
            entries,
            ordinary,
            scratch: reserved_vec(capacity)?,
            vacant: reserved_vec(capacity)?,
        })
    }

    #[inline]
    fn entry(&self, lane: LaneId) -> &Entry {
        self.entries[lane.0 as usize].as_ref().expect("the lane has a stream")
    }

    fn entry_mut(&mut self, lane: LaneId) -> &mut Entry {
        self.entries[lane.0 as usize].as_mut().expect("the lane has a stream")
    }

    /// The open and the closed lanes.
    pub(crate) fn ordinary(&self) -> &[LaneId] {
        &self.ordinary
    }

    /// The positions in `ordinary`, from the last, so that a loop over them may vacate its lane.
    pub(crate) fn positions(&self) -> impl Iterator<Item = usize> + use<> {
        (0..self.ordinary.len()).rev()
    }

    /// The scratch lanes of one owner, or of all.
    pub(crate) fn scratch(
        &self,
        owner: Option<ScratchOwner>,
    ) -> &[(ScratchOwner, StreamId, LaneId)] {
        let Some(owner) = owner else { return &self.scratch };
        &self.scratch[self.scratch.partition_point(|it| it.0 < owner)
            ..self.scratch.partition_point(|it| it.0 <= owner)]
    }

    /// `None` for a vacant lane.
    pub(crate) fn role(&self, lane: LaneId) -> Option<Role> {
        self.entries[lane.0 as usize].as_ref().map(|entry| entry.role)
    }

    pub(crate) fn open_lanes(&self) -> impl Iterator<Item = LaneId> {
        self.ordinary.iter().copied().filter(|&lane| self.role(lane) == Some(Role::Open))
    }

    /// The open and closed lanes of a stream.
    pub(crate) fn on_stream(&self, stream: StreamId) -> impl Iterator<Item = LaneId> {
        self.ordinary.iter().copied().filter(move |&lane| self.stream(lane) == stream)
    }

    pub(crate) fn find(&self, role: Role, stream: StreamId) -> Option<LaneId> {
        match role {
            Role::Scratch(owner) => {
                self.scratch(Some(owner)).iter().find(|it| it.1 == stream).map(|it| it.2)
            }
            _ => self.on_stream(stream).find(|&lane| self.role(lane) == Some(role)),
        }
    }

    /// A vacant lane, which the caller must occupy.
    pub(crate) fn take_vacant(&mut self) -> Option<LaneId> {
        self.vacant.pop()
    }

    /// Fills the entry of a vacant lane, or of one that is new.
    pub(crate) fn occupy(
        &mut self,
        lane: LaneId,
        role: Role,
        stream: StreamId,
        returned_before: u64,
    ) {
        let (heap_bytes, used_bytes, reservation_bytes, blocks_apart, dedicated_bytes, activity) =
            Default::default();
        self.entries.resize(self.entries.len().max(lane.0 as usize + 1), None);
        self.entries[lane.0 as usize] = Some(Entry {
            growable_bytes: 0,
            role,
            stream,
            heap_bytes,
            used_bytes,
            reservation_bytes,
            blocks_apart,
            dedicated_bytes,
            returned_before,
            activity,
        });
        if let Role::Scratch(owner) = role {
            self.scratch
                .insert(self.scratch.partition_point(|it| it.0 <= owner), (owner, stream, lane));
        } else {
            self.ordinary.push(lane);
        }
    }

    pub(crate) fn vacate(&mut self, lane: LaneId) {
        self.entries[lane.0 as usize] = None;
        self.ordinary.iter().rposition(|&it| it == lane).map(|it| self.ordinary.remove(it));
        self.vacant.push(lane);
    }

    pub(crate) fn open(&mut self, lane: LaneId) {
        self.entry_mut(lane).role = Role::Open;
    }

    pub(crate) fn close(&mut self, lane: LaneId) {
        if let Role::Scratch(owner) = self.entry(lane).role {
            let first = self.scratch.partition_point(|it| it.0 < owner);
            self.scratch[first..]
                .iter()
                .position(|it| it.2 == lane)
                .map(|it| self.scratch.remove(first + it));
            self.ordinary.push(lane);
        }
        let entry = self.entry_mut(lane);
        (entry.role, entry.reservation_bytes, entry.activity) =
            (Role::Closed, 0, Activity::default());
    }

    #[inline]
    pub(crate) fn stream(&self, lane: LaneId) -> StreamId {
        self.entry(lane).stream
    }

    pub(crate) fn heap_bytes(&self, lane: LaneId) -> u64 {
        self.entry(lane).heap_bytes
    }

    /// Changes a lane's heaps under its claim, and keeps the lane's entry in step.
    pub(crate) fn edit<D: Driver, R>(
        &mut self,
        core: &LaneCore<D, impl PoolOfLanes<D>>,
        change: impl FnOnce(&mut Heaps) -> R,
    ) -> R {
        core.edit(|heaps| {
            let result = change(heaps);
            self.set_heaps(core.id(), heaps.owned_bytes(), heaps.used_bytes());
            result
        })
    }

    /// Notes what a lane's heaps own, and what of that is not free.
    pub(crate) fn set_heaps(&mut self, lane: LaneId, heap_bytes: u64, used_bytes: u64) {
        let entry = self.entry_mut(lane);
        (entry.heap_bytes, entry.used_bytes) = (heap_bytes, used_bytes);
    }

    pub(crate) fn used_bytes(&self, lane: LaneId) -> u64 {
        self.entry(lane).used_bytes
    }

    /// What its heaps must own, for it to have a reservation of `bytes`.
    pub(crate) fn heap_bytes_for(&self, lane: LaneId, bytes: u64) -> u64 {
        if bytes == 0 { 0 } else { bytes + self.entry(lane).growable_bytes }
    }

    /// What its heaps must go on owning.
    pub(crate) fn reservation_bytes(&self, lane: LaneId) -> u64 {
        self.heap_bytes_for(lane, self.entry(lane).reservation_bytes)
    }

    pub(crate) fn count_growable(&mut self, lane: LaneId, change: i64) {
        let entry = self.entry_mut(lane);
        entry.growable_bytes = entry.growable_bytes.wrapping_add_signed(change);
    }

    pub(crate) fn set_reservation_bytes(&mut self, lane: LaneId, bytes: u64) {
        self.entry_mut(lane).reservation_bytes = bytes;
    }

    /// What other lanes may steal from this one.
    pub(crate) fn spare_bytes(&self, lane: LaneId) -> u64 {
        self.heap_bytes(lane).saturating_sub(self.reservation_bytes(lane))
    }

    /// What of that was free, when the pool last looked.
    pub(crate) fn surplus_bytes(&self, lane: LaneId) -> u64 {
        self.spare_bytes(lane).min(self.heap_bytes(lane) - self.used_bytes(lane))
    }

    /// Changes the number of a lane's blocks outside the heaps, and the size of the dedicated ones.
    /// Returns that size.
    pub(crate) fn count_apart(&mut self, lane: LaneId, blocks: i32, bytes: i64) -> u64 {
        let entry = self.entry_mut(lane);
        entry.blocks_apart = entry.blocks_apart.wrapping_add_signed(blocks);
        entry.dedicated_bytes = entry.dedicated_bytes.wrapping_add_signed(bytes);
        entry.dedicated_bytes
    }

    pub(crate) fn has_no_memory(&self, lane: LaneId) -> bool {
        self.heap_bytes(lane) == 0 && self.entry(lane).blocks_apart == 0
    }

    pub(crate) fn returned_before(&self, lane: LaneId) -> u64 {
        self.entry(lane).returned_before
    }

    /// Whether a lane keeps its memory, and has another lane beside it that does so too.
    pub(crate) fn is_among_keepers(&self, lane: LaneId) -> bool {
        let is_keeper = |lane| self.activity(lane).is_keeper();
        is_keeper(lane)
            && self.open_lanes().any(|it| it != lane && is_keeper(it) && self.heap_bytes(it) > 0)
    }

    /// How many open lanes have ever missed.
    pub(crate) fn count_missed(&self) -> usize {
        self.open_lanes().filter(|&lane| self.activity(lane).has_missed()).count()
    }

    pub(crate) fn activity(&self, lane: LaneId) -> &Activity {
        &self.entry(lane).activity
    }

    pub(crate) fn activity_mut(&mut self, lane: LaneId) -> &mut Activity {
        &mut self.entry_mut(lane).activity
    }
}
