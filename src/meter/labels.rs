//! Names for allocations.

use std::collections::BTreeMap;
use std::hash::{BuildHasher, BuildHasherDefault, DefaultHasher};

use crate::error::Name;

/// A name for allocations, from [`Pool::label`](crate::Pool::label). It serves that pool's whole
/// family. Any other pool shows it only if it has been given the same name. The default is no label.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
pub struct Label(pub(crate) u64);

/// A label is the hash of its name, so that another pool's label is never taken for one of these.
#[derive(Default)]
pub(crate) struct Labels {
    /// Each name, and working storage for adding up its bytes without allocating.
    entries: BTreeMap<u64, (String, u64)>,
}

impl Labels {
    pub(crate) fn intern(&mut self, name: &str) -> Label {
        let label = BuildHasherDefault::<DefaultHasher>::new().hash_one(name).max(1);
        self.entries.entry(label).or_insert_with(|| (name.into(), 0));
        Label(label)
    }

    pub(crate) fn name(&self, label: u64) -> Option<&str> {
        self.entries.get(&label).map(|(name, _)| name.as_str())
    }

    pub(crate) fn short_name(&self, label: u64) -> Name {
        Name::new(self.name(label).unwrap_or_default())
    }

    /// The label with the most bytes, of those that `walk` passes to its argument.
    pub(crate) fn largest(
        &mut self,
        walk: impl FnOnce(&mut dyn FnMut(u64, u64)),
    ) -> Option<(&str, u64)> {
        self.entries.values().next()?;
        self.entries.values_mut().for_each(|(_, total)| *total = 0);
        walk(&mut |label, bytes| {
            _ = self.entries.get_mut(&label).map(|(_, total)| *total += bytes)
        });
        self.entries.values().map(|(name, total)| (name.as_str(), *total)).max_by_key(|it| it.1)
    }
}
