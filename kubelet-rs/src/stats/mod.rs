//! Figures of the node and its pods, read from cgroups and the runtime when someone asks.

mod cgroup;
mod disk;
mod headroom;
pub(crate) mod metrics;
mod network;
mod rates;
mod sample;
mod summarize;
pub(crate) mod summary;
mod volumes;

use std::collections::HashMap;
use std::path::Path;
use std::sync::{Arc, Mutex, PoisonError};

use jiff::Timestamp;
use tokio::sync::OnceCell;

use self::cgroup::Hierarchy;
pub(crate) use self::disk::FsStats;
pub(crate) use self::headroom::Headroom;
use self::rates::{Rates, SHORTEST_SPAN};
use self::sample::Sample;
use self::summarize::{Storage, Summarizer};
use self::summary::Summary;
use self::volumes::VolumeMeter;
use crate::config::Config;
use crate::pod::Registry;
use crate::runtime::{Runtime, cri};
use crate::volumes::Volumes;

#[derive(Clone)]
pub(crate) struct Stats(Arc<Sources>);

struct Sources {
    config: Arc<Config>,
    pods: Registry,
    runtime: Runtime,
    volumes: VolumeMeter,
    cgroups: Hierarchy,
    system_cgroups: Vec<(&'static str, String)>,
    started_at: Timestamp,
    rates: Mutex<Rates>,
    sandbox_image: OnceCell<String>,
}

impl Stats {
    /// `pods_cgroup` is the path of the cgroup that holds all pods.
    pub(crate) fn new(
        config: Arc<Config>,
        pods: Registry,
        runtime: Runtime,
        volumes: Volumes,
        pods_cgroup: String,
    ) -> Self {
        let cgroups = Hierarchy::at(Path::new("/sys/fs/cgroup"));
        let system =
            [("pods", Some(pods_cgroup)), ("kubelet", cgroups.own_path()), ("runtime", config.runtime_cgroups.clone())];
        let system = system.into_iter().filter_map(|(name, path)| Some((name, path.filter(|path| path != "/")?)));
        Self(Arc::new(Sources {
            volumes: VolumeMeter::new(volumes, config.volume_stats_agg_period),
            config,
            pods,
            runtime,
            cgroups,
            system_cgroups: system.collect(),
            started_at: Timestamp::now(),
            rates: Mutex::default(),
            sandbox_image: OnceCell::new(),
        }))
    }

    /// CPU and memory alone, from cgroup files: it waits for neither the runtime nor a disk.
    pub(crate) async fn brief_summary(&self) -> Summary {
        self.summarize(|summarizer, sample| summarizer.brief(sample)).await
    }

    /// What the runtime cannot say just now is left out.
    pub(crate) async fn summary(&self) -> Summary {
        let (images, writable_layers, volumes) = tokio::join!(
            self.image_file_systems(),
            self.writable_layers(),
            self.0.volumes.read(&self.0.pods, |_| true)
        );
        self.summarize(|summarizer, sample| summarizer.full(sample, Storage { images, writable_layers, volumes })).await
    }

    /// Makes sure that the next summary has a rate of CPU use for everything that runs now.
    pub(crate) async fn prepare_rates(&self) {
        let lacks_one = |summarizer: Summarizer<'_>, sample: &Sample| {
            sample.cgroups().any(|cgroup| summarizer.rates.nanocores(cgroup).is_none())
        };
        if self.summarize(lacks_one).await {
            tokio::time::sleep(SHORTEST_SPAN).await;
        }
    }

    async fn summarize<T: Send + 'static>(
        &self,
        view: impl FnOnce(Summarizer<'_>, &Sample) -> T + Send + 'static,
    ) -> T {
        self.with_sample(|sources, sample| {
            let rates = {
                let mut rates = sources.rates.lock().unwrap_or_else(PoisonError::into_inner);
                rates.update(sample.cgroups());
                rates.clone()
            };
            view(Summarizer { config: &sources.config, started_at: sources.started_at, rates: &rates }, sample)
        })
        .await
    }

    async fn with_sample<T: Send + 'static>(&self, view: impl FnOnce(&Sources, &Sample) -> T + Send + 'static) -> T {
        let sources = self.0.clone();
        let read = move || view(&sources, &Sample::take(&sources.cgroups, &sources.system_cgroups, sources.pods.all()));
        tokio::task::spawn_blocking(read).await.unwrap_or_else(|error| std::panic::resume_unwind(error.into_panic()))
    }

    async fn image_file_systems(&self) -> cri::ImageFsInfoResponse {
        let runtime = &self.0.runtime;
        let reply = runtime.call("image_fs_info", runtime.images().image_fs_info(cri::ImageFsInfoRequest {})).await;
        reply.inspect_err(|error| tracing::warn!(%error, "cannot measure the images")).unwrap_or_default()
    }

    async fn writable_layers(&self) -> HashMap<String, cri::FilesystemUsage> {
        let (runtime, all) = (&self.0.runtime, cri::ListContainerStatsRequest::default());
        let reply = runtime.call("list_container_stats", runtime.containers().list_container_stats(all)).await;
        let reply =
            reply.inspect_err(|error| tracing::warn!(%error, "cannot measure containers' files")).unwrap_or_default();
        reply.stats.into_iter().filter_map(|stats| Some((stats.attributes?.id, stats.writable_layer?))).collect()
    }
}
