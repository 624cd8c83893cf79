//! Allocating, reading and freeing.

use cupool::sim::Sim;
use cupool::{Backing, Buffer, Error, Pool};

use super::hoard::Item;
use super::members::Handles;
use super::{STREAMS, World, is_out_of_memory, note, shielded};
use crate::input::Input;

/// The driver's calls that get, map or give back memory.
const MEMORY_CALLS: [&str; 10] = [
    "create_page",
    "release_page",
    "map",
    "unmap",
    "set_access",
    "allocate",
    "free",
    "reserve_addresses",
    "free_addresses",
    "synchronize_device",
];

impl World {
    pub(super) fn pick_size(&self, pool: &Pool<Sim>, input: &mut Input) -> u64 {
        let (unit_bytes, budget_bytes) = (self.settings.unit_bytes, self.settings.budget_bytes);
        let (kind, amount) = (input.below(16), 1 + u64::from(input.byte()));
        let bytes = match kind {
            0 => amount * 3,
            1..4 => amount * unit_bytes / 100,
            4..8 => (1 + amount % 4) * unit_bytes,
            8..12 => amount * budget_bytes / 600,
            12 => self.promised_bytes(pool),
            13 => pool.available_bytes().unwrap_or(0),
            _ => amount * budget_bytes / 256,
        };
        bytes.max(1)
    }

    pub(super) fn allocate(&mut self, member: usize, input: &mut Input) {
        let Some(Handles { pool, lanes }) = self.handles(member) else { return };
        let (bytes, stream) = (self.pick_size(&pool, input), input.below(STREAMS));
        note!(self, "allocate {bytes} in {} on stream {stream}", pool.name());
        let (is_promised, recalls) = (bytes <= self.promised_bytes(&pool), self.recalls());
        let result = shielded(|| lanes[stream].alloc(bytes as usize));
        assert!(
            !is_promised || self.is_excused() || self.recalls() == recalls,
            "a needless recall"
        );
        let Some(result) = result else { return };
        let buffer =
            self.expect_awake(member, result, |error| is_out_of_memory(error) && !is_promised);
        self.keep(member, buffer, stream, input.byte());
    }

    fn recalls(&self) -> u64 {
        self.members.iter().map(|it| it.hoard.lock().recalls).sum()
    }

    /// Fills a new buffer with a tag. As `choice` says, the stream is held first, or the buffer is freed at once.
    pub(super) fn keep(
        &mut self,
        member: usize,
        buffer: Option<Buffer<u8, Sim>>,
        stream: usize,
        choice: u8,
    ) {
        let (Some(mut buffer), tag) = (buffer, self.next_tag()) else { return };
        let queue = &self.streams[stream];
        if choice % 8 == 7 {
            note!(self, "    hold stream {stream}");
            self.gates.push(queue.hold());
        }
        let Some(address) = self.expect(buffer.address_mut(queue), |_| false) else { return };
        queue.write(address, buffer.bytes(), tag);
        let is_kept = choice < 176;
        note!(self, "    tag {tag} is at {address:#x}, kept {is_kept}");
        if is_kept {
            self.members[member].hoard.lock().items.push(Item { buffer, address, stream, tag });
        }
    }

    pub(super) fn allocate_ready(&mut self, member: usize, input: &mut Input) {
        let Some(Handles { pool, .. }) = self.handles(member) else { return };
        let bytes = self.pick_size(&pool, input);
        self.take_ready(member, bytes, false, input);
    }

    /// Allocates with no call for memory and no recall.
    fn take_ready(&mut self, member: usize, bytes: u64, is_promised: bool, input: &mut Input) {
        let (Handles { pool, lanes }, stream) =
            (self.handles(member).unwrap(), input.below(STREAMS));
        note!(self, "allocate {bytes} of what is ready in {} on stream {stream}", pool.name());
        let costs = || (MEMORY_CALLS.map(|call| (call, self.sim.calls(call))), self.recalls());
        let before = costs();
        let result = lanes[stream].alloc_ready(bytes as usize);
        assert_eq!(costs(), before, "`alloc_ready` has stalled");
        let buffer =
            self.expect_awake(member, result, |error| is_out_of_memory(error) && !is_promised);
        self.keep(member, buffer, stream, input.byte());
    }

    pub(super) fn keep_ready(&mut self, member: usize, input: &mut Input) {
        let Some(Handles { pool, .. }) = self.handles(member) else { return };
        let bytes = self.pick_size(&pool, input);
        note!(self, "keep {bytes} ready in {}", pool.name());
        let Some(result) = shielded(|| pool.keep_ready(bytes + self.settings.guard_bytes())) else {
            return;
        };
        if self.expect_awake(member, result, is_out_of_memory).is_some() {
            self.take_ready(member, bytes, true, input);
        }
    }

