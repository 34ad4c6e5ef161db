//! What pods need to know of the node and that can change: its addresses, and the state of its runtime.

use std::net::IpAddr;
use std::sync::Arc;
use std::time::Duration;

use component::tasks::{Heartbeat, STALL_LIMIT};
use component::{Backoff, Tasks};
use k8s_openapi::api::core::v1::Node;
use tokio::sync::watch;
use tokio::time::Instant;

use crate::config::{CgroupDriver, Config};
use crate::machine::addresses;
use crate::runtime::{Error, Outage, Runtime, cri};

const TASK: &str = "runtime-status";
const CHECK_PERIOD: Duration = Duration::from_secs(5);
const CHECK_TIMEOUT: Duration = Duration::from_secs(10);
const WHILE_NOT_READY: Backoff = Backoff::new(Duration::from_millis(100), Duration::from_secs(1));

#[derive(Clone, Debug, Default, PartialEq)]
pub(crate) struct Facts {
    pub(crate) ips: Vec<IpAddr>,
    pub(crate) runtime: RuntimeFacts,
}

#[derive(Clone, Debug, Default, PartialEq)]
pub(crate) struct RuntimeFacts {
    pub(crate) name: String,
    pub(crate) version: String,
    pub(crate) problem: Option<String>,
    pub(crate) network_problem: Option<String>,
    pub(crate) has_supplemental_groups_policy: bool,
    pub(super) handlers: Vec<cri::RuntimeHandler>,
    /// Counts up whenever the runtime answers again after a silence.
    pub(super) reconnections: u32,
}

impl RuntimeFacts {
    pub(crate) fn features(&self, handler: &str) -> cri::RuntimeHandlerFeatures {
        self.handlers
            .iter()
            .find(|known| known.name == handler)
            .and_then(|known| known.features)
            .unwrap_or_default()
    }
}

/// Waits for the runtime's first answer.
pub(crate) async fn first_facts(config: &Config, runtime: &Runtime, ips: Vec<IpAddr>) -> Facts {
    let (mut backoff, mut complained) = (WHILE_NOT_READY, false);
    let first = loop {
        match ask_runtime(runtime).await {
            Ok(facts) => break facts,
            Err(_) if std::mem::replace(&mut complained, true) => {}
            Err(error) => {
                tracing::warn!(endpoint = config.container_runtime_endpoint, %error, "waiting for the container runtime")
            }
        }
        backoff.wait().await;
    };
    Facts {
        ips,
        runtime: first,
    }
}

/// The runtime's own driver where it can say, which containerd does from 2.0 on.
pub(crate) async fn cgroup_driver(runtime: &Runtime, configured: CgroupDriver) -> CgroupDriver {
    let answer = runtime.call(cri::RuntimeConfigRequest {}).await;
    match answer
        .ok()
        .and_then(|answer| answer.linux)
        .map(|linux| linux.cgroup_driver())
    {
        Some(cri::CgroupDriver::Systemd) => CgroupDriver::Systemd,
        Some(cri::CgroupDriver::Cgroupfs) => CgroupDriver::Cgroupfs,
        None => configured,
    }
}

/// Keeps the facts current, and tells the runtime the pod CIDRs.
pub(crate) struct FactsWatcher {
    pub(crate) config: Arc<Config>,
    pub(crate) runtime: Runtime,
    pub(crate) node: watch::Receiver<Option<Arc<Node>>>,
    /// Those of the machine, which a cloud controller may overrule.
    pub(crate) own_ips: watch::Receiver<Vec<IpAddr>>,
    /// Why the runtime's pods cannot be listed, once that has lasted.
    pub(crate) listing_problem: watch::Receiver<Option<String>>,
}

impl FactsWatcher {
    pub(crate) fn spawn(self, tasks: &Tasks, mut first: Facts) -> watch::Receiver<Arc<Facts>> {
        let answer = first.runtime.clone();
        first.runtime.problem = self.problem(&answer);
        let (sender, receiver) = watch::channel(Arc::new(first));
        let heartbeat = tasks.heartbeat(TASK, STALL_LIMIT);
        tasks.spawn(TASK, self.run(sender, answer, heartbeat));
        receiver
    }

