//! A fixed-size hash table that many threads share, with one lock bit to each entry.

use std::mem::{ManuallyDrop, MaybeUninit};
use std::ops::{Deref, DerefMut};

use crate::sync::{AtomicU32, AtomicU64, Ordering, UnsafeCell, back_off, zeroed};

const EMPTY: u64 = 0;
/// Set in a slot's word while one thread has the value to itself.
const HELD: u64 = 1 << 63;
/// A key's first probe falls among this many slots, so that a roomy table with few entries touches
/// few pages. They are still enough that threads seldom write the same cache line.
const FRONT_SLOTS: usize = 1 << 15;
const GOLDEN_RATIO: u64 = 0x9E37_79B9_7F4A_7C15;

struct Slot<T> {
    /// [`EMPTY`], or a key, with or without [`HELD`].
    word: AtomicU64,
    /// How many present keys probed this slot and went on. A search stops at zero. Unlike a
    /// tombstone the count falls again when those keys leave, so searches do not lengthen with age.
    passed: AtomicU32,
    /// Initialised while `word` is a key that nobody holds.
    value: UnsafeCell<MaybeUninit<T>>,
}

/// Double hashing, at most half full. Inserting, finding and removing take expected constant time
/// and one atomic read-modify-write each, plus one for each collision. A thread waits only for
/// another that holds the same key.
///
/// Keys are 1 to 2^63 - 1; any other is never found. Callers keep keys unique.
pub struct Table<T> {
    /// A power of two of them.
    slots: Box<[Slot<T>]>,
}

// SAFETY: a value is reached only by the thread that set its `HELD` bit, as with a mutex.
unsafe impl<T: Send> Sync for Table<T> {}

impl<T> Table<T> {
    /// Makes room for `entries`, or returns `None` if the host cannot.
    pub fn new(entries: usize) -> Option<Self> {
        let count = entries.max(1).checked_mul(2)?.checked_next_power_of_two()?;
        // SAFETY: there are at least two slots, and an empty one is all zeros.
        unsafe { zeroed(count) }.map(|slots| Self { slots })
    }

    /// The slot that `key` tries at `step`. Steps 1 to `slots.len()` visit every slot.
    #[inline(always)]
    fn probe(&self, key: u64, step: usize) -> &Slot<T> {
        // Addresses come evenly spaced, and one multiplication leaves some spacings in clusters.
        let mixed = key.wrapping_mul(GOLDEN_RATIO);
        let hash = (mixed ^ (mixed >> 32)).wrapping_mul(GOLDEN_RATIO);
        let (start, odd_stride) = ((hash >> 32) as usize, (hash >> 8) as usize | 1);
        let index = match step {
            0 => start % FRONT_SLOTS,
            _ => start.wrapping_add(step.wrapping_mul(odd_stride)),
        };
        &self.slots[index & (self.slots.len() - 1)]
    }

    /// Adds an entry, or hands `value` back if the key is out of range or no slot is empty.
    #[inline(always)]
    pub fn insert(&self, key: u64, value: T) -> Result<(), T> {
        if !is_key(key) {
            return Err(value);
        }
        let first = self.probe(key, 0);
        let Some(slot) = first.claim(key).then_some(first).or_else(|| self.claim_further(key))
        else {
            return Err(value);
        };
        // SAFETY: this thread set `HELD`.
        unsafe { (*slot.value.get()).write(value) };
        // Release: pairs with the Acquire in `hold`, and publishes the value.
        slot.word.store(key, Ordering::Release);
        Ok(())
    }

    #[cold]
    fn claim_further(&self, key: u64) -> Option<&Slot<T>> {
        for step in 1..=self.slots.len() {
            // Relaxed: a search need only find a key whose insertion happened before it.
            self.probe(key, step - 1).passed.fetch_add(1, Ordering::Relaxed);
            let slot = self.probe(key, step);
            if slot.claim(key) {
                return Some(slot);
            }
        }
        self.unwind_passes(key, self.slots.len());
        None
    }

    #[cold]
    fn unwind_passes(&self, key: u64, steps: usize) {
        for step in 0..steps {
            // Relaxed: each count stays above zero for as long as another key relies on it.
            self.probe(key, step).passed.fetch_sub(1, Ordering::Relaxed);
        }
    }

