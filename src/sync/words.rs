//! Numbers that any thread may read or write, and that order nothing.

use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

/// A number that is either a statistic, or is ordered by something else, such as a lock, a claim or
/// the borrow of a buffer. Every access is Relaxed, and for that reason it is not one of loom's atomics.
#[derive(Debug, Default)]
pub(crate) struct Word(AtomicU64);

impl Word {
    #[inline(always)]
    pub(crate) fn get(&self) -> u64 {
        self.0.load(Relaxed)
    }

    #[inline(always)]
    pub(crate) fn set(&self, value: u64) {
        self.0.store(value, Relaxed);
    }

    /// Adds with a plain store, for a word that has one writer at a time. Returns the sum.
    #[inline(always)]
    pub(crate) fn bump(&self, amount: u64) -> u64 {
        let sum = self.get().wrapping_add(amount);
        self.set(sum);
        sum
    }

    /// Keeps the larger value, for a word that has one writer at a time.
    #[inline(always)]
    pub(crate) fn raise(&self, value: u64) {
        if value > self.get() {
            self.set(value);
        }
    }

    /// Keeps the larger value, whoever else writes the word.
    #[inline]
    pub(crate) fn raise_shared(&self, value: u64) {
        if value > self.get() {
            self.0.fetch_max(value, Relaxed);
        }
    }

    #[inline]
    pub(crate) fn add(&self, amount: u64) {
        self.0.fetch_add(amount, Relaxed);
    }

    #[inline]
    pub(crate) fn subtract(&self, amount: u64) {
        self.0.fetch_sub(amount, Relaxed);
    }
}

/// A set of bits that several threads may change at once. Every access is Relaxed too, but loom
/// sees it, and so checks whatever is meant to order it.
#[derive(Default)]
pub(crate) struct Bits(super::AtomicU64);

impl Bits {
    #[inline]
    pub(crate) fn get(&self) -> u64 {
        self.0.load(Relaxed)
    }

    #[inline]
    pub(crate) fn set(&self, bits: u64) {
        self.0.store(bits, Relaxed);
    }

    #[inline]
    pub(crate) fn insert(&self, bits: u64) {
        if self.get() & bits != bits {
            self.0.fetch_or(bits, Relaxed);
        }
    }

    /// Says whether any of them was set.
    pub(crate) fn remove(&self, bits: u64) -> bool {
        self.0.fetch_and(!bits, Relaxed) & bits != 0
    }
}
