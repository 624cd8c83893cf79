//! What all of a pool's streams share: its ticks, and the gate that event records pass.

use std::ops::Deref;
use std::sync::{Arc, PoisonError};

use crate::sync::{AtomicU64, Ordering, RwLock};

/// A moment on a pool's clock.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct Tick(pub(super) u64);

impl Tick {
    /// Before all work.
    pub(crate) const START: Self = Self(0);
    /// After all work. The last event of a stream that the pool has let go answers for this tick.
    pub(crate) const END: Self = Self(u64::MAX);

    pub(crate) fn from_number(number: u64) -> Self {
        Self(number)
    }

    pub(crate) fn number(self) -> u64 {
        self.0
    }
}

/// Keeps the event records of a family of pools, and of their companions, apart from the two ends of a capture.
///
/// To fence a stream, a pool checks it for capture and then records an event, and CUDA cannot make
/// the two one step. So each record passes this gate, and whoever captures can wait until all that
/// have passed are over.
#[derive(Debug, Default)]
pub struct CaptureGate(
    /// How many captures the family's lanes are running, plus the calls inside `around`.
    RwLock<u32>,
);

impl CaptureGate {
    /// Runs a call that begins or ends a capture of your own, which the family's pools then cannot
    /// spoil from another thread. They go on allocating meanwhile, and calls may nest.
    pub fn around<R>(&self, call: impl FnOnce() -> R) -> R {
        /// Takes the count back even if `call` panics.
        struct Counted<'a>(&'a CaptureGate);
        impl Drop for Counted<'_> {
            fn drop(&mut self) {
                self.0.clear(-1);
            }
        }
        self.clear(1);
        let _counted = Counted(self);
        call()
    }

    fn clear(&self, change: i32) {
        let mut captures = self.0.write().unwrap_or_else(PoisonError::into_inner);
        *captures = captures.wrapping_add_signed(change);
    }
}

pub(super) struct Clock {
    ticks: AtomicU64,
    gate: Arc<CaptureGate>,
}

impl Clock {
    pub(super) fn new(gate: Arc<CaptureGate>) -> Self {
        Self { ticks: AtomicU64::new(0), gate }
    }

    /// A tick later than all work queued so far, and than every event recorded so far.
    #[inline]
    pub(super) fn now(&self) -> Tick {
        // AcqRel: pairs with this operation on other threads. An event takes its tick before it is
        // recorded, so one with a later tick is behind the work that precedes this call.
        Tick(self.ticks.fetch_add(1, Ordering::AcqRel) + 1)
    }

    /// Holds the gate for one record, and gives the number of captures that lanes are running.
    /// Unless it `may_block`, it gives `None` while a capture is beginning or ending.
    pub(super) fn pass_gate(&self, may_block: bool) -> Option<impl Deref<Target = u32>> {
        match may_block {
            true => Some(self.gate.0.read().unwrap_or_else(PoisonError::into_inner)),
            false => self.gate.0.try_read().ok(),
        }
    }

    /// Waits out the records that are under way, and changes the number of captures.
    pub(super) fn clear_gate(&self, change: i32) {
        self.gate.clear(change);
    }
}
