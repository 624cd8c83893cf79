//! The driver interface of the simulated device.

use std::ops::Range;
use std::sync::atomic::Ordering;
use std::sync::{Arc, OnceLock};
use std::thread;

use super::block::Content;
use super::clock::Clock;
use super::machine::State;
use super::report::{Fault, Outcome, Rule, failed, invalid, refused, require};
use super::work::{Action, Command};
use super::{CaptureMode, Sim, SimStream};
use crate::driver::{
    Backing, Capabilities, Capture, Driver, DriverError, DriverResult, GraphWatch, Neighbours,
    Place, RawEvent, RawGraph, RawPage, RawStream, Touch,
};

const NOT_INITIALIZED: u32 = 3;
const INVALID_CONTEXT: u32 = 201;
const ILLEGAL_ADDRESS: u32 = 700;

/// The calls that a capture forbids to a thread that is not relaxed.
const UNSAFE_IN_CAPTURE: [&str; 5] =
    ["allocate", "free", "query_event", "synchronize_stream", "download"];

impl Sim {
    /// Counts a call, and runs it unless a fork or a staged fault is in the way.
    pub(super) fn counted<T>(
        &self,
        call: &'static str,
        f: impl FnOnce(&mut State) -> Outcome<T>,
    ) -> DriverResult<T> {
        self.machine.attempt(call, |state| {
            *state.calls.entry(call).or_default() += 1;
            if self.forked() {
                return Err(refused(NOT_INITIALIZED, "the process is a forked child"));
            }
            if let Some(code) = Fault::strike(&mut state.fault, call) {
                state.faults_injected += 1;
                return Err(failed(code));
            }
            f(state)
        })
    }

    /// A call that needs this context entered.
    fn call<T>(
        &self,
        call: &'static str,
        f: impl FnOnce(&mut State) -> Outcome<T>,
    ) -> DriverResult<T> {
        self.counted(call, |state| {
            let current =
                state.entered.get(&thread::current().id()).and_then(|s| s.last().copied());
            if current == Some(self.context) {
                return f(state);
            }
            state.report(Rule::NotEntered, format!("{call} without its context"));
            if current.is_none() && UNSAFE_IN_CAPTURE.contains(&call) {
                state.forbid_strict_captures()?;
            }
            Err(failed(INVALID_CONTEXT))
        })
    }

    /// A call on the queue that `stream` names.
    fn call_on<T>(
        &self,
        call: &'static str,
        stream: RawStream,
        f: impl FnOnce(&mut State, u64) -> Outcome<T>,
    ) -> DriverResult<T> {
        self.call(call, |state| {
            let queue = state.resolve(self.context, stream)?;
            f(state, queue)
        })
    }

    #[cold]
    fn is_eager_under_lock(&self, stream: &SimStream) -> bool {
        // As on a GPU: this stream cannot be captured, so there is nothing to ask.
        if stream.raw() == RawStream::LEGACY {
            return true;
        }
        let status = self.counted("is_eager", |state| {
            let queue = stream.queue(state)?;
            Ok(state.capture_status(queue))
        });
        status == Ok(Capture::None)
    }
}

// SAFETY: the model follows the CUDA calls. Its addresses name no real memory, so only `upload` and
// `download` touch any.
unsafe impl Driver for Sim {
    type Stream = SimStream;

    fn capabilities(&self) -> Capabilities {
        let page_bytes = self.machine.with(|state| state.memory.page_bytes);
        Capabilities { page_bytes, synchronous: false }
    }

    fn has_concurrent_managed_access(&self) -> bool {
        self.machine.with(|state| !state.memory.managed_is_exclusive)
    }

    fn has_unchecked_writers(&self) -> bool {
        true
    }

    #[inline]
    fn forked(&self) -> bool {
        self.machine.forked.load(Ordering::Relaxed)
    }

    fn enter(&self) -> DriverResult<u32> {
        self.counted("enter", |state| {
            let stack = state.entered.entry(thread::current().id()).or_default();
            stack.push(self.context);
            Ok(stack.len() as u32)
        })
    }

