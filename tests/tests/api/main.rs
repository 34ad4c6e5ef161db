//! The kubelet's own API, its configuration and its certificates.

mod access;
mod certificates;
mod cgroup;
mod figures;
mod limits;
mod logs;
mod prometheus;
mod settings;
mod streams;
mod support;
