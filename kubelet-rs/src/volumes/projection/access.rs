//! The mode and the owner of a projected file.

use k8s_openapi::api::core::v1::Pod;

use super::atomic_writer::File;
use crate::spec::PodExt;
use crate::volumes::error::{Error, failed_precondition};
use crate::volumes::host::ownership::FsGroup;

const DEFAULT_MODE: i32 = 0o644;
const PRIVATE_MODE: i32 = 0o600;

#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) struct FileAccess {
    mode: i32,
    user: Option<i64>,
}

impl FileAccess {
    /// From a volume's `defaultMode` and `defaultUser`.
    pub(super) fn new(mode: Option<i32>, user: Option<i64>) -> Self {
        Self {
            mode: mode.unwrap_or(DEFAULT_MODE),
            user,
        }
    }

    /// An item's own `mode` and `user` win over the volume's.
    pub(super) fn for_item(self, mode: Option<i32>, user: Option<i64>) -> Self {
        Self {
            mode: mode.unwrap_or(self.mode),
            user: user.or(self.user),
        }
    }

    /// For tokens, certificates and trust bundles. If the user or the group that reads the file is known, everyone
    /// else is denied access.
    pub(super) fn for_credential(self, pod: &Pod, user: Option<i64>) -> Self {
        let user = user.or(self.user).or_else(|| common_run_as_user(pod));
        let has_known_reader = user.is_some() || FsGroup::of(pod).is_some();
        let mode = if has_known_reader {
            PRIVATE_MODE
        } else {
            self.mode
        };
        Self { mode, user }
    }

    pub(super) fn file(self, data: impl Into<Vec<u8>>) -> Result<File, Error> {
        let Ok(owner) = self.user.map(u32::try_from).transpose() else {
            failed_precondition!("a file's user must be a valid user ID")
        };
        Ok(File {
            owner,
            ..File::new(data.into(), self.mode)
        })
    }
}

/// The user that all of the pod's containers run as, if the spec sets one.
fn common_run_as_user(pod: &Pod) -> Option<i64> {
    let pod_context = pod.pod_spec().security_context.as_ref();
    let pod_user = pod_context.and_then(|context| context.run_as_user);
    let mut users = pod.init_and_regular_containers().map(|container| {
        let context = container.security_context.as_ref();
        context.and_then(|context| context.run_as_user).or(pod_user)
    });
    let first = users.next()??;
    users.all(|user| user == Some(first)).then_some(first)
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn a_credential_belongs_to_its_user_or_the_volumes_or_the_containers() {
        let access = |run_as_user: Option<i64>, default_user, user| {
            let spec = json!({"securityContext": {"runAsUser": run_as_user}, "containers": [{}]});
            let pod = serde_json::from_value(json!({"spec": spec})).unwrap();
            let access = FileAccess::new(None, default_user).for_credential(&pod, user);
            (access.mode, access.user)
        };
        assert_eq!(access(Some(1), Some(2), Some(3)), (0o600, Some(3)));
        assert_eq!(access(Some(1), Some(2), None), (0o600, Some(2)));
        assert_eq!(access(Some(1), None, None), (0o600, Some(1)));
        assert_eq!(access(None, None, None), (0o644, None));
    }
}
