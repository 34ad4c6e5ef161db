//! Computes the resource limits of each kind of cgroup.

use k8s_openapi::api::core::v1::Pod;

use crate::config::Config;
use crate::machine::Machine;
use crate::machine::cgroup_values::{CpuQuota, MAX_CPU_SHARES, MIN_CPU_SHARES, cpu_shares};
use crate::machine::memory_qos::{MemoryControls, MemoryQos};
use crate::quantity::{self, ResourceList};
use crate::spec::resources;

/// The largest `cpu.weight` on cgroup v2. The smallest is 1.
const MAX_CPU_WEIGHT: i64 = 10_000;

/// A limit that is None is left unchanged.
#[derive(Clone, Debug, Default, PartialEq)]
pub(crate) struct CgroupLimits {
    pub(super) cpu_shares: Option<i64>,
    pub(super) cpu_quota: Option<CpuQuota>,
    pub(crate) memory: Option<i64>,
    pub(crate) memory_controls: MemoryControls,
    pub(super) pids: Option<i64>,
    /// Pairs of a page size and its limit, both in bytes.
    pub(super) huge_pages: Vec<(i64, i64)>,
}

impl CgroupLimits {
    pub(super) fn of_pod(
        pod: &Pod,
        config: &Config,
        machine: &Machine,
        lifts_cpu_quota: bool,
    ) -> Self {
        let requests = resources::pod_requests(pod);
        let requested = |resource: &str| requests.get(resource).copied().unwrap_or(0);
        let is_best_effort = resources::qos_class(pod) == resources::QosClass::BestEffort;
        let limit = |resource| resources::pod_limit(pod, resource).filter(|_| !is_best_effort);
        Self {
            cpu_shares: Some(if is_best_effort {
                MIN_CPU_SHARES
            } else {
                cpu_shares(requested("cpu"))
            }),
            cpu_quota: if lifts_cpu_quota {
                CpuQuota::new(None, config)
            } else {
                CpuQuota::new(limit("cpu"), config).filter(|quota| quota.quota.is_some())
            },
            memory: limit("memory"),
            memory_controls: MemoryQos::new(config, machine).of_pod(pod),
            pids: Some(config.pod_pids_limit).filter(|limit| *limit > 0),
            huge_pages: machine
                .huge_page_sizes()
                .map(|(resource, size)| (size, requested(resource)))
                .collect(),
        }
    }

    /// For the cgroup of all pods: the capacity less what is reserved. Eviction starts before pods reach this limit.
    pub(super) fn of_node_allocatable(config: &Config, machine: &Machine) -> Self {
        let is_enforced = config.enforces_allocatable_on_pods();
        let available = |resource: &str, capacity: i64| {
            if is_enforced {
                (capacity - crate::machine::reserved(config, resource)).max(0)
            } else {
                capacity
            }
        };
        let of_capacity = |resource: &str| {
            available(
                resource,
                machine.capacity.get(resource).copied().unwrap_or(0),
            )
        };
        Self {
            cpu_shares: Some(cpu_shares(of_capacity("cpu"))),
            cpu_quota: None,
            memory: Some(of_capacity("memory")),
            memory_controls: MemoryControls::default(),
            pids: Some(available("pid", machine.max_pids)),
            huge_pages: machine
                .huge_page_sizes()
                .map(|(resource, size)| (size, of_capacity(resource)))
                .collect(),
        }
    }

    /// For the cgroup of `systemReserved` or `kubeReserved`.
    pub(super) fn of_reserved(
        reserved: &ResourceList,
        is_compressible_only: bool,
        memory_qos: MemoryQos,
    ) -> Self {
        let amount = |resource| quantity::amount_in_list(Some(reserved), resource);
        let incompressible = |resource| amount(resource).filter(|_| !is_compressible_only);
        Self {
            cpu_shares: amount("cpu").map(cpu_shares),
            memory: incompressible("memory"),
            memory_controls: memory_qos.of_reserved(incompressible("memory")),
            pids: incompressible("pid"),
            ..Self::default()
        }
    }

    /// Takes the higher of each CPU and memory limit. A quota or memory limit that `self` lacks stays unset.
    pub(super) fn raised_to(self, other: &Self) -> Self {
        let cpu_quota = self
            .cpu_quota
            .into_iter()
            .chain(other.cpu_quota)
            .max_by_key(|quota| quota.quota);
        let cpu_quota = cpu_quota.filter(|_| self.cpu_quota.is_some());
        Self {
            cpu_shares: self.cpu_shares.max(other.cpu_shares),
            cpu_quota,
            memory: self.memory.max(self.memory.and(other.memory)),
            memory_controls: MemoryControls {
                high: self.memory_controls.high.max(other.memory_controls.high),
                ..self.memory_controls
            },
            ..self
        }
    }

    pub(super) fn with_cpu_shares(cpu_shares: i64) -> Self {
        Self {
            cpu_shares: Some(cpu_shares),
            ..Self::default()
        }
    }

    pub(super) fn with_memory_controls(memory_controls: MemoryControls) -> Self {
        Self {
            memory_controls,
            ..Self::default()
        }
    }

    /// The CPU shares converted to cgroup v2's `cpu.weight`.
    pub(super) fn cpu_weight(&self) -> Option<i64> {
        Some(
            1 + (self.cpu_shares? - MIN_CPU_SHARES) * (MAX_CPU_WEIGHT - 1)
                / (MAX_CPU_SHARES - MIN_CPU_SHARES),
        )
    }
}
