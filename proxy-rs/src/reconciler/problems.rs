//! Tells the owner of a Service, once, that this node does not serve all of it.

use std::collections::BTreeSet;
use std::sync::Arc;

use component::{Causes, Tasks};
use k8s_openapi::api::core::v1::ObjectReference;
use kube::runtime::events::{self, Event, EventType, Recorder};

use crate::metrics::METRICS;
use crate::model::Identity;

/// The API server takes no longer note.
const LONGEST_NOTE: usize = 1024;

#[derive(Clone, PartialEq, Eq, PartialOrd, Ord)]
pub(super) struct Problem {
    pub service: Arc<Identity>,
    pub message: String,
}

pub(crate) struct Reporter {
    tasks: Tasks,
    recorder: Recorder,
    known: BTreeSet<Problem>,
}

impl Reporter {
    pub fn new(client: kube::Client, node_name: &str, tasks: Tasks) -> Self {
        let source = events::Reporter {
            controller: "proxy-rs".into(),
            instance: Some(node_name.into()),
        };
        Self {
            tasks,
            recorder: Recorder::new(client, source),
            known: BTreeSet::new(),
        }
    }

    pub(super) fn report(&mut self, problems: impl Iterator<Item = Problem>) {
        let problems: BTreeSet<_> = problems.collect();
        for problem in problems.difference(&self.known) {
            tracing::warn!(service = %problem.service.name, problem.message, "cannot program a Service");
            self.tasks
                .spawn_finite("event", publish(self.recorder.clone(), problem.clone()));
        }
        let services: BTreeSet<_> = problems.iter().map(|problem| &problem.service).collect();
        METRICS.unprogrammed_services.set(services.len() as i64);
        self.known = problems;
    }
}

async fn publish(
    recorder: Recorder,
    Problem {
        service,
        mut message,
    }: Problem,
) {
    let (namespace, name) = service.name.parts();
    let subject = ObjectReference {
        api_version: Some("v1".into()),
        kind: Some("Service".into()),
        namespace: Some(namespace.into()),
        name: Some(name.into()),
        uid: Some(service.uid.to_string()),
        ..ObjectReference::default()
    };
    message.truncate(message.floor_char_boundary(LONGEST_NOTE));
    let (reason, action) = ("FailedToProgram".into(), "Program".into());
    let event = Event {
        type_: EventType::Warning,
        reason,
        action,
        note: Some(message),
        secondary: None,
    };
    if let Err(error) = component::api::bounded(recorder.publish(&event, &subject)).await {
        tracing::warn!(service = %service.name, error = %Causes(&error), "cannot record an event");
    }
}
