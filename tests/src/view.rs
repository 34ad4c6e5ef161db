//! Short ways to read API objects. What is absent reads as null, empty or false.

use jiff::Timestamp;
use serde_json::Value;

pub trait View {
    fn text(&self) -> &str;
    fn items(&self) -> &[Value];
    fn time(&self) -> Timestamp;
    fn name(&self) -> &str;
    fn uid(&self) -> &str;
    fn phase(&self) -> &str;
    /// The entry of `status.conditions`.
    fn condition(&self, kind: &str) -> &Value;
    /// Whether that condition is true.
    fn is(&self, condition: &str) -> bool;
    /// The status of a pod's container, whether regular, init or ephemeral.
    fn container(&self, name: &str) -> &Value;
    /// The reason for which that container waits.
    fn waiting(&self, container: &str) -> &str;
    fn running(&self, container: &str) -> bool;
    /// `state.terminated` of that container.
    fn terminated(&self, container: &str) -> &Value;
    fn restarts(&self, container: &str) -> u64;
    /// The runtime's ID of that container, without its scheme.
    fn container_id(&self, container: &str) -> &str;
}

impl View for Value {
    fn text(&self) -> &str {
        self.as_str().unwrap_or_default()
    }

    fn items(&self) -> &[Value] {
        self.as_array().map_or(&[], Vec::as_slice)
    }

    #[track_caller]
    fn time(&self) -> Timestamp {
        self.text().parse().expect("a time")
    }

    fn name(&self) -> &str {
        self["metadata"]["name"].text()
    }

    fn uid(&self) -> &str {
        self["metadata"]["uid"].text()
    }

    fn phase(&self) -> &str {
        self["status"]["phase"].text()
    }

    fn condition(&self, kind: &str) -> &Value {
        self["status"]["conditions"]
            .items()
            .iter()
            .find(|entry| entry["type"] == kind)
            .unwrap_or(&Value::Null)
    }

    fn is(&self, condition: &str) -> bool {
        self.condition(condition)["status"] == "True"
    }

    fn container(&self, name: &str) -> &Value {
        let lists = [
            "containerStatuses",
            "initContainerStatuses",
            "ephemeralContainerStatuses",
        ];
        let mut statuses = lists
            .into_iter()
            .flat_map(|list| self["status"][list].items());
        statuses
            .find(|status| status["name"] == name)
            .unwrap_or(&Value::Null)
    }

    fn waiting(&self, container: &str) -> &str {
        self.container(container)["state"]["waiting"]["reason"].text()
    }

    fn running(&self, container: &str) -> bool {
        self.container(container)["state"]["running"].is_object()
    }

    fn terminated(&self, container: &str) -> &Value {
        &self.container(container)["state"]["terminated"]
    }

    fn restarts(&self, container: &str) -> u64 {
        self.container(container)["restartCount"]
            .as_u64()
            .unwrap_or_default()
    }

    fn container_id(&self, container: &str) -> &str {
        self.container(container)["containerID"]
            .text()
            .trim_start_matches("containerd://")
    }
}
