//! Which graphs live, and which blocks they hold.

use std::sync::Arc;

use super::{Foreign, HeldRanges, Relay};
use crate::block::{BlockId, BlockStack, GraphId, OwnedBlock, Records, Uses};
use crate::driver::GraphWatch;
use crate::error::{Error, reserved_vec};
use crate::sync::{AtomicBool, Ordering};

/// The watches that a pool starts with, so that a few foreign graphs need no host allocation. Any more
/// are made with their graphs, and kept for later ones.
const FIRST_WATCHES: usize = 16;

/// A set of graphs that share their scratch memory. See [`Lane::capture_in`](crate::Lane::capture_in).
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct GraphGroup(u64);

/// Whose scratch memory a graph uses: its group's, or else its own.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum ScratchOwner {
    Graph(GraphId),
    /// A group's owned graphs share nothing with its foreign ones, which the pool cannot order.
    Group {
        group: GraphGroup,
        is_owned: bool,
    },
}

pub(crate) enum Kind {
    Owned(Owned),
    Foreign(Foreign),
}

/// What the pool notes during the capture of an owned graph.
#[derive(Default)]
pub(crate) struct Owned {
    /// The blocks that the capture has allocated, in order.
    allocations: Vec<BlockId>,
    /// The places in that order of the buffers that are known to outlive the capture, sorted.
    lasting: Vec<u32>,
    pub(crate) held: HeldRanges,
}

impl Owned {
    pub(crate) fn new(mut lasting: Vec<u32>) -> Self {
        lasting.sort_unstable();
        Self { lasting, ..Self::default() }
    }

    /// Whether the capture's next allocation is known to outlive it.
    pub(crate) fn is_next_lasting(&self) -> bool {
        self.lasting.binary_search(&(self.allocations.len() as u32)).is_ok()
    }

    /// Notes an allocation, and returns its place in the order.
    pub(crate) fn push(&mut self, block: BlockId) -> u32 {
        self.allocations.push(block);
        self.allocations.len() as u32 - 1
    }

    pub(crate) fn into_allocations(self) -> Vec<BlockId> {
        self.allocations
    }
}

/// A graph that is being captured, or can still be launched.
struct Entry {
    id: GraphId,
    capture_id: u64,
    owner: ScratchOwner,
    kind: Kind,
    /// The driver reports the end of a foreign graph here.
    watch: Option<Arc<GraphWatch>>,
    /// The blocks that an earlier graph used first. Each counts this one as a later graph.
    later_blocks: Vec<BlockId>,
    /// The freed blocks that it used first: its temporaries outside a scratch lane, and the rest.
    temporaries: BlockStack,
    freed: BlockStack,
}

pub(crate) struct Graphs {
    /// In order of id.
    live: Vec<Entry>,
    spare_watches: Vec<Arc<GraphWatch>>,
    relay: Relay,
    capacity: u32,
    last_number: u64,
    /// No live graph has a higher capture id.
    last_capture_id: u64,
    any_finished: Arc<AtomicBool>,
    /// Freed blocks whose first graph is gone, and that a later one holds.
    orphans: BlockStack,
    /// What the graphs that have just gone leave for the pool to look at: blocks, and scratch owners.
    released: BlockStack,
    ended: Vec<ScratchOwner>,
}

fn new_watch(any_finished: &Arc<AtomicBool>) -> Arc<GraphWatch> {
    Arc::new(GraphWatch::new(any_finished.clone()))
}

impl Graphs {
    /// It has no room for a graph until [`reserve`](Self::reserve) is called.
    pub(crate) fn new() -> Self {
        Self {
            live: Vec::new(),
            spare_watches: Vec::new(),
            relay: Relay::default(),
            capacity: 0,
            last_number: 0,
            last_capture_id: 0,
            any_finished: Arc::default(),
            orphans: BlockStack::default(),
            released: BlockStack::default(),
            ended: Vec::new(),
        }
    }

    /// Gets host memory for so many graphs, before the first is added.
    pub(crate) fn reserve(&mut self, capacity: u32) -> Result<(), Error> {
        let count = capacity as usize;
        (self.live, self.spare_watches) = (reserved_vec(count)?, reserved_vec(count)?);
        (self.relay, self.ended) = (Relay::new(capacity)?, reserved_vec(2 * count + 1)?);
        self.spare_watches.resize_with(FIRST_WATCHES.min(count), || new_watch(&self.any_finished));
        self.capacity = capacity;
        Ok(())
    }

