//! Requests and limits in the units of the kernel's cgroups.

use crate::config::Config;

pub(crate) const MIN_CPU_SHARES: i64 = 2;
pub(crate) const MAX_CPU_SHARES: i64 = 262_144;
const SHARES_PER_CORE: i64 = 1024;
pub(super) const MILLICORES_PER_CORE: i64 = 1000;
/// The kernel refuses a smaller CFS quota.
const MIN_QUOTA_MICROSECONDS: i64 = 1000;
const KIB: i64 = 1 << 10;
const MIB: i64 = 1 << 20;
const GIB: i64 = 1 << 30;

/// A CFS bandwidth limit, in microseconds.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) struct CpuQuota {
    pub(crate) period: i64,
    /// The CPU time allowed in each period, or `None` for no limit.
    pub(crate) quota: Option<i64>,
}

impl CpuQuota {
    /// Returns `None` if `cpuCFSQuota` is off.
    pub(crate) fn new(millicores: Option<i64>, config: &Config) -> Option<Self> {
        let period = i64::try_from(config.cpu_cfs_quota_period.as_micros())
            .ok()
            .filter(|_| config.cpu_cfs_quota)?;
        Some(Self {
            period,
            quota: millicores.map(|limit| {
                (limit.saturating_mul(period) / MILLICORES_PER_CORE).max(MIN_QUOTA_MICROSECONDS)
            }),
        })
    }
}

pub(crate) fn cpu_shares(millicores: i64) -> i64 {
    (millicores.saturating_mul(SHARES_PER_CORE) / MILLICORES_PER_CORE)
        .clamp(MIN_CPU_SHARES, MAX_CPU_SHARES)
}

/// A huge page size as the hugetlb cgroup controller names it, such as `2MB`.
pub(crate) fn page_size_name(bytes: i64) -> String {
    match bytes {
        GIB.. => format!("{}GB", bytes / GIB),
        MIB.. => format!("{}MB", bytes / MIB),
        _ => format!("{}KB", bytes / KIB),
    }
}
