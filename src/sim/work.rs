//! Queues of work. Each piece is judged when it is queued, by what is ordered before it, and runs
//! later, when the seed says so. A race is therefore found whichever way it would have gone.

use std::collections::VecDeque;
use std::ops::Range;
use std::sync::{Arc, OnceLock};

use super::block::Content;
use super::clock::{Clock, QueueId, Stamp};
use super::machine::State;
use super::memory::Span;
use super::report::Rule;

/// A queue this deep runs its oldest work before it takes more, unless that is held.
const QUEUE_DEPTH: usize = 256;

type Computation = dyn Fn(&[Vec<u8>], &mut [Vec<u8>]) + Send + Sync;

#[derive(Clone)]
pub(super) enum Action {
    /// Counts as a use and changes nothing.
    Touch,
    Store(Content),
    Copy,
    Compute(Arc<Computation>),
    Check(u8),
    Download(Arc<OnceLock<Vec<u8>>>),
    Checksum(Arc<OnceLock<Vec<u128>>>),
    /// Holds the queue until it is set.
    Gate(Arc<OnceLock<()>>),
}

/// Work as a caller states it, by address.
#[derive(Clone)]
pub(super) struct Command {
    pub action: Action,
    pub from: Vec<Range<u64>>,
    pub to: Vec<Range<u64>>,
    /// Whether it is one of the driver's copies or fills, whose addresses a graph shows. A kernel's are hidden.
    pub is_transfer: bool,
}

fn one_range(address: u64, bytes: u64) -> Vec<Range<u64>> {
    Vec::from_iter(Some(address..address.wrapping_add(bytes)))
}

impl Command {
    pub fn reading(action: Action, from: u64, bytes: u64) -> Self {
        Self { from: one_range(from, bytes), ..Self::bare(action) }
    }

    pub fn writing(action: Action, to: u64, bytes: u64) -> Self {
        Self { to: one_range(to, bytes), ..Self::bare(action) }
    }

    pub fn fill(to: u64, bytes: u64, value: u8) -> Self {
        Self::writing(Action::Store(Content::repeated(value, bytes)), to, bytes)
    }

    pub fn copy(to: u64, from: u64, bytes: u64) -> Self {
        Self { to: one_range(to, bytes), ..Self::reading(Action::Copy, from, bytes) }
    }

    pub fn bare(action: Action) -> Self {
        Self { action, from: Vec::new(), to: Vec::new(), is_transfer: false }
    }

    pub fn into_transfer(self) -> Self {
        Self { is_transfer: true, ..self }
    }
}

struct Work {
    action: Action,
    from: Vec<Vec<Span>>,
    to: Vec<Vec<Span>>,
    after: Clock,
}

/// Invariant: `known <= done <= done + pending.len()`, which is the count of all its work.
#[derive(Default)]
pub(super) struct Queue {
    pub context: usize,
    /// Whether it is ordered with its context's legacy stream.
    pub blocking: bool,
    /// Whether its stream is gone. The queue follows once all its work is known to be done.
    pub closed: bool,
    /// What precedes the next work.
    pub clock: Clock,
    pending: VecDeque<Work>,
    done: u64,
    /// How much the host has seen finish.
    known: u64,
}

impl State {
    pub fn new_queue(&mut self, context: usize, blocking: bool) -> QueueId {
        let id = self.new_id();
        self.queues.insert(id, Queue { context, blocking, ..Queue::default() });
        id
    }

    pub fn queue(&mut self, id: QueueId) -> &mut Queue {
        self.queues.get_mut(&id).expect("an open queue exists")
    }

    pub fn close_queue(&mut self, id: QueueId) {
        self.queue(id).closed = true;
        self.learn_of(Stamp { queue: id, count: 0 });
    }

    /// What precedes the next work of a queue, less what precedes everything.
    pub fn now(&mut self, id: QueueId) -> Clock {
        let mut clock = std::mem::take(&mut self.queue(id).clock);
        clock.retain(|stamp| !self.is_known(stamp));
        self.queue(id).clock = clock.clone();
        clock
    }

    /// All that is queued in a context and its green contexts, for a wait that is about to begin.
    pub fn all_work_of(&mut self, context: usize) -> Clock {
        let mut all = Clock::default();
        for queue in self.queues.values() {
            if self.contexts[queue.context].primary == self.contexts[context].primary {
                all.join(&queue.clock);
            }
            for work in queue.pending.iter().filter(|_| self.opens_gates_for_device_waits) {
                if let Action::Gate(open) = &work.action {
                    _ = open.set(());
                }
            }
        }
        all
    }

    pub fn enqueue(&mut self, id: QueueId, command: Command) {
        let after = self.now(id);
        let queue = self.queue(id);
        let stamp = Stamp { queue: id, count: queue.done + queue.pending.len() as u64 + 1 };
        queue.clock.add(stamp);
        // A kernel may work in place, so its own uses do not race with one another. A copy's do.
        let is_copy = matches!(command.action, Action::Copy);
        let earlier = if is_copy { after.clone() } else { self.queue(id).clock.clone() };
        let mut judge = |ranges: Vec<Range<u64>>, writes| {
            let judge_one = |Range { start, end }: Range<u64>| {
                self.judge(start, end.wrapping_sub(start), writes, Some(stamp), &earlier)
            };
            ranges.into_iter().map(judge_one).collect()
        };
        let (from, to) = (judge(command.from, false), judge(command.to, true));
        self.queue(id).pending.push_back(Work { action: command.action, from, to, after });
        self.busy.insert(id);
        if self.queue(id).pending.len() > QUEUE_DEPTH {
            let mut oldest = Clock::default();
            oldest.add(Stamp { queue: id, count: self.queue(id).done + 1 });
            self.run_until(&oldest);
        }
        self.drift();
    }

