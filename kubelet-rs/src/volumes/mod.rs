//! The volume manager.
//!
//! Each volume of a pod has a `task`, which drives the `Mounter` for the volume's type. `tear_down` uses neither, and
//! works only from what is on disk. A crash or a takeover from upstream's kubelet therefore needs no special code.

mod certificates_api;
mod container;
mod context;
mod csi;
mod empty_dir;
mod env_file;
mod error;
mod host;
mod host_path;
mod kind;
mod layout;
mod limiter;
mod manager;
mod migration;
mod on_disk;
mod persistent;
mod pod_volumes;
mod projection;
mod reconstruction;
mod references;
mod stats;
mod sub_path;
mod task;
mod tear_down;
mod trust_bundle_watch;
mod unsupported;

pub(crate) use self::container::ContainerMounts;
pub(crate) use self::context::Context;
pub(crate) use self::error::Error;
pub(crate) use self::host::hanging::blocking_on_own_thread;
pub(crate) use self::host::mounter::write_mounter_resolv_conf;
pub(crate) use self::host::mounts::are_on_same_file_system;
pub(crate) use self::host::tree::{DiskUsage, disk_usage};
pub(crate) use self::layout::empty_dirs;
pub(crate) use self::manager::VolumeManager;
pub(crate) use self::pod_volumes::PodVolumes;
pub(crate) use self::stats::{StatsMethod, VolumeStatsSource, VolumeUsage};
pub(crate) use self::unsupported::{unsupported_persistent_volume, unsupported_volume_in_pod};
