//! A random program of eager work and owned graphs, on several pools of the simulated device.
//!
//! The program orders nothing itself. Its buffers must hold what they would if each step finished
//! before the next began, and the device must see no race.

use std::sync::Arc;
use std::time::Duration;

use cupool::sim::{Fault, Gate, Live, Sim, SimStream};
use cupool::{Access, Backing, Buffer, Error, Graph, GraphGroup, KIB, Lane, Pool};

use crate::input::Input;

/// The first three streams have a lane in every pool, and the last two are the default ones.
const LANES: usize = 3;
const STREAMS: usize = 6;
const POOLS: usize = 3;
const PINNED: usize = 2;
const BUDGET_BYTES: u64 = 512 * KIB;

type Bytes = Buffer<u8, Sim>;

struct Item {
    buffer: Bytes,
    /// Its place in `World::values`, which graphs go on using after the buffer's drop.
    cell: usize,
}

/// What a graph does, over the cells of the program's buffers and then of its own.
#[derive(Clone, Copy)]
enum Effect {
    Fill(usize, u8),
    Copy { to: usize, from: usize },
}

struct Owned {
    graph: Graph<Sim>,
    effects: Vec<Effect>,
}

struct World {
    sim: Sim,
    streams: Vec<Arc<SimStream>>,
    /// By pool, and then by stream.
    lanes: Vec<Vec<Lane<Sim>>>,
    groups: [GraphGroup; 2],
    items: Vec<Item>,
    /// The byte that each buffer starts with, where that is known.
    values: Vec<Option<u8>>,
    graphs: Vec<Owned>,
    gates: Vec<Gate>,
    has_faults: bool,
}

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

fn fill(buffer: &mut Bytes, stream: &SimStream, value: u8) -> Result<(), Error> {
    buffer.address_mut(stream).map(|address| stream.write(address, buffer.bytes(), value))
}

/// Reads all of one buffer, and gives the other its first byte.
fn copy(to: &mut Bytes, from: &Bytes, stream: &SimStream) -> Result<(), Error> {
    let (source, target) = (from.address(stream)?, to.address_mut(stream)?);
    stream.read(source, from.bytes());
    stream.copy(target, source, 1);
    Ok(())
}