    /// Judges one use by `user`, or by the host for `None`, and returns the memory it reaches.
    pub fn judge(
        &mut self,
        address: u64,
        bytes: u64,
        writes: bool,
        user: Option<Stamp>,
        after: &Clock,
    ) -> Vec<Span> {
        let describe = || {
            let who = user.map_or("the host".into(), |user| format!("queue {}", user.queue));
            let verb = if writes { "writes" } else { "reads" };
            format!("{who} {verb} {bytes} bytes at {address:#x}")
        };
        let device = user.map(|user| self.contexts[self.queues[&user.queue].context].device);
        let spans = self.memory.spans(address, bytes);
        let admitted = |spans: &Vec<Span>| spans.iter().all(|s| self.memory.admits(s, device));
        let Some(spans) = spans.filter(admitted) else {
            self.report(Rule::BadAddress, format!("{}, which it cannot reach", describe()));
            return Vec::new();
        };
        let ordered = |stamp| after.covers(stamp) || is_known(&self.queues, stamp);
        let mut rival = None;
        for span in &spans {
            let block = self.memory.blocks.get_mut(&span.block).expect("mapped");
            rival = rival.or(block.note_use(span.range.clone(), writes, user, ordered));
            if let Some(user) = user {
                let uses = &mut self.memory.mappings.get_mut(&span.mapping).expect("mapped").uses;
                uses.retain(|stamp| !ordered(stamp));
                uses.add(user);
            }
        }
        if let Some(Stamp { queue, count }) = rival {
            let detail = format!("{}, not ordered after work {count} of queue {queue}", describe());
            self.report(Rule::Race, detail);
        }
        spans
    }

    pub fn is_known(&self, stamp: Stamp) -> bool {
        is_known(&self.queues, stamp)
    }

    pub fn is_done(&self, clock: &Clock) -> bool {
        clock.stamps().all(|s| self.queues.get(&s.queue).is_none_or(|queue| queue.done >= s.count))
    }

    /// The host has seen this work finish, so it precedes whatever any thread does next.
    pub fn learn(&mut self, clock: &Clock) {
        clock.stamps().for_each(|stamp| self.learn_of(stamp));
    }

    /// Runs work in a drawn order until `goal` is done. False if a gate is in the way.
    pub fn run_until(&mut self, goal: &Clock) -> bool {
        while !self.is_done(goal) {
            if !self.step() {
                return false;
            }
        }
        true
    }

    /// Lets a little time pass.
    pub fn drift(&mut self) {
        while self.draw(3) == 0 && self.step() {}
    }

    fn learn_of(&mut self, stamp: Stamp) {
        let Some(queue) = self.queues.get_mut(&stamp.queue) else { return };
        queue.known = queue.known.max(stamp.count);
        if queue.closed && queue.pending.is_empty() && queue.known == queue.done {
            self.queues.remove(&stamp.queue);
        }
    }

    /// Runs one piece of work, if any is ready.
    pub fn step(&mut self) -> bool {
        if self.busy.is_empty() {
            return false;
        }
        let skip = self.draw(self.busy.len() as u64) as usize;
        let mut candidates = self.busy.iter().skip(skip).chain(self.busy.iter().take(skip));
        let Some(&id) = candidates.find(|id| self.is_ready(&self.queues[id].pending[0])) else {
            return false;
        };
        let queue = self.queue(id);
        let work = queue.pending.pop_front().expect("a busy queue has work");
        queue.done += 1;
        if queue.pending.is_empty() {
            self.busy.remove(&id);
        }
        self.execute(id, work);
        true
    }

    fn is_ready(&self, work: &Work) -> bool {
        let held = matches!(&work.action, Action::Gate(open) if open.get().is_none());
        !held && self.is_done(&work.after)
    }

    fn execute(&mut self, id: QueueId, Work { action, from, to, .. }: Work) {
        match action {
            Action::Touch | Action::Gate(_) => {}
            Action::Store(content) => self.memory.store(&to[0], &content),
            Action::Copy => self.memory.store(&to[0], &self.memory.load(&from[0])),
            Action::Download(sink) => _ = sink.set(self.memory.load(&from[0]).to_vec()),
            Action::Checksum(sink) => {
                _ = sink.set(from.iter().map(|it| self.memory.load(it).checksum()).collect())
            }
            Action::Compute(body) => {
                let load = |ranges: &[Vec<Span>]| {
                    ranges.iter().map(|it| self.memory.load(it).to_vec()).collect::<Vec<_>>()
                };
                let (inputs, mut outputs) = (load(&from), load(&to));
                body(&inputs, &mut outputs);
                to.iter()
                    .zip(outputs)
                    .for_each(|(spans, bytes)| self.memory.store(spans, &Content::of(&bytes)));
            }
            Action::Check(expected) => {
                if let Some(found) = self.memory.load(&from[0]).other_than(expected) {
                    let address = from[0][0].mapping + from[0][0].range.start;
                    let detail = format!(
                        "queue {id} expected {expected:#04x} from {address:#x} on, and read {found:#04x}"
                    );
                    self.report(Rule::WrongBytes, detail);
                }
            }
        }
    }
}

fn is_known(queues: &std::collections::BTreeMap<QueueId, Queue>, stamp: Stamp) -> bool {
    queues.get(&stamp.queue).is_none_or(|queue| queue.known >= stamp.count)
}
