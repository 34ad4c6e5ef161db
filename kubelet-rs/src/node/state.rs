//! Tracks the node's IP addresses and the status of its runtime, which pods and the Node's status depend on.

use std::net::IpAddr;
use std::sync::Arc;
use std::time::Duration;

use component::tasks::{Heartbeat, STALL_TIMEOUT};
use component::{Backoff, Tasks};
use k8s_openapi::api::core::v1::Node;
use tokio::sync::watch;
use tokio::time::Instant;

use super::runtime_status::{RUNTIME_TIMEOUT, RuntimeStatus, fetch_runtime_status};
use crate::config::Config;
use crate::machine::addresses;
use crate::runtime::{OutageDetector, Runtime, cri};

const TASK: &str = "runtime-status";
const RUNTIME_STATUS_PERIOD: Duration = Duration::from_secs(5);
const NOT_READY_BACKOFF: Backoff = Backoff::new(Duration::from_millis(100), Duration::from_secs(1));

#[derive(Clone, Debug, Default, PartialEq)]
pub(crate) struct NodeState {
    pub(crate) ips: Vec<IpAddr>,
    pub(crate) runtime: RuntimeStatus,
}

/// Waits until the runtime responds.
pub(crate) async fn initial_node_state(
    config: &Config,
    runtime: &Runtime,
    ips: Vec<IpAddr>,
) -> NodeState {
    let mut backoff = NOT_READY_BACKOFF;
    let mut has_logged_error = false;
    loop {
        match fetch_runtime_status(runtime).await {
            Ok(runtime) => return NodeState { ips, runtime },
            Err(_) if has_logged_error => {}
            Err(error) => {
                let endpoint = &config.container_runtime_endpoint;
                tracing::warn!(endpoint, %error, "waiting for the container runtime");
                has_logged_error = true;
            }
        }
        backoff.wait().await;
    }
}

/// Keeps [`NodeState`] up to date, and passes the node's pod CIDRs to the runtime.
pub(crate) struct NodeStateWatcher {
    pub(crate) config: Arc<Config>,
    pub(crate) runtime: Runtime,
    pub(crate) node: watch::Receiver<Option<Arc<Node>>>,
    /// The machine's addresses. Those that a cloud controller sets on the Node take precedence.
    pub(crate) host_ips: watch::Receiver<Vec<IpAddr>>,
    /// Why the runtime's pods cannot be listed. Set only after listing has failed for some time.
    pub(crate) relist_error: watch::Receiver<Option<String>>,
}

impl NodeStateWatcher {
    pub(crate) fn spawn(
        self,
        tasks: &Tasks,
        mut first: NodeState,
    ) -> watch::Receiver<Arc<NodeState>> {
        let status = first.runtime.clone();
        first.runtime.runtime_error = self.runtime_error(&status);
        let (sender, receiver) = watch::channel(Arc::new(first));
        let heartbeat = tasks.heartbeat(TASK, STALL_TIMEOUT);
        tasks.spawn(TASK, self.run(sender, status, heartbeat));
        receiver
    }

    async fn run(
        mut self,
        sender: watch::Sender<Arc<NodeState>>,
        mut status: RuntimeStatus,
        heartbeat: Heartbeat,
    ) {
        let mut backoff = NOT_READY_BACKOFF;
        let mut outage = OutageDetector::default();
        let mut sent_cidrs = None;
        let mut was_disconnected = false;
        loop {
            let node = self.node.borrow_and_update().clone();
            let asked_at = Instant::now();
            let ((), outcome) = tokio::join!(
                self.update_pod_cidrs(node.as_deref(), &mut sent_cidrs),
                fetch_runtime_status(&self.runtime)
            );
            let is_reachable = outcome.is_ok();
            match outcome {
                Ok(new) => {
                    let reconnections = status.reconnections + u32::from(was_disconnected);
                    was_disconnected = false;
                    status = RuntimeStatus {
                        reconnections,
                        ..new
                    };
                    outage.record_success();
                }
                Err(error) => {
                    was_disconnected = true;
                    // The runtime may have restarted and lost them.
                    sent_cidrs = None;
                    if outage.record_failure(asked_at) {
                        status.runtime_error = Some(format!("container runtime is down: {error}"));
                    }
                }
            }
            let from_cloud = node.filter(|_| self.config.external_cloud_provider);
            let ips = from_cloud.and_then(|node| addresses::from_cloud_provider(&node));
            let node_state = Arc::new(NodeState {
                ips: ips.unwrap_or_else(|| self.host_ips.borrow_and_update().clone()),
                runtime: RuntimeStatus {
                    runtime_error: self.runtime_error(&status),
                    ..status.clone()
                },
            });
            sender.send_if_modified(|published| {
                let has_changed = *published != node_state;
                *published = node_state;
                has_changed
            });

            let is_ready =
                is_reachable && status.runtime_error.is_none() && status.network_error.is_none();
            let delay = if is_ready {
                backoff.reset();
                RUNTIME_STATUS_PERIOD
            } else {
                backoff.next_delay()
            };
            let _waiting = heartbeat.waiting();
            tokio::select! {
                () = tokio::time::sleep(delay) => {}
                Ok(()) = self.node.changed() => backoff.reset(),
                Ok(()) = self.host_ips.changed() => {}
                Ok(()) = self.relist_error.changed() => {}
                () = self.runtime.disconnected.notified(), if !was_disconnected => {
                    was_disconnected = true;
                    sent_cidrs = None;
                }
            }
        }
    }

    fn runtime_error(&self, status: &RuntimeStatus) -> Option<String> {
        let relist_error = || self.relist_error.borrow().clone();
        status.runtime_error.clone().or_else(relist_error)
    }

    /// Sends the pod CIDRs to the runtime, unless they equal `sent`.
    async fn update_pod_cidrs(&self, node: Option<&Node>, sent: &mut Option<String>) {
        let of_node = node.and_then(|node| Some(node.spec.as_ref()?.pod_cidrs.as_ref()?.join(",")));
        let cidrs = of_node.or(self.config.pod_cidr.clone());
        let Some(cidrs) = cidrs.filter(|cidrs| sent.as_ref() != Some(cidrs)) else {
            return;
        };
        let network_config = Some(cri::NetworkConfig {
            pod_cidr: cidrs.clone(),
        });
        let request = cri::UpdateRuntimeConfigRequest {
            runtime_config: Some(cri::RuntimeConfig { network_config }),
        };
        match self
            .runtime
            .call_with_timeout(RUNTIME_TIMEOUT, request)
            .await
        {
            Ok(_) => *sent = Some(cidrs),
            Err(error) => tracing::debug!(%error, "cannot pass on the pod CIDRs"),
        }
    }
}
