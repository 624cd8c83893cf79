//! Stream capture, and the graphs that come of it.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::thread::{self, ThreadId};

use super::clock::{Clock, QueueId, Stamp};
use super::machine::State;
use super::report::{ILLEGAL_STATE, Outcome, Rule, failed, invalid, refused};
use super::work::{Action, Command};
use crate::driver::{Capture, GraphWatch, RawEvent, Touch};

pub(super) const UNSUPPORTED: u32 = 900;
const INVALIDATED: u32 = 901;
const MERGE: u32 = 902;
const UNMATCHED: u32 = 903;
const UNJOINED: u32 = 904;
pub(super) const IMPLICIT: u32 = 906;
const WRONG_THREAD: u32 = 908;

/// Whose allocations, frees, queries and syncs invalidate a capture, unless that thread is inside
/// [`Driver::enter`](crate::driver::Driver::enter).
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum CaptureMode {
    /// Every thread's.
    Global,
    /// Those of the thread that began it.
    ThreadLocal,
    /// Nobody's.
    Relaxed,
}

/// A place in a capture. Its stamps count the capture's nodes, not work that runs.
#[derive(Clone)]
pub(super) struct Point {
    pub capture: u64,
    after: Clock,
}

struct Node {
    stamp: Stamp,
    after: Clock,
    command: Command,
    /// An event from outside the capture, which each launch waits for.
    event: Option<RawEvent>,
}

pub(super) struct Recording {
    mode: CaptureMode,
    thread: ThreadId,
    origin: QueueId,
    /// The queues in the capture, each with the nodes that precede its next.
    members: BTreeMap<QueueId, Clock>,
    nodes: Vec<Node>,
    watches: Vec<Arc<GraphWatch>>,
    valid: bool,
    mark: Option<usize>,
}

pub(super) struct Graph {
    nodes: Vec<Node>,
    /// A queue of its own for each captured one, so that branches stay unordered in a launch.
    branches: BTreeMap<QueueId, QueueId>,
    watches: Vec<Arc<GraphWatch>>,
    last_launch: Clock,
    pub is_marked: bool,
}

impl State {
    pub fn begin_capture(
        &mut self,
        origin: QueueId,
        mode: CaptureMode,
        mark: Option<usize>,
    ) -> Outcome {
        if self.is_legacy(origin) {
            return Err(refused(UNSUPPORTED, "the legacy stream cannot capture"));
        }
        if self.capture_of(origin).is_some() {
            return Err(refused(ILLEGAL_STATE, "the stream is capturing already"));
        }
        let recording = Recording {
            mode,
            thread: thread::current().id(),
            origin,
            members: BTreeMap::from([(origin, Clock::default())]),
            nodes: Vec::new(),
            watches: Vec::new(),
            valid: true,
            mark,
        };
        let capture = self.new_id();
        self.captures.insert(capture, recording);
        Ok(())
    }

    /// Ends a capture. The graph takes over its id.
    pub fn end_capture(&mut self, id: QueueId) -> Outcome<u64> {
        let capture = self.capture_of(id).ok_or(refused(ILLEGAL_STATE, "no capture to end"))?;
        let recording = &self.captures[&capture];
        if recording.origin != id {
            self.invalidate(capture, "it was ended on a forked stream");
            return Err(failed(UNMATCHED));
        }
        let mut code = INVALIDATED;
        if recording.mode != CaptureMode::Relaxed && recording.thread != thread::current().id() {
            self.invalidate(capture, "it was ended by another thread");
            code = WRONG_THREAD;
        } else if !recording.nodes.iter().all(|node| recording.members[&id].covers(node.stamp)) {
            self.invalidate(capture, "a forked stream was not joined");
            code = UNJOINED;
        }
        let Recording { nodes, watches, valid, members, mark, .. } =
            self.captures.remove(&capture).expect("found above");
        if !valid {
            self.retired.push((Clock::default(), watches));
            return Err(failed(code));
        }
        let context = self.queue(id).context;
        let branches = members.keys().map(|&id| (id, self.new_queue(context, false))).collect();
        let graph = Graph {
            nodes,
            branches,
            watches,
            last_launch: Clock::default(),
            is_marked: mark.is_some(),
        };
        self.graphs.insert(capture, graph);
        Ok(capture)
    }

