//! Credential provider plugins: programs that the kubelet runs to get registry credentials.

use std::collections::HashMap;
use std::fmt::Display;
use std::io;
use std::path::{Path, PathBuf};
use std::process::{ExitStatus, Stdio};
use std::sync::{Arc, Mutex, PoisonError, Weak};
use std::time::Duration;

use component::GoDuration;
use component::document::{self, ErrorKind};
use component::features::Gate;
use serde::Deserialize;
use serde_json::{Value, json};
use tokio::io::AsyncWriteExt;
use tokio::sync::OnceCell;
use tokio::time::Instant;

use super::keyring::Keyring;
use super::reference::ImageReference;
use super::service_account::{Account, Identity, PullingPod, TokenAttributes, TokenCacheType};
use crate::config::Config;

const EXEC_TIMEOUT: Duration = Duration::from_secs(60);
const GLOBAL_CACHE_KEY: &str = "";
const TOKEN_GATE: Gate = Gate::KubeletServiceAccountTokenForCredentialProviders;

/// Why running a plugin gave no response.
#[derive(Debug, thiserror::Error)]
enum ExecError {
    #[error(transparent)]
    Io(#[from] io::Error),
    #[error("timed out")]
    TimedOut,
    #[error("{status}: {stderr}")]
    Failed { status: ExitStatus, stderr: String },
    /// It omits serde's message, which could quote a password.
    #[error("its output is no CredentialProviderResponse")]
    InvalidResponse,
    #[error("cannot get the pod's service account or its token: {}", component::Causes(.0))]
    ServiceAccount(#[from] kube::Error),
    /// Other pods of the account would then pull with this pod's token.
    #[error("it gave the pod's token as a password, which needs the cacheType Token")]
    TokenAsPassword,
}

#[derive(Deserialize)]
struct CredentialProviderConfig {
    providers: Vec<CredentialProvider>,
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
pub(super) struct CredentialProvider {
    name: String,
    match_images: Vec<String>,
    default_cache_duration: GoDuration,
    api_version: String,
    #[serde(default)]
    args: Vec<String>,
    #[serde(default)]
    env: Vec<ExecEnvVar>,
    token_attributes: Option<TokenAttributes>,
    #[serde(skip)]
    program: PathBuf,
    #[serde(skip)]
    cache: Mutex<HashMap<CacheKey, CacheEntry>>,
    /// The requests in flight, by repository. Concurrent pulls share one.
    #[serde(skip)]
    in_flight: Mutex<HashMap<CacheKey, Weak<OnceCell<Keyring>>>>,
}

#[derive(PartialEq, Eq, Hash)]
struct CacheKey {
    /// A repository, a registry or [`GLOBAL_CACHE_KEY`], according to the response's `cacheKeyType`.
    images: String,
    /// `None` for the node's own credentials.
    scope: Option<String>,
}

impl CacheKey {
    fn new(images: &str, account: Option<&Account>) -> Self {
        Self {
            images: images.to_owned(),
            scope: account.map(|account| account.cache_scope.clone()),
        }
    }
}

struct CacheEntry {
    keyring: Keyring,
    expires_at: Instant,
}

#[derive(Deserialize)]
struct ExecEnvVar {
    name: String,
    #[serde(default)]
    value: String,
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
struct CredentialProviderResponse {
    cache_key_type: CacheKeyType,
    cache_duration: Option<GoDuration>,
    auth: Option<Keyring>,
}

#[derive(Deserialize)]
enum CacheKeyType {
    Image,
    Registry,
    Global,
}

/// Reads `--image-credential-provider-config`, which is a file or a directory of files. Blocks.
pub(super) fn load(kubelet: &Config) -> Result<Vec<CredentialProvider>, document::Error> {
    let Some(config) = &kubelet.image_credential_provider_config else {
        return Ok(Vec::new());
    };
    let bin_dir = kubelet.image_credential_provider_bin_dir.as_deref();
    let bin_dir = bin_dir.unwrap_or(Path::new(""));
    let is_document = |path: &PathBuf| {
        path.extension().is_some_and(|extension| {
            ["json", "yaml", "yml"]
                .iter()
                .any(|known| extension == *known)
        })
    };
    let mut paths = match std::fs::read_dir(config) {
        Ok(entries) => entries
            .flatten()
            .map(|entry| entry.path())
            .filter(is_document)
            .collect(),
        Err(_) => vec![config.to_owned()],
    };
    paths.sort();
    let mut providers = Vec::new();
    for path in paths {
        let file = document::decode::<CredentialProviderConfig>(document::read(&path)?)
            .map_err(|problem| problem.in_file(&path))?
            .value;
        for (index, mut provider) in file.providers.into_iter().enumerate() {
            let invalid_field = |field, cause| {
                ErrorKind::Field {
                    field: format!("providers[{index}].{field}"),
                    cause,
                }
                .in_file(&path)
            };
            provider.program = bin_dir.join(&provider.name);
            let violation = provider.token_attributes.as_ref().and_then(|attributes| {
                if kubelet.features.enabled(TOKEN_GATE) {
                    attributes.violation(&provider.api_version)
                } else {
                    Some(format!("needs the feature gate {TOKEN_GATE}"))
                }
            });
            if let Some(violation) = violation {
                return Err(invalid_field("tokenAttributes", violation));
            } else if provider.name.contains('/') || !provider.program.is_file() {
                return Err(invalid_field(
                    "name",
                    format!(
                        "there is no plugin {:?} in {}",
                        provider.name,
                        bin_dir.display()
                    ),
                ));
            }
            providers.push(provider);
        }
    }
    Ok(providers)
}

impl CredentialProvider {
    /// A plugin that fails is logged and gives no credentials, since the pull may work without them.
    pub(super) async fn keyring(&self, image: &ImageReference, puller: PullingPod<'_>) -> Keyring {
        if !self
            .match_images
            .iter()
            .any(|pattern| image.matches(pattern))
        {
            return Keyring::default();
        }
        let identity = match &self.token_attributes {
            Some(attributes) => attributes.identity(puller).await,
            None => Ok(Identity::Node),
        };
        let account = match &identity {
            Ok(Identity::Node) => None,
            Ok(Identity::ServiceAccount(account)) => Some(&**account),
            Ok(Identity::Ineligible) => return Keyring::default(),
            Err(error) => return self.log_failure(image, &component::Causes(error)),
        };
        let request = self.shared_request(CacheKey::new(&image.repository, account));
        let answer = || async {
            let result = self.cached_or_exec(image, account).await;
            result.unwrap_or_else(|error| self.log_failure(image, &error))
        };
        let keyring = request.get_or_init(answer).await.clone();
        match account {
            Some(account) => keyring.owned_by(account.reference.clone()),
            None => keyring,
        }
    }

    fn log_failure(&self, image: &ImageReference, error: &dyn Display) -> Keyring {
        tracing::warn!(plugin = self.name, image = image.repository, %error, "the credential provider failed");
        Keyring::default()
    }

    fn shared_request(&self, key: CacheKey) -> Arc<OnceCell<Keyring>> {
        let mut in_flight = self
            .in_flight
            .lock()
            .unwrap_or_else(PoisonError::into_inner);
        in_flight.retain(|_, request| request.strong_count() > 0);
        let request = in_flight
            .get(&key)
            .and_then(Weak::upgrade)
            .unwrap_or_default();
        in_flight.insert(key, Arc::downgrade(&request));
        request
    }

    async fn cached_or_exec(
        &self,
        image: &ImageReference,
        account: Option<&Account>,
    ) -> Result<Keyring, ExecError> {
        let cache = || self.cache.lock().unwrap_or_else(PoisonError::into_inner);
        cache().retain(|_, entry| entry.expires_at > Instant::now());
        let cached = [&image.repository, image.registry(), GLOBAL_CACHE_KEY]
            .map(|images| CacheKey::new(images, account))
            .iter()
            .find_map(|key| cache().get(key).map(|entry| entry.keyring.clone()));
        if let Some(keyring) = cached {
            return Ok(keyring);
        }
        let request = json!({"apiVersion": self.api_version, "kind": "CredentialProviderRequest", "image": image.repository});
        let response = match account {
            Some(account) => self.exec_with_token(request, account).await?,
            None => self.exec(&request).await?,
        };
        let images = match response.cache_key_type {
            CacheKeyType::Image => &image.repository,
            CacheKeyType::Registry => image.registry(),
            CacheKeyType::Global => GLOBAL_CACHE_KEY,
        };
        let keyring = response.auth.unwrap_or_default();
        let cache_duration = response
            .cache_duration
            .unwrap_or(self.default_cache_duration);
        let entry = CacheEntry {
            keyring: keyring.clone(),
            expires_at: Instant::now() + cache_duration.0,
        };
        cache().insert(CacheKey::new(images, account), entry);
        Ok(keyring)
    }

    async fn exec_with_token(
        &self,
        mut request: Value,
        account: &Account,
    ) -> Result<CredentialProviderResponse, ExecError> {
        let issued = account.request_token().await?;
        let token = issued
            .status
            .and_then(|status| status.token)
            .unwrap_or_default();
        request["serviceAccountToken"] = token.as_str().into();
        request["serviceAccountAnnotations"] = json!(account.annotations);
        let mut response = self.exec(&request).await?;
        let cache_type = self.token_attributes.as_ref().map(|given| given.cache_type);
        if cache_type == Some(TokenCacheType::Token) {
            // The credentials may last no longer than the token, which upstream replaces after 80% of its life.
            let lifetime = issued.spec.and_then(|spec| spec.expiration_seconds);
            let lifetime = lifetime.unwrap_or_default();
            let limit = Duration::from_secs(lifetime.unsigned_abs() / 5 * 4);
            let duration = response
                .cache_duration
                .get_or_insert(self.default_cache_duration);
            duration.0 = duration.0.min(limit);
        } else if response.auth.iter().any(|auth| auth.has_password(&token)) {
            return Err(ExecError::TokenAsPassword);
        }
        Ok(response)
    }

    async fn exec(&self, request: &Value) -> Result<CredentialProviderResponse, ExecError> {
        let result = tokio::time::timeout(EXEC_TIMEOUT, self.run_program(request)).await;
        result.unwrap_or(Err(ExecError::TimedOut))
    }

    async fn run_program(&self, request: &Value) -> Result<CredentialProviderResponse, ExecError> {
        let mut command = tokio::process::Command::new(&self.program);
        command.args(&self.args).envs(
            self.env
                .iter()
                .map(|variable| (&variable.name, &variable.value)),
        );
        let mut child = command
            .stdin(Stdio::piped())
            .stdout(Stdio::piped())
            .stderr(Stdio::piped())
            .kill_on_drop(true)
            .spawn()?;
        if let Some(mut stdin) = child.stdin.take() {
            // A plugin may respond and exit without reading the request.
            stdin
                .write_all(format!("{request}\n").as_bytes())
                .await
                .ok();
        }
        let output = child.wait_with_output().await?;
        if !output.status.success() {
            return Err(ExecError::Failed {
                status: output.status,
                stderr: String::from_utf8_lossy(&output.stderr).trim().to_owned(),
            });
        }
        serde_json::from_slice(&output.stdout).map_err(|_| ExecError::InvalidResponse)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[tokio::test]
    async fn concurrent_pulls_run_the_plugin_once() {
        let runs = tempfile::NamedTempFile::new().unwrap();
        let script = r#"echo run >>"$0"; echo '{"cacheKeyType": "Image"}'"#;
        let settings = json!({
            "name": "sh", "matchImages": ["example.com"], "defaultCacheDuration": "0s", "apiVersion": "v1",
            "args": ["-c", script, runs.path()],
        });
        let provider = CredentialProvider {
            program: "/bin/sh".into(),
            ..serde_json::from_value(settings).unwrap()
        };
        let image = ImageReference::parse("example.com/app").unwrap();
        let puller = PullingPod {
            pod: &Default::default(),
            connection: &component::ClientHandle::channel().1,
        };
        futures::future::join_all([(); 20].map(|()| provider.keyring(&image, puller))).await;
        provider.keyring(&image, puller).await;
        assert_eq!(std::fs::read_to_string(runs.path()).unwrap(), "run\nrun\n");
    }
}
