//! Why a claim cannot be prepared or unprepared. The texts appear in events, and begin as upstream's do.

use std::io;
use std::path::PathBuf;

use crate::spec::claims::ClaimNotCreated;

#[derive(Debug, thiserror::Error)]
pub(crate) enum Error {
    #[error(transparent)]
    NotCreated(#[from] ClaimNotCreated),
    #[error("fetch ResourceClaim {claim}: {cause}")]
    Fetch { claim: String, cause: String },
    #[error(
        "ResourceClaim {namespace}/{claim} was not created for Pod {namespace}/{pod} (Pod is not owner)"
    )]
    NotOwner {
        namespace: String,
        claim: String,
        pod: String,
    },
    #[error("pod {pod} ({pod_uid}) is not allowed to use ResourceClaim {claim} ({claim_uid})")]
    NotReserved {
        pod: String,
        pod_uid: String,
        claim: String,
        claim_uid: String,
    },
    #[error("ResourceClaim {claim}: not allocated")]
    NotAllocated { claim: String },
    #[error(
        "ResourceClaim {claim}: skipNodeOperations of DRA driver {driver} is not supported by kubelet-rs"
    )]
    SkipsNodeOperations { claim: String, driver: String },
    #[error("old ResourceClaim with same name {claim} and different UID {old_uid} still exists")]
    Replaced { claim: String, old_uid: String },
    #[error("ResourceClaim {claim} has not been prepared for this pod")]
    NotPrepared { claim: String },
    #[error("DRA driver {driver} is not registered")]
    NotRegistered { driver: String },
    #[error("DRA driver {driver} is registered, but its socket takes no connection")]
    NotConnected { driver: String },
    #[error("{method} failed for ResourceClaim {claim}: {cause} (DRA driver {driver})")]
    Call {
        method: &'static str,
        claim: String,
        driver: String,
        cause: String,
    },
    #[error("cannot write {}: {cause}", path.display())]
    WriteCheckpoint { path: PathBuf, cause: io::Error },
}
