//! Records Kubernetes events. Recording never waits: events are queued for a background task, and dropped if the
//! queue is full.

mod correlator;
mod journal;
mod report;
mod sink;

use std::sync::Arc;

use component::{Connection, Tasks};
use k8s_openapi::api::core::v1::{ObjectReference, Pod};
use kube::Resource;
use tokio::sync::mpsc;

use self::correlator::Correlator;
pub(crate) use self::journal::{Entry, Journal};
pub(crate) use self::report::Severity;
use self::report::{Report, pod_name};
use crate::clock::Clock;
use crate::rate::Rate;
use crate::spec::PodExt;

const MAX_QUEUED_EVENTS: usize = 1000;

#[derive(Clone)]
pub(crate) struct Recorder {
    node_name: Arc<str>,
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
        qps: u32,
        burst: u32,
    ) -> Self {
        let (queue, reports) = mpsc::channel(MAX_QUEUED_EVENTS);
        let correlator = Correlator::new(node_name);
        let rate = Rate::new(qps, burst);
        tasks.spawn("events", sink::run(connection, correlator, reports, rate));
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
        // `kubectl describe node` finds a node's events only if their UID is the node's name.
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
        let pod = pod_name(&object);
        let namespace = object.namespace.as_deref();
        let name = object.name.as_deref();
        match severity {
            Severity::Normal => tracing::debug!(namespace, name, reason, pod, "{message:?}"),
            Severity::Warning => tracing::warn!(namespace, name, reason, pod, "{message:?}"),
        }
        // The field path of a container looks like `spec.containers{NAME}`.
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
            tracing::debug!(reason, pod, "dropped an event: too many are waiting");
        }
    }
}

pub(crate) fn container_reference(pod: &Pod, name: &str) -> ObjectReference {
    let field = if pod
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
        field_path: Some(format!("spec.{field}{{{name}}}")),
        ..pod.object_ref(&())
    }
}
