//! A random program on a pool of the simulated device, which judges every use of memory.
//!
//! The input is a list of records of [`RECORD_BYTES`]. The first two choose the settings, and each
//! of the others is one step. Every buffer is filled with a tag of its own and checked for it, and
//! every error must have a cause that the program can name.

mod books;
mod buffers;
mod ends;
mod graphs;
mod lifetimes;
mod loans;
mod settings;
mod slabs;
mod sleep;
mod uses;

use std::cell::Cell;
use std::mem::ManuallyDrop;
use std::rc::Rc;
use std::sync::Arc;

use cupool::sim::{Fault, Gate, Sim, SimStream};
use cupool::{Checking, Error, GraphGroup, Lane, Pool, Waking};

pub(super) use self::books::{blocks, bytes_in, is_inside, own_bytes, servable_bytes};
use self::buffers::Item;
use self::graphs::{Edges, Graph, Recording};
use self::settings::Settings;
use self::slabs::Paged;
pub(super) use self::sleep::Rest;
use super::note;
use crate::input::Input;

/// The length of one step of the input.
pub const RECORD_BYTES: usize = 6;

/// The program's streams are non-blocking, but for the last three.
const STREAMS: usize = 6;
const BLOCKING: usize = 3;
const LEGACY: usize = 4;
const PER_THREAD: usize = 5;
/// Two more can have no lane: one of another context, and one of another device.
const OTHER_CONTEXT: usize = 6;
const OTHER_DEVICE: usize = 7;

/// The calls that a staged fault may be aimed at.
pub const DRIVER_CALLS: [&str; 32] = [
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
    "launch",
    "is_eager",
    "enable_peer",
    "raise_release_threshold",
];

/// Where a run's driver failures come from.
#[derive(Clone, Copy, Debug)]
pub enum Faults {
    /// No call fails.
    None,
    /// Steps of the program stage the failures.
    FromInput,
    /// The call with this index fails, and if `lasting` all after it until the program ends.
    At {
        /// The first call that builds the root pool has index 0.
        call: u64,
        /// Whether the driver stays dead.
        lasting: bool,
    },
}

struct Member {
    pool: Pool<Sim>,
    group: Option<GraphGroup>,
    /// Whether it has had exportable buffers, which have driver memory of their own.
    had_exportable: bool,
    rest: Rest,
    /// Its last wake, if the program has not waited for that wake's copies.
    waking: Option<Waking<Sim>>,
}

#[derive(Clone)]
struct OpenLane {
    lane: Lane<Sim>,
    member: usize,
    stream: usize,
    /// Its clones have the same.
    reserved_bytes: Rc<Cell<u64>>,
}

struct World {
    settings: Settings,
    sim: Sim,
    peer: Sim,
    streams: Vec<Arc<SimStream>>,
    /// A stream that waits for nothing and that no pool knows. Its work is finished at once.
    probe: Arc<SimStream>,
    /// A lane of a pinned pool, for the contents of sleeping pools and for a second slab.
    pinned: Option<Lane<Sim>>,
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
    /// Whether this step has tried to put a pool to sleep, which waits for the device.
    has_slept: bool,
    last_tag: u8,
    faults: Faults,
    is_fault_lasting: bool,
    /// The faults that had struck when this step began.
    earlier_faults: u64,
    is_verbose: bool,
}

/// Runs a program, and returns its device.
pub fn run(bytes: &[u8], faults: Faults) -> Sim {
    run_with(bytes, faults, false)
}

/// Runs a program, and prints its steps.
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
        let may_wait = std::mem::take(&mut world.has_slept) || may_wait;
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
        let peer = sim.new_device(settings.unit_bytes);
        let mut streams: Vec<_> = (0..STREAMS).map(|index| new_stream(&sim, index)).collect();
        streams.extend([sim.new_context().stream(), peer.stream()]);
        Self {
            group_edges: Edges::new(&sim),
            probe: sim.stream(),
            pinned: Some(settings.pinned(&sim).lane(&sim.stream()).unwrap()),
            settings,
            sim,
            peer,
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
            has_slept: false,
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
        match input.byte() {
            0..42 => self.allocate(input),
            42..68 => self.use_slab(input),
            68..71 => self.allocate_dedicated(input),
            71..74 => self.grow(input),
            74..102 => self.free(input),
            102..106 => self.free_elsewhere(input),
            106..130 => self.launch_kernel(input),
            130..134 => self.write_halves(input),
            134..137 => self.declare(input),
            137..140 => self.write_on_another_thread(input),
            140..144 => self.copy(input),
            144..147 => self.use_on_host(input),
            147 => self.pass_as_address(input),
            148..153 => self.begin_capture(input),
            153..156 => self.fork_capture(input),
            156..163 => self.end_capture(input),
            163..169 => self.replay(input),
            169..172 => self.destroy_graph(input),
            172..178 => self.hold_stream(input),
            178..182 => self.let_work_run(input),
            182..186 => self.open_lane(input),
            186..189 => self.close_lane(input),
            189..191 => self.replace_stream(input),
            191..193 => self.reserve(input),
            193..197 => self.trim(input),
            197..201 => self.change_family(input),
            201..204 => self.stage_fault(input),
            204..206 => self.reclaim(input),
            206 => self.clone_lane(input),
            207..211 => self.share(input),
            211..216 => self.write_part(input),
            216..223 => self.launch_pair(input),
            223..227 => self.use_abroad(input),
            227..233 => self.mark(input),
            233..238 => self.poll(input),
            238..241 => self.sleep(input),
            241 => self.change_backup_and_sleep(input),
            242 => self.switch_and_back(input),
            choice @ 243..252 => self.wake(choice >= 246, input),
            252 => self.finish_wakes(),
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

    fn may_meet_faults(&self) -> bool {
        match self.faults {
            Faults::None => false,
            Faults::FromInput => self.settings.has_faults,
            Faults::At { .. } => true,
        }
    }

    /// Lets all work finish, with no word to the host. Says whether a pool must now be able to see that.
    fn settle(&mut self) -> bool {
        self.gates.clear();
        self.sim.run_unheld();
        !self.may_wait_for_device()
    }

    fn has_fault_struck(&self) -> bool {
        self.sim.faults_injected() > self.earlier_faults
    }

    /// As `expect`, for a call that must fail if one of these pools is asleep.
    #[track_caller]
    fn expect_awake<T>(
        &self,
        members: &[usize],
        result: Result<T, Error>,
        is_foreseen: impl Fn(Error) -> bool,
    ) -> Option<T> {
        let is_asleep = members.iter().any(|&member| self.is_asleep(member));
        assert!(result.is_err() || !is_asleep, "a sleeping pool has served a call");
        self.expect(result, |error| (is_asleep && error == Error::Asleep) || is_foreseen(error))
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
