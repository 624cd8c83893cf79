//! One physical allocation: its bytes, and who used them last.

use std::hash::{DefaultHasher, Hasher};
use std::ops::Range;
use std::sync::Arc;

use super::clock::{Clock, Stamp};
use super::ranges::Runs;
use crate::driver::Backing;

/// What new memory holds. It is not zero, so that a missing fill shows.
const JUNK: u8 = 0xCD;

/// A run of bytes that costs nothing to slice.
#[derive(Clone)]
pub(super) enum Bytes {
    Repeated(u8),
    /// The byte at offset `n` is `data[n - origin]`, in wrapping arithmetic.
    Data {
        data: Arc<[u8]>,
        origin: u64,
    },
}

impl Bytes {
    /// The bytes of a run, of which a repeated one is given once.
    fn values(&self, range: &Range<u64>) -> &[u8] {
        match self {
            Self::Repeated(value) => std::slice::from_ref(value),
            Self::Data { data, origin } => slice(data, *origin, range),
        }
    }

    /// The same bytes, with what was at `from` now at `to`.
    fn moved(&self, from: u64, to: u64) -> Self {
        let mut bytes = self.clone();
        if let Self::Data { origin, .. } = &mut bytes {
            *origin = origin.wrapping_add(to).wrapping_sub(from);
        }
        bytes
    }
}

/// Bytes in transit, as runs that follow one another from offset 0.
#[derive(Clone, Default)]
pub(super) struct Content(Vec<(Range<u64>, Bytes)>);

impl Content {
    pub fn repeated(value: u8, bytes: u64) -> Self {
        Self(vec![(0..bytes, Bytes::Repeated(value))])
    }

    pub fn of(data: &[u8]) -> Self {
        Self(vec![(0..data.len() as u64, Bytes::Data { data: data.into(), origin: 0 })])
    }

    pub fn to_vec(&self) -> Vec<u8> {
        let mut all = Vec::new();
        for (range, bytes) in &self.0 {
            match bytes {
                Bytes::Repeated(value) => all.resize(range.end as usize, *value),
                Bytes::Data { data, origin } => all.extend(slice(data, *origin, range)),
            }
        }
        all
    }

    /// A hash of each place where the value changes, so that equal bytes get equal sums however they are cut into runs.
    pub fn checksum(&self) -> u128 {
        let (mut hasher, mut last) = (DefaultHasher::new(), None);
        for (range, bytes) in &self.0 {
            for (offset, &value) in (range.start..).zip(bytes.values(range)) {
                if last.replace(value) != Some(value) {
                    hasher.write_u64(offset << 8 | u64::from(value));
                }
            }
        }
        hasher.finish().into()
    }

    /// A byte that differs from `expected`.
    pub fn other_than(&self, expected: u8) -> Option<u8> {
        self.0.iter().find_map(|(range, bytes)| {
            bytes.values(range).iter().copied().find(|&value| value != expected)
        })
    }
}

fn slice<'a>(data: &'a [u8], origin: u64, range: &Range<u64>) -> &'a [u8] {
    &data[range.start.wrapping_sub(origin) as usize..range.end.wrapping_sub(origin) as usize]
}

#[derive(Clone, Default)]
struct History {
    write: Option<Stamp>,
    /// The reads since `write`.
    reads: Clock,
}

pub(super) struct Block {
    pub backing: Backing,
    pub device: u32,
    pub bytes: u64,
    /// Its handle and its mappings. The memory goes with the last.
    pub holders: u32,
    content: Runs<Bytes>,
    history: Runs<History>,
}

impl Block {
    pub fn new(backing: Backing, device: u32, bytes: u64) -> Self {
        let (content, history) = (Runs::new(Bytes::Repeated(JUNK)), Runs::new(History::default()));
        Self { backing, device, bytes, holders: 1, content, history }
    }

    /// Appends the bytes of `range` to `content`.
    pub fn load(&self, range: Range<u64>, content: &mut Content) {
        for (run, bytes) in self.content.get(range) {
            let start = content.0.last().map_or(0, |(last, _)| last.end);
            content.0.push((start..start + (run.end - run.start), bytes.moved(run.start, start)));
        }
    }

    /// Fills `range` from `content`, less its first `skip_bytes`.
    pub fn store(&mut self, range: Range<u64>, content: &Content, skip_bytes: u64) {
        let end = skip_bytes + (range.end - range.start);
        let first = content.0.partition_point(|(run, _)| run.end <= skip_bytes);
        let place = |offset: u64| offset.clamp(skip_bytes, end) - skip_bytes + range.start;
        for (run, bytes) in content.0[first..].iter().take_while(|(run, _)| run.start < end) {
            self.content
                .set(place(run.start)..place(run.end), bytes.moved(skip_bytes, range.start));
        }
    }

    /// Notes a use by `user`, or by the host for `None`. Returns an earlier use that conflicts with
    /// it and is not `ordered` before it.
    pub fn note_use(
        &mut self,
        range: Range<u64>,
        writes: bool,
        user: Option<Stamp>,
        ordered: impl Fn(Stamp) -> bool,
    ) -> Option<Stamp> {
        let rival = self.history.get(range.clone()).find_map(|(_, history)| {
            let reads = history.reads.stamps().filter(|_| writes);
            history.write.into_iter().chain(reads).find(|&stamp| !ordered(stamp))
        });
        if writes {
            self.history.set(range, History { write: user, reads: Clock::default() });
        } else if let Some(user) = user {
            for history in self.history.values_mut(range) {
                // Whatever follows this read also follows the reads before it.
                history.reads.retain(|stamp| !ordered(stamp));
                history.reads.add(user);
            }
        }
        rival
    }
}
