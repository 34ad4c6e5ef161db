//! The ledger on disk, in upstream's format.

use std::collections::BTreeMap;
use std::fmt::Display;

use k8s_openapi::ByteString;
use serde::{Deserialize, Serialize};

use super::ledger::{Holder, Holding, Ledger};
use crate::runtime::labels::fnv32;

#[derive(Deserialize, Serialize)]
#[serde(rename_all = "PascalCase")]
struct Checkpoint {
    data: Data,
    checksum: u32,
}

#[derive(Deserialize, Serialize)]
#[serde(rename_all = "PascalCase")]
struct Data {
    pod_device_entries: Option<Vec<Entry>>,
    registered_devices: BTreeMap<String, Vec<String>>,
}

#[derive(Deserialize, Serialize)]
#[serde(rename_all = "PascalCase")]
struct Entry {
    #[serde(rename = "PodUID")]
    pod_uid: String,
    container_name: String,
    resource_name: String,
    #[serde(rename = "DeviceIDs")]
    device_ids: BTreeMap<i64, Vec<String>>,
    alloc_resp: Option<ByteString>,
}

/// No device counts as present until its plugin has registered again.
pub(super) fn decode(file: &[u8]) -> serde_json::Result<Ledger> {
    let Checkpoint { data, .. } = serde_json::from_slice(file)?;
    let holding = |entry: Entry| {
        let holder = Holder {
            pod_uid: entry.pod_uid,
            container: entry.container_name,
            resource: entry.resource_name,
        };
        (
            holder,
            Holding {
                by_numa_node: entry.device_ids,
                access: Some(entry.alloc_resp.unwrap_or_default().0),
            },
        )
    };
    Ok(Ledger {
        devices: data
            .registered_devices
            .into_keys()
            .map(|resource| (resource, Vec::new()))
            .collect(),
        holdings: data
            .pod_device_entries
            .into_iter()
            .flatten()
            .map(holding)
            .collect(),
    })
}

pub(super) fn encode(ledger: &Ledger) -> serde_json::Result<Vec<u8>> {
    let entries = ledger.holdings.iter().filter_map(|(holder, holding)| {
        Some(Entry {
            pod_uid: holder.pod_uid.clone(),
            container_name: holder.container.clone(),
            resource_name: holder.resource.clone(),
            device_ids: holding.by_numa_node.clone(),
            alloc_resp: Some(ByteString(holding.access.clone()?)),
        })
    });
    let healthy = |resource: &String| {
        (
            resource.clone(),
            ledger
                .healthy(resource)
                .map(|device| device.id.clone())
                .collect(),
        )
    };
    let data = Data {
        pod_device_entries: Some(entries.collect()),
        registered_devices: ledger.devices.keys().map(healthy).collect(),
    };
    serde_json::to_vec(&Checkpoint {
        checksum: fnv32(as_go_prints(&data).as_bytes()),
        data,
    })
}

/// Upstream sums this text, and forgets all allocations if the sum is wrong.
fn as_go_prints(data: &Data) -> String {
    let entries = data.pod_device_entries.iter().flatten().map(|entry| {
        let Entry { pod_uid, container_name, resource_name, device_ids, alloc_resp } = entry;
        format!(
            "{{PodUID:(string){pod_uid} ContainerName:(string){container_name} ResourceName:(string){resource_name} \
             DeviceIDs:(checkpoint.DevicesPerNUMA){} AllocResp:([]uint8){}}}",
            map(device_ids),
            list(alloc_resp.iter().flat_map(|bytes| &bytes.0)),
        )
    });
    format!(
        "(checkpoint.checkpointData){{PodDeviceEntries:([]checkpoint.PodDevicesEntry){} \
         RegisteredDevices:(map[string][]string){}}}",
        list(entries),
        map(&data.registered_devices),
    )
}

fn list(items: impl IntoIterator<Item = impl Display>) -> String {
    format!(
        "[{}]",
        items
            .into_iter()
            .map(|item| item.to_string())
            .collect::<Vec<_>>()
            .join(" ")
    )
}

fn map(entries: &BTreeMap<impl Display, Vec<String>>) -> String {
    format!(
        "map{}",
        list(
            entries
                .iter()
                .map(|(key, ids)| format!("{key}:{}", list(ids)))
        )
    )
}
