//! Views: free pages that are mapped a second time, and fences that age.

use std::collections::VecDeque;

use cupool::driver::RawEvent;
use cupool::{Backing, Driver, Lane, Pool};

use crate::rig::{Bytes, MIB, Rig, Stream, eventually};

scenarios!(
    a_view_is_used_again_with_no_mapping,
    a_view_and_its_pages_take_turns_under_queued_work,
    a_view_that_has_work_queued_is_not_changed,
    a_view_that_is_stolen_from_the_quarantine_is_not_changed,
    a_view_that_another_stream_reads_keeps_its_pages,
    a_graph_holds_its_view,
    no_number_of_idle_views_pushes_out_a_graphs,
    a_lane_that_takes_its_load_back_leaves_what_is_busy,
    a_lane_that_takes_its_load_back_leaves_what_a_closed_lane_has_busy,
    a_growable_buffers_new_pages_bring_their_queued_work,
    a_steal_of_two_batches_waits_for_the_later,
    a_trim_gives_back_the_pages_under_an_idle_view,
    a_pipeline_stays_small,
    busy_streams_that_take_turns_share_their_memory,
);

const PIECE: usize = 4 * MIB;

/// Fills a pool of eight pieces, and frees those whose bits are set in `holes`.
fn perforate<R: Rig>(rig: &R, lane: &Lane<R::Driver>, holes: u8) -> Vec<Option<Bytes<R>>> {
    let pieces: Vec<_> = (0..8).map(|_| rig.filled(lane, PIECE, 1)).collect();
    (0..).zip(pieces).map(|(place, piece)| (holes >> place & 1 == 0).then_some(piece)).collect()
}

fn check_all<R: Rig>(rig: &R, pieces: &[Option<Bytes<R>>]) {
    pieces.iter().flatten().for_each(|piece| rig.check(piece.stream(), piece.as_view(), 1));
}

fn a_view_is_used_again_with_no_mapping<R: Rig>(rig: &R) {
    let pool = rig.pool(8 * PIECE);
    let (lane, stream) = rig.lane(&pool);
    let kept = perforate(rig, &lane, 0b1010_1010);
    for (value, bytes) in (2..).zip([4 * PIECE, 4 * PIECE, 3 * PIECE - 256, 2 * PIECE + 1]) {
        rig.check(&stream, rig.filled(&lane, bytes, value).as_view(), value);
        assert_eq!(pool.stats().page_moves, 8);
    }
    check_all(rig, &kept);
}

fn a_view_and_its_pages_take_turns_under_queued_work<R: Rig>(rig: &R) {
    let pool = rig.pool(8 * PIECE);
    let (lane, stream) = rig.lane(&pool);
    let (kept, gate) = (perforate(rig, &lane, 0b1010_1010), rig.hold(&stream));
    for value in (2..20).step_by(2) {
        rig.check(&stream, rig.filled(&lane, 4 * PIECE, value).as_view(), value);
        let pieces = [(); 4].map(|()| rig.filled(&lane, PIECE, value + 1));
        pieces.iter().for_each(|piece| rig.check(&stream, piece.as_view(), value + 1));
    }
    rig.open(gate);
    check_all(rig, &kept);
}

/// The second request finds all but one of the first one's pages free. A graph that is never
/// launched may have had the view in between.
fn a_view_that_has_work_queued_is_not_changed<R: Rig>(rig: &R) {
    for (is_held, is_captured) in [(true, false), (true, true), (false, false)] {
        let pool = rig.pool(64 * 2 * MIB);
        let (mut lane, stream) = rig.lane(&pool);
        let mut pages: Vec<_> = (0..64).map(|_| Some(rig.filled(&lane, 2 * MIB, 1))).collect();
        pages.iter_mut().step_by(2).skip(1).for_each(|page| *page = None);
        let (gate, first) = (is_held.then(|| rig.hold(&stream)), rig.filled(&lane, 62 * MIB, 2));
        let address = first.address(&stream).unwrap();
        rig.check(&stream, first.as_view(), 2);
        drop(first);
        if is_captured {
            let graph = lane.capture(|lane| lane.alloc::<u8>(62 * MIB).map(drop)).unwrap();
            pool.reclaim().unwrap();
            drop(graph);
        }
        let intruder = rig.filled(&lane, 2 * MIB, 3);
        pages[0] = None;
        if !is_held {
            rig.finish(&stream);
        }
        let second = rig.filled(&lane, 62 * MIB, 4);
        assert_eq!(second.address(&stream).unwrap() == address, !is_held);
        gate.into_iter().for_each(|gate| rig.open(gate));
        rig.check(&stream, intruder.as_view(), 3);
        rig.check(&stream, second.as_view(), 4);
        check_all(rig, &pages);
    }
}

