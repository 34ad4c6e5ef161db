//! Carries out the actions of a plan. Each runs in the background, so that the pod's task stays responsive.

mod claims;
mod cleanup;
mod early_pull;
mod early_pull_state;
mod environment;
mod error;
mod files;
mod hook;
mod image;
mod image_volumes;
mod resize;
mod sandbox;
mod start;
mod stop;

use std::fmt::Display;
use std::sync::Arc;

use k8s_openapi::api::core::v1::{Container, Pod};
use tokio_util::sync::CancellationToken;

pub(super) use self::early_pull::images_to_pull;
pub(super) use self::early_pull_state::EarlyPulls;
pub(super) use self::start::{EphemeralTarget, StartOutcome, StartRequest};
use super::action::{OperationOutcome, RuntimeOperation};
use super::context::PodContext;
use super::counters;
use super::state::PodResize;
use crate::events::{EventType, container_reference};
use crate::ids::ContainerId;
use crate::probes::ProbeTarget;
use crate::runtime::RuntimePodStatus;
use crate::sources::inputs::PodInputs;
use crate::spec::api_values::EventReason;
use crate::spec::{PodDirectory, PodExt, PodLogDirectory};

/// Acts on one pod.
#[derive(Clone)]
pub(super) struct Executor {
    pub(super) context: Arc<PodContext>,
    pub(super) inputs: Arc<PodInputs>,
    pub(super) early_pulls: EarlyPulls,
    /// The pod with the status that it had when the action began.
    pub(super) pod: Arc<Pod>,
}

impl Executor {
    /// Runs the operation, and reports a failure in an event or in the log.
    pub(super) async fn run_operation(
        &self,
        operation: &RuntimeOperation,
        runtime_status: &RuntimePodStatus,
        resize: &PodResize,
        terminating: &CancellationToken,
    ) -> OperationOutcome {
        let runtime = &self.context.runtime;
        match operation {
            RuntimeOperation::CreateSandbox => {
                if !self.prepare_claims(terminating).await {
                    return OperationOutcome::Failed;
                }
                let created = Box::pin(self.create_sandbox(runtime_status, terminating)).await;
                counters::count_sandbox(created.is_err());
                if let Err(error) = created {
                    let message = format!("Failed to create pod sandbox: {error}");
                    self.pod_warning(EventReason::FailedCreatePodSandBox, message);
                    return OperationOutcome::Failed;
                }
            }
            RuntimeOperation::Resize => {
                let events = self.context.resize_events();
                if let Err(failure) = Box::pin(self.resize(resize, runtime_status)).await {
                    events.failed(&self.pod, &failure.message);
                    return OperationOutcome::ResizeFailed(failure);
                }
                if resize.can_finish_now() {
                    events.completed(&self.pod);
                }
            }
            RuntimeOperation::StopSandbox(id) => {
                if let Err(error) = runtime.stop_sandbox(id).await {
                    let message = format!("error killing pod: failed to stop its sandbox: {error}");
                    self.pod_warning(EventReason::FailedKillPod, message);
                    return OperationOutcome::Failed;
                }
            }
            RuntimeOperation::RemoveSandbox(id) => {
                if let Err(error) = runtime.remove_sandbox(id).await {
                    log_failed_removal(id, &error);
                    return OperationOutcome::Failed;
                }
            }
            RuntimeOperation::RemoveContainer(id) => {
                if let Err(error) = self.remove_container(id, runtime_status).await {
                    log_failed_removal(id, &error);
                    return OperationOutcome::Failed;
                }
            }
        }
        OperationOutcome::Succeeded
    }

    pub(super) fn probe_target(
        &self,
        container: &Arc<Container>,
        container_id: &ContainerId,
    ) -> ProbeTarget {
        ProbeTarget {
            reference: container_reference(&self.pod, &container.name),
            pod_ip: self.pod.pod_status().pod_ip.clone(),
            container: container.clone(),
            container_id: container_id.clone(),
            runtime: self.context.runtime.clone(),
            recorder: self.context.recorder.clone(),
            features: self.context.config.features,
        }
    }

    fn lifts_cpu_quota(&self) -> bool {
        self.context.allocator.lifts_cpu_quota(&self.pod.pod_uid())
    }

    fn pod_dir(&self) -> PodDirectory {
        PodDirectory::new(&self.context.config.root_dir, &self.pod.pod_uid())
    }

    fn log_dir(&self) -> PodLogDirectory {
        PodLogDirectory::new(&self.context.config.pod_logs_dir, &self.pod)
    }

    fn pod_event(&self, reason: EventReason, message: impl Into<String>) {
        self.context.recorder.pod_normal(&self.pod, reason, message);
    }

    fn pod_warning(&self, reason: EventReason, message: String) {
        self.context
            .recorder
            .pod_warning(&self.pod, reason, message);
    }

    fn container_event(&self, container: &str, reason: EventReason, message: String) {
        let recorder = &self.context.recorder;
        recorder.container_event(&self.pod, container, EventType::Normal, reason, message);
    }

    fn container_warning(&self, container: &str, reason: EventReason, message: String) {
        let recorder = &self.context.recorder;
        recorder.container_event(&self.pod, container, EventType::Warning, reason, message);
    }
}

fn log_failed_removal(what: &str, error: &dyn Display) {
    tracing::warn!(%error, "cannot remove {what}");
}
