//! The pool's block records, which its lanes draw from one lock-free list.

use std::marker::PhantomData;
use std::ops::Range;
use std::ptr::NonNull;
use std::sync::Arc;

use static_assertions::const_assert;

use super::Uses;
use crate::arena::{Link, Links, List, MAX_NODES, NIL, Node, Nodes};
use crate::error::{Error, NO_HOST_MEMORY};
use crate::sync::{AtomicBool, AtomicU8, Ordering, Table, Word};

/// How many records are brought into use at a time.
const BATCH: u32 = if cfg!(loom) { 4 } else { 512 };

/// An index counts in steps of eight bytes, since x86 can scale by that within an address.
const STEP_BYTES: usize = 8;
const STEPS_PER_RECORD: u32 = (size_of::<Record>() / STEP_BYTES) as u32;

/// Names a block's record.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct BlockId(pub(super) u32);

impl BlockId {
    /// The record that every empty buffer names. It is on no list and in no heap.
    pub(crate) const EMPTY: Self = Self(0);
}

/// Sole ownership of a block that is not free. It passes from the heap to a buffer, through lists
/// and the quarantine, and back. It cannot be copied, so no block is handed out or freed twice.
#[must_use = "the block is lost unless it is freed"]
pub(crate) struct OwnedBlock(pub(super) BlockId);

impl OwnedBlock {
    /// # Safety
    /// The block was owned by a value that has been given up without freeing it.
    #[inline(always)]
    pub(crate) unsafe fn from_id(id: BlockId) -> Self {
        Self(id)
    }

    #[inline(always)]
    pub(crate) fn id(&self) -> BlockId {
        self.0
    }
}

/// All that the warm path needs of a block, in one cache line.
#[derive(Default)]
#[repr(C, align(64))]
pub(crate) struct Record {
    /// Belongs to whoever has claimed the block's heap. While the block is owned its range does not
    /// change, and anybody may read that. Only a growable block's does: under the pool's lock, and
    /// while its buffer is borrowed mutably.
    node: Node,
    /// Chains the record on the pool's free list, or the block on a list of its lane.
    link: Link,
    /// [`TRACKED`] and [`ON_LARGE_PAGES`]. They share a byte, so that the warm free tests both at once.
    marks: AtomicU8,
    has_eager_use: AtomicBool,
    is_in_small_heap: AtomicBool,
    requested_bytes: Word,
    label: Word,
}

const TRACKED: u8 = 1;
const ON_LARGE_PAGES: u8 = 2;

const_assert!(cfg!(loom) || size_of::<Record>() == 64);

// SAFETY: only `node` is not `Sync`, and its rule is stated on the field.
unsafe impl Sync for Record {}

impl Record {
    #[inline(always)]
    pub(crate) fn range(&self) -> Range<u64> {
        self.node.start()..self.node.end()
    }

    #[inline(always)]
    pub(crate) fn bytes(&self) -> u64 {
        self.node.bytes()
    }

    /// Describes the buffer that the block is about to become.
    #[inline(always)]
    pub(crate) fn begin(&self, requested_bytes: u64, label: u64) {
        self.requested_bytes.set(requested_bytes);
        self.label.set(label);
        // Relaxed: see `has_eager_use`.
        self.has_eager_use.store(false, Ordering::Relaxed);
    }

    #[inline(always)]
    pub(crate) fn requested_bytes(&self) -> u64 {
        self.requested_bytes.get()
    }

    pub(crate) fn set_requested_bytes(&self, bytes: u64) {
        self.requested_bytes.set(bytes);
    }

    pub(crate) fn label(&self) -> u64 {
        self.label.get()
    }

    pub(crate) fn set_label(&self, label: u64) {
        self.label.set(label);
    }

    /// Whether the block's [`Uses`] are kept, so that it passes through the quarantine when it is freed.
    /// If not, only its lane's stream has used it.
    #[inline(always)]
    pub(crate) fn is_tracked(&self) -> bool {
        self.marks() & TRACKED != 0
    }

    #[inline]
    pub(crate) fn set_tracked(&self, is_tracked: bool) {
        self.set_mark(TRACKED, is_tracked);
    }

    /// Whether the block has large pages to itself, so that it goes on its lane's shelf when it is freed.
    #[inline]
    pub(crate) fn is_on_large_pages(&self) -> bool {
        self.marks() & ON_LARGE_PAGES != 0
    }

