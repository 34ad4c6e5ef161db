//! Answers `kubelet-rs topology`: who has which CPUs, memory and devices.

use component::report::{Report, Table};
use itertools::Itertools;

use super::Explainer;
use crate::allocation::{MemoryBlock, cpu_list};
use crate::quantity;
use crate::spec::PodExt;

impl Explainer {
    pub(super) fn topology(&self) -> Report {
        let nodes = self.allocator.usage().into_iter().map(|node| {
            [
                node.id.to_string(),
                cpu_list(&node.cpus),
                cpu_list(&node.reserved_cpus),
                cpu_list(&node.shared_cpus),
                describe_memory(&node.free_memory),
            ]
        });
        let mut holders = Vec::new();
        for snapshot in self.pods.all() {
            let uid = snapshot.pod.pod_uid();
            for container in snapshot.pod.init_and_regular_containers() {
                let held = self.allocator.container(&uid, &container.name);
                let mut devices = self.devices.devices_of(&uid, &container.name);
                for claim in self.dra.container_claims(&snapshot.pod, container) {
                    let prepared = claim.devices.into_values().flatten();
                    let names = prepared.map(|device| device.device_name).collect();
                    devices.push((format!("claim:{}", claim.key.name), names));
                }
                if held.cpus.is_empty() && held.memory.is_empty() && devices.is_empty() {
                    continue;
                }
                let mut devices = (devices.into_iter())
                    .map(|(resource, ids)| format!("{resource}={}", ids.join(",")));
                holders.push([
                    snapshot.pod.full_name(),
                    container.name.clone(),
                    cpu_list(&held.cpus),
                    describe_memory(&held.memory),
                    held.memory_nodes().to_string(),
                    devices.join(" "),
                ]);
            }
        }
        holders.sort();
        let summary = format!(
            "Containers with CPUs, memory or devices of their own: {}.",
            holders.len()
        );
        let node_columns = ["node", "cpus", "reserved", "shared", "free"];
        let holder_columns = ["pod", "container", "cpus", "memory", "nodes", "devices"];
        Report {
            is_ok: true,
            summary,
            tables: vec![
                Table::new("nodes", node_columns, nodes),
                Table::new("containers", holder_columns, holders),
            ],
        }
    }
}

fn describe_memory(blocks: &[MemoryBlock]) -> String {
    let mut amounts = blocks.iter().map(|block| {
        let amount = quantity::from_amount("memory", block.size.cast_signed());
        format!("{}={}", block.resource, amount.0)
    });
    amounts.join(" ")
}
