//! Making traffic that never repeats out of one recording.

use super::{Action, Event, Kind, Origin, Stack, Trace};

impl Trace {
    /// The rounds of [`fresh`](Self::fresh).
    pub const FRESH_ROUNDS: u64 = 24;

    /// Traffic that never repeats: all sizes of a round are scaled by one seeded factor from 0.8 to 1.
    pub fn fresh(&self) -> Self {
        let mut random = fastrand::Rng::with_seed(1);
        self.varied((0..Self::FRESH_ROUNDS).map(|_| 0.8 + 0.2 * random.f64()))
    }

    /// A longer trace, for tests and benchmarks. The blocks that this one never frees, such as
    /// weights, are allocated once. The rest is played once for each of `scales`, with every size
    /// multiplied by it.
    pub fn varied(&self, scales: impl IntoIterator<Item = f64>) -> Self {
        let mut last_allocations = vec![None; self.max_live_blocks];
        for (position, event) in self.events.iter().enumerate() {
            last_allocations[event.block as usize] =
                (event.action == Action::Allocate).then_some(position);
        }
        let is_kept = |&(position, event): &(usize, &Event)| {
            last_allocations[event.block as usize] == Some(position)
        };
        let played = self.events.iter().enumerate().filter(|(_, event)| event.is_played());
        let (kept, round): (Vec<_>, Vec<_>) = played.partition(is_kept);
        let with_new_id = |(block, (_, event)): (usize, &(usize, &Event))| Event {
            block: block as u32,
            kind: Kind::Buffer,
            ..**event
        };
        let mut events: Vec<_> = (self.max_live_blocks..).zip(&kept).map(with_new_id).collect();
        for scale in scales {
            let scaled = |event: &Event| Event {
                bytes: ((event.bytes as f64 * scale) as u64).max(1),
                kind: Kind::Buffer,
                ..*event
            };
            events.extend(round.iter().map(|(_, event)| scaled(event)));
        }
        let allocations = events.iter().filter(|event| event.action == Action::Allocate).count();
        let mut varied = Self {
            origins: vec![Origin { address: 0, stack: 0 }; allocations],
            streams: self.streams.clone(),
            stacks: vec![Stack::default()],
            frames: vec![String::new()],
            has_history: true,
            rows: events.len() as u64,
            max_live_blocks: self.max_live_blocks + kept.len(),
            events,
            ..Self::default()
        };
        varied.find_peaks();
        varied
    }
}
