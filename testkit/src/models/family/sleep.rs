//! Putting members to sleep and waking them. The rest of the family uses their memory meanwhile.

use cupool::{Backing, Error};

use super::books::share_bytes;
use super::members::{Handles, Member};
use super::{World, is_out_for_good, note, shielded};
use crate::input::Input;
use crate::models::pool::{Rest, is_inside, own_bytes};

impl World {
    pub(super) fn sleep(&mut self, member: usize, input: &mut Input) {
        let Some(Handles { pool, .. }) = self.handles(member) else { return };
        if self.settings.backing != Backing::Virtual || pool.is_asleep() {
            return;
        }
        let rest = input.pick(&[Rest::Kept, Rest::Discarded]);
        note!(self, "put {} to sleep, {rest:?}", pool.name());
        // The sleep waits for all work.
        self.gates.clear();
        let parent_name = self.members[member].parent.clone();
        let is_parent = |it: &&mut Member| Some(&it.name) == parent_name.as_ref();
        self.members
            .iter_mut()
            .filter(is_parent)
            .for_each(|it| it.is_floor_whole &= !is_inside(&pool));
        // SAFETY: the program launches no graph of a pool that is asleep.
        let result =
            unsafe { pool.sleep_unchecked(self.pinned.as_ref().filter(|_| rest == Rest::Kept)) };
        if self.expect(result, |_| false).is_some()
            && let Some(parent) = self.parent_of(member)
        {
            assert_eq!(
                share_bytes(&parent, pool.name()),
                own_bytes(&pool) + pool.stats().child_bytes
            );
        }
        self.members[member].rest = if pool.is_asleep() { rest } else { Rest::Awake };
    }

    pub(super) fn wake(&mut self, input: &mut Input) {
        let can_wake =
            |it: &usize| self.members[*it].is_asleep() && self.members[*it].handles.is_some();
        let Some(member) = input.take(&mut (0..self.members.len()).filter(can_wake).collect())
        else {
            return;
        };
        let (pool, parent) = (self.handles(member).unwrap().pool, self.parent_of(member));
        note!(self, "wake {}", pool.name());
        // A child waits for the family's work, if that holds its share.
        self.gates.clear();
        let Some(result) = shielded(|| pool.wake()) else { return };
        let is_foreseen = |error| match error {
            Error::Asleep => parent.as_ref().is_some_and(|it| it.is_asleep()),
            _ if self.settings.device_bytes < self.settings.budget_bytes => is_out_for_good(error),
            _ => parent.is_some() && is_out_for_good(error),
        };
        if self.expect(result, is_foreseen).is_some() {
            self.check_contents(member);
        }
    }

    /// Reads the buffers of a pool that has just woken, and writes any discarded tags again.
    fn check_contents(&mut self, member: usize) {
        let this = &mut self.members[member];
        let is_discarded = std::mem::replace(&mut this.rest, Rest::Awake) == Rest::Discarded;
        let holdings = &mut *this.hoard.lock();
        for item in &holdings.items {
            self.probe.check(
                item.address,
                item.buffer.bytes(),
                if is_discarded { 0 } else { item.tag },
            );
            self.probe.write(item.address, item.buffer.bytes(), item.tag);
        }
        self.probe.synchronize();
        if is_discarded {
            // A graph may read a buffer that has been dropped, whose tag nothing can write again.
            this.graphs.clear();
            holdings.cache.iter_mut().flat_map(|it| it.tags.values_mut()).for_each(|tag| *tag = 0);
        }
    }
}
