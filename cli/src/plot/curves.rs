//! The live and reserved bytes over time, thinned so that every peak is kept.

use serde_json::{Value, json};

use super::time::{slot, slots};
use crate::replay::Placement;
use crate::trace::{Event, Trace};

/// The most steps in a curve. Each shows the highest value among its slots.
const MAX_STEPS: usize = 10_000;

pub struct Curves<'a> {
    trace: &'a Trace,
    slots: usize,
    step_slots: usize,
}

impl<'a> Curves<'a> {
    pub fn of(trace: &'a Trace) -> Self {
        let slots = slots(trace);
        Self { trace, slots, step_slots: slots.div_ceil(MAX_STEPS) }
    }

    pub fn describe(&self, placement: &Placement) -> Value {
        let trace = self.trace;
        let mut numbers = trace.numbered().map(|(number, _)| number).enumerate();
        let reserved = placement.reserved.iter().filter_map(|&(event, bytes)| {
            numbers.find(|&(index, _)| index == event).map(|(_, number)| (number, bytes))
        });
        json!({
            "stepSlots": self.step_slots,
            "live": self.steps(trace.sums(Event::is_buffer)),
            "needed": self.steps(trace.sums(Event::is_played).take_while(|_| trace.has_graphs())),
            "reserved": self.steps(reserved.take_while(|_| trace.has_history)),
            "recorded": self.steps(trace.recorded_reserved()),
        })
    }

    /// Thins a value's changes, each with its event's number, to `[slot, bytes]` steps.
    fn steps(&self, changes: impl Iterator<Item = (Option<usize>, u64)>) -> Vec<(usize, u64)> {
        let (width, mut steps, mut latest) = (self.step_slots, Vec::<(usize, u64)>::new(), 0);
        for (number, bytes) in changes {
            let slot = slot(number).min(self.slots - 1);
            let start = slot / width * width;
            let most = if slot > start { bytes.max(latest) } else { bytes };
            match steps.last_mut() {
                Some(step) if step.0 == start => step.1 = step.1.max(bytes),
                Some(&mut (last, _)) if last + width < start => {
                    steps.extend([(last + width, latest), (start, most)]);
                }
                _ => steps.push((start, most)),
            }
            latest = bytes;
        }
        let last = steps.last().map(|&(last, _)| (last + width, latest));
        steps.extend(last.filter(|&(start, _)| start < self.slots));
        steps.dedup_by_key(|step| step.1);
        steps
    }
}
