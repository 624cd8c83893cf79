//! The steps of a switching program: switches between siblings, backups that last, and changes that a pool cannot see.

use cupool::{Error, Waking};

use super::hoard::Hoard;
use super::members::Handles;
use super::{STREAMS, World, is_out_for_good, note, shielded};
use crate::input::Input;
use crate::models::pool::{Rest, is_inside};

impl World {
    /// Gives the root two children that are nearly full. Its budget is enough for one of them, or for one and a half.
    pub(super) fn add_rivals(&mut self, header: &mut Input) {
        let (root, unit_bytes) = (self.handles(0).unwrap().pool, self.settings.unit_bytes);
        let usable_bytes = self.settings.budget_bytes.min(self.settings.device_bytes);
        let usable_bytes = if root.is_fixed() { root.stats().reserved_bytes } else { usable_bytes };
        let bytes = usable_bytes * header.pick(&[3, 2]) / 3 / unit_bytes * unit_bytes;
        for name in ["first", "second"] {
            // The second child needs the first one's memory.
            (1..self.members.len()).for_each(|member| self.sleep(member, &mut Input(&[])));
            let (floor_bytes, buffers) = (header.pick(&[bytes, 0]), header.pick(&[1, 2, 3, 5]));
            note!(self, "give the root {name}: {floor_bytes} to {bytes}");
            let builder = self.settings.sized(root.child(name, bytes), !header.one_in(8));
            let Some(pool) = self.expect(builder.floor(floor_bytes).build(), is_out_for_good)
            else {
                continue;
            };
            self.adopt(pool, Some("root".into()), Hoard::default());
            let member = self.members.len() - 1;
            for stream in (0..buffers).map(|it| it % STREAMS) {
                let lane = &self.handles(member).unwrap().lanes[stream];
                let buffer = lane.alloc(bytes as usize / 8 * 7 / buffers);
                self.keep(member, self.expect(buffer, |_| true), stream, 0);
            }
        }
    }

    /// `choice` is below 64.
    pub(super) fn switching_step(&mut self, choice: u8, member: usize, input: &mut Input) {
        match choice {
            0..30 => self.switch(member, input),
            30..36 => self.wake(true, input),
            36..39 => self.sleep(member, input),
            39..46 => {
                (member..self.members.len()).for_each(|it| self.write_unseen(it, input.byte()))
            }
            46..50 => self.change_backup(member, input),
            50..53 => self.finish_wake(member),
            53..59 => self.read_all(input),
            59..62 => self.sleep_family(member, input),
            _ => _ = self.wake_family(member),
        }
    }

    /// Mostly switches from a member that is awake to a sibling that is asleep, and sometimes straight back.
    fn switch(&mut self, member: usize, input: &mut Input) {
        let (all, is_usual) = (&self.members, !input.one_in(6));
        let mut pairs = Vec::new();
        for (from, to) in (0..all.len()).flat_map(|it| (0..all.len()).map(move |to| (it, to))) {
            let are_siblings = from != to && all[from].parent == all[to].parent;
            let is_wanted = !is_usual || (!all[from].is_asleep() && all[to].is_asleep());
            if are_siblings && is_wanted && all[from].handles.is_some() && all[to].handles.is_some()
            {
                pairs.push((from, to));
            }
        }
        let Some((from, to)) = input.take(&mut pairs) else {
            return self.wake(member.is_multiple_of(2), input);
        };
        let choice = if input.one_in(6) { Rest::Discarded } else { Rest::Kept };
        let is_swap = !self.members[from].is_asleep() && self.members[to].is_asleep();
        // A child of a fixed pool may give back parts of pages as it falls asleep, which no other pool can map.
        let pool = self.handles(to).unwrap().pool;
        let may_split_pages =
            is_inside(&pool) && pool.stats().floor_bytes < pool.stats().budget_bytes;
        let is_promised = is_swap && !may_split_pages && !self.is_card_short();
        if member.is_multiple_of(2) {
            self.write_unseen(from, self.last_tag);
        }
        let has_switched = self.switch_pair(from, to, choice, false);
        if has_switched && input.one_in(3) {
            // The second pool has all that the first has given up, so the first must be able to wake.
            self.switch_pair(to, from, Rest::Kept, is_promised);
        }
    }

    /// Says whether the switch has succeeded.
    fn switch_pair(&mut self, from: usize, to: usize, choice: Rest, is_promised: bool) -> bool {
        let [pool, next] = [from, to].map(|it| self.handles(it).unwrap().pool);
        let ((rest, keep_in), was_asleep) =
            (self.pick_rest(pool.is_asleep(), choice), next.is_asleep());
        note!(self, "switch from {} to {}, {rest:?}", pool.name(), next.name());
        self.prepare_sleep(from, &pool);
        self.members[to].waking = None;
        // SAFETY: the program launches no graph of a pool that is asleep.
        let result = shielded(|| unsafe { pool.switch_to_unchecked(&next, keep_in.as_ref()) });
        self.note_sleep(from, &pool, rest);
        let is_foreseen =
            |error| self.may_refuse_wake(to, error) && (!is_promised || error == Error::Asleep);
        let Some(waking) = result.and_then(|it| self.expect(it, is_foreseen)) else { return false };
        assert!(pool.is_asleep() && !next.is_asleep());
        if was_asleep {
            self.note_wake(to, Some(waking));
        }
        true
    }

    fn finish_wake(&mut self, member: usize) {
        note!(self, "finish the wake of {}", self.members[member].name);
        let finished = self.members[member].waking.take().map(Waking::finish);
        self.expect(finished.transpose(), |_| false);
    }

    fn change_backup(&mut self, member: usize, input: &mut Input) {
        let Some(Handles { pool, .. }) = self.handles(member) else { return };
        let keep_in = self.pinned.as_ref().filter(|_| input.one_in(2));
        note!(self, "have {} keep its backup in {keep_in:?}", pool.name());
        let result = keep_in.map_or_else(|| pool.drop_backup(), |lane| pool.keep_backup(lane));
        self.expect_awake(member, result, |_| false);
    }

    /// Gives a buffer a new tag through its old address, with no word to the pool.
    fn write_unseen(&mut self, member: usize, choice: u8) {
        let (tag, this) = (self.next_tag(), &self.members[member]);
        // A graph checks for the tag that it was captured with.
        if this.is_asleep() || !this.graphs.is_empty() {
            return;
        }
        let items = &mut this.hoard.lock().items;
        let Some(item) = Input(&[choice]).index(items).map(|it| &mut items[it]) else { return };
        note!(self, "overwrite tag {} with tag {tag}, unseen", item.tag);
        self.gates.clear();
        self.sim.synchronize();
        self.probe.check(item.address, item.buffer.bytes(), item.tag);
        self.probe.write(item.address, item.buffer.bytes(), tag);
        self.probe.synchronize();
        item.tag = tag;
    }

    fn read_all(&mut self, input: &mut Input) {
        let stream = input.byte();
        for member in 0..self.members.len() {
            let count = self.members[member].hoard.lock().items.len();
            (0..count).for_each(|item| self.read(member, &mut Input(&[item as u8, stream])));
        }
    }
}
