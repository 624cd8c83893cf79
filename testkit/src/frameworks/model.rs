//! Random programs that PyTorch's allocator would run correctly.
//!
//! They read blocks on other streams with and without `record_stream`, destroy streams under running
//! work, use green contexts and a second device, and capture graphs with and without routes. They use
//! `MemPool`s, restore checkpoints, change the memory fraction, turn expandable segments off,
//! put the pool to sleep, and switch to another pool and back.

use std::sync::Arc;

use cupool::sim::{CaptureMode, Fault, Live, Sim, SimGraph, SimStream};
use cupool::{Backing, Driver};
use cupool_capi::ffi::*;
use cupool_capi::{Error, Keep};
use cupool_python::{ALIGN, Checkpoint, FrameworkPool, PrivateId};

use super::rig::{
    MIB, Outside, PAGED, PLAIN, begin_route, in_capture, is_asleep, open, open_for_pytorch,
    recorded, source,
};
use super::witness::Witness;
use crate::input::Input;

const PAGE_BYTES: u64 = 2 * MIB;
/// The second has a caller's allocator.
const MEM_POOLS: [PrivateId; 2] = [PrivateId(0, 1), PrivateId(0, 2)];

/// One of the program's streams, with the context that must be current to name it.
#[derive(Clone)]
struct Stream {
    queue: Arc<SimStream>,
    context: Option<Sim>,
    is_default: bool,
}

impl Stream {
    fn with_handle<T>(&self, call: impl FnOnce(u64) -> T) -> T {
        // A staged fault may strike this `enter`, and strikes only once.
        let enter = |context: &Sim| context.enter().or_else(|_| context.enter()).unwrap();
        let token = self.context.as_ref().map(|context| (context, enter(context)));
        let result = call(self.queue.raw().0);
        token.into_iter().for_each(|(context, token)| context.leave(token));
        result
    }
}

#[derive(Clone, Copy)]
struct Tensor {
    address: u64,
    bytes: u64,
    /// What it holds, unless replays write it.
    value: Option<u8>,
    /// The stream that allocated it, while that lives and unless it was capturing.
    home: Option<usize>,
    /// A stream that is behind its last write. A graph's output has none until a replay.
    writer: Option<usize>,
    /// Its place in `MEM_POOLS`.
    mem_pool: Option<usize>,
}

struct Program<'a> {
    input: Input<'a>,
    sim: Sim,
    pool: FrameworkPool<Sim>,
    /// An empty pool to switch to.
    other: FrameworkPool<Sim>,
    witness: Arc<Witness>,
    config: Config,
    streams: Vec<Stream>,
    /// Streams of a peer.
    visitors: Vec<Arc<SimStream>>,
    tensors: Vec<Tensor>,
    graphs: Vec<(SimGraph, Option<PrivateId>)>,
    /// Each `MemPool` that exists, with its last checkpoint and the tensors of that.
    mem_pools: [Option<(Checkpoint, Vec<Tensor>)>; 2],
    /// A home stream, and a reader that it must wait for before it allocates again.
    debts: Vec<(usize, usize)>,
    has_faults: bool,
    /// Whether its captures are PyTorch's, and not CuPy's.
    has_hooks: bool,
    /// Whether expandable segments are off for the next allocation.
    wants_plain: bool,
}

