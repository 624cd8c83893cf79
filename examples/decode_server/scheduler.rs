//! Continuous batching: requests join, leave and are swapped between steps.
//!
//! A step may be planned before the tokens of the one before are read, but not of any earlier one.

use anyhow::{Result, ensure};
use cupool::Driver;
use cupool::half::bf16;
use cupool::slab::Loan;

use crate::kv_cache::{KvCache, Table, blocks_for};
use crate::report::Counts;
use crate::requests::Request;
use crate::shape::{SLOTS, VOCABULARY};
use crate::step::Step;

/// With fewer free blocks than this, the youngest request is swapped out.
const LOW_BLOCKS: u32 = 4;
/// A request joins or comes back only if it leaves this many free, for the others to grow into.
pub const SPARE_BLOCKS: u32 = 16;

/// A request that has been admitted.
struct Sequence {
    id: usize,
    table: Table,
    /// How many of its tokens are in the KV cache, once the planned steps have run.
    cached: usize,
    /// Its slot in the last step that it took part in.
    slot: usize,
}

pub struct Scheduler<'a, D: Driver> {
    requests: &'a [Request],
    /// Each admitted request's prompt, then as much of its reply as has been read.
    texts: Vec<Vec<u32>>,
    /// The oldest is first.
    running: Vec<Sequence>,
    /// Each with its blocks on the host.
    swapped: Vec<(Sequence, Loan<bf16, D>)>,
    /// Each with the blocks on the GPU that are being filled for it.
    returning: Vec<(Sequence, Loan<bf16, D>)>,
}

impl<'a, D: Driver> Scheduler<'a, D> {
    pub fn new(requests: &'a [Request]) -> Self {
        Self { requests, texts: vec![], running: vec![], swapped: vec![], returning: vec![] }
    }

    /// The next step, or `None` when all are planned. The step before must have been queued.
    pub fn plan(&mut self, kv: &mut KvCache<D>, counts: &mut Counts) -> Result<Option<Step>> {
        self.retire(kv)?;
        self.resume(counts)?;
        let admitted = self.running.len() + self.swapped.len() + self.returning.len();
        let waiting = self.requests.get(self.texts.len());
        if admitted == 0 && waiting.is_none() {
            return Ok(None);
        }

        let free = kv.slab.free_blocks();
        if free < LOW_BLOCKS {
            // Pending blocks are those of the last swap, which are about to be free.
            if !kv.slab.has_pending()
                && let Some(mut youngest) = self.running.pop()
            {
                let on_host = kv.swap_out(&mut youngest.table)?;
                self.swapped.push((youngest, on_host));
            }
        } else if let Some((sequence, on_host)) =
            self.swapped.pop_if(|(_, loan)| loan.blocks().len() as u32 + SPARE_BLOCKS <= free)
        {
            self.returning.push((sequence, kv.swap_in(on_host)?));
        } else if let Some(request) = waiting
            && self.swapped.is_empty()
            && admitted < SLOTS
            && blocks_for(request.prompt.len()) + SPARE_BLOCKS <= free
        {
            self.admit(request, kv, counts)?;
        }
        Ok(Some(self.fill_step(kv)))
    }

    /// Caches the prefix of a prompt that has just run, and drops the requests that are complete.
    fn retire(&mut self, kv: &mut KvCache<D>) -> Result<()> {
        for sequence in &self.running {
            let request = &self.requests[sequence.id];
            if sequence.cached == request.prompt.len() {
                kv.remember(request.prefix(), &sequence.table)?;
            }
        }
        self.running.retain(|sequence| {
            let request = &self.requests[sequence.id];
            sequence.cached + 1 < request.prompt.len() + request.reply_tokens
        });
        Ok(())
    }

    /// Takes back the requests whose blocks have arrived. It waits for none.
    fn resume(&mut self, counts: &mut Counts) -> Result<()> {
        for (mut sequence, mut loan) in std::mem::take(&mut self.returning) {
            if loan.is_ready()? {
                sequence.table.own = loan.recall()?;
                counts.swapped_blocks += sequence.table.own.len();
                self.running.push(sequence);
            } else {
                self.returning.push((sequence, loan));
            }
        }
        self.running.sort_by_key(|sequence| sequence.id);
        Ok(())
    }

    fn admit(&mut self, request: &Request, kv: &KvCache<D>, counts: &mut Counts) -> Result<()> {
        let (mut table, cached) = match kv.reuse(request.prefix())? {
            Some(table) => (table, request.prefix().len()),
            None => (Table::default(), 0),
        };
        counts.reused_tokens += cached;
        counts.copied_blocks += table.own.len();
        ensure!(kv.grow(&mut table, request.prompt.len()), "the prompt's blocks were not free");
        self.running.push(Sequence { id: self.texts.len(), table, cached, slot: 0 });
        self.texts.push(request.prompt.clone());
        Ok(())
    }

    /// A request that needs a block and finds none sits the step out.
    fn fill_step(&mut self, kv: &KvCache<D>) -> Step {
        let mut step = Step::new();
        for sequence in &mut self.running {
            let end = self.requests[sequence.id].prompt.len().max(sequence.cached + 1);
            if kv.grow(&mut sequence.table, end) {
                let slot = step.add_request(sequence.id, sequence.table.indices());
                for position in sequence.cached..end {
                    let known = self.texts[sequence.id].get(position).copied();
                    step.add_row(slot, position, known.unwrap_or(Step::picked_by(sequence.slot)));
                }
                (sequence.cached, sequence.slot) = (end, slot);
            }
        }
        step
    }

    /// Takes the tokens that a step picked, by slot.
    pub fn record(&mut self, step: &Step, picked: &[u32]) -> Result<()> {
        for (&id, &token) in step.requests.iter().zip(picked) {
            ensure!(token < VOCABULARY as u32, "a logit of request {id} is not finite");
            self.texts[id].push(token);
        }
        Ok(())
    }

    pub fn into_replies(self) -> impl Iterator<Item = Vec<u32>> {
        let texts = self.texts.into_iter().zip(self.requests);
        texts.map(|(mut text, request)| text.split_off(request.prompt.len()))
    }
}
