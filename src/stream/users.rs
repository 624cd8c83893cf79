//! The streams that have used a block in one way, and where each one's uses end.

use super::{SharedSet, StreamId, StreamSet, Tick};
use crate::sync::{AtomicU64, Ordering};

/// How many streams can have an end. A wait for any other covers all that it has queued.
const ENDS: usize = if cfg!(any(loom, fuzzing)) { 2 } else { 3 };

/// An end is a tick, above the number of its stream.
const STREAM_BITS: u32 = 17;
const STREAM: u64 = (1 << STREAM_BITS) - 1;
/// Stands for [`Tick::END`], and for any tick that is too large to fit.
const OPEN: u64 = u64::MAX >> STREAM_BITS;

/// A stream's *end* is a tick behind all its uses, or [`Tick::END`] while one of them is *open*: the
/// caller has an address, and the pool does not know when the work is queued.
///
/// An entry stays with its stream until `clear`, so a stream that finds none free never gets one,
/// and cannot get an end that forgets an open use.
///
/// Every access is Relaxed. The buffer's borrows order a use with those that must follow it.
#[derive(Default)]
pub(crate) struct Users {
    streams: SharedSet,
    ends: [AtomicU64; ENDS],
}

#[inline]
fn pack(stream: StreamId, end: Tick) -> u64 {
    end.0.min(OPEN) << STREAM_BITS | u64::from(stream.0)
}

#[inline]
fn is_of(entry: u64, stream: StreamId) -> bool {
    entry != 0 && entry & STREAM == u64::from(stream.0)
}

impl Users {
    #[inline]
    pub(crate) fn streams(&self) -> StreamSet {
        self.streams.get()
    }

    /// Adds a use that ends at `end`. With `None` it is queued already, or a later call gives its end.
    #[inline(always)]
    pub(crate) fn add(&self, stream: StreamId, end: Option<Tick>) {
        self.streams.insert(stream);
        if let Some(new) = end.map(|end| pack(stream, end)) {
            self.update(stream, |old| (new > old).then_some(new));
        }
    }

    /// Starts the record with an open use by this stream. Threads may do this at once with the same
    /// stream. Nobody else takes the first entry, since every other use comes after one of these calls.
    #[inline]
    pub(crate) fn begin_open(&self, stream: StreamId) {
        self.ends[0].store(pack(stream, Tick::END), Ordering::Relaxed);
    }

    /// Ends a stream's open uses at `end`. The caller knows that all of them are queued.
    pub(crate) fn close(&self, stream: StreamId, end: Tick) {
        let has_no_entry = |old| old == 0 && self.streams().contains(stream);
        self.update(stream, |old| {
            (has_no_entry(old) || old >> STREAM_BITS == OPEN).then_some(pack(stream, end))
        });
    }

    /// Changes the stream's entry, or a free one, which is zero.
    #[inline(always)]
    fn update(&self, stream: StreamId, change: impl Fn(u64) -> Option<u64>) {
        let is_usable = |entry| entry == 0 || is_of(entry, stream);
        let change = |old| change(old).filter(|_| is_usable(old));
        self.ends.iter().any(|entry| {
            let (Ok(old) | Err(old)) =
                entry.fetch_update(Ordering::Relaxed, Ordering::Relaxed, change);
            is_usable(old)
        });
    }

    /// A stream's end, or [`Tick::START`] if it has made no use.
    #[inline(always)]
    pub(crate) fn end_of(&self, stream: StreamId) -> Tick {
        let mut entries = self.ends.iter().map(|entry| entry.load(Ordering::Relaxed));
        match entries.find(|&entry| is_of(entry, stream)).map(|entry| entry >> STREAM_BITS) {
            None if !self.streams().contains(stream) => Tick::START,
            None | Some(OPEN) => Tick::END,
            Some(end) => Tick(end),
        }
    }

    /// Forgets streams whose uses have finished.
    pub(crate) fn remove(&self, streams: StreamSet) {
        self.streams.remove(streams);
    }

    /// The caller has the whole block to itself.
    #[inline]
    pub(crate) fn clear(&self) {
        self.streams.clear();
        self.ends.iter().for_each(|entry| entry.store(0, Ordering::Relaxed));
    }
}
