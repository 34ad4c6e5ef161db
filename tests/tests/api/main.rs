//! The kubelet's own API, its configuration and its certificates.

mod access;
mod certificates;
mod cgroup;
mod figures;
mod limits;
mod logs;
mod odd_certificates;
mod prometheus;
mod sandboxed_figures;
mod settings;
mod streams;
mod support;
