//! Plays a trace's events on one thread, through the safe API.

use std::ops::Range;
use std::sync::Arc;
use std::time::{Duration, Instant};

use cupool::{Buffer, Driver, Error, Lane, Pool};

use super::{Failure, Memory};
use crate::progress::Progress;
use crate::trace::{Action, Trace};

/// How many events lie between two reports of progress.
const CHUNK_EVENTS: usize = 1 << 14;

/// A live block, as an [`Observer`] sees it.
pub struct Held<'a, D: Driver> {
    /// The index of the event. It is past the last for a block that the trace never frees.
    pub event: usize,
    /// The block's id in the trace.
    pub block: usize,
    /// The index of the event's stream in the trace.
    pub stream_index: usize,
    /// The event's stream.
    pub stream: &'a D::Stream,
    /// The block's buffer.
    pub buffer: &'a mut Buffer<u8, D>,
}

/// Watches a pass, and may end it with a failure. `()` watches nothing and costs nothing.
#[allow(unused_variables)]
pub trait Observer<D: Driver> {
    /// Called before each run of events, after progress has been reported.
    fn started(&mut self) {}

    /// Called after each allocation.
    fn allocated(&mut self, held: Held<'_, D>, address: u64) -> Result<(), Failure> {
        Ok(())
    }

    /// Called before each free.
    fn freeing(&mut self, held: Held<'_, D>) -> Result<(), Failure> {
        Ok(())
    }

    /// Called after each event.
    fn played(&mut self) {}
}

impl<D: Driver> Observer<D> for () {}

/// One copy of a trace, with a stream and a lane for each of its streams.
pub struct Player<'t, D: Driver> {
    trace: &'t Trace,
    /// The live blocks by id.
    blocks: Vec<Option<Buffer<u8, D>>>,
    lanes: Vec<Lane<D>>,
    /// How many passes it has completed.
    passes: u32,
}

impl<'t, D: Memory> Player<'t, D> {
    /// Opens the lanes.
    pub fn new(pool: &Pool<D>, trace: &'t Trace) -> Result<Self, Error> {
        let lanes = trace.streams.iter().map(|_| pool.lane(&pool.driver().new_stream()?));
        Ok(Self {
            trace,
            blocks: (0..trace.max_live_blocks).map(|_| None).collect(),
            lanes: lanes.collect::<Result<_, _>>()?,
            passes: 0,
        })
    }

    /// Its lanes, in the order of the trace's streams.
    pub fn lanes(&self) -> &[Lane<D>] {
        &self.lanes
    }

    /// Plays the trace once, frees what is left, and returns the time that the events took.
    ///
    /// After a failure the live blocks stay until the player is dropped, which is all it is good for.
    pub fn pass(
        &mut self,
        observer: &mut impl Observer<D>,
        progress: &Progress,
    ) -> Result<Duration, Failure> {
        let (started, end) = (Instant::now(), self.trace.events.len());
        self.play(0..end, observer, progress)?;
        let elapsed = started.elapsed();
        for block in 0..self.blocks.len() {
            let Some(buffer) = &self.blocks[block] else { continue };
            let is_home = |lane: &Lane<D>| Arc::ptr_eq(lane.stream(), buffer.stream());
            let home = self.lanes.iter().position(is_home).unwrap_or(0);
            self.free(end, block, home as u16, observer)?;
        }
        self.passes += 1;
        Ok(elapsed)
    }

    /// Plays the events at these indices, which follow those that it has played.
    pub(super) fn play(
        &mut self,
        indices: Range<usize>,
        observer: &mut impl Observer<D>,
        progress: &Progress,
    ) -> Result<(), Failure> {
        let events = &self.trace.events;
        for (start, chunk) in
            indices.clone().step_by(CHUNK_EVENTS).zip(events[indices].chunks(CHUNK_EVENTS))
        {
            progress.advance(start as u64, events.len() as u64);
            observer.started();
            for (index, event) in (start..).zip(chunk).filter(|(_, event)| event.is_played()) {
                let (block, stream) = (event.block as usize, event.stream);
                match event.action {
                    Action::Allocate => {
                        self.allocate(index, block, stream, event.bytes, observer)?
                    }
                    Action::Free => self.free(index, block, stream, observer)?,
                }
                observer.played();
            }
        }
        Ok(())
    }

    #[inline(always)]
    fn allocate(
        &mut self,
        event: usize,
        block: usize,
        stream: u16,
        bytes: u64,
        observer: &mut impl Observer<D>,
    ) -> Result<(), Failure> {
        let at = |error| failure(self.trace, self.passes, event, error);
        let stream_index = usize::from(stream);
        let lane = &self.lanes[stream_index];
        let buffer = lane.alloc::<u8>(bytes as usize).map_err(at)?;
        let buffer = self.blocks[block].insert(buffer);
        let stream = &**lane.stream();
        let address = std::hint::black_box(buffer.address_mut(stream).map_err(at)?);
        observer.allocated(Held { event, block, stream_index, stream, buffer }, address)
    }

    #[inline(always)]
    fn free(
        &mut self,
        event: usize,
        block: usize,
        stream: u16,
        observer: &mut impl Observer<D>,
    ) -> Result<(), Failure> {
        if let Some(buffer) = &mut self.blocks[block] {
            let stream_index = usize::from(stream);
            let stream = &**self.lanes[stream_index].stream();
            if self.lanes.len() > 1 && !std::ptr::eq(stream, &**buffer.stream()) {
                // A log's free on another stream says that the block is in use there until then.
                buffer
                    .declare(stream)
                    .map_err(|error| failure(self.trace, self.passes, event, error))?;
            }
            observer.freeing(Held { event, block, stream_index, stream, buffer })?;
        }
        self.blocks[block] = None;
        Ok(())
    }
}

/// The pool's error at the event with this index, after so many whole passes.
#[cold]
fn failure(trace: &Trace, passes: u32, event: usize, error: Error) -> Failure {
    let place = match passes {
        0 => trace.place(event),
        _ => format!("{} of pass {}", trace.place(event), passes + 1),
    };
    Failure::Pool { error: error.into(), place: Some(place) }
}
