//! `podCertificate`: a private key that is made on the node, and a certificate for it from a signer in the cluster.

mod credential;
mod key;
mod request;

use std::time::Duration;

use component::blocking;
use jiff::Timestamp;
use k8s_openapi::api::core::v1::PodCertificateProjection;
use tokio::time::timeout;

use self::credential::{Credential, CredentialPaths};
use self::key::Key;
use self::request::{Answer, PendingRequest, RequestOptions};
use super::access::FileAccess;
use super::atomic_writer::Files;
use super::wall_clock;
use crate::spec::api_values::EventReason;
use crate::volumes::error::{Error, failed_precondition};
use crate::volumes::layout;
use crate::volumes::task::VolumeTask;

/// A signer that answers within this time causes no event.
const ISSUE_GRACE_PERIOD: Duration = Duration::from_secs(5);
const RENEWAL_RETRY_DELAY: Duration = Duration::from_secs(10);
const OVERDUE_AFTER: Duration = Duration::from_mins(10);

pub(super) struct PodCertificate {
    key_type: String,
    options: RequestOptions,
    paths: CredentialPaths,
    user: Option<i64>,
    current: Option<Credential>,
    state: State,
    /// The events that are still to come if `current` is not renewed.
    warnings: Vec<Warning>,
}

enum State {
    /// The volume may have a certificate from before a restart of the kubelet.
    Starting,
    /// Keeps the key after a failed attempt to create a request, because a new one can be expensive.
    Idle {
        request_at: Timestamp,
        key: Option<Key>,
    },
    Pending {
        request: PendingRequest,
        key: Key,
    },
    /// As in upstream, a signer's refusal is final until the kubelet restarts. Holds the reason.
    Refused(String),
}

struct Warning {
    at: Timestamp,
    reason: EventReason,
    message: &'static str,
}

impl PodCertificate {
    /// `index` is that of the source in its volume.
    pub(super) fn new(task: &VolumeTask, index: usize, spec: PodCertificateProjection) -> Self {
        let PodCertificateProjection {
            key_type,
            signer_name,
            max_expiration_seconds,
            user_annotations,
            credential_bundle_path,
            key_path,
            certificate_chain_path,
            user,
        } = spec;
        let given = |path: Option<String>| path.filter(|path| !path.is_empty());
        Self {
            key_type,
            options: RequestOptions {
                signer_name,
                max_expiration_seconds,
                user_annotations,
            },
            paths: CredentialPaths {
                volume: task.paths.volume(layout::PROJECTED, &task.name),
                bundle: given(credential_bundle_path),
                key: given(key_path),
                chain: given(certificate_chain_path),
                record: task.paths.certificate_record(&task.name, index),
            },
            user,
            current: None,
            state: State::Starting,
            warnings: Vec::new(),
        }
    }

    /// Once there is a certificate this does not fail over its renewal, so the volume's other files are still updated.
    pub(super) async fn files(
        &mut self,
        task: &VolumeTask,
        defaults: FileAccess,
    ) -> Result<Files, Error> {
        let progress = self.advance(task).await;
        let now = Timestamp::now();
        for warning in self.warnings.extract_if(.., |warning| warning.at <= now) {
            task.context
                .recorder
                .pod_warning(&task.pod(), warning.reason, warning.message);
        }
        let Some(current) = &self.current else {
            progress?;
            return Err(self.why_not_issued());
        };
        if let Err(error) = progress {
            tracing::warn!("a pod certificate is not renewed yet: {error}");
            if let State::Idle { request_at, .. } = &mut self.state {
                *request_at = now + RENEWAL_RETRY_DELAY;
            }
        }
        let access = defaults.for_credential(&task.pod(), self.user);
        let files = current.files.iter();
        files
            .map(|(path, text)| Ok((path.into(), access.file(text.as_bytes())?)))
            .collect()
    }

    /// Cancel-safe.
    pub(super) async fn changed(&mut self) {
        let next_warning = self.warnings.iter().map(|warning| warning.at).min();
        let has_certificate = self.current.is_some();
        let can_advance = async {
            match &mut self.state {
                State::Pending { request, .. } => drop(request.answer().await),
                // Until there is a certificate, the caller's back-off decides when to try again.
                State::Idle { request_at, .. } if has_certificate => {
                    wall_clock::sleep_until(Some(*request_at)).await
                }
                _ => std::future::pending().await,
            }
        };
        tokio::select! {
            () = can_advance => {}
            () = wall_clock::sleep_until(next_warning) => {}
        }
    }

