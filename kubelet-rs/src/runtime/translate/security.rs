//! Who a container runs as, what it may do, and which namespaces it shares.

use std::path::Path;

use k8s_openapi::api::core::v1::{
    AppArmorProfile, Container, Pod, PodSecurityContext, SELinuxOptions, SeccompProfile,
    SecurityContext,
};

use super::{Host, Run};
use crate::config::Config;
use crate::runtime::cri::security_profile::ProfileType;
use crate::runtime::cri::{self, NamespaceMode};
use crate::spec::PodExt;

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
const APPARMOR_ANNOTATION: &str = "container.apparmor.security.beta.kubernetes.io/";

pub(super) fn sandbox(
    pod: &Pod,
    user_ids: Option<cri::IdMapping>,
) -> cri::LinuxSandboxSecurityContext {
    let context = pod.pod_spec().security_context.clone().unwrap_or_default();
    let ephemeral = pod
        .pod_spec()
        .ephemeral_containers
        .iter()
        .flatten()
        .map(|container| &container.security_context);
    let mut containers = pod
        .declared_containers()
        .map(|container| &container.security_context)
        .chain(ephemeral)
        .flatten();
    cri::LinuxSandboxSecurityContext {
        namespace_options: Some(namespaces(pod, None, user_ids)),
        selinux_options: context.se_linux_options.clone().map(selinux),
        run_as_user: context.run_as_user.map(id),
        run_as_group: context
            .run_as_group
            .filter(|_| context.run_as_user.is_some())
            .map(id),
        supplemental_groups: groups(&context),
        supplemental_groups_policy: groups_policy(&context),
        privileged: containers.any(|container| container.privileged == Some(true)),
        // A pod's own profile need not allow what the pause process does.
        seccomp: Some(profile(ProfileType::RuntimeDefault, String::new())),
        ..Default::default()
    }
}

pub(super) fn container(
    pod: &Pod,
    container: &Container,
    host: Host<'_>,
    run: &Run,
) -> Result<cri::LinuxContainerSecurityContext, String> {
    let shared = pod.pod_spec().security_context.clone().unwrap_or_default();
    let (supplemental_groups, supplemental_groups_policy) = (
        [groups(&shared), run.volume_groups.clone()].concat(),
        groups_policy(&shared),
    );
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
        // The volumes', which are always relabelled recursively.
        fs_group_change_policy: _,
        se_linux_change_policy: _,
        // Linux has no use for it.
        windows_options: _,
    } = shared;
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

    let user = User::of(run_as_user.or(pod_user), &run.image);
    if run_as_non_root.or(pod_non_root) == Some(true) {
        user.check_not_root(run_as_user.or(pod_user).is_some(), pod, &container.name)?;
    }
    let is_masked = proc_mount.as_deref() != Some("Unmasked");
    let paths = |fixed: &[&str], found: &[String]| {
        let all = fixed
            .iter()
            .map(|path| path.to_string())
            .chain(found.iter().cloned());
        all.filter(|_| is_masked).collect()
    };
    let apparmor = app_armor_profile
        .or_else(|| apparmor_annotation(pod, &container.name))
        .or(pod_apparmor);
    Ok(cri::LinuxContainerSecurityContext {
        capabilities: capabilities.map(|capabilities| cri::Capability {
            add_capabilities: capabilities.add.unwrap_or_default(),
            drop_capabilities: capabilities.drop.unwrap_or_default(),
            add_ambient_capabilities: Vec::new(),
        }),
        privileged: privileged == Some(true),
        namespace_options: Some(namespaces(pod, run.target_id.clone(), run.user_ids)),
        selinux_options: se_linux_options.or(pod_selinux).map(selinux),
        run_as_user: user.id.map(id),
        run_as_username: user.name,
        run_as_group: run_as_group.or(pod_group).map(id),
        readonly_rootfs: read_only_root_filesystem == Some(true),
        supplemental_groups,
        supplemental_groups_policy,
        no_new_privs: allow_privilege_escalation == Some(false),
        masked_paths: paths(&MASKED_PATHS, &host.machine.thermal_paths),
        readonly_paths: paths(&READ_ONLY_PATHS, &[]),
        seccomp: Some(seccomp(seccomp_profile.or(pod_seccomp), host.config)?),
        #[expect(deprecated, reason = "older runtimes read only this")]
        apparmor_profile: apparmor.as_ref().map(apparmor_name).unwrap_or_default(),
        apparmor: apparmor
            .map(|given| named_profile(&given.type_, given.localhost_profile))
            .transpose()?,
        ..Default::default()
    })
}

struct User {
    id: Option<i64>,
    name: String,
}

impl User {
    fn of(given: Option<i64>, image: &cri::Image) -> Self {
        match given.or(image.uid.map(|uid| uid.value)) {
            None if !image.username.is_empty() => Self {
                id: None,
                name: image.username.clone(),
            },
            id => Self {
                id: Some(id.unwrap_or(0)),
                name: String::new(),
            },
        }
    }

