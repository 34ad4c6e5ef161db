//! Things in the kernel that several frontends may need, and that go when the last of them does.

use std::collections::HashMap;
use std::hash::Hash;

pub(super) struct Counted<T>(HashMap<T, u32>);

impl<T> Default for Counted<T> {
    fn default() -> Self {
        Self(HashMap::new())
    }
}

impl<T: Clone + Eq + Hash> Counted<T> {
    /// Gives those that had no user until now, in the order given.
    pub fn acquire(&mut self, needs: impl Iterator<Item = T>) -> Vec<T> {
        let first_use = |need: &T| {
            let users = self.0.entry(need.clone()).or_default();
            *users += 1;
            *users == 1
        };
        needs.filter(first_use).collect()
    }

    /// Gives those that have no user any more, in the order of their last release.
    pub fn release(&mut self, needs: impl Iterator<Item = T>) -> Vec<T> {
        let last_use = |need: &T| {
            let Some(users) = self.0.get_mut(need) else {
                return false;
            };
            *users -= 1;
            *users == 0 && self.0.remove(need).is_some()
        };
        needs.filter(last_use).collect()
    }
}
