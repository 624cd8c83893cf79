//! The application's side of the simulated device: streams, kernels, gates and graphs.

use std::fmt;
use std::ops::Range;
use std::sync::{Arc, OnceLock};

use super::clock::QueueId;
use super::machine::State;
use super::report::Outcome;
use super::work::{Action, Command};
use super::{CaptureMode, Sim};
use crate::driver::{DriverResult, RawStream};

/// A simulated stream. Dropping one that owns its handle destroys it, and the next new stream gets
/// that handle while the old work still runs.
///
/// Its methods stand for the application's own calls. They need no `enter`, are not counted and
/// meet no staged fault. Those that return nothing report a refusal as a violation only.
pub struct SimStream {
    pub(super) sim: Sim,
    raw: RawStream,
    owned: bool,
}

impl Sim {
    /// A new non-blocking stream.
    pub fn stream(&self) -> Arc<SimStream> {
        self.owned_stream(false)
    }

    /// A new stream that is ordered with the legacy stream.
    pub fn blocking_stream(&self) -> Arc<SimStream> {
        self.owned_stream(true)
    }

    /// This context's legacy default stream.
    pub fn legacy_stream(&self) -> Arc<SimStream> {
        self.borrow_stream(RawStream::LEGACY)
    }

    /// The per-thread default stream: a different queue on each thread that uses it.
    pub fn per_thread_stream(&self) -> Arc<SimStream> {
        self.borrow_stream(RawStream::PER_THREAD)
    }

    /// Wraps a handle of this context without keeping its stream alive.
    pub fn borrow_stream(&self, raw: RawStream) -> Arc<SimStream> {
        let raw = if raw == RawStream(0) { RawStream::LEGACY } else { raw };
        Arc::new(SimStream { sim: self.clone(), raw, owned: false })
    }

    fn owned_stream(&self, blocking: bool) -> Arc<SimStream> {
        let raw = self.machine.with(|state| state.create_stream(self.context, blocking, false));
        Arc::new(SimStream { sim: self.clone(), raw, owned: true })
    }
}

impl SimStream {
    /// Its handle.
    #[inline]
    pub fn raw(&self) -> RawStream {
        self.raw
    }

    /// Queues a kernel that sets every byte of a range to `value`.
    pub fn write(&self, address: u64, bytes: u64, value: u8) {
        self.submit("write", Command::fill(address, bytes, value));
    }

    /// Queues a kernel that reads a range.
    pub fn read(&self, address: u64, bytes: u64) {
        self.submit("read", Command::reading(Action::Touch, address, bytes));
    }

    /// Queues a kernel that reads a range, and reports a violation if a byte is not `expected`.
    pub fn check(&self, address: u64, bytes: u64, expected: u8) {
        self.submit("check", Command::reading(Action::Check(expected), address, bytes));
    }

    /// Queues a copy.
    pub fn copy(&self, to: u64, from: u64, bytes: u64) {
        self.submit("copy", Command::copy(to, from, bytes));
    }

    /// Queues a kernel that reads the ranges of `from` and may change those of `to`. When it runs, `body`
    /// gets their bytes, and must not call the simulated device.
    pub fn compute(
        &self,
        from: &[Range<u64>],
        to: &[Range<u64>],
        body: impl Fn(&[Vec<u8>], &mut [Vec<u8>]) + Send + Sync + 'static,
    ) {
        let action = Action::Compute(Arc::new(body));
        self.submit(
            "compute",
            Command { is_transfer: false, action, from: from.into(), to: to.into() },
        );
    }

    /// Holds back all later work of this stream until the gate is opened or dropped.
    pub fn hold(&self) -> Gate {
        let open = Arc::new(OnceLock::new());
        self.submit("hold", Command::bare(Action::Gate(Arc::clone(&open))));
        Gate(open)
    }

    /// Orders later work after what `other` has queued, through an event. This is also how a
    /// capture forks and joins.
    pub fn wait_for(&self, other: &Self) {
        _ = self.attempt("wait_for", |state, queue| {
            let other = other.queue(state)?;
            state.wait_for_queue(queue, other)
        });
    }

    /// Blocks until its work has finished.
    pub fn synchronize(&self) {
        if let Ok(goal) = self.attempt("synchronize", State::eager) {
            _ = self.sim.machine.block_on("synchronize", &goal);
        }
    }

    /// Whether its work can finish without a gate being opened. If so, it has.
    pub fn try_synchronize(&self) -> bool {
        let finished = self.attempt("try_synchronize", |state, queue| {
            let goal = state.eager(queue)?;
            Ok(state.run_until(&goal).then(|| state.learn(&goal)).is_some())
        });
        finished == Ok(true)
    }

    /// Sends later work into a graph.
    pub fn begin_capture(&self, mode: CaptureMode) {
        _ = self.attempt("begin_capture", |state, queue| state.begin_capture(queue, mode, None));
    }

    /// Ends the capture that this stream began.
    ///
    /// # Errors
    /// If there is none, it has been invalidated, or a forked stream has not been joined.
    pub fn end_capture(&self) -> DriverResult<SimGraph> {
        let id = self.attempt("end_capture", State::end_capture)?;
        Ok(SimGraph { sim: self.sim.clone(), id })
    }

    pub(super) fn queue(&self, state: &mut State) -> Outcome<QueueId> {
        state.resolve(self.sim.context, self.raw)
    }

    pub(super) fn submit(&self, call: &'static str, command: Command) {
        _ = self.sim.machine.attempt(call, |s| s.submit(self.sim.context, self.raw, command));
    }

    fn attempt<T>(
        &self,
        call: &'static str,
        f: impl FnOnce(&mut State, QueueId) -> Outcome<T>,
    ) -> DriverResult<T> {
        self.sim.machine.attempt(call, |state| {
            let queue = self.queue(state)?;
            f(state, queue)
        })
    }
}

impl Drop for SimStream {
    fn drop(&mut self) {
        if self.owned {
            _ = self.sim.machine.attempt("drop", |state| state.destroy_stream(self.raw));
        }
    }
}

impl fmt::Debug for SimStream {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("SimStream").field(&self.raw.0).finish()
    }
}

/// Holds a stream until it is opened or dropped, on any thread.
#[derive(Debug)]
#[must_use = "dropping a gate opens it"]
pub struct Gate(Arc<OnceLock<()>>);

impl Gate {
    /// Lets the stream go on.
    pub fn open(self) {}
}

impl Drop for Gate {
    fn drop(&mut self) {
        _ = self.0.set(());
    }
}

/// A captured graph with its executable. Dropping it destroys both, and launches still finish.
#[derive(Debug)]
pub struct SimGraph {
    sim: Sim,
    id: u64,
}

impl SimGraph {
    /// Queues a replay. Its addresses are looked up and judged anew each time.
    pub fn launch(&self, stream: &SimStream) {
        _ = stream.attempt("launch", |state, queue| state.launch(self.id, queue));
    }
}

impl Drop for SimGraph {
    fn drop(&mut self) {
        _ = self.sim.machine.attempt("drop", |state| state.destroy_graph(self.id));
    }
}
