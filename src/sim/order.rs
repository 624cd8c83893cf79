//! Stream handles and events, and the order that they put between queues.

use std::thread;

use super::capture;
use super::clock::{Clock, QueueId};
use super::machine::{Event, Handle, Mark, State};
use super::report::{INVALID_HANDLE, Outcome, Rule, failed, refused};
use super::work::Command;
use crate::driver::{Backing, DriverError, RawEvent, RawStream};

const FIRST_HANDLE: u64 = 0x100;

impl State {
    /// Takes the handle that was destroyed last, as the real driver does.
    pub fn create_stream(&mut self, context: usize, blocking: bool, counted: bool) -> RawStream {
        let unused = RawStream(FIRST_HANDLE + self.streams.len() as u64);
        let stream = self.spare_handles.pop().unwrap_or(unused);
        let queue = self.new_queue(context, blocking);
        self.streams.insert(stream, Handle { queue, counted });
        stream
    }

    pub fn destroy_stream(&mut self, stream: RawStream) -> Outcome {
        let handle =
            self.streams.remove(&stream).ok_or(refused(INVALID_HANDLE, "no such stream"))?;
        self.abandon_capture(handle.queue);
        self.close_queue(handle.queue);
        self.spare_handles.push(stream);
        Ok(())
    }

    /// The queue that a handle names for this thread.
    pub fn resolve(&mut self, context: usize, stream: RawStream) -> Outcome<QueueId> {
        match stream {
            RawStream::LEGACY | RawStream(0) => Ok(self.contexts[context].legacy),
            RawStream::PER_THREAD => {
                let key = (context, thread::current().id());
                if !self.per_thread.contains_key(&key) {
                    let queue = self.new_queue(context, true);
                    self.per_thread.insert(key, queue);
                }
                Ok(self.per_thread[&key])
            }
            _ => {
                let queue = self.streams.get(&stream).map(|handle| handle.queue);
                queue.ok_or(refused(INVALID_HANDLE, "no such stream"))
            }
        }
    }

    /// Readies a queue for a call that cannot be captured, and returns what precedes that call.
    pub fn eager(&mut self, id: QueueId) -> Outcome<Clock> {
        self.forbid_capture(id)?;
        let context = self.queue(id).context;
        let legacy = self.contexts[context].legacy;
        let mut implied = Clock::default();
        if id == legacy {
            for capture in self.captures_blocking(id) {
                self.invalidate(capture, "the legacy stream was used");
            }
            if !self.captures_blocking(id).is_empty() {
                return Err(refused(capture::IMPLICIT, "a blocking stream is capturing"));
            }
            let blocking = self.queues.values().filter(|q| q.blocking && q.context == context);
            blocking.for_each(|queue| implied.join(&queue.clock));
        } else if self.queue(id).blocking {
            implied = self.now(legacy);
        }
        self.queue(id).clock.join(&implied);
        Ok(self.now(id))
    }

    /// Queues work, or adds it to the stream's capture.
    pub fn submit(&mut self, context: usize, stream: RawStream, command: Command) -> Outcome {
        let id = self.resolve(context, stream)?;
        match self.capture_point(id)? {
            Some(point) => self.add_node(id, point, command),
            None => _ = self.submit_eager(id, command)?,
        }
        Ok(())
    }

    /// Queues work that cannot be captured, and returns the clock just after it.
    pub fn submit_eager(&mut self, id: QueueId, command: Command) -> Outcome<Clock> {
        self.eager(id)?;
        self.enqueue(id, command);
        Ok(self.now(id))
    }

    pub fn create_event(&mut self, context: usize) -> RawEvent {
        let event = RawEvent(self.new_id());
        self.events.insert(event, Event { context, mark: Mark::Unrecorded });
        event
    }

    pub fn event(&mut self, event: RawEvent) -> Outcome<&mut Event> {
        self.events.get_mut(&event).ok_or(refused(INVALID_HANDLE, "no such event"))
    }

    pub fn record(&mut self, event: RawEvent, id: QueueId) -> Outcome {
        let contexts = [self.event(event)?.context, self.queue(id).context];
        if self.contexts[contexts[0]].primary != self.contexts[contexts[1]].primary {
            return Err(refused(INVALID_HANDLE, "the event is of another context than the stream"));
        }
        self.event(event)?.mark = self.mark(id)?;
        Ok(())
    }

    pub fn wait(&mut self, id: QueueId, event: RawEvent) -> Outcome {
        let mark = self.event(event)?.mark.clone();
        if self.ignores_waits { Ok(()) } else { self.wait_for_mark(id, mark) }
    }

    /// Records on `other` and waits on `id`.
    pub fn wait_for_queue(&mut self, id: QueueId, other: QueueId) -> Outcome {
        let mark = self.mark(other)?;
        self.wait_for_mark(id, mark)
    }

    pub fn query(&mut self, event: RawEvent) -> Outcome<bool> {
        match self.event(event)?.mark.clone() {
            Mark::Unrecorded => Ok(true),
            Mark::Work(clock) => {
                self.drift();
                let done = self.is_done(&clock) || self.draw(3) == 0 && self.run_until(&clock);
                if done {
                    self.learn(&clock);
                }
                Ok(done)
            }
            Mark::Captured(point) if self.captures.contains_key(&point.capture) => {
                self.invalidate(point.capture, "one of its events was queried");
                Err(refused(DriverError::CAPTURED_EVENT, "the event is part of a capture"))
            }
            // No mistake: a thread that fences another's stream has no other way to learn that a
            // capture came and went around its record.
            Mark::Captured(_) => Err(failed(DriverError::INVALID_VALUE)),
        }
    }

    /// Unmaps or frees. Every use must be known to have finished, or else be covered by `after`.
    pub fn remove(
        &mut self,
        backing: Backing,
        address: u64,
        bytes: Option<u64>,
        after: &Clock,
    ) -> Outcome {
        let uses = self.memory.remove(backing, address, bytes)?;
        if let Some(stamp) = uses.stamps().find(|&s| !after.covers(s) && !self.is_known(s)) {
            let detail = format!("{address:#x} went while queue {} could use it", stamp.queue);
            self.report(Rule::FreedInUse, detail);
        }
        Ok(())
    }

    fn mark(&mut self, id: QueueId) -> Outcome<Mark> {
        Ok(match self.capture_point(id)? {
            Some(point) => Mark::Captured(point),
            None => Mark::Work(self.eager(id)?),
        })
    }

    fn wait_for_mark(&mut self, id: QueueId, mark: Mark) -> Outcome {
        match mark {
            Mark::Unrecorded => Ok(()),
            Mark::Work(clock) => {
                self.eager(id)?;
                self.queue(id).clock.join(&clock);
                Ok(())
            }
            Mark::Captured(point) if self.captures.contains_key(&point.capture) => {
                self.join_capture(id, &point)
            }
            // No mistake either: a wait tells the same as a query.
            Mark::Captured(_) => Err(failed(DriverError::INVALID_VALUE)),
        }
    }
}
