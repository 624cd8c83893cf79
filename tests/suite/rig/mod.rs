//! What a scenario needs of a device.

pub mod gpu;
pub mod simulated;

use std::panic::{AssertUnwindSafe, catch_unwind, resume_unwind};
use std::sync::Arc;
use std::thread;
use std::time::{Duration, Instant};

use cupool::driver::{Addressable, RawStream};
use cupool::sim::CaptureMode;
use cupool::{Buffer, Builder, Driver, HostBuffer, Lane, Pool, View, ViewMut};

pub const MIB: usize = 1 << 20;
/// How long a scenario waits for what must happen. Only a failure takes this long.
pub const PATIENCE: Duration = Duration::from_secs(5);

pub type Stream<R> = <<R as Rig>::Driver as Driver>::Stream;
pub type Bytes<R> = Buffer<u8, <R as Rig>::Driver>;

/// One context of a device. After a scenario, its runner fails the test if a kernel read a wrong
/// byte, or if a gate stayed shut so long that the host must have been waiting behind it.
pub trait Rig: Sync + Sized {
    type Driver: Addressable;
    /// Dropping it lets its stream go on.
    type Gate: Send + 'static;
    type Graph;
    /// Long scenarios are shorter when simulated, where each runs under many seeds.
    const SIMULATED: bool;

    fn driver(&self) -> Self::Driver;
    /// Another context of the same device.
    fn other_context(&self) -> Self;
    fn stream(&self) -> Arc<Stream<Self>>;
    fn blocking_stream(&self) -> Arc<Stream<Self>>;
    /// Wraps a handle without owning it.
    fn borrow(&self, handle: RawStream) -> Arc<Stream<Self>>;

    /// Queues a kernel that sets each byte, with the buffer as its argument.
    fn write(&self, stream: &Stream<Self>, to: ViewMut<u8, Self::Driver>, value: u8);
    /// Queues a kernel that expects `value` in each byte, with the buffer as its argument.
    fn check(&self, stream: &Stream<Self>, from: View<u8, Self::Driver>, value: u8);
    /// As `write`, out of the pool's sight.
    fn write_raw(&self, stream: &Stream<Self>, address: u64, bytes: usize, value: u8);
    /// As `check`, out of the pool's sight.
    fn check_raw(&self, stream: &Stream<Self>, address: u64, bytes: usize, value: u8);
    fn host_write(&self, to: &mut HostBuffer<u8, Self::Driver>, value: u8);
    fn host_read(&self, from: &HostBuffer<u8, Self::Driver>) -> Vec<u8>;

    /// Holds back a stream's later work.
    fn hold(&self, stream: &Stream<Self>) -> Self::Gate;
    /// Gives all work that is not held the time to run, without telling the host that it has.
    fn let_run(&self);
    /// Whether the stream's work finishes with the gates as they are.
    fn finishes(&self, stream: &Stream<Self>) -> bool;
    /// Orders `stream` after `other` with an event of the caller's own.
    fn wait_for(&self, stream: &Stream<Self>, other: &Stream<Self>);

    fn begin_capture(&self, stream: &Stream<Self>, mode: CaptureMode);
    /// `None` if the capture was invalidated.
    fn end_capture(&self, stream: &Arc<Stream<Self>>) -> Option<Self::Graph>;
    fn launch(&self, graph: &Self::Graph, stream: &Stream<Self>);

    /// Says that the scenario leaves memory with the process, and has checked how much.
    fn expect_leak(&self) {}

    /// Runs `child` in a fork. On a GPU the parent sees none of its effects.
    fn in_forked_child(&self, child: impl FnOnce());
    /// Runs `body` on a new thread that is bound to this context, or to none, and checks that it
    /// still is afterwards.
    fn on_new_thread(&self, bound: bool, body: impl FnOnce() + Send);

    fn builder(&self, budget_bytes: usize) -> Builder<Self::Driver> {
        Pool::builder(self.driver()).budget(budget_bytes as u64)
    }

    fn pool(&self, budget_bytes: usize) -> Pool<Self::Driver> {
        self.builder(budget_bytes).build().unwrap()
    }

    /// A lane on a new stream, and that stream.
    fn lane(&self, pool: &Pool<Self::Driver>) -> (Lane<Self::Driver>, Arc<Stream<Self>>) {
        let stream = self.stream();
        (pool.lane(&stream).unwrap(), stream)
    }

    /// A new buffer, with a write of `value` queued on its lane's stream.
    #[track_caller]
    fn filled(&self, lane: &Lane<Self::Driver>, bytes: usize, value: u8) -> Bytes<Self> {
        let mut buffer = lane.alloc(bytes).unwrap();
        self.write(lane.stream(), buffer.as_view_mut(), value);
        buffer
    }

    #[track_caller]
    fn finish(&self, stream: &Stream<Self>) {
        assert!(self.finishes(stream), "the stream is stuck behind a gate");
    }

    /// Waits for a stream, whose gate another thread may have yet to open.
    #[track_caller]
    fn synchronize(&self, stream: &Stream<Self>) {
        eventually("the stream finishes", || self.finishes(stream));
    }

    /// Opens a gate once a wrong reuse has had its chance to happen.
    fn open(&self, gate: Self::Gate) {
        self.let_run();
        drop(gate);
    }

    /// Opens a gate from another thread, for a call that is meant to block until then.
    fn open_soon(&self, gate: Self::Gate) {
        thread::spawn(move || {
            thread::sleep(Duration::from_millis(if Self::SIMULATED { 5 } else { 50 }));
            drop(gate);
        });
    }

    /// Captures `body`. The capture ends even if it panics, or it would spoil the tests that follow.
    #[track_caller]
    fn capture_in<T>(
        &self,
        mode: CaptureMode,
        stream: &Arc<Stream<Self>>,
        body: impl FnOnce() -> T,
    ) -> (Self::Graph, T) {
        self.begin_capture(stream, mode);
        let result = catch_unwind(AssertUnwindSafe(body));
        let graph = self.end_capture(stream);
        let value = result.unwrap_or_else(|panic| resume_unwind(panic));
        (graph.expect("the capture was invalidated"), value)
    }

    #[track_caller]
    fn capture(&self, stream: &Arc<Stream<Self>>, body: impl FnOnce()) -> Self::Graph {
        self.capture_in(CaptureMode::Global, stream, body).0
    }

    /// Makes driver calls of the test's own.
    fn call<T>(&self, calls: impl FnOnce(&Self::Driver) -> T) -> T {
        let driver = self.driver();
        let token = driver.enter().unwrap();
        let result = calls(&driver);
        driver.leave(token);
        result
    }

    /// The device's free and total bytes, by the driver's count.
    fn memory(&self) -> (u64, u64) {
        self.call(|driver| driver.memory(cupool::Backing::Plain)).unwrap()
    }

    /// Checks that the device has `free_bytes` again. A real driver keeps a little for itself.
    #[track_caller]
    fn assert_free_again(&self, free_bytes: u64) {
        let slack_bytes = if Self::SIMULATED { 0 } else { 16 << 20 };
        let missing_bytes = free_bytes.saturating_sub(self.memory().0);
        assert!(missing_bytes <= slack_bytes, "{missing_bytes} bytes have not come back");
    }
}

/// Waits for something that the driver does from a thread of its own.
#[track_caller]
pub fn eventually(what: &str, mut holds: impl FnMut() -> bool) {
    let start = Instant::now();
    while !holds() {
        assert!(start.elapsed() < PATIENCE, "gave up waiting until {what}");
        thread::sleep(Duration::from_millis(1));
    }
}
