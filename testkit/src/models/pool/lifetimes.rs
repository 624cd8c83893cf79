//! Making and ending pools, lanes and streams.

use std::rc::Rc;

use cupool::sim::{Fault, Live, Sim};
use cupool::{Backing, Builder, Checking, Error, Stats};

use super::{Faults, LEGACY, Member, OpenLane, Rest, World, new_stream, note};
use crate::input::Input;

const MAX_LANES: usize = 8;
const MAX_MEMBERS: usize = 3;

impl World {
    pub(super) fn start(&mut self) {
        let before = self.sim.live();
        if let Faults::At { call, lasting } = self.faults {
            self.inject(Fault::nth(call), lasting);
        }
        if !self.adopt(self.settings.root(&self.sim)) {
            // The half-built pool could give nothing back to a driver that had failed for good.
            assert!(self.is_fault_lasting || self.sim.live() == before);
            *self = Self::new(self.settings.clone(), Faults::None);
            if !self.adopt(self.settings.root(&self.sim)) {
                return;
            }
        }
        self.open_lane_on(0, 0);
        for _ in 0..if self.settings.crowded { 62 } else { 0 } {
            let lane = self.members[0].pool.lane(&self.sim.stream());
            self.crowd.extend(self.expect(lane, |_| false));
        }
        self.open_lane_on(0, 1);
    }

    fn adopt(&mut self, builder: Builder<Sim>) -> bool {
        let is_child = !self.members.is_empty();
        let is_foreseen = |error: Error| match error {
            Error::OutOfMemory(_) => is_child && !error.is_pending(),
            Error::ReservationTooLarge { .. } => is_child || self.has_fault_struck(),
            _ => false,
        };
        let parent = self.members.len().checked_sub(1);
        let built = self.expect_awake(parent.as_slice(), builder.build(), is_foreseen);
        let Some(pool) = built else { return false };
        let group = self.settings.grouped.then(|| pool.graph_group().unwrap());
        self.members.push(Member {
            pool,
            group,
            had_exportable: false,
            rest: Rest::Awake,
            waking: None,
        });
        true
    }

    pub(super) fn open_lane(&mut self, input: &mut Input) {
        let stream = input.below(super::STREAMS);
        if let Some(member) = input.index(&self.members).filter(|_| self.lanes.len() < MAX_LANES) {
            self.open_lane_on(member, stream);
        }
    }

    fn open_lane_on(&mut self, member: usize, stream: usize) {
        note!(self, "open a lane of pool {member} on stream {stream}");
        let Member { pool, group, .. } = &self.members[member];
        let Some(mut lane) = self.expect(pool.lane(&self.queue(stream)), |_| false) else { return };
        if group.is_some() {
            // SAFETY: the group is this pool's, and `replay` orders its graphs.
            unsafe { lane.set_graph_group(*group) };
        }
        self.lanes.push(OpenLane { lane, member, stream, reserved_bytes: Rc::default() });
    }

    pub(super) fn clone_lane(&mut self, input: &mut Input) {
        let Some(index) = input.index(&self.lanes).filter(|_| self.lanes.len() < MAX_LANES) else {
            return;
        };
        note!(self, "clone lane {index}");
        self.lanes.push(self.lanes[index].clone());
    }

    /// Closes a lane, and often opens another in its place.
    pub(super) fn close_lane(&mut self, input: &mut Input) {
        let Some(OpenLane { lane, member, stream, .. }) = input.take(&mut self.lanes) else {
            return;
        };
        note!(self, "close a lane of pool {member} on stream {stream}");
        drop(lane);
        if input.one_in(2) || self.lanes.is_empty() {
            self.open_lane_on(member, stream);
        }
    }

    /// Lets go of a stream with its work still queued. The next one may get its handle.
    pub(super) fn replace_stream(&mut self, input: &mut Input) {
        let stream = input.below(LEGACY);
        if self.members.is_empty() || !self.is_eager(stream) {
            return;
        }
        note!(self, "replace stream {stream}");
        self.lanes.retain(|open| open.stream != stream);
        self.streams.remove(stream);
        self.streams.insert(stream, new_stream(&self.sim, stream));
        self.open_lane_on(0, stream);
    }

    pub(super) fn reserve(&mut self, input: &mut Input) {
        let Some(index) = input.index(&self.lanes) else { return };
        let bytes = self.settings.budget_bytes / input.pick(&[u64::MAX, 64, 8, 3, 1]);
        note!(self, "reserve {bytes} for lane {index}");
        let result = self.lanes[index].lane.reserve(bytes);
        let member = self.lanes[index].member;
        let is_foreseen = |error| self.is_short_of(error, member, bytes);
        if self.expect_awake(&[member], result, is_foreseen).is_some() {
            self.lanes[index].reserved_bytes.set(bytes);
        }
    }

    pub(super) fn trim(&mut self, input: &mut Input) {
        let Some(member) = input.index(&self.members) else { return };
        let pool = &self.members[member].pool;
        let level_bytes =
            input.pick(&[Some(0), Some(0), Some(self.settings.budget_bytes / 3), None]);
        note!(self, "trim pool {member} to {level_bytes:?}");
        let size = |stats: Stats| stats.reserved_bytes + stats.sleeping_bytes;
        let before_bytes = size(pool.stats());
        let result = level_bytes.map_or_else(|| pool.trim(), |bytes| pool.trim_to(bytes));
        if let Some(bytes) = self.expect(result, |_| false) {
            assert_eq!(size(pool.stats()), before_bytes - bytes);
        }
    }

    pub(super) fn reclaim(&mut self, input: &mut Input) {
        let Some(member) = input.index(&self.members) else { return };
        note!(self, "reclaim in pool {member}");
        self.expect(self.members[member].pool.reclaim(), |_| false);
    }

