//! A random program on a family of pools whose memory changes owner, judged by the simulated device.
//!
//! The root has children, and those may have children too. Each child has a floor, a budget and a
//! recall handler. Any member may have buffers, a resizable slab and graphs. Streams are often held, so
//! memory passes from one pool to another under queued work, and the device reports any missing wait.
//!
//! The input is a list of records of [`RECORD_BYTES`]. The first [`HEADER_RECORDS`] choose the settings and
//! the first children, and each of the others is one step. A *switching* program begins with two children that do
//! not fit in the budget together, and about a quarter of its steps are switches and the like.

mod books;
mod bounds;
mod buffers;
mod graphs;
mod hoard;
mod members;
mod meter;
mod settings;
mod slabs;
mod sleep;
mod switches;

use std::mem::ManuallyDrop;
use std::panic::{AssertUnwindSafe, catch_unwind, resume_unwind};
use std::sync::Arc;

use cupool::sim::{Fault, Gate, Sim, SimStream};
use cupool::{Checking, Error, Lane};

use self::hoard::HandlerPanic;
use self::members::Member;
use self::meter::Meter;
use self::settings::Settings;
use super::note;
use super::pool::{DRIVER_CALLS, Faults, RECORD_BYTES};
use crate::input::Input;

/// The records that come before the first step.
pub const HEADER_RECORDS: usize = 4;
/// The position of the byte that makes a switching program, if it is at least [`LEAST_SWITCHING`].
pub const STYLE_BYTE: usize = HEADER_RECORDS * RECORD_BYTES - 1;
/// See [`STYLE_BYTE`].
pub const LEAST_SWITCHING: u8 = 224;
/// Each member has a lane on each stream.
const STREAMS: usize = 3;

struct World {
    settings: Settings,
    sim: Sim,
    meter: Arc<Meter>,
    streams: Vec<Arc<SimStream>>,
    /// A stream that waits for nothing and that no pool knows. Its work is finished at once.
    probe: Arc<SimStream>,
    /// A lane of a pinned pool, for the contents of sleeping pools.
    pinned: Option<Lane<Sim>>,
    gates: Vec<Gate>,
    /// The root comes first, and every child after its parent.
    members: Vec<Member>,
    built_count: u32,
    last_tag: u8,
    faults: Faults,
    is_fault_lasting: bool,
    has_driver_died: bool,
    /// The captures that a pool has run. Each has an event, which cannot be destroyed while the driver is dead.
    owned_captures: usize,
    /// The faults that had struck when this step began.
    earlier_faults: u64,
    is_verbose: bool,
}

/// Runs a program, and returns the number of driver calls in its steps. [`Faults::At`] counts from the first step.
pub fn run(bytes: &[u8], faults: Faults) -> u64 {
    run_with(bytes, faults, false)
}

/// Runs a program, and prints its steps.
pub fn run_aloud(bytes: &[u8]) {
    run_with(bytes, Faults::FromInput, true);
}

fn run_with(bytes: &[u8], faults: Faults, is_verbose: bool) -> u64 {
    let (header, steps) = bytes.split_at(bytes.len().min(HEADER_RECORDS * RECORD_BYTES));
    let is_switching = header.get(STYLE_BYTE).is_some_and(|&it| it >= LEAST_SWITCHING);
    let header = &mut Input(header);
    let settings = Settings::read(header, is_switching);
    // After a failed check the pools are in no state to be dropped.
    let mut world = ManuallyDrop::new(World::new(settings, faults, is_verbose));
    note!(world, "{:?}", world.settings);
    world.start(header);
    if let Faults::At { call, lasting } = faults {
        world.inject(Fault::nth(call), lasting);
    }
    let calls_before = world.sim.total_calls();
    for record in steps.chunks(RECORD_BYTES) {
        world.earlier_faults = world.sim.faults_injected();
        world.step(&mut Input(record));
        world.has_driver_died |= world.is_fault_lasting && world.has_fault_struck();
        assert_eq!(world.sim.violations(), []);
        world.check_books();
    }
    let calls = world.sim.total_calls() - calls_before;
    world.finish();
    drop(ManuallyDrop::into_inner(world));
    calls
}

/// Makes a call that may run recall handlers. The result is `None` if one of them has panicked on purpose.
fn shielded<T>(call: impl FnOnce() -> T) -> Option<T> {
    match catch_unwind(AssertUnwindSafe(call)) {
        Ok(value) => Some(value),
        Err(payload) if payload.is::<HandlerPanic>() => None,
        Err(payload) => resume_unwind(payload),
    }
}

