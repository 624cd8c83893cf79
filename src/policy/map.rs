//! A map of the free memory that one recipient may have.
//!
//! The map lists *pieces*, each with its source, and joins pieces that touch into *spans*. For example,
//! a hole of the recipient's at 0 to 4 MiB and unowned memory at 4 to 10 MiB are two pieces and one span,
//! which can hold a block of 10 MiB.
//!
//! A map goes stale as other lanes allocate, so each piece is checked again as it is taken.

use std::ops::Range;

use crate::block::BlockId;
use crate::error::{Error, reserved_vec};
use crate::lane::{Class, LaneId};
use crate::stream::Tick;

/// Where free memory is now.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Source {
    /// The memory is foreign if it came from a lane other than the recipient's.
    Unowned { is_foreign: bool },
    /// In the heap that wants it.
    Own(BlockId),
    /// In another heap, which may be the other one of the recipient's lane.
    Heap { lane: LaneId, class: Class, block: BlockId },
    /// A block in quarantine, or a part of it if it is a view. Its tick tells it from a later block.
    Quarantine { lane: LaneId, block: BlockId, tick: Tick },
}

#[derive(Clone, Debug)]
pub(crate) struct Piece {
    pub(crate) range: Range<u64>,
    pub(crate) source: Source,
}

/// Pieces that touch.
#[derive(Clone, Copy, Debug)]
pub(super) struct Span {
    pub(super) start: u64,
    pub(super) end: u64,
    /// Whether its first piece, and all, are the recipient's own.
    pub(super) starts_own: bool,
    pub(super) is_own: bool,
    /// Whether any is foreign.
    pub(super) is_foreign: bool,
}

impl Span {
    pub(super) fn range(&self) -> Range<u64> {
        self.start..self.end
    }

    pub(super) fn bytes(&self) -> u64 {
        self.end - self.start
    }
}

/// Its storage is reserved once, and used again by every miss.
pub(crate) struct FreeMap {
    /// Both are in address order, once the map is finished.
    pieces: Vec<Piece>,
    spans: Vec<Span>,
    /// The size of the free memory within reach, listed or not.
    free_bytes: u64,
    /// Freed memory that was left out because work on it has not finished.
    unfinished_bytes: u64,
    /// Whether some list of blocks was not followed to its end.
    is_partial: bool,
}

impl FreeMap {
    pub(crate) fn new(pieces: usize) -> Result<Self, Error> {
        let (pieces, spans) = (reserved_vec(pieces)?, reserved_vec(pieces)?);
        Ok(Self { pieces, spans, free_bytes: 0, unfinished_bytes: 0, is_partial: false })
    }

    pub(crate) fn clear(&mut self) {
        self.pieces.clear();
        (self.free_bytes, self.unfinished_bytes, self.is_partial) = (0, 0, false);
    }

    /// There is room for every block. A piece beyond that repeats one, of a lane that has been
    /// allocating meanwhile, and is left out.
    pub(crate) fn add(&mut self, range: Range<u64>, source: Source) {
        if self.pieces.len() < self.pieces.capacity() {
            self.pieces.push(Piece { range, source });
        }
    }

    pub(crate) fn count_free(&mut self, bytes: u64) {
        self.free_bytes += bytes;
    }

    pub(crate) fn count_unfinished(&mut self, bytes: u64) {
        self.unfinished_bytes += bytes;
    }

    /// How far the listing has got.
    pub(crate) fn mark(&self) -> (usize, bool) {
        (self.pieces.len(), self.is_partial)
    }

    /// Takes back all that has been listed since a mark, because work on its `bytes` has not finished.
    pub(crate) fn withdraw(&mut self, (count, is_partial): (usize, bool), bytes: u64) {
        self.pieces.truncate(count);
        self.is_partial = is_partial;
        self.count_unfinished(bytes);
    }

    pub(crate) fn note_partial(&mut self) {
        self.is_partial = true;
    }

    pub(crate) fn is_partial(&self) -> bool {
        self.is_partial
    }

    /// Joins the pieces into spans. `joins` says whether a block may span an address.
    pub(crate) fn finish(&mut self, joins: impl Fn(u64) -> bool) {
        self.pieces.sort_unstable_by_key(|piece| (piece.range.start, piece.range.end));
        // A block may have been listed twice, as it was at two moments or as the neighbour of two others.
        self.pieces.dedup_by(|next, piece| next.range.start < piece.range.end);
        self.spans.clear();
        for Piece { range: Range { start, end }, source } in self.pieces.iter().cloned() {
            let is_own = matches!(source, Source::Own(_));
            let is_foreign = source == Source::Unowned { is_foreign: true };
            match self.spans.last_mut() {
                Some(span) if span.end == start && joins(start) => {
                    (span.end, span.is_own) = (end, span.is_own & is_own);
                    span.is_foreign |= is_foreign;
                }
                _ => self.spans.push(Span { start, end, starts_own: is_own, is_own, is_foreign }),
            }
        }
    }

    pub(crate) fn pieces(&self) -> &[Piece] {
        &self.pieces
    }

    /// The positions of the pieces that overlap `range`.
    pub(crate) fn positions(&self, range: &Range<u64>) -> Range<usize> {
        self.pieces.partition_point(|piece| piece.range.end <= range.start)
            ..self.pieces.partition_point(|piece| piece.range.start < range.end)
    }

    /// Whether all of `range` was free when the map was made.
    pub(crate) fn covers(&self, range: &Range<u64>) -> bool {
        let span = self.spans.get(self.spans.partition_point(|span| span.end < range.end));
        range.is_empty() || span.is_some_and(|span| span.start <= range.start)
    }

    /// Whether all of `range` was unowned when the map was made.
    pub(super) fn is_unowned(&self, range: &Range<u64>) -> bool {
        let pieces = self.pieces.get(self.positions(range)).unwrap_or_default();
        self.covers(range) && pieces.iter().all(|it| matches!(it.source, Source::Unowned { .. }))
    }

    /// The first block in `range` that is in the recipient's heap already.
    pub(crate) fn own_block(&self, range: &Range<u64>) -> Option<BlockId> {
        let own =
            |piece: &Piece| if let Source::Own(block) = piece.source { Some(block) } else { None };
        self.pieces.get(self.positions(range))?.iter().find_map(own)
    }

    pub(super) fn spans(&self) -> &[Span] {
        &self.spans
    }

    pub(crate) fn has_span_of(&self, bytes: u64) -> bool {
        self.spans.iter().any(|span| span.bytes() >= bytes)
    }

    pub(crate) fn span_count(&self) -> usize {
        self.spans.len()
    }

    pub(crate) fn span(&self, position: usize) -> Range<u64> {
        self.spans[position].range()
    }

    pub(crate) fn free_bytes(&self) -> u64 {
        self.free_bytes
    }

    pub(crate) fn unfinished_bytes(&self) -> u64 {
        self.unfinished_bytes
    }

    /// Shows `see` the spans, the largest first, for as long as it returns true.
    pub(super) fn visit_largest_first(&mut self, see: impl FnMut(&Span) -> bool) {
        self.spans.sort_unstable_by_key(|span| (u64::MAX - span.bytes(), span.start));
        _ = self.spans.iter().all(see);
        self.spans.sort_unstable_by_key(|span| span.start);
    }
}
