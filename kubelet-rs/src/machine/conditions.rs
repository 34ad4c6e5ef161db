//! The node conditions under which admission rejects pods.

#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub(crate) struct NodeConditions {
    pub(crate) pressure: NodePressure,
    /// Whether a graceful node shutdown has begun.
    pub(crate) is_shutting_down: bool,
}

/// The Node's `MemoryPressure`, `DiskPressure` and `PIDPressure` conditions.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub(crate) struct NodePressure {
    pub(crate) memory: bool,
    pub(crate) disk: bool,
    pub(crate) pid: bool,
}
