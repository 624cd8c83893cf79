//! The driver interface of the device.

use std::sync::Arc;

use cupool::driver::{
    Capabilities, Capture, DriverResult, GraphWatch, Place, RawEvent, RawGraph, RawPage, RawStream,
    Touch,
};
use cupool::{Backing, Driver, DriverError};
use loom::sync::atomic::Ordering::Relaxed;

use crate::device::{Device, OWN_STREAMS, PAGE, Stream};

const TOTAL_BYTES: u64 = 1 << 20;

impl Device {
    /// Numbers for new addresses or physical bytes, which are never given out twice.
    fn name(&self, bytes: u64) -> u64 {
        let mut books = self.books();
        books.resources += 1;
        books.bytes_named += bytes.next_multiple_of(PAGE as u64) + PAGE as u64;
        books.bytes_named - bytes.next_multiple_of(PAGE as u64)
    }

    fn give_back(&self) -> DriverResult {
        self.books().resources -= 1;
        Ok(())
    }
}

/// Methods that no model reaches.
macro_rules! unsupported {
    ($($name:ident($($argument:ty),*);)*) => {$(
        unsafe fn $name(&self, $(_: $argument),*) -> DriverResult {
            Err(DriverError { call: stringify!($name), code: DriverError::NOT_SUPPORTED })
        }
    )*};
}

// SAFETY: it answers as CUDA could, and its addresses name no real memory.
unsafe impl Driver for Device {
    type Stream = Stream;

    fn capabilities(&self) -> Capabilities {
        Capabilities { page_bytes: Some(PAGE as u64), synchronous: self.books().is_host }
    }

    fn forked(&self) -> bool {
        false
    }

    fn enter(&self) -> DriverResult<u32> {
        Ok(0)
    }

    fn leave(&self, _: u32) {}

    fn memory(&self, _: Backing) -> DriverResult<(u64, u64)> {
        Ok((TOTAL_BYTES, TOTAL_BYTES))
    }

    fn locate(&self, stream: &Stream) -> (RawStream, Place) {
        let number = stream.number as u64;
        (if number == 0 { RawStream::LEGACY } else { RawStream(0x100 + number) }, Place::Here)
    }

    fn is_eager(&self, stream: &Stream) -> bool {
        !self.is_capturing(stream.number)
    }

    unsafe fn capture(&self, stream: RawStream) -> DriverResult<Capture> {
        let number = self.number_of(stream);
        Ok(if self.is_capturing(number) { Capture::Active(number as u64) } else { Capture::None })
    }

    unsafe fn watch_graph(&self, _: RawStream, watch: &Arc<GraphWatch>) -> DriverResult {
        self.books().watches.push(Arc::clone(watch));
        Ok(())
    }

    unsafe fn begin_capture(&self, stream: RawStream, _: usize) -> DriverResult {
        self.set_capturing(self.number_of(stream), true);
        Ok(())
    }

    unsafe fn end_capture(
        &self,
        stream: RawStream,
        _: Option<&mut Vec<Touch>>,
    ) -> DriverResult<RawGraph> {
        let number = self.number_of(stream);
        let mut books = self.books();
        books.has_crashed |= books.recording[number] > 0;
        drop(books);
        self.set_capturing(number, false);
        Ok(RawGraph(0))
    }

    unsafe fn destroy_graph(&self, _: RawGraph) -> DriverResult {
        Ok(())
    }

    unsafe fn stream_id(&self, stream: RawStream) -> DriverResult<u64> {
        Ok(stream.0)
    }

    fn create_stream(&self) -> DriverResult<RawStream> {
        let mut books = self.books();
        let number = { OWN_STREAMS }.find(|&it| books.objects[it] == 0).expect("too many streams");
        books.resources += 1;
        books.objects[number] += 1;
        Ok(RawStream(0x100 + number as u64))
    }

    unsafe fn destroy_stream(&self, stream: RawStream) -> DriverResult {
        let number = self.number_of(stream);
        self.books().objects[number] -= 1;
        self.give_back()
    }

    unsafe fn synchronize_stream(&self, stream: RawStream) -> DriverResult {
        assert!(!self.books().is_held, "the host waits for work that is held");
        self.0.finished.fetch_or(self.0.behind[self.number_of(stream)].load(Relaxed), Relaxed);
        Ok(())
    }

    fn for_stream(&self, _: &Stream) -> Self {
        self.clone()
    }

