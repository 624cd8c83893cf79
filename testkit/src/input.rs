//! Bytes read as choices. The property tests feed the models seeded bytes, and the fuzzer its own.

use std::panic::{self, AssertUnwindSafe};

const MAX_REPORTED: usize = 3;

/// A source of choices, which gives zeros once its bytes are spent.
pub struct Input<'a>(pub &'a [u8]);

impl Input<'_> {
    /// Whether every byte has been read.
    pub fn is_spent(&self) -> bool {
        self.0.is_empty()
    }

    /// The next byte.
    pub fn byte(&mut self) -> u8 {
        self.0.split_off_first().copied().unwrap_or(0)
    }

    /// A number below `limit`, which is from 1 to 256.
    pub fn below(&mut self, limit: usize) -> usize {
        usize::from(self.byte()) % limit
    }

    /// True about once in `times`, and never once the bytes are spent.
    pub fn one_in(&mut self, times: usize) -> bool {
        self.below(times) == times - 1
    }

    /// One of `choices`, which is not empty.
    pub fn pick<T: Copy>(&mut self, choices: &[T]) -> T {
        choices[self.below(choices.len())]
    }

    /// The position of one of `items`, if there are any.
    pub fn index<T>(&mut self, items: &[T]) -> Option<usize> {
        (!items.is_empty()).then(|| self.below(items.len()))
    }

    /// Removes one of `items`, if there are any.
    pub fn take<T>(&mut self, items: &mut Vec<T>) -> Option<T> {
        self.index(items).map(|index| items.swap_remove(index))
    }
}

/// Runs a model on `cases` inputs of up to `max_len` bytes, and names the seeds that fail.
/// `CASES` in the environment overrides the count, and `SEED` picks a single case.
pub fn for_seeds(cases: u64, max_len: usize, mut model: impl FnMut(&[u8])) {
    let setting = |name| std::env::var(name).ok().map(|text| text.parse::<u64>().expect(name));
    let all = 0..setting("CASES").unwrap_or(cases);
    let fails = |&seed: &u64| {
        let bytes = seeded_bytes(seed, max_len);
        panic::catch_unwind(AssertUnwindSafe(|| model(&bytes))).is_err()
    };
    let seeds = setting("SEED").map_or(all, |seed| seed..seed + 1);
    let failed: Vec<u64> = seeds.filter(fails).take(MAX_REPORTED).collect();
    assert!(failed.is_empty(), "repeat a case with SEED set to one of {failed:?}");
}

/// Fewer than `max_len` bytes, which depend only on the seed.
pub fn seeded_bytes(mut seed: u64, max_len: usize) -> Vec<u8> {
    let len = split_mix(&mut seed) as usize % max_len;
    (0..len).map(|_| split_mix(&mut seed) as u8).collect()
}

fn split_mix(state: &mut u64) -> u64 {
    *state = state.wrapping_add(0x9e37_79b9_7f4a_7c15);
    let mixed = (*state ^ *state >> 30).wrapping_mul(0xbf58_476d_1ce4_e5b9);
    let mixed = (mixed ^ mixed >> 27).wrapping_mul(0x94d0_49bb_1331_11eb);
    mixed ^ mixed >> 31
}
