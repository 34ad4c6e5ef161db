//! Authenticates and authorizes every request to the HTTPS port.

mod attributes;
mod cache;

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use axum::extract::{Request, State};
use axum::http::{HeaderMap, StatusCode, header};
use axum::middleware::Next;
use axum::response::Response;
use component::api::ApiObject;
use component::features::Gate;
use component::{Api, Causes, ClientHandle};
use jiff::Timestamp;
use k8s_openapi::api::authentication::v1::{TokenReview, TokenReviewSpec};
use k8s_openapi::api::authorization::v1::{
    ResourceAttributes, SubjectAccessReview, SubjectAccessReviewSpec,
};
use serde::Serialize;
use tokio::sync::Semaphore;

use self::attributes::Attributes;
use self::cache::TtlCache;
use super::listener::PeerCertificates;
use super::request::HttpError;
use super::request_metrics::record_client_certificate;
use crate::config::{AuthorizationMode, Config};
use crate::identity::ClientCaBundle;

/// Any client can cause a TokenReview, and those must not crowd out the node's own requests to the API server.
const MAX_CONCURRENT_TOKEN_REVIEWS: usize = 16;

#[derive(Clone, Default, Serialize)]
struct UserInfo {
    name: String,
    uid: Option<String>,
    groups: Vec<String>,
    extra: Option<BTreeMap<String, Vec<String>>>,
}

pub(super) struct AuthFilter {
    config: Arc<Config>,
    connection: ClientHandle,
    client_ca: Option<ClientCaBundle>,
    token_review_permits: Semaphore,
    token_cache: TtlCache<Option<UserInfo>>,
    authorization_cache: TtlCache<bool>,
}

pub(super) async fn filter(
    State(auth): State<Arc<AuthFilter>>,
    request: Request,
    next: Next,
) -> Result<Response, HttpError> {
    let chain = request
        .extensions()
        .get::<PeerCertificates>()
        .cloned()
        .unwrap_or_default();
    let user = auth.authenticate(&chain, request.headers()).await;
    let user = user.ok_or_else(|| HttpError::new(StatusCode::UNAUTHORIZED, "Unauthorized"))?;
    let fine_grained = auth.config.features.enabled(Gate::KubeletFineGrainedAuthz);
    auth.authorize(
        &user,
        Attributes::of(request.method(), request.uri().path(), fine_grained),
    )
    .await?;
    Ok(next.run(request).await)
}

impl AuthFilter {
    pub(super) fn new(
        config: Arc<Config>,
        connection: ClientHandle,
        client_ca: Option<ClientCaBundle>,
    ) -> Self {
        let token_review_permits = Semaphore::new(MAX_CONCURRENT_TOKEN_REVIEWS);
        Self {
            config,
            connection,
            client_ca,
            token_review_permits,
            token_cache: TtlCache::new(),
            authorization_cache: TtlCache::new(),
        }
    }

    /// A request with invalid credentials is refused, and never treated as anonymous.
    async fn authenticate(
        &self,
        chain: &PeerCertificates,
        headers: &HeaderMap,
    ) -> Option<UserInfo> {
        let token = bearer_token(headers).filter(|_| self.config.authentication_token_webhook);
        if chain.0.is_empty() && token.is_none() {
            let groups = vec!["system:unauthenticated".into()];
            return self.config.anonymous_auth.then(|| UserInfo {
                name: "system:anonymous".into(),
                groups,
                ..UserInfo::default()
            });
        }
        let mut user = match self.authenticate_certificate(chain) {
            Some(user) => user,
            None => self.authenticate_token(token?).await?,
        };
        if !user
            .groups
            .iter()
            .any(|group| ["system:authenticated", "system:unauthenticated"].contains(&&**group))
        {
            user.groups.push("system:authenticated".into());
        }
        Some(user)
    }

