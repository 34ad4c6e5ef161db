//! The health that drivers report of their devices, and how `allocatedResourcesStatus` shows it. No I/O.

use std::collections::BTreeMap;
use std::time::Duration;

use k8s_openapi::api::core::v1::{Container, Pod, ResourceHealth, ResourceStatus};
use tokio::time::Instant;

use super::protocol::{DeviceHealth, HealthStatus};
use super::state::{ClaimState, Device};
use crate::spec::claims;

const DEFAULT_TIMEOUT: Duration = Duration::from_secs(30);
/// In bytes. The API server refuses a status with a longer message.
const MAX_MESSAGE_LENGTH: usize = 1024;
const ELLIPSIS: &str = "...";
const UNKNOWN: &str = "Unknown";

#[derive(Clone, Debug, PartialEq)]
pub(super) struct Report {
    health: &'static str,
    message: Option<String>,
}

/// By pool and device. Each report comes with the time until which it holds.
#[derive(Default)]
pub(super) struct DeviceReports(BTreeMap<(String, String), (Report, Instant)>);

impl DeviceReports {
    pub(super) fn get(&self, device: &Device) -> Option<&Report> {
        let key = (device.pool_name.clone(), device.device_name.clone());
        self.0.get(&key).map(|(report, _)| report)
    }

    /// Adds these reports and drops those that have expired. Returns whether any health or message has changed.
    pub(super) fn update(&mut self, devices: Vec<DeviceHealth>, now: Instant) -> bool {
        let mut has_changed = false;
        for device in devices {
            // The cap keeps the sum below from overflowing.
            let timeout = match device.health_check_timeout_seconds.min(i32::MAX.into()) {
                ..=0 => DEFAULT_TIMEOUT,
                seconds => Duration::from_secs(seconds.unsigned_abs()),
            };
            let report = Report {
                health: match device.health() {
                    HealthStatus::Healthy => "Healthy",
                    HealthStatus::Unhealthy => "Unhealthy",
                    HealthStatus::Unknown => UNKNOWN,
                },
                message: Some(truncate(device.message)).filter(|text| !text.is_empty()),
            };
            let id = device.device.unwrap_or_default();
            let key = (id.pool_name, id.device_name);
            let old = self.0.insert(key, (report.clone(), now + timeout));
            has_changed |= old.is_none_or(|(old, _)| old != report);
        }
        let count = self.0.len();
        self.0.retain(|_, (_, expiry)| *expiry > now);
        has_changed || self.0.len() != count
    }

    pub(super) fn next_expiry(&self) -> Option<Instant> {
        self.0.values().map(|(_, expiry)| *expiry).min()
    }

    /// Returns whether there was any report.
    pub(super) fn clear(&mut self) -> bool {
        !std::mem::take(&mut self.0).is_empty()
    }
}

fn truncate(mut message: String) -> String {
    if message.len() > MAX_MESSAGE_LENGTH {
        message.truncate(message.floor_char_boundary(MAX_MESSAGE_LENGTH - ELLIPSIS.len()));
        message.push_str(ELLIPSIS);
    }
    message
}

/// One entry for each of the container's `resources.claims` that has devices.
pub(super) fn allocated_resources_status<'a>(
    state: &ClaimState,
    pod: &Pod,
    container: &Container,
    shows_messages: bool,
    report_of: impl Fn(&str, &Device) -> Option<&'a Report>,
) -> Vec<ResourceStatus> {
    let describe = |driver: &str, device: &Device| {
        let report = report_of(driver, device);
        let fallback_id = || format!("{driver}/{}/{}", device.pool_name, device.device_name);
        let first_cdi_id = device.cdi_device_ids.first().cloned();
        ResourceHealth {
            resource_id: first_cdi_id.unwrap_or_else(fallback_id),
            health: Some(report.map_or(UNKNOWN, |report| report.health).to_owned()),
            message: report
                .filter(|_| shows_messages)
                .and_then(|report| report.message.clone()),
        }
    };
    let used = claims::of_container(pod, container).unwrap_or_default();
    let statuses = used.into_iter().filter_map(|used| {
        let name = match used.request {
            Some(request) => format!("claim:{}/{request}", used.entry?),
            None => format!("claim:{}", used.entry?),
        };
        let mut resources: Vec<ResourceHealth> = Vec::new();
        for (driver, device) in state.get(pod, used.claim_name)?.devices_for(used.request) {
            let health = describe(driver, device);
            // The API server refuses an ID twice, and the shares of a device may have the same.
            if resources
                .iter()
                .all(|known| known.resource_id != health.resource_id)
            {
                resources.push(health);
            }
        }
        (!resources.is_empty()).then_some(ResourceStatus {
            name,
            resources: Some(resources),
        })
    });
    statuses.collect()
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;
    use crate::dra::state::tests::{pod, state};
    use crate::spec::PodExt;

    fn unhealthy(timeout_seconds: i64, message: &str) -> Vec<DeviceHealth> {
        vec![DeviceHealth {
            device: None,
            health: HealthStatus::Unhealthy.into(),
            health_check_timeout_seconds: timeout_seconds,
            message: message.into(),
        }]
    }

    #[test]
    fn a_report_holds_until_its_timeout_and_a_repeat_only_extends_it() {
        let start = Instant::now();
        let at = |seconds| start + Duration::from_secs(seconds);
        let mut reports = DeviceReports::default();
        assert!(reports.update(unhealthy(i64::MAX, "hot"), at(0)));
        assert!(!reports.update(unhealthy(-1, "hot"), at(1)));
        assert_eq!(reports.next_expiry(), Some(at(31)));
        assert!(reports.update(unhealthy(5, "hotter"), at(2)));
        assert!(!reports.update(Vec::new(), at(6)));
        assert!(reports.update(Vec::new(), at(7)));
        assert_eq!(reports.get(&Device::default()), None);
    }

    #[test]
    fn a_long_message_is_cut_between_characters() {
        assert_eq!(truncate("a".repeat(1024)), "a".repeat(1024));
        assert_eq!(truncate("é".repeat(513)), "é".repeat(510) + "...");
    }

    #[test]
    fn devices_without_cdi_ids_are_named_by_their_pool_and_listed_once() {
        let mut state = state(&[&["a"]]);
        let claim = state.claims.values_mut().next().unwrap();
        let devices = claim.devices.get_mut("driver").unwrap();
        devices[0].cdi_device_ids.clear();
        devices.push(devices[0].clone());
        let pod =
            pod(json!([{"name": "entry", "request": "a"}, {"name": "entry", "request": "b"}]));
        let container = &pod.pod_spec().containers[0];
        assert_eq!(
            json!(allocated_resources_status(
                &state,
                &pod,
                container,
                true,
                |_, _| None
            )),
            json!([{"name": "claim:entry/a", "resources": [{"resourceID": "driver/pool/d0", "health": "Unknown"}]}])
        );
    }
}
