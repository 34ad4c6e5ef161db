//! Why a pod cannot be placed. Each message starts with upstream's words, which programs match on.

use super::memory::MemoryError;
use crate::spec::api_values::RejectionReason;

#[derive(Debug, thiserror::Error)]
#[error("{cause}. {circumstances}")]
pub(crate) struct Refusal {
    pub(super) cause: Cause,
    /// What was needed, and what each NUMA node had free.
    pub(super) circumstances: String,
}

#[derive(Debug, PartialEq, thiserror::Error)]
pub(super) enum Cause {
    #[error("Resources cannot be allocated with Topology locality")]
    TopologyAffinity,
    #[error(
        "SMT Alignment Error: requested {requested} cpus not multiple cpus per core = {per_core}"
    )]
    PartOfCore { requested: usize, per_core: usize },
    #[error(
        "SMT Alignment Error: not enough free physical CPUs: available physical CPUs = {available}, \
         requested CPUs = {requested}, CPUs per core = {per_core}"
    )]
    TooFewCores {
        requested: usize,
        available: usize,
        per_core: usize,
    },
    #[error(
        "Allocate failed due to not enough cpus available to satisfy request: requested={requested}, \
         available={available}, which is unexpected"
    )]
    TooFewCpus { requested: usize, available: usize },
    #[error(
        "Allocate failed due to requested number of devices unavailable for {resource}. \
         Requested: {requested}, Available: {available}, which is unexpected"
    )]
    TooFewDevices {
        resource: String,
        requested: usize,
        available: usize,
    },
    #[error("Allocate failed due to [memorymanager] {0}, which is unexpected")]
    Memory(#[from] MemoryError),
}

impl Cause {
    pub(super) fn is_about_cpus(&self) -> bool {
        matches!(
            self,
            Self::PartOfCore { .. } | Self::TooFewCores { .. } | Self::TooFewCpus { .. }
        )
    }
}

impl Refusal {
    pub(crate) fn reason(&self) -> RejectionReason {
        match self.cause {
            Cause::TopologyAffinity => RejectionReason::TopologyAffinityError,
            Cause::PartOfCore { .. } | Cause::TooFewCores { .. } => {
                RejectionReason::SmtAlignmentError
            }
            Cause::TooFewCpus { .. } | Cause::TooFewDevices { .. } | Cause::Memory(_) => {
                RejectionReason::UnexpectedAdmissionError
            }
        }
    }
}
