//! Which of a slab's blocks are free, and who frees this record itself.

use std::ptr::NonNull;

use crate::arena::{Link, List, NIL};
use crate::sync::{AtomicU32, AtomicU64, Ordering, Word};

/// Keeps a list's head off the cache lines of fields that are only read.
#[repr(align(128))]
struct Padded(List);

/// What a thread does after losing the race for the free list: it spins 16, 128, then 1,024 times.
///
/// Retrying at once moves the head between cores for every step, which is slower than a mutex.
/// Several lists would scale further, but could not refuse a batch without hiding blocks from
/// other takers meanwhile.
#[inline]
fn back_off() -> impl FnMut() {
    #[cold]
    fn spin(spins: u32) -> u32 {
        (0..spins).for_each(|_| std::hint::spin_loop());
        (spins * 8).min(1024)
    }
    let mut spins = 16;
    move || spins = spin(spins)
}

/// It lives until its [`Owner`] is gone and every block is back. Counting references would double
/// the atomic steps of each take and return, so nothing is counted while the owner lives. The owner
/// raises the free list's flag as it goes, and from then on `settled` counts returned blocks.
pub(super) struct Ledger {
    free: Padded,
    pub(super) links: Box<[Link]>,
    /// For each free block, how many lie from it to the end of the list. Whoever returns a block writes
    /// this first, so that no count has to change with each take and return.
    depths: Box<[AtomicU32]>,
    /// For each shared block, its number of tokens. 64 bits cannot overflow by cloning.
    pub(super) shares: Box<[AtomicU64]>,
    /// The blocks that are back, plus one for the owner, once the flag is up.
    settled: AtomicU64,
    /// The number of blocks that are neither free nor taken, because a resizable slab has no memory for them.
    /// The owner holds those.
    withdrawn: Word,
    /// Has loom report a ledger that is never freed.
    #[cfg(loom)]
    _leak_check: loom::alloc::Track<()>,
}

/// Has loom check that every use of the counts precedes the freeing of the ledger.
#[cfg(loom)]
impl Drop for Ledger {
    fn drop(&mut self) {
        self.shares.iter_mut().chain([&mut self.settled]).for_each(|count| count.with_mut(|_| ()));
    }
}

/// The length of the free list whose first block is `top`, if that list still stands.
#[inline]
fn depth(depths: &[AtomicU32], top: u32) -> u32 {
    // Acquire: pairs with the Release in a chain's drop. Whoever sees a later depth sees the list changed.
    depths.get(top as usize).map_or(0, |depth| depth.load(Ordering::Acquire))
}

/// Ownership of `len` linked blocks, from `first` to `last`. Dropping it frees them.
///
/// `len` is never zero, so a chain keeps its ledger alive. The link of `last` means nothing.
pub(super) struct Chain {
    ledger: NonNull<Ledger>,
    first: u32,
    last: u32,
    len: u32,
}

/// The slab's hold on its ledger.
pub(super) struct Owner(NonNull<Ledger>);

// SAFETY: both only share a `Ledger`, which is all atomics, and may free it on any thread.
unsafe impl Send for Chain {}
// SAFETY: as above.
unsafe impl Sync for Chain {}
// SAFETY: as above.
unsafe impl Send for Owner {}
// SAFETY: as above.
unsafe impl Sync for Owner {}

/// Gives up `holds` blocks or owners after the flag went up, and frees the ledger with the last.
///
/// # Safety
/// The caller had those holds, and does not use the ledger again.
#[cold]
unsafe fn settle(ledger: NonNull<Ledger>, holds: u64) {
    // SAFETY: the caller's holds keep it alive until the addition.
    let (settled, blocks) = unsafe { (&ledger.as_ref().settled, ledger.as_ref().links.len()) };
    // Release, and Acquire by the last: each holder's use of the ledger precedes its freeing.
    if settled.fetch_add(holds, Ordering::AcqRel) + holds == blocks as u64 + 1 {
        // SAFETY: it came from a box, and no hold is left.
        drop(unsafe { Box::from_raw(ledger.as_ptr()) });
    }
}

impl Owner {
    /// A ledger of `blocks` free blocks, the lowest first. `blocks` is not zero.
    pub(super) fn new(blocks: u32) -> Self {
        let owner = Self::withdrawn(blocks);
        // SAFETY: all the blocks are withdrawn.
        unsafe { owner.admit(0..blocks) };
        owner
    }

    /// A ledger of so many blocks, all of them withdrawn.
    pub(super) fn withdrawn(blocks: u32) -> Self {
        let ledger = Ledger {
            free: Padded(List::new()),
            links: (0..blocks).map(|_| Link::new()).collect(),
            depths: (0..blocks).map(|_| AtomicU32::new(0)).collect(),
            shares: (0..blocks).map(|_| AtomicU64::new(0)).collect(),
            settled: AtomicU64::new(0),
            withdrawn: Word::default(),
            #[cfg(loom)]
            _leak_check: loom::alloc::Track::new(()),
        };
        ledger.withdrawn.set(blocks.into());
        Self(NonNull::from(Box::leak(Box::new(ledger))))
    }

    /// Withdraws all the free blocks, shows each to `see`, and returns their number.
    pub(super) fn withdraw_free(&self, mut see: impl FnMut(u32)) -> u32 {
        let Some(chain) = self.detach(&self.ledger().free.0, false) else { return 0 };
        let chain = std::mem::ManuallyDrop::new(chain);
        self.ledger().withdrawn.add(chain.len.into());
        (0..chain.len).fold(chain.first, |index, _| {
            see(index);
            self.ledger().links[index as usize].get()
        });
        chain.len
    }

