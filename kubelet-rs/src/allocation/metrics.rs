//! Upstream's metrics of the three managers.

use std::sync::LazyLock;

use component::metrics::{counter, register};
use k8s_openapi::api::core::v1::Pod;
use prometheus::{IntCounter, IntGauge, IntGaugeVec, opts};

use super::allocator::Allocator;
use super::numa_set::NumaSet;
use super::refusal::{Cause, Refusal};
use crate::quantity::MILLICORES_PER_CORE;
use crate::spec::PodExt;

struct Outcomes {
    requests: IntCounter,
    errors: IntCounter,
}

impl Outcomes {
    fn new(prefix: &str, subject: &str) -> Self {
        Self {
            requests: counter(
                &format!("kubelet_{prefix}_requests_total"),
                &format!("{subject}."),
            ),
            errors: counter(
                &format!("kubelet_{prefix}_errors_total"),
                &format!("{subject} and were refused."),
            ),
        }
    }

    fn count(&self, has_failed: bool) {
        self.requests.inc();
        self.errors.inc_by(has_failed.into());
    }
}

struct Metrics {
    cpu: Outcomes,
    memory: Outcomes,
    topology: Outcomes,
    shared_pool: IntGauge,
    exclusive_cpus: IntGauge,
    exclusive_cpus_by_node: IntGaugeVec,
}

static METRICS: LazyLock<Metrics> = LazyLock::new(|| Metrics {
    cpu: Outcomes::new(
        "cpu_manager_pinning",
        "Containers that needed exclusive CPUs",
    ),
    memory: Outcomes::new(
        "memory_manager_pinning",
        "Containers that needed pinned memory",
    ),
    topology: Outcomes::new("topology_manager_admission", "Pods that had to be placed"),
    shared_pool: register(IntGauge::new(
        "kubelet_cpu_manager_shared_pool_size_millicores",
        "CPUs that are neither reserved nor exclusive.",
    )),
    exclusive_cpus: register(IntGauge::new(
        "kubelet_cpu_manager_exclusive_cpu_allocation_count",
        "CPUs that containers have to themselves.",
    )),
    exclusive_cpus_by_node: register(IntGaugeVec::new(
        opts!(
            "kubelet_cpu_manager_allocation_per_numa",
            "Exclusive CPUs on a NUMA node."
        ),
        &["numa_node"],
    )),
});

impl Allocator {
    /// Call this once for each pod, with the last word on it.
    pub(crate) fn count_admission(&self, pod: &Pod, refusal: Option<&Refusal>) {
        if !self.pins() && !self.aligns() {
            return;
        }
        METRICS.topology.count(refusal.is_some());
        match refusal.map(|refusal| &refusal.cause) {
            Some(Cause::TopologyAffinity | Cause::TooFewDevices { .. }) => {}
            Some(Cause::Memory(_)) => METRICS.memory.count(true),
            Some(
                Cause::PartOfCore { .. } | Cause::TooFewCores { .. } | Cause::TooFewCpus { .. },
            ) => {
                METRICS.cpu.count(true);
            }
            None => {
                for container in pod.init_and_regular_containers() {
                    let held = self.container(&pod.pod_uid(), &container.name);
                    METRICS.cpu.requests.inc_by((!held.cpus.is_empty()).into());
                    METRICS
                        .memory
                        .requests
                        .inc_by((!held.memory.is_empty()).into());
                }
            }
        }
    }

    pub(super) fn update_gauges(&self) {
        let exclusive = self.allocations.borrow().exclusive_cpus();
        let free = &self.policy.allocatable_cpus() - &exclusive;
        METRICS
            .shared_pool
            .set(free.len() as i64 * MILLICORES_PER_CORE);
        METRICS.exclusive_cpus.set(exclusive.len() as i64);
        let topology = &self.policy.topology;
        for &node in topology.nodes.keys() {
            let gauge = (METRICS.exclusive_cpus_by_node).with_label_values(&[node.to_string()]);
            gauge.set(topology.cpus_on(NumaSet::of(node), &exclusive).len() as i64);
        }
    }
}
