//! Putting pools to sleep and waking them. The other steps go on meanwhile.

use std::sync::atomic::Ordering::Relaxed;

use cupool::sim::Sim;
use cupool::{ALIGN, Backing, Checking, Error, Pool, Waking};

use super::books::is_inside;
use super::slabs::Paged;
use super::{World, note};
use crate::input::Input;

/// Whether a pool sleeps, and what has become of its contents.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Rest {
    Awake,
    Kept,
    Discarded,
}

impl World {
    pub(super) fn is_asleep(&self, member: usize) -> bool {
        self.members[member].rest != Rest::Awake
    }

    fn can_sleep(&self) -> bool {
        self.settings.backing == Backing::Virtual && self.settings.checking != Checking::PassThrough
    }

    /// Mostly has the pool keep its backup from now on, and otherwise has it drop the backup.
    pub(super) fn change_backup_and_sleep(&mut self, input: &mut Input) {
        let Some(member) = Input(input.0).index(&self.members) else { return };
        let (pool, keeps) = (&self.members[member].pool, !self.last_tag.is_multiple_of(4));
        note!(self, "have pool {member} keep its backup: {keeps}");
        let result = if keeps {
            pool.keep_backup(self.pinned.as_ref().unwrap())
        } else {
            pool.drop_backup()
        };
        self.expect_awake(&[member], result, |error| match error {
            Error::Invalid(_) => !self.can_sleep(),
            Error::OutOfMemory(_) => self.has_fault_struck(),
            _ => false,
        });
        self.sleep(input);
    }

    /// Switches from the root to a pool of no family and back, so that pages pass both ways.
    pub(super) fn switch_and_back(&mut self, input: &mut Input) {
        let free_pages =
            (self.settings.device_bytes - self.sim.used_bytes()) / self.settings.unit_bytes;
        let is_possible = self.can_sleep() && !self.may_meet_faults() && free_pages > 0;
        if !is_possible || self.members.is_empty() || self.is_asleep(0) {
            return self.sleep(input);
        }
        let bytes = self.settings.unit_bytes * free_pages.min(input.pick(&[1, 3, 8]));
        note!(self, "switch to a pool of {bytes}, and back");
        self.end_captures();
        self.has_slept = true;
        let (tag, keep_in) = (self.next_tag(), self.pinned.as_ref());
        let builder = Pool::builder(self.sim.clone()).budget(bytes).blocks(8).lanes(1).graphs(1);
        let (other, stream) = (builder.build().unwrap(), self.sim.stream());
        let mut buffer = other.lane(&stream).unwrap().alloc::<u8>(bytes as usize).unwrap();
        buffer.fill(&stream, tag).and_then(|()| other.sleep(keep_in)).unwrap();
        self.members[0].waking = None;
        let root = &self.members[0].pool;
        // SAFETY: the program launches no graph of a pool that is asleep.
        let there = unsafe { root.switch_to_unchecked(&other, keep_in) }.unwrap();
        stream.check(buffer.address(&stream).unwrap(), bytes, tag);
        let back = other.switch_to(root, keep_in).unwrap();
        drop((there, buffer, other));
        self.note_wake(0, Rest::Kept, Some(back));
    }

    pub(super) fn finish_wakes(&mut self) {
        note!(self, "finish the wakes");
        for member in 0..self.members.len() {
            let finished = self.members[member].waking.take().map(Waking::finish);
            self.expect(finished.transpose(), |_| false);
        }
        self.check_books();
    }

    pub(super) fn sleep(&mut self, input: &mut Input) {
        let Some(member) = input.index(&self.members) else { return };
        let (rest, was_asleep) =
            (input.pick(&[Rest::Kept, Rest::Discarded]), self.is_asleep(member));
        // After a fault a pool may sleep with its contents only in its pages, which `None` would discard.
        let rest = if was_asleep && self.may_meet_faults() { Rest::Kept } else { rest };
        let is_possible = self.can_sleep();
        if rest == Rest::Discarded && is_possible {
            self.end_captures();
        }
        // Such a lane has no memory to give.
        let wrong_lane = self.lanes.first().filter(|_| input.one_in(8)).map(|open| &open.lane);
        let keep_in = wrong_lane.or(self.pinned.as_ref()).filter(|_| rest == Rest::Kept);
        note!(self, "put pool {member} to sleep, {rest:?} in {keep_in:?}");
        let pool = &self.members[member].pool;
        // SAFETY: the program launches no graph of a pool that is asleep.
        let result = unsafe { pool.sleep_unchecked(keep_in) };
        self.has_slept = is_possible;
        let is_foreseen = |error| match error {
            Error::Invalid(_) => !is_possible || (keep_in.is_some() && wrong_lane.is_some()),
            Error::OutOfMemory(_) => self.has_fault_struck(),
            Error::Asleep => was_asleep,
            _ => false,
        };
        let given_bytes = self.expect(result, is_foreseen);
        // Only a failure leaves these pools with pages for a second sleep to give up.
        assert!(!was_asleep || given_bytes.is_none() || self.may_meet_faults());
        if was_asleep || (given_bytes.is_none() && !pool.is_asleep()) {
            return;
        }
        assert!(given_bytes.is_some() || self.has_fault_struck(), "a refused sleep took effect");
        self.members[member].rest = rest;
        if let Some(bytes) = given_bytes {
            self.check_given_back(member, bytes);
        }
        if input.one_in(3) {
            self.wake_member(member, self.last_tag.is_multiple_of(2), input);
        }
    }

