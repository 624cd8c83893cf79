//! A Llama-shaped decoder with bf16 weights. As in a tensor library, each operation allocates its
//! result, which is dropped after its last use.

use anyhow::Result;
use cupool::driver::Launcher;
use cupool::half::bf16;
use cupool::{Buffer, Lane, SharedBuffer, Slab};

use crate::kernels::{Kernels, grid};
use crate::shape::*;
use crate::step::Step;

type Tensor<D> = Buffer<bf16, D>;
/// A range of the one buffer of weights. It has a row for each output.
type Matrix<D> = SharedBuffer<bf16, D>;

/// Stands for a file of weights that has been read into ordinary host memory.
pub fn random_weights(seed: u64) -> Vec<bf16> {
    let (mut random, limit) = (fastrand::Rng::with_seed(seed), (3.0 / WIDTH as f32).sqrt());
    (0..PARAMETERS).map(|_| bf16::from_f32(f32::from(random.i16(..)) / 32768.0 * limit)).collect()
}

struct Layer<D: Launcher> {
    qkv: Matrix<D>,
    output: Matrix<D>,
    gate_up: Matrix<D>,
    down: Matrix<D>,
}

pub struct Model<D: Launcher> {
    embedding: Matrix<D>,
    layers: Vec<Layer<D>>,
    head: Matrix<D>,
    /// The words of a [`Step`]. It and `picked` keep their addresses, for the graphs.
    pub step: Buffer<u32, D>,
    /// Each slot's next token. The next step reads it here, so it need not wait for the host.
    pub picked: Buffer<u32, D>,
}

impl<D: Launcher> Model<D> {
    pub fn load(lane: &Lane<D>, weights: &[bf16]) -> Result<Self> {
        let mut storage = lane.alloc(PARAMETERS)?.share();
        storage.upload(lane.stream(), weights)?;
        let mut end = 0;
        let mut matrix = |outputs: usize, inputs: usize| {
            end += outputs * inputs;
            storage.narrow(end - outputs * inputs..end)
        };
        let (embedding, head) = (matrix(VOCABULARY, WIDTH)?, matrix(VOCABULARY, WIDTH)?);
        let layer = |_| {
            Ok(Layer {
                qkv: matrix(QKV_WIDTH, WIDTH)?,
                output: matrix(WIDTH, WIDTH)?,
                gate_up: matrix(2 * MLP_WIDTH, WIDTH)?,
                down: matrix(WIDTH, MLP_WIDTH)?,
            })
        };
        let layers = (0..LAYERS).map(layer).collect::<Result<_>>()?;
        let (step, picked) = (lane.alloc_zeros(Step::WORDS)?, lane.alloc_zeros(SLOTS)?);
        Ok(Self { embedding, layers, head, step, picked })
    }

    /// Queues one step over the first `rows` rows of `self.step`.
    pub fn forward(
        &mut self,
        lane: &Lane<D>,
        kernels: &Kernels<D>,
        kv: &Slab<bf16, D>,
        rows: usize,
    ) -> Result<()> {
        let mut ops = Ops { lane, kernels, kv, step: &self.step, rows };
        let mut x = ops.embed(&self.embedding, &self.picked)?;
        for (index, layer) in (0..).zip(&self.layers) {
            let mut y = ops.normalize(&x)?;
            y = ops.linear(&y, &layer.qkv)?;
            y = ops.rotate_and_store(&y, index)?;
            y = ops.attend(&y, index)?;
            y = ops.linear(&y, &layer.output)?;
            x = ops.add(&x, &y)?;
            y = ops.normalize(&x)?;
            y = ops.linear(&y, &layer.gate_up)?;
            y = ops.gate(&y)?;
            y = ops.linear(&y, &layer.down)?;
            x = ops.add(&x, &y)?;
        }
        ops.rows = rows.min(SLOTS);
        x = ops.select_rows(&x)?;
        x = ops.normalize(&x)?;
        x = ops.linear(&x, &self.head)?;
        let mut pick = lane.launch_builder(&kernels.pick);
        // SAFETY: `x` has that many rows of logits, and there are no more than slots.
        unsafe { pick.arg(&mut self.picked).arg(&x).launch(grid(ops.rows)) }?;
        Ok(())
    }
}

/// The operations of one step. Each takes and returns tensors of `rows` rows.
struct Ops<'a, D: Launcher> {
    lane: &'a Lane<D>,
    kernels: &'a Kernels<D>,
    kv: &'a Slab<bf16, D>,
    step: &'a Buffer<u32, D>,
    rows: usize,
}

