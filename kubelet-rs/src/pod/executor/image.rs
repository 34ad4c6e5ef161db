//! Makes sure that a container's image is on the node, like upstream's `EnsureImageExists`.

use std::convert::Infallible;
use std::time::Duration;

use component::GoDuration;
use futures::FutureExt;
use k8s_openapi::api::core::v1::Container;
use tokio::time::Instant;
use tonic::Code;

use super::Executor;
use crate::pod::state::StartFailure;
use crate::runtime::{ImageReference, Keyring, PullingPod, cri};
use crate::sources::inputs::{InputChanges, pull_secret_names};
use crate::spec::api_values::{EventReason, WaitingReason};

const INITIAL_PROGRESS_INTERVAL: Duration = Duration::from_secs(3);
const MAX_PROGRESS_INTERVAL: Duration = Duration::from_secs(300);

#[derive(Clone, Copy, PartialEq)]
enum PullPolicy {
    Always,
    IfNotPresent,
    Never,
}

impl PullPolicy {
    fn of(container: &Container) -> Self {
        match container.image_pull_policy.as_deref() {
            Some("Always") => Self::Always,
            Some("Never") => Self::Never,
            _ => Self::IfNotPresent,
        }
    }
}

impl Executor {
    /// Adds to `retry_on` the changes after which a failed pull may work.
    pub(super) async fn ensure_image(
        &self,
        container: &Container,
        sandbox: &cri::PodSandboxConfig,
        runtime_handler: &str,
        retry_on: &mut InputChanges,
    ) -> Result<cri::Image, StartFailure> {
        let name = &container.name;
        let images = &self.context.images;
        let image = container.image.as_deref().unwrap_or_default();
        let fail = |event, reason, message: String| {
            self.container_warning(name, event, message.clone());
            StartFailure { reason, message }
        };
        let reference = ImageReference::parse(image).map_err(|error| {
            let cause = format!("couldn't parse image name {image:?}: {error}");
            let message = format!("Failed to apply default image tag {image:?}: {cause}");
            fail(
                EventReason::InspectFailed,
                WaitingReason::InvalidImageName,
                message,
            )
        })?;
        let policy = PullPolicy::of(container);
        if policy != PullPolicy::Always {
            let present = images.image_status(&reference).await.map_err(|error| {
                let message = format!("Failed to inspect image {image:?}: {error}");
                fail(
                    EventReason::InspectFailed,
                    WaitingReason::ImageInspectError,
                    message,
                )
            })?;
            if let Some(present) = present {
                let message = format!("Container image {image:?} already present on machine");
                self.container_event(name, EventReason::Pulled, message);
                return Ok(present);
            }
        }
        if policy == PullPolicy::Never {
            let message =
                format!("Container image {image:?} is not present with pull policy of Never");
            return Err(fail(
                EventReason::ErrImageNeverPull,
                WaitingReason::ErrImageNeverPull,
                message,
            ));
        }

        let secrets = self.pull_secrets(retry_on).await;
        self.container_event(
            name,
            EventReason::Pulling,
            format!("Pulling image {image:?}"),
        );
        let puller = PullingPod {
            pod: &self.pod,
            connection: &self.context.connection,
        };
        let began = Instant::now();
        let outcome = tokio::select! {
            outcome = images.pull(&reference, puller, &secrets, sandbox, runtime_handler) => outcome,
            never = self.record_pull_progress(name, image) => match never {},
        };
        let (pulled, pull_time) = outcome.map_err(|error| {
            if policy != PullPolicy::Always {
                retry_on.push(images.wait_until_present(&reference).boxed());
            }
            // As upstream's `pullImageV1`: leave out the gRPC code if it is only `Unknown`.
            let cause = if error.code == Code::Unknown {
                error.message
            } else {
                error.to_string()
            };
            let message = format!("Failed to pull image {image:?}: {cause}");
            self.container_warning(name, EventReason::Failed, message);
            StartFailure::of_pull(cause)
        })?;
        let waited = began.elapsed();
        // The pod may have joined a pull that was already in progress.
        let pull_time = pull_time.min(waited);
        let message = format!(
            "Successfully pulled image {image:?} in {} ({} including waiting). Image size: {} bytes.",
            whole_millis(pull_time),
            whole_millis(waited),
            pulled.size
        );
        self.container_event(name, EventReason::Pulled, message);
        Ok(pulled)
    }

    /// The interval doubles after each event, since a pod's events are rate-limited.
    async fn record_pull_progress(&self, container: &str, image: &str) -> Infallible {
        let mut interval = INITIAL_PROGRESS_INTERVAL;
        loop {
            tokio::time::sleep(interval).await;
            if let Some(progress) = self.context.runtime.pull_progress().await {
                let message = format!("Pulling image {image:?}: {progress}");
                self.container_event(container, EventReason::PullProgress, message);
                interval = (interval * 2).min(MAX_PROGRESS_INTERVAL);
            }
        }
    }

    /// A secret that is missing or malformed is reported and left out, since the pull may work without it.
    async fn pull_secrets(&self, retry_on: &mut InputChanges) -> Vec<Keyring> {
        let mut keyrings = Vec::new();
        let mut unusable = Vec::new();
        for name in pull_secret_names(&self.pod) {
            let secret = self.inputs.secret(name, retry_on).await.ok().flatten();
            match secret.map(|secret| Keyring::from_secret(&secret)) {
                Some(Ok(keyring)) => keyrings.push(keyring),
                Some(Err(error)) => unusable.push(format!("{name}: {error}")),
                None => unusable.push(name.to_owned()),
            }
        }
        if !unusable.is_empty() {
            let names = unusable.join(", ");
            let message = format!(
                "Unable to retrieve some image pull secrets ({names}); attempting to pull the image may not succeed."
            );
            self.pod_warning(EventReason::FailedToRetrieveImagePullSecret, message);
        }
        keyrings
    }
}

fn whole_millis(duration: Duration) -> GoDuration {
    GoDuration(Duration::from_millis(duration.as_millis() as u64))
}