    fn check_given_back(&self, member: usize, bytes: u64) {
        let this = &self.members[member];
        let has_child = member + 1 < self.members.len();
        let (stats, is_inside) = (this.pool.stats(), is_inside(&this.pool));
        // A child that has borrowed gives up its free pages for good.
        let may_borrow = stats.floor_bytes < stats.budget_bytes;
        assert!(stats.sleeping_bytes == bytes || (may_borrow && stats.sleeping_bytes < bytes));
        if !is_inside && !has_child && !this.had_exportable && !self.may_meet_faults() {
            assert_eq!(stats.reserved_bytes, 0, "a sleeping pool has kept pages");
        }
        if member > 0 {
            let lent_bytes = self.members[member - 1].pool.stats().child_bytes;
            assert_eq!(lent_bytes, self.needed_bytes(member), "the child's share is wrong");
        }
    }

    pub(super) fn wake(&mut self, returns_early: bool, input: &mut Input) {
        let asleep: Vec<_> = (0..self.members.len()).filter(|&it| self.is_asleep(it)).collect();
        if let Some(index) = input.index(&asleep) {
            self.wake_member(asleep[index], returns_early, input);
        }
    }

    fn wake_member(&mut self, member: usize, returns_early: bool, input: &mut Input) {
        note!(self, "wake pool {member}, returning early: {returns_early}");
        let has_share = member > 0;
        // A child waits for its parent's work, if that holds the budget.
        if has_share {
            self.end_captures();
            self.gates.clear();
        }
        let rival = if input.one_in(4) { self.fill_the_card(input) } else { None };
        self.members[member].waking = None;
        let pool = &self.members[member].pool;
        let result =
            if returns_early { pool.begin_wake().map(Some) } else { pool.wake().map(|()| None) };
        let is_foreseen = |error| match error {
            Error::Asleep => has_share && self.is_asleep(member - 1),
            Error::OutOfMemory(_) => {
                let stats = pool.stats();
                self.has_fault_struck()
                    || stats.sleeping_bytes > self.settings.device_bytes - self.sim.used_bytes()
                    || (has_share && self.lacks_budget(member - 1, stats.budget_bytes))
            }
            _ => false,
        };
        let woken = self.expect(result, is_foreseen);
        assert_eq!(pool.is_asleep(), woken.is_none());
        drop(rival);
        if let Some(waking) = woken {
            self.note_wake(member, self.members[member].rest, waking);
        }
    }

    fn note_wake(&mut self, member: usize, rest: Rest, waking: Option<Waking<Sim>>) {
        (self.members[member].rest, self.members[member].waking) = (Rest::Awake, waking);
        // A check would tell the host that the copies have finished, and the device could then find no race with them.
        if rest == Rest::Discarded || self.members[member].waking.is_none() {
            self.check_contents(member, rest);
        }
    }

    /// Whether a parent may refuse to make its child's share `bytes` again.
    fn lacks_budget(&self, parent: usize, bytes: u64) -> bool {
        let (pool, stats) = (&self.members[parent].pool, self.members[parent].pool.stats());
        let unspent_bytes = stats.floor_bytes.saturating_sub(stats.reserved_bytes);
        // A fixed parent may have used the child's share meanwhile, and cannot always get whole pages for it again.
        pool.is_fixed()
            || (unspent_bytes < bytes
                && self.is_out_of_bytes(parent, bytes - stats.child_bytes, ALIGN))
    }

    /// A pool of no family, which takes all but a few pages of what the card has free.
    pub(super) fn fill_the_card(&mut self, input: &mut Input) -> Option<Pool<Sim>> {
        self.end_lasting_fault();
        let free_bytes = self.settings.device_bytes - self.sim.used_bytes();
        let (unit_bytes, pages_left) = (self.settings.unit_bytes, input.pick(&[0, 1, 3]));
        let pages = (free_bytes / unit_bytes).checked_sub(pages_left).filter(|&it| it > 0)?;
        note!(self, "fill the card but for {pages_left} pages");
        let builder = Pool::builder(self.sim.clone()).budget(pages * unit_bytes).fixed();
        let built = builder.page_size(pages * unit_bytes).blocks(8).lanes(1).graphs(1).build();
        self.expect(built, |_| self.has_fault_struck())
    }

    /// Reads the buffers of a pool that has just woken, and writes any discarded tags again.
    fn check_contents(&mut self, member: usize, rest: Rest) {
        for item in self.items.iter().filter(|item| item.member == member) {
            let address = item.printed_address();
            if let Some(waking) = &self.members[member].waking {
                let order = || waking.order(address..address + item.bytes(), &self.probe);
                order().inspect_err(|_| self.sim.heal()).or_else(|_| order()).unwrap();
            }
            let (history, written_bytes) =
                (&item.history, item.history.written_bytes.load(Relaxed));
            if rest == Rest::Discarded && !item.is_exportable {
                self.probe.check(address, item.bytes(), 0);
                self.probe.write(address, written_bytes, history.tag);
            } else if !history.is_fleeting.load(Relaxed) {
                self.probe.check(address, written_bytes, history.tag);
            }
        }
        self.probe.synchronize();
        if rest == Rest::Discarded {
            self.destroy_graphs_with_orphans(member);
            self.paged.iter_mut().filter(|_| member == 0).for_each(Paged::note_discard);
        }
    }
}
