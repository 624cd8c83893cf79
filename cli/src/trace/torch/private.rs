//! Finds when PyTorch's private pools, which are those of graphs and of `MemPool`s, got their segments.
//!
//! Before PyTorch 2.12 an entry does not name its pool, and an ordinary segment may have had the same
//! addresses earlier. So the history is undone from its end, where `segments` does name them.

use std::collections::BTreeMap;
use std::ops::Range;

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
