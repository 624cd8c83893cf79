//! A device for loom, which orders nothing between host threads.
//!
//! Each kernel is one bit. What a stream is behind, and what the host has seen finish, are sets of
//! bits in Relaxed atomics. A thread therefore finds a kernel, a wait or a query in them only if the
//! pool has ordered it after that call. Otherwise loom shows it a stale set, and a check fails.

use std::ops::Range;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use cupool::driver::{GraphWatch, RawStream};
use loom::sync::atomic::{AtomicU64, Ordering::Relaxed};

/// The size of a page.
pub const PAGE: usize = 1024;
/// The numbers of the streams that pools make for themselves.
pub(crate) const OWN_STREAMS: Range<usize> = 4..8;
const STREAMS: usize = OWN_STREAMS.end;

#[derive(Clone)]
pub struct Device(
    pub(crate) Arc<Machine>,
    #[allow(dead_code, reason = "it is only dropped")] Arc<dyn Send + Sync>,
);

pub(crate) struct Machine {
    /// For each stream, the kernels that precede its next.
    pub behind: [AtomicU64; STREAMS],
    /// For each stream, one while it captures. Only swaps touch it, so it is never stale.
    capturing: [AtomicU64; STREAMS],
    pub finished: AtomicU64,
    /// Never held across a step of loom's.
    books: Mutex<Books>,
}

#[derive(Default)]
pub(crate) struct Books {
    /// Each range of addresses, with where it starts in physical memory.
    pub mappings: Vec<(Range<u64>, u64)>,
    kernels: Vec<Kernel>,
    /// The kernels behind each event, or `Err` with the stream whose capture it was recorded in.
    pub events: Vec<Result<u64, usize>>,
    pub watches: Vec<Arc<GraphWatch>>,
    /// The kernels in the graph.
    captured: u64,
    /// For each stream, how many objects stand for it.
    pub objects: [usize; STREAMS],
    pub is_held: bool,
    /// Whether a query finishes no work, though a wait does.
    pub is_slow: bool,
    pub is_host: bool,
    /// Until then, asking about capture is no step of loom's, which keeps the other models small.
    has_captured: bool,
    /// For each stream, the records that are under way. CUDA crashes if a capture ends during one.
    pub recording: [u32; STREAMS],
    pub has_crashed: bool,
    /// Events, pages and ranges of addresses that have not been given back.
    pub resources: usize,
    pub bytes_named: u64,
}

struct Kernel {
    addresses: Range<u64>,
    physical: Vec<Range<u64>>,
    writes: bool,
}

fn overlap(a: &Range<u64>, b: &Range<u64>) -> Range<u64> {
    a.start.max(b.start)..a.end.min(b.end)
}

impl Books {
    fn kernels_where(&self, test: impl Fn(&Kernel) -> bool) -> u64 {
        self.kernels.iter().rev().fold(0, |set, kernel| set << 1 | u64::from(test(kernel)))
    }

    fn kernels_at(&self, addresses: &Range<u64>) -> u64 {
        self.kernels_where(|kernel| !overlap(&kernel.addresses, addresses).is_empty())
    }

    /// Lists a kernel, and returns its bit and those of the kernels that it must come after.
    fn add_kernel(&mut self, addresses: Range<u64>, writes: bool) -> (u64, u64) {
        let translate = |(range, base): &(Range<u64>, u64)| {
            let part = Some(overlap(range, &addresses)).filter(|part| !part.is_empty())?;
            Some(base + (part.start - range.start)..base + (part.end - range.start))
        };
        let physical: Vec<_> = self.mappings.iter().filter_map(translate).collect();
        let mapped_bytes: u64 = physical.iter().map(|part| part.end - part.start).sum();
        assert_eq!(mapped_bytes, addresses.end - addresses.start, "a kernel uses unmapped memory");
        let meets = |part| physical.iter().any(|own| !overlap(own, &part).is_empty());
        let conflicts = self.kernels_where(|earlier| {
            (writes || earlier.writes) && earlier.physical.iter().cloned().any(meets)
        });
        self.kernels.push(Kernel { addresses, physical, writes });
        (1 << (self.kernels.len() - 1), conflicts)
    }
}

impl Device {
    pub(crate) fn new() -> Self {
        let zeros = || [(); STREAMS].map(|()| AtomicU64::new(0));
        let (finished, books) = (AtomicU64::new(0), Mutex::default());
        Self(
            Arc::new(Machine { behind: zeros(), capturing: zeros(), finished, books }),
            Arc::new(()),
        )
    }

