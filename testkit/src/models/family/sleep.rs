//! Putting members to sleep and waking them. The rest of the family uses their memory meanwhile.

use cupool::sim::Sim;
use cupool::{Backing, Error, Lane, Pool, Waking};

use super::books::share_bytes;
use super::members::{Handles, Member};
use super::{World, is_out_for_good, note, shielded};
use crate::input::Input;
use crate::models::pool::{Rest, is_inside, own_bytes};

impl World {
    /// What becomes of the contents. After a fault a pool may sleep with its contents only in its pages, which the
    /// program cannot tell, so it then discards none.
    pub(super) fn pick_rest(&self, was_asleep: bool, choice: Rest) -> (Rest, Option<Lane<Sim>>) {
        let rest = if was_asleep && self.sim.faults_injected() > 0 { Rest::Kept } else { choice };
        (rest, self.pinned.clone().filter(|_| rest == Rest::Kept))
    }

    /// Readies a member that may be about to give its pages to the driver.
    pub(super) fn prepare_sleep(&mut self, member: usize, pool: &Pool<Sim>) {
        // The sleep waits for all work.
        self.gates.clear();
        let parent_name = self.members[member].parent.clone();
        let is_parent = |it: &&mut Member| Some(&it.name) == parent_name.as_ref();
        self.members
            .iter_mut()
            .filter(is_parent)
            .for_each(|it| it.is_floor_whole &= !is_inside(pool));
    }

    /// Notes what a call has done to a member. One that was asleep before keeps its contents as they were.
    pub(super) fn note_sleep(&mut self, member: usize, pool: &Pool<Sim>, rest: Rest) {
        if pool.is_asleep() && !self.members[member].is_asleep() {
            self.members[member].rest = rest;
        }
    }

    /// A member that is asleep already gives up its lingering pages.
    pub(super) fn sleep(&mut self, member: usize, input: &mut Input) {
        let Some(Handles { pool, .. }) = self.handles(member) else { return };
        if self.settings.backing != Backing::Virtual {
            return;
        }
        let was_asleep = pool.is_asleep();
        let (rest, keep_in) =
            self.pick_rest(was_asleep, input.pick(&[Rest::Kept, Rest::Discarded]));
        note!(self, "put {} to sleep, {rest:?}", pool.name());
        self.prepare_sleep(member, &pool);
        // SAFETY: the program launches no graph of a pool that is asleep.
        let result = unsafe { pool.sleep_unchecked(keep_in.as_ref()) };
        if self.expect(result, |error| was_asleep && error == Error::Asleep).is_some()
            && let Some(parent) = self.parent_of(member)
        {
            assert_eq!(
                share_bytes(&parent, pool.name()),
                own_bytes(&pool) + pool.stats().child_bytes
            );
        }
        self.note_sleep(member, &pool, rest);
    }

    pub(super) fn wake(&mut self, returns_early: bool, input: &mut Input) {
        let can_wake =
            |it: &usize| self.members[*it].is_asleep() && self.members[*it].handles.is_some();
        let Some(member) = input.take(&mut (0..self.members.len()).filter(can_wake).collect())
        else {
            return;
        };
        let pool = self.handles(member).unwrap().pool;
        note!(self, "wake {}, returning early: {returns_early}", pool.name());
        // A child waits for the family's work, if that holds its share.
        self.gates.clear();
        self.members[member].waking = None;
        let wake =
            || if returns_early { pool.begin_wake().map(Some) } else { pool.wake().map(|()| None) };
        let Some(result) = shielded(wake) else { return };
        if let Some(waking) = self.expect(result, |error| self.may_refuse_wake(member, error)) {
            self.note_wake(member, waking);
        }
    }

    pub(super) fn may_refuse_wake(&self, member: usize, error: Error) -> bool {
        let parent = self.parent_of(member);
        match error {
            Error::Asleep => parent.is_some_and(|it| it.is_asleep()),
            _ => (parent.is_some() || self.is_card_short()) && is_out_for_good(error),
        }
    }

    pub(super) fn is_card_short(&self) -> bool {
        self.settings.device_bytes < self.settings.budget_bytes
    }

