//! One pool's record of its owned graphs: what each launch must wait for, and what must wait for it.
//!
//! A launch looks only at those of its blocks that streams have used since its last one: see `users`.
//! Graphs that conflict with one another form a *chain*, whose launches run one at a time.

use std::cmp::Reverse;
use std::collections::BTreeMap;
use std::sync::Arc;
use std::thread::{self, ThreadId};

use arrayvec::ArrayVec;

use super::ScratchOwner;
use super::users::{Launchers, StreamUse, Users, conflict};
use crate::block::{Access, BlockId, GraphId};
use crate::driver::{Driver, Event, Scope, SharedEvent};
use crate::error::Error;
use crate::stream::{Fence, StreamId, StreamSet, Tick, User, Waiter};

#[derive(Clone, Copy, PartialEq, Eq)]
enum LastLaunch {
    Finished,
    /// Its event stands behind it. It was queued on this stream, if the pool knows it.
    Queued(Option<StreamId>),
    /// The driver took the launch and refused the event.
    Unfenced,
}

/// The streams that a graph's next launch must come after.
#[derive(Clone, Default)]
pub(crate) struct Predecessors {
    /// Those that had work on its blocks when they were captured.
    earlier: StreamSet,
    /// Those that have made a conflicting use since its last launch, whose end is not known.
    recent: StreamSet,
    /// The ends of the other such uses, one for each stream.
    ended: ArrayVec<Fence, 4>,
    /// Those on which a graph that the pool does not own may make one at any time.
    replayers: StreamSet,
    /// The last thread that made such a use or a launch.
    thread: Option<ThreadId>,
    has_several_threads: bool,
}

impl Predecessors {
    fn open_streams(&self) -> StreamSet {
        self.earlier | self.recent | self.replayers
    }

    pub(crate) fn streams(&self) -> StreamSet {
        self.ended.iter().fold(self.open_streams(), |streams, end| streams | end.stream)
    }

    /// How much of a stream's work the launch must come after.
    pub(crate) fn end_of(&self, stream: StreamId) -> Tick {
        let ended = self.ended.iter().find(|end| end.stream == stream);
        match self.open_streams().contains(stream) {
            true => Tick::END,
            false => ended.map_or(Tick::START, |end| end.tick),
        }
    }

    fn note_end(&mut self, end: Fence) {
        if let Some(old) = self.ended.iter_mut().find(|old| old.stream == end.stream) {
            old.tick = old.tick.max(end.tick);
        } else if self.ended.try_push(end).is_err() {
            // The work is queued, so the next launch covers it, whichever thread makes that.
            self.earlier = self.earlier | end.stream;
        }
    }

    fn note_use(&mut self, stream_use: StreamUse) {
        match stream_use {
            StreamUse::Open { stream, thread } => {
                self.recent = self.recent | stream;
                self.note_thread(thread);
            }
            StreamUse::Ended(end) => self.note_end(end),
        }
    }

    fn note_thread(&mut self, thread: ThreadId) {
        self.has_several_threads |= self.thread.replace(thread).is_some_and(|it| it != thread);
    }

    fn note_launch(&mut self) {
        self.note_thread(thread::current().id());
        self.earlier = StreamSet::EMPTY;
        self.ended.clear();
        // A use is noted before its work is queued, and nothing says when that is. So a launch may
        // have overtaken another thread's use, which later launches must then still follow.
        if !self.has_several_threads {
            self.recent = StreamSet::EMPTY;
        }
    }
}

struct Entry<D: Driver> {
    event: Arc<SharedEvent<D>>,
    last_launch: LastLaunch,
    /// The place of its last launch among those of all the pool's graphs.
    launch_number: u64,
    awaited: Predecessors,
    /// The blocks that have notes for its next launch to add to `awaited`. It has room for all of `blocks`.
    alerts: Vec<BlockId>,
    /// Whose scratch memory it uses.
    owner: ScratchOwner,
    chain: GraphId,
    /// Every block that it has used. Some may have been reused since.
    blocks: Vec<BlockId>,
    is_destroyed: bool,
}

#[derive(Default)]
struct Chain {
    graphs: Vec<GraphId>,
    /// The graphs whose last launches the next one must follow. There are several after a merge.
    tails: Vec<GraphId>,
}

