//! SELinux context mounts. A driver that mounts with `-o context=` gives all files a label at once, so the runtime
//! need not relabel them one by one. All pods that share the volume on this node must then have that label.

use std::collections::BTreeSet;
use std::path::Path;

use component::features::{Features, Gate};
use k8s_openapi::api::core::v1::{Pod, SELinuxOptions, SecurityContext, VolumeMount};

use crate::machine::has_selinux;
use crate::spec::PodExt;
use crate::volumes::error::{Error, failed_precondition};
use crate::volumes::persistent::mount_spec::{AccessMode, MountSpec};

/// The policy's label for containers' files, such as `system_u:object_r:container_file_t:s0`.
#[derive(Debug, PartialEq)]
pub(super) struct FileLabel {
    user: String,
    role_and_type: String,
}

impl FileLabel {
    /// `None` on a node without SELinux, or whose policy has no labels for containers.
    pub(super) fn of_host() -> Option<Self> {
        has_selinux().then(|| Self::read(Path::new("/")))?
    }

    /// Reads the files that runtimes read, in their order.
    fn read(root: &Path) -> Option<Self> {
        let read = |path: &str| std::fs::read_to_string(root.join(path)).ok();
        let contexts = read("usr/share/containers/selinux/contexts").or_else(|| {
            let config = read("etc/selinux/config")?;
            let policy = setting(&config, "SELINUXTYPE")?;
            read(&format!("etc/selinux/{policy}/contexts/lxc_contexts"))
        })?;
        let mut parts = setting(&contexts, "file")?.split(':');
        Some(Self {
            user: parts.next()?.to_owned(),
            role_and_type: [parts.next()?, parts.next()?].join(":"),
        })
    }

    /// A container's role and type are those of its process, and not of its files. Without a level the runtime picks
    /// one at random, so the label is unknown.
    fn with_options(&self, options: &SELinuxOptions) -> Option<String> {
        let SELinuxOptions {
            user,
            level,
            role: _,
            type_: _,
        } = options;
        let level = level.as_ref().filter(|level| !level.is_empty())?;
        let user = user
            .as_ref()
            .filter(|user| !user.is_empty())
            .unwrap_or(&self.user);
        Some(format!("{user}:{}:{level}", self.role_and_type))
    }
}

/// The value in a line such as `key = "value"`.
fn setting<'a>(text: &'a str, key: &str) -> Option<&'a str> {
    let mut settings = text.lines().filter_map(|line| line.split_once('='));
    let (_, value) = settings.find(|(name, _)| name.trim() == key)?;
    Some(value.trim().trim_matches('"'))
}

/// As upstream's `GetMountSELinuxLabel`, for a persistent file system whose driver has `seLinuxMount`. `volume` is the
/// pod's name for it. `None` means that the runtime relabels it.
pub(super) fn mount_label(
    features: Features,
    file_label: &FileLabel,
    pod: &Pod,
    volume: &str,
    mount_spec: &MountSpec,
) -> Result<Option<String>, Error> {
    let context = pod.pod_spec().security_context.as_ref();
    let is_wanted = match context.and_then(|context| context.se_linux_change_policy.as_deref()) {
        Some("MountOption") => true,
        Some(_) => false,
        None => {
            features.enabled(Gate::SELinuxMount)
                || mount_spec.access_modes == [AccessMode::ReadWriteOncePod]
        }
    };
    if !is_wanted || !features.enabled(Gate::SELinuxMountReadWriteOncePod) {
        return Ok(None);
    }
    let mut labels: BTreeSet<_> = container_options(pod, volume)
        .map(|options| file_label.with_options(options))
        .collect();
    if labels.len() > 1 {
        let labels = Vec::from_iter(
            labels
                .iter()
                .map(|label| label.as_deref().unwrap_or_default()),
        );
        failed_precondition!("multiple SELinux labels found: {labels:?}");
    }
    // The API server does not validate a label, and a quote in it would let a pod add mount options.
    let is_safe = |c: char| c.is_ascii_alphanumeric() || "_:,.-".contains(c);
    match labels.pop_first().flatten() {
        Some(label) if !label.chars().all(is_safe) => {
            failed_precondition!("{label:?} is not a valid SELinux label")
        }
        label => Ok(label),
    }
}

/// The options of each container that mounts the volume and has any. A container's own replace the pod's as a whole.
fn container_options<'a>(
    pod: &'a Pod,
    volume: &'a str,
) -> impl Iterator<Item = &'a SELinuxOptions> {
    let spec = pod.pod_spec();
    let pod_options = spec
        .security_context
        .as_ref()
        .and_then(|context| context.se_linux_options.as_ref());
    let options = move |mounts: &'a Option<Vec<VolumeMount>>,
                        context: &'a Option<SecurityContext>| {
        mounts.iter().flatten().find(|mount| mount.name == volume)?;
        let own = context
            .as_ref()
            .and_then(|context| context.se_linux_options.as_ref());
        own.or(pod_options)
    };
    let ephemeral = spec.ephemeral_containers.iter().flatten();
    let ephemeral = ephemeral.filter_map(move |container| {
        options(&container.volume_mounts, &container.security_context)
    });
    pod.init_and_regular_containers()
        .filter_map(move |container| options(&container.volume_mounts, &container.security_context))
        .chain(ephemeral)
}

