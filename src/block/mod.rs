//! Blocks: the table of their records, the heaps and lists that link them, and who has used each.
//!
//! A block is a range of addresses with a record. Only this folder turns a number into a record,
//! which it does without a bounds check. An id must therefore stay with the pool that it came from.

mod bare;
mod heap;
mod lists;
mod table;
mod uses;

pub(crate) use self::heap::{BlockHeap, Hole, SLICE, Walk};
pub(crate) use self::lists::{BlockList, BlockQueue, BlockStack};
pub(crate) use self::table::{BlockId, Blocks, OwnedBlock, Record, Records};
pub use self::uses::Access;
pub(crate) use self::uses::{End, Flags, GraphId, Intent, Uses};

/// Every block's size and address is a multiple of this.
pub const ALIGN: u64 = 256;