impl World {
    fn new(settings: Settings, faults: Faults, is_verbose: bool) -> Self {
        let sim = settings.device();
        Self {
            streams: (0..STREAMS).map(|_| sim.stream()).collect(),
            probe: sim.stream(),
            pinned: Some(Settings::pinned(&sim).lane(&sim.stream()).unwrap()),
            meter: Meter::watch(&sim),
            settings,
            sim,
            gates: Vec::new(),
            members: Vec::new(),
            built_count: 0,
            last_tag: 0,
            faults,
            is_fault_lasting: false,
            has_driver_died: false,
            owned_captures: 0,
            earlier_faults: 0,
            is_verbose,
        }
    }

    fn step(&mut self, input: &mut Input) {
        let (choice, member) = (input.byte(), input.below(self.members.len()));
        match choice {
            _ if self.settings.is_switching && choice % 4 == 1 => {
                self.switching_step(choice / 4, member, input)
            }
            0..52 => self.allocate(member, input),
            52..64 => self.allocate_ready(member, input),
            64..69 => self.keep_ready(member, input),
            69..105 => self.free(member, input),
            105..113 => self.read(member, input),
            113..119 => self.take_floor(member),
            119..122 => self.take_all_available(member),
            122..170 => self.use_slab(member, input),
            170..177 => self.capture(member, input),
            177..187 => self.replay(member, input),
            187..191 => self.destroy_graph(member, input),
            191..200 => self.hold_stream(input),
            200..205 => self.let_work_run(input),
            205..212 => self.set_floor(member, input),
            212..219 => self.set_budget(member, input),
            219..225 => self.add_child(member, input),
            225..228 => self.drop_handles(member, input),
            228..231 => self.end(member, input),
            231..235 => self.sleep(member, input),
            235..244 => self.wake(choice >= 240, input),
            244..247 => self.change_handler(member, input),
            247..250 => self.trim(member),
            250..252 => self.freeze(member),
            _ => self.stage_fault(input),
        }
    }

    /// No tag is the byte of a guard zone, of poison or of new memory.
    fn next_tag(&mut self) -> u8 {
        self.last_tag = self.last_tag % (Checking::GUARD - 1) + 1;
        self.last_tag
    }

    fn hold_stream(&mut self, input: &mut Input) {
        let stream = input.below(STREAMS);
        note!(self, "hold stream {stream}");
        self.gates.push(self.streams[stream].hold());
    }

    fn let_work_run(&mut self, input: &mut Input) {
        let (stream, gate) = (input.below(STREAMS), input.take(&mut self.gates));
        note!(self, "open {gate:?}, and try to finish stream {stream}");
        drop(gate);
        self.streams[stream].try_synchronize();
    }

    fn stage_fault(&mut self, input: &mut Input) {
        if !matches!(self.faults, Faults::FromInput) || !self.settings.has_faults {
            return;
        }
        if self.is_fault_lasting {
            return self.end_lasting_fault();
        }
        let fault = match input.one_in(2) {
            true => Fault::nth(input.below(3) as u64).of(input.pick(&DRIVER_CALLS)),
            false => Fault::nth(input.below(32) as u64),
        };
        self.inject(fault, input.one_in(4));
    }

    fn inject(&mut self, fault: Fault, lasting: bool) {
        note!(self, "stage {fault:?}, lasting {lasting}");
        self.is_fault_lasting = lasting;
        self.sim.inject(if lasting { fault.for_good() } else { fault });
    }

    /// Nothing can be given back to a driver that fails for good, so a pool's end needs this first.
    fn end_lasting_fault(&mut self) {
        if std::mem::take(&mut self.is_fault_lasting) {
            note!(self, "heal");
            self.sim.heal();
        }
    }

    fn has_fault_struck(&self) -> bool {
        self.sim.faults_injected() > self.earlier_faults
    }

    /// Whether this step has met a failing driver, or may have met a full table. It then need keep no promise.
    fn is_excused(&self) -> bool {
        self.has_fault_struck() || self.settings.tight.is_some()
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
            Error::OutOfMemory(_) => self.is_excused(),
            _ => false,
        };
        if !has_cause && !is_foreseen(error) {
            self.family().iter().for_each(|pool| note!(self, "{:#}", pool.dump().unwrap()));
            panic!("an error with no cause: {error}");
        }
        None
    }

    /// As `expect`, for a call that must fail if the member is asleep.
    #[track_caller]
    fn expect_awake<T>(
        &self,
        member: usize,
        result: Result<T, Error>,
        is_foreseen: impl Fn(Error) -> bool,
    ) -> Option<T> {
        let is_asleep = self.members[member].is_asleep();
        assert!(result.is_err() || !is_asleep, "a sleeping pool has served a call");
        self.expect(result, |error| (is_asleep && error == Error::Asleep) || is_foreseen(error))
    }
}

fn is_out_of_memory(error: Error) -> bool {
    matches!(error, Error::OutOfMemory(_))
}

/// For a call that waits for queued work. All streams run during such a call, so nothing may stay pending.
fn is_out_for_good(error: Error) -> bool {
    is_out_of_memory(error) && !error.is_pending()
}
