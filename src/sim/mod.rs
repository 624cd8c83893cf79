//! A simulated CUDA machine that judges whoever uses it.
//!
//! [`Sim`] implements [`Driver`](crate::driver::Driver) with no GPU and no real memory. It models
//! streams, events, capture, graphs and mappings, finishes work in an order drawn from a seed, and
//! records a [`Violation`] for each broken [`Rule`].
//!
//! ```
//! use cupool::driver::{Backing, Driver};
//! use cupool::sim::{Rule, Sim};
//!
//! let sim = Sim::new(1 << 30).with_seed(7);
//! let (a, b) = (sim.stream(), sim.stream());
//! let token = sim.enter()?;
//! // SAFETY: the stream is live.
//! let address = unsafe { sim.allocate(Backing::Plain, 4096, a.raw()) }?;
//! sim.leave(token);
//!
//! a.write(address, 4096, 1);
//! b.read(address, 4096); // nothing orders this after the write
//! assert_eq!(sim.violations()[0].rule, Rule::Race);
//! # Ok::<(), cupool::driver::DriverError>(())
//! ```
//!
//! A violation that nobody reads fails the test: see [`Sim`](Sim#unread-violations).
//!
//! Work counts as finished only once the host has seen it finish, by a query, a sync or a graph's
//! destructor. What one thread has seen holds for all, so races among host threads are not judged.
//!
//! No address is real, not even of pinned or managed memory. Never dereference one: use a
//! `HostBuffer`'s slices, which are copies, or [`Sim::host_read`] and [`Sim::host_write`].

mod block;
mod calls;
mod capture;
mod clock;
mod kernel;
mod machine;
mod memory;
mod order;
mod ranges;
mod report;
mod stream;
#[cfg(all(test, not(loom)))]
mod tests;
mod verdict;
mod work;

use std::fmt;
use std::sync::atomic::Ordering;
use std::sync::{Arc, PoisonError};
use std::time::Duration;

use block::Content;
pub use capture::CaptureMode;
use clock::Clock;
pub use kernel::SimKernel;
use machine::Machine;
use memory::Device;
pub use report::{Fault, Live, Physical, Rule, Violation};
pub use stream::{Gate, SimGraph, SimStream};

use crate::driver::RawStream;

/// One context of one simulated device. Clones name the same context.
///
/// Settings, counts, faults and violations belong to the whole machine.
///
/// # Unread violations
///
/// Dropping a machine's last handle panics with the text of each violation that neither
/// [`violations`](Self::violations) nor [`take_violations`](Self::take_violations) has returned. So
/// a test that never asks still fails, and so does one whose pool breaks a rule as it is dropped:
///
/// ```should_panic
/// let sim = cupool::sim::Sim::new(1 << 30);
/// sim.stream().read(0x1000, 1); // nothing is mapped there
/// ```
///
/// The drop first runs the work that no gate holds, unless a violation has been read. It does not
/// panic on a thread that is already panicking, or in a forked child.
///
/// Every context, stream and graph of the machine is a handle, and a pool holds one until its last
/// lane and buffer have gone. The panic comes on the thread that drops the last of these. A test
/// that leaks one, or keeps one in a static, must end with [`assert_clean`](Self::assert_clean).
#[derive(Clone)]
pub struct Sim {
    machine: Arc<Machine>,
    context: usize,
    device: u32,
}

impl Sim {
    /// A new machine with one device of this size, 2 MiB pages and seed 0.
    pub fn new(total_bytes: u64) -> Self {
        let sim = Self::add_device(Arc::new(Machine::new()), total_bytes);
        sim.with_page_bytes(2 << 20).with_patience(Duration::from_secs(5))
    }

    /// Sets the seed that decides when work finishes.
    pub fn with_seed(self, seed: u64) -> Self {
        self.machine.with(|state| state.seed = seed);
        self
    }

    /// Sets the smallest page.
    ///
    /// # Panics
    /// Unless it is a power of two.
    pub fn with_page_bytes(self, page_bytes: u64) -> Self {
        assert!(page_bytes.is_power_of_two(), "a page size is a power of two");
        self.machine.with(|state| state.memory.page_bytes = Some(page_bytes));
        self
    }

    /// Takes virtual memory away.
    pub fn without_virtual_memory(self) -> Self {
        self.machine.with(|state| state.memory.page_bytes = None);
        self
    }

    /// Limits the addresses that can be reserved at one time, as a small card or `ulimit -v` does.
    pub fn with_address_limit(self, bytes: u64) -> Self {
        self.machine.with(|state| state.memory.address_limit_bytes = Some(bytes));
        self
    }

