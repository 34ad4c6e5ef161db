//! Credential provider plugins: programs that hand out registry logins.

use std::collections::HashMap;
use std::path::{Path, PathBuf};
use std::process::Stdio;
use std::sync::{Arc, Mutex, PoisonError, Weak};
use std::time::Duration;

use component::GoDuration;
use component::document::{self, Problem};
use serde::Deserialize;
use tokio::io::AsyncWriteExt;
use tokio::sync::OnceCell;
use tokio::time::Instant;

use super::{Keyring, Reference};

const PATIENCE: Duration = Duration::from_secs(60);

#[derive(Deserialize)]
struct File {
    providers: Vec<Provider>,
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
pub(super) struct Provider {
    name: String,
    match_images: Vec<String>,
    default_cache_duration: GoDuration,
    api_version: String,
    #[serde(default)]
    args: Vec<String>,
    #[serde(default)]
    env: Vec<Variable>,
    token_attributes: Option<serde_json::Value>,
    #[serde(skip)]
    program: PathBuf,
    /// By repository, by registry, or under the empty key, as the plugin says.
    #[serde(skip)]
    cache: Mutex<HashMap<String, (Instant, Keyring)>>,
    /// The runs that are under way, by repository. Pods that arrive together share one.
    #[serde(skip)]
    runs: Mutex<HashMap<String, Weak<OnceCell<Keyring>>>>,
}

#[derive(Deserialize)]
struct Variable {
    name: String,
    #[serde(default)]
    value: String,
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
struct Answer {
    cache_key_type: CacheKey,
    cache_duration: Option<GoDuration>,
    auth: Option<Keyring>,
}

#[derive(Deserialize)]
enum CacheKey {
    Image,
    Registry,
    Global,
}

/// `config` is a file, or a folder of them.
pub(super) fn load(config: &Path, programs: &Path) -> Result<Vec<Provider>, document::Error> {
    let is_document = |path: &PathBuf| {
        path.extension()
            .is_some_and(|ending| ["json", "yaml", "yml"].iter().any(|known| ending == *known))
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
    let mut all = Vec::new();
    for path in paths {
        let file = document::decode::<File>(document::read(&path)?)
            .map_err(|problem| problem.in_file(&path))?
            .value;
        for (index, mut provider) in file.providers.into_iter().enumerate() {
            let refuse = |field, cause| {
                Problem::Field {
                    field: format!("providers[{index}].{field}"),
                    cause,
                }
                .in_file(&path)
            };
            provider.program = programs.join(&provider.name);
            if provider.token_attributes.is_some() {
                return Err(refuse(
                    "tokenAttributes",
                    "kubelet-rs does not give service account tokens to plugins".to_owned(),
                ));
            } else if provider.name.contains('/') || !provider.program.is_file() {
                return Err(refuse(
                    "name",
                    format!(
                        "there is no plugin {:?} in {}",
                        provider.name,
                        programs.display()
                    ),
                ));
            }
            all.push(provider);
        }
    }
    Ok(all)
}

impl Provider {
    /// A plugin that fails is logged and gives no logins, since the pull may work without them.
    pub(super) async fn keyring(&self, image: &Reference) -> Keyring {
        if !self
            .match_images
            .iter()
            .any(|pattern| image.matches(pattern))
        {
            return Keyring::default();
        }
        let run = self.shared_run(&image.repository);
        run.get_or_init(|| self.cached_or_new(image)).await.clone()
    }

    fn shared_run(&self, repository: &str) -> Arc<OnceCell<Keyring>> {
        let mut runs = self.runs.lock().unwrap_or_else(PoisonError::into_inner);
        runs.retain(|_, run| run.strong_count() > 0);
        let run = runs
            .get(repository)
            .and_then(Weak::upgrade)
            .unwrap_or_default();
        runs.insert(repository.to_owned(), Arc::downgrade(&run));
        run
    }

    async fn cached_or_new(&self, image: &Reference) -> Keyring {
        let cache = || self.cache.lock().unwrap_or_else(PoisonError::into_inner);
        cache().retain(|_, (expiry, _)| *expiry > Instant::now());
        if let Some((_, keyring)) = [&image.repository, image.registry(), ""]
            .iter()
            .find_map(|key| cache().get(*key).cloned())
        {
            return keyring;
        }
        let answer = match tokio::time::timeout(PATIENCE, self.ask(image))
            .await
            .unwrap_or_else(|late| Err(late.into()))
        {
            Ok(answer) => answer,
            Err(error) => {
                tracing::warn!(plugin = self.name, image = image.repository, %error, "the credential provider failed");
                return Keyring::default();
            }
        };
        let key = match answer.cache_key_type {
            CacheKey::Image => &image.repository,
            CacheKey::Registry => image.registry(),
            CacheKey::Global => "",
        };
        let keyring = answer.auth.unwrap_or_default();
        let expiry = Instant::now()
            + answer
                .cache_duration
                .unwrap_or(self.default_cache_duration)
                .0;
        cache().insert(key.to_owned(), (expiry, keyring.clone()));
        keyring
    }

    async fn ask(&self, image: &Reference) -> std::io::Result<Answer> {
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
        if let Some(mut input) = child.stdin.take() {
            // A plugin may answer without reading.
            input
                .write_all(format!("{request}\n").as_bytes())
                .await
                .ok();
        }
        let output = child.wait_with_output().await?;
        if !output.status.success() {
            return Err(std::io::Error::other(format!(
                "{}: {}",
                output.status,
                String::from_utf8_lossy(&output.stderr).trim()
            )));
        }
        serde_json::from_slice(&output.stdout)
            .map_err(|_| std::io::Error::other("its output is no CredentialProviderResponse"))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[tokio::test]
    async fn pods_that_arrive_together_share_one_run() {
        let runs = tempfile::NamedTempFile::new().unwrap();
        let script = r#"echo run >>"$0"; echo '{"cacheKeyType": "Image"}'"#;
        let settings = serde_json::json!({
            "name": "sh", "matchImages": ["example.com"], "defaultCacheDuration": "0s", "apiVersion": "v1",
            "args": ["-c", script, runs.path()],
        });
        let provider = Provider {
            program: "/bin/sh".into(),
            ..serde_json::from_value(settings).unwrap()
        };
        let image = Reference::parse("example.com/app").unwrap();
        futures::future::join_all([(); 20].map(|()| provider.keyring(&image))).await;
        provider.keyring(&image).await;
        assert_eq!(std::fs::read_to_string(runs.path()).unwrap(), "run\nrun\n");
    }
}
