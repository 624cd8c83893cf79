//! CUDA's driver library on the simulated device, with two devices of 4 GiB.
//!
//! It has the calls that cudarc's slices and streams, the pool and cupool-candle make. The simulated
//! device judges them, and `cuCtxSynchronize` prints what it has found and fails. With
//! `STAND_IN_WITHOUT_POOLS` set, its devices have no stream-ordered allocation.
#![allow(non_snake_case, reason = "the names are the driver's")]

mod graph_memory;

use std::cell::Cell;
use std::collections::HashMap;
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};
use std::sync::{Arc, LazyLock, Mutex, MutexGuard};

use cupool::driver::{Capture, DriverResult, GraphWatch, RawEvent, RawPage, RawStream};
use cupool::sim::{CaptureMode, Sim, SimGraph};
use cupool::{Backing, Driver, DriverError};
use graph_memory::GraphMemory;

static DEVICES: LazyLock<[Sim; 2]> = LazyLock::new(|| {
    let first = Sim::new(4 << 30);
    let second = first.new_device(4 << 30);
    [first, second]
});
/// The user objects that graphs hold.
static OBJECTS: Mutex<Vec<(Arc<GraphWatch>, Object)>> = Mutex::new(Vec::new());
/// The backing of each segment.
static SEGMENTS: LazyLock<Mutex<HashMap<u64, Backing>>> = LazyLock::new(Mutex::default);
static GRAPH_MEMORY: LazyLock<[Mutex<GraphMemory>; 2]> = LazyLock::new(Default::default);
/// Set from a graph's launch until the host next waits. No event is reported as finished meanwhile,
/// where the simulated device would run the graph to answer a query. SeqCst: it guards no data.
static IS_GRAPH_RUNNING: AtomicBool = AtomicBool::new(false);

thread_local! {
    /// The thread's contexts, two bits each, with the current one lowest. A context is its device's ordinal plus one.
    static CONTEXTS: Cell<u64> = const { Cell::new(0) };
}

struct Object(extern "C" fn(usize), usize);

/// A graph, or its executable, which takes over the nodes.
struct Graph {
    nodes: Option<SimGraph>,
    capture_id: u64,
    frees_on_launch: bool,
}

fn failure<T>(code: u32) -> DriverResult<T> {
    Err(DriverError { call: "", code })
}

fn raw(stream: u64) -> RawStream {
    RawStream(stream.max(RawStream::LEGACY.0))
}

fn current() -> DriverResult<&'static Sim> {
    DEVICES.get((CONTEXTS.get() as usize & 3).wrapping_sub(1)).map_or(failure(201), Ok)
}

fn device_of(stream: u64) -> DriverResult<&'static Sim> {
    DEVICES[0].device_of(raw(stream)).map_or_else(current, |ordinal| Ok(&DEVICES[ordinal]))
}

fn entered<T>(sim: &Sim, call: impl FnOnce(&Sim) -> DriverResult<T>) -> DriverResult<T> {
    let token = sim.enter()?;
    let result = call(sim);
    sim.leave(token);
    result
}

fn here<T>(call: impl FnOnce(&Sim) -> DriverResult<T>) -> DriverResult<T> {
    entered(current()?, call)
}

fn on<T>(stream: u64, call: impl FnOnce(&Sim, RawStream) -> DriverResult<T>) -> DriverResult<T> {
    entered(device_of(stream)?, |sim| call(sim, raw(stream)))
}

fn set<T>(output: Option<&mut T>, value: T) {
    output.into_iter().zip([value]).for_each(|(output, value)| *output = value);
}

fn graph_memory(sim: &Sim) -> MutexGuard<'static, GraphMemory> {
    GRAPH_MEMORY[sim.ordinal()].lock().unwrap()
}

fn capture_id(stream: u64) -> DriverResult<Option<u64>> {
    // SAFETY: the simulated device checks its arguments.
    let capture = on(stream, |sim, it| unsafe { sim.capture(it) })?;
    Ok(if let Capture::Active(id) = capture { Some(id) } else { None })
}

unsafe fn allocate(backing: Backing, bytes: u64, stream: u64) -> DriverResult<u64> {
    // SAFETY: the simulated device checks its arguments.
    let address = on(stream, |sim, stream| unsafe { sim.allocate(backing, bytes, stream) })?;
    SEGMENTS.lock().unwrap().insert(address, backing);
    Ok(address)
}

