//! Removes unused images, and under disk pressure what finished pods have left.
//! A live pod's old containers are removed by its own task.

use std::collections::{HashMap, HashSet};
use std::sync::{Arc, Mutex, PoisonError};
use std::time::Duration;

use k8s_openapi::api::core::v1::Pod;
use tokio::time::Instant;

use crate::config::Config;
use crate::events::{Recorder, Severity};
use crate::registry::Registry;
use crate::runtime::{Error, Runtime, cri};
use crate::spec::{LogFolder, PodExt};
use crate::stats::{FsStats, Stats};

const PERIOD: Duration = Duration::from_secs(5 * 60);
const ANSWER_TIMEOUT: Duration = Duration::from_secs(10);

#[derive(Clone)]
pub(crate) struct Collector {
    pub(crate) config: Arc<Config>,
    pub(crate) runtime: Runtime,
    pub(crate) stats: Stats,
    pub(crate) pods: Registry,
    pub(crate) recorder: Recorder,
    pub(crate) history: Arc<Mutex<History>>,
}

/// When each image was first seen and last used. The runtime records neither.
#[derive(Default)]
pub(crate) struct History(Option<HashMap<String, Sighting>>);

#[derive(Clone, Copy)]
struct Sighting {
    first: Instant,
    /// It was there at the first look, and so may be of any age.
    is_inherited: bool,
    last_use: Option<Instant>,
}

/// How much room is wanted.
#[derive(Clone, Copy, PartialEq)]
enum Demand {
    Bytes(u64),
    /// Pods are evicted otherwise.
    Everything,
}

impl Collector {
    /// With image collection off it still notes when images are used, which eviction goes by.
    pub(crate) async fn run(self) {
        let mut is_first_look = true;
        loop {
            let wanted = self
                .stats
                .disks()
                .await
                .images
                .map_or(0, |disk| bytes_to_free(disk, &self.config));
            let mut pause = PERIOD;
            match self.remove_images(Demand::Bytes(wanted)).await {
                Ok(freed) if freed >= wanted => {}
                // All images count as new then, since a new node's pods have yet to use those that it came with.
                Ok(_) if is_first_look => pause = PERIOD.min(self.config.image_minimum_gc_age),
                Ok(freed) => {
                    let figures = format!(
                        "Attempted to free {wanted} bytes, but only found {freed} bytes eligible to free."
                    );
                    let message =
                        format!("Failed to garbage collect required amount of images. {figures}");
                    self.recorder
                        .node(Severity::Warning, "FreeDiskSpaceFailed", message);
                }
                Err(error) => {
                    self.recorder
                        .node(Severity::Warning, "ImageGCFailed", error.to_string())
                }
            }
            is_first_look = false;
            tokio::time::sleep(pause).await;
        }
    }

    /// Removes all that can go without stopping a pod. Fails as soon as the runtime is found not to answer.
    pub(super) async fn reclaim(&self, with_images: bool) -> Result<(), Error> {
        tokio::select! {
            error = self.until_runtime_is_silent() => Err(error),
            () = self.remove_all_unused(with_images) => self.ask_runtime().await,
        }
    }

    async fn until_runtime_is_silent(&self) -> Error {
        loop {
            if let Err(error) = self.ask_runtime().await {
                return error;
            }
            tokio::time::sleep(ANSWER_TIMEOUT).await;
        }
    }

    async fn ask_runtime(&self) -> Result<(), Error> {
        let request = cri::VersionRequest::default();
        self.runtime
            .call_within(ANSWER_TIMEOUT, request)
            .await
            .map(drop)
    }

    async fn remove_all_unused(&self, with_images: bool) {
        for snapshot in self.pods.all() {
            self.remove_remains(&snapshot.pod).await;
        }
        if with_images && let Err(error) = self.remove_images(Demand::Everything).await {
            tracing::warn!(%error, "cannot remove unused images");
        }
    }

