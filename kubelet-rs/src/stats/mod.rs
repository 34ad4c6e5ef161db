//! Stats of the node and its pods, read on request from cgroups and the runtime.

mod cgroup_reader;
mod cgroup_stats;
mod cpu_rates;
mod disks;
mod filesystem;
#[cfg(feature = "fuzzing")]
pub(crate) mod fuzzing;
mod kernel_file;
pub(crate) mod metrics;
mod network;
mod observations;
mod pod_disk_usage;
mod processes;
mod rlimit;
mod sample;
pub(crate) mod summary;
mod summary_builder;
mod volumes;
mod writable_layers;

use std::path::Path;
use std::sync::{Arc, Mutex, PoisonError};
use std::time::Duration;

use component::Tasks;
use component::features::Gate;
use jiff::Timestamp;
use k8s_openapi::api::core::v1::NodeSystemInfo;
use tokio::sync::OnceCell;

use self::cgroup_reader::{CgroupReader, MetricSet};
use self::cpu_rates::{CpuRates, MIN_RATE_INTERVAL};

pub(crate) use self::observations::{DiskLayout, Observation};
use self::sample::{Sample, SystemContainer};
use self::summary::Summary;
use self::summary_builder::{StorageStats, SummaryBuilder};
use self::volumes::VolumeStatsCache;
use self::writable_layers::WritableLayerCache;
use crate::config::Config;
use crate::machine::{CGROUP_MOUNT, Machine};
use crate::pod_store::PodStore;
use crate::runtime::{Runtime, cri};
pub(crate) use crate::volumes::DiskUsage;
use crate::volumes::VolumeManager;

const RUNTIME_TIMEOUT: Duration = Duration::from_secs(3);

#[derive(Clone)]
pub(crate) struct StatsProvider(Arc<Shared>);

/// Who asks for a summary. That decides how fresh and how complete it must be.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum StatsConsumer {
    /// Needs the latest size of writable layers, and does not wait for CPU usage rates.
    Eviction,
    /// Accepts sizes as old as `volumeStatsAggPeriod`, and needs a CPU usage rate for everything that runs.
    Monitoring,
}

/// The sources and caches that all clones of [`StatsProvider`] share.
struct Shared {
    config: Arc<Config>,
    pods: PodStore,
    runtime: Runtime,
    volumes: VolumeManager,
    volume_stats: VolumeStatsCache,
    writable_layers: WritableLayerCache,
    cgroups: CgroupReader,
    system_cgroups: Vec<(SystemContainer, String)>,
    /// Bytes of huge pages that are taken off the node's available memory, since no working set includes them.
    unavailable_memory: u64,
    system_info: NodeSystemInfo,
    started_at: Timestamp,
    cpu_rates: Mutex<CpuRates>,
    last_image_fs_info: Mutex<cri::ImageFsInfoResponse>,
    sandbox_image: OnceCell<String>,
}

impl StatsProvider {
    /// `pods_cgroup` is the path of the cgroup that holds all pods.
    pub(crate) fn new(
        tasks: &Tasks,
        config: Arc<Config>,
        machine: &Machine,
        pods: PodStore,
        runtime: Runtime,
        volumes: VolumeManager,
        pods_cgroup: Option<String>,
    ) -> Self {
        let cgroups = CgroupReader::new(Path::new(CGROUP_MOUNT));
        let system_cgroups = [
            (SystemContainer::Pods, pods_cgroup),
            (SystemContainer::Kubelet, cgroups.own_path()),
            (SystemContainer::Runtime, config.runtime_cgroups.clone()),
            (SystemContainer::Misc, config.system_cgroups.clone()),
        ];
        let system_cgroups = system_cgroups
            .into_iter()
            .filter_map(|(container, path)| Some((container, path.filter(|path| path != "/")?)))
            .collect();
        let unavailable_memory = if config.features.enabled(Gate::HugepageAwareEviction) {
            machine.huge_page_bytes().unsigned_abs()
        } else {
            0
        };
        Self(Arc::new(Shared {
            unavailable_memory,
            volume_stats: VolumeStatsCache::new(
                tasks.clone(),
                volumes.clone(),
                config.volume_stats_agg_period,
            ),
            writable_layers: WritableLayerCache::new(tasks.clone(), runtime.clone(), pods.clone()),
            config,
            pods,
            runtime,
            volumes,
            cgroups,
            system_cgroups,
            system_info: machine.system_info.clone(),
            started_at: Timestamp::now(),
            cpu_rates: Mutex::default(),
            last_image_fs_info: Mutex::default(),
            sandbox_image: OnceCell::new(),
        }))
    }

