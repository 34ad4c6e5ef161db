//! Which devices there are, and which container holds each. No I/O.

use std::collections::{BTreeMap, BTreeSet};

use k8s_openapi::api::core::v1::Pod;

use super::protocol::{Choice, Device, Ids};
use crate::spec::{PodExt, is_sidecar};

/// Upstream's key for devices that name no NUMA node.
pub(super) const ANYWHERE: i64 = -1;

#[derive(Clone, Debug, Default)]
pub(crate) struct Ledger {
    /// By resource. One stays listed with no devices while its plugin is away.
    pub(super) devices: BTreeMap<String, Vec<Device>>,
    pub(super) holdings: BTreeMap<Holder, Holding>,
}

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(super) struct Holder {
    pub(super) pod_uid: String,
    pub(super) container: String,
    pub(super) resource: String,
}

#[derive(Clone, Debug, Default, PartialEq)]
pub(super) struct Holding {
    pub(super) by_numa_node: BTreeMap<i64, Vec<String>>,
    /// The plugin's answer, or None while the devices are only set aside.
    pub(super) access: Option<Vec<u8>>,
}

pub(crate) struct Count {
    pub(crate) all: usize,
    pub(crate) healthy: usize,
}

impl Device {
    pub(super) fn is_healthy(&self) -> bool {
        self.health == "Healthy"
    }

    pub(super) fn numa_nodes(&self) -> Vec<i64> {
        let named: Vec<_> = self
            .topology
            .iter()
            .flat_map(|topology| &topology.nodes)
            .map(|node| node.id)
            .collect();
        if named.is_empty() {
            vec![ANYWHERE]
        } else {
            named
        }
    }
}

impl Holding {
    pub(super) fn ids(&self) -> BTreeSet<&String> {
        self.by_numa_node.values().flatten().collect()
    }

    pub(super) fn id_list(&self) -> Ids {
        Ids {
            ids: self.ids().into_iter().cloned().collect(),
        }
    }
}

impl Ledger {
    pub(crate) fn counts(&self) -> impl Iterator<Item = (&String, Count)> {
        self.devices.iter().map(|(resource, all)| {
            (
                resource,
                Count {
                    all: all.len(),
                    healthy: self.healthy(resource).count(),
                },
            )
        })
    }

    /// Whether it did. A resource stays while it has devices, or a pod holds one.
    pub(super) fn forget(&mut self, resource: &str) -> bool {
        let is_held = self
            .holdings
            .keys()
            .any(|holder| holder.resource == resource);
        let is_absent = self.devices.get(resource).is_some_and(Vec::is_empty);
        is_absent && !is_held && self.devices.remove(resource).is_some()
    }

