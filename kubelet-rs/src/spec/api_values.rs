//! Enums for the phases, reasons and condition types that the Kubernetes API stores as strings.

use k8s_openapi::api::core::v1::{ContainerStatus, PodCondition, PodStatus};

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

            /// Returns `None` for a value that only another component writes.
            pub(crate) fn parse(text: &str) -> Option<Self> {
                match text {
                    $(stringify!($variant) => Some(Self::$variant),)*
                    _ => None,
                }
            }
        }

        impl std::fmt::Display for $name {
            fn fmt(&self, formatter: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
                formatter.write_str(self.as_str())
            }
        }
    };
}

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
    /// The reasons of the events that a pod's task records, or that `explain` looks for.
    EventReason {
        BackOff,
        Created,
        ErrImageNeverPull,
        Failed,
        FailedCreatePodSandBox,
        FailedKillPod,
        FailedMount,
        FailedPostStartHook,
        FailedPreStopHook,
        FailedToRetrieveImagePullSecret,
        FailedUnmount,
        InspectFailed,
        Killing,
        LifecycleHTTPFallback,
        NetworkNotReady,
        PullProgress,
        Pulled,
        Pulling,
        ResizeCompleted,
        ResizeError,
        SandboxChanged,
        Started,
        Unhealthy,
    }
}