    /// The containers and logs of a pod that has ended. Its status keeps what it says of them.
    pub(super) async fn remove_remains(&self, pod: &Pod) {
        let Some(snapshot) = self
            .pods
            .by_uid(pod.pod_uid())
            .filter(|snapshot| snapshot.is_released && snapshot.pod.has_finished())
        else {
            return;
        };
        if let Err(error) = self.runtime.remove_all(&snapshot.observed).await {
            return tracing::warn!(pod = pod.full_name(), %error, "cannot remove a finished pod's sandbox");
        }
        // What stays is tried again when the pod is deleted.
        tokio::fs::remove_dir_all(LogFolder::new(&self.config.pod_logs_dir, pod).path())
            .await
            .ok();
    }

    /// Returns the bytes freed.
    async fn remove_images(&self, demand: Demand) -> Result<u64, Error> {
        let runtime = &self.runtime;
        let images = runtime
            .call(cri::ListImagesRequest::default())
            .await?
            .images;
        let (_, containers) = runtime.list(HashMap::new()).await?;
        let in_use = containers.into_iter().flat_map(|container| {
            [
                container.image_ref,
                container.image_id,
                container.image.unwrap_or_default().image,
            ]
        });
        let candidates = self
            .history
            .lock()
            .unwrap_or_else(PoisonError::into_inner)
            .candidates(
                images,
                &in_use.collect(),
                &self.config,
                demand,
                Instant::now(),
            );
        let wanted = if let Demand::Bytes(bytes) = demand {
            bytes
        } else {
            u64::MAX
        };
        remove(runtime, candidates, wanted).await
    }
}

/// As upstream's `GarbageCollect`, which rounds the use up. So by default it begins a percent before eviction would.
fn bytes_to_free(disk: FsStats, config: &Config) -> u64 {
    let high = u64::from(config.image_gc_high_threshold_percent);
    let low = u64::from(config.image_gc_low_threshold_percent.min(100));
    let free_percent = disk
        .available_bytes
        .saturating_mul(100)
        .checked_div(disk.capacity_bytes)
        .unwrap_or(100);
    if high >= 100 || 100 - free_percent.min(100) < high {
        return 0;
    }
    (disk.capacity_bytes / 100 * (100 - low)).saturating_sub(disk.available_bytes)
}

struct Candidate {
    image: cri::Image,
    /// It goes even if no room is wanted.
    is_too_old: bool,
}

/// As upstream's `freeSpace`, an image that cannot be removed makes way for the next. The last such error is returned.
async fn remove(runtime: &Runtime, candidates: Vec<Candidate>, wanted: u64) -> Result<u64, Error> {
    let (mut freed, mut failure) = (0, None);
    for Candidate { image, is_too_old } in candidates {
        if freed >= wanted && !is_too_old {
            continue;
        }
        tracing::info!(id = image.id, names = ?image.repo_tags, bytes = image.size, "removing an unused image");
        let request = cri::RemoveImageRequest {
            image: Some(cri::ImageSpec {
                image: image.id.clone(),
                ..Default::default()
            }),
        };
        match runtime.call(request).await {
            Ok(_) => freed += image.size,
            Err(error) => {
                tracing::warn!(id = image.id, %error, "cannot remove an unused image");
                let message = format!("cannot remove the image {}: {}", image.id, error.message);
                failure = Some(Error { message, ..error });
            }
        }
    }
    failure.map_or(Ok(freed), Err)
}

impl History {
    /// The images that may go: those that were never used first, and then the least recently used.
    fn candidates(
        &mut self,
        mut images: Vec<cri::Image>,
        in_use: &HashSet<String>,
        config: &Config,
        demand: Demand,
        now: Instant,
    ) -> Vec<Candidate> {
        let is_used = |image: &cri::Image| {
            in_use.contains(&image.id)
                || image
                    .repo_digests
                    .iter()
                    .any(|digest| in_use.contains(digest))
        };
        let is_inherited = self.0.is_none();
        let before = self.0.take().unwrap_or_default();
        let sighting = |image: &cri::Image| {
            let new = Sighting {
                first: now,
                is_inherited,
                last_use: None,
            };
            let known = before.get(&image.id).copied().unwrap_or(new);
            let last_use = is_used(image).then_some(now).or(known.last_use);
            (image.id.clone(), Sighting { last_use, ..known })
        };
        let seen = &*self.0.insert(images.iter().map(sighting).collect());
        // A young image may just have been pulled for a container that is about to be created.
        let is_of_age = |sighting: Sighting| {
            now >= sighting.first + config.image_minimum_gc_age
                || (sighting.is_inherited && demand == Demand::Everything)
        };
        images.retain(|image| !image.pinned && !is_used(image) && is_of_age(seen[&image.id]));
        images.sort_by_key(|image| (seen[&image.id].last_use, seen[&image.id].first));
        let idle_since =
            |image: &cri::Image| seen[&image.id].last_use.unwrap_or(seen[&image.id].first);
        let most_age = config.image_maximum_gc_age;
        let candidate = |image| Candidate {
            is_too_old: !most_age.is_zero() && now > idle_since(&image) + most_age,
            image,
        };
        images.into_iter().map(candidate).collect()
    }
}

