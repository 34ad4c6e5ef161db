//! Parses image references, and matches them against the registry patterns of credentials.

const DEFAULT_REGISTRY: &str = "docker.io";
/// The old name of [`DEFAULT_REGISTRY`].
pub(super) const LEGACY_DEFAULT_REGISTRY: &str = "index.docker.io";
const MAX_TAG_LENGTH: usize = 128;
const MIN_DIGEST_LENGTH: usize = 32;

#[derive(Debug, thiserror::Error)]
pub(crate) enum ReferenceError {
    #[error("invalid reference format: repository name ({0}) must be lowercase")]
    UppercaseRepository(String),
    #[error("invalid reference format")]
    InvalidFormat,
}

/// A valid image reference.
#[derive(Clone, Debug, PartialEq)]
pub(crate) struct ImageReference {
    pub(super) given: String,
    /// The name as given, without tag or digest.
    pub(super) name: String,
    /// The name as given, with `:latest` if it had neither tag nor digest.
    pub(super) with_default_tag: String,
    /// Registry and path in full, such as `docker.io/library/busybox`.
    pub(super) repository: String,
}

impl ImageReference {
    pub(crate) fn parse(image: &str) -> Result<Self, ReferenceError> {
        let (named, digest) = image
            .split_once('@')
            .map_or((image, None), |(named, digest)| (named, Some(digest)));
        let (name, tag) = named
            .rsplit_once(':')
            .filter(|(_, tag)| !tag.contains('/'))
            .map_or((named, None), |(name, tag)| (name, Some(tag)));
        let is_registry = |first: &str| {
            first == "localhost" || first.contains(['.', ':']) || first.contains(char::is_uppercase)
        };
        let (registry, path) = name
            .split_once('/')
            .filter(|(first, _)| is_registry(first))
            .unwrap_or((DEFAULT_REGISTRY, name));
        if path.contains(char::is_uppercase) {
            return Err(ReferenceError::UppercaseRepository(path.to_owned()));
        }
        let is_valid = is_alphanumeric_or(registry, "._-:[]")
            && path.split('/').all(|part| {
                is_alphanumeric_or(part, "._-") && part.trim_matches(['.', '_', '-']) == part
            })
            && tag.is_none_or(|tag| {
                is_alphanumeric_or(tag, "._-")
                    && tag.len() <= MAX_TAG_LENGTH
                    && !tag.starts_with(['.', '-'])
            })
            && digest.is_none_or(|digest| {
                digest.split_once(':').is_some_and(|(_, hex)| {
                    hex.len() >= MIN_DIGEST_LENGTH && is_alphanumeric_or(hex, "")
                })
            });
        if !is_valid {
            return Err(ReferenceError::InvalidFormat);
        }
        let registry = if registry == LEGACY_DEFAULT_REGISTRY {
            DEFAULT_REGISTRY
        } else {
            registry
        };
        let library = if registry == DEFAULT_REGISTRY && !path.contains('/') {
            "library/"
        } else {
            ""
        };
        let latest = if tag.or(digest).is_none() {
            ":latest"
        } else {
            ""
        };
        Ok(Self {
            given: image.to_owned(),
            name: name.to_owned(),
            with_default_tag: format!("{image}{latest}"),
            repository: format!("{registry}/{library}{path}"),
        })
    }

    pub(crate) fn is_latest(&self) -> bool {
        self.with_default_tag
            .split('@')
            .next()
            .is_some_and(|named| named.ends_with(":latest"))
    }

    /// Whether `other` is a spelling of the same repository, with the same digest or else the same tag.
    pub(super) fn is_same_image_as(&self, other: &str) -> bool {
        Self::parse(other).is_ok_and(|other| {
            other.repository == self.repository && other.digest_or_tag() == self.digest_or_tag()
        })
    }

    fn digest_or_tag(&self) -> &str {
        let suffix = &self.with_default_tag[self.name.len()..];
        suffix.split_once('@').map_or(suffix, |(_, digest)| digest)
    }

    pub(super) fn registry(&self) -> &str {
        split_host(&self.repository).0
    }

