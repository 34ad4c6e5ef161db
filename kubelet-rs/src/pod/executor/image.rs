//! Makes sure that an image is on the node and that the pod may use it, like upstream's `EnsureImageExists`.

use std::convert::Infallible;
use std::time::Duration;

use component::GoDuration;
use component::features::{Gate, Release};
use futures::FutureExt;
use k8s_openapi::api::core::v1::Container;
use tokio::time::Instant;
use tonic::Code;

use super::Executor;
use super::early_pull_state::EarlyPull;
use crate::events::EventType;
use crate::pod::state::StartFailure;
use crate::runtime::{ImageAccess, ImageReference, Keyring, PullingPod, Urgency, cri};
use crate::sources::inputs::InputChanges;
use crate::spec::api_values::{EventReason, WaitingReason};
use crate::spec::{PodExt, pull_secret_names};

const INITIAL_PROGRESS_INTERVAL: Duration = Duration::from_secs(3);
const MAX_PROGRESS_INTERVAL: Duration = Duration::from_secs(300);

#[derive(Clone, Copy, PartialEq)]
pub(super) enum PullPolicy {
    Always,
    IfNotPresent,
    Never,
}

impl PullPolicy {
    pub(super) fn named(name: Option<&str>) -> Self {
        match name {
            Some("Always") => Self::Always,
            Some("Never") => Self::Never,
            _ => Self::IfNotPresent,
        }
    }
}

/// An image that a container or a volume names.
#[derive(Clone, Copy)]
pub(super) struct WantedImage<'a> {
    pub(super) image: &'a str,
    pub(super) policy: PullPolicy,
    /// The container that its events are about. Those of a volume's image are about the pod.
    pub(super) container: Option<&'a str>,
}

impl<'a> WantedImage<'a> {
    pub(super) fn of(container: &'a Container) -> Self {
        Self {
            image: container.image.as_deref().unwrap_or_default(),
            policy: PullPolicy::named(container.image_pull_policy.as_deref()),
            container: Some(&container.name),
        }
    }
}

/// The sandbox that an image is pulled for.
#[derive(Clone, Copy)]
pub(super) struct PullSandbox<'a> {
    pub(super) config: &'a cri::PodSandboxConfig,
    pub(super) runtime_handler: &'a str,
}

pub(super) struct PullSecrets {
    pub(super) keyrings: Vec<Keyring>,
    /// Those that are missing or malformed. They are left out, since the pull may work without them.
    unusable: Vec<String>,
}