    fn leave(&self, token: u32) {
        _ = self.machine.attempt("leave", |state| {
            let thread = thread::current().id();
            let stack = state.entered.get_mut(&thread).ok_or(invalid("nothing was entered"))?;
            let matches = stack.len() == token as usize && stack.last() == Some(&self.context);
            stack.pop();
            if stack.is_empty() {
                state.entered.remove(&thread);
            }
            require(matches, "not the innermost enter")
        });
    }

    fn memory(&self, backing: Backing) -> DriverResult<(u64, u64)> {
        let backing = if backing == Backing::Pinned { backing } else { Backing::Plain };
        self.call("memory", |state| {
            let (used, total) = state.memory.account(backing, self.device).expect("has a limit");
            Ok((total - *used, total))
        })
    }

    #[inline]
    fn locate(&self, stream: &SimStream) -> (RawStream, Place) {
        let owner = &stream.sim;
        let place = if owner.device != self.device || !Arc::ptr_eq(&owner.machine, &self.machine) {
            Place::OtherDevice(owner.device)
        } else if owner.context != self.context {
            Place::OtherContext
        } else {
            Place::Here
        };
        (stream.raw(), place)
    }

    #[inline]
    fn is_eager(&self, stream: &SimStream) -> bool {
        !self.forked()
            && (!self.machine.alert.load(Ordering::Relaxed) || self.is_eager_under_lock(stream))
    }

    unsafe fn capture(&self, stream: RawStream) -> DriverResult<Capture> {
        self.call_on("capture", stream, |state, queue| Ok(state.capture_status(queue)))
    }

    unsafe fn watch_graph(&self, stream: RawStream, watch: &Arc<GraphWatch>) -> DriverResult {
        self.call_on("watch_graph", stream, |state, queue| state.watch(queue, watch))
    }

    unsafe fn begin_capture(&self, stream: RawStream, mark: usize) -> DriverResult {
        self.call_on("begin_capture", stream, |state, queue| {
            state.begin_capture(queue, CaptureMode::ThreadLocal, Some(mark))
        })
    }

    unsafe fn capture_mark(&self, stream: RawStream) -> DriverResult<Option<usize>> {
        self.call_on("capture_mark", stream, |state, queue| state.capture_mark(queue))
    }

    /// As on a GPU, the capture ends even if the call fails.
    unsafe fn end_capture(
        &self,
        stream: RawStream,
        transfers: Option<&mut Vec<Touch>>,
    ) -> DriverResult<RawGraph> {
        let graph = self.machine.attempt("end_capture", |state| {
            let queue = state.resolve(self.context, stream)?;
            let graph = state.end_capture(queue)?;
            transfers.into_iter().for_each(|list| list.extend(state.transfers_of(graph)));
            Ok(graph)
        })?;
        let discard = || self.machine.attempt("end_capture", |state| state.destroy_graph(graph));
        self.call("end_capture", |_| Ok(RawGraph(graph))).inspect_err(|_| _ = discard())
    }

    unsafe fn launch_graph(&self, graph: RawGraph, stream: RawStream) -> DriverResult {
        self.call_on("launch_graph", stream, |state, queue| state.launch(graph.0, queue))
    }

    unsafe fn destroy_graph(&self, graph: RawGraph) -> DriverResult {
        self.call("destroy_graph", |state| state.destroy_graph(graph.0))
    }

    unsafe fn wait_event_in_graph(&self, stream: RawStream, event: RawEvent) -> DriverResult {
        self.call_on("wait_event_in_graph", stream, |state, queue| {
            state.wait_in_graph(queue, event)
        })
    }

    unsafe fn join_branches(&self, stream: RawStream) -> DriverResult {
        self.call_on("join_branches", stream, State::join_branches)
    }

    fn synchronize_device(&self) -> DriverResult {
        let goal = self.call("synchronize_device", |state| Ok(state.all_work_of(self.context)))?;
        self.machine.block_on("synchronize_device", &goal)
    }

    unsafe fn stream_id(&self, stream: RawStream) -> DriverResult<u64> {
        self.call_on("stream_id", stream, |state, queue| {
            state.forbid_capture(queue).map(|()| queue)
        })
    }

    fn create_stream(&self) -> DriverResult<RawStream> {
        self.call("create_stream", |state| Ok(state.create_stream(self.context, false, true)))
    }