    fn authenticate_certificate(
        &self,
        PeerCertificates(chain): &PeerCertificates,
    ) -> Option<UserInfo> {
        let leaf = chain.first()?;
        let verified = self.client_ca.as_ref()?.verify(chain);
        verified
            .inspect_err(|error| tracing::debug!(%error, "refused a client certificate"))
            .ok()?;
        let (_, certificate) = x509_parser::parse_x509_certificate(leaf).ok()?;
        let expiry = certificate.validity().not_after.timestamp();
        record_client_certificate(expiry - Timestamp::now().as_second());
        let name = certificate
            .subject()
            .iter_common_name()
            .last()?
            .as_str()
            .ok()
            .filter(|name| !name.is_empty())?;
        let groups = certificate
            .subject()
            .iter_organization()
            .filter_map(|group| group.as_str().ok());
        Some(UserInfo {
            name: name.to_owned(),
            groups: groups.map(str::to_owned).collect(),
            ..UserInfo::default()
        })
    }

    async fn authenticate_token(&self, token: &str) -> Option<UserInfo> {
        let review = async {
            let _permit = self.token_review_permits.acquire().await;
            let spec = TokenReviewSpec {
                token: token.to_owned(),
                audiences: None,
            };
            let status = self
                .create_review(TokenReview {
                    spec,
                    ..Default::default()
                })
                .await?
                .status
                .unwrap_or_default();
            let user = status
                .user
                .filter(|_| status.authenticated == Some(true))
                .and_then(|user| {
                    Some(UserInfo {
                        name: user.username?,
                        uid: user.uid,
                        groups: user.groups.unwrap_or_default(),
                        extra: user.extra,
                    })
                });
            Some((user, self.config.authentication_cache_ttl))
        };
        self.token_cache.get_or_fetch(&token, review).await?
    }

    async fn authorize(
        &self,
        user: &UserInfo,
        Attributes { verb, subresources }: Attributes,
    ) -> Result<(), HttpError> {
        if self.config.authorization_mode == AuthorizationMode::AlwaysAllow {
            return Ok(());
        }
        let mut review_failed = false;
        for subresource in subresources {
            match self
                .authorization_cache
                .get_or_fetch(
                    &(user, verb, subresource),
                    self.review_access(user, verb, subresource),
                )
                .await
            {
                Some(true) => return Ok(()),
                Some(false) => {}
                None => review_failed = true,
            }
        }
        let (status, summary) = if review_failed {
            (StatusCode::INTERNAL_SERVER_ERROR, "Authorization error")
        } else {
            (StatusCode::FORBIDDEN, "Forbidden")
        };
        let name = &user.name;
        let subresources = subresources.join(" ");
        let message = format!(
            "{summary} (user={name}, verb={verb}, resource=nodes, subresource(s)=[{subresources}])"
        );
        Err(HttpError::new(status, message))
    }

    async fn review_access(
        &self,
        user: &UserInfo,
        verb: &str,
        subresource: &str,
    ) -> Option<(bool, Duration)> {
        let spec = SubjectAccessReviewSpec {
            user: Some(user.name.clone()),
            uid: user.uid.clone(),
            groups: Some(user.groups.clone()),
            extra: user.extra.clone(),
            resource_attributes: Some(ResourceAttributes {
                verb: Some(verb.into()),
                version: Some("v1".into()),
                resource: Some("nodes".into()),
                subresource: Some(subresource.into()),
                name: Some(self.config.node_name.clone()),
                ..Default::default()
            }),
            non_resource_attributes: None,
        };
        let status = self
            .create_review(SubjectAccessReview {
                spec,
                ..Default::default()
            })
            .await?
            .status?;
        let allowed = status.allowed && status.denied != Some(true);
        let ttl = if allowed {
            self.config.authorized_cache_ttl
        } else {
            self.config.unauthorized_cache_ttl
        };
        Some((allowed, ttl))
    }

    /// Returns `None` if there is no API client or the request fails.
    async fn create_review<R>(&self, review: R) -> Option<R>
    where
        R: ApiObject + Serialize,
    {
        let api = Api::all(self.connection.current()?);
        let response = api.create(&review).await;
        response
            .inspect_err(
                |error| tracing::warn!(error = %Causes(error), "cannot create a {}", R::kind(&())),
            )
            .ok()
    }
}

fn bearer_token(headers: &HeaderMap) -> Option<&str> {
    let (scheme, token) = headers
        .get(header::AUTHORIZATION)?
        .to_str()
        .ok()?
        .split_once(' ')?;
    Some(token.trim()).filter(|token| scheme.eq_ignore_ascii_case("bearer") && !token.is_empty())
}
