//! Why a data plane cannot read or write the kernel.

use std::io;

#[derive(Debug, thiserror::Error)]
pub(crate) enum Error {
    #[error("cannot {0} over netlink")]
    Netlink(&'static str, #[source] io::Error),
    #[error("cannot run {0}")]
    Spawn(String, #[source] io::Error),
    #[error("{program} failed: {message}")]
    ProgramFailed { program: String, message: String },
    #[error("cannot follow the node's addresses and network namespaces")]
    NodeWatch(#[source] io::Error),
    #[error(transparent)]
    Ebpf(#[from] ebpf::Error),
}