/// Runs a program, and panics on a violation, a leak, or figures that disagree with the events.
pub fn run(bytes: &[u8]) {
    let mut input = Input(bytes);
    let sim = Sim::new(1 << 30).with_seed(input.byte().into());
    let config = Config {
        budget_bytes: input.pick(&[64, 64, 32, 0]) * MIB as usize,
        memory: input.pick(&[0, 0, 0, CUPOOL_MEMORY_DEVICE_PLAIN, CUPOOL_MEMORY_MANAGED]),
        flags: input.pick(&[0, 0, CUPOOL_CANNOT_STEAL]),
        max_streams: input.pick(&[0, 4, 2, 1]),
        max_graphs: 64,
        ..Config::default()
    };
    let (mut visitors, mut is_movable) = (Vec::new(), config.memory == 0);
    match input.below(4) {
        0 if config.memory != CUPOOL_MEMORY_MANAGED => {
            let peer = sim.new_device(1 << 30);
            let token = sim.enter().unwrap();
            sim.enable_peer(Backing::Plain, &peer).unwrap();
            sim.leave(token);
            visitors = vec![peer.stream(), peer.legacy_stream()];
        }
        1 => (_, is_movable) = (sim.new_device(1 << 30).without_peers(), false),
        _ => {}
    }
    let green = sim.new_green_context();
    let stream = |queue, context, is_default| Stream { queue, context, is_default };
    let streams = vec![
        stream(sim.legacy_stream(), None, true),
        stream(green.legacy_stream(), Some(green.clone()), true),
        stream(sim.per_thread_stream(), Some(sim.clone()), true),
        stream(green.stream(), None, false),
        stream(sim.stream(), None, false),
        stream(sim.stream(), None, false),
    ];
    let witness = Arc::new(Witness::default());
    let (has_faults, has_hooks) = (input.one_in(4), input.one_in(2));
    let open = if has_hooks { open_for_pytorch } else { open };
    let pool = open(&sim, config, Some(witness.clone()));
    if has_hooks && !visitors.is_empty() {
        pool.open_to(1 << 1).unwrap();
    }
    // Only CuPy's pool does without pages for the sake of a device that is no peer.
    is_movable |= has_hooks && config.memory == 0;
    let (tensors, graphs, debts) = (Vec::new(), Vec::new(), Vec::new());
    let mut program = Program {
        input,
        sim: sim.clone(),
        pool,
        other: open_for_pytorch(&sim, Config { max_streams: 1, ..Config::default() }, None),
        witness,
        config,
        streams,
        visitors,
        tensors,
        graphs,
        mem_pools: [None, None],
        debts,
        has_faults,
        has_hooks,
        wants_plain: false,
    };
    while !program.input.is_spent() {
        program.step(is_movable);
        program.check();
    }
    program.finish();
    assert_eq!(sim.live(), Live::default());
    sim.assert_clean();
}

