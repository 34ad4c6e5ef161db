//! The node's files and mounts. The synchronous functions block, so async code calls them through
//! `component::blocking`, or through `hanging` if they can touch a file system that is not the kubelet's own.

pub(super) mod command;
pub(super) mod files;
pub(super) mod hanging;
pub(super) mod mounter;
pub(super) mod mounts;
pub(super) mod ownership;
pub(super) mod tree;
