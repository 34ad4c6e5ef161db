//! The gauges of `/metrics` that are computed at each scrape: running pods, containers and volumes.

use std::collections::BTreeMap;
use std::path::Path;
use std::sync::Arc;

use k8s_openapi::api::core::v1::Pod;
use prometheus::proto::MetricFamily;

use super::MetricFamilies;
use crate::pod_store::PodSnapshot;
use crate::runtime::ContainerInstance;
use crate::runtime::cri::ContainerState;
use crate::spec::{PodExt, PodLogDirectory};
use crate::stats::summary::{FsStats, PvcReference};
use crate::stats::{DiskUsage, StatsProvider};

const CONTAINER_STATES: [(&str, ContainerState); 4] = [
    ("created", ContainerState::ContainerCreated),
    ("exited", ContainerState::ContainerExited),
    ("running", ContainerState::ContainerRunning),
    ("unknown", ContainerState::ContainerUnknown),
];

impl StatsProvider {
    pub(crate) async fn kubelet_metrics(&self) -> Vec<MetricFamily> {
        let mut families = MetricFamilies::default();
        let pods = self.0.pods.all();
        families.add(
            ("kubelet_node_name", "The node's name."),
            &[("node", &self.0.config.node_name)],
            1.0,
            None,
        );
        let version = if self.0.cgroups.is_v2 { 2.0 } else { 1.0 };
        families.add(
            (
                "kubelet_cgroup_version",
                "The version of the node's cgroups.",
            ),
            &[],
            version,
            None,
        );
        let running = pods
            .iter()
            .filter(|pod| pod.runtime_status.ready_sandbox().is_some())
            .count() as f64;
        families.add(
            ("kubelet_running_pods", "Pods with a running sandbox."),
            &[],
            running,
            None,
        );
        for (name, state) in CONTAINER_STATES {
            let count = pods
                .iter()
                .flat_map(|pod| &pod.runtime_status.containers)
                .filter(|container| container.state == state)
                .count();
            let descriptor = ("kubelet_running_containers", "Containers by their state.");
            families.add(descriptor, &[("container_state", name)], count as f64, None);
        }
        add_pod_counts(&mut families, &pods);
        let logs_dir = self.0.config.pod_logs_dir.clone();
        let running_containers = self.0.pods.running_containers();
        let measure = move || with_log_sizes(families, &logs_dir, &running_containers);
        let mut families = component::blocking(measure).await;
        add_volume_counts(
            &mut families,
            pods.iter()
                .flat_map(|pod| self.0.volumes.mount_states_by_plugin(&pod.pod.pod_uid())),
        );
        let volume_stats = self.0.volume_stats.get(&self.0.pods, has_pvc).await;
        // A PVC that several pods share is reported once.
        let by_pvc: BTreeMap<_, _> = volume_stats
            .into_values()
            .flatten()
            .filter_map(|volume| Some((volume.pvc_ref?, volume.fs)))
            .collect();
        for (pvc, fs) in &by_pvc {
            add_pvc_stats(&mut families, pvc, fs);
        }
        families.finish()
    }
}

fn add_pod_counts(families: &mut MetricFamilies, pods: &[Arc<PodSnapshot>]) {
    for (label, is_static) in [("", false), ("true", true)] {
        let desired = (pods.iter())
            .filter(|one| !one.is_removed_from_source && one.pod.is_static() == is_static);
        let active = desired.clone().filter(|one| !one.pod.is_terminal());
        for (descriptor, count) in [
            (
                ("kubelet_desired_pods", "Pods that a source lists."),
                desired.count(),
            ),
            (
                ("kubelet_active_pods", "Those of them that have not ended."),
                active.count(),
            ),
        ] {
            families.add(descriptor, &[("static", label)], count as f64, None);
        }
    }
}

/// Blocks.
fn with_log_sizes(
    mut families: MetricFamilies,
    logs_dir: &Path,
    containers: &[(Arc<Pod>, Arc<ContainerInstance>)],
) -> MetricFamilies {
    for (pod, instance) in containers {
        let directory = PodLogDirectory::new(logs_dir, pod);
        let used = DiskUsage::of_files_in(&directory.path().join(&instance.name));
        let labels = [
            ("container", instance.name.as_str()),
            ("namespace", pod.pod_namespace()),
            ("pod", pod.pod_name()),
            ("uid", &pod.pod_uid()),
        ];
        let name = "kubelet_container_log_filesystem_used_bytes";
        let descriptor = (name, "The size of a container's logs.");
        families.add(descriptor, &labels, used.bytes as f64, None);
    }
    families
}

fn add_volume_counts(families: &mut MetricFamilies, volumes: impl Iterator<Item = (String, bool)>) {
    let mut counts = BTreeMap::<_, f64>::new();
    for (plugin, is_mounted) in volumes {
        *counts
            .entry((plugin.clone(), "desired_state_of_world"))
            .or_default() += 1.0;
        *counts.entry((plugin, "actual_state_of_world")).or_default() += f64::from(is_mounted);
    }
    for ((plugin, state), count) in counts {
        let descriptor = (
            "volume_manager_total_volumes",
            "Volumes that pods need, and those of them that are mounted.",
        );
        families.add(
            descriptor,
            &[("plugin_name", &plugin), ("state", state)],
            count,
            None,
        );
    }
}

fn has_pvc(pod: &Pod) -> bool {
    let mut volumes = pod.pod_spec().volumes.iter().flatten();
    volumes.any(|volume| volume.persistent_volume_claim.is_some() || volume.ephemeral.is_some())
}

fn add_pvc_stats(families: &mut MetricFamilies, pvc: &PvcReference, fs: &FsStats) {
    let labels = [
        ("namespace", pvc.namespace.as_str()),
        ("persistentvolumeclaim", pvc.name.as_str()),
    ];
    let mut add = |name, help, value: u64| families.add((name, help), &labels, value as f64, None);
    add(
        "kubelet_volume_stats_available_bytes",
        "Free bytes of the volume.",
        fs.available_bytes,
    );
    add(
        "kubelet_volume_stats_capacity_bytes",
        "The size of the volume.",
        fs.capacity_bytes,
    );
    add(
        "kubelet_volume_stats_used_bytes",
        "Used bytes of the volume.",
        fs.used_bytes,
    );
    add(
        "kubelet_volume_stats_inodes",
        "All inodes of the volume.",
        fs.inodes,
    );
    add(
        "kubelet_volume_stats_inodes_free",
        "Free inodes of the volume.",
        fs.inodes_free,
    );
    add(
        "kubelet_volume_stats_inodes_used",
        "Used inodes of the volume.",
        fs.inodes_used,
    );
}