    async fn run(
        mut self,
        sender: watch::Sender<Arc<Facts>>,
        mut answer: RuntimeFacts,
        heartbeat: Heartbeat,
    ) {
        let (mut backoff, mut outage, mut told_cidrs) = (WHILE_NOT_READY, Outage::default(), None);
        let mut was_disconnected = false;
        loop {
            let node = self.node.borrow_and_update().clone();
            let asked_at = Instant::now();
            let (_, outcome) = tokio::join!(
                self.tell_cidrs(node.as_deref(), &mut told_cidrs),
                ask_runtime(&self.runtime)
            );
            let has_answered = outcome.is_ok();
            match outcome {
                Ok(new) => {
                    let reconnections =
                        answer.reconnections + u32::from(std::mem::take(&mut was_disconnected));
                    answer = RuntimeFacts {
                        reconnections,
                        ..new
                    };
                    outage.end();
                }
                Err(error) => {
                    (was_disconnected, told_cidrs) = (true, None);
                    if outage.has_lasted(asked_at) {
                        answer.problem = Some(format!("container runtime is down: {error}"));
                    }
                }
            }
            let from_cloud = node.filter(|_| self.config.external_cloud_provider);
            let ips = from_cloud.and_then(|node| addresses::given_by_cloud(&node));
            let facts = Arc::new(Facts {
                ips: ips.unwrap_or_else(|| self.own_ips.borrow_and_update().clone()),
                runtime: RuntimeFacts {
                    problem: self.problem(&answer),
                    ..answer.clone()
                },
            });
            sender.send_if_modified(|known| std::mem::replace(known, facts) != *known);

            let is_well =
                has_answered && answer.problem.is_none() && answer.network_problem.is_none();
            if is_well {
                backoff.reset();
            }
            let _waiting = heartbeat.waiting();
            tokio::select! {
                            () = tokio::time::sleep(if is_well { CHECK_PERIOD } else { backoff.next_pause() }) => {}
                            Ok(()) = self.node.changed() => backoff.reset(),
                            Ok(()) = self.own_ips.changed() => {}
            Ok(()) = self.listing_problem.changed() => {}
                            () = self.runtime.disconnections.notified(), if !was_disconnected => {
                                (was_disconnected, told_cidrs) = (true, None);
                            }
                        }
        }
    }

    fn problem(&self, answer: &RuntimeFacts) -> Option<String> {
        let listing_problem = || self.listing_problem.borrow().clone();
        answer.problem.clone().or_else(listing_problem)
    }

    async fn tell_cidrs(&self, node: Option<&Node>, told: &mut Option<String>) {
        let of_node = node.and_then(|node| Some(node.spec.as_ref()?.pod_cidrs.as_ref()?.join(",")));
        let cidrs = of_node.or(self.config.pod_cidr.clone());
        let Some(cidrs) = cidrs.filter(|cidrs| told.as_ref() != Some(cidrs)) else {
            return;
        };
        let network_config = Some(cri::NetworkConfig {
            pod_cidr: cidrs.clone(),
        });
        let request = cri::UpdateRuntimeConfigRequest {
            runtime_config: Some(cri::RuntimeConfig { network_config }),
        };
        match self.runtime.call_within(CHECK_TIMEOUT, request).await {
            Ok(_) => *told = Some(cidrs),
            Err(error) => tracing::debug!(%error, "cannot pass on the pod CIDRs"),
        }
    }
}

pub(crate) async fn ask_runtime(runtime: &Runtime) -> Result<RuntimeFacts, Error> {
    let questions = async {
        let version = runtime
            .call(cri::VersionRequest {
                version: "0.1.0".to_owned(),
            })
            .await?;
        Ok::<_, Error>((
            version,
            runtime.call(cri::StatusRequest { verbose: false }).await?,
        ))
    };
    let late = |_| Err(tonic::Status::deadline_exceeded("it does not answer").into());
    let (version, status) = tokio::time::timeout(CHECK_TIMEOUT, questions)
        .await
        .unwrap_or_else(late)?;
    let conditions = status.status.unwrap_or_default().conditions;
    let problem =
        |kind: &str, summary| match conditions.iter().find(|condition| condition.r#type == kind) {
            Some(condition) if condition.status => None,
            Some(condition) => Some(format!(
                "{summary}: {kind}=false reason:{} message:{}",
                condition.reason, condition.message
            )),
            None => Some(format!("{summary}: it does not report {kind}")),
        };
    let mut handlers = status.runtime_handlers;
    handlers.sort_by(|one, other| one.name.cmp(&other.name));
    Ok(RuntimeFacts {
        name: version.runtime_name,
        version: version.runtime_version,
        problem: problem("RuntimeReady", "container runtime not ready"),
        network_problem: problem("NetworkReady", "container runtime network not ready"),
        has_supplemental_groups_policy: status
            .features
            .is_some_and(|features| features.supplemental_groups_policy),
        handlers,
        reconnections: 0,
    })
}
