//! The owned graphs that use one block, and the streams' uses of the block that their launches must follow.
//!
//! A server may have thousands of graphs that read one input. At each step it writes that input, and
//! launches one of the graphs. Neither the write nor the launch may visit all the graphs, and a launch
//! may not visit all of its blocks either. So a stream leaves a *note* of its use with the block, and
//! *alerts* only the graphs that have no unread note there. A launch reads the notes of the blocks that
//! have alerted its graph, and those blocks then alert the graph at their next use.
//!
//! | step | graphs that the write visits | blocks that the launch visits |
//! |---|---|---|
//! | write, and launch A | A, B and C, since none has been alerted yet | the input |
//! | write, and launch C | A | the input |
//! | write, and launch C | C | the input |

use std::collections::BTreeMap;
use std::thread::{self, ThreadId};

use arrayvec::ArrayVec;

use crate::block::{Access, GraphId};
use crate::stream::{Fence, StreamId};

/// The notes that one block has room for. A stream needs one for each way in which it uses the block.
const MAX_NOTES: usize = 8;

pub(super) fn conflict(one: Access, other: Access) -> bool {
    one == Access::Write || other == Access::Write
}

/// A stream's use of a block outside any graph.
#[derive(Clone, Copy)]
pub(super) enum StreamUse {
    /// A use by raw address, whose work may not be queued yet. It has no stream if the pool cannot fence that.
    Open { stream: Option<StreamId>, thread: ThreadId },
    /// A use whose work is queued in front of this fence.
    Ended(Fence),
}

impl StreamUse {
    pub(super) fn open(stream: Option<StreamId>) -> Self {
        Self::Open { stream, thread: thread::current().id() }
    }
}

/// The latest of one stream's uses of a block that have the same access, and are all open or all ended.
/// A launch that follows the latest follows them all.
struct Note {
    access: Access,
    latest: StreamUse,
    /// The place of `latest` among the block's uses, which are counted from one.
    number: u64,
    /// For open uses: the last one that another thread made than the thread of `latest`, and its place.
    on_other_thread: Option<(StreamUse, u64)>,
}

impl Note {
    /// Takes in the use with this number, and says whether it is of this note's kind.
    fn absorb(&mut self, access: Access, mut next: StreamUse, number: u64) -> bool {
        use StreamUse::{Ended, Open};
        match (self.latest, &mut next) {
            _ if access != self.access => return false,
            (Open { stream, thread }, Open { stream: same, thread: now }) if stream == *same => {
                if thread != *now {
                    self.on_other_thread = Some((self.latest, self.number));
                }
            }
            // Two threads may note their ends in the opposite order to their ticks.
            (Ended(old), Ended(end)) if old.stream == end.stream => {
                end.tick = end.tick.max(old.tick)
            }
            _ => return false,
        }
        (self.latest, self.number) = (next, number);
        true
    }

    /// The uses that are new to a graph with this access, which has read up to the use numbered `read`.
    fn unread(&self, access: Access, read: u64) -> impl Iterator<Item = StreamUse> {
        let uses = self.on_other_thread.into_iter().chain([(self.latest, self.number)]);
        uses.filter(move |&(_, number)| number > read && conflict(access, self.access))
            .map(|it| it.0)
    }
}

/// Where a graph stands with a block's notes.
#[derive(Clone, Copy)]
enum Standing {
    /// No note is new to the graph, which is at this place in its group's `current`.
    Current(usize),
    /// The graph has been alerted, and the notes after this number are new to it.
    Alerted(u64),
}

/// The graphs that have one kind of access to a block.
///
/// If a graph's last launch may be unfinished, then the graph is in `current`, or `launched` has a
/// graph whose last launch ends no sooner. A launch keeps this true by reading its graph's notes.
#[derive(Default)]
struct Group {
    graphs: BTreeMap<GraphId, Standing>,
    current: Vec<GraphId>,
    launched: Vec<GraphId>,
}

impl Group {
    fn insert(&mut self, id: GraphId, standing: Standing) {
        match standing {
            Standing::Current(_) => self.make_current(id),
            Standing::Alerted(_) => _ = self.graphs.insert(id, standing),
        }
        // Growing a buffer is a use of it, and may make no host allocation. While `alert` runs, a graph
        // may be in `launched` twice.
        self.current.reserve(self.graphs.len() - self.current.len());
        self.launched.reserve(2 * self.graphs.len() - self.launched.len());
    }

    fn make_current(&mut self, id: GraphId) {
        self.graphs.insert(id, Standing::Current(self.current.len()));
        self.current.push(id);
    }

    fn remove(&mut self, id: GraphId) -> Option<Standing> {
        let standing = self.graphs.remove(&id)?;
        if let Standing::Current(place) = standing {
            self.current.swap_remove(place);
            if let Some(&moved) = self.current.get(place) {
                self.graphs.insert(moved, Standing::Current(place));
            }
        }
        self.launched.retain(|&other| other != id);
        Some(standing)
    }
}