#[cfg(test)]
mod tests {
    use component::features::Release;
    use serde_json::{Value, json};

    use super::*;

    const LABEL: &str = "system_u:object_r:container_file_t:s0:c1,c2";

    fn file_label() -> FileLabel {
        FileLabel {
            user: "system_u".into(),
            role_and_type: "object_r:container_file_t".into(),
        }
    }

    /// The label for a pod with this security context, and a container for each of `options`. It is empty for none.
    fn label(
        features: Features,
        mode: &str,
        context: Value,
        options: &[Value],
    ) -> Result<String, String> {
        let container = |options| json!({"volumeMounts": [{"name": "v"}], "securityContext": {"seLinuxOptions": options}});
        let bystander = json!({"securityContext": {"seLinuxOptions": {"level": "s0:c9"}}});
        let containers: Vec<_> = options.iter().map(container).chain([bystander]).collect();
        let pod = json!({"spec": {"securityContext": context, "containers": containers}});
        let mount_spec = MountSpec {
            access_modes: vec![AccessMode::parse(mode)],
            ..MountSpec::default()
        };
        let pod = serde_json::from_value(pod).unwrap();
        let label = mount_label(features, &file_label(), &pod, "v", &mount_spec);
        Ok(label
            .map_err(|error| error.to_string())?
            .unwrap_or_default())
    }

    #[test]
    fn the_release_the_access_mode_and_the_policy_decide() {
        let old = Features::of(Release::V1_34);
        let new = Features::of(Release::V1_37);
        let off = old.with(Gate::SELinuxMountReadWriteOncePod, false);
        for (features, mode, policy, expected) in [
            (old, "ReadWriteOncePod", None, LABEL),
            (old, "ReadWriteOncePod", Some("Recursive"), ""),
            (off, "ReadWriteOncePod", None, ""),
            (old, "ReadWriteOnce", None, ""),
            (old, "ReadWriteOnce", Some("MountOption"), LABEL),
            (new, "ReadWriteMany", None, LABEL),
            (new, "ReadWriteMany", Some("Recursive"), ""),
        ] {
            let context =
                json!({"seLinuxOptions": {"level": "s0:c1,c2"}, "seLinuxChangePolicy": policy});
            let label = label(features, mode, context, &[Value::Null]);
            assert_eq!(label.unwrap(), expected, "{mode} {policy:?}");
        }
    }

    #[test]
    fn the_containers_that_mount_the_volume_must_agree_on_a_valid_level() {
        let of = |options: &[Value]| {
            label(
                Features::of(Release::V1_37),
                "ReadWriteOnce",
                json!({}),
                options,
            )
        };
        let level = |level| json!({"level": level, "type": "container_t"});
        assert_eq!(of(&[level("s0:c1,c2"), Value::Null]).unwrap(), LABEL);
        assert_eq!(
            of(&[json!({"user": "user_u", "level": "s0"})]).unwrap(),
            "user_u:object_r:container_file_t:s0"
        );
        assert_eq!(of(&[Value::Null]).unwrap(), "");
        assert_eq!(of(&[json!({"type": "spc_t"})]).unwrap(), "");
        let clash = of(&[level("s0:c1"), level("s0:c2")]).unwrap_err();
        assert!(
            clash.starts_with("multiple SELinux labels found"),
            "{clash}"
        );
        assert!(of(&[level("s0\",suid,x=\"")]).is_err());
    }

    #[test]
    fn the_file_label_comes_from_the_containers_contexts_or_else_the_policy() {
        let root = tempfile::tempdir().unwrap();
        let write = |path: &str, text: &str| {
            let path = root.path().join(path);
            std::fs::create_dir_all(path.parent().unwrap()).unwrap();
            std::fs::write(path, text).unwrap();
        };
        assert_eq!(FileLabel::read(root.path()), None);
        write(
            "etc/selinux/config",
            "# SELINUXTYPE= can be mls\nSELINUXTYPE=targeted\n",
        );
        write(
            "etc/selinux/targeted/contexts/lxc_contexts",
            "ro_file=\"a:b:c:s0\"\nfile = \"system_u:object_r:container_file_t:s0\"\n",
        );
        assert_eq!(FileLabel::read(root.path()), Some(file_label()));
        write(
            "usr/share/containers/selinux/contexts",
            "file = \"u:r:t:s0\"",
        );
        assert_eq!(FileLabel::read(root.path()).unwrap().user, "u");
    }
}
