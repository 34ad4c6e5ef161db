//! The systemd cgroup driver, which manages cgroups as transient slices.

use zbus::Variant;

use super::limits::CgroupLimits;
use crate::machine::cgroup_values::CpuQuota;
use crate::machine::memory_qos::MemoryControls;
use crate::machine::systemd::{Error, call};

const MICROSECONDS_PER_SECOND: i64 = 1_000_000;
/// As an unsigned number this is the largest value, which systemd reads as "no limit".
const INFINITY: i64 = -1;

type Properties = Vec<(&'static str, Variant<'static>)>;

/// Creates or updates a slice. systemd must know the limits, because a reload resets values that it did not set.
pub(super) async fn ensure(slice: &str, limits: &CgroupLimits, is_v2: bool) -> Result<(), Error> {
    let mut settings = properties(limits, is_v2);
    settings.push(("DefaultDependencies", false.into()));
    let auxiliary_units = Vec::<(&str, Properties)>::new();
    match call(
        "StartTransientUnit",
        &(slice, "replace", settings, auxiliary_units),
    )
    .await
    {
        Err(Error::UnitExists { .. }) => {
            let is_runtime_only = true;
            call(
                "SetUnitProperties",
                &(slice, is_runtime_only, properties(limits, is_v2)),
            )
            .await
        }
        outcome => outcome,
    }
}

pub(super) async fn stop(slice: &str) -> Result<(), Error> {
    match call("StopUnit", &(slice, "replace")).await {
        Err(Error::NoSuchUnit { .. }) => Ok(()),
        outcome => outcome,
    }
}

/// systemd rounds a quota down to a whole percent of a core, which could leave a pod less than its containers' total.
pub(super) fn round_up_to_whole_percent(quota: CpuQuota) -> CpuQuota {
    let round_up = |runtime: i64| {
        let percent = runtime.saturating_mul(100).saturating_add(quota.period - 1) / quota.period;
        runtime.max(percent.saturating_mul(quota.period) / 100)
    };
    CpuQuota {
        quota: quota.quota.map(round_up),
        ..quota
    }
}

fn properties(limits: &CgroupLimits, is_v2: bool) -> Properties {
    let per_second = |quota: CpuQuota| {
        quota.quota.map_or(INFINITY, |runtime| {
            runtime.saturating_mul(MICROSECONDS_PER_SECOND) / quota.period
        })
    };
    let memory_high = limits.memory_controls.high.map(|bytes| match bytes {
        MemoryControls::UNTHROTTLED => INFINITY,
        bytes => bytes,
    });
    let numbers = [
        if is_v2 {
            ("CPUWeight", limits.cpu_weight())
        } else {
            ("CPUShares", limits.cpu_shares)
        },
        (
            if is_v2 { "MemoryMax" } else { "MemoryLimit" },
            limits.memory,
        ),
        (
            "CPUQuotaPeriodUSec",
            limits.cpu_quota.map(|quota| quota.period),
        ),
        ("CPUQuotaPerSecUSec", limits.cpu_quota.map(per_second)),
        ("MemoryMin", limits.memory_controls.min),
        ("MemoryLow", limits.memory_controls.low),
        ("MemoryHigh", memory_high),
        ("TasksMax", limits.pids),
    ];
    let numbers = numbers
        .into_iter()
        .filter_map(|(name, number)| Some((name, number?.cast_unsigned().into())));
    let accounting = [
        "CPUAccounting",
        "MemoryAccounting",
        "TasksAccounting",
        if is_v2 {
            "IOAccounting"
        } else {
            "BlockIOAccounting"
        },
    ];
    numbers
        .chain(accounting.map(|name| (name, true.into())))
        .collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_quota_is_rounded_up_to_a_whole_percent() {
        let rounded = |runtime| {
            round_up_to_whole_percent(CpuQuota {
                period: 100_000,
                quota: Some(runtime),
            })
            .quota
        };
        assert_eq!([rounded(12_500), rounded(13_000)], [Some(13_000); 2]);
    }
}
