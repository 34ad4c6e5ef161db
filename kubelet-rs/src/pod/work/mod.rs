//! Carries out a plan's actions. Each runs beside the pod's task, which goes on listening.

mod files;
mod hook;
mod image;
mod resize;
mod sandbox;
mod start;
mod stop;
mod tear_down;

use std::sync::Arc;

use k8s_openapi::api::core::v1::{Container, Pod};
use tokio_util::sync::CancellationToken;

pub(super) use self::start::{Start, StartOutcome};
use super::Context;
use super::state::{Chore, ChoreFailure, Resize};
use crate::events::{Severity, container_reference};
use crate::probes::Target;
use crate::runtime::Observed;
use crate::sources::inputs::PodInputs;
use crate::spec::{PodExt, PodFolder};

#[derive(Clone)]
pub(super) struct Worker {
    pub(super) context: Arc<Context>,
    pub(super) inputs: Arc<PodInputs>,
    /// With the status that it had when the work began.
    pub(super) pod: Arc<Pod>,
}

impl Worker {
    /// A failure has been reported.
    pub(super) async fn do_chore(
        &self,
        chore: &Chore,
        observed: &Observed,
        resizes: &[Resize],
        ending: &CancellationToken,
    ) -> Result<(), ChoreFailure> {
        let runtime = &self.context.runtime;
        let outcome = match chore {
            Chore::CreateSandbox => Box::pin(self.create_sandbox_in_turn(observed, ending))
                .await
                .map_err(Into::into),
            Chore::Resize => Box::pin(self.resize(resizes, observed))
                .await
                .inspect(|()| self.tell_if_resized(resizes)),
            Chore::StopSandbox(id) => runtime.stop_sandbox(id).await.map_err(Into::into),
            Chore::RemoveSandbox(id) => runtime.remove_sandbox(id).await.map_err(Into::into),
            Chore::RemoveContainer(id) => self
                .remove_container(id, observed)
                .await
                .map_err(Into::into),
        };
        outcome.inspect_err(|ChoreFailure { message, .. }| {
            let (reason, summary) = match chore {
                Chore::CreateSandbox => ("FailedCreatePodSandBox", "Failed to create pod sandbox"),
                Chore::Resize => ("ResizeError", "Pod resize error"),
                Chore::StopSandbox(_) => (
                    "FailedKillPod",
                    "error killing pod: failed to stop its sandbox",
                ),
                Chore::RemoveSandbox(id) | Chore::RemoveContainer(id) => {
                    return self.log(id, message);
                }
            };
            self.context
                .recorder
                .warning(&self.pod, reason, format!("{summary}: {message}"));
        })
    }

    pub(super) fn target(&self, container: &Arc<Container>, container_id: &str) -> Target {
        Target {
            reference: container_reference(&self.pod, &container.name),
            pod_ip: self.pod.pod_status().pod_ip.clone(),
            container: container.clone(),
            container_id: container_id.to_owned(),
            runtime: self.context.runtime.clone(),
            recorder: self.context.recorder.clone(),
        }
    }

    fn folder(&self) -> PodFolder {
        PodFolder::new(&self.context.config.root_dir, self.pod.pod_uid())
    }

    fn normal(&self, container: &str, reason: &str, message: String) {
        self.context
            .recorder
            .container(&self.pod, container, Severity::Normal, reason, message);
    }

    fn warning(&self, container: &str, reason: &str, message: String) {
        self.context
            .recorder
            .container(&self.pod, container, Severity::Warning, reason, message);
    }

    fn log(&self, what: &str, error: &dyn std::fmt::Display) {
        tracing::warn!(pod = self.pod.log_name(), %error, "cannot remove {what}");
    }
}

/// Runs file work off the async threads.
async fn blocking<T: Send + 'static>(
    work: impl FnOnce() -> std::io::Result<T> + Send + 'static,
) -> std::io::Result<T> {
    tokio::task::spawn_blocking(work).await?
}
