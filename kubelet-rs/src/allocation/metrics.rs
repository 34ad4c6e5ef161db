//! Upstream's metrics of the three managers.

use std::collections::BTreeSet;
use std::sync::LazyLock;
use std::time::Instant;

use component::metrics::{counter, counter_by, register};
use k8s_openapi::api::core::v1::Pod;
use prometheus::{
    Histogram, IntCounter, IntCounterVec, IntGauge, IntGaugeVec, histogram_opts, opts,
};

use super::allocator::Allocator;
use super::numa_set::NumaSet;
use super::refusal::{Cause, Refusal};
use crate::config::{TopologyPolicy, TopologyScope};
use crate::quantity::MILLICORES_PER_CORE;
use crate::spec::PodExt;

// The values of the labels `scope` and `boundary`.
const WHOLE_CORES: [&str; 2] = ["container", "physical_cpu"];
const ONE_CACHE: [&str; 2] = ["container", "uncore_cache"];
const CONTAINER_ON_ONE_NODE: [&str; 2] = ["container", "numa_node"];
const POD_ON_ONE_NODE: [&str; 2] = ["pod", "numa_node"];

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
    aligned: IntCounterVec,
    unaligned: IntCounterVec,
    admission_milliseconds: Histogram,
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
    aligned: counter_by(
        "kubelet_container_aligned_compute_resources_count",
        "Containers or pods whose resources are within a boundary.",
        &["scope", "boundary"],
    ),
    unaligned: counter_by(
        "kubelet_container_aligned_compute_resources_failure_count",
        "Containers or pods that were refused for a boundary.",
        &["scope", "boundary"],
    ),
    admission_milliseconds: register(Histogram::with_opts(histogram_opts!(
        "kubelet_topology_manager_admission_duration_ms",
        "The time that placing a pod takes.",
        (0..15)
            .map(|doublings| 0.05 * 2_f64.powi(doublings))
            .collect()
    ))),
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
        self.count_cpu_alignment(pod, refusal);
        self.count_numa_alignment(pod, refusal);
        match refusal.map(|refusal| &refusal.cause) {
            Some(Cause::Memory(_)) => METRICS.memory.count(true),
            Some(cause) if cause.is_about_cpus() => METRICS.cpu.count(true),
            Some(_) => {}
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

    fn count_cpu_alignment(&self, pod: &Pod, refusal: Option<&Refusal>) {
        let Some(cpu) = &self.policy.cpu else { return };
        let whole_cores = u64::from(cpu.options.full_pcpus_only);
        if refusal.is_some_and(|refusal| refusal.cause.is_about_cpus()) {
            METRICS
                .unaligned
                .with_label_values(&WHOLE_CORES)
                .inc_by(whole_cores);
        }
        for container in pod.init_and_regular_containers() {
            let held = self.container(&pod.pod_uid(), &container.name);
            let cpus = held
                .cpus
                .iter()
                .filter_map(|id| self.policy.topology.cpus.get(id));
            let caches: BTreeSet<_> = cpus.map(|cpu| cpu.uncore_cache).collect();
            if !caches.is_empty() {
                METRICS
                    .aligned
                    .with_label_values(&WHOLE_CORES)
                    .inc_by(whole_cores);
                METRICS
                    .aligned
                    .with_label_values(&ONE_CACHE)
                    .inc_by((caches.len() == 1).into());
            }
        }
    }

    fn count_numa_alignment(&self, pod: &Pod, refusal: Option<&Refusal>) {
        if self.policy.alignment != TopologyPolicy::SingleNumaNode {
            return;
        }
        let (labels, count) = match self.policy.scope {
            TopologyScope::Container => (
                CONTAINER_ON_ONE_NODE,
                pod.init_and_regular_containers().count(),
            ),
            TopologyScope::Pod => (POD_ON_ONE_NODE, 1),
        };
        match refusal.map(|refusal| &refusal.cause) {
            None => METRICS
                .aligned
                .with_label_values(&labels)
                .inc_by(count as u64),
            Some(Cause::TopologyAffinity) => METRICS.unaligned.with_label_values(&labels).inc(),
            Some(_) => {}
        }
    }

    pub(crate) fn time_admission<T>(&self, admit: impl FnOnce() -> T) -> T {
        let started = Instant::now();
        let outcome = admit();
        if self.pins() || self.aligns() {
            METRICS
                .admission_milliseconds
                .observe(started.elapsed().as_secs_f64() * 1000.0);
        }
        outcome
    }

    pub(super) fn update_gauges(&self) {
        // A series that starts at zero lets an alert see its first increase.
        for labels in [WHOLE_CORES, CONTAINER_ON_ONE_NODE, POD_ON_ONE_NODE] {
            METRICS.aligned.with_label_values(&labels);
            METRICS.unaligned.with_label_values(&labels);
        }
        METRICS.aligned.with_label_values(&ONE_CACHE);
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
