//! Chooses a page's format by the `Accept` header.

use crate::flags::split_list;

pub(super) const GROUP: &str = "config.k8s.io";
pub(super) const DEPRECATED_VERSION: &str = "v1alpha1";
const VERSIONS: [&str; 2] = ["v1beta1", DEPRECATED_VERSION];
const JSON: &str = "application/json";
const YAML: &str = "application/yaml";

#[derive(Debug, PartialEq)]
pub(super) enum Format {
    Text,
    Object {
        media_type: &'static str,
        version: &'static str,
    },
}

/// One item of the header, such as `application/json;v=v1beta1;q=0.5`.
struct MediaRange<'a>(&'a str);

impl MediaRange<'_> {
    fn parameter(&self, name: &str) -> Option<&str> {
        let mut parameters = self.0.split(';').filter_map(|it| it.split_once('='));
        Some(parameters.find(|(key, _)| key.trim() == name)?.1.trim())
    }

    fn quality(&self) -> f32 {
        self.parameter("q")
            .and_then(|q| q.parse().ok())
            .unwrap_or(1.0)
    }

    /// As upstream, an object is only for a client that names its group, version and kind.
    fn format(&self, kind: &str) -> Option<Format> {
        let media_type = self.0.split(';').next()?.trim();
        match ["g", "v", "as"].map(|name| self.parameter(name)) {
            [None, None, None] => {
                matches!(media_type, "text/plain" | "text/*" | "*/*").then_some(Format::Text)
            }
            [Some(GROUP), Some(version), Some(named)] if named == kind => Some(Format::Object {
                media_type: match media_type {
                    JSON | "application/*" | "*/*" => JSON,
                    YAML => YAML,
                    _ => return None,
                },
                version: VERSIONS.into_iter().find(|known| *known == version)?,
            }),
            _ => None,
        }
    }
}

/// The format that the client likes best, or `None` if it accepts none of ours.
pub(super) fn negotiate(accept: &str, kind: &str) -> Option<Format> {
    let mut ranges: Vec<_> = split_list(accept).map(MediaRange).collect();
    if ranges.is_empty() {
        return Some(Format::Text);
    }
    ranges.sort_by(|a, b| b.quality().total_cmp(&a.quality()));
    ranges.iter().find_map(|range| range.format(kind))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_object_needs_its_group_version_and_kind() {
        let object = |media_type, version| {
            Some(Format::Object {
                media_type,
                version,
            })
        };
        let cases = [
            ("", Some(Format::Text)),
            ("application/json, */*", Some(Format::Text)),
            ("application/json", None),
            (
                "application/json; v=v1beta1; g=config.k8s.io; as=Flagz",
                object(JSON, "v1beta1"),
            ),
            (
                "text/plain;q=0.5,application/yaml;g=config.k8s.io;v=v1alpha1;as=Flagz",
                object(YAML, "v1alpha1"),
            ),
            ("application/json;g=config.k8s.io;v=v2;as=Flagz", None),
            (
                "application/json;g=config.k8s.io;v=v1beta1;as=Statusz",
                None,
            ),
            ("application/cbor;g=config.k8s.io;v=v1beta1;as=Flagz", None),
        ];
        for (accept, expected) in cases {
            assert_eq!(negotiate(accept, "Flagz"), expected, "{accept}");
        }
    }
}
