//! Captures and replays out of the pool's sight. The program orders each replay after its capturing
//! stream and against the other uses of that graph's buffers, and against nothing else.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering::Relaxed};

use cupool::sim::{CaptureMode, Sim, SimGraph, SimStream};

use super::{BLOCKING, LEGACY, PER_THREAD, World, note};
use crate::input::Input;

const MAX_RECORDINGS: usize = 2;
const MAX_GRAPHS: usize = 6;

/// Streams that do no work, and only stand behind a buffer's uses.
pub struct Edges {
    pub uses: Arc<SimStream>,
    pub replays: Arc<SimStream>,
}

impl Edges {
    pub fn new(sim: &Sim) -> Arc<Self> {
        Arc::new(Self { uses: sim.stream(), replays: sim.stream() })
    }
}

/// What is known of a buffer. Graphs keep it after the buffer's drop.
pub struct History {
    pub tag: u8,
    pub member: usize,
    pub edges: Arc<Edges>,
    /// How much of it holds the tag.
    pub written_bytes: AtomicU64,
    /// Whether replays may overwrite it, so that it holds its tag only within a graph.
    pub is_fleeting: AtomicBool,
    pub is_used: AtomicBool,
    pub has_grown: AtomicBool,
}

impl History {
    pub fn new(tag: u8, member: usize, edges: Arc<Edges>, is_fleeting: bool) -> Arc<Self> {
        let (is_used, has_grown, written_bytes) = Default::default();
        Arc::new(Self {
            tag,
            member,
            edges,
            written_bytes,
            is_fleeting: is_fleeting.into(),
            is_used,
            has_grown,
        })
    }
}

/// The buffers of a graph, each with how much of it the graph writes.
type Touched = Vec<(Arc<History>, u64)>;

pub struct Recording {
    /// The stream that began it comes first.
    streams: Vec<usize>,
    touched: Touched,
    /// Stands behind the work that the capturing stream had queued before it began.
    prelude: Arc<SimStream>,
    /// Whether every pool knows the capturing stream, and so can tell its forks from it.
    is_origin_known: bool,
}

impl Recording {
    pub fn note_use(&mut self, history: &Arc<History>, written_bytes: u64) {
        self.touched.push((Arc::clone(history), written_bytes));
    }
}

pub struct Graph {
    graph: SimGraph,
    prelude: Arc<SimStream>,
    touched: Touched,
}

impl Graph {
    fn histories(&self) -> impl Iterator<Item = &Arc<History>> {
        self.touched.iter().map(|(history, _)| history)
    }
}

impl World {
    pub(super) fn recording_of(&self, stream: usize) -> Option<usize> {
        self.recordings.iter().position(|recording| recording.streams.contains(&stream))
    }

    /// The legacy stream takes none while a blocking stream captures.
    pub(super) fn takes_work(&self, stream: usize) -> bool {
        stream != LEGACY || [BLOCKING, PER_THREAD].iter().all(|&at| self.recording_of(at).is_none())
    }

    pub(super) fn is_eager(&self, stream: usize) -> bool {
        self.takes_work(stream) && self.recording_of(stream).is_none()
    }

    /// A grown buffer enters no new graph.
    pub(super) fn may_use(&self, index: usize, stream: usize) -> bool {
        self.is_eager(stream) || !self.items[index].history.has_grown.load(Relaxed)
    }

    pub(super) fn before_use(&mut self, history: &Arc<History>, stream: usize) {
        match self.recording_of(stream) {
            Some(recording) => self.recordings[recording].note_use(history, 0),
            None => self.streams[stream].wait_for(&history.edges.replays),
        }
    }

    pub(super) fn after_use(&mut self, history: &History, stream: usize) {
        history.is_used.store(true, Relaxed);
        if self.recording_of(stream).is_none() {
            history.edges.uses.wait_for(&self.streams[stream]);
        }
    }

    pub(super) fn note_written(&mut self, index: usize, stream: usize) {
        let (history, bytes) = (&self.items[index].history, self.items[index].bytes());
        match self.recording_of(stream) {
            Some(recording) => self.recordings[recording].note_use(history, bytes),
            None => history.written_bytes.store(bytes, Relaxed),
        }
    }

