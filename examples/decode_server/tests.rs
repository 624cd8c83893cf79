//! The server's own code on the simulated device, which judges the order of all its work.

use anyhow::Result;
use cupool::sim::{Sim, SimKernel, SimStream};

use crate::engine::Settings;
use crate::kernels::Kernels;
use crate::kv_cache::KvCache;
use crate::machine::Machine;
use crate::report::{Counts, Run};
use crate::requests::{Request, random_turns};
use crate::scheduler::Scheduler;
use crate::shape::*;
use crate::step::Step;
use crate::turns::{self, Workload};

/// Its kernels compute nothing. The two that take the KV cache would seem to touch the blocks that
/// are on loan too, so they touch nothing.
fn machine(sim: &Sim, budget_bytes: u64) -> Result<Machine<Sim>> {
    let kernels = Kernels::by_name(|name| match name {
        "rotate_and_store" | "attend" => Ok(SimKernel::new(|_, _| {})),
        _ => Ok(SimKernel::default()),
    })?;
    Machine::new(sim.clone(), [sim.stream(), sim.stream()], kernels, budget_bytes)
}

/// Stands for the model: the next token depends on all the text so far.
fn next_token(text: &[u32]) -> u32 {
    text.iter().fold(7, |hash, token| (hash * 31 + token) % 16381)
}

fn whole_text(request: &Request) -> Vec<u32> {
    let mut text = request.prompt.clone();
    (0..request.reply_tokens).for_each(|_| text.push(next_token(&text)));
    text
}

/// Plays the kernels' part in a step. Each row stores a byte of its token where the block table says,
/// and each slot then checks that the table leads to its own text. Returns the picked tokens.
fn play(
    stream: &SimStream,
    cache: u64,
    step: &Step,
    texts: &[Vec<u32>],
    last_picked: &[u32],
) -> Vec<u32> {
    let word = |at: usize| step.words[at] as usize;
    let place = |slot: usize, position: usize| {
        let block = word(Step::BLOCKS + slot * SLOT_BLOCKS + position / BLOCK_TOKENS);
        cache + (2 * block * BLOCK_VALUES + position % BLOCK_TOKENS) as u64
    };
    for row in (0..step.padded_rows()).filter(|row| word(Step::LENGTHS + row) > 0) {
        let (slot, position) = (word(Step::SLOTS + row), word(Step::LENGTHS + row) - 1);
        let token = word(Step::TOKENS + row);
        let token = token.checked_sub(VOCABULARY).map_or(token as u32, |slot| last_picked[slot]);
        assert_eq!(token, texts[step.requests[slot]][position]);
        stream.write(place(slot, position), 1, token as u8);
    }
    let pick = |(slot, &request): (usize, &usize)| {
        let row = word(Step::SAMPLED_ROWS + slot);
        assert_eq!(word(Step::SLOTS + row), slot);
        let text = &texts[request][..word(Step::LENGTHS + row)];
        // One position of each block, and another in the next step, keeps the test quick.
        for position in (text.len() % BLOCK_TOKENS..text.len()).step_by(BLOCK_TOKENS) {
            stream.check(place(slot, position), 1, text[position] as u8);
        }
        next_token(text)
    };
    step.requests.iter().enumerate().map(pick).collect()
}

/// Schedules some requests, with each step's tokens read one step late, and checks the replies.
fn schedule(seed: u64, kv_blocks: u32, max_prefixes: usize) -> Result<Counts> {
    let sim = Sim::new(1 << 30).with_seed(seed);
    let machine = machine(&sim, 1 << 30)?;
    let lane = machine.gpu.lane(&machine.compute)?;
    let mut kv = KvCache::new(&lane, kv_blocks, max_prefixes, &machine.swap_space)?;
    let requests = random_turns(seed, 1, 32).remove(0);
    let texts: Vec<_> = requests.iter().map(whole_text).collect();

    let (mut scheduler, mut counts) = (Scheduler::new(&requests), Counts::default());
    let mut last = (Step::new(), Vec::new());
    while let Some(step) = scheduler.plan(&mut kv, &mut counts)? {
        let cache = kv.slab.address_mut(&machine.compute)?;
        let picked = play(&machine.compute, cache, &step, &texts, &last.1);
        scheduler.record(&last.0, &last.1)?;
        last = (step, picked);
        counts.steps += 1;
        assert!(counts.steps < 10_000, "the scheduler is stuck");
    }
    scheduler.record(&last.0, &last.1)?;
    let expected = requests.iter().zip(&texts).map(|(it, text)| text[it.prompt.len()..].to_vec());
    assert!(scheduler.into_replies().eq(expected));

    sim.synchronize();
    sim.assert_clean();
    assert_eq!(machine.swap_space.free_blocks(), machine.swap_space.blocks());
    assert_eq!(kv.slab.free_blocks() == kv_blocks, max_prefixes == 0);
    Ok(counts)
}

