//! The traffic: random questions, each after one of a few system prompts.

use std::ops::Range;

use fastrand::Rng;

use crate::shape::{MAX_ROWS, MAX_TOKENS, SLOTS, VOCABULARY};

/// One of these ends on the edge of a KV block, and the others end inside one.
const SYSTEM_TOKENS: [usize; 4] = [40, 64, 75, 100];
const QUESTION_TOKENS: Range<usize> = 8..40;
const REPLY_TOKENS: Range<usize> = 32..116;

const MAX_PROMPT_TOKENS: usize = SYSTEM_TOKENS[3] + QUESTION_TOKENS.end;
const _: () = assert!(MAX_PROMPT_TOKENS + REPLY_TOKENS.end <= MAX_TOKENS);
const _: () = assert!(MAX_PROMPT_TOKENS + SLOTS <= MAX_ROWS, "a step takes in one whole prompt");

pub struct Request {
    pub prompt: Vec<u32>,
    /// How much of the prompt is worth caching. That is never all of it.
    prefix_tokens: usize,
    pub reply_tokens: usize,
}

impl Request {
    pub fn prefix(&self) -> &[u32] {
        &self.prompt[..self.prefix_tokens]
    }
}

/// So many requests for each turn. All turns have the same system prompts.
pub fn random_turns(seed: u64, turns: usize, requests: usize) -> Vec<Vec<Request>> {
    let text = |random: &mut Rng, len| -> Vec<u32> {
        (0..len).map(|_| random.u32(..VOCABULARY as u32)).collect()
    };
    let mut random = Rng::with_seed(seed);
    let systems = SYSTEM_TOKENS.map(|len| text(&mut random, len));
    let mut request = || {
        let system = &systems[random.usize(..systems.len())][..];
        let (len, reply_tokens) = (random.usize(QUESTION_TOKENS), random.usize(REPLY_TOKENS));
        let prompt = [system, &text(&mut random, len)].concat();
        Request { prompt, prefix_tokens: system.len(), reply_tokens }
    };
    (0..turns).map(|_| (0..requests).map(|_| request()).collect()).collect()
}
