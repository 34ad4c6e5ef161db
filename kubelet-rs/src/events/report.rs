//! An event as its source reports it, before correlation.

use std::collections::BTreeMap;

use jiff::Timestamp;
use k8s_openapi::api::core::v1::ObjectReference;

/// The `type` of an Event.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) enum EventType {
    Normal,
    Warning,
}

impl EventType {
    pub(super) fn as_str(self) -> &'static str {
        match self {
            Self::Normal => "Normal",
            Self::Warning => "Warning",
        }
    }
}

pub(super) struct Report {
    pub(super) object: ObjectReference,
    pub(super) event_type: EventType,
    pub(super) reason: String,
    pub(super) message: String,
    pub(super) annotations: Option<BTreeMap<String, String>>,
    pub(super) at: Timestamp,
}

/// `NAMESPACE/NAME` if the object is a pod, for the `pod` field of log lines.
pub(super) fn pod_name(object: &ObjectReference) -> Option<String> {
    let namespace = object.namespace.as_deref()?;
    let name = object.name.as_deref()?;
    (object.kind.as_deref() == Some("Pod")).then(|| format!("{namespace}/{name}"))
}
