//! Pulls images within the configured limits, and lets pods that need the same image share a pull.

use std::collections::HashMap;
use std::path::PathBuf;
use std::sync::{Arc, Mutex, PoisonError};
use std::time::Duration;

use futures::FutureExt;
use futures::future::{BoxFuture, Shared, WeakShared};
use tokio::sync::Semaphore;
use tokio::time::Instant;

use super::credential_provider::{self, CredentialProvider};
use super::keyring::{self, Credential, Keyring};
use super::reference::ImageReference;
use super::service_account::PullingPod;
use crate::config::Config;
use crate::rate_limiter::RateLimiter;
use crate::runtime::client::Runtime;
use crate::runtime::cri;
use crate::runtime::error::Error;

const PRESENCE_CHECK_PERIOD: Duration = Duration::from_secs(10);

type Pull = BoxFuture<'static, Result<PullResult, Error>>;

#[derive(Clone)]
struct PullResult {
    image_ref: String,
    /// Excludes the time spent waiting for other pulls and for the rate limit.
    duration: Duration,
}

/// Pods share a pull only if all of this is equal, so that no pod gets an image through another pod's credentials.
#[derive(Clone, PartialEq, Eq, Hash)]
struct PullKey {
    image: String,
    runtime_handler: String,
    credentials: Vec<Credential>,
}

pub(crate) struct ImageManager {
    runtime: Runtime,
    root_dir: PathBuf,
    credential_providers: Vec<CredentialProvider>,
    /// One permit for each pull that may run in parallel.
    pull_permits: Arc<Semaphore>,
    rate_limiter: Arc<RateLimiter>,
    /// Weak, so that a pull is cancelled when no pod waits for it any more.
    pulls_in_flight: Mutex<HashMap<PullKey, WeakShared<Pull>>>,
}

impl ImageManager {
    /// Blocks while it reads the configuration of the credential providers.
    pub(crate) fn new(
        runtime: Runtime,
        config: &Config,
    ) -> Result<Self, component::document::Error> {
        let credential_providers = credential_provider::load(config)?;
        let max_parallel_pulls = if config.serialize_image_pulls {
            1
        } else {
            config
                .max_parallel_image_pulls
                .map_or(Semaphore::MAX_PERMITS, |pulls| pulls as usize)
        };
        Ok(Self {
            runtime,
            root_dir: config.root_dir.clone(),
            credential_providers,
            pull_permits: Arc::new(Semaphore::new(max_parallel_pulls)),
            rate_limiter: Arc::new(RateLimiter::new(
                config.registry_pull_qps,
                config.registry_burst,
            )),
            pulls_in_flight: Mutex::default(),
        })
    }

    /// Fails if [`Self::new`] would. Blocks.
    pub(crate) fn try_load(config: &Config) -> Result<(), component::document::Error> {
        credential_provider::load(config).map(drop)
    }

    /// Returns the image if it is present on the node.
    pub(crate) async fn image_status(
        &self,
        image: &ImageReference,
    ) -> Result<Option<cri::Image>, Error> {
        image_status(&self.runtime, &image.with_default_tag).await
    }

    /// Resolves once the image is present on the node, for example after `ctr images import`.
    pub(crate) fn wait_until_present(
        &self,
        image: &ImageReference,
    ) -> impl Future<Output = ()> + use<> {
        let runtime = self.runtime.clone();
        let name = image.with_default_tag.clone();
        async move {
            loop {
                tokio::time::sleep(PRESENCE_CHECK_PERIOD).await;
                if let Ok(Some(_)) = image_status(&runtime, &name).await {
                    return;
                }
            }
        }
    }

    /// Returns the image, and how long the pull took once it had begun.
    pub(crate) async fn pull(
        &self,
        image: &ImageReference,
        puller: PullingPod<'_>,
        pull_secrets: &[Keyring],
        sandbox: &cri::PodSandboxConfig,
        runtime_handler: &str,
    ) -> Result<(cri::Image, Duration), Error> {
        let key = PullKey {
            image: image.with_default_tag.clone(),
            runtime_handler: runtime_handler.to_owned(),
            credentials: self.credentials(image, puller, pull_secrets).await,
        };
        let result = self.join_or_start_pull(key, sandbox).await?;
        let image = image_status(&self.runtime, &result.image_ref)
            .await?
            .ok_or_else(|| {
                tonic::Status::not_found("the image was removed right after its pull")
            })?;
        Ok((image, result.duration))
    }

