//! The container that a probe or a lifecycle hook runs against, and its network address.

use std::fmt;
use std::sync::Arc;

use component::features::Features;
use k8s_openapi::api::core::v1::{Container, ObjectReference};
use k8s_openapi::apimachinery::pkg::util::intstr::IntOrString;

use crate::events::EventRecorder;
use crate::ids::ContainerId;
use crate::runtime::Runtime;

/// A running container, and the clients needed to probe it.
#[derive(Clone)]
pub(crate) struct ProbeTarget {
    /// The object for events. The pod itself is not held, since a long-lived prober would keep an old copy in memory.
    pub(crate) reference: ObjectReference,
    pub(crate) pod_ip: Option<String>,
    pub(crate) container: Arc<Container>,
    pub(crate) container_id: ContainerId,
    pub(crate) runtime: Runtime,
    pub(crate) recorder: EventRecorder,
    pub(crate) features: Features,
}

impl ProbeTarget {
    pub(crate) fn user_agent(&self, program: &str) -> String {
        format!("{program}/{}", self.features.release)
    }
}

#[derive(Debug, thiserror::Error)]
pub(crate) enum AddressError {
    #[error("the pod has no address")]
    NoPodIp,
    #[error("port {} not found", port_as_json(.0))]
    PortNotFound(IntOrString),
}

/// Quotes a port name, but not a number.
fn port_as_json(port: &IntOrString) -> serde_json::Value {
    serde_json::json!(port)
}

#[derive(Debug)]
pub(crate) struct Address {
    pub(super) host: String,
    pub(super) port: u16,
}

impl Address {
    /// `host` defaults to the pod's IP. `port` is a number, or the name of one of the container's ports.
    pub(super) fn new(
        target: &ProbeTarget,
        host: Option<&str>,
        port: &IntOrString,
    ) -> Result<Self, AddressError> {
        let named = |name: &String| {
            target
                .container
                .ports
                .iter()
                .flatten()
                .find(|port| port.name.as_ref() == Some(name))
        };
        let number = match port {
            IntOrString::Int(number) => Some(*number),
            IntOrString::String(name) => named(name)
                .map(|port| port.container_port)
                .or(name.parse().ok()),
        };
        let number = number
            .and_then(|number| u16::try_from(number).ok())
            .filter(|number| *number > 0);
        let host = host
            .filter(|host| !host.is_empty())
            .or(target.pod_ip.as_deref());
        Ok(Self {
            host: host.ok_or(AddressError::NoPodIp)?.to_owned(),
            port: number.ok_or_else(|| AddressError::PortNotFound(port.clone()))?,
        })
    }
}

impl fmt::Display for Address {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { host, port } = self;
        if host.contains(':') {
            write!(f, "[{host}]:{port}")
        } else {
            write!(f, "{host}:{port}")
        }
    }
}
