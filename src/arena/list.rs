//! The lock-free, index-linked list.

use crate::sync::{AtomicU32, AtomicU64, Ordering};

/// The index that names no element.
pub const NIL: u32 = u32::MAX;

/// One element's link. Links live beside the managed memory, which the host may be unable to write.
#[derive(Debug)]
pub struct Link(AtomicU32);

impl Link {
    /// A link to nothing.
    #[cfg(not(loom))]
    pub const fn new() -> Self {
        Self(AtomicU32::new(NIL))
    }

    /// A link to nothing.
    #[cfg(loom)]
    pub fn new() -> Self {
        Self(AtomicU32::new(NIL))
    }

    /// The next element of a chain that the caller owns.
    #[inline]
    pub fn get(&self) -> u32 {
        // Relaxed: the list's head orders an owner's reads. A stale read in `pop` fails its swap.
        self.0.load(Ordering::Relaxed)
    }

    /// Links an element that the caller owns.
    #[inline]
    pub fn set(&self, next: u32) {
        // Relaxed: published by the Release swap in `push_chain`.
        self.0.store(next, Ordering::Relaxed);
    }
}

impl Default for Link {
    fn default() -> Self {
        Self::new()
    }
}

/// Storage for a list's links.
pub trait Links {
    /// The link of element `index`.
    fn link(&self, index: u32) -> &Link;
}

impl Links for [Link] {
    #[inline]
    fn link(&self, index: u32) -> &Link {
        &self[index as usize]
    }
}

/// A lock-free stack of indices. An index may be on one list at a time; pushing it gives it away.
///
/// The head packs a 31-bit tag, one flag for the list's owner, and the first index. The tag counts
/// removals, which defeats this schedule on the list `a, b, c`:
///
/// | thread 1 | thread 2 | head |
/// |---|---|---|
/// | reads head `a` and its link `b` | | `a`, tag 0 |
/// | | pops `a`, pops `b`, pushes `a` | `a`, tag 2 |
/// | tries to swap `a`, tag 0 for `b`, and fails | | `a`, tag 2 |
///
/// The tag wraps. A pop goes wrong only if it sleeps between two instructions for an exact
/// multiple of 2^31 removals, and then finds the same first index.
///
/// ```
/// use cupool::arena::{Link, List};
///
/// let links = [const { Link::new() }; 4];
/// let list = List::new();
/// list.push(&links[..], 3);
/// assert_eq!(list.pop(&links[..]), Some(3));
/// assert_eq!(list.pop(&links[..]), None);
/// ```
#[derive(Debug)]
pub struct List {
    head: AtomicU64,
}

const INDEX: u64 = u32::MAX as u64;
const FLAG: u64 = 1 << 32;
const TAG_ONE: u64 = 1 << 33;

/// The head after a removal that leaves `first` in front.
#[inline]
fn after_removal(head: u64, first: u32) -> u64 {
    (head & !INDEX).wrapping_add(TAG_ONE) | u64::from(first)
}

impl List {
    /// An empty list.
    pub fn new() -> Self {
        Self::with_tag(0)
    }

    /// An empty list whose tag starts at the low 31 bits of `tag`, for testing wrap-around.
    #[doc(hidden)]
    pub fn with_tag(tag: u32) -> Self {
        Self { head: AtomicU64::new(u64::from(tag).wrapping_mul(TAG_ONE) | INDEX) }
    }

    /// Whether the list was empty a moment ago. Wait-free.
    #[inline]
    pub fn is_empty(&self) -> bool {
        // Relaxed: only a hint, which guards no data.
        self.head.load(Ordering::Relaxed) & INDEX == INDEX
    }

    /// What `read` makes of the first index, or of [`NIL`], at a moment when the list stood still. Lock-free.
    #[cfg(feature = "std")]
    pub(crate) fn peek<R>(&self, read: impl Fn(u32) -> R) -> R {
        loop {
            // Acquire, both times: pairs with the Release in `push_chain`.
            let head = self.head.load(Ordering::Acquire);
            let result = read(head as u32);
            if self.head.load(Ordering::Acquire) == head {
                return result;
            }
        }
    }

    /// Pushes one index, and returns the flag as it was at that instant. Lock-free.
    #[inline]
    pub fn push(&self, links: &(impl Links + ?Sized), index: u32) -> bool {
        self.push_chain(links, index, index)
    }

