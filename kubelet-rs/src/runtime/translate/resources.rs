//! Translates requests and limits into CRI's `LinuxContainerResources`.

use k8s_openapi::api::core::v1::{Container, Pod};

use super::options::{NodeContext, Pinning};
use crate::config::SwapBehavior;
use crate::machine::cgroup_values::{CpuQuota, cpu_shares, page_size_name};
use crate::machine::memory_qos::MemoryQos;
use crate::quantity;
use crate::runtime::cri;
use crate::spec::resources::{self, QosClass};
use crate::spec::{PodExt, is_sidecar};

const GUARANTEED_OOM_SCORE_ADJ: i64 = -997;
const BEST_EFFORT_OOM_SCORE_ADJ: i64 = 1000;
/// The kernel counts OOM scores in thousandths of the node's memory.
const OOM_SCORE_SCALE: i64 = 1000;
/// A quota of zero would only leave the current one unchanged.
const NO_CPU_QUOTA: i64 = -1;

pub(crate) fn container(
    pod: &Pod,
    container: &Container,
    host: NodeContext<'_>,
    pinning: &Pinning,
) -> cri::LinuxContainerResources {
    let container_level = container.resources.as_ref();
    let pod_level = pod.pod_spec().resources.as_ref();
    let limit = |resource: &str| {
        resources::limit(container_level, resource).or(resources::limit(pod_level, resource))
    };
    let requests = container_level.and_then(|resources| resources.requests.as_ref());
    let cpu_request = quantity::amount_in_list(requests, "cpu").or(limit("cpu"));
    let mut resources = cpu_and_memory(host, cpu_request, limit("cpu"), limit("memory"));
    resources.cpuset_cpus.clone_from(&pinning.cpus);
    resources.cpuset_mems.clone_from(&pinning.memory_nodes);
    if pinning.lifts_cpu_quota && host.config.cpu_cfs_quota {
        // crun hands -1 to systemd as an unsigned number, which ends up as the smallest quota.
        resources.cpu_quota = 0;
    }
    resources.oom_score_adj = oom_score_adj(pod, container, host.machine.memory());
    resources.hugepage_limits = host
        .machine
        .huge_page_sizes()
        .map(|(resource, size)| cri::HugepageLimit {
            page_size: page_size_name(size),
            limit: limit(resource).unwrap_or(0).unsigned_abs(),
        })
        .collect();
    if host.machine.cgroup_v2 && !host.config.single_process_oom_kill {
        resources
            .unified
            .insert("memory.oom.group".to_owned(), "1".to_owned());
    }
    let memory_qos = MemoryQos::new(host.config, host.machine);
    if memory_qos.owns_files() {
        let controls = memory_qos.of_container(pod, container);
        resources.unified.extend(controls.files());
    }
    if host.machine.has_swap_controller && host.machine.cgroup_v2 {
        resources.unified.insert(
            "memory.swap.max".to_owned(),
            swap_limit(pod, container, host).to_string(),
        );
    } else if host.machine.has_swap_controller {
        resources.memory_swap_limit_in_bytes = resources.memory_limit_in_bytes;
    }
    resources
}

/// The sum of the containers' resources. Runtimes that start a virtual machine take its size from this.
pub(crate) fn sandbox(
    pod: &Pod,
    host: NodeContext<'_>,
    lifts_cpu_quota: bool,
) -> cri::LinuxContainerResources {
    let without_overhead =
        |resource, amount: Option<i64>| Some(amount? - overhead_of(pod, resource).unwrap_or(0));
    let limit = |resource: &str| resources::pod_limits(pod).get(resource).copied();
    let mut resources = cpu_and_memory(
        host,
        without_overhead("cpu", resources::pod_requests(pod).get("cpu").copied()),
        limit("cpu"),
        limit("memory"),
    );
    if lifts_cpu_quota && host.config.cpu_cfs_quota {
        resources.cpu_quota = NO_CPU_QUOTA;
    }
    resources
}

pub(crate) fn overhead(pod: &Pod, host: NodeContext<'_>) -> cri::LinuxContainerResources {
    match pod.pod_spec().overhead {
        Some(_) => cpu_and_memory(
            host,
            overhead_of(pod, "cpu"),
            overhead_of(pod, "cpu"),
            overhead_of(pod, "memory"),
        ),
        None => cri::LinuxContainerResources::default(),
    }
}

