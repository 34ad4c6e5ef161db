//! The CRI security contexts of sandboxes and containers: user, capabilities, profiles and namespaces.

use std::path::Path;

use k8s_openapi::api::core::v1::{
    AppArmorProfile, Container, Pod, PodSecurityContext, SELinuxOptions, SeccompProfile,
    SecurityContext,
};

use super::options::{NodeContext, RunContainerOptions};
use crate::config::Config;
use crate::ids::ContainerId;
use crate::runtime::cri::security_profile::ProfileType;
use crate::runtime::cri::{self, NamespaceMode};
use crate::spec::PodExt;
use crate::spec::pod_fields::{ProcMount, SecurityProfileType, SupplementalGroupsPolicy};

const MASKED_PATHS: [&str; 12] = [
    "/proc/asound",
    "/proc/acpi",
    "/proc/interrupts",
    "/proc/kcore",
    "/proc/keys",
    "/proc/latency_stats",
    "/proc/timer_list",
    "/proc/timer_stats",
    "/proc/sched_debug",
    "/proc/scsi",
    "/sys/firmware",
    "/sys/devices/virtual/powercap",
];
const READ_ONLY_PATHS: [&str; 5] = [
    "/proc/bus",
    "/proc/fs",
    "/proc/irq",
    "/proc/sys",
    "/proc/sysrq-trigger",
];
const ROOT_UID: i64 = 0;
const APPARMOR_ANNOTATION_PREFIX: &str = "container.apparmor.security.beta.kubernetes.io/";

#[derive(Debug, thiserror::Error)]
pub(crate) enum Error {
    #[error("{violation} (pod: \"{pod}\", container: {container})")]
    RunAsNonRoot {
        pod: String,
        container: String,
        violation: NonRootViolation,
    },
    #[error("localhostProfile must be set if the profile's type is Localhost")]
    MissingLocalhostProfile,
    #[error("unknown profile type {0:?}")]
    UnknownProfileType(String),
}

/// Why a container does not satisfy `runAsNonRoot`.
#[derive(Debug, thiserror::Error)]
pub(crate) enum NonRootViolation {
    #[error("container's runAsUser breaks non-root policy")]
    RunAsUserIsRoot,
    #[error("container has runAsNonRoot and image will run as root")]
    ImageUserIsRoot,
    #[error("container has runAsNonRoot and image has an invalid user id {0}")]
    InvalidUid(i64),
    #[error(
        "container has runAsNonRoot and image has non-numeric user ({0}), cannot verify user is non-root"
    )]
    NonNumericUser(String),
}

pub(super) fn sandbox(
    pod: &Pod,
    id_mapping: Option<cri::IdMapping>,
) -> cri::LinuxSandboxSecurityContext {
    let context = pod.pod_spec().security_context.clone().unwrap_or_default();
    let ephemeral = pod
        .pod_spec()
        .ephemeral_containers
        .iter()
        .flatten()
        .map(|container| &container.security_context);
    let mut containers = pod
        .init_and_regular_containers()
        .map(|container| &container.security_context)
        .chain(ephemeral)
        .flatten();
    cri::LinuxSandboxSecurityContext {
        namespace_options: Some(namespace_options(pod, None, id_mapping)),
        selinux_options: context.se_linux_options.clone().map(selinux),
        run_as_user: context.run_as_user.map(int64_value),
        run_as_group: context
            .run_as_group
            .filter(|_| context.run_as_user.is_some())
            .map(int64_value),
        supplemental_groups: groups(&context),
        supplemental_groups_policy: groups_policy(&context),
        privileged: containers.any(|container| container.privileged == Some(true)),
        // Not the pod's own profile, which may forbid system calls that the pause process needs.
        seccomp: Some(profile(ProfileType::RuntimeDefault, String::new())),
        ..Default::default()
    }
}

