//! Slices, through systemd's own socket: a node need not have a D-Bus daemon.

use std::time::Duration;

use zbus::{DynamicType, Variant};

use super::limits::Limits;

type Properties = Vec<(&'static str, Variant<'static>)>;

/// Makes the slice or updates it. systemd keeps these values through a reload, which resets what it does not know of.
pub(super) async fn ensure(slice: &str, limits: &Limits, is_v2: bool) -> zbus::Result<()> {
    let mut settings = properties(limits, is_v2);
    settings.push(("DefaultDependencies", false.into()));
    let no_helpers = Vec::<(&str, Properties)>::new();
    match call("StartTransientUnit", &(slice, "replace", settings, no_helpers)).await {
        Err(error) if is(&error, "UnitExists") => {
            call("SetUnitProperties", &(slice, true, properties(limits, is_v2))).await
        }
        outcome => outcome,
    }
}

pub(super) async fn stop(slice: &str) -> zbus::Result<()> {
    match call("StopUnit", &(slice, "replace")).await {
        Err(error) if is(&error, "NoSuchUnit") => Ok(()),
        outcome => outcome,
    }
}

/// A connection per call: one that stays open is sent every unit's every change, and dies when systemd is upgraded.
async fn call(method: &str, arguments: &(impl serde::Serialize + DynamicType)) -> zbus::Result<()> {
    let builder = zbus::connection::Builder::address("unix:path=/run/systemd/private").p2p();
    let connection = builder.method_timeout(Duration::from_secs(30)).build().await?;
    let (service, manager) = (Some("org.freedesktop.systemd1"), Some("org.freedesktop.systemd1.Manager"));
    connection.call_method(service, "/org/freedesktop/systemd1", manager, method, arguments).await.map(drop)
}

fn is(error: &zbus::Error, name: &str) -> bool {
    matches!(error, zbus::Error::MethodError(given, ..) if given.as_str().strip_prefix("org.freedesktop.systemd1.") == Some(name))
}

fn properties(limits: &Limits, is_v2: bool) -> Properties {
    let per_second =
        |quota: super::CpuQuota| quota.runtime.map_or(-1, |runtime| runtime.saturating_mul(1_000_000) / quota.period);
    let numbers = [
        if is_v2 { ("CPUWeight", limits.cpu_weight()) } else { ("CPUShares", limits.cpu_shares) },
        (if is_v2 { "MemoryMax" } else { "MemoryLimit" }, limits.memory),
        ("CPUQuotaPeriodUSec", limits.cpu_quota.map(|quota| quota.period)),
        ("CPUQuotaPerSecUSec", limits.cpu_quota.map(per_second)),
        ("TasksMax", limits.pids),
    ];
    // -1 becomes the largest number, which to systemd means no limit.
    let numbers = numbers.into_iter().filter_map(|(name, number)| Some((name, number?.cast_unsigned().into())));
    let accounting = [
        "CPUAccounting",
        "MemoryAccounting",
        "TasksAccounting",
        if is_v2 { "IOAccounting" } else { "BlockIOAccounting" },
    ];
    numbers.chain(accounting.map(|name| (name, true.into()))).collect()
}
