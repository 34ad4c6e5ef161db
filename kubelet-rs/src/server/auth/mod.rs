//! The one check that every request to the HTTPS port passes: who is calling, and may they?

mod attributes;
mod cache;

use std::collections::BTreeMap;
use std::sync::Arc;

use axum::extract::{Request, State};
use axum::http::{HeaderMap, StatusCode, header};
use axum::middleware::Next;
use axum::response::Response;
use component::api::Kind;
use component::{Api, Causes, Connection};
use k8s_openapi::api::authentication::v1::{TokenReview, TokenReviewSpec};
use k8s_openapi::api::authorization::v1::{
    ResourceAttributes, SubjectAccessReview, SubjectAccessReviewSpec,
};
use serde::Serialize;
use tokio::sync::Semaphore;

use self::attributes::Attributes;
use self::cache::Cache;
use super::Failure;
use super::listener::ClientChain;
use crate::config::{AuthorizationMode, Config};
use crate::identity::ClientAuthorities;

/// Anyone can make us review a token, and the node's own requests share the connection to the API server.
const MOST_TOKEN_REVIEWS: usize = 16;

#[derive(Clone, Default, Serialize)]
struct User {
    name: String,
    uid: Option<String>,
    groups: Vec<String>,
    extra: Option<BTreeMap<String, Vec<String>>>,
}

pub(super) struct Guard {
    config: Arc<Config>,
    connection: Connection,
    authorities: Option<ClientAuthorities>,
    token_reviews: Semaphore,
    users: Cache<Option<User>>,
    decisions: Cache<bool>,
}

pub(super) async fn check(
    State(guard): State<Arc<Guard>>,
    request: Request,
    next: Next,
) -> Result<Response, Failure> {
    let chain = request
        .extensions()
        .get::<ClientChain>()
        .cloned()
        .unwrap_or_default();
    let user = guard.authenticate(&chain, request.headers()).await;
    let user = user.ok_or_else(|| Failure::new(StatusCode::UNAUTHORIZED, "Unauthorized"))?;
    let fine_grained = guard
        .config
        .feature_gates
        .enabled("KubeletFineGrainedAuthz");
    guard
        .authorize(
            &user,
            Attributes::of(request.method(), request.uri().path(), fine_grained),
        )
        .await?;
    Ok(next.run(request).await)
}

impl Guard {
    pub(super) fn new(
        config: Arc<Config>,
        connection: Connection,
        authorities: Option<ClientAuthorities>,
    ) -> Self {
        let token_reviews = Semaphore::new(MOST_TOKEN_REVIEWS);
        Self {
            config,
            connection,
            authorities,
            token_reviews,
            users: Cache::new(),
            decisions: Cache::new(),
        }
    }

    /// Credentials that fail never make their bearer anonymous.
    async fn authenticate(&self, chain: &ClientChain, headers: &HeaderMap) -> Option<User> {
        let token = bearer_token(headers).filter(|_| self.config.token_webhook);
        if chain.0.is_empty() && token.is_none() {
            let groups = vec!["system:unauthenticated".into()];
            return self.config.anonymous_auth.then(|| User {
                name: "system:anonymous".into(),
                groups,
                ..User::default()
            });
        }
        let mut user = match self.certificate_user(chain) {
            Some(user) => user,
            None => self.token_user(token?).await?,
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

    fn certificate_user(&self, ClientChain(chain): &ClientChain) -> Option<User> {
        let leaf = chain.first()?;
        let vouched = self.authorities.as_ref()?.vouch_for(chain);
        vouched
            .inspect_err(|error| tracing::debug!(%error, "refused a client certificate"))
            .ok()?;
        let (_, certificate) = x509_parser::parse_x509_certificate(leaf).ok()?;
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
        Some(User {
            name: name.to_owned(),
            groups: groups.map(str::to_owned).collect(),
            ..User::default()
        })
    }

    async fn token_user(&self, token: &str) -> Option<User> {
        let review = async {
            let _turn = self.token_reviews.acquire().await;
            let spec = TokenReviewSpec {
                token: Some(token.to_owned()),
                audiences: None,
            };
            let status = self
                .ask(TokenReview {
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
                    Some(User {
                        name: user.username?,
                        uid: user.uid,
                        groups: user.groups.unwrap_or_default(),
                        extra: user.extra,
                    })
                });
            Some((user, self.config.token_cache_ttl))
        };
        self.users.get_or(&token, review).await?
    }

    async fn authorize(
        &self,
        user: &User,
        Attributes { verb, subresources }: Attributes,
    ) -> Result<(), Failure> {
        if self.config.authorization_mode == AuthorizationMode::AlwaysAllow {
            return Ok(());
        }
        let (mut status, mut verdict) = (StatusCode::FORBIDDEN, "Forbidden");
        for subresource in subresources {
            match self
                .decisions
                .get_or(
                    &(user, verb, subresource),
                    self.review_access(user, verb, subresource),
                )
                .await
            {
                Some(true) => return Ok(()),
                Some(false) => {}
                None => {
                    (status, verdict) = (StatusCode::INTERNAL_SERVER_ERROR, "Authorization error")
                }
            }
        }
        let (name, subresources) = (&user.name, subresources.join(" "));
        let message = format!(
            "{verdict} (user={name}, verb={verb}, resource=nodes, subresource(s)=[{subresources}])"
        );
        Err(Failure::new(status, message))
    }

    async fn review_access(
        &self,
        user: &User,
        verb: &str,
        subresource: &str,
    ) -> Option<(bool, std::time::Duration)> {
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
            .ask(SubjectAccessReview {
                spec,
                ..Default::default()
            })
            .await?
            .status?;
        let allowed = status.allowed && status.denied != Some(true);
        Some((
            allowed,
            if allowed {
                self.config.authorized_cache_ttl
            } else {
                self.config.unauthorized_cache_ttl
            },
        ))
    }

    /// Nothing, if the API server cannot be asked.
    async fn ask<R>(&self, review: R) -> Option<R>
    where
        R: Kind + Serialize,
    {
        let api = Api::all(self.connection.current()?);
        let answer = api.create(&review).await;
        answer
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
