//! How large a new segment is, and when free segments go back to the driver first.
//!
//! No block spans two segments, so a free segment is of no use to a larger request. For example, a
//! staging buffer is 600 MiB at first and 1 MiB larger each time. A new segment for each would pin all the
//! host's memory. Instead the second request, which would take the pool past its ceiling, gives the first
//! segment back and gets one of 678 MiB. That segment serves the next 77 requests.

use super::pages::whole_bytes;
use super::{FreeMap, Plan, Reach, Request, Terms};
use crate::block::ALIGN;

/// The least segment that holds the block wherever it lands.
pub(super) fn padded_bytes(request: &Request) -> u64 {
    request.bytes + (request.align - ALIGN)
}

/// A new segment, if the budget has room for one. Segments cannot merge, so they grow with the pool.
pub(super) fn segment(request: &Request, terms: &Terms) -> Option<Plan> {
    let (least_bytes, room_bytes, step) =
        (padded_bytes(request), terms.budget.room_bytes(), terms.tuning.step_bytes);
    let most_bytes = (terms.budget.limit_bytes() / 96)
        .clamp(16 * step, 256 * step)
        .min(terms.tuning.most_segment_bytes);
    let usual_bytes = (terms.budget.reserved_bytes() / 8).clamp(step, most_bytes);
    // A small segment is rounded up, and so is one that replaces others, for sizes that creep upward.
    let rounded_bytes = if least_bytes <= terms.tuning.slack_bytes() {
        least_bytes.next_power_of_two()
    } else if terms.has_ceiling && terms.budget.changes().trimmed_bytes > 0 {
        least_bytes + least_bytes / 8
    } else {
        least_bytes
    };
    let bytes = rounded_bytes.max(usual_bytes).next_multiple_of(step).min(room_bytes);
    (room_bytes >= least_bytes).then_some(Plan::Segment { bytes, least_bytes })
}

/// As `segment`, but a pool past its ceiling first returns its outgrown segments to the driver. Free
/// memory that a sweep has left to another lane stays with that lane. The driver's free waits for the
/// device, so the pool returns segments only if they add up to [`slack_bytes`](super::Tuning::slack_bytes).
pub(super) fn exchange_segments(request: &Request, map: &FreeMap, terms: &Terms) -> Option<Plan> {
    let Terms { budget, demand, tuning, .. } = *terms;
    let plan @ Plan::Segment { bytes, .. } = segment(request, terms)? else { return None };
    let is_past_ceiling = terms.has_ceiling
        && !request.is_optional
        && budget.reserved_bytes() + bytes > demand.segment_ceiling_bytes(tuning);
    Some(match request.reach {
        _ if !is_past_ceiling => plan,
        Reach::Outgrown if whole_bytes(map, terms.pages) < tuning.slack_bytes() => plan,
        Reach::Outgrown => Plan::Release { level_bytes: 0 },
        _ => Plan::Look(Request { reach: Reach::Outgrown, ..*request }),
    })
}
