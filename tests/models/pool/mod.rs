//! A random program on a pool of the simulated device, which judges every use of memory.
//!
//! The input is a list of records of [`RECORD_BYTES`]. The first two choose the settings, and each
//! of the others is one step. Every buffer is filled with a tag of its own and checked for it, and
//! every error must have a cause that the program can name.

mod books;
mod buffers;
mod graphs;
mod lifetimes;
mod settings;
mod slabs;
mod uses;

use std::mem::ManuallyDrop;
use std::sync::Arc;

use cupool::sim::{Fault, Gate, Sim, SimStream};
use cupool::{Checking, Error, GraphGroup, Lane, Pool};

use self::buffers::Item;
use self::graphs::{Edges, Graph, Recording};
use self::settings::Settings;
use self::slabs::Paged;
use crate::input::Input;

pub const RECORD_BYTES: usize = 6;

/// The program's streams are non-blocking, but for the last three.
const STREAMS: usize = 6;
const BLOCKING: usize = 3;
const LEGACY: usize = 4;
const PER_THREAD: usize = 5;

/// The calls that a staged fault may be aimed at.
pub const DRIVER_CALLS: [&str; 31] = [
    "enter",
    "memory",
    "capture",
    "capture_mark",
    "watch_graph",
    "stream_id",
    "create_stream",
    "destroy_stream",
    "synchronize_stream",
    "create_event",
    "destroy_event",
    "record_event",
    "query_event",
    "wait_event",
    "reserve_addresses",
    "free_addresses",
    "create_page",
    "release_page",
    "map",
    "set_access",
    "unmap",
    "allocate",
    "free",
    "fill",
    "download",
    "upload",
    "copy",
    "prefetch",
    "is_eager",
    "enable_peer",
    "raise_release_threshold",
];

/// Where a run's driver failures come from.
#[derive(Clone, Copy, Debug)]
#[allow(dead_code, reason = "each user has its own")]
pub enum Faults {
    None,
    FromInput,
    /// The call with this index fails, and if `lasting` all after it until the program ends.
    At {
        call: u64,
        lasting: bool,
    },
}

struct Member {
    pool: Pool<Sim>,
    group: Option<GraphGroup>,
    /// Whether it has had exportable buffers, which have driver memory of their own.
    had_exportable: bool,
}

struct OpenLane {
    lane: Lane<Sim>,
    member: usize,
    stream: usize,
    reserved_bytes: u64,
}

struct World {
    settings: Settings,
    sim: Sim,
    streams: Vec<Arc<SimStream>>,
    gates: Vec<Gate>,
    /// The root pool, then its line of descendants.
    members: Vec<Member>,
    lanes: Vec<OpenLane>,
    /// Lanes that only use up stream numbers.
    crowd: Vec<Lane<Sim>>,
    items: Vec<Item>,
    paged: Option<Paged>,
    recordings: Vec<Recording>,
    graphs: Vec<Graph>,
    group_edges: Arc<Edges>,
    has_launched: bool,
    last_tag: u8,
    faults: Faults,
    is_fault_lasting: bool,
    /// The faults that had struck when this step began.
    earlier_faults: u64,
    is_verbose: bool,
}

/// Prints a step of a program that runs aloud.
macro_rules! note {
    ($world:expr, $($text:tt)*) => {
        if $world.is_verbose {
            eprintln!($($text)*);
        }
    };
}
use note;

/// Runs a program, and returns its device.
pub fn run(bytes: &[u8], faults: Faults) -> Sim {
    run_with(bytes, faults, false)
}

/// Runs a program, and prints its steps.
#[allow(dead_code, reason = "only the seeded test has a use for it")]
pub fn run_aloud(bytes: &[u8]) {
    run_with(bytes, Faults::FromInput, true);
}

fn run_with(bytes: &[u8], faults: Faults, is_verbose: bool) -> Sim {
    let (header, steps) = bytes.split_at(bytes.len().min(2 * RECORD_BYTES));
    // After a failed check the pool is in no state to be dropped.
    let mut world = ManuallyDrop::new(World::new(Settings::read(&mut Input(header)), faults));
    world.is_verbose = is_verbose;
    note!(world, "{:?}", world.settings);
    world.start();
    for record in steps.chunks(RECORD_BYTES) {
        world.earlier_faults = world.sim.faults_injected();
        let (waits, may_wait) =
            (world.sim.calls("synchronize_device"), world.may_wait_for_device());
        world.step(&mut Input(record));
        let has_waited = world.sim.calls("synchronize_device") > waits;
        assert!(
            !has_waited || may_wait || world.has_fault_struck(),
            "a needless wait for the device"
        );
        assert_eq!(world.sim.violations(), []);
        world.members.iter().for_each(|member| member.pool.audit());
    }
    world.finish();
    ManuallyDrop::into_inner(world).sim
}

impl World {
    fn new(settings: Settings, faults: Faults) -> Self {
        let sim = settings.device();
        let streams = (0..STREAMS).map(|index| new_stream(&sim, index)).collect();
        Self {
            group_edges: Edges::new(&sim),
            settings,
            sim,
            streams,
            gates: Vec::new(),
            members: Vec::new(),
            lanes: Vec::new(),
            crowd: Vec::new(),
            items: Vec::new(),
            paged: None,
            recordings: Vec::new(),
            graphs: Vec::new(),
            has_launched: false,
            last_tag: 0,
            faults,
            is_fault_lasting: false,
            earlier_faults: 0,
            is_verbose: false,
        }
    }

