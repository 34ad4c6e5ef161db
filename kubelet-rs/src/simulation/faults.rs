//! The faults that a test can inject into calls to the runtime, and the record of those calls.

use std::time::Duration;

use jiff::Timestamp;

#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) enum Operation {
    /// The calls about the runtime itself.
    Status,
    List,
    RunSandbox,
    StopSandbox,
    RemoveSandbox,
    Pull,
    Create,
    Start,
    Stop,
    Remove,
    Resize,
    ResizeSandbox,
    Exec,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) enum Fault {
    Fails,
    /// The call takes effect, but returns an error.
    FailsAfterEffect,
    /// The call takes effect after this many seconds, unless it is cancelled first.
    IsSlow(u64),
    /// The call takes effect at once, but returns only after this many seconds.
    AnswersLate(u64),
    Hangs,
}

#[derive(Clone, Debug, PartialEq)]
pub(super) struct Call {
    pub(super) at: Timestamp,
    pub(super) operation: Operation,
    /// The name of its pod, container or image, or the last word of its command.
    pub(super) subject: String,
}

#[derive(Default)]
pub(super) struct Faults {
    /// Each applies to the next call of its operation.
    pub(super) pending: Vec<(Operation, Fault)>,
    /// Each applies to every call of its operation.
    pub(super) persistent: Vec<(Operation, Fault)>,
    /// How long each call but a listing waits before it takes effect, and again before it returns.
    pub(super) latency: Duration,
    /// Every call so far, except for status and list calls.
    pub(super) calls: Vec<Call>,
    /// Until this time, a fault may have kept the kubelet from seeing a change.
    pub(super) may_be_stale_until: Timestamp,
}
