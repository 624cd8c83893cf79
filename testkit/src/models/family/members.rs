//! Building and ending the pools of the family.

use cupool::sim::{Live, Sim};
use cupool::{Backing, Error, Lane, Pool, Waking};

use super::graphs::Graph;
use super::hoard::{ANSWERS, Hoard};
use super::settings::Start;
use super::{World, is_out_for_good, note, shielded};
use crate::input::Input;
use crate::models::pool::Rest;
use crate::models::pool::is_inside;

const MAX_MEMBERS: usize = 6;

pub struct Member {
    pub name: String,
    /// The name of its parent, which may have left the list of members.
    pub parent: Option<String>,
    /// `None` once the program has dropped them. Its buffers then keep the pool alive.
    pub handles: Option<Handles>,
    pub hoard: Hoard,
    pub graphs: Vec<Graph>,
    pub floor_bytes: u64,
    pub budget_bytes: u64,
    /// Whether its floor must be one run. In a fixed parent's memory it need not be once it has been raised, once
    /// the budget was cut around live buffers, or once a child of its own has given pages to the driver.
    pub is_floor_whole: bool,
    pub rest: Rest,
    /// Its last wake, if the program has not waited for that wake's copies.
    pub waking: Option<Waking<Sim>>,
    /// Whether it has launched a graph that its pool cannot wait for.
    pub has_replayed: bool,
}

#[derive(Clone)]
pub struct Handles {
    pub pool: Pool<Sim>,
    /// One for each stream.
    pub lanes: Vec<Lane<Sim>>,
}

impl Member {
    pub fn is_asleep(&self) -> bool {
        self.rest != Rest::Awake
    }
}

impl World {
    pub(super) fn start(&mut self, header: &mut Input) {
        let root = self.settings.root(&self.sim).name("root").build().unwrap();
        if self.settings.start == Start::Frozen {
            root.freeze().unwrap();
        }
        self.adopt(root, None, Hoard::default());
        if self.settings.is_switching {
            return self.add_rivals(header);
        }
        (0..3).for_each(|_| self.add_child(0, header));
    }

    pub(super) fn handles(&self, member: usize) -> Option<Handles> {
        self.members[member].handles.clone()
    }

    /// Lists a new pool, unless it cannot have its lanes.
    pub(super) fn adopt(&mut self, pool: Pool<Sim>, parent: Option<String>, hoard: Hoard) {
        let lanes = self.streams.iter().map(|stream| pool.lane(stream)).collect();
        let Some(lanes) = self.expect(lanes, |_| false) else { return };
        self.members.push(Member {
            name: pool.name().into(),
            parent,
            floor_bytes: pool.stats().floor_bytes,
            budget_bytes: pool.stats().budget_bytes,
            handles: Some(Handles { pool, lanes }),
            hoard,
            graphs: Vec::new(),
            is_floor_whole: true,
            rest: Rest::Awake,
            waking: None,
            has_replayed: false,
        });
    }

    pub(super) fn add_child(&mut self, member: usize, input: &mut Input) {
        let Some(Handles { pool: parent, .. }) = self.handles(member) else { return };
        if self.members.len() == MAX_MEMBERS {
            return;
        }
        // Building a child waits for the family's work, and drops the child if it fails.
        self.gates.clear();
        self.end_lasting_fault();
        self.built_count += 1;
        let (name, hoard) = (format!("child {}", self.built_count), Hoard::default());
        let whole_bytes = self.members[member].budget_bytes;
        let budget_bytes =
            (whole_bytes / 8 * input.pick(&[8, 8, 6, 4, 3, 2])).max(self.settings.unit_bytes);
        let floor_bytes =
            budget_bytes.min(whole_bytes / 100 * input.pick(&[25, 0, 0, 7, 13, 13, 26, 38]));
        let (options, kind) = (usize::from(input.byte()), input.below(16));
        hoard.lock().answer = ANSWERS[options % ANSWERS.len()];
        note!(
            self,
            "give {} {name}: {floor_bytes} to {budget_bytes}, kind {kind}, {:?}",
            parent.name(),
            hoard.lock().answer
        );
        let builder = (self.settings.sized(parent.child(&name, budget_bytes), kind != 12))
            .recall_order((options / 64) as i32 - 2)
            .on_recall(hoard.handler(parent.downgrade(), name));
        let builder = match kind {
            13 => builder.floor(floor_bytes).reserve(budget_bytes / 2),
            14 => builder.budget(floor_bytes.max(self.settings.unit_bytes)),
            15 => builder.budget(floor_bytes.max(self.settings.unit_bytes)).fixed(),
            _ => builder.floor(floor_bytes),
        };
        let Some(built) = shielded(|| builder.build()) else { return };
        let is_foreseen =
            |error| is_out_for_good(error) || matches!(error, Error::ReservationTooLarge { .. });
        if let Some(pool) = self.expect_awake(member, built, is_foreseen) {
            self.adopt(pool, Some(parent.name().into()), hoard);
        }
    }

