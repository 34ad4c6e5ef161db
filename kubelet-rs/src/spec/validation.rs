//! Checks of names and paths, by the rules of the API's validation.

use std::path::{Component, Path};

pub(crate) const MAX_DNS_LABEL_LENGTH: usize = 63;
pub(crate) const MAX_DNS_SUBDOMAIN_LENGTH: usize = 253;

/// As upstream's `IsDNS1123Label`.
pub(crate) fn is_dns_label(name: &str) -> bool {
    name.len() <= MAX_DNS_LABEL_LENGTH && has_label_syntax(name)
}

/// As upstream's `IsDNS1123Subdomain`, which limits the length of the whole name but not of each label.
pub(crate) fn is_dns_subdomain(name: &str) -> bool {
    name.len() <= MAX_DNS_SUBDOMAIN_LENGTH && name.split('.').all(has_label_syntax)
}

fn has_label_syntax(label: &str) -> bool {
    let is_allowed = |c: char| c.is_ascii_lowercase() || c.is_ascii_digit() || c == '-';
    !label.is_empty() && label.chars().all(is_allowed) && label.trim_matches('-') == label
}

/// Whether the path has a `..` component, which upstream's `validatePathNoBacksteps` refuses.
pub(crate) fn has_backsteps(path: impl AsRef<Path>) -> bool {
    let mut components = path.as_ref().components();
    components.any(|component| component == Component::ParentDir)
}

/// Whether the path is relative and has no `..`, as upstream's `validateLocalDescendingPath` requires.
pub(crate) fn is_descending_path(path: impl AsRef<Path>) -> bool {
    path.as_ref().is_relative() && !has_backsteps(path)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn dns_names_follow_rfc_1123() {
        for name in ["", "-a", "a-", "A", "a_b", "a..b", "a."] {
            assert!(!is_dns_label(name), "{name}");
            assert!(!is_dns_subdomain(name), "{name}");
        }
        for name in ["a.b", &"a".repeat(64), &"a".repeat(253)] {
            assert!(!is_dns_label(name), "{name}");
            assert!(is_dns_subdomain(name), "{name}");
        }
        assert!(is_dns_label("0-a"));
        assert!(is_dns_label(&"a".repeat(63)));
        assert!(!is_dns_subdomain(&"a".repeat(254)));
    }

    #[test]
    fn only_a_whole_component_is_a_backstep() {
        for path in ["..", "../a", "a/../b", "/a/.."] {
            assert!(has_backsteps(path), "{path}");
            assert!(!is_descending_path(path), "{path}");
        }
        for path in ["", "./a", "..a", "a/b.."] {
            assert!(is_descending_path(path), "{path}");
        }
        assert!(!has_backsteps("/a"));
        assert!(!is_descending_path("/a"));
    }
}
