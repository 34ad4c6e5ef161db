//! The types of probe, and what they report.

/// The `started` and `ready` fields of a container's status.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(crate) struct ProbeStatus {
    pub(crate) started: bool,
    pub(crate) ready: bool,
}

/// The names of the variants appear in events and in metric labels.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum ProbeType {
    Startup,
    Liveness,
    Readiness,
}

/// What a prober tells the pod's task.
pub(crate) enum ProbeUpdate {
    Status(ProbeStatus),
    /// The container must be stopped. `grace_seconds` is the probe's `terminationGracePeriodSeconds`.
    Failed {
        kind: ProbeType,
        grace_period_seconds: Option<i64>,
    },
}

/// The result of one attempt.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum ProbeResult {
    Success,
    Failure,
    /// The probe could not be run, which says nothing about the container.
    Unknown,
}
