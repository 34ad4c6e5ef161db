//! Credential provider plugins: programs that the kubelet runs to get registry credentials.

use std::collections::HashMap;
use std::io;
use std::path::{Path, PathBuf};
use std::process::{ExitStatus, Stdio};
use std::sync::{Arc, Mutex, PoisonError, Weak};
use std::time::Duration;

use component::GoDuration;
use component::document::{self, ErrorKind};
use serde::Deserialize;
use tokio::io::AsyncWriteExt;
use tokio::sync::OnceCell;
use tokio::time::Instant;

use super::keyring::Keyring;
use super::reference::ImageReference;

const EXEC_TIMEOUT: Duration = Duration::from_secs(60);
const GLOBAL_CACHE_KEY: &str = "";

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
    token_attributes: Option<serde_json::Value>,
    #[serde(skip)]
    program: PathBuf,
    /// By repository, by registry or under [`GLOBAL_CACHE_KEY`], according to the response's `cacheKeyType`.
    #[serde(skip)]
    cache: Mutex<HashMap<String, CacheEntry>>,
    /// The requests in flight, by repository. Concurrent pulls share one.
    #[serde(skip)]
    in_flight: Mutex<HashMap<String, Weak<OnceCell<Keyring>>>>,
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

/// `config` is a file or a directory of files. `bin_dir` holds the plugins. Blocks.
pub(super) fn load(
    config: &Path,
    bin_dir: &Path,
) -> Result<Vec<CredentialProvider>, document::Error> {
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
            if provider.token_attributes.is_some() {
                return Err(invalid_field(
                    "tokenAttributes",
                    "kubelet-rs does not give service account tokens to plugins".to_owned(),
                ));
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
    pub(super) async fn keyring(&self, image: &ImageReference) -> Keyring {
        if !self
            .match_images
            .iter()
            .any(|pattern| image.matches(pattern))
        {
            return Keyring::default();
        }
        let request = self.shared_request(&image.repository);
        request
            .get_or_init(|| self.cached_or_exec(image))
            .await
            .clone()
    }

    fn shared_request(&self, repository: &str) -> Arc<OnceCell<Keyring>> {
        let mut in_flight = self
            .in_flight
            .lock()
            .unwrap_or_else(PoisonError::into_inner);
        in_flight.retain(|_, request| request.strong_count() > 0);
        let request = in_flight
            .get(repository)
            .and_then(Weak::upgrade)
            .unwrap_or_default();
        in_flight.insert(repository.to_owned(), Arc::downgrade(&request));
        request
    }

    async fn cached_or_exec(&self, image: &ImageReference) -> Keyring {
        let cache = || self.cache.lock().unwrap_or_else(PoisonError::into_inner);
        cache().retain(|_, entry| entry.expires_at > Instant::now());
        let cached = [&image.repository, image.registry(), GLOBAL_CACHE_KEY]
            .iter()
            .find_map(|key| cache().get(*key).map(|entry| entry.keyring.clone()));
        if let Some(keyring) = cached {
            return keyring;
        }
        let result = tokio::time::timeout(EXEC_TIMEOUT, self.exec(image)).await;
        let response = match result.unwrap_or(Err(ExecError::TimedOut)) {
            Ok(response) => response,
            Err(error) => {
                tracing::warn!(plugin = self.name, image = image.repository, %error, "the credential provider failed");
                return Keyring::default();
            }
        };
        let key = match response.cache_key_type {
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
        cache().insert(key.to_owned(), entry);
        keyring
    }

    async fn exec(&self, image: &ImageReference) -> Result<CredentialProviderResponse, ExecError> {
        let request = serde_json::json!({"apiVersion": self.api_version, "kind": "CredentialProviderRequest", "image": image.repository});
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
        let settings = serde_json::json!({
            "name": "sh", "matchImages": ["example.com"], "defaultCacheDuration": "0s", "apiVersion": "v1",
            "args": ["-c", script, runs.path()],
        });
        let provider = CredentialProvider {
            program: "/bin/sh".into(),
            ..serde_json::from_value(settings).unwrap()
        };
        let image = ImageReference::parse("example.com/app").unwrap();
        futures::future::join_all([(); 20].map(|()| provider.keyring(&image))).await;
        provider.keyring(&image).await;
        assert_eq!(std::fs::read_to_string(runs.path()).unwrap(), "run\nrun\n");
    }
}
