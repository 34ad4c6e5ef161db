//! The kubelet's own API, its configuration and its certificates.

mod auth;
mod certificates;
mod cgroup_stats;
mod checkpoint;
mod configuration;
mod legacy_certificates;
mod logs;
mod metric_families;
mod pods_api;
mod prometheus;
mod server_limits;
mod stats;
mod stats_other_runtimes;
mod streams;
mod support;
mod traces;
mod websockets;
mod zpages;
