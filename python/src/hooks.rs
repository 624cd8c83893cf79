//! The functions that PyTorch's allocator calls, as cupool/torch/hooks.h declares them. None of them
//! unwinds. One that can fail returns false if it does, and fills in its last argument.
//!
//! # Safety
//! A stream is alive during the call that is given it. A closure's functions suit its data, and do
//! not throw.

use std::ffi::{c_char, c_int, c_void};
use std::fmt::Display;
use std::mem::MaybeUninit;
use std::sync::Arc;

use cupool::Cuda;
use cupool_capi::ffi::{Config, contain, write_text};
use cupool_capi::{Error, Result, Settings};

use crate::adapter::{ADAPTER, Runtime, See};
use crate::ffi::{AnyPool, Reply, reply};
use crate::pool::is_exhaustion;
use crate::proxy::lock;
use crate::sharing::{self, Import, Ticket};
use crate::{
    Checkpoint, FrameworkPool, FromPytorch, Gauges, Piece, PrivateId, Recorded, Reset, Source,
    Usage,
};

/// What the allocator throws.
#[repr(C)]
struct Failure {
    out_of_memory: MaybeUninit<bool>,
    /// The driver's error, if that is the cause, or else zero.
    driver_code: MaybeUninit<u32>,
    message: [MaybeUninit<c_char>; 2048],
}

impl Failure {
    #[cold]
    fn set(&mut self, out_of_memory: bool, driver_code: u32, error: impl Display) -> bool {
        self.out_of_memory.write(out_of_memory);
        self.driver_code.write(driver_code);
        // SAFETY: the capacity is the buffer's.
        unsafe { write_text(Some(error), self.message.as_mut_ptr().cast(), self.message.len()) };
        false
    }

    /// Runs a hook, and says whether it succeeded.
    #[inline]
    fn of(&mut self, body: impl FnOnce() -> Result) -> bool {
        let Err(error) = contain(body) else { return true };
        let code = if let Error::Pool(cupool::Error::Driver(it)) = error { it.code } else { 0 };
        self.set(is_exhaustion(error.status()), code, error)
    }

    /// The same for a hook on a device's pool.
    #[inline]
    fn on(&mut self, device: c_int, body: impl FnOnce(&FrameworkPool<Cuda>) -> Result) -> bool {
        self.of(|| body(ADAPTER.pool(device)?))
    }

    /// The same for one that must not make the pool. Destructors call these, in a forked child too.
    fn on_existing(
        &mut self,
        device: c_int,
        body: impl FnOnce(&FrameworkPool<Cuda>) -> Result,
    ) -> bool {
        self.of(|| ADAPTER.existing(device)?.filter(|pool| !pool.is_forked()).map_or(Ok(()), body))
    }

    /// The same for one that shares a tensor.
    fn sharing(
        &mut self,
        body: impl FnOnce() -> std::result::Result<(), Box<dyn std::error::Error>>,
    ) -> bool {
        let result = contain(|| Ok(body())).unwrap_or_else(|error| Err(error.into()));
        result.map_or_else(
            |error| self.set(false, 0, format!("a tensor cannot be shared: {error}")),
            |()| true,
        )
    }
}

/// Owns a C++ object.
#[repr(C)]
struct Object {
    data: *mut c_void,
    destroy: extern "C" fn(*mut c_void),
}

// SAFETY: PyTorch's own allocator calls and destroys these objects on any thread.
unsafe impl Send for Object {}
// SAFETY: an allocator may be called by several threads at once, and a filter is called under a lock.
unsafe impl Sync for Object {}

impl Drop for Object {
    fn drop(&mut self) {
        (self.destroy)(self.data);
    }
}

#[repr(C)]
struct CppFilter {
    object: Object,
    accepts: extern "C" fn(*mut c_void, u64) -> bool,
}

impl CppFilter {
    fn accepts(&self, stream: u64) -> bool {
        (self.accepts)(self.object.data, stream)
    }
}

