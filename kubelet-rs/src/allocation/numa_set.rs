//! A set of NUMA nodes. Upstream's `BitMask`.

use std::fmt;
use std::ops::{BitAnd, BitOr};

use itertools::Itertools;
use serde::{Deserialize, Serialize};

/// Sets of one size sort as upstream's masks do.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Deserialize, Serialize)]
#[serde(from = "Vec<u16>", into = "Vec<u16>")]
pub(crate) struct NumaSet(u64);

impl NumaSet {
    /// A node with this ID or a higher one is in no set.
    pub(super) const ID_LIMIT: u16 = 64;

    pub(super) fn of(node: u16) -> Self {
        Self(1_u64.checked_shl(node.into()).unwrap_or(0))
    }

    pub(super) fn len(self) -> usize {
        self.0.count_ones() as usize
    }

    pub(super) fn is_empty(self) -> bool {
        self.0 == 0
    }

    pub(crate) fn intersects(self, other: Self) -> bool {
        self.0 & other.0 != 0
    }

    pub(super) fn is_subset(self, other: Self) -> bool {
        self.0 & !other.0 == 0
    }

    pub(super) fn contains(self, node: u16) -> bool {
        self.intersects(Self::of(node))
    }

    /// In ascending order.
    pub(crate) fn nodes(self) -> impl Iterator<Item = u16> + Clone {
        let mut rest = self.0;
        std::iter::from_fn(move || {
            let lowest = (rest != 0).then_some(rest.trailing_zeros() as u16)?;
            rest &= rest - 1;
            Some(lowest)
        })
    }

    pub(super) fn subsets_of_size(self, size: usize) -> impl Iterator<Item = Self> {
        self.nodes().combinations(size).map(Self::from)
    }

    /// All but the empty one, from the smallest to the largest.
    pub(super) fn subsets(self) -> impl Iterator<Item = Self> {
        (1..=self.len()).flat_map(move |size| self.subsets_of_size(size))
    }
}

impl BitAnd for NumaSet {
    type Output = Self;

    fn bitand(self, other: Self) -> Self {
        Self(self.0 & other.0)
    }
}

impl BitOr for NumaSet {
    type Output = Self;

    fn bitor(self, other: Self) -> Self {
        Self(self.0 | other.0)
    }
}

impl FromIterator<u16> for NumaSet {
    fn from_iter<I: IntoIterator<Item = u16>>(nodes: I) -> Self {
        let sets = nodes.into_iter().map(Self::of);
        sets.fold(Self::default(), BitOr::bitor)
    }
}

impl From<Vec<u16>> for NumaSet {
    fn from(nodes: Vec<u16>) -> Self {
        nodes.into_iter().collect()
    }
}

impl From<NumaSet> for Vec<u16> {
    fn from(set: NumaSet) -> Self {
        set.nodes().collect()
    }
}

/// As in `cpuset.mems`.
impl fmt::Display for NumaSet {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.nodes().format(",").fmt(formatter)
    }
}