    pub(crate) fn count(&self) -> usize {
        self.live.len()
    }

    pub(crate) fn has_foreign(&self) -> bool {
        self.live.iter().any(|graph| matches!(graph.kind, Kind::Foreign(_)))
    }

    pub(crate) fn new_group(&mut self) -> GraphGroup {
        self.last_number += 1;
        GraphGroup(self.last_number)
    }

    /// The graph that is being captured under `capture_id`, if it has been added.
    pub(crate) fn find(&self, capture_id: u64) -> Option<GraphId> {
        let candidates = if capture_id > self.last_capture_id { &[] } else { &self.live[..] };
        candidates.iter().rfind(|graph| graph.capture_id == capture_id).map(|graph| graph.id)
    }

    fn position(&self, id: GraphId) -> Option<usize> {
        self.live.binary_search_by_key(&id, |graph| graph.id).ok()
    }

    /// A capture that has failed on another thread may be gone at any time, and gives `None`.
    pub(crate) fn kind(&mut self, id: GraphId) -> Option<(&mut Kind, &mut Relay)> {
        self.position(id).map(|position| (&mut self.live[position].kind, &mut self.relay))
    }

    pub(crate) fn owned(&mut self, id: GraphId) -> Option<&mut Owned> {
        if let (Kind::Owned(owned), _) = self.kind(id)? { Some(owned) } else { None }
    }

    pub(crate) fn relay(&mut self) -> &mut Relay {
        &mut self.relay
    }

    /// Adds a graph. For a foreign one, `watch` first arranges for its end to be reported.
    pub(crate) fn add(
        &mut self,
        capture_id: u64,
        kind: Kind,
        watch: impl FnOnce(&Arc<GraphWatch>) -> Result<(), Error>,
    ) -> Result<GraphId, Error> {
        if self.live.len() == self.capacity as usize {
            return Err(Error::Capacity { setting: "graphs", capacity: self.capacity });
        }
        let take_watch =
            || self.spare_watches.pop().unwrap_or_else(|| new_watch(&self.any_finished));
        let own = matches!(kind, Kind::Foreign(_)).then(take_watch);
        // After a failure the driver may finish the watch at any time, so no other graph can have it.
        let watch = own.map(|own| watch(&own).map(|()| own)).transpose()?;
        self.last_number += 1;
        let id = GraphId(self.last_number);
        let (owner, later_blocks) = (ScratchOwner::Graph(id), Vec::new());
        let (temporaries, freed) = Default::default();
        self.live.push(Entry {
            id,
            capture_id,
            owner,
            kind,
            watch,
            later_blocks,
            temporaries,
            freed,
        });
        self.last_capture_id = self.last_capture_id.max(capture_id);
        Ok(id)
    }

    /// Puts a graph in `group`, unless it is in one already, and returns whose scratch it uses.
    pub(crate) fn join_group(&mut self, id: GraphId, group: Option<GraphGroup>) -> ScratchOwner {
        let Some(position) = self.position(id) else { return ScratchOwner::Graph(id) };
        let graph = &mut self.live[position];
        if let (ScratchOwner::Graph(_), Some(group)) = (graph.owner, group) {
            graph.owner =
                ScratchOwner::Group { group, is_owned: matches!(graph.kind, Kind::Owned(_)) };
        }
        graph.owner
    }

    /// Drops a graph that is destroyed and idle.
    pub(crate) fn forget(&mut self, records: &Records, id: GraphId) {
        let Some(position) = self.position(id) else { return };
        let graph = self.live.remove(position);
        graph.later_blocks.iter().for_each(|&it| records.table().uses(it).remove_later_graph());
        if !graph.later_blocks.is_empty() {
            self.released.append(records, std::mem::take(&mut self.orphans));
        }
        self.released.append(records, graph.temporaries);
        self.released.append(records, graph.freed);
        // It may have had scratch of its own before it joined its group.
        self.ended.extend([ScratchOwner::Graph(id), graph.owner]);
        if let Kind::Foreign(foreign) = graph.kind {
            foreign.end(&mut self.relay);
        }
        self.spare_watches.extend(graph.watch);
    }