    /// In the order to try them: the pod's pull secrets, the node's Docker configuration, the credential providers.
    async fn credentials(
        &self,
        image: &ImageReference,
        puller: PullingPod<'_>,
        pull_secrets: &[Keyring],
    ) -> Vec<Credential> {
        let mut from_providers = Vec::new();
        for provider in &self.credential_providers {
            from_providers.push(provider.keyring(image, puller).await);
        }
        let root_dir = self.root_dir.clone();
        let from_node = [component::blocking(move || Keyring::from_node(&root_dir)).await];
        [pull_secrets, &from_node, &from_providers]
            .into_iter()
            .flat_map(|keyrings| keyring::lookup(keyrings, image))
            .collect()
    }

    fn join_or_start_pull(&self, key: PullKey, sandbox: &cri::PodSandboxConfig) -> Shared<Pull> {
        let mut pulls = self
            .pulls_in_flight
            .lock()
            .unwrap_or_else(PoisonError::into_inner);
        // Forget the pulls that were cancelled or have finished.
        pulls.retain(|_, pull| pull.upgrade().is_some_and(|pull| pull.peek().is_none()));
        if let Some(pull) = pulls.get(&key).and_then(WeakShared::upgrade) {
            return pull;
        }
        let pull = pull_image(
            self.runtime.clone(),
            self.pull_permits.clone(),
            self.rate_limiter.clone(),
            key.clone(),
            sandbox.clone(),
        );
        let pull = pull.boxed().shared();
        if let Some(weak) = pull.downgrade() {
            pulls.insert(key, weak);
        }
        pull
    }
}

async fn image_status(runtime: &Runtime, image: &str) -> Result<Option<cri::Image>, Error> {
    let request = cri::ImageStatusRequest {
        image: Some(image_spec(image)),
    };
    Ok(runtime.call(request).await?.image)
}

/// Tries each credential in turn. With no credentials, it makes one anonymous attempt.
async fn pull_image(
    runtime: Runtime,
    pull_permits: Arc<Semaphore>,
    rate_limiter: Arc<RateLimiter>,
    key: PullKey,
    sandbox: cri::PodSandboxConfig,
) -> Result<PullResult, Error> {
    let _permit = pull_permits.acquire().await;
    rate_limiter.acquire().await;
    let started_at = Instant::now();
    let mut credentials = key.credentials.into_iter();
    let mut causes = Vec::new();
    loop {
        let auth = credentials.next().map(|credential| cri::AuthConfig {
            username: credential.username,
            password: credential.password,
        });
        let request = cri::PullImageRequest {
            image: Some(cri::ImageSpec {
                annotations: sandbox.annotations.clone(),
                ..image_spec(&key.image)
            }),
            auth,
            sandbox_config: Some(sandbox.clone()),
        };
        // No timeout, since a large image can take any time. The runtime cancels a pull that makes no progress.
        let error = match runtime.call_with_extra_time(Duration::MAX, request).await {
            Ok(response) => {
                return Ok(PullResult {
                    image_ref: response.image_ref,
                    duration: started_at.elapsed(),
                });
            }
            Err(error) => error,
        };
        // Report every distinct cause, so that a stale credential's "unauthorized" does not hide a "not found".
        if !causes.contains(&error.message) {
            causes.push(error.message);
        }
        if credentials.len() == 0 {
            return Err(Error {
                code: error.code,
                message: causes.join("; "),
            });
        }
    }
}

fn image_spec(image: &str) -> cri::ImageSpec {
    cri::ImageSpec {
        image: image.to_owned(),
        user_specified_image: image.to_owned(),
        ..Default::default()
    }
}
