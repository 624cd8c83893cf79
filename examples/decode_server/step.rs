//! One step's work, as the kernels read it.

use crate::shape::*;

pub struct Step {
    /// Laid out as `Step` in `kernels.cu`. A row of zeros is padding, which touches no KV block.
    pub words: Vec<u32>,
    /// The request in each slot. Each gets one token from the step.
    pub requests: Vec<usize>,
    rows: usize,
}

impl Step {
    pub const TOKENS: usize = 0;
    pub const LENGTHS: usize = MAX_ROWS;
    pub const SLOTS: usize = 2 * MAX_ROWS;
    pub const SAMPLED_ROWS: usize = 3 * MAX_ROWS;
    pub const BLOCKS: usize = Self::SAMPLED_ROWS + SLOTS;
    pub const WORDS: usize = Self::BLOCKS + SLOTS * SLOT_BLOCKS;

    pub fn new() -> Self {
        Self { words: vec![0; Self::WORDS], requests: Vec::new(), rows: 0 }
    }

    /// Stands for the token that `slot` picked in the step before, which is still on the GPU.
    pub fn picked_by(slot: usize) -> u32 {
        (VOCABULARY + slot) as u32
    }

    /// Gives a request the next slot, and returns that.
    pub fn add_request(&mut self, request: usize, blocks: impl Iterator<Item = u32>) -> usize {
        let slot = self.requests.len();
        self.requests.push(request);
        let table = &mut self.words[Self::BLOCKS + slot * SLOT_BLOCKS..][..SLOT_BLOCKS];
        table.iter_mut().zip(blocks).for_each(|(word, block)| *word = block);
        slot
    }

    /// Adds a row for one of a slot's tokens. Its next token is picked from its last row.
    pub fn add_row(&mut self, slot: usize, position: usize, token: u32) {
        self.words[Self::TOKENS + self.rows] = token;
        self.words[Self::LENGTHS + self.rows] = position as u32 + 1;
        self.words[Self::SLOTS + self.rows] = slot as u32;
        self.words[Self::SAMPLED_ROWS + slot] = self.rows as u32;
        self.rows += 1;
    }

    /// The least of [`STEP_ROWS`] that holds its rows.
    pub fn padded_rows(&self) -> usize {
        STEP_ROWS[STEP_ROWS.partition_point(|&rows| rows < self.rows)]
    }
}
