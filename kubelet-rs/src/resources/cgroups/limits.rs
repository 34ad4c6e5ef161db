//! The values that a cgroup gets.

use k8s_openapi::api::core::v1::Pod;

use crate::config::Config;
use crate::machine::Machine;
use crate::machine::units::{CpuQuota, FEWEST_SHARES, MOST_SHARES, cpu_shares};
use crate::quantity::{self, ResourceList};
use crate::spec::demand;

/// What is None is left as it is.
#[derive(Debug, Default)]
pub(crate) struct Limits {
    pub(super) cpu_shares: Option<i64>,
    pub(super) cpu_quota: Option<CpuQuota>,
    pub(crate) memory: Option<i64>,
    pub(super) pids: Option<i64>,
    /// Bytes, by the size of a page.
    pub(super) huge_pages: Vec<(i64, i64)>,
}

impl Limits {
    pub(super) fn of_pod(pod: &Pod, config: &Config, machine: &Machine) -> Self {
        let requests = demand::requests(pod);
        let requested = |resource: &str| requests.get(resource).copied().unwrap_or(0);
        let is_best_effort = demand::qos(pod) == demand::Qos::BestEffort;
        let limit = |resource| demand::pod_limit(pod, resource).filter(|_| !is_best_effort);
        Self {
            cpu_shares: Some(if is_best_effort {
                FEWEST_SHARES
            } else {
                cpu_shares(requested("cpu"))
            }),
            cpu_quota: CpuQuota::new(limit("cpu"), config).filter(|quota| quota.runtime.is_some()),
            memory: limit("memory"),
            pids: Some(config.pod_pids_limit).filter(|limit| *limit > 0),
            huge_pages: machine
                .huge_page_sizes()
                .map(|(resource, size)| (size, requested(resource)))
                .collect(),
        }
    }

    /// All pods together may use what is not reserved. Eviction acts before they reach that.
    pub(super) fn of_all_pods(config: &Config, machine: &Machine) -> Self {
        let is_enforced = config
            .enforce_node_allocatable
            .iter()
            .any(|what| what == "pods");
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
            pids: Some(available("pid", machine.most_pids)),
            huge_pages: machine
                .huge_page_sizes()
                .map(|(resource, size)| (size, of_capacity(resource)))
                .collect(),
        }
    }

    pub(super) fn of_daemons(reserved: &ResourceList, cpu_only: bool) -> Self {
        let amount = |resource| quantity::amount_in(Some(reserved), resource);
        let [memory, pids] =
            ["memory", "pid"].map(|resource| amount(resource).filter(|_| !cpu_only));
        Self {
            cpu_shares: amount("cpu").map(cpu_shares),
            memory,
            pids,
            ..Self::default()
        }
    }

    pub(super) fn widened_by(self, other: &Self) -> Self {
        let cpu_quota = self
            .cpu_quota
            .into_iter()
            .chain(other.cpu_quota)
            .max_by_key(|quota| quota.runtime);
        let cpu_quota = cpu_quota.filter(|_| self.cpu_quota.is_some());
        Self {
            cpu_shares: self.cpu_shares.max(other.cpu_shares),
            cpu_quota,
            memory: self.memory.max(self.memory.and(other.memory)),
            ..self
        }
    }

    pub(super) fn shares(cpu_shares: i64) -> Self {
        Self {
            cpu_shares: Some(cpu_shares),
            ..Self::default()
        }
    }

    /// The shares on cgroup v2's scale.
    pub(super) fn cpu_weight(&self) -> Option<i64> {
        Some(1 + (self.cpu_shares? - FEWEST_SHARES) * 9999 / (MOST_SHARES - FEWEST_SHARES))
    }
}