    /// Makes withdrawn blocks free, to be taken in this order, and returns their number.
    ///
    /// # Safety
    /// Each block is withdrawn, and is named once.
    pub(super) unsafe fn admit(&self, mut blocks: impl Iterator<Item = u32>) -> u32 {
        let Some(first) = blocks.next() else { return 0 };
        let (last, len) = blocks.fold((first, 1), |(last, len), next| {
            self.ledger().links[last as usize].set(next);
            (next, len + 1)
        });
        self.ledger().withdrawn.subtract(len.into());
        drop(Chain { ledger: self.0, first, last, len });
        len
    }

    #[inline]
    fn ledger(&self) -> &Ledger {
        // SAFETY: the owner keeps it alive.
        unsafe { self.0.as_ref() }
    }

    pub(super) fn free_blocks(&self) -> u32 {
        self.ledger().free.0.peek(|top| depth(&self.ledger().depths, top))
    }

    pub(super) fn owns(&self, chain: &Chain) -> bool {
        self.0 == chain.ledger
    }

    /// Takes `len` free blocks, or none.
    #[inline]
    pub(super) fn take(&self, len: u32) -> Option<Chain> {
        let Ledger { free, links, .. } = self.ledger();
        let first = free.0.pop_chain_with(&**links, len, back_off())?;
        let last = (1..len).fold(first, |index, _| links[index as usize].get());
        Some(Chain { ledger: self.0, first, last, len })
    }

    /// Takes all that is on `list`, raising its flag if `closing`.
    fn detach(&self, list: &List, closing: bool) -> Option<Chain> {
        let present = |index: u32| (index != NIL).then_some(index);
        let first = present(list.detach(closing))?;
        let next = |&index: &u32| present(self.ledger().links[index as usize].get());
        let (last, len) = std::iter::successors(Some(first), next).zip(1..).last()?;
        Some(Chain { ledger: self.0, first, last, len })
    }
}

impl Drop for Owner {
    fn drop(&mut self) {
        // With the flag up, dropping the free blocks settles them like any others.
        drop(self.detach(&self.ledger().free.0, true));
        // SAFETY: these are the owner's holds, and this is its last use.
        unsafe { settle(self.0, 1 + self.ledger().withdrawn.get()) }
    }
}

/// Blocks that are out of use, and not yet free. They all come from one owner.
#[derive(Default)]
pub(super) struct Shelf(List);

impl Shelf {
    /// Lock-free.
    pub(super) fn put(&self, chain: Chain) {
        let chain = std::mem::ManuallyDrop::new(chain);
        self.0.push_chain(&*chain.ledger().links, chain.first, chain.last);
    }

    /// Takes all its blocks.
    ///
    /// # Safety
    /// Every chain put here was taken from `owner`.
    pub(super) unsafe fn clear(&self, owner: &Owner) -> Option<Chain> {
        owner.detach(&self.0, false)
    }

    #[inline]
    pub(super) fn is_empty(&self) -> bool {
        self.0.is_empty()
    }
}

impl Chain {
    #[inline]
    pub(super) fn ledger(&self) -> &Ledger {
        // SAFETY: a chain holds at least one block, which keeps it alive.
        unsafe { self.ledger.as_ref() }
    }

    #[inline]
    pub(super) fn first(&self) -> u32 {
        self.first
    }

    pub(super) fn len(&self) -> u32 {
        self.len
    }

    /// A second handle on the same blocks.
    ///
    /// # Safety
    /// At most one of the two is dropped or changed, and only when the other is out of use.
    pub(super) unsafe fn alias(&self) -> Self {
        Self { ..*self }
    }

    /// Adds `other` at the end, or hands it back if it is of another slab.
    pub(super) fn append(&mut self, other: Self) -> Result<(), Self> {
        if self.ledger != other.ledger {
            return Err(other);
        }
        self.ledger().links[self.last as usize].set(other.first);
        (self.last, self.len) = (other.last, self.len + other.len);
        std::mem::forget(other);
        Ok(())
    }

    /// Keeps its first `len` blocks, which is not zero, and returns any others.
    pub(super) fn split_off(&mut self, len: usize) -> Option<Self> {
        let len = u32::try_from(len).ok().filter(|&len| len < self.len)?;
        let links = &self.ledger().links;
        let last = (1..len).fold(self.first, |index, _| links[index as usize].get());
        let rest = Self { first: links[last as usize].get(), len: self.len - len, ..*self };
        (self.last, self.len) = (last, len);
        Some(rest)
    }
}

impl Drop for Chain {
    #[inline]
    fn drop(&mut self) {
        // A push that finds the flag down is this thread's last touch of the ledger, which the
        // owner may free at once. The borrows cover only atomics, which allows that.
        let (Ledger { free, links, depths, .. }, mut written_for) = (self.ledger(), None);
        let write_depths = |top| {
            let below = depth(depths, top);
            // Other threads' takes and returns mostly cancel out, and a long chain then need not be walked again.
            if written_for.replace(below) != Some(below) {
                (0..self.len).fold(self.first, |index, place| {
                    // Release: pairs with `depth`.
                    depths[index as usize]
                        .store(below.wrapping_add(self.len - place), Ordering::Release);
                    links[index as usize].get()
                });
            }
        };
        if free.0.push_chain_onto(&**links, self.first, self.last, write_depths, back_off()) {
            // SAFETY: the owner's count missed these blocks, so they are still this chain's holds.
            unsafe { settle(self.ledger, self.len.into()) }
        }
    }
}
