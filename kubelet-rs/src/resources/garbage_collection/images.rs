//! Chooses unused images and removes them, as upstream's `ImageGCManager`.

use std::collections::{HashMap, HashSet};
use std::sync::LazyLock;

use component::metrics::counter_by;
use prometheus::IntCounterVec;
use tokio::time::Instant;

use crate::config::Config;
use crate::runtime::{Error, Runtime, cri};
use crate::stats::summary::FsStats;

static COLLECTED: LazyLock<IntCounterVec> = LazyLock::new(|| {
    let help = "Images that were removed, for their age or for space.";
    counter_by("kubelet_image_garbage_collected_total", help, &["reason"])
});

/// When each image was first detected and last used. The runtime records neither.
#[derive(Default)]
pub(crate) struct ImageRecords {
    by_id: HashMap<String, ImageRecord>,
    has_listed_images: bool,
}

#[derive(Clone, Copy)]
struct ImageRecord {
    first_detected: Instant,
    /// The image was in the first listing, so its real age is unknown.
    is_preexisting: bool,
    last_used: Option<Instant>,
}

/// How much space to free.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum FreeTarget {
    Bytes(u64),
    /// Under disk pressure, where the alternative is to evict pods.
    AllUnused,
}

impl FreeTarget {
    pub(super) fn bytes(self) -> u64 {
        match self {
            Self::Bytes(bytes) => bytes,
            Self::AllUnused => u64::MAX,
        }
    }
}

/// As upstream's `GarbageCollect`, this rounds the usage up to a whole percent. With the default thresholds,
/// garbage collection therefore starts one percent before eviction.
pub(super) fn bytes_to_free(image_fs: FsStats, config: &Config) -> u64 {
    let high = u64::from(config.image_gc_high_threshold_percent);
    let low = u64::from(config.image_gc_low_threshold_percent.min(100));
    let free_percent = image_fs
        .available_bytes
        .saturating_mul(100)
        .checked_div(image_fs.capacity_bytes)
        .unwrap_or(100);
    if high >= 100 || 100 - free_percent.min(100) < high {
        return 0;
    }
    (image_fs.capacity_bytes / 100 * (100 - low)).saturating_sub(image_fs.available_bytes)
}

/// An image that may be removed.
pub(super) struct Candidate {
    image: cri::Image,
    /// It has been unused for longer than `imageMaximumGCAge`, so it is removed even if no space is needed.
    is_too_old: bool,
}

/// Removes candidates until `wanted` bytes are freed, and returns the bytes freed. As upstream's `freeSpace`, it
/// skips an image that cannot be removed, and then returns the last such error.
pub(super) async fn free_space(
    runtime: &Runtime,
    candidates: Vec<Candidate>,
    wanted: u64,
) -> Result<u64, Error> {
    let mut freed = 0;
    let mut failure = None;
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
            Ok(_) => {
                freed += image.size;
                let reason = if is_too_old { "age" } else { "space" };
                COLLECTED.with_label_values(&[reason]).inc();
            }
            Err(error) => {
                tracing::warn!(id = image.id, %error, "cannot remove an unused image");
                let message = format!("cannot remove the image {}: {}", image.id, error.message);
                failure = Some(Error { message, ..error });
            }
        }
    }
    failure.map_or(Ok(freed), Err)
}