/// Its object is null if there is none.
#[repr(C)]
struct CppSource {
    object: Object,
    allocate: extern "C" fn(*mut c_void, u64) -> u64,
    free: extern "C" fn(*mut c_void, u64),
}

impl Source for CppSource {
    fn allocate(&self, bytes: u64) -> Option<u64> {
        Some((self.allocate)(self.object.data, bytes)).filter(|&address| address != 0)
    }

    fn free(&self, address: u64) {
        (self.free)(self.object.data, address);
    }
}

/// Takes a hook's list of results.
#[repr(C)]
struct Sink<T> {
    data: *mut c_void,
    take: extern "C" fn(*mut c_void, *const T, usize),
}

impl<T> Sink<T> {
    fn give(self, items: &[T]) {
        (self.take)(self.data, items.as_ptr(), items.len());
    }
}

/// What the profiler is told of a live block, and where its segment lies.
#[repr(C)]
struct Description {
    device: c_int,
    bytes: u64,
    allocated_bytes: i64,
    reserved_bytes: i64,
    /// Zero for a block in mapped pages.
    segment: u64,
    segment_bytes: u64,
}

#[repr(C)]
struct PrivateUsage(PrivateId, Gauges);

/// Sets the settings of every device's pool.
#[unsafe(no_mangle)]
unsafe extern "C" fn cupool_torch_configure(config: &Config) -> Option<Box<Reply>> {
    let name = if config.name.is_null() { c"torch".as_ptr() } else { config.name };
    // SAFETY: the name is a string.
    reply(|| ADAPTER.configure(unsafe { Settings::read(&Config { name, ..*config }) }?))
}

/// As `cupool_python_create`, but the reference is to the pool of PyTorch's `device`.
#[unsafe(no_mangle)]
extern "C" fn cupool_torch_pool(pool: &mut *const AnyPool, device: c_int) -> Option<Box<Reply>> {
    reply(|| ADAPTER.shared(device).map(|found| *pool = Arc::into_raw(found.clone())))
}

#[unsafe(no_mangle)]
extern "C" fn cupool_torch_attach(runtime: Runtime) {
    ADAPTER.runtime.get_or_init(|| runtime);
}

#[unsafe(no_mangle)]
extern "C" fn cupool_torch_maps_pages() -> bool {
    ADAPTER.maps_pages()
}

#[unsafe(no_mangle)]
extern "C" fn cupool_torch_open_to_peer(device: c_int, peer: c_int, failure: &mut Failure) -> bool {
    failure.of(|| ADAPTER.open_to_peer(device, peer))
}

#[unsafe(no_mangle)]
extern "C" fn cupool_torch_watch(see: See, is_watched: bool) {
    ADAPTER.watch(see, is_watched);
}

#[unsafe(no_mangle)]
unsafe extern "C" fn cupool_torch_alloc(
    device: c_int,
    bytes: usize,
    stream: u64,
    wants_plain: bool,
    relieve: extern "C" fn(),
    address: &mut u64,
    failure: &mut Failure,
) -> bool {
    failure.on(device, |pool| {
        let torch = FromPytorch { wants_plain, relieve: &|| relieve() };
        // SAFETY: the stream is alive, and is of the device.
        *address = unsafe { pool.alloc_routed(bytes, stream, torch) }?;
        ADAPTER.add(device, *address);
        Ok(())
    })
}

#[unsafe(no_mangle)]
extern "C" fn cupool_torch_free(address: u64, failure: &mut Failure) -> bool {
    failure.of(|| ADAPTER.owner(address, true)?.1.free(address))
}

#[unsafe(no_mangle)]
extern "C" fn cupool_torch_describe(
    address: u64,
    found: &mut Description,
    failure: &mut Failure,
) -> bool {
    failure.of(|| {
        let (device, pool) = ADAPTER.owner(address, false)?;
        let (block, usage) = (pool.block(address)?, pool.usage()?);
        let segment = pool.segment(address)?.unwrap_or_default();
        *found = Description {
            device,
            bytes: block.end - block.start,
            allocated_bytes: usage.allocated_bytes.all.current,
            reserved_bytes: usage.reserved_bytes.all.current,
            segment: segment.start,
            segment_bytes: segment.end - segment.start,
        };
        Ok(())
    })
}

