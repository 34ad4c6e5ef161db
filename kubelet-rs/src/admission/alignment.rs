//! The last step of admission: a pod that fits the node gets its exclusive CPUs, memory and aligned devices.

use std::sync::Arc;
use std::time::Duration;

use k8s_openapi::api::core::v1::Pod;
use tokio::time::Instant;

use super::rejection::Rejection;
use super::{Admission, Decision};
use crate::allocation::{DevicePools, Refusal};
use crate::config::{CpuManagerPolicy, MemoryManagerPolicy};
use crate::ids::PodUid;
use crate::spec::PodExt;
use crate::spec::api_values::RejectionReason;
use crate::spec::resources::{self, QosClass};

/// How often a pod looks whether its device plugins have registered again after the kubelet's start.
const PLUGIN_WAIT_INTERVAL: Duration = Duration::from_millis(250);

impl From<Refusal> for Rejection {
    fn from(refusal: Refusal) -> Self {
        Self {
            reason: refusal.reason(),
            message: refusal.to_string(),
        }
    }
}

impl Admission {
    /// `None` until the pod's device plugins have listed their devices.
    fn pools(&self, pod: &Pod) -> Option<DevicePools> {
        if self.allocator.aligns() {
            self.devices.pools(pod)
        } else {
            Some(DevicePools::new())
        }
    }

    /// No pod is killed for one that would then be rejected.
    pub(super) fn preempt(&self, pod: &Pod, victims: Vec<PodUid>) -> Decision {
        let Some(pools) = self.pools(pod) else {
            return Decision::RetryAt(Instant::now() + PLUGIN_WAIT_INTERVAL);
        };
        match self.allocator.check_without(pod, pools, &victims) {
            Ok(()) => Decision::Preempt(victims),
            Err(refusal) => self.refuse(pod, refusal),
        }
    }

    /// Upstream asks the managers first, so theirs is the reason if they refuse the pod too.
    pub(super) fn reject_unfit(&self, pod: &Pod, rejection: Rejection) -> Decision {
        if self.allocator.pins()
            && let Err(refusal) = self.allocator.check_without(pod, DevicePools::new(), &[])
        {
            return self.refuse(pod, refusal);
        }
        Decision::Reject(rejection)
    }

    fn refuse(&self, pod: &Pod, refusal: Refusal) -> Decision {
        self.allocator.count_admission(pod, Some(&refusal));
        Decision::Reject(refusal.into())
    }

    pub(super) fn place(&mut self, pod: &Arc<Pod>, may_wait: bool) -> Decision {
        let Some(pools) = self.pools(pod) else {
            return Decision::RetryAt(Instant::now() + PLUGIN_WAIT_INTERVAL);
        };
        let placed = self
            .allocator
            .time_admission(|| self.allocator.admit(pod, pools));
        match placed {
            Ok(reservations) => {
                self.devices.reserve_aligned(&pod.pod_uid(), reservations);
                self.allocator.count_admission(pod, None);
                self.set_allocation(pod);
                Decision::Admit
            }
            Err(_) if may_wait => Decision::WaitForResources,
            Err(refusal) => self.refuse(pod, refusal),
        }
    }

    /// For a pod that the previous kubelet admitted.
    pub(crate) fn restore_placement(&self, pod: &Pod) -> Result<(), Rejection> {
        let uid = pod.pod_uid();
        if pod.is_terminal() {
            self.allocator.release(&uid);
        } else if pod.metadata.deletion_timestamp.is_none() {
            let device_nodes = |container: &str| self.devices.nodes_of(&uid, container);
            self.allocator.readmit(pod, device_nodes)?;
            if self.allocator.aligns() {
                let nodes_of = |container: &str| self.allocator.nodes_of(&uid, container);
                self.devices.prefer_nodes(pod, nodes_of);
            }
        }
        Ok(())
    }

    /// As upstream: a Guaranteed pod cannot change a resource whose manager is static, even if it holds none of it.
    pub(super) fn check_static_resize(&self, allocated: &Pod, desired: &Pod) -> Option<Rejection> {
        let changes = |resource| {
            let old = allocated.init_and_regular_containers();
            old.zip(desired.init_and_regular_containers())
                .any(|(old, new)| {
                    resources::request(old.resources.as_ref(), resource)
                        != resources::request(new.resources.as_ref(), resource)
                })
        };
        let config = &self.config;
        let policy = if resources::qos_class(desired) != QosClass::Guaranteed {
            return None;
        } else if config.cpu_manager_policy == CpuManagerPolicy::Static && changes("cpu") {
            "CPU Manager policy \"static\""
        } else if config.memory_manager_policy == MemoryManagerPolicy::Static && changes("memory") {
            "Memory Manager policy \"Static\""
        } else {
            return None;
        };
        Some(Rejection {
            reason: RejectionReason::Infeasible,
            message: format!("Resize is infeasible for Guaranteed Pods alongside {policy}"),
        })
    }
}