    /// Takes every step that is due.
    async fn advance(&mut self, task: &VolumeTask) -> Result<(), Error> {
        if matches!(self.state, State::Starting) {
            let paths = self.paths.clone();
            self.set_current(blocking(move || Credential::restore(&paths)).await);
        }
        if let State::Idle {
            request_at,
            key: kept_key,
        } = &mut self.state
            && *request_at <= Timestamp::now()
        {
            let key = match kept_key.take() {
                Some(key) => key,
                None => key::generate(&self.key_type, &task.uid).await?,
            };
            match PendingRequest::create(task, &self.options, &key).await {
                Ok(request) => self.state = State::Pending { request, key },
                Err(error) => {
                    *kept_key = Some(key);
                    return Err(error);
                }
            }
        }
        let patience = if self.current.is_some() {
            Duration::ZERO
        } else {
            ISSUE_GRACE_PERIOD
        };
        if let State::Pending { request, key } = &mut self.state
            && let Ok(answer) = timeout(patience, request.answer()).await
        {
            let name = request.name.clone();
            let key_pem = key.private_pem.clone();
            self.state = State::Idle {
                request_at: Timestamp::MIN,
                key: None,
            };
            self.accept(task, &name, &key_pem, answer).await?;
        }
        Ok(())
    }

    async fn accept(
        &mut self,
        task: &VolumeTask,
        request: &str,
        key_pem: &str,
        answer: Answer,
    ) -> Result<(), Error> {
        let (event, verb, reason, message) = match answer {
            Answer::Issued(status) => {
                let credential =
                    Credential::issued(&self.paths, key_pem, &status, Timestamp::now())?;
                self.set_current(Some(credential.clone()));
                let paths = self.paths.clone();
                if let Err(error) = blocking(move || credential.write_record(&paths)).await {
                    tracing::warn!(
                        "a pod certificate will be renewed early after a restart: {error}"
                    );
                }
                return Ok(());
            }
            Answer::Lost => {
                failed_precondition!("PodCertificateRequest {request} is gone, with no answer")
            }
            Answer::Denied { reason, message } => {
                (EventReason::Denied, "was denied", reason, message)
            }
            Answer::Failed { reason, message } => (EventReason::Failed, "failed", reason, message),
        };
        let refusal = format!(
            "PodCertificateRequest {request} {verb}, reason={reason:?}, message={message:?}"
        );
        task.context
            .recorder
            .pod_warning(&task.pod(), event, &refusal);
        self.state = State::Refused(refusal);
        Ok(())
    }

    /// A certificate whose lifetime is unknown is renewed at once, and used until then.
    fn set_current(&mut self, credential: Option<Credential>) {
        let lifetime = credential
            .as_ref()
            .and_then(|credential| credential.lifetime);
        self.current = credential;
        self.state = State::Idle {
            request_at: lifetime.map_or(Timestamp::MIN, |lifetime| lifetime.begin_refresh_at),
            key: None,
        };
        self.warnings.clear();
        if let Some(lifetime) = lifetime {
            self.warnings.push(Warning {
                at: lifetime
                    .begin_refresh_at
                    .checked_add(OVERDUE_AFTER)
                    .unwrap_or(Timestamp::MAX),
                reason: EventReason::CertificateOverdueForRefresh,
                message: "PodCertificate refresh overdue",
            });
            self.warnings.push(Warning {
                at: lifetime.not_after,
                reason: EventReason::CertificateExpired,
                message: "PodCertificate expired",
            });
        }
    }

    fn why_not_issued(&self) -> Error {
        Error::FailedPrecondition(match &self.state {
            State::Refused(refusal) => refusal.clone(),
            State::Pending { request, .. } => format!(
                "credential bundle is not issued yet: the signer {} has not answered PodCertificateRequest {}",
                self.options.signer_name, request.name
            ),
            State::Starting | State::Idle { .. } => {
                "credential bundle is not issued yet".to_owned()
            }
        })
    }
}
