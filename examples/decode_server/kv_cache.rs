//! A paged KV cache in a slab, with shared prefixes and swapping to the host.

use std::collections::HashMap;
use std::iter;

use anyhow::{Context, Result};
use cupool::half::bf16;
use cupool::slab::{Batch, Block, Loan, SharedBlock};
use cupool::{Driver, Lane, Slab};

use crate::shape::{BLOCK_TOKENS, BLOCK_VALUES};

/// One request's blocks. Dropping it gives them back, which is safe once its steps are queued.
#[derive(Default)]
pub struct Table {
    /// The whole blocks of a cached prefix, which are only read.
    shared: Vec<SharedBlock>,
    pub own: Batch,
}

impl Table {
    pub fn indices(&self) -> impl Iterator<Item = u32> + Clone {
        self.shared.iter().map(SharedBlock::index).chain(self.own.indices())
    }
}

pub fn blocks_for(tokens: usize) -> u32 {
    tokens.div_ceil(BLOCK_TOKENS) as u32
}

pub struct KvCache<'a, D: Driver> {
    pub slab: Slab<bf16, D>,
    swap_space: &'a Slab<bf16, D>,
    compute: Lane<D>,
    /// It allocates nothing, but a stream needs a lane to be lent blocks.
    transfer: Lane<D>,
    prefixes: HashMap<Vec<u32>, Vec<SharedBlock>>,
    max_prefixes: usize,
}

impl<'a, D: Driver> KvCache<'a, D> {
    /// Swaps run on the stream of `swap_space`, a slab of pinned memory.
    pub fn new(
        lane: &Lane<D>,
        blocks: u32,
        max_prefixes: usize,
        swap_space: &'a Slab<bf16, D>,
    ) -> Result<Self> {
        Ok(Self {
            slab: Slab::new(lane, blocks, BLOCK_VALUES)?,
            swap_space,
            compute: lane.clone(),
            transfer: lane.pool().lane(swap_space.as_view().stream())?,
            prefixes: HashMap::new(),
            max_prefixes,
        })
    }

    /// Makes room in `table` for so many tokens in all, and says whether it could.
    pub fn grow(&self, table: &mut Table, tokens: usize) -> bool {
        let missing = blocks_for(tokens) - (table.shared.len() + table.own.len()) as u32;
        self.slab.take_batch(missing).is_some_and(|blocks| table.own.append(blocks).is_ok())
    }

    /// Caches a copy of the prefix with which `table` starts, if it is new and there is room.
    pub fn remember(&mut self, prefix: &[u32], table: &Table) -> Result<()> {
        if self.prefixes.len() < self.max_prefixes
            && !self.prefixes.contains_key(prefix)
            && let Some(mut copy) = self.slab.take_batch(blocks_for(prefix.len()))
        {
            let from = table.indices().take(copy.len());
            self.slab.copy_blocks(self.compute.stream(), &mut copy, &self.slab, from)?;
            let blocks = iter::from_fn(|| copy.pop_front()).map(Block::share).collect();
            self.prefixes.insert(prefix.to_vec(), blocks);
        }
        Ok(())
    }

    /// A table that holds `prefix` already, if that is cached.
    pub fn reuse(&self, prefix: &[u32]) -> Result<Option<Table>> {
        let Some(blocks) = self.prefixes.get(prefix) else { return Ok(None) };
        // The request will write the rest of a block that is not full, so it gets a copy of that.
        let (whole, partial) = blocks.split_at(prefix.len() / BLOCK_TOKENS);
        let mut own = self.slab.take_batch(partial.len() as u32).context("no block is free")?;
        let from = partial.iter().map(SharedBlock::index);
        self.slab.copy_blocks(self.compute.stream(), &mut own, &self.slab, from)?;
        Ok(Some(Table { shared: whole.to_vec(), own }))
    }

    /// Starts to move a table's own blocks to the host, and returns the host's. The GPU's become
    /// free when the copy ends. No step waits for it.
    pub fn swap_out(&self, table: &mut Table) -> Result<Loan<bf16, D>> {
        let mut on_gpu = self.slab.lend(&mut table.own, self.transfer.stream())?;
        self.copy_to(self.swap_space, &mut on_gpu).context("swapping out")
    }

    /// Starts to move them back. Once the result is ready, `recall` gives the table's own blocks.
    pub fn swap_in(&self, mut on_host: Loan<bf16, D>) -> Result<Loan<bf16, D>> {
        self.copy_to(&self.slab, &mut on_host).context("swapping in")
    }

    fn copy_to(&self, slab: &Slab<bf16, D>, from: &mut Loan<bf16, D>) -> Result<Loan<bf16, D>> {
        let mut blocks = slab.take_batch(from.blocks().len() as u32).context("the slab is full")?;
        let mut to = slab.lend(&mut blocks, self.transfer.stream())?;
        to.copy_from(from)?;
        Ok(to)
    }
}
