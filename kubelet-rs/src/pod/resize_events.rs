//! The `Resize*` events of a pod.

use component::features::Release;
use k8s_openapi::api::core::v1::{Container, Pod, PodCondition, PodStatus, ResourceRequirements};
use serde::Serialize;

use crate::events::EventRecorder;
use crate::spec::PodExt;
use crate::spec::api_values::{ConditionType, EventReason, RejectionReason};

/// Programs parse this from the message, so it has upstream's fields in upstream's order.
#[derive(Serialize)]
#[serde(rename_all = "camelCase")]
struct Summary<'a> {
    #[serde(skip_serializing_if = "Vec::is_empty")]
    init_containers: Vec<ContainerSummary<'a>>,
    containers: Vec<ContainerSummary<'a>>,
    #[serde(skip_serializing_if = "Option::is_none")]
    generation: Option<i64>,
    #[serde(skip_serializing_if = "Option::is_none")]
    error: Option<&'a str>,
}

#[derive(Serialize)]
struct ContainerSummary<'a> {
    name: &'a str,
    resources: ResourceRequirements,
}

pub(super) struct ResizeEvents<'a> {
    pub(super) recorder: &'a EventRecorder,
    pub(super) release: Release,
}

impl ResizeEvents<'_> {
    pub(super) fn completed(&self, pod: &Pod) {
        let message = self.message("completed", pod, in_progress_generation(pod), None);
        self.recorder
            .pod_normal(pod, EventReason::ResizeCompleted, message);
    }

    pub(super) fn failed(&self, pod: &Pod, error: &str) {
        let message = self.message("error", pod, in_progress_generation(pod), Some(error));
        self.recorder
            .pod_warning(pod, EventReason::ResizeError, message);
    }

    /// Announces a resize that admission has granted, deferred or refused. Upstream does so from 1.35.
    pub(super) fn decided(&self, allocated: &Pod, desired: &Pod, old: &PodStatus, new: &PodStatus) {
        if self.release < Release::V1_35 {
            return;
        }
        let newly = |kind: ConditionType, is_same: fn(&PodCondition, &PodCondition) -> bool| {
            let condition = kind.find_in(new)?;
            let was_known = kind.find_in(old).is_some_and(|known| {
                known.observed_generation == condition.observed_generation
                    && is_same(known, condition)
            });
            (!was_known).then_some(condition)
        };
        if let Some(condition) = newly(ConditionType::PodResizeInProgress, |_, _| true) {
            let message = self.message("started", allocated, condition.observed_generation, None);
            self.recorder
                .pod_normal(allocated, EventReason::ResizeStarted, message);
        }
        if let Some(condition) = newly(ConditionType::PodResizePending, |a, b| a.reason == b.reason)
        {
            let verdict = condition.reason.as_deref().unwrap_or_default();
            let reason = if verdict == RejectionReason::Infeasible.to_string() {
                EventReason::ResizeInfeasible
            } else {
                EventReason::ResizeDeferred
            };
            let why = condition.message.as_deref();
            let message = self.message(verdict, desired, condition.observed_generation, why);
            self.recorder.pod_warning(desired, reason, message);
        }
    }

    fn message(
        &self,
        step: &str,
        pod: &Pod,
        generation: Option<i64>,
        error: Option<&str>,
    ) -> String {
        let summary = Summary {
            init_containers: summarize(pod.init_containers()),
            containers: summarize(&pod.pod_spec().containers),
            generation: (self.release >= Release::V1_35).then(|| generation.unwrap_or(0)),
            error,
        };
        let summary = serde_json::to_string(&summary).unwrap_or_default();
        format!("Pod resize {step}: {summary}")
    }
}

fn summarize(containers: &[Container]) -> Vec<ContainerSummary<'_>> {
    let summaries = containers.iter().map(|container| ContainerSummary {
        name: &container.name,
        resources: container.resources.clone().unwrap_or_default(),
    });
    summaries.collect()
}

/// A later resize may be pending, so this can be older than the pod's generation.
fn in_progress_generation(pod: &Pod) -> Option<i64> {
    let condition = ConditionType::PodResizeInProgress.find_in(pod.pod_status());
    condition.map_or(pod.metadata.generation, |known| known.observed_generation)
}