    /// Only a capture, or a stream that was lost for want of lanes, keeps the pool from using events.
    fn may_wait_for_device(&self) -> bool {
        !self.recordings.is_empty() || self.settings.is_tight("lanes")
    }

    fn step(&mut self, input: &mut Input) {
        match input.below(128) {
            0..27 => self.allocate(input),
            27..32 => self.use_slab(input),
            32..34 => self.allocate_dedicated(input),
            34..36 => self.grow(input),
            36..54 => self.free(input),
            54..57 => self.free_elsewhere(input),
            57..77 => self.launch_kernel(input),
            77..80 => self.write_halves(input),
            80..82 => self.declare(input),
            82..84 => self.write_on_another_thread(input),
            84..87 => self.copy(input),
            87..89 => self.use_on_host(input),
            89 => self.pass_as_address(input),
            90..93 => self.begin_capture(input),
            93..95 => self.fork_capture(input),
            95..99 => self.end_capture(input),
            99..103 => self.replay(input),
            103..105 => self.destroy_graph(input),
            105..108 => self.hold_stream(input),
            108..111 => self.let_work_run(input),
            111..114 => self.open_lane(input),
            114..116 => self.close_lane(input),
            116 => self.replace_stream(input),
            117 => self.reserve(input),
            118..121 => self.trim(input),
            121 => self.change_family(input),
            122..124 => self.stage_fault(input),
            124 => self.reclaim(input),
            _ => self.check_books(),
        }
    }

    /// Mostly one of the first two, so that they meet often.
    fn pick_stream(&self, input: &mut Input) -> usize {
        input.pick(&[0, 0, 0, 1, 1, 1, 2, BLOCKING, LEGACY, PER_THREAD])
    }

    /// No tag is the byte of a guard zone, of poison or of new memory.
    fn next_tag(&mut self) -> u8 {
        self.last_tag = self.last_tag % (Checking::GUARD - 1) + 1;
        self.last_tag
    }

    fn queue(&self, stream: usize) -> Arc<SimStream> {
        Arc::clone(&self.streams[stream])
    }

    fn has_lane(&self, member: usize, stream: usize) -> bool {
        self.lanes.iter().any(|open| (open.member, open.stream) == (member, stream))
    }

    fn hold_stream(&mut self, input: &mut Input) {
        let stream = self.pick_stream(input);
        if self.is_eager(stream) {
            note!(self, "hold stream {stream}");
            self.gates.push(self.streams[stream].hold());
        }
    }

    fn let_work_run(&mut self, input: &mut Input) {
        let (stream, gate) = (self.pick_stream(input), input.take(&mut self.gates));
        note!(self, "open {gate:?}, and try to finish stream {stream}");
        drop(gate);
        if self.is_eager(stream) && input.one_in(2) {
            self.streams[stream].try_synchronize();
        }
    }

    fn stage_fault(&mut self, input: &mut Input) {
        if !matches!(self.faults, Faults::FromInput) || !self.settings.has_faults {
            return;
        }
        if std::mem::take(&mut self.is_fault_lasting) {
            note!(self, "heal");
            return self.sim.heal();
        }
        let fault = match input.one_in(2) {
            true => Fault::nth(input.below(3) as u64).of(input.pick(&DRIVER_CALLS)),
            false => Fault::nth(input.below(32) as u64),
        };
        let lasting = input.one_in(4);
        self.inject(fault, lasting);
    }

    fn inject(&mut self, fault: Fault, lasting: bool) {
        note!(self, "stage {fault:?}, lasting {lasting}");
        self.is_fault_lasting = lasting;
        self.sim.inject(if lasting { fault.for_good() } else { fault });
    }

    /// Nothing can be given back to a driver that fails for good, so teardown needs this first.
    fn end_lasting_fault(&mut self) {
        if std::mem::take(&mut self.is_fault_lasting) {
            self.sim.heal();
        }
    }

    fn has_fault_struck(&self) -> bool {
        self.sim.faults_injected() > self.earlier_faults
    }

    /// The value of a call, which may fail only for a known cause or as `is_foreseen` says.
    #[track_caller]
    fn expect<T>(
        &self,
        result: Result<T, Error>,
        is_foreseen: impl Fn(Error) -> bool,
    ) -> Option<T> {
        let error = match result {
            Ok(value) => return Some(value),
            Err(error) => error,
        };
        note!(self, "    {error:?}");
        let has_cause = match error {
            Error::Driver(_) | Error::NoAddresses { .. } => self.has_fault_struck(),
            Error::Capacity { setting, .. } => self.settings.is_tight(setting),
            // A view keeps its entries until its work has finished.
            Error::OutOfMemory(_) if error.is_pending() => {
                self.settings.is_tight("pages")
                    && self.members.iter().any(|it| it.pool.stats().page_moves > 0)
            }
            Error::Capturing => !self.recordings.is_empty(),
            _ => false,
        };
        assert!(has_cause || is_foreseen(error), "an error with no cause: {error}");
        None
    }
}

fn new_stream(sim: &Sim, index: usize) -> Arc<SimStream> {
    match index {
        BLOCKING => sim.blocking_stream(),
        LEGACY => sim.legacy_stream(),
        PER_THREAD => sim.per_thread_stream(),
        _ => sim.stream(),
    }
}
