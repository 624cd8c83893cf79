//! CUDA's driver library on the simulated device, with two devices of 4 GiB.
//!
//! It has the calls that cudarc's slices and streams, the pool and cupool-candle make. The simulated
//! device judges them, and `cuCtxSynchronize` prints what it has found and fails.
#![allow(non_snake_case, reason = "the names are the driver's")]

use std::cell::Cell;
use std::collections::HashMap;
use std::sync::{Arc, LazyLock, Mutex};

use cupool::driver::{Capture, DriverResult, GraphWatch, RawEvent, RawPage, RawStream};
use cupool::sim::{CaptureMode, Sim, SimGraph};
use cupool::{Backing, Driver, DriverError};

static DEVICES: LazyLock<[Sim; 2]> = LazyLock::new(|| {
    let first = Sim::new(4 << 30);
    let second = first.new_device(4 << 30);
    [first, second]
});
/// The user objects that graphs hold.
static OBJECTS: Mutex<Vec<(Arc<GraphWatch>, Object)>> = Mutex::new(Vec::new());
/// The backing of each segment.
static SEGMENTS: LazyLock<Mutex<HashMap<u64, Backing>>> = LazyLock::new(Mutex::default);

thread_local! {
    /// The thread's contexts, two bits each, with the current one lowest. A context is its device's ordinal plus one.
    static CONTEXTS: Cell<u64> = const { Cell::new(0) };
}

struct Object(extern "C" fn(usize), usize);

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

unsafe fn allocate(backing: Backing, bytes: u64, stream: u64) -> DriverResult<u64> {
    // SAFETY: the simulated device checks its arguments.
    let address = on(stream, |sim, stream| unsafe { sim.allocate(backing, bytes, stream) })?;
    SEGMENTS.lock().unwrap().insert(address, backing);
    Ok(address)
}