    /// As upstream's `URLsMatch`. The ports must be equal, and the hosts must match label by label, with `*` as a
    /// wildcard. The pattern's path must be a prefix of the image's.
    pub(super) fn matches(&self, pattern: &str) -> bool {
        let pattern = normalize_pattern(pattern);
        let (host, path) = split_host(&pattern);
        let host = if host == LEGACY_DEFAULT_REGISTRY {
            DEFAULT_REGISTRY
        } else {
            host
        };
        let (image_host, image_path) = split_host(&self.repository);
        let (domain, port) = split_port(host);
        let (image_domain, image_port) = split_port(image_host);
        port == image_port
            && image_path.starts_with(path)
            && domain.split('.').count() == image_domain.split('.').count()
            && domain
                .split('.')
                .zip(image_domain.split('.'))
                .all(|(pattern, label)| matches_glob(pattern, label))
    }
}

/// Removes the scheme, and a leading `v1/` or `v2/` from the path.
pub(super) fn normalize_pattern(pattern: &str) -> String {
    let without_scheme = pattern
        .strip_prefix("https://")
        .or(pattern.strip_prefix("http://"));
    let (host, path) = split_host(without_scheme.unwrap_or(pattern));
    match path
        .strip_prefix("v1/")
        .or(path.strip_prefix("v2/"))
        .unwrap_or(path)
    {
        "" => host.to_owned(),
        path => format!("{host}/{path}"),
    }
}

fn is_alphanumeric_or(text: &str, punctuation: &str) -> bool {
    !text.is_empty()
        && text
            .chars()
            .all(|c| c.is_ascii_alphanumeric() || punctuation.contains(c))
}

fn split_host(name: &str) -> (&str, &str) {
    name.split_once('/').unwrap_or((name, ""))
}

fn split_port(host: &str) -> (&str, &str) {
    host.rsplit_once(':').unwrap_or((host, ""))
}

fn matches_glob(pattern: &str, label: &str) -> bool {
    let Some((head, rest)) = pattern.split_once('*') else {
        return pattern == label;
    };
    let (middle, tail) = rest.rsplit_once('*').unwrap_or(("", rest));
    let inner = label
        .strip_prefix(head)
        .and_then(|label| label.strip_suffix(tail));
    inner
        .and_then(|inner| {
            middle
                .split('*')
                .try_fold(inner, |left, part| Some(left.split_once(part)?.1))
        })
        .is_some()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_registry_and_tag_are_defaulted() {
        let cases = [
            ("busybox", "busybox:latest", "docker.io/library/busybox"),
            ("team/app:1", "team/app:1", "docker.io/team/app"),
            (
                "localhost:5000/app",
                "localhost:5000/app:latest",
                "localhost:5000/app",
            ),
        ];
        for (image, with_default_tag, repository) in cases {
            let parsed = ImageReference::parse(image).unwrap();
            assert_eq!(parsed.with_default_tag, with_default_tag);
            assert_eq!(parsed.repository, repository);
        }
        for image in [
            "",
            "App",
            "app:",
            "app name",
            "app@sha256:short",
            "example.com//app",
        ] {
            assert!(ImageReference::parse(image).is_err(), "{image}");
        }
    }

    #[test]
    fn spellings_of_one_image_are_recognized() {
        let digest = format!("@sha256:{}", "a".repeat(64));
        let same =
            |one: &str, other: &str| ImageReference::parse(one).unwrap().is_same_image_as(other);
        assert!(same("app", "docker.io/library/app:latest"));
        assert!(same(&format!("app:1{digest}"), &format!("app{digest}")));
        assert!(!same("app:1", "app:2") && !same("app:1", "example.com/app:1"));
    }

    #[test]
    fn patterns_match_by_label_port_and_path() {
        let cases = [
            ("busybox", "https://index.docker.io/v1/", true),
            ("eu.example.com/team/app", "*.example.com", true),
            ("eu.example.com/team/app", "e*.example.com/team", true),
            ("eu.example.com/team/app", "eu.example.com/other", false),
            ("a.eu.example.com/app", "*.example.com", false),
            ("example.com:5000/app", "example.com", false),
            ("example.com.evil.test/app", "example.com", false),
        ];
        for (image, pattern, expected) in cases {
            assert_eq!(
                ImageReference::parse(image).unwrap().matches(pattern),
                expected,
                "{image} {pattern}"
            );
        }
    }

    #[test]
    fn a_registry_name_may_contain_an_underscore() {
        assert!(ImageReference::parse("my_team.dev/app:1").is_ok());
    }
}