    /// What a graph's copies and fills touch.
    pub fn transfers_of(&self, graph: u64) -> impl Iterator<Item = Touch> {
        let commands = self.graphs[&graph].nodes.iter().map(|node| &node.command);
        commands.filter(|command| command.is_transfer).flat_map(|Command { from, to, .. }| {
            let sides = from.iter().map(|it| (it, false)).chain(to.iter().map(|it| (it, true)));
            sides.map(|(range, is_written)| Touch { range: range.clone(), is_written })
        })
    }

    /// Queues a graph after the stream's work and after the graph's own last launch.
    pub fn launch(&mut self, graph_id: u64, id: QueueId) -> Outcome {
        let mut start = self.eager(id)?;
        let mut graph = self.graphs.remove(&graph_id).ok_or(invalid("no such graph"))?;
        start.join(&graph.last_launch);
        let mut end = start.clone();
        let mut launched: Vec<Clock> = Vec::with_capacity(graph.nodes.len());
        for node in &graph.nodes {
            let branch = graph.branches[&node.stamp.queue];
            if let Some(event) = node.event {
                // A refusal is reported, and the launch goes on as a real one would.
                if self.wait(branch, event).is_err() {
                    self.report(Rule::Refused, "a graph waits for an event that is gone".into());
                }
            }
            let clock = &mut self.queue(branch).clock;
            clock.join(&start);
            node.after.stamps().for_each(|stamp| clock.join(&launched[stamp.count as usize - 1]));
            self.enqueue(branch, node.command.clone());
            let after_node = self.now(branch);
            end.join(&after_node);
            launched.push(after_node);
        }
        self.queue(id).clock.join(&end);
        self.enqueue(id, Command::bare(Action::Touch));
        graph.last_launch = self.now(id);
        self.graphs.insert(graph_id, graph);
        Ok(())
    }

    pub fn destroy_graph(&mut self, graph: u64) -> Outcome {
        let graph = self.graphs.remove(&graph).ok_or(invalid("no such graph"))?;
        graph.branches.values().for_each(|&branch| self.close_queue(branch));
        self.retired.push((graph.last_launch, graph.watches));
        Ok(())
    }

    /// Takes the watches of the graphs that are gone and idle.
    pub fn finished_watches(&mut self) -> Vec<Arc<GraphWatch>> {
        let mut finished = Vec::new();
        while let Some(index) = self.retired.iter().position(|(clock, _)| self.is_done(clock)) {
            let (clock, watches) = self.retired.swap_remove(index);
            if !watches.is_empty() {
                self.learn(&clock);
            }
            finished.extend(watches);
        }
        finished
    }

    pub fn watch(&mut self, id: QueueId, watch: &Arc<GraphWatch>) -> Outcome {
        let capture = self.required_point(id)?.capture;
        self.recording(capture).watches.push(Arc::clone(watch));
        Ok(())
    }

    pub fn capture_mark(&self, id: QueueId) -> Outcome<Option<usize>> {
        Ok(self.captures[&self.required_point(id)?.capture].mark)
    }

    pub fn wait_in_graph(&mut self, id: QueueId, event: RawEvent) -> Outcome {
        let point = self.required_point(id)?;
        let capture = point.capture;
        self.event(event)?;
        self.add_node(id, point, Command::bare(Action::Touch));
        self.recording(capture).nodes.last_mut().expect("added above").event = Some(event);
        Ok(())
    }

    pub fn join_branches(&mut self, id: QueueId) -> Outcome {
        let mut point = self.required_point(id)?;
        if !self.ignores_waits {
            self.captures[&point.capture].members.values().for_each(|end| point.after.join(end));
        }
        self.join_capture(id, &point)
    }

    fn required_point(&self, id: QueueId) -> Outcome<Point> {
        self.capture_point(id)?.ok_or(invalid("the stream is not capturing"))
    }

    pub fn capture_status(&self, id: QueueId) -> Capture {
        match self.capture_of(id) {
            Some(capture) if self.captures[&capture].valid => Capture::Active(capture),
            None if self.captures_blocking(id).is_empty() => Capture::None,
            _ => Capture::Blocked,
        }
    }

