//! Why the programs or their maps cannot be used.

use std::path::{Path, PathBuf};
use std::{fmt, io};

use aya::maps::MapError;
use aya::sys::SyscallError;

pub(crate) type BoxError = Box<dyn std::error::Error + Send + Sync>;

#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error(
        "the kernel has no type information in /sys/kernel/btf/vmlinux (CONFIG_DEBUG_INFO_BTF)"
    )]
    NoBtf,
    #[error("no cgroup v2 tree is mounted at {} or in its directory `unified`", .0.display())]
    NoCgroupV2(PathBuf),
    #[error("no BPF file system is mounted at {path} (mount -t bpf bpf {path})", path = .0.display())]
    NoBpffs(PathBuf),
    #[error("cannot {operation}, which takes Linux 5.13, CAP_BPF, CAP_PERFMON and CAP_NET_ADMIN")]
    Bpf {
        operation: Operation,
        source: BoxError,
    },
    #[error("cannot use {}", path.display())]
    File { path: PathBuf, source: io::Error },
    #[error("cannot update an eBPF map")]
    Map(#[from] MapError),
}

impl Error {
    /// Whether an insertion failed because the map has reached its `max_entries`.
    pub fn is_map_full(&self) -> bool {
        match self {
            Self::Map(
                MapError::SyscallError(SyscallError { io_error, .. }) | MapError::IoError(io_error),
            ) => io_error.raw_os_error() == Some(libc::E2BIG),
            _ => false,
        }
    }

    pub(crate) fn file(path: &Path) -> impl Fn(io::Error) -> Self {
        move |source| Self::File {
            path: path.to_owned(),
            source,
        }
    }

    pub(crate) fn bpf<E: Into<BoxError>>(operation: Operation) -> impl Fn(E) -> Self {
        move |source| Self::Bpf {
            operation,
            source: source.into(),
        }
    }
}

/// A step of loading that needs the `bpf` system call, with the name of its program or map.
#[derive(Clone, Copy, Debug)]
pub enum Operation {
    CreateMaps,
    PinMap(&'static str),
    LoadProgram(&'static str),
    AttachProgram(&'static str),
}

impl fmt::Display for Operation {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::CreateMaps => f.write_str("create the eBPF maps"),
            Self::PinMap(name) => write!(f, "pin the eBPF map {name}"),
            Self::LoadProgram(name) => write!(f, "load the eBPF program {name}"),
            Self::AttachProgram(name) => write!(f, "attach the eBPF program {name}"),
        }
    }
}

/// The compiled object has no program or map of the requested name.
#[derive(Debug, thiserror::Error)]
#[error("it is not in the object")]
pub(crate) struct NotInObject;
