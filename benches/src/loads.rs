//! Generated loads that the recorded traces lack. Each is seeded, so every contestant gets the same events.

use cupool::{GIB, KIB, MIB};
use cupool_cli::trace::{Action, Event, Kind};
use fastrand::Rng;

use crate::workload::Workload;

/// A size whose logarithm is uniform.
pub(crate) fn size_between(random: &mut Rng, least_bytes: u64, most_bytes: u64) -> u64 {
    (least_bytes as f64 * (most_bytes as f64 / least_bytes as f64).powf(random.f64())) as u64
}

/// Writes a load's events, and keeps count of what is live.
struct Script {
    random: Rng,
    events: Vec<Event>,
    /// The allocation of each block number that is in use.
    live: Vec<Option<Event>>,
    live_bytes: u64,
    peak_bytes: u64,
}

impl Script {
    fn allocate(&mut self, bytes: u64, stream: u16) -> usize {
        let block = self.live.iter().position(Option::is_none).unwrap_or(self.live.len());
        self.live.resize(self.live.len().max(block + 1), None);
        let (action, kind) = (Action::Allocate, Kind::Buffer);
        self.events.push(*self.live[block].insert(Event {
            bytes,
            block: block as u32,
            stream,
            action,
            kind,
        }));
        self.live_bytes += bytes;
        self.peak_bytes = self.peak_bytes.max(self.live_bytes);
        block
    }

    fn free(&mut self, block: usize) {
        if let Some(event) = self.live[block].take() {
            self.live_bytes -= event.bytes;
            self.events.push(Event { action: Action::Free, ..event });
        }
    }

    /// 24 GiB in blocks of 4 to 32 MiB. Half of them are freed, and blocks of 256 MiB take their place.
    fn thinned(&mut self) {
        while self.live_bytes < 24 * GIB {
            let bytes = size_between(&mut self.random, 4 * MIB, 32 * MIB);
            self.allocate(bytes, 0);
        }
        for block in 0..self.live.len() {
            if self.random.bool() {
                self.free(block);
            }
        }
        while self.live_bytes + 256 * MIB <= 24 * GIB {
            self.allocate(256 * MIB, 0);
        }
    }

    /// The same, on the memory of one buffer.
    fn reused(&mut self) {
        let buffer = self.allocate(24 * GIB, 0);
        self.free(buffer);
        self.thinned();
    }

    /// Ten blocks of 4 GiB, beside 1,000 holes of 3 MiB.
    fn holes(&mut self) {
        (0..2000).for_each(|_| _ = self.allocate(3 * MIB, 0));
        (0..2000).step_by(2).for_each(|block| self.free(block));
        (0..10).for_each(|_| _ = self.allocate(4 * GIB, 0));
    }

    /// One block at a time, from 600 MiB, and 4 MiB larger each time.
    fn creep(&mut self) {
        for step in 0..50 {
            let block = self.allocate((600 + 4 * step) * MIB, 0);
            self.free(block);
        }
    }

    /// 200 live blocks of 1 KiB to 64 MiB, each on a random one of eight streams.
    fn streams(&mut self) {
        for number in 0..20_000 {
            let (bytes, stream) =
                (size_between(&mut self.random, KIB, 64 * MIB), self.random.u16(..8));
            self.allocate(bytes, stream);
            if number >= 200 {
                let block = self.random.usize(..self.live.len());
                self.free(block);
            }
        }
    }
}

fn generate(name: &str, write: fn(&mut Script)) -> Workload {
    let (random, events, live) = (Rng::with_seed(1), Vec::new(), Vec::new());
    let mut script = Script { random, events, live, live_bytes: 0, peak_bytes: 0 };
    write(&mut script);
    (0..script.live.len()).for_each(|block| script.free(block));
    Workload {
        name: name.into(),
        slots: script.live.len(),
        streams: script.events.iter().map(|event| usize::from(event.stream) + 1).max().unwrap_or(0),
        events: script.events,
        peak_live_bytes: script.peak_bytes,
        torch_budget_bytes: 0,
    }
}

/// Every load.
pub fn all() -> Vec<Workload> {
    vec![
        generate("thinned", Script::thinned),
        generate("reused", Script::reused),
        generate("holes", Script::holes),
        generate("creep", Script::creep),
        generate("streams", Script::streams),
    ]
}
