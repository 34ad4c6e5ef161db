//! The Node object: registration, status, lease and events.

pub(crate) mod events;
pub(crate) mod selector;