    /// How much of an item holds its tag, for work that is queued on `stream` now.
    pub(super) fn written_bytes(&self, index: usize, stream: usize) -> u64 {
        let history = &self.items[index].history;
        let touched = self.recording_of(stream).map_or(&[][..], |at| &self.recordings[at].touched);
        let in_graph = touched.iter().filter(|(other, _)| Arc::ptr_eq(other, history));
        let lasting =
            (!history.is_fleeting.load(Relaxed)).then(|| history.written_bytes.load(Relaxed));
        in_graph.map(|&(_, bytes)| bytes).chain(lasting).max().unwrap_or(0)
    }

    fn can_capture(&self, stream: usize) -> bool {
        stream != LEGACY && self.is_eager(stream)
    }

    pub(super) fn begin_capture(&mut self, input: &mut Input) {
        let stream = self.pick_stream(input);
        let room = if input.one_in(8) { MAX_RECORDINGS } else { 1 };
        if self.recordings.len() < room && self.can_capture(stream) {
            note!(self, "begin a capture on stream {stream}");
            let modes = [CaptureMode::Global, CaptureMode::ThreadLocal, CaptureMode::Relaxed];
            let prelude = self.sim.stream();
            prelude.wait_for(&self.streams[stream]);
            self.streams[stream].begin_capture(input.pick(&modes));
            let is_origin_known = (0..self.members.len()).all(|it| self.has_lane(it, stream));
            let (streams, touched) = (vec![stream], Vec::new());
            self.recordings.push(Recording { streams, touched, prelude, is_origin_known });
        }
    }

    pub(super) fn fork_capture(&mut self, input: &mut Input) {
        let (recording, stream) = (input.index(&self.recordings), self.pick_stream(input));
        if let Some(recording) = recording.filter(|_| self.can_capture(stream)) {
            note!(self, "fork capture {recording} to stream {stream}");
            let origin = self.queue(self.recordings[recording].streams[0]);
            if !self.recordings[recording].is_origin_known {
                self.recordings[recording].prelude.wait_for(&self.streams[stream]);
            }
            self.streams[stream].wait_for(&origin);
            self.recordings[recording].streams.push(stream);
        }
    }

    pub(super) fn end_capture(&mut self, input: &mut Input) {
        let Some(Recording { streams, touched, prelude, .. }) = input.take(&mut self.recordings)
        else {
            return;
        };
        note!(self, "end the capture on streams {streams:?}");
        let origin = self.queue(streams[0]);
        streams[1..].iter().for_each(|&fork| origin.wait_for(&self.streams[fork]));
        if self.graphs.len() == MAX_GRAPHS {
            self.graphs.remove(0);
        }
        self.graphs.push(Graph { graph: origin.end_capture().unwrap(), prelude, touched });
    }

    pub(super) fn end_captures(&mut self) {
        while !self.recordings.is_empty() {
            self.end_capture(&mut Input(&[]));
        }
    }

    pub(super) fn replay(&mut self, input: &mut Input) {
        let (graph, stream) = (input.index(&self.graphs), self.pick_stream(input));
        let Some(index) = graph.filter(|_| self.is_eager(stream)) else { return };
        if self.graphs[index].histories().any(|it| self.is_asleep(it.member)) {
            return;
        }
        note!(self, "replay graph {index} on stream {stream}");
        let (Graph { graph, prelude, touched }, queue) = (&self.graphs[index], self.queue(stream));
        queue.wait_for(prelude);
        let group = self.settings.grouped.then_some(&self.group_edges);
        let edges = || touched.iter().map(|(history, _)| &history.edges).chain(group);
        for edges in edges() {
            queue.wait_for(&edges.uses);
            queue.wait_for(&edges.replays);
        }
        graph.launch(&queue);
        edges().for_each(|edges| edges.replays.wait_for(&queue));
        for (history, bytes) in touched {
            history.written_bytes.fetch_max(*bytes, Relaxed);
        }
        self.has_launched = true;
    }

    /// Destroys the graphs that use a pool's dropped buffers, whose tags nothing can write again.
    pub(super) fn destroy_graphs_with_orphans(&mut self, member: usize) {
        let is_orphan = |history: &Arc<History>| {
            history.member == member
                && !self.items.iter().any(|item| Arc::ptr_eq(&item.history, history))
        };
        self.graphs.retain(|graph| !graph.histories().any(is_orphan));
    }

    pub(super) fn destroy_graph(&mut self, input: &mut Input) {
        if let Some(index) = input.index(&self.graphs) {
            note!(self, "destroy graph {index}");
            self.graphs.remove(index);
        }
    }
}
