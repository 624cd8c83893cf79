//! Finding what has changed since a pool's last sleep, and giving it room in the backup.

use super::Change;
use crate::backing::bytes_in;
use crate::driver::{Driver, RawStream, Scope};
use crate::error::Error;
use crate::pool::{Fate, Piece, Sum, leaves};

/// Where a backup gets its memory.
pub(crate) struct Source<'a> {
    /// It is told how many bytes are still lacking, with no lock held, and gives some or all of them.
    get: Box<dyn FnMut(u64) -> Result<Piece, Error> + 'a>,
    is_lent: bool,
}

impl<'a> Source<'a> {
    /// If the memory `is_lent`, the pool lets go of it at the wake.
    ///
    /// # Safety
    /// Each piece must be host memory that is the pool's alone, for as long as what comes with it lives.
    pub(crate) unsafe fn new(
        get: impl FnMut(u64) -> Result<Piece, Error> + 'a,
        is_lent: bool,
    ) -> Self {
        Self { get: Box::new(get), is_lent }
    }

    pub(crate) fn is_lent(&self) -> bool {
        self.is_lent
    }

    /// Pieces that have `bytes` between them.
    pub(crate) fn get(&mut self, mut bytes: u64) -> Result<Vec<Piece>, Error> {
        let mut pieces = Vec::new();
        while bytes > 0 {
            let piece = (self.get)(bytes)?;
            bytes -= bytes_in(&piece.0);
            pieces.push(piece);
        }
        Ok(pieces)
    }
}

impl<D: Driver> Change<'_, D> {
    /// Decides the fate of the contents. With a `source`, all that has changed gets a place in the backup. No copy
    /// is queued yet, and after an error the contents are still in place.
    pub(super) fn plan_save(&mut self, source: Option<Source>) -> Result<(), Error> {
        drop(self.backup.take_unless_lasting());
        let Some(mut source) = source else {
            self.contents.fate = Fate::Discarded;
            return Ok(());
        };
        let kept_bytes = if source.is_lent { 0 } else { self.backup.bytes() };
        let pieces = source.get(self.contents.used.bytes().saturating_sub(kept_bytes))?;
        if source.is_lent {
            drop(self.backup.take());
            self.backup.is_lent = true;
        }
        self.backup.add(pieces);
        let (_scope, stream) = (Scope::enter(&self.pool.driver)?, self.open_stream()?);
        let sums = if source.is_lent { Vec::new() } else { self.checksums(stream) };
        self.backup.place(&self.contents.used, sums);
        self.contents.fate = Fate::Saved;
        Ok(())
    }

    /// The checksum of each leaf in use. If the driver cannot give them, as on a card too full for the kernel's
    /// code, there are none, and everything is copied.
    fn checksums(&mut self, stream: RawStream) -> Vec<Sum> {
        let leaves = leaves(&self.contents.used);
        let mut sums = vec![0; leaves.len()];
        // SAFETY: the leaves are mapped, they are made of whole blocks and holes, and the stream is alive.
        let summed =
            unsafe { self.pool.driver.checksum(&leaves, self.backup.seed(), &mut sums, stream) };
        summed.map_or(Vec::new(), |()| leaves.into_iter().zip(sums).collect())
    }
}