pub(super) fn container(
    pod: &Pod,
    container: &Container,
    host: NodeContext<'_>,
    options: &RunContainerOptions,
) -> Result<cri::LinuxContainerSecurityContext, Error> {
    let pod_context = pod.pod_spec().security_context.clone().unwrap_or_default();
    let supplemental_groups = [groups(&pod_context), options.volume_gids.clone()].concat();
    let supplemental_groups_policy = groups_policy(&pod_context);
    let PodSecurityContext {
        app_armor_profile: pod_apparmor,
        run_as_group: pod_group,
        run_as_non_root: pod_non_root,
        run_as_user: pod_user,
        se_linux_options: pod_selinux,
        seccomp_profile: pod_seccomp,
        // Read above, or for the sandbox.
        fs_group: _,
        supplemental_groups: _,
        supplemental_groups_policy: _,
        sysctls: _,
        // These concern volumes, which are always relabelled recursively.
        fs_group_change_policy: _,
        se_linux_change_policy: _,
        // Ignored on Linux.
        windows_options: _,
    } = pod_context;
    let SecurityContext {
        allow_privilege_escalation,
        app_armor_profile,
        capabilities,
        privileged,
        proc_mount,
        read_only_root_filesystem,
        run_as_group,
        run_as_non_root,
        run_as_user,
        se_linux_options,
        seccomp_profile,
        windows_options: _,
    } = container.security_context.clone().unwrap_or_default();

    let run_as_user = run_as_user.or(pod_user);
    let user = User::of(run_as_user, &options.image);
    if run_as_non_root.or(pod_non_root) == Some(true) {
        user.verify_non_root(run_as_user.is_some())
            .map_err(|violation| Error::RunAsNonRoot {
                pod: pod.name_with_uid(),
                container: container.name.clone(),
                violation,
            })?;
    }
    let is_masked = proc_mount.as_deref().and_then(ProcMount::parse) != Some(ProcMount::Unmasked);
    let unless_unmasked = |defaults: &[&str], extra: &[String]| {
        let all = defaults
            .iter()
            .map(|path| path.to_string())
            .chain(extra.iter().cloned());
        all.filter(|_| is_masked).collect()
    };
    let apparmor = app_armor_profile
        .or_else(|| apparmor_annotation(pod, &container.name))
        .or(pod_apparmor);
    Ok(cri::LinuxContainerSecurityContext {
        capabilities: capabilities.map(|capabilities| cri::Capability {
            add_capabilities: capabilities.add.unwrap_or_default(),
            drop_capabilities: capabilities.drop.unwrap_or_default(),
        }),
        privileged: privileged == Some(true),
        namespace_options: Some(namespace_options(
            pod,
            options.target_container_id.clone(),
            options.id_mapping,
        )),
        selinux_options: se_linux_options.or(pod_selinux).map(selinux),
        run_as_user: user.uid.map(int64_value),
        run_as_username: user.name,
        run_as_group: run_as_group.or(pod_group).map(int64_value),
        readonly_rootfs: read_only_root_filesystem == Some(true),
        supplemental_groups,
        supplemental_groups_policy,
        no_new_privs: allow_privilege_escalation == Some(false),
        masked_paths: unless_unmasked(&MASKED_PATHS, &host.machine.thermal_paths),
        readonly_paths: unless_unmasked(&READ_ONLY_PATHS, &[]),
        seccomp: Some(seccomp(seccomp_profile.or(pod_seccomp), host.config)?),
        // Deprecated, but older runtimes read only this.
        apparmor_profile: apparmor.as_ref().map(apparmor_name).unwrap_or_default(),
        apparmor: apparmor
            .map(|apparmor| named_profile(&apparmor.type_, apparmor.localhost_profile))
            .transpose()?,
    })
}

/// The user that a container runs as: a UID, or else a name from its image.
struct User {
    uid: Option<i64>,
    name: String,
}