    pub(super) fn free(&mut self, member: usize, input: &mut Input) {
        let this = &self.members[member];
        let items = &mut this.hoard.lock().items;
        // The last buffer of a pool with no handles would end that pool, which waits for its work.
        let least = usize::from(this.handles.is_none());
        let calls = self.sim.total_calls();
        for _ in 0..input.pick(&[1, 1, 2, 8]).min(items.len().saturating_sub(least)) {
            let item = input.take(items).unwrap();
            note!(self, "free tag {} of {}", item.tag, this.name);
        }
        assert_eq!(self.sim.total_calls(), calls, "a free called the driver");
    }

    pub(super) fn read(&mut self, member: usize, input: &mut Input) {
        let this = &self.members[member];
        let items = &this.hoard.lock().items;
        let Some(item) = input.index(items).map(|index| &items[index]) else { return };
        let stream = input.below(STREAMS);
        note!(self, "read tag {} on stream {stream}", item.tag);
        let is_foreseen = |error| error == Error::UnknownStream && this.handles.is_none();
        let address = item.buffer.address(&self.streams[stream]);
        if let Some(address) = self.expect_awake(member, address, is_foreseen) {
            assert_eq!(address, item.address, "a live buffer has moved");
            self.streams[stream].check(address, item.buffer.bytes(), item.tag);
        }
    }

    /// Drops a member's buffers, slab and graphs.
    fn empty(&mut self, member: usize) {
        self.end_lasting_fault();
        let this = &mut self.members[member];
        this.graphs.clear();
        let holdings = &mut *this.hoard.lock();
        (holdings.items, holdings.cache) = (Vec::new(), None);
    }

    /// A child that has nothing in use can have its whole floor in one buffer, whatever its family holds.
    pub(super) fn take_floor(&mut self, member: usize) {
        let Some(Handles { pool, lanes }) = self.handles(member).filter(|_| member > 0) else {
            return;
        };
        note!(self, "empty {}, and take its floor", pool.name());
        self.empty(member);
        let stream = usize::from(self.last_tag) % STREAMS;
        let (this, settings) = (&self.members[member], &self.settings);
        // Such memory must be idle before it can serve another stream, or go back to the driver.
        if settings.backing != Backing::Virtual || settings.guard_bytes() > 0 || this.has_replayed {
            self.gates.clear();
            self.sim.synchronize();
        }
        self.expect(pool.reclaim(), |_| false);
        let stats = pool.stats();
        let is_frozen = pool.is_fixed() && pool.backing() != Backing::Region;
        let is_promised = this.is_floor_whole
            && !is_frozen
            && stats.child_bytes + stats.graph_bytes == 0
            && settings.device_bytes >= settings.budget_bytes;
        let Some(bytes @ 1..) = this.floor_bytes.checked_sub(settings.guard_bytes()) else {
            return;
        };
        let Some(result) = shielded(|| lanes[stream].alloc(bytes as usize)) else { return };
        let buffer =
            self.expect_awake(member, result, |error| is_out_of_memory(error) && !is_promised);
        self.keep(member, buffer, stream, u8::MAX - 1);
    }

    /// In an idle family of growing pools, one buffer can have all that `available_bytes` counts.
    pub(super) fn take_all_available(&mut self, member: usize) {
        let Some(Handles { pool, lanes }) = self.handles(member) else { return };
        note!(self, "empty the family, and take all in {}", pool.name());
        for other in 0..self.members.len() {
            if self.members[other].handles.is_some() {
                self.empty(other);
            }
        }
        self.gates.clear();
        self.sim.synchronize();
        let family = self.family();
        family.iter().for_each(|it| _ = self.expect(it.reclaim(), |_| false));
        let is_simple =
            |it: &Pool<Sim>| !it.is_fixed() && !it.is_asleep() && it.stats().allocated_bytes == 0;
        let is_promised = family.iter().all(is_simple) && self.settings.backing == Backing::Virtual;
        let Some(bytes) = self.expect(pool.available_bytes(), |_| false) else { return };
        note!(self, "    {bytes} are available");
        assert!(bytes <= self.members[member].budget_bytes);
        let Some(bytes @ 1..) = bytes.checked_sub(self.settings.guard_bytes()) else { return };
        let Some(result) = shielded(|| lanes[0].alloc(bytes as usize)) else { return };
        let buffer =
            self.expect_awake(member, result, |error| is_out_of_memory(error) && !is_promised);
        self.keep(member, buffer, 0, u8::MAX - 1);
    }
}