    unsafe fn destroy_stream(&self, stream: RawStream) -> DriverResult {
        self.call("destroy_stream", |state| state.destroy_stream(stream))
    }

    unsafe fn synchronize_stream(&self, stream: RawStream) -> DriverResult {
        let goal = self.call_on("synchronize_stream", stream, State::eager)?;
        self.machine.block_on("synchronize_stream", &goal)
    }

    fn for_stream(&self, stream: &SimStream) -> Self {
        stream.sim.clone()
    }

    fn create_event(&self) -> DriverResult<RawEvent> {
        self.call("create_event", |state| Ok(state.create_event(self.context)))
    }

    unsafe fn destroy_event(&self, event: RawEvent) -> DriverResult {
        self.call("destroy_event", |state| {
            state.event(event)?;
            state.events.remove(&event);
            Ok(())
        })
    }

    unsafe fn record_event(&self, event: RawEvent, stream: RawStream) -> DriverResult {
        self.call_on("record_event", stream, |state, queue| state.record(event, queue))
    }

    unsafe fn query_event(&self, event: RawEvent) -> DriverResult<bool> {
        self.call("query_event", |state| state.query(event))
    }

    unsafe fn wait_event(&self, stream: RawStream, event: RawEvent) -> DriverResult {
        self.call_on("wait_event", stream, |state, queue| state.wait(queue, event))
    }

    fn reserve_addresses(&self, bytes: u64) -> DriverResult<u64> {
        self.call("reserve_addresses", |state| state.memory.reserve(bytes))
    }

    unsafe fn free_addresses(&self, address: u64, bytes: u64) -> DriverResult {
        self.call("free_addresses", |state| state.memory.unreserve(address, bytes))
    }

    fn create_page(&self, bytes: u64) -> DriverResult<RawPage> {
        self.machine.run_page_hook();
        self.call("create_page", |state| state.memory.create_page(self.device, bytes).map(RawPage))
    }

    fn makes_same_pages(&self, other: &Self) -> bool {
        Arc::ptr_eq(&self.machine, &other.machine) && self.device == other.device
    }

    unsafe fn release_page(&self, page: RawPage) -> DriverResult {
        self.machine.run_page_hook();
        self.call("release_page", |state| state.memory.release_page(page.0))
    }

    unsafe fn map(&self, address: u64, bytes: u64, page: RawPage) -> DriverResult {
        self.call("map", |state| state.memory.map(address, bytes, page.0))
    }

    unsafe fn set_access(&self, address: u64, bytes: u64, peer: Option<u32>) -> DriverResult {
        let device = peer.unwrap_or(self.device);
        self.call("set_access", |state| state.memory.set_access(address, bytes, device))
    }

    unsafe fn unmap(&self, address: u64, bytes: u64) -> DriverResult {
        let nothing = Clock::default();
        self.call("unmap", |state| state.remove(Backing::Virtual, address, Some(bytes), &nothing))
    }

    unsafe fn allocate(
        &self,
        backing: Backing,
        bytes: u64,
        stream: RawStream,
    ) -> DriverResult<u64> {
        if backing != Backing::DriverPool {
            return self.call("allocate", |s| s.memory.allocate(backing, self.device, bytes));
        }
        self.call_on("allocate", stream, |state, queue| {
            state.eager(queue)?;
            let address = state.memory.allocate(backing, self.device, bytes)?;
            // As a write, it races with every use that is not ordered after it.
            state.enqueue(queue, Command::writing(Action::Touch, address, bytes));
            Ok(address)
        })
    }

    unsafe fn free(&self, backing: Backing, address: u64, stream: RawStream) -> DriverResult {
        self.call("free", |state| {
            require(backing != Backing::Virtual, "not a segment backing")?;
            let mut after = Clock::default();
            if backing == Backing::DriverPool {
                let queue = state.resolve(self.context, stream)?;
                after = state.eager(queue)?;
            }
            state.remove(backing, address, None, &after)
        })
    }

    fn raise_release_threshold(&self, bytes: u64) -> DriverResult {
        self.call("raise_release_threshold", |state| {
            let device = &mut state.memory.devices[self.device as usize];
            device.release_threshold = device.release_threshold.max(bytes);
            Ok(())
        })
    }