#[test]
fn block_tables_lead_to_each_requests_own_tokens() -> Result<()> {
    let counts = schedule(1, Settings::PLAIN.kv_blocks, 0)?;
    assert_eq!((counts.reused_tokens, counts.swapped_blocks), (0, 0));
    Ok(())
}

#[test]
fn a_cached_prefix_is_shared_and_its_last_block_copied() -> Result<()> {
    let all = schedule(1, Settings::PLAIN.kv_blocks, 8)?;
    let one = schedule(1, Settings::PLAIN.kv_blocks, 1)?;
    assert!(all.copied_blocks > 0 && one.reused_tokens > 0);
    assert!(all.reused_tokens > one.reused_tokens);
    Ok(())
}

#[test]
fn swapped_requests_come_back_with_their_tokens() -> Result<()> {
    for (seed, max_prefixes) in [(1, 0), (2, 8), (3, 8)] {
        assert!(schedule(seed, 80, max_prefixes)?.swapped_blocks > 0);
    }
    Ok(())
}

#[test]
fn a_logit_that_is_not_finite_stops_the_run() -> Result<()> {
    let machine = machine(&Sim::new(1 << 30), 1 << 30)?;
    let mut kv = KvCache::new(&machine.gpu.lane(&machine.compute)?, 64, 0, &machine.swap_space)?;
    let requests = random_turns(1, 1, 1).remove(0);
    let mut scheduler = Scheduler::new(&requests);
    let step = scheduler.plan(&mut kv, &mut Counts::default())?.unwrap();
    assert!(scheduler.record(&step, &[VOCABULARY as u32]).is_err());
    Ok(())
}

#[test]
fn models_take_turns_with_no_graph_captured_again() -> Result<()> {
    let settings = Settings { kv_blocks: 48, ..Settings::FULL };
    let sim = Sim::new(1 << 30);
    let models = [1, 2].map(crate::model::random_weights);
    let workload = Workload { models, turns: random_turns(1, 3, 8) };
    let run = turns::by_switching(&machine(&sim, settings.pool_bytes())?, &workload, settings)?;
    run.check_features(&Run::default())?;
    assert_eq!(sim.calls("begin_capture"), 2 * STEP_ROWS.len() as u64);
    sim.assert_clean();

    let roomy = machine(&sim, 2 * settings.pool_bytes())?;
    let error = turns::by_switching(&roomy, &workload, settings).err().unwrap();
    assert!(error.to_string().contains("both models"), "{error}");
    Ok(())
}

#[test]
fn a_wrong_token_or_an_unused_feature_fails_the_run() {
    let run = |token: u32, swapped_blocks: usize| {
        let mut run = Run::default();
        run.replies = vec![vec![1, token]];
        let (overlapped_steps, reused_tokens, copied_blocks) = (1, 1, 1);
        run.counts =
            Counts { steps: 1, overlapped_steps, reused_tokens, copied_blocks, swapped_blocks };
        run
    };
    assert!(run(2, 1).check_tokens(&run(2, 0)).is_ok());
    assert!(run(3, 1).check_tokens(&run(2, 1)).is_err());
    assert!(run(2, 1).check_features(&Run::default()).is_ok());
    assert!(run(2, 0).check_features(&Run::default()).is_err());
    assert!(run(2, 1).check_features(&run(2, 1)).is_err());
}
