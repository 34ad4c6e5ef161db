//! Puts a sample and the figures of the disks together as a [`Summary`].

use std::collections::HashMap;
use std::path::Path;

use jiff::Timestamp;

use super::cgroup::Table;
use super::disk::{FsStats, Usage};
use super::layers::Layers;
use super::network::Interface;
use super::rates::Rates;
use super::reading::Reading;
use super::sample::{ContainerSample, PodSample, Sample};
use super::summary::*;
use crate::config::Config;
use crate::runtime::cri;
use crate::spec::{LogFolder, PodExt, PodFolder};

/// What had to be asked for.
pub(super) struct Storage {
    pub(super) images: cri::ImageFsInfoResponse,
    pub(super) writable_layers: Layers,
    /// By pod UID.
    pub(super) volumes: HashMap<String, Vec<VolumeStats>>,
}

pub(super) struct Summarizer<'a> {
    pub(super) config: &'a Config,
    pub(super) started_at: Timestamp,
    pub(super) rates: &'a Rates,
}

impl Summarizer<'_> {
    /// CPU and memory alone.
    pub(super) fn brief(&self, sample: &Sample) -> Summary {
        let system =
            |(name, cgroup): &(&str, Reading)| self.container(name, cgroup, self.started_at);
        let node = NodeStats {
            node_name: self.config.node_name.clone(),
            system_containers: sample.system.iter().map(system).collect(),
            usage: self.usage(&sample.root, sample.machine.booted_at),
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

    /// Blocks on file systems.
    pub(super) fn full(&self, sample: &Sample, mut storage: Storage) -> Summary {
        let Summary { mut node, mut pods } = self.brief(sample);
        node.network = network(&sample.interfaces, sample.root.time);
        node.fs = FsStats::of(&self.config.root_dir);
        node.rlimit = process_ids();
        node.runtime = storage
            .images
            .image_filesystems
            .first()
            .and_then(FsStats::reported)
            .map(|image_fs| {
                let container_fs = storage
                    .images
                    .container_filesystems
                    .first()
                    .and_then(FsStats::reported);
                RuntimeStats {
                    image_fs,
                    container_fs: container_fs.unwrap_or(image_fs),
                }
            });
        let log_fs = FsStats::of(&self.config.pod_logs_dir);
        for (stats, pod) in pods.iter_mut().zip(&sample.pods) {
            let logs = LogFolder::new(&self.config.pod_logs_dir, &pod.snapshot.pod);
            for (stats, run) in stats.containers.iter_mut().zip(&pod.containers) {
                stats.rootfs = storage
                    .writable_layers
                    .get(&run.instance.id)
                    .and_then(FsStats::reported);
                stats.logs = log_fs
                    .map(|whole| whole.with(Usage::of_files_in(&logs.path().join(&stats.name))));
            }
            stats.network = network(&pod.interfaces, pod.cgroup.time);
            stats.volume = storage
                .volumes
                .remove(&stats.pod_ref.uid)
                .unwrap_or_default();
            stats.ephemeral_storage = node
                .fs
                .map(|whole| whole.with(self.ephemeral_storage(stats)));
        }
        Summary { node, pods }
    }

    /// As upstream's `calcEphemeralStorage`, without the logs of containers that have ended.
    fn ephemeral_storage(&self, stats: &PodStats) -> Usage {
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
        let hosts =
            Usage::of_file(&PodFolder::new(&self.config.root_dir, &stats.pod_ref.uid).hosts_file());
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
        let container = |run: &ContainerSample| {
            self.container(&run.instance.name, &run.cgroup, run.instance.started_at)
        };
        PodStats {
            pod_ref: PodReference {
                name: pod.pod_name().to_owned(),
                namespace: pod.pod_namespace().to_owned(),
                uid: pod.pod_uid().to_owned(),
            },
            containers: sample.containers.iter().map(container).collect(),
            usage: self.usage(&sample.cgroup, started_at),
            network: None,
            volume: Vec::new(),
            ephemeral_storage: None,
            process_stats: ProcessStats {
                process_count: sample.containers.iter().map(|run| run.processes).sum(),
            },
        }
    }

    fn container(&self, name: &str, cgroup: &Reading, started_at: Timestamp) -> ContainerStats {
        ContainerStats {
            name: name.to_owned(),
            usage: self.usage(cgroup, started_at),
            rootfs: None,
            logs: None,
        }
    }

    fn usage(&self, cgroup: &Reading, start_time: Timestamp) -> CgroupStats {
        let Reading { time, memory, .. } = *cgroup;
        CgroupStats {
            start_time,
            cpu: CpuStats {
                time,
                usage_nano_cores: self.rates.nanocores(cgroup),
                usage_core_nano_seconds: cgroup.cpu.total.as_nanos() as u64,
                psi: cgroup.cpu_pressure,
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
                psi: cgroup.memory_pressure,
            },
            io: IoStats {
                time,
                psi: cgroup.io_pressure,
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

fn network(interfaces: &[Interface], time: Timestamp) -> Option<NetworkStats> {
    let describe = |Interface {
                        name,
                        received,
                        sent,
                    }: &Interface| InterfaceStats {
        name: name.clone(),
        rx_bytes: received.bytes,
        rx_errors: received.errors,
        tx_bytes: sent.bytes,
        tx_errors: sent.errors,
    };
    let default = interfaces
        .iter()
        .find(|interface| interface.name == "eth0")
        .map(describe);
    (!interfaces.is_empty()).then(|| NetworkStats {
        time,
        default,
        interfaces: interfaces.iter().map(describe).collect(),
    })
}

/// Each thread takes an ID, and the lower of the kernel's two limits is the one that is met.
pub(super) fn process_ids() -> Option<RlimitStats> {
    let limit = |name| {
        Table::read(Path::new("/proc/sys/kernel").join(name))
            .0
            .trim()
            .parse::<u64>()
            .ok()
    };
    let maxpid = ["pid_max", "threads-max"]
        .into_iter()
        .filter_map(limit)
        .min()?;
    let curproc = Table::read("/proc/loadavg")
        .0
        .split_once('/')?
        .1
        .split(' ')
        .next()?
        .parse()
        .ok()?;
    Some(RlimitStats {
        time: Timestamp::now(),
        maxpid,
        curproc,
    })
}
