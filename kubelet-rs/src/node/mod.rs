//! The Node object's registration, status and lease. Also the kubelet's iptables chains and graceful node shutdown.

pub(crate) mod iptables;
mod lease;
mod registration;
mod reporter;
mod runtime_status;
mod shutdown;
mod state;
mod status;
mod status_patch;

pub(crate) use lease::{LEASE_NAMESPACE, spawn_lease_renewal};
pub(crate) use registration::{
    VERSION_LABEL, VERSION_LABEL_VALUE, initial_node, set_version_label, watch_node,
};
pub(crate) use reporter::NodeStatusReporter;
pub(crate) use runtime_status::{RuntimeStatus, cgroup_driver, fetch_runtime_status};
pub(crate) use shutdown::ShutdownManager;
pub(crate) use state::{NodeState, NodeStateWatcher, initial_node_state};
pub(crate) use status::READY_CONDITION;
