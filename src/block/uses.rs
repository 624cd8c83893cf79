//! Which streams and graphs have used a block, and so what a new use must come after.
//!
//! cudarc asks for an address before it queues the work, and says nothing afterwards. So such a use
//! only notes its stream. The next use that conflicts with it, or the block's reuse, fences that
//! stream. By then the buffer's borrow has ended, and the work is queued.

use std::ops::BitOr;

use super::BlockId;
use super::bare::Cells;
use crate::stream::{SharedSet, StreamId, StreamSet, Tick, User, Users};
use crate::sync::{AtomicU64, Bits, Ordering, Word, fence};

/// How a stream, or the host, is about to use a buffer.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Access {
    /// It only reads, and so comes after earlier writes.
    Read,
    /// It may write, and so comes after all earlier uses.
    Write,
}

/// A use, as the pool needs to know it.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Intent {
    /// `None` asks for no ordering: only the block's reuse waits.
    pub(crate) access: Option<Access>,
    /// Whether the borrow covers the block. If not, another part may be written at the same time.
    pub(crate) is_whole: bool,
    pub(crate) end: End,
}

impl Intent {
    /// Whether it can go unrecorded on the block's own lane's stream. If the block is tracked later,
    /// every earlier write is taken to be queued, which only an exclusive borrow promises.
    #[inline(always)]
    pub(crate) fn may_go_unrecorded(self) -> bool {
        self.is_whole || self.access != Some(Access::Write)
    }
}

/// What follows once a use's work is queued.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum End {
    /// Nothing: the caller has a raw address.
    Unseen,
    /// cudarc synchronises the stream, if the pool does not know it and asks for that.
    Synchronized,
    /// The pool is told.
    Seen,
}

/// Names a graph. A pool counts them from one, and never uses a number twice.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct GraphId(pub(crate) u64);

#[derive(Clone, Copy)]
pub(crate) struct Flags(u64);

impl Flags {
    pub(crate) const NONE: Self = Self(0);
    /// It has been used on a stream other than its lane's.
    pub(crate) const OTHER_STREAM: Self = Self(1);
    /// It may lie on bytes that its graph also uses for a temporary, so a launch could overwrite a
    /// value that was written outside the graph. A foreign capture clears this by writing the block.
    pub(crate) const ON_SCRATCH: Self = Self(1 << 1);
    /// A foreign graph writes it.
    pub(crate) const FOREIGN_WRITE: Self = Self(1 << 2);
    /// It has been freed, and waits for streams or graphs.
    pub(crate) const QUARANTINED: Self = Self(1 << 3);
    /// It is in no heap, since it has driver memory of its own.
    pub(crate) const DEDICATED: Self = Self(1 << 4);
    pub(crate) const EXPORTABLE: Self = Self(1 << 5);
    /// Some owned graph uses it. The pool's record of launches says which.
    pub(crate) const OWNED_USE: Self = Self(1 << 6);
    /// Some owned graph writes it.
    pub(crate) const OWNED_WRITE: Self = Self(1 << 7);
    /// A stream may use it unseen until it is freed, so no write lets its streams be forgotten.
    const DECLARED: Self = Self(1 << 8);
    /// A stream that the pool does not know has read it, and has written it, inside a capture.
    const UNKNOWN_READ: Self = Self(1 << 9);
    const UNKNOWN_WRITE: Self = Self(1 << 10);
    /// It is in no heap, and shows the bytes of its parts at other addresses.
    pub(crate) const VIEW: Self = Self(1 << 11);
    /// It is a part of a view, and has no buffer of its own.
    pub(crate) const PART: Self = Self(1 << 12);
    /// It takes the driver to free it, so only the holder of the pool's lock does.
    pub(crate) const NEEDS_LOCK: Self = Self(1 << 13);
    /// It is a view that can grow, and has no guard zones.
    pub(crate) const GROWABLE: Self = Self(1 << 14);
    /// It has been freed, and is on its lane's shelf.
    pub(crate) const SHELVED: Self = Self(1 << 15);
}

impl BitOr for Flags {
    type Output = Self;

    fn bitor(self, other: Self) -> Self {
        Self(self.0 | other.0)
    }
}

