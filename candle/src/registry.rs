//! The process's pools, streams, lanes and live blocks.
//!
//! Its lock is held only to look things up. Under it no pool or driver is called, and nothing that
//! reaches a pool is dropped, since a pool may call back here: through a handler that frees tensors,
//! or by dropping a stream.

use std::mem::take;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError, Weak};

use cudarc::driver::sys::{self, CUstream};
use cudarc::driver::{CudaContext, CudaStream};
use cupool::{Buffer, CaptureGate, Lane, Pool};
use rustc_hash::{FxBuildHasher, FxHashMap, FxHashSet};

use crate::available::IdlePages;
use crate::graph_memory::GraphMemory;

/// After this many new streams, all created streams' idle lanes are closed. A pool keeps a stream that
/// it was given directly for as long as any lane is on it, so ours must not wait for that stream's end.
const STREAMS_PER_SWEEP: u64 = 64;

/// The driver's functions have no context argument, so this has to be a static. It is never dropped:
/// tensors are freed up to the very end of a process, and the driver then takes all back.
static REGISTRY: Mutex<Registry> = Mutex::new(Registry {
    devices: Vec::new(),
    sources: Vec::new(),
    streams: FxHashMap::with_hasher(FxBuildHasher),
    lanes: FxHashMap::with_hasher(FxBuildHasher),
    blocks: FxHashMap::with_hasher(FxBuildHasher),
    captures: FxHashMap::with_hasher(FxBuildHasher),
    retired: Vec::new(),
    to_forget: Vec::new(),
    destroyed: Vec::new(),
    streams_created: 0,
    last_number: 0,
});

#[inline]
pub(crate) fn lock() -> MutexGuard<'static, Registry> {
    REGISTRY.lock().unwrap_or_else(PoisonError::into_inner)
}

/// The device of the calling thread's context, if it has a pool.
pub(crate) fn current_device() -> Option<Arc<Device>> {
    let context = Context::current()?;
    lock().device(context).cloned()
}

/// Closes the lanes that are of no more use, and has every pool let go of the destroyed streams. Two
/// pools that hold one would otherwise wait for each other. The caller is not inside a pool's lock.
pub(crate) fn close_retired() {
    let mut registry = lock();
    let (lanes, streams) = (take(&mut registry.retired), take(&mut registry.to_forget));
    let sources: Vec<_> = registry.sources.iter().map(|(source, _)| source.clone()).collect();
    drop(registry);
    drop(lanes);
    for stream in streams {
        for source in sources.iter().filter_map(Weak::upgrade) {
            // SAFETY: its owner has destroyed it. A pool that fails here only holds it for longer.
            _ = unsafe { source.pool.forget_stream(&stream) };
        }
    }
}

/// A context's handle.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub(crate) struct Context(usize);

impl Context {
    pub(crate) fn of(pool: &Pool) -> Self {
        Self(pool.driver().context().cu_ctx().addr())
    }

    #[inline]
    pub(crate) fn current() -> Option<Self> {
        let mut context = std::ptr::null_mut();
        // SAFETY: it writes only the local, and nothing if it fails.
        unsafe { sys::cuCtxGetCurrent(&mut context) };
        (!context.is_null()).then_some(Self(context.addr()))
    }
}

/// One stream of a context. Unlike a handle, it is never given to another.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub(crate) struct Queue(u64);

impl Queue {
    pub(crate) const LEGACY: Self = Self(0);
}

/// A pool that tensors go to. It lasts for as long as its scopes and its blocks.
pub(crate) struct Source {
    number: u64,
    pub(crate) pool: Pool,
    pub(crate) idle_pages: IdlePages,
}

impl Source {
    /// Whether both send tensors to one pool. Each pool keeps its own copy of its driver.
    pub(crate) fn has_pool_of(&self, other: &Self) -> bool {
        std::ptr::eq(self.pool.driver(), other.pool.driver())
    }
}

impl Drop for Source {
    fn drop(&mut self) {
        let mut registry = lock();
        registry.sources.retain(|(source, _)| source.strong_count() > 0);
        registry.retire(|source, _| source == self.number);
        drop(registry);
        close_retired();
    }
}

pub(crate) struct Device {
    context: Context,
    pub(crate) source: Arc<Source>,
    /// A stream of our own, which can be made to follow one that the pool cannot fence.
    pub(crate) relay: usize,
    pub(crate) graph_memory: GraphMemory,
}

/// A stream that the binary has created, and whose destruction will therefore be seen.
struct Created {
    queue: Queue,
    context: Context,
    /// What every pool knows it by. A pool holds this for as long as it may use the stream.
    object: Option<Arc<CudaStream>>,
}

pub(crate) struct Block {
    // It goes before its source, whose end may wait for it.
    pub(crate) buffer: Buffer<u8>,
    pub(crate) queue: Queue,
    pub(crate) source: Arc<Source>,
}