/// What a block needs from the record of the graphs themselves.
pub(super) trait Launchers {
    /// Has a graph's next launch call [`Users::read_notes`] on the block.
    fn alert(&mut self, id: GraphId);
    /// Has a graph's next launch follow a use.
    fn follow(&mut self, id: GraphId, stream_use: StreamUse);
    /// Keeps as few of these graphs as it can, such that a wait for their last launches covers all.
    fn keep_last_launched(&self, graphs: &mut Vec<GraphId>);
}

/// The graphs that use one block. If any writes it, they are all in one chain.
#[derive(Default)]
pub(super) struct Users {
    readers: Group,
    writers: Group,
    /// Whether any graph has written the block. That graph may be gone.
    pub(super) is_written: bool,
    notes: ArrayVec<Note, MAX_NOTES>,
    last_number: u64,
}

impl Users {
    pub(super) fn is_empty(&self) -> bool {
        self.readers.graphs.is_empty() && self.writers.graphs.is_empty()
    }

    fn groups(&self) -> [(Access, &Group); 2] {
        [(Access::Write, &self.writers), (Access::Read, &self.readers)]
    }

    fn groups_in_conflict(&self, access: Access) -> impl Iterator<Item = &Group> {
        self.groups()
            .into_iter()
            .filter(move |&(theirs, _)| conflict(access, theirs))
            .map(|it| it.1)
    }

    pub(super) fn access_of(&self, id: GraphId) -> Option<Access> {
        self.groups().into_iter().find(|(_, group)| group.graphs.contains_key(&id)).map(|it| it.0)
    }

    /// The graphs for which an access conflicts.
    pub(super) fn conflicting(&self, access: Access) -> impl Iterator<Item = GraphId> {
        self.groups_in_conflict(access).flat_map(|group| group.graphs.keys().copied())
    }

    /// Adds a use by a graph that is being captured, and so has never been launched. The caller has
    /// that graph follow the streams' uses so far.
    pub(super) fn add(&mut self, id: GraphId, access: Access) {
        self.is_written |= access == Access::Write;
        match (self.access_of(id), access) {
            (Some(Access::Write), _) | (Some(Access::Read), Access::Read) => {}
            (None, Access::Read) => self.readers.insert(id, Standing::Current(0)),
            (_, Access::Write) => {
                let standing = self.readers.remove(id).unwrap_or(Standing::Current(0));
                self.writers.insert(id, standing);
            }
        }
    }

    /// Forgets a graph whose last launch has finished.
    pub(super) fn remove(&mut self, id: GraphId) {
        self.readers.remove(id);
        self.writers.remove(id);
    }

    /// Alerts the graphs for which an access conflicts, except for those that are alerted already.
    fn alert(&mut self, access: Access, launchers: &mut dyn Launchers) {
        let readers = (access == Access::Write).then_some(&mut self.readers);
        for Group { graphs, current, launched } in readers.into_iter().chain([&mut self.writers]) {
            for &id in &*current {
                graphs.insert(id, Standing::Alerted(self.last_number));
                launchers.alert(id);
            }
            launched.append(current);
            launchers.keep_last_launched(launched);
        }
    }

    /// The graphs whose last launches an access must wait for. That covers all launches that conflict with it.
    pub(super) fn launched(
        &mut self,
        access: Access,
        launchers: &mut dyn Launchers,
    ) -> impl Iterator<Item = GraphId> + use<'_> {
        self.alert(access, launchers);
        self.groups_in_conflict(access).flat_map(|group| group.launched.iter().copied())
    }

    /// Has the next launch of each graph that conflicts with a stream's use follow that use.
    pub(super) fn note(&mut self, access: Access, next: StreamUse, launchers: &mut dyn Launchers) {
        self.alert(access, launchers);
        self.last_number += 1;
        let number = self.last_number;
        if !self.notes.iter_mut().any(|note| note.absorb(access, next, number)) {
            if self.notes.is_full() {
                self.deliver_notes(launchers);
            }
            self.notes.push(Note { access, latest: next, number, on_other_thread: None });
        }
    }

    /// Hands all notes to the graphs that have yet to read them, and forgets them. This does visit every graph.
    pub(super) fn deliver_notes(&mut self, launchers: &mut dyn Launchers) {
        for (access, group) in self.groups() {
            for (&id, &standing) in &group.graphs {
                let Standing::Alerted(read) = standing else { continue };
                let unread = self.notes.iter().flat_map(|note| note.unread(access, read));
                unread.for_each(|stream_use| launchers.follow(id, stream_use));
            }
        }
        self.notes.clear();
    }

    /// Shows `follow` the uses that are new to a graph which is about to be launched.
    pub(super) fn read_notes(&mut self, id: GraphId, mut follow: impl FnMut(StreamUse)) {
        for (access, group) in
            [(Access::Write, &mut self.writers), (Access::Read, &mut self.readers)]
        {
            if let Some(&Standing::Alerted(read)) = group.graphs.get(&id) {
                self.notes.iter().flat_map(|note| note.unread(access, read)).for_each(&mut follow);
                group.make_current(id);
            }
        }
    }
}