impl Program<'_> {
    fn check(&self) {
        self.pool.audit();
        self.witness.check(&self.pool, self.has_faults);
    }

    fn step(&mut self, is_movable: bool) {
        let stream = self.input.below(self.streams.len());
        match self.input.below(39) {
            32..37 => self.use_mem_pool(),
            37 => self.set_fraction(),
            38 => self.sleep(is_movable),
            0..9 => self.allocate(stream, is_movable, None),
            9..17 => self.free_one(),
            17..23 => self.read(stream),
            23 => self.visit(),
            24 | 25 => self.replace(stream),
            26 => self.capture(),
            27 => self.replay(stream),
            28 => self.input.take(&mut self.graphs).into_iter().for_each(|it| self.release(it)),
            29 => self.streams[stream].queue.synchronize(),
            30 if self.input.one_in(3) => assert!(self.pool.trim(0).is_ok() || self.has_faults),
            30 => self.streams[stream].with_handle(|it| self.pool.forget_stream(it)).unwrap(),
            _ if self.has_faults => self.sim.inject(Fault::nth(self.input.below(24) as u64)),
            _ => self.sim.run_unheld(),
        }
    }

    fn set_fraction(&mut self) {
        let fraction = self.input.pick(&[1.0, 1.0, 1.0, 1.0 / 32.0, 1.0 / 64.0, 0.0]);
        assert!(self.pool.set_fraction(fraction).is_ok() || self.has_faults);
    }

    /// Sleeps under running work, with enough pinned memory, too little, none or the backup, and wakes
    /// again. Either step may be a switch, and the program may go on while the wake's copies are queued.
    fn sleep(&mut self, is_movable: bool) {
        let reserved_bytes = self.pool.stats().unwrap().reserved_bytes;
        let bytes = self.input.pick(&[None, None, Some(reserved_bytes), Some(reserved_bytes / 2)]);
        let pinned = bytes.map(|bytes| Outside::new(&self.sim, Backing::Pinned, bytes.max(1)));
        let keep = match &pinned {
            Some(pinned) => Keep::In(pinned.2.clone()),
            None if self.input.one_in(3) => Keep::Nothing,
            None => Keep::Backup,
        };
        let (is_kept, is_switch) =
            (keep != Keep::Nothing, pinned.is_none() && self.input.one_in(2));
        // SAFETY: the pinned memory is kept until the wake has finished, and no sleeping memory is used.
        let slept = unsafe {
            match is_switch {
                true => self
                    .pool
                    .begin_switch(&self.other, is_kept)
                    .map(|()| self.pool.sleeping_bytes()),
                false => self.pool.sleep(keep),
            }
        };
        match slept {
            _ if self.has_faults => {}
            // What is still reserved has come from `cudaMalloc`.
            Ok(given_bytes) => {
                assert_eq!(given_bytes + self.pool.stats().unwrap().reserved_bytes, reserved_bytes);
            }
            Err(Error::KeepTooSmall { needed_bytes, given_bytes }) => {
                assert!(given_bytes < needed_bytes && needed_bytes <= reserved_bytes);
            }
            Err(error) => assert!(!is_movable, "{error}"),
        }
        if !self.pool.is_asleep() {
            return;
        }
        for _ in 0..self.input.below(8) {
            self.check();
            self.step_asleep();
        }
        let way = self.input.below(3);
        let wake = || match way {
            0 => self.pool.wake(),
            1 => self.pool.begin_wake(),
            // SAFETY: the other pool has no memory in use.
            _ => unsafe { self.other.begin_switch(&self.pool, true) },
        };
        wake().or_else(|_| wake()).unwrap();
        let is_discarded = |it: &&mut Tensor| !is_kept && self.pool.segment(it.address) == Ok(None);
        for tensor in self.tensors.iter_mut().filter(is_discarded) {
            tensor.value = tensor.value.map(|_| 0);
        }
        for tensor in &self.tensors {
            let Some(writer) = tensor.writer.map(|writer| &self.streams[writer]) else { continue };
            // SAFETY: the program holds the stream.
            let wait = |handle| unsafe { self.pool.wait_for_contents(tensor.address, handle) };
            writer.with_handle(|handle| wait(handle).or_else(|_| wait(handle))).unwrap();
            self.look_at(*tensor, &writer.queue);
        }
        for _ in 0..self.input.below(4) {
            let stream = self.input.below(self.streams.len());
            self.allocate(stream, is_movable, None);
            self.check();
        }
        self.pool.wake().or_else(|_| self.pool.wake()).unwrap();
        if self.input.one_in(4) {
            assert!(self.pool.drop_backup().is_ok() || self.has_faults);
        }
    }

    fn step_asleep(&mut self) {
        let (index, bytes) = (self.input.below(2), self.size() as usize);
        match self.input.below(8) {
            0 | 1 => self.free_one(),
            2 => self.input.take(&mut self.graphs).into_iter().for_each(|it| self.release(it)),
            3 => assert!(self.pool.trim(0).is_ok() || self.has_faults),
            4 => self.set_fraction(),
            5 if self.pool.sleeping_bytes() > 0 && !self.has_faults => {
                let room_bytes = (1 << 30) - self.sim.used_bytes() - self.pool.sleeping_bytes();
                let _rival = Outside::new(&self.sim, Backing::Plain, room_bytes + PAGE_BYTES);
                assert_eq!(self.pool.wake().unwrap_err().status(), Status::CupoolErrorOutOfMemory);
            }
            _ => {
                let (id, known) = (MEM_POOLS[index], self.mem_pools[index].as_ref());
                if let Some((checkpoint, _)) = known {
                    assert!(is_asleep(self.pool.restore(checkpoint)));
                    begin_route(&self.pool, id, Box::new(|_| true), &self.streams[0].queue);
                }
                // SAFETY: the default stream is always alive.
                let refused = unsafe { self.pool.alloc_routed(bytes, 0, PAGED) };
                assert!(is_asleep(refused) || refused.is_err() && self.has_faults);
                if known.is_some() {
                    self.pool.end_route(id).and(self.pool.release_private(id)).unwrap();
                }
            }
        }
    }

    fn size(&mut self) -> u64 {
        self.input.pick(&[1, 700, 40_000, 100_000]) * (1 + u64::from(self.input.byte()))
    }

    /// Allocates and fills a block, or returns `None` for a failure that has a cause.
    fn filled(&mut self, stream: &Stream, bytes: u64, value: u8) -> Option<u64> {
        let torch = if std::mem::take(&mut self.wants_plain) { PLAIN } else { PAGED };
        // SAFETY: the program holds the stream.
        let alloc = |handle| unsafe {
            match self.has_hooks {
                true => self.pool.alloc_routed(bytes as usize, handle, torch),
                false => self.pool.alloc(bytes as usize, handle),
            }
        };
        match stream.with_handle(alloc) {
            Ok(address) => {
                assert_eq!(address % ALIGN, 0);
                stream.queue.write(address, bytes, value);
                Some(address)
            }
            Err(error) => {
                let is_shortage = error.status() == Status::CupoolErrorOutOfMemory;
                assert!(is_shortage || self.has_faults, "{error}");
                None
            }
        }
    }

    fn allocate(&mut self, home: usize, is_movable: bool, mem_pool: Option<usize>) {
        self.pay_debts(|(debtor, _)| debtor == home);
        let (bytes, value, stream) = (self.size(), self.input.byte(), self.streams[home].clone());
        // Plain memory knows a stream by its handle, as PyTorch does, and these two keep theirs.
        self.wants_plain = self.has_hooks && matches!(home, 0 | 2) && value % 8 == 0;
        let is_movable = is_movable && !self.wants_plain;
        if let Some(address) = self.filled(&stream, bytes, value) {
            let (value, writer) = (Some(value), Some(home));
            self.tensors.push(Tensor { address, bytes, value, home: Some(home), writer, mem_pool });
        } else if is_movable
            && self.graphs.is_empty()
            && !self.has_faults
            && !self.has_private_memory()
        {
            // A shortage gathers every page that no live block touches.
            let pages_of = |it: &Tensor| {
                let end = it.address + it.bytes.next_multiple_of(ALIGN);
                it.address / PAGE_BYTES..end.div_ceil(PAGE_BYTES)
            };
            let pages: std::collections::HashSet<_> =
                self.tensors.iter().flat_map(pages_of).collect();
            let budget_bytes = self.pool.stats().unwrap().budget_bytes;
            assert!(pages.len() as u64 * PAGE_BYTES + bytes > budget_bytes);
        }
    }

    fn has_private_memory(&self) -> bool {
        let mut has_any = false;
        let see = |pieces: &[cupool_python::Piece]| {
            has_any =
                pieces.iter().any(|it| it.owner.is_borrowed || it.owner.pool != PrivateId::NONE);
        };
        self.pool.snapshot(see).map(|()| has_any).unwrap()
    }

    /// PyTorch knows a private pool's streams by their handles, so these are two that keep theirs.
    fn use_mem_pool(&mut self) {
        let (index, home) = (self.input.below(2), self.input.pick(&[0, 0, 2]));
        let (id, is_its) = (MEM_POOLS[index], |it: &Tensor| it.mem_pool == Some(index));
        match (self.input.below(8), self.mem_pools[index].take()) {
            _ if !self.has_hooks => {}
            (0, Some(_)) => {
                self.pool.release_private(id).unwrap();
                assert!(self.pool.empty_cache(id).is_ok() || self.has_faults);
            }
            (1, known) | (_, known @ None) => {
                if known.is_none() {
                    self.pool.retain_private(id, source(&self.sim).filter(|_| index == 1)).unwrap();
                }
                let tensors = self.tensors.iter().copied().filter(is_its).collect();
                self.mem_pools[index] = Some((self.pool.checkpoint(id).unwrap(), tensors));
            }
            (2, Some((checkpoint, tensors))) => {
                self.pay_debts(|(home, _)| home <= 2);
                if let Ok(freed) = self.pool.restore(&checkpoint) {
                    assert_eq!(self.tensors.extract_if(.., |it| is_its(it)).count(), freed.len());
                    for it in &tensors {
                        self.streams[it.home.unwrap()].queue.write(
                            it.address,
                            it.bytes,
                            it.value.unwrap(),
                        );
                    }
                    self.tensors.extend(&tensors);
                } else {
                    assert!(self.has_faults);
                }
                self.mem_pools[index] = Some((checkpoint, tensors));
            }
            (_, known) => {
                self.mem_pools[index] = known;
                begin_route(&self.pool, id, Box::new(|_| true), &self.streams[0].queue);
                self.allocate(home, false, Some(index));
                self.pool.end_route(id).and(self.pool.release_private(id)).unwrap();
            }
        }
    }

    fn pay_debts(&mut self, is_due: impl Fn((usize, usize)) -> bool) {
        for (home, reader) in self.debts.extract_if(.., |&mut debt| is_due(debt)) {
            self.streams[home].queue.wait_for(&self.streams[reader].queue);
        }
    }

    fn free_one(&mut self) {
        if let Some(tensor) = self.input.take(&mut self.tensors) {
            self.pool.free(tensor.address).unwrap();
            assert!(self.pool.free(tensor.address).is_err());
        }
    }

    fn look_at(&self, tensor: Tensor, reader: &SimStream) {
        let Some(writer) = tensor.writer else { return };
        reader.wait_for(&self.streams[writer].queue);
        match tensor.value {
            Some(value) => reader.check(tensor.address, tensor.bytes, value),
            None => reader.read(tensor.address, tensor.bytes),
        }
    }

    fn read(&mut self, reader: usize) {
        let Some(tensor) = self.input.index(&self.tensors).map(|at| self.tensors[at]) else {
            return;
        };
        let stream = &self.streams[reader];
        self.look_at(tensor, &stream.queue);
        // SAFETY: the program holds the stream, and never replaces a default one.
        let record = |handle| unsafe {
            self.pool.record_stream(tensor.address, recorded(handle, stream.is_default))
        };
        // In a private pool PyTorch cannot tell a green context's default stream from the other.
        let is_private = self.has_hooks && self.pool.segment(tensor.address) != Ok(None);
        let is_confused = (tensor.mem_pool.is_some() || is_private) && reader == 1;
        if self.input.one_in(2) || is_confused || stream.with_handle(record).is_err() {
            self.debts.extend(tensor.home.map(|home| (home, reader)));
        }
    }

    /// Reads a tensor on another device, which must be recorded.
    fn visit(&mut self) {
        let at = self.input.index(&self.visitors).zip(self.input.index(&self.tensors));
        let Some((visitor, tensor)) = at.map(|(v, t)| (&self.visitors[v], self.tensors[t])) else {
            return;
        };
        // SAFETY: the program holds the stream.
        let record =
            || unsafe { self.pool.record_stream(tensor.address, recorded(visitor.raw().0, false)) };
        if tensor.value.is_some() && record().is_ok() {
            self.look_at(tensor, visitor);
        }
    }

    /// Destroys a stream under its work. The next new one gets its handle.
    fn replace(&mut self, old: usize) {
        if self.streams[old].is_default {
            return;
        }
        self.debts.retain(|&(home, _)| home != old);
        self.pay_debts(|(_, reader)| reader == old);
        self.streams[0].queue.wait_for(&self.streams[old].queue);
        for tensor in &mut self.tensors {
            tensor.home = tensor.home.filter(|&home| home != old);
            tensor.writer = tensor.writer.map(|writer| if writer == old { 0 } else { writer });
        }
        self.streams[old].queue = self.sim.legacy_stream();
        self.streams[old].queue = self.sim.stream();
    }

    fn capture(&mut self) {
        if self.graphs.len() == 6 {
            return;
        }
        self.pay_debts(|(home, _)| home == 3);
        let graph_pool = self.has_hooks.then(|| PrivateId(self.input.pick(&[1, 1, 2]), 0));
        let branches = [self.streams[4].clone(), self.streams[5].clone()];
        if let Some(id) = graph_pool {
            begin_route(&self.pool, id, in_capture(&self.sim), &branches[0].queue);
        }
        branches[0].queue.begin_capture(CaptureMode::Global);
        branches[1].queue.wait_for(&branches[0].queue);
        let mut made = Vec::new();
        for _ in 0..self.input.below(8) {
            let (branch, bytes) = (self.input.below(2), self.size() / 4 + 1);
            match self.input.below(8) {
                0 => self.free_one(),
                1 => self.allocate(3, false, None),
                2..5 => {
                    let address = self.filled(&branches[branch], bytes, 1);
                    made.extend(address.map(|address| (address, bytes, branch)));
                }
                _ => {
                    let Some((address, bytes, home)) = self.input.take(&mut made) else { continue };
                    let reader = &branches[branch];
                    // SAFETY: the program holds the stream.
                    let record = |handle| unsafe {
                        self.pool.record_stream(address, recorded(handle, false))
                    };
                    if branch == home || reader.with_handle(record).is_ok() {
                        reader.queue.wait_for(&branches[home].queue);
                        reader.queue.check(address, bytes, 1);
                    }
                    self.pool.free(address).unwrap();
                }
            }
        }
        branches[0].queue.wait_for(&branches[1].queue);
        let graph = branches[0].queue.end_capture().unwrap();
        let output = |(address, bytes, _)| Tensor {
            address,
            bytes,
            value: None,
            home: None,
            writer: None,
            mem_pool: None,
        };
        self.tensors.extend(made.into_iter().map(output));
        graph_pool.into_iter().for_each(|id| self.pool.end_route(id).unwrap());
        self.graphs.push((graph, graph_pool));
    }

    fn replay(&mut self, on: usize) {
        let Some(graph) = self.input.index(&self.graphs) else { return };
        let queue = &self.streams[on].queue;
        self.streams.iter().for_each(|other| queue.wait_for(&other.queue));
        self.graphs[graph].0.launch(queue);
        self.tensors.iter_mut().filter(|it| it.value.is_none()).for_each(|it| it.writer = Some(on));
    }

    fn release(&self, (graph, graph_pool): (SimGraph, Option<PrivateId>)) {
        graph_pool.into_iter().for_each(|id| self.pool.release_private(id).unwrap());
        drop(graph);
    }

    /// Frees everything, and takes the whole budget in one piece.
    fn finish(mut self) {
        self.sim.heal();
        self.pay_debts(|_| true);
        std::mem::take(&mut self.graphs).into_iter().for_each(|graph| self.release(graph));
        for (id, _) in MEM_POOLS.into_iter().zip(&self.mem_pools).filter(|(_, it)| it.is_some()) {
            self.pool.release_private(id).unwrap();
        }
        self.pool.set_fraction(1.0).unwrap();
        self.tensors.drain(..).for_each(|tensor| self.pool.free(tensor.address).unwrap());
        let stats = self.pool.stats().unwrap();
        assert_eq!((stats.allocated_bytes, stats.allocations), (0, stats.frees));
        if self.config.budget_bytes > 0 {
            // The simulated device aligns a segment to only 256 bytes.
            let bytes = stats.budget_bytes - ALIGN;
            // SAFETY: the default stream is always alive.
            let whole = unsafe { self.pool.alloc(bytes as usize, 0) };
            let address = whole.unwrap_or_else(|error| panic!("{error}"));
            self.streams[0].queue.write(address, bytes, 0);
        }
    }
}