/// Its lock is taken after the pool's, and before a stream's.
pub(crate) struct Launches<D: Driver> {
    graphs: BTreeMap<GraphId, Entry<D>>,
    /// Each under the id of some graph that was once in it.
    chains: BTreeMap<GraphId, Chain>,
    users: BTreeMap<BlockId, Users>,
    /// The blocks that the host is using.
    borrows: Vec<(BlockId, Access)>,
    /// The graphs that are destroyed, and may still be running.
    destroyed: Vec<GraphId>,
    launch_count: u64,
}

/// All the graphs, as the users of one block see them.
struct ForBlock<'a, D: Driver> {
    graphs: &'a mut BTreeMap<GraphId, Entry<D>>,
    block: BlockId,
}

impl<D: Driver> Launchers for ForBlock<'_, D> {
    fn alert(&mut self, id: GraphId) {
        self.graphs.entry(id).and_modify(|it| it.alerts.push(self.block));
    }

    fn follow(&mut self, id: GraphId, stream_use: StreamUse) {
        self.graphs.entry(id).and_modify(|it| it.awaited.note_use(stream_use));
    }

    /// A stream runs its launches in order, so the last one on each stream stands for the others there.
    /// That stays true if its graph is launched again elsewhere, since the driver orders a graph's launches.
    fn keep_last_launched(&self, ids: &mut Vec<GraphId>) {
        let stream = |id: &GraphId| match self.graphs[id].last_launch {
            LastLaunch::Queued(stream) => stream,
            LastLaunch::Finished | LastLaunch::Unfenced => None,
        };
        ids.retain(|id| self.graphs[id].last_launch != LastLaunch::Finished);
        ids.sort_unstable_by_key(|id| (stream(id), Reverse(self.graphs[id].launch_number)));
        ids.dedup_by(|id, later| {
            id == later || (stream(id).is_some() && stream(id) == stream(later))
        });
    }
}

impl<D: Driver> Entry<D> {
    fn is_running(&mut self, scope: &Scope<D>) -> Result<bool, Error> {
        match self.last_launch {
            LastLaunch::Finished => {}
            LastLaunch::Queued(_) if scope.query_event(self.event.event())? => {}
            LastLaunch::Queued(_) => return Ok(true),
            LastLaunch::Unfenced => {
                Scope::enter(self.event.driver())?.driver().synchronize_device()?
            }
        }
        self.last_launch = LastLaunch::Finished;
        Ok(false)
    }

    /// Puts the waiter behind the last launch.
    fn precede(&mut self, driver: &D, waiter: &Waiter<D>) -> Result<(), Error> {
        match self.last_launch {
            LastLaunch::Finished => return Ok(()),
            LastLaunch::Queued(Some(stream)) if waiter.user == User::Known(stream) => return Ok(()),
            _ => {}
        }
        let scope = Scope::enter(driver)?;
        if self.is_running(&scope)? { waiter.wait(&scope, self.event.event()) } else { Ok(()) }
    }
}

impl<D: Driver> Launches<D> {
    pub(crate) fn new() -> Self {
        let (graphs, chains, users, borrows, destroyed) = Default::default();
        Self { graphs, chains, users, borrows, destroyed, launch_count: 0 }
    }

    pub(crate) fn is_empty(&self) -> bool {
        self.graphs.is_empty()
    }

    fn entry(&mut self, id: GraphId) -> &mut Entry<D> {
        self.graphs.get_mut(&id).expect("a graph is listed until it is destroyed and idle")
    }

    /// Adds a graph, in one chain with any others that have the same scratch memory.
    pub(crate) fn add(&mut self, id: GraphId, owner: ScratchOwner, event: Arc<SharedEvent<D>>) {
        let in_group = |(&id, entry): (&GraphId, &Entry<D>)| (entry.owner == owner).then_some(id);
        let sibling =
            (owner != ScratchOwner::Graph(id)).then(|| self.graphs.iter().rev().find_map(in_group));
        let entry = Entry {
            event,
            last_launch: LastLaunch::Finished,
            launch_number: 0,
            awaited: Predecessors::default(),
            alerts: Vec::new(),
            owner,
            chain: id,
            blocks: Vec::new(),
            is_destroyed: false,
        };
        self.graphs.insert(id, entry);
        self.chains.insert(id, Chain { graphs: vec![id], tails: Vec::new() });
        if let Some(sibling) = sibling.flatten() {
            self.merge_chains(id, sibling);
        }
    }

