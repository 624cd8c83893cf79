//! The state that all contexts share, behind one lock.

use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex, PoisonError};
use std::thread::{self, ThreadId};
use std::time::{Duration, Instant};

use super::capture::{Graph, Point, Recording};
use super::clock::{Clock, QueueId};
use super::memory::Memory;
use super::report::{Fault, Outcome, Rule, Violation};
use super::verdict::{self, Verdict};
use super::work::Queue;
use crate::driver::{DriverError, DriverResult, GraphWatch, RawEvent, RawStream};

const GATE_POLL: Duration = Duration::from_micros(200);
const TIMEOUT: u32 = 909;

pub(super) struct Machine {
    state: Mutex<State>,
    /// Whether `is_eager` has to take the lock. Relaxed, like `forked`: neither publishes data, and
    /// a caller that must see a change is ordered after it by its own means.
    pub alert: AtomicBool,
    pub forked: AtomicBool,
    /// See [`Sim::before_page_call`](super::Sim::before_page_call).
    pub page_hook: Mutex<Option<Box<dyn FnOnce() + Send>>>,
    /// The id of the process that made the machine.
    process: u32,
}

pub(super) struct Context {
    pub device: u32,
    pub legacy: QueueId,
    /// The context that it is a green context of, or else its own number.
    pub primary: usize,
}

pub(super) struct Handle {
    pub queue: QueueId,
    /// Whether it came from `Driver::create_stream`.
    pub counted: bool,
}

pub(super) struct Event {
    pub context: usize,
    pub mark: Mark,
}

#[derive(Clone)]
pub(super) enum Mark {
    Unrecorded,
    Work(Clock),
    Captured(Point),
}

#[derive(Default)]
pub(super) struct State {
    pub memory: Memory,
    pub contexts: Vec<Context>,
    /// The contexts that each thread has entered, innermost last.
    pub entered: HashMap<ThreadId, Vec<usize>>,

    pub queues: BTreeMap<QueueId, Queue>,
    /// The queues with work that has not run.
    pub busy: BTreeSet<QueueId>,
    pub streams: HashMap<RawStream, Handle>,
    pub spare_handles: Vec<RawStream>,
    pub per_thread: HashMap<(usize, ThreadId), QueueId>,
    pub events: HashMap<RawEvent, Event>,

    pub captures: BTreeMap<u64, Recording>,
    pub graphs: BTreeMap<u64, Graph>,
    /// The last launch and the watches of each graph that is destroyed but not yet idle.
    pub retired: Vec<(Clock, Vec<Arc<GraphWatch>>)>,

    pub verdict: Verdict,
    pub calls: BTreeMap<&'static str, u64>,
    pub counts_is_eager: bool,
    pub fault: Option<Fault>,
    pub faults_injected: u64,
    pub ignores_waits: bool,
    pub opens_gates_for_device_waits: bool,
    pub patience: Duration,
    pub seed: u64,
    draws: u64,
    last_id: u64,
}

impl Machine {
    pub fn new() -> Self {
        let (state, alert, forked, page_hook) = Default::default();
        Self { state, alert, forked, page_hook, process: std::process::id() }
    }

    /// Runs `f` under the lock, then the destructors of the graphs that it left idle.
    pub fn with<T>(&self, f: impl FnOnce(&mut State) -> T) -> T {
        let mut state = self.state.lock().unwrap_or_else(PoisonError::into_inner);
        let result = f(&mut state);
        let alert = !state.captures.is_empty() || state.fault.is_some() || state.counts_is_eager;
        self.alert.store(alert, Ordering::Relaxed);
        let watches = state.finished_watches();
        drop(state);
        watches.iter().for_each(|watch| watch.finish());
        result
    }

    pub fn run_page_hook(&self) {
        let hook = self.page_hook.lock().unwrap_or_else(PoisonError::into_inner).take();
        hook.into_iter().for_each(|hook| hook());
    }

    /// Runs a call, and reports it if it was refused.
    pub fn attempt<T>(
        &self,
        call: &'static str,
        f: impl FnOnce(&mut State) -> Outcome<T>,
    ) -> DriverResult<T> {
        self.with(|state| {
            f(state).map_err(|failure| {
                if let Some(mistake) = failure.mistake {
                    state.report(Rule::Refused, format!("{call}: {mistake}"));
                }
                DriverError { call, code: failure.code }
            })
        })
    }

    /// Blocks until `goal` is done, which may take another thread to open a gate.
    pub fn block_on(&self, call: &'static str, goal: &Clock) -> DriverResult {
        let start = Instant::now();
        loop {
            let verdict = self.with(|state| {
                if state.run_until(goal) {
                    state.learn(goal);
                    return Some(Ok(()));
                }
                (start.elapsed() >= state.patience).then(|| {
                    state.report(Rule::Deadlock, format!("{call} waits for a held stream"));
                    Err(DriverError { call, code: TIMEOUT })
                })
            });
            match verdict {
                Some(result) => return result,
                None => thread::sleep(GATE_POLL),
            }
        }
    }
}

/// Fails a test that ends with a violation that nobody has read.
impl Drop for Machine {
    fn drop(&mut self) {
        // A second panic would abort the process. A forked child has a copy of its parent's
        // violations, which the parent has yet to read.
        if thread::panicking() || self.process != std::process::id() {
            return;
        }
        let state = self.state.get_mut().unwrap_or_else(PoisonError::into_inner);
        // A queued check finds its wrong bytes only when it runs. A test that has read a violation
        // broke a rule on purpose, and is not failed for what its leftover work would then read.
        if !state.verdict.has_shown_any() {
            while state.step() {}
        }
        let unread = state.verdict.unread();
        assert!(
            unread.is_empty(),
            "the simulated device ended with unread violations, with seed {}:\n{}",
            state.seed,
            verdict::lines(unread)
        );
    }
}

impl State {
    pub fn new_id(&mut self) -> u64 {
        self.last_id += 1;
        self.last_id
    }

    pub fn new_context(&mut self, device: u32) -> usize {
        let context = self.contexts.len();
        let legacy = self.new_queue(context, false);
        self.contexts.push(Context { device, legacy, primary: context });
        context
    }

    pub fn report(&mut self, rule: Rule, detail: String) {
        self.verdict.record(Violation { rule, detail });
    }

    /// A number below `bound`, by SplitMix64.
    pub fn draw(&mut self, bound: u64) -> u64 {
        self.draws += 1;
        let mut x = self.seed.wrapping_add(self.draws.wrapping_mul(0x9E37_79B9_7F4A_7C15));
        x = (x ^ (x >> 30)).wrapping_mul(0xBF58_476D_1CE4_E5B9);
        x = (x ^ (x >> 27)).wrapping_mul(0x94D0_49BB_1331_11EB);
        (x ^ (x >> 31)) % bound
    }
}
