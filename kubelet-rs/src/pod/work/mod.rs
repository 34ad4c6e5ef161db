//! Carries out a plan's actions. Each runs beside the pod's task, which goes on listening.

mod files;
mod hook;
mod image;
mod sandbox;
mod start;
mod stop;
mod tear_down;

use std::sync::Arc;

use k8s_openapi::api::core::v1::{Container, Pod};

pub(super) use self::start::{Start, StartOutcome};
pub(super) use self::stop::time_until;
use super::state::Chore;
use super::{Context, PodExt, PodFolder};
use crate::node::events::Severity;
use crate::probes::Target;
use crate::runtime::Observed;

#[derive(Clone)]
pub(super) struct Worker {
    pub(super) context: Arc<Context>,
    /// With the status that it had when the work began.
    pub(super) pod: Arc<Pod>,
}

impl Worker {
    /// Whether it worked. A failure has been reported.
    pub(super) async fn do_chore(&self, chore: &Chore, observed: &Observed) -> bool {
        let (runtime, recorder) = (&self.context.runtime, &self.context.recorder);
        let outcome = match chore {
            Chore::CreateSandbox => self.create_sandbox(observed).await.map_err(|problem| {
                recorder.warning(
                    &self.pod,
                    "FailedCreatePodSandBox",
                    format!("Failed to create pod sandbox: {problem}"),
                );
            }),
            Chore::StopSandbox(id) => runtime.stop_sandbox(id).await.map_err(|error| {
                recorder.warning(
                    &self.pod,
                    "FailedKillPod",
                    format!("error killing pod: failed to stop its sandbox: {error}"),
                );
            }),
            Chore::RemoveSandbox(id) => runtime.remove_sandbox(id).await.map_err(|error| self.log(id, &error)),
            Chore::RemoveContainer(id) => {
                self.remove_container(id, observed).await.map_err(|error| self.log(id, &error))
            }
        };
        outcome.is_ok()
    }

    pub(super) fn target(&self, container: &Arc<Container>, container_id: &str) -> Target {
        Target {
            pod: self.pod.clone(),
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
        self.context.recorder.container(&self.pod, container, Severity::Normal, reason, message);
    }

    fn warning(&self, container: &str, reason: &str, message: String) {
        self.context.recorder.container(&self.pod, container, Severity::Warning, reason, message);
    }

    fn log(&self, what: &str, error: &dyn std::fmt::Display) {
        tracing::warn!(pod = self.pod.log_name(), %error, "cannot remove {what}");
    }
}

/// Runs file work off the async threads.
async fn blocking<T: Send + 'static>(work: impl FnOnce() -> std::io::Result<T> + Send + 'static) -> std::io::Result<T> {
    tokio::task::spawn_blocking(work).await?
}
