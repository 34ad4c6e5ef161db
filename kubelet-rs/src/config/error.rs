//! Why the kubelet cannot use its flags and files.

use component::config::Origin;
use component::features::Gate;

#[derive(Debug, thiserror::Error)]
pub(crate) enum Error {
    #[error(transparent)]
    Read(#[from] component::config::Error),
    #[error("--config-dir: {0}")]
    ListDropIns(walkdir::Error),
    /// The value has the right type, but fails deserialization or validation.
    #[error("{origin}: {message}")]
    Invalid { origin: Origin, message: String },
    #[error("{origin}: kubelet-rs cannot honour this. {reason}.")]
    Refused {
        origin: Origin,
        reason: &'static str,
    },
    #[error("{origin}: kubelet-rs cannot honour {gate}=true")]
    RefusedFeatureGate { origin: Origin, gate: Gate },
    #[error("{origin}: needs the feature gate {gate}")]
    NeedsFeatureGate { origin: Origin, gate: Gate },
    #[error("{origin}: {cause}")]
    Hostname { origin: Origin, cause: nix::Error },
    #[error("{origin}: the name is empty")]
    EmptyNodeName { origin: Origin },
}
