//! One read of the cgroups of the node, its pods and their containers. Every stats endpoint is built from it.

use std::sync::Arc;

use jiff::Timestamp;

use super::cgroup_reader::{CgroupReader, MetricSet};
use super::cgroup_stats::CgroupStats;
use super::kernel_file::KernelFile;
use super::network::{self, Interface};
use crate::ids::SandboxId;
use crate::pod_store::PodSnapshot;
use crate::runtime::{ContainerInstance, cri};

const BYTES_PER_KIB: u64 = 1024;
/// Where containerd and CRI-O put the containers of a pod that has no cgroup, as with `cgroupsPerQOS: false`.
const RUNTIME_DEFAULT_PARENTS: [&str; 3] = ["/k8s.io", "/system.slice", "/"];

/// The cgroups that the summary lists as system containers.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum SystemContainer {
    Pods,
    Kubelet,
    Runtime,
    /// `systemCgroups`.
    Misc,
}

impl SystemContainer {
    pub(super) fn name(self) -> &'static str {
        match self {
            Self::Pods => "pods",
            Self::Kubelet => "kubelet",
            Self::Runtime => "runtime",
            Self::Misc => "misc",
        }
    }
}

pub(super) struct Sample {
    pub(super) machine: MachineInfo,
    pub(super) root: CgroupStats,
    pub(super) interfaces: Vec<Interface>,
    pub(super) system_containers: Vec<(SystemContainer, CgroupStats)>,
    pub(super) pods: Vec<PodSample>,
}

pub(super) struct MachineInfo {
    pub(super) booted_at: Timestamp,
    pub(super) cores: usize,
    pub(super) memory_bytes: u64,
    pub(super) swap_bytes: u64,
    pub(super) free_swap_bytes: u64,
}

pub(super) struct PodSample {
    pub(super) snapshot: Arc<PodSnapshot>,
    pub(super) cgroup: CgroupStats,
    /// The sandbox's ID and cgroup. Read only with [`MetricSet::All`].
    pub(super) sandbox: Option<(SandboxId, CgroupStats)>,
    pub(super) interfaces: Vec<Interface>,
    /// Running containers only.
    pub(super) containers: Vec<ContainerSample>,
}

pub(super) struct ContainerSample {
    pub(super) instance: Arc<ContainerInstance>,
    pub(super) cgroup: CgroupStats,
    pub(super) process_count: usize,
}

impl Sample {
    /// Blocks on the files that it reads.
    pub(super) fn take(
        cgroups: &CgroupReader,
        system_containers: &[(SystemContainer, String)],
        pods: Vec<Arc<PodSnapshot>>,
        metrics: MetricSet,
    ) -> Self {
        let machine = MachineInfo::read();
        let mut root = cgroups.read("/", metrics).unwrap_or_default();
        root.memory.limit = Some(machine.memory_bytes);
        root.memory.swap = machine.swap_bytes.saturating_sub(machine.free_swap_bytes);
        root.memory.swap_limit = Some(machine.swap_bytes);
        Self {
            machine,
            root,
            interfaces: network::interfaces(std::process::id()),
            system_containers: system_containers
                .iter()
                .filter_map(|(name, path)| Some((*name, cgroups.read(path, metrics)?)))
                .collect(),
            pods: pods
                .into_iter()
                .filter_map(|pod| PodSample::take(cgroups, pod, metrics))
                .collect(),
        }
    }

    pub(super) fn has_containers_without_cgroup(&self) -> bool {
        self.pods
            .iter()
            .any(|pod| pod.containers_without_cgroup().next().is_some())
    }

    /// Adds the containers that have no cgroup on the host, as under gVisor or Kata, from the runtime's stats.
    pub(super) fn add_cri_stats(&mut self, reported: &[cri::ContainerStats]) {
        for pod in &mut self.pods {
            let measure = |instance: &Arc<ContainerInstance>| {
                let is_own = |stats: &&cri::ContainerStats| {
                    stats
                        .attributes
                        .as_ref()
                        .is_some_and(|own| own.id == instance.id)
                };
                Some(ContainerSample {
                    cgroup: CgroupStats::from_cri(&instance.id, reported.iter().find(is_own)?)?,
                    instance: instance.clone(),
                    process_count: 0,
                })
            };
            let measured: Vec<_> = pod
                .containers_without_cgroup()
                .filter_map(measure)
                .collect();
            pod.containers.extend(measured);
        }
    }

