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

/// The batches that wait for events on one stream, with the oldest first.
struct Queue<D> {
    /// The stream's device, to which the events belong.
    device: D,
    batches: VecDeque<(RawEvent, Batch)>,
}

pub(crate) struct Quarantine<T, D> {
    /// Each block by its address, with the number of batches that it is in.
    blocks: FxHashMap<u64, (T, usize)>,
    /// By the id of the stream that they wait for, or under `None` for the device.
    unfenced: FxHashMap<Option<u64>, Batch>,
    /// By the stream's id.
    fenced: FxHashMap<u64, Queue<D>>,
    /// By their device's ordinal.
    spare_events: FxHashMap<usize, Vec<RawEvent>>,
    /// The bytes of the unfenced batches.
    pub(crate) unfenced_bytes: u64,
}

impl<T, D: Device> Quarantine<T, D> {
    pub(crate) fn new() -> Self {
        let (blocks, unfenced, fenced, spare_events) = Default::default();
        Self { blocks, unfenced, fenced, spare_events, unfenced_bytes: 0 }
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
    /// The stream is alive, is of `device`, and has just been seen to have this id.
    #[inline]
    pub(crate) unsafe fn fence(&mut self, device: &D, stream: RawStream, id: u64) {
        if self.unfenced.is_empty() {
            return;
        }
        let Some(batch) = self.unfenced.remove(&Some(id)) else { return };
        // SAFETY: the caller's promise.
        match unsafe { self.record(device, stream) } {
            Ok(Some(event)) => {
                self.unfenced_bytes -= batch.bytes;
                let open = || Queue { device: device.clone(), batches: VecDeque::new() };
                self.fenced.entry(id).or_insert_with(open).batches.push_back((event, batch));
            }
            Ok(None) | Err(_) => _ = self.unfenced.insert(Some(id), batch),
        }
    }

    /// # Safety
    /// The stream is alive.
    unsafe fn record(&mut self, device: &D, stream: RawStream) -> DriverResult<Option<RawEvent>> {
        let spares = self.spare_events.entry(device.number()).or_default();
        let event = match spares.last() {
            Some(&event) => event,
            None => {
                entered(device, || device.create_event()).inspect(|&event| spares.push(event))?
            }
        };
        // SAFETY: the stream is alive, and the event is ours.
        let is_capturing = device.as_caller(|driver| unsafe {
            driver.record_event(event, stream)?;
            driver.is_capturing(stream)
        })?;
        // Another thread may just have begun a capture, which a query of the event would spoil.
        Ok(if is_capturing { None } else { spares.pop() })
    }

    /// Whether [`poll`](Self::poll) has an event to ask about.
    #[inline]
    pub(crate) fn has_events(&self) -> bool {
        !self.fenced.is_empty()
    }

    /// Gives up the blocks whose events have all finished. One whose query fails stays.
    pub(crate) fn poll(&mut self) -> Vec<T> {
        let mut addresses = Vec::new();
        self.fenced.retain(|_, Queue { device, batches }| {
            _ = entered(device, || {
                while let Some((event, batch)) = batches.front()
                    // SAFETY: the event is ours, and was recorded outside any capture.
                    && unsafe { device.query_event(*event) }?
                {
                    self.spare_events.entry(device.number()).or_default().push(*event);
                    addresses.extend_from_slice(&batch.addresses);
                    batches.pop_front();
                }
                Ok(())
            });
            !batches.is_empty()
        });
        let leave_batch = |address| {
            let (_, batches) = self.blocks.get_mut(&address)?;
            *batches -= 1;
            (*batches == 0).then(|| self.blocks.remove(&address))?.map(|(block, _)| block)
        };
        addresses.into_iter().filter_map(leave_batch).collect()
    }

    /// Gives up every block. The devices of their users have been waited for since the last was added.
    pub(crate) fn clear(&mut self) -> Vec<T> {
        for (_, Queue { device, batches }) in self.fenced.drain() {
            let spares = self.spare_events.entry(device.number()).or_default();
            spares.extend(batches.into_iter().map(|(event, _)| event));
        }
        self.unfenced.clear();
        self.unfenced_bytes = 0;
        self.blocks.drain().map(|(_, (block, _))| block).collect()
    }

    /// Destroys the events that it has made on `device`, after `clear`.
    pub(crate) fn destroy_events(&mut self, device: &D) -> DriverResult {
        let events = self.spare_events.remove(&device.number()).unwrap_or_default();
        // SAFETY: the events are ours, and nothing waits for them.
        let destroy = |event| unsafe { device.destroy_event(event) };
        entered(device, || events.into_iter().try_for_each(destroy))
    }
}