    /// The same device, with a value that is dropped with the last clone of the result.
    pub fn owning(&self, owned: impl Send + Sync + 'static) -> Self {
        Self(self.0.clone(), Arc::new(owned))
    }

    pub(crate) fn books(&self) -> MutexGuard<'_, Books> {
        self.0.books.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// An object for the stream with this number. Number 0 is the legacy stream.
    pub fn stream(&self, number: usize) -> Arc<Stream> {
        self.stream_owning(number, ())
    }

    /// As `stream`, with a value that is dropped with it.
    pub fn stream_owning(&self, number: usize, owned: impl Send + Sync + 'static) -> Arc<Stream> {
        self.books().objects[number] += 1;
        Arc::new(Stream { device: self.clone(), number, _owned: Box::new(owned) })
    }

    pub(crate) fn number_of(&self, stream: RawStream) -> usize {
        let number = if stream == RawStream::LEGACY { 0 } else { stream.0 as usize - 0x100 };
        assert!(number == 0 || self.books().objects[number] > 0, "a destroyed stream is used");
        number
    }

    /// Whether a lane's capture has ended while an event was being recorded on its stream.
    pub fn has_crashed(&self) -> bool {
        self.books().has_crashed
    }

    pub(crate) fn set_capturing(&self, number: usize, is_capturing: bool) {
        self.books().has_captured = true;
        self.0.capturing[number].swap(is_capturing.into(), Relaxed);
    }

    pub(crate) fn is_capturing(&self, number: usize) -> bool {
        let has_captured = self.books().has_captured;
        has_captured && self.0.capturing[number].fetch_add(0, Relaxed) == 1
    }

    /// As [`Stream::kernel`], on the stream with this number.
    pub(crate) fn kernel(&self, number: usize, addresses: Range<u64>, writes: bool) {
        let (machine, behind) = (&self.0, &self.0.behind[number]);
        let (bit, mut conflicts) = self.books().add_kernel(addresses, writes);
        let is_captured = self.is_capturing(number);
        if is_captured {
            let mut books = self.books();
            conflicts &= !books.captured;
            books.captured |= bit;
        }
        if conflicts != 0 {
            let earlier = behind.load(Relaxed) | machine.finished.load(Relaxed);
            assert_eq!(conflicts & !earlier, 0, "two kernels race");
        }
        if !is_captured {
            behind.fetch_or(bit, Relaxed);
        }
    }

    /// Has pools that are built from now on take it for host memory, whose copies run on their
    /// callers' threads.
    pub fn play_the_host(&self) {
        self.books().is_host = true;
    }

    /// How many pages and segments are mapped.
    pub fn mappings(&self) -> usize {
        self.books().mappings.len()
    }

    /// Lets no more work finish until [`release`](Self::release).
    pub fn hold(&self) {
        self.books().is_held = true;
    }

    /// Lets work finish only when the host waits for it, until [`release`](Self::release).
    pub fn slow_down(&self) {
        self.books().is_slow = true;
    }

    pub fn release(&self) {
        let mut books = self.books();
        (books.is_held, books.is_slow) = (false, false);
    }

    /// Checks that this thread has seen every kernel on a range finish.
    pub fn assert_finished(&self, addresses: Range<u64>) {
        let kernels = self.books().kernels_at(&addresses);
        assert_eq!(kernels & !self.0.finished.load(Relaxed), 0, "a kernel may still be running");
    }

    /// Destroys the first of two graphs, which has no kernel.
    pub fn destroy_empty_graph(&self) {
        let watch = self.books().watches.remove(0);
        watch.finish();
    }

    /// Destroys the graph, whose last replay has finished.
    pub fn destroy_graph(&self) {
        let captured = self.books().captured;
        self.0.finished.fetch_or(captured, Relaxed);
        let watches = std::mem::take(&mut self.books().watches);
        watches.iter().for_each(|watch| watch.finish());
    }

    pub(crate) fn assert_empty(&self) {
        let books = self.books();
        assert_eq!((books.resources, books.mappings.len()), (0, 0), "the pool leaked");
    }
}

pub struct Stream {
    device: Device,
    pub(crate) number: usize,
    _owned: Box<dyn Send + Sync>,
}

impl Stream {
    /// Queues or captures a kernel, which must be ordered after each one that it conflicts with.
    pub fn kernel(&self, address: u64, bytes: u64, writes: bool) {
        self.device.kernel(self.number, address..address + bytes, writes);
    }

    /// Begins or ends a capture.
    pub fn set_capturing(&self, is_capturing: bool) {
        self.device.set_capturing(self.number, is_capturing);
    }
}

impl Drop for Stream {
    fn drop(&mut self) {
        self.device.books().objects[self.number] -= 1;
    }
}