/// The part of a block's record that the warm path never reads. It is empty for an untracked block.
///
/// The borrows of a buffer order its conflicting uses, and its lane's claim or list orders its free.
#[derive(Default)]
pub(crate) struct Uses {
    /// The streams that may still be reading, and writing.
    readers: Users,
    writers: Users,
    /// The readers, among the first 64 streams, that have waited for all the writers.
    ordered: AtomicU64,
    flags: Bits,
    /// The streams that have read, and written, inside a capture. These and the next six fields are
    /// written under the pool's lock.
    captured_readers: SharedSet,
    captured_writers: SharedSet,
    /// The streams on which foreign graphs that use the block may be launched.
    replayers: SharedSet,
    /// The first graph that used it, or zero, and the last.
    first_graph: Word,
    last_graph: Word,
    /// How many live graphs, other than the first, list it.
    later_graphs: Word,
    /// The owned capture that allocated it, and its place in that capture's order, or zero.
    allocated_in: Word,
    /// While it is in a queue of the quarantine: a tick later than all its uses, times 64, plus the
    /// queue's number. Otherwise zero. This and the next two belong to whoever has claimed its lane.
    queued: Word,
    /// The block in front of it in that queue.
    previous: Word,
    /// A view's first part, or the empty block.
    first_part: Word,
    /// The buffer's address, for a block that is bare or recorded, or has guard zones.
    address: Word,
    /// The number of its lane, for a block that is bare, is in no heap, or waits for a graph.
    lane: Word,
    /// The size of a block that is in no heap. Unlike the size in its record, any thread may read this.
    bytes_apart: Word,
    /// These belong to the index of bare blocks, and say nothing about this block.
    cells: Cells,
}

impl Uses {
    /// Whether it has any of these flags.
    #[inline]
    pub(crate) fn has(&self, flags: Flags) -> bool {
        self.flags.get() & flags.0 != 0
    }

    #[inline]
    pub(crate) fn insert(&self, flags: Flags) {
        self.flags.insert(flags.0);
    }

    pub(crate) fn remove(&self, flags: Flags) {
        self.flags.remove(flags.0);
    }

    /// Marks a freed block as being in quarantine.
    #[inline]
    pub(crate) fn note_quarantined(&self) {
        // The buffer is gone, so nobody else changes the flags, and a plain store will do.
        self.flags.set(self.flags.get() | Flags::QUARANTINED.0);
    }

    /// Sets the flags of a block that has no buffer and no uses. Nobody else changes those of such a block.
    #[inline]
    pub(crate) fn set_flags(&self, flags: Flags) {
        self.flags.set(flags.0);
    }

    /// Every stream that may have work on the block, apart from graphs.
    #[inline]
    pub(crate) fn streams(&self) -> StreamSet {
        self.readers.streams() | self.writers.streams()
    }

    /// Adds a use that ends at `end`. With `None`, a later call gives its end.
    #[inline]
    pub(crate) fn add(&self, access: Access, stream: StreamId, end: Option<Tick>) {
        if access == Access::Read {
            return self.readers.add(stream, end);
        }
        self.writers.add(stream, end);
        // Relaxed: no reader lists itself while a part of the buffer is borrowed for writing.
        self.ordered.store(0, Ordering::Relaxed);
    }

    /// Adds a write whose end the pool will not see.
    pub(crate) fn add_writer(&self, stream: StreamId) {
        self.add(Access::Write, stream, Some(Tick::END));
    }

    /// Starts the record of a block on which its lane's stream may have work queued. Its writes are
    /// queued by now, and end at `end` if the caller gives one. Two readers may do this at once, and a
    /// third may have yet to queue its work there.
    #[inline]
    pub(crate) fn begin_on(&self, home: StreamId, end: Option<Tick>) {
        self.writers.add(home, end);
        self.readers.begin_open(home);
    }

    #[inline]
    fn clear_streams(&self) {
        self.readers.clear();
        self.writers.clear();
        // Relaxed: the caller has the whole block to itself.
        self.ordered.store(0, Ordering::Relaxed);
    }

    #[inline]
    pub(crate) fn clear(&self) {
        self.clear_streams();
        self.clear_graphs();
        self.flags.set(0);
        self.allocated_in.set(0);
    }

