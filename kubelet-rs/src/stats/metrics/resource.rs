//! `/metrics/resource`, which metrics-server reads.

use prometheus::proto::MetricFamily;

use super::{Families, seconds_since_epoch};
use crate::spec::PodExt;
use crate::stats::Stats;
use crate::stats::cgroup::Extent;
use crate::stats::reading::Reading;
use crate::stats::sample::{ContainerSample, Sample};

const NODE: [&str; 3] = [
    "node_cpu_usage_seconds_total",
    "node_memory_working_set_bytes",
    "node_swap_usage_bytes",
];
const POD: [&str; 3] = [
    "pod_cpu_usage_seconds_total",
    "pod_memory_working_set_bytes",
    "pod_swap_usage_bytes",
];
const CONTAINER: [&str; 3] = [
    "container_cpu_usage_seconds_total",
    "container_memory_working_set_bytes",
    "container_swap_usage_bytes",
];

impl Stats {
    pub(crate) async fn resource_metrics(&self) -> Vec<MetricFamily> {
        self.blocking(|sources| families(&sources.sample(Extent::Usage)))
            .await
    }
}

fn families(sample: &Sample) -> Vec<MetricFamily> {
    let mut families = Families::default();
    add_usage(&mut families, NODE, &[], &sample.root);
    for pod in &sample.pods {
        let (namespace, name) = (
            ("namespace", pod.snapshot.pod.pod_namespace()),
            ("pod", pod.snapshot.pod.pod_name()),
        );
        add_usage(&mut families, POD, &[namespace, name], &pod.cgroup);
        for ContainerSample {
            instance, cgroup, ..
        } in &pod.containers
        {
            let labels = [("container", instance.name.as_str()), namespace, name];
            add_usage(&mut families, CONTAINER, &labels, cgroup);
            let started = seconds_since_epoch(instance.started_at);
            families.add(
                (
                    "container_start_time_seconds",
                    "When the container started.",
                ),
                &labels,
                started,
                None,
            );
            let swap_limit = cgroup
                .memory
                .swap_limit
                .filter(|_| sample.machine.swap > 0)
                .unwrap_or(0) as f64;
            families.add(
                ("container_swap_limit_bytes", "The limit on swap."),
                &labels,
                swap_limit,
                Some(cgroup.time),
            );
        }
    }
    let failed = sample.root.cpu.total.is_zero();
    families.add(
        (
            "resource_scrape_error",
            "1 if the cgroups could not be read.",
        ),
        &[],
        failed.into(),
        None,
    );
    families.finish()
}

fn add_usage(
    families: &mut Families,
    names: [&'static str; 3],
    labels: &[(&str, &str)],
    cgroup: &Reading,
) {
    let values = [
        ("CPU time used.", cgroup.cpu.total.as_secs_f64()),
        (
            "Memory in use, less inactive file pages.",
            cgroup.memory.working_set() as f64,
        ),
        ("Swap in use.", cgroup.memory.swap as f64),
    ];
    for (name, (help, value)) in names.into_iter().zip(values) {
        families.add((name, help), labels, value, Some(cgroup.time));
    }
}
