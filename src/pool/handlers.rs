//! The caller's closures, and what they are told.

use std::sync::{Arc, OnceLock};
use std::time::Duration;

use crate::error::OutOfMemory;

/// Something that a pool has just done, for [`Builder::on_report`](crate::Builder::on_report).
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
    /// It got `bytes` from its parent, in a shortage.
    Borrowed { bytes: u64 },
    /// It gave its parent `bytes` that were above its floor.
    Repaid { bytes: u64 },
}

/// An event, with the pool that it happened in and its cost.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Report<'a> {
    /// The pool's name.
    pub pool: &'a str,
    /// What the pool did.
    pub event: Event,
    /// How long the calling thread spent on it, with any wait for the pool's lock. The events of one
    /// miss, such as a growth and the view that needed it, all have that miss's time.
    pub duration: Duration,
}

/// A request that a child give up memory, for [`Builder::on_recall`](crate::Builder::on_recall).
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Recall<'a> {
    /// The name of the pool that is short.
    pub asker: &'a str,
    /// How much that pool lacks, or what this child has above its floor if that is less.
    pub bytes: u64,
}

type OutOfMemoryHandler = dyn Fn(&OutOfMemory) -> bool + Send + Sync;
type ReportHandler = dyn Fn(&Report) + Send + Sync;
type RecallHandler = dyn Fn(&Recall) -> bool + Send + Sync;

#[derive(Clone, Default)]
pub(crate) struct Handlers {
    pub(crate) on_out_of_memory: Option<Arc<OutOfMemoryHandler>>,
    pub(crate) on_report: Option<Arc<ReportHandler>>,
    pub(crate) on_recall: Option<Arc<RecallHandler>>,
}

/// Shared by a pool's `Pool` and `Lane` values, and dropped with the last of them. The pool's own state has only a weak
/// reference to it: a handler may own buffers, and buffers keep that state alive, so a strong one would be a cycle.
#[derive(Default)]
pub(crate) struct Owner {
    pub(crate) handlers: Handlers,
    /// What to do once the last `Pool` and `Lane` have gone.
    pub(crate) on_drop: OnceLock<Box<dyn Fn() + Send + Sync>>,
}

impl Owner {
    pub(crate) fn new(handlers: Handlers) -> Self {
        Self { handlers, on_drop: OnceLock::new() }
    }
}

impl Drop for Owner {
    fn drop(&mut self) {
        // The buffers that the handlers own are freed first.
        self.handlers = Handlers::default();
        self.on_drop.get().inspect(|on_drop| on_drop());
    }
}
