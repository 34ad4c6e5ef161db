//! How the kernel departs from what should be there.

use std::collections::BTreeMap;

pub(crate) struct Difference {
    /// A chain, a set or a map.
    pub place: String,
    pub entry: String,
    pub fault: &'static str,
}

/// Keyed by place and entry.
type Entries<T> = BTreeMap<(String, String), T>;

impl Difference {
    pub(super) fn between<T>(
        wanted: Entries<T>,
        mut found: Entries<T>,
        same: impl Fn(&T, &T) -> bool,
    ) -> Vec<Self> {
        let mut faults = Vec::new();
        for (key, value) in wanted {
            match found.remove(&key) {
                None => faults.push((key, "is missing")),
                Some(other) if !same(&value, &other) => faults.push((key, "has changed")),
                Some(_) => {}
            }
        }
        faults.extend(found.into_keys().map(|key| (key, "should not be there")));
        faults
            .into_iter()
            .map(|((place, entry), fault)| Self {
                place,
                entry,
                fault,
            })
            .collect()
    }
}