    /// The caller has the block to itself.
    pub(crate) fn set_on_large_pages(&self, is_on_large_pages: bool) {
        self.set_mark(ON_LARGE_PAGES, is_on_large_pages);
    }

    /// As `set_on_large_pages`, for a live block whose lane's claim the caller holds. Another thread's `set_tracked`
    /// at the same moment can overwrite the mark. That is safe: the block is then freed into its heap and not onto the shelf.
    pub(crate) fn note_large_pages(&self) {
        // Relaxed: the claim orders it before the block's merge. One step, so that it cannot undo the other mark.
        self.marks.fetch_or(ON_LARGE_PAGES, Ordering::Relaxed);
    }

    /// Whether a free may put the block straight into its heap.
    #[inline(always)]
    pub(crate) fn is_unmarked(&self) -> bool {
        self.marks() == 0
    }

    #[inline(always)]
    fn marks(&self) -> u8 {
        // Acquire: pairs with `set_mark`, so a second reader sees the uses that the first began.
        self.marks.load(Ordering::Acquire)
    }

    /// Only readers that begin to track a block do this at the same time, and they all store the same
    /// value. So a load and a store lose no mark.
    #[inline]
    fn set_mark(&self, mark: u8, is_set: bool) {
        let marks = if is_set { self.marks() | mark } else { self.marks() & !mark };
        // Release: pairs with `marks`.
        self.marks.store(marks, Ordering::Release);
    }

    /// Which of its lane's two heaps the record belongs to. A heap sets this when it takes the record as
    /// a spare, so an allocation writes nothing for it.
    #[inline(always)]
    pub(crate) fn is_in_small_heap(&self) -> bool {
        // Relaxed: it is written and read under the lane's claim, which orders both.
        self.is_in_small_heap.load(Ordering::Relaxed)
    }

    pub(super) fn set_in_small_heap(&self, is_in_small_heap: bool) {
        // Relaxed: see `is_in_small_heap`.
        self.is_in_small_heap.store(is_in_small_heap, Ordering::Relaxed);
    }

    /// Whether the block has been used outside a capture, and so may hold a value to keep.
    pub(crate) fn has_eager_use(&self) -> bool {
        // Relaxed: the buffer's borrows order this, and after its drop the lane's claim or list does.
        self.has_eager_use.load(Ordering::Relaxed)
    }

    #[inline(always)]
    pub(crate) fn note_eager_use(&self) {
        // Relaxed: see `has_eager_use`.
        self.has_eager_use.store(true, Ordering::Relaxed);
    }
}

/// The records, by the bare indices that heaps and lists link them with. A copy lives no longer
/// than the borrow of the table that it came from.
#[derive(Clone, Copy)]
pub(super) struct Indexed(NonNull<Record>);

// SAFETY: it only lends records, which are `Sync`.
unsafe impl Send for Indexed {}
// SAFETY: as for `Send`.
unsafe impl Sync for Indexed {}

impl Indexed {
    #[inline(always)]
    fn get(&self, index: u32) -> &Record {
        debug_assert_ne!(index, NIL);
        // SAFETY: heaps and lists hold only indices from `Blocks`, which writes each record first.
        unsafe { self.0.byte_add(index as usize * STEP_BYTES).as_ref() }
    }
}

impl Nodes for Indexed {
    #[inline(always)]
    fn node(&self, index: u32) -> &Node {
        #[cfg(stepped)]
        crate::sync::step();
        &self.get(index).node
    }
}

impl Links for Indexed {
    #[inline(always)]
    fn link(&self, index: u32) -> &Link {
        &self.get(index).link
    }
}

/// The records' links, by value. Unlike a reference into a lane, it may be held while another
/// thread frees that lane, as long as it is not used.
#[derive(Clone, Copy)]
pub(crate) struct BlockLinks<'a>(Indexed, PhantomData<&'a Records>);

impl BlockLinks<'_> {
    #[inline]
    pub(super) fn indexed(&self) -> &Indexed {
        &self.0
    }
}

/// A hold on the table that finds a record with one load.
#[derive(Clone)]
pub(crate) struct Records {
    indexed: Indexed,
    blocks: Arc<Blocks>,
}

impl Records {
    pub(crate) fn new(blocks: &Arc<Blocks>) -> Self {
        Self { indexed: blocks.indexed(), blocks: blocks.clone() }
    }

    #[inline(always)]
    pub(super) fn indexed(&self) -> &Indexed {
        &self.indexed
    }

    #[inline(always)]
    pub(crate) fn get(&self, id: BlockId) -> &Record {
        self.indexed.get(id.0)
    }