fn overhead_of(pod: &Pod, resource: &str) -> Option<i64> {
    quantity::amount_in_list(pod.pod_spec().overhead.as_ref(), resource)
}

fn cpu_and_memory(
    host: NodeContext<'_>,
    cpu_request: Option<i64>,
    cpu_limit: Option<i64>,
    memory_limit: Option<i64>,
) -> cri::LinuxContainerResources {
    let quota = CpuQuota::new(cpu_limit, host.config);
    cri::LinuxContainerResources {
        cpu_shares: cpu_shares(cpu_request.unwrap_or(0)),
        cpu_period: quota.map_or(0, |quota| quota.period),
        cpu_quota: quota.and_then(|quota| quota.quota).unwrap_or(0),
        memory_limit_in_bytes: memory_limit.unwrap_or(0),
        ..Default::default()
    }
}

/// As upstream's `GetContainerOOMScoreAdjust`. Among burstable containers, the OOM killer prefers those with smaller
/// memory requests.
fn oom_score_adj(pod: &Pod, container: &Container, node_memory: i64) -> i64 {
    let is_node_critical = pod.is_critical()
        && pod.pod_spec().priority_class_name.as_deref() == Some("system-node-critical");
    let request = |container: &Container| {
        resources::request(container.resources.as_ref(), "memory").unwrap_or(0)
    };
    match resources::qos_class(pod) {
        _ if is_node_critical => GUARANTEED_OOM_SCORE_ADJ,
        QosClass::Guaranteed => GUARANTEED_OOM_SCORE_ADJ,
        QosClass::BestEffort => BEST_EFFORT_OOM_SCORE_ADJ,
        QosClass::Burstable => {
            let containers_request = resources::container_requests(pod)
                .get("memory")
                .copied()
                .unwrap_or(0);
            let pod_level_surplus = resources::request(pod.pod_spec().resources.as_ref(), "memory")
                .map_or(0, |pod_request| (pod_request - containers_request).max(0));
            // A sidecar must not be killed before the containers that depend on it.
            let sidecar_minimum = pod
                .pod_spec()
                .containers
                .iter()
                .map(request)
                .min()
                .filter(|_| is_sidecar(container))
                .unwrap_or(0);
            let effective_request = i128::from(request(container).max(sidecar_minimum))
                + i128::from(pod_level_surplus)
                    / pod.init_and_regular_containers().count().max(1) as i128;
            let scale = i128::from(OOM_SCORE_SCALE);
            let thousandths =
                (scale * effective_request / i128::from(node_memory.max(1))).min(scale) as i64;
            // Stay between a guaranteed container that uses all memory and a best-effort one.
            (OOM_SCORE_SCALE - thousandths).clamp(
                OOM_SCORE_SCALE + GUARANTEED_OOM_SCORE_ADJ,
                BEST_EFFORT_OOM_SCORE_ADJ - 1,
            )
        }
    }
}

/// Under `LimitedSwap`, a burstable container may swap in proportion to its memory request.
fn swap_limit(pod: &Pod, container: &Container, host: NodeContext<'_>) -> i128 {
    let resources = container.resources.as_ref();
    let request = resources::request(resources, "memory")
        .filter(|request| Some(*request) != resources::limit(resources, "memory"));
    let may_swap = host.config.swap_behavior == SwapBehavior::LimitedSwap
        && resources::qos_class(pod) == QosClass::Burstable
        && !pod.is_critical();
    let request = i128::from(request.filter(|_| may_swap).unwrap_or(0));
    request * i128::from(host.machine.swap_capacity) / i128::from(host.machine.memory().max(1))
}

#[cfg(test)]
mod tests {
    use serde_json::{from_value, json};

    use super::*;

    #[test]
    fn the_oom_score_falls_as_the_request_grows() {
        for (request, expected) in [("0", 1000), ("1", 999), ("1Gi", 750), ("8Gi", 3)] {
            let container = json!({"name": "app", "resources": {"requests": {"memory": request}}});
            let pod: Pod = from_value(json!({"spec": {"containers": [container]}})).unwrap();
            assert_eq!(
                oom_score_adj(&pod, &pod.pod_spec().containers[0], 4 << 30),
                expected,
                "{request}"
            );
        }
    }
}
