//! Whose memory the tensors of a capture get.
//!
//! Graphs can share their temporaries, but not their outputs, and an allocation does not say which
//! of the two it is. Its address is then fixed in the graph, and only a launch shows which graphs
//! overlap. The driver solves this by giving each graph addresses of its own, and choosing the pages
//! behind them at the launch. So a capture's allocations go to the driver. The exception is a capture
//! that begins in a `Scope::pool`: its graph holds pool memory that it shares with no other.

use std::sync::Arc;

use cudarc::driver::sys::CUstream;
use cupool::driver::{Capture, RawStream, entered};
use cupool::{CaptureGate, Driver};

use crate::registry::{self, Context, Queue, Source};
use crate::route::{default_context, fail, identify};
use crate::symbols::{Code, SUCCESS};
use crate::{scope, thread};

/// A stream that can capture, on a device that has a pool.
struct Origin {
    source: Arc<Source>,
    context: Context,
    queue: Queue,
    /// Whether the calling thread is in a `Scope::pool` for that device.
    is_in_scope: bool,
}

impl Origin {
    fn of(stream: CUstream) -> Option<Self> {
        let (handle, default_context) = (stream.addr(), default_context(stream.addr()));
        thread::with(|thread| {
            let mut registry = registry::lock();
            let (context, queue) = identify(&mut registry, Some(thread), handle, default_context)?;
            // The driver refuses to capture the legacy stream.
            let source =
                registry.device(context).filter(|_| queue != Queue::LEGACY)?.source.clone();
            let is_in_scope = scope::innermost(&thread.scopes.borrow(), context).0.is_some();
            Some(Self { source, context, queue, is_in_scope })
        })?
    }
}

fn raw(stream: CUstream) -> RawStream {
    RawStream(stream.addr() as u64)
}

/// The id of the valid capture that a stream is in.
///
/// # Safety
/// The stream is alive and of the source's context, and no other thread is ending its capture.
unsafe fn capture_id(source: &Source, stream: CUstream) -> Option<u64> {
    let cuda = source.pool.driver();
    // SAFETY: the caller's promise.
    match entered(cuda, || unsafe { cuda.capture(raw(stream)) }) {
        Ok(Capture::Active(id)) => Some(id),
        _ => None,
    }
}

/// Runs the driver's call that begins a capture.
///
/// In a scope it first waits for the stream's earlier work, since the graph's tensors may lie where
/// that work is still busy. A launch on this stream would come after it, but a launch may be on any.
///
/// # Safety
/// The stream is alive.
pub(crate) unsafe fn begin(stream: CUstream, begin: impl FnOnce() -> Code) -> Code {
    let Some(Origin { source, context, queue, is_in_scope }) = Origin::of(stream) else {
        return through_gates(begin);
    };
    if is_in_scope {
        let (cuda, stream) = (source.pool.driver(), raw(stream));
        // SAFETY: the caller's promise, and `identify` has found it in this context.
        let finished = entered(cuda, || unsafe {
            if cuda.is_capturing(stream)? { Ok(()) } else { cuda.synchronize_stream(stream) }
        });
        if let Err(error) = finished {
            return fail(error.into());
        }
    }
    let code = through_gates(begin);
    if code == SUCCESS {
        // SAFETY: as above, and the capture has only just begun.
        let drivers_id = unsafe { capture_id(&source, stream) }.filter(|_| !is_in_scope);
        registry::lock().captures.insert((context, queue), drivers_id);
    }
    code
}

/// Runs the driver's call that ends a capture.
///
/// # Safety
/// The stream is alive.
pub(crate) unsafe fn end(stream: CUstream, end: impl FnOnce() -> Code) -> Code {
    let code = through_gates(end);
    if let Some(Origin { source, context, queue, .. }) = Origin::of(stream)
        // A call that fails may have ended the capture, or not.
        // SAFETY: the caller's promise, and `identify` has found it in this context.
        && (code == SUCCESS || unsafe { capture_id(&source, stream) }.is_none())
    {
        registry::lock().captures.remove(&(context, queue));
    }
    code
}

/// Runs a call that begins or ends a capture, so that no pool spoils it with an event.
fn through_gates(call: impl FnOnce() -> Code) -> Code {
    fn through(gates: &[Arc<CaptureGate>], call: impl FnOnce() -> Code) -> Code {
        match gates.split_first() {
            Some((gate, rest)) => gate.around(|| through(rest, call)),
            None => call(),
        }
    }
    let gates = registry::lock().gates();
    through(&gates, call)
}

/// Whether a stream is in a capture whose allocations go to the driver, as its origin or a branch.
///
/// # Safety
/// `identify` has found the stream in the source's context, and the caller is allocating on it.
#[cold]
pub(crate) unsafe fn is_the_drivers(source: &Source, stream: CUstream) -> bool {
    // SAFETY: the caller's promise. CUDA allows no allocation on a stream while its capture ends.
    let id = unsafe { capture_id(source, stream) };
    id.is_some() && registry::lock().captures.values().any(|&drivers_id| drivers_id == id)
}

/// The flags with which to instantiate a graph, so that each launch overwrites its outputs. Without
/// this flag, the driver refuses to launch a graph again while an output lives.
pub(crate) fn instantiation_flags(flags: u64) -> u64 {
    const AUTO_FREE_ON_LAUNCH: u64 = 1;
    // A graph for launch from the device may have neither the flag nor allocations.
    const DEVICE_LAUNCH: u64 = 4;
    if flags & DEVICE_LAUNCH != 0 || registry::current_device().is_none() {
        return flags;
    }
    flags | AUTO_FREE_ON_LAUNCH
}
