//! Gets a container's image onto the node, by its pull policy.

use std::convert::Infallible;
use std::time::Duration;

use component::GoDuration;
use futures::FutureExt;
use k8s_openapi::api::core::v1::Container;
use tokio::time::Instant;
use tonic::Code;

use super::Worker;
use crate::pod::state::Obstacle;
use crate::runtime::{Keyring, Reference, cri};
use crate::sources::inputs::{Changes, pull_secret_names};

impl Worker {
    pub(super) async fn ensure_image(
        &self,
        container: &Container,
        sandbox: &cri::PodSandboxConfig,
        runtime_handler: &str,
        changes: &mut Changes,
    ) -> Result<cri::Image, Obstacle> {
        let (name, images) = (&container.name, &self.context.images);
        let image = container.image.as_deref().unwrap_or_default();
        let refuse = |event: &str, reason, message: String| {
            self.warning(name, event, message.clone());
            Obstacle { reason, message }
        };
        let reference = Reference::parse(image).map_err(|problem| {
            let message =
                format!("Failed to apply default image tag {image:?}: couldn't parse image name {image:?}: {problem}");
            refuse("InspectFailed", "InvalidImageName", message)
        })?;
        let policy = container.image_pull_policy.as_deref();
        if policy != Some("Always") {
            let uninspected = |error| {
                refuse(
                    "InspectFailed",
                    "ImageInspectError",
                    format!("Failed to inspect image {image:?}: {error}"),
                )
            };
            if let Some(present) = images.find(&reference).await.map_err(uninspected)? {
                self.normal(
                    name,
                    "Pulled",
                    format!("Container image {image:?} already present on machine"),
                );
                return Ok(present);
            } else if policy == Some("Never") {
                let message =
                    format!("Container image {image:?} is not present with pull policy of Never");
                return Err(refuse("ErrImageNeverPull", "ErrImageNeverPull", message));
            }
        }

        let secrets = self.pull_secrets(changes).await;
        self.normal(name, "Pulling", format!("Pulling image {image:?}"));
        let began = Instant::now();
        let pulled = tokio::select! {
            pulled = images.pull(&reference, &secrets, sandbox, runtime_handler) => pulled,
            never = self.tell_of_progress(name, image) => match never {},
        };
        let (pulled, took) = pulled.map_err(|error| {
            if policy != Some("Always") {
                changes.push(images.until_present(&reference).boxed());
            }
            // As upstream's `pullImageV1`, which drops a code that says nothing.
            let error = if error.code == Code::Unknown {
                error.message
            } else {
                error.to_string()
            };
            self.warning(
                name,
                "Failed",
                format!("Failed to pull image {image:?}: {error}"),
            );
            Obstacle::of_pull(error)
        })?;
        // A pod may have joined a pull that was under way.
        let waited = began.elapsed();
        let [took, waited] = [took.min(waited), waited]
            .map(|time| GoDuration(Duration::from_millis(time.as_millis() as u64)));
        self.normal(
            name,
            "Pulled",
            format!(
                "Successfully pulled image {image:?} in {took} ({waited} including waiting). Image size: {} bytes.",
                pulled.size
            ),
        );
        Ok(pulled)
    }

    /// Ever more rarely, since a pod may send only so many events.
    async fn tell_of_progress(&self, container: &str, image: &str) -> Infallible {
        let mut pause = Duration::from_secs(3);
        loop {
            tokio::time::sleep(pause).await;
            if let Some(progress) = self.context.runtime.download_progress().await {
                self.normal(
                    container,
                    "PullProgress",
                    format!("Pulling image {image:?}: {progress}"),
                );
                pause = (pause * 2).min(Duration::from_secs(300));
            }
        }
    }

    /// A secret that is missing or malformed is reported and left out, since the pull may work without it.
    async fn pull_secrets(&self, changes: &mut Changes) -> Vec<Keyring> {
        let (mut keyrings, mut unusable) = (Vec::new(), Vec::new());
        for name in pull_secret_names(&self.pod) {
            let secret = self.inputs.secret(name, changes).await.ok().flatten();
            match secret.map(|secret| Keyring::from_secret(&secret)) {
                Some(Ok(keyring)) => keyrings.push(keyring),
                Some(Err(problem)) => unusable.push(format!("{name}: {problem}")),
                None => unusable.push(name.to_owned()),
            }
        }
        if !unusable.is_empty() {
            let names = unusable.join(", ");
            let message = format!(
                "Unable to retrieve some image pull secrets ({names}); attempting to pull the image may not succeed."
            );
            self.context
                .recorder
                .warning(&self.pod, "FailedToRetrieveImagePullSecret", message);
        }
        keyrings
    }
}
