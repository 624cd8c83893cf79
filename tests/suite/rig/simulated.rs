//! The rig on the simulated device.

use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::mpsc::{self, RecvTimeoutError};
use std::sync::{Arc, Mutex};
use std::thread;

use cupool::driver::RawStream;
use cupool::sim::{self, CaptureMode, Live, Sim, SimGraph, SimStream};
use cupool::{Driver, GIB, HostBuffer, View, ViewMut};

use super::{PATIENCE, Rig};

pub const SEEDS: u64 = 8;

pub struct Simulated {
    pub sim: Sim,
    gate_expired: Arc<AtomicBool>,
    may_leak: AtomicBool,
}

/// Runs a scenario under each seed. It must break no rule and leak nothing.
pub fn run(scenario: fn(&Simulated)) {
    for seed in 0..SEEDS {
        println!("seed {seed}");
        let rig = Simulated::new(Sim::new(80 * GIB).with_seed(seed));
        scenario(&rig);
        rig.sim.assert_clean();
        // Relaxed, here and below: the flags publish nothing else.
        assert!(!rig.gate_expired.load(Ordering::Relaxed), "the host blocked behind a gate");
        if !rig.may_leak.load(Ordering::Relaxed) {
            assert_eq!(rig.sim.live(), Live::default());
        }
    }
}

impl Simulated {
    pub fn new(sim: Sim) -> Self {
        Self { sim, gate_expired: Arc::default(), may_leak: AtomicBool::new(false) }
    }

    pub fn other_device(&self) -> Self {
        self.sibling(self.sim.new_device(80 * GIB))
    }

    fn sibling(&self, sim: Sim) -> Self {
        Self { gate_expired: Arc::clone(&self.gate_expired), ..Self::new(sim) }
    }
}

/// A gate with a watchdog, so that a host that polls behind it fails the test and does not hang.
pub struct Gate {
    gate: Arc<Mutex<Option<sim::Gate>>>,
    _watchdog: mpsc::Sender<()>,
}

impl Drop for Gate {
    fn drop(&mut self) {
        self.gate.lock().unwrap().take();
    }
}

impl Rig for Simulated {
    type Driver = Sim;
    type Gate = Gate;
    type Graph = SimGraph;
    const SIMULATED: bool = true;

    fn driver(&self) -> Sim {
        self.sim.clone()
    }

    fn other_context(&self) -> Self {
        self.sibling(self.sim.new_context())
    }

    fn stream(&self) -> Arc<SimStream> {
        self.sim.stream()
    }

    fn blocking_stream(&self) -> Arc<SimStream> {
        self.sim.blocking_stream()
    }

    fn borrow(&self, handle: RawStream) -> Arc<SimStream> {
        self.sim.borrow_stream(handle)
    }

    fn write(&self, stream: &SimStream, mut to: ViewMut<u8, Sim>, value: u8) {
        stream.write(to.address_mut(stream).unwrap(), to.bytes(), value);
    }

    fn check(&self, stream: &SimStream, from: View<u8, Sim>, value: u8) {
        stream.check(from.address(stream).unwrap(), from.bytes(), value);
    }

    fn write_raw(&self, stream: &SimStream, address: u64, bytes: usize, value: u8) {
        stream.write(address, bytes as u64, value);
    }

    fn check_raw(&self, stream: &SimStream, address: u64, bytes: usize, value: u8) {
        stream.check(address, bytes as u64, value);
    }

    fn host_write(&self, to: &mut HostBuffer<u8, Sim>, value: u8) {
        self.sim.host_write(to.host_address_mut().unwrap(), &vec![value; to.len()]);
    }

    fn host_read(&self, from: &HostBuffer<u8, Sim>) -> Vec<u8> {
        self.sim.host_read(from.host_address().unwrap(), from.bytes())
    }

    fn hold(&self, stream: &SimStream) -> Gate {
        let gate = Arc::new(Mutex::new(Some(stream.hold())));
        let (watched, expired) = (Arc::clone(&gate), Arc::clone(&self.gate_expired));
        let (_watchdog, dropped) = mpsc::channel();
        thread::spawn(move || {
            if dropped.recv_timeout(4 * PATIENCE) == Err(RecvTimeoutError::Timeout) {
                expired.store(true, Ordering::Relaxed);
                watched.lock().unwrap().take();
            }
        });
        Gate { gate, _watchdog }
    }

    fn let_run(&self) {
        self.sim.run_unheld();
    }

    fn finishes(&self, stream: &SimStream) -> bool {
        stream.try_synchronize()
    }

    fn wait_for(&self, stream: &SimStream, other: &SimStream) {
        stream.wait_for(other);
    }

    fn begin_capture(&self, stream: &SimStream, mode: CaptureMode) {
        stream.begin_capture(mode);
    }

    fn end_capture(&self, stream: &Arc<SimStream>) -> Option<SimGraph> {
        stream.end_capture().inspect_err(|_| println!("{:#?}", self.sim.violations())).ok()
    }

    fn launch(&self, graph: &SimGraph, stream: &SimStream) {
        graph.launch(stream);
    }

    fn expect_leak(&self) {
        self.may_leak.store(true, Ordering::Relaxed);
    }

    fn in_forked_child(&self, child: impl FnOnce()) {
        // What a forked child drops stays allocated, since it is the parent's.
        self.expect_leak();
        self.sim.set_forked(true);
        child();
        self.sim.set_forked(false);
    }

    fn on_new_thread(&self, bound: bool, body: impl FnOnce() + Send) {
        let run = || {
            let outer = bound.then(|| self.sim.enter().unwrap());
            body();
            // A token is the depth of the thread's stack of contexts.
            let inner = self.sim.enter().unwrap();
            assert_eq!(inner, outer.unwrap_or(0) + 1, "the thread's context has changed");
            [Some(inner), outer].into_iter().flatten().for_each(|token| self.sim.leave(token));
        };
        thread::scope(|scope| scope.spawn(run).join().unwrap());
    }
}
