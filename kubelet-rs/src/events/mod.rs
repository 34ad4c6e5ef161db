//! Kubernetes events. Recording never waits: a task of its own sends them, and drops what does not fit.

mod correlator;
mod journal;

use std::time::Duration;

use component::api::status_code;
use component::{Api, Backoff, Causes, Connection, Tasks};
use k8s_openapi::api::core::v1::{Event, ObjectReference, Pod};
use kube::Resource;
use tokio::sync::mpsc;

use self::correlator::{Correlator, Report};
pub(crate) use self::journal::{Entry, Journal};
use crate::clock::Clock;
use crate::rate::Rate;
use crate::spec::PodExt;

const QUEUE_LENGTH: usize = 1000;
const ATTEMPTS: u32 = 12;

#[derive(Clone)]
pub(crate) struct Recorder {
    node_name: std::sync::Arc<str>,
    clock: Clock,
    queue: mpsc::Sender<Report>,
    pub(crate) journal: Journal,
}

impl Recorder {
    pub(crate) fn spawn(
        tasks: &Tasks,
        connection: Connection,
        clock: Clock,
        node_name: &str,
        per_second: u32,
        burst: u32,
    ) -> Self {
        let (queue, reports) = mpsc::channel(QUEUE_LENGTH);
        tasks.spawn(
            "events",
            send_all(
                connection,
                Correlator::new(node_name),
                reports,
                Rate::new(per_second, burst),
            ),
        );
        Self {
            node_name: node_name.into(),
            clock,
            queue,
            journal: Journal::default(),
        }
    }

    pub(crate) fn normal(&self, pod: &Pod, reason: &str, message: impl Into<String>) {
        self.record(
            pod.object_ref(&()),
            Severity::Normal,
            reason,
            message.into(),
        );
    }

    pub(crate) fn warning(&self, pod: &Pod, reason: &str, message: impl Into<String>) {
        self.record(
            pod.object_ref(&()),
            Severity::Warning,
            reason,
            message.into(),
        );
    }

    pub(crate) fn container(
        &self,
        pod: &Pod,
        name: &str,
        severity: Severity,
        reason: &str,
        message: impl Into<String>,
    ) {
        self.record(
            container_reference(pod, name),
            severity,
            reason,
            message.into(),
        );
    }

    pub(crate) fn node(&self, severity: Severity, reason: &str, message: impl Into<String>) {
        // `kubectl describe node` looks for the name in place of the UID.
        let name = Some(self.node_name.to_string());
        let object = ObjectReference {
            kind: Some("Node".into()),
            uid: name.clone(),
            name,
            ..Default::default()
        };
        self.record(object, severity, reason, message.into());
    }

    pub(crate) fn record(
        &self,
        object: ObjectReference,
        severity: Severity,
        reason: &str,
        message: String,
    ) {
        let (namespace, name) = (object.namespace.as_deref(), object.name.as_deref());
        match severity {
            Severity::Normal => tracing::debug!(namespace, name, reason, "{message:?}"),
            Severity::Warning => tracing::info!(namespace, name, reason, "{message:?}"),
        }
        let container = object
            .field_path
            .as_deref()
            .and_then(|path| path.split(['{', '}']).nth(1));
        self.journal.add(
            object.uid.as_deref().unwrap_or_default(),
            container,
            reason,
            &message,
        );
        let report = Report {
            object,
            severity,
            reason: reason.to_owned(),
            message,
            at: self.clock.now(),
        };
        if self.queue.try_send(report).is_err() {
            tracing::debug!(reason, "dropped an event: too many are waiting");
        }
    }
}

pub(crate) fn container_reference(pod: &Pod, name: &str) -> ObjectReference {
    let list = if pod
        .pod_spec()
        .containers
        .iter()
        .any(|container| container.name == name)
    {
        "containers"
    } else if pod
        .init_containers()
        .iter()
        .any(|container| container.name == name)
    {
        "initContainers"
    } else {
        "ephemeralContainers"
    };
    ObjectReference {
        field_path: Some(format!("spec.{list}{{{name}}}")),
        ..pod.object_ref(&())
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) enum Severity {
    Normal,
    Warning,
}

async fn send_all(
    connection: Connection,
    mut correlator: Correlator,
    mut reports: mpsc::Receiver<Report>,
    rate: Rate,
) {
    while let Some(report) = reports.recv().await {
        let Some(event) = correlator.correlate(report) else {
            continue;
        };
        let mut backoff = Backoff::new(Duration::from_secs(1), Duration::from_secs(10));
        for _ in 0..ATTEMPTS {
            let Err(error) = send(connection.client().await, &event).await else {
                break;
            };
            tracing::debug!(error = %Causes(&error), "cannot send an event");
            if status_code(&error).is_some_and(|code| code < 500) {
                break;
            }
            backoff.wait().await;
        }
        rate.admit().await;
    }
}

async fn send(client: kube::Client, event: &Event) -> kube::Result<()> {
    let api = Api::<Event>::namespaced(
        client,
        event.metadata.namespace.as_deref().unwrap_or_default(),
    );
    if event.count > Some(1) {
        let repeat = serde_json::json!({"count": event.count, "lastTimestamp": event.last_timestamp, "message": event.message});
        let name = event.metadata.name.as_deref().unwrap_or_default();
        match api.patch(name, &repeat).await {
            Err(error) if status_code(&error) == Some(404) => {}
            outcome => return outcome,
        }
    }
    api.create(event).await.map(drop)
}