    /// Reports, as Windows does, that the host may not use managed memory while a kernel runs.
    pub fn without_concurrent_managed_access(self) -> Self {
        self.machine.with(|state| state.memory.managed_is_exclusive = true);
        self
    }

    /// Sets how long a sync waits for another thread to open a gate before it is a
    /// [`Rule::Deadlock`]. The default is 5 s.
    pub fn with_patience(self, patience: Duration) -> Self {
        self.machine.with(|state| state.patience = patience);
        self
    }

    /// Makes `wait_event` do nothing, to show that a test notices a missing wait.
    pub fn ignoring_waits(self) -> Self {
        self.machine.with(|state| state.ignores_waits = true);
        self
    }

    /// Opens every gate when the host waits for the whole device, as if gates were only slow work.
    /// A program on one thread can then go on, and count such waits with [`calls`](Self::calls).
    pub fn opening_gates_for_device_waits(self) -> Self {
        self.machine.with(|state| state.opens_gates_for_device_waits = true);
        self
    }

    /// Makes this device no other's peer, so that peer access to it and from it is refused.
    pub fn without_peers(self) -> Self {
        self.machine.with(|state| state.memory.devices[self.device as usize].is_isolated = true);
        self
    }

    /// Counts `is_eager` always, which makes it take a lock. Otherwise it is counted only while a
    /// stream captures or a fault is staged.
    pub fn counting_is_eager(self) -> Self {
        self.machine.with(|state| state.counts_is_eager = true);
        self
    }

    /// Adds a device to the machine, and returns a context of it.
    ///
    /// # Panics
    /// Past 64 devices.
    pub fn new_device(&self, total_bytes: u64) -> Self {
        Self::add_device(Arc::clone(&self.machine), total_bytes)
    }

    /// Another context of this device.
    pub fn new_context(&self) -> Self {
        Self { context: self.machine.with(|state| state.new_context(self.device)), ..self.clone() }
    }

    /// A green context of this one. It has default streams of its own, and shares this one's events.
    pub fn new_green_context(&self) -> Self {
        let green = self.new_context();
        self.machine.with(|state| {
            state.contexts[green.context].primary = state.contexts[self.context].primary;
        });
        green
    }

    /// The context that the calling thread entered last, if it is still inside one.
    pub fn current(&self) -> Option<Self> {
        self.machine.with(|state| {
            let context = *state.entered.get(&std::thread::current().id())?.last()?;
            Some(Self { context, device: state.contexts[context].device, ..self.clone() })
        })
    }

    /// Whether both name one context.
    pub fn is_same_context(&self, other: &Self) -> bool {
        Arc::ptr_eq(&self.machine, &other.machine) && self.context == other.context
    }

    /// The number of its device.
    pub fn ordinal(&self) -> usize {
        self.device as usize
    }

    /// The number of the device that a live stream was created on. A default stream has none.
    pub fn device_of(&self, stream: RawStream) -> Option<usize> {
        self.machine.with(|state| {
            let context = state.queues[&state.streams.get(&stream)?.queue].context;
            Some(state.contexts[context].device as usize)
        })
    }

    /// A context of each of the machine's other devices.
    pub fn other_devices(&self) -> Vec<Self> {
        self.machine.with(|state| {
            let others = (0..state.memory.devices.len() as u32).filter(|&it| it != self.device);
            let first_context = |device| state.contexts.iter().position(|it| it.device == device);
            let sim_of =
                |device| Some(Self { context: first_context(device)?, device, ..self.clone() });
            others.filter_map(sim_of).collect()
        })
    }

    /// Plays a forked child, in which every driver call is refused, or the parent again.
    pub fn set_forked(&self, forked: bool) {
        self.machine.forked.store(forked, Ordering::Relaxed);
    }

    /// Blocks until all work of the machine has finished.
    pub fn synchronize(&self) {
        let goal = self.machine.attempt("synchronize", |state| {
            let mut all = Clock::default();
            for id in state.queues.keys().copied().collect::<Vec<_>>() {
                state.forbid_capture(id)?;
                all.join(&state.now(id));
            }
            Ok(all)
        });
        _ = goal.and_then(|goal| self.machine.block_on("synchronize", &goal));
    }

    /// Reads pinned or managed memory from the host. Empty if the host cannot reach it.
    pub fn host_read(&self, address: u64, bytes: u64) -> Vec<u8> {
        self.machine.with(|state| {
            let spans = state.judge(address, bytes, false, None, &Clock::default());
            state.memory.load(&spans).to_vec()
        })
    }