    /// The cgroups for which the summary reports a CPU usage rate.
    pub(super) fn cgroups(&self) -> impl Iterator<Item = &CgroupStats> {
        let pods = self.pods.iter().flat_map(|pod| {
            pod.containers
                .iter()
                .map(|container| &container.cgroup)
                .chain([&pod.cgroup])
        });
        self.system_containers
            .iter()
            .map(|(_, cgroup)| cgroup)
            .chain([&self.root])
            .chain(pods)
    }
}

impl MachineInfo {
    fn read() -> Self {
        let meminfo = KernelFile::read("/proc/meminfo");
        let stat = KernelFile::read("/proc/stat");
        Self {
            booted_at: Timestamp::from_second(stat.get("btime").cast_signed()).unwrap_or_default(),
            cores: stat
                .lines()
                .filter(|line| line.starts_with("cpu") && !line.starts_with("cpu "))
                .count(),
            memory_bytes: meminfo.get("MemTotal:") * BYTES_PER_KIB,
            swap_bytes: meminfo.get("SwapTotal:") * BYTES_PER_KIB,
            free_swap_bytes: meminfo.get("SwapFree:") * BYTES_PER_KIB,
        }
    }
}

impl PodSample {
    fn containers_without_cgroup(&self) -> impl Iterator<Item = &Arc<ContainerInstance>> {
        let running = self
            .snapshot
            .runtime_status
            .containers
            .iter()
            .filter(|instance| instance.is_running());
        running.filter(|instance| {
            self.containers
                .iter()
                .all(|known| known.instance.id != instance.id)
        })
    }

    fn take(
        cgroups: &CgroupReader,
        snapshot: Arc<PodSnapshot>,
        metrics: MetricSet,
    ) -> Option<Self> {
        let path = snapshot.cgroup_path.as_ref()?;
        let sandbox = snapshot.runtime_status.ready_sandbox()?;
        let children = match path.as_str() {
            "" => RUNTIME_DEFAULT_PARENTS
                .map(|parent| cgroups.children(parent))
                .concat(),
            path => cgroups.children(path),
        };
        // A container's cgroup has its ID in the name, with a prefix and suffix that depend on the runtime and
        // the cgroup driver. So does the cgroup of CRI-O's conmon, which must be skipped.
        let path_of = |id: &str| {
            children
                .iter()
                .find(|child| child.contains(id) && !child.contains("conmon"))
        };
        let read = |id: &str| cgroups.read(path_of(id)?, metrics);
        let running = snapshot
            .runtime_status
            .containers
            .iter()
            .filter(|instance| instance.is_running());
        let container = |instance: &Arc<ContainerInstance>| {
            let cgroup = read(&instance.id)?;
            Some(ContainerSample {
                instance: instance.clone(),
                process_count: cgroups.pids(&cgroup.path).len(),
                cgroup,
            })
        };
        let containers: Vec<_> = running.filter_map(container).collect();
        // Any process of the pod leads to its network namespace.
        let mut members = path_of(&sandbox.id)
            .into_iter()
            .chain(containers.iter().map(|container| &container.cgroup.path));
        let pid = members.find_map(|path| cgroups.pids(path).first().copied());
        let interfaces = pid.map(network::interfaces).unwrap_or_default();
        let cgroup = match path.as_str() {
            "" => CgroupStats::sum(&sandbox.id, containers.iter().map(|one| &one.cgroup)),
            path => cgroups.read(path, metrics)?,
        };
        let sandbox = Some(&sandbox.id).filter(|_| metrics == MetricSet::All);
        let sandbox = sandbox.and_then(|id| Some((id.clone(), read(id)?)));
        Some(Self {
            cgroup,
            sandbox,
            interfaces,
            containers,
            snapshot,
        })
    }
}
