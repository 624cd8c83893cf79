//! What a pool has needed so far, and whether its streams keep up.

use super::Tuning;

/// After a look that finds a stream busy, so many looks must find all streams idle before they count as idle.
const IDLE_LOOKS: u32 = 64;

#[derive(Default)]
pub(crate) struct Demand {
    /// The most that has been live, in quarantine, held by keepers or asked for at one miss, since the last trim.
    peak_bytes: u64,
    /// How many of the [`IDLE_LOOKS`] are still to come.
    looks_until_idle: u32,
}

impl Demand {
    pub(crate) fn note_needed(&mut self, bytes: u64) {
        self.peak_bytes = self.peak_bytes.max(bytes);
    }

    /// A trim has left the pool with `bytes`.
    pub(crate) fn note_trim(&mut self, bytes: u64) {
        self.peak_bytes = self.peak_bytes.min(bytes);
    }

    pub(super) fn peak_bytes(&self) -> u64 {
        self.peak_bytes
    }

    /// Notes whether the other streams had finished with all the unowned memory when a miss looked.
    pub(crate) fn note_look(&mut self, was_idle: bool) {
        self.looks_until_idle =
            if was_idle { self.looks_until_idle.saturating_sub(1) } else { IDLE_LOOKS };
    }

    /// Whether each stream has lately finished its work by the time that another lane wants its memory.
    pub(super) fn are_streams_idle(&self) -> bool {
        self.looks_until_idle == 0
    }

    /// How far a pool of pages with no budget grows for want of a hole: 1.1 times its peak demand.
    ///
    /// For example, a pool has needed 1,000 MiB at most, and holds 1,100 MiB with 300 MiB free in small
    /// holes. Growing for a request of 200 MiB would pass the ceiling of 1,132 MiB, so the request gets
    /// a view of the free pages instead. A block for large pages may pass the ceiling (`plan.rs`).
    pub(super) fn ceiling_bytes(&self, tuning: Tuning) -> u64 {
        self.peak_bytes / 10 * 11 + tuning.slack_bytes()
    }

    /// The same for a pool of segments: 1.5 times its peak demand. Such a pool can have no views, so
    /// past its ceiling it gives back its free segments before it grows.
    pub(super) fn segment_ceiling_bytes(&self, tuning: Tuning) -> u64 {
        (self.peak_bytes / 2 * 3).max(self.peak_bytes + tuning.slack_bytes())
    }
}
