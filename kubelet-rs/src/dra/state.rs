//! The claims that pods on this node use, and their devices. No I/O.

use std::collections::{BTreeMap, BTreeSet};

use k8s_openapi::api::core::v1::{Container, Pod};

use super::error::Error;
use crate::ids::PodUid;
use crate::spec::{PodExt, claims};

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct ClaimKey {
    pub(crate) namespace: String,
    pub(crate) name: String,
}

impl ClaimKey {
    pub(super) fn new(pod: &Pod, name: &str) -> Self {
        Self {
            namespace: pod.pod_namespace().to_owned(),
            name: name.to_owned(),
        }
    }
}

/// A claim that drivers may have prepared. It is recorded before the first of them is asked to, and forgotten after
/// the last has unprepared it, so that no crash can leak it.
#[derive(Clone, Debug, PartialEq)]
pub(crate) struct ClaimInfo {
    pub(crate) key: ClaimKey,
    pub(super) uid: String,
    pub(super) pods: BTreeSet<PodUid>,
    /// By driver. Each driver of the allocation has an entry, which is empty until it has answered.
    pub(crate) devices: BTreeMap<String, Vec<Device>>,
    pub(super) progress: Progress,
}

#[derive(Clone, Debug, PartialEq)]
pub(super) enum Progress {
    /// The claim is new, or comes from the checkpoint. A reboot may have undone what the drivers did, so they are asked
    /// again before the next sandbox. They must do nothing twice.
    Unknown,
    /// A call is in progress or has failed, as the message says.
    Pending(String),
    Prepared,
}

#[derive(Clone, Debug, Default, PartialEq)]
pub(crate) struct Device {
    pub(crate) pool_name: String,
    pub(crate) device_name: String,
    pub(crate) share_id: Option<String>,
    /// Empty means that the device is for all requests.
    pub(super) request_names: Vec<String>,
    pub(crate) cdi_device_ids: Vec<String>,
}

impl ClaimInfo {
    /// The devices of one request or of all, each with its driver.
    pub(super) fn devices_for(&self, request: Option<&str>) -> Vec<(&str, &Device)> {
        let all = self.devices.iter().flat_map(|(driver, devices)| {
            devices.iter().map(move |device| (driver.as_str(), device))
        });
        let is_wanted = |device: &Device| {
            let names = &device.request_names;
            request.is_none_or(|request| {
                names.is_empty() || names.iter().any(|name| is_part_of(name, request))
            })
        };
        all.filter(|(_, device)| is_wanted(device)).collect()
    }
}

/// A driver may name a subrequest, as `request/subrequest`, where the container names the request.
fn is_part_of(name: &str, request: &str) -> bool {
    name == request || name.split('/').next() == Some(request)
}

#[derive(Debug, Default, PartialEq)]
pub(crate) struct ClaimState {
    pub(super) claims: BTreeMap<ClaimKey, ClaimInfo>,
}

impl ClaimState {
    pub(super) fn of_pod<'a>(&'a self, uid: &'a PodUid) -> impl Iterator<Item = &'a ClaimInfo> {
        self.claims.values().filter(|info| info.pods.contains(uid))
    }

    /// `None` unless the pod is one of the claim's users.
    pub(super) fn get(&self, pod: &Pod, name: &str) -> Option<&ClaimInfo> {
        let info = self.claims.get(&ClaimKey::new(pod, name));
        info.filter(|info| info.pods.contains(&pod.pod_uid()))
    }

    /// Records that the pod uses the claim, which is as the API server has it.
    pub(super) fn add_user(&mut self, claim: &ClaimInfo, pod: PodUid) -> Result<(), Error> {
        let entry = self.claims.entry(claim.key.clone());
        let known = entry.or_insert_with(|| claim.clone());
        if known.uid != claim.uid {
            return Err(Error::Replaced {
                claim: claim.key.name.clone(),
                old_uid: known.uid.clone(),
            });
        }
        known.pods.insert(pod);
        Ok(())
    }

    /// The container's CDI devices, each once.
    pub(super) fn cdi_devices(
        &self,
        pod: &Pod,
        container: &Container,
    ) -> Result<Vec<String>, Error> {
        let mut ids = Vec::new();
        for used in claims::of_container(pod, container)? {
            let info = self.get(pod, used.claim_name);
            let info = info.ok_or_else(|| Error::NotPrepared {
                claim: used.claim_name.to_owned(),
            })?;
            let devices = info.devices_for(used.request).into_iter();
            for id in devices.flat_map(|(_, device)| &device.cdi_device_ids) {
                if !ids.contains(id) {
                    ids.push(id.clone());
                }
            }
        }
        Ok(ids)
    }
}

#[cfg(test)]
pub(super) mod tests {
    use serde_json::{Value, from_value, json};

    use super::*;

    /// The claim `ns/claim` of the pod `p`, with a device for each of these lists of requests.
    pub(in crate::dra) fn state(requests: &[&[&str]]) -> ClaimState {
        let device = |(index, names): (usize, &&[&str])| Device {
            pool_name: "pool".into(),
            device_name: format!("d{index}"),
            share_id: None,
            request_names: names.iter().map(|name| (*name).to_owned()).collect(),
            cdi_device_ids: vec![format!("cdi{index}")],
        };
        let devices = requests.iter().enumerate().map(device).collect();
        let info = ClaimInfo {
            key: ClaimKey::new(&pod(json!([])), "claim"),
            uid: "u".into(),
            pods: ["p".into()].into(),
            devices: [("driver".into(), devices)].into(),
            progress: Progress::Unknown,
        };
        ClaimState {
            claims: [(info.key.clone(), info)].into(),
        }
    }

    pub(in crate::dra) fn pod(container_claims: Value) -> Pod {
        from_value(json!({
            "metadata": {"namespace": "ns", "name": "pod", "uid": "p"},
            "spec": {
                "resourceClaims": [{"name": "entry", "resourceClaimName": "claim"}],
                "containers": [{"name": "main", "resources": {"claims": container_claims}}],
            },
        }))
        .unwrap()
    }

    #[test]
    fn a_container_gets_the_devices_of_its_requests_once() {
        let state = state(&[&["a"], &["b/large"], &[], &["ab"]]);
        let devices = |claims| {
            let pod = pod(claims);
            let ids = state.cdi_devices(&pod, &pod.pod_spec().containers[0]);
            ids.unwrap().join(" ")
        };
        let request = |name| json!({"name": "entry", "request": name});
        assert_eq!(devices(json!([])), "");
        assert_eq!(devices(json!([request("")])), "cdi0 cdi1 cdi2 cdi3");
        assert_eq!(devices(json!([request("a")])), "cdi0 cdi2");
        assert_eq!(
            devices(json!([request("b"), request("a")])),
            "cdi1 cdi2 cdi0"
        );
    }

    #[test]
    fn a_pod_gets_nothing_of_an_earlier_claim_with_the_same_name() {
        let mut state = state(&[&[]]);
        let mut newer = state.claims.values().next().unwrap().clone();
        newer.uid = "newer".into();
        let added = state.add_user(&newer, "q".into());
        assert!(matches!(added, Err(Error::Replaced { .. })));
        let mut pod = pod(json!([{"name": "entry"}]));
        pod.metadata.uid = Some("q".into());
        let devices = state.cdi_devices(&pod, &pod.pod_spec().containers[0]);
        assert!(matches!(devices, Err(Error::NotPrepared { .. })));
    }
}
