//! The kernel programs of proxy-rs, their loader and their maps.
//!
//! Each start loads new programs with new maps, fills the maps, and then swaps the programs into the pinned links.
//! Until then the programs of the run before keep serving from their own maps.

mod backends;
mod layout;
mod map;
mod programs;
mod surroundings;

use std::io;
use std::path::PathBuf;

pub use backends::Backends;
pub use layout::{Address, Pool, Slot};
pub use map::Map;
pub use programs::{Loaded, Options, Programs, load, missing_links, mount_bpffs, probe, remove};
pub use surroundings::Surroundings;

#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error(
        "the kernel has no type information in /sys/kernel/btf/vmlinux (CONFIG_DEBUG_INFO_BTF)"
    )]
    NoTypeInformation,
    #[error("no cgroup v2 tree is mounted at {} or in its folder `unified`", .0.display())]
    NoCgroup(PathBuf),
    #[error("no BPF file system is mounted at {path} (mount -t bpf bpf {path})", path = .0.display())]
    NoBpfFileSystem(PathBuf),
    #[error("cannot {action}, which takes Linux 5.13, CAP_BPF, CAP_PERFMON and CAP_NET_ADMIN")]
    Kernel {
        action: String,
        source: Box<dyn std::error::Error + Send + Sync>,
    },
    #[error("cannot use {}", path.display())]
    File { path: PathBuf, source: io::Error },
    #[error("cannot update an eBPF map")]
    Map(#[from] aya::maps::MapError),
}
