//! A try-lock that remembers which thread owns what it guards.

use std::marker::PhantomData;
use std::ops::{Deref, DerefMut};

#[cfg(loom)]
use loom::cell::UnsafeCell;
#[cfg(not(loom))]
use std::cell::UnsafeCell;

use super::{AtomicUsize, Ordering, Word, yield_now};

const NO_OWNER: usize = 0;
const TAKEN: usize = 1;
/// How far apart two addresses may be, and still be taken for the same thread's stack.
const STACK_BYTES: usize = 128 << 10;

/// A value that one thread at a time may claim, for work that calls no driver.
///
/// While the claim is not taken, its word holds an address near the stack of the thread that last
/// took it as the owner. Other threads can then choose to stay out of the owner's way. The address
/// is only a hint: mistaking one thread for another costs time, and never exclusion.
#[repr(C)]
pub(crate) struct Claim<T> {
    word: AtomicUsize,
    value: UnsafeCell<T>,
    /// One from the start of a wait in `take_next` until any such wait ends. It is only a hint.
    is_awaited: Word,
}

// SAFETY: as with a mutex, only the thread that has set the word to `TAKEN` reaches the value.
unsafe impl<T: Send> Sync for Claim<T> {}

/// Stands for a thread: an address on its stack.
#[derive(Clone, Copy)]
pub(crate) struct Caller(usize);

impl Caller {
    #[cfg(not(loom))]
    #[inline(always)]
    pub(crate) fn here() -> Self {
        let local = std::mem::MaybeUninit::<u8>::uninit();
        Self(local.as_ptr().addr())
    }

    /// Loom's stacks differ from run to run, so its threads get made-up addresses.
    #[cfg(loom)]
    pub(crate) fn here() -> Self {
        use std::hash::{BuildHasher, BuildHasherDefault, DefaultHasher};
        Self(BuildHasherDefault::<DefaultHasher>::new().hash_one(loom::thread::current().id())
            as usize)
    }
}

impl<T> Claim<T> {
    pub(crate) fn new(value: T) -> Self {
        Self {
            word: AtomicUsize::new(NO_OWNER),
            value: UnsafeCell::new(value),
            is_awaited: Word::default(),
        }
    }

    /// Takes the claim if it is free.
    #[inline(always)]
    pub(crate) fn try_take(&self) -> Option<Claimed<'_, T>> {
        // Acquire: pairs with the Release that ended the last claim, so its changes are visible.
        let owner = self.word.swap(TAKEN, Ordering::Acquire);
        (owner != TAKEN).then(|| self.guard(owner))
    }

    /// Takes the claim if it is free and has any owner, and makes the calling thread the owner.
    #[inline(always)]
    pub(crate) fn try_take_over(&self) -> Option<Claimed<'_, T>> {
        // Acquire: as in `try_take`.
        match self.word.swap(TAKEN, Ordering::Acquire) {
            owner if owner > TAKEN => return Some(self.guard(owner).own()),
            NO_OWNER => drop(self.guard(NO_OWNER)),
            _ => {}
        }
        None
    }

    /// Takes the claim if it is free and the caller is its owner. It writes nothing otherwise.
    #[inline(always)]
    pub(crate) fn try_take_as_owner(&self, caller: Caller) -> Option<Claimed<'_, T>> {
        // Relaxed: the value is only a guess for the swap.
        let owner = self.word.load(Ordering::Relaxed);
        // No stack lies near `TAKEN` or `NO_OWNER`, so this refuses both.
        if owner.wrapping_sub(caller.0) >= 2 * STACK_BYTES {
            return None;
        }
        // Acquire: as in `try_take`.
        self.word.compare_exchange(owner, TAKEN, Ordering::Acquire, Ordering::Relaxed).ok()?;
        Some(self.guard(owner))
    }

    /// Waits for the claim.
    pub(crate) fn take(&self) -> Claimed<'_, T> {
        loop {
            match self.try_take() {
                Some(claimed) => return claimed,
                None => yield_now(),
            }
        }
    }

    /// As `take`, ahead of a thread that calls `give_way`.
    pub(crate) fn take_next(&self) -> Claimed<'_, T> {
        self.is_awaited.set(1);
        let claimed = self.take();
        self.is_awaited.set(0);
        claimed
    }

    /// Lets a thread in `take_next` go first. The caller does not hold the claim, and wants it again.
    pub(crate) fn give_way(&self) {
        while !cfg!(loom) && self.is_awaited.get() != 0 {
            yield_now();
        }
    }

    #[inline(always)]
    fn guard(&self, owner: usize) -> Claimed<'_, T> {
        #[cfg(not(loom))]
        let value = self.value.get();
        #[cfg(loom)]
        let value = self.value.with_mut(|value| value);
        Claimed { word: &self.word, value, owner, borrow: PhantomData }
    }
}

/// Access to a claimed value. Dropping it ends the claim, and touches nothing after that.
pub(crate) struct Claimed<'a, T> {
    word: &'a AtomicUsize,
    value: *mut T,
    owner: usize,
    borrow: PhantomData<&'a mut T>,
}

impl<T> Claimed<'_, T> {
    /// Makes the calling thread the owner.
    #[inline(always)]
    pub(crate) fn own(mut self) -> Self {
        self.owner = Caller::here().0.wrapping_add(STACK_BYTES);
        self
    }

    /// Leaves the claim with no owner, so that `try_take_over` and `try_take_as_owner` fail on every thread.
    pub(crate) fn disown(mut self) -> Self {
        self.owner = NO_OWNER;
        self
    }
}

impl<T> Deref for Claimed<'_, T> {
    type Target = T;

    #[inline(always)]
    fn deref(&self) -> &T {
        // SAFETY: this guard holds the claim.
        unsafe { &*self.value }
    }
}

impl<T> DerefMut for Claimed<'_, T> {
    #[inline(always)]
    fn deref_mut(&mut self) -> &mut T {
        // SAFETY: this guard holds the claim, and is borrowed mutably.
        unsafe { &mut *self.value }
    }
}

impl<T> Drop for Claimed<'_, T> {
    #[inline(always)]
    fn drop(&mut self) {
        // Release: pairs with the Acquire of the next claim.
        let ordering = Ordering::Release;
        // Loom would let an earlier swap by another thread win over a store, which the memory model
        // forbids. So there the store is a swap too.
        if cfg!(loom) {
            self.word.swap(self.owner, ordering);
        } else {
            self.word.store(self.owner, ordering);
        }
    }
}
