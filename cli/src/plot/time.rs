//! Time is counted in *slots*. Slot 0 is the state before the recording, and slot `n + 1` the state
//! after the event with the number `n`.

use crate::trace::Trace;

/// The first slot that shows what happened at, or just before, the event with this number.
pub(super) fn slot(number: Option<usize>) -> usize {
    number.map_or(0, |number| number + 1)
}

pub(super) fn slots(trace: &Trace) -> usize {
    1 + trace.events[trace.prelude..].iter().filter(|event| event.is_buffer()).count()
}
