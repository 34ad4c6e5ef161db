//! Registry credentials, from image pull secrets and from the node's own Docker configuration.

use std::cmp::Reverse;
use std::collections::BTreeMap;
use std::path::{Path, PathBuf};

use base64::Engine;
use base64::prelude::BASE64_STANDARD_NO_PAD;
use k8s_openapi::api::core::v1::Secret;
use serde::de::DeserializeOwned;
use serde::{Deserialize, Deserializer};
use serde_json::Value;

use super::reference::{ImageReference, LEGACY_DEFAULT_REGISTRY, normalize_pattern};

/// Why a Docker configuration cannot be used. It never includes serde's message, which could quote a password.
#[derive(Debug, thiserror::Error)]
pub(crate) enum KeyringError {
    #[error("not a Docker configuration: a login has the wrong form")]
    MalformedCredential,
    #[error("not a Docker configuration, at line {line}")]
    Syntax { line: usize },
    #[error("the auth of {registry} is not USERNAME:PASSWORD in base 64")]
    InvalidAuth { registry: String },
}

#[derive(Clone, Copy)]
enum Format {
    /// `config.json`, which has the credentials under `auths`.
    DockerConfigJson,
    /// The legacy `.dockercfg`, which has them at the top level.
    Dockercfg,
}

#[derive(Clone, Default, PartialEq, Eq, Hash)]
pub(super) struct Credential {
    pub(super) username: String,
    pub(super) password: String,
    /// `USERNAME:PASSWORD` in base 64, which overrides the other two fields.
    auth: String,
}

/// A JSON object as Go reads it into a struct: names match in any case, and null is the same as absent.
#[derive(Deserialize)]
struct GoJsonObject(Option<BTreeMap<String, Value>>);

impl GoJsonObject {
    fn get<T: DeserializeOwned + Default, E: serde::de::Error>(&self, name: &str) -> Result<T, E> {
        let mut fields = self.0.iter().flatten();
        match fields.find(|(key, value)| key.eq_ignore_ascii_case(name) && !value.is_null()) {
            Some((_, value)) => T::deserialize(value).map_err(E::custom),
            None => Ok(T::default()),
        }
    }
}

impl<'de> Deserialize<'de> for Credential {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        let fields = GoJsonObject::deserialize(deserializer)?;
        Ok(Self {
            username: fields.get("username")?,
            password: fields.get("password")?,
            auth: fields.get("auth")?,
        })
    }
}

/// Credentials by registry pattern.
#[derive(Clone, Default, Deserialize)]
pub(crate) struct Keyring(BTreeMap<String, Credential>);

impl Keyring {
    pub(super) fn has_password(&self, password: &str) -> bool {
        self.0.values().any(|login| login.password == password)
    }

    /// A Secret that is not a Docker configuration gives an empty keyring.
    pub(crate) fn from_secret(secret: &Secret) -> Result<Self, KeyringError> {
        let entry = |key| {
            secret
                .data
                .as_ref()
                .and_then(|data| data.get(key))
                .map(|bytes| &bytes.0[..])
        };
        match (
            secret.type_.as_deref(),
            entry(".dockerconfigjson"),
            entry(".dockercfg"),
        ) {
            (Some("kubernetes.io/dockerconfigjson"), Some(bytes), _) => {
                Self::parse(bytes, Format::DockerConfigJson)
            }
            (Some("kubernetes.io/dockercfg"), _, Some(bytes)) => {
                Self::parse(bytes, Format::Dockercfg)
            }
            _ => Ok(Self::default()),
        }
    }

    /// Reads the first usable Docker configuration in the directories that upstream searches. Blocks.
    pub(super) fn from_node(root_dir: &Path) -> Self {
        let home = std::env::home_dir().unwrap_or_default();
        let working_dir = PathBuf::new();
        let current = [
            root_dir,
            &working_dir,
            &home.join(".docker"),
            Path::new("/.docker"),
        ]
        .map(|directory| (directory.join("config.json"), Format::DockerConfigJson));
        let legacy = [root_dir, &working_dir, &home, Path::new("/")]
            .map(|directory| (directory.join(".dockercfg"), Format::Dockercfg));
        for (path, format) in current.into_iter().chain(legacy) {
            let Ok(bytes) = std::fs::read(&path) else {
                continue;
            };
            match Self::parse(&bytes, format) {
                Ok(keyring) => return keyring,
                Err(error) => {
                    tracing::warn!(file = %path.display(), "cannot use the registry logins: {error}")
                }
            }
        }
        Self::default()
    }