    #[inline]
    pub(crate) fn links(&self) -> BlockLinks<'_> {
        BlockLinks(self.indexed, PhantomData)
    }

    #[inline]
    pub(crate) fn table(&self) -> &Blocks {
        &self.blocks
    }
}

pub(crate) struct Blocks {
    records: Table<Record>,
    uses: Table<Uses>,
    free: List,
    /// How many records are off the free list, for statistics.
    taken: Word,
    /// How many of those are of blocks that are in no heap.
    apart: Word,
    /// The most hashes, less one, that any bare block has needed to find a place in the index.
    last_bare_round: Word,
}

impl Blocks {
    pub(crate) fn new(capacity: u32) -> Result<Self, Error> {
        let count = (capacity + 1).min(MAX_NODES / STEPS_PER_RECORD);
        let tables = Table::new(count).zip(Table::new(count));
        let (records, uses) = tables.ok_or(NO_HOST_MEMORY)?;
        let (taken, apart, last_bare_round) = Default::default();
        let blocks = Self { records, uses, free: List::new(), taken, apart, last_bare_round };
        blocks.append(1);
        // Being tracked keeps an empty buffer off the warm path.
        blocks.record(BlockId::EMPTY).set_tracked(true);
        Ok(blocks)
    }

    fn indexed(&self) -> Indexed {
        Indexed(self.records.first())
    }

    #[inline]
    pub(crate) fn record(&self, id: BlockId) -> &Record {
        &self.records.entries()[(id.0 / STEPS_PER_RECORD) as usize]
    }

    #[inline]
    pub(crate) fn uses(&self, id: BlockId) -> &Uses {
        &self.uses.entries()[(id.0 / STEPS_PER_RECORD) as usize]
    }

    pub(super) fn all_uses(&self) -> &[Uses] {
        self.uses.entries()
    }

    pub(super) fn last_bare_round(&self) -> &Word {
        &self.last_bare_round
    }

    /// Forgets a block's uses and flags, so that it is tracked no longer.
    #[inline]
    pub(crate) fn untrack(&self, id: BlockId) {
        self.uses(id).clear();
        self.record(id).set_tracked(false);
    }

    /// Every record that has ever been in use.
    pub(crate) fn ids(&self) -> impl Iterator<Item = BlockId> + use<> {
        (0..self.uses.entries().len() as u32).map(|number| BlockId(number * STEPS_PER_RECORD))
    }

    pub(crate) fn taken(&self) -> u64 {
        self.taken.get()
    }

    /// Whether any block was in no heap a moment ago.
    pub(crate) fn has_any_apart(&self) -> bool {
        self.apart.get() > 0
    }

    fn append(&self, count: u32) -> Range<u32> {
        self.records.append(count, |_| Record::default());
        self.uses.append(count, |_| Uses::default())
    }

    /// Takes a free record. With `may_block` it brings more into use if need be, and otherwise it is lock-free.
    pub(super) fn take_index(&self, may_block: bool) -> Option<u32> {
        loop {
            if let Some(index) = self.free.pop(&self.indexed()) {
                self.taken.add(1);
                return Some(index);
            }
            let numbers = if may_block { self.append(BATCH) } else { 0..0 };
            let mut fresh = numbers.map(|number| number * STEPS_PER_RECORD);
            let first = fresh.next()?;
            let last = fresh.fold(first, |previous, index| {
                self.indexed().link(previous).set(index);
                index
            });
            self.free.push_chain(&self.indexed(), first, last);
        }
    }

    pub(super) fn return_index(&self, index: u32) {
        self.taken.subtract(1);
        self.free.push(&self.indexed(), index);
    }

    /// A block that is in no heap, with no addresses yet: a dedicated one, or a view.
    pub(crate) fn take_apart(&self) -> Option<OwnedBlock> {
        let block = OwnedBlock(BlockId(self.take_index(true)?));
        self.set_range_apart(block.0, 0..0);
        self.record(block.0).set_in_small_heap(false);
        self.apart.add(1);
        Some(block)
    }

    pub(crate) fn set_range_apart(&self, block: BlockId, range: Range<u64>) {
        self.record(block).node.set_range(range.start, range.end - range.start);
        self.uses(block).set_bytes_apart(range.end - range.start);
    }

    pub(crate) fn return_apart(&self, block: OwnedBlock) {
        self.apart.subtract(1);
        self.return_index(block.0.0);
    }
}