    /// Writes pinned or managed memory from the host.
    pub fn host_write(&self, address: u64, data: &[u8]) {
        self.machine.with(|state| {
            let spans = state.judge(address, data.len() as u64, true, None, &Clock::default());
            state.memory.store(&spans, &Content::of(data));
        });
    }

    /// The physical memory behind a range of addresses, in their order. It is empty if any is not
    /// mapped. Two ranges whose results overlap are the same memory, whatever their addresses.
    pub fn physical(&self, address: u64, bytes: u64) -> Vec<Physical> {
        self.machine.with(|state| {
            let spans = state.memory.spans(address, bytes).unwrap_or_default().into_iter();
            let physical = |span: memory::Span| Physical {
                allocation: span.block,
                is_whole: span.range == (0..state.memory.blocks[&span.block].bytes),
                range: span.range,
            };
            spans.map(physical).collect()
        })
    }

    /// The first 64 violations, which then count as [read](Self#unread-violations).
    pub fn violations(&self) -> Vec<Violation> {
        self.machine.with(|state| state.verdict.read().to_vec())
    }

    /// Returns the violations and forgets them, for a test that expects some.
    pub fn take_violations(&self) -> Vec<Violation> {
        self.machine.with(|state| state.verdict.take())
    }

    /// Runs all work that is not held, without the host learning of it.
    pub fn run_unheld(&self) {
        self.machine.with(|state| while state.step() {});
    }

    /// Judges, after [`run_unheld`](Self::run_unheld).
    ///
    /// # Panics
    /// With the seed and the violations, if there are any.
    #[track_caller]
    pub fn assert_clean(&self) {
        self.run_unheld();
        let seed = self.machine.with(|state| state.seed);
        let found = self.violations();
        assert!(found.is_empty(), "violations with seed {seed}:\n{}", verdict::lines(&found));
    }

    /// What has not been given back.
    pub fn live(&self) -> Live {
        self.machine.with(|state| Live {
            events: state.events.len(),
            graphs: state.graphs.values().filter(|graph| graph.is_marked).count(),
            streams: state.streams.values().filter(|handle| handle.counted).count(),
            ..state.memory.live()
        })
    }

    /// The bytes in use on this device. Pinned and managed memory do not count.
    pub fn used_bytes(&self) -> u64 {
        self.machine.with(|state| state.memory.devices[self.device as usize].used_bytes)
    }

    /// The release threshold of this device's own pool.
    pub fn release_threshold(&self) -> u64 {
        self.machine.with(|state| state.memory.devices[self.device as usize].release_threshold)
    }

    /// How often the [`Driver`](crate::driver::Driver) method of this name was called. Only
    /// methods that can fail are counted; see also [`counting_is_eager`](Self::counting_is_eager).
    pub fn calls(&self, name: &str) -> u64 {
        self.machine.with(|state| state.calls.get(name).copied().unwrap_or(0))
    }

    /// The sum of [`calls`](Self::calls) over all methods.
    pub fn total_calls(&self) -> u64 {
        self.machine.with(|state| state.calls.values().sum())
    }

    /// Stages a failure, in place of any earlier one.
    pub fn inject(&self, fault: Fault) {
        self.machine.with(|state| state.fault = Some(fault));
    }

    /// Runs `hook` once, inside the next call that creates or releases a page. Other threads can use the
    /// device meanwhile, so a test can see what they can do while a pool grows or trims.
    pub fn before_page_call(&self, hook: impl FnOnce() + Send + 'static) {
        let mut slot = self.machine.page_hook.lock().unwrap_or_else(PoisonError::into_inner);
        *slot = Some(Box::new(hook));
    }

    /// Withdraws the staged failure.
    pub fn heal(&self) {
        self.machine.with(|state| state.fault = None);
    }

    /// How many calls have failed because of [`inject`](Self::inject).
    pub fn faults_injected(&self) -> u64 {
        self.machine.with(|state| state.faults_injected)
    }

    fn add_device(machine: Arc<Machine>, total_bytes: u64) -> Self {
        let (context, device) = machine.with(|state| {
            let device = state.memory.devices.len() as u32;
            assert!(device < u64::BITS, "a machine has at most 64 devices");
            state.memory.devices.push(Device { total_bytes, ..Device::default() });
            (state.new_context(device), device)
        });
        Self { machine, context, device }
    }
}

impl fmt::Debug for Sim {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let mut sim = f.debug_struct("Sim");
        sim.field("device", &self.device).field("context", &self.context).finish_non_exhaustive()
    }
}
