//! What a sleeping pool remembers for its wake.

use std::ops::Range;

use super::Backup;
use crate::backing::{Memory, Ranges};

#[derive(Default)]
pub(crate) struct Sleep {
    /// This is `None` while the pool is awake, and while a call is putting it to sleep or waking it.
    pub(crate) contents: Option<Contents>,
    /// Such a call takes the backup too, and leaves an empty one here meanwhile.
    pub(crate) backup: Backup,
    /// Whether the pages are being copied, or are away. The pool must then not touch them itself.
    pub(crate) is_surveyed: bool,
    /// Whether the pool fell asleep with its whole family, and so wakes with the family too.
    pub(crate) is_with_family: bool,
}

/// What has become of a sleeping pool's contents.
#[derive(Clone, Copy, Default, PartialEq, Eq)]
pub(crate) enum Fate {
    /// Only the pages have them. That is so only while a sleep is beginning, or a wake is ending.
    #[default]
    InPlace,
    /// The backup has a place for them all, and a page goes only once its copies have finished.
    Saved,
    /// They read as zeros after the wake.
    Discarded,
}

#[derive(Default)]
pub(crate) struct Contents {
    /// The pool's memory, without its children's.
    pub(crate) own: Ranges,
    /// The parts of `own` that may be in use.
    pub(crate) used: Ranges,
    /// The memory of the lanes' small heaps.
    pub(crate) small: Ranges,
    /// The pages that have been unmapped, or may have been. The other pages still have their contents.
    pub(crate) evicted: Ranges,
    pub(crate) fate: Fate,
}

impl Contents {
    /// Cuts the pages inside `ranges` into steps, in the order in which they are saved and loaded. That is the order of
    /// their addresses, except that the steps with small blocks come first. A model's norms and biases are small blocks,
    /// and its first layer could not run while those were still to come.
    pub(crate) fn steps(&self, memory: &Memory, ranges: &Ranges) -> Vec<Range<u64>> {
        let mut steps = memory.steps(ranges);
        steps.sort_by_key(|step| self.small.overlapping(step).is_empty());
        steps
    }
}
