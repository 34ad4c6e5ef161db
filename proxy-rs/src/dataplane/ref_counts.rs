//! Reference counts for the chains, rules and set elements that several frontends share.

use std::collections::HashMap;
use std::hash::Hash;

pub(super) struct RefCounts<T>(HashMap<T, u32>);

impl<T> Default for RefCounts<T> {
    fn default() -> Self {
        Self(HashMap::new())
    }
}

impl<T: Clone + Eq + Hash> RefCounts<T> {
    /// Adds a reference to each item. Returns the items that had none before, in the order given.
    pub fn acquire(&mut self, items: impl Iterator<Item = T>) -> Vec<T> {
        let is_first_reference = |item: &T| {
            let count = self.0.entry(item.clone()).or_default();
            *count += 1;
            *count == 1
        };
        items.filter(is_first_reference).collect()
    }

    /// Removes a reference from each item. Returns the items that have none left, in the order of their last release.
    pub fn release(&mut self, items: impl Iterator<Item = T>) -> Vec<T> {
        let is_last_reference = |item: &T| {
            let Some(count) = self.0.get_mut(item) else {
                return false;
            };
            *count -= 1;
            *count == 0 && self.0.remove(item).is_some()
        };
        items.filter(is_last_reference).collect()
    }
}