/// The intruder gets its page behind a wait on the GPU, so the reader still needs the whole view.
fn a_view_that_is_stolen_from_the_quarantine_is_not_changed<R: Rig>(rig: &R) {
    let pool = rig.pool(64 * 2 * MIB);
    let ((lane, stream), (_lane, reader)) = (rig.lane(&pool), rig.lane(&pool));
    let mut pages: Vec<_> = (0..64).map(|_| Some(rig.filled(&lane, 2 * MIB, 1))).collect();
    pages.iter_mut().step_by(2).skip(1).for_each(|page| *page = None);
    let (first, gate) = (rig.filled(&lane, 62 * MIB, 2), rig.hold(&reader));
    let address = first.address(&stream).unwrap();
    rig.check(&reader, first.as_view(), 2);
    drop(first);
    let intruder = rig.filled(&lane, 2 * MIB, 3);
    pages[0] = None;
    let second = rig.filled(&lane, 62 * MIB, 4);
    assert_ne!(second.address(&stream).unwrap(), address);
    rig.open(gate);
    rig.check(&stream, intruder.as_view(), 3);
    rig.check(&stream, second.as_view(), 4);
    check_all(rig, &pages);
}

pub fn a_view_that_another_stream_reads_keeps_its_pages<R: Rig>(rig: &R) {
    let pool = rig.pool(8 * PIECE);
    let ((lane, a), (_side, b)) = (rig.lane(&pool), rig.lane(&pool));
    let kept = perforate(rig, &lane, 0b1010_1010);
    let (view, gate) = (rig.filled(&lane, 4 * PIECE, 2), rig.hold(&b));
    rig.check(&b, view.as_view(), 2);
    drop(view);
    let piece = rig.filled(&lane, PIECE, 3);
    rig.open(gate);
    rig.check(&a, piece.as_view(), 3);
    check_all(rig, &kept);
}

fn a_graph_holds_its_view<R: Rig>(rig: &R) {
    let pool = rig.pool(8 * PIECE);
    let (lane, stream) = rig.lane(&pool);
    let mut kept = perforate(rig, &lane, 0b0000_1010);
    let graph = rig.capture(&stream, || {
        for (value, bytes) in [(2, 2 * PIECE), (3, PIECE), (4, 2 * PIECE)] {
            rig.check(&stream, rig.filled(&lane, bytes, value).as_view(), value);
        }
    });
    assert_eq!(pool.stats().page_moves, 4);
    (kept[5], kept[7]) = (None, None);
    let other = rig.filled(&lane, 2 * PIECE, 5);
    rig.finish(&stream);
    assert_eq!(pool.trim_to(0), Ok(0));
    rig.launch(&graph, &stream);
    rig.check(&stream, other.as_view(), 5);
    check_all(rig, &kept);
    drop((graph, other, kept));
    rig.finish(&stream);
    eventually("all of it goes back", || {
        pool.trim_to(0).is_ok() && pool.stats().reserved_bytes == 0
    });
}

fn no_number_of_idle_views_pushes_out_a_graphs<R: Rig>(rig: &R) {
    let pool = rig.pool(284 * 2 * MIB);
    let (lane, stream) = rig.lane(&pool);
    let pages: Vec<_> = (0..284).map(|_| rig.filled(&lane, 2 * MIB, 1)).collect();
    let _kept: Vec<_> = pages.into_iter().step_by(2).collect();
    let graph = rig.capture(&stream, || {
        rig.check(&stream, rig.filled(&lane, PIECE, 2).as_view(), 2);
    });
    drop((0..70).map(|_| rig.filled(&lane, PIECE, 3)).collect::<Vec<_>>());
    for _ in 0..2 {
        rig.finish(&stream);
        pool.reclaim().unwrap();
    }
    assert_eq!(pool.stats().page_moves, 142);
    rig.launch(&graph, &stream);
}