    /// Only CPU and memory, so it never waits for a disk.
    pub(crate) async fn cpu_and_memory_summary(&self, consumer: StatsConsumer) -> Summary {
        let (sample, cpu_rates) = match consumer {
            // The blocking pool cannot start a thread on a node that is out of PIDs. A sample reads only cgroupfs and
            // `/proc`, which never wait for a disk.
            StatsConsumer::Eviction => self.with_cpu_rates(self.0.sample(MetricSet::Usage)),
            StatsConsumer::Monitoring => self.sample_for(consumer).await,
        };
        self.0.summary_builder(&cpu_rates).cpu_and_memory(&sample)
    }

    /// Leaves out the stats that the runtime fails to provide.
    pub(crate) async fn summary(&self, consumer: StatsConsumer) -> Summary {
        let max_layer_age = match consumer {
            StatsConsumer::Monitoring => self.0.config.volume_stats_agg_period,
            StatsConsumer::Eviction => Duration::ZERO,
        };
        let (image_fs_info, writable_layers, volumes, (sample, cpu_rates)) = tokio::join!(
            self.image_fs_info(),
            self.0.writable_layers.get(max_layer_age),
            self.0.volume_stats.get(&self.0.pods, |_| true),
            self.sample_for(consumer),
        );
        let storage = StorageStats {
            image_fs_info,
            writable_layers,
            volumes,
        };
        self.with_shared(move |shared| shared.summary_builder(&cpu_rates).full(&sample, storage))
            .await
    }

    /// For monitoring, samples a second time if a cgroup has no CPU usage rate yet.
    async fn sample_for(&self, consumer: StatsConsumer) -> (Sample, CpuRates) {
        let (sample, cpu_rates) = self.sample_once(consumer).await;
        if consumer == StatsConsumer::Eviction
            || sample
                .cgroups()
                .all(|cgroup| cpu_rates.nanocores(cgroup).is_some())
        {
            return (sample, cpu_rates);
        }
        tokio::time::sleep(MIN_RATE_INTERVAL).await;
        self.sample_once(consumer).await
    }

    async fn sample_once(&self, consumer: StatsConsumer) -> (Sample, CpuRates) {
        let mut sample = self
            .with_shared(|shared| shared.sample(MetricSet::Usage))
            .await;
        // Eviction ranks pods by their pod cgroups, and must not wait for the runtime.
        if consumer == StatsConsumer::Monitoring && sample.has_containers_without_cgroup() {
            let request = cri::ListContainerStatsRequest::default();
            match self
                .0
                .runtime
                .call_with_timeout(RUNTIME_TIMEOUT, request)
                .await
            {
                Ok(reply) => sample.add_cri_stats(&reply.stats),
                Err(error) => {
                    tracing::warn!(%error, "cannot measure the containers that have no cgroup")
                }
            }
        }
        self.with_cpu_rates(sample)
    }

    fn with_cpu_rates(&self, sample: Sample) -> (Sample, CpuRates) {
        let mut cpu_rates = self
            .0
            .cpu_rates
            .lock()
            .unwrap_or_else(PoisonError::into_inner);
        cpu_rates.update(sample.cgroups());
        (sample, cpu_rates.clone())
    }

    /// Runs `work` on the blocking pool.
    async fn with_shared<T: Send + 'static>(
        &self,
        work: impl FnOnce(&Shared) -> T + Send + 'static,
    ) -> T {
        let shared = self.0.clone();
        component::blocking(move || work(&shared)).await
    }

    /// If the runtime is down, returns its last response, which still names the image filesystem.
    async fn image_fs_info(&self) -> cri::ImageFsInfoResponse {
        let request = cri::ImageFsInfoRequest {};
        let reply = self
            .0
            .runtime
            .call_with_timeout(RUNTIME_TIMEOUT, request)
            .await;
        let last = self.0.last_image_fs_info.lock();
        let mut last = last.unwrap_or_else(PoisonError::into_inner);
        match reply {
            Ok(reply) => *last = reply,
            Err(error) => tracing::warn!(%error, "cannot measure the images"),
        }
        last.clone()
    }
}

impl Shared {
    fn sample(&self, metrics: MetricSet) -> Sample {
        Sample::take(
            &self.cgroups,
            &self.system_cgroups,
            self.pods.all(),
            metrics,
        )
    }

    fn summary_builder<'a>(&'a self, cpu_rates: &'a CpuRates) -> SummaryBuilder<'a> {
        SummaryBuilder {
            config: &self.config,
            unavailable_memory: self.unavailable_memory,
            started_at: self.started_at,
            cpu_rates,
        }
    }
}