unsafe fn free(address: u64, stream: u64) -> DriverResult {
    let Some(backing) = SEGMENTS.lock().unwrap().remove(&address) else {
        if address == 0 {
            return Ok(());
        }
        let place = (capture_id(stream)?, raw(stream));
        let freed = graph_memory(device_of(stream)?).free(place, address);
        return freed.unwrap_or(failure(DriverError::INVALID_VALUE));
    };
    // SAFETY: the simulated device checks its arguments.
    on(stream, |sim, stream| unsafe {
        // The pool waits for the device by freeing a plain segment.
        if backing == Backing::Plain {
            IS_GRAPH_RUNNING.store(false, SeqCst);
            sim.synchronize_device()?;
        }
        sim.free(backing, address, stream)
    })
}

/// Defines functions that return a code. After each, the objects of graphs that have gone are destroyed.
macro_rules! calls {
    ($(fn $name:ident($($argument:ident: $kind:ty),*) $body:block)*) => {$(
        #[unsafe(no_mangle)]
        #[allow(unused_unsafe, clippy::redundant_closure_call, reason = "only some bodies need them")]
        unsafe extern "C" fn $name($($argument: $kind),*) -> u32 {
            // SAFETY: the caller keeps the driver's contract.
            let result: DriverResult = (|| unsafe { $body; Ok(()) })();
            let is_gone = |(watch, _): &mut (Arc<GraphWatch>, _)| watch.is_finished();
            for (_, Object(destroy, data)) in OBJECTS.lock().unwrap().extract_if(.., is_gone) {
                destroy(data);
            }
            result.map_or_else(|error| error.code, |()| 0)
        }
    )*};
}