    fn enable_peer(&self, backing: Backing, peer: &Self) -> DriverResult<u32> {
        self.call("enable_peer", |state| {
            require(Arc::ptr_eq(&self.machine, &peer.machine), "a device of another machine")?;
            state.memory.check_peers(self.device, peer.device)?;
            // On a GPU every backing opens plain segments too, since exportable buffers are such.
            let opened = [backing, Backing::Plain].map(|backing| (backing, peer.device));
            state.memory.devices[self.device as usize].peers.extend(opened);
            Ok(peer.device)
        })
    }

    fn neighbours(&self) -> DriverResult<Neighbours> {
        self.call("neighbours", |state| {
            let mut neighbours = Neighbours::default();
            for other in (0..state.memory.devices.len() as u32).filter(|&it| it != self.device) {
                match state.memory.check_peers(self.device, other) {
                    Ok(()) => neighbours.peers |= 1 << other,
                    Err(_) => neighbours.strangers |= 1 << other,
                }
            }
            Ok(neighbours)
        })
    }

    unsafe fn prefetch(
        &self,
        address: u64,
        bytes: u64,
        _to_host: bool,
        stream: RawStream,
    ) -> DriverResult {
        self.call_on("prefetch", stream, |state, queue| {
            let spans = state.memory.spans(address, bytes).unwrap_or_default();
            let blocks = &state.memory.blocks;
            let managed = spans.iter().all(|span| blocks[&span.block].backing == Backing::Managed);
            require(managed && !spans.is_empty(), "not managed memory")?;
            state.eager(queue).map(drop)
        })
    }

    unsafe fn fill(&self, address: u64, bytes: u64, value: u8, stream: RawStream) -> DriverResult {
        let command = Command::fill(address, bytes, value).into_transfer();
        self.call("fill", |state| state.submit(self.context, stream, command))
    }

    unsafe fn copy(&self, to: u64, from: u64, bytes: u64, stream: RawStream) -> DriverResult {
        let command = Command::copy(to, from, bytes).into_transfer();
        self.call("copy", |state| state.submit(self.context, stream, command))
    }

    unsafe fn checksum(
        &self,
        ranges: &[Range<u64>],
        _seed: u64,
        sums: &mut [u128],
        stream: RawStream,
    ) -> DriverResult {
        let sink = Arc::new(OnceLock::new());
        let command =
            Command { from: ranges.to_vec(), ..Command::bare(Action::Checksum(Arc::clone(&sink))) };
        let goal = self.call_on("checksum", stream, |state, queue| {
            let is_aligned = |it: &Range<u64>| (it.start | it.end).is_multiple_of(16);
            require(ranges.iter().all(is_aligned), "a range is not aligned to 16 bytes")?;
            state.submit_eager(queue, command)
        })?;
        self.machine.block_on("checksum", &goal)?;
        sums.copy_from_slice(sink.get().expect("the kernel has run"));
        Ok(())
    }

    unsafe fn upload(
        &self,
        to: u64,
        from: *const u8,
        bytes: u64,
        stream: RawStream,
    ) -> DriverResult {
        // SAFETY: the caller passes `bytes` readable bytes.
        let content = Content::of(unsafe { std::slice::from_raw_parts(from, bytes as usize) });
        let command = Command::writing(Action::Store(content), to, bytes);
        // Never captured: a graph would keep `from`, which the caller is free to drop.
        self.call_on("upload", stream, |state, queue| state.submit_eager(queue, command).map(drop))
    }

    unsafe fn download(
        &self,
        to: *mut u8,
        from: u64,
        bytes: u64,
        stream: RawStream,
    ) -> DriverResult {
        let sink = Arc::new(OnceLock::new());
        let command = Command::reading(Action::Download(Arc::clone(&sink)), from, bytes);
        let goal = self.call_on("download", stream, |s, queue| s.submit_eager(queue, command))?;
        self.machine.block_on("download", &goal)?;
        let data = sink.get().expect("the copy has run");
        if data.len() as u64 != bytes {
            return Err(DriverError { call: "download", code: ILLEGAL_ADDRESS });
        }
        // SAFETY: the caller passes `bytes` writable bytes, and `data` is that long.
        unsafe { to.copy_from_nonoverlapping(data.as_ptr(), data.len()) };
        Ok(())
    }
}