/// The streams have been idle so far, so each lane takes over all that the other has left.
fn a_lane_that_takes_its_load_back_leaves_what_is_busy<R: Rig>(rig: &R) {
    let pool = rig.pool(1024 * MIB);
    let lanes = [(); 2].map(|()| rig.lane(&pool).0);
    let mut gates = Vec::new();
    for (turn, is_held) in [false, false, false, true, false].into_iter().enumerate() {
        let (lane, value) = (&lanes[turn % 2], turn as u8);
        gates.extend(is_held.then(|| rig.hold(lane.stream())));
        let buffer = rig.filled(lane, 100 * MIB, value);
        rig.check(lane.stream(), buffer.as_view(), value);
        if !is_held {
            rig.finish(lane.stream());
        }
    }
    assert_eq!(pool.stats().reserved_bytes, 200 * MIB as u64);
}

fn a_lane_that_takes_its_load_back_leaves_what_a_closed_lane_has_busy<R: Rig>(rig: &R) {
    let pool = rig.pool(1024 * MIB);
    let ((lane, a), (other, b)) = (rig.lane(&pool), rig.lane(&pool));
    drop(rig.filled(&lane, 100 * MIB, 1));
    rig.finish(&a);
    let buffer = rig.filled(&other, 100 * MIB, 2);
    let gate = rig.hold(&b);
    rig.check(&b, buffer.as_view(), 2);
    drop((buffer, other));
    let buffer = rig.filled(&lane, 100 * MIB, 3);
    rig.open(gate);
    rig.check(&a, buffer.as_view(), 3);
    assert_eq!(pool.stats().reserved_bytes, 200 * MIB as u64);
}

/// The other stream has used the buffer last, so only the growth can make it wait again.
fn a_growable_buffers_new_pages_bring_their_queued_work<R: Rig>(rig: &R) {
    let pool = rig.pool(2 * PIECE);
    let ((lane, a), (_side, b)) = (rig.lane(&pool), rig.lane(&pool));
    let mut cache = lane.alloc_growable::<u8>(PIECE, 2 * PIECE).unwrap();
    rig.write(&b, cache.as_view_mut(), 1);
    let gate = rig.hold(&a);
    rig.check(&a, rig.filled(&lane, PIECE, 2).as_view(), 2);
    cache.grow_to(2 * PIECE).unwrap();
    rig.write(&b, cache.as_view_mut(), 3);
    rig.open(gate);
    rig.check(&b, cache.as_view(), 3);
}

fn a_steal_of_two_batches_waits_for_the_later<R: Rig>(rig: &R) {
    let pool = rig.pool(2 * PIECE);
    let ((lane, a), (_side, b)) = (rig.lane(&pool), rig.lane(&pool));
    let gate = rig.hold(&b);
    for piece in [(); 2].map(|()| rig.filled(&lane, PIECE, 1)) {
        rig.check(&b, piece.as_view(), 1);
        drop(piece);
        pool.reclaim().unwrap();
    }
    let both = rig.filled(&lane, 2 * PIECE, 2);
    rig.open(gate);
    rig.check(&a, both.as_view(), 2);
}

fn a_trim_gives_back_the_pages_under_an_idle_view<R: Rig>(rig: &R) {
    let piece = 64 * MIB;
    let pool = rig.pool(8 * piece);
    let ((lane, stream), free_bytes) = (rig.lane(&pool), rig.memory().0);
    let pieces: Vec<_> = (0..8).map(|_| rig.filled(&lane, piece, 1)).collect();
    let kept: Vec<_> = pieces.into_iter().step_by(2).collect();
    drop(rig.filled(&lane, 4 * piece, 2));
    rig.finish(&stream);
    assert_eq!(pool.trim(), Ok(4 * piece as u64));
    rig.assert_free_again(free_bytes - 4 * piece as u64);
    rig.check(&stream, rig.filled(&lane, 4 * piece, 3).as_view(), 3);
    kept.iter().for_each(|piece| rig.check(&stream, piece.as_view(), 1));
}