impl Executor {
    /// Adds to `retry_on` the changes after which a failed pull may work.
    pub(super) async fn ensure_image(
        &self,
        wanted: WantedImage<'_>,
        sandbox: PullSandbox<'_>,
        retry_on: &mut InputChanges,
    ) -> Result<cri::Image, StartFailure> {
        let WantedImage { image, policy, .. } = wanted;
        let images = &self.context.images;
        let fail = |event, reason, message: String| {
            self.image_event(wanted, EventType::Warning, event, message.clone());
            StartFailure::new(reason, message)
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
        let early_pull = self.early_pulls.claim(image);
        // `Always` asks the registry now, since the tag may have moved while init containers ran.
        if policy == PullPolicy::Always
            && !self.has_run_before_going_offline(wanted, &reference).await
        {
            return self.pull(wanted, &reference, sandbox, retry_on).await;
        }
        let present = images.image_status(&reference).await.map_err(|error| {
            let message = format!("Failed to inspect image {image:?}: {error}");
            fail(
                EventReason::InspectFailed,
                WaitingReason::ImageInspectError,
                message,
            )
        })?;
        let is_absent = present.is_none();
        if let Some(present) = present
            && self.may_use(&reference, &present, retry_on).await
        {
            if let Some(pull_time) = early_pull.and_then(EarlyPull::pull_time) {
                self.record_pulling(wanted, &self.pull_secrets(retry_on).await);
                self.record_pulled(wanted, &present, pull_time, pull_time);
            } else {
                self.record_presence(wanted);
            }
            return Ok(present);
        }
        if policy == PullPolicy::Never {
            // A pod that may not use an image does not learn that it is there.
            let message =
                format!("Container image {image:?} is not present with pull policy of Never");
            return Err(fail(
                EventReason::ErrImageNeverPull,
                WaitingReason::ErrImageNeverPull,
                message,
            ));
        }
        let pulled = self.pull(wanted, &reference, sandbox, retry_on).await;
        if pulled.is_err() && is_absent {
            retry_on.push(images.wait_until_present(&reference).boxed());
        }
        pulled
    }

    /// A node that is cut off may be cut off from the registry too. The container goes on with the very image it had.
    async fn has_run_before_going_offline(
        &self,
        wanted: WantedImage<'_>,
        reference: &ImageReference,
    ) -> bool {
        let container = wanted
            .container
            .filter(|_| self.context.offline.is_offline());
        let Some(status) = container.and_then(|name| self.pod.container_status(name)) else {
            return false;
        };
        let present = self.context.images.image_status(reference).await;
        present.ok().flatten().is_some_and(|image| {
            image.id == status.image_id || image.repo_digests.contains(&status.image_id)
        })
    }

    async fn may_use(
        &self,
        reference: &ImageReference,
        image: &cri::Image,
        retry_on: &mut InputChanges,
    ) -> bool {
        let images = &self.context.images;
        let ImageAccess::Only(allowed) = images.access(reference, image).await else {
            return true;
        };
        let secrets = self.pull_secrets(retry_on).await.keyrings;
        images
            .has_access(reference, image, &allowed, self.pulling_pod(), &secrets)
            .await
    }

    fn record_presence(&self, wanted: WantedImage<'_>) {
        let mut message = format!(
            "Container image {:?} already present on machine",
            wanted.image
        );
        if self
            .context
            .config
            .features
            .enabled(Gate::KubeletEnsureSecretPulledImages)
        {
            message += " and can be accessed by the pod";
        }
        self.image_event(wanted, EventType::Normal, EventReason::Pulled, message);
    }

    async fn pull(
        &self,
        wanted: WantedImage<'_>,
        reference: &ImageReference,
        sandbox: PullSandbox<'_>,
        retry_on: &mut InputChanges,
    ) -> Result<cri::Image, StartFailure> {
        let image = wanted.image;
        let secrets = self.pull_secrets(retry_on).await;
        self.record_pulling(wanted, &secrets);
        let began = Instant::now();
        let pull = self.context.images.pull(
            reference,
            self.pulling_pod(),
            &secrets.keyrings,
            sandbox.config,
            sandbox.runtime_handler,
            Urgency::Needed,
        );
        let outcome = tokio::select! {
            outcome = pull => outcome,
            never = self.record_pull_progress(wanted) => match never {},
        };
        let (pulled, pull_time) = outcome.map_err(|error| {
            // As upstream's `pullImageV1`: leave out the gRPC code if it is only `Unknown`.
            let cause = if error.code == Code::Unknown {
                error.message
            } else {
                error.to_string()
            };
            let message = format!("Failed to pull image {image:?}: {cause}");
            self.image_event(wanted, EventType::Warning, EventReason::Failed, message);
            if self.warns_only_on_failure() {
                self.warn_of_unusable(&secrets);
            }
            StartFailure::of_pull(image, cause)
        })?;
        let waited = began.elapsed();
        // The pod may have joined a pull that was already in progress.
        self.record_pulled(wanted, &pulled, pull_time.min(waited), waited);
        Ok(pulled)
    }

    fn warns_only_on_failure(&self) -> bool {
        self.context.config.features.release >= Release::V1_37
    }

    fn record_pulling(&self, wanted: WantedImage<'_>, secrets: &PullSecrets) {
        if !self.warns_only_on_failure() {
            self.warn_of_unusable(secrets);
        }
        let message = format!("Pulling image {:?}", wanted.image);
        self.image_event(wanted, EventType::Normal, EventReason::Pulling, message);
    }

    fn record_pulled(
        &self,
        wanted: WantedImage<'_>,
        pulled: &cri::Image,
        pull_time: Duration,
        waited: Duration,
    ) {
        let image = wanted.image;
        let message = format!(
            "Successfully pulled image {image:?} in {} ({} including waiting). Image size: {} bytes.",
            whole_millis(pull_time),
            whole_millis(waited),
            pulled.size
        );
        self.image_event(wanted, EventType::Normal, EventReason::Pulled, message);
    }

    /// The interval doubles after each event, since a pod's events are rate-limited.
    async fn record_pull_progress(&self, wanted: WantedImage<'_>) -> Infallible {
        let mut interval = INITIAL_PROGRESS_INTERVAL;
        loop {
            tokio::time::sleep(interval).await;
            if let Some(progress) = self.context.runtime.pull_progress().await {
                let message = format!("Pulling image {:?}: {progress}", wanted.image);
                self.image_event(
                    wanted,
                    EventType::Normal,
                    EventReason::PullProgress,
                    message,
                );
                interval = (interval * 2).min(MAX_PROGRESS_INTERVAL);
            }
        }
    }

    pub(super) async fn pull_secrets(&self, retry_on: &mut InputChanges) -> PullSecrets {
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
        PullSecrets { keyrings, unusable }
    }

    fn warn_of_unusable(&self, secrets: &PullSecrets) {
        if !secrets.unusable.is_empty() {
            let names = secrets.unusable.join(", ");
            let message = format!(
                "Unable to retrieve some image pull secrets ({names}); attempting to pull the image may not succeed."
            );
            self.pod_warning(EventReason::FailedToRetrieveImagePullSecret, message);
        }
    }

    pub(super) fn pulling_pod(&self) -> PullingPod<'_> {
        PullingPod {
            pod: &self.pod,
            connection: &self.context.connection,
        }
    }

    fn image_event(
        &self,
        wanted: WantedImage<'_>,
        event_type: EventType,
        reason: EventReason,
        message: String,
    ) {
        match (wanted.container, event_type) {
            (Some(name), EventType::Normal) => self.container_event(name, reason, message),
            (Some(name), EventType::Warning) => self.container_warning(name, reason, message),
            (None, EventType::Normal) => self.pod_event(reason, message),
            (None, EventType::Warning) => self.pod_warning(reason, message),
        }
    }
}

fn whole_millis(duration: Duration) -> GoDuration {
    GoDuration(Duration::from_millis(duration.as_millis() as u64))
}
