//! Marking where a use ends, and asking whether it has.

use std::sync::atomic::Ordering::Relaxed;

use super::{World, note};
use crate::input::Input;

impl World {
    /// Often the stream is held afterwards, so that the mark is all that others may wait for.
    pub(super) fn mark(&mut self, input: &mut Input) {
        let Some((index, stream)) = self.pick_use(input) else { return };
        if input.one_in(2) {
            self.write(index, stream);
        }
        note!(self, "mark tag {} on stream {stream}", self.items[index].history.tag);
        let result = self.items[index].view_mut().mark(&self.streams[stream]);
        self.expect(result, |_| false);
        if input.one_in(4) && self.is_eager(stream) {
            self.gates.push(self.streams[stream].hold());
        }
    }

    /// A buffer that is said to be ready is read with no wait, which the device judges.
    pub(super) fn poll(&mut self, input: &mut Input) {
        let Some((index, _)) = self.pick_use(input) else { return };
        let must_be_ready = input.one_in(4) && self.settle();
        let item = &self.items[index];
        // The pool does not see replays.
        let are_replays_over = item.history.edges.replays.try_synchronize();
        let Some(is_ready) = self.expect(item.view().is_ready(), |_| false) else { return };
        note!(self, "poll tag {}: {is_ready}", item.history.tag);
        assert!(is_ready || !must_be_ready || self.has_fault_struck(), "it is never ready");
        if is_ready
            && are_replays_over
            && !self.is_asleep(item.member)
            && !item.history.is_fleeting.load(Relaxed)
        {
            let written_bytes = item.history.written_bytes.load(Relaxed);
            self.probe.check(item.printed_address(), written_bytes, item.history.tag);
            self.probe.synchronize();
        }
    }
}
