//! The device manager's checkpoint, in upstream's format.

use std::collections::BTreeMap;
use std::fmt::Display;
use std::path::Path;
use std::{fs, io};

use anyhow::Context;
use component::atomic_file;
use k8s_openapi::ByteString;
use serde::{Deserialize, Serialize};

use super::state::{Allocation, AllocationKey, DeviceState};
use crate::hash::fnv1a_32;

pub(super) const PATH: &str = "/var/lib/kubelet/device-plugins/kubelet_internal_checkpoint";
const FILE_MODE: u32 = 0o600;

#[derive(Deserialize, Serialize)]
#[serde(rename_all = "PascalCase")]
struct Checkpoint {
    data: CheckpointData,
    checksum: u32,
}

#[derive(Deserialize, Serialize)]
#[serde(rename_all = "PascalCase")]
struct CheckpointData {
    pod_device_entries: Option<Vec<PodDevicesEntry>>,
    registered_devices: BTreeMap<String, Vec<String>>,
}

#[derive(Deserialize, Serialize)]
#[serde(rename_all = "PascalCase")]
struct PodDevicesEntry {
    #[serde(rename = "PodUID")]
    pod_uid: String,
    container_name: String,
    resource_name: String,
    #[serde(rename = "DeviceIDs")]
    device_ids: BTreeMap<i64, Vec<String>>,
    alloc_resp: Option<ByteString>,
}

/// Blocks. A damaged checkpoint is an error, because ignoring it could give one device to two pods.
pub(crate) fn read_checkpoint() -> anyhow::Result<DeviceState> {
    let advice = || format!("cannot read {PATH}; drain the pods that hold devices, and remove it");
    match fs::read(PATH) {
        Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(DeviceState::default()),
        file => decode(&file.with_context(advice)?).with_context(advice),
    }
}

pub(super) fn write(content: &[u8]) -> io::Result<()> {
    atomic_file::write(Path::new(PATH), content, FILE_MODE)
}

/// Every resource starts with no devices, until its plugin registers again.
pub(super) fn decode(file: &[u8]) -> serde_json::Result<DeviceState> {
    let Checkpoint { data, .. } = serde_json::from_slice(file)?;
    let to_allocation = |entry: PodDevicesEntry| {
        let key = AllocationKey {
            pod_uid: entry.pod_uid.into(),
            container: entry.container_name,
            resource: entry.resource_name,
        };
        let allocation = Allocation {
            ids_by_numa_node: entry.device_ids,
            response: Some(entry.alloc_resp.unwrap_or_default().0),
        };
        (key, allocation)
    };
    Ok(DeviceState {
        devices: data
            .registered_devices
            .into_keys()
            .map(|resource| (resource, Vec::new()))
            .collect(),
        allocations: data
            .pod_device_entries
            .into_iter()
            .flatten()
            .map(to_allocation)
            .collect(),
        reservations: BTreeMap::new(),
    })
}

pub(super) fn encode(state: &DeviceState) -> serde_json::Result<Vec<u8>> {
    let entries = state.allocations.iter().filter_map(|(key, allocation)| {
        Some(PodDevicesEntry {
            pod_uid: key.pod_uid.to_string(),
            container_name: key.container.clone(),
            resource_name: key.resource.clone(),
            device_ids: allocation.ids_by_numa_node.clone(),
            alloc_resp: Some(ByteString(allocation.response.clone()?)),
        })
    });
    let registered_devices = state.devices.keys().map(|resource| {
        let ids = state.healthy(resource).map(|device| device.id.clone());
        (resource.clone(), ids.collect())
    });
    let data = CheckpointData {
        pod_device_entries: Some(entries.collect()),
        registered_devices: registered_devices.collect(),
    };
    serde_json::to_vec(&Checkpoint {
        checksum: fnv1a_32(checksum_input(&data).as_bytes()),
        data,
    })
}

/// The data as Go's `spew` prints it. Upstream's checksum is the hash of this text, and it discards all allocations
/// if the checksum does not match.
fn checksum_input(data: &CheckpointData) -> String {
    let entries = data.pod_device_entries.iter().flatten().map(|entry| {
        let PodDevicesEntry { pod_uid, container_name, resource_name, device_ids, alloc_resp } = entry;
        format!(
            "{{PodUID:(string){pod_uid} ContainerName:(string){container_name} ResourceName:(string){resource_name} \
             DeviceIDs:(checkpoint.DevicesPerNUMA){} AllocResp:([]uint8){}}}",
            go_map(device_ids),
            go_slice(alloc_resp.iter().flat_map(|bytes| &bytes.0)),
        )
    });
    format!(
        "(checkpoint.checkpointData){{PodDeviceEntries:([]checkpoint.PodDevicesEntry){} \
         RegisteredDevices:(map[string][]string){}}}",
        go_slice(entries),
        go_map(&data.registered_devices),
    )
}

fn go_slice(items: impl IntoIterator<Item = impl Display>) -> String {
    format!(
        "[{}]",
        items
            .into_iter()
            .map(|item| item.to_string())
            .collect::<Vec<_>>()
            .join(" ")
    )
}

fn go_map(entries: &BTreeMap<impl Display, Vec<String>>) -> String {
    format!(
        "map{}",
        go_slice(
            entries
                .iter()
                .map(|(key, ids)| format!("{key}:{}", go_slice(ids)))
        )
    )
}
