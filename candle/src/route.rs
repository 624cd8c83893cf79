//! The driver's contract for stream-ordered memory, kept with pools. A function that gives `None`
//! leaves the call to the driver.

use std::ptr::null_mut;
use std::time::Duration;

use cudarc::driver::sys::{self, CUresult, CUstream};
use cupool::driver::{RawStream, entered};
use cupool::{Backing, Driver, DriverError, Lane, Pool};

use crate::graph_memory::GraphMemory;
use crate::registry::{self, Block, Context, Queue, Registry, Source};
use crate::symbols::{Code, OUT_OF_MEMORY, SUCCESS, driver};
use crate::thread::{self, Thread};
use crate::{Error, available, capture, lookup, scope};

/// How long an allocation waits for freed memory that is still in use, where its stream cannot wait.
const PATIENCE: Duration = Duration::from_secs(10);

pub(crate) fn install(pool: &Pool) -> Result<(), Error> {
    let cuda = pool.driver();
    let has_pools = sys::CUdevice_attribute::CU_DEVICE_ATTRIBUTE_MEMORY_POOLS_SUPPORTED;
    if cuda.context().attribute(has_pools) == Ok(0) {
        return Err(Error::NotInEffect);
    }
    let (_, card_total) =
        entered(cuda, || cuda.memory(Backing::Plain)).map_err(cupool::Error::from)?;
    let is_charged = !pool.is_fixed() && available::has_budget(&pool.stats(), card_total);
    let relay = entered(cuda, || {
        thread::with(|thread| thread.has_been_asked.set(false));
        // This goes the way that a tensor does.
        drop(cuda.context().per_thread_stream().null::<u8>());
        let is_in_effect = thread::with(|thread| thread.has_been_asked.get()) == Some(true);
        (is_in_effect && lookup::is_in_effect()).then(|| cuda.create_stream()).transpose()
    });
    let RawStream(relay) = relay.map_err(cupool::Error::from)?.ok_or(Error::Bypassed)?;
    let mut registry = registry::lock();
    if registry.device(Context::of(pool)).is_none() {
        registry.add_device(pool, relay as usize, GraphMemory::new(is_charged));
        return Ok(());
    }
    drop(registry);
    // SAFETY: the stream was made just now, and nothing else has it.
    unsafe { driver::cuStreamDestroy_v2(relay as _) };
    Err(Error::AlreadyInstalled)
}

fn is_default(handle: usize) -> bool {
    handle as u64 <= RawStream::PER_THREAD.0
}

/// The context in which the calling thread's default streams lie, if a handle names one of those.
#[inline]
pub(crate) fn default_context(handle: usize) -> Option<Context> {
    is_default(handle).then(Context::current).flatten()
}

/// Which stream a handle names, unless it is one whose end would go unseen.
#[inline]
pub(crate) fn identify(
    registry: &mut Registry,
    thread: Option<&Thread>,
    handle: usize,
    default_context: Option<Context>,
) -> Option<(Context, Queue)> {
    match RawStream(handle as u64) {
        RawStream(0) | RawStream::LEGACY => Some((default_context?, Queue::LEGACY)),
        RawStream::PER_THREAD => Some((default_context?, thread?.queue(|| registry.new_queue()))),
        _ => registry.stream(handle),
    }
}

/// # Safety
/// `identify` has found the stream, in the source's context.
#[cold]
unsafe fn open_lane(source: &Source, handle: usize) -> Result<Lane, cupool::Error> {
    // SAFETY: the caller's promise.
    let stream = unsafe { registry::lock().object(source.pool.driver().context(), handle) };
    source.pool.lane(&stream)
}

fn code_of(error: cupool::Error) -> Code {
    use cupool::Error::*;
    match error {
        Driver(DriverError { code, .. }) => code,
        OutOfMemory(_) | TooLarge { .. } | NoAddresses { .. } | Capacity { .. } => OUT_OF_MEMORY,
        Forked => CUresult::CUDA_ERROR_NOT_INITIALIZED as Code,
        _ => CUresult::CUDA_ERROR_INVALID_VALUE as Code,
    }
}

