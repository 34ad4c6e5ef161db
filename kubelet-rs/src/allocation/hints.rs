//! The topology manager's choice: the NUMA nodes on which all of a request's resources can be had.
//!
//! Upstream tries every combination of every resource's hints, which for three resources on eight nodes is 16 million.
//! Its comparison is a total order, so the same winner can be found without them.

use std::collections::BTreeSet;
use std::ops::BitAnd;

use super::numa_set::NumaSet;
use super::topology::Topology;
use crate::config::TopologyPolicy;

/// The sets of NUMA nodes that could give one resource.
pub(super) struct Hints<'a> {
    /// The nodes that the sets are drawn from.
    pub(super) nodes: NumaSet,
    /// The fewest nodes that would do on an empty machine. Sets of this size are preferred.
    pub(super) preferred_size: usize,
    pub(super) fits: Box<dyn Fn(NumaSet) -> bool + 'a>,
}

impl<'a> Hints<'a> {
    /// `could_fit` goes by all that the nodes have, and `fits` by what is free.
    pub(super) fn new(
        nodes: NumaSet,
        could_fit: impl Fn(NumaSet) -> bool,
        fits: impl Fn(NumaSet) -> bool + 'a,
    ) -> Self {
        let smallest = could_fit(nodes).then(|| nodes.subsets().find(|set| could_fit(*set)));
        Self {
            nodes,
            preferred_size: smallest.flatten().unwrap_or(nodes).len(),
            fits: Box::new(fits),
        }
    }

    /// From the smallest to the largest.
    pub(super) fn all(&self) -> impl Iterator<Item = NumaSet> {
        self.nodes.subsets().filter(|set| (self.fits)(*set))
    }

    fn prefers(&self, set: NumaSet) -> bool {
        set.len() == self.preferred_size && set.is_subset(self.nodes) && (self.fits)(set)
    }
}

/// Where a container's resources should come from. Upstream's `TopologyHint`.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub(super) struct Affinity {
    /// `None` means anywhere.
    pub(super) nodes: Option<NumaSet>,
    pub(super) is_preferred: bool,
}

/// Returns `None` if the policy rejects the request.
pub(super) fn merge(
    topology: &Topology,
    policy: TopologyPolicy,
    prefer_closest: bool,
    resources: &[Hints<'_>],
) -> Option<Affinity> {
    let all_nodes = topology.all_nodes();
    let by_distance = prefer_closest && policy != TopologyPolicy::SingleNumaNode;
    let tie_break = |set: NumaSet| (by_distance.then(|| topology.total_distance(set)), set);
    let preferred = match resources.first() {
        None => Some(all_nodes),
        Some(first) if policy == TopologyPolicy::SingleNumaNode && first.preferred_size > 1 => None,
        Some(first) => (first.nodes.subsets_of_size(first.preferred_size))
            .filter(|set| resources.iter().all(|hints| hints.prefers(*set)))
            .min_by_key(|set| tie_break(*set)),
    };
    let nodes = match policy {
        TopologyPolicy::None => return Some(Affinity::default()),
        TopologyPolicy::SingleNumaNode => Some(preferred?).filter(|set| *set != all_nodes),
        TopologyPolicy::Restricted => Some(preferred?),
        TopologyPolicy::BestEffort => preferred
            .or_else(|| best_intersection(all_nodes, resources, tie_break))
            .or(Some(all_nodes)),
    };
    Some(Affinity {
        nodes,
        is_preferred: preferred.is_some(),
    })
}

/// The best set that is the intersection of one hint for each resource. A resource with no hints has no say.
///
/// The best size is the most that any one resource needs, then the nearest below that, and then the nearest above.
fn best_intersection<K: Ord>(
    all_nodes: NumaSet,
    resources: &[Hints<'_>],
    tie_break: impl Fn(NumaSet) -> K,
) -> Option<NumaSet> {
    let mut lists: Vec<Vec<_>> = resources.iter().map(|one| one.all().collect()).collect();
    lists.retain(|hints| !hints.is_empty());
    let target_size = lists.iter().map(|hints| hints[0].len()).max()?;
    let in_any = |hints: &Vec<NumaSet>| hints.iter().flat_map(|hint| hint.nodes()).collect();
    let nodes = lists.iter().map(in_any).fold(all_nodes, BitAnd::bitand);
    let mut sizes = (1..=target_size).rev().chain(target_size + 1..=nodes.len());
    sizes.find_map(|size| {
        let mut sets: Vec<_> = nodes.subsets_of_size(size).collect();
        sets.sort_by_cached_key(|set| tie_break(*set));
        sets.into_iter()
            .find(|set| is_intersection(*set, all_nodes, &lists))
    })
}

fn is_intersection(wanted: NumaSet, all_nodes: NumaSet, lists: &[Vec<NumaSet>]) -> bool {
    let includes_it = |hint: &NumaSet| wanted.is_subset(*hint);
    if !lists.iter().all(|hints| hints.iter().any(includes_it)) {
        return false;
    }
    let mut reached = BTreeSet::from([all_nodes]);
    for hints in lists {
        let mut narrowed = BTreeSet::new();
        for hint in hints.iter().copied().filter(includes_it) {
            narrowed.extend(reached.iter().map(|set| *set & hint));
            // Each later resource has a hint that leaves it as it is.
            if narrowed.contains(&wanted) {
                return true;
            }
        }
        reached = narrowed;
    }
    false
}
