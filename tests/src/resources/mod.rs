//! Checks of how a node shares out and protects its resources. They run on containers and on virtual machines.

pub mod cgroup_tree;
pub mod device_plugin;
pub mod eviction;
pub mod garbage_collection;
pub mod memory;
pub mod resize;
pub mod shutdown;
pub mod topology;