    fn check_not_root(&self, is_given: bool, pod: &Pod, container: &str) -> Result<(), String> {
        let problem = match self.id {
            Some(0) if is_given => "container's runAsUser breaks non-root policy".to_owned(),
            Some(0) => "container has runAsNonRoot and image will run as root".to_owned(),
            // A larger number wraps around in the runtime, possibly to zero.
            Some(id) if !(1..=i32::MAX.into()).contains(&id) => {
                format!("container has runAsNonRoot and image has an invalid user id {id}")
            }
            Some(_) => return Ok(()),
            None => format!(
                "container has runAsNonRoot and image has non-numeric user ({}), cannot verify user is non-root",
                self.name
            ),
        };
        Err(format!(
            "{problem} (pod: \"{}\", container: {container})",
            pod.log_name()
        ))
    }
}

fn namespaces(
    pod: &Pod,
    target_id: Option<String>,
    user_ids: Option<cri::IdMapping>,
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
        _ if target_id.is_some() => NamespaceMode::Target,
        _ => NamespaceMode::Container,
    };
    let mappings: Vec<_> = user_ids.into_iter().collect();
    let users = node_or_pod(Some(user_ids.is_none()));
    cri::NamespaceOption {
        network: node_or_pod(spec.host_network).into(),
        ipc: node_or_pod(spec.host_ipc).into(),
        pid: pid.into(),
        target_id: target_id
            .filter(|_| pid == NamespaceMode::Target)
            .unwrap_or_default(),
        userns_options: Some(cri::UserNamespace {
            mode: users.into(),
            uids: mappings.clone(),
            gids: mappings,
        }),
    }
}

fn seccomp(given: Option<SeccompProfile>, config: &Config) -> Result<cri::SecurityProfile, String> {
    let Some(SeccompProfile {
        type_,
        localhost_profile,
    }) = given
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

/// As the annotation spells it.
fn apparmor_name(profile: &AppArmorProfile) -> String {
    match profile.type_.as_str() {
        "RuntimeDefault" => "runtime/default".to_owned(),
        "Unconfined" => "unconfined".to_owned(),
        _ => format!(
            "localhost/{}",
            profile.localhost_profile.as_deref().unwrap_or_default()
        ),
    }
}

fn apparmor_annotation(pod: &Pod, container: &str) -> Option<AppArmorProfile> {
    let (kind, name) = match pod.annotation(&format!("{APPARMOR_ANNOTATION}{container}"))? {
        "runtime/default" => ("RuntimeDefault", None),
        "unconfined" => ("Unconfined", None),
        other => (
            "Localhost",
            Some(other.strip_prefix("localhost/")?.to_owned()),
        ),
    };
    Some(AppArmorProfile {
        type_: kind.to_owned(),
        localhost_profile: name,
    })
}

fn named_profile(kind: &str, reference: Option<String>) -> Result<cri::SecurityProfile, String> {
    match (
        ProfileType::from_str_name(kind),
        reference.filter(|name| !name.is_empty()),
    ) {
        (Some(ProfileType::Localhost), None) => {
            Err("localhostProfile must be set if the profile's type is Localhost".to_owned())
        }
        (Some(ProfileType::Localhost), Some(reference)) => {
            Ok(profile(ProfileType::Localhost, reference))
        }
        (Some(kind), _) => Ok(profile(kind, String::new())),
        (None, _) => Err(format!("unknown profile type {kind:?}")),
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
    let [level, role, r#type, user] = [level, role, type_, user].map(Option::unwrap_or_default);
    cri::SeLinuxOption {
        user,
        role,
        r#type,
        level,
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
    context
        .supplemental_groups_policy
        .as_deref()
        .and_then(cri::SupplementalGroupsPolicy::from_str_name)
        .unwrap_or_default()
        .into()
}

fn id(value: i64) -> cri::Int64Value {
    cri::Int64Value { value }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// A runtime may take an empty name for no profile at all.
    #[test]
    fn a_local_profile_must_have_a_name() {
        let nameless = SeccompProfile {
            type_: "Localhost".into(),
            localhost_profile: Some(String::new()),
        };
        assert!(seccomp(Some(nameless), &Config::for_test(&[])).is_err());
        assert!(named_profile("Localhost", Some(String::new())).is_err());
    }

    #[test]
    fn only_a_numeric_user_other_than_root_is_known_not_to_be_root() {
        let image = |uid: Option<i64>, name: &str| cri::Image {
            uid: uid.map(id),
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
        for (given, image, expected) in cases {
            let refusal = User::of(given, &image)
                .check_not_root(given.is_some(), &Pod::default(), "app")
                .err();
            assert_eq!(refusal.is_some(), expected.is_some());
            assert!(
                refusal
                    .unwrap_or_default()
                    .contains(expected.unwrap_or_default())
            );
        }
    }
}