impl User {
    fn of(run_as_user: Option<i64>, image: &cri::Image) -> Self {
        match run_as_user.or(image.uid.map(|uid| uid.value)) {
            None if !image.username.is_empty() => Self {
                uid: None,
                name: image.username.clone(),
            },
            uid => Self {
                uid: Some(uid.unwrap_or(ROOT_UID)),
                name: String::new(),
            },
        }
    }

    /// As upstream's `verifyRunAsNonRoot`.
    fn verify_non_root(&self, has_run_as_user: bool) -> Result<(), NonRootViolation> {
        match self.uid {
            Some(ROOT_UID) if has_run_as_user => Err(NonRootViolation::RunAsUserIsRoot),
            Some(ROOT_UID) => Err(NonRootViolation::ImageUserIsRoot),
            // A larger number wraps around in the runtime, possibly to zero.
            Some(uid) if !(1..=i32::MAX.into()).contains(&uid) => {
                Err(NonRootViolation::InvalidUid(uid))
            }
            Some(_) => Ok(()),
            None => Err(NonRootViolation::NonNumericUser(self.name.clone())),
        }
    }
}

fn namespace_options(
    pod: &Pod,
    target_container_id: Option<ContainerId>,
    id_mapping: Option<cri::IdMapping>,
) -> cri::NamespaceOption {
    let spec = pod.pod_spec();
    let node_or_pod = |on_node: Option<bool>| {
        if on_node == Some(true) {
            NamespaceMode::Node
        } else {
            NamespaceMode::Pod
        }
    };
    let pid = match (spec.host_pid, spec.share_process_namespace) {
        (Some(true), _) => NamespaceMode::Node,
        (_, Some(true)) => NamespaceMode::Pod,
        _ if target_container_id.is_some() => NamespaceMode::Target,
        _ => NamespaceMode::Container,
    };
    let mappings: Vec<_> = id_mapping.into_iter().collect();
    let userns_mode = node_or_pod(Some(id_mapping.is_none()));
    cri::NamespaceOption {
        network: node_or_pod(spec.host_network).into(),
        ipc: node_or_pod(spec.host_ipc).into(),
        pid: pid.into(),
        target_id: target_container_id
            .filter(|_| pid == NamespaceMode::Target)
            .unwrap_or_default()
            .to_string(),
        userns_options: Some(cri::UserNamespace {
            mode: userns_mode.into(),
            uids: mappings.clone(),
            gids: mappings,
        }),
    }
}

fn seccomp(
    requested: Option<SeccompProfile>,
    config: &Config,
) -> Result<cri::SecurityProfile, Error> {
    let Some(SeccompProfile {
        type_,
        localhost_profile,
    }) = requested
    else {
        return Ok(profile(
            if config.seccomp_default {
                ProfileType::RuntimeDefault
            } else {
                ProfileType::Unconfined
            },
            String::new(),
        ));
    };
    let path = |name: String| {
        Path::new(&config.root_dir)
            .join("seccomp")
            .join(name)
            .display()
            .to_string()
    };
    named_profile(
        &type_,
        localhost_profile.filter(|name| !name.is_empty()).map(path),
    )
}

/// The profile's name in the form of the deprecated AppArmor annotation.
fn apparmor_name(profile: &AppArmorProfile) -> String {
    match SecurityProfileType::parse(&profile.type_) {
        Some(SecurityProfileType::RuntimeDefault) => "runtime/default".to_owned(),
        Some(SecurityProfileType::Unconfined) => "unconfined".to_owned(),
        _ => format!(
            "localhost/{}",
            profile.localhost_profile.as_deref().unwrap_or_default()
        ),
    }
}

fn apparmor_annotation(pod: &Pod, container: &str) -> Option<AppArmorProfile> {
    let (profile_type, name) =
        match pod.annotation(&format!("{APPARMOR_ANNOTATION_PREFIX}{container}"))? {
            "runtime/default" => (SecurityProfileType::RuntimeDefault, None),
            "unconfined" => (SecurityProfileType::Unconfined, None),
            other => (
                SecurityProfileType::Localhost,
                Some(other.strip_prefix("localhost/")?.to_owned()),
            ),
        };
    Some(AppArmorProfile {
        type_: profile_type.to_string(),
        localhost_profile: name,
    })
}

