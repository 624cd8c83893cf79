//! Lengthening a heap that is too short for the buffers that pass through its quarantine.
//!
//! A lane records an event for its freed, tracked blocks as soon as they are as large as its best hole.
//! For example, a heap of 2 MiB serves buffers of 1 MiB that a second stream reads. Each free leaves no
//! larger hole, so each buffer costs an event. With a heap of 32 MiB, one event answers for 16 buffers.

use super::{Goal, Heuristic, Request, Tuning};
use crate::block::ALIGN;
use crate::lane::Batch;

/// The blocks that one event should answer for, for the driver's calls to cost little.
const FULL_BATCH: u64 = 16;
/// The short batches in a row after which a heap is lengthened.
const SHORT_BATCHES: u64 = 16;

/// The size of the batches that a lane fences.
#[derive(Default)]
pub(crate) struct Pace {
    short_batches: u64,
    /// How many lengthenings in a row have added nothing. Each doubles the wait for the next.
    futile: u32,
}

impl Pace {
    /// After many batches in a row of only a few small blocks each, this returns a request for a
    /// hole of four such batches, in the heap that those blocks come from.
    pub(crate) fn note_batch(&mut self, batch: Batch, tuning: Tuning) -> Option<Request> {
        let Batch { blocks, bytes } = batch;
        let most_bytes = FULL_BATCH * tuning.step_bytes;
        let is_short = (1..FULL_BATCH).contains(&blocks) && bytes <= blocks * tuning.step_bytes;
        let patience = SHORT_BATCHES << self.futile;
        self.short_batches = if is_short { self.short_batches % patience + 1 } else { 0 };
        let is_due = self.short_batches == patience && 2 * bytes < most_bytes;
        (is_due && tuning.heuristics.has(Heuristic::Pace)).then(|| {
            let hole = Request::hole((4 * bytes).min(most_bytes), ALIGN, tuning).optional();
            Request { goal: Goal::Hole(tuning.class_of(bytes / blocks)), ..hole }
        })
    }

    pub(crate) fn note_lengthening(&mut self, has_added: bool) {
        *self =
            Self { short_batches: 0, futile: if has_added { 0 } else { 32.min(self.futile + 1) } };
    }
}
