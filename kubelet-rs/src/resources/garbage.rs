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
use crate::stats::Stats;

const PERIOD: Duration = Duration::from_secs(5 * 60);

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
pub(crate) struct History(HashMap<String, Sighting>);

#[derive(Clone, Copy)]
struct Sighting {
    first: Instant,
    /// Those that were there at the first look are of unknown age, and count as old.
    is_of_age_at: Instant,
    last_use: Option<Instant>,
}

impl Collector {
    pub(crate) async fn run(self) {
        let config = &self.config;
        while config.image_gc_high_threshold_percent < 100 || !config.image_maximum_gc_age.is_zero()
        {
            let disk = self
                .stats
                .file_systems()
                .await
                .1
                .filter(|_| config.image_gc_high_threshold_percent < 100);
            let wanted = disk.map_or(0, |disk| {
                let free_at =
                    |percent: u32| disk.capacity_bytes / 100 * u64::from(100 - percent.min(100));
                let is_full =
                    disk.available_bytes <= free_at(config.image_gc_high_threshold_percent);
                if is_full {
                    free_at(config.image_gc_low_threshold_percent)
                        .saturating_sub(disk.available_bytes)
                } else {
                    0
                }
            });
            match self.remove_images(wanted).await {
                Ok(freed) if freed >= wanted => {}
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
            tokio::time::sleep(PERIOD).await;
        }
    }

    /// All that can go without stopping a pod.
    pub(super) async fn reclaim_all(&self) {
        for snapshot in self.pods.all() {
            self.remove_remains(&snapshot.pod).await;
        }
        if let Err(error) = self.remove_images(u64::MAX).await {
            tracing::warn!(%error, "cannot remove unused images");
        }
    }

    /// The containers and logs of a pod that has ended. Its status keeps what it says of them.
    pub(super) async fn remove_remains(&self, pod: &Pod) {
        let Some(snapshot) = self
            .pods
            .by_uid(pod.pod_uid())
            .filter(|snapshot| snapshot.is_released)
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
    async fn remove_images(&self, wanted: u64) -> Result<u64, Error> {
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
        let doomed = self
            .history
            .lock()
            .unwrap_or_else(PoisonError::into_inner)
            .choose(
                images,
                &in_use.collect(),
                wanted,
                &self.config,
                Instant::now(),
            );
        let mut freed = 0;
        for image in doomed {
            tracing::info!(id = image.id, names = ?image.repo_tags, bytes = image.size, "removing an unused image");
            let request = cri::RemoveImageRequest {
                image: Some(cri::ImageSpec {
                    image: image.id,
                    ..Default::default()
                }),
            };
            runtime.call(request).await?;
            freed += image.size;
        }
        Ok(freed)
    }
}

impl History {
    /// Those unused for too long, and then the least recently used until `wanted` bytes are reached.
    fn choose(
        &mut self,
        mut images: Vec<cri::Image>,
        in_use: &HashSet<String>,
        wanted: u64,
        config: &Config,
        now: Instant,
    ) -> Vec<cri::Image> {
        let is_used = |image: &cri::Image| {
            in_use.contains(&image.id)
                || image
                    .repo_digests
                    .iter()
                    .any(|digest| in_use.contains(digest))
        };
        let is_of_age_at = if self.0.is_empty() {
            now
        } else {
            now + config.image_minimum_gc_age
        };
        let sighting = |image: &cri::Image| {
            let known = self.0.get(&image.id).copied().unwrap_or(Sighting {
                first: now,
                is_of_age_at,
                last_use: None,
            });
            (
                image.id.clone(),
                Sighting {
                    last_use: is_used(image).then_some(now).or(known.last_use),
                    ..known
                },
            )
        };
        self.0 = images.iter().map(sighting).collect();
        // A young image may just have been pulled for a container that is about to be created.
        images.retain(|image| {
            !image.pinned && !is_used(image) && now >= self.0[&image.id].is_of_age_at
        });
        let idle_since = |image: &cri::Image| {
            self.0[&image.id]
                .last_use
                .unwrap_or(self.0[&image.id].first)
        };
        images.sort_by_key(idle_since);
        let mut freed = 0u64;
        images.retain(|image| {
            let is_too_old = !config.image_maximum_gc_age.is_zero()
                && now > idle_since(image) + config.image_maximum_gc_age;
            let goes = is_too_old || freed < wanted;
            freed += if goes { image.size } else { 0 };
            goes
        });
        images
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_least_recently_used_go_first_but_never_a_young_pinned_or_used_one() {
        let image = |id: &str| cri::Image {
            id: id.to_owned(),
            size: 10,
            pinned: id == "pinned",
            ..Default::default()
        };
        let (config, start, mut history) =
            (Config::for_test(&[]), Instant::now(), History::default());
        let mut chosen = |minute: u64, images: &[&str], in_use: &[&str], wanted| {
            let (images, in_use) = (
                images.iter().copied().map(image).collect(),
                in_use.iter().map(ToString::to_string).collect(),
            );
            history
                .choose(
                    images,
                    &in_use,
                    wanted,
                    &config,
                    start + Duration::from_secs(60 * minute),
                )
                .into_iter()
                .map(|image| image.id)
                .collect::<Vec<_>>()
        };
        let all = ["recent", "old", "pinned", "used", "young"];
        assert!(chosen(0, &all[..4], &[], 0).is_empty());
        assert!(chosen(5, &all[..4], &["recent"], 0).is_empty());
        assert_eq!(chosen(10, &all, &["used"], 1), ["old"]);
        assert_eq!(chosen(11, &all, &["used"], u64::MAX), ["old", "recent"]);
    }
}