/// Translates a seccomp or AppArmor profile.
fn named_profile(kind: &str, reference: Option<String>) -> Result<cri::SecurityProfile, Error> {
    match (
        SecurityProfileType::parse(kind),
        reference.filter(|name| !name.is_empty()),
    ) {
        (Some(SecurityProfileType::Localhost), None) => Err(Error::MissingLocalhostProfile),
        (Some(SecurityProfileType::Localhost), Some(reference)) => {
            Ok(profile(ProfileType::Localhost, reference))
        }
        (Some(SecurityProfileType::RuntimeDefault), _) => {
            Ok(profile(ProfileType::RuntimeDefault, String::new()))
        }
        (Some(SecurityProfileType::Unconfined), _) => {
            Ok(profile(ProfileType::Unconfined, String::new()))
        }
        (None, _) => Err(Error::UnknownProfileType(kind.to_owned())),
    }
}

fn profile(kind: ProfileType, localhost_ref: String) -> cri::SecurityProfile {
    cri::SecurityProfile {
        profile_type: kind.into(),
        localhost_ref,
    }
}

fn selinux(
    SELinuxOptions {
        level,
        role,
        type_,
        user,
    }: SELinuxOptions,
) -> cri::SeLinuxOption {
    cri::SeLinuxOption {
        user: user.unwrap_or_default(),
        role: role.unwrap_or_default(),
        r#type: type_.unwrap_or_default(),
        level: level.unwrap_or_default(),
    }
}

fn groups(context: &PodSecurityContext) -> Vec<i64> {
    context
        .fs_group
        .into_iter()
        .chain(context.supplemental_groups.iter().flatten().copied())
        .collect()
}

fn groups_policy(context: &PodSecurityContext) -> i32 {
    let policy = match SupplementalGroupsPolicy::of(context) {
        Some(SupplementalGroupsPolicy::Strict) => cri::SupplementalGroupsPolicy::Strict,
        Some(SupplementalGroupsPolicy::Merge) | None => cri::SupplementalGroupsPolicy::Merge,
    };
    policy.into()
}

fn int64_value(value: i64) -> cri::Int64Value {
    cri::Int64Value { value }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// A runtime may take an empty name for no profile at all.
    #[test]
    fn a_localhost_profile_must_have_a_name() {
        let nameless = SeccompProfile {
            type_: "Localhost".into(),
            localhost_profile: Some(String::new()),
        };
        assert!(seccomp(Some(nameless), &Config::for_test(&[])).is_err());
        assert!(named_profile("Localhost", Some(String::new())).is_err());
    }

    #[test]
    fn run_as_non_root_requires_a_numeric_user_other_than_root() {
        let image = |uid: Option<i64>, name: &str| cri::Image {
            uid: uid.map(int64_value),
            username: name.into(),
            ..Default::default()
        };
        let cases = [
            (None, image(None, ""), Some("will run as root")),
            (None, image(None, "app"), Some("non-numeric user (app)")),
            (None, image(Some(1 << 32), ""), Some("invalid user id")),
            (
                Some(0),
                image(Some(1000), ""),
                Some("breaks non-root policy"),
            ),
            (Some(1000), image(None, "root"), None),
            (None, image(Some(1000), ""), None),
        ];
        for (run_as_user, image, expected) in cases {
            let refusal = User::of(run_as_user, &image)
                .verify_non_root(run_as_user.is_some())
                .err()
                .map(|violation| violation.to_string());
            assert_eq!(refusal.is_some(), expected.is_some());
            assert!(
                refusal
                    .unwrap_or_default()
                    .contains(expected.unwrap_or_default())
            );
        }
    }
}
