//! Builds a [`Summary`] from a sample of the cgroups and from storage stats.

use std::collections::HashMap;

use jiff::Timestamp;

use super::DiskUsage;
use super::cgroup_stats::CgroupStats;
use super::cpu_rates::CpuRates;
use super::network::Interface;
use super::rlimit;
use super::sample::{ContainerSample, PodSample, Sample, SystemContainer};
use super::summary::*;
use super::writable_layers::WritableLayers;
use crate::config::Config;
use crate::ids::PodUid;
use crate::runtime::cri;
use crate::spec::{PodDirectory, PodExt, PodLogDirectory};

const DEFAULT_INTERFACE: &str = "eth0";

/// The stats that come from the runtime and from volumes, and not from cgroups.
pub(super) struct StorageStats {
    pub(super) image_fs_info: cri::ImageFsInfoResponse,
    pub(super) writable_layers: WritableLayers,
    /// Keyed by pod UID.
    pub(super) volumes: HashMap<PodUid, Vec<VolumeStats>>,
}

pub(super) struct SummaryBuilder<'a> {
    pub(super) config: &'a Config,
    pub(super) unavailable_memory: u64,
    pub(super) started_at: Timestamp,
    pub(super) cpu_rates: &'a CpuRates,
}

impl SummaryBuilder<'_> {
    pub(super) fn cpu_and_memory(&self, sample: &Sample) -> Summary {
        let system_container = |(container, cgroup): &(SystemContainer, CgroupStats)| {
            self.container(container.name(), cgroup, self.started_at)
        };
        let mut usage = self.usage(&sample.root, sample.machine.booted_at);
        if let Some(available) = &mut usage.memory.available_bytes {
            *available = available.saturating_sub(self.unavailable_memory);
        }
        let node = NodeStats {
            node_name: self.config.node_name.clone(),
            system_containers: sample
                .system_containers
                .iter()
                .map(system_container)
                .collect(),
            usage,
            network: None,
            fs: None,
            runtime: None,
            rlimit: None,
        };
        Summary {
            node,
            pods: sample.pods.iter().map(|pod| self.pod(pod)).collect(),
        }
    }

    /// Adds network, filesystem and PID stats. Blocks on filesystems.
    pub(super) fn full(&self, sample: &Sample, mut storage: StorageStats) -> Summary {
        let Summary { mut node, mut pods } = self.cpu_and_memory(sample);
        node.network = network(&sample.interfaces, sample.root.time);
        node.fs = FsStats::statfs(&self.config.root_dir);
        node.rlimit = rlimit::read();
        node.runtime = runtime_stats(&storage.image_fs_info);
        let log_fs = FsStats::statfs(&self.config.pod_logs_dir);
        for (stats, pod) in pods.iter_mut().zip(&sample.pods) {
            let logs = PodLogDirectory::new(&self.config.pod_logs_dir, &pod.snapshot.pod);
            for (stats, container) in stats.containers.iter_mut().zip(&pod.containers) {
                stats.rootfs = storage
                    .writable_layers
                    .get(&container.instance.id)
                    .and_then(FsStats::from_cri);
                stats.logs = log_fs.map(|filesystem| {
                    filesystem.with_usage(DiskUsage::of_files_in(&logs.path().join(&stats.name)))
                });
            }
            stats.network = network(&pod.interfaces, pod.cgroup.time);
            stats.volume = storage
                .volumes
                .remove(&stats.pod_ref.uid)
                .unwrap_or_default();
            stats.ephemeral_storage = node
                .fs
                .map(|filesystem| filesystem.with_usage(self.ephemeral_storage(stats)));
        }
        Summary { node, pods }
    }

    /// As upstream's `calcEphemeralStorage`, without the logs of containers that have ended.
    fn ephemeral_storage(&self, stats: &PodStats) -> DiskUsage {
        let containers = stats
            .containers
            .iter()
            .flat_map(|container| [container.rootfs, container.logs])
            .flatten();
        let volumes = stats
            .volume
            .iter()
            .filter(|volume| volume.is_ephemeral_storage)
            .map(|volume| volume.fs);
        let hosts = DiskUsage::of_file(
            &PodDirectory::new(&self.config.root_dir, &stats.pod_ref.uid).hosts_file(),
        );
        containers
            .chain(volumes)
            .map(|fs| fs.usage())
            .chain([hosts])
            .sum()
    }

    fn pod(&self, sample: &PodSample) -> PodStats {
        let pod = &sample.snapshot.pod;
        let started_at = pod
            .pod_status()
            .start_time
            .as_ref()
            .map_or(sample.cgroup.time, |time| time.0);
        let container = |container: &ContainerSample| {
            self.container(
                &container.instance.name,
                &container.cgroup,
                container.instance.started_at,
            )
        };
        PodStats {
            pod_ref: PodReference {
                name: pod.pod_name().to_owned(),
                namespace: pod.pod_namespace().to_owned(),
                uid: pod.pod_uid(),
            },
            containers: sample.containers.iter().map(container).collect(),
            usage: self.usage(&sample.cgroup, started_at),
            network: None,
            volume: Vec::new(),
            ephemeral_storage: None,
            process_stats: ProcessStats {
                process_count: sample
                    .containers
                    .iter()
                    .map(|container| container.process_count)
                    .sum(),
            },
        }
    }

    fn container(&self, name: &str, cgroup: &CgroupStats, started_at: Timestamp) -> ContainerStats {
        ContainerStats {
            name: name.to_owned(),
            usage: self.usage(cgroup, started_at),
            rootfs: None,
            logs: None,
        }
    }

    fn usage(&self, cgroup: &CgroupStats, start_time: Timestamp) -> ResourceStats {
        let CgroupStats { time, memory, .. } = *cgroup;
        let has_cpu = !cgroup.lacks_cpu_accounting;
        ResourceStats {
            start_time,
            cpu: CpuStats {
                time,
                usage_nano_cores: self.cpu_rates.nanocores(cgroup).filter(|_| has_cpu),
                usage_core_nano_seconds: has_cpu.then_some(cgroup.cpu.total.as_nanos() as u64),
                psi: cgroup.cpu_psi,
            },
            memory: MemoryStats {
                time,
                available_bytes: memory
                    .limit
                    .map(|limit| limit.saturating_sub(memory.working_set())),
                usage_bytes: memory.usage,
                working_set_bytes: memory.working_set(),
                rss_bytes: memory.rss,
                page_faults: memory.page_faults,
                major_page_faults: memory.major_page_faults,
                psi: cgroup.memory_psi,
            },
            io: IoStats {
                time,
                psi: cgroup.io_psi,
            },
            swap: SwapStats {
                time,
                swap_available_bytes: memory
                    .swap_limit
                    .map(|limit| limit.saturating_sub(memory.swap)),
                swap_usage_bytes: memory.swap,
            },
        }
    }
}

fn runtime_stats(info: &cri::ImageFsInfoResponse) -> Option<RuntimeStats> {
    let image_fs = FsStats::from_cri(info.image_filesystems.first()?)?;
    let container_fs = info
        .container_filesystems
        .first()
        .and_then(FsStats::from_cri);
    Some(RuntimeStats {
        image_fs,
        container_fs: container_fs.unwrap_or(image_fs),
    })
}

fn network(interfaces: &[Interface], time: Timestamp) -> Option<NetworkStats> {
    let describe = |interface: &Interface| InterfaceStats {
        name: interface.name.clone(),
        rx_bytes: interface.received.bytes,
        rx_errors: interface.received.errors,
        tx_bytes: interface.transmitted.bytes,
        tx_errors: interface.transmitted.errors,
    };
    let default_interface = interfaces
        .iter()
        .find(|interface| interface.name == DEFAULT_INTERFACE)
        .map(describe);
    (!interfaces.is_empty()).then(|| NetworkStats {
        time,
        default_interface,
        interfaces: interfaces.iter().map(describe).collect(),
    })
}
