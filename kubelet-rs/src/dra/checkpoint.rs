//! Reads and writes `dra_manager_state` in upstream's format, so that either kubelet can unprepare what the other
//! has prepared.

use std::collections::BTreeMap;
use std::io::{self, ErrorKind};
use std::path::{Path, PathBuf};

use anyhow::{Context, ensure};
use component::document::null_as_empty;
use component::features::Release;
use serde::{Deserialize, Serialize};

use super::state::{ClaimInfo, ClaimKey, ClaimState, Device, Progress};

const KIND: &str = "DRACheckpoint";
const API_VERSION: &str = "checkpoint.dra.kubelet.k8s.io/v1";
pub(super) const FILE_MODE: u32 = 0o600;

#[derive(Serialize, Deserialize)]
#[serde(rename_all = "PascalCase")]
struct Envelope {
    /// A [`Data`] in JSON.
    data: String,
    checksum: u32,
}

#[derive(Serialize, Deserialize)]
struct Data {
    kind: String,
    #[serde(rename = "apiVersion")]
    api_version: String,
    #[serde(rename = "ClaimInfoStateList", deserialize_with = "null_as_empty")]
    claims: Vec<StoredClaim>,
}

#[derive(Serialize, Deserialize)]
#[serde(rename_all = "PascalCase")]
struct StoredClaim {
    #[serde(rename = "ClaimUID")]
    claim_uid: String,
    claim_name: String,
    namespace: String,
    #[serde(rename = "PodUIDs", deserialize_with = "null_as_empty")]
    pod_uids: BTreeMap<String, SetMember>,
    #[serde(deserialize_with = "null_as_empty")]
    driver_state: BTreeMap<String, StoredDriver>,
}

/// Go writes a set as a map of empty objects.
#[derive(Serialize, Deserialize)]
struct SetMember {}

#[derive(Serialize, Deserialize)]
#[serde(rename_all = "PascalCase")]
struct StoredDriver {
    #[serde(deserialize_with = "null_as_empty")]
    devices: Vec<StoredDevice>,
}

#[derive(Serialize, Deserialize)]
#[serde(rename_all = "PascalCase")]
struct StoredDevice {
    pool_name: String,
    device_name: String,
    /// From 1.35.
    #[serde(rename = "ShareID", default, skip_serializing_if = "Option::is_none")]
    share_id: Option<String>,
    #[serde(deserialize_with = "null_as_empty")]
    request_names: Vec<String>,
    #[serde(rename = "CDIDeviceIDs", deserialize_with = "null_as_empty")]
    cdi_device_ids: Vec<String>,
}

pub(super) fn path(root_dir: &Path) -> PathBuf {
    root_dir.join("dra_manager_state")
}

/// Blocks. A damaged file is an error: without it, a claim could be unprepared under a running pod, or never.
pub(crate) fn read_checkpoint(root_dir: &Path) -> anyhow::Result<ClaimState> {
    let path = path(root_dir);
    let state = match std::fs::read(&path) {
        Ok(content) => decode(&content),
        Err(error) if error.kind() == ErrorKind::NotFound => Ok(ClaimState::default()),
        Err(error) => Err(error.into()),
    };
    state.with_context(|| {
        let path = path.display();
        format!("cannot read {path}; drain the pods that have resource claims, and remove it")
    })
}

fn checksum(data: &str) -> u32 {
    let mut crc = flate2::Crc::new();
    crc.update(data.as_bytes());
    crc.sum()
}

fn decode(content: &[u8]) -> anyhow::Result<ClaimState> {
    let envelope: Envelope = serde_json::from_slice(content)?;
    ensure!(
        envelope.checksum == checksum(&envelope.data),
        "its checksum is wrong"
    );
    let data: Data = serde_json::from_str(&envelope.data)?;
    ensure!(
        data.kind == KIND && data.api_version == API_VERSION,
        "it is a {} of {}, which this build does not know",
        data.kind,
        data.api_version
    );
    let claims = data.claims.into_iter().map(StoredClaim::load);
    Ok(ClaimState {
        claims: claims.map(|info| (info.key.clone(), info)).collect(),
    })
}

