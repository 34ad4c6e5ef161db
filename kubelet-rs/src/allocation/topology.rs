//! The machine's CPUs and NUMA nodes. They are read from sysfs as cAdvisor reads them, since upstream's choices and
//! checkpoints depend on that.

use std::collections::{BTreeMap, BTreeSet};
use std::path::{Path, PathBuf};
use std::str::FromStr;
use std::{fs, io};

use itertools::Itertools;

use super::numa_set::NumaSet;
use crate::config::CpuSet;
use crate::quantity;

pub(super) const MEMORY: &str = "memory";
const BYTES_PER_KIB: u64 = 1024;
/// Caches above this level are outside the cores.
const LAST_CORE_CACHE_LEVEL: u8 = 2;

pub(super) type Cpus = BTreeSet<u16>;
/// By resource: `memory`, or a size of huge pages.
pub(super) type MemoryAmounts = BTreeMap<String, u64>;

#[derive(Clone, Debug, Default)]
pub(super) struct Topology {
    /// Those that are online, by ID.
    pub(super) cpus: BTreeMap<u16, Cpu>,
    pub(super) nodes: BTreeMap<u16, NumaNode>,
}

/// Where one hardware thread is.
#[derive(Clone, Copy, Debug)]
pub(super) struct Cpu {
    pub(super) node: u16,
    pub(super) socket: i64,
    /// The lowest ID among the threads of its core.
    pub(super) core: u16,
    /// Its L3 cache if the NUMA node has several, and otherwise its socket.
    pub(super) uncore_cache: i64,
}

#[derive(Clone, Debug, Default)]
pub(super) struct NumaNode {
    /// `memory` includes the huge pages.
    pub(super) total: MemoryAmounts,
    /// To each node, by ID.
    pub(super) distances: BTreeMap<u16, u64>,
}

#[derive(Debug, thiserror::Error)]
#[error("cannot read the machine's topology from {}: {cause}", path.display())]
pub(crate) struct ReadError {
    path: PathBuf,
    cause: io::Error,
}

impl Topology {
    /// Blocks.
    pub(super) fn read(sysfs: &Path) -> Result<Self, ReadError> {
        let online = read_cpus(&sysfs.join("cpu/online"))?;
        let node_dir = |id: u16| sysfs.join(format!("node/node{id}"));
        let mut topology = Self::default();
        if !sysfs.join("node/online").exists() {
            // On a kernel without NUMA, cAdvisor takes each socket for a node that has no memory.
            let mut sockets = BTreeMap::<u16, Cpus>::new();
            for id in online {
                let socket = read_socket(sysfs, id)?.try_into().unwrap_or(0);
                sockets.entry(socket).or_default().insert(id);
            }
            for (id, cpus) in sockets {
                topology.nodes.insert(id, NumaNode::default());
                topology.read_node_cpus(sysfs, id, &cpus)?;
            }
            return Ok(topology);
        }
        let node_ids = read_cpus(&sysfs.join("node/online"))?;
        for &id in &node_ids {
            let node = read_node(&node_dir(id), &node_ids)?;
            topology.nodes.insert(id, node);
            let cpus = read_cpus(&node_dir(id).join("cpulist"))?;
            topology.read_node_cpus(sysfs, id, &(&cpus & &online))?;
        }
        Ok(topology)
    }

    fn read_node_cpus(&mut self, sysfs: &Path, node: u16, cpus: &Cpus) -> Result<(), ReadError> {
        let mut first_threads = BTreeMap::new();
        for &id in cpus {
            let dir = sysfs.join(format!("cpu/cpu{id}"));
            let socket = read_socket(sysfs, id)?;
            let core_id: i64 = read_number(&dir.join("topology/core_id"))?;
            let cpu = Cpu {
                node,
                socket,
                core: *first_threads.entry((socket, core_id)).or_insert(id),
                uncore_cache: uncore_cache(&dir, cpus.len()).unwrap_or(socket),
            };
            self.cpus.insert(id, cpu);
        }
        Ok(())
    }

    pub(super) fn all_cpus(&self) -> Cpus {
        self.cpus.keys().copied().collect()
    }

    pub(super) fn all_nodes(&self) -> NumaSet {
        self.nodes.keys().copied().collect()
    }

    pub(super) fn nodes_of(&self, cpus: &Cpus) -> NumaSet {
        let known = cpus.iter().filter_map(|id| self.cpus.get(id));
        known.map(|cpu| cpu.node).collect()
    }

    /// Those of `cpus` that are on one of the nodes.
    pub(super) fn cpus_on(&self, nodes: NumaSet, cpus: &Cpus) -> Cpus {
        let is_on_nodes = |id: &u16| {
            let cpu = self.cpus.get(id);
            cpu.is_some_and(|cpu| nodes.contains(cpu.node))
        };
        cpus.iter().copied().filter(is_on_nodes).collect()
    }

