//! One reading of the cgroups of the node, its pods and their containers. All the endpoints are views of it.

use std::sync::Arc;

use jiff::Timestamp;

use super::cgroup::{Extent, Hierarchy, Table};
use super::network::{self, Interface};
use super::reading::Reading;
use crate::registry::Snapshot;
use crate::runtime::{Instance, cri};

pub(super) struct Sample {
    pub(super) machine: Machine,
    pub(super) root: Reading,
    pub(super) interfaces: Vec<Interface>,
    /// Upstream's system containers, by their names.
    pub(super) system: Vec<(&'static str, Reading)>,
    pub(super) pods: Vec<PodSample>,
}

pub(super) struct Machine {
    pub(super) booted_at: Timestamp,
    pub(super) cores: usize,
    pub(super) memory: u64,
    pub(super) swap: u64,
    pub(super) free_swap: u64,
}

pub(super) struct PodSample {
    pub(super) snapshot: Arc<Snapshot>,
    pub(super) cgroup: Reading,
    /// Only with [`Extent::Everything`].
    pub(super) sandbox: Option<(String, Reading)>,
    pub(super) interfaces: Vec<Interface>,
    /// Those that run.
    pub(super) containers: Vec<ContainerSample>,
}

pub(super) struct ContainerSample {
    pub(super) instance: Arc<Instance>,
    pub(super) cgroup: Reading,
    pub(super) processes: usize,
}

impl Sample {
    /// Blocks on the files that it reads.
    pub(super) fn take(
        cgroups: &Hierarchy,
        system: &[(&'static str, String)],
        pods: Vec<Arc<Snapshot>>,
        extent: Extent,
    ) -> Self {
        let machine = Machine::read();
        let mut root = cgroups.read("/", extent).unwrap_or_default();
        root.memory.limit = Some(machine.memory);
        (root.memory.swap, root.memory.swap_limit) = (
            machine.swap.saturating_sub(machine.free_swap),
            Some(machine.swap),
        );
        Self {
            machine,
            root,
            interfaces: network::interfaces(std::process::id()),
            system: system
                .iter()
                .filter_map(|(name, path)| Some((*name, cgroups.read(path, extent)?)))
                .collect(),
            pods: pods
                .into_iter()
                .filter_map(|pod| PodSample::take(cgroups, pod, extent))
                .collect(),
        }
    }

    pub(super) fn lacks_containers(&self) -> bool {
        self.pods
            .iter()
            .any(|pod| pod.without_cgroup().next().is_some())
    }

    /// A container in a sandbox such as gVisor's or Kata's has no cgroup on the host, and only the runtime can measure it.
    pub(super) fn complete(&mut self, reported: &[cri::ContainerStats]) {
        for pod in &mut self.pods {
            let measure = |instance: &Arc<Instance>| {
                let is_own = |stats: &&cri::ContainerStats| {
                    stats
                        .attributes
                        .as_ref()
                        .is_some_and(|own| own.id == instance.id)
                };
                Some(ContainerSample {
                    cgroup: Reading::reported(&instance.id, reported.iter().find(is_own)?)?,
                    instance: instance.clone(),
                    processes: 0,
                })
            };
            let measured: Vec<_> = pod.without_cgroup().filter_map(measure).collect();
            pod.containers.extend(measured);
        }
    }

    /// Those that have a rate of CPU use in the summary.
    pub(super) fn cgroups(&self) -> impl Iterator<Item = &Reading> {
        let pods = self.pods.iter().flat_map(|pod| {
            pod.containers
                .iter()
                .map(|run| &run.cgroup)
                .chain([&pod.cgroup])
        });
        self.system
            .iter()
            .map(|(_, cgroup)| cgroup)
            .chain([&self.root])
            .chain(pods)
    }
}

impl Machine {
    fn read() -> Self {
        let (memory, stat) = (Table::read("/proc/meminfo"), Table::read("/proc/stat"));
        Self {
            booted_at: Timestamp::from_second(stat.get("btime").cast_signed()).unwrap_or_default(),
            cores: stat
                .0
                .lines()
                .filter(|line| line.starts_with("cpu") && !line.starts_with("cpu "))
                .count(),
            memory: memory.get("MemTotal:") << 10,
            swap: memory.get("SwapTotal:") << 10,
            free_swap: memory.get("SwapFree:") << 10,
        }
    }
}

impl PodSample {
    fn without_cgroup(&self) -> impl Iterator<Item = &Arc<Instance>> {
        let running = self
            .snapshot
            .observed
            .instances
            .iter()
            .filter(|instance| instance.is_running());
        running.filter(|instance| {
            self.containers
                .iter()
                .all(|known| known.instance.id != instance.id)
        })
    }

    fn take(cgroups: &Hierarchy, snapshot: Arc<Snapshot>, extent: Extent) -> Option<Self> {
        let (path, sandbox) = (
            snapshot.cgroup.as_ref()?,
            snapshot.observed.ready_sandbox()?,
        );
        let children = cgroups.children(path);
        // Each runtime and driver wraps the ID in its own way. CRI-O's monitor has it in its name too.
        let path_of = |id: &str| {
            children
                .iter()
                .find(|child| child.contains(id) && !child.contains("conmon"))
        };
        let read = |id: &str| cgroups.read(path_of(id)?, extent);
        let running = snapshot
            .observed
            .instances
            .iter()
            .filter(|instance| instance.is_running());
        let container = |instance: &Arc<Instance>| {
            let cgroup = read(&instance.id)?;
            Some(ContainerSample {
                instance: instance.clone(),
                processes: cgroups.processes(&cgroup.path).len(),
                cgroup,
            })
        };
        let containers: Vec<_> = running.filter_map(container).collect();
        let mut members = path_of(&sandbox.id)
            .into_iter()
            .chain(containers.iter().map(|run| &run.cgroup.path));
        let process = members.find_map(|path| cgroups.processes(path).first().copied());
        let interfaces = process.map(network::interfaces).unwrap_or_default();
        let sandbox = Some(&sandbox.id).filter(|_| extent == Extent::Everything);
        let sandbox = sandbox.and_then(|id| Some((id.clone(), read(id)?)));
        Some(Self {
            cgroup: cgroups.read(path, extent)?,
            sandbox,
            interfaces,
            containers,
            snapshot,
        })
    }
}
