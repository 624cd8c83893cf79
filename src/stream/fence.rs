//! Names for streams, for sets of them, and for a point in one's work.

use std::ops::BitOr;

use super::Tick;
use crate::sync::Bits;

/// A stream that the pool knows: its place in the pool's table.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct StreamId(pub(super) u32);

impl StreamId {
    /// The legacy default stream, whose fences also cover every thread's per-thread stream.
    pub(crate) const LEGACY: Self = Self(0);

    /// Its bit in a set, if it is the first of the streams that have that bit.
    pub(crate) fn exact_bit(self) -> Option<u64> {
        1u64.checked_shl(self.0)
    }
}

/// A set of streams in one word. Past 64 they share bits, and a set then stands for all the sharers.
#[derive(Clone, Copy, Default, PartialEq, Eq)]
pub(crate) struct StreamSet(pub(super) u64);

impl StreamSet {
    pub(crate) const EMPTY: Self = Self(0);

    pub(crate) fn is_empty(self) -> bool {
        self.0 == 0
    }

    /// The set whose only bit is this one.
    pub(crate) fn of_bit(bit: usize) -> Self {
        Self(1 << bit)
    }

    /// Whether it may stand for this stream.
    #[inline]
    pub(crate) fn contains(self, stream: StreamId) -> bool {
        self.0 & Self::from(stream).0 != 0
    }

    pub(crate) fn has_bit(self, bit: usize) -> bool {
        self.0 >> bit & 1 != 0
    }

    /// The numbers of its bits.
    pub(crate) fn bits(self) -> impl Iterator<Item = usize> {
        let rest = std::iter::successors(Some(self.0), |bits| Some(bits & bits.wrapping_sub(1)));
        rest.take_while(|&bits| bits != 0).map(|bits| bits.trailing_zeros() as usize)
    }

    pub(crate) fn without(self, others: impl Into<Self>) -> Self {
        Self(self.0 & !others.into().0)
    }
}

impl From<StreamId> for StreamSet {
    fn from(stream: StreamId) -> Self {
        Self(1 << (stream.0 % 64))
    }
}

impl From<Option<StreamId>> for StreamSet {
    #[inline]
    fn from(stream: Option<StreamId>) -> Self {
        stream.map_or(Self::EMPTY, Self::from)
    }
}

impl<T: Into<Self>> BitOr<T> for StreamSet {
    type Output = Self;

    fn bitor(self, others: T) -> Self {
        Self(self.0 | others.into().0)
    }
}

/// A [`StreamSet`] that several threads may change at once. It orders nothing.
#[derive(Default)]
pub(crate) struct SharedSet(Bits);

impl SharedSet {
    #[inline]
    pub(crate) fn get(&self) -> StreamSet {
        StreamSet(self.0.get())
    }

    #[inline]
    pub(crate) fn insert(&self, streams: impl Into<StreamSet>) {
        self.0.insert(streams.into().0);
    }

    pub(crate) fn remove(&self, streams: StreamSet) {
        self.0.remove(streams.0);
    }

    #[inline]
    pub(crate) fn clear(&self) {
        self.0.set(0);
    }
}

/// All the work that was queued on a stream before a tick.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Fence {
    pub(crate) stream: StreamId,
    pub(crate) tick: Tick,
}

impl Fence {
    /// The fence behind no work at all.
    pub(crate) const PASSED: Self = Self { stream: StreamId::LEGACY, tick: Tick::START };
}

/// What one poll must ask about: some streams, and the latest tick that matters.
#[derive(Clone, Copy)]
pub(crate) struct Awaited {
    pub(crate) streams: StreamSet,
    pub(crate) tick: Tick,
}

impl Awaited {
    pub(crate) const NOTHING: Self = Self { streams: StreamSet::EMPTY, tick: Tick::START };

    pub(crate) fn and(self, other: impl Into<Self>) -> Self {
        match other.into() {
            Self { streams, .. } if streams.is_empty() => self,
            Self { streams, tick } => {
                Self { streams: self.streams | streams, tick: self.tick.max(tick) }
            }
        }
    }
}

impl From<Fence> for Awaited {
    fn from(fence: Fence) -> Self {
        Self { streams: fence.stream.into(), tick: fence.tick }
    }
}

/// How far a fence's work has got.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Progress {
    Finished,
    /// An event stands behind the work, and another stream can wait for it.
    Queued,
    /// No event can be recorded: just now, because of a capture, or ever, because the stream is lost.
    Unfenceable,
}