pub(crate) struct Registry {
    devices: Vec<Arc<Device>>,
    sources: Vec<(Weak<Source>, Arc<CaptureGate>)>,
    /// By their handles.
    streams: FxHashMap<usize, Created>,
    /// The lanes that no thread is using, by source and queue. Threads that share a stream each take one.
    lanes: FxHashMap<(u64, Queue), Vec<Lane>>,
    /// By their addresses.
    pub(crate) blocks: FxHashMap<u64, Block>,
    /// The captures under way, by the streams that began them. One whose allocations go to the
    /// driver has its id here. While there are none, an allocation need not ask about its stream.
    pub(crate) captures: FxHashMap<(Context, Queue), Option<u64>>,
    /// Lanes that are to be closed outside the lock.
    retired: Vec<Lane>,
    /// Streams that their owners have destroyed, and whose pools have yet to hear of it.
    to_forget: Vec<Arc<CudaStream>>,
    /// Those streams, which the driver keeps until no pool holds them.
    destroyed: Vec<(usize, Weak<CudaStream>)>,
    streams_created: u64,
    last_number: u64,
}

impl Registry {
    fn next_number(&mut self) -> u64 {
        self.last_number += 1;
        self.last_number
    }

    pub(crate) fn new_queue(&mut self) -> Queue {
        Queue(self.next_number())
    }

    pub(crate) fn new_source(&mut self, pool: &Pool) -> Arc<Source> {
        let (number, idle_pages) = (self.next_number(), IdlePages::default());
        let source = Arc::new(Source { number, pool: pool.clone(), idle_pages });
        self.sources.push((Arc::downgrade(&source), pool.capture_gate()));
        source
    }

    /// Every live source. The caller drops them outside the lock.
    pub(crate) fn sources(&self) -> Vec<Arc<Source>> {
        self.sources.iter().filter_map(|(source, _)| source.upgrade()).collect()
    }

    /// The gate of each family of pools that tensors go to.
    pub(crate) fn gates(&self) -> Vec<Arc<CaptureGate>> {
        let mut gates: Vec<_> = self.sources.iter().map(|(_, gate)| gate.clone()).collect();
        gates.sort_by_key(Arc::as_ptr);
        gates.dedup_by_key(|gate| Arc::as_ptr(gate));
        gates
    }

    #[inline]
    pub(crate) fn device(&self, context: Context) -> Option<&Arc<Device>> {
        self.devices.iter().find(|device| device.context == context)
    }

    pub(crate) fn add_device(&mut self, pool: &Pool, relay: usize, graph_memory: GraphMemory) {
        let (context, source) = (Context::of(pool), self.new_source(pool));
        self.add_stream(relay, context);
        self.devices.push(Arc::new(Device { context, source, relay, graph_memory }));
    }

    pub(crate) fn add_stream(&mut self, handle: usize, context: Context) {
        self.streams_created += 1;
        if self.streams_created.is_multiple_of(STREAMS_PER_SWEEP) {
            let created: FxHashSet<_> = self.streams.values().map(|stream| stream.queue).collect();
            self.retire(|_, queue| created.contains(&queue));
        }
        let queue = self.new_queue();
        self.streams.insert(handle, Created { queue, context, object: None });
    }

    #[inline]
    pub(crate) fn stream(&self, handle: usize) -> Option<(Context, Queue)> {
        self.streams.get(&handle).map(|stream| (stream.context, stream.queue))
    }

    /// The object on which to open a lane for a stream of `context`.
    ///
    /// # Safety
    /// The handle is a default stream's, or a created one's that is in the registry.
    pub(crate) unsafe fn object(
        &mut self,
        context: &Arc<CudaContext>,
        handle: usize,
    ) -> Arc<CudaStream> {
        // SAFETY: a default stream lasts, and `remove_stream` keeps a created one while this is held.
        let wrap = || unsafe { context.wrap_borrowed_stream(handle as CUstream) };
        match self.streams.get_mut(&handle) {
            Some(stream) => stream.object.get_or_insert_with(wrap).clone(),
            None => wrap(),
        }
    }

    /// Forgets a stream that its owner is destroying, and says whether a pool may still use it.
    pub(crate) fn remove_stream(&mut self, handle: usize) -> bool {
        let Some(Created { queue, object, .. }) = self.streams.remove(&handle) else {
            return false;
        };
        self.end_queue(queue);
        let Some(object) = object else { return false };
        self.destroyed.push((handle, Arc::downgrade(&object)));
        self.to_forget.push(object);
        true
    }

    /// Forgets the capture, and retires the lanes, of a stream or thread that is ending.
    pub(crate) fn end_queue(&mut self, queue: Queue) {
        self.captures.retain(|&(_, other), _| other != queue);
        self.retire(|_, other| other == queue);
    }

    /// The destroyed streams that the driver may now have.
    pub(crate) fn take_unheld_streams(&mut self) -> Vec<usize> {
        let unheld = self.destroyed.extract_if(.., |(_, object)| object.strong_count() == 0);
        unheld.map(|(handle, _)| handle).collect()
    }

    #[inline]
    pub(crate) fn take_lane(&mut self, source: &Source, queue: Queue) -> Option<Lane> {
        self.lanes.get_mut(&(source.number, queue))?.pop()
    }

    #[inline]
    pub(crate) fn return_lane(&mut self, source: &Source, queue: Queue, lane: Lane) {
        self.lanes.entry((source.number, queue)).or_default().push(lane);
    }

    /// Sets lanes aside for [`close_retired`], by their source's number and their queue.
    fn retire(&mut self, is_chosen: impl Fn(u64, Queue) -> bool) {
        let chosen = self.lanes.extract_if(|&(source, queue), _| is_chosen(source, queue));
        self.retired.extend(chosen.flat_map(|(_, lanes)| lanes));
    }

    #[inline]
    pub(crate) fn has_retired(&self) -> bool {
        !self.retired.is_empty() || !self.to_forget.is_empty()
    }
}