/// An event of the test's own, behind a stream's work so far.
struct Mark<'a, R: Rig>(&'a R, RawEvent);

impl<'a, R: Rig> Mark<'a, R> {
    fn new(rig: &'a R, stream: &Stream<R>) -> Self {
        let event = rig.call(|driver| driver.create_event()).unwrap();
        // SAFETY: the event and the stream are alive.
        rig.call(|driver| unsafe { driver.record_event(event, driver.locate(stream).0) }).unwrap();
        Self(rig, event)
    }

    fn wait(&self) {
        // SAFETY: the event is alive.
        while !self.0.call(|driver| unsafe { driver.query_event(self.1) }).unwrap() {}
    }
}

impl<R: Rig> Drop for Mark<'_, R> {
    fn drop(&mut self) {
        // SAFETY: the event is alive, and is not used again.
        self.0.call(|driver| unsafe { driver.destroy_event(self.1) }).unwrap();
    }
}

/// The reader stays two buffers behind.
fn a_pipeline_stays_small<R: Rig>(rig: &R) {
    for backing in [Backing::Virtual, Backing::Pinned] {
        let pool = Pool::builder(rig.driver()).backing(backing).build().unwrap();
        let ((lane, _), (_side, reader)) = (rig.lane(&pool), rig.lane(&pool));
        let (mut gates, mut random, mut failures) =
            (VecDeque::new(), fastrand::Rng::with_seed(1), 0);
        for round in 0..if R::SIMULATED { 100 } else { 5000 } {
            let bytes = random.usize(1..=16) * MIB;
            let buffer = lane.try_alloc::<u8>(bytes).inspect_err(|_| failures += 1);
            let mut buffer = buffer.unwrap_or_else(|_| lane.alloc(bytes).unwrap());
            rig.write(lane.stream(), buffer.slice_mut(..4096).unwrap(), round as u8);
            let gate = rig.hold(&reader);
            rig.check(&reader, buffer.slice(..4096).unwrap(), round as u8);
            gates.push_back((gate, Mark::new(rig, &reader)));
            drop(buffer);
            if gates.len() > 2 {
                let (gate, mark) = gates.pop_front().unwrap();
                drop(gate);
                mark.wait();
            }
        }
        let reserved_bytes = pool.stats().peak_reserved_bytes;
        eprintln!("pipeline on {backing:?}: {} MiB, {failures} refusals", reserved_bytes >> 20);
        assert!(reserved_bytes <= 128 << 20 && failures < 32);
    }
}

/// A stream's work on one request finishes only after the next request has been queued.
fn busy_streams_that_take_turns_share_their_memory<R: Rig>(rig: &R) {
    for (streams, is_busy) in [(2, false), (16, false), (250, false), (16, true)] {
        let pool = Pool::builder(rig.driver()).build().unwrap();
        let lanes: Vec<_> = (0..streams).map(|_| rig.lane(&pool).0).collect();
        let (mut last, mut random, mut peak_bytes) = (None, fastrand::Rng::with_seed(1), 0);
        for request in 0..if R::SIMULATED { 40 } else { 1000 } {
            let lane = &lanes[request % streams];
            let (stream, value) = (lane.stream().clone(), request as u8);
            let gate = is_busy.then(|| rig.hold(&stream));
            let live: Vec<_> =
                (0..8).map(|_| rig.filled(lane, random.usize(1..128 * MIB), value)).collect();
            live.iter().for_each(|buffer| rig.check(&stream, buffer.as_view(), value));
            peak_bytes = live.iter().map(|buffer| buffer.bytes()).sum::<u64>().max(peak_bytes);
            let done = if is_busy { last.replace((gate, stream)) } else { Some((gate, stream)) };
            if let Some((gate, stream)) = done {
                drop(gate);
                rig.synchronize(&stream);
            }
        }
        let ratio = pool.stats().peak_reserved_bytes as f64 / peak_bytes as f64;
        eprintln!("{streams} streams in turn, busy {is_busy}: {ratio:.2}");
        assert!(ratio <= if is_busy { 2.35 } else { 1.35 });
    }
}