    fn create_event(&self) -> DriverResult<RawEvent> {
        let mut books = self.books();
        books.resources += 1;
        books.events.push(Ok(0));
        Ok(RawEvent(books.events.len() as u64 - 1))
    }

    unsafe fn destroy_event(&self, _: RawEvent) -> DriverResult {
        self.give_back()
    }

    unsafe fn record_event(&self, event: RawEvent, stream: RawStream) -> DriverResult {
        let number = self.number_of(stream);
        self.books().recording[number] += 1;
        let mark = match self.is_capturing(number) {
            true => Err(number),
            false => Ok(self.0.behind[number].load(Relaxed)),
        };
        self.books().recording[number] -= 1;
        self.books().events[event.0 as usize] = mark;
        Ok(())
    }

    unsafe fn query_event(&self, event: RawEvent) -> DriverResult<bool> {
        let mark = self.books().events[event.0 as usize];
        let kernels = mark.map_err(|number| {
            assert!(!self.is_capturing(number), "a query invalidates a capture");
            DriverError { call: "query_event", code: DriverError::INVALID_VALUE }
        })?;
        if kernels != 0 {
            if self.books().is_held {
                return Ok(false);
            } else if self.books().is_slow {
                return Ok(kernels & !self.0.finished.load(Relaxed) == 0);
            }
            self.0.finished.fetch_or(kernels, Relaxed);
        }
        Ok(true)
    }

    fn synchronize_device(&self) -> DriverResult {
        assert!(!self.books().is_held, "the host waits for work that is held");
        let queued = self.0.behind.iter().fold(0, |all, stream| all | stream.load(Relaxed));
        self.0.finished.fetch_or(queued, Relaxed);
        Ok(())
    }

    unsafe fn wait_event(&self, stream: RawStream, event: RawEvent) -> DriverResult {
        let kernels = self.books().events[event.0 as usize].expect("a wait joins a capture");
        self.0.behind[self.number_of(stream)].fetch_or(kernels, Relaxed);
        Ok(())
    }

    fn reserve_addresses(&self, bytes: u64) -> DriverResult<u64> {
        Ok(self.name(bytes))
    }

    unsafe fn free_addresses(&self, _: u64, _: u64) -> DriverResult {
        self.give_back()
    }

    fn create_page(&self, bytes: u64) -> DriverResult<RawPage> {
        Ok(RawPage(self.name(bytes)))
    }

    unsafe fn release_page(&self, _: RawPage) -> DriverResult {
        self.give_back()
    }

    unsafe fn map(&self, address: u64, bytes: u64, page: RawPage) -> DriverResult {
        self.books().mappings.push((address..address + bytes, page.0));
        Ok(())
    }

    unsafe fn set_access(&self, _: u64, _: u64, _: Option<u32>) -> DriverResult {
        Ok(())
    }

    unsafe fn unmap(&self, address: u64, _: u64) -> DriverResult {
        let mut books = self.books();
        let position = books.mappings.iter().position(|(range, _)| range.start == address);
        let (range, _) = books.mappings.swap_remove(position.expect("nothing is mapped there"));
        drop(books);
        self.assert_finished(range);
        Ok(())
    }

    unsafe fn allocate(&self, _: Backing, bytes: u64, _: RawStream) -> DriverResult<u64> {
        let address = self.name(bytes);
        self.books().mappings.push((address..address + bytes, address));
        Ok(address)
    }

    unsafe fn free(&self, _: Backing, address: u64, _: RawStream) -> DriverResult {
        // SAFETY: a segment is one mapping.
        unsafe { self.unmap(address, 0) }.and_then(|()| self.give_back())
    }

    fn raise_release_threshold(&self, _: u64) -> DriverResult {
        Ok(())
    }

    fn enable_peer(&self, _: Backing, _: &Self) -> DriverResult<u32> {
        Ok(0)
    }

    unsafe fn fill(&self, address: u64, bytes: u64, _: u8, stream: RawStream) -> DriverResult {
        self.kernel(self.number_of(stream), address..address + bytes, true);
        Ok(())
    }

    unsafe fn copy(&self, to: u64, from: u64, bytes: u64, stream: RawStream) -> DriverResult {
        self.kernel(self.number_of(stream), from..from + bytes, false);
        self.kernel(self.number_of(stream), to..to + bytes, true);
        Ok(())
    }

    unsupported! {
        prefetch(u64, u64, bool, RawStream);
        upload(u64, *const u8, u64, RawStream);
        download(*mut u8, u64, u64, RawStream);
    }
}
