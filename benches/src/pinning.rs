//! Pinning host memory on a GPU: how fast it is, how long it holds up another thread, and what it
//! adds to a fork. `cuMemHostAlloc` is the control.

use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, mpsc};
use std::thread;
use std::time::{Duration, Instant};

use cupool::cudarc::driver::{CudaContext, result};
use cupool::{Backing, GIB, MIB, Pool};

use crate::Result;
use crate::player::nanoseconds_since;
use crate::report::row;
use crate::serving::kernel_writer;

const BYTES: u64 = 4 * GIB;
/// The size of the pieces in which a sleep's backup is pinned.
const PIECE_BYTES: u64 = 64 * MIB;
const PASSES: usize = 5;
/// Each of the control's passes takes about three seconds.
const CONTROL_PASSES: usize = 3;
/// The watcher rests so long between launches, so that it does not itself hold up the work.
const REST: Duration = Duration::from_micros(100);

/// What [`watch_stalls`] has measured.
#[derive(Clone, Copy)]
pub(crate) struct Watched {
    /// How long the work took.
    pub(crate) work_ms: f64,
    /// The longest that the other thread took to launch a tiny kernel and wait for it.
    pub(crate) longest_stall_ms: f64,
}

/// Runs `work` on this thread, while another launches tiny kernels on a stream and a pool of its own.
/// That thread is ready before the work starts, and gives nothing back until the work has ended.
pub(crate) fn watch_stalls<T>(
    context: &Arc<CudaContext>,
    work: impl FnOnce() -> Result<T>,
) -> Result<(T, Watched)> {
    /// Stops the watcher even if the work panics.
    struct Stop<'a>(&'a AtomicBool);
    impl Drop for Stop<'_> {
        fn drop(&mut self) {
            // Relaxed: pairs with nothing, since the flag publishes no data.
            self.0.store(true, Ordering::Relaxed);
        }
    }
    let (is_done, (ready, is_ready)) = (&AtomicBool::new(false), mpsc::channel());
    let watch = move || -> Result<f64> {
        let stream = context.new_stream()?;
        let lane = Pool::device(context).budget(2 * MIB).build()?.lane(&stream)?;
        let (mut buffer, write) = (lane.alloc::<u8>(256)?, kernel_writer(&stream)?);
        let mut launch = || -> Result<f64> {
            let start = Instant::now();
            write(&mut buffer, 1)?;
            stream.synchronize()?;
            Ok(nanoseconds_since(start) / 1e6)
        };
        // The first launch loads the kernel.
        launch()?;
        ready.send(())?;
        let mut longest_ms = 0.0;
        // Relaxed: as in `Stop`.
        while !is_done.load(Ordering::Relaxed) {
            longest_ms = launch()?.max(longest_ms);
            thread::sleep(REST);
        }
        Ok(longest_ms)
    };
    thread::scope(|scope| {
        let (watcher, stop) = (scope.spawn(watch), Stop(is_done));
        // A watcher that fails drops its sender, and the join reports its error.
        _ = is_ready.recv();
        let start = Instant::now();
        let (value, work_ms) = (work(), nanoseconds_since(start) / 1e6);
        drop(stop);
        let longest_stall_ms = watcher.join().map_err(|_| "the watcher panicked")??;
        Ok((value?, Watched { work_ms, longest_stall_ms }))
    })
}

/// Prints the median time for which a fork holds up the parent, in milliseconds.
#[cfg(unix)]
fn fork_row(contestant: &str, column: &str) -> Result {
    let time = crate::player::median(3, || {
        let start = Instant::now();
        // SAFETY: the child ends at once, and runs no exit handlers.
        let child = unsafe { libc::fork() };
        if child == 0 {
            // SAFETY: as above.
            unsafe { libc::_exit(0) };
        }
        let time = nanoseconds_since(start) / 1e6;
        // SAFETY: the call writes only the local.
        if child < 0 || unsafe { libc::waitpid(child, &mut 0, 0) } != child {
            return Err(std::io::Error::last_os_error().into());
        }
        Ok(time)
    })?;
    row("pin-fork", contestant, column, time);
    Ok(())
}

#[cfg(not(unix))]
fn fork_row(_: &str, _: &str) -> Result {
    Ok(())
}

/// Times a fork and then `count` passes. A pass is told whether it should time a fork while it holds its memory.
fn measure(
    contestant: &str,
    count: usize,
    mut pass: impl FnMut(bool) -> Result<Watched>,
) -> Result {
    fork_row(contestant, "without")?;
    let passes = (1..=count).map(|it| pass(it == count)).collect::<Result<Vec<_>>>()?;
    let sorted = |figure: fn(&Watched) -> f64| {
        let mut figures: Vec<_> = passes.iter().map(figure).collect();
        figures.sort_by(f64::total_cmp);
        figures
    };
    let (times, stalls) = (sorted(|it| it.work_ms), sorted(|it| it.longest_stall_ms));
    for (column, index) in [("median", count / 2), ("worst", count - 1)] {
        row("pin", contestant, column, BYTES as f64 / times[index] / 1e6);
        row("pin-stall", contestant, column, stalls[index] / (BYTES / GIB) as f64);
    }
    Ok(())
}

/// Pins 4 GiB as one buffer of a new pool, as many pieces of one, and with `cuMemHostAlloc`.
pub fn run() -> Result {
    let context = cupool::context(0)?;
    let (stream, device) = (context.new_stream()?, Pool::device(&context).build()?);
    for (contestant, piece_bytes) in [("cupool", BYTES), ("cupool-64MiB", PIECE_BYTES)] {
        measure(contestant, PASSES, |forks| {
            let pinned = device.companion(Backing::Pinned).build()?;
            let lane = pinned.lane(&stream)?;
            let (buffers, watched) = watch_stalls(&context, || {
                let pieces =
                    (0..BYTES / piece_bytes).map(|_| lane.alloc::<u8>(piece_bytes as usize));
                Ok(pieces.collect::<std::result::Result<Vec<_>, _>>()?)
            })?;
            if forks {
                fork_row(contestant, "holding")?;
            }
            drop((buffers, lane));
            pinned.close()?;
            Ok(watched)
        })?;
    }
    context.bind_to_thread()?;
    measure("driver", CONTROL_PASSES, |forks| {
        const PORTABLE_AND_MAPPED: u32 = 1 | 2;
        // SAFETY: the context is current, and the memory is never read.
        let pin = || Ok(unsafe { result::malloc_host(BYTES as usize, PORTABLE_AND_MAPPED) }?);
        let (memory, watched) = watch_stalls(&context, pin)?;
        if forks {
            fork_row("driver", "holding")?;
        }
        // SAFETY: nothing uses the memory.
        unsafe { result::free_host(memory) }?;
        Ok(watched)
    })
}
