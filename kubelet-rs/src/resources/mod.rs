//! What the node shares out among its pods.

pub(crate) mod cgroups;
pub(crate) mod pressure;
pub(crate) mod user_namespaces;
