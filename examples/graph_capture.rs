//! Captures work that allocates and frees. The pool keeps the graph's memory for it, and takes it
//! back once the graph is destroyed.

use anyhow::{Result, ensure};
use cupool::cudarc::driver::{CudaFunction, LaunchConfig};
use cupool::cudarc::nvrtc;
use cupool::{Buffer, Bytes, Lane, Launch, MIB, Pool};

const LEN: usize = 1 << 16;
const KERNEL: &str = r#"
extern "C" __global__ void twice(unsigned* y, const unsigned* x, unsigned len) {
    unsigned i = blockIdx.x * blockDim.x + threadIdx.x;
    if (i < len) y[i] = 2 * x[i];
}"#;

fn twice(lane: &Lane, kernel: &CudaFunction, x: &Buffer<u32>) -> Result<Buffer<u32>> {
    let (mut y, len) = (lane.alloc(x.len())?, x.len() as u32);
    let config = LaunchConfig::for_num_elems(len);
    // SAFETY: these are the kernel's arguments, and it stays below `len`.
    unsafe { Launch::new(lane.stream(), kernel).arg(&mut y).arg(x).arg(&len).launch(config) }?;
    Ok(y)
}

fn main() -> Result<()> {
    let context = cupool::context(0)?;
    // SAFETY: this only loads NVIDIA's library, as the first call into it would.
    let present = unsafe { nvrtc::sys::is_culib_present() };
    ensure!(present, "NVRTC was not found: add the CUDA libraries to LD_LIBRARY_PATH");
    let kernel = context.load_module(nvrtc::compile_ptx(KERNEL)?)?.load_function("twice")?;
    let stream = context.new_stream()?;
    let pool = Pool::device(&context).budget(64 * MIB).build()?;
    let mut lane = pool.lane(&stream)?;

    let mut input = lane.alloc::<u32>(LEN)?;
    let (graph, output) = lane.capture(|lane| {
        let temporary = twice(lane, &kernel, &input)?;
        twice(lane, &kernel, &temporary)
    })?;

    // The graph still writes where `temporary` was, so this buffer gets other memory.
    let bystander = lane.alloc_zeros::<u32>(LEN)?;
    // The pool orders each launch after the upload and before the download, on whichever stream.
    let other = context.new_stream()?;
    for value in 1..=3 {
        input.upload(&stream, &vec![value; LEN])?;
        graph.launch(&other)?;
        ensure!(output.to_vec(&stream)? == vec![4 * value; LEN], "launch {value} went wrong");
    }
    ensure!(bystander.to_vec(&stream)? == vec![0; LEN], "a launch wrote over a live buffer");
    let held_bytes = pool.stats().graph_bytes;

    drop((graph, input, output));
    pool.reclaim()?;
    ensure!(pool.stats().graph_bytes == 0, "the graph's memory did not return");
    println!("Three launches were right. The graph held {}, and gave it back.", Bytes(held_bytes));
    Ok(())
}
