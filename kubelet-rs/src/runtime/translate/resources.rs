//! Requests and limits as the runtime takes them.

use k8s_openapi::api::core::v1::{Container, Pod};

use super::Host;
use crate::config::SwapBehavior;
use crate::machine::units::{CpuQuota, cpu_shares, page_size_name};
use crate::quantity;
use crate::runtime::cri;
use crate::spec::demand::{self, Qos};
use crate::spec::{PodExt, is_sidecar};

const GUARANTEED_OOM_SCORE: i64 = -997;
const BEST_EFFORT_OOM_SCORE: i64 = 1000;

pub(crate) fn container(
    pod: &Pod,
    container: &Container,
    host: Host<'_>,
) -> cri::LinuxContainerResources {
    let (own, shared) = (
        container.resources.as_ref(),
        pod.pod_spec().resources.as_ref(),
    );
    let limit = |resource: &str| demand::limit(own, resource).or(demand::limit(shared, resource));
    let cpu_request =
        quantity::amount_in(own.and_then(|own| own.requests.as_ref()), "cpu").or(limit("cpu"));
    let mut resources = basic(host, cpu_request, limit("cpu"), limit("memory"));
    resources.oom_score_adj = oom_score(pod, container, host.machine.memory());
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
    if host.machine.accounts_swap && host.machine.cgroup_v2 {
        resources.unified.insert(
            "memory.swap.max".to_owned(),
            swap(pod, container, host).to_string(),
        );
    } else if host.machine.accounts_swap {
        resources.memory_swap_limit_in_bytes = resources.memory_limit_in_bytes;
    }
    resources
}

/// What the containers need together. Runtimes that are virtual machines size themselves by it.
pub(super) fn sandbox(pod: &Pod, host: Host<'_>) -> cri::LinuxContainerResources {
    let less_overhead =
        |resource, amount: Option<i64>| Some(amount? - overhead_of(pod, resource).unwrap_or(0));
    let limit = |resource: &str| demand::limits(pod).get(resource).copied();
    basic(
        host,
        less_overhead("cpu", demand::requests(pod).get("cpu").copied()),
        limit("cpu"),
        limit("memory"),
    )
}

pub(super) fn overhead(pod: &Pod, host: Host<'_>) -> cri::LinuxContainerResources {
    match pod.pod_spec().overhead {
        Some(_) => basic(
            host,
            overhead_of(pod, "cpu"),
            overhead_of(pod, "cpu"),
            overhead_of(pod, "memory"),
        ),
        None => cri::LinuxContainerResources::default(),
    }
}

fn overhead_of(pod: &Pod, resource: &str) -> Option<i64> {
    quantity::amount_in(pod.pod_spec().overhead.as_ref(), resource)
}

fn basic(
    host: Host<'_>,
    cpu_request: Option<i64>,
    cpu_limit: Option<i64>,
    memory_limit: Option<i64>,
) -> cri::LinuxContainerResources {
    let quota = CpuQuota::new(cpu_limit, host.config);
    cri::LinuxContainerResources {
        cpu_shares: cpu_shares(cpu_request.unwrap_or(0)),
        cpu_period: quota.map_or(0, |quota| quota.period),
        cpu_quota: quota.and_then(|quota| quota.runtime).unwrap_or(0),
        memory_limit_in_bytes: memory_limit.unwrap_or(0),
        ..Default::default()
    }
}

/// The less of the node's memory a burstable container asked for, the sooner the kernel kills it.
fn oom_score(pod: &Pod, container: &Container, node_memory: i64) -> i64 {
    let is_node_critical = pod.is_critical()
        && pod.pod_spec().priority_class_name.as_deref() == Some("system-node-critical");
    let request = |container: &Container| {
        demand::request(container.resources.as_ref(), "memory").unwrap_or(0)
    };
    match demand::qos(pod) {
        _ if is_node_critical => GUARANTEED_OOM_SCORE,
        Qos::Guaranteed => GUARANTEED_OOM_SCORE,
        Qos::BestEffort => BEST_EFFORT_OOM_SCORE,
        Qos::Burstable => {
            let claimed = demand::container_requests(pod)
                .get("memory")
                .copied()
                .unwrap_or(0);
            let unclaimed = demand::request(pod.pod_spec().resources.as_ref(), "memory")
                .map_or(0, |all| (all - claimed).max(0));
            // A sidecar must not go before the containers that depend on it.
            let floor = pod
                .pod_spec()
                .containers
                .iter()
                .map(request)
                .min()
                .filter(|_| is_sidecar(container))
                .unwrap_or(0);
            let share = i128::from(request(container).max(floor))
                + i128::from(unclaimed) / pod.declared_containers().count().max(1) as i128;
            let thousandths = (1000 * share / i128::from(node_memory.max(1))).min(1000) as i64;
            (1000 - thousandths).clamp(1000 + GUARANTEED_OOM_SCORE, BEST_EFFORT_OOM_SCORE - 1)
        }
    }
}

/// Under `LimitedSwap`, a burstable container may swap in proportion to its memory request.
fn swap(pod: &Pod, container: &Container, host: Host<'_>) -> i128 {
    let resources = container.resources.as_ref();
    let request = demand::request(resources, "memory")
        .filter(|request| Some(*request) != demand::limit(resources, "memory"));
    let may_swap = host.config.swap_behavior == SwapBehavior::LimitedSwap
        && demand::qos(pod) == Qos::Burstable
        && !pod.is_critical();
    let request = i128::from(request.filter(|_| may_swap).unwrap_or(0));
    request * i128::from(host.machine.swap) / i128::from(host.machine.memory().max(1))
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
                oom_score(&pod, &pod.pod_spec().containers[0], 4 << 30),
                expected,
                "{request}"
            );
        }
    }
}
