//! The states in which the node turns pods away.

#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub(crate) struct Strain {
    pub(crate) pressure: Pressure,
    pub(crate) is_shutting_down: bool,
}

#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub(crate) struct Pressure {
    pub(crate) memory: bool,
    pub(crate) disk: bool,
    pub(crate) pids: bool,
}