    /// Moves the graphs of the shorter of two graphs' chains into the longer.
    fn merge_chains(&mut self, one: GraphId, other: GraphId) {
        let mut labels = [one, other].map(|id| self.entry(id).chain);
        if labels[0] != labels[1] {
            labels.sort_by_key(|label| self.chains[label].graphs.len());
            let shorter = self.chains.remove(&labels[0]).unwrap_or_default();
            shorter.graphs.iter().for_each(|&id| self.entry(id).chain = labels[1]);
            let longer = self.chains.entry(labels[1]).or_default();
            longer.graphs.extend(shorter.graphs);
            longer.tails.extend(shorter.tails);
        }
    }

    /// Records that a graph uses a block, on which these streams may have conflicting work.
    pub(crate) fn add_use(
        &mut self,
        id: GraphId,
        block: BlockId,
        access: Access,
        streams: StreamSet,
    ) {
        let users = self.users.entry(block).or_default();
        // The graphs of a block that is already written are in one chain, so merging with one of them
        // is enough. A first writer merges with every reader, and a reader with none.
        let count = match access {
            _ if users.is_written => 1,
            Access::Write => usize::MAX,
            Access::Read => 0,
        };
        let conflicting: Vec<_> = users.conflicting(Access::Write).take(count).collect();
        let is_new = users.access_of(id).is_none();
        users.add(id, access);
        conflicting.into_iter().for_each(|other| self.merge_chains(id, other));
        let entry = self.entry(id);
        entry.awaited.earlier = entry.awaited.earlier | streams;
        entry.blocks.extend(is_new.then_some(block));
        entry.alerts.reserve(entry.blocks.len() - entry.alerts.len());
    }

    /// Forgets a block that has been freed, and is about to be reused.
    pub(crate) fn forget_block(&mut self, block: BlockId) {
        if let Some(mut users) = self.users.remove(&block) {
            users.deliver_notes(&mut ForBlock { graphs: &mut self.graphs, block });
        }
    }

    /// Shows `test` the graphs whose last launches an access to a block must wait for, until one passes.
    fn any_launched(
        &mut self,
        block: BlockId,
        access: Access,
        mut test: impl FnMut(&mut Entry<D>) -> Result<bool, Error>,
    ) -> Result<bool, Error> {
        let Some(users) = self.users.get_mut(&block) else { return Ok(false) };
        let launched = users.launched(access, &mut ForBlock { graphs: &mut self.graphs, block });
        for id in launched {
            if self.graphs.get_mut(&id).map_or(Ok(false), &mut test)? {
                return Ok(true);
            }
        }
        Ok(false)
    }

    /// Puts a stream behind the launches that conflict with its access to a block.
    pub(crate) fn put_behind(
        &mut self,
        driver: &D,
        waiter: &Waiter<D>,
        block: BlockId,
        access: Access,
    ) -> Result<(), Error> {
        self.any_launched(block, access, |it| it.precede(driver, waiter).map(|()| false)).map(drop)
    }

    /// Hands `wait` the event behind each unfinished launch that uses a block.
    pub(crate) fn follow(
        &mut self,
        scope: &Scope<D>,
        block: BlockId,
        wait: impl Fn(&Event) -> Result<(), Error>,
    ) -> Result<(), Error> {
        let follow =
            |it: &mut Entry<D>| if it.is_running(scope)? { wait(it.event.event()) } else { Ok(()) };
        self.any_launched(block, Access::Write, |it| follow(it).map(|()| false)).map(drop)
    }

    fn note(&mut self, block: BlockId, access: Access, stream_use: StreamUse) {
        if let Some(users) = self.users.get_mut(&block) {
            users.note(access, stream_use, &mut ForBlock { graphs: &mut self.graphs, block });
        }
    }

    /// Has the next launch of each graph that conflicts with this use wait for its stream.
    pub(crate) fn note_use(&mut self, block: BlockId, access: Access, user: User) {
        self.note(block, access, StreamUse::open(user.fenced_by()));
    }

    /// As `note_use`, for a use whose work is queued, and ends at this fence.
    pub(crate) fn note_end(&mut self, block: BlockId, access: Access, end: Fence) {
        self.note(block, access, StreamUse::Ended(end));
    }

    /// Has every launch of each graph that conflicts with this access wait for these streams.
    pub(crate) fn note_replayers(&mut self, block: BlockId, access: Access, streams: StreamSet) {
        for id in self.users.get(&block).into_iter().flat_map(|it| it.conflicting(access)) {
            self.graphs
                .entry(id)
                .and_modify(|it| it.awaited.replayers = it.awaited.replayers | streams);
        }
    }

    /// Whether a launch that conflicts with this access has yet to finish.
    pub(crate) fn is_running(
        &mut self,
        scope: &Scope<D>,
        block: BlockId,
        access: Access,
    ) -> Result<bool, Error> {
        self.any_launched(block, access, |it| it.is_running(scope))
    }

