//! Service account tokens that are bound to a pod.

use std::time::Duration;

use component::Api;
use jiff::{SignedDuration, Timestamp};
use k8s_openapi::api::authentication::v1::{TokenRequest, TokenRequestSpec, TokenRequestStatus};
use k8s_openapi::api::core::v1::ServiceAccount;

use super::wall_clock;
use crate::sources::offline::Key;
use crate::spec::PodExt;
use crate::volumes::error::{Error, failed_precondition};
use crate::volumes::task::VolumeTask;

const DEFAULT_LIFETIME_SECONDS: i64 = 3600;
const MAX_JITTER_SECONDS: i64 = 10;
const MAX_TOKEN_AGE: SignedDuration = SignedDuration::from_hours(24);
const RENEWAL_RETRY_DELAY: Duration = Duration::from_secs(10);

pub(crate) struct Token {
    /// Empty for the API server's default audience.
    pub(crate) audience: String,
    lifetime_seconds: Option<i64>,
    current: Option<TokenRequestStatus>,
    /// `None` while renewal is failing. The caller's back-off then decides when to retry.
    renew_at: Option<Timestamp>,
}

impl Token {
    pub(crate) fn new(audience: String, lifetime_seconds: Option<i64>) -> Self {
        Self {
            audience,
            lifetime_seconds,
            current: None,
            renew_at: None,
        }
    }

    /// The token, renewed first if that is due.
    pub(crate) async fn get(&mut self, task: &VolumeTask) -> Result<TokenRequestStatus, Error> {
        if let Some(current) = self
            .current
            .as_ref()
            .filter(|_| self.renew_at > Some(Timestamp::now()))
        {
            return Ok(current.clone());
        }
        // Even a token that has expired lets the pod start.
        if let Some(stored) = task.context.offline.recall(&self.key(task)) {
            self.renew_at = Some(Timestamp::now() + RENEWAL_RETRY_DELAY);
            return Ok(self.current.insert(stored).clone());
        }
        self.renew_at = None;
        let error = match self.renew(task).await {
            Err(error @ Error::Api { .. }) => error,
            outcome => return outcome,
        };
        // As upstream's `GetServiceAccountToken`: keep a valid token, so that the volume's other files are still
        // updated.
        let now = Timestamp::now();
        let is_valid = |token: &TokenRequestStatus| {
            token
                .expiration_timestamp
                .as_ref()
                .is_some_and(|expiry| expiry.0 > now)
        };
        let Some(current) = self.current.clone().filter(is_valid) else {
            return Err(error);
        };
        tracing::warn!("a token is still valid, but {error}");
        self.renew_at = Some(now + RENEWAL_RETRY_DELAY);
        Ok(current)
    }

    async fn renew(&mut self, task: &VolumeTask) -> Result<TokenRequestStatus, Error> {
        let TokenRequest {
            spec,
            status: Some(status @ TokenRequestStatus { token: Some(_), .. }),
            ..
        } = self.request(task).await?
        else {
            failed_precondition!("the API server answered a token request with no token")
        };
        // Use the granted lifetime and not the expiry time, because the API server's clock may differ from ours.
        let lifetime = SignedDuration::from_secs(
            spec.and_then(|spec| spec.expiration_seconds)
                .unwrap_or(DEFAULT_LIFETIME_SECONDS),
        );
        self.renew_at = Timestamp::now()
            .checked_add(renewal_age(lifetime, fastrand::i64(0..MAX_JITTER_SECONDS)))
            .ok();
        task.context.offline.remember(self.key(task), &status);
        Ok(self.current.insert(status).clone())
    }

    fn key(&self, task: &VolumeTask) -> Key {
        Key::Token {
            pod: task.uid.clone(),
            audience: self.audience.clone(),
        }
    }

    /// Resolves when it is time to renew. Cancel-safe.
    pub(crate) async fn due(&self) {
        wall_clock::sleep_until(self.renew_at).await;
    }

    async fn request(&self, task: &VolumeTask) -> Result<TokenRequest, Error> {
        let pod = task.pod();
        let Some(account) = pod
            .spec
            .as_ref()
            .and_then(|spec| spec.service_account_name.as_ref())
        else {
            failed_precondition!("the pod has no service account to get a token for")
        };
        let spec = TokenRequestSpec {
            audiences: (!self.audience.is_empty()).then(|| vec![self.audience.clone()]),
            attestations: None,
            expiration_seconds: self.lifetime_seconds,
            bound_object_ref: Some(pod.bound_object_ref()),
        };
        task.request(
            format!("get a token for service account {account:?}"),
            |client| async move {
                let request = TokenRequest {
                    spec: Some(spec),
                    ..TokenRequest::default()
                };
                let accounts = Api::<ServiceAccount>::namespaced(client, &task.namespace);
                accounts
                    .create_subresource("token", account, &request)
                    .await
            },
        )
        .await
    }
}

/// Clients expect a new token after 80% of the lifetime, and at least once a day. The jitter spreads a node's requests.
fn renewal_age(lifetime: SignedDuration, jitter_seconds: i64) -> SignedDuration {
    (lifetime / 5 * 4).min(MAX_TOKEN_AGE) - SignedDuration::from_secs(jitter_seconds)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_token_is_renewed_at_four_fifths_of_its_life_or_after_a_day() {
        assert_eq!(
            renewal_age(SignedDuration::from_secs(600), 3).as_secs(),
            477
        );
        assert_eq!(
            renewal_age(SignedDuration::from_hours(1000), 0),
            MAX_TOKEN_AGE
        );
    }
}
