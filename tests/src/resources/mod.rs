//! Checks of how a node shares out and protects its resources. They run on containers and on virtual machines.

pub mod cgroup_tree;
pub mod clean_up;
pub mod hogs;
pub mod resize;
pub mod shutdown;
pub mod widgets;