    fn parse(bytes: &[u8], format: Format) -> Result<Self, KeyringError> {
        let bytes = bytes.strip_prefix("\u{feff}".as_bytes()).unwrap_or(bytes);
        let parsed = match format {
            Format::Dockercfg => serde_json::from_slice(bytes),
            Format::DockerConfigJson => {
                serde_json::from_slice(bytes).and_then(|file: GoJsonObject| file.get("auths"))
            }
        };
        let mut keyring: Self = parsed.map_err(|error| match error.line() {
            0 => KeyringError::MalformedCredential,
            line => KeyringError::Syntax { line },
        })?;
        for (registry, credential) in &mut keyring.0 {
            if !credential.auth.is_empty() {
                *credential =
                    decode_auth(&credential.auth).ok_or_else(|| KeyringError::InvalidAuth {
                        registry: registry.clone(),
                    })?;
            }
        }
        Ok(keyring)
    }
}

fn decode_auth(auth: &str) -> Option<Credential> {
    // The `base64` program wraps its output at 76 columns.
    let unwrapped: String = auth.split_whitespace().collect();
    let decoded = BASE64_STANDARD_NO_PAD
        .decode(unwrapped.trim_end_matches('='))
        .ok()?;
    let (username, password) = str::from_utf8(&decoded).ok()?.split_once(':')?;
    Some(Credential {
        username: username.to_owned(),
        password: password.to_owned(),
        auth: String::new(),
    })
}

/// As upstream's `BasicDockerKeyring`: the credentials of all keyrings that match `image`, most specific first.
pub(super) fn lookup(keyrings: &[Keyring], image: &ImageReference) -> Vec<Credential> {
    let entries = keyrings.iter().flat_map(|keyring| &keyring.0);
    let mut matching: Vec<_> = entries
        .filter(|(pattern, _)| image.matches(pattern))
        .map(|(pattern, credential)| (normalize_pattern(pattern), credential))
        .collect();
    // Docker Hub's old name is tried last.
    matching
        .sort_by_key(|(pattern, _)| (pattern == LEGACY_DEFAULT_REGISTRY, Reverse(pattern.clone())));
    matching
        .into_iter()
        .map(|(_, credential)| credential.clone())
        .collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn both_formats_give_the_most_specific_credential_first() {
        let entries = r#"{"example.com": {"username": "all", "password": "p"}, "example.com/team": {"auth": "dGVhbTpwOnc="}}"#;
        let image = ImageReference::parse("example.com/team/app").unwrap();
        for (text, format) in [
            (entries.to_owned(), Format::Dockercfg),
            (
                format!("\u{feff}{{\"auths\": {entries}}}\r\n"),
                Format::DockerConfigJson,
            ),
        ] {
            let keyring = Keyring::parse(text.as_bytes(), format).unwrap();
            let logins: Vec<_> = lookup(&[keyring], &image)
                .into_iter()
                .map(|login| format!("{}/{}", login.username, login.password))
                .collect();
            assert_eq!(logins, ["team/p:w", "all/p"]);
        }
    }

    #[test]
    fn an_error_does_not_show_the_secret() {
        for (text, hint) in [
            (r#"{"auths": {"example.com": "hunter2"}}"#, "wrong form"),
            (r#"{"auths": hunter2}"#, "line 1"),
        ] {
            let error = Keyring::parse(text.as_bytes(), Format::DockerConfigJson)
                .err()
                .unwrap()
                .to_string();
            assert!(
                !error.contains("hunter2") && error.contains(hint),
                "{error}"
            );
        }
    }

    #[test]
    fn wrapped_base64_nulls_and_any_case_are_accepted_as_in_go() {
        let image = ImageReference::parse("example.com/app").unwrap();
        for login in [
            r#"{"auth": "dXNl\ncjpw\r\ndw==\n"}"#,
            r#"{"auth": null, "userName": "user", "PASSWORD": "pw", "email": null}"#,
        ] {
            let text = format!(r#"{{"Auths": {{"other": null, "example.com": {login}}}}}"#);
            let keyring = Keyring::parse(text.as_bytes(), Format::DockerConfigJson).unwrap();
            let found = lookup(&[keyring], &image).remove(0);
            assert_eq!([found.username, found.password], ["user", "pw"], "{login}");
        }
    }

    #[test]
    fn the_most_specific_credential_of_all_secrets_is_first() {
        let keyring = |pattern: &str| {
            let text = format!(r#"{{"{pattern}": {{"username": "{pattern}"}}}}"#);
            Keyring::parse(text.as_bytes(), Format::Dockercfg).unwrap()
        };
        for (image, patterns) in [
            (
                "example.com/team/app",
                ["https://example.com", "example.com/team"],
            ),
            ("busybox", ["https://index.docker.io/v1/", "docker.io"]),
        ] {
            let found = lookup(
                &patterns.map(keyring),
                &ImageReference::parse(image).unwrap(),
            );
            assert_eq!([&found[1].username, &found[0].username], patterns);
        }
    }
}
