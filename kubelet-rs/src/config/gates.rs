//! Feature gates. The node behaves as upstream does with its default gates, but for the few that are named here.

use std::collections::BTreeMap;

/// The gates that have an effect, and their defaults.
const HONOURED: [(&str, bool); 6] = [
    ("GracefulNodeShutdown", true),
    ("GracefulNodeShutdownBasedOnPodPriority", true),
    ("ImageMaximumGCAge", true),
    ("KubeletCrashLoopBackOffMax", false),
    ("KubeletFineGrainedAuthz", true),
    ("RotateKubeletServerCertificate", true),
];

/// The positions that change isolation or security upstream, and that are not built.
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
pub(crate) struct Gates(BTreeMap<String, bool>);

impl Gates {
    pub(crate) fn enabled(&self, name: &str) -> bool {
        self.0
            .get(name)
            .copied()
            .unwrap_or_else(|| HONOURED.contains(&(name, true)))
    }

    pub(super) fn refused(&self) -> Option<(&'static str, bool)> {
        REFUSED
            .into_iter()
            .find(|(name, position)| self.0.get(*name) == Some(position))
    }

    pub(super) fn inert(&self) -> impl Iterator<Item = &str> {
        self.0
            .keys()
            .map(String::as_str)
            .filter(|name| !HONOURED.iter().any(|(honoured, _)| honoured == name))
    }
}
