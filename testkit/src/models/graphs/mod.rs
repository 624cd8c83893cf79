//! A random program of eager work and owned graphs, on several pools of the simulated device.
//!
//! The program orders nothing itself. Its buffers must hold what they would if each step finished
//! before the next began, and the device must see no race.

mod captures;
mod ends;
mod host;
mod items;
mod sleep;

use std::sync::Arc;
use std::time::Duration;

use cupool::sim::{Fault, Gate, Live, Sim, SimStream};
use cupool::{Backing, Error, GraphGroup, KIB, Lane, Pool};

use self::captures::Owned;
use self::items::Item;
use crate::input::Input;

/// The first three streams have a lane in every pool, and the last two are the default ones.
const LANES: usize = 3;
const STREAMS: usize = 6;
const POOLS: usize = 3;
const PINNED: usize = 2;
const BUDGET_BYTES: u64 = 512 * KIB;

struct World {
    sim: Sim,
    streams: Vec<Arc<SimStream>>,
    /// By pool, and then by stream.
    lanes: Vec<Vec<Lane<Sim>>>,
    /// A lane and a buffer of a pool in another context, and of one on another device.
    abroad: [(Lane<Sim>, Item); 2],
    /// A stream that waits for nothing and that no pool knows. Its work is finished at once.
    probe: Arc<SimStream>,
    groups: [GraphGroup; 2],
    items: Vec<Item>,
    /// The byte that each buffer starts with, where that is known.
    values: Vec<Option<u8>>,
    graphs: Vec<Owned>,
    gates: Vec<Gate>,
    has_faults: bool,
}

/// Runs a program, and panics on a violation, a leak, or an error with no cause.
pub fn run(bytes: &[u8]) {
    let input = &mut Input(bytes);
    let sim = Sim::new(4 * BUDGET_BYTES).with_page_bytes(4 * KIB).with_seed(input.byte().into());
    let sim = sim.with_patience(Duration::ZERO).opening_gates_for_device_waits();
    // After a failed check the pools are in no state to be dropped.
    let mut world = std::mem::ManuallyDrop::new(World::new(&sim, input.one_in(4)));
    while !input.is_spent() {
        let faults = sim.faults_injected();
        match world.step(input) {
            Ok(()) | Err(Error::OutOfMemory(_)) => {}
            Err(Error::Asleep) if (0..POOLS).any(|it| world.pool(it).is_asleep()) => {}
            Err(error) => {
                assert!(sim.faults_injected() > faults, "an error with no cause: {error}")
            }
        }
        assert_eq!(sim.violations(), []);
        world.lanes.iter().for_each(|lanes| lanes[0].pool().audit());
    }
    sim.heal();
    std::mem::ManuallyDrop::into_inner(world).finish();
    sim.assert_clean();
    assert_eq!(sim.live(), Live::default(), "a pool leaked");
}

fn pick_size(input: &mut Input) -> usize {
    input.pick(&[1, 300, 4096, 4096, 9000, 40_000])
}

impl World {
    fn new(sim: &Sim, has_faults: bool) -> Self {
        let mut streams: Vec<_> = (0..STREAMS - 2).map(|_| sim.stream()).collect();
        streams.extend([sim.legacy_stream(), sim.per_thread_stream()]);
        let builder = |bytes| Pool::builder(sim.clone()).budget(bytes).blocks(4096).graphs(64);
        let parent = builder(2 * BUDGET_BYTES).build().unwrap();
        let peer = sim.new_device(BUDGET_BYTES);
        parent.enable_peer(&peer).unwrap();
        let abroad = [(0, sim.new_context()), (1, peer)].map(|(cell, far)| {
            let pool = Pool::builder(far.clone()).budget(4 * KIB).blocks(8).lanes(2).graphs(1);
            let lane = pool.build().unwrap().lane(&far.stream()).unwrap();
            if far.ordinal() != sim.ordinal() {
                lane.pool().enable_peer(sim).unwrap();
            }
            let item = Item::new(lane.alloc(300).unwrap(), POOLS + cell, cell);
            (lane, item)
        });
        let child = parent.child("child", BUDGET_BYTES).build().unwrap();
        let pinned = builder(BUDGET_BYTES).backing(Backing::Pinned).build().unwrap();
        let open =
            |pool: &Pool<Sim>| streams[..LANES].iter().map(|it| pool.lane(it).unwrap()).collect();
        Self {
            sim: sim.clone(),
            lanes: [&parent, &child, &pinned].map(open).into(),
            streams,
            groups: [(); 2].map(|()| parent.graph_group().unwrap()),
            items: Vec::new(),
            values: vec![None; abroad.len()],
            abroad,
            probe: sim.stream(),
            graphs: Vec::new(),
            gates: Vec::new(),
            has_faults,
        }
    }

    fn pool(&self, index: usize) -> Pool<Sim> {
        self.lanes[index][0].pool()
    }

    fn step(&mut self, input: &mut Input) -> Result<(), Error> {
        let stream = self.streams[input.below(STREAMS)].clone();
        // Only a launch may go to the one stream that the pools do not know.
        let known = self.streams[input.pick(&[0, 0, 1, 1, 2, 4, 5])].clone();
        match input.below(48) {
            0..4 => {
                let (pool, cell) = (input.below(POOLS), self.values.len());
                let buffer = self.lanes[pool][input.below(LANES)].alloc(pick_size(input))?;
                self.items.push(Item::new(buffer, pool, cell));
                self.values.push(None);
            }
            4..7 => drop(input.take(&mut self.items)),
            7..11 => {
                let Some(index) = input.index(&self.items) else { return Ok(()) };
                self.fill(index, &known, input.byte())?;
            }
            11..16 => {
                let Some(index) = input.index(&self.items) else { return Ok(()) };
                self.read(index, &known)?;
            }
            16..19 if self.graphs.len() < 8 => self.capture(input)?,
            16..26 => input.index(&self.graphs).map_or(Ok(()), |it| self.launch(it, &stream))?,
            26 => drop(input.take(&mut self.graphs)),
            27 | 28 => self.gates.push(stream.hold()),
            29 | 32 | 33 => self.use_on_host(input)?,
            34..37 => self.copy(input, &stream)?,
            37 | 38 => self.copy_abroad(input)?,
            39 => self.share(input),
            40 => self.mark(input, &stream)?,
            41 => self.poll(input)?,
            42 | 43 if !self.has_faults => self.overlap(input)?,
            44 => self.sleep(input)?,
            42..48 => self.wake(input)?,
            30 if self.has_faults => self.sim.inject(Fault::nth(input.below(48) as u64)),
            _ => {
                drop(input.take(&mut self.gates));
                self.pool(input.below(POOLS)).trim_to(0)?;
            }
        }
        Ok(())
    }

    /// Frees everything, and shows that each pool can hand out all that is its own. Half of the
    /// programs that end with a pool asleep drop it so.
    fn finish(mut self) {
        if self.values.len().is_multiple_of(2) && (0..POOLS).any(|it| self.pool(it).is_asleep()) {
            return self.gates.clear();
        }
        drop((self.gates, self.items, self.graphs));
        self.sim.synchronize();
        self.lanes.iter().for_each(|lanes| lanes[0].pool().wake().unwrap());
        for lanes in &self.lanes {
            lanes[0].alloc::<u8>(BUDGET_BYTES as usize).unwrap();
        }
    }
}