#[unsafe(no_mangle)]
unsafe extern "C" fn cupool_torch_record_stream(
    address: u64,
    stream: u64,
    device: c_int,
    is_lasting: bool,
    failure: &mut Failure,
) -> bool {
    let stream = Recorded { stream, device: usize::try_from(device).ok(), is_lasting };
    // SAFETY: the stream is alive, and PyTorch never destroys one of its own.
    failure.of(|| unsafe { ADAPTER.owner(address, false)?.1.record_stream(address, stream) })
}

#[unsafe(no_mangle)]
extern "C" fn cupool_torch_empty_cache(id: PrivateId, failure: &mut Failure) -> bool {
    failure
        .of(|| ADAPTER.pools().filter(|it| !it.is_forked()).try_for_each(|it| it.empty_cache(id)))
}

#[unsafe(no_mangle)]
extern "C" fn cupool_torch_set_fraction(
    device: c_int,
    fraction: f64,
    failure: &mut Failure,
) -> bool {
    failure.of(|| ADAPTER.set_fraction(device, fraction))
}

#[unsafe(no_mangle)]
extern "C" fn cupool_torch_fraction(
    device: c_int,
    fraction: &mut f64,
    failure: &mut Failure,
) -> bool {
    failure.of(|| ADAPTER.fraction(device).map(|found| *fraction = found))
}

#[unsafe(no_mangle)]
extern "C" fn cupool_torch_available(
    device: c_int,
    bytes: &mut u64,
    failure: &mut Failure,
) -> bool {
    failure.on(device, |pool| pool.available_bytes().map(|found| *bytes = found))
}

#[unsafe(no_mangle)]
extern "C" fn cupool_torch_usage(device: c_int, usage: &mut Usage, failure: &mut Failure) -> bool {
    failure.of(|| ADAPTER.existing(device)?.map_or(Ok(()), |it| it.usage().map(|now| *usage = now)))
}

#[unsafe(no_mangle)]
extern "C" fn cupool_torch_private_usage(
    device: c_int,
    sink: Sink<PrivateUsage>,
    failure: &mut Failure,
) -> bool {
    failure.on_existing(device, |pool| {
        let usage = pool.private_usage()?.into_iter().map(|(id, bytes)| PrivateUsage(id, bytes));
        sink.give(&usage.collect::<Vec<_>>());
        Ok(())
    })
}

#[unsafe(no_mangle)]
extern "C" fn cupool_torch_reset(device: c_int, what: Reset, failure: &mut Failure) -> bool {
    failure.on_existing(device, |pool| pool.reset(what))
}

/// The sink is called under the pool's lock, and not at all if there is no pool.
#[unsafe(no_mangle)]
extern "C" fn cupool_torch_snapshot(
    device: c_int,
    sink: Sink<Piece>,
    failure: &mut Failure,
) -> bool {
    failure.on_existing(device, |pool| pool.snapshot(|pieces| sink.give(pieces)))
}

#[unsafe(no_mangle)]
extern "C" fn cupool_torch_retain(
    device: c_int,
    id: PrivateId,
    source: CppSource,
    failure: &mut Failure,
) -> bool {
    let source = (!source.object.data.is_null()).then(|| Arc::new(source) as _);
    failure.on(device, |pool| pool.retain_private(id, source))
}

#[unsafe(no_mangle)]
extern "C" fn cupool_torch_release(device: c_int, id: PrivateId, failure: &mut Failure) -> bool {
    failure.on_existing(device, |pool| pool.release_private(id))
}

#[unsafe(no_mangle)]
extern "C" fn cupool_torch_uses(
    device: c_int,
    id: PrivateId,
    uses: &mut u32,
    failure: &mut Failure,
) -> bool {
    failure.on_existing(device, |pool| pool.private_uses(id).map(|found| *uses = found))
}