pub(super) fn encode(state: &ClaimState, release: Release) -> io::Result<Vec<u8>> {
    let claims = state.claims.values();
    let data = serde_json::to_string(&Data {
        kind: KIND.to_owned(),
        api_version: API_VERSION.to_owned(),
        claims: claims.map(|info| StoredClaim::new(info, release)).collect(),
    })?;
    let checksum = checksum(&data);
    Ok(serde_json::to_vec(&Envelope { data, checksum })?)
}

impl StoredClaim {
    fn new(info: &ClaimInfo, release: Release) -> Self {
        let device = |device: &Device| StoredDevice {
            pool_name: device.pool_name.clone(),
            device_name: device.device_name.clone(),
            share_id: (device.share_id.clone()).filter(|_| release > Release::V1_34),
            request_names: device.request_names.clone(),
            cdi_device_ids: device.cdi_device_ids.clone(),
        };
        let drivers = info.devices.iter().map(|(driver, devices)| {
            let devices = devices.iter().map(device).collect();
            (driver.clone(), StoredDriver { devices })
        });
        let pods = info.pods.iter().map(|uid| (uid.to_string(), SetMember {}));
        Self {
            claim_uid: info.uid.clone(),
            claim_name: info.key.name.clone(),
            namespace: info.key.namespace.clone(),
            pod_uids: pods.collect(),
            driver_state: drivers.collect(),
        }
    }

    fn load(self) -> ClaimInfo {
        let drivers = self.driver_state.into_iter();
        ClaimInfo {
            key: ClaimKey {
                namespace: self.namespace,
                name: self.claim_name,
            },
            uid: self.claim_uid,
            pods: self.pod_uids.into_keys().map(Into::into).collect(),
            devices: drivers
                .map(|(driver, stored)| (driver, stored.load()))
                .collect(),
            progress: Progress::Unknown,
        }
    }
}

impl StoredDriver {
    /// Upstream lists a device again each time that it prepares the claim.
    fn load(self) -> Vec<Device> {
        let mut devices = Vec::new();
        for stored in self.devices {
            let device = Device {
                pool_name: stored.pool_name,
                device_name: stored.device_name,
                share_id: stored.share_id,
                request_names: stored.request_names,
                cdi_device_ids: stored.cdi_device_ids,
            };
            if !devices.contains(&device) {
                devices.push(device);
            }
        }
        devices
    }
}

#[cfg(test)]
mod tests {
    use serde_json::{Value, json};

    use super::*;
    use crate::dra::state::tests::state;

    fn file(claims: Value) -> Vec<u8> {
        let data = json!({"kind": KIND, "apiVersion": API_VERSION, "ClaimInfoStateList": claims});
        let data = data.to_string();
        let envelope = json!({"Checksum": checksum(&data), "Data": data});
        envelope.to_string().into_bytes()
    }

    #[test]
    fn nulls_and_repeated_devices_from_go_are_read() {
        assert_eq!(decode(&file(Value::Null)).unwrap(), ClaimState::default());
        let device = json!({"PoolName": "pool", "DeviceName": "d0", "ShareID": null, "RequestNames": null, "CDIDeviceIDs": ["cdi0"]});
        let claim = json!({"ClaimUID": "u", "ClaimName": "claim", "Namespace": "ns", "PodUIDs": {"p": {}},
            "DriverState": {"driver": {"Devices": [device, device]}}});
        assert_eq!(decode(&file(json!([claim]))).unwrap(), state(&[&[]]));
    }

    #[test]
    fn a_share_id_is_stored_from_1_35() {
        let mut shared = state(&[&["a"]]);
        let claim = shared.claims.values_mut().next().unwrap();
        claim.devices.get_mut("driver").unwrap()[0].share_id = Some("share".into());
        let reread = |release| decode(&encode(&shared, release).unwrap()).unwrap();
        assert_eq!(reread(Release::V1_35), shared);
        assert_eq!(reread(Release::V1_34), state(&[&["a"]]));
    }

    #[test]
    fn no_damage_passes_for_another_state() {
        let state = state(&[&["a"]]);
        let content = encode(&state, Release::V1_36).unwrap();
        for index in 0..content.len() {
            assert!(decode(&content[..index]).is_err());
            let mut flipped = content.clone();
            flipped[index] ^= 1;
            assert!(decode(&flipped).is_err(), "byte {index}");
        }
    }
}