    /// Freezes the youngest pool, gives it a child, or ends it.
    pub(super) fn change_family(&mut self, input: &mut Input) {
        let Some(youngest) = self.members.len().checked_sub(1) else { return };
        let options = input.byte();
        let (choice, may_borrow) = (options % 8, options >= 128);
        if choice == 7 && self.settings.checking != Checking::PassThrough {
            note!(self, "freeze pool {youngest}");
            return self.members[youngest].pool.freeze().unwrap();
        }
        if youngest + 1 == MAX_MEMBERS || (youngest > 0 && choice < 4) {
            self.prepare_for_teardown();
            return self.end_youngest(input);
        }
        // Building a child waits for the parent's work, and drops the child if it fails.
        self.end_captures();
        self.gates.clear();
        self.end_lasting_fault();
        let bytes = self.settings.unit_bytes * input.pick(&[1, 2, 5]);
        note!(self, "give pool {youngest} a child of {bytes}, which may borrow: {may_borrow}");
        let budget_bytes = if may_borrow { bytes.max(self.settings.budget_bytes) } else { bytes };
        let builder = self.members[youngest].pool.child("child", budget_bytes).floor(bytes);
        if self.adopt(builder.reserve(if input.one_in(3) { bytes } else { 0 })) {
            self.open_lane_on(youngest + 1, input.below(2));
        }
    }

    /// A pool's end waits for its work, and keeps the memory of graphs that outlive it.
    fn prepare_for_teardown(&mut self) {
        self.end_captures();
        self.graphs.clear();
        self.gates.clear();
        self.end_lasting_fault();
        if std::mem::take(&mut self.has_launched) {
            self.sim.synchronize();
        }
    }

    /// Drops the youngest pool, its lanes and its buffers, in any order.
    fn end_youngest(&mut self, input: &mut Input) {
        let (member, first) = (self.members.len() - 1, input.below(3));
        let order = if input.one_in(2) { [0, 1, 2] } else { [0, 2, 1] }.map(|n| (first + n) % 3);
        note!(self, "end pool {member} in the order {order:?}");
        let rival = if self.is_asleep(member) && input.one_in(2) {
            self.fill_the_card(input)
        } else {
            None
        };
        for part in order {
            match part {
                0 => self.lanes.retain(|open| open.member != member),
                1 => {
                    self.items.retain(|item| item.member != member);
                    self.paged.take_if(|_| member == 0);
                }
                _ => drop(self.members.pop()),
            }
        }
        drop(rival);
    }

    pub(super) fn finish(&mut self) {
        self.check_books();
        self.prepare_for_teardown();
        self.crowd.clear();
        let order = [self.last_tag, self.items.len() as u8];
        while self.members.len() > usize::from(!self.settings.ends_abruptly) {
            self.end_youngest(&mut Input(&order));
        }
        if !self.members.is_empty() {
            self.end_in_order();
        }
        self.pinned = None;
        self.sim.assert_clean();
        assert_eq!(self.sim.live(), Live::default(), "the pool leaked");
    }

    /// Frees everything, takes the whole budget in one piece, trims to nothing and closes.
    fn end_in_order(&mut self) {
        note!(self, "free everything");
        self.items.clear();
        self.paged = None;
        self.members[0].waking = None;
        let (pool, pinned) = (&self.members[0].pool, self.pinned.take());
        pool.wake().or_else(|_| pool.wake()).unwrap();
        pool.drop_backup().unwrap();
        self.members[0].rest = Rest::Awake;
        drop(pinned);
        for open in &self.lanes {
            open.reserved_bytes.set(0);
            open.lane.reserve(0).or_else(|_| open.lane.reserve(0)).unwrap();
        }
        self.sim.synchronize();
        // One passing fault may still be waiting for its call.
        if !(0..2).any(|_| self.proves_nothing_is_lost()) {
            assert!(!self.settings.is_roomy(), "the pool does not work on after a passing fault");
        }
        self.lanes.clear();
        self.earlier_faults = self.sim.faults_injected();
        let closed = self.members.pop().unwrap().pool.close();
        self.expect(closed, |_| false);
    }

    fn proves_nothing_is_lost(&mut self) -> bool {
        self.earlier_faults = self.sim.faults_injected();
        if !self.settings.take_from_lanes {
            self.lanes.clear();
        }
        let (settings, pool) = (&self.settings, &self.members[0].pool);
        let attempt = || {
            pool.reclaim()?;
            let stats = pool.stats();
            assert_eq!((stats.graph_bytes, stats.child_bytes), (0, 0));
            // A pool that is short of lanes may lose a stream, whose memory then waits for a shortage.
            assert!(stats.pending_bytes == 0 || matches!(settings.tight, Some(("lanes", _))));
            let guard_bytes = if settings.checking == Checking::Guards { 512 } else { 0 };
            if settings.fixed || !pool.is_fixed() {
                let is_on_device = settings.backing != Backing::Pinned;
                let limit = if is_on_device { settings.device_bytes } else { u64::MAX };
                let bytes = settings.budget_bytes.min(limit) - guard_bytes;
                note!(self, "take all {bytes}");
                pool.lane(&self.sim.stream())?.alloc::<u8>(bytes as usize)?;
            }
            self.sim.synchronize();
            for _ in 0..2 {
                // The first may only record the event that the second finds finished.
                pool.trim_to(0)?;
            }
            assert!(pool.is_fixed() || self.sim.live().bytes == 0, "trim left memory behind");
            Ok(())
        };
        self.expect(attempt(), |_| self.has_fault_struck()).is_some()
    }
}
