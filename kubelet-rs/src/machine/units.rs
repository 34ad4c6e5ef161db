//! Requests and limits in the units of the kernel's cgroups.

use crate::config::Config;

pub(crate) const FEWEST_SHARES: i64 = 2;
pub(crate) const MOST_SHARES: i64 = 262_144;
const SHORTEST_QUOTA: i64 = 1000;

/// In microseconds.
#[derive(Clone, Copy, Debug)]
pub(crate) struct CpuQuota {
    pub(crate) period: i64,
    /// None for no limit.
    pub(crate) runtime: Option<i64>,
}

impl CpuQuota {
    /// None if the node does not enforce CPU limits.
    pub(crate) fn new(millicores: Option<i64>, config: &Config) -> Option<Self> {
        let period = i64::try_from(config.cpu_cfs_quota_period.as_micros())
            .ok()
            .filter(|_| config.cpu_cfs_quota)?;
        Some(Self {
            period,
            runtime: millicores
                .map(|limit| (limit.saturating_mul(period) / 1000).max(SHORTEST_QUOTA)),
        })
    }
}

pub(crate) fn cpu_shares(millicores: i64) -> i64 {
    (millicores.saturating_mul(1024) / 1000).clamp(FEWEST_SHARES, MOST_SHARES)
}

/// As the kernel names it, such as `2MB`.
pub(crate) fn page_size_name(bytes: i64) -> String {
    let (shift, unit) = [(30, "GB"), (20, "MB")]
        .into_iter()
        .find(|(shift, _)| bytes >> shift > 0)
        .unwrap_or((10, "KB"));
    format!("{}{unit}", bytes >> shift)
}
