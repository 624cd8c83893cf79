//! Graphs of one member's memory. The pool owns some. The others are *foreign*: the program captures them
//! itself, and replays them on the capturing stream with no word to the pool.

use cupool::sim::{CaptureMode, Sim, SimGraph};
use cupool::{Error, Lane};

use super::hoard::Holdings;
use super::members::Handles;
use super::{STREAMS, World, is_out_of_memory, note, shielded};
use crate::input::Input;

const MAX_GRAPHS: usize = 3;

enum Launcher {
    Owned(cupool::Graph<Sim>),
    Foreign { graph: SimGraph, stream: usize },
}

pub struct Graph {
    launcher: Launcher,
    tag: u8,
    /// The number of the slab that it writes, and the blocks. It runs only while the program holds them all.
    blocks: Option<(u32, Vec<u32>)>,
}

/// Queues a graph's work: it reads a buffer, writes a batch of the slab, and uses a temporary of `bytes`.
/// Returns the blocks. A temporary that the family cannot give is left out.
fn record(
    (lane, stream): (&Lane<Sim>, usize),
    holdings: &Holdings,
    bytes: u64,
    tag: u8,
) -> Result<Option<(u32, Vec<u32>)>, Error> {
    let queue = lane.stream();
    if let Some(item) = holdings.items.iter().rfind(|it| it.stream == stream) {
        queue.check(item.buffer.address(queue)?, item.buffer.bytes(), item.tag);
    }
    match shielded(|| lane.alloc::<u8>(bytes as usize)) {
        Some(Ok(mut temporary)) => queue.write(temporary.address_mut(queue)?, bytes, tag),
        Some(Err(error)) if !is_out_of_memory(error) => return Err(error),
        _ => {}
    }
    let Some(cache) = &holdings.cache else { return Ok(None) };
    let Some(batch) = cache.batches.last() else { return Ok(None) };
    cache.slab.address_mut(queue)?;
    for range in batch.indices().map(|block| cache.range(block)) {
        queue.write(range.start, range.end - range.start, tag);
    }
    Ok(Some((cache.number, batch.indices().collect())))
}

impl World {
    pub(super) fn capture(&mut self, member: usize, input: &mut Input) {
        let Some(Handles { pool, mut lanes }) = self.handles(member) else { return };
        if self.members[member].graphs.len() == MAX_GRAPHS {
            return;
        }
        let (bytes, tag) = (self.pick_size(&pool, input).div_ceil(2), self.next_tag());
        let options = usize::from(input.byte());
        let (stream, is_owned) = (options % STREAMS, options < 128);
        note!(
            self,
            "capture tag {tag} of {bytes} in {} on stream {stream}, owned {is_owned}",
            pool.name()
        );
        if is_owned {
            // A dead driver could not end the capture.
            self.end_lasting_fault();
            self.owned_captures += 1;
        }
        let (hoard, queue) = (self.members[member].hoard.clone(), self.streams[stream].clone());
        let mut body = |lane: &mut Lane<Sim>| {
            let blocks = record((lane, stream), &hoard.lock(), bytes, tag)?;
            self.meddle(member, (stream + 1) % STREAMS, options / 4 % 8);
            Ok(blocks)
        };
        let captured = if is_owned {
            lanes[stream].capture(body).map(|(graph, blocks)| (Launcher::Owned(graph), blocks))
        } else {
            queue.begin_capture(CaptureMode::Global);
            let (blocks, graph) = (body(&mut lanes[stream]), queue.end_capture().unwrap());
            blocks.map(|blocks| (Launcher::Foreign { graph, stream }, blocks))
        };
        if let Some((launcher, blocks)) = self.expect_awake(member, captured, |_| false) {
            self.members[member].graphs.push(Graph { launcher, tag, blocks });
        }
    }

    /// During a capture, trims the member's slab, or has another member ask for much memory on another stream.
    fn meddle(&mut self, member: usize, stream: usize, choice: usize) {
        if choice == 0 {
            note!(self, "    meanwhile trim the slab");
            let trimmed =
                self.members[member].hoard.lock().cache.as_ref().map(|it| it.slab.trim(0));
            self.expect(trimmed.transpose(), |_| false);
        } else if choice < 4 {
            let other = (member + choice) % self.members.len();
            let Some(Handles { pool, lanes }) = self.handles(other) else { return };
            let bytes = pool.available_bytes().unwrap_or(0).max(1);
            note!(self, "    meanwhile allocate {bytes} in {} on stream {stream}", pool.name());
            let Some(result) = shielded(|| lanes[stream].alloc(bytes as usize)) else { return };
            let buffer = self.expect_awake(other, result, is_out_of_memory);
            self.keep(other, buffer, stream, u8::MAX - 1);
        }
    }

    pub(super) fn replay(&mut self, member: usize, input: &mut Input) {
        let has_graphs = |it: &usize| !self.members[*it].graphs.is_empty();
        let Some(member) = (member..self.members.len()).chain(0..member).find(has_graphs) else {
            return;
        };
        let this = &self.members[member];
        let Graph { launcher, tag, blocks } = &this.graphs[input.below(this.graphs.len())];
        let mut holdings = this.hoard.lock();
        let cache = holdings.cache.as_mut().filter(|cache| {
            let is_held =
                |block: &u32| cache.batches.iter().any(|it| it.indices().any(|it| it == *block));
            blocks.as_ref().is_some_and(|it| it.0 == cache.number && it.1.iter().all(is_held))
        });
        if this.is_asleep() || cache.is_some() != blocks.is_some() {
            return;
        }
        let stream = match *launcher {
            Launcher::Owned(_) => input.below(STREAMS),
            Launcher::Foreign { stream, .. } => stream,
        };
        let (queue, is_held) = (&self.streams[stream], input.one_in(3));
        note!(self, "replay tag {tag} on stream {stream}, held {is_held}");
        self.gates.extend(is_held.then(|| queue.hold()));
        let launch = || match launcher {
            Launcher::Owned(graph) => graph.launch(queue),
            Launcher::Foreign { graph, .. } => {
                graph.launch(queue);
                Ok(())
            }
        };
        let is_foreign = matches!(launcher, Launcher::Foreign { .. });
        let result = match cache.zip(blocks.as_ref()) {
            None => launch(),
            Some((cache, (_, blocks))) => {
                is_foreign.then(|| queue.wait_for(&cache.uses));
                let result = cache.in_order(queue, |_| launch());
                is_foreign.then(|| cache.replays.wait_for(queue));
                // A launch that fails may have reached the device, or not.
                cache.tags.retain(|block, _| !blocks.contains(block));
                cache.tags.extend(blocks.iter().filter(|_| result.is_ok()).map(|&it| (it, *tag)));
                result
            }
        };
        self.expect(result, |_| false);
        drop(holdings);
        self.members[member].has_replayed |= is_foreign;
    }

    pub(super) fn destroy_graph(&mut self, member: usize, input: &mut Input) {
        self.end_lasting_fault();
        if let Some(graph) = input.take(&mut self.members[member].graphs) {
            note!(self, "destroy the graph with tag {}", graph.tag);
        }
    }
}