    /// Whether nothing but its streams keeps the block tracked.
    pub(crate) fn has_only_streams(&self) -> bool {
        !self.has_graphs() && !self.has(Flags(!Flags::OTHER_STREAM.0))
    }

    /// Whether it is a view that only its lane's stream has used. Its parts are free as soon as it is.
    #[inline]
    pub(crate) fn is_view_at_home(&self) -> bool {
        self.flags.get() & !Flags::GROWABLE.0 == Flags::VIEW.0 && !self.has_graphs()
    }

    /// The streams that a use must come after, outside a capture or in a graph's launch.
    #[inline]
    pub(crate) fn conflicts(&self, access: Option<Access>, user: User) -> StreamSet {
        // Acquire: pairs with the Release in `note`, so that thread's wait is already queued.
        let is_ordered = |bit| self.ordered.load(Ordering::Acquire) & bit != 0;
        match access {
            None => StreamSet::EMPTY,
            Some(Access::Write) => self.streams() | self.replayers.get(),
            _ if self.has(Flags::FOREIGN_WRITE) => self.writers.streams() | self.replayers.get(),
            _ if user.known().and_then(StreamId::exact_bit).is_some_and(is_ordered) => {
                StreamSet::EMPTY
            }
            _ => self.writers.streams(),
        }
    }

    /// Where the uses of one of those streams end, as far as they conflict with `access`.
    #[inline]
    pub(crate) fn end_of(&self, stream: StreamId, access: Access) -> Tick {
        let may_replay = self.replayers.get().contains(stream);
        match access {
            Access::Write if may_replay => Tick::END,
            Access::Write => self.writers.end_of(stream).max(self.readers.end_of(stream)),
            Access::Read if may_replay && self.has(Flags::FOREIGN_WRITE) => Tick::END,
            Access::Read => self.writers.end_of(stream),
        }
    }

    /// Ends a stream's open uses that conflict with `access`. The caller knows that they are queued.
    pub(crate) fn close(&self, access: Access, stream: StreamId, end: Tick) {
        self.writers.close(stream, end);
        if access == Access::Write && !self.has(Flags::DECLARED) {
            self.readers.close(stream, end);
        }
    }

    pub(crate) fn conflicts_with_owned(&self, access: Access) -> bool {
        self.has(if access == Access::Write { Flags::OWNED_USE } else { Flags::OWNED_WRITE })
    }

    /// Adds a use outside a capture, which has been ordered after its conflicts.
    #[inline]
    pub(crate) fn note(&self, intent: Intent, user: User) {
        let Some(stream) = user.fenced_by() else { return };
        let end = (intent.end != End::Seen).then_some(Tick::END);
        if intent.access == Some(Access::Write) {
            if intent.is_whole && !self.has(Flags::DECLARED) {
                self.clear_streams();
            }
            return self.add(Access::Write, stream, end);
        }
        self.readers.add(stream, end);
        if intent.access.is_none() {
            self.insert(Flags::DECLARED);
        } else if let Some(bit) = user.known().and_then(StreamId::exact_bit).filter(|_| intent.is_whole)
            // Relaxed: this only spares the cache line a write.
            && self.ordered.load(Ordering::Relaxed) & bit == 0
        {
            // Release: pairs with the Acquire in `conflicts`.
            self.ordered.fetch_or(bit, Ordering::Release);
        }
    }

    /// Forgets the streams whose work the host has waited for, before this access of its own.
    pub(crate) fn note_host(&self, access: Access, finished: StreamSet) {
        // AcqRel: pairs with this fence on another thread. A reader that finds the writers already
        // forgotten is then behind the wait of the one that forgot them.
        fence(Ordering::AcqRel);
        match access {
            Access::Read => self.writers.remove(finished),
            Access::Write if self.has(Flags::DECLARED) => {}
            Access::Write => self.clear_streams(),
        }
    }

    /// The streams that a use inside a capture must come after, and whether an unknown one too.
    pub(crate) fn captured_conflicts(&self, access: Option<Access>) -> (StreamSet, bool) {
        match access {
            None => (StreamSet::EMPTY, false),
            Some(Access::Read) => (self.captured_writers.get(), self.has(Flags::UNKNOWN_WRITE)),
            Some(Access::Write) => (
                self.captured_readers.get() | self.captured_writers.get(),
                self.has(Flags::UNKNOWN_READ | Flags::UNKNOWN_WRITE),
            ),
        }
    }

