//! CSI: volumes that a driver on this node mounts for the kubelet.

mod attachment;
pub(super) mod driver;
mod expansion;
pub(super) mod in_tree;
pub(super) mod mounter;
pub(super) mod node_info;
mod paths;
pub(super) mod protocol;
mod registration;
mod requests;
mod secrets;
mod selinux;
pub(super) mod staged;
pub(super) mod stats;
pub(super) mod unmount;
pub(super) mod volume_data;
pub(super) mod volume_limit;
