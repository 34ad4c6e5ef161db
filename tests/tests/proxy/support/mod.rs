//! What the proxy's tests share.

mod client;
mod load;
mod rig;
mod service;

use blackbox::{Daemon, lab};
pub use client::{Client, greet};
pub use load::under_load;
pub use rig::{Rig, Server, metric};
pub use service::{Family, Service};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Mode {
    Ebpf,
    Iptables,
    Nftables,
}

impl Mode {
    /// Upstream has no `ebpf` mode, whose defaults are those of `iptables` mode.
    pub fn name(self, daemon: Daemon) -> &'static str {
        match self {
            Self::Ebpf if daemon == Daemon::Ours => "ebpf",
            Self::Ebpf | Self::Iptables => "iptables",
            Self::Nftables => "nftables",
        }
    }

    /// The section of the configuration that holds this mode's settings.
    pub fn section(self) -> &'static str {
        if self.name(lab::proxy()) == "iptables" {
            "iptables"
        } else {
            "nftables"
        }
    }

    /// Whether plain TCP connections to a cluster IP are balanced in the socket.
    pub fn has_short_cut(self) -> bool {
        self.name(lab::proxy()) == "ebpf"
    }
}