    /// Finds an entry and keeps other threads from it, waiting if one has it now.
    #[inline(always)]
    pub fn get(&self, key: u64) -> Option<Entry<'_, T>> {
        if !is_key(key) {
            return None;
        }
        let slot = self.probe(key, 0);
        if slot.hold(key).is_ok() {
            return Some(Entry { table: self, slot, key, step: 0 });
        }
        self.search(key)
    }

    #[cold]
    fn search(&self, key: u64) -> Option<Entry<'_, T>> {
        let (mut step, mut waits) = (0, 0);
        while step <= self.slots.len() {
            let slot = self.probe(key, step);
            // Relaxed: `hold` checks again. Reading first leaves others' cache lines shared.
            if slot.word.load(Ordering::Relaxed) & !HELD == key {
                if slot.hold(key).is_ok() {
                    return Some(Entry { table: self, slot, key, step });
                }
                back_off(&mut waits);
            } else if slot.passed.load(Ordering::Relaxed) == 0 {
                // Relaxed: see `claim_further`.
                break;
            } else {
                step += 1;
            }
        }
        None
    }

    /// The keys present, as far as this thread has seen. Linear in the capacity.
    pub fn keys(&self) -> impl Iterator<Item = u64> {
        // Relaxed: a key gives no access to its value.
        let words = self.slots.iter().map(|slot| slot.word.load(Ordering::Relaxed));
        words.filter(|&word| word != EMPTY).map(|word| word & !HELD)
    }
}

impl<T> Drop for Table<T> {
    fn drop(&mut self) {
        // Every key has passed a front slot or is in one, so the rest can often stay untouched.
        let front = self.slots.len().min(FRONT_SLOTS);
        // Relaxed, here and below: no other thread has the table.
        let has_spilled =
            self.slots[..front].iter().any(|slot| slot.passed.load(Ordering::Relaxed) > 0);
        let used = if has_spilled { self.slots.len() } else { front };
        for slot in &self.slots[..used] {
            if slot.word.load(Ordering::Relaxed) != EMPTY {
                // SAFETY: no entry outlives the table, so a slot with a key has a value.
                unsafe { (*slot.value.get()).assume_init_drop() };
            }
        }
    }
}

impl<T> Default for Slot<T> {
    fn default() -> Self {
        let value = UnsafeCell::new(MaybeUninit::zeroed());
        Self { word: AtomicU64::new(EMPTY), passed: AtomicU32::new(0), value }
    }
}

impl<T> Slot<T> {
    #[inline(always)]
    fn claim(&self, key: u64) -> bool {
        // Acquire: pairs with the Release in `Entry::remove`, which has read the old value.
        self.word.compare_exchange(EMPTY, key | HELD, Ordering::Acquire, Ordering::Relaxed).is_ok()
    }

    #[inline(always)]
    fn hold(&self, key: u64) -> Result<u64, u64> {
        // Acquire: pairs with the Release in `insert` and in `Entry::drop`.
        self.word.compare_exchange(key, key | HELD, Ordering::Acquire, Ordering::Relaxed)
    }
}

#[inline(always)]
fn is_key(key: u64) -> bool {
    (1..HELD).contains(&key)
}

/// Sole access to one value, until dropped.
pub struct Entry<'a, T> {
    table: &'a Table<T>,
    slot: &'a Slot<T>,
    key: u64,
    step: usize,
}

// SAFETY: a shared entry gives out only `&T`.
unsafe impl<T: Sync> Sync for Entry<'_, T> {}

impl<T> Entry<'_, T> {
    pub(crate) fn key(&self) -> u64 {
        self.key
    }

    /// Takes the value out of the table.
    #[inline(always)]
    pub fn remove(self) -> T {
        let entry = ManuallyDrop::new(self);
        // SAFETY: the entry holds an initialised value, and the slot is marked empty next.
        let value = unsafe { (*entry.slot.value.get()).assume_init_read() };
        // Release: pairs with the Acquire in `claim`, whose thread overwrites the value.
        entry.slot.word.store(EMPTY, Ordering::Release);
        if entry.step > 0 {
            entry.table.unwind_passes(entry.key, entry.step);
        }
        value
    }
}

impl<T> Deref for Entry<'_, T> {
    type Target = T;

    #[inline(always)]
    fn deref(&self) -> &T {
        // SAFETY: the entry holds an initialised value.
        unsafe { (*self.slot.value.get()).assume_init_ref() }
    }
}

impl<T> DerefMut for Entry<'_, T> {
    #[inline(always)]
    fn deref_mut(&mut self) -> &mut T {
        // SAFETY: the entry holds an initialised value, and is borrowed exclusively.
        unsafe { (*self.slot.value.get()).assume_init_mut() }
    }
}

impl<T> Drop for Entry<'_, T> {
    #[inline(always)]
    fn drop(&mut self) {
        // Release: pairs with the Acquire in `hold`, and publishes changes to the value.
        self.slot.word.store(self.key, Ordering::Release);
    }
}

#[cfg(all(test, not(loom)))]
mod tests;
