//! Enums for the policies and modes that a pod, its volumes and the Node's taints give as strings.

use k8s_openapi::api::core::v1::{Container, PodSecurityContext, PodSpec, VolumeMount};

use super::api_values::string_enum;

/// Of a container and of an image volume.
pub(crate) const PULL_POLICIES: &[&str] = &["Always", "IfNotPresent", "Never"];

string_enum! {
    /// The `restartPolicy` of a pod or a container.
    RestartPolicy {
        Always,
        OnFailure,
        Never,
    }
}

impl RestartPolicy {
    pub(crate) fn of_pod(spec: &PodSpec) -> Self {
        let policy = spec.restart_policy.as_deref().and_then(Self::parse);
        policy.unwrap_or(Self::Always)
    }

    pub(crate) fn of_container(container: &Container) -> Option<Self> {
        Self::parse(container.restart_policy.as_deref()?)
    }
}

string_enum! {
    /// The `action` of one of a container's `restartPolicyRules`.
    RestartAction {
        Restart,
        RestartAllContainers,
    }
}

string_enum! {
    /// The `exitCodes.operator` of such a rule.
    ExitCodesOperator {
        In,
        NotIn,
    }
}

string_enum! {
    /// A container's `resizePolicy[].restartPolicy`.
    ResizeRestartPolicy {
        NotRequired,
        RestartContainer,
    }
}

string_enum! {
    /// A pod's `dnsPolicy`.
    DnsPolicy {
        ClusterFirst,
        ClusterFirstWithHostNet,
        Default,
        None,
    }
}

impl DnsPolicy {
    /// Returns `None` for an unknown policy.
    pub(crate) fn of(spec: &PodSpec) -> Option<Self> {
        spec.dns_policy
            .as_deref()
            .map_or(Some(Self::ClusterFirst), Self::parse)
    }
}

string_enum! {
    /// A container's `terminationMessagePolicy`.
    TerminationMessagePolicy {
        File,
        FallbackToLogsOnError,
    }
}

string_enum! {
    /// A volume mount's `mountPropagation`.
    MountPropagation {
        None,
        HostToContainer,
        Bidirectional,
    }
}

impl MountPropagation {
    /// The error is the text of an unknown mode.
    pub(crate) fn of(mount: &VolumeMount) -> Result<Self, &str> {
        match mount.mount_propagation.as_deref() {
            Some(text) => Self::parse(text).ok_or(text),
            None => Ok(Self::None),
        }
    }
}

string_enum! {
    /// A volume mount's `recursiveReadOnly`.
    RecursiveReadOnly {
        Disabled,
        IfPossible,
        Enabled,
    }
}

impl RecursiveReadOnly {
    pub(crate) fn of(mount: &VolumeMount) -> Self {
        let mode = mount.recursive_read_only.as_deref().and_then(Self::parse);
        mode.unwrap_or(Self::Disabled)
    }
}

string_enum! {
    /// A PersistentVolume's `volumeMode`.
    VolumeMode {
        Filesystem,
        Block,
    }
}

string_enum! {
    /// A pod's `fsGroupChangePolicy`.
    FsGroupChangePolicy {
        Always,
        OnRootMismatch,
    }
}

impl FsGroupChangePolicy {
    pub(crate) fn of(context: &PodSecurityContext) -> Option<Self> {
        Self::parse(context.fs_group_change_policy.as_deref()?)
    }
}

string_enum! {
    /// A pod's `supplementalGroupsPolicy`.
    SupplementalGroupsPolicy {
        Merge,
        Strict,
    }
}

impl SupplementalGroupsPolicy {
    pub(crate) fn of(context: &PodSecurityContext) -> Option<Self> {
        Self::parse(context.supplemental_groups_policy.as_deref()?)
    }
}

string_enum! {
    /// The `type` of a seccomp or AppArmor profile.
    SecurityProfileType {
        RuntimeDefault,
        Unconfined,
        Localhost,
    }
}

string_enum! {
    /// A container's `procMount`.
    ProcMount {
        Default,
        Unmasked,
    }
}

string_enum! {
    /// The `scheme` of an `httpGet` probe or hook.
    #[expect(clippy::upper_case_acronyms, reason = "spelled as in the API")]
    UriScheme {
        HTTP,
        HTTPS,
    }
}

string_enum! {
    /// A taint's `effect`.
    TaintEffect {
        NoSchedule,
        PreferNoSchedule,
        NoExecute,
    }
}

string_enum! {
    /// A toleration's `operator`.
    TolerationOperator {
        Equal,
        Exists,
        Lt,
        Gt,
    }
}
