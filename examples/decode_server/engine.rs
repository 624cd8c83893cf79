//! One model in a pool of its own, with its KV cache and graphs, and the loop that serves it.

use std::collections::{HashMap, VecDeque};

use anyhow::Result;
use cupool::driver::{Addressable, Launcher};
use cupool::half::bf16;
use cupool::{Graph, HostBuffer, Lane, MIB, Pool};

use crate::kv_cache::KvCache;
use crate::machine::Machine;
use crate::model::Model;
use crate::report::Counts;
use crate::requests::Request;
use crate::scheduler::{SPARE_BLOCKS, Scheduler};
use crate::shape::{BLOCK_VALUES, PARAMETERS, SLOT_BLOCKS, SLOTS, STEP_ROWS};
use crate::step::Step;

const ACTIVATION_BYTES: u64 = 32 * MIB;

#[derive(Clone, Copy)]
pub struct Settings {
    pub kv_blocks: u32,
    /// Cached prefixes are never evicted, so this many must leave room for a whole request.
    pub max_prefixes: usize,
    pub graphs: bool,
    /// Whether a step is queued before the tokens of the one before are read.
    pub overlap: bool,
}

impl Settings {
    /// The control has no feature, and so many blocks that it never swaps.
    pub const PLAIN: Self = Self {
        kv_blocks: (SLOTS * SLOT_BLOCKS) as u32 + SPARE_BLOCKS,
        max_prefixes: 0,
        graphs: false,
        overlap: false,
    };
    pub const FULL: Self = Self { kv_blocks: 192, max_prefixes: 8, graphs: true, overlap: true };

    pub fn pool_bytes(self) -> u64 {
        let values = PARAMETERS + self.kv_blocks as usize * BLOCK_VALUES;
        (values * size_of::<bf16>()) as u64 + ACTIVATION_BYTES
    }
}

pub struct Engine<'a, D: Launcher> {
    /// By their number of rows.
    graphs: HashMap<usize, Graph<D>>,
    model: Model<D>,
    kv: KvCache<'a, D>,
    lane: Lane<D>,
    pub pool: Pool<D>,
    machine: &'a Machine<D>,
    settings: Settings,
}

impl<'a, D: Launcher + Addressable> Engine<'a, D> {
    pub fn load(machine: &'a Machine<D>, weights: &[bf16], settings: Settings) -> Result<Self> {
        let pool = machine.gpu.child("model", settings.pool_bytes()).fixed().build()?;
        let lane = pool.lane(&machine.compute)?;
        let model = Model::load(&lane, weights)?;
        let kv =
            KvCache::new(&lane, settings.kv_blocks, settings.max_prefixes, &machine.swap_space)?;
        Ok(Self { graphs: HashMap::new(), model, kv, lane, pool, machine, settings })
    }

    /// Captures the ordinary forward pass, with its allocations and frees, at each size of step. The
    /// graphs are in one group, so they use the same memory for their activations.
    pub fn capture(&mut self) -> Result<()> {
        let (group, kernels) = (self.pool.graph_group()?, &self.machine.kernels);
        for rows in STEP_ROWS.into_iter().rev().filter(|_| self.settings.graphs) {
            let forward = |lane: &mut _| self.model.forward(lane, kernels, &self.kv.slab, rows);
            self.graphs.insert(rows, self.lane.capture_in(group, forward)?.0);
        }
        Ok(())
    }

    /// Returns a reply for each request.
    pub fn serve(&mut self, requests: &[Request], counts: &mut Counts) -> Result<Vec<Vec<u32>>> {
        let mut scheduler = Scheduler::new(requests);
        let mut unread = VecDeque::new();
        while let Some(step) = scheduler.plan(&mut self.kv, counts)? {
            unread.push_back((self.queue(&step)?, step));
            counts.steps += 1;
            if unread.len() > usize::from(self.settings.overlap)
                && let Some((picked, step)) = unread.pop_front()
            {
                // The copy into `picked` has marked itself, so this waits for no later step.
                scheduler.record(&step, picked.read()?)?;
                if let Some((next, _)) = unread.front() {
                    counts.overlapped_steps += usize::from(!next.is_ready()?);
                }
            }
        }
        for (picked, step) in unread {
            scheduler.record(&step, picked.read()?)?;
        }
        Ok(scheduler.into_replies().collect())
    }

    /// Queues a step without waiting, and returns the buffer in which its tokens will arrive.
    fn queue(&mut self, step: &Step) -> Result<HostBuffer<u32, D>> {
        let Machine { compute, staging, kernels, .. } = self.machine;
        // The pool does not reuse this buffer until the copy from it has run.
        let mut words = staging.alloc_host(Step::WORDS)?;
        words.write()?.copy_from_slice(&step.words);
        self.model.step.copy_from(compute, &words)?;
        match self.graphs.get(&step.padded_rows()) {
            Some(graph) => graph.launch(compute)?,
            None => self.model.forward(&self.lane, kernels, &self.kv.slab, step.padded_rows())?,
        }
        let mut picked = staging.alloc_host(SLOTS)?;
        picked.copy_from(compute, &self.model.picked)?;
        Ok(picked)
    }
}