    /// Pushes the chain that runs from `first` to `last`, as [`push`](Self::push) does one index.
    #[inline]
    pub fn push_chain(&self, links: &(impl Links + ?Sized), first: u32, last: u32) -> bool {
        self.push_chain_with(links, first, last, || ())
    }

    /// As [`push_chain`](Self::push_chain), and calls `back_off` after each lost race.
    #[inline]
    pub fn push_chain_with(
        &self,
        links: &(impl Links + ?Sized),
        first: u32,
        last: u32,
        back_off: impl FnMut(),
    ) -> bool {
        self.push_chain_onto(links, first, last, |_| (), back_off)
    }

    /// As `push_chain_with`, and before each attempt shows `prepare` the index that the chain will lie on.
    #[inline]
    pub(crate) fn push_chain_onto(
        &self,
        links: &(impl Links + ?Sized),
        first: u32,
        last: u32,
        mut prepare: impl FnMut(u32),
        mut back_off: impl FnMut(),
    ) -> bool {
        loop {
            // Acquire: pairs with the Release below, so `prepare` sees what that index's pusher prepared.
            let head = self.head.load(Ordering::Acquire);
            prepare(head as u32);
            links.link(last).set(head as u32);
            let new = head & !INDEX | u64::from(first);
            // Release: pairs with the Acquire in `pop_chain` and `detach`, and publishes the links
            // and whatever the elements stand for. Acquire: pairs with the Release in `detach`, so
            // whoever sees the flag sees what its setter did first. Relaxed: the head is read again.
            match self.head.compare_exchange_weak(head, new, Ordering::AcqRel, Ordering::Relaxed) {
                Ok(_) => return head & FLAG != 0,
                Err(_) => back_off(),
            }
        }
    }

    /// Pops one index. Lock-free.
    #[inline]
    pub fn pop(&self, links: &(impl Links + ?Sized)) -> Option<u32> {
        self.pop_chain(links, 1)
    }

    /// Pops exactly `count` indices at once, or none, and returns the first. The others follow it
    /// by their links. Lock-free, and linear in `count`.
    #[inline]
    pub fn pop_chain(&self, links: &(impl Links + ?Sized), count: u32) -> Option<u32> {
        self.pop_chain_with(links, count, || ())
    }

    /// As [`pop_chain`](Self::pop_chain), and calls `back_off` after each lost race.
    #[inline]
    pub fn pop_chain_with(
        &self,
        links: &(impl Links + ?Sized),
        count: u32,
        mut back_off: impl FnMut(),
    ) -> Option<u32> {
        if count == 0 {
            return None;
        }
        loop {
            // Acquire, on each read of the head: pairs with the Release in `push_chain`, so the
            // links read below and the elements taken are as their pusher left them.
            let head = self.head.load(Ordering::Acquire);
            let (mut rest, mut found) = (head as u32, 0);
            while found < count && rest != NIL {
                rest = links.link(rest).get();
                found += 1;
            }
            if found == 0 {
                return None;
            }
            // A short walk may have followed links that another popper has since rewritten, so it
            // too is believed only if the head still stands. Release: pairs with the Acquire of the
            // next popper's swap, so the walk cannot have seen what that popper goes on to write.
            let new = if found == count { after_removal(head, rest) } else { head };
            match self.head.compare_exchange(head, new, Ordering::AcqRel, Ordering::Relaxed) {
                Ok(_) => return (found == count).then_some(head as u32),
                Err(_) => back_off(),
            }
        }
    }

    /// Takes the whole list and sets the flag in one step. Returns the first index of a chain that
    /// ends in [`NIL`]. Lock-free.
    #[inline]
    pub fn detach(&self, flag: bool) -> u32 {
        let emptied = |head| Some(after_removal(head, NIL) & !FLAG | if flag { FLAG } else { 0 });
        // Acquire and Release: both pair with the swap in `push_chain`. Relaxed: a guess.
        let (Ok(head) | Err(head)) =
            self.head.fetch_update(Ordering::AcqRel, Ordering::Relaxed, emptied);
        head as u32
    }
}

/// Has loom check that every use of the list precedes the freeing of what holds it.
#[cfg(loom)]
impl Drop for List {
    fn drop(&mut self) {
        self.head.with_mut(|_| ());
    }
}

impl Default for List {
    fn default() -> Self {
        Self::new()
    }
}
