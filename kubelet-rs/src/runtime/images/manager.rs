//! Finds the credentials for an image, says whether they give access to it, and lets pods share a pull.

use std::collections::HashMap;
use std::path::PathBuf;
use std::sync::atomic::Ordering;
use std::sync::{Arc, Mutex, PoisonError};
use std::time::Duration;

use component::features::Gate;
use futures::FutureExt;
use futures::future::{BoxFuture, Shared, WeakShared};

use super::credential_provider::{self, CredentialProvider};
use super::keyring::{self, Credential, Keyring};
use super::metrics;
use super::pull_records::{CredentialSource, ImagePullCredentials, PullRecords, StoreError};
use super::puller::{PullResult, Puller};
use super::queue::{Ticket, Urgency};
use super::reference::ImageReference;
use super::service_account::PullingPod;
use super::verification::{ImageAccess, VerificationPolicy};
use crate::config::Config;
use crate::runtime::client::Runtime;
use crate::runtime::cri;
use crate::runtime::error::Error;

const PRESENCE_CHECK_PERIOD: Duration = Duration::from_secs(10);

type Pull = BoxFuture<'static, Result<PullResult, Error>>;

#[derive(Debug, thiserror::Error)]
pub(crate) enum LoadError {
    #[error(transparent)]
    CredentialProviders(#[from] component::document::Error),
    #[error(transparent)]
    PullRecords(#[from] StoreError),
}

/// Pods share a pull only if all of this is equal, so that no pod gets an image through another pod's credentials.
#[derive(Clone, PartialEq, Eq, Hash)]
struct PullKey {
    image: String,
    runtime_handler: String,
    credentials: Vec<Credential>,
}

pub(crate) struct ImageManager {
    puller: Arc<Puller>,
    root_dir: PathBuf,
    credential_providers: Vec<CredentialProvider>,
    verification: VerificationPolicy,
    /// Weak, so that a pull is cancelled when no pod waits for it any more.
    pulls_in_flight: Mutex<HashMap<PullKey, (WeakShared<Pull>, Ticket)>>,
}

impl ImageManager {
    /// Blocks while it reads the configuration of the credential providers, and the pull records.
    pub(crate) fn new(runtime: Runtime, config: &Config) -> Result<Self, LoadError> {
        let credential_providers = credential_provider::load(config)?;
        let records = config
            .features
            .enabled(Gate::KubeletEnsureSecretPulledImages)
            .then(|| PullRecords::open(runtime.clone(), config))
            .transpose()?;
        Ok(Self {
            puller: Arc::new(Puller::new(runtime, records, config)),
            root_dir: config.root_dir.clone(),
            credential_providers,
            verification: VerificationPolicy::new(config),
            pulls_in_flight: Mutex::default(),
        })
    }

    /// `None` if `KubeletEnsureSecretPulledImages` is off.
    pub(crate) fn pull_records(&self) -> Option<PullRecords> {
        self.puller.records.clone()
    }

    /// Fails if [`Self::new`] would for its credential providers. Blocks.
    pub(crate) fn try_load(config: &Config) -> Result<(), component::document::Error> {
        credential_provider::load(config).map(drop)
    }

    /// Returns the image if it is present on the node.
    pub(crate) async fn image_status(
        &self,
        image: &ImageReference,
    ) -> Result<Option<cri::Image>, Error> {
        self.puller.runtime.image(&image.with_default_tag).await
    }

    /// Resolves once the image is present on the node, for example after `ctr images import`.
    pub(crate) fn wait_until_present(
        &self,
        image: &ImageReference,
    ) -> impl Future<Output = ()> + use<> {
        let runtime = self.puller.runtime.clone();
        let name = image.with_default_tag.clone();
        async move {
            loop {
                tokio::time::sleep(PRESENCE_CHECK_PERIOD).await;
                if let Ok(Some(_)) = runtime.image(&name).await {
                    return;
                }
            }
        }
    }

    /// Who may use an image that is present.
    pub(crate) async fn access(
        &self,
        reference: &ImageReference,
        image: &cri::Image,
    ) -> ImageAccess {
        let Some(records) = &self.puller.records else {
            return ImageAccess::Everyone;
        };
        let recorded = records.lookup(reference, image).await;
        self.verification.access(reference, recorded)
    }

    /// Whether the pod has one of the `allowed` credentials, which [`Self::access`] gave for this image.
    pub(crate) async fn has_access(
        &self,
        reference: &ImageReference,
        image: &cri::Image,
        allowed: &ImagePullCredentials,
        pod: PullingPod<'_>,
        pull_secrets: &[Keyring],
    ) -> bool {
        let find_allowed = |keyrings: &[Keyring]| {
            let mut sources = keyring::lookup(keyrings, reference).into_iter();
            sources.find_map(|(_, source)| allowed.allows(&source).then_some(source))
        };
        let Some(source) = find_allowed(pull_secrets) else {
            return allowed.has_service_accounts()
                && find_allowed(&self.provider_keyrings(reference, pod).await).is_some();
        };
        if let Some(records) = &self.puller.records
            && allowed.should_learn(&source)
        {
            records.record_access(reference, image, source, None).await;
        }
        true
    }

    /// Returns the image, and how long the pull took once it had begun.
    pub(crate) async fn pull(
        &self,
        reference: &ImageReference,
        pod: PullingPod<'_>,
        pull_secrets: &[Keyring],
        sandbox: &cri::PodSandboxConfig,
        runtime_handler: &str,
        urgency: Urgency,
    ) -> Result<(cri::Image, Duration), Error> {
        let credentials = self.credentials(reference, pod, pull_secrets).await;
        let (credentials, sources): (Vec<_>, Vec<_>) = credentials.into_iter().unzip();
        let key = PullKey {
            image: reference.with_default_tag.clone(),
            runtime_handler: runtime_handler.to_owned(),
            credentials,
        };
        let result = self
            .join_or_start_pull(key, reference, sandbox, urgency)
            .await?;
        let image = self.puller.runtime.image(&result.image_ref).await?;
        let image = image.ok_or_else(|| {
            tonic::Status::not_found("the image was removed right after its pull")
        })?;
        // Each pod that shared the pull records its own Secret or account.
        if let Some(records) = &self.puller.records {
            let source = sources.into_iter().nth(result.failed_attempts);
            let source = source.unwrap_or(CredentialSource::Node);
            let intent = result.intent.as_deref();
            records
                .record_access(reference, &image, source, intent)
                .await;
        }
        // Of the pods that shared the pull, only one counts it.
        if !result.is_counted.swap(true, Ordering::Relaxed) {
            metrics::record_pull(image.size, result.duration);
        }
        Ok((image, result.duration))
    }

    /// In the order to try them: the pod's pull secrets, the node's Docker configuration, the credential providers.
    async fn credentials(
        &self,
        image: &ImageReference,
        pod: PullingPod<'_>,
        pull_secrets: &[Keyring],
    ) -> Vec<(Credential, CredentialSource)> {
        let from_providers = self.provider_keyrings(image, pod).await;
        let root_dir = self.root_dir.clone();
        let from_node = [component::blocking(move || Keyring::from_node(&root_dir)).await];
        [pull_secrets, &from_node, &from_providers]
            .into_iter()
            .flat_map(|keyrings| keyring::lookup(keyrings, image))
            .collect()
    }

    async fn provider_keyrings(&self, image: &ImageReference, pod: PullingPod<'_>) -> Vec<Keyring> {
        let mut keyrings = Vec::new();
        for provider in &self.credential_providers {
            keyrings.push(provider.keyring(image, pod).await);
        }
        keyrings
    }

    fn join_or_start_pull(
        &self,
        key: PullKey,
        reference: &ImageReference,
        sandbox: &cri::PodSandboxConfig,
        urgency: Urgency,
    ) -> Shared<Pull> {
        let mut pulls = self
            .pulls_in_flight
            .lock()
            .unwrap_or_else(PoisonError::into_inner);
        // Forget the pulls that were cancelled or have finished.
        pulls.retain(|_, (pull, _)| pull.upgrade().is_some_and(|pull| pull.peek().is_none()));
        if let Some((pull, ticket)) = pulls.get(&key)
            && let Some(pull) = pull.upgrade()
        {
            self.puller.queue.raise(*ticket, urgency);
            return pull;
        }
        let place = self.puller.queue.enter(urgency);
        let ticket = place.ticket;
        let credentials = key.credentials.clone();
        let pull =
            (self.puller.clone()).pull(place, reference.clone(), credentials, sandbox.clone());
        let pull = pull.boxed().shared();
        if let Some(weak) = pull.downgrade() {
            pulls.insert(key, (weak, ticket));
        }
        pull
    }
}
