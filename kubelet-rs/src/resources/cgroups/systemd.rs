//! Cgroups as systemd's slices.

use zbus::Variant;

use super::limits::Limits;
use crate::machine::systemd::{Error, call};
use crate::machine::units::CpuQuota;

type Properties = Vec<(&'static str, Variant<'static>)>;

/// Makes the slice or updates it. systemd keeps these values through a reload, which resets what it does not know of.
pub(super) async fn ensure(slice: &str, limits: &Limits, is_v2: bool) -> Result<(), Error> {
    let mut settings = properties(limits, is_v2);
    settings.push(("DefaultDependencies", false.into()));
    let no_helpers = Vec::<(&str, Properties)>::new();
    match call(
        "StartTransientUnit",
        &(slice, "replace", settings, no_helpers),
    )
    .await
    {
        Err(error) if error.is("UnitExists") => {
            call(
                "SetUnitProperties",
                &(slice, true, properties(limits, is_v2)),
            )
            .await
        }
        outcome => outcome,
    }
}

pub(super) async fn stop(slice: &str) -> Result<(), Error> {
    match call("StopUnit", &(slice, "replace")).await {
        Err(error) if error.is("NoSuchUnit") => Ok(()),
        outcome => outcome,
    }
}

/// systemd keeps whole percents of a core and rounds down, to below what the pod's containers have between them.
pub(super) fn in_whole_percent(quota: CpuQuota) -> CpuQuota {
    let round_up = |runtime: i64| {
        let percent = runtime.saturating_mul(100).saturating_add(quota.period - 1) / quota.period;
        runtime.max(percent.saturating_mul(quota.period) / 100)
    };
    CpuQuota {
        runtime: quota.runtime.map(round_up),
        ..quota
    }
}

fn properties(limits: &Limits, is_v2: bool) -> Properties {
    let per_second = |quota: CpuQuota| {
        quota.runtime.map_or(-1, |runtime| {
            runtime.saturating_mul(1_000_000) / quota.period
        })
    };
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
        ("TasksMax", limits.pids),
    ];
    // -1 becomes the largest number, which to systemd means no limit.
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
            in_whole_percent(CpuQuota {
                period: 100_000,
                runtime: Some(runtime),
            })
            .runtime
        };
        assert_eq!([rounded(12_500), rounded(13_000)], [Some(13_000); 2]);
    }
}
