//! Finds when PyTorch's private pools, which are those of graphs and of `MemPool`s, got their segments.
//!
//! Before PyTorch 2.12 an entry does not name its pool, and an ordinary segment may have had the same
//! addresses earlier. So the history is undone from its end, where `segments` does name them. A segment
//! that is gone by then is taken for private if its stream had captured, which errs on the large side.

use std::collections::BTreeMap;
use std::ops::Range;

use super::pickle::{Pickle, Value};

/// Whether the pool id under `key` is that of a private pool, if there is one.
pub fn is_private_id(pickle: &Pickle, dict: Value, key: &str) -> Option<bool> {
    let id = pickle.list_of(dict, key)?;
    Some(id.iter().take(2).any(|part| matches!(part, Value::Integer(1..))))
}

/// Whether an entry is of a private pool, if it says. Those from cupool's allocator always do.
pub fn names_private_pool(pickle: &Pickle, entry: Value) -> Option<bool> {
    match pickle.text_of(entry, "user_metadata") {
        Some(b"cupool: private pool") => Some(true),
        Some(b"cupool") => Some(false),
        _ => is_private_id(pickle, entry, "pool_id"),
    }
}

/// The index of the first entry that shows a capture beginning, for each stream that has one. That is
/// where PyTorch allocates a few bytes for the state of its random numbers.
pub fn first_captures(pickle: &Pickle, history: &[Value]) -> BTreeMap<u64, usize> {
    const MAX_FRAMES: usize = 100;
    let begins = |&frame: &Value| pickle.text_of(frame, "name") == Some(b"capture_begin");
    let mut firsts = BTreeMap::new();
    for (index, &entry) in history.iter().enumerate() {
        if matches!(pickle.get(entry, "size"), Some(Value::Integer(8)))
            && let Ok(stream) = pickle.integer_of(entry, "stream")
            && pickle.text_of(entry, "action") == Some(b"alloc")
            && pickle
                .list_of(entry, "frames")
                .is_some_and(|it| it.iter().take(MAX_FRAMES).any(begins))
        {
            firsts.entry(stream).or_insert(index);
        }
    }
    firsts
}

/// The ranges that are private at some point of the history, by their starts: each one's end and stream.
#[derive(Default)]
pub struct Private(BTreeMap<u64, (u64, u64)>);

impl Private {
    pub fn insert(&mut self, range: Range<u64>, stream: u64) {
        if !range.is_empty() {
            self.remove(range.clone());
            self.0.insert(range.start, (range.end, stream));
        }
    }

    /// Takes out the parts of `range` that are private, and returns them with their streams.
    pub fn remove(&mut self, range: Range<u64>) -> Vec<(Range<u64>, u64)> {
        let (mut parts, mut below) = (Vec::new(), range.end);
        while let Some((&start, &(end, stream))) = self.0.range(..below).next_back()
            && end.min(range.end) > range.start
        {
            self.0.remove(&start);
            for rest in [start..range.start, range.end..end].into_iter().filter(|it| !it.is_empty())
            {
                self.0.insert(rest.start, (rest.end, stream));
            }
            parts.push((start.max(range.start)..end.min(range.end), stream));
            below = start;
        }
        parts
    }
}
