//! Feature gates. The node behaves as upstream does with its default gates, except for those in [`HONOURED`].

use std::collections::BTreeMap;

/// The gates that have an effect, and their defaults.
const HONOURED: [(&str, bool); 12] = [
    ("ExecProbeTimeout", true),
    ("GracefulNodeShutdown", true),
    ("GracefulNodeShutdownBasedOnPodPriority", true),
    ("ImageMaximumGCAge", true),
    ("KubeletCrashLoopBackOffMax", false),
    ("KubeletFineGrainedAuthz", true),
    ("KubeletServiceAccountTokenForCredentialProviders", true),
    ("MutableCSINodeAllocatableCount", false),
    ("NodeLogQuery", false),
    ("PreventStaticPodAPIReferences", true),
    ("ReduceDefaultCrashLoopBackOffDecay", false),
    ("RotateKubeletServerCertificate", true),
];

/// The gate values that change isolation or security upstream, and that are not implemented here.
const REFUSED: [(&str, bool); 10] = [
    ("AllAlpha", true),
    ("AllBeta", true),
    ("KubeletEnsureSecretPulledImages", true),
    ("KubeletInUserNamespace", true),
    ("MemoryQoS", true),
    ("QOSReserved", true),
    ("RuntimeClassInImageCriApi", true),
    ("SELinuxMount", true),
    ("ProcMountType", false),
    ("UserNamespacesSupport", false),
];

#[derive(Clone, Debug, Default, serde::Deserialize)]
pub(crate) struct FeatureGates(BTreeMap<String, bool>);

impl FeatureGates {
    pub(crate) fn enabled(&self, name: &str) -> bool {
        self.0
            .get(name)
            .copied()
            .unwrap_or_else(|| HONOURED.contains(&(name, true)))
    }

    /// Whether back-offs after a crash go from one second to a minute, and not from ten seconds to five minutes.
    pub(crate) fn reduces_crash_backoff(&self) -> bool {
        self.enabled("ReduceDefaultCrashLoopBackOffDecay")
    }

    pub(super) fn first_refused(&self) -> Option<(&'static str, bool)> {
        REFUSED
            .into_iter()
            .find(|(name, enabled)| self.0.get(*name) == Some(enabled))
    }

    /// The gates that are set but have no effect.
    pub(super) fn inert(&self) -> impl Iterator<Item = &str> {
        self.0
            .keys()
            .map(String::as_str)
            .filter(|name| !HONOURED.iter().any(|(honoured, _)| honoured == name))
    }
}