impl World {
    fn new(sim: &Sim, has_faults: bool) -> Self {
        let mut streams: Vec<_> = (0..STREAMS - 2).map(|_| sim.stream()).collect();
        streams.extend([sim.legacy_stream(), sim.per_thread_stream()]);
        let builder = |bytes| Pool::builder(sim.clone()).budget(bytes).blocks(4096).graphs(64);
        let parent = builder(2 * BUDGET_BYTES).build().unwrap();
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
            values: Vec::new(),
            graphs: Vec::new(),
            gates: Vec::new(),
            has_faults,
        }
    }

    fn step(&mut self, input: &mut Input) -> Result<(), Error> {
        let stream = self.streams[input.below(STREAMS)].clone();
        // Only a launch may go to the one stream that the pools do not know.
        let known = self.streams[input.pick(&[0, 0, 1, 1, 2, 4, 5])].clone();
        match input.below(32) {
            0..4 => {
                let buffer =
                    self.lanes[input.below(POOLS)][input.below(LANES)].alloc(pick_size(input))?;
                self.items.push(Item { buffer, cell: self.values.len() });
                self.values.push(None);
            }
            4..7 => drop(input.take(&mut self.items)),
            7..11 => {
                let Some(index) = input.index(&self.items) else { return Ok(()) };
                let (Item { buffer, cell }, value) = (&mut self.items[index], input.byte());
                fill(buffer, &known, value)?;
                self.values[*cell] = Some(value);
            }
            11..16 => {
                let Some(Item { buffer, cell }) =
                    input.index(&self.items).map(|it| &self.items[it])
                else {
                    return Ok(());
                };
                let address = buffer.address(&known)?;
                known.read(address, buffer.bytes());
                self.values[*cell].inspect(|&value| known.check(address, 1, value));
            }
            16..19 if self.graphs.len() < 8 => self.capture(input)?,
            16..26 => self.launch(input, &stream)?,
            26 => drop(input.take(&mut self.graphs)),
            27 | 28 => self.gates.push(stream.hold()),
            29 => self.use_on_host(input)?,
            30 if self.has_faults => self.sim.inject(Fault::nth(input.below(48) as u64)),
            _ => {
                drop(input.take(&mut self.gates));
                self.lanes[input.below(POOLS)][0].pool().trim_to(0)?;
            }
        }
        Ok(())
    }

    fn launch(&mut self, input: &mut Input, stream: &SimStream) -> Result<(), Error> {
        let Some(index) = input.index(&self.graphs) else { return Ok(()) };
        let (Owned { graph, effects }, waits) =
            (&self.graphs[index], self.sim.calls("synchronize_device"));
        let launched = graph.launch(stream);
        assert!(
            self.has_faults || self.sim.calls("synchronize_device") == waits,
            "a launch blocked"
        );
        for effect in effects {
            let (cell, value) = match *effect {
                Effect::Fill(cell, value) => (cell, Some(value)),
                Effect::Copy { to, from } => (to, self.values[from]),
            };
            // A launch that fails may have reached the device, or not.
            self.values[cell] = value.filter(|_| launched.is_ok());
        }
        launched
    }

    fn use_on_host(&mut self, input: &mut Input) -> Result<(), Error> {
        let Some(Item { buffer, cell }) = input.take(&mut self.items) else { return Ok(()) };
        let host = match buffer.into_host() {
            Ok(host) => host,
            Err((buffer, _)) => {
                self.items.push(Item { buffer, cell });
                return Ok(());
            }
        };
        self.gates.clear();
        let (value, access) = (&mut self.values[cell], input.pick(&[Access::Read, Access::Write]));
        let result = host.lend(access, |address| match access {
            Access::Write => self.sim.host_write(address, &[*value.insert(input.byte())]),
            Access::Read => {
                let found = self.sim.host_read(address, 1)[0];
                assert!(value.is_none_or(|value| value == found));
            }
        });
        self.items.push(Item { buffer: host.into_buffer(), cell });
        result
    }

    fn capture(&mut self, input: &mut Input) -> Result<(), Error> {
        let (pool, origin, group) = (input.below(PINNED), input.below(LANES), input.below(4));
        let script: Vec<u8> = (0..4 * (1 + input.below(12))).map(|_| input.byte()).collect();
        let mut lane = self.lanes[pool][origin].pool().lane(&self.streams[origin])?;
        let group = self.groups.get(group).copied();
        let body = |_: &mut Lane<Sim>| self.record(&mut Input(&script), origin);
        let (graph, (effects, outputs, cells)) = match group {
            Some(group) => lane.capture_in(group, body)?,
            None => lane.capture(body)?,
        };
        self.values.resize(cells, None);
        self.items.extend(outputs);
        self.graphs.push(Owned { graph, effects });
        Ok(())
    }

    /// A capture's body. Returns its effects, the buffers that outlive it and the number of cells.
    fn record(
        &mut self,
        script: &mut Input,
        origin: usize,
    ) -> Result<(Vec<Effect>, Vec<Item>, usize), Error> {
        let (first_own, origin) = (self.items.len(), self.streams[origin].clone());
        let (mut effects, mut cells, mut forks) = (Vec::new(), self.values.len(), Vec::new());
        let mut queue_all = || {
            while !script.is_spent() {
                let branch = script.below(2 * (LANES + 1));
                let stream = self.streams[..=LANES].get(branch).unwrap_or(&origin).clone();
                if !Arc::ptr_eq(&stream, &origin) && !forks.contains(&branch) {
                    stream.wait_for(&origin);
                    forks.push(branch);
                }
                match (script.below(8), script.index(&self.items), script.index(&self.items)) {
                    (0..3, ..) => {
                        let lanes = &mut self.lanes[script.pick(&[0, 0, 1, PINNED])];
                        let Some(lane) =
                            lanes.iter_mut().find(|it| Arc::ptr_eq(it.stream(), &stream))
                        else {
                            continue;
                        };
                        let mut buffer = lane.alloc(pick_size(script))?;
                        // One that the graph does not fill is an input, if it lasts.
                        if !script.one_in(4) {
                            fill(&mut buffer, &stream, cells as u8)?;
                            effects.push(Effect::Fill(cells, cells as u8));
                        }
                        self.items.push(Item { buffer, cell: cells });
                        cells += 1;
                    }
                    (3 | 4, ..) if self.items.len() > first_own => {
                        drop(self.items.remove(first_own))
                    }
                    (5, Some(index), _) => {
                        let (Item { buffer, cell }, value) =
                            (&mut self.items[index], script.byte());
                        fill(buffer, &stream, value)?;
                        effects.push(Effect::Fill(*cell, value));
                    }
                    (_, Some(to), Some(from)) if to != from => {
                        let [to, from] = self.items.get_disjoint_mut([to, from]).unwrap();
                        copy(&mut to.buffer, &from.buffer, &stream)?;
                        effects.push(Effect::Copy { to: to.cell, from: from.cell });
                    }
                    _ => {}
                }
            }
            Ok(())
        };
        let queued = queue_all();
        forks.iter().for_each(|&fork| origin.wait_for(&self.streams[fork]));
        let outputs = self.items.split_off(first_own);
        queued.map(|()| (effects, outputs, cells))
    }

    /// Frees everything, and shows that each pool can hand out all that is its own.
    fn finish(mut self) {
        drop((self.gates, self.items, self.graphs));
        self.sim.synchronize();
        for lanes in &mut self.lanes {
            lanes[0].alloc::<u8>(BUDGET_BYTES as usize).unwrap();
        }
    }
}
