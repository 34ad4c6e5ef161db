//! Differences between the desired rules and those in the kernel, which `proxy-rs verify` reports.

use std::collections::BTreeMap;
use std::fmt;

pub(crate) struct Difference {
    /// The chain, set or map.
    pub location: String,
    /// The rule or element.
    pub entry: String,
    pub kind: DifferenceKind,
}

#[derive(Clone, Copy)]
pub(crate) enum DifferenceKind {
    Missing,
    Changed,
    Unexpected,
}

impl fmt::Display for DifferenceKind {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::Missing => "is missing",
            Self::Changed => "has changed",
            Self::Unexpected => "should not be there",
        })
    }
}

/// Keyed by location and entry.
type Entries<T> = BTreeMap<(String, String), T>;

impl Difference {
    pub(super) fn between<T>(
        desired: Entries<T>,
        mut actual: Entries<T>,
        is_equal: impl Fn(&T, &T) -> bool,
    ) -> Vec<Self> {
        let difference = |(location, entry), kind| Self {
            location,
            entry,
            kind,
        };
        let mut differences = Vec::new();
        for (key, value) in desired {
            match actual.remove(&key) {
                None => differences.push(difference(key, DifferenceKind::Missing)),
                Some(other) if !is_equal(&value, &other) => {
                    differences.push(difference(key, DifferenceKind::Changed))
                }
                Some(_) => {}
            }
        }
        differences.extend(
            actual
                .into_keys()
                .map(|key| difference(key, DifferenceKind::Unexpected)),
        );
        differences
    }
}