    /// Drops the graphs that the driver has reported as destroyed and idle.
    pub(crate) fn forget_finished(&mut self, records: &Records) {
        // Acquire: pairs with `GraphWatch::announce`.
        if self.any_finished.swap(false, Ordering::Acquire) {
            for position in (0..self.live.len()).rev() {
                if self.live[position].watch.as_ref().is_some_and(|watch| watch.take()) {
                    self.forget(records, self.live[position].id);
                }
            }
        }
    }

    /// A scratch owner that has just ceased to be live.
    pub(crate) fn pop_ended(&mut self) -> Option<ScratchOwner> {
        loop {
            let owner = self.ended.pop()?;
            if !self.is_live(owner) {
                return Some(owner);
            }
        }
    }

    /// The freed blocks of the graphs that have just gone. Another graph may still hold some.
    pub(crate) fn take_released(&mut self) -> BlockStack {
        std::mem::take(&mut self.released)
    }

    /// Keeps a freed block that a live graph holds.
    pub(crate) fn keep(&mut self, records: &Records, block: OwnedBlock, is_temporary: bool) {
        let first = records.table().uses(block.id()).graphs().and_then(|it| self.position(it.0));
        let stack = match first.map(|position| &mut self.live[position]) {
            Some(graph) if is_temporary => &mut graph.temporaries,
            Some(graph) => &mut graph.freed,
            None => &mut self.orphans,
        };
        stack.push(records, block);
    }

    /// Gives back one of a graph's freed temporaries, if any `suits`.
    pub(crate) fn take_temporary(
        &mut self,
        records: &Records,
        id: GraphId,
        suits: impl Fn(BlockId) -> bool,
    ) -> Option<OwnedBlock> {
        let (position, mut others) = (self.position(id)?, BlockStack::default());
        let temporaries = &mut self.live[position].temporaries;
        let found = loop {
            match temporaries.pop(records) {
                Some(block) if !suits(block.id()) => others.push(records, block),
                found => break found,
            }
        };
        temporaries.append(records, others);
        found
    }

    pub(crate) fn holds_freed_blocks(&self) -> bool {
        self.stacks().any(|stack| !stack.is_empty())
    }

    /// The lists of the freed blocks that it keeps.
    pub(crate) fn stacks(&self) -> impl Iterator<Item = &BlockStack> {
        self.live.iter().flat_map(|it| [&it.temporaries, &it.freed]).chain([&self.orphans])
    }

    /// Whose scratch memory a live graph uses.
    pub(crate) fn owner(&self, id: GraphId) -> Option<ScratchOwner> {
        self.position(id).map(|position| self.live[position].owner)
    }

    /// Has a graph hold a block. The block names its first graph itself, so that allocating during
    /// a capture needs no list. Any later graph lists the block.
    pub(crate) fn hold(&mut self, id: GraphId, block: BlockId, uses: &Uses) {
        let Some(position) = self.position(id) else { return };
        match uses.graphs().filter(|_| self.holds(uses)) {
            Some((first, last, _)) if first == id || last == id => return,
            Some(_) => self.live[position].later_blocks.push(block),
            None => uses.clear_graphs(),
        }
        uses.add_graph(id);
    }

    /// Whether any live graph uses a block.
    pub(crate) fn holds(&self, uses: &Uses) -> bool {
        uses.graphs().is_some_and(|(first, _, later)| later > 0 || self.position(first).is_some())
    }

    /// The one graph that has used a block, if it is live, and whose scratch that graph uses.
    pub(crate) fn only_user(&self, uses: &Uses) -> Option<(GraphId, ScratchOwner)> {
        let (first, ..) = uses.graphs().filter(|(first, last, _)| first == last)?;
        Some((first, self.owner(first)?))
    }

    /// Whether scratch memory must be kept for this owner.
    pub(crate) fn is_live(&self, owner: ScratchOwner) -> bool {
        match owner {
            ScratchOwner::Graph(id) => self.position(id).is_some(),
            ScratchOwner::Group { .. } => self.live.iter().rev().any(|graph| graph.owner == owner),
        }
    }
}
