//! Enums for the phases, reasons and condition types that the Kubernetes API stores as strings.

use k8s_openapi::api::core::v1::{ContainerStatus, PersistentVolumeClaim, PodCondition, PodStatus};

pub(crate) trait StringEnum {
    /// The API's strings, in the order of the variants.
    const NAMES: &[&str];
}

/// Declares an enum whose variants are named exactly as the API's strings.
macro_rules! string_enum {
    ($(#[$doc:meta])* $name:ident { $($variant:ident,)* }) => {
        $(#[$doc])*
        #[derive(Clone, Copy, Debug, PartialEq, Eq)]
        pub(crate) enum $name {
            $($variant,)*
        }

        impl $name {
            pub(crate) fn as_str(self) -> &'static str {
                match self {
                    $(Self::$variant => stringify!($variant),)*
                }
            }

            /// Returns `None` for a value that is not listed.
            pub(crate) fn parse(text: &str) -> Option<Self> {
                match text {
                    $(stringify!($variant) => Some(Self::$variant),)*
                    _ => None,
                }
            }
        }

        impl $crate::spec::api_values::StringEnum for $name {
            const NAMES: &[&str] = &[$(stringify!($variant),)*];
        }

        impl std::fmt::Display for $name {
            fn fmt(&self, formatter: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
                formatter.write_str(self.as_str())
            }
        }
    };
}
pub(super) use string_enum;

string_enum! {
    /// A pod's `status.phase`.
    PodPhase {
        Pending,
        Running,
        Succeeded,
        Failed,
    }
}

impl PodPhase {
    pub(crate) fn of(status: &PodStatus) -> Option<Self> {
        Self::parse(status.phase.as_deref()?)
    }

    pub(crate) fn is_terminal(self) -> bool {
        matches!(self, Self::Succeeded | Self::Failed)
    }
}

string_enum! {
    /// A container's `state.waiting.reason`.
    WaitingReason {
        ContainerCreating,
        PodInitializing,
        CrashLoopBackOff,
        ImagePullBackOff,
        ErrImagePull,
        RegistryUnavailable,
        SignatureValidationFailed,
        InvalidImageName,
        ImageInspectError,
        ErrImageNeverPull,
        CreateContainerConfigError,
        CreateContainerError,
        RunContainerError,
    }
}

impl WaitingReason {
    /// The reasons of a pull that was tried and failed. They are followed by `ImagePullBackOff`.
    pub(crate) const PULL_FAILURES: [Self; 3] = [
        Self::ErrImagePull,
        Self::RegistryUnavailable,
        Self::SignatureValidationFailed,
    ];

    pub(crate) fn of(status: &ContainerStatus) -> Option<Self> {
        let waiting = status.state.as_ref()?.waiting.as_ref()?;
        Self::parse(waiting.reason.as_deref()?)
    }

    pub(crate) fn is_pull_failure(self) -> bool {
        Self::PULL_FAILURES.contains(&self)
    }

    pub(crate) fn is_image_error(self) -> bool {
        self.is_pull_failure()
            || matches!(
                self,
                Self::InvalidImageName | Self::ImageInspectError | Self::ErrImageNeverPull
            )
    }
}

string_enum! {
    /// The values of a container's `state.terminated.reason` that the kubelet acts on.
    TerminatedReason {
        Completed,
        OOMKilled,
        ContainerStatusUnknown,
    }
}

string_enum! {
    /// The types of the pod conditions that the kubelet owns.
    ConditionType {
        DisruptionTarget,
        PodResizePending,
        PodResizeInProgress,
        PodReadyToStartContainers,
        Initialized,
        Ready,
        ContainersReady,
        PodScheduled,
        AllContainersRestarting,
    }
}

impl ConditionType {
    pub(crate) fn is_about_resize(self) -> bool {
        matches!(self, Self::PodResizePending | Self::PodResizeInProgress)
    }

    pub(crate) fn find_in(self, status: &PodStatus) -> Option<&PodCondition> {
        let mut conditions = status.conditions.iter().flatten();
        conditions.find(|condition| Self::parse(&condition.type_) == Some(self))
    }
}

string_enum! {
    /// The `status` of a pod's or a Node's condition.
    ConditionStatus {
        True,
        False,
    }
}

impl ConditionStatus {
    pub(crate) fn is_true(status: &str) -> bool {
        Self::parse(status) == Some(Self::True)
    }
}

impl From<bool> for ConditionStatus {
    fn from(holds: bool) -> Self {
        if holds { Self::True } else { Self::False }
    }
}

string_enum! {
    /// A PersistentVolumeClaim's `status.phase`.
    ClaimPhase {
        Pending,
        Bound,
        Lost,
    }
}

impl ClaimPhase {
    pub(crate) fn of(claim: &PersistentVolumeClaim) -> Option<Self> {
        Self::parse(claim.status.as_ref()?.phase.as_deref()?)
    }
}

string_enum! {
    /// The reasons of the events that the kubelet records, except for a [`RejectionReason`].
    EventReason {
        BackOff,
        BinaryEnvironmentValue,
        CSITopologyConflict,
        CertificateExpired,
        CertificateOverdueForRefresh,
        CheckLimitsForResolvConf,
        Created,
        DNSConfigForming,
        DeadlineExceeded,
        Denied,
        ErrImageNeverPull,
        Evicted,
        EvictionThresholdMet,
        Failed,
        FailedAttachVolume,
        FailedCreatePodSandBox,
        FailedKillPod,
        FailedMapVolume,
        FailedMount,
        FailedPostStartHook,
        FailedPreStopHook,
        FailedPrepareDynamicResources,
        FailedToRetrieveImagePullSecret,
        FailedUnmount,
        FailedUnprepareDynamicResources,
        FileSystemResizeSuccessful,
        FreeDiskSpaceFailed,
        ImageGCFailed,
        InspectFailed,
        Killing,
        LifecycleHTTPFallback,
        MissingClusterDNS,
        NetworkNotReady,
        NodeHasDiskPressure,
        NodeHasInsufficientMemory,
        NodeHasInsufficientPID,
        NodeHasNoDiskPressure,
        NodeHasSufficientMemory,
        NodeHasSufficientPID,
        NodeNotReady,
        NodeNotSchedulable,
        NodeReady,
        NodeSchedulable,
        OOMKilled,
        Preempting,
        VolumeAttachmentLimitExceeded,
        ProbeWarning,
        PullProgress,
        Pulled,
        Pulling,
        Rebooted,
        ResizeCompleted,
        ResizeDeferred,
        ResizeError,
        ResizeInfeasible,
        ResizeStarted,
        SandboxChanged,
        Shutdown,
        Started,
        Starting,
        SuccessfulMountVolume,
        Terminated,
        Unhealthy,
        UnknownField,
        UnsupportedField,
        VolumeResizeFailed,
        WaitingForNode,
        WaitingForPod,
        WaitingForRuntime,
    }
}

string_enum! {
    /// The reasons of the Node conditions that the kubelet owns.
    NodeConditionReason {
        KubeletHasInsufficientMemory,
        KubeletHasSufficientMemory,
        KubeletHasDiskPressure,
        KubeletHasNoDiskPressure,
        KubeletHasInsufficientPID,
        KubeletHasSufficientPID,
        KubeletReady,
        KubeletNotReady,
    }
}

impl NodeConditionReason {
    /// The reason of the event that announces a change to this condition.
    pub(crate) fn event_reason(self) -> EventReason {
        match self {
            Self::KubeletHasInsufficientMemory => EventReason::NodeHasInsufficientMemory,
            Self::KubeletHasSufficientMemory => EventReason::NodeHasSufficientMemory,
            Self::KubeletHasDiskPressure => EventReason::NodeHasDiskPressure,
            Self::KubeletHasNoDiskPressure => EventReason::NodeHasNoDiskPressure,
            Self::KubeletHasInsufficientPID => EventReason::NodeHasInsufficientPID,
            Self::KubeletHasSufficientPID => EventReason::NodeHasSufficientPID,
            Self::KubeletReady => EventReason::NodeReady,
            Self::KubeletNotReady => EventReason::NodeNotReady,
        }
    }
}

/// Why admission refuses a pod or a resize.
#[derive(Clone, Debug, PartialEq)]
pub(crate) enum RejectionReason {
    AppArmor,
    Deferred,
    Evicted,
    Infeasible,
    NodeAffinity,
    NodePorts,
    NodeShutdown,
    PodOSNotSupported,
    PodOSSelectorNodeLabelDoesNotMatch,
    SmtAlignmentError,
    SupplementalGroupsPolicyNotSupported,
    SysctlForbidden,
    TaintToleration,
    TopologyAffinityError,
    UnexpectedAdmissionError,
    /// Holds the name of the resource, which ends the reason, as in `OutOfcpu`.
    OutOf(String),
}

impl std::fmt::Display for RejectionReason {
    fn fmt(&self, formatter: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        formatter.write_str(match self {
            Self::AppArmor => "AppArmor",
            Self::Deferred => "Deferred",
            Self::Evicted => "Evicted",
            Self::Infeasible => "Infeasible",
            Self::NodeAffinity => "NodeAffinity",
            Self::NodePorts => "NodePorts",
            Self::NodeShutdown => "NodeShutdown",
            Self::PodOSNotSupported => "PodOSNotSupported",
            Self::PodOSSelectorNodeLabelDoesNotMatch => "PodOSSelectorNodeLabelDoesNotMatch",
            Self::SmtAlignmentError => "SMTAlignmentError",
            Self::SupplementalGroupsPolicyNotSupported => "SupplementalGroupsPolicyNotSupported",
            Self::SysctlForbidden => "SysctlForbidden",
            Self::TaintToleration => "TaintToleration",
            Self::TopologyAffinityError => "TopologyAffinityError",
            Self::UnexpectedAdmissionError => "UnexpectedAdmissionError",
            Self::OutOf(resource) => return write!(formatter, "OutOf{resource}"),
        })
    }
}