    pub(super) fn change_handler(&mut self, member: usize, input: &mut Input) {
        let answer = input.pick(&ANSWERS);
        note!(self, "{} now answers {answer:?}", self.members[member].name);
        self.members[member].hoard.lock().answer = answer;
    }

    pub(super) fn freeze(&mut self, member: usize) {
        let Some(Handles { pool, .. }) = self.handles(member) else { return };
        note!(self, "freeze {}", pool.name());
        pool.freeze().unwrap();
    }

    pub(super) fn trim(&mut self, member: usize) {
        let Some(Handles { pool, .. }) = self.handles(member) else { return };
        note!(self, "trim {}", pool.name());
        self.expect(pool.trim_to(0), |_| false);
    }

    /// Drops the `Pool` and the lanes of a child that a buffer keeps alive. Its streams may be held.
    pub(super) fn drop_handles(&mut self, member: usize, input: &mut Input) {
        let this = &mut self.members[member];
        if member == 0 || this.hoard.lock().items.is_empty() {
            return;
        }
        let Some(handles) = this.handles.take() else { return };
        this.waking = None;
        let is_settled = input.one_in(2);
        note!(self, "drop the handles of {}, settled {is_settled}", this.name);
        if is_settled {
            self.gates.clear();
            self.sim.synchronize();
        }
        let (name, has_slab) = (this.name.clone(), this.hoard.lock().cache.is_some());
        let gives_up =
            !has_slab && !this.is_asleep() && handles.pool.dump().unwrap().children.is_empty();
        drop(handles);
        let pool = self.family().into_iter().find(|it| it.name() == name).unwrap();
        if gives_up && !self.is_excused() {
            assert_eq!(pool.stats().floor_bytes, 0, "a pool with no handles has kept its floor");
            // A lane of a fixed pool's child keeps its small holes, and a pool of segments the holes in those that are in use.
            let kept_bytes = if is_settled { self.promised_bytes(&pool) } else { 0 };
            let may_keep = match is_inside(&pool) {
                true => kept_bytes < self.settings.budget_bytes / 64,
                false => self.settings.backing != Backing::Virtual,
            };
            assert!(kept_bytes == 0 || may_keep, "a pool with no handles has kept free memory");
        }
    }

    /// Drops all that the program has of a child. The pool lives on if it has children.
    pub(super) fn end(&mut self, member: usize, input: &mut Input) {
        if member > 0 {
            self.end_any(member, input.one_in(2));
        }
    }

    /// A pool's end waits for its work, and keeps the memory of foreign graphs that outlive it.
    fn end_any(&mut self, member: usize, handles_go_first: bool) {
        let Member { name, handles, hoard, graphs, has_replayed, waking, .. } =
            self.members.remove(member);
        note!(self, "end {name}, handles first {handles_go_first}");
        self.gates.clear();
        self.end_lasting_fault();
        drop((graphs, waking));
        if has_replayed {
            self.sim.synchronize();
        }
        let handles = handles.filter(|_| !handles_go_first);
        *hoard.lock() = Default::default();
        drop(handles);
    }

    pub(super) fn finish(&mut self) {
        let first = usize::from(!self.settings.ends_abruptly);
        while self.members.len() > first {
            let turn = usize::from(self.next_tag());
            self.end_any(first + turn % (self.members.len() - first), turn % 2 == 0);
        }
        if !self.members.is_empty() {
            self.prove_nothing_is_lost();
        }
        self.pinned = None;
        self.sim.assert_clean();
        let live = self.sim.live();
        let events = if self.has_driver_died { live.events.min(self.owned_captures) } else { 0 };
        assert_eq!(live, Live { events, ..Live::default() }, "the family leaked");
    }

    /// With its children gone, the root has its whole budget again, and serves that in one piece.
    fn prove_nothing_is_lost(&mut self) {
        note!(self, "free everything");
        self.gates.clear();
        self.sim.heal();
        self.earlier_faults = self.sim.faults_injected();
        self.members[0].graphs.clear();
        self.members[0].waking = None;
        *self.members[0].hoard.lock() = Default::default();
        self.sim.synchronize();
        let Handles { pool, lanes } = self.handles(0).unwrap();
        pool.wake().and_then(|()| pool.reclaim()).unwrap();
        let stats = pool.stats();
        assert_eq!([stats.allocated_bytes, stats.graph_bytes, stats.child_bytes], [0; 3]);
        let settings = &self.settings;
        let bytes = match settings.start {
            Start::Fixed => settings.budget_bytes,
            Start::Frozen => settings.budget_bytes / 4 * 3,
            _ if pool.is_fixed() => 0,
            _ => settings.budget_bytes.min(settings.device_bytes),
        };
        let all = lanes[0].alloc::<u8>(bytes.saturating_sub(settings.guard_bytes()) as usize);
        self.expect(all, |_| false);
        drop(lanes);
        self.members.clear();
        pool.close().unwrap();
    }
}
