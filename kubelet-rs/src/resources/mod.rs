//! Manages the node's resources: cgroups, eviction, garbage collection and user namespace ranges.

pub(crate) mod cgroups;
pub(crate) mod checkpoints;
pub(crate) mod eviction;
pub(crate) mod garbage_collection;
pub(crate) mod kernel_log;
pub(crate) mod oom_watcher;
pub(crate) mod user_namespaces;
