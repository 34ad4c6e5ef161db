//! The series of `/metrics` that describe the present, where the others count what has happened.

use std::collections::BTreeMap;

use k8s_openapi::api::core::v1::Pod;
use prometheus::proto::MetricFamily;

use super::Families;
use crate::runtime::cri::ContainerState;
use crate::spec::PodExt;
use crate::stats::{FsStats, Stats};

const STATES: [(&str, ContainerState); 4] = [
    ("created", ContainerState::ContainerCreated),
    ("exited", ContainerState::ContainerExited),
    ("running", ContainerState::ContainerRunning),
    ("unknown", ContainerState::ContainerUnknown),
];

impl Stats {
    pub(crate) async fn node_metrics(&self) -> Vec<MetricFamily> {
        let (mut families, pods) = (Families::default(), self.0.pods.all());
        families.add(
            ("kubelet_node_name", "The node's name."),
            &[("node", &self.0.config.node_name)],
            1.0,
            None,
        );
        let version = if self.0.cgroups.is_unified { 2.0 } else { 1.0 };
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
            .filter(|pod| pod.observed.ready_sandbox().is_some())
            .count() as f64;
        families.add(
            ("kubelet_running_pods", "Pods with a running sandbox."),
            &[],
            running,
            None,
        );
        for (name, state) in STATES {
            let count = pods
                .iter()
                .flat_map(|pod| &pod.observed.instances)
                .filter(|run| run.state == state)
                .count();
            let series = ("kubelet_running_containers", "Containers by their state.");
            families.add(series, &[("container_state", name)], count as f64, None);
        }
        add_census(
            &mut families,
            pods.iter()
                .flat_map(|pod| self.0.volumes.volumes.census(pod.pod.pod_uid())),
        );
        let volumes = self
            .0
            .volumes
            .read(&self.0.pods, has_claim)
            .await
            .into_values()
            .flatten();
        // Pods may share a claim.
        for (claim, fs) in volumes
            .filter_map(|volume| Some((volume.pvc_ref?, volume.fs)))
            .collect::<BTreeMap<_, _>>()
        {
            add_claim(
                &mut families,
                &[
                    ("namespace", &claim.namespace),
                    ("persistentvolumeclaim", &claim.name),
                ],
                &fs,
            );
        }
        families.finish()
    }
}

fn add_census(families: &mut Families, volumes: impl Iterator<Item = (String, bool)>) {
    let mut counts = BTreeMap::<_, f64>::new();
    for (plugin, is_mounted) in volumes {
        *counts
            .entry((plugin.clone(), "desired_state_of_world"))
            .or_default() += 1.0;
        *counts.entry((plugin, "actual_state_of_world")).or_default() += f64::from(is_mounted);
    }
    for ((plugin, state), count) in counts {
        let series = (
            "volume_manager_total_volumes",
            "Volumes that pods need, and those of them that are mounted.",
        );
        families.add(
            series,
            &[("plugin_name", &plugin), ("state", state)],
            count,
            None,
        );
    }
}

fn has_claim(pod: &Pod) -> bool {
    let mut volumes = pod.pod_spec().volumes.iter().flatten();
    volumes.any(|volume| volume.persistent_volume_claim.is_some() || volume.ephemeral.is_some())
}

fn add_claim(families: &mut Families, labels: &[(&str, &str)], fs: &FsStats) {
    let values = [
        (
            (
                "kubelet_volume_stats_available_bytes",
                "Free bytes of the volume.",
            ),
            fs.available_bytes,
        ),
        (
            (
                "kubelet_volume_stats_capacity_bytes",
                "The size of the volume.",
            ),
            fs.capacity_bytes,
        ),
        (
            (
                "kubelet_volume_stats_used_bytes",
                "Used bytes of the volume.",
            ),
            fs.used_bytes,
        ),
        (
            ("kubelet_volume_stats_inodes", "All inodes of the volume."),
            fs.inodes,
        ),
        (
            (
                "kubelet_volume_stats_inodes_free",
                "Free inodes of the volume.",
            ),
            fs.inodes_free,
        ),
        (
            (
                "kubelet_volume_stats_inodes_used",
                "Used inodes of the volume.",
            ),
            fs.inodes_used,
        ),
    ];
    values
        .into_iter()
        .for_each(|(series, value)| families.add(series, labels, value as f64, None));
}
