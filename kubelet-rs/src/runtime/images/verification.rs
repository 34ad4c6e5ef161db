//! Whether a pod needs credentials for an image that is present: `imagePullCredentialsVerificationPolicy`.

use super::pull_records::ImagePullCredentials;
use super::reference::ImageReference;
use crate::config::{Config, ImageVerificationPolicy};

/// Who may use an image that is present, without pulling it.
#[derive(Debug, PartialEq)]
pub(crate) enum ImageAccess {
    Everyone,
    Only(ImagePullCredentials),
}

pub(super) struct VerificationPolicy {
    policy: ImageVerificationPolicy,
    allowlist: Vec<String>,
}

impl VerificationPolicy {
    pub(super) fn new(config: &Config) -> Self {
        Self {
            policy: config
                .image_pull_credentials_verification_policy
                .unwrap_or_default(),
            allowlist: config.preloaded_images_verification_allowlist.clone(),
        }
    }

    /// `recorded` is `None` for a preloaded image.
    pub(super) fn access(
        &self,
        reference: &ImageReference,
        recorded: Option<ImagePullCredentials>,
    ) -> ImageAccess {
        let is_exempt = match self.policy {
            ImageVerificationPolicy::NeverVerify => true,
            ImageVerificationPolicy::NeverVerifyPreloadedImages => recorded.is_none(),
            // In spite of the setting's name, upstream exempts these also if a kubelet pulled them.
            ImageVerificationPolicy::NeverVerifyAllowlistedImages => {
                self.is_allowlisted(&reference.name)
            }
            ImageVerificationPolicy::AlwaysVerify => false,
        };
        let credentials = recorded.unwrap_or_default();
        if is_exempt || credentials.is_open_to_all() {
            ImageAccess::Everyone
        } else {
            ImageAccess::Only(credentials)
        }
    }

    fn is_allowlisted(&self, name: &str) -> bool {
        self.allowlist.iter().any(|pattern| {
            pattern
                .strip_suffix('*')
                .map_or(pattern == name, |prefix| name.starts_with(prefix))
        })
    }
}

#[cfg(test)]
mod tests {
    use ImageVerificationPolicy::*;

    use super::*;

    fn is_open(policy: ImageVerificationPolicy, image: &str, record: Option<&str>) -> bool {
        let allowlist = ["example.com/app", "example.com/team/*"].map(Into::into);
        let policy = VerificationPolicy {
            policy,
            allowlist: allowlist.into(),
        };
        let recorded = record.map(|record| serde_json::from_str(record).unwrap());
        policy.access(&ImageReference::parse(image).unwrap(), recorded) == ImageAccess::Everyone
    }

    #[test]
    fn each_policy_opens_its_own_images() {
        let records = [None, Some("{}"), Some(r#"{"nodePodsAccessible": true}"#)];
        for (policy, expected) in [
            (NeverVerify, [true, true, true]),
            (NeverVerifyPreloadedImages, [true, false, true]),
            (NeverVerifyAllowlistedImages, [false, false, true]),
            (AlwaysVerify, [false, false, true]),
        ] {
            let opened = records.map(|record| is_open(policy, "other:1", record));
            assert_eq!(opened, expected, "{policy:?}");
        }
    }

    #[test]
    fn the_allowlist_names_whole_repositories_or_all_below_a_path() {
        for (image, expected) in [
            ("example.com/app:1", true),
            ("example.com/team/a/b", true),
            ("example.com/app2", false),
            ("example.com/app/inner", false),
            ("example.com/teams/a", false),
        ] {
            let opened = is_open(NeverVerifyAllowlistedImages, image, None);
            assert_eq!(opened, expected, "{image}");
        }
    }
}
