//! A count of the threads that are inside something, which another thread can close.

use super::{AtomicU64, Ordering};

const CLOSED: u64 = 1 << 63;

/// The count and the flag share a word, so a thread is either counted before the close or refused.
#[derive(Default)]
pub(crate) struct Occupancy(AtomicU64);

/// Dropping it leaves.
pub(crate) struct Occupant<'a>(&'a Occupancy);

impl Occupancy {
    /// Lock-free. Gives `None` while it is closed.
    #[inline]
    pub(crate) fn enter(&self) -> Option<Occupant<'_>> {
        let admit = |word| (word & CLOSED == 0).then_some(word + 1);
        // Acquire: pairs with the Release in `set_closed`. Relaxed: a refusal guards no data.
        self.0
            .fetch_update(Ordering::Acquire, Ordering::Relaxed, admit)
            .ok()
            .map(|_| Occupant(self))
    }

    /// This is exact only for a caller that something else has ordered after the change.
    #[inline]
    pub(crate) fn is_closed(&self) -> bool {
        // Acquire: as in `enter`.
        self.0.load(Ordering::Acquire) & CLOSED != 0
    }

    pub(crate) fn set_closed(&self, is_closed: bool) {
        // Release: pairs with `enter`, so a thread that gets in is behind what preceded the opening.
        match is_closed {
            true => self.0.fetch_or(CLOSED, Ordering::Release),
            false => self.0.fetch_and(!CLOSED, Ordering::Release),
        };
    }

    pub(crate) fn is_empty(&self) -> bool {
        // Acquire: pairs with the Release in `drop`, so the caller is behind all that happened inside.
        self.0.load(Ordering::Acquire) & !CLOSED == 0
    }
}

impl Drop for Occupant<'_> {
    #[inline]
    fn drop(&mut self) {
        // Release: pairs with `is_empty`.
        self.0.0.fetch_sub(1, Ordering::Release);
    }
}