#[cfg(test)]
mod tests {
    use futures::FutureExt;
    use tonic::Status;

    use super::*;
    use crate::runtime::service::{ContainerEvents, Reply, RuntimeService};

    fn image(id: &str) -> cri::Image {
        cri::Image {
            id: id.to_owned(),
            size: 10,
            pinned: id == "pinned",
            ..Default::default()
        }
    }

    #[test]
    fn the_least_recently_used_go_first_but_never_a_young_pinned_or_used_one() {
        let (config, start) = (Config::for_test(&[]), Instant::now());
        let mut history = History::default();
        let mut candidates = |minute: u64, images: &[&str], in_use: &[&str]| {
            let images = images.iter().copied().map(image).collect();
            let in_use = in_use.iter().map(ToString::to_string).collect();
            let now = start + Duration::from_secs(60 * minute);
            let found = history.candidates(images, &in_use, &config, Demand::Bytes(1), now);
            assert!(found.iter().all(|candidate| !candidate.is_too_old));
            found
                .into_iter()
                .map(|candidate| candidate.image.id)
                .collect::<Vec<_>>()
        };
        let all = ["recent", "old", "pinned", "used", "young"];
        assert_eq!(candidates(0, &all[..4], &[]), [""; 0]);
        candidates(5, &all[..4], &["recent"]);
        assert_eq!(candidates(10, &all, &["used"]), ["old", "recent"]);
        assert_eq!(candidates(11, &all, &["used"]), ["old", "recent"]);
        assert_eq!(candidates(15, &all, &["used"]), ["old", "young", "recent"]);
    }

    /// It removes any image but `stuck`, and records those.
    #[derive(Default)]
    struct ImageStore(Mutex<Vec<String>>);

    impl RuntimeService for ImageStore {
        fn remove_image(
            &self,
            request: cri::RemoveImageRequest,
        ) -> Reply<'_, cri::RemoveImageResponse> {
            let id = request.image.unwrap().image;
            if id == "stuck" {
                return std::future::ready(Err(Status::unknown("it is busy"))).boxed();
            }
            self.0.lock().unwrap().push(id);
            std::future::ready(Ok(cri::RemoveImageResponse {})).boxed()
        }

        fn get_container_events(&self) -> Reply<'_, ContainerEvents> {
            std::future::pending().boxed()
        }
    }

    #[tokio::test]
    async fn removal_goes_on_past_an_image_that_cannot_be_removed_until_enough_is_free() {
        let store = Arc::new(ImageStore::default());
        let runtime = Runtime::new(store.clone(), Duration::from_secs(60));
        let candidates = ["stuck", "a", "b", "spare", "ancient"].map(|id| Candidate {
            image: image(id),
            is_too_old: id == "ancient",
        });
        let error = remove(&runtime, candidates.into(), 20).await.unwrap_err();
        assert_eq!(error.message, "cannot remove the image stuck: it is busy");
        assert_eq!(*store.0.lock().unwrap(), ["a", "b", "ancient"]);
    }

    #[test]
    fn collection_begins_before_eviction_would() {
        let wanted = |available_bytes| {
            let disk = FsStats {
                available_bytes,
                capacity_bytes: 1000,
                ..FsStats::default()
            };
            bytes_to_free(disk, &Config::for_test(&[]))
        };
        assert_eq!([wanted(160), wanted(159)], [0, 41]);
    }
}