    pub(crate) fn note_captured(&self, access: Option<Access>, user: User) {
        match (user.known(), access) {
            (Some(stream), Some(Access::Write)) => self.captured_writers.insert(stream),
            (Some(stream), _) => self.captured_readers.insert(stream),
            (None, Some(Access::Write)) => self.insert(Flags::UNKNOWN_WRITE),
            (None, _) => self.insert(Flags::UNKNOWN_READ),
        }
    }

    pub(crate) fn replayers(&self) -> StreamSet {
        self.replayers.get()
    }

    pub(crate) fn add_replayers(&self, streams: StreamSet) {
        self.replayers.insert(streams);
    }

    /// Whether any graph has used it. That graph may be gone.
    #[inline]
    pub(crate) fn has_graphs(&self) -> bool {
        self.first_graph.get() != 0
    }

    /// The first graph that used it, the last, and how many live ones other than the first list it.
    pub(crate) fn graphs(&self) -> Option<(GraphId, GraphId, u64)> {
        let (first, last) = (GraphId(self.first_graph.get()), GraphId(self.last_graph.get()));
        self.has_graphs().then(|| (first, last, self.later_graphs.get()))
    }

    pub(crate) fn add_graph(&self, graph: GraphId) {
        if self.has_graphs() {
            self.later_graphs.add(1)
        } else {
            self.first_graph.set(graph.0)
        }
        self.last_graph.set(graph.0);
    }

    pub(crate) fn remove_later_graph(&self) {
        self.later_graphs.subtract(1);
    }

    /// Forgets its graphs, which are gone or done with it.
    #[inline]
    pub(crate) fn clear_graphs(&self) {
        if self.has_graphs() {
            self.first_graph.set(0);
            self.captured_readers.clear();
            self.captured_writers.clear();
            self.replayers.clear();
            self.remove(Flags::FOREIGN_WRITE | Flags::UNKNOWN_READ | Flags::UNKNOWN_WRITE);
        }
    }

    pub(crate) fn set_allocated_in(&self, graph: GraphId, place: u32) {
        self.allocated_in.set(graph.0 << 32 | u64::from(place));
    }

    /// Its place in the order of a graph's allocations, if that graph's capture allocated it.
    pub(crate) fn place_in(&self, graph: GraphId) -> Option<u32> {
        let allocated_in = self.allocated_in.get();
        (allocated_in >> 32 == graph.0 << 32 >> 32).then_some(allocated_in as u32)
    }

    /// Its queue in the quarantine, and a tick later than all its uses.
    #[inline]
    pub(crate) fn queued(&self) -> Option<(usize, Tick)> {
        let word = self.queued.get();
        (word != 0).then(|| (word as usize % 64, Tick::from_number(word / 64)))
    }

    #[inline]
    pub(crate) fn set_queued(&self, queued: Option<(usize, Tick)>) {
        self.queued.set(queued.map_or(0, |(queue, tick)| tick.number() * 64 + queue as u64));
    }

    #[inline]
    pub(super) fn previous(&self) -> u32 {
        self.previous.get() as u32
    }

    #[inline]
    pub(super) fn set_previous(&self, index: u32) {
        self.previous.set(index.into());
    }

    pub(super) fn first_part(&self) -> BlockId {
        BlockId(self.first_part.get() as u32)
    }

    pub(super) fn set_first_part(&self, part: BlockId) {
        self.first_part.set(part.0.into());
    }

    pub(crate) fn address(&self) -> u64 {
        self.address.get()
    }

    pub(crate) fn set_address(&self, address: u64) {
        self.address.set(address);
    }

    pub(crate) fn lane_number(&self) -> u32 {
        self.lane.get() as u32
    }

    pub(crate) fn set_lane_number(&self, lane: u32) {
        self.lane.set(lane.into());
    }

    pub(crate) fn bytes_apart(&self) -> u64 {
        self.bytes_apart.get()
    }

    pub(super) fn set_bytes_apart(&self, bytes: u64) {
        self.bytes_apart.set(bytes);
    }

    pub(super) fn cells(&self) -> &Cells {
        &self.cells
    }
}
