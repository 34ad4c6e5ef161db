//! What the node shares out among its pods.

pub(crate) mod cgroups;
pub(crate) mod checkpoints;
pub(crate) mod eviction;
pub(crate) mod garbage;
pub(crate) mod user_namespaces;
