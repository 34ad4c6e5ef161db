//! The devices of one resource as the topology manager sees them, and its choice among them.

use std::collections::{BTreeMap, BTreeSet};

use itertools::Itertools;

use super::hints::Hints;
use super::numa_set::NumaSet;

/// By resource name. Only resources whose plugin names NUMA nodes have a pool.
pub(crate) type DevicePools = BTreeMap<String, Vec<PoolDevice>>;

#[derive(Clone, Debug)]
pub(crate) struct PoolDevice {
    pub(crate) id: String,
    pub(crate) nodes: NumaSet,
    /// It is healthy, and no pod has it.
    pub(crate) is_free: bool,
}

/// Devices that are kept for a container until their plugin has been asked. It may prefer others on the same nodes.
#[derive(Clone, Debug, Default, PartialEq)]
pub(crate) struct DeviceReservation {
    pub(crate) container: String,
    pub(crate) resource: String,
    pub(crate) ids: BTreeSet<String>,
    pub(crate) affinity: Option<NumaSet>,
}

/// `reusable` are those of the pod's init containers, which a later container must take first.
pub(super) fn hints<'a>(
    nodes: NumaSet,
    pool: &'a [PoolDevice],
    reusable: &BTreeSet<String>,
    count: usize,
) -> Hints<'a> {
    let reusable = pool.iter().filter(|device| reusable.contains(&device.id));
    let reusable: Vec<_> = reusable.filter(|one| !one.nodes.is_empty()).collect();
    let on = move |set| pool.iter().filter(move |one| one.nodes.intersects(set));
    let fits = move |set| {
        reusable.iter().all(|device| device.nodes.intersects(set))
            && reusable.len() + on(set).filter(|device| device.is_free).count() >= count
    };
    Hints::new(nodes, |set| on(set).count() >= count, fits)
}

/// Takes the reusable devices, then those on the nodes, then those on other nodes, and then those on none.
/// Returns fewer than `count` if no more are free.
pub(super) fn take(
    pool: &mut [PoolDevice],
    reusable: &BTreeSet<String>,
    affinity: Option<NumaSet>,
    count: usize,
) -> BTreeSet<String> {
    let candidates = pool
        .iter_mut()
        .filter(|device| device.is_free || reusable.contains(&device.id));
    let ranked = candidates.sorted_by_key(|device| {
        let is_aligned = affinity.is_none_or(|nodes| device.nodes.intersects(nodes));
        (device.is_free, !is_aligned, device.nodes.is_empty())
    });
    let taken = ranked.take(count).map(|device| {
        device.is_free = false;
        device.id.clone()
    });
    taken.collect()
}
