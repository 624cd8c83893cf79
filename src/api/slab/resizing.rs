//! What the threads that use a resizable slab share.

use std::sync::TryLockError;

use super::chunks::Chunks;
use crate::sync::{AtomicU64, Mutex, MutexGuard, Ordering, Word, yield_now};

/// How often a reader looks at a free list that a trim has in hand: for some tens of milliseconds.
const MOST_LOOKS: u32 = if cfg!(any(loom, stepped)) { 8 } else { 1 << 20 };
/// After so many looks it yields its core, which the trimming thread may be waiting for.
const LOOKS_PER_YIELD: u32 = if cfg!(loom) { 1 } else { 1 << 14 };

/// The locks are taken in this order: `copying`, the pool's, and `chunks`.
pub(super) struct Resizing {
    /// Held by a copy from blocks that its caller need not hold, from the check that they are in service until
    /// the copy is queued. A trim's fence is therefore behind that copy.
    pub(super) copying: Mutex<()>,
    pub(super) chunks: Mutex<Chunks>,
    /// The number of blocks in service. It changes under `chunks`.
    pub(super) blocks: Word,
    /// Counts the starts and the ends of sorts, so it is odd during one.
    sorts: AtomicU64,
}

impl Resizing {
    pub(super) fn new(chunks: Chunks) -> Self {
        let (copying, chunks) = (Mutex::new(()), Mutex::new(chunks));
        Self { copying, chunks, blocks: Word::default(), sorts: AtomicU64::new(0) }
    }

    /// The chunks, unless another thread has them. The pool's lock must not be held for the length of a trim's sort,
    /// so a caller that has that lock releases it, and waits for the chunks alone.
    pub(super) fn try_chunks(&self) -> Option<MutexGuard<'_, Chunks>> {
        match self.chunks.try_lock() {
            Ok(chunks) => Some(chunks),
            Err(TryLockError::Poisoned(poisoned)) => Some(poisoned.into_inner()),
            Err(TryLockError::WouldBlock) => None,
        }
    }

    /// Runs `sort`, which takes all the blocks off the free list and puts most of them back. The caller holds `chunks`.
    pub(super) fn while_sorting(&self, sort: impl FnOnce()) {
        // Relaxed: the Release of the swap that empties the list publishes this to whoever finds the list empty.
        self.sorts.fetch_add(1, Ordering::Relaxed);
        sort();
        // Release: pairs with the first Acquire in `between_sorts`, whose reader then sees the blocks back.
        self.sorts.fetch_add(1, Ordering::Release);
    }

    /// Repeats `read` until no sort has overlapped it, or its result `is_sound` even if one has. The bound keeps
    /// this lock-free: a reader gives up on a trim whose thread is not running, and makes do with its last result.
    pub(super) fn between_sorts<R>(
        &self,
        read: impl Fn() -> R,
        is_sound: impl Fn(&R) -> bool,
    ) -> R {
        for look in 1..MOST_LOOKS {
            // Acquire: pairs with the Release in `while_sorting`.
            let (before, found) = (self.sorts.load(Ordering::Acquire), read());
            // Relaxed: `read` has loaded the list's head with Acquire, so this sees the start of any sort that it met.
            if is_sound(&found) || (before % 2 == 0 && self.sorts.load(Ordering::Relaxed) == before)
            {
                return found;
            }
            if look % LOOKS_PER_YIELD == 0 { yield_now() } else { std::hint::spin_loop() }
        }
        read()
    }
}
