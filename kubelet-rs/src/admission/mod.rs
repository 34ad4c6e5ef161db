//! Decides whether a new pod may run on this node, and keeps track of the resources allocated to each pod.

mod alignment;
mod fields;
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

pub(crate) use self::fields::unsupported_field;
use self::fit::Allocation;
pub(crate) use self::rejection::Rejection;
use crate::allocation::Allocator;
use crate::config::Config;
use crate::devices::DeviceManager;
use crate::ids::PodUid;
use crate::machine::{Machine, NodeConditions};
use crate::node::NodeState;
use crate::resources::cgroups::QosRequests;
use crate::spec::PodExt;
use crate::spec::resize::{as_last_allocated, may_be_resizing};
use crate::spec::resources::{self, ResourceAmounts};

/// The scheduler may see a change to the Node a moment before the kubelet does, so a pod that does not fit is checked
/// again after this delay.
const REJECTION_DELAY: Duration = Duration::from_millis(500);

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
    allocator: Allocator,
    devices: DeviceManager,
    /// By pod UID.
    allocations: HashMap<PodUid, Allocation>,
    /// By pod UID, when a pod first failed to fit. See [`REJECTION_DELAY`].
    first_failed_at: HashMap<PodUid, Instant>,
    /// The totals that the cgroups of the QoS classes follow.
    qos_requests: watch::Sender<Option<QosRequests>>,
}

impl Admission {
    pub(crate) fn new(
        config: Arc<Config>,
        machine: Arc<Machine>,
        node_conditions: watch::Receiver<NodeConditions>,
        is_standalone: bool,
        allocator: Allocator,
        devices: DeviceManager,
    ) -> Self {
        Self {
            config,
            machine,
            node_conditions,
            is_standalone,
            allocator,
            devices,
            allocations: HashMap::new(),
            first_failed_at: HashMap::new(),
            qos_requests: watch::Sender::default(),
        }
    }

    pub(crate) fn qos_requests(&self) -> watch::Receiver<Option<QosRequests>> {
        self.qos_requests.subscribe()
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
        if let Some(message) = unsupported_field(pod, self.config.features) {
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
                return self.preempt(pod, victims);
            }
        }
        let Err(rejection) = fit.and(placement) else {
            return self.place(pod, may_wait);
        };
        let first_failure = self.first_failed_at.entry(pod.pod_uid());
        let reject_at = *first_failure.or_insert_with(Instant::now) + REJECTION_DELAY;
        if Instant::now() < reject_at {
            Decision::RetryAt(reject_at)
        } else {
            self.reject_unfit(pod, rejection)
        }
    }

    /// Allocates the resources of a pod that the previous kubelet admitted, even if it no longer fits. Returns the pod
    /// with those resources.
    pub(crate) fn readmit(&mut self, pod: &Arc<Pod>) -> Arc<Pod> {
        let pod = if may_be_resizing(pod) {
            Arc::new(as_last_allocated(pod))
        } else {
            pod.clone()
        };
        if !pod.is_terminal() {
            self.set_allocation(&pod);
        }
        pod
    }

    fn set_allocation(&mut self, pod: &Arc<Pod>) {
        self.allocations.insert(pod.pod_uid(), Allocation::of(pod));
        self.update_qos_requests();
    }

    pub(crate) fn release(&mut self, uid: &PodUid) {
        self.allocations.remove(uid);
        self.update_qos_requests();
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

    pub(crate) fn update_qos_requests(&self) {
        let mut totals = QosRequests::default();
        for allocation in self.allocations.values() {
            totals.add(allocation.qos, &allocation.requests);
        }
        self.qos_requests
            .send_if_modified(|known| known.replace(totals) != Some(totals));
    }
}
