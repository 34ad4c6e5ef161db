//! Records Kubernetes events. Recording never waits: events are queued for a background task, and dropped if the
//! queue is full.

mod correlator;
mod history;
mod report;
mod sink;

use std::collections::BTreeMap;
use std::sync::Arc;

use component::features::Release;
use component::{ClientHandle, Tasks};
use k8s_openapi::api::core::v1::{Node, ObjectReference, Pod};
use kube::Resource;
use tokio::sync::{mpsc, watch};

use self::correlator::Correlator;
pub(crate) use self::history::{PodEvent, PodEventHistory};
pub(crate) use self::report::EventType;
use self::report::{Report, pod_name};
use crate::clock::Clock;
use crate::config::Config;
use crate::rate_limiter::RateLimiter;
use crate::spec::PodExt;
use crate::spec::api_values::{EventReason, RejectionReason};

const MAX_QUEUED_EVENTS: usize = 1000;

#[derive(Clone)]
pub(crate) struct EventRecorder {
    node_name: Arc<str>,
    /// Set from 1.37, where the Node's events have its UID.
    node: Option<watch::Receiver<Option<Arc<Node>>>>,
    clock: Clock,
    queue: mpsc::Sender<Report>,
    pub(crate) history: PodEventHistory,
}

impl EventRecorder {
    pub(crate) fn spawn(
        tasks: &Tasks,
        connection: ClientHandle,
        clock: Clock,
        config: &Config,
        node: watch::Receiver<Option<Arc<Node>>>,
    ) -> Self {
        let (queue, reports) = mpsc::channel(MAX_QUEUED_EVENTS);
        let correlator = Correlator::new(&config.node_name);
        let rate_limiter = RateLimiter::new(config.event_record_qps, config.event_burst);
        tasks.spawn(
            "events",
            sink::run(connection, correlator, reports, rate_limiter),
        );
        Self {
            node_name: config.node_name.as_str().into(),
            node: (config.features.release >= Release::V1_37).then_some(node),
            clock,
            queue,
            history: PodEventHistory::default(),
        }
    }

    pub(crate) fn pod_normal(&self, pod: &Pod, reason: EventReason, message: impl Into<String>) {
        self.record(
            pod.object_ref(&()),
            EventType::Normal,
            reason,
            message.into(),
        );
    }

    pub(crate) fn pod_warning(&self, pod: &Pod, reason: EventReason, message: impl Into<String>) {
        self.record(
            pod.object_ref(&()),
            EventType::Warning,
            reason,
            message.into(),
        );
    }

    pub(crate) fn pod_rejected(&self, pod: &Pod, reason: &RejectionReason, message: &str) {
        self.enqueue(
            pod.object_ref(&()),
            EventType::Warning,
            &reason.to_string(),
            message.to_owned(),
            None,
        );
    }

    pub(crate) fn pod_killed(
        &self,
        pod: &Pod,
        reason: EventReason,
        message: &str,
        annotations: Option<BTreeMap<String, String>>,
    ) {
        self.enqueue(
            pod.object_ref(&()),
            EventType::Warning,
            reason.as_str(),
            message.to_owned(),
            annotations,
        );
    }

    pub(crate) fn container_event(
        &self,
        pod: &Pod,
        name: &str,
        event_type: EventType,
        reason: EventReason,
        message: impl Into<String>,
    ) {
        self.record(
            container_reference(pod, name),
            event_type,
            reason,
            message.into(),
        );
    }

    pub(crate) fn node_event(
        &self,
        event_type: EventType,
        reason: EventReason,
        message: impl Into<String>,
    ) {
        // An old `kubectl describe node` finds a node's events only if their UID is the node's name.
        let uid = self
            .node
            .as_ref()
            .and_then(|node| node.borrow().as_ref()?.metadata.uid.clone());
        let name = Some(self.node_name.to_string());
        let object = ObjectReference {
            kind: Some("Node".into()),
            uid: uid.or(name.clone()),
            name,
            ..Default::default()
        };
        self.record(object, event_type, reason, message.into());
    }

    pub(crate) fn record(
        &self,
        object: ObjectReference,
        event_type: EventType,
        reason: EventReason,
        message: String,
    ) {
        self.enqueue(object, event_type, reason.as_str(), message, None);
    }

    fn enqueue(
        &self,
        object: ObjectReference,
        event_type: EventType,
        reason: &str,
        message: String,
        annotations: Option<BTreeMap<String, String>>,
    ) {
        let pod = pod_name(&object);
        let namespace = object.namespace.as_deref();
        let name = object.name.as_deref();
        match event_type {
            EventType::Normal => tracing::debug!(namespace, name, reason, pod, "{message:?}"),
            EventType::Warning => tracing::warn!(namespace, name, reason, pod, "{message:?}"),
        }
        // The field path of a container looks like `spec.containers{NAME}`.
        let container = object
            .field_path
            .as_deref()
            .and_then(|path| path.split(['{', '}']).nth(1));
        self.history.add(
            &object.uid.as_deref().unwrap_or_default().into(),
            container,
            reason,
            &message,
        );
        let report = Report {
            object,
            event_type,
            reason: reason.to_owned(),
            message,
            annotations,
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
