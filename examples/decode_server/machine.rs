//! What the models share: the GPU's budget, two streams, pinned memory and the kernels.

use std::sync::Arc;

use anyhow::Result;
use cupool::driver::Launcher;
use cupool::half::bf16;
use cupool::{Backing, Lane, Pool, Slab};

use crate::kernels::Kernels;
use crate::shape::{BLOCK_VALUES, SLOT_BLOCKS, SLOTS};

pub struct Machine<D: Launcher> {
    /// Each model's pool is a child of this one.
    pub gpu: Pool<D>,
    pub pinned: Pool<D>,
    pub compute: Arc<D::Stream>,
    /// Pinned memory for each step's input and output.
    pub staging: Lane<D>,
    /// Pinned KV blocks, enough for every slot. Its stream is the one for swaps.
    pub swap_space: Slab<bf16, D>,
    pub kernels: Kernels<D>,
}

impl<D: Launcher> Machine<D> {
    pub fn new(
        driver: D,
        [compute, transfer]: [Arc<D::Stream>; 2],
        kernels: Kernels<D>,
        budget_bytes: u64,
    ) -> Result<Self> {
        let gpu = Pool::builder(driver).name("GPU").budget(budget_bytes).build()?;
        let pinned = gpu.companion(Backing::Pinned).name("pinned").build()?;
        let staging = pinned.lane(&compute)?;
        let swap_space =
            Slab::new(&pinned.lane(&transfer)?, (SLOTS * SLOT_BLOCKS) as u32, BLOCK_VALUES)?;
        Ok(Self { gpu, pinned, compute, staging, swap_space, kernels })
    }
}
