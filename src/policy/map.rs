//! A map of the free memory that one recipient may have.
//!
//! It goes stale as other lanes allocate, so the pool checks each piece again as it takes it.

use std::ops::Range;

use crate::backing::Page;
use crate::block::BlockId;
use crate::error::{Error, reserved_vec};
use crate::lane::{Class, LaneId};

/// Where free memory is now.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Source {
    Unowned,
    /// In the heap that wants it.
    Own(BlockId),
    /// In another heap, which may be the other one of the recipient's lane.
    Heap {
        lane: LaneId,
        class: Class,
        block: BlockId,
        is_same_lane: bool,
    },
    Quarantine(BlockId),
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
    /// Whether its first piece, any, and all are the recipient's own.
    pub(super) starts_own: bool,
    pub(super) has_own: bool,
    pub(super) is_own: bool,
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
    /// Freed memory that was left out because work on it has not finished.
    unfinished_bytes: u64,
    /// The pages that have been chosen to move.
    donors: Vec<Page>,
}

impl FreeMap {
    pub(crate) fn new(pieces: usize, pages: usize) -> Result<Self, Error> {
        let (spans, donors) = (reserved_vec(pieces)?, reserved_vec(pages)?);
        Ok(Self { pieces: reserved_vec(pieces)?, spans, unfinished_bytes: 0, donors })
    }

    pub(crate) fn clear(&mut self) {
        self.pieces.clear();
        self.unfinished_bytes = 0;
    }

    pub(crate) fn add(&mut self, range: Range<u64>, source: Source) {
        self.pieces.push(Piece { range, source });
    }

    /// Takes back the pieces from this position on, because work on them has not finished.
    pub(crate) fn withdraw_from(&mut self, position: usize) {
        let withdrawn =
            self.pieces.drain(position..).map(|piece| piece.range.end - piece.range.start);
        self.unfinished_bytes += withdrawn.sum::<u64>();
    }

    /// Joins the pieces into spans. `joins` says whether a block may span an address.
    pub(crate) fn finish(&mut self, joins: impl Fn(u64) -> bool) {
        self.pieces.sort_unstable_by_key(|piece| (piece.range.start, piece.range.end));
        self.spans.clear();
        for Piece { range: Range { start, end }, source } in self.pieces.iter().cloned() {
            let is_own = matches!(source, Source::Own(_));
            match self.spans.last_mut() {
                Some(span) if span.end == start && joins(start) => {
                    (span.end, span.has_own, span.is_own) =
                        (end, span.has_own | is_own, span.is_own & is_own);
                }
                _ => self.spans.push(Span {
                    start,
                    end,
                    starts_own: is_own,
                    has_own: is_own,
                    is_own,
                }),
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

    /// The first block in `range` that is in the recipient's heap already.
    pub(crate) fn own_block(&self, range: &Range<u64>) -> Option<BlockId> {
        let own =
            |piece: &Piece| if let Source::Own(block) = piece.source { Some(block) } else { None };
        self.pieces.get(self.positions(range))?.iter().find_map(own)
    }

    pub(super) fn spans(&self) -> &[Span] {
        &self.spans
    }

    pub(crate) fn span_count(&self) -> usize {
        self.spans.len()
    }

    pub(crate) fn span(&self, position: usize) -> Range<u64> {
        self.spans[position].range()
    }

    pub(super) fn free_bytes(&self) -> u64 {
        self.spans.iter().map(Span::bytes).sum()
    }

    pub(super) fn unfinished_bytes(&self) -> u64 {
        self.unfinished_bytes
    }

    /// Fills the list of donors with the pages that `pick` takes from each span, the smallest span first.
    pub(super) fn pick_donors(&mut self, mut pick: impl FnMut(&Span, &mut Vec<Page>)) {
        self.donors.clear();
        self.spans.sort_unstable_by_key(|span| (span.bytes(), span.start));
        self.spans.iter().for_each(|span| pick(span, &mut self.donors));
        self.spans.sort_unstable_by_key(|span| span.start);
        self.donors.sort_unstable_by_key(|page| page.range().start);
    }

    /// The pages that [`choose_donors`](super::choose_donors) last chose, in address order.
    pub(crate) fn donors(&self) -> &[Page] {
        &self.donors
    }
}
