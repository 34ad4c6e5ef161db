//! Tracks the node's IP addresses and the status of its runtime, which pods and the Node's status depend on.

use std::net::IpAddr;
use std::sync::Arc;
use std::time::Duration;

use component::tasks::{Heartbeat, STALL_LIMIT};
use component::{Backoff, Tasks};
use k8s_openapi::api::core::v1::Node;
use tokio::sync::watch;
use tokio::time::Instant;

use super::runtime_status::{RUNTIME_TIMEOUT, RuntimeFacts, ask_runtime};
use crate::config::Config;
use crate::machine::addresses;
use crate::runtime::{Outage, Runtime, cri};

const TASK: &str = "runtime-status";
const RUNTIME_STATUS_PERIOD: Duration = Duration::from_secs(5);
const NOT_READY_BACKOFF: Backoff = Backoff::new(Duration::from_millis(100), Duration::from_secs(1));

#[derive(Clone, Debug, Default, PartialEq)]
pub(crate) struct Facts {
    pub(crate) ips: Vec<IpAddr>,
    pub(crate) runtime: RuntimeFacts,
}

/// Waits until the runtime responds.
pub(crate) async fn first_facts(config: &Config, runtime: &Runtime, ips: Vec<IpAddr>) -> Facts {
    let mut backoff = NOT_READY_BACKOFF;
    let mut has_logged_error = false;
    loop {
        match ask_runtime(runtime).await {
            Ok(runtime) => return Facts { ips, runtime },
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

/// Keeps [`Facts`] up to date, and passes the node's pod CIDRs to the runtime.
pub(crate) struct FactsWatcher {
    pub(crate) config: Arc<Config>,
    pub(crate) runtime: Runtime,
    pub(crate) node: watch::Receiver<Option<Arc<Node>>>,
    /// The machine's addresses. Those that a cloud controller sets on the Node take precedence.
    pub(crate) own_ips: watch::Receiver<Vec<IpAddr>>,
    /// Why the runtime's pods cannot be listed. Set only after listing has failed for some time.
    pub(crate) listing_problem: watch::Receiver<Option<String>>,
}

impl FactsWatcher {
    pub(crate) fn spawn(self, tasks: &Tasks, mut first: Facts) -> watch::Receiver<Arc<Facts>> {
        let status = first.runtime.clone();
        first.runtime.problem = self.problem(&status);
        let (sender, receiver) = watch::channel(Arc::new(first));
        let heartbeat = tasks.heartbeat(TASK, STALL_LIMIT);
        tasks.spawn(TASK, self.run(sender, status, heartbeat));
        receiver
    }

    async fn run(
        mut self,
        sender: watch::Sender<Arc<Facts>>,
        mut status: RuntimeFacts,
        heartbeat: Heartbeat,
    ) {
        let mut backoff = NOT_READY_BACKOFF;
        let mut outage = Outage::default();
        let mut sent_cidrs = None;
        let mut was_disconnected = false;
        loop {
            let node = self.node.borrow_and_update().clone();
            let asked_at = Instant::now();
            let ((), outcome) = tokio::join!(
                self.update_pod_cidrs(node.as_deref(), &mut sent_cidrs),
                ask_runtime(&self.runtime)
            );
            let is_reachable = outcome.is_ok();
            match outcome {
                Ok(new) => {
                    let reconnections = status.reconnections + u32::from(was_disconnected);
                    was_disconnected = false;
                    status = RuntimeFacts {
                        reconnections,
                        ..new
                    };
                    outage.end();
                }
                Err(error) => {
                    was_disconnected = true;
                    // The runtime may have restarted and lost them.
                    sent_cidrs = None;
                    if outage.has_lasted(asked_at) {
                        status.problem = Some(format!("container runtime is down: {error}"));
                    }
                }
            }
            let from_cloud = node.filter(|_| self.config.external_cloud_provider);
            let ips = from_cloud.and_then(|node| addresses::given_by_cloud(&node));
            let facts = Arc::new(Facts {
                ips: ips.unwrap_or_else(|| self.own_ips.borrow_and_update().clone()),
                runtime: RuntimeFacts {
                    problem: self.problem(&status),
                    ..status.clone()
                },
            });
            sender.send_if_modified(|published| {
                let has_changed = *published != facts;
                *published = facts;
                has_changed
            });

            let is_ready =
                is_reachable && status.problem.is_none() && status.network_problem.is_none();
            let delay = if is_ready {
                backoff.reset();
                RUNTIME_STATUS_PERIOD
            } else {
                backoff.next_pause()
            };
            let _waiting = heartbeat.waiting();
            tokio::select! {
                () = tokio::time::sleep(delay) => {}
                Ok(()) = self.node.changed() => backoff.reset(),
                Ok(()) = self.own_ips.changed() => {}
                Ok(()) = self.listing_problem.changed() => {}
                () = self.runtime.disconnections.notified(), if !was_disconnected => {
                    was_disconnected = true;
                    sent_cidrs = None;
                }
            }
        }
    }

    fn problem(&self, status: &RuntimeFacts) -> Option<String> {
        let listing_problem = || self.listing_problem.borrow().clone();
        status.problem.clone().or_else(listing_problem)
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
        match self.runtime.call_within(RUNTIME_TIMEOUT, request).await {
            Ok(_) => *sent = Some(cidrs),
            Err(error) => tracing::debug!(%error, "cannot pass on the pod CIDRs"),
        }
    }
}