impl<D: Launcher> Ops<'_, D> {
    fn embed(&self, table: &Matrix<D>, picked: &Buffer<u32, D>) -> Result<Tensor<D>> {
        let mut out = self.lane.alloc(self.rows * WIDTH)?;
        // SAFETY: a step names only tokens of the vocabulary and slots of `picked`.
        unsafe {
            let mut call = self.lane.launch_builder(&self.kernels.embed);
            call.arg(&mut out).arg(table).arg(self.step).arg(picked).launch(grid(self.rows))?;
        }
        Ok(out)
    }

    fn select_rows(&self, x: &Tensor<D>) -> Result<Tensor<D>> {
        let mut out = self.lane.alloc(self.rows * WIDTH)?;
        // SAFETY: a step names only its own rows, and `x` has them all.
        unsafe {
            let mut call = self.lane.launch_builder(&self.kernels.select_rows);
            call.arg(&mut out).arg(x).arg(self.step).launch(grid(self.rows))?;
        }
        Ok(out)
    }

    fn normalize(&self, x: &Tensor<D>) -> Result<Tensor<D>> {
        let mut out = self.lane.alloc(x.len())?;
        // SAFETY: both tensors are `WIDTH` wide.
        unsafe {
            let mut call = self.lane.launch_builder(&self.kernels.normalize);
            call.arg(&mut out).arg(x).launch(grid(self.rows))?;
        }
        Ok(out)
    }

    fn linear(&self, x: &Tensor<D>, matrix: &Matrix<D>) -> Result<Tensor<D>> {
        let inputs = x.len() / self.rows;
        let outputs = matrix.len() / inputs;
        let mut out = self.lane.alloc(self.rows * outputs)?;
        let tiles = self.rows.div_ceil(TILE_ROWS) * (outputs / TILE_OUTPUTS);
        let [rows, inputs, outputs] = [self.rows, inputs, outputs].map(|size| size as u32);
        // SAFETY: the sizes are those of the three tensors, and `inputs` is `WIDTH` or `MLP_WIDTH`.
        unsafe {
            let mut call = self.lane.launch_builder(&self.kernels.linear);
            call.arg(&mut out).arg(x).arg(matrix);
            call.arg(&rows).arg(&inputs).arg(&outputs).launch(grid(tiles))?;
        }
        Ok(out)
    }

    fn add(&self, a: &Tensor<D>, b: &Tensor<D>) -> Result<Tensor<D>> {
        let mut out = self.lane.alloc(a.len())?;
        // SAFETY: all three tensors are `WIDTH` wide, which is a whole number of blocks.
        unsafe {
            let mut call = self.lane.launch_builder(&self.kernels.add);
            call.arg(&mut out).arg(a).arg(b).launch(grid(a.len() / (8 * THREADS)))?;
        }
        Ok(out)
    }

    fn gate(&self, x: &Tensor<D>) -> Result<Tensor<D>> {
        let len = x.len() / 2;
        let (mut out, end) = (self.lane.alloc(len)?, len as u32);
        // SAFETY: `x` is twice as wide as `out`, and the kernel stops at `end`.
        unsafe {
            let mut call = self.lane.launch_builder(&self.kernels.gate);
            call.arg(&mut out).arg(x).arg(&end).launch(grid(len.div_ceil(8 * THREADS)))?;
        }
        Ok(out)
    }

    fn rotate_and_store(&self, qkv: &Tensor<D>, layer: u32) -> Result<Tensor<D>> {
        let mut out = self.lane.alloc(self.rows * WIDTH)?;
        // SAFETY: `qkv` is `QKV_WIDTH` wide, and each row's position is in a block of its own request.
        unsafe {
            let mut call = self.lane.launch_builder(&self.kernels.rotate_and_store);
            call.arg(&mut out).arg(self.kv).arg(qkv).arg(self.step).arg(&layer);
            call.launch(grid(self.rows * KV_HEADS))?;
        }
        Ok(out)
    }

    fn attend(&self, queries: &Tensor<D>, layer: u32) -> Result<Tensor<D>> {
        let mut out = self.lane.alloc(queries.len())?;
        // SAFETY: `queries` is `WIDTH` wide, and each request holds a block for all its positions.
        unsafe {
            let mut call = self.lane.launch_builder(&self.kernels.attend);
            call.arg(&mut out).arg(queries).arg(self.kv).arg(self.step).arg(&layer);
            call.launch(grid(self.rows * HEADS))?;
        }
        Ok(out)
    }
}
