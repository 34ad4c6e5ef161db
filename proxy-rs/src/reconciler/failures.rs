//! Reports each Service that cannot be programmed: once in the log and as an Event, and in a metric.

use std::collections::BTreeSet;
use std::sync::Arc;

use component::{Causes, Tasks};
use k8s_openapi::api::core::v1::ObjectReference;
use kube::runtime::events::{self, Event, EventType, Recorder};
use tracing::Instrument;

use crate::metrics::METRICS;
use crate::model::ServiceReference;

/// The API server's limit on an Event's note.
const MAX_NOTE_BYTES: usize = 1024;

/// Why this node does not serve some or all addresses of a Service.
#[derive(Clone, PartialEq, Eq, PartialOrd, Ord)]
pub(super) struct ProgrammingFailure {
    pub service: Arc<ServiceReference>,
    pub message: String,
}

pub(crate) struct FailureReporter {
    tasks: Tasks,
    recorder: Recorder,
    reported: BTreeSet<ProgrammingFailure>,
}

impl FailureReporter {
    pub fn new(client: kube::Client, node_name: &str, tasks: Tasks) -> Self {
        let source = events::Reporter {
            controller: "proxy-rs".into(),
            instance: Some(node_name.into()),
        };
        Self {
            tasks,
            recorder: Recorder::new(client, source),
            reported: BTreeSet::new(),
        }
    }

    /// Takes all current failures, and reports those that are new.
    pub(super) fn report(&mut self, failures: impl Iterator<Item = ProgrammingFailure>) {
        let failures: BTreeSet<_> = failures.collect();
        for failure in failures.difference(&self.reported) {
            let span = tracing::info_span!("service", service = %failure.service.name);
            span.in_scope(|| {
                tracing::warn!(
                    problem.message = failure.message,
                    "cannot program a Service"
                )
            });
            let event = record_event(self.recorder.clone(), failure.clone());
            self.tasks.spawn_finite("event", event.instrument(span));
        }
        let services: BTreeSet<_> = failures.iter().map(|failure| &failure.service).collect();
        METRICS.unprogrammed_services.set(services.len() as i64);
        self.reported = failures;
    }
}

async fn record_event(recorder: Recorder, failure: ProgrammingFailure) {
    let ProgrammingFailure {
        service,
        mut message,
    } = failure;
    let (namespace, name) = service.name.namespace_and_name();
    let regarding = ObjectReference {
        api_version: Some("v1".into()),
        kind: Some("Service".into()),
        namespace: Some(namespace.into()),
        name: Some(name.into()),
        uid: Some(service.uid.to_string()),
        ..ObjectReference::default()
    };
    message.truncate(message.floor_char_boundary(MAX_NOTE_BYTES));

    let event = Event {
        type_: EventType::Warning,
        reason: "FailedToProgram".into(),
        action: "Program".into(),
        note: Some(message),
        secondary: None,
    };
    if let Err(error) =
        component::api::with_request_timeout(recorder.publish(&event, &regarding)).await
    {
        tracing::warn!(error = %Causes(&error), "cannot record an event");
    }
}
