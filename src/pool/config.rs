//! A pool's settings, once they are checked. None changes afterwards.

use std::sync::{Arc, Weak};

use super::Owner;
use crate::backing::{Checking, Setup, Traits};
use crate::driver::Backing;
use crate::error::{Error, Table};
use crate::meter::{Labels, Recorder};
use crate::policy::Tuning;
use crate::stream::CaptureGate;
use crate::sync::Mutex;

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
    /// Its budget and its floor are multiples of this.
    pub(crate) share_unit_bytes: u64,
    /// Whether the parent's memory is of the kind that this pool would make itself.
    pub(crate) takes_leases: bool,
    /// Whether it uses views to keep near what it needs, and not only once its budget is spent.
    pub(crate) has_ceiling: bool,
    pub(crate) tuning: Tuning,
    pub(crate) capacities: Capacities,
    pub(crate) may_steal: bool,
    pub(crate) checking: Checking,
    pub(crate) is_host_visible: bool,
    pub(crate) recorder: Option<Arc<Recorder>>,
    pub(crate) owner: Weak<Owner>,
    pub(crate) has_event_handler: bool,
    /// These two are shared with the pool's parent and children.
    pub(crate) labels: Arc<Mutex<Labels>>,
    pub(crate) capture_gate: Arc<CaptureGate>,
}

impl Config {
    /// The backing that the caller is told of. The child of a fixed pool is given its memory, as a region is.
    pub(crate) fn backing(&self) -> Backing {
        if self.memory.is_inside { Traits::GIVEN } else { self.memory.traits }.backing
    }

    /// A budget or a floor, as the pool can have it.
    pub(crate) fn round_down(&self, bytes: u64) -> u64 {
        bytes - bytes % self.share_unit_bytes
    }

    /// The error for a full table, which names the setting that sizes the table.
    pub(crate) fn capacity_error(&self, table: Table) -> Error {
        match table {
            Table::Blocks => Error::Capacity { setting: "blocks", capacity: self.memory.blocks },
            Table::Pages | Table::Views => {
                Error::Capacity { setting: "pages", capacity: self.memory.pages }
            }
        }
    }

    /// Whether a lane's stream may be made to wait for memory that another stream has work on.
    pub(crate) fn lanes_can_wait(&self) -> bool {
        self.may_steal && self.reuses_in_stream_order()
    }

    /// Whether a lane may reuse a freed block while its own stream still has work queued on it. That
    /// is safe only if the next user is the same stream. So it is false if the host may touch the
    /// memory, or if a checking mode fills it from a stream of its own.
    #[inline]
    pub(crate) fn reuses_in_stream_order(&self) -> bool {
        !(self.is_host_visible && self.memory.traits.is_host_memory)
            && self.checking == Checking::Off
    }
}
