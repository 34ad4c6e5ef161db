//! The release that the proxy stands in for, and its feature gates.

use component::config::Layers;
use component::features::{Gate, GivenGates, Release, UnknownRelease, minor_version};
use serde_json::Value;

use super::error::Error;

pub(super) const RELEASE_FLAG: &str = "emulated-version";
/// The chart sets this and not the flag, which would stop an older image.
pub(super) const RELEASE_VARIABLE: &str = "PROXY_RS_EMULATED_VERSION";
/// The proxy sets this for itself when it has found the API server to be older.
pub(crate) const RELEASE_LIMIT_VARIABLE: &str = "PROXY_RS_API_SERVER_RELEASE";

/// The gates that have an effect on the proxy.
pub(crate) const GATES: [Gate; 5] = [
    Gate::AllowServiceExternalIPs,
    Gate::ComponentFlagz,
    Gate::ComponentStatusz,
    Gate::KubeProxyIPVS,
    Gate::PreferSameTrafficDistribution,
];

/// The flag's release, or else the variable's. A chart may be newer than its image, so the variable may name a release
/// beyond ours, and then gives our newest.
pub(super) fn release(flags: &Layers, variable: Option<&str>) -> Result<Release, Error> {
    let invalid = |origin| move |source: UnknownRelease| Error::Release { origin, source };
    if let Some(flag) = flags.given(RELEASE_FLAG).and_then(Value::as_str) {
        return flag.parse().map_err(invalid("--emulated-version"));
    }
    match variable {
        None | Some("") => Ok(Release::default()),
        Some(text) if minor_version(text) > Some(Release::NEWEST.minor()) => Ok(Release::NEWEST),
        Some(text) => text.parse().map_err(invalid(RELEASE_VARIABLE)),
    }
}

pub(super) fn gate_warnings(given: &GivenGates) -> impl Iterator<Item = String> {
    let inert = component::features::inert_gates(given, &GATES);
    inert.map(|name| format!("the feature gate {name} has no effect"))
}
