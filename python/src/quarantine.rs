//! Freed blocks that not even their own stream may have yet.
//!
//! A block that was named to `record_stream` waits for an event on each such stream. Unless the stream
//! is known to last, it may be gone by the time of the free, so the event is recorded when its owner
//! next names it. A wait for the device ends every quarantine, and is all that ends some.

use std::collections::VecDeque;
use std::ops::Range;

use cupool::driver::{DriverResult, RawEvent, RawStream, entered};
use rustc_hash::FxHashMap;

use crate::device::Device;

/// The addresses of the blocks that wait for one thing.
#[derive(Default)]
struct Batch {
    addresses: Vec<u64>,
    bytes: u64,
}

pub(crate) struct Quarantine<T> {
    /// Each block by its address, with the number of batches that it is in.
    blocks: FxHashMap<u64, (T, usize)>,
    /// By the id of the stream that they wait for, or under `None` for the device.
    unfenced: FxHashMap<Option<u64>, Batch>,
    /// By the stream's id, with the oldest first.
    fenced: FxHashMap<u64, VecDeque<(RawEvent, Batch)>>,
    spare_events: Vec<RawEvent>,
    /// The bytes of the unfenced batches.
    pub(crate) unfenced_bytes: u64,
}

impl<T> Quarantine<T> {
    pub(crate) fn new() -> Self {
        let (blocks, unfenced, fenced) = Default::default();
        Self { blocks, unfenced, fenced, spare_events: Vec::new(), unfenced_bytes: 0 }
    }

    pub(crate) fn blocks(&self) -> impl Iterator<Item = &T> {
        self.blocks.values().map(|(block, _)| block)
    }

    /// Holds a block until the work queued so far on each of `users` has finished.
    pub(crate) fn add(
        &mut self,
        block: T,
        range: Range<u64>,
        users: impl ExactSizeIterator<Item = Option<u64>>,
    ) {
        let (address, bytes) = (range.start, range.end - range.start);
        self.blocks.insert(address, (block, users.len()));
        for user in users {
            let batch = self.unfenced.entry(user).or_default();
            batch.addresses.push(address);
            batch.bytes += bytes;
            self.unfenced_bytes += bytes;
        }
    }

    /// Records an event for the blocks that wait for the stream `id`.
    ///
    /// # Safety
    /// The stream is alive, and has just been seen to have this id.
    #[inline]
    pub(crate) unsafe fn fence(&mut self, device: &impl Device, stream: RawStream, id: u64) {
        if self.unfenced.is_empty() {
            return;
        }
        let Some(batch) = self.unfenced.remove(&Some(id)) else { return };
        // SAFETY: the caller's promise.
        match unsafe { self.record(device, stream) } {
            Ok(Some(event)) => {
                self.unfenced_bytes -= batch.bytes;
                self.fenced.entry(id).or_default().push_back((event, batch));
            }
            Ok(None) | Err(_) => _ = self.unfenced.insert(Some(id), batch),
        }
    }

    /// # Safety
    /// The stream is alive.
    unsafe fn record(
        &mut self,
        device: &impl Device,
        stream: RawStream,
    ) -> DriverResult<Option<RawEvent>> {
        let event = match self.spare_events.last() {
            Some(&event) => event,
            None => entered(device, || device.create_event())
                .inspect(|&event| self.spare_events.push(event))?,
        };
        // SAFETY: the stream is alive, and the event is ours.
        let is_capturing = device.as_caller(|driver| unsafe {
            driver.record_event(event, stream)?;
            driver.is_capturing(stream)
        })?;
        // Another thread may just have begun a capture, which a query of the event would spoil.
        Ok(if is_capturing { None } else { self.spare_events.pop() })
    }

    /// Whether [`poll`](Self::poll) has an event to ask about.
    #[inline]
    pub(crate) fn has_events(&self) -> bool {
        !self.fenced.is_empty()
    }

    /// Gives up the blocks whose events have all finished. One whose query fails stays.
    pub(crate) fn poll(&mut self, device: &impl Device) -> Vec<T> {
        let mut addresses = Vec::new();
        _ = entered(device, || {
            self.fenced.retain(|_, batches| {
                while let Some((event, batch)) = batches.front()
                    // SAFETY: the event is ours, and was recorded outside any capture.
                    && unsafe { device.query_event(*event) } == Ok(true)
                {
                    self.spare_events.push(*event);
                    addresses.extend_from_slice(&batch.addresses);
                    batches.pop_front();
                }
                !batches.is_empty()
            });
            Ok(())
        });
        let leave_batch = |address| {
            let (_, batches) = self.blocks.get_mut(&address)?;
            *batches -= 1;
            (*batches == 0).then(|| self.blocks.remove(&address))?.map(|(block, _)| block)
        };
        addresses.into_iter().filter_map(leave_batch).collect()
    }

    /// Gives up every block. The device has been waited for since the last was added.
    pub(crate) fn clear(&mut self) -> Vec<T> {
        let batches = self.fenced.drain().flat_map(|(_, batches)| batches);
        self.spare_events.extend(batches.map(|(event, _)| event));
        self.unfenced.clear();
        self.unfenced_bytes = 0;
        self.blocks.drain().map(|(_, (block, _))| block).collect()
    }

    /// Destroys its events, after `clear`.
    pub(crate) fn destroy_events(&mut self, device: &impl Device) -> DriverResult {
        // SAFETY: the events are ours, and nothing waits for them.
        let destroy = |event| unsafe { device.destroy_event(event) };
        entered(device, || self.spare_events.drain(..).try_for_each(destroy))
    }
}
