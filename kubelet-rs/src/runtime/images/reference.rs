//! Image names, and the patterns that credentials are filed under.

const DEFAULT_REGISTRY: &str = "docker.io";

#[derive(Debug, PartialEq)]
pub(crate) struct Reference {
    /// The name as given, with `:latest` if it had neither tag nor digest.
    pub(super) tagged: String,
    /// Registry and path in full, such as `docker.io/library/busybox`.
    pub(super) repository: String,
}

impl Reference {
    pub(crate) fn parse(image: &str) -> Result<Self, String> {
        let (named, digest) = image
            .split_once('@')
            .map_or((image, None), |(named, digest)| (named, Some(digest)));
        let (name, tag) = named
            .rsplit_once(':')
            .filter(|(_, tag)| !tag.contains('/'))
            .map_or((named, None), |(n, t)| (n, Some(t)));
        let is_registry = |first: &str| {
            first == "localhost" || first.contains(['.', ':']) || first.contains(char::is_uppercase)
        };
        let (registry, path) = name
            .split_once('/')
            .filter(|(first, _)| is_registry(first))
            .unwrap_or((DEFAULT_REGISTRY, name));
        if path.contains(char::is_uppercase) {
            return Err(format!(
                "invalid reference format: repository name ({path}) must be lowercase"
            ));
        }
        let is_valid = made_of(registry, "._-:[]")
            && path
                .split('/')
                .all(|part| made_of(part, "._-") && part.trim_matches(['.', '_', '-']) == part)
            && tag.is_none_or(|tag| {
                made_of(tag, "._-") && tag.len() <= 128 && !tag.starts_with(['.', '-'])
            })
            && digest.is_none_or(|digest| {
                digest
                    .split_once(':')
                    .is_some_and(|(_, hex)| hex.len() >= 32 && made_of(hex, ""))
            });
        if !is_valid {
            return Err("invalid reference format".to_owned());
        }
        let registry = if registry == "index.docker.io" {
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
            tagged: format!("{image}{latest}"),
            repository: format!("{registry}/{library}{path}"),
        })
    }

    pub(crate) fn is_latest(&self) -> bool {
        self.tagged
            .split('@')
            .next()
            .is_some_and(|named| named.ends_with(":latest"))
    }

    pub(super) fn registry(&self) -> &str {
        split_host(&self.repository).0
    }

    /// A pattern's host has as many labels as the registry's, each of which may hold `*`. Its path is a prefix.
    pub(super) fn matches(&self, pattern: &str) -> bool {
        let pattern = plain_pattern(pattern);
        let (host, path) = split_host(&pattern);
        let host = if host == "index.docker.io" {
            DEFAULT_REGISTRY
        } else {
            host
        };
        let (own_host, own_path) = split_host(&self.repository);
        let ((name, port), (own_name, own_port)) = (split_port(host), split_port(own_host));
        port == own_port
            && own_path.starts_with(path)
            && name.split('.').count() == own_name.split('.').count()
            && name
                .split('.')
                .zip(own_name.split('.'))
                .all(|(pattern, label)| glob(pattern, label))
    }
}

/// Without a scheme, or the API's version at the start of its path.
pub(super) fn plain_pattern(pattern: &str) -> String {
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

fn made_of(text: &str, punctuation: &str) -> bool {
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

fn glob(pattern: &str, label: &str) -> bool {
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
    fn names_get_their_defaults() {
        let cases = [
            ("busybox", "busybox:latest", "docker.io/library/busybox"),
            ("team/app:1", "team/app:1", "docker.io/team/app"),
            (
                "localhost:5000/app",
                "localhost:5000/app:latest",
                "localhost:5000/app",
            ),
        ];
        for (image, tagged, repository) in cases {
            assert_eq!(
                Reference::parse(image).unwrap(),
                Reference {
                    tagged: tagged.into(),
                    repository: repository.into()
                }
            );
        }
        for image in [
            "",
            "App",
            "app:",
            "app name",
            "app@sha256:short",
            "example.com//app",
        ] {
            assert!(Reference::parse(image).is_err(), "{image}");
        }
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
                Reference::parse(image).unwrap().matches(pattern),
                expected,
                "{image} {pattern}"
            );
        }
    }

    #[test]
    fn the_first_part_of_a_name_may_hold_an_underscore() {
        assert!(Reference::parse("my_team.dev/app:1").is_ok());
    }
}
