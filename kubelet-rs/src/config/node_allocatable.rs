//! The values of `enforceNodeAllocatable`.

use serde::Deserialize;

const COMPRESSIBLE_SUFFIX: &str = "-compressible";

/// One entry of `enforceNodeAllocatable`: a cgroup whose limits are enforced.
#[derive(Clone, Debug, PartialEq, Eq, Deserialize)]
#[serde(from = "String")]
pub(crate) enum NodeAllocatableEnforcement {
    None,
    Pods,
    /// Accepted, but has no effect.
    PodsCompressible,
    Reserved {
        cgroup: ReservedCgroup,
        /// Limits CPU, but not memory or PIDs.
        is_compressible_only: bool,
    },
    /// Kept so that validation can refuse it by name.
    Unknown(String),
}

/// The cgroup that `systemReservedCgroup` or `kubeReservedCgroup` names.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum ReservedCgroup {
    System,
    Kube,
}

impl From<String> for NodeAllocatableEnforcement {
    fn from(text: String) -> Self {
        let name = text.trim_end_matches(COMPRESSIBLE_SUFFIX);
        let suffix = &text[name.len()..];
        let reserved = |cgroup| Self::Reserved {
            cgroup,
            is_compressible_only: suffix == COMPRESSIBLE_SUFFIX,
        };
        match name {
            "none" => Self::None,
            "pods" if suffix.is_empty() => Self::Pods,
            "pods" => Self::PodsCompressible,
            "system-reserved" => reserved(ReservedCgroup::System),
            "kube-reserved" => reserved(ReservedCgroup::Kube),
            _ => Self::Unknown(text),
        }
    }
}
