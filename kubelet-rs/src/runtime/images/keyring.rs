//! Registry logins, from pull secrets and from the node's own Docker configuration.

use std::cmp::Reverse;
use std::collections::BTreeMap;
use std::path::{Path, PathBuf};

use base64::Engine;
use base64::prelude::BASE64_STANDARD_NO_PAD;
use k8s_openapi::api::core::v1::Secret;
use serde::de::DeserializeOwned;
use serde::{Deserialize, Deserializer};
use serde_json::Value;

use super::Reference;
use super::reference::plain_pattern;

#[derive(Clone, Default, PartialEq, Eq, Hash)]
pub(super) struct Login {
    pub(super) username: String,
    pub(super) password: String,
    /// `USERNAME:PASSWORD` in base 64, which wins over the two fields.
    auth: String,
}

/// A JSON object as Go reads it into a struct: names match in any case, and null is the same as absent.
#[derive(Deserialize)]
struct Fields(Option<BTreeMap<String, Value>>);

impl Fields {
    fn get<T: DeserializeOwned + Default, E: serde::de::Error>(&self, name: &str) -> Result<T, E> {
        let mut fields = self.0.iter().flatten();
        match fields.find(|(key, value)| key.eq_ignore_ascii_case(name) && !value.is_null()) {
            Some((_, value)) => T::deserialize(value).map_err(E::custom),
            None => Ok(T::default()),
        }
    }
}

impl<'de> Deserialize<'de> for Login {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        let fields = Fields::deserialize(deserializer)?;
        Ok(Self {
            username: fields.get("username")?,
            password: fields.get("password")?,
            auth: fields.get("auth")?,
        })
    }
}

/// By registry pattern.
#[derive(Clone, Default, Deserialize)]
pub(crate) struct Keyring(BTreeMap<String, Login>);

impl Keyring {
    /// A Secret of another type is an empty keyring.
    pub(crate) fn from_secret(secret: &Secret) -> Result<Self, String> {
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
            (Some("kubernetes.io/dockerconfigjson"), Some(bytes), _) => Self::parse(bytes, false),
            (Some("kubernetes.io/dockercfg"), _, Some(bytes)) => Self::parse(bytes, true),
            _ => Ok(Self::default()),
        }
    }

    /// The first file in the places where upstream looks.
    pub(super) async fn from_node(root_dir: &Path) -> Self {
        let home = std::env::home_dir().unwrap_or_default();
        let current = [
            root_dir.to_owned(),
            PathBuf::new(),
            home.join(".docker"),
            "/.docker".into(),
        ]
        .map(|d| (d.join("config.json"), false));
        let legacy = [root_dir.to_owned(), PathBuf::new(), home, "/".into()]
            .map(|folder| (folder.join(".dockercfg"), true));
        for (path, is_legacy) in current.into_iter().chain(legacy) {
            let Ok(bytes) = tokio::fs::read(&path).await else {
                continue;
            };
            match Self::parse(&bytes, is_legacy) {
                Ok(keyring) => return keyring,
                Err(problem) => {
                    tracing::warn!(file = %path.display(), "cannot use the registry logins: {problem}")
                }
            }
        }
        Self::default()
    }

    fn parse(bytes: &[u8], is_legacy: bool) -> Result<Self, String> {
        let bytes = bytes.strip_prefix("\u{feff}".as_bytes()).unwrap_or(bytes);
        let parsed = if is_legacy {
            serde_json::from_slice(bytes)
        } else {
            serde_json::from_slice(bytes).and_then(|file: Fields| file.get("auths"))
        };
        // serde's own message could quote a password.
        let mut keyring: Self = parsed.map_err(|error| match error.line() {
            0 => "not a Docker configuration: a login has the wrong form".to_owned(),
            line => format!("not a Docker configuration, at line {line}"),
        })?;
        for (registry, login) in keyring
            .0
            .iter_mut()
            .filter(|(_, login)| !login.auth.is_empty())
        {
            // `base64` wraps its output at 76 columns.
            let unwrapped: String = login.auth.split_whitespace().collect();
            let decoded = BASE64_STANDARD_NO_PAD
                .decode(unwrapped.trim_end_matches('='))
                .ok();
            let text = decoded
                .and_then(|bytes| String::from_utf8(bytes).ok())
                .unwrap_or_default();
            let (username, password) = text.split_once(':').ok_or_else(|| {
                format!("the auth of {registry} is not USERNAME:PASSWORD in base 64")
            })?;
            *login = Login {
                username: username.to_owned(),
                password: password.to_owned(),
                auth: String::new(),
            };
        }
        Ok(keyring)
    }
}

/// As upstream's `BasicDockerKeyring`: the logins of all the keyrings together, the more specific ones first.
pub(super) fn logins(keyrings: &[Keyring], image: &Reference) -> Vec<Login> {
    let entries = keyrings.iter().flat_map(|keyring| &keyring.0);
    let mut matching: Vec<_> = entries
        .filter(|(pattern, _)| image.matches(pattern))
        .map(|(pattern, login)| (plain_pattern(pattern), login))
        .collect();
    // Docker Hub's old name is the last resort.
    matching.sort_by_key(|(pattern, _)| (pattern == "index.docker.io", Reverse(pattern.clone())));
    matching
        .into_iter()
        .map(|(_, login)| login.clone())
        .collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn both_formats_give_the_most_specific_login_first() {
        let entries = r#"{"example.com": {"username": "all", "password": "p"}, "example.com/team": {"auth": "dGVhbTpwOnc="}}"#;
        let image = Reference::parse("example.com/team/app").unwrap();
        for (text, is_legacy) in [
            (entries.to_owned(), true),
            (format!("\u{feff}{{\"auths\": {entries}}}\r\n"), false),
        ] {
            let keyring = Keyring::parse(text.as_bytes(), is_legacy).unwrap();
            let logins: Vec<_> = logins(&[keyring], &image)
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
            let error = Keyring::parse(text.as_bytes(), false).err().unwrap();
            assert!(
                !error.contains("hunter2") && error.contains(hint),
                "{error}"
            );
        }
    }

    #[test]
    fn what_go_reads_is_read() {
        let image = Reference::parse("example.com/app").unwrap();
        for login in [
            r#"{"auth": "dXNl\ncjpw\r\ndw==\n"}"#,
            r#"{"auth": null, "userName": "user", "PASSWORD": "pw", "email": null}"#,
        ] {
            let text = format!(r#"{{"Auths": {{"other": null, "example.com": {login}}}}}"#);
            let keyring = Keyring::parse(text.as_bytes(), false).unwrap();
            let found = logins(&[keyring], &image).remove(0);
            assert_eq!([found.username, found.password], ["user", "pw"], "{login}");
        }
    }

    #[test]
    fn the_most_specific_login_of_all_secrets_is_first() {
        let keyring = |pattern: &str| {
            let text = format!(r#"{{"{pattern}": {{"username": "{pattern}"}}}}"#);
            Keyring::parse(text.as_bytes(), true).unwrap()
        };
        for (image, patterns) in [
            (
                "example.com/team/app",
                ["https://example.com", "example.com/team"],
            ),
            ("busybox", ["https://index.docker.io/v1/", "docker.io"]),
        ] {
            let found = logins(&patterns.map(keyring), &Reference::parse(image).unwrap());
            assert_eq!([&found[1].username, &found[0].username], patterns);
        }
    }
}