    /// Reads the buffers of a pool that has just woken, and writes any discarded tags again.
    pub(super) fn note_wake(&mut self, member: usize, waking: Option<Waking<Sim>>) {
        let this = &mut self.members[member];
        let is_discarded = std::mem::replace(&mut this.rest, Rest::Awake) == Rest::Discarded;
        let holdings = &mut *this.hoard.lock();
        // A check would tell the host that the copies have finished, and the device could then find no race with them.
        for item in holdings.items.iter().filter(|_| is_discarded || waking.is_none()) {
            let bytes = item.buffer.bytes();
            if let Some(waking) = &waking {
                let order = || waking.order(item.address..item.address + bytes, &self.probe);
                order().inspect_err(|_| self.sim.heal()).or_else(|_| order()).unwrap();
            }
            self.probe.check(item.address, bytes, if is_discarded { 0 } else { item.tag });
            self.probe.write(item.address, bytes, item.tag);
        }
        self.probe.synchronize();
        this.waking = waking;
        if is_discarded {
            // A graph may read a buffer that has been dropped, whose tag nothing can write again.
            this.graphs.clear();
            holdings.cache.iter_mut().flat_map(|it| it.tags.values_mut()).for_each(|tag| *tag = 0);
        }
    }

    /// The member's position, and those of its descendants that the program still lists, with their pools.
    fn subtree(&self, member: usize) -> Vec<(usize, Pool<Sim>)> {
        let mut pools = Vec::from_iter(self.handles(member).map(|it| it.pool));
        let mut next = 0;
        while let Some(pool) = pools.get(next) {
            pools.extend(pool.children().unwrap());
            next += 1;
        }
        let position = |pool: &Pool<Sim>| self.members.iter().position(|it| it.name == pool.name());
        // The program could not follow the sleep of a pool that only its children keep alive.
        let listed = pools.into_iter().map(|pool| Some((position(&pool)?, pool)));
        listed.collect::<Option<_>>().unwrap_or_default()
    }

    /// Puts a member to sleep with its descendants, and mostly wakes them again.
    pub(super) fn sleep_family(&mut self, member: usize, input: &mut Input) {
        let pools = self.subtree(member);
        let Some((_, top)) = pools.first() else { return };
        let choice = input.pick(&[Rest::Kept, Rest::Kept, Rest::Discarded]);
        let (rest, keep_in) = self.pick_rest(pools.iter().any(|it| it.1.is_asleep()), choice);
        note!(self, "put the family of {} to sleep, {rest:?}", top.name());
        pools.iter().for_each(|(member, pool)| self.prepare_sleep(*member, pool));
        let were_awake = Vec::from_iter(pools.iter().map(|it| !it.1.is_asleep()));
        // SAFETY: the program launches no graph of a pool that is asleep.
        let result = unsafe { top.sleep_family_unchecked(keep_in.as_ref()) };
        pools.iter().for_each(|(member, pool)| self.note_sleep(*member, pool, rest));
        if self.expect(result, |_| false).is_none() {
            return;
        }
        assert!(pools.iter().all(|it| it.1.is_asleep()));
        // A page that two pools share stays, and so does one that a child has given back to a sleeping parent.
        let may_have_children = |it: usize| it == 0 || self.built_count > 0;
        let may_keep_pages = pools.iter().zip(&were_awake).any(|((member, pool), &was_awake)| {
            is_inside(pool) || (!was_awake && may_have_children(*member))
        });
        assert!(member > 0 || may_keep_pages || self.sim.used_bytes() == 0, "a page has stayed");
        if !input.one_in(4) && self.wake_family(member) && were_awake.iter().all(|&it| it) {
            assert!(pools.iter().all(|it| !it.1.is_asleep()), "a pool has been left asleep");
        }
    }

    /// Says whether the call has succeeded.
    pub(super) fn wake_family(&mut self, member: usize) -> bool {
        let pools = self.subtree(member);
        let Some((_, top)) = pools.first() else { return false };
        note!(self, "wake the family of {}", top.name());
        self.gates.clear();
        let result = shielded(|| top.wake_family());
        for (member, pool) in &pools {
            if self.members[*member].is_asleep() && !pool.is_asleep() {
                self.note_wake(*member, None);
            }
        }
        let is_foreseen = |error| is_out_for_good(error) || self.may_refuse_wake(member, error);
        result.and_then(|it| self.expect(it, is_foreseen)).is_some()
    }
}