/// The result of a call through cudarc's bindings.
pub(crate) fn check(call: &'static str, code: CUresult) -> Result<(), DriverError> {
    match code as Code {
        SUCCESS => Ok(()),
        code => Err(DriverError { call, code }),
    }
}

/// Keeps an error for `last_error`, and gives its code.
#[cold]
pub(crate) fn fail(error: cupool::Error) -> Code {
    thread::with(|thread| thread.last_error.set(Some(error)));
    code_of(error)
}

#[inline]
pub(crate) fn allocate(bytes: usize, stream: CUstream) -> Option<Result<u64, Code>> {
    let handle = stream.addr();
    thread::with(|thread| {
        if bytes == 0 {
            thread.has_been_asked.set(true);
            return None;
        }
        let default_context = default_context(handle);
        let mut registry = registry::lock();
        let (context, queue) = identify(&mut registry, Some(thread), handle, default_context)?;
        let (source, label) = {
            let scopes = thread.scopes.borrow();
            let (source, label) = scope::innermost(&scopes, context);
            (source.unwrap_or(&registry.device(context)?.source).clone(), label)
        };
        let (mut lane, has_retired) = (registry.take_lane(&source, queue), registry.has_retired());
        let is_any_capturing = !registry.captures.is_empty();
        drop(registry);

        // SAFETY: it has just been identified.
        if is_any_capturing && unsafe { capture::is_the_drivers(&source, stream) } {
            lane.into_iter().for_each(|lane| registry::lock().return_lane(&source, queue, lane));
            return None;
        }
        if has_retired {
            registry::close_retired();
        }
        let mut serve = || {
            let lane = match &mut lane {
                Some(lane) => lane,
                // SAFETY: it has just been identified.
                none => none.insert(unsafe { open_lane(&source, handle)? }),
            };
            lane.set_label(label);
            let mut buffer = lane.alloc_wait::<u8>(bytes, PATIENCE)?;
            // This is the only use that the pool will see, and so its only chance to notice a capture.
            buffer.address_mut(lane.stream()).map(|address| (address, buffer))
        };
        let served = serve();
        let mut registry = registry::lock();
        lane.into_iter().for_each(|lane| registry.return_lane(&source, queue, lane));
        let (address, buffer) = match served {
            Ok(served) => served,
            Err(error) => {
                drop(registry);
                return Some(Err(fail(error)));
            }
        };
        registry.blocks.insert(address, Block { buffer, queue, source });
        Some(Ok(address))
    })?
}

/// Frees behind the work queued on `stream`. With none, the caller has seen all its work finish.
#[inline]
pub(crate) fn free(address: u64, stream: Option<CUstream>) -> Option<Code> {
    let Some(handle) = stream.map(CUstream::addr) else {
        let block = registry::lock().blocks.remove(&address);
        return block.map(|_| SUCCESS);
    };
    let default_context = default_context(handle);
    let mut registry = registry::lock();
    let block = registry.blocks.remove(&address)?;
    let mut identify =
        |thread: Option<&Thread>| identify(&mut registry, thread, handle, default_context);
    let queue = thread::with(|thread| identify(Some(thread))).unwrap_or_else(|| identify(None));
    drop(registry);

    // SAFETY: the driver's contract keeps the stream alive, and `identify` has said which it is.
    let declared = unsafe {
        match queue.filter(|&(context, _)| context == Context::of(&block.source.pool)) {
            // If the stream is capturing, this has the graph hold the block. A capture that has been
            // invalidated refuses that, but it will give no graph.
            Some((_, queue)) if queue == block.queue => {
                match block.buffer.declare(block.buffer.stream()) {
                    Err(cupool::Error::Capturing) => Ok(()),
                    declared => declared,
                }
            }
            Some((_, queue)) => declare(&block, handle, queue),
            // With no context a default handle names no stream, and so no work.
            None if is_default(handle) && default_context.is_none() => Ok(()),
            None => declare_by_relay(&block, handle as CUstream),
        }
    };
    Some(declared.map_or_else(
        |error| {
            // As with the driver, a block whose free is refused stays allocated.
            registry::lock().blocks.insert(address, block);
            fail(error)
        },
        |()| SUCCESS,
    ))
}