unsafe fn free(address: u64, stream: u64) -> DriverResult {
    let Some(backing) = SEGMENTS.lock().unwrap().remove(&address) else {
        return if address == 0 { Ok(()) } else { failure(DriverError::INVALID_VALUE) };
    };
    // SAFETY: the simulated device checks its arguments.
    on(stream, |sim, stream| unsafe {
        // The pool waits for the device by freeing a plain segment.
        if backing == Backing::Plain {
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
    fn cuDeviceGetAttribute(value: &mut u32) { *value = 1 }
    fn cuDeviceCanAccessPeer(can: &mut u32) { *can = 1 }
    fn cuDevicePrimaryCtxRetain(context: &mut u64, device: u32) { *context = u64::from(device) + 1 }
    fn cuDevicePrimaryCtxRelease_v2() {}
    fn cuCtxGetCurrent(context: &mut u64) { *context = CONTEXTS.get() & 3 }
    fn cuCtxSetCurrent(context: u64) { CONTEXTS.set(CONTEXTS.get() & !3 | context) }
    fn cuCtxPushCurrent_v2(context: u64) { CONTEXTS.set(CONTEXTS.get() << 2 | context) }
    fn cuCtxPopCurrent_v2() { CONTEXTS.set(CONTEXTS.get() >> 2) }
    fn cuThreadExchangeStreamCaptureMode() {}
    fn cuCtxSynchronize() {
        current()?.synchronize();
        let violations = current()?.violations();
        violations.iter().for_each(|violation| eprintln!("{violation}"));
        if !violations.is_empty() { failure::<()>(700)? }
    }

    fn cuStreamCreate(stream: &mut u64) { *stream = here(Sim::create_stream)?.0 }
    fn cuStreamDestroy_v2(stream: u64) { on(stream, |sim, it| sim.destroy_stream(it))? }
    fn cuStreamSynchronize(stream: u64) { on(stream, |sim, it| sim.synchronize_stream(it))? }
    fn cuStreamGetId(stream: u64, id: &mut u64) { *id = on(stream, |sim, it| sim.stream_id(it))? }
    fn cuStreamGetCtx(stream: u64, context: &mut usize) { *context = device_of(stream)?.ordinal() + 1 }
    fn cuEventCreate(event: &mut u64) { *event = here(Sim::create_event)?.0 }
    fn cuEventDestroy_v2(event: u64) { here(|sim| sim.destroy_event(RawEvent(event)))? }
    fn cuEventRecord(event: u64, stream: u64) { on(stream, |sim, it| sim.record_event(RawEvent(event), it))? }
    fn cuEventQuery(event: u64) { if !here(|sim| sim.query_event(RawEvent(event)))? { failure::<()>(600)? } }
    fn cuStreamWaitEvent(stream: u64, event: u64, is_external: u32) {
        on(stream, |sim, it| match is_external {
            0 => sim.wait_event(it, RawEvent(event)),
            _ => sim.wait_event_in_graph(it, RawEvent(event)),
        })?
    }

    fn cuStreamBeginCapture_v2(stream: u64) {
        device_of(stream)?.borrow_stream(raw(stream)).begin_capture(CaptureMode::Global)
    }
    fn cuStreamEndCapture(stream: u64, graph: &mut Option<Box<Option<SimGraph>>>) {
        let captured = device_of(stream)?.borrow_stream(raw(stream)).end_capture()?;
        std::ptr::write(graph, Some(Box::new(Some(captured))))
    }
    fn cuGraphInstantiateWithFlags(executable: *mut Box<SimGraph>, graph: &mut Option<SimGraph>) {
        executable.write(Box::new(graph.take().expect("a graph is instantiated once")))
    }
    fn cuGraphLaunch(executable: &SimGraph, stream: u64) {
        executable.launch(&device_of(stream)?.borrow_stream(raw(stream)))
    }
    fn cuGraphDestroy(graph: Box<Option<SimGraph>>) { drop(graph) }
    fn cuGraphExecDestroy(executable: Box<SimGraph>) { drop(executable) }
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
    fn cuMemCreate(page: &mut u64, bytes: u64) { *page = here(|sim| sim.create_page(bytes))?.0 }
    fn cuMemRelease(page: u64) { here(|sim| sim.release_page(RawPage(page)))? }
    fn cuMemMap(address: u64, bytes: u64, _offset: u64, page: u64) { here(|sim| sim.map(address, bytes, RawPage(page)))? }
    fn cuMemSetAccess(address: u64, bytes: u64, access: &[u32; 3]) { here(|sim| sim.set_access(address, bytes, Some(access[1])))? }
    fn cuMemUnmap(address: u64, bytes: u64) { here(|sim| sim.unmap(address, bytes))? }
    fn cuMemAlloc_v2(address: &mut u64, bytes: u64) { *address = allocate(Backing::Plain, bytes, 0)? }
    fn cuMemFree_v2(address: u64) { free(address, 0)? }
    fn cuMemAllocAsync(address: &mut u64, bytes: u64, stream: u64) {
        *address = if bytes == 0 { 0 } else { allocate(Backing::DriverPool, bytes, stream)? }
    }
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
    cuCtxDestroy_v2 cuCtxEnablePeerAccess cuDeviceGetMemPool cuGraphDestroyNode cuGraphGetNodes
    cuGraphHostNodeGetParams cuGraphNodeGetDependentNodes cuGraphNodeGetType cuIpcCloseMemHandle
    cuIpcGetMemHandle cuIpcOpenMemHandle_v2 cuLaunchHostFunc cuMemAllocManaged cuMemFreeHost
    cuMemGetAddressRange_v2 cuMemHostAlloc cuMemPoolGetAttribute cuMemPoolSetAccess
    cuMemPoolSetAttribute cuMemPrefetchAsync cuMemcpyAsync cuMemcpyPeerAsync cuPointerGetAttribute
    cuStreamUpdateCaptureDependencies cuUserObjectRelease
}
