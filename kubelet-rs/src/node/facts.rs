//! What pods need to know of the node and that can change: its addresses, and the state of its runtime.

use std::net::IpAddr;
use std::sync::Arc;
use std::time::Duration;

use component::Backoff;
use k8s_openapi::api::core::v1::Node;
use tokio::sync::watch;
use tokio::time::Instant;

use crate::config::{CgroupDriver, Config};
use crate::runtime::{Error, Runtime, cri};

const CHECK_PERIOD: Duration = Duration::from_secs(5);
const WHILE_NOT_READY: Backoff = Backoff::new(Duration::from_millis(100), Duration::from_secs(1));
/// A restart of the runtime does not make the node NotReady.
const PATIENCE: Duration = Duration::from_secs(30);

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

/// Waits for the runtime's first answer, and then keeps the facts current and tells the runtime the pod CIDRs.
pub(crate) async fn watch_facts(
    config: Arc<Config>,
    runtime: Runtime,
    ips: Vec<IpAddr>,
    node: watch::Receiver<Option<Arc<Node>>>,
) -> watch::Receiver<Arc<Facts>> {
    let (mut backoff, mut complained) = (WHILE_NOT_READY, false);
    let first = loop {
        match ask_runtime(&runtime).await {
            Ok(facts) => break facts,
            Err(_) if std::mem::replace(&mut complained, true) => {}
            Err(error) => {
                tracing::warn!(endpoint = config.container_runtime_endpoint, %error, "waiting for the container runtime")
            }
        }
        backoff.wait().await;
    };
    let (sender, receiver) = watch::channel(Arc::new(Facts {
        ips,
        runtime: first,
    }));
    tokio::spawn(follow(config, runtime, sender, node));
    receiver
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

async fn follow(
    config: Arc<Config>,
    runtime: Runtime,
    sender: watch::Sender<Arc<Facts>>,
    mut node: watch::Receiver<Option<Arc<Node>>>,
) {
    let (mut backoff, mut silent_since, mut told_cidrs) = (WHILE_NOT_READY, None, None);
    loop {
        let object = node.borrow_and_update().clone();
        let cidrs = object
            .as_ref()
            .and_then(|node| Some(node.spec.as_ref()?.pod_cidrs.as_ref()?.join(",")))
            .or(config.pod_cidr.clone());
        if cidrs != told_cidrs
            && let Some(cidrs) = cidrs
        {
            told_cidrs = tell_cidrs(&runtime, &cidrs)
                .await
                .map(|()| cidrs)
                .inspect_err(|error| tracing::debug!(%error, "cannot pass on the pod CIDRs"))
                .ok();
        }
        let mut facts = Facts::clone(&sender.borrow());
        if let Some(ips) = object
            .filter(|_| config.external_cloud_provider)
            .and_then(|node| crate::machine::addresses::given_by_cloud(&node))
        {
            facts.ips = ips;
        }
        match ask_runtime(&runtime).await {
            Ok(answer) => {
                let reconnections =
                    facts.runtime.reconnections + u32::from(silent_since.take().is_some());
                facts.runtime = RuntimeFacts {
                    reconnections,
                    ..answer
                };
            }
            Err(error) => {
                told_cidrs = None;
                if silent_since.get_or_insert_with(Instant::now).elapsed() >= PATIENCE {
                    facts.runtime.problem = Some(format!("container runtime is down: {error}"));
                }
            }
        }
        let is_well = silent_since.is_none()
            && facts.runtime.problem.is_none()
            && facts.runtime.network_problem.is_none();
        sender.send_if_modified(|known| *std::mem::replace(known, Arc::new(facts)) != **known);
        if is_well {
            backoff.reset();
        }
        tokio::select! {
            () = tokio::time::sleep(if is_well { CHECK_PERIOD } else { backoff.next_pause() }) => {}
            Ok(()) = node.changed() => backoff.reset(),
            () = runtime.disconnections.notified(), if silent_since.is_none() => {
                (silent_since, told_cidrs) = (Some(Instant::now()), None);
            }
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
    let (version, status) = tokio::time::timeout(2 * CHECK_PERIOD, questions)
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

async fn tell_cidrs(runtime: &Runtime, cidrs: &str) -> Result<(), Error> {
    let network_config = Some(cri::NetworkConfig {
        pod_cidr: cidrs.to_owned(),
    });
    let request = cri::UpdateRuntimeConfigRequest {
        runtime_config: Some(cri::RuntimeConfig { network_config }),
    };
    runtime.call(request).await.map(drop)
}
