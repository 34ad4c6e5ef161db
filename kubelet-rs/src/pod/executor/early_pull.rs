//! Pulls a pod's images before their containers are due, beside its volumes, its sandbox and its init containers.

use k8s_openapi::api::core::v1::{Container, Pod};
use tokio::time::Instant;

use super::Executor;
use super::early_pull_state::EarlyPull;
use super::image::{PullPolicy, WantedImage};
use super::image_volumes::volume_image;
use crate::runtime::{ImageReference, Urgency};
use crate::sources::inputs::InputChanges;

/// The images that the container's start may pull, in its order.
pub(in crate::pod) fn images_to_pull<'a>(
    pod: &'a Pod,
    container: &'a Container,
) -> impl Iterator<Item = &'a str> {
    let mounts = container.volume_mounts.iter().flatten();
    let of_volumes = mounts.filter_map(|mount| volume_image(pod, mount));
    let wanted = of_volumes.chain([WantedImage::of(container)]);
    wanted
        .filter(|wanted| wanted.policy != PullPolicy::Never)
        .map(|wanted| wanted.image)
}

impl Executor {
    /// Pulls the image if the node lacks it. A failure is silent, since the container's start tries again.
    pub(in crate::pod) async fn pull_early(&self, image: &str, urgency: Urgency) {
        if let Err(error) = self.try_pull_early(image, urgency).await {
            tracing::debug!(image, %error, "an early pull has failed");
            self.early_pulls.record(image, EarlyPull::Failed);
        }
    }

    async fn try_pull_early(&self, image: &str, urgency: Urgency) -> anyhow::Result<()> {
        let images = &self.context.images;
        let reference = ImageReference::parse(image)?;
        if images.image_status(&reference).await?.is_some() {
            return Ok(());
        }
        let handler = self.inputs.runtime_handler(&self.pod).await?;
        // A range of user IDs is taken only for the sandbox itself.
        let (sandbox, _dns_warnings) = self.sandbox_config_with(0, None).await?;
        let secrets = self.pull_secrets(&mut InputChanges::new()).await.keyrings;
        let since = Instant::now();
        if self
            .early_pulls
            .record(image, EarlyPull::InProgress { since })
        {
            let pod = self.pulling_pod();
            let pull = images.pull(&reference, pod, &secrets, &sandbox, &handler, urgency);
            let (_, duration) = pull.await?;
            self.early_pulls
                .record(image, EarlyPull::Succeeded(duration));
        }
        Ok(())
    }
}
