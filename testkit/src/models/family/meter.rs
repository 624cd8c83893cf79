//! The most of the card that has been in use at any moment, also in the middle of a call.

use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, Weak};

use cupool::sim::Sim;

pub struct Meter {
    sim: Sim,
    /// Relaxed, since a program has one thread.
    peak_bytes: AtomicU64,
}

impl Meter {
    pub fn watch(sim: &Sim) -> Arc<Self> {
        let meter = Arc::new(Self { sim: sim.clone(), peak_bytes: AtomicU64::new(0) });
        Self::read_and_watch_on(Arc::downgrade(&meter));
        meter
    }

    /// The use falls only when a page is released, so a reading before each call for a page misses no peak.
    fn read_and_watch_on(weak: Weak<Self>) {
        if let Some(meter) = weak.upgrade() {
            meter.peak_bytes.store(meter.peak_bytes(), Relaxed);
            meter.sim.before_page_call(|| Self::read_and_watch_on(weak));
        }
    }

    pub fn peak_bytes(&self) -> u64 {
        self.peak_bytes.load(Relaxed).max(self.sim.used_bytes())
    }
}
