//! The feature gates that have an effect on either daemon, and the stage of each in each release.

use std::fmt;

use super::release::Release;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Stage {
    /// Upstream has no such gate yet. It is off, but may be turned on by name.
    Absent,
    Alpha,
    /// Beta, and off by default.
    BetaOff,
    Beta,
    /// GA, but it can still be turned off.
    Stable,
    /// GA, and always on.
    Locked,
}

impl Stage {
    pub fn is_on_by_default(self) -> bool {
        matches!(self, Self::Beta | Self::Stable | Self::Locked)
    }
}

macro_rules! gates {
    ($($gate:ident: $($stage:ident)+;)*) => {
        /// Each is spelled as in `--feature-gates`.
        #[derive(Clone, Copy, Debug, PartialEq, Eq)]
        pub enum Gate {
            $($gate,)*
        }

        impl Gate {
            pub const ALL: &[Self] = &[$(Self::$gate,)*];

            pub fn name(self) -> &'static str {
                match self {
                    $(Self::$gate => stringify!($gate),)*
                }
            }

            pub fn stage(self, release: Release) -> Stage {
                let stages: [Stage; Release::ALL.len()] = match self {
                    $(Self::$gate => [$(Stage::$stage),+],)*
                };
                stages[release as usize]
            }
        }
    };
}

gates! {
    //                                                 1.34    1.35    1.36    1.37
    AllowServiceExternalIPs:                           Stable  Stable  Stable  Stable;
    ClusterTrustBundleProjection:                      BetaOff BetaOff BetaOff Stable;
    ComponentFlagz:                                    Alpha   Alpha   Beta    Beta;
    ComponentStatusz:                                  Alpha   Alpha   Beta    Beta;
    ContainerCheckpoint:                               Beta    Beta    Beta    Beta;
    ContainerRestartRules:                             Alpha   Beta    Beta    Beta;
    DRAExtendedResource:                               Alpha   Alpha   Beta    Locked;
    DefaultPodSysctls:                                 Absent  Absent  Absent  Alpha;
    DisableCPUQuotaWithExclusiveCPUs:                  Beta    Beta    Beta    Locked;
    EnvFiles:                                          Alpha   Beta    Beta    Beta;
    ExecProbeTimeout:                                  Stable  Locked  Locked  Locked;
    ExtendWebSocketsToKubelet:                         Absent  Absent  Beta    Beta;
    GracefulNodeShutdown:                              Beta    Beta    Beta    Beta;
    GracefulNodeShutdownBasedOnPodPriority:            Beta    Beta    Beta    Beta;
    HostnameOverride:                                  Alpha   Beta    Beta    Locked;
    HugepageAwareEviction:                             Absent  Absent  Absent  Beta;
    ImageMaximumGCAge:                                 Beta    Locked  Locked  Locked;
    ImageVolume:                                       BetaOff Beta    Locked  Locked;
    InPlacePodLevelResourcesVerticalScaling:           Absent  Alpha   Beta    Beta;
    InPlacePodVerticalScalingInitContainers:           Absent  Absent  Beta    Locked;
    KubeProxyIPVS:                                     Stable  Stable  Stable  Stable;
    KubeletCrashLoopBackOffMax:                        Alpha   Beta    Beta    Beta;
    KubeletEnsureSecretPulledImages:                   Alpha   Beta    Beta    Beta;
    KubeletFineGrainedAuthz:                           Beta    Beta    Locked  Locked;
    KubeletInUserNamespace:                            Alpha   Alpha   Alpha   Beta;
    KubeletServiceAccountTokenForCredentialProviders:  Beta    Beta    Beta    Beta;
    MemoryQoS:                                         Alpha   Alpha   Alpha   Beta;
    MutableCSINodeAllocatableCount:                    BetaOff Beta    Locked  Locked;
    NodeDeclaredFeatures:                              Absent  Alpha   Beta    Locked;
    NodeLogQuery:                                      BetaOff BetaOff Locked  Locked;
    PodCertificateRequest:                             Alpha   BetaOff BetaOff Stable;
    PodsAPI:                                           Absent  Absent  Alpha   Beta;
    PreferSameTrafficDistribution:                     Beta    Locked  Locked  Locked;
    PreventStaticPodAPIReferences:                     Beta    Beta    Beta    Beta;
    QOSReserved:                                       Alpha   Alpha   Alpha   Alpha;
    ReduceDefaultCrashLoopBackOffDecay:                Alpha   Alpha   Alpha   Alpha;
    ResourceHealthStatus:                              Alpha   Alpha   Beta    Beta;
    ResourceHealthStatusMessage:                       Absent  Absent  Beta    Beta;
    RestartAllContainersOnContainerExits:              Absent  Alpha   Beta    Beta;
    RotateKubeletServerCertificate:                    Beta    Beta    Beta    Beta;
    RuntimeClassInImageCriApi:                         Alpha   Alpha   Alpha   Alpha;
    SELinuxChangePolicy:                               Beta    Beta    Locked  Locked;
    SELinuxMount:                                      BetaOff BetaOff BetaOff Stable;
    SELinuxMountReadWriteOncePod:                      Beta    Beta    Locked  Locked;
    UserNamespacesSupport:                             Beta    Beta    Locked  Locked;
}

impl Gate {
    pub fn named(name: &str) -> Option<Self> {
        Self::ALL.iter().copied().find(|gate| gate.name() == name)
    }
}

impl fmt::Display for Gate {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(self.name())
    }
}