impl ImageRecords {
    /// Updates the records, and returns the images that may be removed: first those that were never used, then the
    /// least recently used.
    pub(super) fn candidates(
        &mut self,
        mut images: Vec<cri::Image>,
        in_use: &HashSet<String>,
        config: &Config,
        target: FreeTarget,
        now: Instant,
    ) -> Vec<Candidate> {
        let is_used = |image: &cri::Image| {
            in_use.contains(&image.id)
                || image
                    .repo_digests
                    .iter()
                    .any(|digest| in_use.contains(digest))
        };
        let new_record = ImageRecord {
            first_detected: now,
            is_preexisting: !self.has_listed_images,
            last_used: None,
        };
        let updated_record = |image: &cri::Image| {
            let mut record = self.by_id.get(&image.id).copied().unwrap_or(new_record);
            if is_used(image) {
                record.last_used = Some(now);
            }
            (image.id.clone(), record)
        };
        self.by_id = images.iter().map(updated_record).collect();
        self.has_listed_images = true;

        let record_of = |image: &cri::Image| self.by_id[&image.id];
        // A young image may just have been pulled for a container that is about to be created.
        let is_old_enough = |record: ImageRecord| {
            now >= record.first_detected + config.image_minimum_gc_age
                || (record.is_preexisting && target == FreeTarget::AllUnused)
        };
        images.retain(|image| !image.pinned && !is_used(image) && is_old_enough(record_of(image)));
        images.sort_by_key(|image| {
            let record = record_of(image);
            (record.last_used, record.first_detected)
        });
        let max_age = config.image_maximum_gc_age;
        let candidate = |image| {
            let record = record_of(&image);
            let unused_since = record.last_used.unwrap_or(record.first_detected);
            Candidate {
                is_too_old: !max_age.is_zero() && now > unused_since + max_age,
                image,
            }
        };
        images.into_iter().map(candidate).collect()
    }
}

#[cfg(test)]
mod tests {
    use std::sync::{Arc, Mutex};
    use std::time::Duration;

    use futures::FutureExt;
    use tonic::Status;

    use super::*;
    use crate::runtime::service::{ContainerEvents, ResponseFuture, RuntimeService};

    fn image(id: &str) -> cri::Image {
        cri::Image {
            id: id.to_owned(),
            size: 10,
            pinned: id == "pinned",
            ..Default::default()
        }
    }

    #[test]
    fn least_recently_used_images_come_first_and_young_pinned_or_used_ones_are_kept() {
        let config = Config::for_test(&[]);
        let start = Instant::now();
        let mut records = ImageRecords::default();
        let mut candidates = |minute: u64, images: &[&str], in_use: &[&str]| {
            let images = images.iter().copied().map(image).collect();
            let in_use = in_use.iter().map(ToString::to_string).collect();
            let now = start + Duration::from_secs(60 * minute);
            let found = records.candidates(images, &in_use, &config, FreeTarget::Bytes(1), now);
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

    /// Records the images that it removes, and fails to remove `stuck`.
    #[derive(Default)]
    struct FakeImageService(Mutex<Vec<String>>);

    impl RuntimeService for FakeImageService {
        fn remove_image(
            &self,
            request: cri::RemoveImageRequest,
        ) -> ResponseFuture<'_, cri::RemoveImageResponse> {
            let id = request.image.unwrap().image;
            if id == "stuck" {
                return std::future::ready(Err(Status::unknown("it is busy"))).boxed();
            }
            self.0.lock().unwrap().push(id);
            std::future::ready(Ok(cri::RemoveImageResponse {})).boxed()
        }

        fn get_container_events(&self) -> ResponseFuture<'_, ContainerEvents> {
            std::future::pending().boxed()
        }
    }

    #[tokio::test]
    async fn a_failed_removal_is_skipped_and_removal_stops_at_the_target() {
        let store = Arc::new(FakeImageService::default());
        let runtime = Runtime::new(store.clone(), Duration::from_secs(60));
        let candidates = ["stuck", "a", "b", "spare", "ancient"].map(|id| Candidate {
            image: image(id),
            is_too_old: id == "ancient",
        });
        let error = free_space(&runtime, candidates.into(), 20)
            .await
            .unwrap_err();
        assert_eq!(error.message, "cannot remove the image stuck: it is busy");
        assert_eq!(*store.0.lock().unwrap(), ["a", "b", "ancient"]);
    }

    #[test]
    fn image_gc_starts_before_eviction() {
        let wanted = |available_bytes| {
            let image_fs = FsStats {
                available_bytes,
                capacity_bytes: 1000,
                ..FsStats::default()
            };
            bytes_to_free(image_fs, &Config::for_test(&[]))
        };
        assert_eq!([wanted(160), wanted(159)], [0, 41]);
    }
}