/// Holds back a block's reuse for another stream of its context.
///
/// # Safety
/// `identify` has found the stream to be `queue`, in the block's context.
#[cold]
unsafe fn declare(block: &Block, handle: usize, queue: Queue) -> Result<(), cupool::Error> {
    let lane = registry::lock().take_lane(&block.source, queue);
    // SAFETY: the caller's promise.
    let lane = lane.map_or_else(|| unsafe { open_lane(&block.source, handle) }, Ok)?;
    let declared = block.buffer.declare(lane.stream());
    registry::lock().return_lane(&block.source, queue, lane);
    declared
}

/// The same for a stream that the pool cannot fence later: one of another context, or one that may
/// be destroyed unseen.
///
/// # Safety
/// The stream is alive.
#[cold]
unsafe fn declare_by_relay(block: &Block, stream: CUstream) -> Result<(), cupool::Error> {
    let (relay, queue) = {
        let registry = registry::lock();
        let relay =
            registry.device(Context::of(&block.source.pool)).expect("a source has one").relay;
        (relay, registry.stream(relay).expect("it is never destroyed").1)
    };
    // SAFETY: both streams are alive, and the relay is of the block's context.
    unsafe {
        follow(relay as CUstream, stream)?;
        declare(block, relay, queue)
    }
}

/// Has `waiter` wait for the work queued so far on a stream of any context.
///
/// # Safety
/// Both are alive.
unsafe fn follow(waiter: CUstream, stream: CUstream) -> Result<(), cupool::Error> {
    let (mut context, mut event) = (null_mut(), null_mut());
    let mut status = sys::CUstreamCaptureStatus::CU_STREAM_CAPTURE_STATUS_NONE;
    // SAFETY: the caller's promise. The pointers are to locals, and the event lives only here.
    unsafe {
        check("cuStreamIsCapturing", sys::cuStreamIsCapturing(stream, &mut status))?;
        if status != sys::CUstreamCaptureStatus::CU_STREAM_CAPTURE_STATUS_NONE {
            return Err(cupool::Error::Capturing);
        }
        check("cuStreamGetCtx", sys::cuStreamGetCtx(stream, &mut context))?;
        check("cuCtxPushCurrent", sys::cuCtxPushCurrent_v2(context))?;
        let flags = sys::CUevent_flags::CU_EVENT_DISABLE_TIMING as u32;
        let followed =
            check("cuEventCreate", sys::cuEventCreate(&mut event, flags)).and_then(|()| {
                let waited =
                    check("cuEventRecord", sys::cuEventRecord(event, stream)).and_then(|()| {
                        check("cuStreamWaitEvent", sys::cuStreamWaitEvent(waiter, event, 0))
                    });
                sys::cuEventDestroy_v2(event);
                waited
            });
        sys::cuCtxPopCurrent_v2(&mut context);
        Ok(followed?)
    }
}

/// Runs the driver's call that writes a new stream to `stream`.
///
/// # Safety
/// That is what `create` does if it succeeds.
pub(crate) unsafe fn create_stream(stream: *mut CUstream, create: impl FnOnce() -> Code) -> Code {
    destroy_unheld_streams();
    let code = create();
    if let Some(context) = Context::current().filter(|_| code == SUCCESS) {
        // SAFETY: the caller's promise.
        registry::lock().add_stream(unsafe { *stream }.addr(), context);
    }
    code
}

/// A pool keeps a stream alive until it has recorded its last event there. So one that has had a
/// lane goes to the driver later. Its lanes close later too, since a pool may be the caller.
pub(crate) fn destroy_stream(stream: CUstream) -> Option<Code> {
    let is_held = registry::lock().remove_stream(stream.addr());
    destroy_unheld_streams();
    is_held.then_some(SUCCESS)
}

fn destroy_unheld_streams() {
    let handles = registry::lock().take_unheld_streams();
    // SAFETY: its owner has destroyed each, and no pool holds it.
    handles.into_iter().for_each(|handle| _ = unsafe { driver::cuStreamDestroy_v2(handle as _) });
}
