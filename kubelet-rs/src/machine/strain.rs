//! The node conditions under which admission rejects pods.

#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub(crate) struct Strain {
    pub(crate) pressure: Pressure,
    /// Whether a graceful node shutdown has begun.
    pub(crate) is_shutting_down: bool,
}

/// The Node's `MemoryPressure`, `DiskPressure` and `PIDPressure` conditions.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub(crate) struct Pressure {
    pub(crate) memory: bool,
    pub(crate) disk: bool,
    pub(crate) pids: bool,
}