    /// Where a queue stands in its capture, if it is in one.
    pub fn capture_point(&self, id: QueueId) -> Outcome<Option<Point>> {
        let Some(capture) = self.capture_of(id) else { return Ok(None) };
        let recording = &self.captures[&capture];
        if !recording.valid {
            return Err(failed(INVALIDATED));
        }
        Ok(Some(Point { capture, after: recording.members[&id].clone() }))
    }

    pub fn add_node(&mut self, id: QueueId, Point { capture, after }: Point, command: Command) {
        let recording = self.recording(capture);
        let stamp = Stamp { queue: id, count: recording.nodes.len() as u64 + 1 };
        recording.members.entry(id).or_default().add(stamp);
        recording.nodes.push(Node { stamp, after, command, event: None });
    }

    /// Makes a queue wait for a point of a capture, which draws it in.
    pub fn join_capture(&mut self, id: QueueId, point: &Point) -> Outcome {
        if self.is_legacy(id) {
            self.invalidate(point.capture, "the legacy stream waited for it");
            return Err(refused(IMPLICIT, "the legacy stream cannot join a capture"));
        }
        if let Some(own) = self.capture_of(id).filter(|&own| own != point.capture) {
            self.invalidate(own, "it waited for another capture");
            self.invalidate(point.capture, "another capture waited for it");
            return Err(refused(MERGE, "two captures cannot merge"));
        }
        self.recording(point.capture).members.entry(id).or_default().join(&point.after);
        Ok(())
    }

    /// Refuses a call on a capturing stream, at the cost of the capture.
    pub fn forbid_capture(&mut self, id: QueueId) -> Outcome {
        let Some(capture) = self.capture_of(id) else { return Ok(()) };
        self.invalidate(capture, "a call on its stream cannot be captured");
        Err(refused(UNSUPPORTED, "the stream is capturing"))
    }

    /// Refuses a call that only a relaxed thread may make during a capture.
    pub fn forbid_strict_captures(&mut self) -> Outcome {
        let forbids = |recording: &Recording| match recording.mode {
            CaptureMode::Global => true,
            CaptureMode::ThreadLocal => recording.thread == thread::current().id(),
            CaptureMode::Relaxed => false,
        };
        let hit = self.captures_where(forbids);
        for &capture in &hit {
            self.invalidate(capture, "a thread that is not relaxed made an unsafe call");
        }
        if hit.is_empty() { Ok(()) } else { Err(refused(UNSUPPORTED, "a capture forbids it")) }
    }

    /// The captures that keep `id` from use because it is the legacy stream.
    pub fn captures_blocking(&self, id: QueueId) -> Vec<u64> {
        let blocks = |member: &QueueId| {
            let queue = self.queues.get(member);
            queue.is_some_and(|queue| queue.blocking && self.contexts[queue.context].legacy == id)
        };
        self.captures_where(|recording| recording.members.keys().any(blocks))
    }

    /// The queue's stream is being destroyed.
    pub fn abandon_capture(&mut self, id: QueueId) {
        let Some(capture) = self.capture_of(id) else { return };
        if self.captures[&capture].origin == id {
            self.invalidate(capture, "its stream was destroyed");
            _ = self.end_capture(id);
        }
    }

    pub fn invalidate(&mut self, capture: u64, cause: &str) {
        if std::mem::take(&mut self.recording(capture).valid) {
            self.report(Rule::CaptureInvalidated, format!("capture {capture}: {cause}"));
        }
    }

    fn captures_where(&self, test: impl Fn(&Recording) -> bool) -> Vec<u64> {
        self.captures.iter().filter(|(_, recording)| test(recording)).map(|(&id, _)| id).collect()
    }

    fn capture_of(&self, id: QueueId) -> Option<u64> {
        self.captures_where(|recording| recording.members.contains_key(&id)).pop()
    }

    fn recording(&mut self, capture: u64) -> &mut Recording {
        self.captures.get_mut(&capture).expect("the capture is under way")
    }

    fn is_legacy(&self, id: QueueId) -> bool {
        self.contexts[self.queues[&id].context].legacy == id
    }
}
