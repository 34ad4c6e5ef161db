//! Asks the container runtime for its version, conditions, features and cgroup driver.

use std::time::Duration;

use crate::config::CgroupDriver;
use crate::runtime::{Error, Runtime, cri};

pub(super) const RUNTIME_TIMEOUT: Duration = Duration::from_secs(10);
/// The version of the kubelet's runtime API that `Version` is called with.
const RUNTIME_API_VERSION: &str = "0.1.0";

#[derive(Clone, Debug, Default, PartialEq)]
pub(crate) struct RuntimeStatus {
    pub(crate) name: String,
    pub(crate) version: String,
    /// Why the runtime is not ready.
    pub(crate) runtime_error: Option<String>,
    /// Why the pod network is not ready.
    pub(crate) network_error: Option<String>,
    pub(crate) has_supplemental_groups_policy: bool,
    pub(super) handlers: Vec<cri::RuntimeHandler>,
    /// How often the runtime has come back after being unreachable.
    pub(super) reconnections: u32,
}

impl RuntimeStatus {
    pub(crate) fn handler_features(&self, handler: &str) -> cri::RuntimeHandlerFeatures {
        self.handlers
            .iter()
            .find(|known| known.name == handler)
            .and_then(|known| known.features)
            .unwrap_or_default()
    }
}

pub(crate) async fn fetch_runtime_status(runtime: &Runtime) -> Result<RuntimeStatus, Error> {
    match tokio::time::timeout(RUNTIME_TIMEOUT, version_and_status(runtime)).await {
        Ok(outcome) => outcome,
        Err(_) => Err(tonic::Status::deadline_exceeded("it does not answer").into()),
    }
}

async fn version_and_status(runtime: &Runtime) -> Result<RuntimeStatus, Error> {
    let request = cri::VersionRequest {
        version: RUNTIME_API_VERSION.to_owned(),
    };
    let version = runtime.call(request).await?;
    let status = runtime.call(cri::StatusRequest {}).await?;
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
    Ok(RuntimeStatus {
        name: version.runtime_name,
        version: version.runtime_version,
        runtime_error: problem("RuntimeReady", "container runtime not ready"),
        network_error: problem("NetworkReady", "container runtime network not ready"),
        has_supplemental_groups_policy: status
            .features
            .is_some_and(|features| features.supplemental_groups_policy),
        handlers,
        reconnections: 0,
    })
}

/// The driver that the runtime reports, as containerd does from 2.0 on, or else the configured one.
pub(crate) async fn cgroup_driver(runtime: &Runtime, configured: CgroupDriver) -> CgroupDriver {
    let reply = runtime.call(cri::RuntimeConfigRequest {}).await;
    let linux = reply.ok().and_then(|reply| reply.linux);
    match linux.map(|linux| linux.cgroup_driver()) {
        Some(cri::CgroupDriver::Systemd) => CgroupDriver::Systemd,
        Some(cri::CgroupDriver::Cgroupfs) => CgroupDriver::Cgroupfs,
        None => configured,
    }
}