calls! {
    fn cuInit() {}
    fn cuDriverGetVersion(version: &mut u32) { *version = 13000 }
    fn cuGetErrorName(_code: u32, text: &mut usize) { *text = c"CUDA_ERROR".as_ptr().addr() }
    fn cuGetErrorString(_code: u32, text: &mut usize) { *text = c"an error".as_ptr().addr() }
    fn cuDeviceGetCount(count: &mut u32) { *count = 2 }
    fn cuDeviceGet(device: &mut u32, ordinal: u32) { *device = ordinal }
    fn cuDeviceGetAttribute(value: &mut u32, attribute: u32) {
        const HAS_POOLS: u32 = 115;
        *value = (attribute != HAS_POOLS || std::env::var_os("STAND_IN_WITHOUT_POOLS").is_none()).into()
    }
    fn cuDeviceCanAccessPeer(can: &mut u32) { *can = 1 }
    fn cuDevicePrimaryCtxRetain(context: &mut u64, device: u32) { *context = u64::from(device) + 1 }
    fn cuDevicePrimaryCtxRelease_v2() {}
    fn cuCtxGetCurrent(context: &mut u64) { *context = CONTEXTS.get() & 3 }
    fn cuCtxGetDevice(device: &mut u32) { *device = current()?.ordinal() as u32 }
    fn cuCtxSetCurrent(context: u64) { CONTEXTS.set(CONTEXTS.get() & !3 | context) }
    fn cuCtxPushCurrent_v2(context: u64) { CONTEXTS.set(CONTEXTS.get() << 2 | context) }
    fn cuCtxPopCurrent_v2() { CONTEXTS.set(CONTEXTS.get() >> 2) }
    fn cuThreadExchangeStreamCaptureMode() {}
    fn cuCtxSynchronize() {
        IS_GRAPH_RUNNING.store(false, SeqCst);
        current()?.synchronize();
        let violations = current()?.violations();
        violations.iter().for_each(|violation| eprintln!("{violation}"));
        if !violations.is_empty() { failure::<()>(700)? }
    }

    fn cuStreamCreate(stream: &mut u64) { *stream = here(Sim::create_stream)?.0 }
    fn cuStreamDestroy_v2(stream: u64) { on(stream, |sim, it| sim.destroy_stream(it))? }
    fn cuStreamSynchronize(stream: u64) {
        IS_GRAPH_RUNNING.store(false, SeqCst);
        on(stream, |sim, it| sim.synchronize_stream(it))?
    }
    fn cuStreamGetId(stream: u64, id: &mut u64) { *id = on(stream, |sim, it| sim.stream_id(it))? }
    fn cuStreamGetCtx(stream: u64, context: &mut usize) { *context = device_of(stream)?.ordinal() + 1 }
    fn cuLaunchHostFunc(stream: u64, function: extern "C" fn(usize), data: usize) {
        // Later work waits for the function, which itself starts at once.
        let gate = device_of(stream)?.borrow_stream(raw(stream)).hold();
        std::thread::spawn(move || { function(data); gate.open() });
    }
    fn cuEventCreate(event: &mut u64) { *event = here(Sim::create_event)?.0 }
    fn cuEventDestroy_v2(event: u64) { here(|sim| sim.destroy_event(RawEvent(event)))? }
    fn cuEventRecord(event: u64, stream: u64) { on(stream, |sim, it| sim.record_event(RawEvent(event), it))? }
    fn cuEventQuery(event: u64) {
        if IS_GRAPH_RUNNING.load(SeqCst) || !here(|sim| sim.query_event(RawEvent(event)))? { failure::<()>(600)? }
    }
    fn cuStreamWaitEvent(stream: u64, event: u64, is_external: u32) {
        on(stream, |sim, it| match is_external {
            0 => sim.wait_event(it, RawEvent(event)),
            _ => sim.wait_event_in_graph(it, RawEvent(event)),
        })?
    }

    fn cuStreamBeginCapture_v2(stream: u64) {
        device_of(stream)?.borrow_stream(raw(stream)).begin_capture(CaptureMode::Global)
    }
    fn cuStreamEndCapture(stream: u64, graph: *mut Box<Graph>) {
        let capture_id = capture_id(stream)?.unwrap_or(0);
        let nodes = Some(device_of(stream)?.borrow_stream(raw(stream)).end_capture()?);
        graph.write(Box::new(Graph { nodes, capture_id, frees_on_launch: false }))
    }
    fn cuGraphInstantiateWithFlags(executable: *mut Box<Graph>, graph: &mut Graph, flags: u64) {
        executable.write(Box::new(Graph { nodes: graph.nodes.take(), frees_on_launch: flags & 1 != 0, ..*graph }))
    }
    fn cuGraphUpload(executable: &Graph, stream: u64) {
        on(stream, |sim, it| graph_memory(sim).upload(sim, executable.capture_id, it))?
    }
    fn cuGraphLaunch(executable: &Graph, stream: u64) {
        let mut memory = graph_memory(device_of(stream)?);
        on(stream, |sim, it| memory.upload(sim, executable.capture_id, it))?;
        memory.launch(executable.capture_id, executable.frees_on_launch)?;
        IS_GRAPH_RUNNING.store(true, SeqCst);
        let nodes = executable.nodes.as_ref().expect("a graph is instantiated once");
        nodes.launch(&device_of(stream)?.borrow_stream(raw(stream)))
    }
    fn cuGraphDestroy(graph: Box<Graph>) { drop(graph) }
    fn cuGraphExecDestroy(executable: Box<Graph>) { drop(executable) }
    fn cuDeviceGraphMemTrim(device: u32) { entered(&DEVICES[device as usize], |sim| graph_memory(sim).trim(sim))? }
    fn cuDeviceGetGraphMemAttribute(device: u32, attribute: u32, bytes: &mut u64) {
        const RESERVED_NOW: u32 = 2;
        if attribute != RESERVED_NOW { failure::<()>(DriverError::NOT_SUPPORTED)? }
        *bytes = graph_memory(&DEVICES[device as usize]).reserved_bytes()
    }
    fn cuStreamIsCapturing(stream: u64, status: &mut u32) {
        *status = on(stream, |sim, it| sim.is_capturing(it))?.into()
    }
    fn cuStreamGetCaptureInfo_v2(stream: u64, status: &mut u32, id: &mut u64, graph: Option<&mut u64>) {
        (*status, *id) = match on(stream, |sim, it| sim.capture(it))? {
            Capture::None => (0, 0),
            Capture::Active(id) => (1, id),
            Capture::Blocked => (2, 0),
        };
        // A graph under capture is known by its stream.
        set(graph, stream)
    }
    fn cuGraphGetRootNodes(_graph: u64, _nodes: usize, count: &mut usize) { *count = 0 }
    fn cuUserObjectCreate(object: *mut Box<Object>, data: usize, destroy: extern "C" fn(usize)) {
        object.write(Box::new(Object(destroy, data)))
    }
    fn cuGraphRetainUserObject(stream: u64, object: Box<Object>) {
        let watch = Arc::default();
        on(stream, |sim, it| sim.watch_graph(it, &watch))?;
        OBJECTS.lock().unwrap().push((watch, *object))
    }

    fn cuMemGetInfo_v2(free: &mut u64, total: &mut u64) { (*free, *total) = here(|sim| sim.memory(Backing::Plain))? }
    fn cuMemGetAllocationGranularity(bytes: &mut u64) { *bytes = 2 << 20 }
    fn cuMemAddressReserve(address: &mut u64, bytes: u64) { *address = here(|sim| sim.reserve_addresses(bytes))? }
    fn cuMemAddressFree(address: u64, bytes: u64) { here(|sim| sim.free_addresses(address, bytes))? }
    fn cuMemCreate(page: &mut u64, bytes: u64) {
        // CUDA gives up its idle graph memory for a page that does not fit, and refuses the page all the same.
        let create = |sim: &Sim| sim.create_page(bytes).inspect_err(|_| _ = graph_memory(sim).trim(sim));
        *page = here(create)?.0
    }
    fn cuMemRelease(page: u64) { here(|sim| sim.release_page(RawPage(page)))? }
    fn cuMemMap(address: u64, bytes: u64, _offset: u64, page: u64) { here(|sim| sim.map(address, bytes, RawPage(page)))? }
    fn cuMemSetAccess(address: u64, bytes: u64, access: &[u32; 3]) { here(|sim| sim.set_access(address, bytes, Some(access[1])))? }
    fn cuMemUnmap(address: u64, bytes: u64) { here(|sim| sim.unmap(address, bytes))? }
    fn cuMemAlloc_v2(address: &mut u64, bytes: u64) { *address = allocate(Backing::Plain, bytes, 0)? }
    fn cuMemFree_v2(address: u64) { free(address, 0)? }
    fn cuMemAllocAsync(address: &mut u64, bytes: u64, stream: u64) {
        *address = match capture_id(stream)? {
            _ if bytes == 0 => 0,
            Some(id) => on(stream, |sim, it| graph_memory(sim).allocate(sim, (id, it), bytes))?,
            None => allocate(Backing::DriverPool, bytes, stream)?,
        }
    }
    fn cuMemAllocPitch_v2(address: &mut u64, pitch: &mut u64, width: u64, height: u64) {
        *pitch = width.next_multiple_of(512);
        *address = allocate(Backing::Plain, *pitch * height, 0)?
    }
    fn cuMemAllocFromPoolAsync(address: &mut u64, bytes: u64, _pool: u64, stream: u64) {
        *address = allocate(Backing::DriverPool, bytes, stream)?
    }
    // The driver's own pool keeps no idle memory here, so it has nothing to trim.
    fn cuDeviceGetMemPool(pool: &mut u64, device: u32) { *pool = u64::from(device) + 1 }
    fn cuMemPoolTrimTo() {}
    fn cuMemFreeAsync(address: u64, stream: u64) { free(address, stream)? }
    fn cuMemsetD8Async(address: u64, value: u8, bytes: u64, stream: u64) { on(stream, |sim, it| sim.fill(address, bytes, value, it))? }
    fn cuMemcpyDtoDAsync_v2(to: u64, from: u64, bytes: u64, stream: u64) { on(stream, |sim, it| sim.copy(to, from, bytes, it))? }
    fn cuMemcpyDtoHAsync_v2(to: *mut u8, from: u64, bytes: u64, stream: u64) { on(stream, |sim, it| sim.download(to, from, bytes, it))? }
}

/// Defines functions that are looked up or linked, and that no test reaches.
macro_rules! unsupported {
    ($($name:ident)*) => {
        calls! { $(fn $name() { failure::<()>(DriverError::NOT_SUPPORTED)? })* }
    };
}

unsupported! {
    cuCtxDestroy_v2 cuCtxEnablePeerAccess cuGraphDestroyNode cuGraphGetNodes
    cuGraphHostNodeGetParams cuGraphNodeGetDependentNodes cuGraphNodeGetType cuIpcCloseMemHandle
    cuIpcGetMemHandle cuIpcOpenMemHandle_v2 cuMemAllocManaged cuMemFreeHost
    cuMemGetAddressRange_v2 cuMemHostAlloc cuMemPoolGetAttribute cuMemPoolSetAccess
    cuMemPoolSetAttribute cuMemPrefetchAsync cuMemcpyAsync cuMemcpyPeerAsync cuPointerGetAttribute
    cuStreamUpdateCaptureDependencies cuUserObjectRelease
    cuGraphChildGraphNodeGetGraph cuGraphMemAllocNodeGetParams cuGraphMemFreeNodeGetParams
    cuGraphMemcpyNodeGetParams cuGraphMemsetNodeGetParams
}
