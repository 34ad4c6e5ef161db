//! Registry credentials, from image pull secrets and from the node's own Docker configuration.

use std::cmp::Reverse;
use std::collections::BTreeMap;
use std::path::{Path, PathBuf};

use base64::Engine;
use base64::prelude::BASE64_STANDARD_NO_PAD;
use k8s_openapi::api::core::v1::Secret;
use serde::de::DeserializeOwned;
use serde::{Deserialize, Deserializer};
use serde_json::{Value, json};
use sha2::{Digest, Sha256};

use super::pull_records::{CredentialSource, ImagePullSecret, ImagePullServiceAccount};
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
    /// Registries ignore it, but it is part of the hash.
    email: String,
}

impl Credential {
    /// As upstream's `hashAuthConfig`: SHA-256 of the JSON that Go writes for the login.
    fn hash(&self) -> String {
        let fields = [
            ("username", &self.username),
            ("password", &self.password),
            ("email", &self.email),
        ];
        let members: Vec<_> = fields
            .into_iter()
            .filter(|(_, value)| !value.is_empty())
            .map(|(name, value)| format!("\"{name}\":{}", json!(value)))
            .collect();
        let mut text = format!("{{{}}}", members.join(","));
        for escaped in ['<', '>', '&', '\u{2028}', '\u{2029}'] {
            text = text.replace(escaped, &format!("\\u{:04x}", u32::from(escaped)));
        }
        hex::encode(Sha256::digest(text))
    }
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
            email: fields.get("email")?,
        })
    }
}

#[derive(Clone, Default, Deserialize)]
#[serde(transparent)]
pub(crate) struct Keyring {
    /// By registry pattern.
    logins: BTreeMap<String, Credential>,
    #[serde(skip)]
    owner: Owner,
}

#[derive(Clone, Default)]
enum Owner {
    #[default]
    Node,
    Secret {
        uid: String,
        namespace: String,
        name: String,
    },
    ServiceAccount(ImagePullServiceAccount),
}

impl Keyring {
    pub(super) fn owned_by(self, account: ImagePullServiceAccount) -> Self {
        let owner = Owner::ServiceAccount(account);
        Self { owner, ..self }
    }

    fn source_of(&self, credential: &Credential) -> CredentialSource {
        match self.owner.clone() {
            Owner::Node => CredentialSource::Node,
            Owner::Secret {
                uid,
                namespace,
                name,
            } => CredentialSource::Secret(ImagePullSecret {
                uid,
                namespace,
                name,
                credential_hash: credential.hash(),
            }),
            Owner::ServiceAccount(account) => CredentialSource::ServiceAccount(account),
        }
    }

    pub(super) fn has_password(&self, password: &str) -> bool {
        self.logins.values().any(|login| login.password == password)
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
        let keyring = match (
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
        }?;
        let metadata = &secret.metadata;
        let owner = Owner::Secret {
            uid: metadata.uid.clone().unwrap_or_default(),
            namespace: metadata.namespace.clone().unwrap_or_default(),
            name: metadata.name.clone().unwrap_or_default(),
        };
        Ok(Self { owner, ..keyring })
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
        for (registry, credential) in &mut keyring.logins {
            if !credential.auth.is_empty() {
                (credential.username, credential.password) =
                    decode_auth(&std::mem::take(&mut credential.auth)).ok_or_else(|| {
                        KeyringError::InvalidAuth {
                            registry: registry.clone(),
                        }
                    })?;
            }
        }
        Ok(keyring)
    }
}

/// Returns the username and the password.
fn decode_auth(auth: &str) -> Option<(String, String)> {
    // The `base64` program wraps its output at 76 columns.
    let unwrapped: String = auth.split_whitespace().collect();
    let decoded = BASE64_STANDARD_NO_PAD
        .decode(unwrapped.trim_end_matches('='))
        .ok()?;
    let (username, password) = str::from_utf8(&decoded).ok()?.split_once(':')?;
    Some((username.to_owned(), password.to_owned()))
}

/// As upstream's `BasicDockerKeyring`: the credentials of all keyrings that match `image`, most specific first.
pub(super) fn lookup(
    keyrings: &[Keyring],
    image: &ImageReference,
) -> Vec<(Credential, CredentialSource)> {
    let mut matching = Vec::new();
    for keyring in keyrings {
        for (pattern, credential) in &keyring.logins {
            if image.matches(pattern) {
                matching.push((normalize_pattern(pattern), credential, keyring));
            }
        }
    }
    // Docker Hub's old name is tried last.
    matching.sort_by_key(|(pattern, ..)| {
        (pattern == LEGACY_DEFAULT_REGISTRY, Reverse(pattern.clone()))
    });
    matching
        .into_iter()
        .map(|(_, credential, keyring)| (credential.clone(), keyring.source_of(credential)))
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
                .map(|(login, _)| format!("{}/{}", login.username, login.password))
                .collect();
            assert_eq!(logins, ["team/p:w", "all/p"]);
        }
    }

    #[test]
    fn the_hash_is_of_the_login_as_go_writes_it() {
        for (login, as_in_go) in [
            (r#"{"auth": "dTpw"}"#, r#"{"username":"u","password":"p"}"#),
            (
                r#"{"email": "e", "password": "<&\"\né"}"#,
                r#"{"password":"\u003c\u0026\"\né","email":"e"}"#,
            ),
        ] {
            let text = format!(r#"{{"example.com": {login}}}"#);
            let keyring = Keyring::parse(text.as_bytes(), Format::Dockercfg).unwrap();
            let expected = hex::encode(Sha256::digest(as_in_go));
            assert_eq!(keyring.logins["example.com"].hash(), expected, "{login}");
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
            let (found, _) = lookup(&[keyring], &image).remove(0);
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
            assert_eq!([&found[1].0.username, &found[0].0.username], patterns);
        }
    }
}
