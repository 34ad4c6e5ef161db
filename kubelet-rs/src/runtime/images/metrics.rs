//! Upstream's histogram of pulls.

use std::sync::LazyLock;
use std::time::Duration;

use component::metrics::histogram_by;
use prometheus::HistogramVec;

const MB: u64 = 1 << 20;
const GB: u64 = 1 << 30;

/// Each class holds the images up to its size.
const SIZE_CLASSES: [(u64, &str); 11] = [
    (10 * MB, "0-10MB"),
    (100 * MB, "10MB-100MB"),
    (500 * MB, "100MB-500MB"),
    (GB, "500MB-1GB"),
    (5 * GB, "1GB-5GB"),
    (10 * GB, "5GB-10GB"),
    (20 * GB, "10GB-20GB"),
    (30 * GB, "20GB-30GB"),
    (40 * GB, "30GB-40GB"),
    (60 * GB, "40GB-60GB"),
    (100 * GB, "60GB-100GB"),
];

static PULL_DURATION: LazyLock<HistogramVec> = LazyLock::new(|| {
    let seconds = [
        1, 5, 10, 20, 30, 60, 120, 180, 240, 300, 360, 480, 600, 900, 1200, 1800, 2700, 3600,
    ];
    histogram_by(
        "kubelet_image_pull_duration_seconds",
        "Time of the pulls that have succeeded.",
        &["image_size_in_bytes"],
        &seconds.map(f64::from),
    )
});

pub(super) fn record_pull(image_bytes: u64, duration: Duration) {
    let class = SIZE_CLASSES.iter().find(|(most, _)| image_bytes <= *most);
    PULL_DURATION
        .with_label_values(&[class.map_or("GT100GB", |(_, name)| name)])
        .observe(duration.as_secs_f64());
}
