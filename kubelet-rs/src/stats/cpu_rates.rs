//! Computes `usageNanoCores`. There is no background scan, so a rate spans from an earlier request to the present one.

use std::collections::HashMap;
use std::time::Duration;

use jiff::Timestamp;

use super::cgroup_stats::CgroupStats;

/// Covers several CFS periods, so that throttling evens out.
pub(super) const MIN_RATE_INTERVAL: Duration = Duration::from_millis(500);
/// A baseline is replaced once it is this old.
const BASELINE_REFRESH_INTERVAL: Duration = Duration::from_secs(10);
/// A baseline older than this gives no rate.
const MAX_RATE_INTERVAL: Duration = Duration::from_secs(120);
const NANOCORES_PER_CORE: f64 = 1e9;

/// Keyed by cgroup path.
#[derive(Clone, Default)]
pub(super) struct CpuRates(HashMap<String, Baseline>);

/// The earlier sample that the next rate is computed from, and the latest rate.
#[derive(Clone, Copy)]
struct Baseline {
    time: Timestamp,
    used: Duration,
    nanocores: Option<u64>,
}

impl CpuRates {
    /// Also forgets every cgroup that is not in `cgroups`.
    pub(super) fn update<'a>(&mut self, cgroups: impl Iterator<Item = &'a CgroupStats>) {
        self.0 = cgroups
            .map(|cgroup| (cgroup.path.clone(), self.next_baseline(cgroup)))
            .collect();
    }

    pub(super) fn nanocores(&self, cgroup: &CgroupStats) -> Option<u64> {
        self.0.get(&cgroup.path)?.nanocores
    }

    fn next_baseline(&self, cgroup: &CgroupStats) -> Baseline {
        let fresh = Baseline {
            time: cgroup.time,
            used: cgroup.cpu.total,
            nanocores: None,
        };
        let Some(&before) = self.0.get(&cgroup.path) else {
            return fresh;
        };
        let elapsed = before.time.duration_until(cgroup.time).unsigned_abs();
        if elapsed < MIN_RATE_INTERVAL {
            return before;
        }
        if elapsed > MAX_RATE_INTERVAL {
            return fresh;
        }
        let Some(used) = cgroup.cpu.total.checked_sub(before.used) else {
            return fresh;
        };
        let nanocores = Some((used.div_duration_f64(elapsed) * NANOCORES_PER_CORE) as u64);
        let baseline = if elapsed < BASELINE_REFRESH_INTERVAL {
            before
        } else {
            fresh
        };
        Baseline {
            nanocores,
            ..baseline
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_rate_needs_a_baseline_that_is_neither_too_recent_nor_too_old() {
        let mut rates = CpuRates::default();
        let steps = [
            (0, 0, None),
            (100, 100, None),
            (1_000, 500, Some(500)),
            (10_000, 1_000, Some(100)),
            (10_100, 1_100, Some(100)),
            (12_000, 3_000, Some(1_000)),
            (500_000, 4_000, None),
        ];
        for (at, used, millicores) in steps {
            let mut cgroup = CgroupStats {
                time: Timestamp::from_millisecond(at).unwrap(),
                ..CgroupStats::default()
            };
            cgroup.cpu.total = Duration::from_millis(used);
            rates.update([&cgroup].into_iter());
            assert_eq!(
                rates
                    .nanocores(&cgroup)
                    .map(|nanocores| nanocores / 1_000_000),
                millicores,
                "at {at} ms"
            );
        }
    }
}
