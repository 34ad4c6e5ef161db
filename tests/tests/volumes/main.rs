//! Volumes of every kind, and what must hold for them through failures.

mod block_devices;
mod claims;
mod config_volumes;
mod csi;
mod csi_faults;
mod csi_registration;
mod data_safety;
mod empty_dir_and_host_path;
mod in_tree;
mod mounts;
mod newer_fields;
mod pod_certificates;
mod postgres;
mod support;
mod trust_bundles;
