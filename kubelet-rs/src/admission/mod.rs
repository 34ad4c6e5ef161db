//! Decides whether a new pod may run on this node, and keeps track of the resources allocated to each pod.

mod fit;
mod placement;
mod preemption;
mod pressure;
mod rejection;
mod resize;
mod support;

use std::collections::HashMap;
use std::sync::Arc;
use std::time::Duration;

use k8s_openapi::api::core::v1::{Node, Pod};
use tokio::sync::watch;
use tokio::time::Instant;

use self::fit::Allocation;
pub(crate) use self::rejection::Rejection;
pub(crate) use self::support::unsupported_field;
use crate::config::Config;
use crate::ids::PodUid;
use crate::machine::{Machine, NodeConditions};
use crate::node::NodeState;
use crate::spec::PodExt;
use crate::spec::resources::{self, QosClass, ResourceAmounts};

/// The scheduler may see a change to the Node a moment before the kubelet does, so a pod that does not fit is checked
/// again after this delay.
const REJECTION_DELAY: Duration = Duration::from_millis(500);
/// No real total is negative, so the first one always counts as a change.
const UNKNOWN_MILLICORES: i64 = -1;

pub(crate) enum Decision {
    Admit,
    Reject(Rejection),
    /// The pod uses a field that is not implemented, which the message names. It stays pending, because its
    /// controller would replace a failed pod endlessly.
    Unsupported(String),
    /// Kill the pods with these UIDs, and try again.
    Preempt(Vec<PodUid>),
    WaitForNode,
    /// Try again when a terminating pod has released its resources.
    WaitForResources,
    RetryAt(Instant),
}

pub(crate) struct Admission {
    config: Arc<Config>,
    machine: Arc<Machine>,
    node_conditions: watch::Receiver<NodeConditions>,
    is_standalone: bool,
    /// By pod UID.
    allocations: HashMap<PodUid, Allocation>,
    /// By pod UID, when a pod first failed to fit. See [`REJECTION_DELAY`].
    first_failed_at: HashMap<PodUid, Instant>,
    /// The total CPU requests of Burstable pods, which sets the weight of their QoS cgroup.
    burstable_millicores: watch::Sender<i64>,
}

impl Admission {
    pub(crate) fn new(
        config: Arc<Config>,
        machine: Arc<Machine>,
        node_conditions: watch::Receiver<NodeConditions>,
        is_standalone: bool,
    ) -> Self {
        Self {
            config,
            machine,
            node_conditions,
            is_standalone,
            allocations: HashMap::new(),
            first_failed_at: HashMap::new(),
            burstable_millicores: watch::Sender::new(UNKNOWN_MILLICORES),
        }
    }

    pub(crate) fn burstable_millicores(&self) -> watch::Receiver<i64> {
        self.burstable_millicores.subscribe()
    }

    /// Checks a new pod, and allocates its resources if it is admitted. With `may_wait`, a pod that does not fit
    /// waits for a terminating pod that the scheduler already counts as gone.
    pub(crate) fn admit(
        &mut self,
        pod: &Arc<Pod>,
        node: Option<&Node>,
        node_state: &NodeState,
        may_wait: bool,
    ) -> Decision {
        if let Some(message) = unsupported_field(pod) {
            return Decision::Unsupported(message);
        }
        let node_conditions = *self.node_conditions.borrow();
        if let Err(rejection) = support::check(pod, &self.config, &self.machine, node_state)
            .and_then(|()| pressure::check(pod, node_conditions))
        {
            return Decision::Reject(rejection);
        }
        // Static pods never wait for the API server, so they are checked against the Node that the kubelet would
        // register.
        let initial_node = crate::node::initial_node(&self.config);
        let Some(node) = node.or((pod.is_static() || self.is_standalone).then_some(&initial_node))
        else {
            return Decision::WaitForNode;
        };
        let allocation = Allocation::of(pod);
        let allocatable = self.allocatable(node);
        let fit = fit::check(&allocation, self.allocations.values(), &allocatable);
        let placement = placement::check(pod, node);
        if fit.is_err() && placement.is_ok() {
            if may_wait {
                return Decision::WaitForResources;
            }
            if fit::check_ports(&allocation, self.allocations.values()).is_ok()
                && let Some(victims) =
                    preemption::victims(&allocation, &self.allocations, &allocatable)
            {
                return Decision::Preempt(victims);
            }
        }
        let Err(rejection) = fit.and(placement) else {
            self.set_allocation(pod);
            return Decision::Admit;
        };
        let first_failure = self.first_failed_at.entry(pod.pod_uid());
        let reject_at = *first_failure.or_insert_with(Instant::now) + REJECTION_DELAY;
        if Instant::now() < reject_at {
            Decision::RetryAt(reject_at)
        } else {
            Decision::Reject(rejection)
        }
    }

    /// Allocates the resources of a pod that the previous kubelet admitted, even if it no longer fits. Returns the pod
    /// with those resources.
    pub(crate) fn readmit(&mut self, pod: &Arc<Pod>) -> Arc<Pod> {
        let pod = resize::as_last_allocated(pod);
        if !pod.is_terminal() {
            self.set_allocation(&pod);
        }
        pod
    }

    fn set_allocation(&mut self, pod: &Arc<Pod>) {
        self.allocations.insert(pod.pod_uid(), Allocation::of(pod));
        self.update_burstable_millicores();
    }

    pub(crate) fn release(&mut self, uid: &PodUid) {
        self.allocations.remove(uid);
        self.update_burstable_millicores();
    }

    /// Forgets the failed attempts of pods that are no longer desired.
    pub(crate) fn retain_candidates(&mut self, is_desired: impl Fn(&PodUid) -> bool) {
        self.first_failed_at.retain(|uid, _| is_desired(uid));
    }

    /// The machine's allocatable resources, plus the extended resources in the Node's status.
    fn allocatable(&self, node: &Node) -> ResourceAmounts {
        let mut allocatable = resources::amounts(
            node.status
                .as_ref()
                .and_then(|status| status.allocatable.as_ref()),
        );
        allocatable.extend(self.machine.allocatable.clone());
        allocatable
    }

    fn update_burstable_millicores(&self) {
        let burstable = self
            .allocations
            .values()
            .filter(|allocation| allocation.qos == QosClass::Burstable);
        let total = burstable
            .filter_map(|allocation| allocation.requests.get("cpu").copied())
            .fold(0, i64::saturating_add);
        self.burstable_millicores.send_if_modified(|known| {
            let has_changed = *known != total;
            *known = total;
            has_changed
        });
    }
}