#[unsafe(no_mangle)]
extern "C" fn cupool_torch_set_last_resort(
    device: c_int,
    id: PrivateId,
    is_last_resort: bool,
    failure: &mut Failure,
) -> bool {
    failure.on_existing(device, |pool| pool.set_last_resort(id, is_last_resort))
}

#[unsafe(no_mangle)]
extern "C" fn cupool_torch_forbid_splits(
    device: c_int,
    id: PrivateId,
    failure: &mut Failure,
) -> bool {
    failure.on(device, |pool| pool.forbid_splits(id))
}

#[unsafe(no_mangle)]
unsafe extern "C" fn cupool_torch_begin_route(
    device: c_int,
    id: PrivateId,
    filter: CppFilter,
    stream: u64,
    failure: &mut Failure,
) -> bool {
    let filter = Box::new(move |stream| filter.accepts(stream));
    // SAFETY: the stream is alive, and is the current one.
    failure.on(device, |pool| unsafe { pool.begin_route(id, filter, stream) })
}

#[unsafe(no_mangle)]
extern "C" fn cupool_torch_end_route(device: c_int, id: PrivateId, failure: &mut Failure) -> bool {
    failure.on_existing(device, |pool| pool.end_route(id))
}

/// The sink gets the addresses of the pool's live blocks.
#[unsafe(no_mangle)]
extern "C" fn cupool_torch_checkpoint(
    device: c_int,
    id: PrivateId,
    checkpoint: &mut Option<Box<Checkpoint>>,
    sink: Sink<u64>,
    failure: &mut Failure,
) -> bool {
    failure.on(device, |pool| {
        let taken = checkpoint.insert(Box::new(pool.checkpoint(id)?));
        sink.give(&taken.addresses().collect::<Vec<_>>());
        Ok(())
    })
}

/// The sink gets the addresses that it has freed.
#[unsafe(no_mangle)]
extern "C" fn cupool_torch_restore(
    device: c_int,
    checkpoint: &Checkpoint,
    sink: Sink<u64>,
    failure: &mut Failure,
) -> bool {
    failure.on(device, |pool| {
        let freed = pool.restore(checkpoint)?;
        freed.iter().try_for_each(|&address| ADAPTER.owner(address, true).map(drop))?;
        checkpoint.addresses().for_each(|address| ADAPTER.add(device, address));
        sink.give(&freed);
        Ok(())
    })
}

#[unsafe(no_mangle)]
extern "C" fn cupool_torch_discard_checkpoint(_checkpoint: Option<Box<Checkpoint>>) {}

/// The sink gets PyTorch's handle, in the format with this `version`, for a block in mapped pages.
#[unsafe(no_mangle)]
extern "C" fn cupool_torch_export(
    address: u64,
    version: u8,
    offset: &mut u64,
    sink: Sink<u8>,
    failure: &mut Failure,
) -> bool {
    failure.sharing(|| {
        let (_, pool) = ADAPTER.owner(address, false)?;
        let handle;
        (handle, *offset) = sharing::export(pool, address, *ADAPTER.nonce, version)?;
        sink.give(&handle);
        Ok(())
    })
}

/// Maps the pages of a handle of `bytes` that cupool has written. Any other leaves `import` as it is.
#[unsafe(no_mangle)]
unsafe extern "C" fn cupool_torch_import(
    device: c_int,
    handle: *const u8,
    bytes: usize,
    import: &mut Option<Box<Import>>,
    address: &mut u64,
    failure: &mut Failure,
) -> bool {
    failure.sharing(|| {
        // SAFETY: the caller gives a string's bytes.
        let handle = unsafe { std::slice::from_raw_parts(handle, bytes) };
        let Some(ticket) = Ticket::from_handle(handle) else { return Ok(()) };
        let cuda = ADAPTER.driver(device)?;
        let open = |peers| lock(&ADAPTER.imports).open(cuda, peers, &ticket);
        *address = import.insert(Box::new(ADAPTER.with_peers(device, open)?)).addresses.start;
        Ok(())
    })
}

#[unsafe(no_mangle)]
extern "C" fn cupool_torch_discard_import(_import: Option<Box<Import>>) {}
