//! Volumes of every kind, and what must hold for them through failures.

mod claims;
mod configuration;
mod csi;
mod csi_faults;
mod disks;
mod mounts;
mod plugins;
mod postgres;
mod safety;
mod scratch;
mod support;