    /// All threads of the cores that `cpus` are on.
    pub(super) fn whole_cores(&self, cpus: &Cpus) -> Cpus {
        let known = cpus.iter().filter_map(|id| self.cpus.get(id));
        let cores: BTreeSet<_> = known.map(|cpu| cpu.core).collect();
        let threads = self
            .cpus
            .iter()
            .filter(|(_, cpu)| cores.contains(&cpu.core));
        threads.map(|(id, _)| *id).collect()
    }

    /// As upstream: rounded down, if the cores differ.
    pub(super) fn cpus_per_core(&self) -> usize {
        let cores = self.cpus.iter().filter(|(id, cpu)| cpu.core == **id);
        (self.cpus.len() / cores.count().max(1)).max(1)
    }

    /// The sum of the distances between all pairs of the nodes.
    pub(super) fn total_distance(&self, nodes: NumaSet) -> u64 {
        let pairs = nodes.nodes().cartesian_product(nodes.nodes());
        pairs
            .filter_map(|(from, to)| self.nodes.get(&from)?.distances.get(&to))
            .sum()
    }
}

/// In the kernel's list format, such as `0-3,8`.
pub(crate) fn cpu_list(cpus: &Cpus) -> String {
    let ranges = cpus.iter().map(|&id| (id, id)).coalesce(|range, next| {
        if range.1 + 1 == next.0 {
            Ok((range.0, next.1))
        } else {
            Err((range, next))
        }
    });
    let mut texts = ranges.map(|(first, last)| {
        if first == last {
            first.to_string()
        } else {
            format!("{first}-{last}")
        }
    });
    texts.join(",")
}

pub(super) fn parse_cpu_list(list: &str) -> Option<Cpus> {
    CpuSet::try_from(list.to_owned()).ok().map(|set| set.0)
}

pub(super) fn huge_page_resource(page_bytes: i64) -> String {
    format!("hugepages-{}", quantity::from_amount(MEMORY, page_bytes).0)
}

fn read_node(dir: &Path, node_ids: &Cpus) -> Result<NumaNode, ReadError> {
    let kib: u64 = read(&dir.join("meminfo"), |meminfo| {
        let (_, rest) = meminfo.split_once("MemTotal:")?;
        rest.split_whitespace().next()?.parse().ok()
    })?;
    let mut total = MemoryAmounts::from([(MEMORY.to_owned(), kib * BYTES_PER_KIB)]);
    let page_sizes = fs::read_dir(dir.join("hugepages")).into_iter();
    for entry in page_sizes.flatten().flatten() {
        let name = entry.file_name().to_string_lossy().into_owned();
        let digits = name.trim_start_matches("hugepages-").trim_end_matches("kB");
        if let Ok(page_kib) = digits.parse::<u64>() {
            let page_bytes = page_kib * BYTES_PER_KIB;
            let pages: u64 = read_number(&entry.path().join("nr_hugepages"))?;
            let resource = huge_page_resource(page_bytes.cast_signed());
            total.insert(resource, pages * page_bytes);
        }
    }
    let distances = read(&dir.join("distance"), |row| {
        let pairs = node_ids.iter().zip(row.split_whitespace());
        pairs
            .map(|(id, distance)| Some((*id, distance.parse().ok()?)))
            .collect()
    })?;
    Ok(NumaNode { total, distances })
}

fn uncore_cache(cpu_dir: &Path, cpus_on_node: usize) -> Option<i64> {
    let caches = (0..).map(|index| cpu_dir.join(format!("cache/index{index}")));
    let mut caches = caches.take_while(|cache| cache.exists());
    caches.find_map(|cache| {
        let level: u8 = read_number(&cache.join("level")).ok()?;
        let users = read_cpus(&cache.join("shared_cpu_list")).ok()?;
        let id = read_number(&cache.join("id")).ok()?;
        (level > LAST_CORE_CACHE_LEVEL && users.len() != cpus_on_node).then_some(id)
    })
}

fn read_socket(sysfs: &Path, cpu: u16) -> Result<i64, ReadError> {
    read_number(&sysfs.join(format!("cpu/cpu{cpu}/topology/physical_package_id")))
}

fn read_cpus(path: &Path) -> Result<Cpus, ReadError> {
    read(path, parse_cpu_list)
}

fn read_number<T: FromStr>(path: &Path) -> Result<T, ReadError> {
    read(path, |text| text.parse().ok())
}

fn read<T>(path: &Path, parse: impl FnOnce(&str) -> Option<T>) -> Result<T, ReadError> {
    let text = fs::read_to_string(path);
    let parsed = text.and_then(|text| parse(text.trim()).ok_or(io::ErrorKind::InvalidData.into()));
    parsed.map_err(|cause| ReadError {
        path: path.to_owned(),
        cause,
    })
}
