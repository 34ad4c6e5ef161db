//! Chooses a number of CPUs from those that are free, as upstream's `takeByTopology` does.
//!
//! Whole NUMA nodes, sockets and cores go first. The rest comes from wherever the fewest CPUs are free, which keeps
//! large units whole for later pods.

use std::collections::{BTreeMap, BTreeSet};

use itertools::Itertools;

use super::numa_set::NumaSet;
use super::topology::{Cpu, Cpus, Topology};
use crate::config::CpuManagerOptions;

/// Returns `None` if too few are free.
pub(super) fn choose(
    topology: &Topology,
    options: CpuManagerOptions,
    free: &Cpus,
    count: usize,
) -> Option<Cpus> {
    if count > free.len() {
        return None;
    }
    if count == 0 {
        return Some(Cpus::new());
    }
    let group = if options.full_pcpus_only {
        topology.cpus_per_core()
    } else {
        1
    };
    let spread = (options.distribute_across_numa && count.is_multiple_of(group))
        .then(|| distributed(topology, free, count, group));
    let packed = || packed(topology, free, count, options.align_by_uncore_cache);
    Some(spread.flatten().unwrap_or_else(packed))
}

#[derive(Clone, Copy, PartialEq)]
enum Unit {
    Node,
    Socket,
    UncoreCache,
    Core,
}

impl Unit {
    fn of(self, cpu: &Cpu) -> i64 {
        match self {
            Self::Node => cpu.node.into(),
            Self::Socket => cpu.socket,
            Self::UncoreCache => cpu.uncore_cache,
            Self::Core => cpu.core.into(),
        }
    }

    /// How many of the CPUs each unit of this kind has.
    fn sizes(self, cpus: &BTreeMap<u16, Cpu>) -> BTreeMap<i64, usize> {
        let mut sizes = BTreeMap::new();
        for cpu in cpus.values() {
            *sizes.entry(self.of(cpu)).or_default() += 1;
        }
        sizes
    }
}

/// A choice in progress. Upstream's `cpuAccumulator`.
struct Accumulator<'a> {
    topology: &'a Topology,
    /// NUMA nodes and sockets, with the one that contains the other first.
    outer_units: [Unit; 2],
    free: BTreeMap<u16, Cpu>,
    needed: usize,
    chosen: Cpus,
}

impl<'a> Accumulator<'a> {
    fn new(topology: &'a Topology, free: &Cpus, needed: usize) -> Self {
        let count = |unit: Unit| unit.sizes(&topology.cpus).len();
        let known = free
            .iter()
            .filter_map(|id| Some((*id, *topology.cpus.get(id)?)));
        Self {
            topology,
            outer_units: if count(Unit::Socket) >= count(Unit::Node) {
                [Unit::Node, Unit::Socket]
            } else {
                [Unit::Socket, Unit::Node]
            },
            free: known.collect(),
            needed,
            chosen: Cpus::new(),
        }
    }

    /// The units that have a free CPU: in the order of their parents, and then with the fewest free first.
    fn in_order(&self, unit: Unit) -> Vec<i64> {
        let [outer, inner] = self.outer_units;
        let parent = match unit {
            Unit::Core => Some(inner),
            Unit::UncoreCache => Some(Unit::Node),
            _ => (unit == inner).then_some(outer),
        };
        let parents = parent.map_or_else(Vec::new, |parent| self.in_order(parent));
        let sizes = unit.sizes(&self.free);
        let rank = |cpu: &Cpu| {
            let id = unit.of(cpu);
            let parent = parent.map(|parent| parent.of(cpu));
            let parent_rank = parents.iter().position(|id| Some(*id) == parent);
            (parent_rank, sizes[&id], id)
        };
        let ranked: BTreeSet<_> = self.free.values().map(rank).collect();
        ranked.into_iter().map(|(_, _, id)| id).collect()
    }

    fn free_in(&self, unit: Unit, id: i64) -> Vec<u16> {
        let members = self.free.iter().filter(|(_, cpu)| unit.of(cpu) == id);
        members.map(|(id, _)| *id).collect()
    }

    /// Stops once no more are needed.
    fn take(&mut self, cpus: Vec<u16>) {
        for id in cpus.into_iter().take(self.needed) {
            self.free.remove(&id);
            self.chosen.insert(id);
            self.needed -= 1;
        }
    }

    fn average_size(&self, unit: Unit) -> usize {
        self.topology.cpus.len() / unit.sizes(&self.topology.cpus).len().max(1)
    }

    /// Takes the units that are wholly free and no larger than what is needed.
    fn take_whole(&mut self, unit: Unit) {
        let sizes = unit.sizes(&self.topology.cpus);
        // Upstream takes a socket or a core whole only if it has the average size.
        let required_size =
            matches!(unit, Unit::Socket | Unit::Core).then(|| self.average_size(unit));
        for id in self.in_order(unit) {
            let size = sizes[&id];
            if size <= self.needed && required_size.is_none_or(|required| size == required) {
                let cpus = self.free_in(unit, id);
                if cpus.len() == size {
                    self.take(cpus);
                }
            }
        }
    }

