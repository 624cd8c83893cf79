//! A forward pass as a CUDA graph, beside eager requests.

use std::path::Path;
use std::time::Instant;

use anyhow::{Context, Result, ensure};
use cupool_candle::Scope;
use cupool_candle::cupool::cudarc::driver::sys::{CUgraphInstantiate_flags, CUstreamCaptureMode};
use fastrand::Rng;

use crate::bert::Bert;
use crate::setup::Setup;
use crate::{Server, ids};

const REPLAYS: u32 = 100;

pub fn replay(folder: Option<&Path>) -> Result<()> {
    let (device, memory) = Setup::Cupool.start(None)?;
    let (cuda, pool) = (device.as_cuda_device()?, memory.pool.context("this set-up has a pool")?);
    let (mut bert, mut random, stream) =
        (Bert::load(folder, &device)?, Rng::with_seed(1), cuda.cuda_stream());
    let vocabulary = bert.config.vocab_size;
    let input = ids(&mut random, (4, 64), vocabulary, &device)?;

    // A replay cannot read the host's slices, so a first pass leaves candle's small uploads on the GPU.
    let uploads = cuda.enable_cuda_graph_htod_cache();
    bert.embed(&input)?;
    // A lone graph has no other to share its temporaries with, and is smaller in the pool.
    let mode = CUstreamCaptureMode::CU_STREAM_CAPTURE_MODE_THREAD_LOCAL;
    Scope::pool(&pool)?.run(|| stream.begin_capture(mode))?;
    let output = bert.embed(&input);
    let graph = stream.end_capture(CUgraphInstantiate_flags(0));
    let (output, graph) = (output?, graph?.context("nothing was captured")?);
    drop(uploads);

    let (mut replay_seconds, mut eager_seconds) = (0.0, 0.0);
    for _ in 0..REPLAYS {
        // This request's tensors would be overwritten if they shared the graph's memory.
        bert.serve(&mut random)?;
        let next = ids(&mut random, (4, 64), vocabulary, &device)?;
        let start = Instant::now();
        let expected = bert.embed(&next)?;
        device.synchronize()?;
        eager_seconds += start.elapsed().as_secs_f64();
        input.slice_set(&next, 0, 0)?;
        let start = Instant::now();
        graph.launch()?;
        device.synchronize()?;
        replay_seconds += start.elapsed().as_secs_f64();
        ensure!(output.to_vec2::<f32>()? == expected.to_vec2::<f32>()?, "a replay differs");
    }
    let [replay_us, eager_us] =
        [replay_seconds, eager_seconds].map(|it| it * 1e6 / f64::from(REPLAYS));
    println!(
        "{REPLAYS} replays are identical to eager passes, and take {replay_us:.0} µs against {eager_us:.0}"
    );
    println!("the graph holds {} KiB", pool.stats().graph_bytes >> 10);
    Ok(())
}
