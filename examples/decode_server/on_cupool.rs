//! The server's memory from cupool: a pool for each component, and the KV cache in a slab.

use std::sync::Arc;

use anyhow::{Context, Result};
use cudarc::driver::{CudaStream, SyncOnDrop};
use cupool::half::bf16;
use cupool::slab::Block;
use cupool::{Buffer, Graph, GraphGroup, Lane, MIB, Plain, Pool, Slab};

use crate::memory::{Component, KvBlocks, Memory};
use crate::shape::{BLOCK_VALUES, KV_BLOCKS, WEIGHT_BYTES};

const KV_BYTES: usize = KV_BLOCKS * BLOCK_VALUES * size_of::<bf16>();

/// Each lane keeps its pool alive.
pub struct OnCupool {
    weights: Lane,
    kv: Lane,
    activations: Lane,
    runtime: Lane,
    group: GraphGroup,
}

impl OnCupool {
    pub fn new(stream: Arc<CudaStream>) -> Result<Self> {
        let card = Pool::device(stream.context()).build()?;
        // A growing pool's budget is only a limit.
        let activations = card.child("activations", 256 * MIB).build()?;
        Ok(Self {
            // These two sizes are known, so the pools reserve them at once.
            weights: card.child("weights", WEIGHT_BYTES as u64).fixed().build()?.lane(&stream)?,
            kv: card.child("KV cache", KV_BYTES as u64).fixed().build()?.lane(&stream)?,
            activations: activations.lane(&stream)?,
            runtime: card.child("runtime", 64 * MIB).build()?.lane(&stream)?,
            group: activations.graph_group()?,
        })
    }
}

impl Memory for OnCupool {
    type Tensor<T: Plain> = Buffer<T>;
    type Kv = Slab<bf16>;
    type Graph = Graph;

    fn alloc<T: Plain>(&mut self, component: Component, len: usize) -> Result<Buffer<T>> {
        let lane = match component {
            Component::Weights => &mut self.weights,
            Component::Activations => &mut self.activations,
            Component::Runtime => &mut self.runtime,
        };
        Ok(lane.alloc(len)?)
    }

    fn kv_cache(&mut self) -> Result<Slab<bf16>> {
        Ok(Slab::new(&self.kv, KV_BLOCKS as u32, BLOCK_VALUES)?)
    }

    fn kv_address<'a>(&'a self, kv: &'a mut Slab<bf16>) -> Result<(u64, SyncOnDrop<'a>)> {
        Ok((kv.address_mut(self.kv.stream())?, SyncOnDrop::Sync(None)))
    }

    fn upload(&self, from: &[u32], to: &mut Buffer<u32>) -> Result<()> {
        Ok(to.upload(self.runtime.stream(), from)?)
    }

    fn download(&self, from: &Buffer<u32>, to: &mut [u32]) -> Result<()> {
        Ok(from.download(self.runtime.stream(), to)?)
    }

    fn capture(&mut self, mut step: impl FnMut(&mut Self) -> Result<()>) -> Result<Graph> {
        // The step borrows all the other lanes, so one more runs the capture.
        let mut lane = self.activations.pool().lane(self.activations.stream())?;
        Ok(lane.capture_in(self.group, |_| step(self))?.0)
    }

    fn launch(&self, graph: &Graph) -> Result<()> {
        Ok(graph.launch(self.activations.stream())?)
    }
}

impl KvBlocks for Slab<bf16> {
    type Block = Block;

    fn take(&mut self) -> Result<Block> {
        Slab::take(self).context("the KV cache is full")
    }

    fn give_back(&mut self, block: Block) {
        drop(block);
    }

    fn index(block: &Block) -> u32 {
        block.index()
    }
}
