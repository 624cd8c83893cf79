//! One pool's record of its owned graphs: what each launch must wait for, and what must wait for it.
//!
//! A launch never looks at a block. Instead, a stream that uses a block is noted in each graph
//! that conflicts with the use. Graphs that conflict with one another form a *chain*, whose launches
//! run one at a time.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::thread::{self, ThreadId};

use arrayvec::ArrayVec;

use super::ScratchOwner;
use crate::block::{Access, BlockId, GraphId};
use crate::driver::{Driver, Scope, SharedEvent};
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

    fn note_thread(&mut self) {
        let current = thread::current().id();
        self.has_several_threads |= self.thread.replace(current).is_some_and(|it| it != current);
    }

    fn note_launch(&mut self) {
        self.note_thread();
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
    awaited: Predecessors,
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

/// The graphs that use one block. If any writes it, they are all in one chain.
#[derive(Default)]
struct Users {
    accesses: BTreeMap<GraphId, Access>,
    is_written: bool,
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
}

fn conflict(one: Access, other: Access) -> bool {
    one == Access::Write || other == Access::Write
}

/// The graphs for which an access to a block conflicts.
fn conflicting(
    users: &BTreeMap<BlockId, Users>,
    block: BlockId,
    access: Access,
) -> impl Iterator<Item = GraphId> {
    let accesses = users.get(&block).into_iter().flat_map(|users| &users.accesses);
    accesses.filter(move |&(_, &theirs)| conflict(access, theirs)).map(|(&id, _)| id)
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
        Self { graphs, chains, users, borrows, destroyed }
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
            awaited: Predecessors::default(),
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
        let conflicting: Vec<_> = users.accesses.keys().take(count).copied().collect();
        users.is_written |= access == Access::Write;
        let earlier = users.accesses.get(&id).copied();
        users.accesses.insert(id, earlier.filter(|&it| it == Access::Write).unwrap_or(access));
        conflicting.into_iter().for_each(|other| self.merge_chains(id, other));
        let entry = self.entry(id);
        entry.awaited.earlier = entry.awaited.earlier | streams;
        entry.blocks.extend(earlier.is_none().then_some(block));
    }

    /// Forgets a block that has been freed, and is about to be reused.
    pub(crate) fn forget_block(&mut self, block: BlockId) {
        self.users.remove(&block);
    }

    /// Puts a stream behind the launches that conflict with its access to a block.
    pub(crate) fn put_behind(
        &mut self,
        driver: &D,
        waiter: &Waiter<D>,
        block: BlockId,
        access: Access,
    ) -> Result<(), Error> {
        let graphs = &mut self.graphs;
        conflicting(&self.users, block, access)
            .try_for_each(|it| graphs.get_mut(&it).map_or(Ok(()), |it| it.precede(driver, waiter)))
    }

    /// Has the next launch of each graph that conflicts with this use wait for its stream.
    pub(crate) fn note_use(&mut self, block: BlockId, access: Access, user: User) {
        for id in conflicting(&self.users, block, access) {
            self.graphs.entry(id).and_modify(|it| {
                it.awaited.recent = it.awaited.recent | user.fenced_by();
                it.awaited.note_thread();
            });
        }
    }

    /// As `note_use`, for a use whose work is queued, and ends at this fence.
    pub(crate) fn note_end(&mut self, block: BlockId, access: Access, end: Fence) {
        for id in conflicting(&self.users, block, access) {
            self.graphs.entry(id).and_modify(|it| it.awaited.note_end(end));
        }
    }

    /// Has every launch of each graph that conflicts with this access wait for these streams.
    pub(crate) fn note_replayers(&mut self, block: BlockId, access: Access, streams: StreamSet) {
        for id in conflicting(&self.users, block, access) {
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
        for id in conflicting(&self.users, block, access) {
            if self.graphs.get_mut(&id).map_or(Ok(false), |it| it.is_running(scope))? {
                return Ok(true);
            }
        }
        Ok(false)
    }

    /// As `is_running`, and takes a launch that has no event for a running one, where that would block.
    pub(crate) fn may_be_running(
        &mut self,
        scope: &Scope<D>,
        block: BlockId,
        access: Access,
    ) -> Result<bool, Error> {
        let is_unfenced =
            |id| self.graphs.get(&id).is_some_and(|it| it.last_launch == LastLaunch::Unfenced);
        Ok(conflicting(&self.users, block, access).any(is_unfenced)
            || self.is_running(scope, block, access)?)
    }

    /// Whether any launch has yet to finish.
    pub(crate) fn is_any_running(&mut self, scope: &Scope<D>) -> Result<bool, Error> {
        self.graphs.values_mut().try_fold(false, |any, it| Ok(any || it.is_running(scope)?))
    }

    /// Whether a graph that conflicts with this access can still be launched.
    pub(crate) fn can_conflict(&self, block: BlockId, access: Access) -> bool {
        conflicting(&self.users, block, access).any(|id| !self.graphs[&id].is_destroyed)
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
        let own_access = |block| self.users.get(block)?.accesses.get(&id).copied();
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
        Ok(self.entry(id).awaited.clone())
    }

    /// Records a launch that `prepare` ordered, on a stream that the pool may not know.
    pub(crate) fn note_launch(&mut self, id: GraphId, stream: Option<StreamId>, has_event: bool) {
        let entry = self.entry(id);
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
            users.accesses.remove(&id);
            if users.accesses.is_empty() {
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