    /// As `is_running`, and takes a launch that has no event for a running one, where that would block.
    pub(crate) fn may_be_running(
        &mut self,
        scope: &Scope<D>,
        block: BlockId,
        access: Access,
    ) -> Result<bool, Error> {
        self.any_launched(block, access, |it| {
            Ok(it.last_launch == LastLaunch::Unfenced || it.is_running(scope)?)
        })
    }

    /// Whether any launch has yet to finish.
    pub(crate) fn is_any_running(&mut self, scope: &Scope<D>) -> Result<bool, Error> {
        self.graphs.values_mut().try_fold(false, |any, it| Ok(any || it.is_running(scope)?))
    }

    /// Whether a graph that conflicts with this access can still be launched.
    pub(crate) fn can_conflict(&self, block: BlockId, access: Access) -> bool {
        let is_launchable = |id| !self.graphs[&id].is_destroyed;
        self.users.get(&block).is_some_and(|it| it.conflicting(access).any(is_launchable))
    }

    pub(crate) fn begin_borrow(&mut self, block: BlockId, access: Access) {
        self.borrows.push((block, access));
    }

    pub(crate) fn end_borrow(&mut self, block: BlockId, access: Access) {
        let position = self.borrows.iter().position(|&borrow| borrow == (block, access));
        position.map(|position| self.borrows.swap_remove(position));
    }

    /// Puts a stream behind the graph's chain, and returns the streams that it must follow too.
    pub(crate) fn prepare(
        &mut self,
        driver: &D,
        waiter: &Waiter<D>,
        id: GraphId,
    ) -> Result<Predecessors, Error> {
        let own_access = |block| self.users.get(block)?.access_of(id);
        if self
            .borrows
            .iter()
            .any(|(block, host)| own_access(block).is_some_and(|own| conflict(*host, own)))
        {
            return Err(Error::Invalid(
                "the host is inside `read_with` or `write_with` on a buffer that this graph uses: launch it afterwards",
            ));
        }
        let chain = self.entry(id).chain;
        // The driver itself orders a graph's launches.
        for tail in self.chains[&chain].tails.iter().filter(|&&tail| tail != id) {
            self.graphs.get_mut(tail).map_or(Ok(()), |it| it.precede(driver, waiter))?;
        }
        let Entry { alerts, awaited, .. } = self.graphs.get_mut(&id).expect("it has a chain");
        for block in alerts.drain(..) {
            self.users
                .entry(block)
                .and_modify(|users| users.read_notes(id, |it| awaited.note_use(it)));
        }
        Ok(awaited.clone())
    }

    /// Records a launch that `prepare` ordered, on a stream that the pool may not know.
    pub(crate) fn note_launch(&mut self, id: GraphId, stream: Option<StreamId>, has_event: bool) {
        self.launch_count += 1;
        let (launch_number, entry) = (self.launch_count, self.entry(id));
        entry.launch_number = launch_number;
        entry.last_launch =
            if has_event { LastLaunch::Queued(stream) } else { LastLaunch::Unfenced };
        entry.awaited.note_launch();
        let label = entry.chain;
        let tails = &mut self.chains.entry(label).or_default().tails;
        tails.clear();
        tails.push(id);
    }

    pub(crate) fn destroy(&mut self, id: GraphId) {
        self.entry(id).is_destroyed = true;
        self.destroyed.push(id);
    }

    /// Drops the graphs that are destroyed and idle, and names each to `report`.
    pub(crate) fn forget_idle(
        &mut self,
        scope: &Scope<D>,
        mut report: impl FnMut(GraphId),
    ) -> Result<(), Error> {
        for position in (0..self.destroyed.len()).rev() {
            let id = self.destroyed[position];
            if !self.entry(id).is_running(scope)? {
                self.destroyed.swap_remove(position);
                self.remove(id);
                report(id);
            }
        }
        Ok(())
    }

    fn remove(&mut self, id: GraphId) {
        let Some(Entry { chain: label, blocks, .. }) = self.graphs.remove(&id) else { return };
        for block in blocks {
            let Some(users) = self.users.get_mut(&block) else { continue };
            users.remove(id);
            if users.is_empty() {
                self.users.remove(&block);
            }
        }
        let Some(chain) = self.chains.get_mut(&label) else { return };
        chain.graphs.retain(|&other| other != id);
        if chain.graphs.is_empty() {
            self.chains.remove(&label);
        }
    }
}