    pub(super) fn healthy(&self, resource: &str) -> impl Iterator<Item = &Device> + use<'_> {
        self.devices
            .get(resource)
            .into_iter()
            .flatten()
            .filter(|device| device.is_healthy())
    }

    /// What a container may choose from. It must first take what its pod's init containers are done with.
    pub(super) fn choice(&self, pod: &Pod, resource: &str, size: usize) -> Result<Choice, String> {
        let is_own_init = |holder: &Holder| {
            let mut inits = pod
                .init_containers()
                .iter()
                .filter(|container| !is_sidecar(container));
            holder.pod_uid == pod.pod_uid()
                && inits.any(|container| container.name == holder.container)
        };
        let held = |by_own_init: bool| -> BTreeSet<_> {
            let of_resource = self
                .holdings
                .iter()
                .filter(|(holder, _)| holder.resource == resource);
            of_resource
                .filter(|(holder, _)| is_own_init(holder) == by_own_init)
                .flat_map(|(_, held)| held.ids())
                .collect()
        };
        let (reusable, taken) = (held(true), held(false));
        let free = self
            .healthy(resource)
            .map(|device| &device.id)
            .filter(|id| !taken.contains(id));
        let available: Vec<_> = free.cloned().collect();
        if available.len() < size {
            return Err(format!(
                "it needs {size} of {resource}, and {} are healthy and free",
                available.len()
            ));
        }
        let required = available
            .iter()
            .filter(|id| reusable.contains(id))
            .take(size)
            .cloned()
            .collect();
        Ok(Choice {
            available,
            required,
            size: i32::try_from(size).unwrap_or(i32::MAX),
        })
    }

    /// Sets devices aside, following the plugin's preference as far as the choice allows.
    pub(super) fn reserve(
        &mut self,
        holder: Holder,
        choice: &Choice,
        preferred: &[String],
    ) -> Holding {
        let mut chosen = BTreeSet::new();
        let preferred = preferred.iter().filter(|id| choice.available.contains(id));
        for id in choice
            .required
            .iter()
            .chain(preferred)
            .chain(&choice.available)
        {
            if chosen.len() < choice.size.unsigned_abs() as usize {
                chosen.insert(id);
            }
        }
        let mut holding = Holding::default();
        for device in self
            .healthy(&holder.resource)
            .filter(|device| chosen.contains(&device.id))
        {
            for node in device.numa_nodes() {
                holding
                    .by_numa_node
                    .entry(node)
                    .or_default()
                    .push(device.id.clone());
            }
        }
        self.holdings.insert(holder, holding.clone());
        holding
    }
}

#[cfg(test)]
mod tests {
    use serde_json::{from_value, json};

    use super::*;

    fn take(
        ledger: &mut Ledger,
        uid: &str,
        container: &str,
        size: usize,
        preferred: &str,
    ) -> Result<String, String> {
        let inits = json!([{"name": "init"}, {"name": "sidecar", "restartPolicy": "Always"}]);
        let pod = from_value(json!({"metadata": {"uid": uid}, "spec": {"initContainers": inits}}))
            .unwrap();
        let choice = ledger.choice(&pod, "a/b", size)?;
        let holder = Holder {
            pod_uid: uid.into(),
            container: container.into(),
            resource: "a/b".into(),
        };
        let preferred: Vec<_> = preferred.chars().map(String::from).collect();
        Ok(ledger
            .reserve(holder, &choice, &preferred)
            .ids()
            .into_iter()
            .cloned()
            .collect())
    }

    #[test]
    fn a_device_has_one_user_at_a_time_and_init_containers_pass_theirs_on() {
        let device = |id: char| Device {
            id: id.into(),
            health: if id == 'x' { "" } else { "Healthy" }.into(),
            topology: None,
        };
        let mut ledger = Ledger::default();
        ledger
            .devices
            .insert("a/b".into(), "xabcde".chars().map(device).collect());
        assert_eq!(take(&mut ledger, "one", "init", 2, "xed").unwrap(), "de");
        assert_eq!(take(&mut ledger, "two", "main", 1, "e").unwrap(), "a");
        assert_eq!(take(&mut ledger, "one", "sidecar", 1, "c").unwrap(), "d");
        assert_eq!(take(&mut ledger, "one", "main", 2, "c").unwrap(), "ce");
        assert_eq!(
            take(&mut ledger, "three", "main", 2, "").unwrap_err(),
            "it needs 2 of a/b, and 1 are healthy and free"
        );
    }

    #[test]
    fn a_resource_is_forgotten_only_once_no_pod_holds_it() {
        let holder = Holder {
            pod_uid: "a".into(),
            container: "main".into(),
            resource: "a.io/gpu".into(),
        };
        let mut ledger = Ledger {
            devices: [("a.io/gpu".into(), Vec::new())].into(),
            holdings: [(holder, Holding::default())].into(),
        };
        assert!(!ledger.forget("a.io/gpu"));
        ledger.holdings.clear();
        assert!(ledger.forget("a.io/gpu"));
        assert_eq!(ledger.counts().count(), 0);
    }
}
