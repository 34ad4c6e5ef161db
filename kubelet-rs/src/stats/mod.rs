//! Figures of the node and its pods, read from cgroups and the runtime when someone asks.

mod cgroup;
mod disk;
#[cfg(feature = "fuzzing")]
pub(crate) mod fuzzing;
mod headroom;
mod layers;
pub(crate) mod metrics;
mod network;
mod pod_disks;
mod rates;
mod reading;
mod sample;
mod summarize;
pub(crate) mod summary;
mod volumes;

use std::path::Path;
use std::sync::{Arc, Mutex, PoisonError};
use std::time::Duration;

use component::Tasks;
use jiff::Timestamp;
use tokio::sync::OnceCell;

use self::cgroup::{Extent, Hierarchy};
pub(crate) use self::disk::{FsStats, Usage};
pub(crate) use self::headroom::Headroom;
use self::layers::LayerMeter;
use self::rates::{Rates, SHORTEST_SPAN};
use self::sample::Sample;
use self::summarize::{Storage, Summarizer};
use self::summary::Summary;
use self::volumes::VolumeMeter;
use crate::config::Config;
use crate::registry::Registry;
use crate::runtime::{Runtime, cri};
use crate::volumes::Volumes;

const RUNTIME_TIMEOUT: Duration = Duration::from_secs(3);

#[derive(Clone)]
pub(crate) struct Stats(Arc<Sources>);

#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Reader {
    /// It needs the latest sizes, at once.
    Eviction,
    /// It can take sizes as old as `volumeStatsAggPeriod`, and needs a rate of CPU use for everything that runs.
    Monitoring,
}

struct Sources {
    config: Arc<Config>,
    pods: Registry,
    runtime: Runtime,
    volumes: VolumeMeter,
    layers: LayerMeter,
    cgroups: Hierarchy,
    system_cgroups: Vec<(&'static str, String)>,
    started_at: Timestamp,
    rates: Mutex<Rates>,
    /// The runtime's last answer.
    image_file_systems: Mutex<cri::ImageFsInfoResponse>,
    sandbox_image: OnceCell<String>,
}

impl Stats {
    /// `pods_cgroup` is the path of the cgroup that holds all pods.
    pub(crate) fn new(
        tasks: &Tasks,
        config: Arc<Config>,
        pods: Registry,
        runtime: Runtime,
        volumes: Volumes,
        pods_cgroup: String,
    ) -> Self {
        let cgroups = Hierarchy::at(Path::new("/sys/fs/cgroup"));
        let system = [
            ("pods", Some(pods_cgroup)),
            ("kubelet", cgroups.own_path()),
            ("runtime", config.runtime_cgroups.clone()),
        ];
        let system = system
            .into_iter()
            .filter_map(|(name, path)| Some((name, path.filter(|path| path != "/")?)));
        Self(Arc::new(Sources {
            volumes: VolumeMeter::new(tasks.clone(), volumes, config.volume_stats_agg_period),
            layers: LayerMeter::new(tasks.clone(), runtime.clone(), pods.clone()),
            config,
            pods,
            runtime,
            cgroups,
            system_cgroups: system.collect(),
            started_at: Timestamp::now(),
            rates: Mutex::default(),
            image_file_systems: Mutex::default(),
            sandbox_image: OnceCell::new(),
        }))
    }

    /// CPU and memory alone. It waits for no disk.
    pub(crate) async fn brief_summary(&self, reader: Reader) -> Summary {
        let (sample, rates) = self.rated_sample(reader).await;
        self.0.summarizer(&rates).brief(&sample)
    }

    /// What the runtime cannot say just now is left out.
    pub(crate) async fn summary(&self, reader: Reader) -> Summary {
        let oldest = if reader == Reader::Monitoring {
            self.0.config.volume_stats_agg_period
        } else {
            Duration::ZERO
        };
        let (images, writable_layers, volumes, (sample, rates)) = tokio::join!(
            self.image_file_systems(),
            self.0.layers.read(oldest),
            self.0.volumes.read(&self.0.pods, |_| true),
            self.rated_sample(reader),
        );
        let storage = Storage {
            images,
            writable_layers,
            volumes,
        };
        self.blocking(move |sources| sources.summarizer(&rates).full(&sample, storage))
            .await
    }

    async fn rated_sample(&self, reader: Reader) -> (Sample, Rates) {
        let (sample, rates) = self.sample_with_rates(reader).await;
        if reader == Reader::Eviction
            || sample
                .cgroups()
                .all(|cgroup| rates.nanocores(cgroup).is_some())
        {
            return (sample, rates);
        }
        tokio::time::sleep(SHORTEST_SPAN).await;
        self.sample_with_rates(reader).await
    }

    async fn sample_with_rates(&self, reader: Reader) -> (Sample, Rates) {
        let mut sample = self.blocking(|sources| sources.sample(Extent::Usage)).await;
        // Eviction goes by the pods' own cgroups, and must not wait for the runtime.
        if reader == Reader::Monitoring && sample.lacks_containers() {
            let request = cri::ListContainerStatsRequest::default();
            match self.0.runtime.call_within(RUNTIME_TIMEOUT, request).await {
                Ok(reply) => sample.complete(&reply.stats),
                Err(error) => {
                    tracing::warn!(%error, "cannot measure the containers that have no cgroup")
                }
            }
        }
        let mut rates = self.0.rates.lock().unwrap_or_else(PoisonError::into_inner);
        rates.update(sample.cgroups());
        (sample, rates.clone())
    }

    async fn blocking<T: Send + 'static>(
        &self,
        work: impl FnOnce(&Sources) -> T + Send + 'static,
    ) -> T {
        let sources = self.0.clone();
        let done = tokio::task::spawn_blocking(move || work(&sources)).await;
        done.unwrap_or_else(|error| std::panic::resume_unwind(error.into_panic()))
    }

    /// With the runtime down, its last answer still says which disk to look at.
    async fn image_file_systems(&self) -> cri::ImageFsInfoResponse {
        let (runtime, request) = (&self.0.runtime, cri::ImageFsInfoRequest {});
        let reply = runtime.call_within(RUNTIME_TIMEOUT, request).await;
        let known = self.0.image_file_systems.lock();
        let mut known = known.unwrap_or_else(PoisonError::into_inner);
        match reply {
            Ok(reply) => *known = reply,
            Err(error) => tracing::warn!(%error, "cannot measure the images"),
        }
        known.clone()
    }
}

impl Sources {
    fn sample(&self, extent: Extent) -> Sample {
        Sample::take(&self.cgroups, &self.system_cgroups, self.pods.all(), extent)
    }

    fn summarizer<'a>(&'a self, rates: &'a Rates) -> Summarizer<'a> {
        Summarizer {
            config: &self.config,
            started_at: self.started_at,
            rates,
        }
    }
}
