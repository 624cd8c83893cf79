//! The sizes of the model and of the server, which the kernels get as macros.

pub const LAYERS: usize = 12;
pub const WIDTH: usize = HEADS * HEAD_WIDTH;
pub const HEADS: usize = 16;
pub const KV_HEADS: usize = 4;
/// The tests have a narrow model, since the simulated device keeps its bytes on the host.
pub const HEAD_WIDTH: usize = if cfg!(test) { 2 } else { 128 };
pub const KV_WIDTH: usize = KV_HEADS * HEAD_WIDTH;
pub const QKV_WIDTH: usize = WIDTH + 2 * KV_WIDTH;
pub const MLP_WIDTH: usize = 44 * HEAD_WIDTH;
pub const VOCABULARY: usize = 16384;

/// The values in the layers' matrices, the embedding and the output head.
pub const PARAMETERS: usize =
    WIDTH * (LAYERS * (QKV_WIDTH + WIDTH + 3 * MLP_WIDTH) + 2 * VOCABULARY);

/// Requests served at once.
pub const SLOTS: usize = 64;
/// The longest prompt and reply together.
pub const MAX_TOKENS: usize = 256;
/// The most tokens in one step, prompts and replies together.
pub const MAX_ROWS: usize = 256;
/// A step is padded to one of these, so that each has a graph.
pub const STEP_ROWS: [usize; 15] = [1, 2, 4, 8, 16, 24, 32, 40, 48, 56, 64, 96, 128, 192, MAX_ROWS];

pub const BLOCK_TOKENS: usize = 16;
/// A KV block is laid out as `[layer][key or value][token][KV_WIDTH]`.
pub const BLOCK_VALUES: usize = LAYERS * 2 * BLOCK_TOKENS * KV_WIDTH;
pub const SLOT_BLOCKS: usize = MAX_TOKENS / BLOCK_TOKENS;

/// Threads in each block of every kernel.
pub const THREADS: usize = 128;
/// The part of a matrix product that one block of threads computes.
pub const TILE_ROWS: usize = 32;
pub const TILE_OUTPUTS: usize = 16;

/// The compiler options that define these sizes in `kernels.cu`.
pub fn macros() -> Vec<String> {
    macro_rules! define {
        ($($name:ident)*) => { vec![$(format!("-D{}={}", stringify!($name), $name)),*] };
    }
    define!(WIDTH HEADS KV_HEADS HEAD_WIDTH KV_WIDTH QKV_WIDTH MLP_WIDTH VOCABULARY SLOTS MAX_TOKENS
        MAX_ROWS BLOCK_TOKENS BLOCK_VALUES SLOT_BLOCKS THREADS TILE_ROWS TILE_OUTPUTS)
}
