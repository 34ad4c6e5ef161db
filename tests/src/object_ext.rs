//! Accessors for API objects that are held as JSON.
//!
//! An unknown container or condition name panics. So does reading a missing ID, count or phase, except inside a wait,
//! which then tries again.

use jiff::Timestamp;
use serde_json::Value;

use crate::missing_value::required;

/// The condition types that an object may lack. Any other type counts as a misspelling, unless it has a domain prefix.
const KNOWN_CONDITIONS: [&str; 18] = [
    "Available",
    "Complete",
    "ContainersReady",
    "Dangling",
    "DiskPressure",
    "DisruptionTarget",
    "Established",
    "Failed",
    "Initialized",
    "MemoryPressure",
    "NetworkUnavailable",
    "PIDPressure",
    "PodReadyToStartContainers",
    "PodResizeInProgress",
    "PodResizePending",
    "PodScheduled",
    "Progressing",
    "Ready",
];

/// The container lists of a pod's spec, each with its matching list in the status.
const CONTAINER_LISTS: [(&str, &str); 3] = [
    ("containers", "containerStatuses"),
    ("initContainers", "initContainerStatuses"),
    ("ephemeralContainers", "ephemeralContainerStatuses"),
];

pub trait ObjectExt {
    /// Null reads as empty, since the API leaves empty strings out. Any other type panics.
    fn text(&self) -> &str;
    /// Null reads as empty, since the API leaves empty lists out. Any other type panics.
    fn items(&self) -> &[Value];
    fn time(&self) -> Timestamp;
    fn name(&self) -> &str;
    fn uid(&self) -> &str;
    fn phase(&self) -> &str;
    /// The entry of `status.conditions`, or null.
    fn condition(&self, kind: &str) -> &Value;
    /// Whether that condition is true.
    fn is(&self, condition: &str) -> bool;
    /// The status of a pod's container, whether regular, init or ephemeral. It is null until the kubelet reports one.
    fn container(&self, name: &str) -> &Value;
    /// `state.waiting.reason` of that container.
    fn waiting_reason(&self, container: &str) -> &str;
    fn is_running(&self, container: &str) -> bool;
    /// `state.terminated` of that container.
    fn terminated(&self, container: &str) -> &Value;
    fn restarts(&self, container: &str) -> u64;
    /// Whether that container has an ID.
    fn was_created(&self, container: &str) -> bool;
    /// The runtime's ID of that container, without its scheme.
    fn container_id(&self, container: &str) -> &str;
}

impl ObjectExt for Value {
    #[track_caller]
    fn text(&self) -> &str {
        match self {
            Self::String(text) => text,
            Self::Null => "",
            other => panic!("{other} is not a string"),
        }
    }

    #[track_caller]
    fn items(&self) -> &[Value] {
        match self {
            Self::Array(items) => items,
            Self::Null => &[],
            other => panic!("{other} is not a list"),
        }
    }

    #[track_caller]
    fn time(&self) -> Timestamp {
        self.text().parse().expect("a time")
    }

    #[track_caller]
    fn name(&self) -> &str {
        required(self["metadata"]["name"].as_str(), "the object's name")
    }

    #[track_caller]
    fn uid(&self) -> &str {
        required(self["metadata"]["uid"].as_str(), "the object's UID")
    }

    #[track_caller]
    fn phase(&self) -> &str {
        required(self["status"]["phase"].as_str(), "the object's phase")
    }

    #[track_caller]
    fn condition(&self, kind: &str) -> &Value {
        required(self.is_object().then_some(()), "the object");
        match find(&self["status"]["conditions"], "type", kind) {
            Some(condition) => condition,
            None if KNOWN_CONDITIONS.contains(&kind) || kind.contains('/') => &Value::Null,
            None => panic!("no condition is called {kind:?}"),
        }
    }

    #[track_caller]
    fn is(&self, condition: &str) -> bool {
        self.condition(condition)["status"] == "True"
    }

    #[track_caller]
    fn container(&self, name: &str) -> &Value {
        if self.is_null() {
            required(None::<()>, "the pod");
            return self;
        }
        for (specs, statuses) in CONTAINER_LISTS {
            if find(&self["spec"][specs], "name", name).is_some() {
                return find(&self["status"][statuses], "name", name).unwrap_or(&Value::Null);
            }
        }
        panic!("pod {} has no container {name:?}", self["metadata"]["name"]);
    }

    #[track_caller]
    fn waiting_reason(&self, container: &str) -> &str {
        self.container(container)["state"]["waiting"]["reason"].text()
    }

    #[track_caller]
    fn is_running(&self, container: &str) -> bool {
        self.container(container)["state"]["running"].is_object()
    }

    #[track_caller]
    fn terminated(&self, container: &str) -> &Value {
        &self.container(container)["state"]["terminated"]
    }

    #[track_caller]
    fn restarts(&self, container: &str) -> u64 {
        let count = self.container(container)["restartCount"].as_u64();
        required(count, format_args!("the restart count of {container}"))
    }

    #[track_caller]
    fn was_created(&self, container: &str) -> bool {
        !self.container(container)["containerID"].text().is_empty()
    }

    #[track_caller]
    fn container_id(&self, container: &str) -> &str {
        let id = self.container(container)["containerID"].as_str();
        let id = id.filter(|id| !id.is_empty());
        required(id, format_args!("the ID of {container}")).trim_start_matches("containerd://")
    }
}

fn find<'a>(list: &'a Value, key: &str, value: &str) -> Option<&'a Value> {
    list.items().iter().find(|entry| entry[key] == value)
}
