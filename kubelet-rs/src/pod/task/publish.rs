//! Hands a pod's status to those who read it: the API server, the registry, and events about changes in it.

use std::sync::Arc;

use jiff::Timestamp;
use k8s_openapi::api::core::v1::{ContainerStatus, Pod, PodStatus};
use tokio::time::Instant;

use crate::events::Severity;
use crate::metrics;
use crate::node::Facts;
use crate::pod::Context;
use crate::pod::report::{Report, Reporter};
use crate::pod::state::{Cause, DEADLINE_EXCEEDED, PodState};
use crate::pod::status::status;
use crate::probes;
use crate::registry::Snapshot;
use crate::spec::{PodExt, container_statuses};

pub(super) struct Publisher {
    pub(super) published: Option<Arc<Pod>>,
    /// Its source no longer has it.
    pub(super) is_removed: bool,
    context: Arc<Context>,
    /// An orphan is nobody's pod.
    is_hidden: bool,
    is_released: bool,
    told_of_network: bool,
    told_of_failure: bool,
    first_seen: Instant,
    /// The pod as its source gave it, and the same with our status.
    latest: Option<(Arc<Pod>, Arc<Pod>)>,
    reporter: Reporter,
}

impl Publisher {
    pub(super) fn new(context: Arc<Context>, uid: &str, is_hidden: bool) -> Self {
        context.recorder.journal.open(uid);
        Self {
            published: None,
            is_removed: false,
            reporter: Reporter::spawn(&context, uid),
            context,
            is_hidden,
            is_released: false,
            told_of_network: false,
            told_of_failure: false,
            first_seen: Instant::now(),
            latest: None,
        }
    }

    pub(super) fn mark_released(&mut self) {
        self.is_released = true;
    }

    /// Works out the status, and returns the pod with it.
    pub(super) fn publish(&mut self, state: &mut PodState, now: Timestamp) -> Arc<Pod> {
        let facts = self.context.facts();
        let status = status(state, &facts, now);
        self.tell_of_network(state, &facts);
        self.tell_of_failure(state);
        let pod = match &self.latest {
            Some((source, pod))
                if Arc::ptr_eq(source, &state.pod) && *pod.pod_status() == status =>
            {
                pod.clone()
            }
            _ => {
                self.tell_of_changes(state, &status);
                if (state.status.phase.as_deref(), status.phase.as_deref())
                    == (Some("Pending"), Some("Running"))
                {
                    metrics::POD_START.observe(self.first_seen.elapsed().as_secs_f64());
                }
                state.status = status.clone();
                with_status(&state.pod, status)
            }
        };
        self.latest = Some((state.pod.clone(), pod.clone()));
        if !self.is_hidden {
            let cgroup = (!state.stopped).then(|| self.context.cgroups.pod_path(&pod));
            self.context.registry.publish(Snapshot {
                pod: pod.clone(),
                observed: state.observed.clone(),
                cgroup,
                is_released: self.is_released,
                is_removed: self.is_removed,
                next_try: state.next_try(),
            });
        }
        let then_delete = self.is_released && pod.metadata.deletion_timestamp.is_some();
        self.reporter
            .send(self.published.clone().map(|published| Report {
                published,
                wanted: pod.clone(),
                then_delete,
            }));
        pod
    }

    fn tell_of_network(&mut self, state: &PodState, facts: &Facts) {
        let waits =
            state.ending.is_none() && state.sandbox().is_none() && !state.pod.uses_host_network();
        let problem = facts.runtime.network_problem.as_ref().filter(|_| waits);
        if let (Some(problem), false) = (
            problem,
            std::mem::replace(&mut self.told_of_network, problem.is_some()),
        ) {
            self.context.recorder.warning(
                &state.pod,
                "NetworkNotReady",
                format!("network is not ready: {problem}"),
            );
        }
    }

    /// As the stop begins, since it may take long.
    fn tell_of_failure(&mut self, state: &PodState) {
        if let Some(Cause::Failed(failure)) = state.ending.as_ref().map(|ending| &ending.cause)
            && !std::mem::replace(&mut self.told_of_failure, true)
        {
            let recorder = &self.context.recorder;
            match failure.reason {
                DEADLINE_EXCEEDED => recorder.normal(&state.pod, failure.reason, &failure.message),
                reason => recorder.warning(&state.pod, reason, &failure.message),
            }
        }
    }

    fn tell_of_changes(&self, state: &PodState, new: &PodStatus) {
        let (pod, recorder) = (&state.pod, &self.context.recorder);
        if let Some(Cause::Rejected(rejection)) = state.ending.as_ref().map(|ending| &ending.cause)
            && new.reason != state.status.reason
        {
            recorder.warning(pod, &rejection.reason, &rejection.message);
        }
        for condition in new
            .conditions
            .iter()
            .flatten()
            .filter(|condition| condition.status == "True")
        {
            if !state
                .status
                .conditions
                .iter()
                .flatten()
                .any(|old| old.type_ == condition.type_ && old.status == "True")
            {
                recorder.journal.add(
                    pod.pod_uid(),
                    None,
                    &condition.type_,
                    "The condition became true",
                );
            }
        }
        for container in container_statuses(new) {
            let (name, reason) = (&container.name, waiting_reason(container));
            if container_statuses(&state.status).any(|old| {
                old.name == *name
                    && waiting_reason(old) == reason
                    && old.restart_count == container.restart_count
            }) {
                continue;
            }
            let event = |severity, reason, message: String| {
                recorder.container(pod, name, severity, reason, message)
            };
            if reason == Some("CrashLoopBackOff") {
                event(
                    Severity::Warning,
                    "BackOff",
                    format!(
                        "Back-off restarting failed container {name} in pod {}",
                        pod.log_name()
                    ),
                );
            } else if reason == Some("ImagePullBackOff") {
                // The status names the image of the last run.
                let slot = state.slots.iter().find(|slot| slot.spec.name == *name);
                let image = slot
                    .and_then(|slot| slot.spec.image.as_deref())
                    .unwrap_or_default();
                event(
                    Severity::Normal,
                    "BackOff",
                    format!("Back-off pulling image {image:?}"),
                );
                event(
                    Severity::Warning,
                    "Failed",
                    "Error: ImagePullBackOff".to_owned(),
                );
            }
        }
    }
}

impl Drop for Publisher {
    fn drop(&mut self) {
        if let Some((pod, _)) = &self.latest {
            self.context.registry.withdraw(pod.pod_uid());
            self.context.recorder.journal.close(pod.pod_uid());
            probes::metrics::forget(pod);
        }
    }
}

/// A pod at rest has that status in the API already, and then needs no second copy.
fn with_status(pod: &Arc<Pod>, status: PodStatus) -> Arc<Pod> {
    if *pod.pod_status() == status {
        return pod.clone();
    }
    Arc::new(Pod {
        metadata: pod.metadata.clone(),
        spec: pod.spec.clone(),
        status: Some(status),
    })
}

fn waiting_reason(container: &ContainerStatus) -> Option<&str> {
    container
        .state
        .as_ref()?
        .waiting
        .as_ref()?
        .reason
        .as_deref()
}
