//! Has the runtime pull an image, within the configured limits.

use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::time::Duration;

use tokio::time::Instant;

use super::keyring::Credential;
use super::pull_records::{PullIntent, PullRecords};
use super::queue::{Place, PullQueue};
use super::reference::ImageReference;
use crate::config::Config;
use crate::rate_limiter::RateLimiter;
use crate::runtime::client::Runtime;
use crate::runtime::cri;
use crate::runtime::error::Error;

#[derive(Clone)]
pub(super) struct PullResult {
    pub(super) image_ref: String,
    /// Excludes the time spent waiting for other pulls and for the rate limit.
    pub(super) duration: Duration,
    pub(super) is_counted: Arc<AtomicBool>,
    /// Also the index of the credential that worked.
    pub(super) failed_attempts: usize,
    /// The caller ends it, by recording who has access.
    pub(super) intent: Option<Arc<PullIntent>>,
}

pub(super) struct Puller {
    pub(super) runtime: Runtime,
    pub(super) records: Option<PullRecords>,
    pub(super) queue: PullQueue,
    rate_limiter: RateLimiter,
}

impl Puller {
    pub(super) fn new(runtime: Runtime, records: Option<PullRecords>, config: &Config) -> Self {
        let max_parallel_pulls = if config.serialize_image_pulls {
            1
        } else {
            config
                .max_parallel_image_pulls
                .map_or(usize::MAX, |pulls| pulls as usize)
        };
        Self {
            runtime,
            records,
            queue: PullQueue::new(max_parallel_pulls),
            rate_limiter: RateLimiter::new(config.registry_pull_qps, config.registry_burst),
        }
    }

    pub(super) async fn pull(
        self: Arc<Self>,
        place: Place,
        reference: ImageReference,
        credentials: Vec<Credential>,
        sandbox: cri::PodSandboxConfig,
    ) -> Result<PullResult, Error> {
        let attempt = || async {
            self.wait_for_rate_limit(&place).await;
            self.pull_now(&reference, credentials.clone(), &sandbox)
                .await
        };
        place.run(attempt).await
    }

    /// Early pulls stand in no line, or a needed one would wait behind them all.
    async fn wait_for_rate_limit(&self, place: &Place) {
        tokio::select! {
            biased;
            () = place.until_needed() => self.rate_limiter.acquire().await,
            () = self.rate_limiter.acquire_spare() => {}
        }
    }

    async fn pull_now(
        &self,
        reference: &ImageReference,
        credentials: Vec<Credential>,
        sandbox: &cri::PodSandboxConfig,
    ) -> Result<PullResult, Error> {
        let attempts = self.try_each(reference, credentials, sandbox);
        let Some(records) = &self.records else {
            return attempts.await;
        };
        let intent = records.begin_pull(reference).await?;
        match attempts.await {
            Ok(result) => Ok(PullResult {
                intent: Some(Arc::new(intent)),
                ..result
            }),
            Err(error) => {
                records.record_failure(&intent).await;
                Err(error)
            }
        }
    }

    /// With no credentials, it makes one anonymous attempt.
    async fn try_each(
        &self,
        reference: &ImageReference,
        credentials: Vec<Credential>,
        sandbox: &cri::PodSandboxConfig,
    ) -> Result<PullResult, Error> {
        let started_at = Instant::now();
        let mut credentials = credentials.into_iter();
        let mut causes = Vec::new();
        let mut failed_attempts = 0;
        loop {
            let auth = credentials.next().map(|credential| cri::AuthConfig {
                username: credential.username,
                password: credential.password,
            });
            let request = cri::PullImageRequest {
                image: Some(cri::ImageSpec {
                    image: reference.with_default_tag.clone(),
                    user_specified_image: reference.with_default_tag.clone(),
                    annotations: sandbox.annotations.clone(),
                }),
                auth,
                sandbox_config: Some(sandbox.clone()),
            };
            // No timeout, since a large image can take any time. The runtime cancels a pull that makes no progress.
            let error = match self
                .runtime
                .call_with_extra_time(Duration::MAX, request)
                .await
            {
                Ok(response) => {
                    return Ok(PullResult {
                        image_ref: response.image_ref,
                        duration: started_at.elapsed(),
                        is_counted: Arc::default(),
                        failed_attempts,
                        intent: None,
                    });
                }
                Err(error) => error,
            };
            failed_attempts += 1;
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
}
