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

/// The earlier samples, and the latest rate.
#[derive(Clone, Copy)]
struct Baseline {
    /// What the next rate is computed from.
    reading: Reading,
    /// Takes its place once it is old enough. A short interval could miss all work of a container that mostly sleeps.
    successor: Reading,
    nanocores: Option<u64>,
}

#[derive(Clone, Copy)]
struct Reading {
    time: Timestamp,
    used: Duration,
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
        let now = Reading {
            time: cgroup.time,
            used: cgroup.cpu.total,
        };
        let age = |reading: Reading| reading.time.duration_until(now.time).unsigned_abs();
        let fresh = Baseline {
            reading: now,
            successor: now,
            nanocores: None,
        };
        let mut baseline = self.0.get(&cgroup.path).copied().unwrap_or(fresh);
        if age(baseline.successor) >= BASELINE_REFRESH_INTERVAL {
            baseline.reading = std::mem::replace(&mut baseline.successor, now);
        }
        let elapsed = age(baseline.reading);
        match now.used.checked_sub(baseline.reading.used) {
            _ if elapsed < MIN_RATE_INTERVAL => baseline,
            Some(used) if elapsed <= MAX_RATE_INTERVAL => Baseline {
                nanocores: Some((used.div_duration_f64(elapsed) * NANOCORES_PER_CORE) as u64),
                ..baseline
            },
            _ => fresh,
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
            (10_600, 1_000, Some(94)),
            (12_000, 3_000, Some(250)),
            (20_000, 3_000, Some(200)),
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
