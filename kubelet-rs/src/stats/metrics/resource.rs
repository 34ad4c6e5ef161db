//! `/metrics/resource`, which metrics-server reads.

use prometheus::proto::MetricFamily;

use super::{MetricFamilies, seconds_since_epoch};
use crate::spec::PodExt;
use crate::stats::StatsProvider;
use crate::stats::cgroup_reader::MetricSet;
use crate::stats::cgroup_stats::CgroupStats;
use crate::stats::sample::{ContainerSample, Sample};

/// The names of the usage metrics at one level: node, pod or container.
struct UsageMetricNames {
    cpu: &'static str,
    memory: &'static str,
    swap: &'static str,
}

const NODE: UsageMetricNames = UsageMetricNames {
    cpu: "node_cpu_usage_seconds_total",
    memory: "node_memory_working_set_bytes",
    swap: "node_swap_usage_bytes",
};
const POD: UsageMetricNames = UsageMetricNames {
    cpu: "pod_cpu_usage_seconds_total",
    memory: "pod_memory_working_set_bytes",
    swap: "pod_swap_usage_bytes",
};
const CONTAINER: UsageMetricNames = UsageMetricNames {
    cpu: "container_cpu_usage_seconds_total",
    memory: "container_memory_working_set_bytes",
    swap: "container_swap_usage_bytes",
};

impl StatsProvider {
    pub(crate) async fn resource_metrics(&self) -> Vec<MetricFamily> {
        self.with_shared(|shared| families(&shared.sample(MetricSet::Usage)))
            .await
    }
}

fn families(sample: &Sample) -> Vec<MetricFamily> {
    let mut families = MetricFamilies::default();
    add_usage(&mut families, NODE, &[], &sample.root);
    for pod in &sample.pods {
        let namespace = ("namespace", pod.snapshot.pod.pod_namespace());
        let name = ("pod", pod.snapshot.pod.pod_name());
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
                .filter(|_| sample.machine.swap_bytes > 0)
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
    families: &mut MetricFamilies,
    names: UsageMetricNames,
    labels: &[(&str, &str)],
    cgroup: &CgroupStats,
) {
    let mut add = |name, help, value| families.add((name, help), labels, value, Some(cgroup.time));
    add(names.cpu, "CPU time used.", cgroup.cpu.total.as_secs_f64());
    add(
        names.memory,
        "Memory in use, less inactive file pages.",
        cgroup.memory.working_set() as f64,
    );
    add(names.swap, "Swap in use.", cgroup.memory.swap as f64);
}
