//! A pool's settings, once they are checked. None changes afterwards.

use std::sync::{Arc, Weak};

use crate::backing::{Checking, Setup};
use crate::error::{Error, OutOfMemory, Table};
use crate::meter::{Labels, Recorder};
use crate::policy::Tuning;
use crate::stream::CaptureGate;
use crate::sync::Mutex;

/// Something that a pool has just done, for [`Builder::on_event`](crate::Builder::on_event).
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
#[allow(missing_docs, reason = "each variant's text explains its fields")]
pub enum Event {
    /// It took `bytes` more from its backing.
    Grew { bytes: u64 },
    /// It mapped `pages` free pages, of `bytes` in all, into a view, to make a contiguous run.
    Moved { pages: u64, bytes: u64 },
    /// It gave `bytes` back.
    Trimmed { bytes: u64 },
}

type OutOfMemoryHandler = dyn Fn(&OutOfMemory) -> bool + Send + Sync;

/// The caller's closures. Each `Pool` and `Lane` keeps them alive, and the pool itself does not: a
/// closure may own buffers, which keep the pool alive in turn.
#[derive(Clone, Default)]
pub(crate) struct Handlers {
    pub(crate) on_out_of_memory: Option<Arc<OutOfMemoryHandler>>,
    pub(crate) on_event: Option<Arc<dyn Fn(Event) + Send + Sync>>,
}

#[derive(Clone, Copy)]
pub(crate) struct Capacities {
    pub(crate) lanes: u32,
    pub(crate) graphs: u32,
}

impl Capacities {
    /// Each graph may need a lane for its scratch memory. One more leaves room for a closed lane.
    pub(super) fn lane_entries(self) -> u32 {
        self.lanes + self.graphs + 1
    }
}

pub(crate) struct Config {
    pub(crate) name: String,
    pub(crate) memory: Setup,
    pub(crate) budget_bytes: u64,
    /// Whether it uses views to keep near what it needs, and not only once its budget is spent.
    pub(crate) has_ceiling: bool,
    pub(crate) tuning: Tuning,
    pub(crate) capacities: Capacities,
    pub(crate) may_steal: bool,
    pub(crate) checking: Checking,
    pub(crate) is_host_visible: bool,
    pub(crate) recorder: Option<Arc<Recorder>>,
    pub(crate) handlers: Weak<Handlers>,
    /// These two are shared with the pool's parent and children.
    pub(crate) labels: Arc<Mutex<Labels>>,
    pub(crate) capture_gate: Arc<CaptureGate>,
}

impl Config {
    /// The error for a full table, which names the setting that sizes the table.
    pub(crate) fn capacity_error(&self, table: Table) -> Error {
        match table {
            Table::Blocks => Error::Capacity { setting: "blocks", capacity: self.memory.blocks },
            Table::Pages | Table::Views => {
                Error::Capacity { setting: "pages", capacity: self.memory.pages }
            }
        }
    }

    /// Whether a lane may reuse a freed block while its own stream still has work queued on it. That
    /// is safe only if the next user is the same stream. So it is false if the host may touch the
    /// memory, or if a checking mode fills it from a stream of its own.
    #[inline]
    pub(crate) fn reuses_in_stream_order(&self) -> bool {
        !(self.is_host_visible && self.memory.physical.is_host_memory)
            && self.checking == Checking::Off
    }
}