    /// Takes whole caches, and the rest from the first cache whose lowest cores hold exactly that many.
    fn take_by_uncore_cache(&mut self) {
        let cache_size = self.average_size(Unit::UncoreCache);
        let core_size = self.topology.cpus_per_core();
        for cache in self.in_order(Unit::UncoreCache) {
            if self.needed >= cache_size {
                self.take_whole(Unit::UncoreCache);
            }
            let in_cache = self.free.values().filter(|cpu| cpu.uncore_cache == cache);
            let cores: BTreeSet<_> = in_cache.map(|cpu| cpu.core).collect();
            let cores = cores.into_iter().take(self.needed.div_ceil(core_size));
            let threads = cores.flat_map(|core| self.free_in(Unit::Core, core.into()));
            let mut cpus: Vec<_> = threads.sorted().collect();
            if self.needed % 2 == 1 && core_size > 1 && cpus.len() > self.needed {
                cpus.pop();
            }
            if cpus.len() == self.needed {
                return self.take(cpus);
            }
        }
    }
}

fn packed(topology: &Topology, free: &Cpus, count: usize, by_uncore_cache: bool) -> Cpus {
    let mut accumulator = Accumulator::new(topology, free, count);
    for unit in accumulator.outer_units {
        accumulator.take_whole(unit);
    }
    if by_uncore_cache {
        accumulator.take_by_uncore_cache();
    }
    accumulator.take_whole(Unit::Core);
    for core in accumulator.in_order(Unit::Core) {
        if accumulator.needed > 0 {
            accumulator.take(accumulator.free_in(Unit::Core, core));
        }
    }
    accumulator.chosen
}

/// Equal shares from as few NUMA nodes as can give them, in groups of `group` CPUs.
/// The nodes are those that leave the free CPUs most evenly spread.
fn distributed(topology: &Topology, free: &Cpus, count: usize, group: usize) -> Option<Cpus> {
    let nodes = Accumulator::new(topology, free, count).in_order(Unit::Node);
    let mut free_by_node: Vec<_> = nodes
        .into_iter()
        .filter_map(|node| u16::try_from(node).ok())
        .map(|node| topology.cpus_on(NumaSet::of(node), free))
        .collect();
    let sizes: Vec<_> = free_by_node.iter().map(Cpus::len).collect();
    let node_count = Unit::Node.sizes(&topology.cpus).len();
    let groups_per_node = topology.cpus.len().div_ceil(group).div_ceil(node_count);
    let groups = count / group;
    let mut widths = groups.div_ceil(groups_per_node)..=groups.min(sizes.len());
    let portions = widths.find_map(|width| most_even_portions(&sizes, width, count, group))?;
    let mut chosen = Cpus::new();
    for (index, size) in portions {
        let cpus = packed(topology, &free_by_node[index], size, false);
        free_by_node[index].retain(|id| !cpus.contains(id));
        chosen.extend(cpus);
    }
    Some(chosen)
}

/// The index of a node, and how many CPUs to take from it in one go.
type Portion = (usize, usize);

/// Each of `width` nodes gives the same share, and some of them give the remainder in turn.
fn most_even_portions(
    sizes: &[usize],
    width: usize,
    count: usize,
    group: usize,
) -> Option<Vec<Portion>> {
    let share = count / width / group * group;
    let extra_groups = (count - share * width) / group;
    let mut best: Option<(u64, Vec<Portion>)> = None;
    let large_enough = (0..sizes.len()).filter(|&node| sizes[node] >= share);
    // Nodes with as many free CPUs as some that were tried can do no better than those.
    let sizes_of = |nodes: &Vec<usize>| Vec::from_iter(nodes.iter().map(|&node| sizes[node]));
    for nodes in large_enough.combinations(width).unique_by(sizes_of) {
        let mut donors = nodes.clone();
        donors.retain(|&node| extra_groups > 0 && sizes[node] - share >= group);
        let donor_counts = (0..=donors.len()).rev();
        for donors in donor_counts.flat_map(|count| donors.iter().copied().combinations(count)) {
            let mut left = sizes.to_vec();
            let mut portions = Vec::new();
            let shares = nodes.iter().map(|&node| (node, share));
            let turns = donors.iter().cycle().take(donors.len() * extra_groups);
            for (node, size) in shares.chain(turns.map(|&node| (node, group))) {
                if portions.len() < width + extra_groups && left[node] >= size {
                    left[node] -= size;
                    portions.push((node, size));
                }
            }
            let deviation = deviation_in_thousandths(&left);
            let is_better = best.as_ref().is_none_or(|(lowest, _)| deviation < *lowest);
            if portions.len() == width + extra_groups && is_better {
                best = Some((deviation, portions));
            }
        }
    }
    best.map(|(_, portions)| portions)
}

/// The standard deviation, rounded as upstream rounds it so that ties are the same.
fn deviation_in_thousandths(values: &[usize]) -> u64 {
    let count = values.len() as f64;
    let mean = (values.iter().sum::<usize>() as f64 / count * 1000.0).round() / 1000.0;
    let squares = values.iter().map(|&value| (value as f64 - mean).powi(2));
    ((squares.sum::<f64>() / count).sqrt() * 1000.0).round() as u64
}
